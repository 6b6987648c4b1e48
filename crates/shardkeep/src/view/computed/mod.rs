//! Views whose arrays are computed: means, merged adapters and dequantised weights.
//!
//! Each only gives arrays their formulas. The loader's `compute.rs` does the reading and the sums.

mod adapter;
mod average;
mod dequantised;
mod edit;
mod merged;
