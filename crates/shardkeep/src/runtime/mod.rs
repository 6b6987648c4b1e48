//! What every operation stands on: threads, memory budgets, locations and access to files.

mod control;
pub(crate) mod fetch;
mod files;
mod location;
mod logging;
mod transfer;

pub use control::{Budget, Monitor, map_in_parallel};
pub(crate) use control::{POLL, ThreadGroup};
pub use files::names;
pub(crate) use files::{Files, Listing};
pub use location::{Location, StorageOptions};
pub use logging::{LogSink, log_to};
pub use transfer::Transfer;
