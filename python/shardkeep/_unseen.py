"""Failures of background saves that the program has not seen. While there is one, it cannot exit 0.

The program has seen a failure once a call has raised or returned its error. Nothing here keeps an
error alive, since its traceback may refer to arrays.
"""

import dataclasses
import os
import threading

from shardkeep import _engine

_ATTRIBUTE = "_shardkeep_failure"


@dataclasses.dataclass(eq=False)
class _Failure:
    # The folder that was not saved, if it is just one.
    destination: str | None
    times_seen: int = 0


_failures: set[_Failure] = set()
# A signal handler that saves may take it again in the same thread.
_lock = threading.RLock()


def note_failure(error: BaseException, destination: str | None) -> None:
    """Records the failure of a save whose caller has already returned."""
    _update(vars(error).setdefault(_ATTRIBUTE, _Failure(destination)), 0)


def note_success(destination: str) -> None:
    """A later save to the same folder makes up for the earlier ones."""
    for failure in _failures.copy():
        if failure.destination == destination:
            _update(failure, 1)


def note_seen(error: BaseException | None) -> None:
    """Records that `error` is going to the program. It may be any error, or None."""
    _update(getattr(error, _ATTRIBUTE, None), 1)


def was_seen(error: BaseException | None) -> bool:
    """Whether `error` is that of a background save, and has gone to the program."""
    failure = getattr(error, _ATTRIBUTE, None)
    return failure is not None and failure.times_seen > 0


def note_swallowed(error: BaseException) -> None:
    """Undoes one `note_seen`, for an error that was caught before it reached the program."""
    _update(getattr(error, _ATTRIBUTE, None), -1)


def _update(failure: _Failure | None, sightings: int) -> None:
    if failure is None:
        return
    with _lock:
        failure.times_seen += sightings
        if failure.times_seen > 0:
            _failures.discard(failure)
        else:
            _failures.add(failure)
        _engine.set_failure_at_exit(bool(_failures))


def _forget_the_parents() -> None:
    global _lock
    _lock = threading.RLock()
    _failures.clear()


os.register_at_fork(after_in_child=_forget_the_parents)
