//! On a file system, Orbax takes every folder for a checkpoint that has no temporary name. So a save
//! writes beside its place, and a rename commits it.
//!
//! [`TemporaryName`] lists the names. Whoever removes a folder first renames it, so that a save
//! which was wrongly taken for dead cannot commit what is left.

use std::io::{self, ErrorKind};

use shardkeep_format::native::{FileName, Owner, ROOT, SaveId};
use shardkeep_format::orbax::STEP_METADATA;
use shardkeep_format::orbax::encode::StepFields;
use shardkeep_format::{Hash, printable};

use super::content::Replace;
use crate::commit::claim::flag;
use crate::commit::debris::best_effort;
use crate::commit::owner;
use crate::error::{During, if_there};
use crate::folder::{Folder, TemporaryName};
use crate::formats::orbax::ownership::users_entries;
use crate::read::Format;
use crate::{Error, Result};

/// The folder in which one save writes.
pub(super) struct Temporary {
    parent: Folder,
    /// The name that it will get.
    target: String,
    id: SaveId,
    /// Found once: a later look can fail to identify the host, and would give another name.
    owner: Owner,
    replace: Replace,
    /// Whether another folder had its place when it began.
    is_hidden: bool,
}

impl Temporary {
    /// Chooses the name, and creates nothing.
    pub fn new(parent: Folder, target: &str, replace: Replace, notes: &StepFields) -> Result<Self> {
        // This save may need the disk space that killed saves still hold.
        let cleaned = clean(&parent, |name| name == target);
        let owner = owner::this_process();
        let is_hidden = exists(&parent, target);
        let this = Self { parent, target: target.into(), id: new_id()?, owner, replace, is_hidden };
        match this.parent.child(target).list() {
            // A checkpoint that a killed save moved aside may still have to come back.
            Err(error) if error.kind() == ErrorKind::NotFound => match cleaned {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(this),
                cleaned => cleaned.map(|_| this),
            },
            Err(error)
                if error.kind() == ErrorKind::NotADirectory && exists(&this.parent, target) =>
            {
                Err(this.taken("is a file, and a checkpoint is a folder"))
            }
            Ok(_) if replace == Replace::Nothing => Err(this.taken("already exists")),
            listed => {
                listed?;
                replace.admit(&this.parent.child(target), notes).map(|_| this)
            }
        }
    }

    /// Creates the folder. If what it replaces is private, so is the folder, from the start.
    pub fn create(&self) -> Result<()> {
        let folder = self.folder();
        let old = self.parent.child(&self.target);
        for name in ["", STEP_METADATA, ROOT] {
            folder.restrict_like(&old, name)?;
        }
        folder.create().map(drop)
    }

    pub fn name(&self) -> String {
        let draft = TemporaryName::Draft(self.id, self.owner);
        if self.is_hidden { draft.hidden(&self.target) } else { draft.of(&self.target) }
    }

    pub fn folder(&self) -> Folder {
        self.parent.child(&self.name())
    }

    /// Gives the folder its name, durably, and then removes what it replaces.
    pub fn commit(&self) -> Result<()> {
        let parent = &self.parent;
        let name = self.name();
        let old = match parent.commit_folder(&name, &self.target) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            Err(_) if self.replace == Replace::Nothing => {
                return Err(self.taken("was committed by another save first"));
            }
            Err(_) => Some(self.swap_in()?),
            Ok(()) => None,
        };
        parent.sync()?;
        // The checkpoint is safe. What cannot be removed now goes with a later save.
        let remove = if self.replace.spares_users_files() { discard_replaced } else { discard };
        old.into_iter().for_each(|old| best_effort(remove(parent, &old)));
        Ok(())
    }

    /// Returns the name that the old checkpoint has afterwards.
    fn swap_in(&self) -> Result<String> {
        let Self { parent, target, .. } = self;
        let name = self.name();
        self.replace.check(&parent.child(target))?;
        match parent.exchange(&name, target) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            exchanged => return exchanged.map(|()| name),
        }
        let aside = TemporaryName::Replaced(self.id, self.owner).of(target);
        let moved = parent.rename(target, parent, &aside);
        let moved = moved.and_then(|()| parent.commit_folder(&name, target));
        if moved.is_err() {
            best_effort(put_back(parent, &aside, target));
        }
        moved.map(|()| aside)
    }

    pub fn discard(&self) {
        best_effort(discard(&self.parent, &self.name()));
    }

    fn taken(&self, why: &str) -> Error {
        let parent = self.parent.to_string();
        let parent = parent.trim_end_matches('/');
        Error::already_exists(format!("{parent}/{} {why}", printable(&self.target)))
    }
}

/// Clears up after the saves into `run` that have died. Returns the names of what they had left.
pub fn clean_orbax_run(run: &Folder) -> Result<Vec<String>> {
    clean(run, |_| true)
}

/// The files that [`clean_orbax_run`] would remove, with their sizes.
pub(crate) fn abandoned_files(run: &Folder) -> Result<Vec<(String, u64)>> {
    let mut files = Vec::new();
    for (name, fate) in abandoned(run, |_| true)? {
        if !matches!(fate, Fate::PutBack(_)) {
            let inside = run.child(&name).walk()?.files.into_iter();
            files.extend(inside.map(|file| (format!("{name}/{}", file.name), file.size)));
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
fn abandoned(parent: &Folder, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<(String, Fate)>> {
    let fate = |name: &str| match TemporaryName::parse(name)? {
        (target, _) if !is_wanted(target) => None,
        (_, TemporaryName::Discarded(_)) => Some(Fate::Remove),
        (_, TemporaryName::Draft(_, owner)) => {
            is_dead(owner, parent, name).then_some(Fate::Discard)
        }
        (target, TemporaryName::Replaced(..)) => fate_of_replaced(parent, target),
        _ => None,
    };
    let with_fate = |name: String| fate(&name).map(|fate| (name, fate));
    Ok(parent.names()?.into_iter().filter_map(with_fate).collect())
}

/// A checkpoint that was moved aside goes only once another has its place. It stays where it is if
/// a program has put other files there since.
fn fate_of_replaced(parent: &Folder, target: &str) -> Option<Fate> {
    let found = parent.child(target).names().unwrap_or_default();
    if found.iter().any(|name| name == STEP_METADATA || name == ROOT) {
        return Some(Fate::Discard);
    }
    found.is_empty().then(|| Fate::PutBack(target.into()))
}

fn clean(parent: &Folder, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<String>> {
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

fn is_dead(owner: Owner, parent: &Folder, name: &str) -> bool {
    let folder = parent.child(name);
    let all_are_silent = |inside: Vec<String>| {
        let is_marker =
            |name: &&String| matches!(FileName::parse(name), Some(FileName::Pending { .. }));
        inside.iter().filter(is_marker).all(|marker| owner::is_silent(&folder, marker))
    };
    owner::has_ended(owner)
        || (owner::is_silent(parent, name) && folder.names().is_ok_and(all_are_silent))
}

/// Puts back a checkpoint that was moved `aside`, unless its place is taken. That is safe even
/// while its save is running, which then fails.
fn put_back(parent: &Folder, aside: &str, target: &str) -> Result<()> {
    // A program that restarts often begins by creating the folder. This removes only an empty one.
    let _ = parent.child(target).remove_empty();
    match parent.rename(aside, parent, target) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        moved => {
            if_there(moved)?;
            parent.sync()
        }
    }
}

/// As [`discard`], for a folder that may be one which a save has replaced. Users' files in it
/// first move to the new checkpoint.
fn discard_replaced(parent: &Folder, name: &str) -> Result<()> {
    let Some((target, _)) = TemporaryName::parse(name) else { return Ok(()) };
    let (old, new) = (parent.child(name), parent.child(target));
    let inside = old.listing("")?.unwrap_or_default();
    // What a link leads to stays as it is, and a folder that is still claimed was never in place.
    let is_link = parent.is_link(name);
    if !is_link && !inside.has(&flag(Format::Orbax)) && exists(parent, target) {
        for entry in users_entries(&old, &inside)? {
            if exists(&new, &entry) {
                return Err(io::Error::from(ErrorKind::AlreadyExists)).during("move", &old, &entry);
            }
            old.rename(&entry, &new, &entry)?;
            new.sync()?;
        }
    }
    discard(parent, name)
}

/// Removes a folder that is named as this module's are, if it is there.
pub(super) fn discard(parent: &Folder, name: &str) -> Result<()> {
    let Some((target, _)) = TemporaryName::parse(name) else { return Ok(()) };
    let doomed = TemporaryName::Discarded(new_id()?).hidden(target);
    match if_there(parent.rename(name, parent, &doomed))? {
        Some(()) => remove(parent, &doomed),
        None => Ok(()),
    }
}

fn remove(parent: &Folder, name: &str) -> Result<()> {
    // Until this sync a power cut could give the folder its name as a checkpoint back.
    parent.sync()?;
    parent.remove_tree(name)
}

fn exists(parent: &Folder, name: &str) -> bool {
    parent.modified(name).is_ok()
}

fn new_id() -> Result<SaveId> {
    Ok(SaveId(Hash(owner::random()?)))
}
