//! Opens a bare zarr array, or the arrays under a folder or in a database as a dict.

use shardkeep_format::native::ROOT;
use shardkeep_format::zarr::Version;
use shardkeep_format::{Container, Tree, Value, orbax, path, printable};

use super::read::{Absent, Zarr};
use crate::formats::draft::Draft;
use crate::formats::ocdbt::keys::Keys;
use crate::formats::ocdbt::read::Database;
use crate::read::Source;
use crate::runtime::Listing;
use crate::{Error, Result};

const VERSIONS: [Version; 2] = [Version::V3, Version::V2];
const DEEPEST: usize = 32;
/// Entries to look at before concluding that a folder has nothing to do with zarr.
const PATIENCE: usize = 200;

/// The arrays in a database, by their paths.
pub(crate) fn open_database(
    draft: &mut Draft,
    keys: &Keys,
    database: &Database,
) -> Result<Tree<usize>> {
    let mut found = Vec::new();
    database.walk(&mut |key| {
        let key = String::from_utf8_lossy(key);
        let (prefix, name) = key.rsplit_once('/').unwrap_or(("", &key));
        found.extend(VERSIONS.iter().find(|v| v.file() == name).map(|&v| (prefix.to_owned(), v)));
    })?;
    found.sort_by(|a, b| a.0.cmp(&b.0));
    found.dedup_by(|a, b| a.0 == b.0);
    let arrays =
        draft.in_parallel(&found, |(prefix, version)| Zarr::open(keys, prefix, *version))?;
    let named =
        arrays.into_iter().flatten().map(|z| (Value::Str(z.prefix.clone()), draft.add_zarr(z)));
    let mut children: Vec<_> = named.collect();
    Ok(match &children[..] {
        [(name, _)] if *name == "".into() => children.remove(0).1,
        _ => Tree::Branch(Container::Dict, children),
    })
}

/// `None` if there are no arrays, or if there are checkpoints of another kind.
pub(crate) fn open(draft: &mut Draft, names: &Listing) -> Result<Option<Tree<usize>>> {
    let keys = Keys::under(&draft.files, "");
    let mut search = Search { draft, keys, patience: PATIENCE, is_off: false, orphan: None };
    let tree = search.folder("", names, 0)?.filter(|_| !search.is_off);
    match search.orphan.filter(|folder| folder.is_empty() || tree.is_some()) {
        Some(folder) => {
            let why = "is missing, and so is zarr.json, though chunks are there";
            Err(search.draft.files.damaged(&path::join(&folder, Version::V2.file()), why))
        }
        None => Ok(tree),
    }
}

struct Search<'a> {
    draft: &'a mut Draft,
    keys: Keys,
    patience: usize,
    is_off: bool,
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
        for version in VERSIONS.into_iter().filter(|version| names.has(version.file())) {
            if depth == 0 {
                self.draft.watch(version.file());
            }
            if let Some(zarr) = Zarr::open(&self.keys, folder, version)? {
                return Ok(Some(self.draft.add_zarr(zarr)));
            }
        }
        let others = [ROOT, orbax::STEP_METADATA, orbax::TREE_METADATA];
        self.is_off |= depth > 0 && others.iter().any(|name| names.has(name));
        let mut children = Vec::new();
        for name in names.visible() {
            self.patience = self.patience.saturating_sub(1);
            self.is_off |= self.patience == 0 && self.draft.arrays.is_empty();
            self.is_off |= depth == DEEPEST && self.draft.arrays.is_empty();
            if self.is_off {
                break;
            }
            if depth == DEEPEST {
                let (place, folder) = (self.draft.files.place(), printable(folder));
                return Err(Error::Unsupported(format!("{place}: {folder} is nested too deep")));
            }
            self.draft.count_entry()?;
            let child = path::join(folder, name);
            match self.draft.files.list(&child)? {
                Some(inner) => {
                    children
                        .extend(self.folder(&child, &inner, depth + 1)?.map(|tree| (name, tree)));
                }
                None if name == "c" || name.split('.').all(|index| index == "0") => {
                    let array = folder.rsplit_once("/c").map_or(folder, |(array, _)| array);
                    self.orphan.get_or_insert_with(|| array.into());
                }
                None => {}
            }
        }
        Ok((!children.is_empty()).then(|| Tree::dict(children)))
    }
}

/// Opens the zarr array under `prefix` as TensorStore does: a missing chunk reads as the fill
/// value, with a warning.
pub(crate) fn open_array(keys: &Keys, prefix: &str, version: Version) -> Result<Source> {
    let place = path::join(&keys.files.place(), &printable(prefix));
    let Some(mut zarr) = Zarr::open(keys, prefix, version)? else {
        return Err(Error::NotFound(format!(
            "{place} is no zarr array: it has no {}",
            version.file()
        )));
    };
    zarr.absent = Absent::Unclear;
    let mut draft = Draft::new(&keys.files);
    let tree = draft.add_zarr(zarr);
    draft.finish("zarr", place, tree)
}
