"""Opens a checkpoint for reading, while saves may be replacing it."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from shardkeep import _engine
from shardkeep._errors import NotFoundError, warn
from shardkeep._save import pending

T = TypeVar("T")
_ATTEMPTS = 10


def read(location: str, reader: Callable[[_engine.Source], T], *, retry: bool = True) -> T:
    """What `reader` makes of the checkpoint, once this process's own saves to it have ended.

    If another process replaces the checkpoint meanwhile, `reader` starts again on the new one.
    """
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
