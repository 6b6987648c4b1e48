//! Opens a step of Orbax's, which is a folder of items, or one item.

use std::io::ErrorKind;
use std::sync::Arc;

use shardkeep_array::DType;
use shardkeep_format::flax::Document;
use shardkeep_format::orbax::{self, Handler, Step};
use shardkeep_format::{ArrayInfo, RawArray, Role, Tree, json, path, printable};
use shardkeep_store::Store;

use super::tree;
use crate::formats::draft::Draft;
use crate::read::Item;
use crate::runtime::{Files, Listing};
use crate::{Error, Result};

/// Folders within an item of an unknown kind.
const DEEPEST: usize = 16;
/// What the v1 API's `save` calls its one item, now and at first.
const PLAIN_ITEMS: [&str; 2] = ["state", "pytree"];
const JSON_FILES: [&str; 3] = ["metadata", "data.json", "metrics"];

/// What a path's parent folder says about it.
#[derive(Default)]
pub(crate) struct ParentInfo {
    pub is_unfinished: bool,
    pub handler: Option<Handler>,
}

impl ParentInfo {
    /// A parent that cannot be read says nothing. But an object store that fails may be hiding
    /// that the save has not finished.
    pub fn of(parent: &Files, name: &str) -> Result<Self> {
        let is_outage = |error: &Error| match error {
            Error::Storage { source, .. } => {
                parent.store.as_remote().is_some() && source.kind() != ErrorKind::PermissionDenied
            }
            error => matches!(error, Error::Cancelled),
        };
        let step = match parent.decode(orbax::STEP_METADATA, Step::decode) {
            Err(error) if is_outage(&error) => return Err(error),
            found => found.ok().flatten().unwrap_or_default(),
        };
        let is_open = match step.is_open.then(|| parent.open(orbax::COMMIT_MARKER)) {
            Some(Err(error)) if is_outage(&error) => return Err(error),
            marker => matches!(marker, Some(Ok(None))),
        };
        let is_temporary = |name: &str| name.contains(orbax::TEMPORARY);
        let folder = parent.store.location();
        Ok(Self {
            is_unfinished: is_open
                || is_temporary(name)
                || folder.rsplit('/').take(1).any(is_temporary),
            handler: step.items.get(name).copied(),
        })
    }
}

fn is_marked(names: &Listing) -> bool {
    [orbax::STEP_METADATA, orbax::COMMIT_MARKER, orbax::V1_MARKER]
        .iter()
        .any(|name| names.has(name))
}

fn is_unfinished(step: &Step, names: &Listing) -> bool {
    !names.has(orbax::COMMIT_MARKER)
        && (step.is_open || names.visible().any(|name| name.contains(orbax::TEMPORARY)))
}

/// Whether a folder holds a tree, or what is left of one.
fn holds_tree(files: &Files, folder: &str, names: &Listing) -> Result<bool> {
    let signs = [orbax::TREE_METADATA, orbax::SHARDINGS, orbax::ARRAY_METADATA, "ocdbt.process_0"];
    if signs.iter().any(|name| names.has(name)) {
        return Ok(true);
    }
    let file = path::join(folder, orbax::AGGREGATE);
    let reader = names.has(orbax::AGGREGATE).then(|| files.open(&file)).transpose()?.flatten();
    let Some(mut reader) = reader else { return Ok(false) };
    // TensorFlow writes a text file of that name.
    files
        .start(&file, &mut *reader)
        .map(|start| start.is_empty() || Document::is_announced_by(&start))
}

/// Whether a folder without markers is a step, as older versions wrote it.
fn holds_bare_items(files: &Files, names: &Listing) -> Result<bool> {
    if names.visible().any(|name| step_number(name).is_some()) {
        return Ok(false);
    }
    for name in names.visible().take(64) {
        if let Some(inner) = files.list(name)?
            && holds_tree(files, name, &inner)?
        {
            return Ok(!inner.has(orbax::STEP_METADATA) && !name.contains(orbax::TEMPORARY));
        }
    }
    Ok(false)
}

/// Whether Orbax saved a step here, and finished. It may have been damaged since.
pub(crate) fn is_finished_step(store: Arc<dyn Store>) -> Result<bool> {
    let files = Files { store };
    let Some(names) = files.list("")? else { return Ok(false) };
    let check = || {
        let step = files.decode(orbax::STEP_METADATA, Step::decode)?.unwrap_or_default();
        Ok(!is_unfinished(&step, &names)
            && (is_marked(&names)
                || holds_tree(&files, "", &names)?
                || holds_bare_items(&files, &names)?))
    };
    check().or_else(|error| if matches!(error, Error::Corrupt(_)) { Ok(true) } else { Err(error) })
}

/// `None` if the folder is not Orbax's.
pub(crate) fn open(
    draft: &mut Draft,
    names: &Listing,
    parent_info: &ParentInfo,
) -> Result<Option<Tree<usize>>> {
    let files = draft.files.clone();
    let is_tree = holds_tree(&files, "", names)?;
    let is_known = is_tree || is_marked(names) || parent_info.handler.is_some();
    if !is_known && !parent_info.is_unfinished && !holds_bare_items(&files, names)? {
        return Ok(None);
    }
    let step = draft.decode(orbax::STEP_METADATA, Step::decode)?.unwrap_or_default();
    if parent_info.is_unfinished || is_unfinished(&step, names) {
        return Err(Error::NotFound(format!(
            "{} is an Orbax save that has not finished: it is still running, or was killed. Pass an \
             earlier step.",
            files.place()
        )));
    }
    let handler = step.handler.or(parent_info.handler).or(is_tree.then_some(Handler::Tree));
    let handler = handler.or(json_file(&files, "", names, false)?.map(|_| Handler::Json));
    let tree = match handler.filter(|_| step.items.is_empty()) {
        Some(handler) => item(draft, "", names, handler, 0)?,
        None => items(draft, names, &step)?,
    };
    draft.created = step.committed;
    if draft.notes.metrics.is_empty() {
        draft.notes.metrics = step.metrics;
    }
    if let Some(metadata) = step.metadata.filter(|metadata| !metadata.children().is_empty()) {
        draft.notes.metadata = metadata;
    }
    Ok(Some(tree))
}

fn items(draft: &mut Draft, names: &Listing, step: &Step) -> Result<Tree<usize>> {
    let files = draft.files.clone();
    let is_needed = |handler: Handler| !matches!(handler, Handler::Internal | Handler::Other);
    if let Some((name, _)) = step.items.iter().find(|(name, h)| is_needed(**h) && !names.has(name))
    {
        return Err(files.damaged(name, "is missing. To load another item alone, pass its folder."));
    }
    let (mut children, mut trees) = (Vec::new(), Vec::new());
    for name in
        names.visible().filter(|name| ![orbax::STEP_METADATA, orbax::COMMIT_MARKER].contains(name))
    {
        let Some(inner) = files.list(name)? else { continue };
        let (is_tree, listed) = (holds_tree(&files, name, &inner)?, step.items.get(name).copied());
        if name == "metrics" && inner.has("metrics") && !is_tree {
            draft.notes.metrics = files.decode(orbax::METRICS, orbax::metrics)?.unwrap_or_default();
            continue;
        }
        let handler = match listed {
            Some(Handler::Internal) => continue,
            None | Some(Handler::Other) if is_tree => Handler::Tree,
            Some(handler) => handler,
            None if json_file(&files, name, &inner, false)?.is_some() => Handler::Json,
            None => continue,
        };
        trees.extend((handler == Handler::Tree).then_some(name));
        children.push((name, item(draft, name, &inner, handler, 0)?));
    }
    if children.is_empty() && step.items.is_empty() {
        return Err(files.missing(orbax::TREE_METADATA));
    }
    if let [only] = trees[..] {
        if children.len() == 1 && names.has(orbax::V1_MARKER) && PLAIN_ITEMS.contains(&only) {
            draft.item = Some(Item::Opened(only.into()));
            return Ok(children.remove(0).1);
        }
        draft.item = Some(Item::Only(only.into()));
    }
    Ok(Tree::dict(children))
}

fn item(
    draft: &mut Draft,
    folder: &str,
    names: &Listing,
    handler: Handler,
    depth: usize,
) -> Result<Tree<usize>> {
    match handler {
        Handler::Json => {
            let file = json_file(&draft.files, folder, names, true)?;
            let file = file.unwrap_or_else(|| path::join(folder, JSON_FILES[0]));
            let tree = draft.decode(&file, |bytes| json::to_tree(&json::parse(bytes)?))?;
            tree.ok_or_else(|| draft.files.missing(&file))
        }
        Handler::Tree | Handler::Array => {
            let (tree, metadata) = tree::open(draft, folder, names)?;
            if let Some(metadata) = metadata {
                draft.notes.metadata = metadata;
            }
            Ok(if handler == Handler::Array { only_array(tree) } else { tree })
        }
        Handler::RandomKey => random_key(draft, folder, names, depth),
        Handler::Internal | Handler::Other => unknown(draft, folder, names, depth),
    }
}

fn only_array(tree: Tree<usize>) -> Tree<usize> {
    match tree.children() {
        [(_, leaf)] if leaf.is_leaf() => leaf.clone(),
        _ => tree,
    }
}

/// The files that are an item's content.
fn content(names: &Listing) -> impl Iterator<Item = &str> {
    names.visible().filter(|name| ![orbax::STEP_METADATA, orbax::COMMIT_MARKER].contains(name))
}

/// The file of a JSON item. One that is `known` to be such an item may call its file anything.
fn json_file(files: &Files, folder: &str, names: &Listing, known: bool) -> Result<Option<String>> {
    let usual = JSON_FILES.into_iter().find(|name| names.has(name));
    let mut others = content(names).filter(|name| known && !name.starts_with("README"));
    let Some(file) = usual.or(others.next().filter(|_| others.next().is_none())) else {
        return Ok(None);
    };
    let file = path::join(folder, file);
    Ok(files.open(&file)?.map(|_| file))
}

fn random_key(
    draft: &mut Draft,
    folder: &str,
    names: &Listing,
    depth: usize,
) -> Result<Tree<usize>> {
    let parts = unknown(draft, folder, names, depth)?;
    let with_note = |(name, key): &(_, Tree<usize>)| {
        Some((only_array(key.clone()), parts.get(format!("{name}_metadata").as_str())?))
    };
    let Some((key, note)) = parts.children().iter().find_map(with_note) else {
        return Err(draft.files.damaged(folder, "lacks a part of its random key"));
    };
    // Orbax does not note the implementation, and only JAX's default has keys of two words.
    if let Tree::Array(array) = key
        && note.get("typed") == Some(&Tree::Value(shardkeep_format::Value::Bool(true)))
        && let info = &mut draft.arrays[array].info
        && (info.dtype, info.shape.last()) == (DType::UInt32, Some(&2))
    {
        info.role = Role::PrngKey("threefry2x32".into());
    }
    Ok(key)
}

/// An item that another program's handler wrote: a dict of its files, each as its bytes.
fn unknown(draft: &mut Draft, folder: &str, names: &Listing, depth: usize) -> Result<Tree<usize>> {
    let (files, mut children) = (draft.files.clone(), Vec::new());
    if depth == DEEPEST {
        let (place, folder) = (files.place(), printable(folder));
        return Err(Error::Unsupported(format!("{place}: {folder} is nested too deep")));
    }
    for name in content(names) {
        draft.count_entry()?;
        let path = path::join(folder, name);
        let child = if let Some(size) = files.open(&path)?.map(|reader| reader.size()) {
            let shape = std::iter::once(size as usize).collect();
            let info = ArrayInfo { shape, dtype: DType::UInt8, role: Role::Bytes };
            draft
                .add_raw(&path.into(), RawArray { info, parts: std::iter::once(0..size).collect() })
        } else {
            let inner = files.list(&path)?.ok_or_else(|| files.missing(&path))?;
            let handler = match json_file(&files, &path, &inner, false)? {
                _ if holds_tree(&files, &path, &inner)? => Handler::Tree,
                Some(_) if content(&inner).count() == 1 => Handler::Json,
                _ => Handler::Other,
            };
            item(draft, &path, &inner, handler, depth + 1)?
        };
        children.push((name, child));
    }
    Ok(Tree::dict(children))
}

/// The prefix and the number in a name such as `100`, `000100` or `checkpoint_100`.
pub(crate) fn step_number(name: &str) -> Option<(&str, u64)> {
    let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let number = name[prefix.len()..].parse().ok()?;
    (prefix.is_empty() || prefix.ends_with('_')).then_some((prefix, number))
}
