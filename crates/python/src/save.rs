//! One process's part in a save. The caller's thread feeds it while another takes it through its steps.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use shardkeep::Compression;
use shardkeep::engine::format::native::{self, Notes};
use shardkeep::engine::format::{ArrayInfo, Hash};
use shardkeep::engine::{self, Budget, Existing, Plan, SaveSession, TransactionName, WriteOptions};

use crate::buffers::DTypeName;
use crate::errors::raise;
use crate::feed::{Feed, SharedFeed};
use crate::local::LocalStep;
use crate::location::Location;
use crate::monitor::Monitor;
use crate::records::{class, record};
use crate::run::{to_metrics, to_save_id};
use crate::trees::{Entry, Objects, to_role, to_tree};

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
record! { struct Transaction { id: String, marker: String } }

impl ArraySpec<'_> {
    pub fn into_engine(self) -> PyResult<engine::ArraySpec> {
        let Self { shape, dtype, role, layout, compare } = self;
        let info = ArrayInfo { shape: shape.into(), dtype: dtype.0, role: to_role(&role)? };
        Ok(engine::ArraySpec { info, layout, compare })
    }
}

impl Layout {
    pub fn into_engine(self) -> native::Layout {
        let sharding =
            self.sharding.map(|SavedSharding { mesh, spec }| native::SavedSharding { mesh, spec });
        native::Layout { grid: self.grid.into(), holders: self.holders, sharding }
    }
}

impl Transaction {
    fn into_engine(self) -> PyResult<TransactionName> {
        Ok(TransactionName { id: to_save_id(&self.id)?, marker: self.marker })
    }
}

/// Where a process writes its share.
#[derive(FromPyObject)]
enum Share<'py> {
    Folder(Transaction),
    Local(Bound<'py, LocalStep>),
}

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Save {
    pub session: SaveSession,
    #[pyo3(get)]
    pub feed: SharedFeed,
}

#[pymethods]
impl Save {
    #[new]
    #[pyo3(signature = (path, *, tree, arrays, layouts, objects, metadata, metrics, process, processes, monitor))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        py: Python<'_>,
        path: Location,
        tree: Vec<Entry<'_>>,
        arrays: Vec<ArraySpec<'_>>,
        layouts: Vec<Layout>,
        objects: Objects,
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
        let store = path.0.folder().map_err(raise)?;
        let notes = Notes {
            metadata: to_tree(&metadata)?,
            metrics: to_metrics(metrics)?,
            objects: objects.into_engine(),
            ..Notes::default()
        };
        let (session, feed) = SaveSession::new(store, plan, notes);
        let dtypes = specs.iter().map(|spec| spec.info.dtype).collect();
        let feed = Feed::create(py, session.plan(), dtypes, feed, monitor)?;
        Ok(Self { session, feed })
    }

    fn outline(&self, py: Python<'_>) -> Vec<(String, String)> {
        py.detach(|| self.session.plan().outline())
    }

    fn fingerprint(&self, py: Python<'_>) -> String {
        py.detach(|| fingerprint(&self.session.plan().outline()))
    }

    fn begin<'py>(&self, py: Python<'py>, id: &str, existing: &str) -> PyResult<Bound<'py, PyAny>> {
        let id = to_save_id(id)?;
        let existing = match existing {
            "overwrite" => Existing::Overwrite,
            "keep_other_files" => Existing::KeepOtherFiles,
            _ => Existing::Refuse,
        };
        let begun = self.feed.get().detached(py, || self.session.begin(Some(id), existing))?;
        class(py, "Transaction")?.call1((begun.id.to_string(), begun.marker))
    }

    fn sees(&self, py: Python<'_>, transaction: Transaction) -> PyResult<bool> {
        let transaction = transaction.into_engine()?;
        self.feed.get().detached(py, || self.session.sees(&transaction))
    }

    #[pyo3(signature = (to, *, compression, base, base_is_optional, memory_limit))]
    fn write<'py>(
        &self,
        py: Python<'py>,
        to: Share<'py>,
        compression: &str,
        base: Option<Location>,
        base_is_optional: bool,
        memory_limit: Option<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let Feed { loans, monitor, .. } = self.feed.get();
        let options = || -> shardkeep::Result<_> {
            Ok(WriteOptions {
                compression: Compression::from_name(compression),
                base: base.map(|base| base.0.folder()).transpose()?,
                base_is_optional,
                budget: Budget::new(memory_limit)?,
                monitor,
            })
        };
        let report = match to {
            Share::Folder(transaction) => {
                let transaction = transaction.into_engine()?;
                loans.collecting(py, monitor, || self.session.write(&transaction, &options()?))?
            }
            Share::Local(local) => {
                let step = &local.get().step;
                let write = || self.session.write_share(&step.store, step.name.id, &options()?);
                loans.collecting(py, monitor, write)?
            }
        };
        let message = py.detach(|| report.encode()).map_err(raise)?;
        class(py, "ProcessReport")?.call1((message, report.written))
    }

    fn commit<'py>(&self, py: Python<'py>, reports: Vec<Vec<u8>>) -> PyResult<Bound<'py, PyAny>> {
        let feed = self.feed.get();
        let sizes =
            feed.detached(py, || self.session.commit(&decode_reports(&reports)?, &feed.monitor))?;
        class(py, "Sizes")?.call1((sizes.nbytes, sizes.stored_bytes, sizes.root_bytes))
    }

    fn put_draft<'py>(
        &self,
        py: Python<'py>,
        local: &LocalStep,
        reports: Vec<Vec<u8>>,
    ) -> PyResult<(Bound<'py, PyAny>, Vec<u32>)> {
        let (sizes, shares) = self.feed.get().detached(py, || {
            let root = self.session.root(local.step.name.id, &decode_reports(&reports)?)?;
            let root_bytes = local.step.put_draft(&root)?;
            let sizes = (root.manifest.nbytes(), root.data_bytes() + root_bytes, root_bytes);
            Ok((sizes, engine::shares_of(&root)))
        })?;
        Ok((class(py, "Sizes")?.call1(sizes)?, shares))
    }

    fn nonfinite_names(&self) -> Vec<String> {
        self.session.nonfinite_names()
    }

    fn abort(&self, py: Python<'_>) {
        self.feed.get().releasing(py, || self.session.abort());
    }

    fn abort_during_writes(&self, py: Python<'_>) -> bool {
        self.feed.get().releasing(py, || self.session.abort_during_writes())
    }

    fn finish_abort(&self, py: Python<'_>) {
        py.detach(|| self.session.finish_abort());
    }
}

fn decode_reports(reports: &[Vec<u8>]) -> shardkeep::Result<Vec<engine::ProcessReport>> {
    reports.iter().map(|report| engine::ProcessReport::decode(report)).collect()
}

/// Equal in processes whose outlines are.
pub fn fingerprint(outline: &[(String, String)]) -> String {
    Hash::of(format!("{outline:?}").as_bytes()).to_string()
}
