//! What a failed request means: whether to try again, and what to tell the user.

use std::io::{self, ErrorKind};
use std::time::Duration;

use object_store::Error;
use object_store::client::HttpErrorKind;

use self::Effect::{InDoubt, NoEffect};
use super::address::Cloud;
use super::settings::Settings;
use super::transport::Exchange;

/// How long a failure is worth trying again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Permanent,
    /// Likely a mistake in the settings, unless they have worked before.
    Unreachable,
    /// Not understood, and worth a few more tries.
    Unclear,
    Transient,
}

/// What a failed request has done on the server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    NoEffect,
    /// It may have been carried out, or may be yet.
    InDoubt,
}

pub(super) struct Failure {
    pub error: io::Error,
    pub class: Class,
    pub effect: Effect,
}

/// The cause of an error that other `storage_options` could cure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NeedsOptions(pub(super) String);

impl NeedsOptions {
    pub fn caused(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Self>())
    }
}

/// Codes with which a service asks for fewer requests. It has not carried out this one.
const THROTTLING_CODES: [&str; 7] = [
    "SlowDown",
    "ServerBusy",
    "Throttling",
    "ThrottlingException",
    "RequestThrottled",
    "RequestLimitExceeded",
    "TooManyRequestsException",
];

/// Other codes that are no fault of the request, whatever the status.
const TRANSIENT_CODES: [&str; 10] = [
    "RequestTimeout",
    "IncompleteBody",
    "BadDigest",
    "XAmzContentSHA256Mismatch",
    "ConditionalRequestConflict",
    "OperationAborted",
    "OperationTimedOut",
    "InternalError",
    "ServiceUnavailable",
    "IDPCommunicationError",
];

pub(super) fn is_throttled(exchange: &Exchange) -> bool {
    exchange.status == Some(429) || THROTTLING_CODES.contains(&exchange.code())
}

pub(super) fn is_transient(exchange: &Exchange) -> bool {
    matches!(exchange.status, Some(408 | 500 | 502..=504 | 506..))
        || is_throttled(exchange)
        || TRANSIENT_CODES.contains(&exchange.code())
}

impl Failure {
    fn new(
        kind: ErrorKind,
        message: impl Into<Box<dyn std::error::Error + Send + Sync>>,
        class: Class,
        effect: Effect,
    ) -> Self {
        Self { error: io::Error::new(kind, message), class, effect }
    }

    pub fn stalled(exchange: &Exchange, waited: Duration) -> Self {
        let message = format!("{} stalled for {:.1} s", exchange.server, waited.as_secs_f64());
        Self::new(ErrorKind::TimedOut, message, Class::Transient, InDoubt)
    }

    pub fn of_request(settings: &Settings, error: &Error, exchange: &Exchange) -> Self {
        use Class::{Permanent, Transient, Unclear, Unreachable};
        let server = &exchange.server;
        let (kind, message, class, effect) = match (&exchange.broken, exchange.status) {
            (Some((HttpErrorKind::Connect, cause)), _) => {
                (ErrorKind::Other, format!("cannot reach {server}: {cause}"), Unreachable, NoEffect)
            }
            (Some((_, cause)), _) => {
                let message = format!("the connection to {server} broke: {cause}");
                (ErrorKind::Other, message, Transient, InDoubt)
            }
            (None, Some(status @ 300..)) => return Self::of_refusal(settings, status, exchange),
            (None, Some(_)) if exchange.is_directory => {
                (ErrorKind::NotFound, "it is a directory".into(), Permanent, NoEffect)
            }
            // A copy, a completion or a batch can fail in the body of a success.
            (None, Some(_)) => {
                let code = exchange.code();
                if code == "AccessDenied" || code.starts_with("Authorization") {
                    (ErrorKind::PermissionDenied, "access is denied".into(), Permanent, NoEffect)
                } else if !code.is_empty() {
                    let class = if is_transient(exchange) { Transient } else { Unclear };
                    (
                        ErrorKind::Other,
                        format!("{server} failed midway with {code}"),
                        class,
                        InDoubt,
                    )
                } else if matches!(error, Error::InvalidPath { .. }) {
                    let message = "a name there has `//`, `..` or control characters".into();
                    (ErrorKind::InvalidData, message, Permanent, NoEffect)
                } else {
                    let message = format!("{server} gave a reply that is not an object store's");
                    (ErrorKind::InvalidData, message, Unclear, InDoubt)
                }
            }
            (None, None) => {
                (ErrorKind::Other, settings.redact(&error.to_string()), Permanent, NoEffect)
            }
        };
        Self::new(kind, message, class, effect)
    }

    fn of_refusal(settings: &Settings, status: u16, exchange: &Exchange) -> Self {
        let code = exchange.code();
        let answer = exchange.answer();
        let bucket = &settings.bucket;
        if is_transient(exchange) {
            let effect = if status >= 500 && !is_throttled(exchange) { InDoubt } else { NoEffect };
            return Self::new(ErrorKind::Other, answer, Class::Transient, effect);
        }
        let (kind, cause) = match (status, code) {
            (_, "NoSuchBucket" | "ContainerNotFound") => {
                (ErrorKind::Other, format!("the bucket {bucket} does not exist"))
            }
            _ if is_wrong_region(exchange) => {
                let region = exchange.region.as_deref().unwrap_or("another");
                let message = format!(
                    "the region is wrong: the bucket {bucket} is in {region}. Set that as region \
                     in storage_options ({answer})"
                );
                return Self::new(
                    ErrorKind::Other,
                    NeedsOptions(message),
                    Class::Permanent,
                    NoEffect,
                );
            }
            (400, _) if exchange.is_zonal => {
                let cause = format!(
                    "the bucket {bucket} is zonal (a Rapid Bucket), and takes only appendable \
                     objects, which Shardkeep does not write. Use a regional bucket"
                );
                (ErrorKind::Other, cause)
            }
            (_, "RequestTimeTooSkewed") => (ErrorKind::Other, "this host's clock is wrong".into()),
            (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken" | "InvalidSecurity") => {
                (ErrorKind::PermissionDenied, "the credentials were refused".into())
            }
            (404, _) => (ErrorKind::NotFound, "it does not exist".into()),
            (304 | 412, _) | (409, "BlobAlreadyExists") => {
                (ErrorKind::AlreadyExists, "it exists, or has changed".into())
            }
            (409, "DirectoryIsNotEmpty") => {
                (ErrorKind::DirectoryNotEmpty, "it is not empty".into())
            }
            (416, _) => (ErrorKind::UnexpectedEof, "it is shorter than that".into()),
            (501, _) => (
                ErrorKind::Unsupported,
                "the server lacks a feature, such as conditional writes".into(),
            ),
            _ => (ErrorKind::Other, "the request was refused".into()),
        };
        Self::new(kind, format!("{cause} ({answer})"), Class::Permanent, NoEffect)
    }

    pub fn of_login(settings: &Settings, error: &Error, exchange: &Exchange) -> Self {
        let server = &exchange.server;
        let (cause, class) = match (&exchange.broken, exchange.status) {
            (Some(_), _) => (format!("cannot reach {server}"), Class::Unreachable),
            (None, Some(_)) if is_transient(exchange) => {
                let message = format!("cannot log in: {}", exchange.answer());
                return Self::new(ErrorKind::PermissionDenied, message, Class::Transient, NoEffect);
            }
            // STS also says this when it could not fetch the identity provider's keys in time.
            (None, Some(_)) if exchange.code() == "InvalidIdentityToken" => {
                (exchange.answer(), Class::Unclear)
            }
            (None, Some(..300)) => (format!("{server} gave none"), Class::Permanent),
            (None, Some(_)) => (exchange.answer(), Class::Permanent),
            (None, None) => match error {
                Error::Generic { source, .. } => (source.to_string(), Class::Permanent),
                _ => (error.to_string(), Class::Permanent),
            },
        };
        let advice = match settings.cloud {
            Cloud::S3 => "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            Cloud::Google => "Set GOOGLE_APPLICATION_CREDENTIALS",
            Cloud::Azure => "Set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN",
        };
        let cause = settings.redact(&cause);
        let message = format!("found no credentials ({cause}). {advice}, or pass storage_options");
        Self::new(ErrorKind::PermissionDenied, NeedsOptions(message), class, NoEffect)
    }
}

/// Whether S3 turned a request down for being sent to, or signed for, another region.
pub(super) fn is_wrong_region(exchange: &Exchange) -> bool {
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
