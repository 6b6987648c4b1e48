"""What a `Checkpointer` needs of the place where a run's steps live."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self

from shardkeep import _engine
from shardkeep._arguments import Location
from shardkeep._errors import UnsupportedError


class SavedStep(NamedTuple):
    """A step that was once saved whole."""

    number: int
    # Where retention reads its root. None if it has none, and then retention does not count it.
    root_in: Location | None
    is_deletable: bool
    # Whether the place itself knows of a follower's hold. Other holds are files in the step.
    is_held: bool = False
    # Whether it may leave `root_in` and still be there. Then only `reading` is sure to find it.
    may_move: bool = False


class StepCopy(NamedTuple):
    """One copy of a step, from which a run may resume."""

    number: int
    # Whether it is a second copy, to be read only if the first is damaged.
    is_spare: bool = False
    # For a copy on the hosts' own storage: its folder's name, and if the run's folder has the step.
    local_name: str | None = None
    is_in_directory: bool = True


class Deletion(Protocol):
    """The plan to delete one step."""

    @property
    def place(self) -> str:
        """Where the step is, fit for a message."""

    @property
    def nbytes(self) -> int:
        """The bytes in its files."""

    def run(self) -> None:
        """After a kill the step is either as it was, or no longer listed."""


class Followed(Protocol):
    """What a follower needs of a run, besides the list of its steps."""

    @property
    def name(self) -> str:
        """Tells this run from others, and stands for it in messages."""

    def hold(self, step: SavedStep) -> Callable[[], None] | None:
        """Keeps retention off a step, until the result is called or this process dies.

        Returns None if retention never deletes the step. Raises `NotFoundError` if it is too late.
        """


class Resumable(Protocol):
    """What a resume needs of a run."""

    @property
    def name(self) -> str:
        """Tells this run from others, and stands for it in messages."""

    def copies(self) -> list[StepCopy]:
        """What to resume from, best first."""

    def check_resume(self, step: int | None) -> list[str]:
        """After `copies`: raises unless the run may go on from `step`, or for None from scratch.

        Returns warnings about the later steps that are lost.
        """

    def reading(self, copy: StepCopy) -> AbstractContextManager[Location | _engine.Source]:
        """A copy's folder, or the open copy if it has none. It stays while the block runs."""

    def set_aside(self, step: int) -> str | None:
        """Moves a damaged step away, and returns its path. None if it is another library's."""


class Place(Followed, Resumable, Protocol):
    """Names, lists and removes the steps of one run. It never talks to the job's other processes.

    Retention's thread calls `tidy` and `delete` while the loop's thread calls the rest.
    """

    def reading(self, copy: StepCopy) -> AbstractContextManager[Location]:
        """The folder in which a copy stays for as long as the block runs."""

    def with_storage_options(self, options: Mapping[str, Any]) -> Self:
        """The same run, reached with other options."""

    def steps(self) -> list[SavedStep]:
        """The run's steps, ascending."""

    def step_above(self, step: int) -> int | None:
        """The run's highest step, if it is above this one. It never waits long."""

    def note_resume(self, step: int | None) -> None:
        """In the primary: follows a resume from `step`, or for None a start from scratch."""

    def begin(self, step: int, *, overwrite: bool) -> None:
        """Precedes the step's first file, in the primary process. If it raises, the save fails."""

    def reserve(self, step: int) -> Location:
        """Where to save a step. Every process calls this."""

    def finalize(self, step: int) -> None:
        """Follows the step's commit, in the primary process. If it raises, the save fails."""

    def base(self, step: int) -> Location | None:
        """Where a later save can share the step's data, if anywhere."""

    def tidy(self, written: Collection[int]) -> list[SavedStep]:
        """Removes the debris of dead saves, and returns the steps that retention chooses among.

        `written` has the steps that this job has tried to save since the last call.
        """

    def delete(
        self, step: int, save_id: str, *, successor: int, revision: str | None
    ) -> int | None:
        """Deletes a step for retention, and returns its stored bytes, or None if it stays.

        It stays if another save than `save_id` is there by now, if it is held, or if its added
        metrics are no longer of the `revision` by which it was judged. `successor` is the step
        whose commit made it expire.
        """

    def plan_deletion(self, step: int) -> Deletion:
        """Raises unless there is such a step, and it is ours."""

    def plan_rollback(self, step: int, ignored: Collection[int]) -> Sequence[Deletion]:
        """The deletions of all steps above `step`, ascending. Raises unless all are possible."""

    def abandon_local_steps(self, first: int) -> None:
        """Has the next commit take the place of what hosts hold from step `first` up."""

    def disown_local_steps(self, first: int, last: int | None, *, leaves_none: bool) -> None:
        """Keeps every job from resuming from what hosts hold of these steps, now or later.

        `leaves_none` says that the hosts may have no other step, so that this is no loss.
        """

    def add_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        """Adds plain values to a step's metrics, durably, and all or none of them."""


def refuse_foreign(path: Location, what: str) -> None:
    """Raises if another library wrote the step at `path`."""
    if _engine.entry_at(path).is_foreign:
        raise UnsupportedError(
            f"another library wrote {_engine.printable(path)}, so Shardkeep does not {what}"
        )
