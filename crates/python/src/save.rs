//! One process's part in a save. The caller's thread feeds it while another takes it through its steps.

use std::collections::BTreeMap;
use std::sync::Arc;

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use shardkeep::engine::format::native::{Layout, Notes, SaveId, SavedSharding};
use shardkeep::engine::format::{ArrayInfo, Hash};
use shardkeep::engine::store::Store;
use shardkeep::engine::store::sync::Mutex;
use shardkeep::engine::{
    self, ArraySpec, Budget, Feed, Intake, Piece, Plan, ProcessReport, Transaction, WriteOptions,
};
use shardkeep::{Compression, DType};

use crate::buffers::{lend, to_dtype};
use crate::errors::{misuse, raise};
use crate::location::Location;
use crate::monitor::{Monitor, POLL, interruptible};
use crate::trees::{Entry, to_role, to_tree, to_value};

/// Shape, dtype, role, layout, and whether to compare it between processes.
type Spec = (Vec<usize>, PyBackedStr, PyBackedStr, usize, bool);
/// The mesh's axes and the partition spec.
type Spelling = (Vec<(String, usize)>, Vec<Vec<String>>);
/// Grid, holders, and the sharding's spelling.
type PyLayout = (Vec<usize>, Vec<u32>, Option<Spelling>);
/// An array's number, and the start and the elements of a piece of it.
type PyPiece<'py> = (usize, Vec<usize>, Bound<'py, PyUntypedArray>);

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Save {
    store: Arc<dyn Store>,
    plan: Arc<Plan>,
    notes: Notes,
    dtypes: Vec<DType>,
    process: u32,
    monitor: Arc<engine::Monitor>,
    feed: Mutex<Option<Arc<Feed>>>,
    intake: Mutex<Option<Intake>>,
    transaction: Mutex<Option<Transaction>>,
}

fn to_id(text: &str) -> PyResult<SaveId> {
    SaveId::parse(text).ok_or_else(|| misuse("a malformed save id"))
}

#[pymethods]
impl Save {
    #[new]
    fn new(
        path: Location,
        contents: (Vec<Entry<'_>>, Vec<Spec>, Vec<PyLayout>),
        notes: (Vec<Entry<'_>>, BTreeMap<String, Bound<'_, PyAny>>),
        place_in_job: (u32, u32),
        monitor: &Monitor,
    ) -> PyResult<Self> {
        let ((tree, specs, layouts), (metadata, metrics)) = (contents, notes);
        let (process, processes) = place_in_job;
        let spec = |(shape, dtype, role, layout, compare): Spec| {
            let info =
                ArrayInfo { shape: shape.into(), dtype: to_dtype(&dtype)?, role: to_role(&role)? };
            Ok(ArraySpec { info, layout, compare })
        };
        let layout = |(grid, holders, spelling): PyLayout| {
            let sharding = spelling.map(|(mesh, spec)| SavedSharding { mesh, spec });
            Layout { grid: grid.into(), holders, sharding }
        };
        let specs = specs.into_iter().map(spec).collect::<PyResult<Vec<_>>>()?;
        let layouts: Vec<_> = layouts.into_iter().map(layout).collect();
        let plan = Arc::new(
            Plan::new(&to_tree(&tree)?, &specs, &layouts, process, processes).map_err(raise)?,
        );
        let metrics = metrics.into_iter().map(|(name, value)| Ok((name, to_value(&value)?)));
        let (feed, intake) = engine::feed(Arc::clone(&plan));
        Ok(Self {
            store: path.0.store().map_err(raise)?,
            plan,
            notes: Notes {
                metadata: to_tree(&metadata)?,
                metrics: metrics.collect::<PyResult<_>>()?,
                ..Notes::default()
            },
            dtypes: specs.iter().map(|spec| spec.info.dtype).collect(),
            process,
            monitor: Arc::clone(&monitor.0),
            feed: Mutex::new(Some(Arc::new(feed))),
            intake: Mutex::new(Some(intake)),
            transaction: Mutex::new(None),
        })
    }

    fn outline(&self, py: Python<'_>) -> Vec<(String, String)> {
        py.detach(|| self.plan.outline())
    }

    fn fingerprint(&self, py: Python<'_>) -> String {
        py.detach(|| Hash::of(format!("{:?}", self.plan.outline()).as_bytes()).to_string())
    }

    fn shards(&self, array: usize, held: Vec<usize>) -> Vec<usize> {
        self.plan.shards(array, held)
    }

    fn edges(&self, array: usize) -> Vec<Vec<usize>> {
        self.plan.edges(array)
    }

    fn push(&self, py: Python<'_>, pieces: Vec<PyPiece<'_>>, charged: bool) -> PyResult<bool> {
        let piece = |(spec, start, array): PyPiece<'_>| {
            let (view, bytes) = lend(array, &start, self.dtypes[spec])?;
            let charge = if charged { view.region().len() * view.dtype().size() } else { 0 };
            Ok(Piece { spec, view, bytes, charge })
        };
        let (pieces, feed) =
            (pieces.into_iter().map(piece).collect::<PyResult<Vec<_>>>()?, self.feed()?);
        py.detach(|| feed.push(pieces)).map_err(raise)
    }

    fn wait_below(&self, py: Python<'_>, limit: usize) -> PyResult<()> {
        let feed = self.feed()?;
        while !py.detach(|| feed.wait_below(limit, POLL)) {
            py.check_signals()?;
        }
        Ok(())
    }

    fn end_feed(&self) {
        self.feed.lock().take();
    }

    fn begin(&self, py: Python<'_>, overwrite: bool) -> PyResult<(String, String)> {
        let transaction =
            self.watched(py, || Transaction::begin(Arc::clone(&self.store), overwrite))?;
        let names = (transaction.id().to_string(), transaction.marker().to_owned());
        *self.transaction.lock() = Some(transaction);
        Ok(names)
    }

    fn sees(&self, py: Python<'_>, marker: &str) -> PyResult<bool> {
        self.watched(py, || engine::sees_marker(&*self.store, marker))
    }

    fn write(
        &self,
        py: Python<'_>,
        transaction: (String, String),
        compression: &str,
        base: Option<Location>,
        base_is_optional: bool,
        memory_limit: Option<usize>,
    ) -> PyResult<(Vec<u8>, u64)> {
        let (id, intake) = (
            to_id(&transaction.0)?,
            self.intake.lock().take().ok_or_else(|| misuse("written twice"))?,
        );
        let compression = Compression::from_name(compression);
        interruptible(py, &self.monitor, || {
            let base = base.map(|base| base.0.store()).transpose()?;
            let options = WriteOptions {
                compression,
                budget: Budget::new(memory_limit)?,
                base,
                base_is_optional,
                monitor: &self.monitor,
            };
            let write = || engine::write_tiles(intake, &*self.store, id, &options);
            let report =
                engine::take_part(&*self.store, (id, &transaction.1), self.process, write)?;
            Ok((report.encode()?, report.written))
        })
    }

    fn commit(&self, py: Python<'_>, reports: Vec<PyBackedBytes>) -> PyResult<(u64, u64, u64)> {
        let transaction = self.transaction.lock().take().ok_or_else(|| misuse("no transaction"))?;
        let assemble = |id| {
            let reports = reports
                .iter()
                .map(|report| ProcessReport::decode(report))
                .collect::<Result<Vec<_>, _>>()?;
            let root = engine::assemble(&self.plan, id, self.notes.clone(), &reports)?;
            self.monitor.check().map(|()| root)
        };
        let committed = self.watched(py, || transaction.finish(assemble))?;
        Ok((committed.nbytes, committed.stored_bytes, committed.root_bytes))
    }

    fn abort(&self, py: Python<'_>) {
        let (intake, transaction) = (self.intake.lock().take(), self.transaction.lock().take());
        py.detach(|| {
            drop(intake);
            transaction.map(Transaction::abort)
        });
    }
}

impl Save {
    /// Runs `work` without the GIL. Cancelling the save ends its waits for an object store.
    fn watched<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> shardkeep::Result<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| self.monitor.watching(work)).map_err(raise)
    }

    fn feed(&self) -> PyResult<Arc<Feed>> {
        self.feed.lock().clone().ok_or_else(|| misuse("the feed has ended"))
    }
}
