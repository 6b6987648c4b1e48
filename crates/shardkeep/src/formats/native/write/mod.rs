//! Saving: plan, feed the arrays to the pipeline, gather each process's share, commit.

mod base;
mod encode;
mod feed;
mod packs;
mod pipeline;
mod plan;
mod share;

pub use encode::Compression;
pub use feed::{Bytes, Feed, Intake, Piece, feed};
pub use pipeline::{WriteOptions, write_share};
pub(crate) use plan::tile_shape;
pub use plan::{ArraySpec, Plan};
pub use share::{Share, assemble};
