//! Opens a msgpack file of Flax's, or of an older Orbax's.

use std::sync::Arc;

use shardkeep_array::Buffer;
use shardkeep_format::flax::Document;
use shardkeep_format::{Tree, Value, printable};

use super::draft::{Draft, graft};
use crate::error::During;
use crate::runtime::fetch::Stream;
use crate::{Error, Result};

/// Starts a string that stands for a leaf that Orbax stored beside the file, and precedes its name.
pub(crate) const ELSEWHERE: &str = "PLACEHOLDER://";
/// The same, from the time when Flax stored sharded arrays itself.
const ELSEWHERE_BY_FLAX: &str = "//GDAPlaceholder:";

pub(crate) fn document(draft: &mut Draft, file: &str) -> Result<Tree<usize>> {
    draft.watch(file);
    let (files, mut scratch) = (&draft.files, Buffer::default());
    let mut reader = files.open_needed(file)?;
    files.start(file, &mut *reader)?;
    // As much as costs no more than the request itself.
    let (size, window) = (reader.size(), (files.store.tuning().read_gap as usize).max(16 << 10));
    let mut stream = Stream::new(&mut *reader, &mut scratch, 0..size, window);
    let decoded = Document::decode(&mut stream, size);
    stream.finish().during("read", &*files.store, file)?;
    let Document { tree, arrays } = decoded.map_err(|error| files.undecodable(file, error))?;
    let file: Arc<str> = file.into();
    let added: Vec<_> = arrays.into_iter().map(|array| draft.add_raw(&file, array)).collect();
    graft(tree, &mut |array| Ok(added[array].clone()))
}

/// A file that must hold the whole tree.
pub(crate) fn open(draft: &mut Draft, file: &str) -> Result<Tree<usize>> {
    let (tree, place, mut result) = (document(draft, file)?, draft.files.place(), Ok(()));
    tree.walk(&mut |_, node| {
        match node {
            Tree::Value(Value::Str(text)) if text.starts_with(ELSEWHERE) => {
                result = Err(Error::NotFound(format!(
                    "{place}/{} is one file of an Orbax checkpoint. Pass its folder, {place}.",
                    printable(file)
                )));
            }
            Tree::Value(Value::Str(text)) if text.starts_with(ELSEWHERE_BY_FLAX) => {
                result = Err(Error::Unsupported(format!(
                    "{place}/{} lacks the sharded arrays that Flax stored in the folder beside it. \
                     Load that folder, which holds zarr arrays.",
                    printable(file)
                )));
            }
            _ => {}
        }
        result.is_ok()
    });
    result.map(|()| tree)
}
