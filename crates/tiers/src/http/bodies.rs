//! What requests carry: a type for each JSON body and query, and the limits on reading them.

use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use futures_util::StreamExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use shardkeep::engine::format::native::{Holder, Metrics};
use tokio::time::timeout;

use crate::key::{Key, checked_id};
use crate::service::Refusal;

const LARGEST_BODY: usize = 16 << 10;
/// An oversized body is read up to here, since a client that is cut off never sees the refusal.
const LARGEST_DRAINED: usize = 64 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn bad(why: impl Into<String>) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, why.into())
}

/// The name of a run, or an integer that stands for its digits.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct ExecutionId(String);

impl TryFrom<Value> for ExecutionId {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let name = match value {
            Value::String(name) => name,
            Value::Number(number) if !number.is_f64() => number.to_string(),
            _ => String::new(),
        };
        checked_id(name).map(Self)
    }
}

impl ExecutionId {
    pub fn key(self, step: StepNumber) -> Key {
        Key { execution: self.0, step: step.0 }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct StepNumber(pub i64);

impl TryFrom<Value> for StepNumber {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let number = value.as_i64().filter(|&step| step >= 0).map(Self);
        number.ok_or_else(|| format!("a step must be an integer from 0 to {}", i64::MAX))
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct HolderName(pub Holder);

impl TryFrom<String> for HolderName {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, &'static str> {
        Holder::parse(&name).map(Self).ok_or("holder must be HOST-PID-NONCE")
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StepBody {
    execution_id: ExecutionId,
    step: StepNumber,
}

impl StepBody {
    pub fn key(self) -> Key {
        self.execution_id.key(self.step)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct DeleteBody {
    pub execution_id: ExecutionId,
    pub step: StepNumber,
    pub after: Option<StepNumber>,
    #[serde(default)]
    pub keep_files: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct HoldBody {
    pub execution_id: ExecutionId,
    pub step: StepNumber,
    pub holder: HolderName,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct MetricsBody {
    pub execution_id: ExecutionId,
    pub step: StepNumber,
    pub metrics: Metrics,
}

/// A JSON object of up to `LARGEST` bytes. Unlike axum's `Json`, this asks for no content type.
pub(super) struct Body<T, const LARGEST: usize = LARGEST_BODY>(pub T);

impl<S: Sync, T: DeserializeOwned, const LARGEST: usize> FromRequest<S> for Body<T, LARGEST> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self, Refusal> {
        let bytes = read(request, LARGEST).await?;
        // Through a map, as serde would also take an array for the fields in their order.
        serde_json::from_slice(&bytes)
            .and_then(|fields| serde_json::from_value(Value::Object(fields)))
            .map(Self)
            .map_err(|error| bad(format!("bad JSON: {error}")))
    }
}

pub(super) async fn read(request: Request, largest: usize) -> Result<Vec<u8>, Refusal> {
    let mut chunks = request.into_body().into_data_stream();
    let mut bytes = Vec::new();
    let mut length = 0;
    let read = async {
        while length <= LARGEST_DRAINED
            && let Some(chunk) = chunks.next().await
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
    Ok(bytes)
}

/// The run that a query names, if any.
pub(super) struct RunFilter(pub Option<String>);

impl<S: Sync> FromRequestParts<S> for RunFilter {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Fields {
            execution_id: Option<String>,
        }

        let query = Query::<Fields>::try_from_uri(&parts.uri);
        let Query(fields) = query.map_err(|error| bad(error.body_text()))?;
        fields.execution_id.map(checked_id).transpose().map(Self).map_err(bad)
    }
}
