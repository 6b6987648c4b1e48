//! What each request does to a step's record.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use shardkeep::engine::store::sync::{Condvar, Mutex};
use shardkeep::engine::{Inventory, Location, Monitor, StorageOptions};
use shardkeep::{Error, Result};

use crate::Args;
use crate::catalog::{Catalog, of_execution};
use crate::durable::Durable;
use crate::fast::Fast;
use crate::key::Key;
use crate::plan::Action;
use crate::step::{State, StepRecord, now, term};

/// Why a request was not carried out.
pub(crate) struct Refusal(pub StatusCode, pub String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let is_ours = matches!(error, Error::Storage { .. } | Error::Cancelled);
        let status = if is_ours { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::CONFLICT };
        Self(status, error.to_string())
    }
}

/// An action that failed, and will be tried again.
pub(crate) struct FailedAction {
    pub action: Action,
    pub error: String,
    pub count: u32,
    pub retry_at: Instant,
}

/// What a lease does about a step that the service does not know.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfNew {
    Reserve,
    Refuse,
}

/// What the service has done since it started.
#[derive(Default)]
pub(crate) struct Counters {
    pub copied_bytes: i64,
    pub fetched_bytes: i64,
    pub evictions: i64,
    pub expirations: i64,
    pub failures: i64,
}

/// The service's mutable state. No thread may touch the durable tier while it holds this lock.
pub(crate) struct Ledger {
    pub catalog: Catalog,
    /// The steps that a worker has to itself, and how to stop it.
    pub busy: HashMap<Key, (Action, Arc<Monitor>)>,
    pub failed_actions: HashMap<Key, FailedAction>,
    /// Why the durable tier could not be reached when it was last tried.
    pub outage: Option<String>,
    pub counters: Counters,
    pub is_stopping: bool,
}

impl Ledger {
    /// The record of a step that is there to be used.
    pub fn find(&self, key: &Key) -> Result<StepRecord, Refusal> {
        match self.catalog.get(key) {
            Some(step) if !step.state.is_leaving() => Ok(step),
            Some(_) => Err(Refusal(StatusCode::NOT_FOUND, format!("step {key} is being deleted"))),
            None => Err(self.unknown(key)),
        }
    }

    fn unknown(&self, key: &Key) -> Refusal {
        if self.catalog.is_complete() {
            return Refusal(StatusCode::NOT_FOUND, format!("there is no step {key}"));
        }
        let why = format!("step {key} is not known, but the durable tier is yet to be searched");
        Refusal(StatusCode::SERVICE_UNAVAILABLE, why)
    }
}

pub(crate) struct Service {
    pub fast: Fast,
    pub durable: Durable,
    pub capacity: Option<i64>,
    pub lease: u32,
    pub reservation: u32,
    pub ledger: Mutex<Ledger>,
    /// Tells the workers that an action may be due.
    pub wake: Condvar,
    /// Held while a step in the durable tier is compared with its record. It comes before `ledger`.
    pub adopting: Mutex<()>,
    /// Held while metrics are added to a step, or follow it to another tier. It comes before `ledger`.
    pub annotating: Mutex<()>,
    /// Requests answered, by endpoint and status.
    pub requests: Mutex<BTreeMap<(&'static str, u16), i64>>,
}

impl Service {
    pub fn open(args: &Args, options: &StorageOptions) -> Result<Self> {
        let durable = Durable::open(Location::new(&args.durable, options)?)?;
        let fast = Fast::open(&args.fast)?;
        if let Some(theirs) = durable.location.local().map(real_path) {
            let ours = real_path(fast.location.local().unwrap_or(&args.fast));
            if ours.starts_with(&theirs) || theirs.starts_with(&ours) {
                let why = "--fast and --durable must be two folders, neither inside the other";
                return Err(Error::mismatch(why));
            }
        }
        let ledger = Mutex::new(Ledger {
            catalog: Catalog::open(&args.state)?,
            busy: HashMap::new(),
            failed_actions: HashMap::new(),
            outage: None,
            counters: Counters::default(),
            is_stopping: false,
        });
        Ok(Self {
            fast,
            durable,
            capacity: args.capacity,
            lease: args.lease,
            reservation: args.reservation,
            ledger,
            wake: Condvar::default(),
            adopting: Mutex::default(),
            annotating: Mutex::default(),
            requests: Mutex::default(),
        })
    }

    pub fn stop(&self) {
        let mut ledger = self.ledger.lock();
        ledger.is_stopping = true;
        ledger.busy.values().for_each(|(_, monitor)| monitor.cancel());
        self.wake.notify_all();
    }

    /// Where a step is to be read or written.
    pub fn path(&self, key: &Key, state: State) -> String {
        let place = if state.is_cold() { self.durable.step(key) } else { self.fast.step(key) };
        place.spelling().to_string_lossy().into_owned()
    }

    /// Starts a lease on the step, and returns the path to read it from or to save it to.
    pub fn resolve(&self, key: &Key, if_new: IfNew) -> Result<String, Refusal> {
        self.lease(key, if_new, |_| Ok(())).map(|state| self.path(key, state))
    }

    pub fn prefetch(&self, key: &Key) -> Result<State, Refusal> {
        self.lease(key, IfNew::Refuse, |step| {
            if step.state == State::Reserved {
                return Err(Refusal(StatusCode::CONFLICT, format!("step {key} is not finalized")));
            }
            if step.state.is_cold() {
                step.state = State::Fetching;
                step.error = None;
            }
            Ok(())
        })
    }

    fn lease(
        &self,
        key: &Key,
        if_new: IfNew,
        change: impl FnOnce(&mut StepRecord) -> Result<(), Refusal>,
    ) -> Result<State, Refusal> {
        let is_there = self.fast.may_have(key);
        let purged = self.fingerprint_if_purged(key);
        let mut ledger = self.ledger.lock();
        let before = ledger.catalog.get(key).map(|step| step.state);
        let mut step = match before {
            None if if_new == IfNew::Reserve => {
                // Room is made for it while it is written, on the guess that it is like the last.
                let last = of_execution(ledger.catalog.steps(), &key.execution).next_back();
                let bytes = last.map_or(0, |(_, step)| step.bytes);
                StepRecord { bytes, is_inherited: is_there, ..StepRecord::default() }
            }
            Some(state) if if_new == IfNew::Reserve && state.is_leaving() => {
                let why = format!("step {key} is still being deleted");
                return Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, why));
            }
            _ => ledger.find(key)?,
        };
        // Someone has purged the fast tier, unless a fetch ended since the first look.
        if !is_there && !step.state.is_cold() && !self.fast.may_have(key) {
            if step.in_durable {
                step.state = State::Evicted;
            } else if step.state == State::Copying {
                let why = format!("{} vanished before it was copied", self.fast.step(key));
                step.state = State::Damaged;
                step.error = Some(why);
                step.fingerprint.clear();
            }
        } else if step.state == State::Durable && purged.as_ref() == Some(&step.fingerprint) {
            step.state = State::Evicted;
        }
        change(&mut step)?;
        let length = if step.state == State::Reserved { self.reservation } else { self.lease };
        step.leased_until = term(now(), length);
        ledger.catalog.mark_used(&mut step);
        let state = step.state;
        ledger.catalog.put(key, step)?;
        if before != Some(state) {
            self.wake.notify_all();
        }
        Ok(state)
    }

    /// The fingerprint on record, if the fast copy of a durable step has since lost files, as it
    /// does to a purge. Only the request that starts a lease pays for the look.
    fn fingerprint_if_purged(&self, key: &Key) -> Option<String> {
        let step = self.ledger.lock().catalog.get(key)?;
        let has_missing_files = step.state == State::Durable
            && step.leased_until <= now()
            && !self.fast.files(key).is_ok_and(|files| files.fingerprint() == step.fingerprint)
            && self.fast.ensure_complete(key).is_err_and(|error| {
                !matches!(error, Error::Storage { .. } | Error::Unsupported(_))
            });
        has_missing_files.then_some(step.fingerprint)
    }

    /// Whoever saves over an evicted step writes to the durable tier, and outdates a fetch of it.
    fn drop_stale_fetch(&self, key: &Key) -> Result<()> {
        let Some(seen) = self.ledger.lock().catalog.get(key) else { return Ok(()) };
        let is_stale = match seen.state {
            State::Fetching => true,
            State::Durable if seen.finalized == 0 => {
                let files = self.fast.files(key).unwrap_or_default();
                files.fingerprint() == seen.fingerprint
                    && Inventory::list(&self.durable.store(key))?.has_more_than(&files)
                    && self.durable.is_sound(key, &Monitor::default())?
            }
            _ => false,
        };
        if !is_stale {
            return Ok(());
        }
        self.ledger.lock().catalog.update(key, |step| {
            if matches!(step.state, State::Fetching | State::Durable) {
                step.state = State::Evicting;
            }
        })?;
        self.wake.notify_all();
        Ok(())
    }

    /// Accepts the step for copying, if it is complete. A step that is saved anew is copied anew.
    pub fn finalize(&self, key: &Key) -> Result<(), Refusal> {
        self.drop_stale_fetch(key)?;
        let known = self.ledger.lock().catalog.get(key);
        match &known {
            Some(step) if step.state.is_moving() => return Ok(()),
            Some(step) if step.in_durable && !self.fast.may_have(key) => return Ok(()),
            // Its reservation may have been lost with a database.
            None if self.fast.may_have(key) => {}
            _ => drop(self.ledger.lock().find(key)?),
        }
        let incomplete = |error| {
            let Refusal(status, why) = Refusal::from(error);
            Refusal(status, format!("cannot finalize step {key}: {why}"))
        };
        let files = self.fast.files(key).map_err(incomplete)?;
        let fingerprint = files.fingerprint();
        // An evicted step with other files was saved by someone who had its path from before.
        let is_accepted = |step: &StepRecord| {
            matches!(step.state, State::Copying | State::Durable | State::Evicted)
                && step.fingerprint == fingerprint
        };
        if known.as_ref().is_some_and(is_accepted) {
            return Ok(());
        }
        let checked = self.fast.ensure_complete(key);

        let mut ledger = self.ledger.lock();
        let mut step = match ledger.catalog.get(key) {
            None if known.is_none() => StepRecord::default(),
            _ => ledger.find(key)?,
        };
        if step.state.is_moving() || is_accepted(&step) {
            return Ok(());
        }
        checked.map_err(incomplete)?;
        if step.state == State::Reserved {
            step.leased_until = 0;
        }
        ledger.catalog.mark_used(&mut step);
        step.state = State::Copying;
        step.finalized = step.used;
        step.held_until = term(now(), self.lease);
        step.bytes = files.bytes();
        step.fingerprint = fingerprint;
        step.delete_after = None;
        step.error = None;
        ledger.catalog.put(key, step)?;
        self.wake.notify_all();
        let others = of_execution(ledger.catalog.steps(), &key.execution);
        let held = others.filter(|(other, step)| *other != key && step.held_until > 0);
        for other in held.map(|(other, _)| other.clone()).collect::<Vec<_>>() {
            ledger.catalog.update(&other, |step| step.held_until = 0)?;
        }
        Ok(())
    }

    /// Starts to take the step out of both tiers: `how` is `Deleting` or `SettingAside`.
    pub fn delete(&self, key: &Key, how: State) -> Result<(), Refusal> {
        let mut ledger = self.ledger.lock();
        if ledger.catalog.get(key).ok_or_else(|| ledger.unknown(key))?.state.is_leaving() {
            return Ok(());
        }
        ledger.catalog.update(key, |step| step.state = how)?;
        ledger.busy.get(key).inspect(|(_, monitor)| monitor.cancel());
        self.wake.notify_all();
        Ok(())
    }

    /// Whether a deletion is under way, and not held up by a failure.
    pub fn is_deleting(&self, key: &Key) -> bool {
        let ledger = self.ledger.lock();
        ledger.catalog.get(key).is_some_and(|step| step.state.is_leaving())
            && ledger
                .failed_actions
                .get(key)
                .is_none_or(|failed_action| failed_action.action != Action::Remove)
    }

    /// Deletes the step as soon as step `after` of its execution, or a later one, is durable.
    /// Returns false, and does nothing, while a reader holds the step.
    pub fn retire(&self, key: &Key, after: i64) -> Result<bool, Refusal> {
        let mut ledger = self.ledger.lock();
        ledger.find(key)?;
        if ledger.catalog.is_held(key) {
            return Ok(false);
        }
        ledger.catalog.update(key, |step| step.delete_after = step.delete_after.or(Some(after)))?;
        self.wake.notify_all();
        Ok(true)
    }

    /// Fails unless the durable tier answers, and keeps the outcome for the health report.
    pub fn reach_durable(&self) -> Result<()> {
        let has_steps = self.ledger.lock().catalog.steps().values().any(|step| step.in_durable);
        let reached =
            self.durable.reach(has_steps || self.fast.has_copied_to(&self.durable.location));
        let outage = reached.as_ref().err().map(Error::to_string);
        let earlier = std::mem::replace(&mut self.ledger.lock().outage, outage.clone());
        match (earlier, outage) {
            (None, Some(why)) => crate::log::log(format!("the durable tier is down: {why}")),
            (Some(_), None) => crate::log::log("the durable tier is back"),
            _ => {}
        }
        reached
    }
}

/// `path` without links, as far as it exists.
fn real_path(path: &Path) -> PathBuf {
    let resolve =
        |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned())
}
