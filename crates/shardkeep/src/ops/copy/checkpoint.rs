//! Copies checkpoints on request: it verifies them, resumes, and replaces nothing.
//!
//! Until a copy is whole, readers take it for an unfinished save.
//!
//! | The checkpoint | Is copied | And appears when |
//! |---|---|---|
//! | In our format | Under a save's marker | The marker turns into the root |
//! | Any other folder, to a file system | Under a temporary name | It is renamed |
//! | Any other folder, to a bucket | Beside the file [`COPYING`] | Orbax's marker arrives, or that file goes |

use std::collections::HashSet;
use std::fs::File;
use std::io::ErrorKind;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use shardkeep_format::native::{FileName, ROOT, SaveId, SideFile, Summary};
use shardkeep_format::orbax::{BACKUP, COMMIT_MARKER, COPYING, STEP_METADATA};
use shardkeep_format::printable;
use shardkeep_store::{IfExists, Stop, is_partial};

use super::shared::{PackKey, SharedPacks};
use crate::commit::hold::Hold;
use crate::commit::metrics::copy_added_metrics;
use crate::commit::{HEARTBEAT, owner};
use crate::error::if_there;
use crate::folder::{Folder, Inventory, ListedFile, TemporaryName, Transfer};
use crate::read::{Format, Reading, Source};
use crate::run::{NamedFolder, hold_step};
use crate::runtime::{Budget, Location, Monitor, map_in_parallel};
use crate::{Error, Result};

/// What the copy of one checkpoint did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Copied {
    /// Whether the target had all of it already.
    pub was_there: bool,
    /// Bytes that were sent, and not found at the target or shared with another step there.
    pub written_bytes: u64,
}

/// Copies one checkpoint after another. Those that share packs share them at the target too.
pub struct Copier<'a> {
    monitor: &'a Monitor,
    packs: SharedPacks,
    /// For the current checkpoint.
    written: AtomicU64,
    only: Option<&'a [String]>,
}

impl<'a> Copier<'a> {
    pub fn new(monitor: &'a Monitor) -> Self {
        Self { monitor, packs: SharedPacks::default(), written: AtomicU64::new(0), only: None }
    }

    /// Copies only these files of a folder, through any links, as the Hub's cache has them.
    pub fn of_files(monitor: &'a Monitor, files: &'a [String]) -> Self {
        Self { only: Some(files), ..Self::new(monitor) }
    }

    fn list(&self, folder: &Folder) -> Result<Inventory> {
        let Some(names) = self.only else { return Inventory::list(folder) };
        let mut inventory = Inventory::default();
        for name in names {
            let size = folder.open(name)?.size();
            inventory.files.push(ListedFile {
                name: name.clone(),
                size,
                modified: 0,
                identity: None,
            });
            inventory
                .folders
                .extend(name.match_indices('/').map(|(end, _)| name[..end].to_owned()));
        }
        inventory.files.sort_by_key(ListedFile::rank);
        inventory.folders.sort();
        inventory.folders.dedup();
        Ok(inventory)
    }

    /// Copies the checkpoint at `source`, which is a folder or a file of any format, to `target`.
    pub fn copy(&self, source: &Location, target: &NamedFolder) -> Result<Copied> {
        // A step may be a link to another run's.
        let path = source.local().filter(|_| self.only.is_none());
        let source = &match path.and_then(|path| path.canonicalize().ok()) {
            Some(path) => Location::new(path, &Vec::new())?,
            None => source.clone(),
        };
        let hold = hold(source)?;
        self.written.store(0, Relaxed);
        let was_there = self.monitor.watching(|| self.verify_and_copy(source, target));
        hold.into_iter().for_each(Hold::release);
        Ok(Copied { was_there: was_there?, written_bytes: self.written.load(Relaxed) })
    }

    /// Creates the folder of a run's copy, which is as private as the run's own.
    pub fn create_run(&self, from: &Folder, to: &Folder) -> Result<()> {
        create_like(&[from], to)
    }

    /// Copies files that are no checkpoint, such as the metadata of a run of Orbax's.
    pub fn copy_plain(&self, from: &Folder, to: &Folder) -> Result<()> {
        let files = Inventory::list(from)?;
        let missing = self.missing(from, to, &files)?;
        self.write(from, to, &files, &missing)
    }

    /// Returns whether the target had it already.
    fn verify_and_copy(&self, location: &Location, target: &NamedFolder) -> Result<bool> {
        // The copy lacks the same chunks, so whoever loads it is still asked about them.
        let source = Source::open(location)?.filling_absent_chunks();
        let from = location.folder()?;
        let inside = from.names()?;
        if inside.iter().any(|name| name == BACKUP) {
            return Err(Error::mismatch(format!(
                "{location} is being replaced. Copy it once that save has ended, or if the save was \
                 killed, once `shardkeep clean` has run."
            )));
        }
        let is_unchanged = || {
            if Source::open(location)?.contents().identity == source.contents().identity {
                return Ok(());
            }
            Err(Error::not_found(format!("{location} was replaced while it was being copied")))
        };
        source.verify(&Reading::new(Budget::new(None)?, self.monitor))?;
        if inside.is_empty() {
            let file = NamedFolder::at(location)?;
            ensure_stands_alone(&file, source.contents().format)?;
            self.copy_single_file(&file, target)
        } else if inside.iter().any(|name| name == ROOT) {
            self.copy_native(&from, &target.store(), is_unchanged)
        } else {
            self.copy_foreign(&from, target, is_unchanged)
        }
    }

    fn copy_single_file(&self, source: &NamedFolder, target: &NamedFolder) -> Result<bool> {
        let (from, to) = (&source.parent, &target.parent);
        if !target.store().names()?.is_empty() || to.modified(&target.name).is_ok() {
            let is_file = target.parent.open_if_there(&target.name)?.is_some();
            let transfer = Transfer { from, to, monitor: self.monitor };
            let is_same = is_file && transfer.has_arrived(&source.name, &target.name)?;
            return if is_same { Ok(true) } else { Err(differs(to, &target.name)) };
        }
        to.create()?;
        let size = from.open(&source.name)?.size();
        self.send(from, to, (&source.name, &target.name), size)?;
        to.sync().map(|()| false)
    }

    fn copy_native(
        &self,
        from: &Folder,
        to: &Folder,
        is_unchanged: impl Fn() -> Result<()>,
    ) -> Result<bool> {
        let root = from.read(ROOT)?.ok_or_else(|| from.missing(ROOT))?;
        let id = Summary::decode(&root).map_err(|error| from.undecodable(ROOT, error))?.id;
        let listed = self.list(from)?;
        let is_metrics = |file: &&ListedFile| {
            SideFile::parse(&file.name).is_some_and(|it| it.id == id && it.sequence().is_some())
        };
        let mut metrics = Inventory::default();
        metrics.files.extend(listed.files.iter().filter(is_metrics).cloned());
        let mut files = listed.without_debris(from)?;
        let present = to.names()?;
        let is_own = |name: &String| {
            let of_save = FileName::parse(name).map(FileName::id);
            of_save.or(SideFile::parse(name).map(|file| file.id)) == Some(id)
        };
        let was_there = present.iter().any(|name| name == ROOT);
        if !was_there {
            ensure_only(to, &files, present.iter().filter(|name| !is_own(name)))?;
        }
        let missing = self.missing(from, to, &files)?;
        if was_there {
            self.write(from, to, &files, &missing)?;
            return copy_added_metrics(from, to).map(|()| missing.is_empty());
        }
        create_like(&[from], to)?;
        to.restrict_like(from, ROOT)?;
        let marker = take_over_marker(to, id, &present)?;
        let _heartbeat = owner::heartbeat(to.clone(), marker.clone(), HEARTBEAT)?;
        // Added metrics come before the root, or retention could judge the step without them.
        files.files.retain(|file| file.name != ROOT);
        self.write(from, to, &files, &missing)?;
        self.write(from, to, &metrics, &self.missing(from, to, &metrics)?)?;
        is_unchanged()?;
        commit(to, &marker, &root)?;
        self.written.fetch_add(root.len() as u64, Relaxed);
        keep_time(from, to, (ROOT, ROOT));
        to.sync().map(|()| false)
    }

    fn copy_foreign(
        &self,
        from: &Folder,
        target: &NamedFolder,
        is_unchanged: impl Fn() -> Result<()>,
    ) -> Result<bool> {
        let mut files = self.list(from)?.without_holds();
        let unfinished = TemporaryName::Copy.of(&target.name);
        let parent = &target.parent;
        let placed = target.store();
        let present = placed.names()?;
        let is_in_place = !parent.can_rename();
        let is_resumed = is_in_place && present.iter().any(|name| name == COPYING);
        if !is_resumed && !Inventory::list(&placed)?.files.is_empty() {
            return match self.missing(from, &placed, &files)?.first() {
                None => Ok(true),
                Some(name) => Err(Error::already_exists(format!(
                    "{placed} exists, and lacks {}. Choose another target, or remove that one.",
                    printable(name)
                ))),
            };
        }
        let to = if is_in_place { placed.clone() } else { parent.child(&unfinished) };
        // An earlier attempt may have been to copy another checkpoint.
        let earlier = Inventory::list(&to)?.files.into_iter().map(|file| file.name);
        let earlier: Vec<_> = earlier.filter(|name| name != COPYING).collect();
        let (partial, earlier): (Vec<_>, Vec<_>) =
            earlier.into_iter().partition(|name| name.rsplit('/').next().is_some_and(is_partial));
        ensure_only(&to, &files, earlier.iter())?;
        let missing = self.missing(from, &to, &files)?;
        to.remove_all(&partial)?;
        // An empty folder that the user has made for the copy may be private too.
        create_like(&[from, &placed], &to)?;
        if is_in_place && !is_resumed {
            to.put(COPYING, &[])?;
        }
        let marker = files.files.pop_if(|file| file.name == COMMIT_MARKER);
        self.write(from, &to, &files, &missing)?;
        is_unchanged()?;
        let last = Inventory { files: Vec::from_iter(marker), folders: Vec::new() };
        self.write(from, &to, &last, &missing)?;
        if is_in_place {
            return to.remove(COPYING).map(|()| false);
        }
        // Old versions of Orbax date a step by its folder.
        keep_time(from, &to, ("", ""));
        // This removes only an empty folder.
        let _ = placed.remove_empty();
        parent.commit_folder(&unfinished, &target.name)?;
        parent.sync().map(|()| false)
    }

    /// The names of the `files` that the target lacks. Fails if it has one with other bytes.
    fn missing(&self, from: &Folder, to: &Folder, files: &Inventory) -> Result<Vec<String>> {
        let transfer = Transfer { from, to, monitor: self.monitor };
        let missing = map_in_parallel(&files.files, transfer.threads(), |file| {
            let name = &file.name;
            if if_there(to.open(name))?.is_none() {
                return Ok(Some(name.clone()));
            }
            if !transfer.has_arrived(name, name)? {
                return Err(differs(to, name));
            }
            PackKey::of(from, file)?.inspect(|&key| self.packs.add(key, to, name));
            Ok(None)
        })?;
        let mut missing: Vec<_> = missing.into_iter().flatten().collect();
        missing.sort();
        Ok(missing)
    }

    /// Writes those of `files` that are `missing`, which is sorted.
    fn write(
        &self,
        from: &Folder,
        to: &Folder,
        files: &Inventory,
        missing: &[String],
    ) -> Result<()> {
        let transfer = Transfer { from, to, monitor: self.monitor };
        files.write_in_order(to, transfer.threads(), |file @ ListedFile { name, size, .. }| {
            if missing.binary_search(name).is_err() {
                return Ok(());
            }
            let Some(key) = PackKey::of(from, file)? else {
                return self.send(from, to, (name, name), *size);
            };
            if !self.packs.link(key, &transfer, name)? {
                self.send(from, to, (name, name), *size)?;
            }
            self.packs.add(key, to, name);
            Ok(())
        })
    }

    /// Copies one file, as private and as old as it is.
    fn send(&self, from: &Folder, to: &Folder, names: (&str, &str), size: u64) -> Result<()> {
        let (source, target) = names;
        // A handle of its own, since what is set for this file must not hold for the others.
        let folder = if to.local_path("").is_some() { Some(to.child("")) } else { None };
        let to = folder.as_ref().unwrap_or(to);
        to.restrict_like(from, source)?;
        self.monitor.expect(size);
        Transfer { from, to, monitor: self.monitor }.copy_file(source, target, IfExists::Fail)?;
        self.written.fetch_add(size, Relaxed);
        keep_time(from, to, names);
        Ok(())
    }
}

/// Makes retention spare a step of a live run. A source that is read-only has to do without.
fn hold(source: &Location) -> Result<Option<Hold>> {
    // Without one of these, a step is dated by its folder, and a hold would change that date.
    let records_its_time = |name: &String| name == ROOT || name == STEP_METADATA;
    if !source.folder()?.names()?.iter().any(records_its_time) {
        return Ok(None);
    }
    Ok(hold_step(source).ok().flatten())
}

/// Fails if a file opens as a checkpoint only together with others beside it.
fn ensure_stands_alone(file: &NamedFolder, format: Format) -> Result<()> {
    let is_index = file.name.ends_with(".json");
    if !is_index && format != Format::T5x {
        return Ok(());
    }
    Err(Error::mismatch(format!(
        "{} needs other files beside it. Copy its folder, {}.",
        printable(&file.name),
        file.parent
    )))
}

/// Creates the folder `to`, as private as each of the `models`.
fn create_like(models: &[&Folder], to: &Folder) -> Result<()> {
    if to.local_path("").is_none() {
        return Ok(());
    }
    // A handle of its own, since each file is to be as private as its own original.
    let folder = to.child("");
    for &model in models {
        folder.restrict_like(model, "")?;
    }
    folder.create().map(drop)
}

/// Puts this process's marker for save `id` in place of those of earlier attempts, whose files stay.
fn take_over_marker(to: &Folder, id: SaveId, present: &[String]) -> Result<String> {
    let marker = FileName::Pending { id, owner: owner::this_process() }.to_string();
    if !present.contains(&marker) {
        to.create_marker(&marker)?;
    }
    for name in present.iter().filter(|name| **name != marker) {
        match FileName::parse(name) {
            Some(FileName::Pending { .. }) => {
                to.revoke(name, ROOT)?;
            }
            Some(FileName::Discarded { .. }) => to.remove(name)?,
            _ if is_partial(name) => to.remove(name)?,
            _ => {}
        }
    }
    to.sync().map(|()| marker)
}

/// Turns the marker into the root. After a failure the files stay for the next attempt.
fn commit(to: &Folder, marker: &str, root: &[u8]) -> Result<()> {
    let published = to.publish(marker, ROOT, root, IfExists::Fail);
    let was_taken_over =
        |error: &Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists);
    if published.as_ref().is_err_and(|error| !was_taken_over(error)) && to.modified(ROOT).is_err() {
        // A bucket has dropped the marker, and without one the files would pass for a damaged step.
        let _ = Stop::briefly(|| to.create_marker(marker));
    }
    published
}

/// Fails if one of the `present` names in the target is no part of the copy.
fn ensure_only<'a>(
    to: &Folder,
    files: &Inventory,
    mut present: impl Iterator<Item = &'a String>,
) -> Result<()> {
    let wanted = files.files.iter().map(|file| &file.name).chain(&files.folders);
    let wanted: HashSet<_> = wanted.collect();
    let is_other =
        |name: &&String| !name.is_empty() && !name.starts_with('.') && !wanted.contains(name);
    present.find(is_other).map_or(Ok(()), |name| {
        Err(Error::already_exists(format!(
            "{to} holds other files, such as {}. Choose another target, or remove that one.",
            printable(name)
        )))
    })
}

fn differs(to: &Folder, name: &str) -> Error {
    Error::already_exists(format!(
        "{to}/{} differs from its source, and is not replaced. Choose another target, or remove that \
         one.",
        printable(name)
    ))
}

/// Gives a copy on a file system the time of its source, where the storage allows that. Formats
/// that record no time of their own are dated by it.
fn keep_time(from: &Folder, to: &Folder, (source, target): (&str, &str)) {
    if let Some(path) = to.local_path(target)
        && let Ok(time) = from.modified(source)
    {
        let _ = File::open(path).and_then(|file| file.set_modified(time));
    }
}
