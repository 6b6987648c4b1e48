//! One host's folder for one save of a local step, from its first file to its removal.
//!
//! A save goes through `begin`, the writing of each process's share, `put_draft` on the primary's
//! host and `fetch_draft` on the others, and `copy_share`. Once all hosts are that far, each calls
//! `publish`. So a root on any host says that every copy was whole. Copies that have been lost are
//! made again by the same calls.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardkeep_format::limits;
use shardkeep_format::native::{DRAFT, FileName, LocalName, ROOT, Root};
use shardkeep_store::{IfExists, is_partial};

use super::routes::Routes;
use crate::commit::owner;
use crate::error::During;
use crate::folder::{Folder, ReadFolder};
use crate::formats::native::read::Native;
use crate::formats::native::write::PackCopy;
use crate::runtime::Monitor;
use crate::{Error, Result};

/// The pause between two looks for a draft grows with the wait, between these two.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(100)];

type Sources<'a> = &'a [ReadFolder];

pub struct LocalStep {
    pub name: LocalName,
    pub store: Folder,
}

impl LocalStep {
    /// `folder` is the host's local folder.
    pub fn new(folder: &Folder, name: LocalName) -> Self {
        Self { name, store: folder.child(&name.to_string()) }
    }

    /// Makes the folder, with a marker that keeps clean-up off it while this process lives.
    pub fn begin(&self) -> Result<()> {
        let store = &self.store;
        let marker = FileName::Pending { id: self.name.id, owner: owner::this_process() };
        store.create()?;
        make_private(store).during("set the mode of", store, "")?;
        store.mark(&marker.to_string())
    }

    /// Returns the bytes in the draft.
    pub fn put_draft(&self, root: &Root) -> Result<u64> {
        let bytes = root.encode().map_err(|why| Error::unsupported(format!("the root {why}")))?;
        self.write(DRAFT, &bytes).map(|()| bytes.len() as u64)
    }

    /// Waits until `source` has the draft, and copies it. Without one, waits until it is here.
    /// Fails if it has not come within `patience`.
    pub fn fetch_draft(
        &self,
        source: Option<&ReadFolder>,
        patience: Duration,
        monitor: &Monitor,
    ) -> Result<()> {
        let began = Instant::now();
        let mut pause = PAUSES[0];
        loop {
            match self.read_root(source.unwrap_or(&self.store), DRAFT) {
                Err(error) if error.kind() == ErrorKind::NotFound && began.elapsed() < patience => {
                }
                Ok((_, bytes)) if source.is_some() => return self.write(DRAFT, &bytes),
                result => return result.map(drop),
            }
            monitor.sleep(pause)?;
            pause = (pause * 3 / 2).min(PAUSES[1]);
        }
    }

    /// Makes the root of the first of `sources` that has it intact this host's draft.
    pub fn copy_root(&self, sources: Sources<'_>) -> Result<()> {
        self.write(DRAFT, &first_good(sources, |source| self.read_root(source, ROOT))?.1)
    }

    /// The committed root, from the first of `sources` that has it intact.
    pub fn root(&self, sources: Sources<'_>) -> Result<Root> {
        Ok(first_good(sources, |source| self.read_root(source, ROOT))?.0)
    }

    pub fn draft(&self) -> Result<Root> {
        let draft = self.read_root(&self.store, DRAFT).map(|(root, _)| root);
        draft.or_else(|error| self.published_instead(error))
    }

    /// Copies a share from its holders. The index comes last, so it stands for the whole share.
    pub fn copy_share(
        &self,
        root: &Root,
        process: u32,
        sources: Sources<'_>,
        monitor: &Monitor,
    ) -> Result<()> {
        let Some(Some(entry)) = root.indexes.get(process as usize) else { return Ok(()) };
        let id = self.name.id;
        let target = &self.store;
        let name = FileName::Index { id, process }.to_string();
        let (index, (sizes, tiles)) = first_good(sources, |source| {
            let index = Arc::new(source.read_up_to(&name, entry.size)?);
            let in_memory = Routes::to_one_file(source.location(), name.clone(), index.clone());
            Ok((
                index,
                Native::with_root(ReadFolder::new(in_memory), root.clone()).stored_by(process)?,
            ))
        })?;
        let packs = (0..).map(|number| FileName::Pack { id, process, number }).zip(sizes).collect();
        PackCopy { packs, tiles, sources, target, monitor }.run()?;
        target.sync()?;
        self.write(&name, &index)?;
        target.sync()
    }

    /// Turns the draft into the root, and removes the markers.
    pub fn publish(&self) -> Result<()> {
        let store = &self.store;
        store.sync()?;
        self.read_root(store, DRAFT)
            .and_then(|(_, bytes)| store.publish(DRAFT, ROOT, &bytes, IfExists::Replace))
            .or_else(|error| self.published_instead(error).map(drop))?;
        store.sync()?;
        let mut markers = store.names()?;
        markers.retain(|name| matches!(FileName::parse(name), Some(FileName::Pending { .. })));
        store.remove_all(&markers)
    }

    /// The root, if the draft is gone because another job's save or repair has published it.
    fn published_instead(&self, error: Error) -> Result<Root> {
        if error.kind() != ErrorKind::NotFound {
            return Err(error);
        }
        self.read_root(&self.store, ROOT).map(|(root, _)| root).map_err(|_| error)
    }

    /// Our files, in the order in which to remove them: whatever stands for others comes first.
    pub(super) fn files(&self) -> Result<Vec<String>> {
        let mut files = self.store.names()?;
        files.retain(|name| {
            [ROOT, DRAFT].contains(&&**name) || FileName::parse(name).is_some() || is_partial(name)
        });
        files.sort_by_key(|name| (name != ROOT, !name.ends_with(".index")));
        Ok(files)
    }

    /// Files that are not ours stay, and with them the folder.
    pub fn remove(&self) -> Result<()> {
        self.store.remove_all(&self.files()?)?;
        let _ = self.store.remove_empty();
        Ok(())
    }

    pub(super) fn read_root(&self, source: &ReadFolder, file: &str) -> Result<(Root, Vec<u8>)> {
        let bytes = source.read_up_to(file, limits::ROOT_BYTES as u64)?;
        let root = Root::decode(&bytes).map_err(|error| Error::decoding(source, file, error))?;
        if root.id != self.name.id {
            return Err(Error::corrupt(format!("{source}: {file} is another save's")));
        }
        Ok((root, bytes))
    }

    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.store.write(name, bytes, IfExists::Replace).map(drop)
    }
}

/// The processes that have written a share of this save, ascending.
pub fn shares_of(root: &Root) -> Vec<u32> {
    (0..)
        .zip(&root.indexes)
        .filter_map(|(process, index)| index.as_ref().map(|_| process))
        .collect()
}

/// A local folder is often in a place that all accounts share, such as `/dev/shm`.
fn make_private(store: &Folder) -> io::Result<()> {
    let Some(path) = store.local_path("") else { return Ok(()) };
    match fs::set_permissions(path, Permissions::from_mode(0o700)) {
        // The folder is ours, so this is a file system without modes.
        Err(e) if matches!(e.kind(), ErrorKind::Unsupported | ErrorKind::PermissionDenied) => {
            Ok(())
        }
        result => result,
    }
}

/// What `read` makes of the first source for which it finds neither damage nor a failure.
/// It reports damage only if all sources could be asked.
fn first_good<T>(sources: Sources<'_>, read: impl Fn(&ReadFolder) -> Result<T>) -> Result<T> {
    let mut failures = Vec::new();
    let mut outage = None;
    for source in sources {
        match read(source) {
            Err(error @ Error::Storage { .. }) if error.kind() != ErrorKind::NotFound => {
                outage = Some(error)
            }
            Err(error @ (Error::Corrupt(_) | Error::Storage { .. })) => {
                failures.push(error.to_string());
            }
            result => return result,
        }
    }
    Err(outage.unwrap_or_else(|| {
        Error::corrupt(format!("no host has an intact copy: {}", failures.join("; ")))
    }))
}
