//! Tells the files of a checkpoint in our own format from what users have put beside them.

use shardkeep::Result;
use shardkeep::engine::format::native::SideFile;
use shardkeep::engine::store::is_partial;
use shardkeep::engine::{Folder, delete_any, is_native_file};

/// Whether a save of ours, or a copy of one, has made the file of this name.
pub(crate) fn is_ours(name: &str) -> bool {
    is_native_file(name) || SideFile::parse(name).is_some() || is_partial(name)
}

/// Deletes a checkpoint as retention does without tiers. Other files stay, and then so does the folder.
pub(crate) fn delete(store: &Folder) -> Result<()> {
    for name in store.names()?.iter().filter(|name| is_partial(name)) {
        store.remove(name)?;
    }
    delete_any(store)
}
