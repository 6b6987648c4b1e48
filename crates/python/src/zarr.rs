//! Zarr arrays one by one, for `shardkeep.serialization`.

use std::sync::{Arc, OnceLock};

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use shardkeep::Error;
use shardkeep::engine::format::FormatError;
use shardkeep::engine::format::zarr::{self, Metadata, Version};
use shardkeep::engine::store::sync::Mutex;
use shardkeep::engine::{self, Budget, ZarrArray, ZarrPiece, ZarrPlace};

use crate::buffers::{lend, to_casting, to_dtype};
use crate::errors::{misuse, raise};
use crate::load::Source;
use crate::location::Location;
use crate::monitor::{Monitor, interruptible};

/// A folder, and in a database the prefix of the keys.
type Place = (Location, Option<String>);
/// The pieces' dtype, whether its cast is checked, whether to write the metadata, and the start and
/// the elements of each piece.
type Elements<'py> = (PyBackedStr, bool, bool, Vec<(Vec<usize>, Bound<'py, PyUntypedArray>)>);

fn to_place((location, prefix): Place) -> ZarrPlace {
    ZarrPlace { location: location.0, prefix }
}

fn to_version(number: u8) -> Version {
    if number == 2 { Version::V2 } else { Version::V3 }
}

#[pyfunction]
pub fn zarr_document(
    version: u8,
    shape: Vec<usize>,
    chunks: Vec<usize>,
    dtype: &str,
    compressed: bool,
) -> PyResult<String> {
    Ok(zarr::document(to_version(version), &shape, &chunks, to_dtype(dtype)?, compressed))
}

#[pyfunction]
pub fn zarr_outline(
    version: u8,
    document: &str,
) -> PyResult<(Vec<usize>, Vec<usize>, &'static str)> {
    match Metadata::decode(to_version(version), document.as_bytes()) {
        Ok(found) => Ok((found.shape.to_vec(), found.chunks.to_vec(), found.dtype.name())),
        Err(FormatError::Damaged(why)) => {
            Err(raise(Error::Mismatch(format!("the spec's metadata {why}"))))
        }
        Err(FormatError::Unsupported(why)) => {
            Err(raise(Error::Unsupported(format!("the spec's metadata {why}"))))
        }
    }
}

#[pyfunction]
pub fn stored_zarr_document(
    py: Python<'_>,
    place: Place,
    version: u8,
) -> PyResult<Option<Vec<u8>>> {
    interruptible(py, &engine::Monitor::default(), || to_place(place).document(to_version(version)))
}

#[pyfunction]
pub fn open_zarr(py: Python<'_>, arrays: Vec<(Place, u8)>) -> PyResult<Vec<Option<Source>>> {
    let places: Vec<_> =
        arrays.into_iter().map(|(place, version)| (to_place(place), to_version(version))).collect();
    let sources = interruptible(py, &engine::Monitor::default(), || ZarrPlace::open_all(&places))?;
    Ok(sources.into_iter().map(|source| source.map(Source)).collect())
}

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Export {
    given: Mutex<(Vec<ZarrArray>, Vec<ZarrPiece>)>,
    begun: OnceLock<engine::Export>,
    monitor: Arc<engine::Monitor>,
}

#[pymethods]
impl Export {
    #[new]
    fn new(
        arrays: Vec<(Place, String, u8, String)>,
        elements: Vec<Elements<'_>>,
        monitor: &Monitor,
    ) -> PyResult<Self> {
        let (mut given, mut all_pieces) = (Vec::new(), Vec::new());
        for ((place, config, version, document), elements) in arrays.into_iter().zip(elements) {
            let (dtype, checked, with_document, pieces) = elements;
            let (dtype, place, version) = (to_dtype(&dtype)?, to_place(place), to_version(version));
            for (start, piece) in pieces {
                let (view, bytes) = lend(piece, &start, dtype)?;
                all_pieces.push(ZarrPiece { array: given.len(), view, bytes });
            }
            let elements = (dtype, to_casting(checked));
            given.push(ZarrArray { place, config, version, document, elements, with_document });
        }
        let (given, monitor) = (Mutex::new((given, all_pieces)), Arc::clone(&monitor.0));
        Ok(Self { given, begun: OnceLock::new(), monitor })
    }

    fn write(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let (arrays, pieces) = std::mem::take(&mut *self.given.lock());
        interruptible(py, &self.monitor, || {
            let export = engine::Export::begin(arrays, Budget::new(None)?, &self.monitor)?;
            export.write(pieces)?;
            let share = export.finish()?;
            self.begun.get_or_init(|| export);
            Ok(share)
        })
    }

    fn publish(&self, py: Python<'_>, shares: Vec<PyBackedBytes>) -> PyResult<Vec<u8>> {
        let export = self.written()?;
        interruptible(py, &self.monitor, || export.publish(&shares))
    }

    fn publish_rest(&self, py: Python<'_>, rest: &[u8], rank: usize) -> PyResult<()> {
        let export = self.written()?;
        interruptible(py, &self.monitor, || export.publish_rest(rest, rank))
    }
}

impl Export {
    fn written(&self) -> PyResult<&engine::Export> {
        self.begun.get().ok_or_else(|| misuse("nothing has been written"))
    }
}
