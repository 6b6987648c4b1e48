//! Dtypes, casts, regions, strided copies and the memory that they work on.

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("Shardkeep needs a 64-bit, little-endian target");

mod capacity;
mod cast;
mod control_groups;
mod dtype;
mod folding;
mod grid;
mod low_rank;
mod memory;
mod minifloat;
mod nonfinite;
mod output;
mod region;
mod sharing;
mod strided;
mod sums;
mod transpose;

pub use capacity::{ensure_capacity, free_memory};
pub use cast::{Cast, Casting, LossyCast, Scaling};
pub use dtype::DType;
pub use folding::Folding;
pub use grid::Grid;
pub use low_rank::{Lines, LowRank};
pub use memory::{Arena, Buffer, PAGE, prefetch};
pub use nonfinite::{COUNTED_BLOCK, count_nonfinite};
pub use output::OutputArray;
pub use region::{Dims, Region, byte_size};
pub use sharing::{Allotment, GroupId, share_of_cores, share_of_memory};
pub use strided::View;
pub use sums::{Factors, Products, add_elements, round_sums, widen};
pub use transpose::copy_to_row_major;
