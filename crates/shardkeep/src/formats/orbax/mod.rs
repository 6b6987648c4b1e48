//! Orbax's pytrees and steps.

pub(crate) mod committed;
mod grain;
pub(crate) mod ownership;
mod read;
pub(crate) mod step;
mod tree;
pub(crate) mod whole;
pub(crate) mod write;

use shardkeep_format::orbax::{STEP_METADATA, TREE_METADATA};

use super::adapter::{Adapter, Candidate, Opened};
use super::builder::Builder;
use super::conversion::{Conversion, ConvertTarget};
use super::verdict::State;
use crate::Result;
use crate::folder::{Folder, Listing, ReadFolder};
use crate::read::Format;

pub(super) struct Orbax;

impl Adapter for Orbax {
    fn format(&self) -> Format {
        Format::Orbax
    }

    fn metadata_files(&self) -> &'static [&'static str] {
        &[STEP_METADATA, TREE_METADATA]
    }

    fn state(&self, files: &ReadFolder, names: &Listing) -> Result<Option<State>> {
        step::state(files, names)
    }

    fn open_folder(&self, builder: &mut Builder, folder: &Candidate) -> Result<Opened> {
        let parent = folder.parent.as_ref().map(|(files, name)| step::ParentInfo::of(files, name));
        read::open(builder, &folder.names, &parent.transpose()?.unwrap_or_default())
    }

    fn write(&self, conversion: &Conversion<'_>, target: ConvertTarget) -> Result<u64> {
        write::convert(conversion, target)
    }

    fn leftovers(&self, store: &Folder, names: &[String]) -> Result<Vec<String>> {
        write::uncommitted(store, names)
    }
}
