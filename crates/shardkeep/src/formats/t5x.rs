//! T5X's checkpoints: a msgpack file of Flax's, and beside it a zarr folder for each large array.

use shardkeep_format::Tree;
use shardkeep_format::orbax::{STEP_METADATA, TREE_METADATA};
use shardkeep_format::t5x::{FILE, is_announced_by};

use super::adapter::{Adapter, Candidate, Opened};
use super::builder::Builder;
use super::flax::read::{ORBAX_PLACEHOLDER, document, has_placeholder};
use crate::Result;
use crate::read::Format;

pub(super) struct T5x;

impl Adapter for T5x {
    fn format(&self) -> Format {
        Format::T5x
    }

    fn open_folder(&self, builder: &mut Builder, folder: &Candidate) -> Result<Opened> {
        let names = &folder.names;
        if !names.has(FILE) || names.has(TREE_METADATA) || names.has(STEP_METADATA) {
            return Ok(None);
        }
        let Some(mut reader) = builder.files.open_if_there(FILE)? else { return Ok(None) };
        let start = builder.files.start(FILE, &mut *reader)?;
        self.open_file(builder, FILE, &start)
    }

    fn open_file(&self, builder: &mut Builder, name: &str, start: &[u8]) -> Result<Opened> {
        if name != FILE || !is_announced_by(start) {
            return Ok(None);
        }
        // Older versions of Orbax wrote a file of that name, whose tree may start alike.
        let is_t5xs = |tree: &Tree<usize>| {
            ["version", "optimizer"].iter().all(|key| tree.get(*key).is_some())
                && !has_placeholder(tree, ORBAX_PLACEHOLDER)
        };
        document(builder, name).map(|tree| Some(tree).filter(is_t5xs))
    }
}
