//! The sources of credentials that `object_store` lacks, and the cache that renews them.

pub(super) mod aws;
pub(super) mod google;
mod google_on_aws;
mod google_program;

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use chrono::DateTime;
use http::request::Builder;
use http_body_util::{BodyExt, Limited};
use object_store::CredentialProvider;
use object_store::client::HttpClient;
use serde_json::Value;
use url::{Host, Url};

/// Credentials are renewed this long before they expire, but no more often than `SHORTEST_USE`.
const MARGIN: Duration = Duration::from_secs(300);
const SHORTEST_USE: Duration = Duration::from_secs(10);
/// The limit on a file or a reply that holds credentials.
const MOST_BYTES: usize = 1 << 20;

/// Its error is shown to the user, so it never quotes a file, a reply, or a program's arguments.
type Fetched<T> = Result<T, String>;

/// Credentials, and how long they last.
pub(super) struct Lease<C> {
    credential: Arc<C>,
    /// When to fetch new ones. `None` is never.
    renewal: Option<SystemTime>,
    expiry: Option<SystemTime>,
}

impl<C> Lease<C> {
    fn until(credential: C, expiry: Option<SystemTime>) -> Self {
        let soonest = SystemTime::now() + SHORTEST_USE;
        let renewal = expiry.map(|expiry| (expiry - MARGIN).max(expiry.min(soonest)));
        Self { credential: Arc::new(credential), renewal, expiry }
    }
}

#[async_trait]
pub(super) trait Source: Send + Sync {
    type Credential: PartialEq + Send + Sync;

    async fn fetch(&self) -> Fetched<Lease<Self::Credential>>;
}

/// Asks its source only when the credentials at hand are due. If that fails, they serve for as long
/// as they are valid.
pub(super) struct Cached<S: Source> {
    source: S,
    lease: tokio::sync::Mutex<Option<Lease<S::Credential>>>,
}

impl<S: Source> Cached<S> {
    pub fn new(source: S) -> Arc<Self> {
        Arc::new(Self { source, lease: tokio::sync::Mutex::default() })
    }
}

impl<S: Source> std::fmt::Debug for Cached<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Cached")
    }
}

#[async_trait]
impl<S: Source> CredentialProvider for Cached<S> {
    type Credential = S::Credential;

    async fn get_credential(&self) -> object_store::Result<Arc<S::Credential>> {
        let is_ahead = |time: Option<SystemTime>| time.is_none_or(|time| SystemTime::now() < time);
        let mut held = self.lease.lock().await;
        if let Some(lease) = held.as_ref().filter(|lease| is_ahead(lease.renewal)) {
            return Ok(Arc::clone(&lease.credential));
        }
        let lease = match (self.source.fetch().await, held.take()) {
            (Ok(new), Some(old)) if new.credential == old.credential => {
                Lease { credential: old.credential, ..new }
            }
            (Ok(new), _) => new,
            (Err(why), Some(old)) if is_ahead(old.expiry) => {
                tracing::info!("the credentials could not be renewed, but are still valid: {why}");
                let renewal = old.expiry.map(|end| end.min(SystemTime::now() + SHORTEST_USE));
                Lease { renewal: renewal.or(old.renewal), ..old }
            }
            (Err(why), _) => {
                return Err(object_store::Error::Generic { store: "login", source: why.into() });
            }
        };
        Ok(Arc::clone(&held.insert(lease).credential))
    }
}

/// `text`, if it can go into a header. The library panics on one that cannot.
fn header_safe(text: &str) -> Option<String> {
    (!text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())).then(|| text.to_owned())
}

fn timestamp(json: &Value) -> Option<SystemTime> {
    DateTime::parse_from_rfc3339(json.as_str()?).ok().map(SystemTime::from)
}

/// A file of up to [`MOST_BYTES`].
pub(super) fn read_file(path: &str) -> std::io::Result<String> {
    let file = std::io::Read::take(std::fs::File::open(path)?, MOST_BYTES as u64 + 1);
    let text = std::io::read_to_string(file)?;
    if text.len() > MOST_BYTES { Err(std::io::ErrorKind::FileTooLarge.into()) } else { Ok(text) }
}

/// Whether a secret that is sent to `url` stays off the network, or is encrypted on it. Requests
/// for loopback never go to a proxy.
pub(super) fn is_private(url: &Url) -> bool {
    url.scheme() == "https"
        || match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        }
}

/// What a program prints. `words` are its name and its arguments.
async fn run(words: &[String], environment: &[(&str, &str)]) -> Fetched<Vec<u8>> {
    let (program, arguments) = words.split_first().ok_or("the command is empty")?;
    let mut command = Command::new(program);
    command.args(arguments).envs(environment.iter().copied()).stdin(Stdio::null());
    let output = tokio::task::spawn_blocking(move || command.output()).await;
    let output = output.unwrap_or_else(|error| Err(error.into()));
    let output = output.map_err(|error| format!("the login needs `{program}`: {error}"))?;
    if output.status.success() {
        Ok(output.stdout)
    } else {
        Err(format!("the login's `{program}` ended with {}", output.status))
    }
}

/// The body of a successful reply. The transport notes what a failure was, for the retries.
async fn send(http: &HttpClient, request: Builder, body: String) -> Fetched<Bytes> {
    let request = request.body(body.into()).map_err(|_| "a login's URL or header is invalid")?;
    let reply = http.execute(request).await.map_err(|_| "a login service cannot be reached")?;
    if !reply.status().is_success() {
        return Err(format!("a login service answered {}", reply.status().as_u16()));
    }
    let body = Limited::new(reply.into_body(), MOST_BYTES).collect().await;
    Ok(body.map_err(|_| "a login service's reply broke off, or is too long")?.to_bytes())
}

/// `Null` for what is not JSON, so that every field is then missing.
fn json(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap_or_default()
}

fn text<'a>(document: &'a Value, field: &str) -> Fetched<&'a str> {
    document[field].as_str().ok_or_else(|| format!("the credentials file lacks {field}"))
}
