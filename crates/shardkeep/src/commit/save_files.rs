//! What a folder holds: a checkpoint, an unfinished save, or something else.

use std::collections::HashSet;
use std::io::ErrorKind;

use shardkeep_array::Buffer;
use shardkeep_format::native::{FileName, ROOT, SaveId, SideFile, Summary};
use shardkeep_format::{FormatError, limits, printable};

use crate::error::{During, Hint, if_there};
use crate::folder::ReadFolder;
use crate::{Error, Result};

/// How often to start again on a root that a save replaces midway, as it can across a network.
const REREADS: usize = 8;

#[derive(Default)]
pub(crate) struct SaveFiles {
    pub has_root: bool,
    pub ours: Vec<FileName>,
    pub side: Vec<SideFile>,
    /// Sorted. Hidden files, which file managers and NFS leave about, do not count.
    pub foreign: Vec<String>,
}

impl SaveFiles {
    /// `None` if there is no such folder.
    pub fn list(folder: &ReadFolder) -> Result<Option<Self>> {
        let Some(names) = if_there(folder.list())? else { return Ok(None) };
        let mut listing = Self::default();
        for name in names {
            match FileName::parse(&name) {
                Some(file) => listing.ours.push(file),
                None if name == ROOT => listing.has_root = true,
                None if name.starts_with('.') => {}
                None => match SideFile::parse(&name) {
                    Some(file) => listing.side.push(file),
                    None => listing.foreign.push(name),
                },
            }
        }
        Ok(Some(listing))
    }

    /// As [`list`](Self::list), but a folder that is not there has no files.
    pub fn of(folder: &ReadFolder) -> Result<Self> {
        Ok(Self::list(folder)?.unwrap_or_default())
    }

    /// As [`list`](Self::list), but a file in the folder's place means that the path is taken.
    pub fn list_for_writing(folder: &ReadFolder) -> Result<Option<Self>> {
        let is_file =
            || folder.local_path("").is_some_and(|path| path.components().as_path().is_file());
        Self::list(folder).map_err(|error| match is_file() {
            true => {
                Error::already_exists(format!("{folder} is a file, and a checkpoint is a folder"))
            }
            false => error,
        })
    }

    /// Fails unless a save without `overwrite` may go here.
    pub fn ensure_free(&self, folder: &ReadFolder) -> Result<()> {
        let (why, hint) = match self.foreign.first() {
            _ if self.has_root => ("is already a checkpoint".into(), Hint::Overwrite),
            Some(name) => {
                (format!("holds other files, such as {}", printable(name)), Hint::SaveBeside)
            }
            None => return Ok(()),
        };
        Err(Error::already_exists(format!("{folder} {why}.")).with_hint(hint))
    }

    pub fn has_pending(&self) -> bool {
        self.ours.iter().any(|file| matches!(file, FileName::Pending { .. }))
    }

    /// The saves whose markers are here.
    pub fn pending_saves(&self) -> HashSet<SaveId> {
        let markers = self.ours.iter().filter(|file| matches!(file, FileName::Pending { .. }));
        markers.map(|file| file.id()).collect()
    }

    /// The names of some of the saves' files, and of some of the side files.
    pub fn names(
        &self,
        picks: impl Fn(FileName) -> bool,
        picks_side: impl Fn(&SideFile) -> bool,
    ) -> Vec<String> {
        let ours = self.ours.iter().filter(|&&file| picks(file)).map(FileName::to_string);
        let side = self.side.iter().filter(|file| picks_side(file)).map(|file| file.name.clone());
        ours.chain(side).collect()
    }

    /// Why a folder without a root is no checkpoint.
    fn explain(&self, place: &str) -> Error {
        let tombstones = self.ours.iter().filter(|file| matches!(file, FileName::Discarded { .. }));
        let discarded: Vec<_> = tombstones.map(|file| file.id()).collect();
        let is_discarded = |file: &FileName| discarded.contains(&file.id());
        let why = if self.has_pending() {
            "is a save that has not finished: it is still running, or was killed".into()
        } else if !self.ours.is_empty() && self.ours.iter().all(is_discarded) {
            "is a save that was aborted, or is being deleted".into()
        } else if !self.ours.is_empty() {
            return Error::corrupt(format!(
                "{place}: {ROOT} is missing, though data files are there"
            ));
        } else if let Some(step) = self.foreign.iter().filter_map(|n| n.parse::<u64>().ok()).max() {
            format!(
                "is not a checkpoint, but has numbered steps. Pass one, such as {place}/{step}."
            )
        } else {
            format!("is not a checkpoint: it has no {ROOT}")
        };
        Error::not_found(format!("{place} {why}"))
    }
}

/// Reads the root and decodes it, or says what the path is instead.
pub(crate) fn read_root<T>(
    folder: &ReadFolder,
    decode: fn(&[u8]) -> Result<T, FormatError>,
) -> Result<T> {
    for _ in 0..REREADS {
        match read_root_once(folder, decode) {
            Err(error) if error.kind() == ErrorKind::StaleNetworkFileHandle => {}
            result => return result,
        }
    }
    read_root_once(folder, decode)
}

fn read_root_once<T>(
    folder: &ReadFolder,
    decode: fn(&[u8]) -> Result<T, FormatError>,
) -> Result<T> {
    let place = folder.to_string();
    folder.refresh();
    let mut reader = match folder.open(ROOT) {
        Err(error) if error.kind() == ErrorKind::NotADirectory => {
            return Err(Error::not_found(format!("{place} is not a folder, as a checkpoint is")));
        }
        Err(error) if error.kind() == ErrorKind::NotFound => match SaveFiles::list(folder)? {
            None => return Err(Error::not_found(format!("{place} does not exist"))),
            // A save committed between the two calls.
            Some(listing) if listing.has_root => folder.open(ROOT)?,
            Some(listing) => return Err(listing.explain(&place)),
        },
        result => result?,
    };
    let size = reader.size();
    if size == 0
        && let Some(listing) = SaveFiles::list(folder)?.filter(SaveFiles::has_pending)
    {
        return Err(listing.explain(&place));
    }
    if size > limits::ROOT_BYTES as u64 {
        let why = format!("is larger than any root, which has up to {} bytes", limits::ROOT_BYTES);
        return Err(Error::corrupt(format!("{place}: {ROOT} {why}")));
    }
    // A root may be large, so it is decoded where it was read, and not copied.
    let mut scratch = Buffer::default();
    let bytes = reader.read(0..size, &mut scratch).during("read", folder, ROOT)?;
    decode(bytes).map_err(|error| Error::decoding(folder, ROOT, error))
}

pub fn read_summary(folder: &ReadFolder) -> Result<Summary> {
    read_root(folder, Summary::decode)
}
