//! safetensors as a target: one file, or the shards and the index of a Hugging Face folder.

use std::collections::{BTreeMap, HashSet};

use shardkeep_format::native::ROOT;
use shardkeep_format::safetensors::Index;
use shardkeep_format::safetensors::encode::{self, ADAPTER, INDEX, WHOLE};
use shardkeep_format::{ArrayInfo, Container, KeyPath, Role, Tree, Value, orbax, printable};
use shardkeep_store::{IfExists, UploadMemory};

use super::companions::{self, exists};
use crate::commit::claim::Claim;
use crate::commit::file_set;
use crate::folder::{Folder, NewFile};
use crate::formats::conversion::leaves::{self, Elements, Refusals};
use crate::formats::conversion::{Companion, Conversion, ConvertTarget};
use crate::read::Format;
use crate::{Error, Result};

const DEFAULT_SHARD_SIZE: u64 = 5_000_000_000;

struct Tensor {
    name: String,
    info: ArrayInfo,
    elements: Elements,
}

/// One file to write.
struct Shard {
    header: Vec<u8>,
    tensors: Vec<Tensor>,
}

impl Shard {
    fn nbytes(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.info.nbytes() as u64).sum()
    }
}

pub(crate) fn write(conversion: &Conversion<'_>, target: ConvertTarget) -> Result<u64> {
    let mut refusals = Refusals::default();
    let tensors = tensors(conversion, &mut refusals);
    let metadata = metadata(conversion, &mut refusals);
    refusals.check(Format::Safetensors)?;
    let is_one_file = target.file.is_some() || conversion.options.to == Format::Peft;
    let default = if is_one_file { u64::MAX } else { DEFAULT_SHARD_SIZE };
    let shards = shards(tensors, &metadata, conversion.options.max_shard_size.unwrap_or(default))?;
    let Some(name) = &target.file else {
        let admit = |store: &_, names: Vec<_>| {
            admit(conversion, store, &names)?;
            Ok((companions::to_write(conversion, store, &names)?, names))
        };
        return Claim::run(
            target.folder,
            Format::Safetensors,
            conversion.leftovers,
            admit,
            |claim, (companions, taken)| {
                write_folder(conversion, claim, &shards, &companions, &taken)
            },
        );
    };
    if shards.len() > 1 {
        return Err(Error::mismatch(format!(
            "the tensors need {} files of that size, and {} is one. Name a folder instead.",
            shards.len(),
            printable(name)
        )));
    }
    let store = &target.folder;
    if !conversion.options.overwrite && store.modified(name).is_ok() {
        return Err(exists(store, name));
    }
    let made_folder = store.create()?;
    let written = write_files(conversion, store, &shards, std::slice::from_ref(name));
    if written.is_err() && made_folder {
        let _ = store.remove_empty();
    }
    written.and_then(|bytes| store.sync().map(|()| bytes))
}

fn tensors(conversion: &Conversion<'_>, refusals: &mut Refusals) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    let mut names = HashSet::new();
    conversion.tree.walk(&mut |path, node| {
        let mut refuse = |path, what: &str| refusals.leaf(path, what);
        let path = KeyPath(path);
        if !node.is_leaf() {
            return true;
        }
        let name = path.name();
        match leaves::as_array(conversion, node) {
            None => refuse(path, leaves::kind(node)),
            Some((info, _)) if info.role == Role::Text => refuse(path, "a string"),
            Some((info, _)) if info.role == Role::Bytes => refuse(path, "a byte string"),
            Some((info, _)) if encode::dtype_name(info.dtype).is_none() => {
                refuse(path, &format!("the dtype {}", info.dtype));
            }
            _ if path.0.is_empty() => refuse(path, "a tensor without a name"),
            _ if name == encode::METADATA => {
                refuse(path, "a name that the format keeps for itself")
            }
            _ if !names.insert(name.clone()) => refuse(path, "two leaves of this name"),
            Some((info, elements)) => tensors.push(Tensor { name, info, elements }),
        }
        true
    });
    tensors.sort_by_key(|tensor| match tensor.elements {
        Elements::Stored(array) => conversion.source.read_order(array),
        Elements::Given(_) => 0,
    });
    tensors
}

/// The format has only strings, so other values are written as JSON.
fn metadata(conversion: &Conversion<'_>, refusals: &mut Refusals) -> BTreeMap<String, String> {
    let mut strings = BTreeMap::new();
    match &conversion.notes.metadata {
        Tree::Branch(Container::Dict, entries) => {
            for (key, value) in entries {
                let name = format!("metadata/{}", printable(&key.to_string()));
                match (key, value) {
                    (Value::Str(key), Tree::Value(Value::Str(text))) => {
                        strings.insert(key.clone(), text.clone());
                    }
                    (Value::Str(key), _) => {
                        drop(strings.insert(key.clone(), refusals.json(&name, value)))
                    }
                    _ => refusals.metadata(name, "a key that is no string"),
                }
            }
        }
        Tree::Value(Value::None) => {}
        other => drop(strings.insert("metadata".into(), refusals.json("metadata", other))),
    }
    if !conversion.notes.metrics.is_empty()
        && strings
            .insert("metrics".into(), refusals.json("metrics", &conversion.metrics()))
            .is_some()
    {
        refusals.metadata("metadata/metrics", "a key that the metrics need");
    }
    // transformers refuses a file whose metadata does not name a framework. With "pt" it takes the
    // tensors as they are.
    strings.entry("format".into()).or_insert_with(|| "pt".into());
    strings
}

/// Fills files with the tensors in their order. A tensor larger than `size` gets one of its own.
fn shards(
    tensors: Vec<Tensor>,
    metadata: &BTreeMap<String, String>,
    size: u64,
) -> Result<Vec<Shard>> {
    let mut groups = Vec::new();
    let mut group = Vec::new();
    let mut used = 0u64;
    for tensor in tensors {
        let nbytes = tensor.info.nbytes() as u64;
        if used > 0 && used.saturating_add(nbytes) > size {
            groups.push(std::mem::take(&mut group));
            used = 0;
        }
        used += nbytes;
        group.push(tensor);
    }
    let shard = |mut tensors: Vec<Tensor>| {
        // With the widest elements first, every tensor is aligned and there are no gaps.
        tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.info.dtype.size()));
        let header = encode::header(tensors.iter().map(|t| (&*t.name, &t.info)), metadata);
        let header =
            header.map_err(|why| Error::unsupported(format!("a safetensors file {why}")))?;
        Ok(Shard { header, tensors })
    };
    groups.into_iter().chain([group]).map(shard).collect()
}

/// A model's configuration and tokenizer may be in the folder, but nothing that hides the tensors.
fn admit(conversion: &Conversion<'_>, store: &Folder, names: &[String]) -> Result<()> {
    const ADVICE: &str =
        "Choose another folder, or move that file away: it may be of another model.";
    let find = |wanted: &[&str]| names.iter().find(|name| wanted.contains(&name.as_str()));
    let refuse = |why: &str| Err(Error::already_exists(format!("{store} {why}")));
    if find(&[ROOT, orbax::TREE_METADATA, orbax::STEP_METADATA]).is_some() {
        return refuse("is a checkpoint of another format. Choose another folder.");
    }
    let is_adapter = conversion.options.to == Format::Peft;
    let model = find(&[INDEX, WHOLE]);
    if is_adapter && model.is_some() {
        return refuse("has a whole model, which would hide the adapter. Choose another folder.");
    }
    let old = if is_adapter { find(&[ADAPTER]) } else { model };
    if let Some(name) = old.filter(|_| !conversion.options.overwrite) {
        return Err(exists(store, name));
    }
    match unlisted_shards(store, names)?.as_deref() {
        Some([]) => Ok(()),
        Some([name, ..]) => refuse(&format!("has {name}, which no index lists. {ADVICE}")),
        None => refuse(&format!("has a {INDEX} that cannot be read. {ADVICE}")),
    }
}

/// Those of `names` that are named as our shards are, and that the index does not list. `None` if
/// the index is malformed.
pub(crate) fn unlisted_shards(store: &Folder, names: &[String]) -> Result<Option<Vec<String>>> {
    let file = |(_, file): (_, String)| file.trim_start_matches("./").to_owned();
    let listed = match store.read(INDEX)? {
        None => Some(HashSet::new()),
        Some(bytes) => {
            Index::decode(&bytes).ok().map(|i| i.tensors.into_iter().map(file).collect())
        }
    };
    let shards = names.iter().filter(|name| encode::is_shard_name(name));
    Ok(listed.map(|listed| shards.filter(|name| !listed.contains(*name)).cloned().collect()))
}

fn write_folder(
    conversion: &Conversion<'_>,
    claim: &Claim,
    shards: &[Shard],
    companions: &[&Companion],
    taken: &[String],
) -> Result<u64> {
    let store = claim.store();
    let replace = conversion.options.overwrite;
    let whole = if conversion.options.to == Format::Peft { ADAPTER } else { WHOLE };
    let is_model = |name: &&String| {
        [whole, INDEX].contains(&name.as_str())
            || encode::is_shard_name(name)
            || companions.iter().any(|file| file.name == **name)
    };
    for name in taken.iter().filter(is_model) {
        store.restrict_like(store, name)?;
    }
    // Weights that come alone commit themselves.
    let is_set = !companions.is_empty();
    let first_name = |name: &str| if is_set { file_set::staged(name) } else { name.to_owned() };
    let mut beside = 0;
    for file in companions {
        beside += store.write(&first_name(&file.name), &file.bytes, IfExists::Fail)?;
    }
    let (written, outdated) = if shards.len() == 1 {
        (write_files(conversion, store, shards, &[first_name(whole)])?, INDEX)
    } else {
        let named =
            |suffix| (0..shards.len()).map(move |i| encode::shard_name(i, shards.len(), suffix));
        // The files of the model that is being replaced must stay until the index changes.
        let id = claim.id();
        let suffix = named(None).any(|name| taken.contains(&name)).then(|| &id[..8]);
        let names: Vec<_> = named(suffix).collect();
        let written = write_files(conversion, store, shards, &names)?;
        let weight_map = shards.iter().zip(&names).flat_map(|(shard, file)| {
            shard.tensors.iter().map(move |tensor| (&*tensor.name, file.as_str()))
        });
        let index = encode::index(weight_map, shards.iter().map(Shard::nbytes).sum());
        claim.sync()?;
        (written + store.write(&first_name(INDEX), &index, IfExists::replace_if(replace))?, WHOLE)
    };
    if is_set {
        claim.sync()?;
        // A program that takes no claim may have written here meanwhile.
        if !replace && store.has(whole)? {
            return Err(exists(store, whole));
        }
        file_set::commit(store)?;
    } else if taken.iter().any(|name| name == outdated) {
        // Readers prefer the whole file, so shards that replace it are committed by its removal.
        claim.sync()?;
        store.remove(outdated)?;
    }
    Ok(written + beside)
}

/// Bytes that go into the files, in order.
enum Segment<'a> {
    Open(&'a Shard, &'a str),
    Write(&'a [u8]),
    /// The next part from the source.
    Copy,
}

fn write_files(
    conversion: &Conversion<'_>,
    store: &Folder,
    shards: &[Shard],
    names: &[String],
) -> Result<u64> {
    let mut segments = Vec::new();
    let mut parts = Vec::new();
    for (shard, name) in shards.iter().zip(names) {
        segments.extend([Segment::Open(shard, name), Segment::Write(&shard.header)]);
        for tensor in &shard.tensors {
            match &tensor.elements {
                Elements::Given(bytes) => segments.push(Segment::Write(bytes)),
                Elements::Stored(array) => conversion.parts(0, *array, None).for_each(|part| {
                    parts.push(part);
                    segments.push(Segment::Copy);
                }),
            }
        }
    }
    // The file's own buffer, and the part that it fills, take the other half.
    let uploads = conversion.memory.quarter.suited_to(store.tuning()).memory / 2;
    store.store().set_upload_memory(&UploadMemory::new(uploads));
    let mut segments = segments.into_iter();
    let mut file = None::<NewFile<'_>>;
    let mut written = 0;
    // Takes the segments up to the next copy, and makes that of `copied`.
    let mut proceed = |copied: &[u8]| {
        for segment in segments.by_ref() {
            conversion.monitor.check()?;
            match (segment, &mut file) {
                (Segment::Write(bytes), Some(file)) => file.write(bytes)?,
                (Segment::Copy, Some(file)) => return file.write(copied),
                (Segment::Open(shard, name), _) => {
                    written += file.take().map_or(Ok(0), NewFile::finish)?;
                    let size = shard.header.len() as u64 + shard.nbytes();
                    file = Some(store.new_file(
                        name,
                        IfExists::replace_if(conversion.options.overwrite),
                        size,
                        conversion.memory.quarter.memory,
                    )?);
                }
                _ => {}
            }
        }
        Ok(())
    };
    conversion
        .stream(&parts, |batch| batch.into_iter().try_for_each(|(_, [bytes])| proceed(&bytes)))?;
    proceed(&[])?;
    conversion.monitor.check()?;
    Ok(written + file.map_or(Ok(0), NewFile::finish)?)
}
