//! One process's part in a save. The caller's thread feeds it while another takes it through its steps.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use shardkeep::Compression;
use shardkeep::engine::format::native::{self, Notes, SaveId};
use shardkeep::engine::format::{ArrayInfo, Hash};
use shardkeep::engine::{self, Budget, Plan, SaveSession, TransactionName, WriteOptions};

use crate::buffers::DTypeName;
use crate::errors::{misuse, raise};
use crate::feed::Feed;
use crate::local::LocalStep;
use crate::location::Location;
use crate::monitor::Monitor;
use crate::records::{class, record};
use crate::steps::to_save_id;
use crate::trees::{Entry, Objects, to_role, to_tree, to_value};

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
        let id = SaveId::parse(&self.id).ok_or_else(|| misuse("a malformed save id"))?;
        Ok(TransactionName { id, marker: self.marker })
    }
}

#[pyclass(frozen, extends = Feed, module = "shardkeep._engine")]
pub struct Save {
    session: SaveSession,
}

#[pymethods]
impl Save {
    #[new]
    #[pyo3(signature = (path, *, tree, arrays, layouts, objects, metadata, metrics, process, processes, monitor, save_id=None))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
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
        save_id: Option<&str>,
    ) -> PyResult<PyClassInitializer<Self>> {
        let specs = arrays.into_iter().map(ArraySpec::into_engine).collect::<PyResult<Vec<_>>>()?;
        let layouts: Vec<_> = layouts.into_iter().map(Layout::into_engine).collect();
        let plan =
            Plan::new(&to_tree(&tree)?, &specs, &layouts, process, processes).map_err(raise)?;
        let store = path.0.store().map_err(raise)?;
        let metrics = metrics.into_iter().map(|(name, value)| Ok((name, to_value(&value)?)));
        let notes = Notes {
            metadata: to_tree(&metadata)?,
            metrics: metrics.collect::<PyResult<_>>()?,
            objects: objects.into_engine(),
            ..Notes::default()
        };
        let (mut session, feed) = SaveSession::new(store, plan, notes);
        if let Some(id) = save_id {
            session.use_id(to_save_id(id)?);
        }
        let dtypes = specs.iter().map(|spec| spec.info.dtype).collect();
        let feed = Feed::new(session.plan(), dtypes, feed, monitor);
        Ok(PyClassInitializer::from(feed).add_subclass(Self { session }))
    }

    fn outline(&self, py: Python<'_>) -> Vec<(String, String)> {
        py.detach(|| self.session.plan().outline())
    }

    fn fingerprint(&self, py: Python<'_>) -> String {
        py.detach(|| fingerprint(&self.session.plan().outline()))
    }

    fn begin<'py>(
        this: &Bound<'py, Self>,
        overwrite: bool,
        beside: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, feed, session) = Self::parts(this);
        let TransactionName { id, marker } = feed.detached(py, || match beside && !overwrite {
            true => session.begin_beside(),
            false => session.begin(overwrite),
        })?;
        class(py, "Transaction")?.call1((id.to_string(), marker))
    }

    fn sees(this: &Bound<'_, Self>, transaction: Transaction) -> PyResult<bool> {
        let (py, feed, session) = Self::parts(this);
        let transaction = transaction.into_engine()?;
        feed.detached(py, || session.sees(&transaction))
    }

    #[pyo3(signature = (transaction, *, compression, base, base_is_optional, memory_limit))]
    fn write<'py>(
        this: &Bound<'py, Self>,
        transaction: Transaction,
        compression: &str,
        base: Option<Location>,
        base_is_optional: bool,
        memory_limit: Option<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, feed, session) = Self::parts(this);
        let transaction = transaction.into_engine()?;
        let report = feed.loans.collecting(py, &feed.monitor, || {
            let options = WriteOptions {
                compression: Compression::from_name(compression),
                base: base.map(|base| base.0.store()).transpose()?,
                base_is_optional,
                budget: Budget::new(memory_limit)?,
                monitor: &feed.monitor,
            };
            let report = session.write(&transaction, &options)?;
            Ok((report.encode()?, report.written))
        })?;
        class(py, "ProcessReport")?.call1(report)
    }

    fn commit<'py>(this: &Bound<'py, Self>, reports: Vec<Vec<u8>>) -> PyResult<Bound<'py, PyAny>> {
        let (py, feed, session) = Self::parts(this);
        let sizes =
            feed.detached(py, || session.commit(&decode_reports(&reports)?, &feed.monitor))?;
        class(py, "Sizes")?.call1((sizes.nbytes, sizes.stored_bytes, sizes.root_bytes))
    }

    #[pyo3(signature = (local, *, compression, memory_limit))]
    fn write_share<'py>(
        this: &Bound<'py, Self>,
        local: &LocalStep,
        compression: &str,
        memory_limit: Option<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, feed, session) = Self::parts(this);
        let report = feed.loans.collecting(py, &feed.monitor, || {
            let options = WriteOptions {
                compression: Compression::from_name(compression),
                base: None,
                base_is_optional: false,
                budget: Budget::new(memory_limit)?,
                monitor: &feed.monitor,
            };
            let report = session.write_share(&*local.step.store, local.step.name.id, &options)?;
            Ok((report.encode()?, report.written))
        })?;
        class(py, "ProcessReport")?.call1(report)
    }

    fn put_draft<'py>(
        this: &Bound<'py, Self>,
        local: &LocalStep,
        reports: Vec<Vec<u8>>,
    ) -> PyResult<(Bound<'py, PyAny>, Vec<u32>)> {
        let (py, feed, session) = Self::parts(this);
        let (sizes, shares) = feed.detached(py, || {
            let root = session.root(local.step.name.id, &decode_reports(&reports)?)?;
            let root_bytes = local.step.put_draft(&root)?;
            let sizes = (root.manifest.nbytes(), root.data_bytes() + root_bytes, root_bytes);
            Ok((sizes, engine::shares_of(&root)))
        })?;
        Ok((class(py, "Sizes")?.call1(sizes)?, shares))
    }

    fn nonfinite_names(&self) -> Vec<String> {
        self.session.nonfinite_names()
    }

    fn abort(this: &Bound<'_, Self>) {
        let (py, feed, session) = Self::parts(this);
        py.detach(|| session.abort());
        feed.loans.collect(py);
    }

    fn abort_during_writes(this: &Bound<'_, Self>) -> bool {
        let (py, feed, session) = Self::parts(this);
        let has_tombstone = py.detach(|| session.abort_during_writes());
        feed.loans.collect(py);
        has_tombstone
    }

    fn finish_abort(this: &Bound<'_, Self>) {
        let (py, _, session) = Self::parts(this);
        py.detach(|| session.finish_abort());
    }
}

fn decode_reports(reports: &[Vec<u8>]) -> shardkeep::Result<Vec<engine::ProcessReport>> {
    reports.iter().map(|report| engine::ProcessReport::decode(report)).collect()
}

impl Save {
    fn parts<'a, 'py>(this: &'a Bound<'py, Self>) -> (Python<'py>, &'a Feed, &'a SaveSession) {
        (this.py(), this.as_super().get(), &this.get().session)
    }
}

/// Equal in processes whose outlines are.
pub fn fingerprint(outline: &[(String, String)]) -> String {
    Hash::of(format!("{outline:?}").as_bytes()).to_string()
}
