//! Saving: plan, feed the arrays to the pipeline, gather each process's report, commit.

mod base;
mod encode;
mod feed;
mod packs;
mod pipeline;
mod plan;
mod report;

pub use encode::Compression;
pub use feed::{Bytes, Feed, Intake, Piece, feed};
pub use pipeline::{WriteOptions, write_tiles};
pub(crate) use plan::tile_shape;
pub use plan::{ArraySpec, Plan};
pub use report::{ProcessReport, assemble};
