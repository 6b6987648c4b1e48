//! What the service says about itself: its steps, its health and its metrics.

use std::fmt::Write;

use serde_json::{Value, json};

use crate::catalog::of_execution;
use crate::key::Key;
use crate::scan::{ScanResult, search_run};
use crate::service::{Ledger, Service};
use crate::step::{State, StepRecord, now};

/// Problems that the health report spells out.
const MOST_LISTED: usize = 20;

fn problem<'a>(ledger: &'a Ledger, key: &Key, step: &'a StepRecord) -> Option<&'a String> {
    ledger.failed_actions.get(key).map(|failed_action| &failed_action.error).or(step.error.as_ref())
}

fn fast_bytes(ledger: &Ledger) -> i64 {
    ledger.catalog.steps().values().map(StepRecord::fast_bytes).sum()
}

/// Steps that are finalized, and would be lost with the fast tier.
fn backlog(ledger: &Ledger) -> impl Iterator<Item = &StepRecord> {
    ledger.catalog.steps().values().filter(|step| step.state == State::Copying)
}

pub(crate) fn steps(service: &Service, execution: Option<&str>) -> Value {
    let ledger = service.ledger.lock();
    let describe = |(key, step): (&Key, &StepRecord)| {
        json!({
            "execution_id": key.execution,
            "step": key.step,
            "state": step.state.name(),
            "path": service.path(key, step.state),
            "durable_path": step.in_durable.then(|| service.path(key, State::Evicted)),
            "bytes": if step.state == State::Reserved { 0 } else { step.bytes },
            "leased": step.is_leased(now()),
            "held": ledger.catalog.is_held(key),
            "delete_after": step.delete_after,
            "error": problem(&ledger, key, step),
        })
    };
    let all = ledger.catalog.steps();
    let steps: Vec<_> = match execution {
        Some(execution) => of_execution(all, execution).map(describe).collect(),
        None => all.iter().map(describe).collect(),
    };
    json!({"steps": steps, "complete": ledger.catalog.is_complete()})
}

/// A run's steps, once the durable tier has been searched for them.
pub(crate) fn search(service: &Service, execution: &str) -> Value {
    let ScanResult { not_fresh, outage, findings } = search_run(service, execution);
    let mut answer = steps(service, Some(execution));
    answer["not_fresh"] = json!(not_fresh);
    answer["outage"] = json!(outage);
    answer["findings"] = (findings.iter())
        .map(
            |found| json!({"name": found.name, "text": found.text, "is_emptied": found.is_emptied}),
        )
        .collect();
    answer
}

pub(crate) fn health(service: &Service) -> Value {
    let ledger = service.ledger.lock();
    let outage = ledger.outage.iter().map(|why| format!("the durable tier is down: {why}"));
    let unsearched = "the durable tier is yet to be searched for earlier steps";
    let of_step = |(key, step)| Some(format!("{key}: {}", problem(&ledger, key, step)?));
    let problems: Vec<_> = outage
        .chain((!ledger.catalog.is_complete()).then(|| unsearched.into()))
        .chain(ledger.catalog.steps().iter().filter_map(of_step))
        .take(MOST_LISTED)
        .collect();
    json!({
        "status": if problems.is_empty() { "ok" } else { "degraded" },
        "durable": if ledger.outage.is_none() { "up" } else { "down" },
        "problems": problems,
        "pending_copies": backlog(&ledger).count(),
        "fast_bytes": fast_bytes(&ledger),
        "capacity": service.capacity,
    })
}

/// In Prometheus's text format.
pub(crate) fn metrics(service: &Service) -> String {
    let ledger = service.ledger.lock();
    let mut text = String::new();
    let mut family = |name: &str, help: &str, samples: Vec<(String, i64)>| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let name = format!("shardkeep_tiers_{name}");
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(text, "{name}{labels} {value}");
        }
    };
    let steps = ledger.catalog.steps();
    let counters = &ledger.counters;
    let count = |state| steps.values().filter(|step| step.state == state).count() as i64;
    let by_state = State::ALL.map(|(state, name)| (format!("{{state=\"{name}\"}}"), count(state)));
    family("steps", "Steps by state.", by_state.into());
    let requests = service.requests.lock().clone();
    let requests = requests.iter().map(|((endpoint, code), count)| {
        (format!("{{endpoint=\"{endpoint}\",code=\"{code}\"}}"), *count)
    });
    family("requests_total", "Requests answered.", requests.collect());
    let capacity = service.capacity.map(|bytes| (String::new(), bytes));
    family("capacity_bytes", "The size above which steps are evicted.", Vec::from_iter(capacity));
    for (name, help, value) in [
        ("fast_bytes", "Bytes in the fast tier, or expected there.", fast_bytes(&ledger)),
        ("pending_bytes", "Bytes not yet durable.", backlog(&ledger).map(|s| s.bytes).sum()),
        ("durable_up", "Whether the durable tier answers.", ledger.outage.is_none().into()),
        ("copied_bytes_total", "Bytes of steps made durable.", counters.copied_bytes),
        ("fetched_bytes_total", "Bytes of steps brought back.", counters.fetched_bytes),
        ("evictions_total", "Steps evicted.", counters.evictions),
        ("expirations_total", "Reservations given up.", counters.expirations),
        ("failures_total", "Background jobs that failed and are retried.", counters.failures),
    ] {
        family(name, help, vec![(String::new(), value)]);
    }
    text
}
