//! Local steps: the names of their folders, and the run file, which says which of them count.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{FileName, ROOT, SaveId, envelope};
use crate::error::{Result, ensure, unsupported};

/// A local step's root, from when its files are written until their copies are whole.
pub const DRAFT: &str = "root.draft";
/// The name of a [`RunFile`], in the run's `directory`.
pub const RUN_FILE: &str = "run.shardkeep";
const RUN_FILE_VERSION: u64 = 2;
const RUN_FILE_BYTES: usize = 1 << 20;
const MOST_REMOVALS: usize = 1024;
const MOST_ORIGINS: usize = 16;
const NO_LIMIT: u64 = u64::MAX;

/// The name of the folder of one save of a local step. It is the same on every host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalName {
    pub step: u64,
    /// A hash of the path of the run's `directory`, for when the run file cannot say whose this is.
    pub directory: u64,
    /// The [`RunFile::id`].
    pub run: u64,
    /// The [`RunFile::epoch`] when the step was saved.
    pub epoch: u64,
    pub id: SaveId,
}

impl LocalName {
    /// Accepts only the exact spelling that Shardkeep writes, since clean-up deletes what this accepts.
    pub fn parse(name: &str) -> Option<Self> {
        let [step, directory, run, epoch, id] = name.splitn(5, '-').collect::<Vec<_>>()[..] else {
            return None;
        };
        let parsed = Self {
            step: step.parse().ok()?,
            directory: u64::from_str_radix(directory, 16).ok()?,
            run: u64::from_str_radix(run, 16).ok()?,
            epoch: epoch.parse().ok()?,
            id: SaveId::parse(id)?,
        };
        (parsed.to_string() == name).then_some(parsed)
    }

    /// The step whose root, index or pack is at `path` in a local folder. `None` for any other path.
    pub fn of_file(path: &str) -> Option<Self> {
        let (folder, file) = path.split_once('/')?;
        let name = Self::parse(folder)?;
        let is_data = |file: FileName| file.id() == name.id && file.process().is_some();
        ([ROOT, DRAFT].contains(&file) || FileName::parse(file).is_some_and(is_data))
            .then_some(name)
    }
}

impl fmt::Display for LocalName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, directory, run, epoch, id } = self;
        write!(f, "{step}-{directory:016x}-{run:016x}-{epoch}-{id}")
    }
}

/// The local steps from `first` to `last` no longer count, if they were saved before `epoch`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Removal {
    epoch: u64,
    first: u64,
    last: u64,
}

/// A run of which this one is a copy. Its local steps up to `last` count for both.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Origin {
    id: u64,
    epoch: u64,
    last: u64,
}

impl Origin {
    fn admits(&self, name: &LocalName) -> bool {
        name.run == self.id && name.epoch <= self.epoch && name.step <= self.last
    }
}

/// The record of a run. A host may come back at any time with old local steps, so only this file
/// can say that they were another run's, or were deleted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunFile {
    version: u64,
    /// Random.
    pub id: u64,
    /// Where the run last began to save, which tells it from a copy. Version 1 does not say.
    pub path: Option<String>,
    /// The inode of that folder, on a file system. A rename keeps it, and a copy does not.
    pub inode: Option<u64>,
    /// Oldest first.
    #[serde(default)]
    origins: Vec<Origin>,
    /// Whether any step was ever committed, so that the run must not start from scratch.
    #[serde(default)]
    pub has_saved: bool,
    /// Goes up whenever local steps are to stop counting, and tells later saves from those.
    pub epoch: u64,
    /// Whether some host should have a step.
    pub has_local_steps: bool,
    /// The last local step that was noted, if it still counts. After a kill, hosts may have a
    /// later one.
    pub newest_local_step: Option<u64>,
    /// Oldest first.
    removals: Vec<Removal>,
}

impl RunFile {
    pub fn new(id: u64) -> Self {
        Self { version: RUN_FILE_VERSION, id, ..Self::default() }
    }

    /// Gives the copy of a run its own id. It shares the local steps that the original had by then.
    ///
    /// If the original is gone, this may be a move between file systems, and it shares them all.
    pub fn fork(&mut self, id: u64, is_original_gone: bool) {
        // Version 1 does not note its newest step.
        let shares_all = is_original_gone || self.path.is_none();
        let last = if shares_all { Some(NO_LIMIT) } else { self.newest_local_step };
        self.origins.extend(last.map(|last| Origin { id: self.id, epoch: self.epoch, last }));
        if self.origins.len() > MOST_ORIGINS {
            self.origins.remove(0);
        }
        self.id = id;
    }

    /// The ids under which hosts may hold this run's steps, starting with its own.
    pub fn ids(&self) -> Vec<u64> {
        std::iter::once(self.id).chain(self.origins.iter().map(|origin| origin.id)).collect()
    }

    /// Whether this run saved the step under an earlier id, and so may remove it.
    /// `directory` is the hash of the run's path.
    pub fn has_inherited(&self, name: &LocalName, directory: u64) -> bool {
        name.directory == directory
            && self.origins.iter().any(|origin| origin.last == NO_LIMIT && origin.admits(name))
    }

    /// Whether the original of this copy has saved the step since, while the copy has saved none.
    pub fn is_originals_later_step(&self, name: &LocalName) -> bool {
        let is_at_fork = |origin: &&Origin| self.newest_local_step == Some(origin.last);
        self.origins.iter().filter(is_at_fork).any(|o| name.run == o.id && name.step > o.last)
    }

    /// Whether a step is this run's, and has been neither deleted nor rolled back.
    pub fn admits(&self, name: &LocalName) -> bool {
        let covers = |removal: &Removal| {
            name.epoch < removal.epoch && (removal.first..=removal.last).contains(&name.step)
        };
        // A later epoch means that this file has been put back from a backup.
        let is_own = name.run == self.id && name.epoch <= self.epoch;
        let is_inherited = self.origins.iter().any(|origin| origin.admits(name));
        (is_own || is_inherited) && !self.removals.iter().any(covers)
    }

    /// Notes that the hosts have committed this step, unless it does not count.
    pub fn note_local_step(&mut self, name: &LocalName) {
        if self.admits(name) {
            self.has_saved = true;
            self.has_local_steps = true;
            self.newest_local_step = Some(name.step);
            // Whatever is saved under an earlier id from now on is another run's.
            for origin in self.origins.iter_mut().filter(|origin| origin.last == NO_LIMIT) {
                origin.last = name.step.saturating_sub(1);
            }
        }
    }

    /// Notes that no host need have a step.
    pub fn expect_no_local_step(&mut self) {
        self.has_local_steps = false;
        self.newest_local_step = None;
    }

    /// Disowns the steps from `first` to `last` that have been saved so far.
    pub fn remove(&mut self, first: u64, last: u64) {
        self.epoch = self.epoch.saturating_add(1);
        self.remove_before(self.epoch, first, last);
    }

    /// Disowns the steps from `first` to `last` that were saved before `epoch`.
    pub fn remove_before(&mut self, epoch: u64, first: u64, last: u64) {
        self.newest_local_step.take_if(|step| (first..=last).contains(step));
        self.removals
            .retain(|other| other.first < first || last < other.last || epoch < other.epoch);
        self.removals.push(Removal { epoch, first, last });
        if self.removals.len() > MOST_REMOVALS {
            // The two oldest become one that covers both, and perhaps more steps of long ago.
            let oldest = self.removals.remove(0);
            let next = &mut self.removals[0];
            next.epoch = next.epoch.max(oldest.epoch);
            next.first = next.first.min(oldest.first);
            next.last = next.last.max(oldest.last);
        }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        envelope::encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() <= RUN_FILE_BYTES, "is larger than {RUN_FILE_BYTES} bytes");
        let body = envelope::body(bytes)?;
        let version = envelope::version(body)?;
        if version > RUN_FILE_VERSION {
            let advice = "Upgrade Shardkeep to open it.";
            return Err(unsupported!("has a {RUN_FILE} of version {version}. {advice}"));
        }
        let mut file: Self = envelope::parse(body)?;
        file.version = RUN_FILE_VERSION;
        file.has_saved |= file.has_local_steps;
        ensure!(file.removals.len() <= MOST_REMOVALS, "has more than {MOST_REMOVALS} removals");
        ensure!(file.origins.len() <= MOST_ORIGINS, "has more than {MOST_ORIGINS} origins");
        Ok(file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Hash;

    fn name(step: u64, epoch: u64) -> LocalName {
        LocalName { step, directory: 1, run: 7, epoch, id: SaveId(Hash(0xabc)) }
    }

    #[test]
    fn a_removal_covers_only_what_was_saved_before_it() {
        let mut run = RunFile::new(7);
        run.remove(401, u64::MAX);
        run.remove(300, 300);
        let admitted = [(400, 0), (450, 0), (450, 1), (300, 1), (300, 2), (1, 3)];
        let admitted = admitted.map(|(step, epoch)| run.admits(&name(step, epoch)));
        assert_eq!(admitted, [true, false, true, false, true, false]);
        assert!(!RunFile::new(8).admits(&name(400, 0)));
    }

    #[test]
    fn a_run_can_be_copied_any_number_of_times() {
        let mut run = RunFile::new(100);
        (101..200).chain([7, 8]).for_each(|id| run.fork(id, true));
        let run = RunFile::decode(&run.encode().unwrap()).unwrap();
        assert!(run.admits(&name(400, 0)));
    }

    #[test]
    fn no_removal_is_forgotten_when_there_are_too_many() {
        let mut run = RunFile::new(7);
        (0..3000).for_each(|step| run.remove(2 * step, 2 * step));
        let run = RunFile::decode(&run.encode().unwrap()).unwrap();
        assert!((0..3000).all(|step| !run.admits(&name(2 * step, step))));
        assert!(run.admits(&name(5999, 0)) && run.admits(&name(0, 3000)));
    }
}
