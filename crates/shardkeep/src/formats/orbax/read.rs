//! Opens a step of Orbax's, which is a folder of items, or one item.

use shardkeep_array::DType;
use shardkeep_format::orbax::{self, Handler, StepMetadata};
use shardkeep_format::{ArrayInfo, RawArray, Role, Tree, json, path, printable};

use super::step::{ParentInfo, holds_bare_items, holds_tree, is_marked, is_unfinished};
use super::whole::{Writer, check_files, item_folders, refuse_bare_database};
use super::{grain, tree};
use crate::folder::{Listing, ReadFolder};
use crate::formats::builder::Builder;
use crate::read::Item;
use crate::{Error, Result};

/// Folders within an item of an unknown kind.
const DEEPEST: usize = 16;
/// What the v1 API's `save` calls its one item, now and at first.
const PLAIN_ITEMS: [&str; 2] = ["state", "pytree"];
const JSON_FILES: [&str; 3] = ["metadata", "data.json", "metrics"];

/// `None` if the folder is not Orbax's.
pub(super) fn open(
    builder: &mut Builder,
    names: &Listing,
    parent_info: &ParentInfo,
) -> Result<Option<Tree<usize>>> {
    let files = builder.files.clone();
    let is_tree = holds_tree(&files, "", names)?;
    let is_known = is_tree || is_marked(names) || parent_info.handler.is_some();
    if !is_known && !parent_info.is_unfinished && !holds_bare_items(&files, names)? {
        return refuse_bare_database(&files, names).map(|()| None);
    }
    let step = builder.decode(orbax::STEP_METADATA, StepMetadata::decode)?.unwrap_or_default();
    if parent_info.is_unfinished || is_unfinished(&files, names, &step)? {
        return Err(Error::not_found(format!(
            "{files} is an Orbax save that has not finished: it is still running, or was killed. Pass an \
             earlier step."
        )));
    }
    let writer = check_marked_files(&files, "", names)?;
    let handler = match step.handler.or(parent_info.handler) {
        None | Some(Handler::Other) if is_tree => Some(Handler::Tree),
        handler => handler,
    };
    let handler = handler.or(has_json_file(&files, "", names)?.then_some(Handler::Json));
    let tree = match handler.filter(|_| step.items.is_empty()) {
        Some(handler) => item(builder, "", names, handler, 0)?,
        None => items(builder, names, &step, writer)?,
    };
    builder.created = step.committed;
    if builder.notes.metrics.is_empty() {
        builder.notes.metrics = step.metrics;
    }
    if let Some(metadata) = step.metadata.filter(|metadata| !metadata.children().is_empty()) {
        builder.notes.metadata = metadata;
    }
    Ok(Some(tree))
}

fn check_marked_files(files: &ReadFolder, folder: &str, names: &Listing) -> Result<Writer> {
    if names.has(orbax::COMMIT_MARKER) { check_files(files, folder) } else { Ok(Writer::Unknown) }
}

fn items(
    builder: &mut Builder,
    names: &Listing,
    step: &StepMetadata,
    writer: Writer,
) -> Result<Tree<usize>> {
    let files = builder.files.clone();
    let mut children = Vec::new();
    let mut trees = Vec::new();
    for (name, inner) in item_folders(&files, names, step, writer)? {
        check_marked_files(&files, name, &inner)?;
        let is_tree = holds_tree(&files, name, &inner)?;
        let listed = step.items.get(name).copied();
        if name == "metrics" && inner.has("metrics") && !is_tree {
            builder.notes.metrics =
                files.decode(orbax::METRICS, orbax::metrics)?.unwrap_or_default();
            continue;
        }
        let handler = match listed {
            Some(Handler::Internal) => continue,
            None | Some(Handler::Other) if is_tree => Handler::Tree,
            Some(handler) => handler,
            None if has_json_file(&files, name, &inner)? => Handler::Json,
            None if inner.has(orbax::COMMIT_MARKER) && step.items.is_empty() => Handler::Other,
            None if grain::is_item(content(&inner)) => Handler::Other,
            None => continue,
        };
        trees.extend((handler == Handler::Tree).then_some(name));
        children.push((name, item(builder, name, &inner, handler, 0)?));
    }
    if children.is_empty() && step.items.is_empty() {
        return Err(files.missing(orbax::TREE_METADATA));
    }
    if let [only] = trees[..] {
        if children.len() == 1 && names.has(orbax::V1_MARKER) && PLAIN_ITEMS.contains(&only) {
            builder.item = Some(Item::Opened(only.into()));
            return Ok(children.remove(0).1);
        }
        builder.item = Some(Item::Only(only.into()));
    }
    Ok(Tree::dict(children))
}

fn item(
    builder: &mut Builder,
    folder: &str,
    names: &Listing,
    handler: Handler,
    depth: usize,
) -> Result<Tree<usize>> {
    match handler {
        Handler::Json => {
            let file = json_file(&builder.files, folder, names)?;
            let file = file.unwrap_or_else(|| path::join(folder, JSON_FILES[0]));
            let data = builder.decode(&file, json::Data::decode)?;
            let data = data.ok_or_else(|| builder.files.missing(&file))?;
            Ok(builder.add_json(&file, data))
        }
        Handler::Tree | Handler::Array => {
            let (tree, metadata) = tree::open(builder, folder, names)?;
            if let Some(metadata) = metadata {
                builder.notes.metadata = metadata;
            }
            Ok(if handler == Handler::Array { only_array(tree) } else { tree })
        }
        Handler::RandomKey => random_key(builder, folder, names, depth),
        Handler::Internal | Handler::Other => unknown(builder, folder, names, depth),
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

/// Whether a folder has a file with one of the usual names of a JSON item's.
fn has_json_file(files: &ReadFolder, folder: &str, names: &Listing) -> Result<bool> {
    Ok(JSON_FILES.iter().any(|name| names.has(name)) && json_file(files, folder, names)?.is_some())
}

/// The file of an item that is known to be JSON. If there is only one, it may have any name.
fn json_file(files: &ReadFolder, folder: &str, names: &Listing) -> Result<Option<String>> {
    let usual = JSON_FILES.into_iter().find(|name| names.has(name));
    let mut others = content(names).filter(|name| !name.starts_with("README"));
    let Some(file) = usual.or(others.next().filter(|_| others.next().is_none())) else {
        return Ok(None);
    };
    let file = path::join(folder, file);
    Ok(files.open_if_there(&file)?.map(|_| file))
}

fn random_key(
    builder: &mut Builder,
    folder: &str,
    names: &Listing,
    depth: usize,
) -> Result<Tree<usize>> {
    let parts = unknown(builder, folder, names, depth)?;
    let with_note = |(name, key): &(_, Tree<usize>)| {
        Some((only_array(key.clone()), parts.get(format!("{name}_metadata").as_str())?))
    };
    let Some((key, note)) = parts.children().iter().find_map(with_note) else {
        return Err(builder.files.damaged(folder, "lacks a part of its random key"));
    };
    // Orbax does not note the implementation, and only JAX's default has keys of two words.
    if let Tree::Array(array) = key
        && note.get("typed") == Some(&Tree::Value(shardkeep_format::Value::Bool(true)))
        && let info = &mut builder.arrays[array].info
        && (info.dtype, info.shape.last()) == (DType::UInt32, Some(&2))
    {
        info.role = Role::PrngKey("threefry2x32".into());
    }
    Ok(key)
}

/// An item that another program's handler wrote: a dict of its files, each as its bytes.
fn unknown(
    builder: &mut Builder,
    folder: &str,
    names: &Listing,
    depth: usize,
) -> Result<Tree<usize>> {
    let files = builder.files.clone();
    let mut children = Vec::new();
    if depth == DEEPEST {
        let folder = printable(folder);
        return Err(Error::unsupported(format!(
            "{files}: {folder} is nested too deep: an item has up to {DEEPEST} nested folders"
        )));
    }
    if let Some(state) = grain::open(builder, folder, names, content(names))? {
        return Ok(state);
    }
    for name in content(names) {
        builder.count_entry()?;
        let path = path::join(folder, name);
        let child = if let Some(size) = files.open_if_there(&path)?.map(|reader| reader.size()) {
            let shape = std::iter::once(size as usize).collect();
            let info = ArrayInfo { shape, dtype: DType::UInt8, role: Role::Bytes };
            builder
                .add_raw(&path.into(), RawArray { info, parts: std::iter::once(0..size).collect() })
        } else {
            let inner = files.listing(&path)?.ok_or_else(|| files.missing(&path))?;
            let handler = match has_json_file(&files, &path, &inner)? {
                _ if holds_tree(&files, &path, &inner)? => Handler::Tree,
                true if content(&inner).count() == 1 => Handler::Json,
                _ => Handler::Other,
            };
            item(builder, &path, &inner, handler, depth + 1)?
        };
        children.push((name, child));
    }
    Ok(Tree::dict(children))
}
