//! Flax's msgpack files, on which T5X and older versions of Orbax build.

mod parts;
pub(super) mod read;
mod specs;

use shardkeep_format::flax::Document;
use shardkeep_format::safetensors::Index;

use super::adapter::{Adapter, Opened};
use super::builder::Builder;
use crate::folder::Listing;
use crate::read::Format;
use crate::{Error, Result};

const SUFFIX: &str = ".msgpack";
pub(super) const INDEX: &str = "flax_model.msgpack.index.json";
/// As in transformers, the whole model wins over an index.
const USUAL: [&str; 3] = ["model.msgpack", "flax_model.msgpack", INDEX];

pub(super) struct Flax;

impl Adapter for Flax {
    fn format(&self) -> Format {
        Format::Flax
    }

    fn model_files<'a>(&self, names: &'a Listing) -> Vec<&'a str> {
        if let Some(usual) = USUAL.into_iter().find(|name| names.has(name)) {
            return vec![usual];
        }
        Index::models(names.visible(), SUFFIX)
    }

    fn open_file(&self, builder: &mut Builder, name: &str, start: &[u8]) -> Result<Opened> {
        if Index::is_named(name, SUFFIX) {
            return parts::open_index(builder, name).map(Some);
        }
        let is_certain = name.ends_with(SUFFIX) || Document::starts_as_state_dict(start);
        if !is_certain && !Document::is_announced_by(start) {
            return Ok(None);
        }
        // One byte in seven starts a msgpack container, so this may be any kind of file. The first
        // few bytes of one may even parse, as a list of small numbers.
        match read::document(builder, name) {
            Err(Error::Corrupt(_)) if !is_certain => Ok(None),
            Ok(_) if !is_certain && builder.arrays.is_empty() => Ok(None),
            tree => {
                let tree = tree?;
                read::ensure_is_whole(&builder.files, name, &tree).map(|()| Some(tree))
            }
        }
    }
}
