//! Opens one pytree that Orbax saved.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use shardkeep_array::DType;
use shardkeep_format::ocdbt::MANIFEST;
use shardkeep_format::orbax::{self, Leaf, LeafKind, TreeMetadata};
use shardkeep_format::zarr::{Compression, Version};
use shardkeep_format::{Role, Tree, Value, json, path, printable};

use crate::folder::Listing;
use crate::formats::builder::{Builder, replace_arrays};
use crate::formats::catalog::{Elements, Stored};
use crate::formats::flax::read::{ORBAX_PLACEHOLDER, document};
use crate::formats::ocdbt::keys::Keys;
use crate::formats::zarr::read::{Absent, Zarr};
use crate::{Error, Result};

/// The tree in `folder`, which has these `names`, and the metadata that was saved with it.
pub(crate) fn open(
    builder: &mut Builder,
    folder: &str,
    names: &Listing,
) -> Result<(Tree<usize>, Option<Tree<usize>>)> {
    let mut item = Opener { builder, folder, names, strings: HashMap::new() };
    if names.has(orbax::STRINGS) {
        item.strings = item.read_strings()?;
    }
    let file = item.file(orbax::TREE_METADATA);
    match item.builder.decode(&file, TreeMetadata::decode)? {
        Some(described) => {
            let mut leaves = item.leaves(&described)?;
            let take =
                &mut |leaf: usize| Ok(std::mem::replace(&mut leaves[leaf], Tree::Placeholder));
            Ok((replace_arrays(described.tree, take)?, described.metadata))
        }
        None if names.has(orbax::AGGREGATE) => Ok((item.undescribed()?, None)),
        None => Err(item.builder.files.missing(&file)),
    }
}

struct Opener<'a> {
    builder: &'a mut Builder,
    folder: &'a str,
    names: &'a Listing,
    strings: HashMap<String, Tree<usize>>,
}

impl Opener<'_> {
    fn file(&self, name: &str) -> String {
        path::join(self.folder, name)
    }

    fn read_strings(&mut self) -> Result<HashMap<String, Tree<usize>>> {
        let file = self.file(orbax::STRINGS);
        let Some(data) = self.builder.files.decode(&file, json::Data::decode)? else {
            return Ok(HashMap::new());
        };
        let string = |(name, leaf)| match (name, &leaf) {
            (Value::Str(name), Tree::Value(Value::Str(_)) | Tree::Array(_)) => Some((name, leaf)),
            _ => None,
        };
        let strings = match self.builder.add_json(&file, data) {
            Tree::Branch(_, children) => children.into_iter().map(string).collect(),
            _ => None,
        };
        strings.ok_or_else(|| self.builder.files.damaged(&file, "is not an object of strings"))
    }

    fn aggregate(&mut self) -> Result<Tree<usize>> {
        let file = self.file(orbax::AGGREGATE);
        document(self.builder, &file)
    }

    fn leaves(&mut self, described: &TreeMetadata) -> Result<Vec<Tree<usize>>> {
        let has = |kind| described.leaves.iter().any(|leaf| leaf.kind == kind);
        let aggregate = has(LeafKind::Aggregated).then(|| self.aggregate()).transpose()?;
        let mut aggregated = HashMap::new();
        if let Some(tree) = &aggregate {
            let wanted: HashSet<_> = described.leaves.iter().map(|leaf| &leaf.keys).collect();
            tree.walk(&mut |keys, node| {
                let keys: Vec<_> = keys.iter().map(ToString::to_string).collect();
                aggregated.extend(wanted.contains(&keys).then_some((keys, node)));
                true
            });
        }
        let is_zarr = |leaf: &&Leaf| !matches!(leaf.kind, LeafKind::Text | LeafKind::Aggregated);
        let zarrs: Vec<_> = described.leaves.iter().filter(is_zarr).collect();
        let mut arrays = self.arrays(&zarrs, described)?.into_iter();
        let mut texts = HashSet::new();
        let leaf = |leaf: &Leaf| {
            let (file, found) = match leaf.kind {
                LeafKind::Text if !texts.insert(leaf.name()) => {
                    return Err(Error::corrupt(self.collision(&leaf.name())));
                }
                LeafKind::Text => (orbax::STRINGS, self.text(&leaf.name())),
                LeafKind::Aggregated => (orbax::AGGREGATE, aggregated.remove(&leaf.keys).cloned()),
                _ => (orbax::TREE_METADATA, arrays.next()),
            };
            found.ok_or_else(|| match self.names.has(file) {
                true => {
                    let why = format!("lacks {}", printable(&leaf.keys.join("/")));
                    self.builder.files.damaged(&self.file(file), &why)
                }
                false => self.builder.files.missing(&self.file(file)),
            })
        };
        described.leaves.iter().map(leaf).collect()
    }

    fn text(&self, name: &str) -> Option<Tree<usize>> {
        self.strings.get(name).cloned()
    }

    fn collision(&self, name: &str) -> String {
        format!(
            "{}: Orbax stored two leaves under the one name {}, so the value of one is lost",
            self.builder.files,
            printable(&self.file(name))
        )
    }

    /// From before `_METADATA`, when the msgpack file had the tree and named the other leaves.
    fn undescribed(&mut self) -> Result<Tree<usize>> {
        let mut tree = self.aggregate()?;
        let mut places = Vec::new();
        placeholders(&mut tree, &mut places);
        let leaf = |name: &String| Leaf {
            keys: vec![name.clone()],
            kind: if self.strings.contains_key(name) { LeafKind::Text } else { LeafKind::Array },
        };
        let described = TreeMetadata {
            tree: Tree::Placeholder,
            leaves: places.iter().map(|(name, _)| leaf(name)).collect(),
            use_ocdbt: None,
            use_zarr3: false,
            stores_every_chunk: false,
            has_zstd_checksums: false,
            metadata: None,
        };
        for ((_, place), leaf) in places.into_iter().zip(self.leaves(&described)?) {
            *place = leaf;
        }
        Ok(tree)
    }

    fn keys(&self, use_ocdbt: Option<bool>) -> Result<Keys> {
        let files = &self.builder.files;
        let is_ocdbts = |name: &str| name == MANIFEST || name.starts_with("ocdbt.process_");
        if !use_ocdbt.unwrap_or_else(|| self.names.visible().any(is_ocdbts)) {
            return Ok(Keys::under(files, self.folder));
        }
        Keys::database_in(files, self.folder)?.ok_or_else(|| files.missing(&self.file(MANIFEST)))
    }

    fn arrays(&mut self, leaves: &[&Leaf], described: &TreeMetadata) -> Result<Vec<Tree<usize>>> {
        if leaves.is_empty() {
            return Ok(Vec::new());
        }
        let keys = self.keys(described.use_ocdbt)?;
        let files = self.builder.files.clone();
        let version = if described.use_zarr3 { Version::V3 } else { Version::V2 };
        let zarrs = self.builder.in_parallel(leaves, |leaf| {
            let name = leaf.name();
            Zarr::open(&keys, &name, version)?.ok_or_else(|| match &leaf.kind {
                LeafKind::Custom(kind) => Error::unsupported(format!(
                    "{files}: {} was stored by a handler of the saving program's own, as {kind:?}",
                    printable(&self.file(&name))
                )),
                _ => files.missing(&keys.name(&path::join(&name, version.file()))),
            })
        })?;
        let shardings = files.read(&self.file(orbax::SHARDINGS)).ok().flatten();
        let mut shardings = orbax::decode_shardings(&shardings.unwrap_or_default());
        let mut implementations = self.key_implementations(&zarrs)?;
        let mut uses = HashMap::<_, usize>::new();
        zarrs.iter().for_each(|zarr| *uses.entry(zarr.prefix.clone()).or_default() += 1);
        let add = |(leaf, mut zarr): (&&Leaf, Zarr)| {
            let mut info = zarr.info();
            let sharding = shardings.remove(&zarr.prefix);
            if let Some(name) = implementations.remove(&zarr.prefix) {
                info.role = Role::PrngKey(name);
            }
            if described.stores_every_chunk {
                zarr.absent = Absent::Lost;
            }
            if described.has_zstd_checksums
                && let Compression::Zstd { checksum } =
                    &mut Arc::make_mut(&mut zarr.metadata).encoding.compression
            {
                *checksum = true;
            }
            if leaf.kind == LeafKind::Scalar {
                self.builder.numbers.push(self.builder.arrays.len());
            }
            let elements = match uses[&zarr.prefix] {
                1 => Elements::Zarr(zarr),
                _ => Elements::Lost(self.collision(&zarr.prefix)),
            };
            self.builder.add(Stored { info, elements, sharding })
        };
        Ok(leaves.iter().zip(zarrs).map(add).collect())
    }

    /// Each process lists the arrays that it wrote a part of, so the first file usually has all.
    fn key_implementations(&self, zarrs: &[Zarr]) -> Result<HashMap<String, String>> {
        let could_be =
            |z: &&Zarr| z.metadata.dtype == DType::UInt32 && !z.metadata.shape.is_empty();
        let mut open: HashSet<_> = zarrs.iter().filter(could_be).map(|z| &z.prefix).collect();
        let files = &self.builder.files;
        let folder = self.file(orbax::ARRAY_METADATA);
        let mut found = HashMap::new();
        let names =
            if open.is_empty() { None } else { files.listing(&folder)? }.unwrap_or_default();
        let is_list =
            |name: &&str| name.strip_prefix("process_").is_some_and(|n| n.parse::<u32>().is_ok());
        for name in names.visible().filter(is_list) {
            let listed =
                files.decode(&path::join(&folder, name), orbax::decode_key_implementations)?;
            for (leaf, implementation) in listed.unwrap_or_default() {
                if open.remove(&leaf) {
                    found.extend(implementation.map(|implementation| (leaf, implementation)));
                }
            }
            if open.is_empty() {
                break;
            }
        }
        Ok(found)
    }
}

fn placeholders<'a>(tree: &'a mut Tree<usize>, found: &mut Vec<(String, &'a mut Tree<usize>)>) {
    match tree {
        Tree::Branch(_, children) => {
            children.iter_mut().for_each(|c| placeholders(&mut c.1, found))
        }
        Tree::Value(Value::Str(text)) if text.starts_with(ORBAX_PLACEHOLDER) => {
            found.push((text[ORBAX_PLACEHOLDER.len()..].to_owned(), tree));
        }
        _ => {}
    }
}
