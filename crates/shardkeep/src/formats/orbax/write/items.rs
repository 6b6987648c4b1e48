//! What a save is given, and the plan that every process makes of it.

use shardkeep_array::{DType, Dims};
use shardkeep_format::native::Layout;
use shardkeep_format::orbax::encode::StoredLeaf;
use shardkeep_format::orbax::{COMMIT_MARKER, METRICS, STEP_METADATA};
use shardkeep_format::zarr::Version;
use shardkeep_format::{ArrayInfo, Hash, KeyPath, Role, Tree, json, path, printable};

use super::chunks::{ChunkLimit, chunk_shape, usual_bytes};
use super::files::check_name;
use super::outline::{Content, Outline, OutputArray};
use crate::formats::conversion::leaves::{self, Refusals};
use crate::formats::native::write::{ArraySpec, Plan};
use crate::read::Format;
use crate::{Error, Result};

/// What Orbax restores an array as.
#[derive(Clone, Debug, Default)]
pub enum LeafKind {
    #[default]
    NumPy,
    Number,
    /// A `jax.Array`, with its sharding as it is written in the file `_sharding`.
    Jax(Option<String>),
}

/// How to store one array.
#[derive(Clone, Debug, Default)]
pub struct OrbaxLeaf {
    pub kind: LeafKind,
    /// Another dtype than its own.
    pub dtype: Option<DType>,
    /// A bound on its chunks.
    pub chunk_bytes: Option<usize>,
    /// Axes to cut before the others.
    pub first_axes: Vec<usize>,
}

/// The arrays of all trees in a save, as one process sees them.
pub struct OrbaxArrays {
    pub specs: Vec<ArraySpec>,
    /// One for each spec.
    pub leaves: Vec<OrbaxLeaf>,
    pub layouts: Vec<Layout>,
    pub process: u32,
    pub processes: u32,
}

/// A pytree.
pub struct OrbaxTree {
    /// Its arrays are positions in the specs.
    pub tree: Tree<usize>,
    pub version: Version,
    pub compressed: bool,
    /// A data file ends once it has this many bytes, if not before.
    pub file_bytes: Option<u64>,
    /// Whether to note the shards' shapes, and which arrays are PRNG keys.
    pub has_array_metadata: bool,
    /// The user's own, as JSON.
    pub metadata: String,
}

/// One folder of a checkpoint.
#[derive(Default)]
pub struct OrbaxItem {
    /// Empty for the checkpoint's own folder.
    pub name: String,
    pub tree: Option<OrbaxTree>,
    /// Small files, which all processes must agree on.
    pub files: Vec<(String, Vec<u8>)>,
    /// Whether a user's handler writes files there.
    pub has_handler: bool,
}

/// An item, and what its tree is stored as. The sources of its arrays are positions in the specs.
pub(super) struct PlannedItem {
    pub given: OrbaxItem,
    pub outline: Option<Outline<usize>>,
}

/// Fails, naming the leaves, if Orbax cannot hold some. The plan's tiles are the arrays' chunks.
pub(super) fn plan(items: Vec<OrbaxItem>, arrays: OrbaxArrays) -> Result<(Vec<PlannedItem>, Plan)> {
    let usual = usual_bytes(arrays.specs.iter().map(|spec| spec.info.nbytes() as u64).sum());
    let content = |leaf: &Tree<usize>| match leaf.as_array() {
        Some(&spec) => Ok(arrays.content(spec, usual)),
        None => Ok(Content::Refused(leaves::kind(leaf).into())),
    };
    let mut refusals = Refusals::default();
    let mut planned = Vec::new();
    for given in items {
        given.check_names()?;
        let outline =
            given.tree.as_ref().map(|tree| Outline::of(&tree.tree, &mut refusals, &content));
        let mut outline = outline.transpose()?;
        if let (Some(outline), Some(tree)) = (&mut outline, &given.tree)
            && !tree.has_array_metadata
        {
            outline.description.omit_array_metadata();
        }
        planned.push(PlannedItem { outline, given });
    }
    refusals.without_hints().check(Format::Orbax)?;
    // The processes may have their items in any order.
    planned.sort_by(|a, b| a.given.name.cmp(&b.given.name));
    let mut named = Vec::new();
    let mut chunks = vec![Dims::default(); arrays.specs.len()];
    for PlannedItem { given, outline } in &planned {
        for (name, array) in outline.iter().flat_map(|outline| &outline.arrays) {
            named.push((path::join(&given.name, name), Tree::Array(array.source)));
            chunks[array.source] = array.chunks.clone();
        }
    }
    let tree = Tree::dict(named.iter().map(|(name, leaf)| (name.as_str(), leaf.clone())));
    let OrbaxArrays { specs, layouts, .. } = &arrays;
    let place = (arrays.process, arrays.processes);
    let plan = Plan::with_tiles(&tree, specs, layouts, place, |spec, _| chunks[spec].clone())?;
    Ok((planned, plan))
}

impl OrbaxItem {
    /// Each value that is in no array, by name, as [`Plan::outline`] describes those of a tree.
    pub(super) fn values(&self) -> Vec<(String, String)> {
        let mut values = Vec::new();
        if let Some(OrbaxTree { tree, .. }) = &self.tree {
            add_values(&self.name, tree, &mut values);
        }
        for (file, contents) in &self.files {
            let name = path::join(&self.name, file);
            // As in any save, the primary's metrics count.
            if name == METRICS {
                continue;
            }
            match json::parse(contents).and_then(|parsed| json::to_tree(&parsed)) {
                Ok(tree) => add_values(&name, &tree, &mut values),
                Err(_) => {
                    values.push((printable(&name), format!("the hash {}", Hash::of(contents))))
                }
            }
        }
        values
    }

    fn check_names(&self) -> Result<()> {
        let name = &self.name;
        let is_reserved = [STEP_METADATA, COMMIT_MARKER].contains(&&name[..]);
        if !name.is_empty() && (is_reserved || name.contains('/') || check_name(name).is_err()) {
            let name = printable(name);
            return Err(Error::mismatch(format!(
                "\"{name}\" cannot name an item, which is a folder"
            )));
        }
        self.files.iter().try_for_each(|(name, _)| check_name(name))
    }
}

fn add_values(name: &str, tree: &Tree<usize>, values: &mut Vec<(String, String)>) {
    tree.walk(&mut |keys, node| {
        let value = match node {
            Tree::Value(value) => format!("{value:?}"),
            Tree::Branch(container, children) if children.is_empty() => format!("{container:?}"),
            _ => return true,
        };
        let place =
            if keys.is_empty() { name.into() } else { path::join(name, &KeyPath(keys).name()) };
        values.push((printable(&place), value));
        true
    });
}

impl OrbaxArrays {
    fn content(&self, spec: usize, usual_bytes: usize) -> Content<usize> {
        let ArraySpec { info, layout, .. } = &self.specs[spec];
        let leaf = &self.leaves[spec];
        let dtype = leaf.dtype.unwrap_or(info.dtype);
        let shard = self.layouts[*layout].shard_shape(&info.shape);
        let limit = ChunkLimit {
            bytes: usual_bytes,
            strict_bytes: leaf.chunk_bytes,
            first_axes: &leaf.first_axes,
        };
        let chunks = chunk_shape(&info.shape, &shard, dtype.size(), limit);
        let stored = match &leaf.kind {
            LeafKind::NumPy => StoredLeaf::Array,
            LeafKind::Number => StoredLeaf::Number,
            LeafKind::Jax(sharding) => StoredLeaf::OnDevices {
                sharding: sharding.clone(),
                shard: shard.to_vec(),
                chunks: chunks.to_vec(),
                key_implementation: match &info.role {
                    Role::PrngKey(implementation) => Some(implementation.clone()),
                    _ => None,
                },
            },
        };
        let given_dtype = info.dtype;
        let info = ArrayInfo { dtype, ..info.clone() };
        Content::Array(OutputArray { info, given_dtype, chunks, source: spec }, stored)
    }
}
