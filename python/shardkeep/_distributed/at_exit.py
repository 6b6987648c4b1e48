"""Ends all waits on the coordinator before the interpreter exits.

A thread that came back from such a wait during the exit would crash the process, and the others
must hear that this process is gone.
"""

import atexit
import functools
import os
from collections.abc import Callable

_endings: set[Callable[[], None]] = set()
os.register_at_fork(after_in_child=_endings.clear)


def register(end: Callable[[], None]) -> None:
    _register_hook()
    _endings.add(end)


def unregister(end: Callable[[], None]) -> None:
    _endings.discard(end)


@functools.cache
def _register_hook() -> None:
    # Hooks run in reverse order. JAX is imported by now, so this runs before JAX disconnects.
    atexit.register(_end_all)


def _end_all() -> None:
    for end in _endings.copy():
        end()
