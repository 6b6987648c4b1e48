//! What a checkpoint holds: its tree, its arrays and their layouts.

use serde::{Deserialize, Serialize};
use shardkeep_array::{DType, byte_size};

use super::{Layout, StoredArray, Tiling};
use crate::error::{Result, damaged, ensure};
use crate::{Entry, Role, Tree, limits};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// Its arrays are positions in `arrays`.
    #[serde(with = "flat")]
    pub tree: Tree<usize>,
    pub arrays: Vec<StoredArray>,
    pub layouts: Vec<Layout>,
}

impl Manifest {
    pub fn tiling(&self, array: usize) -> Tiling<'_> {
        let array = &self.arrays[array];
        Tiling::new(array, &self.layouts[array.layout])
    }

    /// Bytes in all arrays.
    pub fn nbytes(&self) -> u64 {
        self.arrays.iter().fold(0, |sum: u64, array| sum.saturating_add(array.info.nbytes() as u64))
    }

    /// Checks the limit on an array's tiles, in a manifest that is otherwise valid.
    pub fn check_tile_counts(&self) -> Result<()> {
        // Most arrays have fewer elements than the limit, and need no closer look.
        let arrays = self.arrays.iter().enumerate();
        let mut large = arrays.filter(|(_, array)| array.info.nbytes() > limits::TILES);
        let fit = large.all(|(array, _)| self.tiling(array).count() <= limits::TILES);
        ensure!(fit, "has an array of more than {} tiles", limits::TILES);
        Ok(())
    }

    /// Checks all that the other methods rely on.
    pub fn validate(&self, processes: usize) -> Result<()> {
        self.tree.validate(self.arrays.len())?;
        for layout in &self.layouts {
            let shards = byte_size(&layout.grid, 1).unwrap_or(0);
            let holders = layout.holders.len();
            let even = shards > 0 && holders > 0 && holders.is_multiple_of(shards);
            ensure!(even, "has a layout without the same number of holders for each shard");
            let known = layout.holders.iter().all(|&holder| (holder as usize) < processes);
            ensure!(known, "has a layout that names a process past the last");
        }
        for StoredArray { info, layout, tile, writers, .. } in &self.arrays {
            let rank = info.shape.len();
            let size = info.dtype.size();
            limits::check_rank(rank)?;
            let layout = self.layouts.get(*layout).filter(|layout| layout.grid.len() <= rank);
            let layout =
                layout.ok_or_else(|| damaged!("has an array without a layout of its rank"))?;
            let padded = byte_size(&info.shape, size).and_then(|_| {
                byte_size(&layout.shard_shape(&info.shape), layout.holders.len().checked_mul(size)?)
            });
            ensure!(padded.is_some(), "has an array of an impossible size");
            let tile_bytes = byte_size(tile, size).unwrap_or(0);
            ensure!(
                tile.len() == rank && tile_bytes > 0,
                "has an array with an impossible tile shape"
            );
            let most = limits::TILE_BYTES;
            ensure!(tile_bytes <= most, "has an impossible tile of more than {most} bytes");
            let known = writers.iter().all(|&(_, replica)| replica < layout.replicas());
            ensure!(known && writers.is_sorted(), "has an array with impossible writers");
            let fits_role = match info.role {
                Role::Bytes | Role::Text => rank == 1 && info.dtype == DType::UInt8,
                Role::Scalar => rank == 0,
                Role::Array | Role::Weak | Role::PrngKey(_) => true,
                Role::Unreadable(_) => false,
            };
            ensure!(fits_role, "has an array whose shape does not fit its role");
        }
        Ok(())
    }
}

/// Trees are stored flat, so that their depth does not depend on a JSON parser's.
pub(super) mod flat {
    use serde::de::Error;
    use serde::{Deserializer, Serializer};

    use super::{Deserialize, Entry, Serialize, Tree};

    pub fn serialize<S: Serializer>(tree: &Tree<usize>, serializer: S) -> Result<S::Ok, S::Error> {
        tree.flatten().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Tree<usize>, D::Error> {
        Tree::unflatten(Vec::<Entry>::deserialize(deserializer)?)
            .map_err(|error| D::Error::custom(format_args!("it {error}")))
    }
}
