//! What every operation stands on: threads, memory budgets and locations.

mod control;
pub mod host;
mod location;
mod logging;
mod priority;
pub(crate) mod stream;

#[cfg(test)]
pub(crate) use control::default_memory;
pub use control::{Budget, Monitor, map_in_parallel};
pub(crate) use control::{POLL, ThreadGroup, receive};
pub use location::{Location, StorageOptions};
pub use logging::{LogSink, Severity, log_to};
pub use priority::Urgency;
