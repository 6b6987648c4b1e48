//! Tells a fresh run from a folder whose weights the listing of steps has passed over.

use std::io::ErrorKind;

use shardkeep_format::flax::Document;
use shardkeep_format::native::{FileName, ROOT};
use shardkeep_format::ocdbt::MANIFEST;
use shardkeep_format::safetensors::Header;
use shardkeep_format::zarr::Version;
use shardkeep_format::{Signature, orbax, path, printable};

use super::listing::{StepState, at_once, classify, is_in_other_format, list_steps};
use super::names::NumberedName;
use crate::formats::orbax::step::is_finished_step;
use crate::runtime::{Files, Listing, Location, map_in_parallel};
use crate::{Error, Result};

/// How far to search each numbered folder for files of weights: levels down, and entries a level.
const DEEPEST: usize = 2;
const MOST_ENTRIES: usize = 32;
/// A word in a name that marks a log or a config, whatever its format. Each may have an `s` added.
const SIDE_WORDS: [&str; 18] = [
    "arg",
    "cfg",
    "config",
    "eval",
    "event",
    "flag",
    "history",
    "hparam",
    "log",
    "metric",
    "prediction",
    "result",
    "sample",
    "setting",
    "stat",
    "tfevent",
    "tokenizer",
    "vocab",
];
/// A file that is called this, before its suffix, makes its folder a checkpoint.
const MODEL_STEMS: [&str; 8] =
    ["checkpoint", "ckpt", "flax_model", "model", "params", "pytorch_model", "state", "weights"];
/// In the names of steps that have been moved out of the way, or are not whole yet.
const DISOWNED: [&str; 4] = [".damaged", ".replaced", ".shardkeep-", orbax::TEMPORARY];

enum Finding {
    /// Why the run must not start from scratch.
    Obstacle(Error),
    Warning(String),
}

/// For a folder without steps: fails if it holds what a run has saved, and says what that is.
///
/// Returns warnings about what may be such a thing, and may as well be the weights that a new run
/// starts from. Logs and configs are neither.
pub fn ensure_fresh(run: &Location) -> Result<Vec<String>> {
    let files = Files { store: run.store()? };
    let Some(names) = files.list("")? else { return Ok(Vec::new()) };
    if let Some(sign) = sign_of_checkpoint(&files, &names)? {
        return Err(Error::Mismatch(format!(
            "{run} is a checkpoint, and not the folder of a run: it holds {}",
            printable(sign)
        )));
    }
    let is_disowned = |name: &&str| DISOWNED.iter().any(|mark| name.contains(mark));
    let (numbered, mut others): (Vec<_>, Vec<_>) = (names.visible())
        .filter(|name| !is_disowned(name))
        .partition(|name| name.contains(|c: char| c.is_ascii_digit()));
    others.retain(|name| !is_side_file(name));
    others.truncate(MOST_ENTRIES);
    let threads = at_once(&*files.store);
    let mut findings =
        map_in_parallel(&numbered, threads, |name| match examine(run, &files, name) {
            // Someone's private file is no reason to stop, unless it is named as a step is.
            Err(Error::Storage { source, .. })
                if source.kind() == ErrorKind::PermissionDenied
                    && NumberedName::parse(name).is_none() =>
            {
                Ok(None)
            }
            result => result,
        })?;
    findings
        .extend(map_in_parallel(&others, threads, |name| examine_unnumbered(run, &files, name))?);
    let outcome = |finding| match finding {
        Finding::Obstacle(error) => Err(error),
        Finding::Warning(text) => Ok(text),
    };
    findings.into_iter().flatten().map(outcome).collect()
}

/// The entry that shows the folder itself to be a checkpoint.
fn sign_of_checkpoint<'a>(files: &Files, names: &'a Listing) -> Result<Option<&'a str>> {
    let members =
        [ROOT, MANIFEST, orbax::STEP_METADATA, Version::V2.file(), Version::V3.file(), ".zgroup"];
    for name in &names.0 {
        let is_model = MODEL_STEMS.iter().any(|stem| name.split('.').next() == Some(stem));
        if members.contains(&name.as_str())
            || FileName::parse(name).is_some()
            || (is_model && format_of_weights(files, name)?.is_some())
        {
            return Ok(Some(name));
        }
    }
    Ok(is_finished_step(files.store.clone())?.then_some("a tree that Orbax saved"))
}

/// Looks at an entry with a digit in its name, as any library's steps have.
fn examine(run: &Location, files: &Files, name: &str) -> Result<Option<Finding>> {
    let (entry, numbered) = (run.join(name), NumberedName::parse(name));
    let obstacle = |why: String| Ok(Some(Finding::Obstacle(Error::Mismatch(why))));
    let advice = "To start from scratch, use another folder.";
    if numbered.is_some() && entry.local().is_some_and(|path| !path.exists()) {
        let why = format!("{entry} is a link to something that is not there");
        return Ok(Some(Finding::Obstacle(Error::NotFound(why))));
    }
    let is_known = match classify(&*files.store, name)? {
        StepState::Committed | StepState::Damaged => {
            return obstacle(format!(
                "{entry} looks like a step, but a step's name is a plain number. Rename it to \
                 resume from it. {advice}"
            ));
        }
        StepState::Unfinished => return Ok(None),
        StepState::Empty if numbered.is_some() && entry.local().is_some_and(|p| p.is_dir()) => {
            let text = format!("{entry} is empty, so the run starts from scratch.");
            return Ok(Some(Finding::Warning(text)));
        }
        StepState::Foreign => true,
        StepState::Other | StepState::Empty => !is_side_file(name) && is_in_other_format(&entry)?,
    };
    if is_known {
        return obstacle(format!(
            "{entry} is a checkpoint, but it is not clear which step of the run it is. Steps need \
             whole numbers and one prefix, such as checkpoint_. Rename it, or read it with load. \
             {advice}"
        ));
    }
    match find_weights(files, name, 0)? {
        Some((file, format)) => obstacle(format!(
            "{} is {format}, which may hold an earlier run's weights, and from which this run \
             cannot resume. {advice}",
            run.join(&file)
        )),
        None => Ok(None),
    }
}

fn examine_unnumbered(run: &Location, files: &Files, name: &str) -> Result<Option<Finding>> {
    let entry = run.join(name);
    let holds_weights = || {
        Ok::<_, Error>(match classify(&*files.store, name)? {
            StepState::Other => list_steps(&entry)?.iter().any(|step| step.state.was_saved()),
            state => state.was_saved(),
        })
    };
    // A folder that cannot be read, such as `lost+found`, is no reason to stop.
    Ok(holds_weights().unwrap_or(false).then(|| {
        Finding::Warning(format!(
            "The run starts from scratch. {entry} holds weights, but is not one of its steps."
        ))
    }))
}

/// The first thing at or under `entry` that may hold weights, and what kind of thing it is.
fn find_weights(files: &Files, entry: &str, depth: usize) -> Result<Option<(String, String)>> {
    if is_side_file(entry) {
        return Ok(None);
    }
    let Some(names) = files.list(entry)? else {
        return Ok(format_of_weights(files, entry)?.map(|format| (entry.into(), format)));
    };
    if depth > 0 && classify(&*files.store, entry)?.was_saved() {
        return Ok(Some((entry.into(), "a checkpoint".into())));
    }
    if names.has(Version::V2.file()) || names.has(Version::V3.file()) {
        return Ok(Some((entry.into(), "a zarr array".into())));
    }
    // With one of these, it is a save of Orbax's that has not finished.
    if depth == DEEPEST || names.has(orbax::STEP_METADATA) || names.has(orbax::V1_MARKER) {
        return Ok(None);
    }
    for name in names.visible().filter(|name| !name.contains(orbax::TEMPORARY)).take(MOST_ENTRIES) {
        if let Some(found) = find_weights(files, &path::join(entry, name), depth + 1)? {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

/// What kind of file this is, if it is of a kind in which weights are kept.
fn format_of_weights(files: &Files, file: &str) -> Result<Option<String>> {
    let Some(mut reader) = files.open(file)? else { return Ok(None) };
    let start = files.start(file, &mut *reader)?;
    Ok(match Signature::of(file, &start) {
        Some(format) if format.is_archive() => None,
        Some(format) => Some(format.to_string()),
        None if Header::is_announced_by(&start) => Some("a safetensors file".into()),
        None if Document::starts_as_state_dict(&start) => Some("a msgpack file".into()),
        None => None,
    })
}

fn is_side_file(path: &str) -> bool {
    let path = path.to_ascii_lowercase();
    let mut words = path.split(|c: char| !c.is_ascii_alphabetic());
    words.any(|word| SIDE_WORDS.contains(&word.strip_suffix('s').unwrap_or(word)))
}
