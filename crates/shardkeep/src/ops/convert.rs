//! Converting: a checkpoint of any format streams through bounded memory into another.

use std::collections::HashMap;
use std::path::Path;

use shardkeep_format::native::Notes;
use shardkeep_format::{Tree, Value};
use tracing::debug;

use crate::formats::conversion::{Conversion, ConvertOptions, ConvertTarget, MemorySplit};
use crate::formats::hugging_face::peft;
use crate::formats::hugging_face::template::Template;
use crate::formats::{ADAPTERS, leftovers, native};
use crate::read::{Format, Item, Source};
use crate::runtime::{Location, Monitor};
use crate::view::ViewOptions;
use crate::{Error, Result, SaveReport};

/// Writes the checkpoint at `source`, whatever its format, to `target`: atomically, durably and
/// within a bounded amount of memory. What the new format cannot hold is an error that names it.
pub fn convert(
    source: impl AsRef<Path>,
    target: impl AsRef<Path>,
    options: &ConvertOptions,
) -> Result<SaveReport> {
    let source = Source::open(&Location::new(source, &options.storage_options)?)?;
    let target = ConvertTarget::new(&Location::new(target, &options.storage_options)?, options.to)?;
    convert_to(&source, target, options, &Monitor::default())
}

/// [`convert`], from an open checkpoint to any store.
pub fn convert_to(
    source: &Source,
    target: ConvertTarget,
    options: &ConvertOptions,
    monitor: &Monitor,
) -> Result<SaveReport> {
    if let Some(dtype) = options.dtype.filter(|dtype| !dtype.is_float()) {
        return Err(Error::mismatch(format!("dtype must be a floating-point dtype, not {dtype}")));
    }
    if options.max_shard_size.is_some() && options.to != Format::Safetensors {
        return Err(Error::mismatch("a shard size applies only to safetensors"));
    }
    if options.peft.is_some() && options.to != Format::Peft {
        return Err(Error::mismatch("the fields of an adapter's config apply only to peft"));
    }
    let template = open_template(options, &target)?;
    let source = if options.fill_absent_chunks { &source.filling_absent_chunks() } else { source };
    let widens = match options.dtype {
        Some(dtype) => dtype.is_wide_float(),
        None => template.as_ref().is_some_and(|template| !template.is_quantised()),
    };
    let view = ViewOptions {
        at: options.at.as_deref(),
        select: options.select.as_deref(),
        rename: &options.rename,
        mapping: options.mapping.as_ref(),
    };
    let source = &source.view_as(view, widens)?;
    let contents = source.contents();
    let mut notes = match &options.metadata {
        Some(metadata) => Notes {
            metadata: metadata.map(&mut |()| 0),
            objects: contents.notes.objects.clone(),
            ..Notes::default()
        },
        None => Notes { metrics: source.metrics()?, ..contents.notes.clone() },
    };
    if options.mapping.is_some() && options.metadata.is_none() {
        forget_framework(&mut notes.metadata);
    }
    notes.by_name = contents.matches_by_name();
    if let Some(Item::Only(name)) = &contents.item {
        notes.item = Some(name.clone());
    }
    notes.validate().map_err(|why| Error::mismatch(format!("the metadata {why}")))?;
    let tree = contents.tree.clone();
    let mut arrays = Vec::new();
    tree.map(&mut |&array| arrays.push(array));
    source.ensure_plausible(&arrays)?;
    let memory = MemorySplit::new(options.memory_limit)?;
    let scratch = target.folder.local_path("");
    let mut conversion = Conversion {
        source,
        tree,
        notes,
        options,
        memory,
        monitor,
        scratch,
        leftovers,
        dtypes: HashMap::new(),
        companions: Vec::new(),
    };
    if let Some(template) = template {
        template.apply(&mut conversion)?;
    } else if options.to == Format::Peft {
        peft::apply(options.peft.as_deref(), &mut conversion)?;
    }
    let casts = arrays.iter().map(|&array| (array, conversion.info(array).dtype));
    source.check_widening(casts.clone())?;
    source.check_narrowing(casts, options.casting)?;
    source.check_scales_kept(&conversion.tree, options.casting)?;
    debug!(
        source = source.place(),
        target = %target.location,
        to = %options.to,
        arrays = arrays.len(),
        "converting"
    );
    let format = if options.to == Format::Peft { Format::Safetensors } else { options.to };
    let adapter = ADAPTERS.iter().find(|adapter| adapter.format() == format);
    let stored_bytes = monitor.watching(|| match adapter {
        Some(adapter) => adapter.write(&conversion, target),
        None => native::convert::write(&conversion, target.folder),
    })?;
    debug!(stored_bytes, "converted");
    let mut nbytes = 0;
    conversion.tree.map(&mut |&array| nbytes += conversion.info(array).nbytes() as u64);
    Ok(SaveReport { nbytes, stored_bytes, written_bytes: stored_bytes })
}

fn open_template(options: &ConvertOptions, target: &ConvertTarget) -> Result<Option<Template>> {
    let Some(path) = &options.template else { return Ok(None) };
    if options.to != Format::Safetensors || target.file.is_some() {
        return Err(Error::mismatch("a template applies only to a folder of safetensors"));
    }
    Template::new(Source::open(&Location::new(path, &options.storage_options)?)?).map(Some)
}

/// Removes the `format` entry by which transformers rearranges another framework's tensors. It is
/// no longer true of tensors that a mapping has rearranged.
fn forget_framework(metadata: &mut Tree<usize>) {
    const FRAMEWORKS: [&str; 7] = ["flax", "jax", "tf", "np", "numpy", "mlx", "paddle"];
    if let Tree::Branch(_, entries) = metadata {
        entries.retain(|entry| match entry {
            (Value::Str(key), Tree::Value(Value::Str(text))) => {
                key != "format" || !FRAMEWORKS.contains(&text.as_str())
            }
            _ => true,
        });
    }
}
