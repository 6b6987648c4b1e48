//! `hf://` names, whose files the Python package fetches for the command.

use std::path::{Path, PathBuf};

use shardkeep::Result;

/// Which of a model's files a subcommand needs.
#[derive(Clone, Copy)]
pub enum Need<'a> {
    /// The weights, and the configs that say how to read them.
    Weights,
    /// As `Weights`, without their elements. The result may lie in this temporary folder.
    Headers(&'a Path),
    /// The weights, the config and the tokenizer.
    Model,
    /// As `Headers`, with the tokenizer.
    Template(&'a Path),
}

/// A local file or folder, and the files that were fetched, by their paths in that folder.
pub struct Fetched {
    pub path: PathBuf,
    pub files: Vec<String>,
}

pub type Fetch = fn(url: &str, Need<'_>) -> Result<Fetched>;

/// `path`, if it names a model on the Hub.
pub fn url(path: &Path) -> Option<&str> {
    path.to_str().filter(|text| text.starts_with("hf:/"))
}
