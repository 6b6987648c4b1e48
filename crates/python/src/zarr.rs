//! Zarr arrays one by one, for `shardkeep.serialization`.

use std::sync::{Arc, OnceLock};

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use shardkeep::Error;
use shardkeep::engine::format::FormatError;
use shardkeep::engine::format::zarr::{self, Metadata, Version};
use shardkeep::engine::store::sync::Mutex;
use shardkeep::engine::{self, Budget, ZarrArray};

use crate::buffers::{CastingName, DTypeName};
use crate::errors::{misuse, raise};
use crate::load::Source;
use crate::loans::Loans;
use crate::location::Location;
use crate::monitor::{Monitor, interruptible, waiting};
use crate::records::{class, record};

record! { struct ZarrPlace { location: Location, prefix: Option<String>, version: u8 } }
record! { struct ZarrPiece<'py> { start: Vec<usize>, elements: Bound<'py, PyUntypedArray> } }
record! {
    struct ZarrWrite<'py> {
        place: ZarrPlace,
        config: String,
        document: String,
        with_document: bool,
        dtype: DTypeName,
        casting: CastingName,
        pieces: Vec<ZarrPiece<'py>>,
    }
}

impl ZarrPlace {
    fn into_engine(self) -> (engine::ZarrPlace, Version) {
        let Self { location, prefix, version } = self;
        (engine::ZarrPlace { location: location.0, prefix }, to_version(version))
    }
}

fn to_version(number: u8) -> Version {
    if number == 2 { Version::V2 } else { Version::V3 }
}

#[pyfunction]
pub fn zarr_document(
    version: u8,
    shape: Vec<usize>,
    chunks: Vec<usize>,
    dtype: DTypeName,
    compressed: bool,
) -> String {
    zarr::document(to_version(version), &shape, &chunks, dtype.0, compressed)
}

#[pyfunction]
pub fn parse_zarr_document<'py>(
    py: Python<'py>,
    version: u8,
    text: &str,
) -> PyResult<Bound<'py, PyAny>> {
    let refuse = |error| match error {
        FormatError::Damaged(why) => Error::mismatch(format!("the spec's metadata {why}")),
        FormatError::Unsupported(why) => Error::unsupported(format!("the spec's metadata {why}")),
    };
    let found = Metadata::decode(to_version(version), text.as_bytes());
    let found = found.map_err(refuse).map_err(raise)?;
    let shape = PyTuple::new(py, &found.shape)?;
    let chunks = PyTuple::new(py, &found.chunks)?;
    class(py, "ZarrDocument")?.call1((text, shape, chunks, found.dtype.name()))
}

#[pyfunction]
pub fn stored_zarr_document(py: Python<'_>, place: ZarrPlace) -> PyResult<Option<Vec<u8>>> {
    let (place, version) = place.into_engine();
    waiting(py, || place.document(version))
}

#[pyfunction]
pub fn open_zarr(py: Python<'_>, places: Vec<ZarrPlace>) -> PyResult<Vec<Option<Source>>> {
    let places: Vec<_> = places.into_iter().map(ZarrPlace::into_engine).collect();
    let sources = waiting(py, || engine::ZarrPlace::open_all(&places))?;
    Ok(sources.into_iter().map(|source| source.map(Source)).collect())
}

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Export {
    given: Mutex<(Vec<ZarrArray>, Vec<engine::ZarrPiece>)>,
    begun: OnceLock<engine::Export>,
    monitor: Arc<engine::Monitor>,
    loans: Loans,
}

#[pymethods]
impl Export {
    #[new]
    #[allow(unsafe_code)]
    fn new(writes: Vec<ZarrWrite<'_>>, monitor: &Monitor) -> PyResult<Self> {
        let loans = Loans::new();
        let mut arrays = Vec::new();
        let mut pieces = Vec::new();
        for write in writes {
            let dtype = write.dtype.0;
            let (place, version) = write.place.into_engine();
            for ZarrPiece { start, elements } in write.pieces {
                // SAFETY: the pieces are views of JAX's buffers, which never change.
                let (view, bytes) = unsafe { loans.lend(elements, &start, dtype)? };
                pieces.push(engine::ZarrPiece { array: arrays.len(), view, bytes });
            }
            arrays.push(ZarrArray {
                place,
                config: write.config,
                version,
                document: write.document,
                dtype,
                casting: write.casting.0,
                with_document: write.with_document,
            });
        }
        let given = Mutex::new((arrays, pieces));
        let monitor = Arc::clone(&monitor.0);
        Ok(Self { given, begun: OnceLock::new(), monitor, loans })
    }

    fn write(&self, py: Python<'_>, separately: bool) -> PyResult<Vec<u8>> {
        let writers =
            if separately { engine::Writers::Separately } else { engine::Writers::Together };
        let (arrays, pieces) = std::mem::take(&mut *self.given.lock());
        self.loans.collecting(py, &self.monitor, || {
            let export = engine::Export::begin(arrays, writers, Budget::new(None)?, &self.monitor)?;
            export.write(pieces)?;
            let share = export.finish()?;
            self.begun.get_or_init(|| export);
            Ok(share)
        })
    }

    fn publish(&self, py: Python<'_>, shares: Vec<Vec<u8>>) -> PyResult<Vec<u8>> {
        let export = self.written()?;
        interruptible(py, &self.monitor, || export.publish(&shares))
    }

    fn publish_rest(&self, py: Python<'_>, rest: &[u8], rank: usize) -> PyResult<()> {
        let export = self.written()?;
        interruptible(py, &self.monitor, || export.publish_rest(rest, rank))
    }

    fn install(&self, py: Python<'_>) -> PyResult<()> {
        let export = self.written()?;
        interruptible(py, &self.monitor, || export.install())
    }

    fn conclude(&self, py: Python<'_>) -> PyResult<()> {
        let export = self.written()?;
        interruptible(py, &self.monitor, || export.conclude())
    }
}

impl Export {
    fn written(&self) -> PyResult<&engine::Export> {
        self.begun.get().ok_or_else(|| misuse("nothing has been written"))
    }
}
