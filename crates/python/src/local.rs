//! Steps on each host's own storage.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use shardkeep::engine::format::native::{self, LocalName};
use shardkeep::engine::store::{self, PeerStore};
use shardkeep::engine::{self, Inspection, OtherLocalSteps, ReadFolder};

use crate::errors::{misuse, raise};
use crate::load::Source;
use crate::location::Location;
use crate::monitor::{Monitor, interruptible, waiting};
use crate::records::class;
use crate::run::to_save_id;

/// Hosts by their addresses. `None` is this one.
type Hosts = Vec<Option<String>>;

fn to_name(name: &str) -> PyResult<LocalName> {
    LocalName::parse(name).ok_or_else(|| misuse("not the name of a local step"))
}

#[pyfunction]
pub fn parse_local_name<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    let LocalName { step, directory, run, id, .. } = to_name(name)?;
    class(py, "LocalName")?.call1((step, directory, run, id.to_string()))
}

#[pyfunction]
#[pyo3(signature = (folder, inspect, run=None))]
pub fn held_steps(
    py: Python<'_>,
    folder: Location,
    inspect: bool,
    run: Option<(u64, Vec<u64>)>,
) -> PyResult<Vec<Bound<'_, PyAny>>> {
    let describe = |held: engine::HeldStep| {
        let found = if inspect { held.inspect()? } else { Inspection::default() };
        let created = found.root.as_ref().map(|root| root.created);
        let all_shares = found.root.as_ref().map(engine::shares_of);
        let name = held.step.name.to_string();
        Ok((name, held.has_root, held.shares, found.damaged_shares, created, all_shares))
    };
    let listed = py.detach(|| {
        let folder = folder.0.folder()?;
        let held = match run {
            Some((directory, ids)) => engine::RunKey { directory, ids }.held_steps(&folder)?,
            None => engine::held_steps(&folder)?,
        };
        held.into_iter().map(describe).collect::<shardkeep::Result<Vec<_>>>()
    });
    let record = class(py, "HeldStep")?;
    listed.map_err(raise)?.into_iter().map(|fields| record.call1(fields)).collect()
}

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct RunFile(native::RunFile);

#[pymethods]
impl RunFile {
    #[staticmethod]
    fn read(py: Python<'_>, run: Location) -> PyResult<Option<Self>> {
        Ok(waiting(py, || engine::read_run_file(&run.0))?.map(Self))
    }

    #[staticmethod]
    fn ensure(py: Python<'_>, run: Location) -> PyResult<Self> {
        waiting(py, || engine::ensure_run_file(&run.0)).map(Self)
    }

    #[staticmethod]
    fn renew(py: Python<'_>, run: Location, kept: Option<&str>) -> PyResult<Self> {
        let kept = kept.map(to_name).transpose()?;
        waiting(py, || engine::renew_run_file(&run.0, kept.as_ref())).map(Self)
    }

    #[staticmethod]
    fn begin_epoch(py: Python<'_>, run: Location) -> PyResult<Self> {
        waiting(py, || engine::begin_epoch(&run.0)).map(Self)
    }

    #[staticmethod]
    fn abandon(py: Python<'_>, run: Location, first: u64, epoch: u64) -> PyResult<Self> {
        waiting(py, || engine::abandon_local_steps(&run.0, first, epoch)).map(Self)
    }

    #[staticmethod]
    fn note_saved(py: Python<'_>, run: Location) -> PyResult<Self> {
        waiting(py, || engine::note_saved(&run.0)).map(Self)
    }

    #[staticmethod]
    fn note_local_step(py: Python<'_>, run: Location, name: &str) -> PyResult<Option<Self>> {
        let name = to_name(name)?;
        Ok(waiting(py, || engine::note_local_step(&run.0, &name))?.map(Self))
    }

    #[staticmethod]
    fn disown(
        py: Python<'_>,
        run: Location,
        first: u64,
        last: Option<u64>,
        leaves_none: bool,
    ) -> PyResult<()> {
        let steps = first..=last.unwrap_or(u64::MAX);
        let others =
            if leaves_none { OtherLocalSteps::NotExpected } else { OtherLocalSteps::Expected };
        waiting(py, || engine::disown_local_steps(&run.0.folder()?, steps, others)).map(drop)
    }

    fn is_at_home(&self, py: Python<'_>, run: Location) -> bool {
        py.detach(|| engine::is_at_home(&self.0, &run.0))
    }

    #[getter]
    fn ids(&self) -> Vec<u64> {
        self.0.ids()
    }

    #[getter]
    fn path(&self) -> Option<&str> {
        self.0.path.as_deref()
    }

    #[getter]
    fn epoch(&self) -> u64 {
        self.0.epoch
    }

    #[getter]
    fn has_saved(&self) -> bool {
        self.0.has_saved
    }

    #[getter]
    fn has_local_steps(&self) -> bool {
        self.0.has_local_steps
    }

    #[getter]
    fn newest_local_step(&self) -> Option<u64> {
        self.0.newest_local_step
    }

    fn admits(&self, name: &str) -> PyResult<bool> {
        Ok(self.0.admits(&to_name(name)?))
    }

    fn has_inherited(&self, name: &str, directory: u64) -> PyResult<bool> {
        Ok(self.0.has_inherited(&to_name(name)?, directory))
    }

    fn is_originals_later_step(&self, name: &str) -> PyResult<bool> {
        Ok(self.0.is_originals_later_step(&to_name(name)?))
    }

    fn name_for(&self, step: u64, directory: u64, save_id: &str) -> PyResult<String> {
        let id = to_save_id(save_id)?;
        Ok(LocalName { step, directory, run: self.0.id, epoch: self.0.epoch, id }.to_string())
    }
}

/// Each address of this host's network interfaces, with the name and the index of its interface.
#[pyfunction]
pub fn interface_addresses() -> PyResult<Vec<(String, u32, String)>> {
    let describe = |found: if_addrs::Interface| {
        let address = found.ip().to_string();
        (found.name, found.index.unwrap_or_default(), address)
    };
    Ok(if_addrs::get_if_addrs()?
        .into_iter()
        .filter(if_addrs::Interface::is_oper_up)
        .map(describe)
        .collect())
}

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct PeerServer(store::PeerServer);

#[pymethods]
impl PeerServer {
    #[new]
    fn new(
        folder: Location,
        directory: u64,
        runs: Vec<u64>,
        address: &str,
        token: &str,
    ) -> PyResult<Self> {
        let address = address.parse().map_err(|_| misuse("not an IP address and a port"))?;
        let run = engine::RunKey { directory, ids: runs };
        let serve = |folder: engine::Folder| {
            engine::serve_local_steps(folder.read_only(), run, address, token)
        };
        folder.0.folder().and_then(serve).map(Self).map_err(raise)
    }

    #[getter]
    fn address(&self) -> String {
        self.0.address().to_string()
    }
}

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct LocalStep {
    pub step: engine::LocalStep,
    token: String,
}

/// The step's folder on each host that one call has named. A host that is down is waited for once.
struct Folders<'a> {
    of: &'a LocalStep,
    peers: HashMap<SocketAddr, ReadFolder>,
}

impl<'a> Folders<'a> {
    fn new(of: &'a LocalStep) -> Self {
        Self { of, peers: HashMap::new() }
    }

    fn on(&mut self, hosts: Hosts) -> PyResult<Vec<ReadFolder>> {
        let LocalStep { step, token } = self.of;
        let folder = |host: Option<String>| {
            let Some(address) = host else { return Ok(step.store.read_only()) };
            let address = address.parse().map_err(|_| misuse("not the address of a host"))?;
            let reach =
                || ReadFolder::new(PeerStore::new(address, token)).child(&step.name.to_string());
            Ok(self.peers.entry(address).or_insert_with(reach).clone())
        };
        hosts.into_iter().map(folder).collect()
    }

    fn of_shares(&mut self, shares: HashMap<u32, Hosts>) -> PyResult<engine::Holders> {
        shares.into_iter().map(|(share, hosts)| Ok((share, self.on(hosts)?))).collect()
    }
}

#[pymethods]
impl LocalStep {
    #[new]
    fn new(folder: Location, name: &str, token: String) -> PyResult<Self> {
        let step = engine::LocalStep::new(&folder.0.folder().map_err(raise)?, to_name(name)?);
        Ok(Self { step, token })
    }

    fn begin(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.step.begin()).map_err(raise)
    }

    fn fetch_draft(
        &self,
        py: Python<'_>,
        host: Option<String>,
        seconds: u64,
        monitor: &Monitor,
    ) -> PyResult<()> {
        let peer = Folders::new(self).on(Vec::from_iter(host.map(Some)))?.pop();
        let patience = Duration::from_secs(seconds);
        interruptible(py, &monitor.0, || self.step.fetch_draft(peer.as_ref(), patience, &monitor.0))
    }

    fn copy_root(&self, py: Python<'_>, hosts: Hosts, monitor: &Monitor) -> PyResult<()> {
        let sources = Folders::new(self).on(hosts)?;
        interruptible(py, &monitor.0, || self.step.copy_root(&sources))
    }

    fn copy_shares(
        &self,
        py: Python<'_>,
        shares: HashMap<u32, Hosts>,
        monitor: &Monitor,
    ) -> PyResult<()> {
        const SHARES_AT_ONCE: usize = 4;
        let shares = Vec::from_iter(Folders::new(self).of_shares(shares)?);
        interruptible(py, &monitor.0, || {
            let root = self.step.draft()?;
            let copied = engine::map_in_parallel(&shares, SHARES_AT_ONCE, |(share, sources)| {
                self.step.copy_share(&root, *share, sources, &monitor.0)
            });
            copied.map(drop)
        })
    }

    fn publish(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.step.publish()).map_err(raise)
    }

    fn remove(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.step.remove()).map_err(raise)
    }

    fn open(
        &self,
        py: Python<'_>,
        place: String,
        roots: Hosts,
        shares: HashMap<u32, Hosts>,
        durable: Location,
    ) -> PyResult<SpreadStep> {
        let mut folders = Folders::new(self);
        let roots = folders.on(roots)?;
        let holders = folders.of_shares(shares)?;
        waiting(py, || {
            let root = self.step.root(&roots)?;
            let durable = durable.0.folder()?.read_only();
            Ok(SpreadStep(engine::SpreadStep::new(place, root, holders, Some(durable))))
        })
    }
}

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct SpreadStep(Arc<engine::SpreadStep>);

#[pymethods]
impl SpreadStep {
    fn source(&self, py: Python<'_>) -> Source {
        Source(py.detach(|| self.0.source()))
    }

    fn damaged(&self) -> Vec<(u32, usize)> {
        self.0.damaged()
    }
}
