//! What JAX's `pytree_serialization` writes: a JSON file with the tree, and zarr arrays in OCDBT.

use shardkeep_format::jax_pytree::{ARRAYS, FILE, decode};
use shardkeep_format::ocdbt::MANIFEST;
use shardkeep_format::zarr::Version;

use super::adapter::{Adapter, Candidate, Opened};
use super::builder::{Builder, replace_arrays};
use super::ocdbt::keys::Keys;
use super::zarr::read::{Absent, Zarr};
use crate::Result;
use crate::read::Format;

pub(super) struct JaxPytree;

impl Adapter for JaxPytree {
    fn format(&self) -> Format {
        Format::Jax
    }

    fn metadata_files(&self) -> &'static [&'static str] {
        &[FILE]
    }

    fn open_folder(&self, builder: &mut Builder, folder: &Candidate) -> Result<Opened> {
        if !folder.names.has(FILE) {
            return Ok(None);
        }
        let tree = builder.decode(FILE, decode)?.ok_or_else(|| builder.files.missing(FILE))?;
        let mut leaves = Vec::new();
        let tree = tree.map(&mut |leaf| {
            leaves.push(leaf.to_string());
            leaves.len() - 1
        });
        if leaves.is_empty() {
            return Ok(Some(tree));
        }
        let files = builder.files.clone();
        let keys = Keys::database_in(&files, ARRAYS)?;
        let keys = keys.ok_or_else(|| files.missing(&format!("{ARRAYS}/{MANIFEST}")))?;
        let arrays = builder.in_parallel(&leaves, |leaf| {
            let found = match Zarr::open(&keys, leaf, Version::V3)? {
                None => Zarr::open(&keys, leaf, Version::V2)?,
                found => found,
            };
            let mut zarr = found.ok_or_else(|| files.missing(&keys.name(leaf)))?;
            // The format has no commit, so a save that was killed looks like one of fill values.
            if zarr.absent == Absent::Fill {
                zarr.absent = Absent::Suspect;
            }
            Ok(zarr)
        })?;
        let added: Vec<_> = arrays.into_iter().map(|zarr| builder.add_zarr(zarr)).collect();
        replace_arrays(tree, &mut |array| Ok(added[array].clone())).map(Some)
    }
}
