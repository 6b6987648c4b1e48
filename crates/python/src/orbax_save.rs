//! One process's part in a save in Orbax's format.

use std::path::PathBuf;

use pyo3::prelude::*;
use shardkeep::engine::format::orbax::encode;
use shardkeep::engine::{self, Budget, LeafKind, OrbaxArrays, OrbaxSession, Placement, Replace};

use crate::buffers::DTypeName;
use crate::errors::raise;
use crate::feed::Feed;
use crate::location::Location;
use crate::monitor::{Monitor, interruptible, waiting};
use crate::records::{class, record};
use crate::save::{ArraySpec, Layout, Transaction, fingerprint};
use crate::trees::{Entry, to_tree};

record! {
    struct OrbaxLeaf {
        is_jax: bool,
        is_number: bool,
        sharding: Option<String>,
        dtype: Option<DTypeName>,
        chunk_bytes: Option<usize>,
        first_axes: Vec<usize>,
    }
}
record! { struct OrbaxTree<'py> { entries: Vec<Entry<'py>>, compressed: bool, metadata: String } }
record! {
    struct OrbaxItem<'py> {
        name: String,
        tree: Option<OrbaxTree<'py>>,
        files: Vec<(String, Vec<u8>)>,
        has_handler: bool,
    }
}
record! { struct StepFields { handlers: String, metadata: String, metrics: String } }

impl OrbaxLeaf {
    fn into_engine(self) -> engine::OrbaxLeaf {
        let Self { is_jax, is_number, sharding, dtype, chunk_bytes, first_axes } = self;
        let kind = match (is_jax, is_number) {
            (true, _) => LeafKind::Jax(sharding),
            (_, true) => LeafKind::Number,
            _ => LeafKind::NumPy,
        };
        engine::OrbaxLeaf { kind, dtype: dtype.map(|dtype| dtype.0), chunk_bytes, first_axes }
    }
}

impl OrbaxItem<'_> {
    fn into_engine(self) -> PyResult<engine::OrbaxItem> {
        let Self { name, tree, files, has_handler } = self;
        let tree = tree.map(|OrbaxTree { entries, compressed, metadata }| {
            to_tree(&entries).map(|tree| engine::OrbaxTree { tree, compressed, metadata })
        });
        Ok(engine::OrbaxItem { name, tree: tree.transpose()?, files, has_handler })
    }
}

#[pyclass(frozen, extends = Feed, module = "shardkeep._engine")]
pub struct OrbaxSave {
    session: OrbaxSession,
}

#[pymethods]
impl OrbaxSave {
    #[new]
    #[pyo3(signature = (path, *, items, arrays, leaves, layouts, notes, commits, process, processes, monitor))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        path: Location,
        items: Vec<OrbaxItem<'_>>,
        arrays: Vec<ArraySpec<'_>>,
        leaves: Vec<OrbaxLeaf>,
        layouts: Vec<Layout>,
        notes: StepFields,
        commits: bool,
        process: u32,
        processes: u32,
        monitor: &Monitor,
    ) -> PyResult<PyClassInitializer<Self>> {
        let arrays = OrbaxArrays {
            specs: arrays.into_iter().map(ArraySpec::into_engine).collect::<PyResult<_>>()?,
            leaves: leaves.into_iter().map(OrbaxLeaf::into_engine).collect(),
            layouts: layouts.into_iter().map(Layout::into_engine).collect(),
            process,
            processes,
        };
        let dtypes = arrays.specs.iter().map(|spec| spec.info.dtype).collect();
        let items = items.into_iter().map(OrbaxItem::into_engine).collect::<PyResult<_>>()?;
        let placement =
            if commits { Placement::of(&path.0) } else { path.0.store().map(Placement::Within) };
        let StepFields { handlers, metadata, metrics } = notes;
        let notes = encode::StepFields { handlers, metadata, metrics };
        let place = (path.0, placement.map_err(raise)?);
        let (session, feed) = OrbaxSession::new(place, items, arrays, notes).map_err(raise)?;
        let feed = Feed::new(session.plan(), dtypes, feed, monitor);
        Ok(PyClassInitializer::from(feed).add_subclass(Self { session }))
    }

    fn outline(&self, py: Python<'_>) -> Vec<(String, String)> {
        py.detach(|| self.session.outline())
    }

    fn fingerprint(&self, py: Python<'_>) -> String {
        py.detach(|| fingerprint(&self.session.outline()))
    }

    fn begin<'py>(this: &Bound<'py, Self>, replace: &str) -> PyResult<Bound<'py, PyAny>> {
        let replace = match replace {
            "everything" => Replace::Everything,
            "checkpoint" => Replace::Checkpoint,
            "unfinished" => Replace::Unfinished,
            _ => Replace::Nothing,
        };
        let (py, feed, session) = Self::parts(this);
        class(py, "Transaction")?
            .call1(interruptible(py, &feed.monitor, || session.begin(replace))?)
    }

    fn sees(this: &Bound<'_, Self>, transaction: Transaction) -> PyResult<bool> {
        let (py, feed, session) = Self::parts(this);
        interruptible(py, &feed.monitor, || session.sees(&transaction.id, &transaction.marker))
    }

    fn local_folder(&self, item: &str) -> Option<PathBuf> {
        self.session.folder(item).local_path("")
    }

    fn write<'py>(
        this: &Bound<'py, Self>,
        memory_limit: Option<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, feed, session) = Self::parts(this);
        let write = || session.write(Budget::new(memory_limit)?, &feed.monitor);
        class(py, "ProcessReport")?.call1(feed.loans.collecting(py, &feed.monitor, write)?)
    }

    fn make_way(this: &Bound<'_, Self>) -> PyResult<()> {
        let (py, feed, session) = Self::parts(this);
        feed.detached(py, || session.make_way())
    }

    fn upload(this: &Bound<'_, Self>, item: &str, source: PathBuf) -> PyResult<u64> {
        let (py, feed, session) = Self::parts(this);
        feed.detached(py, || session.upload(item, &source, &feed.monitor))
    }

    fn commit<'py>(this: &Bound<'py, Self>, reports: Vec<Vec<u8>>) -> PyResult<Bound<'py, PyAny>> {
        let (py, feed, session) = Self::parts(this);
        class(py, "Sizes")?.call1(feed.detached(py, || session.commit(&reports, &feed.monitor))?)
    }

    fn stop(this: &Bound<'_, Self>) {
        let (py, feed, session) = Self::parts(this);
        py.detach(|| session.stop());
        feed.loans.collect(py);
    }

    fn abort(&self, py: Python<'_>) {
        py.detach(|| self.session.abort());
    }
}

impl OrbaxSave {
    fn parts<'a, 'py>(this: &'a Bound<'py, Self>) -> (Python<'py>, &'a Feed, &'a OrbaxSession) {
        (this.py(), this.as_super().get(), &this.get().session)
    }
}

#[pyfunction]
pub fn clean_orbax_run(py: Python<'_>, run: Location) -> PyResult<Vec<String>> {
    waiting(py, || engine::clean_orbax_run(&*run.0.store()?))
}

#[pyfunction]
pub fn put_files(py: Python<'_>, folder: Location, files: Vec<(String, Vec<u8>)>) -> PyResult<()> {
    waiting(py, || engine::put_files(&*folder.0.store()?, &files))
}
