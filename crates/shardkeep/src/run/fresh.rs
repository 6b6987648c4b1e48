//! Finds what the listing of a run's steps has passed over, and a resume must not.

use std::collections::HashMap;
use std::io::ErrorKind;

use shardkeep_format::flax::Document;
use shardkeep_format::native::{FileName, ROOT};
use shardkeep_format::ocdbt::MANIFEST;
use shardkeep_format::safetensors::Header;
use shardkeep_format::zarr::Version;
use shardkeep_format::{Signature, orbax, path, printable};

use super::names::{NumberedName, plain_step_number};
use super::{Entry, Run};
use crate::folder::{Listing, ReadFolder, TemporaryName};
use crate::formats::orbax::step::is_finished_step;
use crate::formats::state::by_opening;
use crate::read::Format;
use crate::runtime::Location;
use crate::{Error, Result};

/// How far to search each folder for files of weights: levels down, and entries of a kind.
const DEEPEST: usize = 3;
const MOST_OF_A_KIND: usize = 32;
/// In the names of steps that have been moved out of the way, or are not whole yet.
const NO_STEP_MARKS: [&str; 4] = [".damaged", ".replaced", ".shardkeep-", orbax::TEMPORARY];
const SAFETENSORS: &str = "a safetensors file";
const DANGLING: &str = "is a link to something that is not there";
const EMPTIED: &str = "is named as a step is, but is empty";

/// An entry of a run's folder that is no step to resume from, but may hold the run's weights.
pub struct Finding {
    pub name: String,
    /// A clause that says where it is, and what.
    pub text: String,
    /// Whether it has no files left, so that nothing could be read from it.
    pub is_emptied: bool,
}

impl Finding {
    fn new(run: &Location, name: &str, what: &str) -> Self {
        let text = format!("{} {what}", run.join(name));
        Self { name: name.into(), text, is_emptied: what == EMPTIED }
    }
}

impl Run {
    /// For a folder without steps: the entries that hold weights, or have held a step.
    /// Fails if the folder is itself a checkpoint.
    pub fn other_weights(&self) -> Result<Vec<Finding>> {
        let run = &self.location;
        let files = self.folder.read_only();
        let Some(mut names) = files.listing("")? else { return Ok(Vec::new()) };
        if let Some(sign) = sign_of_checkpoint(&files, &names)? {
            return Err(Error::mismatch(format!(
                "{run} is a checkpoint, and not the folder of a run: it holds {}",
                printable(sign)
            )));
        }
        let is_marked = |name: &str| NO_STEP_MARKS.iter().any(|mark| name.contains(mark));
        names.0.retain(|name| !self.ignored.contains(name) && !is_marked(name));
        let names: Vec<_> = names.visible().collect();
        let findings = self.for_each(&names, |name| {
            match examine(run, &files, name) {
                // Someone's private file is no reason to stop, unless it is named as a step is.
                Err(error)
                    if error.kind() == ErrorKind::PermissionDenied
                        && NumberedName::parse(name).is_none() =>
                {
                    Ok(None)
                }
                result => result,
            }
        })?;
        Ok(findings.into_iter().flatten().collect())
    }

    /// The entries that are named as steps above `resumed` are, and that may be or have been such
    /// steps. Those of our own that the listing has are left out, damaged or not.
    pub fn later_entries(&self, resumed: Option<u64>) -> Result<Vec<Finding>> {
        let run = &self.location;
        let files = self.folder.read_only();
        let mut names = self.names()?;
        names.retain(|name| {
            NumberedName::parse(name)
                .is_some_and(|n| n.has_step_prefix() && Some(n.number) > resumed)
        });
        names.sort();
        let findings = self.for_each(&names, |name| {
            let is_plain = plain_step_number(name).is_some();
            let what = match Entry::by_markers(&self.folder, name)? {
                entry if entry.was_saved() && is_plain => None,
                entry if entry.was_saved() => Some("is a checkpoint that is named as a later step"),
                entry if entry.is_native() => None,
                _ if is_unread_step(run, &files, name)? => Some("may be a later step"),
                _ => missing_step(&files, name).filter(|&what| is_plain || what != EMPTIED),
            };
            Ok(what.map(|what| Finding::new(run, name, what)))
        })?;
        Ok(findings.into_iter().flatten().collect())
    }
}

/// Whether an entry is a checkpoint in a format without markers. Runs export Hugging Face's
/// folders beside their steps, and may put files of their own in a step's folder, so neither counts.
fn is_unread_step(run: &Location, files: &ReadFolder, name: &str) -> Result<bool> {
    let Some(inside) = files.listing(name)?.filter(|inside| !inside.0.is_empty()) else {
        return Ok(format_of_weights(files, name)?.is_some_and(|format| format != SAFETENSORS));
    };
    let is_export = inside.visible().any(|file| file.ends_with(".safetensors"));
    if is_export || plain_step_number(name).is_some() {
        return Ok(false);
    }
    Ok(by_opening(&run.join(name))?.is_some_and(|(_, format)| format != Some(Format::PyTorch)))
}

/// The entry that shows the folder itself to be a checkpoint.
fn sign_of_checkpoint<'a>(files: &ReadFolder, names: &'a Listing) -> Result<Option<&'a str>> {
    let members =
        [ROOT, MANIFEST, orbax::STEP_METADATA, Version::V2.file(), Version::V3.file(), ".zgroup"];
    let is_member =
        |name: &&String| members.contains(&name.as_str()) || FileName::parse(name).is_some();
    if let Some(name) = names.0.iter().find(is_member) {
        return Ok(Some(name));
    }
    Ok(is_finished_step(files.clone())?.then_some("a tree that Orbax saved"))
}

/// Why an entry that is named as a step has no files, if it has none. A bucket may go on listing
/// the folder of a deleted step, so there this says nothing.
fn missing_step(files: &ReadFolder, name: &str) -> Option<&'static str> {
    let path = files.local_path(name)?;
    let is_empty = files.child(name).list().is_ok_and(|inside| inside.is_empty());
    match (path.is_symlink(), is_empty) {
        (true, true) => Some("is a link to an empty folder"),
        (true, false) => (!path.exists()).then_some(DANGLING),
        (false, true) => Some(EMPTIED),
        (false, false) => None,
    }
}

fn examine(run: &Location, files: &ReadFolder, name: &str) -> Result<Option<Finding>> {
    let found = |what: &str| Ok(Some(Finding::new(run, name, what)));
    let has_digit = name.contains(|c: char| c.is_ascii_digit());
    // A link such as `latest` may lead to a volume that is away.
    match missing_step(files, name) {
        Some(DANGLING) => return found(DANGLING),
        Some(what) if NumberedName::parse(name).is_some_and(NumberedName::has_step_prefix) => {
            return found(what);
        }
        _ => {}
    }
    let entry = Entry::by_markers(files, name)?;
    if entry.is_native() && !entry.was_saved() {
        return Ok(None);
    }
    if entry.is_native() && has_digit {
        return found("looks like a step, but a step's name is a plain number");
    }
    let is_checkpoint = entry.was_saved() || by_opening(&run.join(name))?.is_some();
    match (is_checkpoint, has_digit) {
        (true, true) => found(
            "is a checkpoint, but it is not clear which step it is: steps need whole numbers and \
             one prefix, such as checkpoint_",
        ),
        (true, false) => found("is a checkpoint"),
        (false, _) => Ok(find_weights(files, name, 0)?.map(|(file, format)| Finding {
            name: name.into(),
            text: format!("{} is {format}", run.join(&file)),
            is_emptied: false,
        })),
    }
}

/// The first thing at or under `entry` that may hold weights, and what kind of thing it is.
fn find_weights(files: &ReadFolder, entry: &str, depth: usize) -> Result<Option<(String, String)>> {
    let Some(names) = files.listing(entry)?.filter(|names| !names.0.is_empty()) else {
        return Ok(format_of_weights(files, entry)?.map(|format| (entry.into(), format)));
    };
    if depth > 0 && Entry::by_markers(files, entry)?.was_saved() {
        return Ok(Some((entry.into(), "a checkpoint".into())));
    }
    if names.has(Version::V2.file()) || names.has(Version::V3.file()) {
        return Ok(Some((entry.into(), "a zarr array".into())));
    }
    // With one of these, it is a save of Orbax's that has not finished.
    if depth == DEEPEST || names.has(orbax::STEP_METADATA) || names.has(orbax::V1_MARKER) {
        return Ok(None);
    }
    for name in sample(&names) {
        if let Some(found) = find_weights(files, &path::join(entry, name), depth + 1)? {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

/// The last few entries with each extension, so that a heap of images or logs hides no weights.
fn sample(names: &Listing) -> Vec<&str> {
    let mut counts = HashMap::new();
    let mut chosen: Vec<_> = names.visible().filter(|n| !TemporaryName::is_unfinished(n)).collect();
    chosen.reverse();
    chosen.retain(|name| {
        let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
        // Numbers and hosts' names, as in `events.out.tfevents.17.host-3`, are all of one kind.
        let kind = extension.bytes().all(|byte| byte.is_ascii_alphabetic()).then_some(extension);
        let count = counts.entry(kind).or_insert(0);
        *count += 1;
        *count <= MOST_OF_A_KIND
    });
    chosen.reverse();
    chosen
}

/// What kind of file this is, if it is of a kind in which weights are kept.
fn format_of_weights(files: &ReadFolder, file: &str) -> Result<Option<String>> {
    let Some(mut reader) = files.open_if_there(file)? else { return Ok(None) };
    let start = match files.start(file, &mut *reader) {
        Err(Error::Corrupt(_)) => return Ok(Some("a pointer to a file that is elsewhere".into())),
        result => result?,
    };
    Ok(match Signature::of(file, &start) {
        Some(format) if format.is_archive() => None,
        Some(format) => Some(format.to_string()),
        None if Header::is_announced_by(&start) => Some(SAFETENSORS.into()),
        None if Document::starts_as_state_dict(&start) => Some("a msgpack file".into()),
        None => None,
    })
}
