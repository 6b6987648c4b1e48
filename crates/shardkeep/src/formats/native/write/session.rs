//! The one driver of a save, for the Rust API, conversions and the Python package.

use std::sync::Arc;
use std::{panic, thread};

use shardkeep_format::Tree;
use shardkeep_format::native::{Notes, Root, SaveId};
use shardkeep_store::IfExists;
use shardkeep_store::sync::Mutex;

use super::feed::{Intake, feed};
use super::part_size::fit_parts_to_job;
use super::pipeline::write_tiles;
use super::{Feed, Plan, ProcessReport, WriteOptions, assemble};
use crate::commit::{Committed, Tombstone, Transaction, sees_marker, take_part};
use crate::folder::Folder;
use crate::formats::native::history::{self, CheckpointKey};
use crate::runtime::Monitor;
use crate::{Error, Result};

/// Up to this many processes, each makes sure that it shares the primary's storage.
const ALWAYS_CHECKED: u32 = 64;

/// What the primary tells the other processes of the transaction that it has begun.
pub struct TransactionName {
    pub id: SaveId,
    /// The file that is in the folder for as long as the save may still commit.
    pub marker: String,
}

/// What a save does about the files that are in its folder already.
#[derive(Clone, Copy, PartialEq)]
pub enum Existing {
    Refuse,
    /// Refuses only a checkpoint, and writes beside all else.
    KeepOtherFiles,
    /// Replaces a checkpoint, and writes beside all else.
    Overwrite,
}

/// One process's part in a save.
///
/// One thread pushes the arrays into the [`Feed`] and then drops it. Meanwhile another calls
/// [`begin`](Self::begin) on the primary, [`write`](Self::write) in every process, and
/// [`commit`](Self::commit) on the primary, or [`abort`](Self::abort) after any failure. Carrying
/// the results between processes is the caller's job. A single process can call [`run`](Self::run).
pub struct SaveSession {
    store: Folder,
    plan: Arc<Plan>,
    notes: Notes,
    stored_tree: Option<Tree<usize>>,
    /// There until `write` or `abort` takes it.
    intake: Mutex<Option<Intake>>,
    /// On the primary, there from `begin` until `commit` or `abort` takes it.
    transaction: Mutex<Option<Transaction>>,
    /// There from `abort_during_writes` on the primary, and from `sees` in the other processes.
    tombstone: Mutex<Option<Tombstone>>,
    /// On the primary, filled when it makes the root.
    nonfinite_names: Mutex<Vec<String>>,
}

impl SaveSession {
    pub fn new(store: Folder, plan: Plan, notes: Notes) -> (Self, Feed) {
        let plan = Arc::new(plan);
        let (feed, intake) = feed(Arc::clone(&plan));
        let session = Self {
            store,
            plan,
            notes,
            stored_tree: None,
            intake: Mutex::new(Some(intake)),
            transaction: Mutex::default(),
            tombstone: Mutex::default(),
            nonfinite_names: Mutex::default(),
        };
        (session, feed)
    }

    /// Stores `tree` in place of the planned one. Its arrays are positions in the same specs.
    pub(crate) fn store_as(&mut self, tree: &Tree<usize>) {
        self.stored_tree = Some(tree.map(&mut |&spec| self.plan.position(spec).unwrap_or(spec)));
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// Puts the save's marker in the folder. An `id` must be random, as the default is.
    pub fn begin(&self, id: Option<SaveId>, existing: Existing) -> Result<TransactionName> {
        let may_hold_files = existing != Existing::Refuse;
        let if_exists = IfExists::replace_if(may_hold_files);
        let mut transaction = Transaction::begin_as(self.store.clone(), if_exists, id)?;
        if existing == Existing::KeepOtherFiles {
            transaction.forbid_overwrite();
        }
        let name =
            TransactionName { id: transaction.id(), marker: transaction.marker().to_owned() };
        *self.transaction.lock() = Some(transaction);
        Ok(name)
    }

    /// Whether this process sees the primary's marker, and so shares its storage.
    pub fn sees(&self, transaction: &TransactionName) -> Result<bool> {
        *self.tombstone.lock() = Tombstone::removable(self.store.clone(), transaction.id);
        Ok(self.is_bystander() || sees_marker(&self.store, &transaction.marker)?)
    }

    /// Whether this process leaves the storage alone. In a large job, the checks of those that have
    /// nothing to write could be most of the requests that an object store gets.
    fn is_bystander(&self) -> bool {
        self.plan.process >= ALWAYS_CHECKED
            && self.store.capabilities().has_high_latency
            && !self.plan.writes()
    }

    /// Writes what is fed until the feed ends, and makes it durable.
    pub fn write(
        &self,
        transaction: &TransactionName,
        options: &WriteOptions<'_>,
    ) -> Result<ProcessReport> {
        let intake = self.intake.lock().take().ok_or_else(|| out_of_order("write"))?;
        let store = &self.store;
        let id = transaction.id;
        let budget = fit_parts_to_job(store, options.budget, self.plan.processes);
        let options = WriteOptions { budget, base: options.base.clone(), ..*options };
        let write = || write_tiles(intake, store, id, &options);
        if self.is_bystander() {
            return write();
        }
        take_part(store, (id, &transaction.marker), self.plan.process, write)
    }

    /// In place of `begin` and `write`: writes this process's share of a local step to `store`.
    pub fn write_share(
        &self,
        store: &Folder,
        id: SaveId,
        options: &WriteOptions<'_>,
    ) -> Result<ProcessReport> {
        let intake = self.intake.lock().take().ok_or_else(|| out_of_order("write"))?;
        let report = write_tiles(intake, store, id, options)?;
        history::forget(&CheckpointKey { location: store.location(), id });
        Ok(report)
    }

    /// The root that the reports of all processes, by rank, add up to.
    pub fn root(&self, id: SaveId, reports: &[ProcessReport]) -> Result<Root> {
        let mut root = assemble(&self.plan, id, self.notes.clone(), reports)?;
        if let Some(tree) = &self.stored_tree {
            root.manifest.tree = tree.clone();
        }
        *self.nonfinite_names.lock() = root.notes.nonfinite_names().unwrap_or_default();
        Ok(root)
    }

    /// On the primary, once it has made the root: the leaves that have NaNs or infinities.
    pub fn nonfinite_names(&self) -> Vec<String> {
        self.nonfinite_names.lock().clone()
    }

    /// Publishes the reports of all processes, by rank, unless `monitor` has been cancelled.
    pub fn commit(&self, reports: &[ProcessReport], monitor: &Monitor) -> Result<Committed> {
        let transaction = self.transaction.lock().take().ok_or_else(|| out_of_order("commit"))?;
        transaction.finish(|id| {
            let root = self.root(id, reports)?;
            monitor.check().map(|()| root)
        })
    }

    /// Lets go of all pieces, and undoes a transaction that has not committed.
    pub fn abort(&self) {
        if let Some(transaction) = self.stop() {
            transaction.abort();
        }
    }

    /// As [`abort`](Self::abort), while other processes may still be writing. Returns whether the
    /// save may have a tombstone for [`finish_abort`](Self::finish_abort).
    pub fn abort_during_writes(&self) -> bool {
        if let Some(transaction) = self.stop() {
            let tombstone = transaction.abort_during_writes();
            *self.tombstone.lock() = tombstone;
        }
        self.tombstone.lock().is_some()
    }

    /// Lets go of all pieces, and returns the transaction if it is still open.
    fn stop(&self) -> Option<Transaction> {
        let intake = self.intake.lock().take();
        drop(intake);
        self.transaction.lock().take()
    }

    /// Once all other processes have left an aborted save: removes its last traces.
    pub fn finish_abort(&self) {
        let tombstone = self.tombstone.lock().take();
        if let Some(tombstone) = tombstone {
            tombstone.remove();
        }
    }

    /// Takes the save of a single process through all steps, and calls `produce` in this thread
    /// during the writing. The feed must have ended once that returns. Returns what was committed,
    /// and the bytes written.
    pub(crate) fn run(
        &self,
        overwrite: bool,
        options: &WriteOptions<'_>,
        produce: impl FnOnce() -> Result<()>,
    ) -> Result<(Committed, u64)> {
        let existing = if overwrite { Existing::Overwrite } else { Existing::Refuse };
        let transaction = self.begin(None, existing)?;
        let monitor = options.monitor;
        let report = thread::scope(|scope| {
            let writer = (thread::Builder::new().name("sk-save".into()))
                .spawn_scoped(scope, || monitor.watching(|| self.write(&transaction, options)))
                .map_err(Error::resources)?;
            let fed = produce().inspect_err(|_| monitor.cancel());
            let report = writer.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
            match fed {
                // The writer knows why, if it was the one that stopped.
                Err(Error::Cancelled) => report.and(Err(Error::Cancelled)),
                fed => fed.and(report),
            }
        });
        let report = report.inspect_err(|_| self.abort())?;
        let written = report.written;
        let committed = self.commit(&[report], monitor)?;
        Ok((committed, written + committed.root_bytes))
    }
}

fn out_of_order(step: &str) -> Error {
    Error::mismatch(format!("this save is not at the point where it can {step}"))
}
