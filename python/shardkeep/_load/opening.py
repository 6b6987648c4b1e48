"""Opens a checkpoint for reading, while saves may be replacing it."""

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import TypeVar

from shardkeep import _engine
from shardkeep._distributed.operation import Operation
from shardkeep._errors import MismatchError, NotFoundError, warn
from shardkeep._load import sources
from shardkeep._save import pending

T = TypeVar("T")
_ATTEMPTS = 10
# The path that a call of `from_one_save` further up the stack is watching.
_watched = contextvars.ContextVar[str | None]("watched", default=None)


def read(
    location: sources.Source | _engine.Source,
    reader: Callable[[_engine.Source], T],
    *,
    retry: bool = True,
    fill_absent_chunks: bool = False,
) -> T:
    """What `reader` makes of the checkpoint, once this process's own saves to it have ended.

    If another process replaces the checkpoint meanwhile, `reader` starts again on the new one.
    A checkpoint that lies in no one folder, such as a local step, is passed already open.
    """
    if isinstance(location, _engine.Source):
        return _with_warnings(location, reader)

    def open_source() -> _engine.Source:
        source = sources.open_located(location)
        return source.filling_absent_chunks() if fill_absent_chunks else source

    for path in sources.locations(location):
        pending.wait_for(path)
    for _ in range(_ATTEMPTS - 1 if retry else 0):
        source = open_source()
        with contextlib.suppress(NotFoundError):
            return _with_warnings(source, reader)
    return _with_warnings(open_source(), reader)


def from_one_save(location: str, reader: Callable[[], T], operation: Operation | None = None) -> T:
    """As `read`, for a `reader` that opens the checkpoint's parts itself, such as Orbax's items.

    All processes of an `operation` read the same save: each begins to watch before any reads, and
    all start again if one sees a change.
    """
    if operation is None and _is_watched(location):
        return reader()
    pending.wait_for(location)
    differing = ""
    for _ in range(_ATTEMPTS):
        watch = _engine.Watch(location)
        if operation is not None and (differing := _differing(operation, location, watch)):
            continue
        outcome = _attempt(location, watch, reader)
        if operation is not None and not operation.gather("end", bool(outcome), all):
            outcome.clear()
        if outcome:
            return outcome.pop()
    if differing:
        raise MismatchError(differing)
    place = _engine.printable(location)
    raise NotFoundError(f"{place} was deleted or replaced while it was being read")


def _is_watched(location: str) -> bool:
    outer = _watched.get()
    return outer is not None and f"{location}/".startswith(outer.rstrip("/") + "/")


def _attempt(location: str, watch: _engine.Watch, reader: Callable[[], T]) -> list[T]:
    """The result alone in a list, which is empty if the checkpoint has changed."""
    token = _watched.set(location)
    try:
        result = reader()
    except Exception:
        # Any error may come of files that vanished, or that belong to two saves.
        if watch.has_changed():
            return []
        raise
    finally:
        _watched.reset(token)
    return [] if watch.has_changed() else [result]


def _differing(operation: Operation, location: str, watch: _engine.Watch) -> str:
    """Says which processes see different saves at one path, if any do."""
    claim = (location, watch.identity)
    verdict = operation.gather("begin", claim, functools.partial(_compare, operation))
    operation.phase = "read"
    return verdict


def _compare(operation: Operation, claims: list[tuple[str, str]]) -> str:
    first_seen: dict[str, tuple[int, str]] = {}
    for rank, (path, identity) in zip(operation.ranks, claims, strict=True):
        first, expected = first_seen.setdefault(path, (rank, identity))
        if identity != expected:
            return (
                f"processes {first} and {rank} do not see the same checkpoint at"
                f" {_engine.printable(path)}. Restore from storage that all hosts share."
            )
    return ""


def _with_warnings(source: _engine.Source, reader: Callable[[_engine.Source], T]) -> T:
    result = reader(source)
    for message in dict.fromkeys(source.take_warnings()):
        warn(message)
    return result
