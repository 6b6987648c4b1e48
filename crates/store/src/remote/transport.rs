//! Watches the HTTP under `object_store`: whether bytes still move, and what the server answered.
//!
//! The library's errors do not give the status, and their text holds URLs and whole replies, which
//! can hold credentials. So failures are judged and described from what is noted here.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::BodyExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::{ClientOptions, PutPayload};
use serde_json::Value;
use tokio::sync::OnceCell;

use super::window::Window;
use crate::sync::Mutex;

/// An upload shows progress each time that this much has gone to the socket.
const PIECE: usize = 256 << 10;
/// Google has no code for these, so they are known by their messages.
const ZONAL_REFUSALS: [&str; 3] = ["requires appendable objects", "Zonal bucket", "Zonal object"];

tokio::task_local! {
    static WATCHDOG: Arc<Watchdog>;
}

/// What became of the last request of one attempt.
#[derive(Clone, Debug, Default)]
pub(super) struct Exchange {
    /// Host and port. Empty if no request was sent.
    pub server: String,
    pub status: Option<u16>,
    /// The service's name for the error, such as `NoSuchBucket`. A success can hold one too.
    pub code: Option<String>,
    /// Where S3 says that the bucket is.
    pub region: Option<String>,
    pub retry_after: Option<Duration>,
    /// Azure may still be copying when it answers.
    pub copy_status: Option<String>,
    /// Whether Azure says that the name is a directory's.
    pub is_directory: bool,
    /// Whether Google says that its zonal buckets do not take such a request.
    pub is_zonal: bool,
    pub broken: Option<(HttpErrorKind, String)>,
}

impl Exchange {
    /// Empty if there is none.
    pub fn code(&self) -> &str {
        self.code.as_deref().unwrap_or_default()
    }

    /// The reply, for a message.
    pub fn answer(&self) -> String {
        let server = &self.server;
        let status = self.status.unwrap_or_default();
        format!("{server} answered {status} {}", self.code()).trim_end().to_owned()
    }
}

/// Cuts off an attempt in which no byte moves, and keeps its [`Exchange`].
pub(super) struct Watchdog {
    /// These are told of the bytes that move.
    uploads: Arc<Window>,
    downloads: Arc<Window>,
    moved: Mutex<Instant>,
    exchange: Mutex<Exchange>,
}

impl Watchdog {
    /// The outcome of `work`, unless no byte moved for `timeout`.
    pub async fn run<T>(
        work: impl Future<Output = T>,
        timeout: Duration,
        uploads: &Arc<Window>,
        downloads: &Arc<Window>,
    ) -> (Option<T>, Exchange) {
        let watchdog = Arc::new(Self {
            uploads: Arc::clone(uploads),
            downloads: Arc::clone(downloads),
            moved: Mutex::new(Instant::now()),
            exchange: Mutex::default(),
        });
        let mut work = Box::pin(WATCHDOG.scope(Arc::clone(&watchdog), work));
        let outcome = loop {
            let left = timeout.saturating_sub(watchdog.moved.lock().elapsed());
            if left.is_zero() {
                break None;
            }
            if let Ok(outcome) = tokio::time::timeout(left, &mut work).await {
                break Some(outcome);
            }
        };
        (outcome, std::mem::take(&mut watchdog.exchange.lock()))
    }

    fn note_progress(&self) {
        *self.moved.lock() = Instant::now();
    }

    fn note_break(&self, error: HttpError) -> HttpError {
        let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        self.exchange.lock().broken = Some((error.kind(), cause));
        error
    }
}

/// A part of a request's body, which is dropped when it has been sent.
struct TrackedBytes(Bytes, Arc<Watchdog>);

impl AsRef<[u8]> for TrackedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for TrackedBytes {
    fn drop(&mut self) {
        self.1.note_progress();
        self.1.uploads.note_moved(self.0.len());
    }
}

#[derive(Debug)]
pub(super) struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Watched(super::proxies::client(options)?)))
    }
}

/// A client that is set up by its first request, as reading the system's certificates takes a while.
pub(super) fn lazy_client(options: ClientOptions) -> HttpClient {
    HttpClient::new(Lazy(options, OnceCell::new()))
}

#[derive(Debug)]
struct Lazy(ClientOptions, OnceCell<HttpClient>);

#[async_trait]
impl HttpService for Lazy {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let client = self.1.get_or_try_init(async || Connector.connect(&self.0)).await;
        client
            .map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?
            .execute(request)
            .await
    }
}

#[derive(Debug)]
struct Watched(HttpClient);

#[async_trait]
impl HttpService for Watched {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let Ok(watchdog) = WATCHDOG.try_with(Arc::clone) else {
            return self.0.execute(request).await;
        };
        let authority = request.uri().authority().map_or("", |authority| authority.as_str());
        let server = authority.rsplit('@').next().unwrap_or_default().to_owned();
        *watchdog.exchange.lock() = Exchange { server, ..Exchange::default() };
        let length = request.body().content_length();
        let is_tracked = length > PIECE && request.body().as_bytes().is_none();
        if is_tracked {
            let mut pieces = Vec::new();
            while let Some(frame) = request.body_mut().frame().await {
                let data = frame?.into_data().unwrap_or_default();
                let piece = |piece| TrackedBytes(data.slice_ref(piece), Arc::clone(&watchdog));
                pieces.extend(data.chunks(PIECE).map(piece).map(Bytes::from_owner));
            }
            *request.body_mut() = PutPayload::from_iter(pieces).into();
        }
        // These can fail after the status has been sent, and then say so in the body.
        let is_copy = request.headers().contains_key("x-amz-copy-source");
        let may_fail_late = is_copy || request.method() == http::Method::POST;
        let response = self.0.execute(request).await.map_err(|error| watchdog.note_break(error))?;
        watchdog.note_progress();
        if !is_tracked {
            watchdog.uploads.note_moved(length);
        }
        let (mut head, body) = response.into_parts();
        let header = |name: &str| word(head.headers.get(name)?.to_str().ok()?);
        {
            let mut exchange = watchdog.exchange.lock();
            exchange.status = Some(head.status.as_u16());
            exchange.code = header("x-ms-error-code");
            exchange.region = header("x-amz-bucket-region");
            exchange.copy_status = header("x-ms-copy-status");
            exchange.is_directory = header("x-ms-resource-type").as_deref() == Some("directory");
            exchange.retry_after =
                header("retry-after").and_then(|text| text.parse().ok()).map(Duration::from_secs);
        }
        let (on_frame, on_error) = (Arc::clone(&watchdog), Arc::clone(&watchdog));
        let body = body.map_frame(move |frame| {
            on_frame.note_progress();
            on_frame.downloads.note_moved(frame.data_ref().map_or(0, Bytes::len));
            frame
        });
        let body = HttpResponseBody::new(body.map_err(move |error| on_error.note_break(error)));
        if head.status.is_success() && !may_fail_late {
            return Ok(HttpResponse::from_parts(head, body));
        }
        let mut body = body.bytes().await?;
        let text = String::from_utf8_lossy(&body).into_owned();
        let mut exchange = watchdog.exchange.lock();
        exchange.code = exchange.code.take().or_else(|| error_code(&text));
        exchange.region = exchange.region.take().or_else(|| elements(&text, "<Region>").next());
        exchange.is_zonal = ZONAL_REFUSALS.iter().any(|words| text.contains(words));
        if is_copy && head.status.is_success() && text.contains("<Error") {
            // The library would take it for a success, unless it has one of two codes.
            head.status = http::StatusCode::INTERNAL_SERVER_ERROR;
        } else if text.contains("<CompleteMultipartUploadResult") || text.contains("<DeleteResult")
        {
            // The library looks for those two codes in all of the reply, which repeats keys. So
            // each gets a character reference, which an XML parser reads as the same text.
            let text = text.replace("SlowDown", "&#83;lowDown");
            body = text.replace("InternalError", "&#73;nternalError").into();
        }
        Ok(HttpResponse::from_parts(head, body.into()))
    }
}

/// The code in an error of XML or of OAuth. In the reply to a batch of deletions it is the first that
/// matters: an object that is already gone does not.
pub(super) fn error_code(body: &str) -> Option<String> {
    let codes: Vec<_> = elements(body, "<Code>").collect();
    let matters = |code: &&String| !matches!(code.as_str(), "BlobNotFound" | "NoSuchKey");
    let in_json = || word(serde_json::from_str::<Value>(body).ok()?["error"].as_str()?);
    codes.iter().find(matters).or(codes.first()).cloned().or_else(in_json)
}

/// The words that follow `tag`.
fn elements(xml: &str, tag: &str) -> impl Iterator<Item = String> {
    xml.split(tag).skip(1).filter_map(|rest| word(rest.split_once('<')?.0))
}

/// `text`, if it is fit for a message and for a host name.
pub(super) fn word(text: &str) -> Option<String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    (is_plain && (1..=64).contains(&text.len())).then(|| text.to_owned())
}
