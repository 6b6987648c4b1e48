//! One name in the folder of a run, and what is under it.

use shardkeep_format::native::ROOT;
use shardkeep_format::orbax::TOMBSTONE;
use shardkeep_store::Stop;

use crate::Result;
use crate::folder::{ReadFolder, TemporaryName};
use crate::formats::state;
use crate::formats::verdict::{State, Verdict};
use crate::read::Format;
use crate::runtime::Location;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub name: String,
    pub state: State,
    /// `None` if its files do not tell.
    pub format: Option<Format>,
    /// What a link leads to belongs to someone else, such as the run that this one continues.
    pub is_link: bool,
}

impl Entry {
    /// What is at `location`, in any format and whatever its name.
    pub fn at(location: &Location) -> Result<Self> {
        let (run, name) = location.split_step()?;
        Self::by_markers(&*run.folder()?, &name)?.or_opened(location)
    }

    /// Whether a finished checkpoint is where a step is about to be saved. As a rule this takes one
    /// request, and it never waits long, since a training loop waits for it.
    pub fn is_taken(step: &Location) -> Result<bool> {
        Stop::briefly(|| {
            Ok(!step.folder()?.names()?.is_empty() && Self::at(step)?.state == State::Committed)
        })
    }

    /// Whether it was once saved whole, so that its run is not a fresh one.
    pub fn was_saved(&self) -> bool {
        matches!(self.state, State::Committed | State::Damaged)
    }

    /// Whether it has files of Shardkeep's own format, whole or not.
    pub fn is_native(&self) -> bool {
        self.format == Some(Format::Shardkeep)
    }

    /// Whether it is a checkpoint in another format, which `Checkpointer` never moves or deletes.
    pub fn is_foreign(&self) -> bool {
        self.was_saved() && !self.is_native()
    }

    /// Opens no data, to save requests. So a checkpoint in a format without markers is `Other`.
    pub(super) fn by_markers(run: &ReadFolder, name: &str) -> Result<Self> {
        Ok(Self::new(run, name, state::by_markers(run, name)?))
    }

    /// As [`by_markers`](Self::by_markers), where a folder may have one of Orbax's temporary names.
    /// It lists the folder first, so that a step in Orbax's format takes only one request.
    pub(super) fn by_name_and_markers(run: &ReadFolder, name: &str) -> Result<Self> {
        if name.ends_with(TOMBSTONE) {
            return Ok(Self::new(run, name, (State::HalfDeleted, None)));
        }
        if TemporaryName::is_unfinished(name)
            && run.local_path(name).is_none_or(|path| path.is_dir())
        {
            return Ok(Self::new(run, name, (State::Unfinished, Some(Format::Orbax))));
        }
        let files = run.child(name);
        let inside = files.listing("")?.unwrap_or_default();
        if inside.has(ROOT) {
            return Self::by_markers(run, name);
        }
        Ok(Self::new(run, name, state::by_listing(&files, &inside)?))
    }

    /// If its markers say nothing, tries whether it opens as a checkpoint of a format without any.
    pub(super) fn or_opened(mut self, location: &Location) -> Result<Self> {
        if matches!(self.state, State::Other | State::Empty)
            && let Some(verdict) = state::by_opening(location)?
        {
            (self.state, self.format) = verdict;
        }
        Ok(self)
    }

    pub(super) fn new(run: &ReadFolder, name: &str, (state, format): Verdict) -> Self {
        Self { name: name.into(), state, format, is_link: run.is_link(name) }
    }
}
