//! Opens a bare zarr array, or the arrays under a folder or in a database as a dict.

use shardkeep_format::native::ROOT;
use shardkeep_format::zarr::{Metadata, Version};
use shardkeep_format::{ArrayInfo, Container, FormatError, Tree, Value, orbax, path, printable};

use super::STAGING;
use super::read::Zarr;
use crate::folder::Listing;
use crate::formats::adapter::{Adapter, Candidate, Opened};
use crate::formats::builder::Builder;
use crate::formats::ocdbt::keys::Keys;
use crate::formats::ocdbt::read::Database;
use crate::formats::signatures;
use crate::formats::watch::Watch;
use crate::read::{Format, Source};
use crate::{Error, Result};

const VERSIONS: [Version; 2] = [Version::V3, Version::V2];
const DEEPEST: usize = 32;
/// Entries to look at before concluding that a folder has nothing to do with zarr.
const MOST_SEARCHED: usize = 200;

pub(crate) struct Arrays;

impl Adapter for Arrays {
    fn format(&self) -> Format {
        Format::Zarr
    }

    fn metadata_files(&self) -> &'static [&'static str] {
        &[".zarray", "zarr.json"]
    }

    fn open_folder(&self, builder: &mut Builder, folder: &Candidate) -> Result<Opened> {
        if let Some(keys) = Keys::database_in(&builder.files, "")?
            && let Some(database) = &keys.database
        {
            return open_database(builder, &keys, database).map(Some);
        }
        open(builder, &folder.names)
    }
}

/// An array of a group.
enum Member {
    Readable(Box<Zarr>),
    Unreadable(ArrayInfo),
}

impl Member {
    /// As [`Zarr::open`], but a dtype or a codec that we lack is an error only for a bare array.
    fn open(keys: &Keys, prefix: &str, version: Version) -> Result<Option<Self>> {
        let error = match Zarr::open(keys, prefix, version) {
            Err(error @ Error::Unsupported(_)) if !prefix.is_empty() => error,
            result => return Ok(result?.map(|zarr| Self::Readable(Box::new(zarr)))),
        };
        let document = keys.get(&path::join(prefix, version.file()))?.unwrap_or_default();
        match (Metadata::decode(version, &document), Metadata::declared_shape(&document)) {
            (Err(FormatError::Unsupported(why)), Some(shape)) => {
                Ok(Some(Self::Unreadable(ArrayInfo::unreadable(shape, why))))
            }
            _ => Err(error),
        }
    }

    fn add_to(self, builder: &mut Builder) -> Tree<usize> {
        match self {
            Self::Readable(zarr) => builder.add_zarr(*zarr),
            Self::Unreadable(info) => builder.add_unreadable(info),
        }
    }
}

/// The arrays in a database, by their paths.
fn open_database(builder: &mut Builder, keys: &Keys, database: &Database) -> Result<Tree<usize>> {
    let mut found = Vec::new();
    database.walk(&mut |key| {
        let key = String::from_utf8_lossy(key);
        let (prefix, name) = key.rsplit_once('/').unwrap_or(("", &key));
        found.extend(VERSIONS.iter().find(|v| v.file() == name).map(|&v| (prefix.to_owned(), v)));
    })?;
    found.sort_by(|a, b| a.0.cmp(&b.0));
    found.dedup_by(|a, b| a.0 == b.0);
    let arrays =
        builder.in_parallel(&found, |(prefix, version)| Member::open(keys, prefix, *version))?;
    let named = (found.into_iter().zip(arrays))
        .filter_map(|((prefix, _), array)| Some((Value::Str(prefix), array?.add_to(builder))));
    let mut children: Vec<_> = named.collect();
    Ok(match &children[..] {
        [(name, _)] if *name == "".into() => children.remove(0).1,
        _ => Tree::Branch(Container::Dict, children),
    })
}

/// `None` if there are no arrays, or if there are checkpoints of another kind.
fn open(builder: &mut Builder, names: &Listing) -> Result<Option<Tree<usize>>> {
    let keys = Keys::under(&builder.files, "");
    let mut search =
        Search { builder, keys, entries_left: MOST_SEARCHED, has_given_up: false, orphan: None };
    let tree = search.folder("", names, 0)?.filter(|_| !search.has_given_up);
    match search.orphan.filter(|folder| folder.is_empty() || tree.is_some()) {
        Some(folder) => {
            let why = "is missing, and so is zarr.json, though chunks are there";
            Err(search.builder.files.damaged(&path::join(&folder, Version::V2.file()), why))
        }
        None => Ok(tree),
    }
}

struct Search<'a> {
    builder: &'a mut Builder,
    keys: Keys,
    entries_left: usize,
    has_given_up: bool,
    /// A folder of chunks without metadata.
    orphan: Option<String>,
}

impl Search<'_> {
    fn folder(
        &mut self,
        folder: &str,
        names: &Listing,
        depth: usize,
    ) -> Result<Option<Tree<usize>>> {
        let own = VERSIONS.into_iter().filter(|version| names.has(version.file()));
        let staged = VERSIONS.into_iter().filter(|_| names.has(STAGING));
        let own = own.map(|version| (folder.to_owned(), version));
        let staged = staged.map(|version| (path::join(folder, STAGING), version));
        for (prefix, version) in own.chain(staged) {
            if depth == 0 {
                self.builder.watch(&path::join(&prefix, version.file()));
            }
            if let Some(array) = Member::open(&self.keys, &prefix, version)? {
                return Ok(Some(array.add_to(self.builder)));
            }
        }
        let others = [ROOT, orbax::STEP_METADATA, orbax::TREE_METADATA];
        self.has_given_up |= depth > 0 && others.iter().any(|name| names.has(name));
        let mut children = Vec::new();
        for name in names.visible() {
            self.entries_left = self.entries_left.saturating_sub(1);
            self.has_given_up |= self.entries_left == 0 && self.builder.arrays.is_empty();
            if self.has_given_up {
                break;
            }
            if depth == DEEPEST {
                let place = self.builder.files.to_string();
                let folder = printable(folder);
                return Err(Error::unsupported(format!(
                    "{place}: {folder} is nested too deep: arrays may lie in up to {DEEPEST} nested folders"
                )));
            }
            self.builder.count_entry()?;
            let child = path::join(folder, name);
            match self.builder.files.listing(&child)? {
                Some(inner) => {
                    children
                        .extend(self.folder(&child, &inner, depth + 1)?.map(|tree| (name, tree)));
                }
                // A program may also have named a pickle or the like after its step.
                None if (name == "c" || name.split('.').all(|index| index == "0"))
                    && signatures::identify(&self.builder.files, &child)?.is_none() =>
                {
                    let array = folder.rsplit_once("/c").map_or(folder, |(array, _)| array);
                    self.orphan.get_or_insert_with(|| array.into());
                }
                None => {}
            }
        }
        Ok((!children.is_empty()).then(|| Tree::dict(children)))
    }
}

/// Opens the one zarr array under `prefix`.
pub(crate) fn open_array(keys: &Keys, prefix: &str, version: Version) -> Result<Source> {
    let place = path::join(&keys.files.to_string(), &printable(prefix));
    let mut builder = Builder::new(&keys.files, &Watch::default());
    let is_folder = keys.database.is_none();
    let staged = is_folder.then(|| path::join(prefix, STAGING));
    for prefix in [prefix.to_owned()].into_iter().chain(staged) {
        if is_folder {
            builder.watch(&path::join(&prefix, version.file()));
        }
        if let Some(zarr) = Zarr::open(keys, &prefix, version)? {
            let tree = builder.add_zarr(zarr);
            return builder.finish(Format::Zarr, place, tree);
        }
    }
    Err(Error::not_found(format!("{place} is no zarr array: it has no {}", version.file())))
}
