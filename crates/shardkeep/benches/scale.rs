//! Drives the planner, the index and the root for a job far larger than this machine, without data.
//!
//! `cargo bench --bench scale [-- PROCESSES]`

use std::collections::BTreeSet;
use std::time::Instant;

use shardkeep::engine::format::codec::Codec;
use shardkeep::engine::format::native::{Index, Layout, Notes, ROOT, Record, Root, TileKey};
use shardkeep::engine::format::{ArrayInfo, Hash, Role};
use shardkeep::engine::store::IfExists;
use shardkeep::engine::{ArraySpec, Location, Plan, ProcessReport, Transaction, assemble};
use shardkeep::{DType, Tree};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const DEVICES_PER_PROCESS: usize = 4;
/// Processes whose planning is timed. Each plans alone, so a few stand for all.
const SAMPLES: usize = 8;

/// A mesh with the axes (replica, fsdp, tensor), of which tensor stays within a process.
struct Mesh {
    replicas: usize,
    fsdp: usize,
}

impl Mesh {
    /// Rows by fsdp and columns by tensor; the other way round; and not cut at all.
    fn layouts(&self) -> [Layout; 3] {
        let holders = |part: usize| (0..self.replicas).map(move |r| (r * self.fsdp + part) as u32);
        let layout =
            |grid: &[usize], holders| Layout { grid: grid.into(), holders, sharding: None };
        let shards = 0..self.fsdp * DEVICES_PER_PROCESS;
        let by_rows = shards.clone().flat_map(|shard| holders(shard / DEVICES_PER_PROCESS));
        let by_columns = shards.flat_map(|shard| holders(shard % self.fsdp));
        [
            layout(&[self.fsdp, DEVICES_PER_PROCESS], by_rows.collect()),
            layout(&[DEVICES_PER_PROCESS, self.fsdp], by_columns.collect()),
            layout(&[], (0..(self.replicas * self.fsdp) as u32).collect()),
        ]
    }
}

/// A mixture of experts: bfloat16 weights, and two float32 moments of each.
fn train_state() -> (Tree<usize>, Vec<ArraySpec>) {
    let (width, hidden) = (4096, 5120);
    let mut layer = vec![("attention/qkv".to_owned(), vec![width, 3 * width], 0)];
    layer.push(("attention/out".into(), vec![width, width], 1));
    layer.extend(["before", "after"].map(|norm| (format!("norm_{norm}/scale"), vec![width], 2)));
    for expert in 0..16 {
        layer.extend(
            ["gate", "up"].map(|part| (format!("expert_{expert}/{part}"), vec![width, hidden], 0)),
        );
        layer.push((format!("expert_{expert}/down"), vec![hidden, width], 1));
    }
    let mut specs = Vec::new();
    let mut group = |dtype| {
        Tree::list((0..65).map(|_| {
            Tree::dict(layer.iter().map(|(name, shape, layout)| {
                let info = ArrayInfo { shape: shape[..].into(), dtype, role: Role::Array };
                specs.push(ArraySpec { info, layout: *layout, compare: false });
                (name.as_str(), Tree::Array(specs.len() - 1))
            }))
        }))
    };
    let dtypes = [("params", DType::BFloat16), ("mu", DType::Float32), ("nu", DType::Float32)];
    (Tree::dict(dtypes.map(|(name, dtype)| (name, group(dtype)))), specs)
}

/// All that a process does in a save but for moving data: its message to the primary, and its bytes.
fn plan_and_index(plan: &Plan) -> Outcome<(Vec<u8>, u64)> {
    std::hint::black_box(plan.outline());
    let (mut records, mut offset) = (Vec::new(), 0);
    for (array, tile, length) in plan.own_tiles() {
        let (key, length) = (TileKey { array: array as u32, tile: tile.number }, length as u32);
        records.push(Record {
            key,
            pack: 0,
            offset,
            length,
            padding: 0,
            codec: Codec::Raw,
            hash: Hash(0),
            sketch: Default::default(),
        });
        offset += u64::from(length);
    }
    let (_, index) = Index::encode(&[offset], &mut records);
    Ok((ProcessReport::new(plan, Some(index), offset, Vec::new()).encode()?, offset))
}

/// The indexes that `process` opens to load, on the same mesh, the arrays of the given layouts.
fn indexes_opened(root: &Root, process: u32, wanted: impl Fn(&Layout) -> bool) -> usize {
    let manifest = &root.manifest;
    let held: Vec<_> =
        manifest.layouts.iter().map(|layout| layout.shards_held_by(process)).collect();
    let mut writers = BTreeSet::new();
    for (position, array) in manifest.arrays.iter().enumerate() {
        let tiling = manifest.tiling(position);
        for &shard in held[array.layout].iter().filter(|_| wanted(&manifest.layouts[array.layout]))
        {
            writers.extend(tiling.overlapping(&tiling.shard(shard)).map(|tile| tile.writer));
        }
    }
    writers.len()
}

fn simulate(mesh: &Mesh) -> Outcome<()> {
    let ((tree, specs), layouts) = (train_state(), mesh.layouts());
    let processes = mesh.replicas * mesh.fsdp;
    let plan =
        |process: usize| Plan::new(&tree, &specs, &layouts, process as u32, processes as u32);
    let (mut slowest, mut messages, mut loads) = (0.0f64, Vec::new(), BTreeSet::new());
    for process in (0..SAMPLES).map(|i| i * (processes - 1) / (SAMPLES - 1)) {
        let began = Instant::now();
        let (message, bytes) = plan_and_index(&plan(process)?)?;
        slowest = slowest.max(began.elapsed().as_secs_f64());
        messages.push(message);
        loads.insert(bytes >> 20);
    }

    let folder = tempfile::tempdir()?;
    let (primary, store) = (plan(0)?, Location::new(folder.path(), &Vec::new())?.folder()?);
    let transaction = Transaction::begin(store.clone(), IfExists::Fail)?;
    let began = Instant::now();
    let committed = transaction.finish(|id| {
        let reports =
            messages.iter().cycle().take(processes).map(|message| ProcessReport::decode(message));
        assemble(&primary, id, Notes::default(), &reports.collect::<Result<Vec<_>, _>>()?)
    })?;
    let commit = began.elapsed().as_secs_f64();
    let root = Root::decode(&std::fs::read(folder.path().join(ROOT))?)?;

    let last = processes as u32 - 1;
    println!("{processes} processes, {} replicas", mesh.replicas);
    println!("  leaves                {}", specs.len());
    println!("  parameters            {:.1} billion", committed.nbytes as f64 / 10e9);
    println!("  root                  {:.2} MB", committed.root_bytes as f64 / 1e6);
    println!("  planning and index    {slowest:.3} s on the slowest sampled process");
    println!("  commit                {commit:.3} s on the primary");
    println!("  message to primary    {} bytes", messages[0].len());
    println!("  MiB per process       {loads:?}");
    println!(
        "  indexes, sharded      {}",
        indexes_opened(&root, last, |layout| !layout.grid.is_empty())
    );
    println!("  indexes, all leaves   {}", indexes_opened(&root, last, |_| true));
    Ok(())
}

fn main() -> Outcome<()> {
    let processes = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(4096);
    [1, 8]
        .into_iter()
        .try_for_each(|replicas| simulate(&Mesh { replicas, fsdp: processes / replicas }))
}
