"""The folder of a training run: its steps, and the removal of those that are not needed."""

import contextlib
import itertools
import logging
import os
import time
from collections.abc import Iterator, Sequence

from shardkeep import _engine, _retention
from shardkeep._errors import CheckpointError, CorruptError, NotFoundError, UnsupportedError
from shardkeep._retention import Policy, Step

_log = logging.getLogger("shardkeep")


class RunFolder:
    def __init__(self, location: str) -> None:
        self.location = location
        # What the roots say, so that retention reads each once.
        self._known: dict[int, Step] = {}

    def path(self, step: int) -> str:
        return os.path.join(self.location, str(step))

    def steps(self) -> list[int]:
        return [step for step, state in _engine.steps(self.location) if state == "committed"]

    def candidates(self) -> list[int]:
        """The steps that were once saved whole, newest first."""
        found = _engine.steps(self.location)
        steps = [step for step, state in reversed(found) if state != "other"]
        for step, _ in found if not steps else ():
            if os.path.exists(os.path.join(self.path(step), "_CHECKPOINT_METADATA")):
                place = _engine.printable(self.path(step))
                raise UnsupportedError(f"{place} was saved by Orbax, which Shardkeep cannot read")
        return steps

    def set_aside(self, step: int) -> str:
        """Gives a damaged step a name that is no number, and returns its new path."""
        names = (f"{self.path(step)}.damaged{n or ''}" for n in itertools.count())
        target = next(name for name in names if not os.path.lexists(name))
        os.rename(self.path(step), target)
        return target

    def expired(self, keep: Sequence[Policy] | None, steps: list[int], saved: int) -> list[int]:
        """Those of `steps` that `keep` lets go, now that step `saved` has been."""
        if keep is None:
            return []
        self._known.pop(saved, None)
        self._known = {step.number: step for step in map(self._read, steps) if step}
        expired = _retention.expired(keep, list(self._known.values()), time.time())
        return [step for step in expired if step != saved and self._is_ours(step)]

    def tidy(self, keep: Sequence[Policy] | None, saved: int) -> None:
        """After step `saved` is durable: removes debris, and the steps that have expired.

        What cannot be removed is logged and tried again next time: training must go on.
        """
        work = []
        with _logging_failure():
            found = _engine.steps(self.location)
            work += [
                (_engine.reclaim, s) for s, state in found if state == "other" and self._is_ours(s)
            ]
            committed = [step for step, state in found if state == "committed"]
            work += [(_engine.delete, step) for step in self.expired(keep, committed, saved)]
        for remove, step in work:
            with _logging_failure():
                remove(self.path(step))

    def _is_ours(self, step: int) -> bool:
        """What a link leads to belongs to someone else, such as the run that this one continues."""
        return os.path.isdir(self.path(step)) and not os.path.islink(self.path(step))

    def _read(self, step: int) -> Step | None:
        """None for a step whose root cannot be decoded. It is neither counted nor deleted."""
        try:
            return self._known.get(step) or Step(step, *_engine.summary(self.path(step)))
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
