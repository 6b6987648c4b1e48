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
    HttpResponseBody, HttpService, ReqwestConnector,
};
use object_store::{ClientOptions, PutPayload};

use crate::sync::Mutex;

/// An upload shows progress each time that this much has gone to the socket.
const PIECE: usize = 256 << 10;

tokio::task_local! {
    static WATCH: Arc<Watch>;
}

/// What became of the last request of one attempt.
#[derive(Clone, Debug, Default)]
pub(super) struct Exchange {
    /// Host and port. Empty if no request was sent.
    pub server: String,
    pub status: Option<u16>,
    /// The service's name for the error, such as `NoSuchBucket`.
    pub code: Option<String>,
    /// Where S3 says that the bucket is.
    pub region: Option<String>,
    pub retry_after: Option<Duration>,
    /// Azure may still be copying when it answers.
    pub copy_status: Option<String>,
    pub broken: Option<(HttpErrorKind, String)>,
}

#[derive(Debug)]
pub(super) struct Watch {
    moved: Mutex<Instant>,
    exchange: Mutex<Exchange>,
}

impl Watch {
    /// The outcome of `work`, unless no byte moved for `patience`.
    pub async fn run<T>(
        work: impl Future<Output = T>,
        patience: Duration,
    ) -> (Option<T>, Exchange) {
        let watch =
            Arc::new(Self { moved: Mutex::new(Instant::now()), exchange: Mutex::default() });
        let mut work = Box::pin(WATCH.scope(Arc::clone(&watch), work));
        let outcome = loop {
            let left = patience.saturating_sub(watch.moved.lock().elapsed());
            if left.is_zero() {
                break None;
            }
            if let Ok(outcome) = tokio::time::timeout(left, &mut work).await {
                break Some(outcome);
            }
        };
        (outcome, std::mem::take(&mut watch.exchange.lock()))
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
struct Piece(Bytes, Arc<Watch>);

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.1.note_progress();
    }
}

#[derive(Debug)]
pub(super) struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Watched(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct Watched(HttpClient);

#[async_trait]
impl HttpService for Watched {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let Ok(watch) = WATCH.try_with(Arc::clone) else { return self.0.execute(request).await };
        let authority = request.uri().authority().map_or("", |authority| authority.as_str());
        let server = authority.rsplit('@').next().unwrap_or_default().to_owned();
        *watch.exchange.lock() = Exchange { server, ..Exchange::default() };
        if request.body().content_length() > PIECE && request.body().as_bytes().is_none() {
            let mut pieces = Vec::new();
            while let Some(frame) = request.body_mut().frame().await {
                let data = frame?.into_data().unwrap_or_default();
                let piece = |piece| Piece(data.slice_ref(piece), Arc::clone(&watch));
                pieces.extend(data.chunks(PIECE).map(piece).map(Bytes::from_owner));
            }
            *request.body_mut() = PutPayload::from_iter(pieces).into();
        }
        let response = self.0.execute(request).await.map_err(|error| watch.note_break(error))?;
        watch.note_progress();
        let (head, body) = response.into_parts();
        let header = |name: &str| word(head.headers.get(name)?.to_str().ok()?);
        {
            let mut exchange = watch.exchange.lock();
            exchange.status = Some(head.status.as_u16());
            exchange.code = header("x-ms-error-code");
            exchange.region = header("x-amz-bucket-region");
            exchange.copy_status = header("x-ms-copy-status");
            exchange.retry_after =
                header("retry-after").and_then(|text| text.parse().ok()).map(Duration::from_secs);
        }
        if head.status.is_success() {
            let other = Arc::clone(&watch);
            let body = body.map_frame(move |frame| {
                other.note_progress();
                frame
            });
            let body = HttpResponseBody::new(body.map_err(move |error| watch.note_break(error)));
            return Ok(HttpResponse::from_parts(head, body));
        }
        let body = body.bytes().await.map_err(|error| watch.note_break(error))?;
        let (text, mut exchange) = (String::from_utf8_lossy(&body), watch.exchange.lock());
        exchange.code = exchange.code.take().or_else(|| element(&text, "Code"));
        exchange.region = exchange.region.take().or_else(|| element(&text, "Region"));
        Ok(HttpResponse::from_parts(head, body.clone().into()))
    }
}

fn element(xml: &str, name: &str) -> Option<String> {
    word(xml.split_once(&format!("<{name}>"))?.1.split_once('<')?.0)
}

/// `text`, if it is fit for a message and for a host name.
pub(super) fn word(text: &str) -> Option<String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    (is_plain && (1..=64).contains(&text.len())).then(|| text.to_owned())
}
