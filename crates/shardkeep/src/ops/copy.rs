//! Copies whole checkpoints on request.

mod checkpoint;
mod shared;

pub use checkpoint::{Copied, Copier};
use shardkeep_format::native::{FileName, ROOT, SideFile};

use crate::Result;
use crate::commit::read_summary;
use crate::folder::{Folder, Inventory};

impl Inventory {
    /// Leaves out what other saves, unfinished or replaced, have in a native checkpoint's folder,
    /// and its side files, which come and go after the commit.
    pub fn without_debris(mut self, store: &Folder) -> Result<Self> {
        if self.has(ROOT) {
            let id = read_summary(store)?.id;
            let is_live = |name: FileName| name.id() == id && name.process().is_some();
            self.files.retain(|file| FileName::parse(&file.name).is_none_or(is_live));
            self.files.retain(|file| SideFile::parse(&file.name).is_none());
        }
        Ok(self)
    }
}
