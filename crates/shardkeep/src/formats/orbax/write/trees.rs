//! Writes the files of a tree: its arrays, with a checksum after each chunk, and then its metadata.

use shardkeep_array::Casting;
use shardkeep_format::orbax::{Checksums, SHARDINGS, TREE_METADATA};
use shardkeep_format::zarr::{self, Version};

use super::files::put_file;
use super::outline::{Outline, OutputArray};
use crate::Result;
use crate::folder::Folder;
use crate::formats::orbax::whole::DATABASE_LIMITS;
use crate::formats::zarr::write::{ZarrArray, ZarrPlace};
use crate::runtime::Location;

impl<S> Outline<S> {
    /// The tree's arrays, in a database at `location`.
    pub fn zarr_arrays(
        &self,
        location: &Location,
        version: Version,
        compressed: bool,
    ) -> Vec<ZarrArray> {
        let (inline, node) = DATABASE_LIMITS;
        let config =
            format!(r#"{{"max_inline_value_bytes": {inline}, "max_decoded_node_bytes": {node}}}"#);
        let describe = |(name, array): &(String, OutputArray<S>)| {
            let OutputArray { info, chunks, given_dtype, .. } = array;
            // A tree that is only a leaf gives it no name.
            let prefix = if name.is_empty() { String::new() } else { format!("{name}/") };
            let document = match version {
                // It has no codec for checksums, so only zstd's frames have them.
                Version::V2 => zarr::document(version, &info.shape, chunks, info.dtype, compressed),
                Version::V3 => zarr::checked_document(&info.shape, chunks, info.dtype, compressed),
            };
            ZarrArray {
                place: ZarrPlace { location: location.clone(), prefix: Some(prefix) },
                config: config.clone(),
                version,
                document,
                dtype: *given_dtype,
                casting: Casting::Unsafe,
                with_document: true,
            }
        };
        self.arrays.iter().map(describe).collect()
    }

    /// Once the arrays are in `folder`: writes the rest. `_METADATA`, which readers start from, comes
    /// after all that it names. The user's `metadata` is JSON.
    ///
    /// Returns the hashes of the files.
    pub fn write_description(
        &self,
        folder: &Folder,
        version: Version,
        metadata: &str,
    ) -> Result<Checksums> {
        let mut checksums = Checksums::default();
        for (name, contents) in self.description.side_files() {
            // No value depends on the shardings, and Orbax's users edit them for other devices.
            if name != SHARDINGS {
                checksums.add(&name, contents.as_bytes());
            }
            match name.contains('/') {
                true => put_file(folder, &name, contents.as_bytes())?,
                false => folder.put(&name, contents.as_bytes())?,
            }
        }
        folder.sync()?;
        let tree = self.description.tree(version, metadata);
        checksums.add(TREE_METADATA, &tree);
        put_file(folder, TREE_METADATA, &tree).map(|()| checksums)
    }
}
