//! Opens one safetensors file, or the several that an index lists.

use std::sync::Arc;

use shardkeep_format::safetensors::Header;
use shardkeep_format::{Tree, Value};

use crate::Result;
use crate::folder::ReadFolder;
use crate::formats::builder::Builder;
use crate::formats::parts::{self, Part};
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
    let read = |builder: &Builder, file: &str| {
        let Header { tensors, metadata } = header(&builder.files, file)?;
        Ok(Part { nodes: tensors.len(), tensors, metadata: Some(metadata) })
    };
    parts::open_index(builder, name, read, Builder::add_raw)
}
