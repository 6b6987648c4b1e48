//! Saving and loading from Rust, in one process.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardkeep_array::{Arena, Casting, DType, Region, View, ensure_capacity};
use shardkeep_format::native::{Layout, Notes};
use shardkeep_format::{ArrayInfo, Container, ListedLeaf, Tree, Value, list_leaves};

use crate::folder::{Folder, ReadFolder};
use crate::formats::native::convert::all_shared;
use crate::formats::native::write::{ArraySpec, Piece, Plan, SaveSession, WriteOptions};
use crate::read::{Reading, Source, Target};
use crate::runtime::{Budget, Location, Monitor};
use crate::view::{ViewOptions, WeightMap};
use crate::{Array, Compression, Error, Result};

/// How to [`save`]. Start from the default and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SaveOptions {
    /// Replace a checkpoint that is already there, atomically.
    pub overwrite: bool,
    /// Stored beside the tree, as a dict.
    pub metadata: Vec<(String, Value)>,
    /// When to compress.
    pub compression: Compression,
    /// An earlier checkpoint whose unchanged data is shared, not written again.
    pub base: Option<PathBuf>,
    /// Bytes of working memory beyond the arrays themselves.
    pub memory_limit: Option<usize>,
    /// For an object store: its endpoint, credentials and so on, by name.
    pub storage_options: Vec<(String, String)>,
}

/// What a [`save`] did.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SaveReport {
    /// Bytes in the arrays.
    pub nbytes: u64,
    /// Bytes in the checkpoint's files.
    pub stored_bytes: u64,
    /// Bytes written, which leaves out what is shared with the base.
    pub written_bytes: u64,
}

/// How to load. Start from the default and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The name of a subtree that stands for the whole checkpoint.
    pub at: Option<String>,
    /// Globs on leaf names, in which `*` crosses `/`. `None` takes every leaf.
    pub select: Option<Vec<String>>,
    /// Regular expressions and their replacements, applied in turn to the selected names.
    pub rename: Vec<(String, String)>,
    /// Rules that give the renamed leaves other names and shapes.
    pub mapping: Option<WeightMap>,
    /// The dtype to which floating-point arrays are cast.
    pub dtype: Option<DType>,
    /// What a cast does with a value that does not fit.
    pub casting: Casting,
    /// Read an absent chunk of JAX's pytree format as the fill value. JAX leaves out chunks of zeros,
    /// but so does a save that was killed.
    pub fill_absent_chunks: bool,
    /// Bytes of working memory beyond the arrays themselves.
    pub memory_limit: Option<usize>,
    /// For an object store: its endpoint, credentials and so on, by name.
    pub storage_options: Vec<(String, String)>,
}

/// Saves `tree` in the folder `path`: atomically, durably and with checksums.
///
/// The values of several processes, in a [`Container::PerProcess`], are stored as a list.
pub fn save(
    path: impl AsRef<Path>,
    tree: &Tree<Array>,
    options: &SaveOptions,
) -> Result<SaveReport> {
    save_to(Location::new(path, &options.storage_options)?.folder()?, tree, options)
}

/// [`save`], to any store.
pub fn save_to(store: Folder, tree: &Tree<Array>, options: &SaveOptions) -> Result<SaveReport> {
    let mut specs = Vec::new();
    let mut layouts = Vec::<Layout>::new();
    let mut pieces = Vec::new();
    let numbered = tree.map(&mut |array| {
        let spec = specs.len();
        specs.push(ArraySpec { info: array.info.clone(), layout: spec, compare: false });
        layouts.push(array.layout.clone());
        pieces.extend(array.shards().zip(&array.shards).map(|((region, _), bytes)| Piece {
            spec,
            view: View::contiguous(region, array.dtype()),
            bytes: Arc::clone(bytes),
            charge: 0,
        }));
        spec
    });
    let numbered = if is_of_several_processes(tree) { all_shared(numbered) } else { numbered };
    let plan = Plan::new(&numbered, &specs, &layouts, 0, 1)?;
    let metadata =
        options.metadata.iter().map(|(key, value)| (key.as_str(), Tree::Value(value.clone())));
    let notes = Notes { metadata: Tree::dict(metadata), ..Notes::default() };
    let open = |base| Location::new(base, &options.storage_options)?.folder();
    let writing = WriteOptions {
        compression: options.compression,
        budget: Budget::new(options.memory_limit)?,
        base: options.base.as_deref().map(open).transpose()?,
        base_is_optional: false,
        monitor: &Monitor::default(),
    };
    let (session, feed) = SaveSession::new(store, plan, notes);
    let (committed, written_bytes) =
        session.run(options.overwrite, &writing, move || feed.push(pieces).map(drop))?;
    Ok(SaveReport { nbytes: committed.nbytes, stored_bytes: committed.stored_bytes, written_bytes })
}

fn is_of_several_processes(tree: &Tree<Array>) -> bool {
    matches!(tree, Tree::Branch(Container::PerProcess, children) if children.len() != 1)
        || tree.children().iter().any(|(_, child)| is_of_several_processes(child))
}

/// Loads the checkpoint in the folder `path`.
pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Tree<Array>> {
    Checkpoint::open_with(path, options)?.load(options)
}

/// An array in a [`Checkpoint`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Leaf {
    /// Its keys, joined by `/`.
    pub name: String,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The type of its elements.
    pub dtype: DType,
    /// How many NaNs and infinities the save counted in it. `None` if it did not count.
    pub nonfinite: Option<u64>,
    position: usize,
}

/// An open checkpoint. Opening reads only the root.
pub struct Checkpoint(Source);

/// [`Checkpoint::open`], in any store.
pub fn open_in(store: ReadFolder) -> Result<Checkpoint> {
    Source::in_store(store).map(Checkpoint)
}

impl Checkpoint {
    /// Opens the checkpoint in the folder `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &LoadOptions::default())
    }

    /// [`open`](Self::open), with the `storage_options` and `fill_absent_chunks` of `options`.
    pub fn open_with(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let source = Source::open(&Location::new(path, &options.storage_options)?)?;
        Ok(Self(if options.fill_absent_chunks { source.filling_absent_chunks() } else { source }))
    }

    /// What was saved beside the tree. It has no arrays.
    pub fn metadata(&self) -> Tree<()> {
        self.0.contents().notes.metadata.map(&mut |_| ())
    }

    /// The arrays that can be read, in the order of the tree.
    pub fn leaves(&self) -> Vec<Leaf> {
        let contents = self.0.contents();
        let of_array = |(ListedLeaf { name, array, .. }, nonfinite)| {
            let (position, ArrayInfo { shape, dtype, .. }) =
                array.filter(|(_, info)| info.as_unreadable().is_none())?;
            Some(Leaf { name, shape: shape.to_vec(), dtype: *dtype, nonfinite, position })
        };
        let listed = list_leaves(&contents.tree, &contents.arrays);
        let counts = self.0.nonfinite_counts(&listed);
        listed.into_iter().zip(counts).filter_map(of_array).collect()
    }

    /// Loads the tree, or the part of it that `options` selects.
    pub fn load(&self, options: &LoadOptions) -> Result<Tree<Array>> {
        let view = ViewOptions {
            at: options.at.as_deref(),
            select: options.select.as_deref(),
            rename: &options.rename,
            mapping: options.mapping.as_ref(),
        };
        let view = Self(self.0.view_as(view, options.dtype.is_some_and(DType::is_wide_float))?);
        let contents = view.0.contents();
        let mut wanted = Vec::new();
        let numbered = contents.tree.map(&mut |&array| {
            wanted.push((array, contents.arrays[array].region()));
            wanted.len() - 1
        });
        let mut arrays = view.fetch(&wanted, options)?;
        for (array, (position, _)) in arrays.iter_mut().zip(&wanted) {
            if array.dtype() == contents.arrays[*position].dtype {
                array.info.role = contents.arrays[*position].role.clone();
            }
        }
        Ok(numbered.map(&mut |&i| arrays[i].clone()))
    }

    /// Loads regions of this checkpoint's [`leaves`](Self::leaves), each as an array of its own. Only
    /// the tiles that they touch are read, each once. Of `options`, those that change the tree play no part.
    pub fn read(&self, regions: &[(&Leaf, Region)], options: &LoadOptions) -> Result<Vec<Array>> {
        let locate =
            |(leaf, region): &(&Leaf, Region)| match self.0.contents().arrays.get(leaf.position) {
                Some(info) if info.region().contains(region) => Ok((leaf.position, region.clone())),
                _ => Err(Error::mismatch(format!(
                    "{region} is not within {:?} {:?}",
                    leaf.name, leaf.shape
                ))),
            };
        self.fetch(&regions.iter().map(locate).collect::<Result<Vec<_>>>()?, options)
    }

    /// Checks every tile against its checksum. The error lists all damage.
    pub fn verify(&self) -> Result<()> {
        self.0.verify(&Reading::new(Budget::new(None)?, &Monitor::default()))
    }

    fn fetch(&self, wanted: &[(usize, Region)], options: &LoadOptions) -> Result<Vec<Array>> {
        let dtype_of = |array: usize| {
            let stored = self.0.contents().arrays[array].dtype;
            options.dtype.filter(|_| stored.is_float()).unwrap_or(stored)
        };
        let sizes = wanted
            .iter()
            .map(|(array, region)| region.len().saturating_mul(dtype_of(*array).size()));
        let total = sizes.clone().fold(0, usize::saturating_add);
        ensure_capacity(total).map_err(Error::resources)?;
        let mut arena = Arena::new(total);
        let mut buffers = sizes
            .map(|size| arena.allocate(size).map_err(Error::resources))
            .collect::<Result<Vec<_>>>()?;
        let targets = wanted.iter().zip(&mut buffers).map(|((array, region), bytes)| Target {
            array: *array,
            region: region.clone(),
            dtype: dtype_of(*array),
            bytes,
        });
        let unwatched = Monitor::default();
        let reading = Reading::new(Budget::new(options.memory_limit)?, &unwatched);
        let source =
            if options.fill_absent_chunks { &self.0.filling_absent_chunks() } else { &self.0 };
        source.read(targets.collect(), options.casting, &reading)?;
        let arrays = wanted.iter().zip(buffers);
        arrays
            .map(|((array, region), bytes)| Array::new(dtype_of(*array), region.shape(), bytes))
            .collect()
    }
}
