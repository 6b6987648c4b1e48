//! From what a user calls a path to the store behind it.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardkeep_format::printable;
use shardkeep_store::{Features, LocalStore, Store};

use crate::{Error, Result};

/// The absolute form of a path that may be relative, or start with `~` or `file://`.
pub fn resolve(path: &Path) -> Result<PathBuf> {
    let text = path.to_string_lossy();
    let shown = printable(&text);
    let is_scheme = |word: &str| word.len() > 1 && word.bytes().all(|b| b.is_ascii_alphanumeric());
    let local = match text.split_once(":/") {
        Some(("file", _)) => file_url(&path.as_os_str().as_bytes()["file:".len()..])
            .ok_or_else(|| Error::Unsupported(format!("{shown} names a file on another host")))?,
        // `pathlib` turns `s3://bucket` into `s3:/bucket`, which must not become a local folder.
        Some((scheme, _)) if is_scheme(scheme) => {
            return Err(Error::Unsupported(format!("{shown}: only local paths are supported")));
        }
        _ => match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path.to_owned(),
        },
    };
    if local.as_os_str().is_empty() {
        return Err(Error::Mismatch("the path is empty".into()));
    }
    let absolute = std::path::absolute(&local).map(|path| path.components().collect());
    absolute.map_err(|source| Error::Storage { context: format!("cannot resolve {shown}"), source })
}

/// The path in what follows `file:`, unless it is on another host.
fn file_url(rest: &[u8]) -> Option<PathBuf> {
    let path = rest.strip_prefix(b"//localhost").or(rest.strip_prefix(b"//")).unwrap_or(rest);
    let decoded = percent_encoding::percent_decode(path).collect();
    path.starts_with(b"/").then(|| OsString::from_vec(decoded).into())
}

pub fn open_store(path: &Path) -> Result<Arc<dyn Store>> {
    Ok(Arc::new(LocalStore::new(resolve(path)?, Features::default())))
}
