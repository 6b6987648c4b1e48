//! Finds the steps that the database does not know, and watches the durable tier.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use shardkeep::engine::store::Stop;
use shardkeep::engine::{During, Entry, Finding, Folder, Inventory, Run, TemporaryName};
use shardkeep::{Error, Result};
use tokio::sync::mpsc::{Sender, channel};

use crate::catalog::of_execution;
use crate::key::{Key, checked_id};
use crate::log::log;
use crate::plan::Action;
use crate::service::Service;
use crate::step::{State, StepRecord};

const SCAN_EVERY: Duration = Duration::from_secs(600);
const PROBE_EVERY: Duration = Duration::from_secs(10);
const RETRY_EVERY: Duration = Duration::from_secs(1);
/// How long the start waits for a search that makes no progress.
const PATIENCE: Duration = Duration::from_secs(10);

/// Starts the watch. With a new database it also waits for the first search, so that no durable
/// step is taken for a new one.
pub(crate) async fn start(service: &Arc<Service>) -> Result<()> {
    tokio::task::block_in_place(|| scan_fast(service))?;
    let is_complete = service.ledger.lock().catalog.is_complete();
    let (progress, mut news) = channel(1);
    let service = Arc::clone(service);
    let watcher = thread::Builder::new().name("sk-scan".into());
    watcher.spawn(move || watch(&service, progress)).during_at("start", "a worker")?;
    while !is_complete && tokio::time::timeout(PATIENCE, news.recv()).await == Ok(Some(())) {}
    Ok(())
}

fn watch(service: &Service, progress: Sender<()>) {
    let mut progress = Some(progress);
    let mut next_scan = Instant::now();
    let mut complaint = None;
    while !service.ledger.lock().is_stopping {
        recover_vanished(service);
        let is_up = service.reach_durable().is_ok();
        if is_up && next_scan <= Instant::now() {
            match scan_durable(service, progress.as_ref()).map_err(|error| error.to_string()) {
                Ok(()) => next_scan = Instant::now() + SCAN_EVERY,
                Err(why) if complaint.as_ref() == Some(&why) => {}
                Err(why) => log(format!("will search again: {}", complaint.insert(why))),
            }
        }
        progress = None;
        thread::sleep(if is_up && next_scan > Instant::now() { PROBE_EVERY } else { RETRY_EVERY });
    }
}

/// Takes back the steps that were missed while the fast tier was not mounted.
fn recover_vanished(service: &Service) {
    let vanished = |(key, step): (&Key, &StepRecord)| {
        (step.state == State::Damaged && step.fingerprint.is_empty()).then(|| key.clone())
    };
    let keys: Vec<_> = service.ledger.lock().catalog.steps().iter().filter_map(vanished).collect();
    for key in keys.iter().filter(|key| service.fast.may_have(key)) {
        let _ = service.finalize(key);
    }
}

/// The steps that have a folder in a tier, or an entry with a `temporary` name.
fn keys(tier: &Folder, temporary: TemporaryName) -> Result<BTreeSet<Key>> {
    let mut keys = BTreeSet::new();
    for run in tier.names()?.into_iter().filter_map(|name| checked_id(name).ok()) {
        keys.extend(keys_of_run(tier, &run, temporary)?);
    }
    Ok(keys)
}

fn keys_of_run(tier: &Folder, run: &str, temporary: TemporaryName) -> Result<BTreeSet<Key>> {
    let key = |name: &String| Key::from_names(run, temporary.strip(name).unwrap_or(name));
    Ok(tier.child(run).names()?.iter().filter_map(key).collect())
}

/// Takes on the complete steps in the fast tier. All else there may be someone's, and stays.
fn scan_fast(service: &Service) -> Result<()> {
    for key in keys(&service.fast.folder, TemporaryName::Scrap)? {
        let state = service.ledger.lock().catalog.get(&key).map(|step| step.state);
        match state {
            None if !service.fast.may_have(&key) => service.fast.remove(&key)?,
            // A step may have looked damaged because the tier was not mounted.
            None | Some(State::Damaged) => {
                if let Err(refusal) = service.finalize(&key) {
                    log(format!("left as it is: {}", refusal.1));
                }
            }
            _ => {}
        }
    }
    Ok(())
}

fn scan_durable(service: &Service, progress: Option<&Sender<()>>) -> Result<()> {
    for key in keys(&service.durable.root, TemporaryName::Incomplete)? {
        let _ = progress.map(|progress| progress.try_send(()));
        look_at(service, &key)?;
    }
    service.ledger.lock().catalog.mark_complete()
}

/// What a search of one run has to say besides its steps.
#[derive(Default)]
pub(crate) struct ScanResult {
    /// Why the run, which has no steps, must not start from scratch.
    pub not_fresh: Option<String>,
    /// Why the durable tier could not be searched.
    pub outage: Option<String>,
    /// What may be a later step, or in a run without steps any other weights.
    pub findings: Vec<Finding>,
}

/// Takes on the run's steps in the durable tier now, for a job that is about to resume.
pub(crate) fn search_run(service: &Service, run: &str) -> ScanResult {
    let search = || {
        service.reach_durable()?;
        let keys = keys_of_run(&service.durable.root, run, TemporaryName::Incomplete)?;
        keys.iter().try_for_each(|key| look_at(service, key))?;
        let highest = of_execution(service.ledger.lock().catalog.steps(), run)
            .filter(|(_, step)| step.state != State::Reserved)
            .filter_map(|(key, _)| u64::try_from(key.step).ok())
            .max();
        let folder = Run::new(&service.durable.location.join(run))?;
        if highest.is_some() {
            let findings = folder.later_entries(highest)?;
            return Ok(ScanResult { findings, ..ScanResult::default() });
        }
        let findings = folder.other_weights()?;
        let not_fresh = findings.first().map(|finding| finding.text.clone());
        Ok(ScanResult { not_fresh, outage: None, findings })
    };
    match Stop::briefly(search) {
        Ok(result) => result,
        Err(error @ Error::Storage { .. }) => {
            let why = format!("the durable tier could not be searched for steps: {error}");
            ScanResult { not_fresh: Some(why.clone()), outage: Some(why), findings: Vec::new() }
        }
        Err(error) => ScanResult { not_fresh: Some(error.to_string()), ..ScanResult::default() },
    }
}

/// Brings the record of a step up to date with what the durable tier has under its name.
fn look_at(service: &Service, key: &Key) -> Result<()> {
    // A search must not answer while another is halfway through taking on a step.
    let _turn = service.adopting.lock();
    let is_known = {
        let mut ledger = service.ledger.lock();
        let known = ledger.catalog.get(key);
        let may_be_copied = |step: &StepRecord| step.state == State::Copying && !step.in_durable;
        if !known.as_ref().is_none_or(may_be_copied) || ledger.busy.contains_key(key) {
            return Ok(());
        }
        // This keeps the workers off it.
        ledger.busy.insert(key.clone(), (Action::Expire, Arc::default()));
        known.is_some()
    };
    let adopted = if is_known { recognize(service, key) } else { adopt(service, key) };
    service.ledger.lock().busy.remove(key);
    service.wake.notify_all();
    match adopted {
        Err(why @ Error::Unsupported(_)) => log(format!("left as it is: {why}")),
        result => result?,
    }
    Ok(())
}

/// Notes a copy that was made before the record was, so that deletion and retention count it.
fn recognize(service: &Service, key: &Key) -> Result<()> {
    if service.fast.files(key).map_or(Ok(false), |files| service.durable.holds(key, &files))? {
        service.ledger.lock().catalog.update(key, |step| step.in_durable = true)?;
    }
    Ok(())
}

fn adopt(service: &Service, key: &Key) -> Result<()> {
    let durable = &service.durable;
    let files = Inventory::list(&durable.store(key))?;
    if !files.is_committed() {
        if durable.is_marked(key)? {
            return durable.remove(key);
        }
        // A damaged step counts too, or its run could pass for a fresh one.
        if !Entry::at(&durable.step(key))?.was_saved() {
            return Ok(());
        }
    }
    let catalog = &mut service.ledger.lock().catalog;
    if catalog.get(key).is_some() {
        // It was reserved meanwhile, and its client has been given a path.
        return Ok(());
    }
    let state = State::Evicted;
    let bytes = files.bytes();
    catalog.put(key, StepRecord { state, bytes, in_durable: true, ..StepRecord::default() })
}
