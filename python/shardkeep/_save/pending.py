"""This process's unfinished saves, so that calls on one folder take effect in their order."""

import dataclasses
import os
import threading
from typing import Any

from shardkeep._threads import Event, Future


@dataclasses.dataclass(eq=False)
class Pending:
    """One unfinished save."""

    folder: str
    future: Future[Any]
    # The thread that takes its snapshot, and whether it has.
    thread: int
    fed: Event


# It has no lock, which a signal handler that saves could find held. Each use is one atomic call.
_unfinished: set[Pending] = set()
os.register_at_fork(after_in_child=_unfinished.clear)


def _identity(location: str) -> str:
    """The same string for all paths that lead to one folder. URLs are normalised already."""
    return os.path.realpath(location) if os.path.isabs(location) else str(location)


def register(location: str, future: Future[Any], fed: Event) -> None:
    """Notes a save, which this thread is about to feed, until its `future` ends."""
    pending = Pending(_identity(location), future, threading.get_ident(), fed)
    future.add_done_callback(lambda _: _unfinished.discard(pending))
    _unfinished.add(pending)


def saves_to(*locations: str | None) -> list[Future[Any]]:
    """The futures of the unfinished saves to these folders.

    A save that a signal handler has interrupted is left out: waiting for it would never end.
    """
    others = [p for p in _unfinished.copy() if p.fed.is_set or p.thread != threading.get_ident()]
    folders = {_identity(location) for location in locations if others and location}
    return [pending.future for pending in others if pending.folder in folders]


def wait_for(location: str) -> None:
    for future in saves_to(location):
        future.wait()
