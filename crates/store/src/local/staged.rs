//! A file that is written under a hidden name, and renamed when it is whole.

use std::path::PathBuf;
use std::{fs, io};

use super::LocalStore;
use crate::{Store, Writer};

pub(super) struct Staged {
    store: LocalStore,
    writer: Box<dyn Writer>,
    hidden: PathBuf,
    target: PathBuf,
    replace: bool,
}

impl Staged {
    pub fn new(store: &LocalStore, name: &str, size_hint: u64, replace: bool) -> io::Result<Self> {
        let folder = &name[..name.rfind('/').map_or(0, |slash| slash + 1)];
        let id = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let hidden = format!("{folder}.shardkeep-{id:016x}.partial");
        Ok(Self {
            writer: store.create(&hidden, size_hint)?,
            hidden: store.path(&hidden),
            target: store.path(name),
            store: store.clone(),
            replace,
        })
    }
}

impl Writer for Staged {
    fn alignment(&self) -> usize {
        self.writer.alignment()
    }

    fn append(&self, bytes: &[u8]) -> io::Result<u64> {
        self.writer.append(bytes)
    }

    fn finish(&self, size: u64) -> io::Result<()> {
        self.writer.finish(size)?;
        if self.replace {
            fs::rename(&self.hidden, &self.target)
        } else {
            // An empty file that claimed the name would, after a crash, pass for a damaged one.
            self.store.rename_exclusively(&self.hidden, &self.target, || {
                match self.target.symlink_metadata() {
                    Ok(_) => Err(io::ErrorKind::AlreadyExists.into()),
                    Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
                    Err(_) => fs::rename(&self.hidden, &self.target),
                }
            })
        }
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.hidden);
    }
}
