//! From what a user calls a path to the store behind it.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardkeep_format::printable;
use shardkeep_store::{Address, AddressError, Cloud, Features, LocalStore, RemoteStore, Store};

use crate::error::Hint;
use crate::{Error, Result};

/// Options for an object store, such as its endpoint and credentials.
pub type StorageOptions = Vec<(String, String)>;

/// An absolute path or URL, with what it takes to reach it. Making one touches no storage.
#[derive(Clone)]
pub struct Location(Storage);

#[derive(Clone)]
enum Storage {
    Local(PathBuf),
    Remote(Address, Arc<StorageOptions>),
}

impl Location {
    pub fn new(path: impl AsRef<Path>, options: &StorageOptions) -> Result<Self> {
        let path = path.as_ref();
        let text = path.to_string_lossy();
        let is_scheme =
            |word: &str| word.len() > 1 && word.bytes().all(|b| b.is_ascii_alphanumeric());
        // `pathlib` turns `s3://bucket` into `s3:/bucket`, which must not become a local folder.
        let scheme = text.split_once(":/").map(|(word, _)| word);
        let Some(scheme) = scheme.filter(|&word| is_scheme(word) && word != "file") else {
            let path = resolve(path)?;
            ensure_is_no_url(&path)?;
            return Ok(Self(Storage::Local(path)));
        };
        if scheme == "hf" {
            return Err(Error::unsupported(
                "hf:// names a model on the Hub, and cannot be a target or a run. Only Shardkeep's \
                 Python package and its command read it. To publish a model, write it to a folder \
                 and upload that.",
            ));
        }
        // The rest of a URL is not shown, since it may hold a password or a signature.
        let cloud = Cloud::of_scheme(scheme).ok_or_else(|| {
            Error::unsupported(format!(
                "{scheme}:// is not supported. Use a local path, s3://, gs:// or az://."
            ))
        })?;
        let refuse = |why| Error::mismatch(format!("{scheme}://... {why}"));
        let text = path.to_str().ok_or_else(|| refuse("must be UTF-8"))?;
        let address =
            Address::parse(cloud, &text[scheme.len() + 1..]).map_err(|error| match error {
                AddressError::Malformed(why) => refuse(why),
                AddressError::HasOptions => {
                    refuse("takes only a bucket and a path. Pass all else in storage_options")
                        .with_hint(Hint::StorageOptions)
                }
            })?;
        Ok(Self(Storage::Remote(address, Arc::new(options.clone()))))
    }

    /// The path or URL, from which [`new`](Self::new) makes this location again.
    pub fn spelling(&self) -> OsString {
        match &self.0 {
            Storage::Local(path) => path.clone().into(),
            Storage::Remote(address, _) => address.to_string().into(),
        }
    }

    /// The path on this machine, unless this is in an object store.
    pub fn local(&self) -> Option<&Path> {
        match &self.0 {
            Storage::Local(path) => Some(path),
            Storage::Remote(..) => None,
        }
    }

    /// `name` is relative, and may have several parts.
    pub fn join(&self, name: &str) -> Self {
        Self(match &self.0 {
            Storage::Local(path) => Storage::Local(path.join(name)),
            Storage::Remote(address, options) => {
                Storage::Remote(address.join(name), options.clone())
            }
        })
    }

    /// The folder that this is in, and its name there.
    pub fn split(&self) -> Option<(Self, String)> {
        match &self.0 {
            Storage::Local(path) => {
                let name = path.file_name()?.to_str()?.to_owned();
                Some((Self(Storage::Local(path.parent()?.to_owned())), name))
            }
            Storage::Remote(address, options) => {
                let (parent, name) = address.split()?;
                Some((Self(Storage::Remote(parent, options.clone())), name))
            }
        }
    }

    /// As [`split`](Self::split), for a step, which must be in a folder.
    pub(crate) fn split_step(&self) -> Result<(Self, String)> {
        self.split().ok_or_else(|| Error::mismatch(format!("{self} is not in the folder of a run")))
    }

    pub(crate) fn store(&self) -> Result<Arc<dyn Store>> {
        Ok(match &self.0 {
            Storage::Local(path) => Arc::new(LocalStore::new(path.clone(), Features::default())),
            Storage::Remote(address, options) => {
                Arc::new(RemoteStore::new(address.clone(), options).map_err(|why| {
                    Error::mismatch(format!("{self}: {why}")).with_hint(Hint::StorageOptions)
                })?)
            }
        })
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
    let local = match text.split_once(":/") {
        Some(("file", _)) => file_url(&path.as_os_str().as_bytes()["file:".len()..])
            .ok_or_else(|| Error::unsupported(format!("{shown} names a file on another host")))?,
        _ => match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path.to_owned(),
        },
    };
    if local.as_os_str().is_empty() {
        return Err(Error::mismatch("the path is empty"));
    }
    let absolute = std::path::absolute(&local).map(|path| path.components().collect());
    absolute.map_err(|source| Error::Storage { context: format!("cannot resolve {shown}"), source })
}

/// Refuses a URL that `os.path.abspath` or a join has turned into a path, such as
/// `/home/me/s3:/bucket`. Saves would go to a local disk, and be lost with the machine.
fn ensure_is_no_url(path: &Path) -> Result<()> {
    const OTHER_SCHEMES: [&str; 8] =
        ["s3a", "gcs", "abfs", "abfss", "wasbs", "hf", "http", "https"];
    let mut before = PathBuf::new();
    for part in path {
        let scheme = part.to_str().and_then(|part| part.strip_suffix(':')).unwrap_or_default();
        if Cloud::of_scheme(scheme).is_some() || OTHER_SCHEMES.contains(&scheme) {
            // The rest of a URL is not shown, since it may hold a password or a signature.
            let shown = printable(&before.join(part).to_string_lossy());
            return Err(Error::mismatch(format!(
                "{shown}/... is a URL that was turned into a local path, as os.path.abspath and \
                 Path.resolve do. Pass the URL itself, {scheme}://... If you do mean a local \
                 folder, rename {shown}."
            )));
        }
        before.push(part);
    }
    Ok(())
}

/// The path in what follows `file:`, unless it is on another host.
fn file_url(rest: &[u8]) -> Option<PathBuf> {
    let path = rest.strip_prefix(b"//localhost").or(rest.strip_prefix(b"//")).unwrap_or(rest);
    let decoded = percent_encoding::percent_decode(path).collect();
    path.starts_with(b"/").then(|| OsString::from_vec(decoded).into())
}
