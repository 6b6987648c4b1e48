//! Tells the format of what is at a path, or what to pass instead.

use std::sync::Arc;

use shardkeep_format::live::RecordName;
use shardkeep_format::native::{FileName, ROOT};
use shardkeep_format::ocdbt::MANIFEST;
use shardkeep_format::orbax::{COMMIT_MARKER, COPYING, TOMBSTONE};
use shardkeep_format::safetensors::Index;
use shardkeep_format::safetensors::encode::INDEX;
use shardkeep_format::{orbax, path, printable};
use tracing::debug;

use super::ADAPTERS;
use super::adapter::Candidate;
use super::builder::Builder;
use super::native::read::Native;
use super::orbax::committed::read_or_old;
use super::orbax::step::step_number;
use super::watch::Watch;
use super::{flax, pytorch, signatures};
use crate::folder::{Listing, ReadFolder, TemporaryName};
use crate::read::Source;
use crate::runtime::Location;
use crate::{Error, Result};

const FORMATS: &str =
    "Shardkeep, Orbax, zarr, safetensors, PyTorch, Flax, T5X, JAX, NumPy or Equinox";

/// How often a checkpoint is opened that keeps being replaced meanwhile.
const ATTEMPTS: usize = 10;

/// Finds the latest step of a training run, to suggest it in an error.
type LatestStep = fn(&Location) -> Result<Option<Location>>;

/// Opens a checkpoint of another library's format. `None` means that the caller should report the
/// error of the native format's reader.
///
/// What is replaced or deleted meanwhile may look damaged, or be a mix of two saves. So this starts
/// again if it was.
pub(crate) fn open(location: &Location, latest_step: LatestStep) -> Result<Option<Source>> {
    for _ in 0..ATTEMPTS {
        let watch = Watch::of_orbax_step(location)?;
        let opened = open_once(location, latest_step, &watch);
        if matches!(opened, Err(Error::Cancelled)) || !watch.has_changed() {
            return opened;
        }
        debug!(%location, "the checkpoint changed while it was being opened");
    }
    Err(Error::not_found(format!("{location} was deleted or replaced while it was being read")))
}

/// Watches whatever is at `location`, for a caller that opens it in several parts.
pub fn watch(location: &Location) -> Result<Watch> {
    Watch::of(location, |watch| open_once(location, |_| Ok(None), watch))
}

fn open_once(
    location: &Location,
    latest_step: LatestStep,
    watch: &Watch,
) -> Result<Option<Source>> {
    let parent = location.split().and_then(|(p, name)| Some((p.folder().ok()?.read_only(), name)));
    read_or_old(location, |old| {
        let Some(old) = old else {
            let files = location.folder()?.read_only();
            return open_at(location, files, parent.clone(), latest_step, watch);
        };
        let store = ReadFolder::new(old.clone());
        if store.modified(ROOT).is_ok() {
            let native = Native::open(store.clone())?;
            let contents = native.contents();
            return Ok(Some(Source::new(store, location.to_string(), contents, Arc::new(native))));
        }
        let parent =
            parent.clone().map(|(files, name)| (old.parent().map_or(files, ReadFolder::new), name));
        open_at(location, store, parent, latest_step, watch)
    })
}

/// `files` are those at `location`, and `parent` has the folder above and their name in it.
fn open_at(
    location: &Location,
    files: ReadFolder,
    parent: Option<(ReadFolder, String)>,
    latest_step: LatestStep,
    watch: &Watch,
) -> Result<Option<Source>> {
    match (files.listing("")?.filter(|names| !names.0.is_empty()), parent) {
        (Some(names), parent) => {
            refuse_partial_folder(location, &names)?;
            let folder = Candidate { names, parent };
            let found = open_folder(&files, &folder, watch)?;
            if found.is_some() || folder.names.0.iter().any(|name| FileName::parse(name).is_some())
            {
                return Ok(found);
            }
            Err(near_miss(location, &files, &folder.names, latest_step(location)?)?)
        }
        (None, Some((parent, name))) => open_file(&parent, &name, location.to_string(), watch),
        (None, None) => Ok(None),
    }
}

/// Fails if a deletion or a copy is halfway through, where the rest could open as less or as damage.
fn refuse_partial_folder(location: &Location, names: &Listing) -> Result<()> {
    let why = if names.has(COMMIT_MARKER) {
        return Ok(());
    } else if names.has(TOMBSTONE) {
        "is being deleted, or its deletion was killed. `shardkeep clean` removes the rest."
    } else if names.has(COPYING) {
        "is a copy that has not finished. If it has stopped, run `shardkeep cp` again."
    } else {
        return Ok(());
    };
    Err(Error::not_found(format!("{location} {why}")))
}

fn is_metadata(name: &str) -> bool {
    ADAPTERS.iter().any(|adapter| adapter.metadata_files().contains(&name))
}

fn open_folder(files: &ReadFolder, folder: &Candidate, watch: &Watch) -> Result<Option<Source>> {
    if let Some(file) = model_file(files, &folder.names)? {
        debug!(place = files.to_string(), file, "one file stands for the folder");
        return open_file(files, file, files.to_string(), watch);
    }
    for adapter in ADAPTERS {
        let mut builder = Builder::new(files, watch);
        if let Some(tree) = adapter.open_folder(&mut builder, folder)? {
            debug!(place = files.to_string(), format = %adapter.format(), "recognised a folder");
            return builder.finish(adapter.format(), files.to_string(), tree).map(Some);
        }
    }
    Ok(None)
}

/// The files that may stand for a folder, of the first format that has any.
fn model_files(names: &Listing) -> Vec<&str> {
    let mut by_format = ADAPTERS.iter().map(|adapter| adapter.model_files(names));
    by_format.find(|files| !files.is_empty()).unwrap_or_default()
}

/// As [`model_files`], for a folder that is yet to be fetched. `None` if it is a checkpoint as a whole.
pub fn model_files_among(mut names: Vec<String>) -> Option<Vec<String>> {
    if names.iter().any(|name| is_metadata(name) || [ROOT, MANIFEST].contains(&name.as_str())) {
        return None;
    }
    names.sort_unstable();
    Some(model_files(&Listing(names)).into_iter().map(String::from).collect())
}

/// The file that stands for a folder such as Hugging Face's, if there is no doubt which.
fn model_file<'a>(files: &ReadFolder, names: &'a Listing) -> Result<Option<&'a str>> {
    if names.0.iter().any(|name| is_metadata(name)) {
        return Ok(None);
    }
    let is_one_of_several = |name: &str| Index::part_count(name).is_some_and(|count| count > 1);
    match model_files(names)[..] {
        [first, ..] if is_one_of_several(first) && !first.ends_with(".json") => {
            let index = match first.rsplit_once('.') {
                Some((_, "msgpack")) => flax::INDEX,
                Some((_, "bin")) => pytorch::INDEX,
                _ => INDEX,
            };
            Err(Error::not_found(format!(
                "{files} has parts of a model, but no {index} that lists them. To load one part, pass \
                 it: {files}/{}",
                printable(first)
            )))
        }
        // A run's folder may also hold an export.
        [only] if only.starts_with("model.") || !has_numbers(names) => Ok(Some(only)),
        _ => Ok(None),
    }
}

fn has_numbers(names: &Listing) -> bool {
    names.visible().any(|name| name.parse::<u64>().is_ok())
}

fn open_file(
    files: &ReadFolder,
    name: &str,
    place: String,
    watch: &Watch,
) -> Result<Option<Source>> {
    let Some(mut reader) = files.open_if_there(name)? else {
        // An object store has no links, and may go on listing a folder that has been emptied.
        let is_listed = files.capabilities().has_exact_listings
            && files.listing("").ok().flatten().is_some_and(|names| names.has(name));
        return match is_listed && files.listing(name)?.is_none() {
            true => Err(files.damaged(name, "is a link to something that is not there")),
            false => Ok(None),
        };
    };
    let start = files.start(name, &mut *reader)?;
    if is_metadata(name) || [ROOT, MANIFEST].contains(&name) || FileName::parse(name).is_some() {
        let why = format!("is one file of a checkpoint. Pass its folder, {files}.");
        return Err(Error::not_found(format!("{place} {why}")));
    }
    for adapter in ADAPTERS {
        let mut builder = Builder::new(files, watch);
        if let Some(tree) = adapter.open_file(&mut builder, name, &start)? {
            debug!(place, format = %adapter.format(), "recognised a file");
            return builder.finish(adapter.format(), place, tree).map(Some);
        }
    }
    Err(signatures::refuse(files, name, &start).unwrap_or_else(|| {
        Error::not_found(format!("{place} is not a folder, and not a checkpoint of {FORMATS}"))
    }))
}

/// What a folder that is no checkpoint holds instead.
fn near_miss(
    location: &Location,
    files: &ReadFolder,
    names: &Listing,
    latest_step: Option<Location>,
) -> Result<Error> {
    let not = |why: String| Ok(Error::not_found(format!("{location} is not a checkpoint{why}")));
    let has_steps = |step| not(format!(", but has numbered steps. Pass one, such as {step}."));
    if let Some(latest) = latest_step {
        return has_steps(latest);
    }
    if names.visible().any(|name| RecordName::parse(name).is_some()) {
        let advice =
            "Follow them with a Subscriber, or pass a checkpoint that `shardkeep ls` lists.";
        return not(format!(", but holds live weights. {advice}"));
    }
    if let Some(name) = names.visible().find(|name| TemporaryName::is_unfinished(name)) {
        return not(format!(": its {} is an Orbax save that has not finished", printable(name)));
    }
    let numbered = names.visible().filter_map(|name| Some((step_number(name)?.1, name))).max();
    if let Some((_, name)) = numbered {
        return has_steps(location.join(name));
    }
    if let Some(name) = checkpoint_within(files, names)? {
        return not(format!(", but holds some. Pass one, such as {}.", location.join(&name)));
    }
    if let Some((name, format)) = signatures::largest_identified(files, names)? {
        if format.is_read_alone() {
            return not(format!(", but holds {format}. Pass that: {}.", location.join(name)));
        }
        return Ok(signatures::refusal(files, name, format));
    }
    not(format!(" of {FORMATS}: it has no {ROOT}, {}, .zarray or zarr.json", orbax::TREE_METADATA))
}

/// A file or a folder under this one that looks like a checkpoint.
fn checkpoint_within(files: &ReadFolder, names: &Listing) -> Result<Option<String>> {
    let is_checkpoint = |inner: Listing| {
        inner.visible().any(|name| name == ROOT || is_metadata(name))
            || !model_files(&inner).is_empty()
    };
    // The Hugging Face cache keeps a model's files two levels down.
    let snapshots = files.listing("snapshots")?.unwrap_or_default();
    let snapshots = snapshots.visible().map(|name| path::join("snapshots", name));
    let models = model_files(names);
    for name in snapshots.chain(names.visible().take(64).map(String::from)) {
        if models.contains(&&*name) || files.listing(&name)?.is_some_and(is_checkpoint) {
            return Ok(Some(name));
        }
    }
    Ok(None)
}
