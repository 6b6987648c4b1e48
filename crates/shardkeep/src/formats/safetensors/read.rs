//! Opens one safetensors file, or the several that an index lists.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use shardkeep_format::safetensors::{Header, Index};
use shardkeep_format::{ArrayInfo, RawArray, Tree, Value, abridge, limits, printable};

use crate::Result;
use crate::folder::ReadFolder;
use crate::formats::builder::Builder;
use crate::formats::signatures;

fn header(files: &ReadFolder, file: &str) -> Result<Header> {
    let mut reader = files.open_needed(file)?;
    let size = reader.size();
    let start = files.start(file, &mut *reader)?;
    let damaged = |error| {
        signatures::refuse(files, file, &start).unwrap_or_else(|| files.undecodable(file, error))
    };
    let range = Header::range(&start, size).map_err(damaged)?;
    Header::decode(&files.read_range(file, &mut *reader, range)?, size).map_err(damaged)
}

pub(crate) fn open(builder: &mut Builder, file: &str) -> Result<Tree<usize>> {
    builder.watch(file);
    let Header { tensors, metadata } = header(&builder.files, file)?;
    let file = Arc::from(file);
    builder.notes.metadata = metadata;
    let tensors = tensors.into_iter();
    Ok(Tree::dict(
        tensors
            .map(|(name, array)| (name.as_str().into(), builder.add_raw(&file, array)))
            .collect::<Vec<(Value, _)>>(),
    ))
}

pub(crate) fn open_index(builder: &mut Builder, name: &str) -> Result<Tree<usize>> {
    let index = builder.decode(name, Index::decode)?.ok_or_else(|| builder.files.missing(name))?;
    let shards = BTreeSet::from_iter(index.tensors.iter().map(|(_, file)| file.as_str()));
    let shards = Vec::from_iter(shards);
    // An index can name one file in many ways.
    let files = &builder.files;
    let tensors = AtomicUsize::new(0);
    let headers = builder.in_parallel(&shards, |file| {
        let mut header = header(files, file)?;
        if tensors.fetch_add(header.tensors.len(), Relaxed) > limits::NODES {
            let why = format!("lists files with more than {} tensors", limits::NODES);
            return Err(files.damaged(name, &why));
        }
        if *file != shards[0] {
            header.metadata = Tree::Placeholder;
        }
        Ok(header)
    })?;
    if let Some(first) = headers.first() {
        builder.notes.metadata = first.metadata.clone();
    }
    // For each tensor, the files that have it.
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for (file, header) in shards.iter().zip(headers) {
        let file = Arc::<str>::from(*file);
        for (tensor, array) in header.tensors {
            found.entry(tensor).or_default().push((Arc::clone(&file), array));
        }
    }
    let mut children = Vec::new();
    for (tensor, file) in &index.tensors {
        let mut copies = found.remove(tensor).unwrap_or_default();
        if copies.iter().any(|(holder, _)| **holder == **file) {
            copies.retain(|(holder, _)| **holder == **file);
        }
        let leaf = match copies.is_empty() {
            true => builder.add_unreadable(absent_from_part(name, tensor, file)),
            false => only_copy(builder, name, copies),
        };
        children.push((Value::from(tensor.as_str()), leaf));
    }
    // As in transformers, the model is all that its parts hold, whether the index lists it or not.
    for (tensor, copies) in found {
        children.push((Value::Str(tensor), only_copy(builder, name, copies)));
    }
    Ok(Tree::dict(children))
}

/// Stands for a tensor that `index` places in `file`, and that no part has. Loading it is an error.
pub(crate) fn absent_from_part(index: &str, tensor: &str, file: &str) -> ArrayInfo {
    let [index, tensor, file] = [index, tensor, file].map(printable);
    ArrayInfo::lost(format!("is missing: {file} lacks {tensor}, which {index} lists"))
}

/// Of several copies of a tensor, among which `index` does not choose, none can be trusted.
fn only_copy(builder: &mut Builder, index: &str, copies: Vec<(Arc<str>, RawArray)>) -> Tree<usize> {
    match <[_; 1]>::try_from(copies) {
        Ok([(file, array)]) => builder.add_raw(&file, array),
        Err(copies) => {
            let files = abridge(copies.iter().map(|(file, _)| printable(file)), copies.len(), 3);
            let files = files.join(" and ");
            let index = printable(index);
            builder.add_unreadable(ArrayInfo::lost(format!(
                "is in {files}, and {index} does not say which of them counts"
            )))
        }
    }
}
