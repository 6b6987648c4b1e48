//! Hands the engine's `tracing` events to the command or the bindings, as lines of text.
//!
//! Rust programs install a subscriber of their own instead. This one takes no lock, so a process
//! may fork at any time.

use std::fmt::{self, Write};

use shardkeep_format::printable;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};

#[derive(Clone, Copy, PartialEq)]
pub enum Severity {
    Detail,
    /// Worth noting, such as a retry.
    Note,
    /// The user must hear of it even without asking for events.
    Warning,
}

/// Where events go. Its methods are called on any thread of the engine.
pub trait LogSink: Send + Sync + 'static {
    /// Whether an event is worth formatting.
    fn wants(&self, severity: Severity) -> bool;

    /// `line` is fit for a terminal.
    fn write(&self, severity: Severity, line: String);
}

/// Sends all later events to `sink`, unless the process already has a subscriber.
pub fn log_to(sink: impl LogSink) {
    let _ = tracing::subscriber::set_global_default(Lines(sink));
    // An event that another thread met meanwhile may have been marked as unwanted.
    tracing::callsite::rebuild_interest_cache();
}

struct Lines<S>(S);

/// The HTTP libraries' events may show a request's headers, and with them a credential.
fn is_our_event(metadata: &Metadata<'_>) -> bool {
    metadata.is_event() && metadata.target().starts_with("shardkeep")
}

fn severity(metadata: &Metadata<'_>) -> Severity {
    match *metadata.level() {
        Level::ERROR | Level::WARN => Severity::Warning,
        Level::INFO => Severity::Note,
        _ => Severity::Detail,
    }
}

impl<S: LogSink> Subscriber for Lines<S> {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if is_our_event(metadata) { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        is_our_event(metadata) && self.0.wants(severity(metadata))
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::DEBUG)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        self.0.write(severity(event.metadata()), printable(line.trim_start()));
    }

    // No span is ever enabled.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
