//! Orbax's format as a target: a folder that is one tree, which both of Orbax's APIs open.
//!
//! No folder can be renamed into place. So the first file is step metadata which says that the save
//! has not ended, `_METADATA` comes only after all that it names, and the commit is Orbax's marker.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use shardkeep_array::{Casting, DType, Dims, View};
use shardkeep_format::ocdbt::MANIFEST;
use shardkeep_format::orbax::encode::{self, Description, StoredLeaf};
use shardkeep_format::orbax::{
    ARRAY_METADATA, COMMIT_MARKER, SHARDINGS, STEP_METADATA, STRINGS, StepMetadata, TREE_METADATA,
};
use shardkeep_format::zarr::{self, Version};
use shardkeep_format::{ArrayInfo, Container, KeyPath, Role, Tree, Value, printable};
use shardkeep_store::Store;

use crate::commit::claim::Claim;
use crate::error::{During, place};
use crate::formats::conversion::file::NewFile;
use crate::formats::conversion::leaves::{self, Elements, Refusals};
use crate::formats::conversion::{Destination, Job, read_whole};
use crate::formats::native::write::{Compression, tile_shape};
use crate::formats::ocdbt::write::DATA;
use crate::formats::zarr::write::{Export, ZarrArray, ZarrPiece, ZarrPlace};
use crate::read::Format;
use crate::runtime::{Files, names};
use crate::{Error, Result};

/// As Orbax sets them, so that reading a leaf's metadata takes few requests.
const OCDBT_CONFIG: &str =
    r#"{"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 100000000}"#;

struct OutputLeaf {
    name: String,
    info: ArrayInfo,
    chunks: Dims,
    elements: Elements,
}

#[derive(Default)]
struct Outline {
    description: Description,
    arrays: Vec<OutputLeaf>,
    names: HashSet<String>,
    refusals: Refusals,
}

pub(crate) fn write(job: &Job<'_>, target: Destination) -> Result<u64> {
    let mut outline = Outline::default();
    outline.add(job, &job.tree, &mut Vec::new())?;
    let Outline { description, arrays, mut refusals, .. } = outline;
    let metadata = refusals.json("metadata", &job.notes.metadata);
    let metrics = refusals.json("metrics", &job.metrics());
    refusals.check(Format::Orbax)?;
    let began = now();
    let step = |ended| encode::step(&metadata, &metrics, began, ended);
    Claim::run(Arc::clone(&target.folder), Format::Orbax, job.leftovers, admit, |claim, ()| {
        let store = claim.store();
        NewFile::publish(store, STEP_METADATA, &step(None), false)?;
        claim.sync()?;
        write_arrays(job, &target, &arrays)?;
        for (name, contents) in description.side_files() {
            put(store, &name, contents.as_bytes())?;
        }
        claim.sync()?;
        NewFile::publish(store, TREE_METADATA, &description.tree(), false)?;
        let mut stored = 0;
        for name in
            files(store)?.iter().filter(|name| !name.ends_with('/') && *name != STEP_METADATA)
        {
            stored += store.open(name).during("open", store, name)?.size();
        }
        claim.sync()?;
        job.monitor.check()?;
        stored += NewFile::publish(store, COMMIT_MARKER, b"Converted by Shardkeep\n", false)?;
        claim.sync()?;
        Ok(stored + NewFile::publish(store, STEP_METADATA, &step(Some(now())), true)?)
    })
}

fn now() -> u128 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |age| age.as_nanos())
}

fn admit(store: &Arc<dyn Store>, names: Vec<String>) -> Result<()> {
    let why = match names.first() {
        None => return Ok(()),
        _ if names.iter().any(|name| name == TREE_METADATA || name == STEP_METADATA) => {
            "is an Orbax checkpoint, which cannot be replaced atomically".into()
        }
        Some(name) => format!("is not empty: it has {}", printable(name)),
    };
    Err(Error::AlreadyExists(format!("{} {why}. Choose another folder.", place(&**store))))
}

fn put(store: &dyn Store, name: &str, bytes: &[u8]) -> Result<()> {
    let Some((folder, file)) = name.split_once('/') else {
        return store.put(name, bytes).during("write", store, name);
    };
    let inner = store.child(folder);
    let written = inner.create_folder().and_then(|_| inner.put(file, bytes));
    written.and_then(|()| inner.sync_folder()).during("write", store, name)
}

/// All that a conversion writes before it commits and that is there, latest first. Folders end in `/`.
fn files(store: &dyn Store) -> Result<Vec<String>> {
    let (present, mut found) = (names(store)?, Vec::new());
    let all = [TREE_METADATA, ARRAY_METADATA, SHARDINGS, STRINGS, MANIFEST, DATA, STEP_METADATA];
    // A local store writes the manifest under such a name first.
    let lock = format!("{MANIFEST}.__lock");
    found.extend(present.iter().filter(|name| name.starts_with(&lock)).cloned());
    for name in all.into_iter().filter(|name| present.iter().any(|other| other == name)) {
        if ![ARRAY_METADATA, DATA].contains(&name) {
            found.push(name.to_owned());
            continue;
        }
        // What a link leads to is not ours.
        if store.local_path(name).is_none_or(|path| !path.is_symlink()) {
            let inner = names(&*store.child(name))?.into_iter().chain([String::new()]);
            found.extend(inner.map(|file| format!("{name}/{file}")));
        }
    }
    Ok(found)
}

/// The [`files`] of a conversion that began and did not commit.
pub(crate) fn uncommitted(store: &Arc<dyn Store>, names: &[String]) -> Result<Vec<String>> {
    let step = Files { store: store.clone() }.read(STEP_METADATA)?;
    let step = step.and_then(|bytes| StepMetadata::decode(&bytes).ok());
    match step.is_some_and(|step| step.is_open) && !names.iter().any(|name| name == COMMIT_MARKER) {
        true => files(&**store),
        false => Ok(Vec::new()),
    }
}

impl Outline {
    /// `route` has the keys that lead to `node`, each with the container that it indexes.
    fn add<'a>(
        &mut self,
        job: &Job<'_>,
        node: &'a Tree<usize>,
        route: &mut Vec<(Container, &'a Value)>,
    ) -> Result<()> {
        let refusal = match node {
            Tree::Branch(Container::PerProcess, _) => Some("a value for each process".into()),
            // Orbax itself stores an integer key as text, and matches it with a target's integer.
            _ if route
                .last()
                .is_some_and(|(_, key)| !matches!(key, Value::Str(_) | Value::Int(_))) =>
            {
                Some("a key that is no string or integer".into())
            }
            Tree::Branch(_, children) if !are_distinct(children) => {
                Some("two keys that are the same as text".into())
            }
            Tree::Branch(container, children) if !children.is_empty() => {
                for (key, child) in children {
                    route.push((*container, key));
                    self.add(job, child, route)?;
                    route.pop();
                }
                None
            }
            _ if route.is_empty() => Some("a tree without keys".into()),
            _ => {
                let route: Vec<_> =
                    route.iter().map(|(kind, key)| (*kind, key.to_string())).collect();
                self.add_leaf(job, node, &route)?.err()
            }
        };
        if let Some(what) = refusal {
            self.refusals
                .leaf(KeyPath(&route.iter().map(|(_, key)| *key).collect::<Vec<_>>()), what);
        }
        Ok(())
    }

    /// The inner error says what Orbax cannot hold.
    fn add_leaf(
        &mut self,
        job: &Job<'_>,
        node: &Tree<usize>,
        route: &[(Container, String)],
    ) -> Result<Result<(), String>> {
        let name = encode::stored_name(route);
        let leaf = match (node, leaves::as_array(job, node)) {
            (Tree::Branch(container, _), _) => Ok(StoredLeaf::Empty(*container)),
            (Tree::Value(Value::None), _) => Ok(StoredLeaf::None),
            (Tree::Value(Value::Str(text)), _) => Ok(StoredLeaf::Text(text.clone())),
            (&Tree::Array(array), Some((info, _))) if info.role == Role::Text => {
                let text = String::from_utf8(read_whole(job.source, array)?);
                text.map(StoredLeaf::Text).map_err(|_| "a string that is not Unicode".into())
            }
            (_, Some((info, elements))) => self.add_array(&name, info, elements),
            (_, None) => Err(leaves::kind(node).into()),
        };
        Ok(leaf.and_then(|leaf| {
            // Orbax makes a path of an array's name, and a JSON pointer of a string's.
            let is_misread = match leaf {
                StoredLeaf::Text(_) => name.contains(['/', '~']),
                _ => node.is_leaf() && name.split('/').any(|part| matches!(part, "" | "." | "..")),
            };
            if is_misread {
                return Err("a name that it would take for a path".into());
            }
            if node.is_leaf() && !self.names.insert(name.clone()) {
                return Err(format!("two leaves that it would both call {}", printable(&name)));
            }
            self.description.add(route, leaf);
            Ok(())
        }))
    }

    fn add_array(
        &mut self,
        name: &str,
        info: ArrayInfo,
        elements: Elements,
    ) -> Result<StoredLeaf, String> {
        let chunks = tile_shape(info.shape.clone(), info.dtype.size());
        let leaf = match (&info.role, &elements) {
            (Role::Bytes, _) => return Err("a byte string".into()),
            _ if !is_known(info.dtype) => return Err(format!("the dtype {}", info.dtype)),
            _ if info.nbytes() == 0 => return Err("an array without elements".into()),
            (_, Elements::Given(_)) => StoredLeaf::Number,
            (Role::PrngKey(implementation), _) => StoredLeaf::Keys {
                implementation: implementation.clone(),
                shape: info.shape.to_vec(),
                chunks: chunks.to_vec(),
            },
            _ => StoredLeaf::Array,
        };
        self.arrays.push(OutputLeaf { name: name.into(), info, chunks, elements });
        Ok(leaf)
    }
}

fn are_distinct(children: &[(Value, Tree<usize>)]) -> bool {
    children.iter().map(|(key, _)| key.to_string()).collect::<HashSet<_>>().len() == children.len()
}

/// Whether TensorStore, which reads for Orbax, has the dtype.
fn is_known(dtype: DType) -> bool {
    use DType::*;
    !matches!(
        dtype,
        Int1 | UInt1
            | UInt2
            | UInt4
            | Float6E2M3Fn
            | Float6E3M2Fn
            | Float8E4M3
            | Float8E5M3Fnu
            | BComplex32
            | Complex32
    )
}

fn write_arrays(job: &Job<'_>, target: &Destination, arrays: &[OutputLeaf]) -> Result<()> {
    let compressed = job.options.compression != Compression::None;
    let describe = |OutputLeaf { name, info, chunks, .. }: &OutputLeaf| ZarrArray {
        place: ZarrPlace { location: target.location.clone(), prefix: Some(format!("{name}/")) },
        config: OCDBT_CONFIG.into(),
        version: Version::V2,
        document: zarr::document(Version::V2, &info.shape, chunks, info.dtype, compressed),
        dtype: info.dtype,
        casting: Casting::Checked,
        with_document: true,
    };
    let (given, open) =
        (arrays.iter().map(describe).collect(), |_: &_| Ok(Arc::clone(&target.folder)));
    let export = Export::begin_in(given, open, job.memory.quarter, &Arc::default())?;
    let (mut parts, mut numbers) = (Vec::new(), Vec::new());
    for (array, OutputLeaf { info, chunks, elements, .. }) in arrays.iter().enumerate() {
        match elements {
            Elements::Given(bytes) => numbers.push(ZarrPiece {
                array,
                view: View::contiguous(info.region(), info.dtype),
                bytes: Arc::new(bytes.clone()),
            }),
            Elements::Stored(stored) => {
                let starts = |(&n, &chunk): (&usize, &usize)| (0..n).step_by(chunk).collect();
                let edges: Vec<_> = info.shape.iter().zip(chunks).map(starts).collect();
                parts.extend(job.parts(array, *stored, Some(&edges)));
            }
        }
    }
    parts.sort_by_key(|part| job.source.turn(part.arrays[0].array));
    job.stream(&parts, |batch| {
        let pieces = batch.into_iter().map(|(part, [bytes])| ZarrPiece {
            array: part.leaf,
            view: View::contiguous(part.region.clone(), part.arrays[0].dtype),
            bytes: Arc::new(bytes),
        });
        export.write(pieces.collect())
    })?;
    export.write(numbers)?;
    export.commit()
}
