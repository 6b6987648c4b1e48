//! What each process reports when its files are durable, and the root that the reports add up to.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use shardkeep_format::native::{
    IndexRef, Manifest, NonfiniteLeaf, Notes, Root, SaveId, StoredArray, VERSION,
};
use shardkeep_format::{Container, Hash, Tree, Value};

use super::Plan;
use super::agreement::check_agreement;
use super::plan::LayoutTable;
use crate::{Error, Result};

/// One process's part in a save. Its size does not grow with the tiles, or with shared arrays that
/// are finite.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessReport {
    index: Option<IndexRef>,
    /// Bytes that the process wrote.
    pub written: u64,
    /// The digests of the arrays that must be equal on all processes, in the plan's order.
    digests: Vec<Hash>,
    /// A list of what it has under each `PerProcess` node, in the order of their key paths.
    private: Manifest,
    /// The NaNs and infinities in the tiles that it wrote, by the array's position in its plan.
    pub(super) nonfinite: BTreeMap<usize, u64>,
}

impl ProcessReport {
    pub fn new(plan: &Plan, index: Option<IndexRef>, written: u64, digests: Vec<Hash>) -> Self {
        let own = per_process_nodes(&plan.manifest.tree)
            .into_iter()
            .flat_map(|(_, node)| node.children());
        let tree =
            Tree::list(own.map(|(_, child)| child.map(&mut |position| position - plan.shared)));
        let mut table = LayoutTable::default();
        let arrays =
            adopt(&plan.manifest.arrays[plan.shared..], &plan.manifest, &mut table).collect();
        let private = Manifest { tree, arrays, layouts: table.layouts };
        Self { index, written, digests, private, nonfinite: BTreeMap::new() }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self).map_err(|error| Error::unsupported(error.to_string()))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).map_err(|error| {
            Error::mismatch(format!("another process runs a different Shardkeep: {error}"))
        })
    }
}

/// `arrays` of `manifest`, with their layouts moved to `table`.
fn adopt<'a>(
    arrays: &'a [StoredArray],
    manifest: &'a Manifest,
    table: &'a mut LayoutTable,
) -> impl Iterator<Item = StoredArray> + 'a {
    let mut moved = vec![None; manifest.layouts.len()];
    arrays.iter().map(move |array| {
        let layout =
            *moved[array.layout].get_or_insert_with(|| table.add(&manifest.layouts[array.layout]));
        StoredArray { layout, ..array.clone() }
    })
}

fn per_process_nodes(tree: &Tree<usize>) -> Vec<(Vec<&Value>, &Tree<usize>)> {
    let mut nodes = Vec::new();
    tree.walk(&mut |path, node| {
        let found = matches!(node, Tree::Branch(Container::PerProcess, _));
        nodes.extend(found.then(|| (path.to_vec(), node)));
        !found
    });
    nodes.sort_by(|(a, _), (b, _)| a.cmp(b));
    nodes
}

/// The root of the save that `plan` describes, from the reports of all processes by rank.
pub fn assemble(
    plan: &Plan,
    id: SaveId,
    mut notes: Notes,
    reports: &[ProcessReport],
) -> Result<Root> {
    let digests = Vec::from_iter(reports.iter().map(|report| &report.digests[..]));
    let advice = "Wrap a value in shardkeep.PerProcess if each process has its own.";
    check_agreement(plan, &digests, advice)?;
    let mut table = LayoutTable::default();
    let own = &plan.manifest;
    let mut arrays: Vec<_> = adopt(&own.arrays[..plan.shared], own, &mut table).collect();
    let paths: Vec<_> = per_process_nodes(&own.tree).into_iter().map(|(path, _)| path).collect();
    let mut by_node = vec![Vec::new(); paths.len()];
    let mut counts = BTreeMap::new();
    for (rank, ProcessReport { private, nonfinite, .. }) in (0..).zip(reports) {
        for (&array, count) in nonfinite {
            let position = array.checked_sub(plan.shared).map_or(array, |own| arrays.len() + own);
            *counts.entry(position).or_default() += count;
        }
        for (children, (_, child)) in by_node.iter_mut().zip(private.tree.children()) {
            children.push((Value::Int(rank), child.map(&mut |position| arrays.len() + position)));
        }
        arrays.extend(adopt(&private.arrays, private, &mut table));
    }
    let tree = graft(&own.tree, &mut Vec::new(), &mut paths.into_iter().zip(by_node).collect());
    notes.nonfinite = Some(NonfiniteLeaf::list(&tree, &counts));
    let manifest = Manifest { tree, arrays, layouts: table.layouts };
    let sound = manifest.validate(reports.len()).and(notes.validate());
    sound.map_err(|why| Error::unsupported(format!("cannot save a tree that {why}")))?;
    let created =
        SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |age| age.as_millis() as u64);
    let indexes = reports.iter().map(|report| report.index.clone()).collect();
    Ok(Root { version: VERSION, id, created, notes, manifest, indexes })
}

/// A copy of `tree`, which lies at `path`, whose `PerProcess` nodes have the children in `gathered`.
fn graft<'a>(
    tree: &'a Tree<usize>,
    path: &mut Vec<&'a Value>,
    gathered: &mut BTreeMap<Vec<&'a Value>, Vec<(Value, Tree<usize>)>>,
) -> Tree<usize> {
    let Tree::Branch(container, children) = tree else { return tree.clone() };
    if *container == Container::PerProcess {
        return Tree::Branch(*container, gathered.remove(path).unwrap_or_default());
    }
    let copy = |(key, child): &'a (Value, Tree<usize>)| {
        path.push(key);
        let child = graft(child, path, gathered);
        path.pop();
        (key.clone(), child)
    };
    Tree::Branch(*container, children.iter().map(copy).collect())
}
