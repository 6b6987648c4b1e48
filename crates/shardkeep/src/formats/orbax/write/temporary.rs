//! On a file system, Orbax takes every folder for a checkpoint that has no temporary name. So a save
//! writes beside its place, and a rename commits it.
//!
//! | Beside `<name>` | Is |
//! |---|---|
//! | `<name>.orbax-checkpoint-tmp-<save>` | Being written, or the old checkpoint after an exchange |
//! | `<name>.replaced-<save>` | The old checkpoint, whole, where folders cannot be exchanged |
//! | `<name>.orbax-checkpoint-tmp-<id>.discarded` | Being removed |
//!
//! `<save>` is spelt as a save's marker is, and so names the process. Whoever removes a folder first
//! renames it, so that a save which was wrongly taken for dead cannot commit what is left.

use std::io::ErrorKind;
use std::sync::Arc;

use shardkeep_format::native::{FileName, Owner, ROOT, SaveId};
use shardkeep_format::orbax::encode::StepFields;
use shardkeep_format::orbax::{STEP_METADATA, TEMPORARY};
use shardkeep_format::{Hash, printable};
use shardkeep_store::Store;

use super::content::Replace;
use super::files::walk;
use crate::commit::claim::flag;
use crate::commit::debris::best_effort;
use crate::commit::owner;
use crate::error::{During, if_there, place};
use crate::formats::orbax::ownership::users_entries;
use crate::read::Format;
use crate::runtime::{Files, names};
use crate::{Error, Result};

const REPLACED: &str = ".replaced";

/// The folder in which one save writes.
pub(super) struct Temporary {
    parent: Arc<dyn Store>,
    /// The name that it will get.
    target: String,
    save: FileName,
    replace: Replace,
}

impl Temporary {
    /// Chooses the name, and creates nothing.
    pub fn new(
        parent: Arc<dyn Store>,
        target: &str,
        replace: Replace,
        notes: &StepFields,
    ) -> Result<Self> {
        // The room that killed saves hold may be the room that this one needs.
        let cleaned = clean(&*parent, |name| name == target);
        let save = FileName::Pending { id: new_id()?, owner: owner::this_process() };
        let this = Self { parent, target: target.into(), save, replace };
        match this.parent.child(target).list() {
            // A checkpoint that a killed save moved aside may still have to come back.
            Err(error) if error.kind() == ErrorKind::NotFound => match cleaned {
                Err(Error::Storage { source, .. })
                    if source.kind() == ErrorKind::PermissionDenied =>
                {
                    Ok(this)
                }
                cleaned => cleaned.map(|_| this),
            },
            Err(error)
                if error.kind() == ErrorKind::NotADirectory && exists(&*this.parent, target) =>
            {
                Err(this.taken("is a file, and a checkpoint is a folder"))
            }
            Ok(_) if replace == Replace::Nothing => Err(this.taken("already exists")),
            listed => {
                listed.during("list", &*this.parent, target)?;
                replace.admit(&this.parent.child(target), notes).map(|_| this)
            }
        }
    }

    /// Creates the folder. If what it replaces is private, so is the folder, from the start.
    pub fn create(&self) -> Result<()> {
        let (folder, old) = (self.folder(), self.parent.child(&self.target));
        for name in ["", STEP_METADATA, ROOT] {
            folder.restrict_like(&*old, name).during("look at", &*old, name)?;
        }
        folder.create_folder().map(drop).during("create", &*folder, "")
    }

    pub fn name(&self) -> String {
        format!("{}{TEMPORARY}-{}", self.target, self.save)
    }

    pub fn folder(&self) -> Arc<dyn Store> {
        self.parent.child(&self.name())
    }

    /// Gives the folder its name, durably, and then removes what it replaces.
    pub fn commit(&self) -> Result<()> {
        let (parent, name) = (&*self.parent, self.name());
        let old = match parent.rename_folder(&name, &self.target, false) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                return Err(error).during("commit", parent, &self.target);
            }
            Err(_) if self.replace == Replace::Nothing => {
                return Err(self.taken("was committed by another save first"));
            }
            Err(_) => Some(self.swap_in()?),
            Ok(()) => None,
        };
        parent.sync_folder().during("sync", parent, "")?;
        // The checkpoint is safe. What cannot be removed now goes with a later save.
        let remove = if self.replace.spares_users_files() { discard_replaced } else { discard };
        old.into_iter().for_each(|old| best_effort(remove(parent, &old)));
        Ok(())
    }

    /// Returns the name that the old checkpoint has afterwards.
    fn swap_in(&self) -> Result<String> {
        let (parent, name, target) = (&*self.parent, self.name(), &self.target);
        self.replace.check(&parent.child(target))?;
        match parent.rename_folder(&name, target, true) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            exchanged => return exchanged.map(|()| name).during("commit", parent, target),
        }
        let aside = format!("{target}{REPLACED}-{}", self.save);
        let moved = parent.rename_folder(target, &aside, false);
        let moved = moved.and_then(|()| parent.rename_folder(&name, target, false));
        if moved.is_err() {
            best_effort(put_back(parent, &aside, target));
        }
        moved.map(|()| aside).during("commit", parent, target)
    }

    pub fn discard(&self) {
        best_effort(discard(&*self.parent, &self.name()));
    }

    fn taken(&self, why: &str) -> Error {
        let folder = place(&*self.parent);
        Error::already_exists(format!(
            "{}/{} {why}",
            folder.trim_end_matches('/'),
            printable(&self.target)
        ))
    }
}

/// Clears up after the saves into `run` that have died. Returns the names of what they had left.
pub fn clean_orbax_run(run: &dyn Store) -> Result<Vec<String>> {
    clean(run, |_| true)
}

/// The files that [`clean_orbax_run`] would remove, with their sizes.
pub(crate) fn abandoned_files(run: &dyn Store) -> Result<Vec<(String, u64)>> {
    let mut files = Vec::new();
    for (name, fate) in abandoned(run, |_| true)? {
        if !matches!(fate, Fate::PutBack(_)) {
            let inside = walk(&run.child(&name))?.into_iter();
            files.extend(inside.map(|(file, size)| (format!("{name}/{file}"), size)));
        }
    }
    Ok(files)
}

/// What becomes of a folder that a save has left.
enum Fate {
    Remove,
    Discard,
    /// It was the checkpoint of this name.
    PutBack(String),
}

/// `is_wanted` picks the checkpoints' names.
fn abandoned(parent: &dyn Store, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<(String, Fate)>> {
    let fate = |name: &str| match (parse(name, TEMPORARY), parse(name, REPLACED)) {
        (Some((target, _)), _) | (_, Some((target, _))) if !is_wanted(target) => None,
        (Some((_, FileName::Discarded { .. })), _) => Some(Fate::Remove),
        (Some((_, FileName::Pending { owner, .. })), _) => {
            is_dead(owner, parent, name).then_some(Fate::Discard)
        }
        (_, Some((target, FileName::Pending { .. }))) => fate_of_replaced(parent, target),
        _ => None,
    };
    let with_fate = |name: String| fate(&name).map(|fate| (name, fate));
    Ok(names(parent)?.into_iter().filter_map(with_fate).collect())
}

/// A checkpoint that was moved aside goes only once another has its place. It stays where it is if
/// a program has put other files there since.
fn fate_of_replaced(parent: &dyn Store, target: &str) -> Option<Fate> {
    let found = names(&*parent.child(target)).unwrap_or_default();
    if found.iter().any(|name| name == STEP_METADATA || name == ROOT) {
        return Some(Fate::Discard);
    }
    found.is_empty().then(|| Fate::PutBack(target.into()))
}

fn clean(parent: &dyn Store, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<String>> {
    let found = abandoned(parent, is_wanted)?;
    for (name, fate) in &found {
        match fate {
            Fate::Remove => best_effort(remove(parent, name)),
            Fate::Discard => best_effort(discard_replaced(parent, name)),
            Fate::PutBack(target) => put_back(parent, name, target)?,
        }
    }
    Ok(found.into_iter().map(|(name, _)| name).collect())
}

/// The parts of `<name><infix>-<save>`.
fn parse<'a>(name: &'a str, infix: &str) -> Option<(&'a str, FileName)> {
    let (target, rest) = name.rsplit_once(infix)?;
    Some((target, FileName::parse(rest.strip_prefix('-')?)?))
}

fn is_dead(owner: Owner, parent: &dyn Store, name: &str) -> bool {
    let folder = parent.child(name);
    let all_are_silent = |inside: Vec<String>| {
        let is_marker =
            |name: &&String| matches!(FileName::parse(name), Some(FileName::Pending { .. }));
        inside.iter().filter(is_marker).all(|marker| owner::is_silent(&*folder, marker))
    };
    owner::has_ended(owner)
        || (owner::is_silent(parent, name) && names(&*folder).is_ok_and(all_are_silent))
}

/// Puts back a checkpoint that was moved `aside`, unless its place is taken. That is safe even
/// while its save is running, which then fails.
fn put_back(parent: &dyn Store, aside: &str, target: &str) -> Result<()> {
    // A program that restarts often begins by creating the folder. This removes only an empty one.
    let _ = parent.child(target).remove_folder();
    match parent.rename_folder(aside, target, false) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        moved => {
            if_there(moved).during("put back", parent, aside)?;
            parent.sync_folder().during("sync", parent, "")
        }
    }
}

/// As [`discard`], for a folder that may be one which a save has replaced. Users' files in it
/// first move to the new checkpoint.
fn discard_replaced(parent: &dyn Store, name: &str) -> Result<()> {
    let Some((target, _)) = parse(name, TEMPORARY).or(parse(name, REPLACED)) else { return Ok(()) };
    let (old, new) = (parent.child(name), parent.child(target));
    let files = Files { store: old.clone() };
    let inside = files.list("")?.unwrap_or_default();
    // What a link leads to stays as it is, and a folder that is still claimed was never in place.
    let is_link = parent.local_path(name).is_some_and(|path| path.is_symlink());
    if !is_link && !inside.has(&flag(Format::Orbax)) && exists(parent, target) {
        for entry in users_entries(&files, &inside)? {
            let is_free = !exists(&*new, &entry);
            let moved = is_free.then(|| new.move_here(&entry, &*old, &entry));
            moved.unwrap_or(Err(ErrorKind::AlreadyExists.into())).during("move", &*old, &entry)?;
            new.sync_folder().during("sync", &*new, "")?;
        }
    }
    discard(parent, name)
}

/// Removes a folder that is named as this module's are, if it is there.
pub(super) fn discard(parent: &dyn Store, name: &str) -> Result<()> {
    let Some((target, _)) = parse(name, TEMPORARY).or(parse(name, REPLACED)) else { return Ok(()) };
    let doomed = format!("{target}{TEMPORARY}-{}", FileName::Discarded { id: new_id()? });
    match if_there(parent.rename_folder(name, &doomed, false)).during("remove", parent, name)? {
        Some(()) => remove(parent, &doomed),
        None => Ok(()),
    }
}

fn remove(parent: &dyn Store, name: &str) -> Result<()> {
    // Until this sync a power cut could give the folder its name as a checkpoint back.
    parent.sync_folder().during("sync", parent, "")?;
    parent.remove_tree(name).during("remove", parent, name)
}

fn exists(parent: &dyn Store, name: &str) -> bool {
    parent.modified(name).is_ok()
}

fn new_id() -> Result<SaveId> {
    Ok(SaveId(Hash(owner::random()?)))
}
