//! What the writers of a conversion share: its options, and the stream of the source's arrays.

pub(crate) mod leaves;
mod memory;
mod spill;
pub(crate) mod stream;

use std::collections::HashMap;
use std::path::PathBuf;

pub(crate) use memory::MemorySplit;
use shardkeep_array::{Casting, DType};
use shardkeep_format::native::Notes;
use shardkeep_format::{ArrayInfo, Role, Tree, Value};
pub use stream::{Part, ReadAs, read_whole, scan};

use crate::Result;
use crate::commit::claim::FindLeftovers;
use crate::folder::Folder;
use crate::formats::native::write::Compression;
use crate::read::{Format, Source};
use crate::runtime::{Location, Monitor};
use crate::view::WeightMap;

/// How to [`convert`](crate::convert). Start from the default and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// The format to write.
    pub to: Format,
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
    /// As in [`LoadOptions`](crate::LoadOptions).
    pub fill_absent_chunks: bool,
    /// A tree without arrays, which takes the place of the source's metadata and metrics.
    pub metadata: Option<Tree<()>>,
    /// Replace a checkpoint that is at the target, atomically. Orbax's format does not allow that.
    pub overwrite: bool,
    /// When to compress. safetensors never does, and Orbax's format does unless this is `None`.
    pub compression: Compression,
    /// Bytes of tensors in each file of a safetensors folder: 5 GB by default.
    pub max_shard_size: Option<u64>,
    /// A Hugging Face model whose config and tokenizer go beside the tensors. These must have its
    /// names and shapes, and get its dtypes unless `dtype` is set.
    pub template: Option<PathBuf>,
    /// For [`Format::Peft`], fields of the adapter's config as a JSON object. It needs `lora_alpha`.
    pub peft: Option<String>,
    /// Bytes of working memory, the arrays in transit included.
    pub memory_limit: Option<usize>,
    /// For object stores: their endpoint, credentials and so on, by name.
    pub storage_options: Vec<(String, String)>,
}

/// A folder to write in, and the name of the one file to write there, if that is all.
pub struct ConvertTarget {
    pub location: Location,
    pub folder: Folder,
    pub file: Option<String>,
}

impl ConvertTarget {
    pub fn new(location: &Location, format: Format) -> Result<Self> {
        let is_file =
            |name: &str| format == Format::Safetensors && Format::implied_by(name) == format;
        let (location, file) = match location.split() {
            Some((folder, name)) if is_file(&name) => (folder, Some(name)),
            _ => (location.clone(), None),
        };
        Ok(Self { folder: location.folder()?, location, file })
    }
}

/// A small file that describes a model's weights, and is committed with them.
pub(crate) struct Companion {
    pub name: String,
    pub bytes: Vec<u8>,
}

/// One conversion. Each format's `write` does it, and returns the bytes in the new files.
pub(crate) struct Conversion<'a> {
    pub source: &'a Source,
    /// What to write. Its arrays are the source's.
    pub tree: Tree<usize>,
    pub notes: Notes,
    pub options: &'a ConvertOptions,
    pub memory: MemorySplit,
    pub monitor: &'a Monitor,
    /// A folder for temporary files on the target's own disk, if it has one.
    pub scratch: Option<PathBuf>,
    /// For a writer that claims its folder: an earlier conversion may have been to any format.
    pub leftovers: FindLeftovers,
    /// The arrays whose dtypes a template has set.
    pub dtypes: HashMap<usize, DType>,
    pub companions: Vec<Companion>,
}

impl Conversion<'_> {
    /// An array of the source, as it is to be written.
    pub fn info(&self, array: usize) -> ArrayInfo {
        let mut info = self.source.contents().arrays[array].clone();
        let asked = self.options.dtype.filter(|_| info.dtype.is_float());
        let dtype = self.dtypes.get(&array).copied().or(asked);
        if let Some(dtype) = dtype.filter(|&dtype| dtype != info.dtype) {
            info.dtype = dtype;
            if info.role == Role::Weak {
                info.role = Role::Array;
            }
        }
        info
    }

    /// The metrics as a dict.
    pub fn metrics(&self) -> Tree<usize> {
        let entry =
            |(name, value): (&String, &Value)| (name.as_str().into(), Tree::Value(value.clone()));
        Tree::dict::<Value>(self.notes.metrics.iter().map(entry))
    }
}
