//! The end of a save at which the caller's thread hands over arrays, whatever the format.

use std::sync::{Arc, OnceLock};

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

#[allow(clippy::disallowed_types, reason = "only a Python object owns it, and never the engine")]
type Twin = Py<Feed>;

/// The base class of each kind of save. So its loans are dropped after all that the save holds.
#[pyclass(frozen, subclass, weakref, module = "shardkeep._engine")]
pub struct Feed {
    plan: Arc<Plan>,
    dtypes: Vec<DType>,
    pub monitor: Arc<engine::Monitor>,
    feed: Mutex<Option<Arc<engine::Feed>>>,
    held_bytes: Arc<engine::HeldBytes>,
    pub loans: Loans,
    /// A save with the same plan, which gets all that this one does.
    twin: OnceLock<Twin>,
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

    fn also_feed(&self, twin: Twin) -> PyResult<()> {
        self.twin.set(twin).map_err(|_| misuse("the save has a twin already"))
    }

    fn push(&self, py: Python<'_>, pieces: Vec<Piece<'_>>, charged: bool) -> PyResult<bool> {
        let mut is_running = false;
        for save in self.with_twin() {
            is_running |= save.push_own(py, &pieces, charged)?;
        }
        Ok(is_running)
    }

    fn wait_below(&self, py: Python<'_>, limit: usize) -> PyResult<()> {
        for save in self.with_twin() {
            let feed = save.feed()?;
            while !save.detached(py, || Ok(feed.wait_below(limit, POLL)))? {
                py.check_signals()?;
            }
        }
        Ok(())
    }

    fn held_bytes(&self, py: Python<'_>) -> usize {
        let held = self.with_twin().map(|save| save.held_bytes.get()).max().unwrap_or(0);
        self.with_twin().for_each(|save| save.loans.collect(py));
        held
    }

    fn end_feed(&self) {
        self.with_twin().for_each(|save| drop(save.feed.lock().take()));
    }
}

impl Feed {
    /// `dtypes` are those of the plan's specs.
    pub fn new(
        plan: &Arc<Plan>,
        dtypes: Vec<DType>,
        feed: engine::Feed,
        monitor: &Monitor,
    ) -> Self {
        Self {
            plan: Arc::clone(plan),
            dtypes,
            monitor: Arc::clone(&monitor.0),
            held_bytes: feed.held_bytes(),
            feed: Mutex::new(Some(Arc::new(feed))),
            loans: Loans::new(),
            twin: OnceLock::new(),
        }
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

    fn with_twin(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.twin.get().map(Twin::get))
    }

    #[allow(unsafe_code)]
    fn push_own(&self, py: Python<'_>, pieces: &[Piece<'_>], charged: bool) -> PyResult<bool> {
        let lend = |Piece { array, start, elements }: &Piece<'_>| {
            let dtype = self.dtypes[*array];
            // SAFETY: `push` has the same contract as `lend`, which `_engine.pyi` states.
            let (view, bytes) = unsafe { self.loans.lend(elements.clone(), start, dtype)? };
            let charge = if charged { view.region().len() * view.dtype().size() } else { 0 };
            Ok(engine::Piece { spec: *array, view, bytes, charge })
        };
        let feed = self.feed()?;
        let pieces = pieces.iter().map(lend).collect::<PyResult<Vec<_>>>()?;
        self.detached(py, || feed.push(pieces))
    }

    fn feed(&self) -> PyResult<Arc<engine::Feed>> {
        self.feed.lock().clone().ok_or_else(|| misuse("the feed has ended"))
    }
}
