//! The memory of NumPy arrays, which the engine allocates and fills.
#![allow(unsafe_code)]

use std::slice;

use numpy::ndarray::ArrayView1;
use numpy::npyffi::NPY_ARRAY_WRITEABLE;
use numpy::{PyArray1, PyArrayDescrMethods, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use shardkeep::engine::array::{Arena, Buffer, Cast, ensure_capacity};
use shardkeep::engine::store::sync::Mutex;
use shardkeep::engine::{Budget, map_in_parallel};
use shardkeep::{Casting, DType, Error, Region};

use crate::errors::{misuse, raise};

/// A dtype, which crosses the boundary as its name.
pub struct DTypeName(pub DType);

impl FromPyObject<'_, '_> for DTypeName {
    type Error = PyErr;

    fn extract(name: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        DType::from_name(name.extract()?).map(Self).ok_or_else(|| misuse("an unknown dtype"))
    }
}

/// A member of the package's `Casting`, which is a string.
pub struct CastingName(pub Casting);

impl FromPyObject<'_, '_> for CastingName {
    type Error = PyErr;

    fn extract(name: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match name.extract()? {
            "exact" => Ok(Self(Casting::Exact)),
            "checked" => Ok(Self(Casting::Checked)),
            "unsafe" => Ok(Self(Casting::Unsafe)),
            _ => Err(misuse("an unknown casting")),
        }
    }
}

#[pyfunction]
pub fn dtype_names(py: Python<'_>) -> Vec<(&'static str, bool)> {
    // The package calls this as it is imported. NumPy's C API is looked up on first use, under a lock
    // that a child could inherit as held, so that first use is made here and not beside a fork.
    PyArray1::<u8>::zeros(py, 0, false).dtype().itemsize();
    DType::ALL.iter().map(|dtype| (dtype.name(), dtype.is_float())).collect()
}

/// The region that `array` holds, if its first element is at `start`.
pub fn region_of(
    array: &Bound<'_, PyUntypedArray>,
    start: &[usize],
    dtype: DType,
) -> PyResult<Region> {
    if start.len() != array.ndim() || array.dtype().itemsize() != dtype.size() {
        return Err(misuse("an array of the wrong rank or dtype"));
    }
    Ok(Region::new(start.iter().zip(array.shape()).map(|(&start, &n)| start..start + n)))
}

/// The bytes of a writable, row-major array.
///
/// # Safety
///
/// Nothing else may use the array's memory for as long as the result lives.
#[allow(clippy::mut_from_ref)]
pub unsafe fn borrow_mut<'a>(array: &'a Bound<'_, PyUntypedArray>) -> PyResult<&'a mut [u8]> {
    // SAFETY: the pointer is that of a live array object.
    let (data, flags) =
        unsafe { ((*array.as_array_ptr()).fields.data, (*array.as_array_ptr()).fields.flags) };
    if !array.is_c_contiguous() || flags & NPY_ARRAY_WRITEABLE == 0 {
        return Err(misuse("an array that is not writable and row-major"));
    }
    // SAFETY: a row-major array has just these bytes, and the caller vouches for their sole use.
    Ok(unsafe { slice::from_raw_parts_mut(data.cast(), array.len() * array.dtype().itemsize()) })
}

/// The base object of an array from `allocate`.
#[pyclass(frozen, module = "shardkeep._engine")]
struct Memory(Buffer);

fn into_array(py: Python<'_>, buffer: Buffer) -> PyResult<Bound<'_, PyArray1<u8>>> {
    let memory = Bound::new(py, Memory(buffer))?;
    // SAFETY: `memory` becomes the array's base. It never moves, frees or uses the bytes before then.
    Ok(unsafe {
        PyArray1::borrow_from_array(
            &ArrayView1::from(&memory.get().0[..]),
            memory.clone().into_any(),
        )
    })
}

fn new_buffers(sizes: &[usize]) -> PyResult<Vec<Buffer>> {
    let total = sizes.iter().fold(0, |sum, &size| size.saturating_add(sum));
    ensure_capacity(total).map_err(|error| PyMemoryError::new_err(error.to_string()))?;
    let mut arena = Arena::new(total);
    let out_of_memory = |size| PyMemoryError::new_err(format!("cannot allocate {size} bytes"));
    sizes.iter().map(|&size| arena.allocate(size).map_err(|_| out_of_memory(size))).collect()
}

#[pyfunction]
pub fn allocate(py: Python<'_>, sizes: Vec<usize>) -> PyResult<Vec<Bound<'_, PyArray1<u8>>>> {
    new_buffers(&sizes)?.into_iter().map(|buffer| into_array(py, buffer)).collect()
}

#[pyfunction]
pub fn duplicate<'py>(
    py: Python<'py>,
    arrays: Vec<Bound<'py, PyArray1<u8>>>,
) -> PyResult<Vec<Bound<'py, PyArray1<u8>>>> {
    // SAFETY: `arrays` keeps them alive, and the package passes only JAX's buffers, which never change.
    let sources = arrays.iter().map(|array| unsafe { array.as_slice() });
    let sources = sources.collect::<Result<Vec<_>, _>>().map_err(|_| misuse("a strided array"))?;
    let mut copies = new_buffers(&Vec::from_iter(sources.iter().map(|source| source.len())))?;
    py.detach(|| copy_on_all_cores(&sources, &mut copies)).map_err(raise)?;
    copies.into_iter().map(|buffer| into_array(py, buffer)).collect()
}

fn copy_on_all_cores(sources: &[&[u8]], targets: &mut [Buffer]) -> shardkeep::Result<()> {
    /// A huge page, so that two threads seldom fault on the same one.
    const STRETCH: usize = 2 << 20;
    let stretches = (sources.iter().zip(targets))
        .flat_map(|(source, target)| source.chunks(STRETCH).zip(target.chunks_mut(STRETCH)))
        .map(|(source, target)| (source, Mutex::new(target)));
    let total: usize = sources.iter().map(|source| source.len()).sum();
    let threads = Budget::new(None)?.threads.min(total.div_ceil(STRETCH));
    map_in_parallel(&Vec::from_iter(stretches), threads, |(source, target)| {
        target.lock().copy_from_slice(source);
        Ok(())
    })?;
    Ok(())
}

#[pyfunction]
pub fn cast(
    source: &[u8],
    from: DTypeName,
    to: DTypeName,
    casting: CastingName,
) -> PyResult<Vec<u8>> {
    let mut target = vec![0; source.len() / from.0.size() * to.0.size()];
    let result = Cast::new(from.0, to.0, casting.0).run(source, &mut target);
    result.map(|()| target).map_err(|lossy| raise(Error::mismatch(lossy.to_string())))
}
