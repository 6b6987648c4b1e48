//! safetensors files, and Hugging Face's folders of them.

mod companions;
mod read;
mod write;

use shardkeep_format::safetensors::encode::{INDEX, WHOLE};
use shardkeep_format::safetensors::{Header, Index};

use super::adapter::{Adapter, Opened};
use super::builder::Builder;
use super::conversion::{Conversion, ConvertTarget};
use crate::Result;
use crate::commit::file_set;
use crate::folder::{Folder, Listing};
use crate::read::Format;

const SUFFIX: &str = ".safetensors";
/// What transformers and diffusers load from a folder that also has other files, such as variants.
/// As in transformers, the whole model wins over an index, which an earlier save may have left.
const USUAL: [&str; 4] = [
    WHOLE,
    INDEX,
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
];

pub(super) struct Safetensors;

impl Adapter for Safetensors {
    fn format(&self) -> Format {
        Format::Safetensors
    }

    fn model_files<'a>(&self, names: &'a Listing) -> Vec<&'a str> {
        if let Some(usual) = USUAL.into_iter().find(|name| names.has(name)) {
            return vec![usual];
        }
        Index::models(names.visible(), SUFFIX)
    }

    fn open_file(&self, builder: &mut Builder, name: &str, start: &[u8]) -> Result<Opened> {
        if Index::is_named(name, SUFFIX) {
            read::open_index(builder, name).map(Some)
        } else if name.ends_with(SUFFIX) || Header::is_announced_by(start) {
            read::open(builder, name).map(Some)
        } else {
            Ok(None)
        }
    }

    fn write(&self, conversion: &Conversion<'_>, target: ConvertTarget) -> Result<u64> {
        write::write(conversion, target)
    }

    fn leftovers(&self, store: &Folder, names: &[String]) -> Result<Vec<String>> {
        if file_set::is_committed(names) {
            return Ok(Vec::new());
        }
        let staged = names.iter().filter(|name| file_set::final_name(name).is_some()).cloned();
        Ok(staged.chain(write::unlisted_shards(store, names)?.unwrap_or_default()).collect())
    }
}
