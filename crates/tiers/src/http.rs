//! The HTTP interface: JSON in and out, and a reason with every refusal.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Query, Request};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use shardkeep::engine::format::native::{Holder, METRICS_BYTES, Metrics};
use shardkeep::engine::store::peer::is_bearer;
use tokio::time::{sleep, timeout};

use crate::key::{Key, checked_id, step_number};
use crate::report;
use crate::service::{Refusal, Service};
use crate::step::State;

const LARGEST_BODY: usize = 16 << 10;
/// An oversized body is read up to here, since a client that is cut off never sees the refusal.
const LARGEST_DRAINED: usize = 64 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a request waits for a step's files to go, before it leaves that to the background.
const DELETION_WAIT: Duration = Duration::from_secs(5);

const ENDPOINTS: [(&str, &str); 12] = [
    ("POST", "resolve"),
    ("POST", "finalize"),
    ("POST", "lease"),
    ("POST", "prefetch"),
    ("POST", "delete"),
    ("POST", "hold"),
    ("POST", "release"),
    ("POST", "add_metrics"),
    ("GET", "list"),
    ("GET", "search"),
    ("GET", "health"),
    ("GET", "metrics"),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with execution_id and step")]
struct Body {
    execution_id: Value,
    step: Value,
    after: Option<Value>,
    #[serde(default)]
    keep_files: bool,
    holder: Option<String>,
    metrics: Option<Metrics>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Filter {
    execution_id: Option<String>,
}

struct HttpState {
    service: Arc<Service>,
    token: Option<String>,
    /// All processes of a job may finalize its step at once. They queue here, and one checks it.
    turns: [tokio::sync::Mutex<()>; 16],
    hasher: RandomState,
}

pub(crate) fn router(service: Arc<Service>, token: Option<String>) -> Router {
    let http = HttpState { service, token, turns: Default::default(), hasher: RandomState::new() };
    let http = Arc::new(http);
    // One handler for all paths, as a client whose URL ends in a slash asks for `//resolve`.
    Router::new().fallback(move |request| Arc::clone(&http).handle(request))
}

fn bad(why: String) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, why)
}

fn execution_in(request: &Request) -> Result<Option<String>, Refusal> {
    let query = Query::<Filter>::try_from_uri(request.uri());
    let filter = query.map_err(|error| bad(error.body_text()))?.0;
    filter.execution_id.map(checked_id).transpose().map_err(bad)
}

impl HttpState {
    async fn handle(self: Arc<Self>, request: Request) -> Response {
        let path = request.uri().path().trim_matches('/');
        let endpoint = ENDPOINTS.into_iter().find(|(_, name)| *name == path);
        let response =
            self.answer(endpoint, request).await.unwrap_or_else(|Refusal(status, why)| {
                let mut response = (status, Json(json!({"error": why}))).into_response();
                if status == StatusCode::UNAUTHORIZED {
                    let scheme = HeaderValue::from_static("Bearer");
                    response.headers_mut().insert(header::WWW_AUTHENTICATE, scheme);
                }
                response
            });
        let counted = (endpoint.map_or("other", |(_, name)| name), response.status().as_u16());
        *self.service.requests.lock().entry(counted).or_default() += 1;
        response
    }

    async fn answer(
        &self,
        endpoint: Option<(&str, &str)>,
        request: Request,
    ) -> Result<Response, Refusal> {
        self.admit(&request)?;
        let Some((method, name)) = endpoint else {
            let known = ENDPOINTS.map(|(method, name)| format!("{method} /{name}")).join(", ");
            return Err(Refusal(StatusCode::NOT_FOUND, format!("the endpoints are {known}")));
        };
        if request.method() != method {
            return Err(Refusal(StatusCode::METHOD_NOT_ALLOWED, format!("/{name} takes {method}")));
        }
        let answer = match name {
            "metrics" => {
                let text = self.call(|service| Ok(report::metrics(service))).await?;
                let kind = [(header::CONTENT_TYPE, "text/plain; version=0.0.4")];
                return Ok((kind, text).into_response());
            }
            "health" => self.call(|service| Ok(report::health(service))).await?,
            "list" => {
                let execution = execution_in(&request)?;
                self.call(move |service| Ok(report::steps(service, execution.as_deref()))).await?
            }
            "search" => {
                let execution = execution_in(&request)?;
                let execution = execution.ok_or_else(|| bad("execution_id is missing".into()))?;
                self.call(move |service| Ok(report::search(service, &execution))).await?
            }
            "add_metrics" => self.change(name, read_body(request, METRICS_BYTES).await?).await?,
            _ => self.change(name, read_body(request, LARGEST_BODY).await?).await?,
        };
        Ok(Json(answer).into_response())
    }

    fn admit(&self, request: &Request) -> Result<(), Refusal> {
        // Any web page can make a browser post to loopback, but not without this header.
        if request.headers().contains_key(header::ORIGIN) {
            return Err(Refusal(StatusCode::FORBIDDEN, "web pages may not call this".into()));
        }
        let Some(token) = &self.token else { return Ok(()) };
        let header = request.headers().get(header::AUTHORIZATION).and_then(|v| v.to_str().ok());
        if is_bearer(header.unwrap_or_default(), token) {
            return Ok(());
        }
        Err(Refusal(StatusCode::UNAUTHORIZED, "the bearer token is missing or wrong".into()))
    }

    async fn change(&self, name: &str, body: Body) -> Result<Value, Refusal> {
        let key = Key::from_json(&body.execution_id, &body.step).map_err(bad)?;
        let (lease, owned) = (self.service.lease, key.clone());
        match (name, body.after) {
            ("resolve", _) => {
                self.await_deletion(&key).await?;
                let state = self.call(move |service| service.resolve(&owned, true)).await?;
                return Ok(json!({"path": self.service.path(&key, state)}));
            }
            ("lease", _) => {
                let state = self.call(move |service| service.resolve(&owned, false)).await?;
                return Ok(json!({"path": self.service.path(&key, state), "seconds": lease}));
            }
            ("finalize", _) => {
                let turn = self.hasher.hash_one(&key) as usize % self.turns.len();
                let _turn = self.turns[turn].lock().await;
                self.call(move |service| service.finalize(&owned)).await?;
            }
            ("prefetch", _) => drop(self.call(move |service| service.prefetch(&owned)).await?),
            ("hold" | "release", _) => {
                let holder = body.holder.as_deref().and_then(Holder::parse);
                let holder = holder.ok_or_else(|| bad("holder must be HOST-PID-NONCE".into()))?;
                if name == "hold" {
                    let is_held = self.call(move |service| service.hold(&owned, holder)).await?;
                    return Ok(json!({"held": is_held, "seconds": self.service.hold_seconds()}));
                }
                self.call(move |service| service.release(&owned, holder)).await?;
            }
            ("add_metrics", _) => {
                let metrics = body.metrics.ok_or_else(|| bad("metrics is missing".into()))?;
                self.call(move |service| service.add_metrics(&owned, metrics)).await?;
            }
            (_, Some(_)) if body.keep_files => {
                return Err(bad("after and keep_files do not go together".into()));
            }
            (_, Some(after)) => {
                let after = step_number("after", &after).map_err(bad)?;
                if !self.call(move |service| service.retire(&owned, after)).await? {
                    return Ok(json!({"status": "held"}));
                }
            }
            (_, None) => {
                let how = if body.keep_files { State::SettingAside } else { State::Deleting };
                self.call(move |service| service.delete(&owned, how)).await?;
                self.await_deletion(&key).await?;
            }
        }
        Ok(json!({"status": "ok"}))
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

    /// Runs `work`, which may wait for a disk, off the threads that serve connections.
    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Service) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let service = Arc::clone(&self.service);
        let joined = tokio::task::spawn_blocking(move || work(&service)).await;
        joined.map_err(|error| Refusal(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?
    }
}

async fn read_body(request: Request, largest: usize) -> Result<Body, Refusal> {
    let mut chunks = request.into_body().into_data_stream();
    let (mut bytes, mut length) = (Vec::new(), 0);
    let read = async {
        while length <= LARGEST_DRAINED
            && let Some(chunk) = futures_util::StreamExt::next(&mut chunks).await
        {
            let chunk = chunk.map_err(|error| bad(format!("the body is cut short: {error}")))?;
            length += chunk.len();
            if length <= largest {
                bytes.extend_from_slice(&chunk);
            }
        }
        Ok::<_, Refusal>(())
    };
    let slow = |_| Refusal(StatusCode::REQUEST_TIMEOUT, "the body did not arrive".into());
    timeout(BODY_TIMEOUT, read).await.map_err(slow)??;
    if length > largest {
        let why = format!("the body is larger than {largest} bytes");
        return Err(Refusal(StatusCode::PAYLOAD_TOO_LARGE, why));
    }
    // Through a map, as serde would also take an array for the fields in their order.
    serde_json::from_slice(&bytes)
        .and_then(|fields| serde_json::from_value(Value::Object(fields)))
        .map_err(|error| bad(format!("bad JSON: {error}")))
}
