//! One process's part in a save. The caller's thread feeds it while another takes it through its steps.

use std::collections::BTreeMap;
use std::sync::Arc;

use pyo3::prelude::*;
use shardkeep::engine::format::native::{self, Notes, SaveId};
use shardkeep::engine::format::{ArrayInfo, Hash};
use shardkeep::engine::store::sync::Mutex;
use shardkeep::engine::{self, Budget, Feed, Plan, SaveSession, TransactionName, WriteOptions};
use shardkeep::{Compression, DType};

use crate::buffers::DTypeName;
use crate::errors::{misuse, raise};
use crate::loans::Loans;
use crate::location::Location;
use crate::logging;
use crate::monitor::{Monitor, POLL};
use crate::records::{class, record};
use crate::trees::{Entry, to_role, to_tree, to_value};

record! {
    struct ArraySpec<'py> {
        shape: Vec<usize>,
        dtype: DTypeName,
        role: Bound<'py, PyAny>,
        layout: usize,
        compare: bool,
    }
}
record! { struct SavedSharding { mesh: Vec<(String, usize)>, spec: Vec<Vec<String>> } }
record! { struct Layout { grid: Vec<usize>, holders: Vec<u32>, sharding: Option<SavedSharding> } }
record! {
    struct Piece<'py> { array: usize, start: Vec<usize>, elements: Bound<'py, PyAny> }
}
record! { struct Transaction { id: String, marker: String } }

impl ArraySpec<'_> {
    fn into_engine(self) -> PyResult<engine::ArraySpec> {
        let Self { shape, dtype, role, layout, compare } = self;
        let info = ArrayInfo { shape: shape.into(), dtype: dtype.0, role: to_role(&role)? };
        Ok(engine::ArraySpec { info, layout, compare })
    }
}

impl Layout {
    fn into_engine(self) -> native::Layout {
        let sharding =
            self.sharding.map(|SavedSharding { mesh, spec }| native::SavedSharding { mesh, spec });
        native::Layout { grid: self.grid.into(), holders: self.holders, sharding }
    }
}

impl Transaction {
    fn into_engine(self) -> PyResult<TransactionName> {
        let id = SaveId::parse(&self.id).ok_or_else(|| misuse("a malformed save id"))?;
        Ok(TransactionName { id, marker: self.marker })
    }
}

#[pyclass(frozen, weakref, module = "shardkeep._engine")]
pub struct Save {
    session: SaveSession,
    dtypes: Vec<DType>,
    monitor: Arc<engine::Monitor>,
    feed: Mutex<Option<Arc<Feed>>>,
    held_bytes: Arc<engine::HeldBytes>,
    loans: Loans,
}

#[pymethods]
impl Save {
    #[new]
    #[pyo3(signature = (path, *, tree, arrays, layouts, metadata, metrics, process, processes, monitor))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        path: Location,
        tree: Vec<Entry<'_>>,
        arrays: Vec<ArraySpec<'_>>,
        layouts: Vec<Layout>,
        metadata: Vec<Entry<'_>>,
        metrics: BTreeMap<String, Bound<'_, PyAny>>,
        process: u32,
        processes: u32,
        monitor: &Monitor,
    ) -> PyResult<Self> {
        let specs = arrays.into_iter().map(ArraySpec::into_engine).collect::<PyResult<Vec<_>>>()?;
        let layouts: Vec<_> = layouts.into_iter().map(Layout::into_engine).collect();
        let plan =
            Plan::new(&to_tree(&tree)?, &specs, &layouts, process, processes).map_err(raise)?;
        let store = path.0.store().map_err(raise)?;
        let metrics = metrics.into_iter().map(|(name, value)| Ok((name, to_value(&value)?)));
        let notes = Notes {
            metadata: to_tree(&metadata)?,
            metrics: metrics.collect::<PyResult<_>>()?,
            ..Notes::default()
        };
        let (session, feed) = SaveSession::new(store, plan, notes);
        Ok(Self {
            session,
            dtypes: specs.iter().map(|spec| spec.info.dtype).collect(),
            monitor: Arc::clone(&monitor.0),
            held_bytes: feed.held_bytes(),
            feed: Mutex::new(Some(Arc::new(feed))),
            loans: Loans::new(),
        })
    }

    fn outline(&self, py: Python<'_>) -> Vec<(String, String)> {
        py.detach(|| self.session.plan().outline())
    }

    fn fingerprint(&self, py: Python<'_>) -> String {
        py.detach(|| {
            Hash::of(format!("{:?}", self.session.plan().outline()).as_bytes()).to_string()
        })
    }

    fn shards(&self, array: usize, held: Vec<usize>) -> Vec<usize> {
        self.session.plan().shards(array, held)
    }

    fn own_regions(&self, array: usize, shard: usize) -> Vec<(Vec<usize>, Vec<usize>)> {
        let regions = self.session.plan().own_regions(array, shard);
        regions.iter().map(|region| (region.start().to_vec(), region.shape().to_vec())).collect()
    }

    fn edges(&self, array: usize) -> Vec<Vec<usize>> {
        self.session.plan().edges(array)
    }

    #[allow(unsafe_code)]
    fn push(&self, py: Python<'_>, pieces: Vec<Piece<'_>>, charged: bool) -> PyResult<bool> {
        let lend = |Piece { array, start, elements }| {
            // SAFETY: `push` has the same contract as `lend`, which `_engine.pyi` states.
            let (view, bytes) = unsafe { self.loans.lend(elements, &start, self.dtypes[array])? };
            let charge = if charged { view.region().len() * view.dtype().size() } else { 0 };
            Ok(engine::Piece { spec: array, view, bytes, charge })
        };
        let feed = self.feed()?;
        let pieces = pieces.into_iter().map(lend).collect::<PyResult<Vec<_>>>()?;
        self.detached(py, || feed.push(pieces))
    }

    fn wait_below(&self, py: Python<'_>, limit: usize) -> PyResult<()> {
        let feed = self.feed()?;
        while !self.detached(py, || Ok(feed.wait_below(limit, POLL)))? {
            py.check_signals()?;
        }
        Ok(())
    }

    fn held_bytes(&self, py: Python<'_>) -> usize {
        let held = self.held_bytes.get();
        self.loans.collect(py);
        held
    }

    fn end_feed(&self) {
        self.feed.lock().take();
    }

    fn begin<'py>(
        &self,
        py: Python<'py>,
        overwrite: bool,
        beside: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let TransactionName { id, marker } = self.detached(py, || match beside && !overwrite {
            true => self.session.begin_beside(),
            false => self.session.begin(overwrite),
        })?;
        class(py, "Transaction")?.call1((id.to_string(), marker))
    }

    fn sees(&self, py: Python<'_>, transaction: Transaction) -> PyResult<bool> {
        let transaction = transaction.into_engine()?;
        self.detached(py, || self.session.sees(&transaction))
    }

    #[pyo3(signature = (transaction, *, compression, base, base_is_optional, memory_limit))]
    fn write<'py>(
        &self,
        py: Python<'py>,
        transaction: Transaction,
        compression: &str,
        base: Option<Location>,
        base_is_optional: bool,
        memory_limit: Option<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let transaction = transaction.into_engine()?;
        let report = self.loans.collecting(py, &self.monitor, || {
            let options = WriteOptions {
                compression: Compression::from_name(compression),
                base: base.map(|base| base.0.store()).transpose()?,
                base_is_optional,
                budget: Budget::new(memory_limit)?,
                monitor: &self.monitor,
            };
            let report = self.session.write(&transaction, &options)?;
            Ok((report.encode()?, report.written))
        })?;
        class(py, "ProcessReport")?.call1(report)
    }

    fn commit<'py>(&self, py: Python<'py>, reports: Vec<Vec<u8>>) -> PyResult<Bound<'py, PyAny>> {
        let sizes = self.detached(py, || {
            let reports = reports.iter().map(|report| engine::ProcessReport::decode(report));
            self.session.commit(&reports.collect::<Result<Vec<_>, _>>()?, &self.monitor)
        })?;
        class(py, "Sizes")?.call1((sizes.nbytes, sizes.stored_bytes, sizes.root_bytes))
    }

    fn abort(&self, py: Python<'_>) {
        py.detach(|| self.session.abort());
        self.loans.collect(py);
    }

    fn abort_during_writes(&self, py: Python<'_>) -> bool {
        let has_tombstone = py.detach(|| self.session.abort_during_writes());
        self.loans.collect(py);
        has_tombstone
    }

    fn finish_abort(&self, py: Python<'_>) {
        py.detach(|| self.session.finish_abort());
    }
}

impl Save {
    /// Runs `work` without the GIL, and then frees the arrays that the save is done with.
    /// Cancelling the save ends its waits for an object store.
    fn detached<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> shardkeep::Result<T> + Send,
    ) -> PyResult<T> {
        logging::forward(py)?;
        let result = py.detach(|| self.monitor.watching(work));
        self.loans.collect(py);
        logging::forward(py)?;
        result.map_err(raise)
    }

    fn feed(&self) -> PyResult<Arc<Feed>> {
        self.feed.lock().clone().ok_or_else(|| misuse("the feed has ended"))
    }
}
