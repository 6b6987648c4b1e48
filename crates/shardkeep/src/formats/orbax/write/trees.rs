//! Writes the files of a tree: its arrays, with a checksum after each chunk, and then its metadata.

use shardkeep_array::Casting;
use shardkeep_format::orbax::TREE_METADATA;
use shardkeep_format::zarr::{self, Version};
use shardkeep_store::Store;

use super::files::put_file;
use super::outline::{Outline, OutputArray};
use crate::Result;
use crate::error::During;
use crate::formats::zarr::write::{ZarrArray, ZarrPlace};
use crate::runtime::Location;

/// As Orbax sets them, so that reading a leaf's metadata takes few requests.
const OCDBT_CONFIG: &str =
    r#"{"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 100000000}"#;

impl<S> Outline<S> {
    /// The tree's arrays, in a database at `location`.
    pub fn zarr_arrays(&self, location: &Location, compressed: bool) -> Vec<ZarrArray> {
        let describe = |(name, array): &(String, OutputArray<S>)| {
            let OutputArray { info, chunks, given_dtype, .. } = array;
            // A tree that is only a leaf gives it no name.
            let prefix = if name.is_empty() { String::new() } else { format!("{name}/") };
            ZarrArray {
                place: ZarrPlace { location: location.clone(), prefix: Some(prefix) },
                config: OCDBT_CONFIG.into(),
                version: Version::V3,
                document: zarr::checked_document(&info.shape, chunks, info.dtype, compressed),
                dtype: *given_dtype,
                casting: Casting::Unsafe,
                with_document: true,
            }
        };
        self.arrays.iter().map(describe).collect()
    }

    /// Once the arrays are in `folder`: writes the rest. `_METADATA`, which readers start from, comes
    /// after all that it names. The user's `metadata` is JSON.
    pub fn describe_in(&self, folder: &dyn Store, metadata: &str) -> Result<()> {
        for (name, contents) in self.description.side_files() {
            match name.contains('/') {
                true => put_file(folder, &name, contents.as_bytes())?,
                false => folder.put(&name, contents.as_bytes()).during("write", folder, &name)?,
            }
        }
        folder.sync_folder().during("sync", folder, "")?;
        put_file(folder, TREE_METADATA, &self.description.tree(metadata))
    }
}
