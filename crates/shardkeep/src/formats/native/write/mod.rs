//! Saving: plan, feed the arrays to the pipeline, gather each process's report, commit.

pub(crate) mod agreement;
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
mod replica;
mod report;
mod session;
mod shared;
mod sizing;
mod worker;

pub use encode::Compression;
pub use feed::{Bytes, Feed, HeldBytes, Piece};
pub(crate) use feed::{HeldPiece, Intake, feed};
pub(crate) use part_size::fit_parts_to_job;
pub use plan::{ArraySpec, Plan};
pub(crate) use plan::{SHORTEST_ROW, TILE_BYTES, tile_shape};
pub(crate) use replica::PackCopy;
pub use report::{ProcessReport, assemble};
pub use session::{Existing, SaveSession, TransactionName};
pub use shared::WriteOptions;
