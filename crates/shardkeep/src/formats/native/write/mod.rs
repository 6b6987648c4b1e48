//! Saving: plan, feed the arrays to the pipeline, gather each process's report, commit.

mod base;
mod check;
mod encode;
mod feed;
mod pace;
mod packs;
mod part_size;
mod patcher;
mod pipeline;
mod plan;
mod regions;
mod report;
mod session;
mod sizing;
mod worker;

pub use encode::Compression;
pub use feed::{Bytes, Feed, HeldBytes, Piece};
pub use pipeline::WriteOptions;
pub(crate) use plan::tile_shape;
pub use plan::{ArraySpec, Plan};
pub use report::{ProcessReport, assemble};
pub use session::{SaveSession, TransactionName};
