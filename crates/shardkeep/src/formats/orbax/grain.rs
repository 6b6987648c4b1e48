//! Opens the item in which Grain saves an iterator: one JSON file for each process.

use shardkeep_array::DType;
use shardkeep_format::{ArrayInfo, Container, FormatError, Role, Tree, Value, json, path};

use crate::Result;
use crate::folder::Listing;
use crate::formats::builder::Builder;
use crate::formats::catalog::{Elements, Stored};

/// A name that claims more processes is not Grain's.
const MOST_PROCESSES: usize = 1 << 16;

/// The state that the iterator's `set_state` takes, or if there were several processes, that of
/// each. `None` if these `files` in `folder` are not Grain's.
pub(super) fn open<'a>(
    builder: &mut Builder,
    folder: &str,
    names: &Listing,
    files: impl Iterator<Item = &'a str>,
) -> Result<Option<Tree<usize>>> {
    let Some(count) = processes(files) else { return Ok(None) };
    let own_files =
        Vec::from_iter((0..count).map(|rank| format!("process_{rank}-of-{count}.json")));
    let read = |name: &String| match names.has(name) {
        true => builder.files.decode(&path::join(folder, name), state),
        false => Ok(None),
    };
    let found = builder.in_parallel(&own_files, read)?;
    let mut states = Vec::new();
    for ((rank, name), state) in (0..).zip(&own_files).zip(found) {
        builder.count_entry()?;
        let file = path::join(folder, name);
        let state = match state {
            Some(data) => builder.add_json(&file, data),
            None => lost(builder, &file),
        };
        states.push((Value::Int(rank), state));
    }
    Ok(Some(match count {
        1 => states.remove(0).1,
        _ => Tree::Branch(Container::PerProcess, states),
    }))
}

pub(super) fn is_item<'a>(files: impl Iterator<Item = &'a str>) -> bool {
    processes(files).is_some()
}

/// How many processes saved these files, if they are Grain's.
fn processes<'a>(files: impl Iterator<Item = &'a str>) -> Option<usize> {
    // An elastic iterator repeats its state by shard, for a job of another size.
    let mut counts = files.filter(|name| !name.starts_with("shard_state_")).map(process_count);
    let count = counts.next()??;
    counts.all(|other| other == Some(count)).then_some(count)
}

/// The 4 in `process_0-of-4.json`.
fn process_count(name: &str) -> Option<usize> {
    let numbers = name.strip_prefix("process_")?.strip_suffix(".json")?;
    let (rank, count) = numbers.split_once("-of-")?;
    let count = count.parse().ok()?;
    (rank.parse::<usize>().ok()? < count && count <= MOST_PROCESSES).then_some(count)
}

/// A dataset's iterator takes the parsed JSON, and a `DataLoader`'s takes its bytes.
fn state(bytes: &[u8]) -> Result<json::Data, FormatError> {
    let parsed = json::Data::decode(bytes)?;
    let is_of_loader = ["last_seen_indices", "sampler", "data_source"]
        .iter()
        .all(|key| parsed.tree.get(*key).is_some());
    if is_of_loader {
        let tree = Tree::Value(Value::Bytes(bytes.into()));
        return Ok(json::Data { tree, others: Vec::new() });
    }
    Ok(parsed)
}

/// A leaf that fails whoever reads it, so that the step's other items can still be selected.
fn lost(builder: &mut Builder, file: &str) -> Tree<usize> {
    let shape = std::iter::once(1).collect();
    let info = ArrayInfo { shape, dtype: DType::UInt8, role: Role::Bytes };
    let elements = Elements::Lost(builder.files.missing(file).to_string());
    builder.add(Stored { info, elements, sharding: None })
}
