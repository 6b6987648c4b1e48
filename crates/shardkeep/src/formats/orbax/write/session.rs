//! The driver of a save in Orbax's format.
//!
//! It has the plan, the feed and the rounds of a native save. But its tiles are an array's chunks,
//! which the zarr writer stores. The primary builds each tree's database from the reports of all
//! processes, so there is no database for each process to merge.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use shardkeep_format::orbax::encode::StepFields;
use shardkeep_format::orbax::{COMMIT_MARKER, Checksums, TREE_METADATA};
use shardkeep_format::{Hash, path};
use shardkeep_store::sync::Mutex;

use super::content::Replace;
use super::draft::{Draft, Placement};
use super::files::{hash_small_files, put_file, put_files, upload};
use super::items::{OrbaxArrays, OrbaxItem, PlannedItem, plan};
use super::temporary::discard;
use crate::commit::debris::best_effort;
use crate::commit::sees_marker;

use crate::folder::Folder;
use crate::formats::native::write::agreement::check_agreement;
use crate::formats::native::write::{Feed, Intake, Plan, feed, fit_parts_to_job};
use crate::formats::zarr::write::Export;
use crate::runtime::{Budget, Location, Monitor};
use crate::{Error, Result};

/// The advice for host values that differ between processes.
const ONE_VALUE: &str = "Orbax's format holds one value for all processes. Give all the same, as \
    `multihost.broadcast_one_to_all` does, or use shardkeep.save with shardkeep.PerProcess.";

/// One process's part in a save, which takes the steps of a
/// [`SaveSession`](crate::engine::SaveSession): `begin` on the primary and `sees` in the others,
/// `write` in all while another thread feeds them, and `commit` or `abort`.
pub struct OrbaxSession {
    location: Location,
    placement: Placement,
    items: Vec<PlannedItem>,
    notes: StepFields,
    plan: Arc<Plan>,
    /// There until `write` or `stop` takes it.
    intake: Mutex<Option<Intake>>,
    /// The name of the temporary folder, once that is known. Empty if there is none.
    temporary: Mutex<String>,
    /// On the primary, there from `begin` until `commit` or `abort` takes it.
    draft: Mutex<Option<Draft>>,
    /// There from `write` until `commit` or `stop` takes it.
    export: Mutex<Option<Export>>,
}

impl OrbaxSession {
    /// Touches no storage. Fails, naming the leaves, if Orbax cannot hold some.
    pub fn new(
        (location, placement): (Location, Placement),
        items: Vec<OrbaxItem>,
        arrays: OrbaxArrays,
        notes: StepFields,
    ) -> Result<(Self, Feed)> {
        let (items, plan) = plan(items, arrays)?;
        let plan = Arc::new(plan);
        let (feed, intake) = feed(Arc::clone(&plan));
        let intake = Mutex::new(Some(intake));
        let (temporary, draft, export) = Default::default();
        Ok((
            Self { location, placement, items, notes, plan, intake, temporary, draft, export },
            feed,
        ))
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// As [`Plan::outline`], with the items and how each array is stored.
    pub fn outline(&self) -> Vec<(String, String)> {
        let mut outline = self.plan.outline();
        for PlannedItem { given, outline: tree } in &self.items {
            let kind = match (&given.tree, given.has_handler) {
                (Some(tree), _) if tree.compressed => "a compressed tree",
                (Some(_), _) => "a tree",
                (None, true) => "a handler's files",
                (None, false) => "files",
            };
            outline.push((format!("the item {:?}\t", given.name), kind.into()));
            outline.extend(given.values());
            for (name, array) in tree.iter().flat_map(|tree| &tree.arrays) {
                let how = format!("{} in chunks of {:?}", array.info.dtype, array.chunks);
                outline.push((format!("{}, as stored\t", path::join(&given.name, name)), how));
            }
        }
        outline.sort();
        outline
    }

    /// Claims the folder, and makes those of the items. Returns what [`sees`](Self::sees) takes.
    pub fn begin(&self, replace: Replace) -> Result<(String, String)> {
        let draft = Draft::begin(&self.placement, self.notes.clone(), replace)?;
        let temporary = draft.as_ref().and_then(Draft::temporary_name).unwrap_or_default();
        let marker = draft.as_ref().map(|draft| draft.marker().to_owned()).unwrap_or_default();
        *self.temporary.lock() = temporary.clone();
        *self.draft.lock() = draft;
        for PlannedItem { given, outline } in &self.items {
            let folder = self.folder(&given.name);
            folder.create()?;
            if matches!(self.placement, Placement::Within(_))
                && outline.is_some()
                && folder.has(TREE_METADATA)?
            {
                return Err(Error::already_exists(format!("{folder} already holds a tree")));
            }
        }
        Ok((temporary, marker))
    }

    /// Whether this process sees what the primary has begun, and so shares its storage.
    pub fn sees(&self, temporary: &str, marker: &str) -> Result<bool> {
        *self.temporary.lock() = temporary.into();
        Ok(marker.is_empty() || sees_marker(&self.folder(""), marker)?)
    }

    /// Where an item is written.
    pub fn folder(&self, item: &str) -> Folder {
        let top = match &self.placement {
            Placement::Beside(parent, _) => parent.child(&self.temporary.lock()),
            Placement::InPlace(folder) | Placement::Within(folder) => folder.clone(),
        };
        if item.is_empty() { top } else { top.child(item) }
    }

    /// Writes what is fed until the feed ends, and makes it durable. Returns this process's report
    /// for the primary, and the bytes that it wrote.
    pub fn write(&self, mut budget: Budget, monitor: &Arc<Monitor>) -> Result<(Vec<u8>, u64)> {
        let intake = self.intake.lock().take().ok_or(Error::Cancelled)?;
        let mut arrays = Vec::new();
        let mut folders = HashMap::new();
        let mut positions = vec![0; self.plan.manifest.arrays.len()];
        for PlannedItem { given, outline } in &self.items {
            let Some((tree, outline)) = given.tree.as_ref().zip(outline.as_ref()) else { continue };
            for (number, (_, array)) in outline.arrays.iter().enumerate() {
                positions[array.source] = arrays.len() + number;
            }
            let location = match &given.name[..] {
                "" => self.location.clone(),
                name => self.location.join(name),
            };
            let folder = self.folder(&given.name);
            budget = fit_parts_to_job(&folder, budget, self.plan.processes);
            arrays.extend(outline.zarr_arrays(&location, tree.version, tree.compressed));
            folders.insert(location.spelling(), folder);
        }
        let open = |location: &Location| Ok(folders[&location.spelling()].clone());
        let mut export = Export::begin_in(arrays, open, budget, monitor)?;
        let trees = self.items.iter().filter_map(|item| item.given.tree.as_ref());
        if let Some(bytes) = trees.filter_map(|tree| tree.file_bytes).min() {
            export.limit_data_files(bytes);
        }
        // A disk takes weights faster than the cores can shrink them by a tenth. A network may not.
        if !self.folder("").capabilities().has_high_latency {
            export.favour_speed();
        }
        let digests = export.write_fed(intake, &positions)?;
        let report = (join_report(&digests, &export.finish()?), export.written_bytes());
        *self.export.lock() = Some(export);
        Ok(report)
    }

    /// On the primary, once all have written and before any [`upload`](Self::upload): moves the
    /// checkpoint that a save in a bucket replaces out of the way.
    pub fn make_way(&self) -> Result<()> {
        let Some(draft) = &mut *self.draft.lock() else { return Ok(()) };
        for item in self.items.iter().filter(|item| item.given.has_handler) {
            draft.expect_any_name_in(&item.given.name);
        }
        draft.open()
    }

    /// Copies the files that a handler wrote in a local folder into its item. Returns their bytes.
    pub fn upload(&self, item: &str, source: &Path, monitor: &Monitor) -> Result<u64> {
        upload(source, &self.folder(item), monitor)
    }

    /// On the primary, with the reports of all processes by rank. Returns the bytes in the arrays,
    /// and in the checkpoint's files.
    pub fn commit(&self, reports: &[Vec<u8>], monitor: &Monitor) -> Result<(u64, u64)> {
        let export = self.export.lock().take().ok_or(Error::Cancelled)?;
        let (digests, chunks): (Vec<_>, Vec<_>) =
            reports.iter().map(|report| split_report(report)).collect::<Result<_>>()?;
        check_agreement(&self.plan, &Vec::from_iter(digests.iter().map(Vec::as_slice)), ONE_VALUE)?;
        self.make_way()?;
        export.publish_all(&chunks)?;
        let mut own_checksums = Checksums::default();
        for item in &self.items {
            let checksums = self.complete(item)?;
            match item.given.name.as_str() {
                "" => own_checksums = checksums,
                // In a bucket, Orbax opens an item by itself only if that has a marker too.
                name => put_file(&self.folder(name), COMMIT_MARKER, &checksums.encode())?,
            }
        }
        let draft = self.draft.lock().take();
        let stored = draft
            .map_or(Ok(export.written_bytes()), |draft| draft.commit(own_checksums, monitor))?;
        Ok((self.plan.manifest.nbytes(), stored))
    }

    /// Writes an item's small files, and returns their hashes.
    fn complete(&self, PlannedItem { given, outline }: &PlannedItem) -> Result<Checksums> {
        let folder = self.folder(&given.name);
        let mut checksums = Checksums::default();
        if given.has_handler {
            folder.sync_tree()?;
            checksums = hash_small_files(&folder)?;
        }
        if let Some((tree, outline)) = given.tree.as_ref().zip(outline.as_ref()) {
            checksums = outline.write_description(&folder, tree.version, &tree.metadata)?;
        }
        put_files(&folder, &given.files)?;
        for (name, contents) in &given.files {
            checksums.add(name, contents);
        }
        Ok(checksums)
    }

    /// After a failure: lets go of all pieces.
    pub fn stop(&self) {
        let intake = self.intake.lock().take();
        let export = self.export.lock().take();
        drop((intake, export));
    }

    /// Removes what a save that has not committed wrote. The primary calls this, and so does the
    /// last process to stop, whose writes may have made the temporary folder anew.
    pub fn abort(&self) {
        self.stop();
        let draft = self.draft.lock().take();
        let temporary = self.temporary.lock().clone();
        match (draft, &self.placement) {
            (Some(draft), _) => draft.abort(),
            (None, Placement::Beside(parent, _)) => best_effort(discard(parent, &temporary)),
            (None, _) => {}
        }
    }
}

/// A process's report: the number of its digests, those, and then where it put its chunks.
fn join_report(digests: &[Hash], chunks: &[u8]) -> Vec<u8> {
    let mut report = Vec::from((digests.len() as u32).to_le_bytes());
    report.extend(digests.iter().flat_map(|digest| digest.0.to_le_bytes()));
    report.extend(chunks);
    report
}

fn split_report(report: &[u8]) -> Result<(Vec<Hash>, Vec<u8>)> {
    let parts = report.split_first_chunk().and_then(|(count, rest)| {
        rest.split_at_checked(u32::from_le_bytes(*count) as usize * size_of::<Hash>())
    });
    let (digests, chunks) =
        parts.ok_or_else(|| Error::mismatch("another process runs a different Shardkeep"))?;
    let digests = digests.as_chunks().0.iter().map(|bytes| Hash(u128::from_le_bytes(*bytes)));
    Ok((digests.collect(), chunks.into()))
}
