//! Live weights: a publisher appends versions to a log in a folder, and subscribers follow it.
//!
//! Each position of the log is committed by the exclusive creation of its record, after all that
//! the record refers to is durable. A publisher starts with a claim, which is a record without a
//! version. That takes the position that an earlier publisher would use next, and so stops it.
//!
//! The newest version is the one at the highest position, whatever its number. A patch names its
//! base by a random id, so two histories that use the same numbers are never mixed.

mod host_copy;
mod log;
mod publication;
mod publisher;
mod replica;
mod route;
mod scan;
mod subscription;
mod sweep;
mod uploads;

pub use log::{Log, LogListing};
pub use publication::{Draft, PatchReport, Publication};
pub use publisher::Publisher;
pub use replica::Arrived;
pub use subscription::Subscription;
