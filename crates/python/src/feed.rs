//! The end of a save at which the caller's thread hands over arrays, whatever the format.

use std::sync::Arc;

use pyo3::prelude::*;
use shardkeep::DType;
use shardkeep::engine::store::sync::Mutex;
use shardkeep::engine::{self, Plan};

use crate::errors::{misuse, raise};
use crate::loans::Loans;
use crate::logging;
use crate::monitor::{Monitor, POLL};
use crate::records::record;

record! {
    struct Piece<'py> { array: usize, start: Vec<usize>, elements: Bound<'py, PyAny> }
}

/// A save declares this after its session, so that the loans outlive all that the session holds.
#[allow(clippy::disallowed_types, reason = "only a Python object owns it, and never the engine")]
pub type SharedFeed = Py<Feed>;

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Feed {
    plan: Arc<Plan>,
    dtypes: Vec<DType>,
    pub monitor: Arc<engine::Monitor>,
    feed: Mutex<Option<Arc<engine::Feed>>>,
    held_bytes: Arc<engine::HeldBytes>,
    pub loans: Loans,
}

#[pymethods]
impl Feed {
    fn shards(&self, array: usize, held: Vec<usize>) -> Vec<usize> {
        self.plan.shards(array, held)
    }

    fn own_regions(&self, array: usize, shard: usize) -> Vec<(Vec<usize>, Vec<usize>)> {
        let regions = self.plan.own_regions(array, shard);
        regions.iter().map(|region| (region.start().to_vec(), region.shape().to_vec())).collect()
    }

    fn edges(&self, array: usize) -> Vec<Vec<usize>> {
        self.plan.edges(array)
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

    fn end(&self) {
        drop(self.feed.lock().take());
    }
}

impl Feed {
    /// `dtypes` are those of the plan's specs.
    pub fn create(
        py: Python<'_>,
        plan: &Arc<Plan>,
        dtypes: Vec<DType>,
        feed: engine::Feed,
        monitor: &Monitor,
    ) -> PyResult<SharedFeed> {
        let feed = Self {
            plan: Arc::clone(plan),
            dtypes,
            monitor: Arc::clone(&monitor.0),
            held_bytes: feed.held_bytes(),
            feed: Mutex::new(Some(Arc::new(feed))),
            loans: Loans::new(),
        };
        SharedFeed::new(py, feed)
    }

    /// Runs `work` without the GIL, and then frees the arrays that the save is done with.
    /// Cancelling the save ends its waits for an object store.
    pub fn detached<T: Send>(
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

    /// Runs `work`, which makes a failed save let go of its arrays, and then frees those.
    pub fn releasing<T: Send>(&self, py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
        let result = py.detach(work);
        self.loans.collect(py);
        result
    }

    fn feed(&self) -> PyResult<Arc<engine::Feed>> {
        self.feed.lock().clone().ok_or_else(|| misuse("the feed has ended"))
    }
}
