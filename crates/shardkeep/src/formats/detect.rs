//! Tells the format of what is at a path, or what to pass instead.

use shardkeep_format::flax::Document;
use shardkeep_format::native::{FileName, ROOT};
use shardkeep_format::ocdbt::MANIFEST;
use shardkeep_format::safetensors::Header;
use shardkeep_format::zarr::Version;
use shardkeep_format::{orbax, path, printable};

use super::draft::Draft;
use super::ocdbt::keys::Keys;
use super::orbax::step::{self, ParentInfo, step_number};
use super::safetensors::read::{INDEX_SUFFIX, SUFFIX};
use super::{flax, safetensors, zarr};
use crate::read::Source;
use crate::runtime::{Files, Listing, Location};
use crate::{Error, Result};

const FORMATS: &str = "Shardkeep, Orbax, zarr, safetensors or Flax";
const MSGPACK_SUFFIX: &str = ".msgpack";

/// Finds the latest step of a training run, to suggest it in an error.
type LatestStep = fn(&Location) -> Result<Option<Location>>;

/// `None` if there is nothing to add to what the native format's reader says of the path.
pub(crate) fn open(location: &Location, latest_step: LatestStep) -> Result<Option<Source>> {
    let files = Files { store: location.store()? };
    // The root of a bucket has no parent.
    let parent =
        location.split().and_then(|(p, name)| Some((Files { store: p.store().ok()? }, name)));
    match (files.list("")?.filter(|names| !names.0.is_empty()), parent) {
        (Some(names), parent) => {
            let parent_info =
                parent.map(|(parent, name)| ParentInfo::of(&parent, &name)).transpose()?;
            let found = open_folder(&files, &names, &parent_info.unwrap_or_default())?;
            if found.is_some() || names.0.iter().any(|name| FileName::parse(name).is_some()) {
                return Ok(found);
            }
            Err(near_miss(location, &files, &names, latest_step(location)?)?)
        }
        (None, Some((parent, name))) => open_file(&parent, &name, location.to_string()),
        (None, None) => Ok(None),
    }
}

fn open_folder(files: &Files, names: &Listing, parent_info: &ParentInfo) -> Result<Option<Source>> {
    let (mut draft, place) = (Draft::new(files), files.place());
    let (format, tree) = if let Some(file) = model_file(files, names)? {
        return open_file(files, file, place);
    } else if let Some(tree) = step::open(&mut draft, names, parent_info)? {
        ("orbax", tree)
    } else if let Some(keys) = Keys::database_in(files, "")?
        && let Some(database) = &keys.database
    {
        ("zarr", zarr::folder::open_database(&mut draft, &keys, database)?)
    } else if let Some(tree) = zarr::folder::open(&mut draft, names)? {
        ("zarr", tree)
    } else {
        return Ok(None);
    };
    draft.finish(format, place, tree).map(Some)
}

/// The file that stands for a folder such as Hugging Face's, if there is no doubt which.
fn model_file<'a>(files: &Files, names: &'a Listing) -> Result<Option<&'a str>> {
    let is_orbaxs = [orbax::STEP_METADATA, orbax::TREE_METADATA].iter().any(|name| names.has(name));
    if is_orbaxs || names.has(Version::V2.file()) || names.has(Version::V3.file()) {
        return Ok(None);
    }
    for suffix in [INDEX_SUFFIX, SUFFIX, MSGPACK_SUFFIX] {
        let all: Vec<_> = names.visible().filter(|name| name.ends_with(suffix)).collect();
        if let Some(usual) = all.iter().find(|name| name.strip_suffix(suffix) == Some("model")) {
            return Ok(Some(usual));
        }
        match all[..] {
            [] => {}
            [first, ..] if suffix != INDEX_SUFFIX && first.contains("-of-0") => {
                return Err(Error::NotFound(format!(
                    "{0} has parts of a model, but no model{INDEX_SUFFIX} that lists them. To load \
                     one part, pass it: {0}/{1}",
                    files.place(),
                    printable(first)
                )));
            }
            // A run's folder may also hold an export.
            [only] if !names.visible().any(|name| name.parse::<u64>().is_ok()) => {
                return Ok(Some(only));
            }
            _ => break,
        }
    }
    Ok(None)
}

fn open_file(files: &Files, name: &str, place: String) -> Result<Option<Source>> {
    let Some(mut reader) = files.open(name)? else {
        // An object store has no links, and may go on listing a folder that has been emptied.
        let is_listed = files.store.as_remote().is_none()
            && files.list("").ok().flatten().is_some_and(|names| names.has(name));
        return match is_listed && files.list(name)?.is_none() {
            true => Err(files.damaged(name, "is a link to something that is not there")),
            false => Ok(None),
        };
    };
    let (start, mut draft) = (files.start(name, &mut *reader)?, Draft::new(files));
    let members =
        [ROOT, MANIFEST, orbax::STEP_METADATA, orbax::TREE_METADATA, ".zarray", "zarr.json"];
    let (format, tree) = match start[..] {
        _ if members.contains(&name) || FileName::parse(name).is_some() => {
            let why = format!("is one file of a checkpoint. Pass its folder, {}.", files.place());
            return Err(Error::NotFound(format!("{place} {why}")));
        }
        _ if name.ends_with(INDEX_SUFFIX) => {
            ("safetensors", safetensors::read::open_index(&mut draft, name)?)
        }
        _ if name.ends_with(SUFFIX) || Header::is_announced_by(&start) => {
            ("safetensors", safetensors::read::open(&mut draft, name)?)
        }
        [0x80, 2..=5, ..] | [b'P', b'K', 3, 4, ..] => {
            return Err(Error::Unsupported(format!(
                "{place} is a pickle or a zip file, as PyTorch and NumPy write. Shardkeep never \
                 unpickles: export it as safetensors."
            )));
        }
        _ if name.ends_with(MSGPACK_SUFFIX) || Document::is_announced_by(&start) => {
            ("flax", flax::open(&mut draft, name)?)
        }
        _ => {
            let why = format!("is not a folder, and not a checkpoint of {FORMATS}");
            return Err(Error::NotFound(format!("{place} {why}")));
        }
    };
    draft.finish(format, place, tree).map(Some)
}

/// What a folder that is no checkpoint holds instead.
fn near_miss(
    location: &Location,
    files: &Files,
    names: &Listing,
    latest_step: Option<Location>,
) -> Result<Error> {
    let not = |why: String| Ok(Error::NotFound(format!("{location} is not a checkpoint{why}")));
    if let Some(latest) = latest_step {
        return not(format!(", but has numbered steps. Pass one, such as {latest}."));
    }
    if let Some(name) = names.visible().find(|name| name.contains(orbax::TEMPORARY)) {
        return not(format!(": its {} is an Orbax save that has not finished", printable(name)));
    }
    let numbered = names.visible().filter_map(|name| Some((step_number(name)?.1, name))).max();
    if let Some((_, name)) = numbered {
        return not(format!(
            ", but has numbered steps. Pass one, such as {}.",
            location.join(name)
        ));
    }
    // The Hugging Face cache keeps a model's files two levels down.
    let snapshots = files.list("snapshots")?.unwrap_or_default();
    let snapshots = snapshots.visible().map(|name| path::join("snapshots", name));
    for name in snapshots.chain(names.visible().take(64).map(String::from)) {
        let is_sign = |name: &str| {
            [ROOT, orbax::STEP_METADATA, orbax::TREE_METADATA].contains(&name)
                || [SUFFIX, MSGPACK_SUFFIX].iter().any(|suffix| name.ends_with(suffix))
        };
        if is_sign(&name) || files.list(&name)?.is_some_and(|inner| inner.visible().any(is_sign)) {
            return not(format!(", but holds some. Pass one, such as {}.", location.join(&name)));
        }
    }
    not(format!(" of {FORMATS}: it has no {ROOT}, {}, .zarray or zarr.json", orbax::TREE_METADATA))
}
