//! One process's part in publishing one version.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardkeep_array::{DType, View};
use shardkeep_format::live::{Change, FullName, Part, Patch, TileChange, Version, changed_values};
use shardkeep_format::native::{Layout, Notes, ObjectNotes, SaveId};
use shardkeep_format::{Container, Hash, Tree, Value};
use shardkeep_store::sync::Mutex;

use super::host_copy::HostCopy;
use super::publisher::{Previous, Publisher};
use super::scan::{Findings, Scan, Scratch};
use super::uploads::{PartWriter, Uploads};
use crate::commit::Committed;
use crate::formats::native::write::agreement::check_agreement;
use crate::formats::native::write::{ArraySpec, Feed, Intake, Piece, Plan, SaveSession, feed};
use crate::runtime::{Budget, Monitor, ThreadGroup, receive};
use crate::{Error, Result};

/// The tree of a version, as [`Plan::new`] takes it.
pub struct Draft {
    pub number: u64,
    pub tree: Tree<usize>,
    pub specs: Vec<ArraySpec>,
    pub layouts: Vec<Layout>,
    pub objects: ObjectNotes,
    /// What floats of 16 bits or more are cast to. Narrower ones are quantised, and stay so.
    pub dtype: Option<DType>,
    pub process: u32,
    pub processes: u32,
}

/// What a process has found by comparing.
pub struct Scanned {
    /// The version with which it compared, if it had one of the same form.
    pub base: Option<SaveId>,
    /// Bytes in the elements that changed.
    pub changed: u64,
}

/// One process's share of a patch.
#[derive(Serialize, Deserialize)]
pub struct PatchReport {
    parts: Vec<Part>,
    digests: Vec<Hash>,
}

impl PatchReport {
    pub fn encode(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self).map_err(|error| Error::unsupported(error.to_string()))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).map_err(|error| {
            Error::mismatch(format!("another process runs a different Shardkeep: {error}"))
        })
    }
}

/// One thread pushes the arrays into the [`Feed`], and another calls [`scan`](Self::scan). Then all
/// processes either [finish the patch](Self::finish_patch) or [save in full](Self::full), the
/// primary [commits](Self::commit), and all [keep](Self::keep) the version as the next one's base.
pub struct Publication {
    publisher: Arc<Publisher>,
    number: u64,
    plan: Arc<Plan>,
    objects: ObjectNotes,
    intake: Mutex<Option<Intake>>,
    /// There from `scan` until `keep` or `abort`.
    progress: Mutex<Option<Progress>>,
}

struct Progress {
    name: FullName,
    copy: HostCopy,
    /// Without its parts. `None` if there is no base.
    patch: Option<Patch>,
    findings: Findings,
    uploads: Uploads,
}

impl Publication {
    pub fn new(publisher: Arc<Publisher>, draft: Draft) -> Result<(Self, Feed)> {
        let Draft { number, tree, mut specs, layouts, objects, dtype, process, processes } = draft;
        if has_per_process(&tree) {
            return Err(Error::unsupported("cannot publish a tree that has a PerProcess"));
        }
        let fed_dtypes = Vec::from_iter(specs.iter().map(|spec| spec.info.dtype));
        for ArraySpec { info, .. } in &mut specs {
            let is_cast = info.dtype.is_wide_float();
            info.dtype = dtype.filter(|_| is_cast).unwrap_or(info.dtype);
        }
        let plan = Arc::new(Plan::new(&tree, &specs, &layouts, process, processes)?);
        // The same tiles and writers, with the dtypes from before the cast.
        let mut fed = Plan::clone(&plan);
        for (array, spec) in specs_by_position(&plan).into_iter().enumerate() {
            fed.manifest.arrays[array].info.dtype = fed_dtypes[spec];
        }
        let (feed, intake) = feed(Arc::new(fed));
        let intake = Mutex::new(Some(intake));
        let progress = Mutex::default();
        Ok((Self { publisher, number, plan, objects, intake, progress }, feed))
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// Bytes in the arrays of all processes, after the cast.
    pub fn nbytes(&self) -> u64 {
        self.plan.manifest.nbytes()
    }

    /// Takes what is fed into the host copy, and writes the changes that it finds on the way.
    pub fn scan(&self, name: FullName, budget: Budget, monitor: &Monitor) -> Result<Scanned> {
        let plan = &self.plan;
        let Intake { batches, plan: fed } = self.intake.lock().take().ok_or(Error::Cancelled)?;
        let previous = self.publisher.previous.lock().take();
        let (copy, patch) = match previous.and_then(|previous| self.build_on(previous)) {
            Some((copy, patch)) => (copy, Some(patch)),
            None => {
                let tiles = plan.own_tiles().map(|(array, tile, _)| (array, tile));
                (HostCopy::allocate(&plan.manifest, tiles.collect())?, None)
            }
        };
        let patches = self.publisher.log.patches.clone();
        let share = self.nbytes() as usize / plan.processes as usize;
        let uploads = Uploads::new(patches, name, plan.process, share, budget);
        let scan = Scan::new(plan, &fed, &copy, patch.is_some());
        let compare = |group: &ThreadGroup<'_>, parts: &mut PartWriter<'_>| {
            let mut scratch = Scratch::default();
            while let Some(batch) = receive(group, &batches)? {
                for (held, tile) in batch {
                    scan.take(&held, &tile, &mut scratch, parts)?;
                    monitor.advance((tile.region.len() * held.piece.view.dtype().size()) as u64);
                }
            }
            Ok(())
        };
        let group = ThreadGroup::new(monitor);
        std::thread::scope(|scope| {
            // Beside the scan, this request adds nothing to the time of a publication.
            if plan.process == 0 {
                group
                    .spawn(scope, "sk-request", || self.publisher.ensure_unrivalled(name.position));
            }
            group.run_here(|| uploads.run(monitor, compare));
        });
        group.finish()?;
        monitor.check()?;
        let findings = scan.findings.into_inner();
        if findings.tiles != copy.tiles.len() {
            return Err(Error::mismatch("the publisher was not given each tile exactly once"));
        }
        let scanned =
            Scanned { base: patch.as_ref().map(|patch| patch.base), changed: findings.changed };
        *self.progress.lock() = Some(Progress { name, copy, patch, findings, uploads });
        Ok(scanned)
    }

    /// The previous version's copy and the start of a patch on it, if the tree has kept its form.
    fn build_on(&self, previous: Previous) -> Option<(HostCopy, Patch)> {
        let old = &previous.plan.manifest;
        let new = &self.plan.manifest;
        let is_alike = old.arrays == new.arrays
            && old.layouts == new.layouts
            && previous.plan.compare == self.plan.compare
            && previous.objects == self.objects;
        let values = changed_values(&old.tree, &new.tree).filter(|_| is_alike)?;
        Some((previous.copy, Patch { base: previous.id, values, parts: Vec::new() }))
    }

    fn with_progress<T>(&self, work: impl FnOnce(&Progress) -> Result<T>) -> Result<T> {
        work(self.progress.lock().as_ref().ok_or(Error::Cancelled)?)
    }

    /// Bytes in the parts that this process has written.
    pub fn written(&self) -> Result<u64> {
        self.with_progress(|it| Ok(it.uploads.written.lock().iter().map(|part| part.size).sum()))
    }

    /// Makes this process's share of the patch durable.
    pub fn finish_patch(&self, monitor: &Monitor) -> Result<PatchReport> {
        self.with_progress(|Progress { copy, findings, uploads, .. }| {
            let slots = Mutex::new(findings.deferred.iter());
            if !findings.deferred.is_empty() {
                uploads.run(monitor, |group, parts| {
                    for &slot in std::iter::from_fn(|| slots.lock().next()) {
                        group.check()?;
                        let (array, tile) = &copy.tiles[slot];
                        let bytes = copy.get(slot);
                        let change = Change::whole(bytes.as_ref());
                        parts.add(&TileChange::new(
                            (*array, tile.number),
                            change,
                            bytes.as_ref(),
                        ))?;
                    }
                    Ok(())
                })?;
            }
            self.publisher.log.patches.sync()?;
            let digests = findings.digests.values().copied().map(Hash).collect();
            Ok(PatchReport { parts: uploads.written.lock().clone(), digests })
        })
    }

    /// A save of this version, which has been fed all its tiles. It must begin with the version's id.
    pub fn full(&self) -> Result<(SaveSession, Feed)> {
        self.with_progress(|Progress { name, copy, .. }| {
            let number = Tree::Value(Value::Int(self.number as i64));
            let metadata = Tree::dict([("version", number)]);
            let notes = Notes { metadata, objects: self.objects.clone(), ..Notes::default() };
            let folder = self.publisher.log.full(*name);
            let (session, feed) = SaveSession::new(folder, Plan::clone(&self.plan), notes);
            let specs = specs_by_position(&self.plan);
            feed.push(copy.tiles.iter().enumerate().map(|(slot, (array, tile))| {
                let dtype = self.plan.manifest.arrays[*array].info.dtype;
                let view = View::contiguous(tile.region.clone(), dtype);
                Piece { spec: specs[*array], view, bytes: Arc::new(copy.get(slot)), charge: 0 }
            }))?;
            Ok((session, feed))
        })
    }

    /// On the primary: publishes the patch that all processes report, by rank. Without reports it
    /// publishes the full version, whose files its sizes leave out.
    pub fn commit(
        &self,
        reports: Option<Vec<PatchReport>>,
        monitor: &Monitor,
    ) -> Result<Committed> {
        self.with_progress(|Progress { name, patch, .. }| {
            let mut patch = patch.clone().filter(|_| reports.is_some());
            if let Some((patch, reports)) = patch.as_mut().zip(reports) {
                let digests = Vec::from_iter(reports.iter().map(|report| &report.digests[..]));
                check_agreement(&self.plan, &digests, "All must publish the same values.")?;
                patch.parts.extend(reports.into_iter().flat_map(|report| report.parts));
            }
            let nbytes = self.nbytes();
            let patch_bytes = patch.as_ref().map_or(0, Patch::size);
            let version = Version { number: self.number, id: name.id, nbytes, patch };
            monitor.check()?;
            let root_bytes = self.publisher.commit(name.position, version)?;
            Ok(Committed { nbytes, stored_bytes: patch_bytes + root_bytes, root_bytes })
        })
    }

    /// Once the version is committed: hands the host copy back to the publisher.
    pub fn keep(&self) {
        let plan = Arc::clone(&self.plan);
        let objects = self.objects.clone();
        let progress = self.progress.lock().take();
        *self.publisher.previous.lock() = progress.map(|Progress { name, copy, .. }| Previous {
            id: name.id,
            plan,
            objects,
            copy,
        });
    }

    /// Lets go of all pieces and of the host copy. A later sweep removes what was written.
    pub fn abort(&self) {
        self.intake.lock().take();
        self.progress.lock().take();
    }
}

/// For each array of the manifest, its position in the specs.
fn specs_by_position(plan: &Plan) -> Vec<usize> {
    let mut specs = Vec::from_iter(0..plan.manifest.arrays.len());
    specs.sort_unstable_by_key(|&spec| plan.position(spec));
    specs
}

fn has_per_process(tree: &Tree<usize>) -> bool {
    matches!(tree, Tree::Branch(Container::PerProcess, _))
        || tree.children().iter().any(|(_, child)| has_per_process(child))
}
