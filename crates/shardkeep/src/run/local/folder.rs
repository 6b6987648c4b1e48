//! A host's local folder: what it holds, what is debris in it, and what other hosts may read.

use std::io::ErrorKind;
use std::net::SocketAddr;

use shardkeep_format::native::{FileName, LocalName, ROOT, Root};
use shardkeep_store::PeerServer;

use super::LocalStep;
use crate::commit::owner;
use crate::error::During;
use crate::folder::{Folder, ReadFolder};
use crate::formats::native::read::Native;
use crate::run::Cleanup;
use crate::{Error, Result};

/// One save of a step, as far as the names of its files on this host tell.
pub struct HeldStep {
    pub step: LocalStep,
    /// Whether it has a root, intact or not. Then the step was committed.
    pub has_root: bool,
    /// The processes whose indexes are here, ascending.
    pub shares: Vec<u32>,
}

/// What a look at the root, the indexes and the sizes of the packs adds to that.
#[derive(Default)]
pub struct Inspection {
    /// `None` if it is missing or damaged. Then the shares cannot be judged.
    pub root: Option<Root>,
    pub damaged_shares: Vec<u32>,
}

/// Tells the steps that may be one run's from the others in a local folder.
pub struct RunKey {
    /// The hash of the run's path.
    pub directory: u64,
    /// The ids in its run file.
    pub ids: Vec<u64>,
}

impl RunKey {
    fn matches(&self, name: &LocalName) -> bool {
        name.directory == self.directory || self.ids.contains(&name.run)
    }

    /// This run's steps in a local folder, ascending. Fails if one of them cannot be read.
    pub fn held_steps(&self, folder: &Folder) -> Result<Vec<HeldStep>> {
        let own = local_steps(folder)?.into_iter().filter(|step| self.matches(&step.name));
        own.map(HeldStep::list).collect()
    }
}

/// The steps of any run in a local folder, ascending, but for those of other accounts.
pub fn held_steps(folder: &Folder) -> Result<Vec<HeldStep>> {
    let is_private = |error: &Error| error.kind() == ErrorKind::PermissionDenied;
    let listed = local_steps(folder)?.into_iter().map(HeldStep::list);
    listed.filter(|listed| !listed.as_ref().is_err_and(is_private)).collect()
}

/// Ascending. What a link leads to is someone else's.
fn local_steps(folder: &Folder) -> Result<Vec<LocalStep>> {
    let mut steps: Vec<_> = (folder.names()?.iter())
        .filter(|entry| !folder.is_link(entry))
        .filter_map(|entry| Some(LocalStep::new(folder, LocalName::parse(entry)?)))
        .collect();
    steps.sort_by_key(|step| step.name.step);
    Ok(steps)
}

impl HeldStep {
    fn list(step: LocalStep) -> Result<Self> {
        let files = step.store.names()?;
        let share = |file: &String| match FileName::parse(file)? {
            FileName::Index { id, process } if id == step.name.id => Some(process),
            _ => None,
        };
        let mut shares: Vec<_> = files.iter().filter_map(share).collect();
        shares.sort_unstable();
        Ok(Self { step, has_root: files.iter().any(|file| file == ROOT), shares })
    }

    /// It reads no tile, so a flipped bit in a pack is left for a load or a copy to find.
    pub fn inspect(&self) -> Result<Inspection> {
        let store = &self.step.store;
        let id = self.step.name.id;
        let native = match self.step.read_root(store, ROOT) {
            Ok((root, _)) => Native::with_root(store.read_only(), root),
            Err(Error::Corrupt(_) | Error::Storage { .. }) => return Ok(Inspection::default()),
            Err(error) => return Err(error),
        };
        let is_whole = |process: u32| {
            let has_size = |(number, &size): (u32, &u64)| {
                let name = FileName::Pack { id, process, number }.to_string();
                size == 0 || store.open(&name).is_ok_and(|pack| pack.size() == size)
            };
            native.stored_by(process).is_ok_and(|(sizes, _)| (0..).zip(&sizes).all(has_size))
        };
        let damaged_shares = self.shares.iter().copied().filter(|&p| !is_whole(p)).collect();
        Ok(Inspection { root: Some(native.root), damaged_shares })
    }
}

impl LocalStep {
    /// Plans the removal of what a killed save, copy or removal has left of this step.
    ///
    /// A step with a root stays, even beside a later one: other hosts may have lost that one.
    pub fn plan_cleanup(&self) -> Result<Cleanup> {
        let store = &self.store;
        let mut files = self.files()?;
        let is_alive = |name: &String| {
            matches!(FileName::parse(name), Some(FileName::Pending { owner, .. })
            if !owner::is_dead(owner, store, name))
        };
        if files.iter().any(is_alive) {
            return Ok(Cleanup::busy(&self.store));
        }
        if files.iter().any(|name| name == ROOT) {
            let is_data = |name: &str| FileName::parse(name).and_then(FileName::process).is_some();
            files.retain(|name| name != ROOT && !is_data(name));
        }
        Ok(Cleanup::of_files(&self.store, files))
    }
}

/// Lets whoever has `token` read the roots, indexes and packs of one run's local steps.
pub fn serve_local_steps(
    folder: ReadFolder,
    run: RunKey,
    address: SocketAddr,
    token: &str,
) -> Result<PeerServer> {
    let allows = move |path: &str| LocalName::of_file(path).is_some_and(|name| run.matches(&name));
    PeerServer::start(address, token, folder.store().clone(), allows)
        .during_at("listen on", address)
}
