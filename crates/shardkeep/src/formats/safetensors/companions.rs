//! Decides what becomes of the config and the tokenizer that a target's folder has already.

use shardkeep_format::printable;

use crate::error::Hint;
use crate::folder::Folder;
use crate::formats::conversion::{Companion, Conversion};
use crate::formats::hugging_face::{ADAPTER_CONFIG, is_companion};
use crate::read::Format;
use crate::{Error, Result};

/// Weights that transformers or peft fall back on.
const OTHER_WEIGHTS: [&str; 3] =
    ["pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"];

pub(super) fn exists(store: &Folder, name: &str) -> Error {
    Error::already_exists(format!("{store}/{} exists.", printable(name))).with_hint(Hint::Overwrite)
}

/// The conversion's companions that the folder lacks, or has with other contents. It fails where
/// the result would be a mix of two models, since only files that it replaces may go.
pub(super) fn to_write<'a>(
    conversion: &'a Conversion<'_>,
    store: &Folder,
    names: &[String],
) -> Result<Vec<&'a Companion>> {
    let is_adapter = conversion.options.to == Format::Peft;
    let is_ours = |name: &str| conversion.companions.iter().any(|file| file.name == name);
    let mut changed = Vec::new();
    let mut replaces = false;
    for file in &conversion.companions {
        if names.contains(&file.name) {
            if store.read(&file.name)?.as_ref() == Some(&file.bytes) {
                continue;
            }
            if !conversion.options.overwrite {
                return Err(exists(store, &file.name));
            }
            replaces = true;
        }
        changed.push(file);
    }
    let would_mix = |name: &&String| {
        let is_outdated =
            OTHER_WEIGHTS.contains(&name.as_str()) || (!is_adapter && is_companion(name));
        !is_ours(name) && (*name == ADAPTER_CONFIG || (replaces && is_outdated))
    };
    match names.iter().find(would_mix).filter(|_| !conversion.companions.is_empty()) {
        None => Ok(changed),
        Some(name) => Err(Error::already_exists(format!(
            "{store} has {}, which is no part of the new model, and would be loaded with it. \
             Choose another folder, or move that file away.",
            printable(name)
        ))),
    }
}
