//! The workers: they copy, evict, fetch, expire and delete, and try again after a failure.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use axum::http::StatusCode;
use shardkeep::engine::{During, Inventory, Monitor};
use shardkeep::{Error, Result};

use crate::fast::verify;
use crate::key::Key;
use crate::log::log;
use crate::plan::{self, Action};
use crate::service::{FailedAction, Ledger, Refusal, Service};
use crate::step::{State, StepRecord, now, term};

/// There are more workers than this, so that long copies never hold up the making of room.
const MOST_TRANSFERS: usize = 4;
const WORKERS: usize = MOST_TRANSFERS + 2;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

pub(crate) fn start(service: &Arc<Service>) -> Result<()> {
    for _ in 0..WORKERS {
        let service = Arc::clone(service);
        let work = move || {
            while let Some(task) = next(&service) {
                task.finish(task.run());
            }
        };
        thread::Builder::new()
            .name("sk-tiers".into())
            .spawn(work)
            .during_at("start", "a worker")?;
    }
    Ok(())
}

/// Waits for an action that may start, and takes it. `None` once the service stops.
fn next(service: &Service) -> Option<Task<'_>> {
    let mut ledger = service.ledger.lock();
    while !ledger.is_stopping {
        let Ledger { catalog, busy, failed_actions, .. } = &mut *ledger;
        let due = plan::due(catalog.steps(), service.capacity, now());
        let actions: HashMap<_, _> = due.iter().map(|&(action, key)| (key, action)).collect();
        failed_actions.retain(|key, failed_action| actions.get(key) == Some(&failed_action.action));
        let transfers = busy.values().filter(|(action, _)| action.is_transfer()).count();
        // One copy at a time for each run, so that its steps become durable in their order.
        let is_copying = |run: &str| {
            busy.iter().any(|(key, (action, _))| *action == Action::Copy && key.execution == run)
        };
        let may_start = |&(action, key): &(Action, &Key)| {
            !busy.contains_key(key)
                && failed_actions
                    .get(key)
                    .is_none_or(|failed_action| failed_action.retry_at <= Instant::now())
                && (!action.is_transfer() || transfers < MOST_TRANSFERS)
                && (action != Action::Copy || !is_copying(&key.execution))
        };
        if let Some((action, key)) = due.into_iter().find(may_start) {
            let (key, step, monitor) = (key.clone(), catalog.get(key)?, Arc::<Monitor>::default());
            busy.insert(key.clone(), (action, Arc::clone(&monitor)));
            return Some(Task { service, action, key, step, monitor });
        }
        let pause = if failed_actions.is_empty() { Duration::from_secs(1) } else { FIRST_PAUSE };
        ledger = service.wake.wait_for(ledger, pause);
    }
    None
}

/// An action under way. Requests may change the record meanwhile, so each change here looks first.
struct Task<'a> {
    service: &'a Service,
    action: Action,
    key: Key,
    /// The record as it was at the start.
    step: StepRecord,
    monitor: Arc<Monitor>,
}

impl Task<'_> {
    fn run(&self) -> Result<()> {
        match self.action {
            Action::Remove => self.remove(),
            Action::Retire => self.retire(),
            Action::Evict => self.evict(),
            Action::Expire => self.expire(),
            Action::Copy => self.copy(),
            Action::Fetch => self.fetch(),
        }
    }

    fn finish(&self, outcome: Result<()>) {
        let mut ledger = self.service.ledger.lock();
        ledger.busy.remove(&self.key);
        let earlier = ledger.failed_actions.remove(&self.key);
        self.service.wake.notify_all();
        let error = match outcome {
            Ok(()) | Err(Error::Cancelled) => return,
            Err(error) => error.to_string(),
        };
        let count = earlier.map_or(1, |failed_action| failed_action.count + 1);
        let pause = LONGEST_PAUSE.min(FIRST_PAUSE * (1 << (count - 1).min(8)));
        let action = self.action;
        let retry_at = Instant::now() + pause;
        ledger.counters.failures += 1;
        let line = format!("{}: {error}; will retry (attempt {count})", self.key);
        ledger
            .failed_actions
            .insert(self.key.clone(), FailedAction { action, error, count, retry_at });
        drop(ledger);
        if count.is_power_of_two() {
            log(line);
        }
    }

    /// Changes the record if it is still in `state`, and returns the state that it is then in.
    fn advance(&self, state: State, change: impl FnOnce(&mut StepRecord)) -> Result<Option<State>> {
        let catalog = &mut self.service.ledger.lock().catalog;
        if catalog.get(&self.key).is_some_and(|step| step.state == state) {
            catalog.update(&self.key, change)?;
        }
        Ok(catalog.get(&self.key).map(|step| step.state))
    }

    fn copy(&self) -> Result<()> {
        let Self { service: Service { fast, durable, .. }, key, .. } = self;
        self.service.reach_durable()?;
        let checked = fast
            .files(key)
            .and_then(|files| verify(&fast.step(key), &self.monitor).map(|()| files));
        let files = match checked {
            Err(error @ (Error::Storage { .. } | Error::Cancelled)) => return Err(error),
            Err(error) => return self.give_up_copy(error),
            Ok(files) => files,
        };
        let source = fast.step(key).folder()?;
        let record =
            || self.service.ledger.lock().catalog.update(key, |step| step.in_durable = true);
        durable.publish(key, (&source, &files), self.step.in_durable, &self.monitor, record)?;
        fast.note_copied_to(&durable.location);
        let _turn = self.service.annotating.lock();
        self.service.share_metrics(key)?;
        let is_current = fast.files(key).is_ok_and(|now| now.fingerprint() == files.fingerprint());
        let mut ledger = self.service.ledger.lock();
        ledger.counters.copied_bytes += files.bytes();
        ledger.catalog.update(key, |step| {
            step.in_durable = true;
            if step.state == State::Copying && is_current && step.finalized == self.step.finalized {
                step.state = State::Durable;
                step.bytes = files.bytes();
                step.fingerprint = files.fingerprint();
            }
        })
    }

    /// The fast copy is damaged or gone. Readers are sent to the durable one, if that is good.
    fn give_up_copy(&self, error: Error) -> Result<()> {
        let Self { service: Service { fast, durable, .. }, key, .. } = self;
        let is_gone = !fast.may_have(key);
        let is_copied = self.step.in_durable
            || is_gone
            || fast.files(key).map_or(Ok(false), |files| durable.holds(key, &files))?;
        // What only this version cannot read may be a good checkpoint, and must stay.
        let has_spare = is_copied
            && !matches!(error, Error::Unsupported(_))
            && durable.is_sound(key, &self.monitor)?;
        let state = self.advance(State::Copying, |step| {
            step.in_durable |= has_spare;
            // Under a lease, someone may be in the middle of saving it anew.
            if step.finalized == self.step.finalized && !(has_spare && step.is_leased(now())) {
                step.state = if has_spare { State::Evicting } else { State::Damaged };
                step.error = (!has_spare || !is_gone).then(|| error.to_string());
                if is_gone {
                    step.fingerprint.clear();
                }
            }
        })?;
        if state == Some(State::Copying) {
            return Err(error);
        }
        log(format!("{key}: not copied: {error}"));
        Ok(())
    }

    /// The records may be out of date: looks at both copies, and starts the eviction if it is safe.
    fn clear_for_eviction(&self) -> Result<Option<State>> {
        let Self { service: Service { fast, durable, lease, .. }, key, .. } = self;
        self.service.reach_durable()?;
        let kept = Inventory::list(&durable.store(key))?;
        let files = fast.files(key).unwrap_or_default();
        let is_same = files.fingerprint() == self.step.fingerprint;
        let is_changed = !is_same && fast.may_have(key);
        // A sound copy with files of its own is a later save, made while the step was evicted.
        let is_lost = is_same
            && !files.are_in(&kept)
            && !(kept.has_more_than(&files) && durable.is_sound(key, &self.monitor)?);
        // A save over it may outlast the lease that it began with.
        let busy_until = term(fast.last_write(key, &files)?, *lease);
        let _turn = self.service.annotating.lock();
        self.service.share_metrics(key)?;
        self.advance(State::Durable, |step| {
            step.leased_until = step.leased_until.max(busy_until);
            if is_changed || is_lost {
                step.state = State::Copying;
                step.in_durable = !is_lost;
            } else if step.used == self.step.used && !step.is_leased(now()) {
                step.state = State::Evicting;
            }
        })
    }

    fn evict(&self) -> Result<()> {
        let Self { service: Service { fast, .. }, key, .. } = self;
        let state = match self.step.state {
            State::Durable => self.clear_for_eviction()?,
            state => Some(state),
        };
        if state == Some(State::Evicting) {
            fast.remove(key)?;
            self.service.ledger.lock().counters.evictions += 1;
            self.advance(State::Evicting, |step| step.state = State::Evicted)?;
        }
        Ok(())
    }

    fn fetch(&self) -> Result<()> {
        let Self { service: Service { fast, durable, lease, .. }, key, .. } = self;
        self.service.reach_durable()?;
        match fast.fetch(key, &durable.store(key), &self.monitor) {
            Ok(files) => {
                let _turn = self.service.annotating.lock();
                self.service.share_metrics(key)?;
                self.service.ledger.lock().counters.fetched_bytes += files.bytes();
                self.advance(State::Fetching, |step| {
                    step.state = State::Durable;
                    step.leased_until = term(now(), *lease);
                    step.bytes = files.bytes();
                    step.fingerprint = files.fingerprint();
                    step.finalized = 0;
                })
            }
            Err(error @ (Error::Storage { .. } | Error::Cancelled)) => Err(error),
            Err(error) => {
                let why = format!("the copy in {} is damaged: {error}", durable.step(key));
                log(format!("{key}: {why}"));
                self.advance(State::Fetching, |step| {
                    step.state = State::Evicted;
                    step.error = Some(why);
                })
            }
        }
        .map(drop)
    }

    /// A save that is still writing gets more time, and one that ended is kept.
    fn expire(&self) -> Result<()> {
        let Self { service, key, .. } = self;
        let until = term(service.fast.last_write(key, &Inventory::default())?, service.reservation);
        if until > now() {
            return self.advance(State::Reserved, |step| step.leased_until = until).map(drop);
        }
        match service.finalize(key) {
            Ok(()) => return Ok(()),
            Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, why)) => {
                return Err(io::Error::other(why)).during_at("expire", key);
            }
            Err(_) => {}
        }
        // What cannot be copied, or read by this version, may still be a good checkpoint.
        let is_debris = match service.fast.ensure_complete(key) {
            Ok(()) | Err(Error::Unsupported(_) | Error::Storage { .. }) => false,
            Err(_) => !self.step.is_inherited,
        };
        let mut ledger = service.ledger.lock();
        let is_abandoned =
            |step: StepRecord| step.state == State::Reserved && !step.is_leased(now());
        if !ledger.catalog.get(key).is_some_and(is_abandoned) {
            return Ok(());
        }
        ledger.counters.expirations += 1;
        if is_debris {
            ledger.catalog.update(key, |step| step.state = State::Deleting)
        } else {
            ledger.catalog.remove(key)
        }
    }

    fn retire(&self) -> Result<()> {
        let catalog = &mut self.service.ledger.lock().catalog;
        let is_due = |step: StepRecord| {
            !step.state.is_leaving() && plan::is_superseded(catalog.steps(), &self.key, &step)
        };
        if catalog.get(&self.key).is_some_and(is_due) {
            catalog.update(&self.key, |step| step.state = State::Deleting)?;
        }
        Ok(())
    }

    fn remove(&self) -> Result<()> {
        let Self { service: Service { fast, durable, .. }, key, .. } = self;
        let keeps_files = self.step.state == State::SettingAside;
        if keeps_files {
            fast.set_aside(key)?;
        }
        fast.delete(key, &self.step)?;
        if self.step.in_durable || self.step.finalized > 0 {
            self.service.reach_durable()?;
            match (self.step.in_durable || durable.is_marked(key)?, keeps_files) {
                (true, true) => durable.set_aside(key, "damaged", &self.monitor)?,
                (true, false) => durable.remove(key)?,
                (false, _) => {}
            }
        }
        self.service.ledger.lock().catalog.remove(key)
    }
}
