"""A whole save or restore of Orbax's, in which its processes fail together.

Orbax's barriers know nothing of failures. So a save is also an `Operation`, which meets before each
barrier, and which the process that fails leaves with its error.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from shardkeep import _engine, _jax_private, _threads
from shardkeep._display import activity
from shardkeep._distributed import calls
from shardkeep._distributed.group import ProcessGroup, place_in_job
from shardkeep._distributed.operation import Operation
from shardkeep._errors import CancelledError, CheckpointError, log
from shardkeep.orbax import _paths
from shardkeep.orbax._together import Restore
from shardkeep.orbax._trees.orbax_tree import STEP_FILE
from shardkeep.orbax._under import declining, internals
from shardkeep.orbax._under.internals import CallOptions

T = TypeVar("T")
# Orbax's default for its barriers, in seconds.
TIMEOUT = 1200
# Orbax takes a folder with this in its name for unfinished, and adds it to name its own.
_TEMPORARY = ".orbax-checkpoint-tmp"

_under_way: list["Save"] = []
os.register_at_fork(after_in_child=_under_way.clear)
# The names under which this process has staged saves that then failed.
_failed: list[str] = []


def obstacle(path: Any, options: CallOptions) -> str | None:
    """Why the engine cannot work at `path` among these processes, if it cannot."""
    try:
        _paths.location(path)
        group = ProcessGroup.of(options.active_processes)
    except (CheckpointError, TypeError) as error:
        return str(error).rstrip(".")
    if place_in_job()[1] == 1:
        return None
    if internals.has_own_process_ids():
        return "Orbax numbers the processes otherwise than JAX"
    if group.size > 1 and options.primary_host != group.primary:
        return f"it has primary_host={options.primary_host}, and not the lowest active process"
    if group.size > 1 and _jax_private.distributed_state() is None:
        return "the processes have no coordinator, since jax.distributed is not initialized"
    return None


def save_into(folder: Any) -> "Save | None":
    """The save under way that writes in `folder`, be that its own or an item's."""
    path = os.fspath(folder)
    for save in reversed(_under_way):
        top = os.fspath(save.written)
        if path == top or path.startswith((f"{top}/", top + _TEMPORARY)):
            return save
    return None


def _wait_for_saves(*paths: Any) -> None:
    """Waits for this process's saves to any of `paths`."""
    for save in _under_way.copy():
        is_wanted = os.path.realpath(save.target) in map(os.path.realpath, paths)
        # A handler or a callback of the save itself would wait for ever.
        if is_wanted and not save.runs_here and not save.ended.wait(TIMEOUT):
            raise TimeoutError(f"the save to {save.target} has not ended after {TIMEOUT} s")


def _delete_staged(folder: Any) -> None:
    try:
        _engine.delete_folder(_paths.location(folder))
    except CheckpointError as error:
        log.warning("A staged copy of a checkpoint could not be removed: %s", error)


class Save:
    """One save, from the program's call to the commit.

    If it replaces a checkpoint, Orbax is told to write beside that, so that it deletes nothing.
    """

    def __init__(self, path: Any, options: CallOptions) -> None:
        self._began = time.perf_counter()
        self._stall: float | None = None
        self.target = path
        self._options = options
        # The threads that are doing its work.
        self._workers: list[int] = []
        self.ended = _threads.Event()
        self.has_failed = False
        # Where Orbax is told to save.
        self.written = path
        # On the primary: where Orbax finishes the folder that we then commit.
        self._staged: Any = None
        # The futures of the threads that are making its folders.
        self.creations: list[Any] = []
        # The bytes of each tree that the engine has written.
        self.trees: list[int] = []
        self.obstacle = obstacle(path, options)
        self._commits = not self.obstacle and not options.has_own_commit
        group = ProcessGroup.alone() if self.obstacle else ProcessGroup.of(options.active_processes)
        # Checkpointers with other prefixes may save in other threads, and so in any order.
        series = f"Orbax's save {options.barrier_prefix or ''}"
        call = calls.next_call(series, group, str(path)) if group.size > 1 else None
        self.operation = Operation("save", group, call=call, timeout=TIMEOUT)

    def begin(self, *, overwrite: bool) -> None:
        if self.obstacle:
            declining.decline("save", self.obstacle)
        elif not self._commits:
            declining.decline("commit", "it has a temporary_path_class of its own")

        if overwrite:
            _wait_for_saves(self.target)
        name = self.operation.from_primary("begin", self._stage if overwrite else lambda: None)
        if name is not None:
            self.written = self.target.parent / name
        _under_way.append(self)

    def _stage(self) -> str | None:
        """On the primary: the name to write under, if there is a checkpoint to replace."""
        if not (self._commits and _engine.is_taken(_paths.location(self.target))):
            return None
        self._delete_abandoned()
        name = _engine.staged_orbax_name(self.target.name, replaces=True)
        self._staged = self.target.parent / name
        return name

    def _delete_abandoned(self) -> None:
        for name in _engine.abandoned_orbax_steps(_paths.location(self.target), _failed.copy()):
            _delete_staged(self.target.parent / name)

    @property
    def runs_here(self) -> bool:
        return threading.get_ident() in self._workers

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        """Surrounds the part of the save that holds up the caller."""
        with self._ending_on_failure():
            yield
        self._stall = time.perf_counter() - self._began

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Surrounds the rest, and ends the save."""
        with self._ending_on_failure():
            yield
        self._end()
        if self.trees:
            seconds = time.perf_counter() - self._began
            place = _engine.printable(os.fspath(self.target))
            stall = self._stall or seconds
            activity.record("save", place, sum(self.trees), seconds=seconds, stall=stall)

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """A process that has failed itself raises its own error, which programs catch by type."""
        self._workers.append(threading.get_ident())
        try:
            yield
        except BaseException as error:
            self._end(error)
            if isinstance(error, CancelledError) and (first := self.operation.failure):
                raise first from None
            raise
        finally:
            self._workers.remove(threading.get_ident())

    def _end(self, error: BaseException | None = None) -> None:
        with contextlib.suppress(ValueError):
            _under_way.remove(self)
        if error is not None:
            self.has_failed = True
            if self._staged is not None:
                _failed.append(self._staged.name)
        try:
            try:
                # Before leaving, since v1's thread ends with a barrier of this save.
                if isinstance(error, Exception) and self.operation.is_primary:
                    internals.await_creations(self.creations)
            finally:
                self.operation.leave(error)
            if isinstance(error, Exception):
                internals.drain(self._options.metadata_store)
        finally:
            self.ended.set()

    def takes_part_in(self, processes: Any) -> bool:
        """Whether a barrier among `processes` is one of this save's."""
        group = self.operation.group
        is_ours = group.is_whole_job if processes is None else set(processes) == set(group.ranks)
        return is_ours and group.size > 1 and not self.operation.ended.is_set

    def meet(self, barrier: str, timeout: float | None) -> None:
        """Returns once all processes have come to a barrier, and raises if one has failed."""
        self.operation.timeout = timeout or TIMEOUT
        self.operation.barrier(barrier)

    def meet_apart(self, barrier: str, timeout: float | None) -> None:
        """As `meet`, for barriers that overlap, or that processes reach in any order."""
        with self.operation.inner("save", barrier) as meeting:
            meeting.timeout = timeout or TIMEOUT
            meeting.barrier(barrier)

    @contextlib.contextmanager
    def committing(self, temporary_path: Any) -> Iterator[None]:
        """Surrounds Orbax's commit on the primary, and makes it durable and safe."""
        if not self._commits or temporary_path.get_final() != self.written:
            yield
            return
        target = _paths.location(self.target)
        by_rename = target.is_local and internals.commits_by_rename(temporary_path)
        replaces = self.written is not self.target
        if by_rename:
            if not replaces:
                self._staged = self.target.parent / _engine.staged_orbax_name(self.target.name)
            # Orbax renames its folder unsynced, so that rename must not be the commit.
            internals.set_final_path(temporary_path, self._staged)
        else:
            _engine.sync_tree(_paths.location(temporary_path.get()))
        try:
            yield
        finally:
            internals.set_final_path(temporary_path, self.target)
        if by_rename or replaces:
            try:
                self._adopt(by_rename=by_rename, overwrite=replaces)
            finally:
                # A commit that copies leaves it behind, and so does one that fails.
                _delete_staged(self._staged)
            if replaces and _failed:
                # The handlers of a failed save may have gone on writing after this one began.
                with contextlib.suppress(CheckpointError):
                    self._delete_abandoned()
        else:
            _engine.seal_orbax_step(target)

    def _adopt(self, *, by_rename: bool, overwrite: bool) -> None:
        step = _paths.read_json(self._staged / STEP_FILE) or {}
        fields = [step.get("item_handlers"), step.get("custom_metadata"), step.get("metrics") or {}]
        _engine.adopt_orbax_step(
            _paths.location(self._staged),
            _paths.location(self.target),
            by_rename=by_rename,
            overwrite=overwrite,
            fields=list(map(json.dumps, fields)),
        )


def restore(path: Any, options: CallOptions, items: Sequence[str], read: Callable[[], T]) -> T:
    """What `read` gives, from one save, once the small files of `items`, or of all, are checked."""
    # While a checkpoint is being replaced, the old one is still there. `path` may be its item.
    _wait_for_saves(path, os.path.dirname(os.path.normpath(path)))
    if obstacle(path, options):
        return read()

    def check_and_read() -> T:
        step = _paths.location(path)
        if STEP_FILE in (names := _paths.names(path) or ()):
            _engine.check_orbax_files(step)
            for item in filter(names.__contains__, items or _paths.subfolders(path)):
                _engine.check_orbax_files(step.child(item))
        return read()

    return Restore(path, options.active_processes, TIMEOUT).run(check_and_read)
