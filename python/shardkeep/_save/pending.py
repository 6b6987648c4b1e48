"""This process's unfinished saves, so that calls on one folder take effect in their order."""

import concurrent.futures
import dataclasses
import os
import threading
from typing import Any, TypeVar

from shardkeep._errors import MismatchError

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """Work that cannot be called off. A forked child that waits for it gets an error."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._pid = os.getpid()

    def result(self, timeout: float | None = None) -> T:
        self._ensure_it_can_end()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._ensure_it_can_end()
        return super().exception(timeout)

    def _ensure_it_can_end(self) -> None:
        if os.getpid() != self._pid and not self.done():
            raise MismatchError("a forked process cannot wait for a save that its parent started")


@dataclasses.dataclass(eq=False)
class Pending:
    folder: str
    future: concurrent.futures.Future[Any]
    # The thread that is still taking its snapshot.
    feeder: int | None


# It has no lock, which a signal handler that saves could find held. Each use is one atomic call.
_unfinished: list[Pending] = []
os.register_at_fork(after_in_child=_unfinished.clear)


def _identity(location: str) -> str:
    """One spelling for a folder. A URL has only one already."""
    return os.path.realpath(location) if os.path.isabs(location) else str(location)


def register(location: str, future: concurrent.futures.Future[Any]) -> Pending:
    pending = Pending(_identity(location), future, threading.get_ident())
    _unfinished.append(pending)
    future.add_done_callback(lambda _: _unfinished.remove(pending))
    return pending


def saves_to(*locations: Any) -> list[concurrent.futures.Future[Any]]:
    """Leaves out a save that a signal handler has interrupted: waiting for it would never end."""
    others = [p for p in _unfinished.copy() if p.feeder != threading.get_ident()]
    folders = {_identity(location) for location in locations if others and location}
    return [pending.future for pending in others if pending.folder in folders]


def wait_for(location: str) -> None:
    concurrent.futures.wait(saves_to(location))
