//! One process's part in a save in Orbax's format.

use std::path::PathBuf;

use pyo3::prelude::*;
use shardkeep::engine::format::orbax::encode::StepFields;
use shardkeep::engine::format::zarr::Version;
use shardkeep::engine::{self, Budget, LeafKind, OrbaxArrays, OrbaxSession, Placement, Replace};

use crate::buffers::DTypeName;
use crate::errors::raise;
use crate::feed::{Feed, SharedFeed};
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
record! {
    struct OrbaxTree<'py> {
        entries: Vec<Entry<'py>>,
        is_zarr3: bool,
        compressed: bool,
        file_bytes: Option<u64>,
        has_array_metadata: bool,
        metadata: String,
    }
}
record! {
    struct OrbaxItem<'py> {
        name: String,
        tree: Option<OrbaxTree<'py>>,
        files: Vec<(String, Vec<u8>)>,
        has_handler: bool,
    }
}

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

impl OrbaxTree<'_> {
    fn into_engine(self) -> PyResult<engine::OrbaxTree> {
        let Self { entries, is_zarr3, compressed, file_bytes, has_array_metadata, metadata } = self;
        let tree = to_tree(&entries)?;
        let version = if is_zarr3 { Version::V3 } else { Version::V2 };
        Ok(engine::OrbaxTree {
            tree,
            version,
            compressed,
            file_bytes,
            has_array_metadata,
            metadata,
        })
    }
}

impl OrbaxItem<'_> {
    fn into_engine(self) -> PyResult<engine::OrbaxItem> {
        let Self { name, tree, files, has_handler } = self;
        let tree = tree.map(OrbaxTree::into_engine);
        Ok(engine::OrbaxItem { name, tree: tree.transpose()?, files, has_handler })
    }
}

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct OrbaxSave {
    session: OrbaxSession,
    #[pyo3(get)]
    feed: SharedFeed,
}

#[pymethods]
impl OrbaxSave {
    #[new]
    #[pyo3(signature = (path, *, items, arrays, leaves, layouts, handlers, metadata, commits, process, processes, monitor))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        py: Python<'_>,
        path: Location,
        items: Vec<OrbaxItem<'_>>,
        arrays: Vec<ArraySpec<'_>>,
        leaves: Vec<OrbaxLeaf>,
        layouts: Vec<Layout>,
        handlers: String,
        metadata: String,
        commits: bool,
        process: u32,
        processes: u32,
        monitor: &Monitor,
    ) -> PyResult<Self> {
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
            if commits { Placement::of(&path.0) } else { path.0.folder().map(Placement::Within) };
        // As in Orbax, a step's metrics are an item of their own.
        let notes = StepFields { handlers, metadata, metrics: "{}".into() };
        let place = (path.0, placement.map_err(raise)?);
        let (session, feed) = OrbaxSession::new(place, items, arrays, notes).map_err(raise)?;
        let feed = Feed::create(py, session.plan(), dtypes, feed, monitor)?;
        Ok(Self { session, feed })
    }

    fn outline(&self, py: Python<'_>) -> Vec<(String, String)> {
        py.detach(|| self.session.outline())
    }

    fn fingerprint(&self, py: Python<'_>) -> String {
        py.detach(|| fingerprint(&self.session.outline()))
    }

    fn begin<'py>(&self, py: Python<'py>, replace: &str) -> PyResult<Bound<'py, PyAny>> {
        let replace = match replace {
            "everything" => Replace::Everything,
            "checkpoint" => Replace::Checkpoint,
            "unfinished" => Replace::Unfinished,
            _ => Replace::Nothing,
        };
        class(py, "Transaction")?
            .call1(interruptible(py, &self.feed.get().monitor, || self.session.begin(replace))?)
    }

    fn sees(&self, py: Python<'_>, transaction: Transaction) -> PyResult<bool> {
        let Transaction { id, marker } = transaction;
        interruptible(py, &self.feed.get().monitor, || self.session.sees(&id, &marker))
    }

    fn local_folder(&self, item: &str) -> Option<PathBuf> {
        self.session.folder(item).local_path("")
    }

    fn write<'py>(
        &self,
        py: Python<'py>,
        memory_limit: Option<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let feed = self.feed.get();
        let write = || self.session.write(Budget::new(memory_limit)?, &feed.monitor);
        class(py, "ProcessReport")?.call1(feed.loans.collecting(py, &feed.monitor, write)?)
    }

    fn make_way(&self, py: Python<'_>) -> PyResult<()> {
        self.feed.get().detached(py, || self.session.make_way())
    }

    fn upload(&self, py: Python<'_>, item: &str, source: PathBuf) -> PyResult<u64> {
        let feed = self.feed.get();
        feed.detached(py, || self.session.upload(item, &source, &feed.monitor))
    }

    fn commit<'py>(&self, py: Python<'py>, reports: Vec<Vec<u8>>) -> PyResult<Bound<'py, PyAny>> {
        let feed = self.feed.get();
        let sizes = feed.detached(py, || self.session.commit(&reports, &feed.monitor))?;
        class(py, "Sizes")?.call1(sizes)
    }

    fn stop(&self, py: Python<'_>) {
        self.feed.get().releasing(py, || self.session.stop());
    }

    fn abort(&self, py: Python<'_>) {
        py.detach(|| self.session.abort());
    }
}

#[pyfunction]
pub fn sync_tree(py: Python<'_>, folder: Location) -> PyResult<()> {
    waiting(py, || folder.0.folder()?.sync_tree())
}

#[pyfunction]
#[pyo3(signature = (name, *, replaces = false))]
pub fn staged_orbax_name(py: Python<'_>, name: &str, replaces: bool) -> PyResult<String> {
    waiting(py, || engine::staged_orbax_name(name, replaces))
}

#[pyfunction]
pub fn abandoned_orbax_steps(
    py: Python<'_>,
    target: Location,
    failed: Vec<String>,
) -> PyResult<Vec<String>> {
    waiting(py, || engine::abandoned_orbax_steps(&target.0, &failed))
}

#[pyfunction]
pub fn seal_orbax_step(py: Python<'_>, step: Location) -> PyResult<()> {
    waiting(py, || engine::seal_orbax_step(&step.0.folder()?))
}

#[pyfunction]
#[pyo3(signature = (staged, target, *, by_rename, overwrite, fields))]
pub fn adopt_orbax_step(
    py: Python<'_>,
    staged: Location,
    target: Location,
    by_rename: bool,
    overwrite: bool,
    fields: [String; 3],
) -> PyResult<()> {
    let [handlers, metadata, metrics] = fields;
    let notes = StepFields { handlers, metadata, metrics };
    let replace = if overwrite { Replace::Everything } else { Replace::Nothing };
    waiting(py, || {
        let placement = match by_rename {
            true => Placement::of(&target.0)?,
            false => Placement::InPlace(target.0.folder()?),
        };
        engine::adopt_orbax_step(&staged.0, &placement, notes, replace)
    })
}

#[pyfunction]
pub fn clean_orbax_run(py: Python<'_>, run: Location) -> PyResult<Vec<String>> {
    waiting(py, || engine::clean_orbax_run(&run.0.folder()?))
}

#[pyfunction]
pub fn put_files(py: Python<'_>, folder: Location, files: Vec<(String, Vec<u8>)>) -> PyResult<()> {
    waiting(py, || engine::put_files(&folder.0.folder()?, &files))
}
