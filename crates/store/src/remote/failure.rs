//! What a failed request means: whether to try again, and what to tell the user.

use std::io::{self, ErrorKind};
use std::time::Duration;

use object_store::Error;
use object_store::client::HttpErrorKind;

use super::address::Cloud;
use super::settings::Settings;
use super::transport::Exchange;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outlook {
    Final,
    /// Likely a mistake in the settings, unless they have worked before.
    Unreachable,
    /// Not understood, and worth a few more tries.
    Unclear,
    Passing,
}

pub(super) struct Failure {
    pub error: io::Error,
    pub outlook: Outlook,
    /// Whether the request may have taken effect, or may yet.
    pub is_in_doubt: bool,
}

/// Codes with which a status of 400 is no fault of the request.
const PASSING_CODES: [&str; 6] = [
    "RequestTimeout",
    "IncompleteBody",
    "BadDigest",
    "XAmzContentSHA256Mismatch",
    "ConditionalRequestConflict",
    "OperationAborted",
];

impl Failure {
    fn new(kind: ErrorKind, message: String, outlook: Outlook, is_in_doubt: bool) -> Self {
        Self { error: io::Error::new(kind, message), outlook, is_in_doubt }
    }

    pub fn stalled(exchange: &Exchange, waited: Duration) -> Self {
        let message = format!("{} stalled for {:.1} s", exchange.server, waited.as_secs_f64());
        Self::new(ErrorKind::TimedOut, message, Outlook::Passing, true)
    }

    pub fn of_request(settings: &Settings, error: &Error, exchange: &Exchange) -> Self {
        use Outlook::{Final, Passing, Unclear, Unreachable};
        let server = &exchange.server;
        let (kind, message, outlook, is_in_doubt) = match (&exchange.broken, exchange.status) {
            (Some((HttpErrorKind::Connect, cause)), _) => {
                (ErrorKind::Other, format!("cannot reach {server}: {cause}"), Unreachable, false)
            }
            (Some((_, cause)), _) => {
                let message = format!("the connection to {server} broke: {cause}");
                (ErrorKind::Other, message, Passing, true)
            }
            (None, Some(status @ 300..)) => return Self::of_refusal(settings, status, exchange),
            // S3 reports some failures in the body of a success.
            (None, Some(_)) => {
                let text = error.to_string();
                let says = |codes: &[&str]| codes.iter().any(|code| text.contains(code));
                if says(&["InternalError", "SlowDown"]) {
                    (ErrorKind::Other, format!("{server} failed midway"), Passing, true)
                } else if says(&["AccessDenied", "Authorization"]) {
                    (ErrorKind::PermissionDenied, "access is denied".into(), Final, false)
                } else if matches!(error, Error::InvalidPath { .. }) {
                    let message = "a name there has `//`, `..` or control characters".into();
                    (ErrorKind::InvalidData, message, Final, false)
                } else {
                    let message = format!("{server} gave a reply that is not an object store's");
                    (ErrorKind::InvalidData, message, Unclear, true)
                }
            }
            (None, None) => (ErrorKind::Other, settings.redact(&error.to_string()), Final, false),
        };
        Self::new(kind, message, outlook, is_in_doubt)
    }

    fn of_refusal(settings: &Settings, status: u16, exchange: &Exchange) -> Self {
        let code = exchange.code.as_deref().unwrap_or_default();
        let (server, bucket) = (&exchange.server, &settings.bucket);
        let answer = format!("{server} answered {status} {code}").trim_end().to_owned();
        if matches!(status, 408 | 429 | 500 | 502..=504 | 506..) || PASSING_CODES.contains(&code) {
            let is_in_doubt = status >= 500 && !matches!(code, "SlowDown" | "ServerBusy");
            return Self::new(ErrorKind::Other, answer, Outlook::Passing, is_in_doubt);
        }
        let (kind, cause) = match (status, code) {
            (_, "NoSuchBucket" | "ContainerNotFound") => {
                (ErrorKind::Other, format!("the bucket {bucket} does not exist"))
            }
            _ if is_misplaced(exchange) => (
                ErrorKind::Other,
                format!(
                    "the region is wrong: the bucket {bucket} is in {}. Set AWS_REGION, or region \
                     in storage_options",
                    exchange.region.as_deref().unwrap_or("another")
                ),
            ),
            (_, "RequestTimeTooSkewed") => (ErrorKind::Other, "this host's clock is wrong".into()),
            (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken" | "InvalidSecurity") => {
                (ErrorKind::PermissionDenied, "the credentials were refused".into())
            }
            (404, _) => (ErrorKind::NotFound, "it does not exist".into()),
            (304 | 412, _) | (409, "BlobAlreadyExists") => {
                (ErrorKind::AlreadyExists, "it exists, or has changed".into())
            }
            (416, _) => (ErrorKind::UnexpectedEof, "it is shorter than that".into()),
            (501, _) => (
                ErrorKind::Unsupported,
                "the server lacks a feature, such as conditional writes".into(),
            ),
            _ => (ErrorKind::Other, "the request was refused".into()),
        };
        Self::new(kind, format!("{cause} ({answer})"), Outlook::Final, false)
    }

    pub fn of_login(settings: &Settings, error: &Error, exchange: &Exchange) -> Self {
        let server = &exchange.server;
        let (cause, outlook) = match (&exchange.broken, exchange.status) {
            (Some(_), _) => (format!("cannot reach {server}"), Outlook::Unreachable),
            (None, Some(status)) => (
                format!("{server} answered {status}"),
                if matches!(status, 429 | 500..) { Outlook::Passing } else { Outlook::Final },
            ),
            (None, None) => match error {
                Error::Generic { source, .. } => (source.to_string(), Outlook::Final),
                _ => (error.to_string(), Outlook::Final),
            },
        };
        let advice = match settings.cloud {
            Cloud::S3 => "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            Cloud::Google => "Set GOOGLE_APPLICATION_CREDENTIALS",
            Cloud::Azure => "Set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN",
        };
        let cause = settings.redact(&cause);
        let message = format!("found no credentials ({cause}). {advice}, or pass storage_options");
        Self::new(ErrorKind::PermissionDenied, message, outlook, false)
    }
}

/// Whether S3 turned a request down for being sent to, or signed for, another region.
pub(super) fn is_misplaced(exchange: &Exchange) -> bool {
    let code = exchange.code.as_deref();
    match exchange.status {
        Some(301) => exchange.region.is_some() || code == Some("PermanentRedirect"),
        Some(400) if code == Some("IllegalLocationConstraintException") => true,
        // The reply to a HEAD has no code.
        Some(400) => {
            exchange.region.is_some() && matches!(code, None | Some("AuthorizationHeaderMalformed"))
        }
        _ => false,
    }
}
