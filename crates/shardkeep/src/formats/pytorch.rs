//! The files of `torch.save`, and Hugging Face's folders of them.

use std::sync::Arc;

use shardkeep_format::pytorch::{Document, Leaf, Place, locate};
use shardkeep_format::safetensors::Index;
use shardkeep_format::{ArrayInfo, Container, Signature, Tree, Value, printable};

use super::adapter::{Adapter, Opened};
use super::builder::Builder;
use super::catalog::{Elements, Stored};
use super::extent::Extent;
use super::parts::{self, Part};
use super::random_access::parse;
use super::signatures;
use crate::folder::Listing;
use crate::read::{Format, Strided};
use crate::{Error, Result};

/// Storages whose headers one thread reads in turn.
const STORAGES_AT_A_TIME: usize = 32;
const SUFFIX: &str = ".bin";
pub(super) const INDEX: &str = "pytorch_model.bin.index.json";
/// As in transformers, the whole model wins over an index.
const USUAL: [&str; 5] = [
    "pytorch_model.bin",
    INDEX,
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    "adapter_model.bin",
];

/// One file, under any name.
pub(super) struct File;

impl Adapter for File {
    fn format(&self) -> Format {
        Format::PyTorch
    }

    fn open_file(&self, builder: &mut Builder, name: &str, start: &[u8]) -> Result<Opened> {
        let signature = Signature::of(name, start);
        if !matches!(signature, Some(Signature::PyTorch | Signature::Zip)) {
            return Ok(None);
        }
        builder.watch(name);
        let file = match signature {
            Some(Signature::PyTorch) => Located::read(builder, name)?,
            // Only what it holds tells it from any other archive.
            _ => match parse(&builder.files, name, Document::decode) {
                Ok(Some(document)) => Located::new(builder, name, document)?,
                Ok(None) | Err(Error::Corrupt(_)) => return Ok(None),
                Err(error) => return Err(error),
            },
        };
        Ok(Some(file.add(builder, &name.into(), &file.document.tree)))
    }
}

/// A model's folder, or the index of its parts.
pub(super) struct HuggingFace;

impl Adapter for HuggingFace {
    fn format(&self) -> Format {
        Format::PyTorch
    }

    /// Only a model's name counts, since `torch.save` also writes files such as `training_args.bin`.
    fn model_files<'a>(&self, names: &'a Listing) -> Vec<&'a str> {
        if let Some(usual) = USUAL.into_iter().find(|name| names.has(name)) {
            return vec![usual];
        }
        Index::models(names.visible().filter(|name| name.contains("pytorch_model")), SUFFIX)
    }

    fn open_file(&self, builder: &mut Builder, name: &str, _start: &[u8]) -> Result<Opened> {
        if !Index::is_named(name, SUFFIX) {
            return Ok(None);
        }
        let add = |builder: &mut Builder, name: &Arc<str>, (file, tree): Entry| {
            file.add(builder, name, &tree)
        };
        parts::open_index(builder, name, read_part, add).map(Some)
    }
}

/// A value of a state dict, and the file that has it.
type Entry = (Arc<Located>, Tree<usize>);

fn read_part(builder: &Builder, name: &str) -> Result<Part<Entry>> {
    let files = &builder.files;
    let start = files.start(name, &mut *files.open_needed(name)?)?;
    if !matches!(Signature::of(name, &start), Some(Signature::PyTorch))
        && let Some(refusal) = signatures::refuse(files, name, &start)
    {
        return Err(refusal);
    }
    let file = Arc::new(Located::read(builder, name)?);
    let no_state_dict = || files.damaged(name, "is a part of a model, but holds no state dict");
    let Tree::Branch(Container::Dict, children) = &file.document.tree else {
        return Err(no_state_dict());
    };
    let entry = |(key, child): &(Value, Tree<usize>)| match key {
        Value::Str(key) => Ok((key.clone(), (Arc::clone(&file), child.clone()))),
        _ => Err(no_state_dict()),
    };
    let mut nodes = 0;
    file.document.tree.walk(&mut |_, _| {
        nodes += 1;
        true
    });
    Ok(Part { tensors: children.iter().map(entry).collect::<Result<_>>()?, nodes, metadata: None })
}

/// A file's contents, and where in it each storage starts.
struct Located {
    document: Document,
    starts: Vec<u64>,
}

impl Located {
    fn read(builder: &Builder, name: &str) -> Result<Self> {
        let files = &builder.files;
        let document = parse(files, name, Document::decode)?.ok_or_else(|| {
            let why = "is a zip archive without data.pkl: torch.save failed, or did not write it";
            Error::unsupported(format!("{files}/{} {why}", printable(name)))
        })?;
        Self::new(builder, name, document)
    }

    fn new(builder: &Builder, name: &str, document: Document) -> Result<Self> {
        let files = &builder.files;
        let groups = Vec::from_iter(document.storages.chunks(STORAGES_AT_A_TIME));
        let starts = builder.in_parallel(&groups, |group| {
            parse(files, name, |file, size| locate(group, file, size))
        })?;
        Ok(Self { starts: starts.concat(), document })
    }

    /// Adds the leaves of `tree`, which is the document's or a part of it.
    fn add(&self, builder: &mut Builder, name: &Arc<str>, tree: &Tree<usize>) -> Tree<usize> {
        tree.map(&mut |&leaf| {
            builder.add(self.stored(name, &self.document.leaves[leaf]));
            builder.arrays.len() - 1
        })
    }

    fn stored(&self, name: &Arc<str>, leaf: &Leaf) -> Stored {
        let (layout, role, place) = match leaf {
            Leaf::Array { layout, role, place } => (layout, role, place),
            Leaf::Unreadable(info) => {
                return Stored {
                    info: info.clone(),
                    elements: Elements::Unreadable,
                    sharding: None,
                };
            }
        };
        let (start, content, crc32) = match place {
            Place::Pickle(bytes) => (0, Some(Arc::clone(bytes)), None),
            &Place::Storage { storage: number, offset } => {
                let storage = &self.document.storages[number];
                let crc32 = storage.crc32.filter(|_| layout.span() == storage.length);
                (self.starts[number] + offset, None, crc32)
            }
        };
        let extent =
            Extent { file: Arc::clone(name), range: start..start + layout.span(), content };
        Stored {
            info: ArrayInfo {
                shape: layout.shape.clone(),
                dtype: layout.dtype,
                role: role.clone(),
            },
            elements: Elements::Strided(extent, Arc::new(Strided::new(layout.clone(), crc32))),
            sharding: None,
        }
    }
}
