//! Decides, from shapes and layouts alone, how arrays are tiled and which process writes each tile.
//!
//! Every process computes the same plan without a word to the others.

use std::collections::HashMap;

use shardkeep_array::{Dims, Region};
use shardkeep_format::native::{Layout, Manifest, StoredArray, Tile};
use shardkeep_format::{ArrayInfo, Container, Hash, KeyPath, Tree, Value};

use crate::{Error, Result};

pub(crate) const TILE_BYTES: usize = 1 << 20;
/// Rows shorter than this are slow to copy one by one, so the last axis is cut no finer.
pub(crate) const SHORTEST_ROW: usize = 1 << 10;

/// Each writer of replicated data costs every reader about three requests, besides those for the
/// bytes. So a replica shares in the writing only if it gets this much.
const BYTES_PER_WRITER: u128 = 32 << 20;
/// In a small job more replicas share, for as long as readers times writers stay within this.
const FEW_PAIRS: u32 = 64;

/// An array to save.
#[derive(Clone, Debug)]
pub struct ArraySpec {
    pub info: ArrayInfo,
    /// A position in the layouts given with it.
    pub layout: usize,
    /// Whether each process has a copy of its own, which must be shown to equal the others'.
    pub compare: bool,
}

/// One process's view of a save.
#[derive(Clone)]
pub struct Plan {
    /// Has this process's child alone under each `PerProcess` node.
    pub(crate) manifest: Manifest,
    /// Arrays from this position on are under a `PerProcess` node.
    pub(crate) shared: usize,
    pub(crate) compare: Vec<bool>,
    pub(crate) process: u32,
    pub(crate) processes: u32,
    /// For each spec, its position in the manifest.
    positions: Vec<usize>,
}

impl Plan {
    /// The arrays of `tree` are positions in `specs`, each used once.
    pub fn new(
        tree: &Tree<usize>,
        specs: &[ArraySpec],
        layouts: &[Layout],
        process: u32,
        processes: u32,
    ) -> Result<Self> {
        let tile = |spec: usize, shard| tile_shape(shard, specs[spec].info.dtype.size());
        Self::with_tiles(tree, specs, layouts, (process, processes), tile)
    }

    /// As [`new`](Self::new). `tile` gives the shape of a spec's tiles, from that of its shards.
    pub(crate) fn with_tiles(
        tree: &Tree<usize>,
        specs: &[ArraySpec],
        layouts: &[Layout],
        (process, processes): (u32, u32),
        tile: impl Fn(usize, Dims) -> Dims,
    ) -> Result<Self> {
        let refuse = |why| Error::unsupported(format!("cannot save a tree that {why}"));
        tree.validate(specs.len()).map_err(refuse)?;
        let (shared, private) = sorted_nodes(tree);
        let arrays_of = |nodes: Vec<(_, &Tree<usize>)>| -> Vec<usize> {
            nodes.into_iter().filter_map(|(_, node)| node.as_array().copied()).collect()
        };
        let mut order = arrays_of(shared);
        let shared = order.len();
        order.extend(arrays_of(private));

        let mut table = LayoutTable::default();
        let mut known = vec![None; layouts.len()];
        let mut positions = vec![0; specs.len()];
        let mut arrays = Vec::with_capacity(order.len());
        for (position, &number) in order.iter().enumerate() {
            let ArraySpec { info, layout, .. } = &specs[number];
            positions[number] = position;
            arrays.push(StoredArray {
                info: info.clone(),
                key: position as u32,
                layout: *known[*layout].get_or_insert_with(|| table.add(&layouts[*layout])),
                tile: info.shape.iter().map(|_| 1).collect(),
                writers: Vec::new(),
            });
        }
        let tree = tree.map(&mut |&number| positions[number]);
        let mut manifest = Manifest { tree, arrays, layouts: table.layouts };
        manifest.validate(processes as usize).map_err(refuse)?;
        for (array, &spec) in manifest.arrays.iter_mut().zip(&order) {
            let shard = manifest.layouts[array.layout].shard_shape(&array.info.shape);
            array.tile = tile(spec, shard);
        }
        manifest.check_tile_counts().map_err(refuse)?;
        spread_replicas(&mut manifest, shared, processes);
        let compare = order.iter().map(|&number| specs[number].compare && processes > 1).collect();
        Ok(Self { manifest, shared, compare, process, processes, positions })
    }

    pub(crate) fn position(&self, spec: usize) -> Option<usize> {
        self.positions.get(spec).copied()
    }

    /// The tiles in `region` of an array that this process must see, to write or to compare them.
    pub(crate) fn tiles(&self, array: usize, region: &Region) -> Vec<Tile> {
        let tiling = self.manifest.tiling(array);
        let wanted = |tile: &Tile| self.compare[array] || tile.writer == self.process;
        tiling.overlapping(region).filter(wanted).collect()
    }

    /// Those of the `held` shards of a spec's array that this process must feed.
    pub fn shards(&self, spec: usize, held: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let array = self.positions[spec];
        let tiling = self.manifest.tiling(array);
        held.into_iter()
            .filter(|&shard| !self.tiles(array, &tiling.shard(shard)).is_empty())
            .collect()
    }

    /// For each axis of a spec's array, the indices at which it may be cut into pieces.
    pub fn edges(&self, spec: usize) -> Vec<Vec<usize>> {
        self.manifest.tiling(self.positions[spec]).edges()
    }

    /// Every tile that this process must see, with its array and its size.
    pub fn own_tiles(&self) -> impl Iterator<Item = (usize, Tile, usize)> {
        let held: Vec<_> =
            self.manifest.layouts.iter().map(|l| l.shards_held_by(self.process)).collect();
        self.manifest.arrays.iter().enumerate().flat_map(move |(position, array)| {
            let tiling = self.manifest.tiling(position);
            let tiles =
                held[array.layout].iter().flat_map(|&i| self.tiles(position, &tiling.shard(i)));
            let sized = tiles.map(|tile| (tile.region.len() * array.info.dtype.size(), tile));
            sized.map(|(size, tile)| (position, tile, size)).collect::<Vec<_>>()
        })
    }

    /// Whether this process writes any tile, and does not just compare some.
    pub(crate) fn writes(&self) -> bool {
        self.own_tiles().any(|(_, tile, _)| tile.writer == self.process)
    }

    /// The number of those tiles, and their bytes.
    pub(crate) fn workload(&self) -> (usize, u64) {
        self.own_tiles()
            .fold((0, 0), |(count, bytes), (_, _, size)| (count + 1, bytes + size as u64))
    }

    /// For each node that all processes must agree on, its name and what it is. Processes that agree
    /// have equal outlines, whatever the order of their dicts.
    pub fn outline(&self) -> Vec<(String, String)> {
        let layouts: Vec<_> = self.manifest.layouts.iter().map(describe_layout).collect();
        let describe = |node: &Tree<usize>| match node {
            Tree::Array(position) => {
                let StoredArray { info, layout, .. } = &self.manifest.arrays[*position];
                let place = if self.compare[*position] { "on the host" } else { "global" };
                let ArrayInfo { dtype, shape, role } = info;
                format!("{dtype}{shape:?} {role:?}, {place}, {}", layouts[*layout])
            }
            Tree::Value(value) => format!("{value:?}"),
            Tree::Branch(container, _) => format!("{container:?}"),
            _ => "a function".into(),
        };
        let name = |path: &[&Value]| {
            let untyped =
                path.iter().all(|key| matches!(key, Value::Str(text) if !text.contains('/')));
            let types = if untyped { 0 } else { Hash::of(format!("{path:?}").as_bytes()).0 as u32 };
            // The digits after the tab tell apart paths that have one name.
            format!("{}\t{types}", KeyPath(path))
        };
        let (shared, _) = sorted_nodes(&self.manifest.tree);
        shared.iter().map(|(path, node)| (name(path), describe(node))).collect()
    }
}

fn describe_layout(layout: &Layout) -> String {
    let holders: Vec<_> = layout.holders.iter().flat_map(|holder| holder.to_le_bytes()).collect();
    format!("cut {:?} with placement {:016x}", layout.grid, Hash::of(&holders).0 as u64)
}

type Located<'a> = (Vec<&'a Value>, &'a Tree<usize>);

/// The nodes outside and inside `PerProcess` nodes, each sorted by key path.
fn sorted_nodes(tree: &Tree<usize>) -> (Vec<Located<'_>>, Vec<Located<'_>>) {
    let (mut shared, mut private) = (Vec::new(), Vec::new());
    tree.walk(&mut |path, node| {
        shared.push((path.to_vec(), node));
        let Tree::Branch(Container::PerProcess, children) = node else { return true };
        for (_, child) in children {
            child.walk(&mut |rest, node| {
                private.push(([path, rest].concat(), node));
                true
            });
        }
        false
    });
    shared.sort_by(|(a, _), (b, _)| a.cmp(b));
    private.sort_by(|(a, _), (b, _)| a.cmp(b));
    (shared, private)
}

/// Keeps each distinct layout once.
#[derive(Default)]
pub(super) struct LayoutTable {
    pub layouts: Vec<Layout>,
    positions: HashMap<Layout, usize>,
}

impl LayoutTable {
    pub fn add(&mut self, layout: &Layout) -> usize {
        *self.positions.entry(layout.clone()).or_insert_with(|| {
            self.layouts.push(layout.clone());
            self.layouts.len() - 1
        })
    }
}

/// Halves the longest axis of a shard until it fits a tile. Near-cubes keep a load along any axis
/// from reading much that it does not want.
pub(crate) fn tile_shape(mut shape: Dims, item_size: usize) -> Dims {
    shape.iter_mut().for_each(|n| *n = (*n).max(1));
    while shape.iter().product::<usize>() * item_size > TILE_BYTES {
        let last = shape.len() - 1;
        let axes =
            (0..=last).rev().filter(|&i| i < last || shape[i] * item_size >= 2 * SHORTEST_ROW);
        let longest = axes.max_by_key(|&i| shape[i]).unwrap_or(last);
        shape[longest] = shape[longest].div_ceil(2);
    }
    shape
}

/// Lays the shards of each layout's arrays end to end, and gives each writer an equal stretch.
/// So the bytes are even to within a tile, and most arrays have a single writer for each shard.
fn spread_replicas(manifest: &mut Manifest, shared: usize, processes: u32) {
    let shard_bytes = |manifest: &Manifest, array: &StoredArray| {
        let shard = manifest.layouts[array.layout].shard_shape(&array.info.shape);
        (shard.iter().product::<usize>() * array.info.dtype.size()) as u128
    };
    let mut totals = vec![0; manifest.layouts.len()];
    for array in &manifest.arrays[..shared] {
        totals[array.layout] += shard_bytes(manifest, array);
    }
    let few_writers = u128::from(FEW_PAIRS / processes.max(1)).max(1);
    let mut starts = vec![0; totals.len()];
    for position in 0..shared {
        let array = &manifest.arrays[position];
        let layout = array.layout;
        let bytes = shard_bytes(manifest, array);
        let shards_each = (manifest.layouts[layout].holders.len() / processes as usize).max(1);
        let bytes_each = totals[layout] * shards_each as u128;
        let useful = (bytes_each / BYTES_PER_WRITER).max(few_writers);
        let replicas = useful.min(manifest.layouts[layout].replicas() as u128);
        if replicas == 1 || bytes == 0 {
            continue;
        }
        let tiles = manifest.tiling(position).tiles_per_shard();
        let mut writers: Vec<(usize, usize)> = Vec::new();
        for tile in 0..tiles {
            let middle = starts[layout] + bytes * (2 * tile as u128 + 1) / (2 * tiles as u128);
            let replica = (middle * replicas / totals[layout]) as usize;
            if replica != writers.last().map_or(0, |&(_, last)| last) {
                writers.push((tile, replica));
            }
        }
        starts[layout] += bytes;
        manifest.arrays[position].writers = writers;
    }
}

#[cfg(test)]
mod tests {
    use shardkeep_array::DType;
    use shardkeep_format::Role;

    use super::*;

    fn plan(shapes: &[&[usize]], reverse: bool, process: u32) -> Plan {
        let spec = |shape: &&[usize]| ArraySpec {
            info: ArrayInfo { shape: (*shape).into(), dtype: DType::Float32, role: Role::Array },
            layout: 0,
            compare: false,
        };
        let mut children: Vec<_> = (0..shapes.len()).map(|i| (i as i64, Tree::Array(i))).collect();
        if reverse {
            children.reverse();
        }
        let layout = Layout { grid: [2][..].into(), holders: (0..6).collect(), sharding: None };
        let specs: Vec<_> = shapes.iter().map(spec).collect();
        Plan::new(&Tree::dict(children), &specs, &[layout], process, 6).unwrap()
    }

    #[test]
    fn replicated_bytes_are_written_once_and_spread_evenly() {
        let shapes: Vec<&[usize]> = [&[4096, 1024][..], &[8], &[500, 500], &[2, 0]].repeat(5);
        let loads: Vec<_> =
            (0..6).map(|process| plan(&shapes, false, process).workload().1).collect();
        assert_eq!(loads.iter().sum::<u64>(), plan(&shapes, false, 0).manifest.nbytes());
        let (least, most) = (loads.iter().min().unwrap(), loads.iter().max().unwrap());
        assert!(most - least <= TILE_BYTES as u64, "{loads:?}");
    }

    #[test]
    fn in_a_large_job_only_as_many_replicas_write_as_the_bytes_deserve() {
        let writers = |mebibytes: usize| {
            let (shape, dtype) = ([mebibytes << 10, 256][..].into(), DType::Float32);
            let info = ArrayInfo { shape, dtype, role: Role::Array };
            let specs = [ArraySpec { info, layout: 0, compare: false }];
            let layout =
                Layout { grid: Dims::default(), holders: (0..4096).collect(), sharding: None };
            let plan = Plan::new(&Tree::Array(0), &specs, &[layout], 0, 4096).unwrap();
            plan.manifest.arrays[0].writers.len() + 1
        };
        assert_eq!([1, 63, 1 << 10, 1 << 20].map(writers), [1, 1, 32, 4096]);
    }

    #[test]
    fn the_order_of_a_dict_does_not_change_the_plan() {
        let shapes: [&[usize]; 3] = [&[4096, 1024], &[8], &[2000, 500]];
        let (forward, backward) = (plan(&shapes, false, 0), plan(&shapes, true, 1));
        assert_eq!(forward.manifest.arrays, backward.manifest.arrays);
        assert_eq!(forward.outline(), backward.outline());
    }

    #[test]
    fn tiles_are_near_cubes_with_rows_worth_copying() {
        let tile = |shape: &[usize]| tile_shape(shape.into(), 4).to_vec();
        assert_eq!(tile(&[4096, 4096]), [512, 512]);
        assert_eq!(tile(&[1 << 30]), [1 << 18]);
        assert_eq!(tile(&[64, 64, 64, 64]), [16, 16, 16, 64]);
        assert_eq!(tile(&[0, 3]), [1, 3]);
    }
}
