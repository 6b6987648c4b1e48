//! `shardkeep convert`.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;
use shardkeep::engine::format::json::{parse, to_tree};
use shardkeep::engine::{ConvertTarget, During, convert_to};
use shardkeep::{Casting, Compression, Container, ConvertOptions, DType, Format, Tree};

use crate::exit::{self, Outcome};
use crate::hub::{self, Need};
use crate::options::{self, AbsentChunks, Memory, Reshaping, Selection};
use crate::session::Session;
use crate::{signals, text};

#[derive(clap::Args)]
pub struct Convert {
    /// A checkpoint of any format, merged(BASE, ADAPTER), or average(A, B, ...) with weights as in 3*B
    source: PathBuf,
    /// A folder, or a file whose name ends in .safetensors
    target: PathBuf,
    /// The format to write [default: shardkeep, or what the target, --template or --peft implies]
    #[arg(long, value_name = "FORMAT")]
    #[arg(value_parser = PossibleValuesParser::new(Format::WRITTEN.map(Format::name))
        .try_map(|name| name.parse::<Format>()))]
    to: Option<Format>,
    /// A Hugging Face model whose config, tokenizer, names, shapes and dtypes the result gets
    #[arg(long, value_name = "MODEL")]
    template: Option<PathBuf>,
    /// Fields of a LoRA adapter's config, such as {"lora_alpha": 16}
    #[arg(long, value_name = "JSON")]
    peft: Option<String>,
    /// Take the subtree of this name for the whole checkpoint
    #[arg(long, value_name = "NAME")]
    at: Option<String>,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    reshaping: Reshaping,
    /// Cast floating-point arrays, such as to bfloat16, and dequantise weights that have scales
    #[arg(long, value_parser = float_dtype)]
    dtype: Option<DType>,
    /// Whether a cast that overflows, or narrows to 8 bits or fewer, is an error
    #[arg(long, default_value = "checked", value_parser = ["checked", "unsafe"])]
    casting: String,
    /// A JSON object that takes the place of the source's metadata and metrics
    #[arg(long, value_name = "JSON", value_parser = metadata)]
    metadata: Option<Tree<()>>,
    /// Replace a checkpoint that is at the target, atomically
    #[arg(long)]
    overwrite: bool,
    /// When to compress; safetensors never does
    #[arg(long, default_value = "auto", value_parser = ["auto", "float", "none"])]
    compression: String,
    /// Start another file of a safetensors folder past this size [default: 5GB]
    #[arg(long, value_name = "SIZE", value_parser = options::size)]
    max_shard_size: Option<u64>,
    #[command(flatten)]
    absent_chunks: AbsentChunks,
    #[command(flatten)]
    memory: Memory,
}

impl Convert {
    pub fn run(self, session: &Session) -> Outcome {
        let mut options = self.options()?;
        options.storage_options = session.storage_options()?;
        let location = session.locate(&self.target)?;
        // It must last as long as the conversion.
        let scratch;
        if let Some(template) = self.template.as_ref().filter(|path| hub::url(path).is_some()) {
            scratch = tempfile::tempdir().during_at("create", "a temporary folder")?;
            if let Some(fetched) = session.fetch(template, Need::Template(scratch.path()))? {
                options.template = Some(fetched.path);
            }
        }
        let source = self.absent_chunks.apply(session.open(&self.source)?);
        let target = ConvertTarget::new(&location, options.to)?;
        let report = signals::watch(session, "Converting", |monitor| {
            convert_to(&source, target, &options, monitor)
        })?;
        session.warn(&source);
        let format = options.to.to_string();
        let stored = report.stored_bytes;
        session.print(
            || json!({"format": format, "nbytes": report.nbytes, "stored_bytes": stored}),
            || vec![format!("Wrote {location}: {format}, {}", text::size(stored))],
        )?;
        Ok(exit::YES)
    }

    fn options(&self) -> shardkeep::Result<ConvertOptions> {
        let mut options = ConvertOptions::default();
        let target = self.target.to_string_lossy();
        let implied = Format::implied_with(&target, self.template.is_some(), self.peft.is_some());
        options.to = self.to.unwrap_or(implied);
        options.template = self.template.clone();
        options.peft = self.peft.clone();
        options.at = self.at.clone();
        options.select = self.selection.globs().map(<[_]>::to_vec);
        options.rename = self.reshaping.renames();
        options.mapping = self.reshaping.mapping()?;
        options.dtype = self.dtype;
        options.casting = if self.casting == "unsafe" { Casting::Unsafe } else { Casting::Checked };
        options.metadata = self.metadata.clone();
        options.overwrite = self.overwrite;
        options.compression = Compression::from_name(&self.compression);
        options.max_shard_size = self.max_shard_size;
        options.memory_limit = self.memory.limit();
        Ok(options)
    }
}

fn float_dtype(name: &str) -> Result<DType, String> {
    DType::from_name(name).filter(|dtype| dtype.is_float()).ok_or_else(|| {
        let floats = DType::ALL.iter().filter(|dtype| dtype.is_float()).map(|dtype| dtype.name());
        format!("it must be one of {}", floats.rev().collect::<Vec<_>>().join(", "))
    })
}

fn metadata(text: &str) -> Result<Tree<()>, String> {
    match parse(text.as_bytes()).and_then(|json| to_tree(&json)) {
        Ok(tree @ Tree::Branch(Container::Dict, _)) => Ok(tree.map(&mut |_| ())),
        Ok(_) => Err("it must be an object, such as {}".into()),
        Err(error) => Err(format!("it {error}")),
    }
}
