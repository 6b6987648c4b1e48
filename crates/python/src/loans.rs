//! Lends the memory of arrays to the engine's threads, which must never free a Python object.
//!
//! pyo3 would put an object that is dropped without the GIL into one list for the whole process. A
//! child that is forked while a thread holds that list's lock then hangs in its first save. So each
//! operation has a channel of its own, on which arrays come back to a thread that has the GIL.
#![allow(unsafe_code, clippy::disallowed_methods, clippy::disallowed_types)]

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::{mem, slice};

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use shardkeep::DType;
use shardkeep::engine::array::View;
use shardkeep::engine::store::sync::Mutex;
use shardkeep::engine::{self, Bytes};

use crate::buffers::region_of;
use crate::dlpack;
use crate::monitor::polling;

/// A copy of so few bytes takes less memory than the objects that a loan of a JAX shard keeps alive.
const LARGEST_COPIED: usize = 2 << 10;

/// The arrays that one operation has lent. It must be dropped after all that may still hold one.
pub struct Loans {
    returns: Sender<Py<PyAny>>,
    returned: Mutex<Receiver<Py<PyAny>>>,
}

impl Loans {
    pub fn new() -> Self {
        let (returns, returned) = mpsc::channel();
        Self { returns, returned: Mutex::new(returned) }
    }

    /// Lends a NumPy array or a DLPack capsule, in any memory order, for reading.
    ///
    /// # Safety
    ///
    /// Nothing may write to the array's memory until the engine has dropped the bytes. The package
    /// ensures that for its own copies and for JAX's buffers, which never change. It lends a user's
    /// NumPy array only while the user's call blocks, and `save` tells users that their other
    /// threads must leave it alone. As a second defence the engine only copies and hashes these
    /// bytes, and takes the checksum of what it stores from its own copy.
    pub unsafe fn lend<T>(
        &self,
        array: Bound<'_, T>,
        start: &[usize],
        dtype: DType,
    ) -> PyResult<(View, Bytes)> {
        let array = array.into_any();
        let (view, first) = match array.cast::<PyCapsule>() {
            Ok(capsule) => dlpack::locate(capsule, start, dtype)?,
            Err(_) => locate(array.cast()?, start, dtype)?,
        };
        let address = first - view.origin();
        let len = view.span();
        if len == 0 {
            return Ok((view, Arc::new([])));
        }
        if len <= LARGEST_COPIED {
            // SAFETY: this is the span of the array's elements, and the array is alive.
            let copy = unsafe { slice::from_raw_parts(address as *const u8, len) }.to_vec();
            return Ok((view, Arc::new(copy)));
        }
        let lent =
            Lent { address, len, owner: Some(array.unbind()), returns: self.returns.clone() };
        Ok((view, Arc::new(lent)))
    }

    /// Lets go of the arrays that the engine is done with.
    pub fn collect(&self, _attached: Python<'_>) {
        // Freeing an array can run any Python code, so it happens outside the lock.
        let returned: Vec<_> = self.returned.lock().try_iter().collect();
        drop(returned);
    }

    /// As [`interruptible`](crate::monitor::interruptible), and collects arrays meanwhile.
    pub fn collecting<T: Send>(
        &self,
        py: Python<'_>,
        monitor: &engine::Monitor,
        work: impl FnOnce() -> shardkeep::Result<T> + Send,
    ) -> PyResult<T> {
        polling(py, monitor, work, || self.collect(py))
    }
}

/// The view of an array whose first element is at `start`, and that element's address.
fn locate(
    array: &Bound<'_, PyUntypedArray>,
    start: &[usize],
    dtype: DType,
) -> PyResult<(View, usize)> {
    let big_endian = array.dtype().is_native_byteorder() == Some(false);
    let view = View::strided(region_of(array, start, dtype)?, dtype, array.strides(), big_endian);
    // SAFETY: the pointer is that of a live array object.
    Ok((view, unsafe { (*array.as_array_ptr()).fields.data } as usize))
}

/// The bytes of an array, kept alive.
struct Lent {
    address: usize,
    len: usize,
    owner: Option<Py<PyAny>>,
    returns: Sender<Py<PyAny>>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: this is the span of the array's elements, which `owner` keeps allocated, and the
        // caller of `lend` has promised that nothing writes to it.
        unsafe { slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        // If the lender were gone, leaking the array would be the only safe thing to do here.
        mem::forget(self.owner.take().map(|owner| self.returns.send(owner)));
    }
}
