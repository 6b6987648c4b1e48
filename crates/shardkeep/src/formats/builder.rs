//! Collects the arrays and notes of another library's checkpoint while it is being opened.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use shardkeep_array::{Casting, DType};
use shardkeep_format::json::{self, NotUnicode};
use shardkeep_format::native::Notes;
use shardkeep_format::numpy::EncodedArray;
use shardkeep_format::zarr::Compression;
use shardkeep_format::{
    ArrayInfo, FormatError, Hash, KeyPath, RawArray, Role, Tree, Value, abridge, limits,
};

use super::catalog::{Elements, Foreign, Stored};
use super::extent::Extent;
use super::raw::Raw;
use super::watch::Watch;
use super::zarr::read::Zarr;
use crate::folder::ReadFolder;
use crate::read::{Contents, Format, Item, Reading, Source, Target};
use crate::runtime::{Budget, Monitor, map_in_parallel};
use crate::{Error, Result};

pub(crate) struct Builder {
    pub files: ReadFolder,
    pub arrays: Vec<Stored>,
    /// Arrays of no axes that stand for Python numbers.
    pub numbers: Vec<usize>,
    pub notes: Notes,
    pub created: Option<u64>,
    pub item: Option<Item>,
    watch: Watch,
    /// The latest time of a watched file.
    modified: Option<SystemTime>,
    digest: Vec<u8>,
    entries: usize,
}

impl Builder {
    /// A builder that adds the files that it reads to `watch`.
    pub fn new(files: &ReadFolder, watch: &Watch) -> Self {
        Self {
            files: files.clone(),
            arrays: Vec::new(),
            numbers: Vec::new(),
            notes: Notes::default(),
            created: None,
            item: None,
            watch: watch.clone(),
            modified: None,
            digest: Vec::new(),
            entries: 0,
        }
    }

    pub fn add(&mut self, stored: Stored) -> Tree<usize> {
        self.arrays.push(stored);
        Tree::Array(self.arrays.len() - 1)
    }

    /// Counts an entry of a folder. Links can make a few folders look like any number.
    pub fn count_entry(&mut self) -> Result<()> {
        self.entries += 1;
        if self.entries <= limits::NODES {
            return Ok(());
        }
        Err(Error::unsupported(format!("{} has more than {} entries", self.files, limits::NODES)))
    }

    pub fn add_zarr(&mut self, zarr: Zarr) -> Tree<usize> {
        self.add(Stored { info: zarr.info(), elements: Elements::Zarr(zarr), sharding: None })
    }

    pub fn add_raw(&mut self, file: &Arc<str>, RawArray { info, parts }: RawArray) -> Tree<usize> {
        if info.as_unreadable().is_some() {
            return self.add_unreadable(info);
        }
        let elements = Elements::Raw(Raw { file: Arc::clone(file), parts });
        self.add(Stored { info, elements, sharding: None })
    }

    pub fn add_encoded(&mut self, file: &Arc<str>, array: EncodedArray) -> Tree<usize> {
        let EncodedArray { metadata, range } = array;
        let info =
            ArrayInfo { shape: metadata.shape.clone(), dtype: metadata.dtype, role: Role::Array };
        if metadata.encoding.is_plain() {
            return self.add_raw(file, RawArray { info, parts: vec![range] });
        }
        let extent = Extent { file: Arc::clone(file), range, content: None };
        let elements = Elements::Encoded(extent, Arc::new(metadata));
        self.add(Stored { info, elements, sharding: None })
    }

    /// The tree of a user's JSON in `file`. What is not Unicode is in it as arrays.
    pub fn add_json(&mut self, file: &str, data: json::Data) -> Tree<usize> {
        let file = Arc::<str>::from(file);
        let first = self.arrays.len();
        for other in data.others {
            match other {
                NotUnicode::Text(bytes) => self.add_text(&file, bytes),
                NotUnicode::Object => {
                    let reason = "has a key that is not Unicode".into();
                    self.add_unreadable(ArrayInfo::unreadable(Default::default(), reason))
                }
            };
        }
        data.tree.map(&mut |position| first + position)
    }

    fn add_text(&mut self, file: &Arc<str>, bytes: Vec<u8>) -> Tree<usize> {
        let shape = std::iter::once(bytes.len()).collect();
        let info = ArrayInfo { shape, dtype: DType::UInt8, role: Role::Text };
        let range = 0..bytes.len() as u64;
        let extent = Extent { file: Arc::clone(file), range, content: Some(Arc::new(bytes)) };
        self.add(Stored { info, elements: Elements::Text(extent), sharding: None })
    }

    /// Lists an array that cannot be read, so that it does not keep the others from loading.
    pub fn add_unreadable(&mut self, info: ArrayInfo) -> Tree<usize> {
        self.add(Stored { info, elements: Elements::Unreadable, sharding: None })
    }

    /// Notes the time of a file, before it is read. With no checksums, only this shows that the
    /// checkpoint was replaced during a load.
    pub fn watch(&mut self, file: &str) {
        self.modified = self.modified.max(self.watch.add_file(&self.files, file));
    }

    /// Decodes a file, if it is there. Its hash goes into the checkpoint's identity.
    pub fn decode<T>(
        &mut self,
        file: &str,
        decode: impl FnOnce(&[u8]) -> Result<T, FormatError>,
    ) -> Result<Option<T>> {
        self.watch(file);
        self.files.decode(file, |bytes| {
            self.digest.extend(Hash::of(bytes).0.to_le_bytes());
            decode(bytes)
        })
    }

    /// `work` on each of `items`, on as many threads as keep the storage busy.
    pub fn in_parallel<I: Sync, T: Send>(
        &self,
        items: &[I],
        work: impl Fn(&I) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let threads = Budget::new(None)?.threads + self.files.tuning().in_flight;
        map_in_parallel(items, threads, work)
    }

    /// The open checkpoint, which messages call `place`.
    pub fn finish(mut self, format: Format, place: String, tree: Tree<usize>) -> Result<Source> {
        let too_large = |why| Error::unsupported(format!("{place} {why}"));
        tree.check_size().and(self.notes.metadata.check_size()).map_err(too_large)?;
        let tree = self.with_numbers(&place, tree)?;
        // Arrays are numbered in the order of the tree, and those that are not in it are dropped.
        let mut all: Vec<_> = self.arrays.into_iter().map(Some).collect();
        let mut arrays = Vec::<Stored>::new();
        let mut positions = vec![0; all.len()];
        let tree = tree.map(&mut |&array| {
            if let Some(stored) = all[array].take() {
                positions[array] = arrays.len();
                arrays.push(stored);
            }
            positions[array]
        });
        // Each reason becomes a sentence, about the leaf under its stored name.
        tree.walk(&mut |path, node| {
            if let Some(Role::Unreadable(leaf)) = node.as_array().map(|&n| &mut arrays[n].info.role)
            {
                leaf.reason = format!("{} {}", KeyPath(path), leaf.reason);
            }
            true
        });
        for Stored { info, .. } in &arrays {
            self.digest.extend(info.shape.iter().flat_map(|n| n.to_le_bytes()));
            self.digest.extend(info.dtype.name().bytes());
        }
        let modified = self.modified.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let contents = Contents {
            format,
            tree,
            arrays: arrays.iter().map(|stored| stored.info.clone()).collect(),
            notes: self.notes,
            identity: Hash::of(&self.digest).to_string(),
            created: self.created.or(modified.map(|time| time.as_millis() as u64)),
            unchecked: unchecked(format, &arrays),
            item: self.item,
        };
        let store = self.files.clone();
        let catalog = Foreign { files: self.files, arrays, watch: self.watch };
        Ok(Source::new(store, place, contents, Arc::new(catalog)))
    }

    /// Reads the arrays that stand for numbers, and puts the numbers in their places.
    fn with_numbers(&mut self, place: &str, tree: Tree<usize>) -> Result<Tree<usize>> {
        use DType::{Bool, Complex128, Float64, Int64};

        let mut wanted = Vec::new();
        for &array in &self.numbers {
            let info = &mut self.arrays[array].info;
            if info.shape.is_empty() {
                info.role = Role::Scalar;
                let is_pythons = matches!(info.dtype, Bool | Int64 | Float64 | Complex128);
                wanted.extend(is_pythons.then_some((array, info.clone(), [0; 16])));
            }
        }
        if wanted.is_empty() {
            return Ok(tree);
        }
        let arrays = std::mem::take(&mut self.arrays);
        let contents =
            Contents::bare(tree.clone(), arrays.iter().map(|a| a.info.clone()).collect());
        // Whoever opens the checkpoint asks its watch afterwards, whatever the outcome.
        let watch = Watch::default();
        let catalog = Arc::new(Foreign { files: self.files.clone(), arrays, watch });
        let targets = wanted.iter_mut().map(|(array, info, bytes)| Target {
            array: *array,
            region: info.region(),
            dtype: info.dtype,
            bytes: &mut bytes[..info.dtype.size()],
        });
        let unwatched = Monitor::default();
        let reading = Reading::new(Budget::new(None)?, &unwatched);
        Source::new(self.files.clone(), place.into(), contents, catalog.clone()).read(
            targets.collect(),
            Casting::Checked,
            &reading,
        )?;
        self.arrays = Arc::into_inner(catalog).map(|catalog| catalog.arrays).unwrap_or_default();
        let numbers = wanted.into_iter().map(|(array, info, bytes)| {
            let bits = u128::from_le_bytes(bytes);
            let (low, high) = (bits as u64, (bits >> 64) as u64);
            let value = match info.dtype {
                Bool => Value::Bool(low != 0),
                Int64 => Value::Int(low as i64),
                Float64 => Value::Float(f64::from_bits(low)),
                _ => Value::Complex(f64::from_bits(low), f64::from_bits(high)),
            };
            (array, value)
        });
        let mut numbers: HashMap<_, _> = numbers.collect();
        replace_arrays(tree, &mut |array| {
            Ok(numbers.remove(&array).map_or(Tree::Array(array), Tree::Value))
        })
    }
}

/// `tree` with each array replaced by a tree.
pub(crate) fn replace_arrays(
    tree: Tree<usize>,
    replace: &mut impl FnMut(usize) -> Result<Tree<usize>>,
) -> Result<Tree<usize>> {
    match tree {
        Tree::Array(array) => replace(array),
        Tree::Branch(container, children) => {
            let children =
                children.into_iter().map(|(key, child)| Ok((key, replace_arrays(child, replace)?)));
            Ok(Tree::Branch(container, children.collect::<Result<_>>()?))
        }
        other => Ok(other),
    }
}

/// Says what `verify` cannot check in these arrays.
fn unchecked(format: Format, arrays: &[Stored]) -> Option<String> {
    let lacks_checksum = |stored: &&Stored| match &stored.elements {
        Elements::Zarr(Zarr { metadata, .. }) | Elements::Encoded(_, metadata) => {
            !metadata.encoding.is_checked()
        }
        // What is in memory came with the metadata.
        Elements::Strided(extent, array) => {
            !array.has_checksum() && extent.content.is_none() && extent.length() > 0
        }
        Elements::Raw(_) | Elements::Lost(_) => true,
        Elements::Text(_) | Elements::Unreadable => false,
    };
    let (all, count) = (arrays.len(), arrays.iter().filter(lacks_checksum).count());
    let which =
        if count == all { "its arrays".into() } else { format!("{count} of its {all} arrays") };
    // The metadata of version 2 cannot say whether zstd's frames have checksums.
    let may_have_some = |stored: &Stored| {
        matches!(&stored.elements, Elements::Zarr(Zarr { metadata, .. })
            if metadata.encoding.compression == Compression::Zstd { checksum: false })
    };
    let exception = if format == Format::Zarr && arrays.iter().any(may_have_some) {
        ", except in the zstd chunks of a writer that adds them, as shardkeep.serialization does"
    } else {
        ""
    };
    let mut clauses = Vec::from_iter((count > 0).then(|| {
        format!(
            "this {format} checkpoint has no checksums for {which}: their data is all there and \
             decodes, but a flipped bit in it would not show{exception}"
        )
    }));
    let unreadable = Vec::from_iter(arrays.iter().filter_map(|array| array.info.as_unreadable()));
    let reasons = unreadable.iter().map(|array| format!("{}, and was not checked", array.reason));
    clauses.extend(abridge(reasons, unreadable.len(), 3));
    (!clauses.is_empty()).then(|| clauses.join("; "))
}
