//! Opens a msgpack file.

use std::sync::Arc;

use shardkeep_array::Buffer;
use shardkeep_format::flax::Document;
use shardkeep_format::{Tree, Value, printable};

use super::specs;
use crate::error::During;
use crate::folder::ReadFolder;
use crate::formats::builder::{Builder, replace_arrays};
use crate::formats::signatures;
use crate::runtime::stream::Stream;
use crate::{Error, Result};

/// Starts a string that stands for a leaf that Orbax stored beside the file, and precedes its name.
pub(crate) const ORBAX_PLACEHOLDER: &str = "PLACEHOLDER://";
/// The same, from the time when Flax stored sharded arrays itself.
const FLAX_PLACEHOLDER: &str = "//GDAPlaceholder:";

/// The file's tree, in which each TensorStore spec has given way to the array that it describes.
pub(crate) fn document(builder: &mut Builder, file: &str) -> Result<Tree<usize>> {
    builder.watch(file);
    let files = &builder.files;
    let mut scratch = Buffer::default();
    let mut reader = files.open_needed(file)?;
    let start = files.start(file, &mut *reader)?;
    // Reading up to `read_gap` bytes ahead costs less than another request.
    let size = reader.size();
    let window = (files.tuning().read_gap as usize).max(16 << 10);
    let mut stream = Stream::new(&mut *reader, &mut scratch, 0..size, window);
    let decoded = Document::decode(&mut stream, size);
    stream.finish().during("read", files, file)?;
    let Document { tree, arrays } = decoded.map_err(|error| {
        signatures::refuse(files, file, &start).unwrap_or_else(|| files.undecodable(file, error))
    })?;
    let file: Arc<str> = file.into();
    let added: Vec<_> = arrays.into_iter().map(|array| builder.add_raw(&file, array)).collect();
    let mut tree = replace_arrays(tree, &mut |array| Ok(added[array].clone()))?;
    specs::follow(builder, &file, &mut tree)?;
    Ok(tree)
}

/// Whether any string in `tree` starts with `prefix`.
pub(crate) fn has_placeholder(tree: &Tree<usize>, prefix: &str) -> bool {
    matches!(tree, Tree::Value(Value::Str(text)) if text.starts_with(prefix))
        || tree.children().iter().any(|(_, child)| has_placeholder(child, prefix))
}

/// Fails if a file that was opened alone has placeholders for some of its leaves.
pub(crate) fn ensure_is_whole(files: &ReadFolder, file: &str, tree: &Tree<usize>) -> Result<()> {
    let file = printable(file);
    if has_placeholder(tree, ORBAX_PLACEHOLDER) {
        return Err(Error::not_found(format!(
            "{files}/{file} is one file of an Orbax checkpoint. Pass its folder, {files}."
        )));
    }
    if has_placeholder(tree, FLAX_PLACEHOLDER) {
        return Err(Error::unsupported(format!(
            "{files}/{file} lacks the sharded arrays that Flax stored in the folder beside it. \
             Load that folder, which holds zarr arrays."
        )));
    }
    Ok(())
}
