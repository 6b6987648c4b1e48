//! One function for each endpoint.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};
use shardkeep::engine::format::native::METRICS_BYTES;
use tokio::time::sleep;

use super::bodies::{Body, DeleteBody, HoldBody, MetricsBody, RunFilter, StepBody, bad};
use crate::key::Key;
use crate::service::{IfNew, Refusal, Service};
use crate::{report, step};

/// How long a request waits for a step's files to go, before it leaves that to the background.
const DELETION_WAIT: Duration = Duration::from_secs(5);

type Answer = Result<Json<Value>, Refusal>;

/// What all handlers share.
#[derive(Clone)]
pub(super) struct Api {
    service: Arc<Service>,
    /// All processes of a job may finalize its step at once. They queue here, and one checks it.
    turns: Arc<[tokio::sync::Mutex<()>; 16]>,
    hasher: RandomState,
}

impl Api {
    pub fn new(service: Arc<Service>) -> Self {
        Self { service, turns: Arc::default(), hasher: RandomState::new() }
    }

    /// Runs `work`, which may wait for a disk, off the threads that serve connections.
    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Service) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let service = Arc::clone(&self.service);
        let joined = tokio::task::spawn_blocking(move || work(&service)).await;
        joined.map_err(|error| Refusal(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?
    }

    async fn await_deletion(&self, key: &Key) -> Result<(), Refusal> {
        let began = Instant::now();
        while began.elapsed() < DELETION_WAIT {
            let key = key.clone();
            if !self.call(move |service| Ok(service.is_deleting(&key))).await? {
                break;
            }
            sleep(Duration::from_millis(2) + began.elapsed() / 10).await;
        }
        Ok(())
    }
}

fn ok() -> Answer {
    Ok(Json(json!({"status": "ok"})))
}

pub(super) async fn resolve(State(api): State<Api>, Body(body): Body<StepBody>) -> Answer {
    let key = body.key();
    api.await_deletion(&key).await?;
    let path = api.call(move |service| service.resolve(&key, IfNew::Reserve)).await?;
    Ok(Json(json!({"path": path})))
}

pub(super) async fn lease(State(api): State<Api>, Body(body): Body<StepBody>) -> Answer {
    let key = body.key();
    let path = api.call(move |service| service.resolve(&key, IfNew::Refuse)).await?;
    Ok(Json(json!({"path": path, "seconds": api.service.lease})))
}

pub(super) async fn finalize(State(api): State<Api>, Body(body): Body<StepBody>) -> Answer {
    let key = body.key();
    let turn = api.hasher.hash_one(&key) as usize % api.turns.len();
    let _turn = api.turns[turn].lock().await;
    api.call(move |service| service.finalize(&key)).await?;
    ok()
}

pub(super) async fn prefetch(State(api): State<Api>, Body(body): Body<StepBody>) -> Answer {
    api.call(move |service| service.prefetch(&body.key())).await?;
    ok()
}

pub(super) async fn delete(State(api): State<Api>, Body(body): Body<DeleteBody>) -> Answer {
    let key = body.execution_id.key(body.step);
    if let Some(after) = body.after {
        if body.keep_files {
            return Err(bad("after and keep_files do not go together"));
        }
        let is_retired = api.call(move |service| service.retire(&key, after.0)).await?;
        return if is_retired { ok() } else { Ok(Json(json!({"status": "held"}))) };
    }
    let how = if body.keep_files { step::State::SettingAside } else { step::State::Deleting };
    let deleted = key.clone();
    api.call(move |service| service.delete(&deleted, how)).await?;
    api.await_deletion(&key).await?;
    ok()
}

pub(super) async fn hold(State(api): State<Api>, Body(body): Body<HoldBody>) -> Answer {
    let key = body.execution_id.key(body.step);
    let is_held = api.call(move |service| service.hold(&key, body.holder.0)).await?;
    Ok(Json(json!({"held": is_held, "seconds": api.service.hold_seconds()})))
}

pub(super) async fn release(State(api): State<Api>, Body(body): Body<HoldBody>) -> Answer {
    let key = body.execution_id.key(body.step);
    api.call(move |service| service.release(&key, body.holder.0)).await?;
    ok()
}

pub(super) async fn add_metrics(
    State(api): State<Api>,
    Body(body): Body<MetricsBody, METRICS_BYTES>,
) -> Answer {
    let key = body.execution_id.key(body.step);
    api.call(move |service| service.add_metrics(&key, body.metrics)).await?;
    ok()
}

pub(super) async fn list(State(api): State<Api>, RunFilter(run): RunFilter) -> Answer {
    api.call(move |service| Ok(Json(report::steps(service, run.as_deref())))).await
}

pub(super) async fn search(State(api): State<Api>, RunFilter(run): RunFilter) -> Answer {
    let run = run.ok_or_else(|| bad("execution_id is missing"))?;
    api.call(move |service| Ok(Json(report::search(service, &run)))).await
}

pub(super) async fn health(State(api): State<Api>) -> Answer {
    api.call(|service| Ok(Json(report::health(service)))).await
}

pub(super) async fn metrics(State(api): State<Api>) -> Result<impl IntoResponse, Refusal> {
    let text = api.call(|service| Ok(report::metrics(service))).await?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text))
}
