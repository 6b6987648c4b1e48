//! Reads the DLPack capsule of a buffer in host memory.
//!
//! The capsule is never consumed. So it keeps the buffer alive, and releases it when it is freed.
#![allow(unsafe_code)]

use std::slice;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use shardkeep::engine::array::View;
use shardkeep::{DType, Region};

use crate::errors::misuse;

/// DLPack's `kDLCPU`.
const HOST: i32 = 1;

/// DLPack's `DLTensor`, with which a `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: *const u8,
    device_type: i32,
    _device_id: i32,
    rank: i32,
    _type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements, or null for a row-major tensor.
    strides: *const i64,
    byte_offset: u64,
}

/// The view of a tensor whose first element is at `start` in its array, and that element's address.
pub fn locate(
    capsule: &Bound<'_, PyCapsule>,
    start: &[usize],
    dtype: DType,
) -> PyResult<(View, usize)> {
    // SAFETY: a capsule of this name holds a `DLManagedTensor` for as long as it lives.
    let tensor = unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() };
    let has_dtype = usize::from(tensor.bits) == 8 * dtype.size() && tensor.lanes == 1;
    if tensor.device_type != HOST || usize::try_from(tensor.rank) != Ok(start.len()) || !has_dtype {
        return Err(misuse("a tensor of the wrong device, rank or dtype"));
    }
    let per_axis = |numbers: *const i64| {
        // SAFETY: the shape and the strides have a number for each axis, unless they are null.
        (!numbers.is_null()).then(|| unsafe { slice::from_raw_parts(numbers, start.len()) })
    };
    let shape = per_axis(tensor.shape).unwrap_or_default();
    let region = Region::new(start.iter().zip(shape).map(|(&at, &n)| at..at + n as usize));
    let view = match per_axis(tensor.strides) {
        None => View::contiguous(region, dtype),
        Some(strides) => {
            let in_bytes = strides.iter().map(|&stride| stride as isize * dtype.size() as isize);
            View::strided(region, dtype, &Vec::from_iter(in_bytes), false)
        }
    };
    Ok((view, tensor.data as usize + tensor.byte_offset as usize))
}
