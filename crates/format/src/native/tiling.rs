//! Where each tile of an array lies, and which process wrote it.
//!
//! An array is cut into shards by its layout, and each shard into tiles. All of it follows from the
//! root, so a reader opens only the indexes that have what it wants.

use serde::{Deserialize, Serialize};
use shardkeep_array::{Dims, Grid, Region};

use super::StoredArray;

/// How the saving program spelt a sharding. It is kept for people to read, and for nothing else.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SavedSharding {
    /// The names and sizes of the mesh's axes.
    pub mesh: Vec<(String, usize)>,
    /// For each leading axis of the array, the mesh axes that split it.
    pub spec: Vec<Vec<String>>,
}

/// As in `P('data', None) on data=2, model=4`.
impl std::fmt::Display for SavedSharding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let part = |names: &Vec<String>| match &names[..] {
            [] => "None".into(),
            [name] => format!("'{name}'"),
            names => format!("('{}')", names.join("', '")),
        };
        let spec: Vec<_> = self.spec.iter().map(part).collect();
        let mesh: Vec<_> = self.mesh.iter().map(|(name, size)| format!("{name}={size}")).collect();
        write!(f, "P({}) on {}", spec.join(", "), mesh.join(", "))
    }
}

/// How arrays are cut into shards, and which processes held each. Arrays of any shape share one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layout {
    /// Shards along each leading axis. Later axes are not cut.
    pub grid: Dims,
    /// For each shard in row-major order, the same number of processes that held it.
    pub holders: Vec<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sharding: Option<SavedSharding>,
}

impl Layout {
    /// Processes that hold each shard.
    pub fn replicas(&self) -> usize {
        self.holders.len() / self.grid.iter().product::<usize>()
    }

    pub fn shards_held_by(&self, process: u32) -> Vec<usize> {
        let shards = self.holders.chunks(self.replicas()).enumerate();
        shards.filter(|(_, holders)| holders.contains(&process)).map(|(shard, _)| shard).collect()
    }

    /// The shape of an unclipped shard of an array.
    pub fn shard_shape(&self, shape: &[usize]) -> Dims {
        shape.iter().zip(self.cuts()).map(|(n, cuts)| n.div_ceil(cuts)).collect()
    }

    /// The shards of an array.
    pub fn shards(&self, shape: &[usize]) -> Grid {
        let counts = self.cuts().take(shape.len()).collect();
        Grid::new(Region::whole(shape), self.shard_shape(shape), counts)
    }

    fn cuts(&self) -> impl Iterator<Item = usize> {
        self.grid.iter().copied().chain(std::iter::repeat(1))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tile {
    /// Unique within the array.
    pub number: u64,
    pub region: Region,
    /// The process whose index lists this tile.
    pub writer: u32,
}

/// The tiles of one array.
#[derive(Clone)]
pub struct Tiling<'a> {
    array: &'a StoredArray,
    holders: &'a [u32],
    replicas: usize,
    shards: Grid,
    /// Tiles along each axis of a shard.
    counts: Dims,
}

impl<'a> Tiling<'a> {
    pub fn new(array: &'a StoredArray, layout: &'a Layout) -> Self {
        let shard = layout.shard_shape(&array.info.shape);
        Self {
            array,
            holders: &layout.holders,
            replicas: layout.replicas(),
            shards: layout.shards(&array.info.shape),
            counts: shard.iter().zip(&array.tile).map(|(n, &tile)| n.div_ceil(tile)).collect(),
        }
    }

    pub fn tiles_per_shard(&self) -> usize {
        self.counts.iter().product()
    }

    /// The tiles in all shards, with those that are clipped to nothing.
    pub fn count(&self) -> usize {
        self.tiles_per_shard() * self.shards.count()
    }

    /// The tiles that share an element with `region`, by ascending number.
    pub fn overlapping(&self, region: &Region) -> impl Iterator<Item = Tile> {
        self.clone().into_overlapping(region)
    }

    pub fn into_overlapping(self, region: &Region) -> impl Iterator<Item = Tile> {
        self.shards.overlapping(region).flat_map(move |shard| {
            let array = self.array;
            let tiles = self.tiles_of(shard);
            let first = shard * self.tiles_per_shard();
            let holders = &self.holders[shard * self.replicas..];
            tiles.overlapping(region).map(move |tile| Tile {
                number: (first + tile) as u64,
                region: tiles.cell(tile),
                writer: holders[replica_of(array, tile)],
            })
        })
    }

    /// The region of the tile with this number, if there is one.
    pub fn region_of(&self, number: u64) -> Option<Region> {
        let shard = (number as usize).checked_div(self.tiles_per_shard())?;
        (shard < self.holders.len() / self.replicas)
            .then(|| self.tiles_of(shard).cell(number as usize % self.tiles_per_shard()))
    }

    /// The region of one shard.
    pub fn shard(&self, shard: usize) -> Region {
        self.shards.cell(shard)
    }

    /// For each axis, the indices at which a tile starts.
    pub fn edges(&self) -> Vec<Vec<usize>> {
        if self.array.info.nbytes() == 0 {
            return vec![Vec::new(); self.array.info.shape.len()];
        }
        let shard = self.shards.cell(0);
        let axes = self.array.info.shape.iter().zip(shard.shape()).zip(&self.array.tile);
        axes.map(|((&n, &shard), &tile)| {
            let shards = (0..n).step_by(shard.max(1));
            shards.flat_map(|start| (start..(start + shard).min(n)).step_by(tile)).collect()
        })
        .collect()
    }

    fn tiles_of(&self, shard: usize) -> Grid {
        Grid::new(self.shards.cell(shard), self.array.tile.clone(), self.counts.clone())
    }
}

fn replica_of(StoredArray { writers, .. }: &StoredArray, tile: usize) -> usize {
    writers[..writers.partition_point(|&(first, _)| first <= tile)].last().map_or(0, |run| run.1)
}
