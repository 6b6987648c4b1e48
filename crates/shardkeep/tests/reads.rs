//! What a load returns, and what it asks of the storage for that.
#![allow(clippy::unwrap_used)]

use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shardkeep::engine::format::Hash;
use shardkeep::engine::format::native::{Layout, ROOT};
use shardkeep::engine::store::faulty::{FaultyStore, Outcome};
use shardkeep::engine::store::{Features, LocalStore};
use shardkeep::engine::{Folder, ReadFolder, open_in, save_to};
use shardkeep::{Array, Checkpoint, Compression, DType, LoadOptions, Region, SaveOptions, Tree};

/// Each element of `region` as its row-major position in `shape`.
fn positions(shape: &[usize], region: &Region) -> Vec<u8> {
    let mut positions = vec![0];
    for (range, n) in region.ranges().zip(shape) {
        positions =
            positions.iter().flat_map(|outer| range.clone().map(move |i| outer * n + i)).collect();
    }
    positions.iter().flat_map(|&position| (position as u32).to_le_bytes()).collect()
}

fn counting(shape: &[usize], grid: &[usize]) -> Tree<Array> {
    let shards = Layout { grid: grid.into(), holders: Vec::new(), sharding: None }.shards(shape);
    let shards = (0..grid.iter().product()).map(|i| positions(shape, &shards.cell(i)));
    Tree::Array(Array::sharded(DType::UInt32, shape, grid, shards).unwrap())
}

fn with(compression: Compression) -> SaveOptions {
    let mut options = SaveOptions::default();
    options.compression = compression;
    options
}

fn watched(path: &Path, delay: Duration) -> FaultyStore {
    FaultyStore::new(LocalStore::new(path.to_owned(), Features::default()), move |_, _| {
        std::thread::sleep(delay);
        Outcome::Succeed
    })
}

fn bytes_read(store: &FaultyStore, extension: &str) -> u64 {
    let log = store.log();
    log.iter()
        .filter(|op| op.file.ends_with(extension))
        .map(|op| op.range.end - op.range.start)
        .sum()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_region_of_unevenly_cut_arrays_reads_back(
        axes in prop::collection::vec((0..140usize, 1..4usize, 0.0..1.0f64, 0.0..1.0f64), 0..4),
        compression in prop::sample::select(&[Compression::None, Compression::Float][..]),
    ) {
        let (shape, grid): (Vec<_>, Vec<_>) = axes.iter().map(|axis| (axis.0, axis.1)).unzip();
        let at = |n: usize, share: f64| (n as f64 * share).round() as usize;
        let region = Region::new(axes.iter().map(|&(n, _, a, b)| at(n, a.min(b))..at(n, a.max(b))));
        let folder = tempfile::tempdir().unwrap();
        shardkeep::save(folder.path(), &counting(&shape, &grid), &with(compression)).unwrap();
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let read = checkpoint.read(&[(&checkpoint.leaves()[0], region.clone())], &LoadOptions::default());
        prop_assert!(read.unwrap()[0].bytes() == Some(&positions(&shape, &region)));
    }

    #[test]
    fn a_root_with_a_true_checksum_and_false_numbers_never_panics(
        edits in prop::collection::vec((0..1000usize, prop::sample::select(&[0, 1, 2, 7, 1 << 20, u64::MAX][..])), 1..3),
    ) {
        let folder = tempfile::tempdir().unwrap();
        shardkeep::save(folder.path(), &Tree::list([counting(&[6, 4], &[2, 2])]), &with(Compression::None)).unwrap();
        let root = std::fs::read_to_string(folder.path().join(ROOT)).unwrap();
        let mut json: serde_json::Value = serde_json::from_str(root.split_once('\n').unwrap().1).unwrap();
        for (which, number) in edits {
            let mut numbers = numbers_in(&mut json);
            *numbers.swap_remove(which % numbers.len()) = number.into();
        }
        let body = json.to_string();
        std::fs::write(folder.path().join(ROOT), format!("shardkeep {}\n{body}", Hash::of(body.as_bytes()))).unwrap();
        if let Ok(checkpoint) = Checkpoint::open(folder.path()) && checkpoint.verify().is_ok() {
            prop_assert!(checkpoint.load(&LoadOptions::default()).is_ok());
        }
    }
}

fn numbers_in(json: &mut serde_json::Value) -> Vec<&mut serde_json::Value> {
    match json {
        serde_json::Value::Number(_) => vec![json],
        serde_json::Value::Array(items) => items.iter_mut().flat_map(numbers_in).collect(),
        serde_json::Value::Object(fields) => fields.values_mut().flat_map(numbers_in).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn a_load_reads_only_the_tiles_that_it_needs_and_each_once() {
    let folder = tempfile::tempdir().unwrap();
    shardkeep::save(folder.path(), &counting(&[2048, 2048], &[2]), &with(Compression::None))
        .unwrap();
    let store = watched(folder.path(), Duration::ZERO);
    let checkpoint = open_in(ReadFolder::new(store.clone())).unwrap();
    let leaf = &checkpoint.leaves()[0];
    let columns =
        [0..100, 100..512, 50..200].map(|columns| (leaf, Region::new([0..2048, columns])));
    checkpoint.read(&columns, &LoadOptions::default()).unwrap();
    assert_eq!(bytes_read(&store, ".pack"), 2048 * 512 * 4);
}

#[test]
fn one_leaf_of_many_needs_one_page_of_the_index() {
    let folder = tempfile::tempdir().unwrap();
    let tree = Tree::list((0..10_000).map(|_| counting(&[4], &[])));
    shardkeep::save(folder.path(), &tree, &SaveOptions::default()).unwrap();
    let store = watched(folder.path(), Duration::ZERO);
    let mut options = LoadOptions::default();
    options.select = Some(vec!["7777".into()]);
    open_in(ReadFolder::new(store.clone())).unwrap().load(&options).unwrap();
    assert_eq!(bytes_read(&store, ".pack"), 16);
    assert!(bytes_read(&store, ".index") < 10_000 * 48 / 15);
}

#[test]
fn auto_compresses_when_the_storage_is_slow() {
    let folder = tempfile::tempdir().unwrap();
    let store = watched(folder.path(), Duration::from_millis(200));
    let mut options = with(Compression::Auto);
    options.memory_limit = Some(16 << 20);
    let report = save_to(Folder::new(store), &counting(&[16 << 20], &[]), &options).unwrap();
    assert!(report.stored_bytes < report.nbytes * 4 / 5, "{report:?}");
}
