//! What is in the folder of a save, and which of it the save may replace.

use shardkeep_format::native::{FileName, ROOT, SideFile, SideKind};
use shardkeep_format::orbax::encode::StepFields;
use shardkeep_format::orbax::{BackupIndex, StepMetadata};
use shardkeep_format::printable;

use crate::commit::claim::flag;
use crate::commit::read_summary;
use crate::folder::{Folder, TemporaryName};
use crate::formats::ocdbt::write::DATA;
use crate::formats::orbax::ownership::users_entries;
use crate::formats::orbax::step::{is_finished_step, is_marked};
use crate::read::Format;
use crate::{Error, Result};

/// What a save may replace at its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replace {
    /// The path must be free.
    Nothing,
    /// What a save or a deletion has left unfinished. Users' files stay.
    Unfinished,
    /// That, or a checkpoint. Users' files stay.
    Checkpoint,
    /// All that is in the folder, as Orbax's `force=True` does.
    Everything,
}

impl Replace {
    pub(super) fn spares_users_files(self) -> bool {
        matches!(self, Self::Unfinished | Self::Checkpoint)
    }

    /// Fails if `folder` has a checkpoint that must stay.
    pub(super) fn check(self, folder: &Folder) -> Result<()> {
        if self != Self::Unfinished {
            return Ok(());
        }
        let is_finished = match read_summary(folder) {
            Err(Error::NotFound(_)) => is_finished_step(folder.read_only())?,
            Ok(_) | Err(Error::Corrupt(_) | Error::Unsupported(_)) => true,
            Err(error) => return Err(error),
        };
        if !is_finished {
            return Ok(());
        }
        Err(Error::already_exists(format!(
            "{folder} already exists, and is not replaced. Another job may be saving to this run. Call \
             reload() to see its steps."
        )))
    }

    /// The entries of `folder` that stay beside a save with these `notes`. Fails if something that
    /// must stay is in its way.
    pub(super) fn admit(self, folder: &Folder, notes: &StepFields) -> Result<Vec<String>> {
        let names = if self.spares_users_files() { folder.listing("")? } else { None };
        let Some(names) = names else { return Ok(Vec::new()) };
        self.check(folder)?;
        let items = StepMetadata::decode(&notes.encode(0, None)).unwrap_or_default().items;
        let (in_the_way, spared): (Vec<_>, _) =
            users_entries(folder, &names)?.into_iter().partition(|name| items.contains_key(name));
        // A save that was killed early may not have listed its items.
        let shows_a_save = is_marked(&names) || names.visible().any(TemporaryName::is_unfinished);
        for name in in_the_way.iter().filter(|_| !shows_a_save || names.has(ROOT)) {
            let inside = folder.child(name).walk()?.files;
            if folder.open_if_there(name)?.is_some()
                || inside.iter().any(|file| !is_data_file(&file.name))
            {
                return Err(Error::already_exists(format!(
                    "{folder}/{} is no part of a checkpoint, and an item of that name would replace it. \
                     Move it out of the way.",
                    printable(name)
                )));
            }
        }
        Ok(spared)
    }
}

/// The files under `folder` with their sizes, but for those of claims, backups and readers' holds.
pub(super) fn content_of(folder: &Folder) -> Result<Vec<(String, u64)>> {
    let is_content = |name: &str| {
        name != flag(Format::Orbax)
            && !BackupIndex::is_part(name)
            && !matches!(FileName::parse(name), Some(FileName::Pending { .. }))
            && !SideFile::parse(name).is_some_and(|file| matches!(file.kind, SideKind::Hold(_)))
    };
    let files = folder.walk()?.files.into_iter().filter(|file| is_content(&file.name));
    Ok(files.map(|file| (file.name, file.size)).collect())
}

/// Whether a file is one of a database's, which have random names.
pub(super) fn is_data_file(name: &str) -> bool {
    let mut parts = name.rsplit('/');
    let is_random = |file: &str| file.len() == 32 && file.bytes().all(|c| c.is_ascii_hexdigit());
    parts.next().is_some_and(is_random) && parts.next() == Some(DATA)
}

/// Whether a file is one of these entries of the folder, or lies in one.
pub(super) fn is_under(file: &str, entries: &[String]) -> bool {
    entries.iter().any(|entry| file.split('/').next() == Some(entry))
}
