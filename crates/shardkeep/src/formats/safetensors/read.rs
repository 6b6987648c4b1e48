//! Opens one safetensors file, or the several that an index lists.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use shardkeep_format::safetensors::{Header, Index};
use shardkeep_format::{Tree, limits, printable};

use crate::Result;
use crate::formats::builder::Builder;
use crate::formats::signatures;
use crate::runtime::Files;

fn header(files: &Files, file: &str) -> Result<Header> {
    let mut reader = files.open_needed(file)?;
    let (size, start) = (reader.size(), files.start(file, &mut *reader)?);
    let damaged = |error| {
        signatures::refuse(files, file, &start).unwrap_or_else(|| files.undecodable(file, error))
    };
    let range = Header::range(&start, size).map_err(damaged)?;
    Header::decode(&files.read_range(file, &mut *reader, range)?, size).map_err(damaged)
}

pub(crate) fn open(builder: &mut Builder, file: &str) -> Result<Tree<usize>> {
    builder.watch(file);
    let (Header { tensors, metadata }, file) = (header(&builder.files, file)?, Arc::from(file));
    builder.notes.metadata = metadata;
    let tensors = tensors.into_iter();
    Ok(Tree::dict(
        tensors
            .map(|(name, array)| (name.as_str().into(), builder.add_raw(&file, array)))
            .collect::<Vec<(shardkeep_format::Value, _)>>(),
    ))
}

pub(crate) fn open_index(builder: &mut Builder, name: &str) -> Result<Tree<usize>> {
    let index = builder.decode(name, Index::decode)?.ok_or_else(|| builder.files.missing(name))?;
    let shards = BTreeSet::from_iter(index.tensors.iter().map(|(_, file)| file.as_str()));
    let shards = Vec::from_iter(shards);
    // An index can name one file in many ways.
    let (files, tensors) = (&builder.files, AtomicUsize::new(0));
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
    let mut found = HashMap::new();
    for (file, header) in shards.iter().zip(headers) {
        found.extend(header.tensors.into_iter().map(|(name, array)| ((name, *file), array)));
    }
    let mut children = Vec::new();
    for (tensor, file) in &index.tensors {
        let lacks = || format!("lacks {}, which {} lists", printable(tensor), printable(name));
        let array = found.remove(&(tensor.clone(), file.as_str()));
        let array = array.ok_or_else(|| builder.files.damaged(file, &lacks()))?;
        children.push((tensor.as_str(), builder.add_raw(&file.as_str().into(), array)));
    }
    // Copies of listed tensors may be left over, but nothing else may be dropped unseen.
    let listed = BTreeSet::from_iter(children.iter().map(|(tensor, _)| *tensor));
    match found.into_keys().filter(|(tensor, _)| !listed.contains(tensor.as_str())).min() {
        Some((tensor, file)) => {
            let why =
                format!("does not list {}, which is in {}", printable(&tensor), printable(file));
            Err(builder.files.damaged(name, &why))
        }
        None => Ok(Tree::dict(children)),
    }
}
