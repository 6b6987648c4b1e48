//! A file that is written under a hidden name, and renamed when it is whole.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::access::Access;
use super::writer::LocalWriter;
use super::{LocalStore, rename};
use crate::{IfExists, Writer, optional};

pub(super) struct Staged {
    store: LocalStore,
    writer: Box<dyn Writer>,
    hidden: PathBuf,
    target: PathBuf,
    if_exists: IfExists,
}

impl Staged {
    pub fn new(
        store: &LocalStore,
        name: &str,
        size_hint: u64,
        if_exists: IfExists,
    ) -> io::Result<Self> {
        let folder = &name[..name.rfind('/').map_or(0, |slash| slash + 1)];
        store.check_rename(folder)?;
        let hidden = rename::hidden_name(folder)?;
        let replaced = match if_exists {
            IfExists::Replace => Access::of_private(&store.path(name))?,
            IfExists::Fail => None,
        };
        let access = Access::stricter(store.access(), replaced);
        Ok(Self {
            writer: Box::new(LocalWriter::create(store, &hidden, size_hint, access)?),
            hidden: store.path(&hidden),
            target: store.path(name),
            store: store.clone(),
            if_exists,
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
        let identity = |path: &Path| {
            let file = path.metadata()?;
            io::Result::Ok((file.ino(), file.len(), file.modified()?))
        };
        let Self { hidden: from, target: to, .. } = self;
        let ours = identity(from)?;
        let renamed = if self.if_exists == IfExists::Replace {
            fs::rename(from, to)
        } else {
            // An empty file that claimed the name would, after a crash, pass for a damaged one.
            self.store.rename_exclusively(from, to, || match optional(to.symlink_metadata())? {
                Some(_) => Err(io::ErrorKind::AlreadyExists.into()),
                None => fs::rename(from, to),
            })
        };
        rename::confirmed(renamed, || identity(to).is_ok_and(|found| found == ours))?;
        if self.if_exists == IfExists::Fail {
            let _ = fs::remove_file(from);
        }
        Ok(())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.hidden);
    }
}
