//! What evaluators ask for: holds that keep retention off a step, and added metrics.
//!
//! Added metrics are no part of a step's fingerprint, so that a new one does not have the whole step
//! copied again. They are brought to the other tier when they are added, and at the end of each
//! copy, eviction and fetch. `Service::annotating` keeps the two apart.

use axum::http::StatusCode;
use shardkeep::engine::format::native::{Holder, Metrics};
use shardkeep::engine::store::Stop;
use shardkeep::engine::{add_metrics, copy_added_metrics};
use shardkeep::{Error, Result};

use crate::key::Key;
use crate::service::{IfNew, Refusal, Service};
use crate::step::{State, StepRecord, now, term};

/// A hold lasts as long as a lease, but never fewer seconds than this.
const SHORTEST_HOLD: u32 = 5;

impl Service {
    pub fn hold_seconds(&self) -> u32 {
        self.lease.max(SHORTEST_HOLD)
    }

    /// Starts or renews a hold. Returns false if the step is gone, or retention has let it go.
    pub fn hold(&self, key: &Key, holder: Holder) -> Result<bool, Refusal> {
        let catalog = &mut self.ledger.lock().catalog;
        let stays =
            catalog.get(key).is_some_and(|s| !s.state.is_leaving() && s.delete_after.is_none());
        if stays {
            catalog.set_hold(key, holder, Some(term(now(), self.hold_seconds())))?;
        }
        Ok(stays)
    }

    pub fn release(&self, key: &Key, holder: Holder) -> Result<(), Refusal> {
        Ok(self.ledger.lock().catalog.set_hold(key, holder, None)?)
    }

    /// Adds metrics to the copy that readers are sent to, and to the durable one if there is one.
    pub fn add_metrics(&self, key: &Key, metrics: Metrics) -> Result<(), Refusal> {
        // The lease keeps the step where it is, and notices a fast copy that has been purged.
        self.resolve(key, IfNew::Refuse)?;
        let _turn = self.annotating.lock();
        let StepRecord { state, delete_after, .. } = self.ledger.lock().find(key)?;
        if delete_after.is_some() {
            let why = format!("retention has let step {key} go, so its metrics would be lost");
            return Err(Refusal(StatusCode::NOT_FOUND, why));
        }
        let store = match state {
            State::Reserved => {
                return Err(Refusal(StatusCode::NOT_FOUND, format!("step {key} is not finalized")));
            }
            _ if state.is_cold() => self.durable.store(key),
            _ => self.fast.step(key).folder()?,
        };
        Stop::briefly(|| add_metrics(&store, metrics)).map_err(|error| match error {
            Error::NotFound(why) => Refusal(StatusCode::NOT_FOUND, why.text),
            other => other.into(),
        })?;
        let share = || self.reach_durable().and_then(|()| self.share_metrics(key));
        if state == State::Durable && Stop::briefly(share).is_err() {
            // A copy is tried again and again, and takes the metrics along.
            self.ledger.lock().catalog.update(key, |step| {
                if step.state == State::Durable {
                    step.state = State::Copying;
                }
            })?;
            self.wake.notify_all();
        }
        Ok(())
    }

    /// Gives each tier's copy of a step the added metrics of the other. Call it under `annotating`.
    pub fn share_metrics(&self, key: &Key) -> Result<()> {
        let fast = self.fast.step(key).folder()?;
        let durable = self.durable.store(key);
        copy_added_metrics(&fast, &durable)?;
        copy_added_metrics(&durable, &fast)
    }
}
