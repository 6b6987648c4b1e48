//! The publisher and the subscriber of live weights.

use std::sync::Arc;

use pyo3::prelude::*;
use shardkeep::Error;
use shardkeep::engine::format::live::FullName;
use shardkeep::engine::store::sync::Mutex;
use shardkeep::engine::{self, Arrived, Budget, Draft, PatchReport, Reading};

use crate::buffers::DTypeName;
use crate::errors::raise;
use crate::feed::{Feed, SharedFeed};
use crate::load::Source;
use crate::location::Location;
use crate::logging;
use crate::monitor::{Monitor, waiting};
use crate::records::class;
use crate::run::to_save_id;
use crate::save::{ArraySpec, Layout, Save, fingerprint};
use crate::trees::{Entry, Objects, to_tree};

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Publisher(Arc<engine::Publisher>);

#[pymethods]
impl Publisher {
    #[new]
    fn new(path: Location, full_every: Option<u64>) -> PyResult<Self> {
        let publisher =
            path.0.folder().and_then(|folder| engine::Publisher::new(folder, full_every));
        publisher.map(Arc::new).map(Self).map_err(raise)
    }

    fn sweep(&self, py: Python<'_>) -> PyResult<()> {
        waiting(py, || {
            self.0.sweep();
            Ok(())
        })
    }
}

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Publication {
    publisher: Arc<engine::Publisher>,
    session: engine::Publication,
    #[pyo3(get)]
    feed: SharedFeed,
}

#[pymethods]
impl Publication {
    #[new]
    #[pyo3(signature = (publisher, number, *, tree, arrays, layouts, objects, dtype, process, processes, monitor))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        py: Python<'_>,
        publisher: &Publisher,
        number: u64,
        tree: Vec<Entry<'_>>,
        arrays: Vec<ArraySpec<'_>>,
        layouts: Vec<Layout>,
        objects: Objects,
        dtype: Option<DTypeName>,
        process: u32,
        processes: u32,
        monitor: &Monitor,
    ) -> PyResult<Self> {
        let draft = Draft {
            number,
            tree: to_tree(&tree)?,
            specs: arrays.into_iter().map(ArraySpec::into_engine).collect::<PyResult<_>>()?,
            layouts: layouts.into_iter().map(Layout::into_engine).collect(),
            objects: objects.into_engine(),
            dtype: dtype.map(|dtype| dtype.0),
            process,
            processes,
        };
        let dtypes = draft.specs.iter().map(|spec| spec.info.dtype).collect();
        let publisher = Arc::clone(&publisher.0);
        let (session, feed) =
            engine::Publication::new(Arc::clone(&publisher), draft).map_err(raise)?;
        let feed = Feed::create(py, session.plan(), dtypes, feed, monitor)?;
        Ok(Self { publisher, session, feed })
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.session.nbytes()
    }

    fn outline(&self, py: Python<'_>) -> Vec<(String, String)> {
        py.detach(|| self.session.plan().outline())
    }

    fn fingerprint(&self, py: Python<'_>) -> String {
        py.detach(|| fingerprint(&self.session.plan().outline()))
    }

    fn begin(&self, py: Python<'_>, id: &str) -> PyResult<String> {
        let position = self.feed.get().detached(py, || self.publisher.begin())?;
        Ok(FullName { position, id: to_save_id(id)? }.to_string())
    }

    fn scan(
        &self,
        py: Python<'_>,
        name: &str,
        memory_limit: Option<usize>,
    ) -> PyResult<(Option<String>, u64)> {
        let Feed { loans, monitor, .. } = self.feed.get();
        let scanned = loans.collecting(py, monitor, || {
            let name = FullName::parse(name).ok_or_else(|| Error::mismatch("not a version's name"));
            self.session.scan(name?, Budget::new(memory_limit)?, monitor)
        })?;
        Ok((scanned.base.map(|id| id.to_string()), scanned.changed))
    }

    fn written(&self) -> PyResult<u64> {
        self.session.written().map_err(raise)
    }

    fn finish_patch(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let feed = self.feed.get();
        feed.detached(py, || self.session.finish_patch(&feed.monitor)?.encode())
    }

    fn full(&self, py: Python<'_>, monitor: &Monitor) -> PyResult<Save> {
        let (session, feed) = py.detach(|| self.session.full()).map_err(raise)?;
        let feed = Feed::create(py, session.plan(), Vec::new(), feed, monitor)?;
        Ok(Save { session, feed })
    }

    fn commit<'py>(
        &self,
        py: Python<'py>,
        reports: Option<Vec<Vec<u8>>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let feed = self.feed.get();
        let decode = |all: Vec<Vec<u8>>| all.iter().map(|one| PatchReport::decode(one)).collect();
        let sizes = feed.detached(py, || {
            self.session.commit(reports.map(decode).transpose()?, &feed.monitor)
        })?;
        class(py, "Sizes")?.call1((sizes.nbytes, sizes.stored_bytes, sizes.root_bytes))
    }

    fn tidy(&self, py: Python<'_>) -> PyResult<bool> {
        self.feed.get().detached(py, || self.publisher.tidy())
    }

    fn keep(&self, py: Python<'_>) {
        py.detach(|| self.session.keep());
    }

    fn abort(&self, py: Python<'_>) {
        self.feed.get().releasing(py, || self.session.abort());
    }
}

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Subscription {
    subscription: engine::Subscription,
    budget: Budget,
}

#[pymethods]
impl Subscription {
    #[new]
    fn new(path: Location, memory_limit: Option<usize>) -> PyResult<Self> {
        let subscription = engine::Subscription::new(path.0.folder().map_err(raise)?);
        Ok(Self { subscription, budget: Budget::new(memory_limit).map_err(raise)? })
    }

    /// It runs in the calling thread, which is therefore the one that calls `rehearse`.
    fn advance(
        &self,
        py: Python<'_>,
        rehearse: &Bound<'_, PyAny>,
        monitor: &Monitor,
    ) -> PyResult<bool> {
        let rehearse = rehearse.as_unbound();
        let failure = Mutex::new(None);
        let rehearse = |source| {
            Python::attach(|py| rehearse.call1(py, (Source(source),)).map(drop)).map_err(|error| {
                *failure.lock() = Some(error);
                Error::Cancelled
            })
        };
        let reading = Reading::new(self.budget, &monitor.0);
        let advance = || self.subscription.advance(&rehearse, &reading);
        let advanced = py.detach(|| monitor.0.watching(advance));
        logging::forward(py)?;
        advanced.map_err(|error| failure.into_inner().unwrap_or_else(|| raise(error)))
    }

    fn arrived<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        py.detach(|| self.subscription.arrived()).map(|it| from_arrived(py, it)).transpose()
    }

    fn pin<'py>(&self, py: Python<'py>) -> PyResult<Option<(Bound<'py, PyAny>, Source)>> {
        let pinned = py.detach(|| self.subscription.pin());
        pinned.map(|(arrived, source)| Ok((from_arrived(py, arrived)?, Source(source)))).transpose()
    }

    fn fetched_bytes(&self) -> u64 {
        self.subscription.fetched_bytes()
    }
}

fn from_arrived(py: Python<'_>, arrived: Arrived) -> PyResult<Bound<'_, PyAny>> {
    class(py, "Arrived")?.call1((arrived.position, arrived.id.to_string(), arrived.number))
}
