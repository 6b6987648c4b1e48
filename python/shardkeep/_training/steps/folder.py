"""The folder of a training run: its steps, and the removal of those that are not needed."""

import concurrent.futures
import contextlib
import itertools
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from shardkeep import _engine
from shardkeep._arguments import Location
from shardkeep._errors import (
    CheckpointError,
    CorruptError,
    MismatchError,
    NotFoundError,
    UnsupportedError,
)
from shardkeep._training import retention
from shardkeep._training.retention import Policy, Step

_log = logging.getLogger("shardkeep")
_ROOT = "root.shardkeep"
_IN_FLIGHT = 32
T = TypeVar("T")


class RunFolder:
    def __init__(self, location: Location) -> None:
        self.location = location
        # What the roots say, so that retention reads each once.
        self._known: dict[int, Step] = {}
        # Steps that hold a checkpoint and no unfinished save, and so need no second look.
        self._clean: set[int] = set()
        self._has_warned = False

    def path(self, step: int) -> Location:
        return self.location.child(str(step))

    def steps(self) -> list[int]:
        """The steps that were once saved whole, ascending."""
        return [step for step, state in _engine.steps(self.location) if state != "other"]

    def reserve(self, step: int) -> Location:
        """Where to save a step."""
        return self.path(step)

    def finalize(self, step: int) -> None:
        """Follows a step's commit. In a folder nothing is left to do."""

    def base(self, step: int) -> Location | None:
        """Where a later save can share the step's data."""
        return self.path(step)

    def copies(self) -> list[tuple[int, bool]]:
        """What to resume from, best first: steps, and whether each is a spare copy of the last."""
        return [(step, False) for step in reversed(self.steps())]

    @contextlib.contextmanager
    def reading(self, step: int, spare: bool = False) -> Iterator[Location]:
        """Where a step stays for as long as the block runs."""
        yield self._find(step)

    def _find(self, step: int) -> Location:
        """Orbax's steps may have other names than ours."""
        return self.location.child(_engine.step_name(self.location, step))

    def ensure_fresh(self) -> None:
        """For a folder without steps: raises if it shows signs of a run that would be ignored."""
        place = _engine.printable(self.location)
        names = _engine.names(self.location)
        if _ROOT in names:
            raise MismatchError(f"{place} is a checkpoint, and not the folder of a run")
        for name in names:
            child, shown = self.location.child(name), f"{place}/{_engine.printable(name)}"
            if not re.fullmatch(r"(.*_)?\d+", name):
                continue
            if child.is_local and not os.path.exists(child):
                raise NotFoundError(f"{shown} is a link to something that is not there")
            inside = _engine.names(child)
            if not name.isdigit() and "commit_success.txt" in inside:
                raise MismatchError(f"{place} has Orbax's steps under several prefixes: keep one")
            if _ROOT in inside:
                raise MismatchError(
                    f"{shown} looks like a step, but a step's name is a plain number"
                )
            if child.is_local and os.path.isdir(child) and not inside:
                _log.warning("%s is empty, so the run starts from scratch.", shown)

    def set_aside(self, step: int) -> str:
        """Gives a damaged step a name that is no number, and returns its new path."""
        path = self._find(step)
        names = (Location(f"{path}.damaged{n or ''}", path.options) for n in itertools.count())
        is_taken = os.path.lexists if path.is_local else _engine.names
        target = next(name for name in names if not is_taken(name))
        (os.rename if path.is_local else _engine.relocate)(path, target)
        return target

    def expired(self, keep: Sequence[Policy] | None, steps: list[int], saved: int) -> list[int]:
        """Those of `steps` that `keep` lets go, now that step `saved` has been."""
        if keep is None:
            return []
        self._known.pop(saved, None)
        unread = [step for step in steps if step not in self._known]
        known = self._known | dict(zip(unread, self._map(self._read, unread), strict=True))
        self._known = {number: step for number in steps if (step := known[number])}
        expired = retention.expired(keep, list(self._known.values()), time.time())
        return [step for step in expired if step != saved and self._is_ours(step)]

    def tidy(self, keep: Sequence[Policy] | None, saved: int) -> None:
        """After step `saved` is durable: removes debris, and the steps that have expired.

        What cannot be removed is logged and tried again next time: training must go on.
        """
        unclean, expired = [], []
        with _logging_failure():
            found = _engine.steps(self.location)
            self._clean = {step for step, _ in found if step in self._clean and step != saved}
            unclean = [step for step, _ in found if step not in self._clean]
            if found and found[-1][0] > saved and found[-1][1] != "other" and not self._has_warned:
                self._has_warned = True
                _log.warning(
                    "Step %d is below step %d, from which a restart would resume. Remove the later"
                    " steps if the run was rolled back.",
                    *(saved, found[-1][0]),
                )
            committed = [step for step, state in found if state == "committed"]
            expired = self.expired(keep, committed, saved)
        self._map(self._reclaim, unclean)
        for step in expired:
            with _logging_failure():
                self._delete(step)

    def _map(self, work: Callable[[int], T], steps: list[int]) -> list[T]:
        """In an object store the steps go side by side, since each waits for its own requests."""
        started: list[concurrent.futures.Future[T]] = []
        if not self.location.is_local and len(steps) > 1:
            # Once the interpreter is exiting it starts no threads, and this one does the rest.
            with (
                contextlib.suppress(RuntimeError),
                concurrent.futures.ThreadPoolExecutor(_IN_FLIGHT, "sk-steps") as pool,
            ):
                for step in steps:
                    started.append(pool.submit(work, step))
        return [future.result() for future in started] + [*map(work, steps[len(started) :])]

    def _reclaim(self, step: int) -> None:
        with _logging_failure():
            if not self._is_ours(step) or _engine.reclaim(self.path(step)):
                self._clean.add(step)

    def _delete(self, step: int) -> None:
        self._clean.discard(step)
        _engine.delete(self.path(step))

    def _is_ours(self, step: int) -> bool:
        """What a link leads to belongs to someone else, such as the run that this one continues."""
        path = self.path(step)
        return not path.is_local or (os.path.isdir(path) and not os.path.islink(path))

    def _read(self, step: int) -> Step | None:
        """None for a step whose root cannot be decoded. It is neither counted nor deleted."""
        try:
            return Step(step, *_engine.summary(self.path(step)))
        except (CorruptError, NotFoundError, UnsupportedError):
            return None


@contextlib.contextmanager
def _logging_failure() -> Iterator[None]:
    try:
        yield
    except NotFoundError:
        pass
    except CheckpointError as error:
        _log.warning("Old steps could not be removed: %s", error)
