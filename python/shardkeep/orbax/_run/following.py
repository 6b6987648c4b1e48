"""Waits for the steps that another job saves, as an evaluator does."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from shardkeep import _engine
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import CheckpointError, MismatchError, NotFoundError, log
from shardkeep._load import opening
from shardkeep._training.follower import Follower
from shardkeep._training.steps.place import SavedStep
from shardkeep.orbax import _entries
from shardkeep.orbax._paths import Path, PathLike, as_path, location
from shardkeep.orbax._run import names
from shardkeep.orbax._run.folder import is_same
from shardkeep.orbax._run.names import NameFormat, StandardNameFormat

_SNAPSHOTS = "_SNAPSHOTS"


class _Snapshots:
    """Holds a step for a follower by copying it, since Orbax's managers know of no other hold."""

    def __init__(
        self, directory: PathLike, name_format: NameFormat[Any], snapshot_dir: PathLike | None
    ) -> None:
        self.name = location(directory)
        self._name_format = name_format
        self._folder = location(snapshot_dir or self.name.child(_SNAPSHOTS))
        if is_same(self._folder, self.name):
            raise MismatchError("snapshot_dir must not be the run's own folder")

    def latest(self) -> list[SavedStep]:
        found = names.latest_step_metadata(as_path(self.name), self._name_format)
        return [] if found is None else [SavedStep(found.step, None, is_deletable=True)]

    def hold(self, step: SavedStep) -> Callable[[], None]:
        source = names.find_step_path(self.name, self._name_format, step=step.number)
        copy = self._folder.child(source.name)

        def copy_whole() -> bool:
            _engine.copy_folder(location(source), copy)
            # A deletion first takes the step off the list. If it is still on it, the copy is whole.
            return _entries.entry_at(source).was_saved

        try:
            is_whole = opening.from_one_save(location(source), copy_whole)
        except CheckpointError:
            self._remove(source.name)
            self._name_format.find_step(as_path(self.name), step.number)
            raise
        if not is_whole:
            self._remove(source.name)
            raise NotFoundError(f"step {step.number} has been deleted")
        return lambda: self._remove(source.name)

    def remove_leftovers(self) -> None:
        """Removes the copies of evaluators that were killed, and nothing else in their folder."""
        for found in list(self._name_format.find_all(as_path(self._folder))):
            self._remove(found.path.name)

    def _remove(self, name: str) -> None:
        try:
            _engine.delete_folder(self._folder.child(name))
        except CheckpointError as error:
            log.warning("A snapshot could not be removed: %s", error)

    @contextlib.contextmanager
    def next_step(
        self,
        after: int,
        timeout: float | None,
        timeout_fn: Callable[[], bool] | None,
        pause: float,
    ) -> Iterator[int]:
        """Gives the latest step, with a copy, once it is above `after`, or else -1.

        Once `timeout` has run out, `timeout_fn` is asked after each `pause` whether to give up.
        """
        group = ProcessGroup.of(None)
        wait = math.inf if timeout is None else timeout
        while True:
            steps: Any = Follower(self, self.latest, group, peer_timeout=None).steps(after, wait)
            with contextlib.closing(steps):
                if (step := next(steps, None)) is not None:
                    yield step
                    return
            if timeout_fn is None or _primary_says(group, timeout_fn):
                break
            wait = pause
        yield -1


def _primary_says(group: ProcessGroup, question: Callable[[], bool]) -> bool:
    with Operation("end of a wait", group) as operation:
        return operation.from_primary("ask", lambda: bool(question()))


def get_snapshot_dir_from_step_dir(
    step_dir: PathLike, snapshot_dir: PathLike | None = None
) -> Path:
    """Returns where the copy of the step at `step_dir` is while an evaluator has that step."""
    step = as_path(step_dir)
    return as_path(snapshot_dir or step.parent / _SNAPSHOTS) / step.name


@contextlib.contextmanager
def wait_for_new_checkpoint(
    checkpoint_dir: PathLike,
    *,
    until_step: int | None = None,
    seconds_to_sleep: int = 1,
    timeout: int | None = None,
    timeout_fn: Callable[[], bool] | None = None,
    step_prefix: str | None = None,
    step_format_fixed_length: int | None = None,
    step_name_format: NameFormat[Any] | None = None,
    snapshot_dir: PathLike | None = None,
    set_immutable: bool | None = None,
    ignore_snapshot_errors: bool | None = True,
) -> Iterator[int]:
    """Waits until the run has a step from `until_step` up, or for None any step.

    The other arguments are those of `checkpoints_iterator`.

    Returns:
        A context that gives the latest step, or -1 if the time ran out. Within it, the step has a
        copy in `snapshot_dir`.
    """
    name_format = step_name_format or StandardNameFormat(step_prefix, step_format_fixed_length)
    snapshots = _Snapshots(checkpoint_dir, name_format, snapshot_dir)
    with snapshots.next_step((until_step or 0) - 1, timeout, timeout_fn, seconds_to_sleep) as step:
        yield step


def checkpoints_iterator(
    checkpoint_dir: PathLike,
    *,
    min_interval_secs: int = 0,
    seconds_to_sleep: int = 1,
    timeout: int | None = None,
    timeout_fn: Callable[[], bool] | None = None,
    step_prefix: str | None = None,
    step_format_fixed_length: int | None = None,
    step_name_format: NameFormat[Any] | None = None,
    snapshot_dir: PathLike | None = None,
    set_immutable: bool | None = None,
    ignore_snapshot_errors: bool | None = True,
) -> Iterator[int]:
    """Yields the latest step of a run, and then each later one that is the latest at its time.

    Every process of a job must iterate, and all get the same steps.

    Args:
        checkpoint_dir: The run's folder, which need not exist yet.
        min_interval_secs: The least time from one step to the next.
        seconds_to_sleep: The pause between calls of `timeout_fn`. That between looks at the run
            grows from 0.05 to 5 seconds.
        timeout: How long to wait for each step, or None for ever.
        timeout_fn: Asked again and again once the time has run out, in the primary process. As in
            Orbax, the iterator ends when it has returned True twice in a row.
        step_prefix: As in `standard_name_format`.
        step_format_fixed_length: As in `standard_name_format`.
        step_name_format: Takes the place of those two.
        snapshot_dir: Where the current step has a copy, which outlasts the step's deletion. By
            default `_SNAPSHOTS` in the run's folder. On one file system the copy takes no room.
        set_immutable: Has no effect, as in Orbax.
        ignore_snapshot_errors: Changes no result. A step that is deleted before it is copied is
            passed over, and a copy that cannot be made is logged.

    Yields:
        The steps, ascending.

    Example:
        ```python
        for step in ocp.checkpoint_utils.checkpoints_iterator("run", timeout=3600):
            evaluate(manager.restore(step, directory="run/_SNAPSHOTS"))
        ```
    """
    name_format = step_name_format or StandardNameFormat(step_prefix, step_format_fixed_length)
    snapshots = _Snapshots(checkpoint_dir, name_format, snapshot_dir)
    group = ProcessGroup.of(None)
    if group.is_primary:
        snapshots.remove_leftovers()
    after = -1
    while True:
        with snapshots.next_step(after, timeout, timeout_fn, seconds_to_sleep) as step:
            if step >= 0:
                after = step
                began = time.monotonic()
                yield step
                time.sleep(max(0, began + min_interval_secs - time.monotonic()))
            elif timeout_fn is None or _primary_says(group, timeout_fn):
                return
