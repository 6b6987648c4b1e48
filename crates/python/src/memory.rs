//! A tree in memory, as the source of a conversion.
#![allow(unsafe_code, clippy::disallowed_methods, clippy::disallowed_types)]

use std::sync::Arc;

use pyo3::prelude::*;
use shardkeep::engine::format::ArrayInfo;
use shardkeep::engine::store::sync::Mutex;
use shardkeep::engine::{HostPiece, Lender, Source};
use shardkeep::{DType, Error, Region};

use crate::buffers::DTypeName;
use crate::errors::{misuse, raise};
use crate::feed::Piece;
use crate::loans::Loans;
use crate::records::record;
use crate::trees::{Entry, Objects, to_role, to_tree};

record! { struct StoredArray<'py> { shape: Vec<usize>, dtype: DTypeName, role: Bound<'py, PyAny> } }
record! {
    struct TreeInMemory<'py> {
        tree: Vec<Entry<'py>>,
        arrays: Vec<StoredArray<'py>>,
        objects: Objects,
        lend: Bound<'py, PyAny>,
    }
}

/// It is made and dropped with the GIL, by a thread that waits for those that use it.
struct PythonLender {
    lend: Py<PyAny>,
    dtypes: Vec<DType>,
    loans: Loans,
    failure: Mutex<Option<PyErr>>,
}

impl PythonLender {
    fn ask(&self, py: Python<'_>, wanted: &[(usize, Region)]) -> PyResult<Vec<HostPiece>> {
        self.loans.collect(py);
        let boxes = wanted.iter().map(|(array, region)| (array, region.start(), region.shape()));
        let pieces: Vec<Piece<'_>> =
            self.lend.bind(py).call1((Vec::from_iter(boxes),))?.extract()?;
        let lend = |Piece { array, start, elements }| {
            let dtype = *self.dtypes.get(array).ok_or_else(|| misuse("an unknown array"))?;
            // SAFETY: these are JAX's buffers, copies, or the NumPy arrays of a caller who waits.
            let (view, bytes) = unsafe { self.loans.lend(elements, &start, dtype)? };
            Ok(HostPiece { array, view, bytes })
        };
        pieces.into_iter().map(lend).collect()
    }
}

impl Lender for PythonLender {
    fn lend(&self, wanted: &[(usize, Region)]) -> shardkeep::Result<Vec<HostPiece>> {
        Python::attach(|py| {
            self.ask(py, wanted).map_err(|error| {
                self.failure.lock().get_or_insert(error);
                Error::Cancelled
            })
        })
    }
}

impl TreeInMemory<'_> {
    /// Runs `work` on the tree as a source. An error in fetching its elements comes first.
    pub fn with_source<T>(self, work: impl FnOnce(&Source) -> PyResult<T>) -> PyResult<T> {
        let info = |StoredArray { shape, dtype, role }| {
            Ok(ArrayInfo { shape: shape.into(), dtype: dtype.0, role: to_role(&role)? })
        };
        let arrays = self.arrays.into_iter().map(info).collect::<PyResult<Vec<_>>>()?;
        let lender = Arc::new(PythonLender {
            lend: self.lend.unbind(),
            dtypes: arrays.iter().map(|info| info.dtype).collect(),
            loans: Loans::new(),
            failure: Mutex::default(),
        });
        let objects = self.objects.into_engine();
        let source = Source::in_memory(to_tree(&self.tree)?, arrays, objects, lender.clone());
        let result = source.map_err(raise).and_then(|source| work(&source));
        let failure = lender.failure.lock().take();
        failure.map_or(result, Err)
    }
}
