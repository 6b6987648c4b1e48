//! A checkpoint that is being written, and its commit.
//!
//! The folder is claimed. Its first file is step metadata which says that the save has not ended,
//! and its last are Orbax's marker and the metadata with a commit time. In a bucket that marker is
//! the commit, unless the save replaces a checkpoint: that has a [`backup`] until the new one is
//! whole. On a file system the folder is a [`Temporary`], which is then renamed.

use std::collections::HashSet;
use std::time::{SystemTime, UNIX_EPOCH};

use shardkeep_format::native::{FileName, ROOT};
use shardkeep_format::ocdbt::MANIFEST;
use shardkeep_format::orbax::encode::StepFields;
use shardkeep_format::orbax::{
    ARRAY_METADATA, BACKUP, BackupIndex, COMMIT_MARKER, Checksums, SHARDINGS, STEP_METADATA,
    STRINGS, StepMetadata, TREE_METADATA,
};
use shardkeep_store::{IfExists, Stop};

use super::backup;
use super::content::{Replace, content_of, is_data_file, is_under};
use super::temporary::Temporary;
use crate::commit::claim::{Claim, flag};
use crate::commit::debris::best_effort;
use crate::commit::owner;
use crate::folder::{Folder, Listing};
use crate::formats::leftovers;
use crate::formats::ocdbt::write::DATA;
use crate::formats::orbax::committed::read_index;
use crate::formats::orbax::ownership::users_entries;
use crate::read::Format;
use crate::runtime::{Location, Monitor};
use crate::{Error, Result};

/// Where a save writes, and so how it commits.
#[derive(Clone)]
pub enum Placement {
    /// Beside the folder of this name, on a file system.
    Beside(Folder, String),
    /// In the folder itself, in a bucket.
    InPlace(Folder),
    /// In a folder that another save will commit.
    Within(Folder),
}

impl Placement {
    /// For a checkpoint at `location`.
    pub fn of(location: &Location) -> Result<Self> {
        match (location.local(), location.split()) {
            (None, _) => location.folder().map(Self::InPlace),
            (Some(_), Some((parent, name))) => Ok(Self::Beside(parent.folder()?, name)),
            (Some(_), None) => Err(Error::mismatch(format!(
                "{location} cannot be a checkpoint: its last part must be a name, in UTF-8"
            ))),
        }
    }
}

/// The files that a save finds in a bucket's folder.
#[derive(Default)]
pub(super) struct Found {
    /// Those that it replaces.
    old: HashSet<String>,
    /// Users' files, which stay.
    spared: HashSet<String>,
}

/// The primary holds it, and ends it with [`commit`](Self::commit) or [`abort`](Self::abort).
pub(super) struct Draft {
    folder: Folder,
    claim: Claim,
    temporary: Option<Temporary>,
    notes: StepFields,
    began: u128,
    /// In a bucket, the files of the checkpoint that this one replaces.
    old: HashSet<String>,
    /// In a bucket, users' files that stay beside it.
    spared: HashSet<String>,
    /// The folders of items whose new files may have any name, each with a final `/`.
    unpredictable: Vec<String>,
    /// Whether a backup of the old checkpoint has been begun.
    has_backup: bool,
    /// Whether the folder says that a save is under way, and so is no checkpoint.
    is_open: bool,
}

impl Draft {
    /// `None` for a folder that another save commits.
    pub fn begin(
        placement: &Placement,
        notes: StepFields,
        replace: Replace,
    ) -> Result<Option<Self>> {
        let draft = match placement {
            Placement::Within(_) => return Ok(None),
            Placement::InPlace(folder) => {
                take_over(folder, replace)?;
                let admit = |folder: &_, _| find_files(folder, replace, &notes);
                Self::in_folder(folder.clone(), notes.clone(), admit)?
            }
            Placement::Beside(parent, name) => {
                let temporary = Temporary::new(parent.clone(), name, replace, &notes)?;
                let draft = temporary.create().and_then(|()| {
                    Self::in_folder(temporary.folder(), notes, |_, _| Ok(Found::default()))
                });
                let draft = draft.inspect_err(|_| temporary.discard())?;
                Self { temporary: Some(temporary), ..draft }
            }
        };
        Ok(Some(draft))
    }

    /// `admit` gets the visible names in the folder, and says what becomes of its files.
    pub fn in_folder(
        folder: Folder,
        notes: StepFields,
        admit: impl FnOnce(&Folder, Vec<String>) -> Result<Found>,
    ) -> Result<Self> {
        let (claim, Found { old, spared }) =
            Claim::begin(folder.clone(), Format::Orbax, leftovers, admit)?;
        let mut draft = Self {
            folder,
            claim,
            temporary: None,
            notes,
            began: now(),
            old,
            spared,
            unpredictable: Vec::new(),
            has_backup: false,
            is_open: false,
        };
        if draft.old.is_empty()
            && let Err(error) = draft.open()
        {
            draft.abort();
            return Err(error);
        }
        Ok(draft)
    }

    pub fn folder(&self) -> &Folder {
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

    /// Before [`open`](Self::open): says that the new files of an item may have any name.
    pub fn expect_any_name_in(&mut self, item: &str) {
        self.unpredictable.push(if item.is_empty() { String::new() } else { format!("{item}/") });
    }

    /// Marks the folder as unfinished, and moves old files with fixed names out of the way. Data
    /// files have random names, so they can be written before this, beside an intact old checkpoint.
    pub fn open(&mut self) -> Result<()> {
        if self.is_open {
            return self.claim.sync();
        }
        let folder = &self.folder;
        let if_exists = IfExists::replace_if(!self.old.is_empty());
        let is_in_the_way = |name: &String| {
            let is_random = is_data_file(name) || FileName::parse(name).is_some();
            !is_random || self.unpredictable.iter().any(|item| name.starts_with(item))
        };
        let (named, random): (Vec<_>, Vec<_>) = self.old.iter().cloned().partition(is_in_the_way);
        if !named.is_empty() {
            self.has_backup = true;
            let kept = random.iter().chain(&self.spared).cloned().collect();
            backup::make(&self.claim, named.clone(), kept)?;
            self.claim.sync()?;
            self.folder.remove(COMMIT_MARKER)?;
        }
        let step = self.notes.encode(self.began, None);
        folder.write(STEP_METADATA, &step, if_exists)?;
        self.is_open = true;
        // Readers would take what is left of a checkpoint in our own format for a damaged one.
        folder.remove_all(self.old.take(ROOT))?;
        self.old = random.into_iter().collect();
        folder
            .remove_all(named.into_iter().filter(|name| name != STEP_METADATA && name != ROOT))?;
        self.claim.sync()
    }

    /// Commits the files, which are all durable, and returns their bytes. A failure aborts.
    ///
    /// The `checksums` are those of the folder's own files, if it is itself an item.
    pub fn commit(mut self, checksums: Checksums, monitor: &Monitor) -> Result<u64> {
        let stored = match self.seal(checksums, monitor) {
            Ok(stored) => stored,
            Err(error) => {
                self.abort();
                return Err(error);
            }
        };
        best_effort(self.folder.remove_all(self.old));
        if self.has_backup {
            best_effort(remove_copies(&self.claim));
        }
        self.claim.end();
        if let Some(temporary) = self.temporary {
            let synced = self.folder.sync();
            synced.and_then(|()| temporary.commit()).inspect_err(|_| temporary.discard())?;
        }
        Ok(stored)
    }

    fn seal(&mut self, mut checksums: Checksums, monitor: &Monitor) -> Result<u64> {
        let is_counted = |name: &String| name != STEP_METADATA && self.is_new(name);
        let files = content_of(&self.folder)?.into_iter().filter(|(name, _)| is_counted(name));
        let mut stored = files.map(|(_, size)| size).sum();
        self.open()?;
        monitor.check()?;
        let folder = &self.folder;
        let step = self.notes.encode(self.began, Some(now()));
        checksums.add(STEP_METADATA, &step);
        stored += folder.write(COMMIT_MARKER, &checksums.encode(), IfExists::Fail)?;
        self.claim.sync()?;
        stored += folder.write(STEP_METADATA, &step, IfExists::Replace)?;
        self.claim.sync()?;
        if self.has_backup {
            self.folder.remove(BACKUP)?;
        }
        Ok(stored)
    }

    fn is_new(&self, file: &str) -> bool {
        !self.old.contains(file) && !self.spared.contains(file)
    }

    /// Removes what was written, and puts back what it replaced, as far as the storage lets it.
    pub fn abort(self) {
        // A write that lands late would spoil what is put back. Readers then keep to the backup.
        if self.has_backup && !self.folder.store().has_writes_in_doubt() {
            best_effort(Stop::briefly(|| backup::put_back(&self.folder, || self.claim.sync())));
        }
        if !self.is_open && !self.old.is_empty() {
            best_effort(Stop::briefly(|| {
                let found = content_of(&self.folder)?.into_iter().map(|(name, _)| name);
                self.claim.sync()?;
                let is_new = |name: &String| is_data_file(name) && self.is_new(name);
                self.folder.remove_all(found.filter(is_new))
            }));
        }
        self.claim.end();
        self.temporary.inspect(Temporary::discard);
    }
}

pub(super) fn now() -> u128 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |age| age.as_nanos())
}

fn remove_copies(claim: &Claim) -> Result<()> {
    let copies = format!("{BACKUP}-{}-", claim.id());
    let folder = claim.store();
    folder.remove_all(folder.names()?.into_iter().filter(|name| name.starts_with(&copies)))
}

/// A job that restarts on other hosts saves the same step again, and cannot wait an hour to learn
/// that its earlier save has died. So in a bucket the later save wins, and the earlier one cannot
/// commit, unless that is running on this host.
fn take_over(folder: &Folder, replace: Replace) -> Result<()> {
    let found = folder.names()?;
    let has = |name: &str| found.iter().any(|other| other == name);
    let may_replace = matches!(replace, Replace::Checkpoint | Replace::Everything);
    let is_taken = (has(COMMIT_MARKER) || has(BACKUP)) && !may_replace;
    if is_taken || !(has(&flag(Format::Orbax)) || has(BACKUP)) {
        return Ok(());
    }
    for name in &found {
        if let Some(FileName::Pending { owner, .. }) = FileName::parse(name)
            && (owner.host == 0 || owner.host != owner::this_process().host)
        {
            folder.revoke(name, ROOT)?;
        }
    }
    Ok(())
}

/// What is in a bucket's folder. Data files alone are what a failed save's last requests left.
fn find_files(folder: &Folder, replace: Replace, notes: &StepFields) -> Result<Found> {
    put_back_under_new_claim(folder)?;
    let taken = || Error::already_exists(format!("{folder} already exists"));
    if replace == Replace::Nothing && folder.names()?.iter().any(|name| name == COMMIT_MARKER) {
        return Err(taken());
    }
    let users = replace.admit(folder, notes)?;
    let files = content_of(folder)?.into_iter().map(|(name, _)| name);
    let (spared, old): (_, HashSet<_>) = files.partition(|name| is_under(name, &users));
    if replace == Replace::Nothing && !old.iter().all(|name| is_data_file(name)) {
        return Err(taken());
    }
    Ok(Found { old, spared })
}

/// Undoes a killed replacement, for a caller that has just claimed the folder.
fn put_back_under_new_claim(folder: &Folder) -> Result<()> {
    let is_marker = |name: &String| matches!(FileName::parse(name), Some(FileName::Pending { .. }));
    // Whoever takes the folder over removes the caller's marker, which is now the only one.
    let markers: Vec<_> = folder.names()?.into_iter().filter(is_marker).collect();
    let is_there = |marker: &String| folder.modified(marker).map(drop);
    backup::put_back(folder, || markers.iter().try_for_each(is_there))
}

/// Puts back the checkpoint that a dead save had begun to replace, unless another save is running.
pub(crate) fn undo_replacement(folder: &Folder) -> Result<()> {
    let admit = |folder: &_, _| put_back_under_new_claim(folder);
    match Claim::begin(folder.clone(), Format::Orbax, leftovers, admit) {
        Ok((claim, ())) => claim.end(),
        Err(Error::AlreadyExists(_)) => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

/// The files that [`undo_replacement`] would remove for good. The folder has these `present` names.
pub(crate) fn backup_debris(folder: &Folder, present: &[String]) -> Result<Vec<String>> {
    let mut found: Vec<_> = present.iter().filter(|it| BackupIndex::is_part(it)).cloned().collect();
    if !found.is_empty()
        && let Some(index) = read_index(folder)?
    {
        let copied: HashSet<_> = index.copied.iter().collect();
        let written = backup::written_since(folder, &index)?;
        found.extend(written.into_iter().filter(|name| !copied.contains(name)));
    }
    Ok(found)
}

/// The files of a draft that began and did not commit, latest first. Folders end in `/`.
pub(crate) fn uncommitted(folder: &Folder, present: &[String]) -> Result<Vec<String>> {
    let step = folder.read(STEP_METADATA)?;
    let step = step.and_then(|bytes| StepMetadata::decode(&bytes).ok());
    // Beside a backup, some of the files are the old checkpoint's.
    let has_checkpoint = present.iter().any(|name| name == COMMIT_MARKER || name == BACKUP);
    if has_checkpoint || !step.is_some_and(|step| step.is_open) {
        return Ok(Vec::new());
    }
    if !folder.is_bucket() {
        return tree_files(folder);
    }
    let users = users_entries(folder, &Listing(present.to_vec()))?;
    let mut found: Vec<_> = content_of(folder)?.into_iter().map(|(name, _)| name).collect();
    found.retain(|name| !is_under(name, &users));
    found.sort_by_key(|name| name == STEP_METADATA);
    Ok(found)
}

/// The same for a conversion on a file system, where the folder is one tree.
fn tree_files(folder: &Folder) -> Result<Vec<String>> {
    let present = folder.names()?;
    let mut found = Vec::new();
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
        if !folder.is_link(name) {
            let inner = folder.child(name).names()?.into_iter().chain([String::new()]);
            found.extend(inner.map(|file| format!("{name}/{file}")));
        }
    }
    Ok(found)
}
