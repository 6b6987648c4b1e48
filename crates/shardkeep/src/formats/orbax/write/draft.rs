//! A checkpoint that is being written, and its commit.
//!
//! The folder is claimed. Its first file is step metadata which says that the save has not ended,
//! and its last are Orbax's marker and the metadata with a commit time. In a bucket that marker is
//! the commit. On a file system the folder is a [`Temporary`], which is then renamed.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use shardkeep_format::native::{FileName, ROOT};
use shardkeep_format::ocdbt::MANIFEST;
use shardkeep_format::orbax::encode::StepFields;
use shardkeep_format::orbax::{
    ARRAY_METADATA, COMMIT_MARKER, SHARDINGS, STEP_METADATA, STRINGS, StepMetadata, TREE_METADATA,
};
use shardkeep_store::{Stop, Store};

use super::files::walk;
use super::temporary::Temporary;
use crate::commit::claim::{Claim, flag};
use crate::commit::debris::best_effort;
use crate::commit::owner;
use crate::error::{During, place};
use crate::formats::conversion::file::NewFile;
use crate::formats::leftovers;
use crate::formats::ocdbt::write::DATA;
use crate::read::Format;
use crate::runtime::{Files, Location, Monitor, names};
use crate::{Error, Result};

pub(super) const COMMIT_TEXT: &[u8] = b"Committed by Shardkeep\n";

/// Where a save writes, and so how it commits.
#[derive(Clone)]
pub enum Placement {
    /// Beside the folder of this name, on a file system.
    Beside(Arc<dyn Store>, String),
    /// In the folder itself, in a bucket.
    InPlace(Arc<dyn Store>),
    /// In a folder that another save will commit.
    Within(Arc<dyn Store>),
}

impl Placement {
    /// For a checkpoint at `location`.
    pub fn of(location: &Location) -> Result<Self> {
        match (location.local(), location.split()) {
            (None, _) => location.store().map(Self::InPlace),
            (Some(_), Some((parent, name))) => Ok(Self::Beside(parent.store()?, name)),
            (Some(_), None) => Err(Error::Mismatch(format!(
                "{location} cannot be a checkpoint: its last part must be a name, in UTF-8"
            ))),
        }
    }
}

/// The primary holds it, and ends it with [`commit`](Self::commit) or [`abort`](Self::abort).
pub(super) struct Draft {
    folder: Arc<dyn Store>,
    claim: Claim,
    temporary: Option<Temporary>,
    notes: StepFields,
    began: u128,
    /// In a bucket, the files of the checkpoint that this one replaces.
    old: HashSet<String>,
    /// Whether the folder says that a save is under way, and so is no checkpoint.
    is_open: bool,
}

impl Draft {
    /// `None` for a folder that another save commits. With `force`, what is there is replaced.
    pub fn begin(placement: &Placement, notes: StepFields, force: bool) -> Result<Option<Self>> {
        let draft = match placement {
            Placement::Within(_) => return Ok(None),
            Placement::InPlace(folder) => {
                take_over(&**folder, force)?;
                Self::in_folder(Arc::clone(folder), notes, |folder, _| old_files(folder, force))?
            }
            Placement::Beside(parent, name) => {
                let temporary = Temporary::new(Arc::clone(parent), name, force)?;
                let draft = Self::in_folder(temporary.folder(), notes, |_, _| Ok(HashSet::new()));
                let draft = draft.inspect_err(|_| temporary.discard())?;
                Self { temporary: Some(temporary), ..draft }
            }
        };
        Ok(Some(draft))
    }

    /// `admit` gets the visible names in the folder, and returns the files to replace.
    pub fn in_folder(
        folder: Arc<dyn Store>,
        notes: StepFields,
        admit: impl FnOnce(&Arc<dyn Store>, Vec<String>) -> Result<HashSet<String>>,
    ) -> Result<Self> {
        let (claim, old) = Claim::begin(Arc::clone(&folder), Format::Orbax, leftovers, admit)?;
        let mut draft =
            Self { folder, claim, temporary: None, notes, began: now(), old, is_open: false };
        if draft.old.is_empty()
            && let Err(error) = draft.open()
        {
            draft.abort();
            return Err(error);
        }
        Ok(draft)
    }

    pub fn folder(&self) -> &Arc<dyn Store> {
        &self.folder
    }

    /// The folder's name, if that is temporary.
    pub fn temporary_name(&self) -> Option<String> {
        self.temporary.as_ref().map(Temporary::name)
    }

    /// The file that is in the folder for as long as this may still commit.
    pub fn marker(&self) -> &str {
        self.claim.marker()
    }

    /// Makes way for files with fixed names. Data files need no such way, so in a bucket an old
    /// checkpoint stays whole while they are written, and ends only here.
    pub fn open(&mut self) -> Result<()> {
        if self.is_open {
            return self.claim.sync();
        }
        let (folder, replaces) = (&*self.folder, !self.old.is_empty());
        if replaces {
            self.claim.sync()?;
            self.claim.remove(COMMIT_MARKER)?;
        }
        NewFile::publish(folder, STEP_METADATA, &self.notes.encode(self.began, None), replaces)?;
        self.is_open = true;
        // Readers would take what is left of a checkpoint in our own format for a damaged one.
        remove(folder, self.old.take(ROOT))?;
        let named: Vec<_> = self.old.extract_if(|name| !is_data_file(name)).collect();
        remove(folder, named.into_iter().filter(|name| name != STEP_METADATA))?;
        self.claim.sync()
    }

    /// After [`open`](Self::open): removes all old files of an item whose new ones may have any name.
    pub fn clear(&mut self, item: &str) -> Result<()> {
        let prefix = if item.is_empty() { String::new() } else { format!("{item}/") };
        remove(&*self.folder, self.old.extract_if(|name| name.starts_with(&prefix)))
    }

    /// Commits the files, which are all durable, and returns their bytes. A failure aborts.
    pub fn commit(mut self, monitor: &Monitor) -> Result<u64> {
        let stored = match self.seal(monitor) {
            Ok(stored) => stored,
            Err(error) => {
                self.abort();
                return Err(error);
            }
        };
        best_effort(remove(&*self.folder, self.old));
        self.claim.end();
        if let Some(temporary) = self.temporary {
            let synced = self.folder.sync_folder().during("sync", &*self.folder, "");
            synced.and_then(|()| temporary.commit()).inspect_err(|_| temporary.discard())?;
        }
        Ok(stored)
    }

    fn seal(&mut self, monitor: &Monitor) -> Result<u64> {
        let is_counted =
            |name: &String| is_content(name) && name != STEP_METADATA && !self.old.contains(name);
        let files = walk(&self.folder)?.into_iter().filter(|(name, _)| is_counted(name));
        let mut stored = files.map(|(_, size)| size).sum();
        self.open()?;
        monitor.check()?;
        let folder = &*self.folder;
        stored += NewFile::publish(folder, COMMIT_MARKER, COMMIT_TEXT, false)?;
        self.claim.sync()?;
        let step = self.notes.encode(self.began, Some(now()));
        stored += NewFile::publish(folder, STEP_METADATA, &step, true)?;
        self.claim.sync().map(|()| stored)
    }

    /// Removes what was written, as far as the storage lets it.
    pub fn abort(self) {
        if !self.is_open && !self.old.is_empty() {
            best_effort(Stop::briefly(|| {
                let found = walk(&self.folder)?.into_iter().map(|(name, _)| name);
                self.claim.sync()?;
                let is_new = |name: &String| is_data_file(name) && !self.old.contains(name);
                remove(&*self.folder, found.filter(is_new))
            }));
        }
        self.claim.end();
        self.temporary.inspect(Temporary::discard);
    }
}

pub(super) fn now() -> u128 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |age| age.as_nanos())
}

fn remove(folder: &dyn Store, files: impl IntoIterator<Item = String>) -> Result<()> {
    let files = Vec::from_iter(files);
    if files.is_empty() { Ok(()) } else { folder.remove_all(&files).during("clear", folder, "") }
}

/// Whether a file is part of a checkpoint, and not of the claim on its folder.
fn is_content(name: &str) -> bool {
    name != flag(Format::Orbax) && !matches!(FileName::parse(name), Some(FileName::Pending { .. }))
}

/// Whether a file is one of a database's, which have random names.
fn is_data_file(name: &str) -> bool {
    let mut parts = name.rsplit('/');
    let is_random = |file: &str| file.len() == 32 && file.bytes().all(|c| c.is_ascii_hexdigit());
    parts.next().is_some_and(is_random) && parts.next() == Some(DATA)
}

/// A job that restarts on other hosts saves the same step again, and cannot wait an hour to learn
/// that its earlier save has died. So in a bucket the later save wins, and the earlier one cannot
/// commit, unless that is running on this host.
fn take_over(folder: &dyn Store, force: bool) -> Result<()> {
    let found = names(folder)?;
    let has = |name: &str| found.iter().any(|other| other == name);
    if !has(&flag(Format::Orbax)) || (has(COMMIT_MARKER) && !force) {
        return Ok(());
    }
    for name in &found {
        if let Some(FileName::Pending { owner, .. }) = FileName::parse(name)
            && (owner.host == 0 || owner.host != owner::this_process().host)
        {
            folder.revoke(name, ROOT).during("remove", folder, name)?;
        }
    }
    Ok(())
}

/// What is in a bucket's folder. Data files alone are what a failed save's last requests left.
fn old_files(folder: &Arc<dyn Store>, force: bool) -> Result<HashSet<String>> {
    let taken = || Error::AlreadyExists(format!("{} already exists", place(&**folder)));
    if !force && names(&**folder)?.iter().any(|name| name == COMMIT_MARKER) {
        return Err(taken());
    }
    let files = walk(folder)?.into_iter().map(|(name, _)| name);
    let files: HashSet<_> = files.filter(|name| is_content(name)).collect();
    if force || files.iter().all(|name| is_data_file(name)) { Ok(files) } else { Err(taken()) }
}

/// The files of a draft that began and did not commit, latest first. Folders end in `/`.
pub(crate) fn uncommitted(folder: &Arc<dyn Store>, present: &[String]) -> Result<Vec<String>> {
    let step = Files { store: folder.clone() }.read(STEP_METADATA)?;
    let step = step.and_then(|bytes| StepMetadata::decode(&bytes).ok());
    if !step.is_some_and(|step| step.is_open) || present.iter().any(|name| name == COMMIT_MARKER) {
        return Ok(Vec::new());
    }
    if !folder.capabilities().has_high_latency {
        return tree_files(&**folder);
    }
    let mut files: Vec<_> = walk(folder)?.into_iter().map(|(name, _)| name).collect();
    files.retain(|name| is_content(name));
    files.sort_by_key(|name| name == STEP_METADATA);
    Ok(files)
}

/// The same for a conversion on a file system, where the folder is one tree.
fn tree_files(folder: &dyn Store) -> Result<Vec<String>> {
    let (present, mut found) = (names(folder)?, Vec::new());
    let all = [TREE_METADATA, ARRAY_METADATA, SHARDINGS, STRINGS, MANIFEST, DATA, STEP_METADATA];
    // A local store writes the manifest under such a name first.
    let lock = format!("{MANIFEST}.__lock");
    found.extend(present.iter().filter(|name| name.starts_with(&lock)).cloned());
    for name in all.into_iter().filter(|name| present.iter().any(|other| other == name)) {
        if ![ARRAY_METADATA, DATA].contains(&name) {
            found.push(name.to_owned());
            continue;
        }
        // What a link leads to is not ours.
        if folder.local_path(name).is_none_or(|path| !path.is_symlink()) {
            let inner = names(&*folder.child(name))?.into_iter().chain([String::new()]);
            found.extend(inner.map(|file| format!("{name}/{file}")));
        }
    }
    Ok(found)
}
