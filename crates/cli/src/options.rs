//! Options that several subcommands take.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use shardkeep::engine::Source;
use shardkeep::engine::format::{limits, printable};
use shardkeep::{Error, Result, WeightMap};

/// What gives leaves other names and shapes.
#[derive(clap::Args)]
pub struct Reshaping {
    /// Replace matches in the names, as Python's re.sub does; may be repeated
    #[arg(long, num_args = 2, value_names = ["REGEX", "REPLACEMENT"], allow_hyphen_values = true)]
    rename: Vec<String>,
    /// Then rename, stack, split and transpose leaves by the rules in this JSON file
    #[arg(long, value_name = "FILE")]
    mapping: Option<PathBuf>,
    /// Read the rules of --mapping backwards
    #[arg(long, requires = "mapping")]
    inverse: bool,
}

impl Reshaping {
    pub fn renames(&self) -> Vec<(String, String)> {
        self.rename.as_chunks().0.iter().map(|pair: &[_; 2]| pair.clone().into()).collect()
    }

    pub fn mapping(&self) -> Result<Option<WeightMap>> {
        let Some(path) = &self.mapping else { return Ok(None) };
        let mapping = read_mapping(path)?;
        if self.inverse { mapping.inverse().map(Some) } else { Ok(Some(mapping)) }
    }
}

fn read_mapping(path: &Path) -> Result<WeightMap> {
    let name = printable(&path.to_string_lossy());
    let mut text = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limits::MAPPING_BYTES as u64 + 1).read_to_end(&mut text))
        .map_err(|error| Error::mismatch(format!("cannot read the mapping {name}: {error}")))?;
    WeightMap::from_json(text).map_err(|error| Error::mismatch(format!("{name}: {error}")))
}

#[derive(clap::Args)]
pub struct AbsentChunks {
    /// What a read does with the chunks that a checkpoint in JAX's pytree format lacks
    #[arg(long, value_name = "HOW", default_value = "error", value_parser = ["error", "fill"])]
    absent_chunks: String,
}

impl AbsentChunks {
    pub fn apply(&self, source: Source) -> Source {
        if self.absent_chunks == "fill" { source.filling_absent_chunks() } else { source }
    }
}

#[derive(clap::Args)]
pub struct Selection {
    /// Take only the leaves whose names match; `*` crosses `/`; may be repeated
    #[arg(long, value_name = "GLOB")]
    select: Vec<String>,
}

impl Selection {
    pub fn globs(&self) -> Option<&[String]> {
        (!self.select.is_empty()).then_some(&self.select)
    }
}

#[derive(clap::Args)]
pub struct Memory {
    /// The most working memory, such as 500MB or 2GiB [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<u64>,
}

impl Memory {
    pub fn limit(&self) -> Option<usize> {
        self.memory_limit.map(|bytes| bytes as usize)
    }
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    let bytes = parse_size::parse_size(text.trim()).ok().filter(|&bytes| bytes > 0);
    bytes.ok_or("it must be a positive size, such as 4096, 500MB or 2GiB")
}
