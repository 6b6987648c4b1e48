//! Opens a Hugging Face model that is several msgpack files and an index of their leaves.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use shardkeep_format::safetensors::Index;
use shardkeep_format::{Container, KeyPath, Tree, limits, printable};

use super::read;
use crate::Result;
use crate::formats::builder::Builder;
use crate::formats::parts::absent_from_part;

/// An index that lists more leaves than this in vain is not that of these parts.
const MOST_ABSENT: usize = 1000;

pub(super) fn open_index(builder: &mut Builder, name: &str) -> Result<Tree<usize>> {
    let index = builder.decode(name, Index::decode)?.ok_or_else(|| builder.files.missing(name))?;
    let mut unseen = BTreeMap::from_iter(index.tensors.iter().cloned());
    let mut whole = Tree::dict::<&str>([]);
    for file in BTreeSet::from_iter(index.tensors.iter().map(|(_, file)| file.as_str())) {
        let part = read::document(builder, file)?;
        read::ensure_is_whole(&builder.files, file, &part)?;
        let damaged = |why: String| Err(builder.files.damaged(name, &why));
        // An index can name one file in many ways.
        if builder.arrays.len() > limits::NODES {
            return damaged(format!("lists files with more than {} arrays", limits::NODES));
        }
        // As in transformers, the model is all that its parts hold, whether the index lists it or not.
        part.walk(&mut |path, _| {
            unseen.remove(&KeyPath(path).name());
            true
        });
        if !merge(&mut whole, part) {
            return damaged(format!("lists {}, which overlaps another part", printable(file)));
        }
    }
    for (count, (leaf, file)) in unseen.iter().enumerate() {
        let stand_in = builder.add_unreadable(absent_from_part(name, leaf, file));
        let keys = leaf.rsplitn(limits::DEPTH, '/');
        let nested = keys.fold(stand_in, |child, key| Tree::dict([(key, child)]));
        if count == MOST_ABSENT || !merge(&mut whole, nested) {
            let why = format!("lacks {}, which {} lists", printable(leaf), printable(name));
            return Err(builder.files.damaged(file, &why));
        }
    }
    Ok(whole)
}

/// Adds the leaves of `part` to `whole`. False if both have something else than a dict in one place.
fn merge(whole: &mut Tree<usize>, part: Tree<usize>) -> bool {
    let (Tree::Branch(Container::Dict, ours), Tree::Branch(Container::Dict, theirs)) =
        (whole, part)
    else {
        return false;
    };
    let positions: HashMap<_, _> = ours.iter().map(|(key, _)| key.clone()).zip(0..).collect();
    theirs.into_iter().all(|(key, child)| match positions.get(&key) {
        Some(&position) => merge(&mut ours[position].1, child),
        None => {
            ours.push((key, child));
            true
        }
    })
}
