//! What the engine needs to know of another library's format.

use shardkeep_format::Tree;

use super::builder::Builder;
use super::conversion::{Conversion, ConvertTarget};
use super::verdict::State;
use crate::Result;
use crate::folder::{Folder, Listing, ReadFolder};
use crate::read::{Format, not_written};

/// A folder whose format is to be found.
pub(crate) struct Candidate {
    pub names: Listing,
    /// The folder that it is in, and its name there. The root of a bucket has none.
    pub parent: Option<(ReadFolder, String)>,
}

/// The tree of a checkpoint, or `None` if it is not of the format that was tried.
pub(crate) type Opened = Option<Tree<usize>>;

/// One format's detection, reader and writer. A format implements the methods that apply to it.
///
/// A reader adds the checkpoint's arrays to the builder and returns its tree. It reads metadata
/// only: the loader fetches the elements.
pub(crate) trait Adapter: Sync {
    fn format(&self) -> Format;

    /// Files that make their folder a checkpoint of this format, and are of no use alone.
    fn metadata_files(&self) -> &'static [&'static str] {
        &[]
    }

    /// Those of a folder's `names` that may each be a whole checkpoint. If there is no doubt which
    /// is meant, opening the folder opens that file.
    fn model_files<'a>(&self, _names: &'a Listing) -> Vec<&'a str> {
        Vec::new()
    }

    /// Whether a folder with these `names` is a finished checkpoint of this format, or a save that
    /// has yet to end. A format without markers says nothing, and is finished if it can be opened.
    fn state(&self, _files: &ReadFolder, _names: &Listing) -> Result<Option<State>> {
        Ok(None)
    }

    fn open_folder(&self, _builder: &mut Builder, _folder: &Candidate) -> Result<Opened> {
        Ok(None)
    }

    /// `start` has the file's first 32 bytes, or all if there are fewer.
    fn open_file(&self, _builder: &mut Builder, _name: &str, _start: &[u8]) -> Result<Opened> {
        Ok(None)
    }

    /// Does a conversion to this format, and returns the bytes in the new files.
    fn write(&self, _conversion: &Conversion<'_>, _target: ConvertTarget) -> Result<u64> {
        Err(not_written(self.format().name()))
    }

    /// Those of a folder's `names` that a killed conversion wrote and that no commit needs, in the
    /// order in which to remove them.
    fn leftovers(&self, _store: &Folder, _names: &[String]) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}
