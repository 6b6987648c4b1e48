//! From what a user calls a path to the store behind it.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardkeep_format::printable;
use shardkeep_store::{Features, LocalStore, Store};

use crate::{Error, Result};

/// Options for an object store, such as its endpoint and credentials.
pub type StorageOptions = Vec<(String, String)>;

/// An absolute path or URL, with what it takes to reach it. Making one touches no storage.
#[derive(Clone)]
pub struct Location {
    path: PathBuf,
}

impl Location {
    pub fn new(path: impl AsRef<Path>, _options: &StorageOptions) -> Result<Self> {
        Ok(Self { path: resolve(path.as_ref())? })
    }

    /// The path or URL, from which [`new`](Self::new) makes this location again.
    pub fn spelling(&self) -> OsString {
        self.path.clone().into()
    }

    /// The path on this machine, unless this is in an object store.
    pub fn local(&self) -> Option<&Path> {
        Some(&self.path)
    }

    /// `name` is relative, and may have several parts.
    pub fn join(&self, name: &str) -> Self {
        Self { path: self.path.join(name) }
    }

    /// The folder that this is in, and its name there.
    pub fn split(&self) -> Option<(Self, String)> {
        let name = self.path.file_name()?.to_str()?.to_owned();
        Some((Self { path: self.path.parent()?.to_owned() }, name))
    }

    /// This location as a folder.
    pub fn store(&self) -> Result<Arc<dyn Store>> {
        Ok(Arc::new(LocalStore::new(self.path.clone(), Features::default())))
    }
}

/// Fit for a message.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.spelling().to_string_lossy()))
    }
}

/// The absolute form of a path that may be relative, or start with `~` or `file://`.
fn resolve(path: &Path) -> Result<PathBuf> {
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
