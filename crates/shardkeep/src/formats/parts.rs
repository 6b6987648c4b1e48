//! Opens a Hugging Face model that is several files of named tensors, and an index that lists them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use shardkeep_format::safetensors::Index;
use shardkeep_format::{ArrayInfo, Tree, Value, abridge, limits, printable};

use super::builder::Builder;
use crate::Result;

/// What one of the files holds. A `T` is what its format knows of a tensor.
pub(super) struct Part<T> {
    pub tensors: Vec<(String, T)>,
    /// How many nodes they are, since a format may have containers among them.
    pub nodes: usize,
    pub metadata: Option<Tree<usize>>,
}

/// Puts a tensor of the named file into the builder.
type Add<T> = fn(&mut Builder, &Arc<str>, T) -> Tree<usize>;

/// `read` is called for several files at once.
pub(super) fn open_index<T: Send>(
    builder: &mut Builder,
    name: &str,
    read: fn(&Builder, &str) -> Result<Part<T>>,
    add: Add<T>,
) -> Result<Tree<usize>> {
    let index = builder.decode(name, Index::decode)?.ok_or_else(|| builder.files.missing(name))?;
    let files = BTreeSet::from_iter(index.tensors.iter().map(|(_, file)| file.as_str()));
    let files = Vec::from_iter(files);
    // An index can name one file in many ways.
    let nodes = AtomicUsize::new(0);
    let mut parts = builder.in_parallel(&files, |file| {
        let mut part = read(builder, file)?;
        if nodes.fetch_add(part.nodes, Relaxed) > limits::NODES {
            let why = format!("lists files with more than {} tensors", limits::NODES);
            return Err(builder.files.damaged(name, &why));
        }
        if *file != files[0] {
            part.metadata = None;
        }
        Ok(part)
    })?;
    if let Some(metadata) = parts.first_mut().and_then(|first| first.metadata.take()) {
        builder.notes.metadata = metadata;
    }
    // For each tensor, the files that have it.
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for (file, part) in files.iter().zip(parts) {
        let file = Arc::<str>::from(*file);
        for (name, tensor) in part.tensors {
            found.entry(name).or_default().push((Arc::clone(&file), tensor));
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
            false => only_copy(builder, name, copies, add),
        };
        children.push((Value::from(tensor.as_str()), leaf));
    }
    // As in transformers, the model is all that its parts hold, whether the index lists it or not.
    for (tensor, copies) in found {
        children.push((Value::Str(tensor), only_copy(builder, name, copies, add)));
    }
    Ok(Tree::dict(children))
}

/// Stands for a tensor that `index` places in `file`, and that no part has. Loading it is an error.
pub(super) fn absent_from_part(index: &str, tensor: &str, file: &str) -> ArrayInfo {
    let [index, tensor, file] = [index, tensor, file].map(printable);
    ArrayInfo::lost(format!("is missing: {file} lacks {tensor}, which {index} lists"))
}

/// Of several copies of a tensor, among which `index` does not choose, none can be trusted.
fn only_copy<T>(
    builder: &mut Builder,
    index: &str,
    copies: Vec<(Arc<str>, T)>,
    add: Add<T>,
) -> Tree<usize> {
    match <[_; 1]>::try_from(copies) {
        Ok([(file, tensor)]) => add(builder, &file, tensor),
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
