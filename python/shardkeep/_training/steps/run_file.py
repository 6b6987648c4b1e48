"""The file in a run's `directory` that says which local steps count."""

import contextlib
import time

from shardkeep import _engine, _threads
from shardkeep._arguments import Location
from shardkeep._errors import CheckpointError, CorruptError, log

# How often a job looks whether someone else has deleted steps.
_SECONDS_BETWEEN_LOOKS = 60.0


def read(directory: Location) -> _engine.RunFile | None:
    """None if there is none. A damaged one admits no step either."""
    with contextlib.suppress(CorruptError):
        return _engine.RunFile.read(directory)
    return None


class CachedRunFile:
    """The primary's copy, which keeps a slow `directory` out of the way of local saves."""

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        self._file: _engine.RunFile | None = None
        # The job went on from below this step, though hosts have had it or later ones. Those are
        # disowned at the first local save, so that a job that only reads changes nothing.
        self.abandoned_from: int | None = None
        self._update: _threads.Future[None] | None = None
        self._next_look = 0.0

    def reload(self, *, create: bool) -> _engine.RunFile | None:
        self.forget()
        self._file = _engine.RunFile.ensure(self._directory) if create else read(self._directory)
        return self._file

    def forget(self) -> None:
        self.wait()
        self._file, self._next_look = None, 0.0

    def for_saving(self, *, has_steps: bool) -> _engine.RunFile:
        """The file after which to name a new step. `has_steps` says if the hosts have any."""
        if (first := self.abandoned_from) is not None:
            self.forget()
            self._file = _engine.RunFile.disown(self._directory, first, None, not has_steps)
            self.abandoned_from = None
        if (file := self._file) is None:
            file = self._file = _engine.RunFile.ensure(self._directory)
        return file

    def note_commit(self) -> None:
        """Records in the background that there is a local step, whose loss deserves a warning."""
        is_idle = self._update is None or self._update.done()
        if is_idle and (file := self._file) is not None and time.monotonic() >= self._next_look:
            self._update = _threads.submit(lambda: self._note(file), "shardkeep-run-file")

    def wait(self) -> None:
        if self._update is not None:
            self._update.wait()

    def _note(self, file: _engine.RunFile) -> None:
        try:
            self._file = file.note_local_steps(self._directory)
        except CheckpointError as error:
            log.warning("The run's directory could not be told of its local steps: %s", error)
            return
        if self._file is not None:
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
