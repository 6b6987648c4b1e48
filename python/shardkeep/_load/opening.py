"""Opens a checkpoint for reading, while saves may be replacing it."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from shardkeep import _engine
from shardkeep._arguments import Location
from shardkeep._errors import NotFoundError, warn
from shardkeep._save import pending

T = TypeVar("T")
_ATTEMPTS = 10


class Opened(Location):
    """In place of a path: a checkpoint that is open already, since it lies in no one folder."""

    source: _engine.Source

    def __new__(cls, source: _engine.Source) -> "Opened":
        self = str.__new__(cls, source.place)
        self.source, self.options = source, []
        return self


def read(location: str, reader: Callable[[_engine.Source], T], *, retry: bool = True) -> T:
    """What `reader` makes of the checkpoint, once this process's own saves to it have ended.

    If another process replaces the checkpoint meanwhile, `reader` starts again on the new one.
    """
    if isinstance(location, Opened):
        return _with_warnings(location.source, reader)
    pending.wait_for(location)
    for _ in range(_ATTEMPTS - 1 if retry else 0):
        source = _engine.Source(location)
        with contextlib.suppress(NotFoundError):
            return _with_warnings(source, reader)
    return _with_warnings(_engine.Source(location), reader)


def _with_warnings(source: _engine.Source, reader: Callable[[_engine.Source], T]) -> T:
    result = reader(source)
    for message in dict.fromkeys(source.take_warnings()):
        warn(message)
    return result
