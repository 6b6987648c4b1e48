//! Follows the TensorStore specs that stand for arrays in a msgpack file, as T5X writes them.

use std::collections::HashSet;
use std::sync::Arc;

use shardkeep_array::DType;
use shardkeep_format::t5x::{Spec, stores_bfloat16_as_uint16};
use shardkeep_format::zarr::Version;
use shardkeep_format::{FormatError, KeyPath, Tree, path, printable};

use crate::Result;
use crate::folder::ReadFolder;
use crate::formats::builder::Builder;
use crate::formats::ocdbt::keys::Keys;
use crate::formats::zarr::read::Zarr;

/// Replaces each spec in `tree`, which is that of `file`, with the zarr array that it describes.
pub(super) fn follow(builder: &mut Builder, file: &str, tree: &mut Tree<usize>) -> Result<()> {
    let files = builder.files.clone();
    let specs = decode(tree).map_err(|error| files.undecodable(file, error))?;
    if specs.is_empty() {
        return Ok(());
    }
    let keys = Keys::under(&files, file.rsplit_once('/').map_or("", |(folder, _)| folder));
    let arrays = builder.in_parallel(&specs, |spec| open(&files, &keys, spec))?;
    let is_old = stores_bfloat16_as_uint16(tree);
    let mut arrays = arrays.into_iter().map(|mut zarr| {
        if is_old && zarr.metadata.dtype == DType::UInt16 {
            Arc::make_mut(&mut zarr.metadata).dtype = DType::BFloat16;
        }
        builder.add_zarr(zarr)
    });
    replace(tree, &mut arrays);
    Ok(())
}

/// The specs in `tree`, in order.
fn decode(tree: &Tree<usize>) -> Result<Vec<Spec>, FormatError> {
    let mut found = Vec::new();
    tree.walk(&mut |keys, node| {
        let is_spec = Spec::is_one(node);
        found.extend(is_spec.then(|| (KeyPath(keys).to_string(), Spec::decode(node))));
        !is_spec
    });
    let mut paths = HashSet::new();
    let check = |(name, spec): (String, Result<Spec, FormatError>)| {
        let about = |why| format!("has a TensorStore spec for {name} that {why}");
        match spec {
            Ok(spec) if paths.insert(spec.path.clone()) => Ok(spec),
            // T5X joins keys with dots, so of `a.b` and `a/b` one has overwritten the other.
            Ok(_) => Err(FormatError::Damaged(about("leads to another leaf's array".into()))),
            Err(FormatError::Damaged(why)) => Err(FormatError::Damaged(about(why))),
            Err(FormatError::Unsupported(why)) => Err(FormatError::Unsupported(about(why))),
        }
    };
    found.into_iter().map(check).collect()
}

fn open(files: &ReadFolder, keys: &Keys, spec: &Spec) -> Result<Zarr> {
    let document = keys.name(&path::join(&spec.path, Version::V2.file()));
    let zarr =
        Zarr::open(keys, &spec.path, Version::V2)?.ok_or_else(|| files.missing(&document))?;
    let (shape, dtype) = (&zarr.metadata.shape, zarr.metadata.dtype);
    if spec.shape.as_ref().is_some_and(|s| s != shape) || spec.dtype.is_some_and(|d| d != dtype) {
        let why = format!("is of {dtype}{shape:?}, unlike the spec of {}", printable(&spec.path));
        return Err(files.damaged(&document, &why));
    }
    Ok(zarr)
}

fn replace(tree: &mut Tree<usize>, arrays: &mut impl Iterator<Item = Tree<usize>>) {
    if Spec::is_one(tree)
        && let Some(array) = arrays.next()
    {
        *tree = array;
    } else if let Tree::Branch(_, children) = tree {
        children.iter_mut().for_each(|(_, child)| replace(child, arrays));
    }
}
