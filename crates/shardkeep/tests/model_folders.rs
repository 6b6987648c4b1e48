//! A model's weights, config and tokenizer, under a fault at every operation of their conversion.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use shardkeep::engine::store::faulty::{FaultyStore, Outcome};
use shardkeep::engine::store::{Features, LocalStore};
use shardkeep::engine::{Cleanup, ConvertTarget, Folder, Location, Monitor, Source, convert_to};
use shardkeep::{Array, ConvertOptions, DType, Format, SaveOptions, Tree};
use tempfile::TempDir;

const NOTES: &str = "README.md";
const ENTRIES: [&str; 3] =
    ["model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Whole,
    Shards,
    Adapter,
}

type Files = BTreeMap<String, Vec<u8>>;

/// Two generations of a model, which differ in every file.
struct Bench {
    root: TempDir,
    is_bucket: bool,
}

impl Bench {
    fn new(is_bucket: bool) -> Self {
        // Thousands of syncs cost nothing in memory.
        let root = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let bench = Self { root, is_bucket };
        for generation in [1, 2] {
            let array = Array::new(DType::UInt8, &[2, 2], vec![generation; 4]).unwrap();
            let leaves = ["q.lora_A.weight", "q.lora_B.weight"];
            let tree = Tree::dict(leaves.map(|name| (name, Tree::Array(array.clone()))));
            let (saved, model) = (bench.path("saved"), bench.path(generation));
            let _ = fs::remove_dir_all(&saved);
            shardkeep::save(&saved, &tree, &SaveOptions::default()).unwrap();
            let mut options = ConvertOptions::default();
            options.to = Format::Safetensors;
            shardkeep::convert(&saved, &model, &options).unwrap();
            for name in ["config.json", "tokenizer.json"] {
                fs::write(model.join(name), format!(r#"{{"generation": {generation}}}"#)).unwrap();
            }
        }
        bench
    }

    fn path(&self, name: impl ToString) -> PathBuf {
        self.root.path().join(name.to_string())
    }

    /// The target's folder, which fails as `judge` says of each operation's number.
    fn target(&self, judge: impl Fn(usize) -> Outcome + Send + Sync + 'static) -> FaultyStore {
        let local = LocalStore::new(self.path("target"), Features::default());
        let store = FaultyStore::new(local, move |number, _| judge(number));
        if self.is_bucket { store.posing_as_bucket() } else { store }
    }

    fn convert(&self, generation: u8, kind: Kind, store: FaultyStore) -> shardkeep::Result<()> {
        let mut options = ConvertOptions::default();
        options.overwrite = true;
        if kind == Kind::Adapter {
            options.to = Format::Peft;
            options.peft = Some(format!(r#"{{"lora_alpha": {generation}}}"#));
        } else {
            options.to = Format::Safetensors;
            options.template = Some(self.path(generation));
            options.max_shard_size = (kind == Kind::Shards).then_some(4);
        }
        let source = Source::open(&Location::new(self.path(generation), &Vec::new())?)?;
        let location = Location::new(self.path("target"), &Vec::new())?;
        let target = ConvertTarget { location, folder: Folder::new(store), file: None };
        convert_to(&source, target, &options, &Monitor::default()).map(drop)
    }

    /// Starts the target again with a file of the user's, and any model.
    fn reset(&self, model: Option<(u8, Kind)>) -> Files {
        let target = self.path("target");
        let _ = fs::remove_dir_all(&target);
        fs::create_dir(&target).unwrap();
        fs::write(target.join(NOTES), "mine").unwrap();
        if let Some((generation, kind)) = model {
            self.convert(generation, kind, self.target(|_| Outcome::Succeed)).unwrap();
        }
        files(&target)
    }

    fn clean(&self) {
        let target = self.path("target");
        for name in files(&target).keys().filter(|name| name.ends_with(".pending")) {
            fs::File::open(target.join(name)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        }
        Cleanup::plan(&Folder::new(self.target(|_| Outcome::Succeed))).unwrap().run().unwrap();
    }
}

fn files(folder: &Path) -> Files {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap());
    let read = |entry: fs::DirEntry| {
        (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
    };
    entries.map(read).collect()
}

/// What a reader would use: no hidden file, no marker, and only the shards that an index lists.
/// Their names may have a random part, so they stand in the index's place.
fn model(files: &Files) -> Files {
    let is_shard = |name: &str| name.starts_with("model-");
    let is_marker = |name: &str| name.ends_with(".pending") || name.ends_with(".discarded");
    let mut model = files.clone();
    model.retain(|name, _| !name.starts_with('.') && !is_marker(name) && !is_shard(name));
    if let Some(index) = model.get_mut(ENTRIES[1]) {
        let parsed: serde_json::Value = serde_json::from_slice(index).unwrap();
        let shards = parsed["weight_map"].as_object().unwrap().values();
        *index = shards.flat_map(|name| files[name.as_str().unwrap()].clone()).collect();
    }
    model
}

fn at_every_operation(bench: &Bench, old: Option<Kind>, new: Kind) {
    let after = bench.reset(Some((2, new)));
    for (outcome, crash) in
        [(Outcome::Fail, false), (Outcome::FailAfter, false), (Outcome::FailAfter, true)]
    {
        for at in 0.. {
            let before = bench.reset(old.map(|kind| (1, kind)));
            let store = bench.target(move |number| match number {
                _ if number == at => outcome,
                _ if number > at && crash => Outcome::Fail,
                _ => Outcome::Succeed,
            });
            let result = bench.convert(2, new, store.clone());
            let case = format!("{old:?} to {new:?}, {outcome:?} at {:?}", store.log().get(at));

            let found = model(&files(&bench.path("target")));
            let is_whole = |files| found == model(files);
            let is_part_of = |files| found.iter().all(|(k, v)| model(files).get(k) == Some(v));
            let has_weights = ENTRIES.iter().any(|name| found.contains_key(*name));
            let is_between = crash && !has_weights && (is_part_of(&before) || is_part_of(&after));
            assert!(found.contains_key(NOTES), "{case}");
            assert!(
                is_whole(&after) || (result.is_err() && (is_whole(&before) || is_between)),
                "{case}: {:?}",
                found.keys()
            );

            bench.clean();
            let cleaned = files(&bench.path("target"));
            let is =
                |files: &Files| model(&cleaned) == model(files) && cleaned.len() == files.len();
            assert!(
                is(&after) || (is(&before) && is_whole(&before)),
                "{case}: {:?}",
                cleaned.keys()
            );
            if store.log().len() <= at {
                assert!(at > 10 && result.is_ok(), "{case}");
                break;
            }
        }
    }
}

#[test]
fn a_fault_in_a_folder_never_mixes_two_models_and_loses_neither() {
    let bench = Bench::new(false);
    at_every_operation(&bench, None, Kind::Whole);
    at_every_operation(&bench, Some(Kind::Whole), Kind::Shards);
    at_every_operation(&bench, Some(Kind::Adapter), Kind::Adapter);
}

#[test]
fn a_fault_in_a_bucket_never_mixes_two_models_and_loses_neither() {
    let bench = Bench::new(true);
    at_every_operation(&bench, Some(Kind::Shards), Kind::Shards);
    at_every_operation(&bench, Some(Kind::Shards), Kind::Whole);
}
