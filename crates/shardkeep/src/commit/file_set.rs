//! Replaces a model's weights together with the files that describe them, such as its config.
//!
//! These have fixed names, and no store changes several at once. So all are first written under
//! hidden names, and the file [`READY`] then commits them. From there on, whoever holds the folder's
//! claim moves them into place. The weights are the first to go and the last to arrive, so that in
//! between the folder holds no model, and never a mix of two.

use shardkeep_format::safetensors::encode::{ADAPTER, INDEX, WHOLE};

use crate::Result;
use crate::folder::{Folder, Transfer};
use crate::runtime::Monitor;

const READY: &str = ".shardkeep-next";

/// The name under which the file `name` waits for the commit.
pub(crate) fn staged(name: &str) -> String {
    format!("{READY}.{name}")
}

/// The name that a staged file is to get.
pub(crate) fn final_name(staged: &str) -> Option<&str> {
    staged.strip_prefix(READY)?.strip_prefix('.')
}

/// Whether a folder with these names has a committed set that is not in place yet.
pub(crate) fn is_committed(names: &[String]) -> bool {
    names.iter().any(|name| name == READY)
}

/// Commits the staged files, which must be durable, and moves them into place.
pub(crate) fn commit(folder: &Folder) -> Result<()> {
    folder.put(READY, &[])?;
    install(folder)
}

/// Moves a committed set into place. It can take over from an attempt that stopped anywhere.
pub(crate) fn install(folder: &Folder) -> Result<()> {
    folder.sync()?;
    let names = folder.names()?;
    let (weights, others): (Vec<_>, Vec<_>) = (names.iter().filter_map(|name| final_name(name)))
        .partition(|name| [WHOLE, INDEX, ADAPTER].contains(name));
    if let [weights] = weights[..] {
        // The whole file hides an index, so the index goes first.
        let old: &[&str] = if weights == ADAPTER { &[ADAPTER] } else { &[INDEX, WHOLE] };
        for name in old {
            folder.remove(name)?;
            folder.sync()?;
        }
        folder.remove_all(&others)?;
        others.iter().try_for_each(|name| place(folder, name))?;
        folder.sync()?;
        place(folder, weights)?;
        folder.sync()?;
    }
    folder.remove(READY)?;
    folder.sync()
}

fn place(folder: &Folder, name: &str) -> Result<()> {
    let staged = staged(name);
    if folder.can_rename() {
        return folder.rename(&staged, folder, name);
    }
    let monitor = &Monitor::default();
    Transfer { from: folder, to: folder, monitor }.link_or_copy(&staged, name)?;
    folder.remove(&staged)
}
