"""Tells listeners of SIGTERM, and leaves the signal as it was once the last has gone."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_listeners: list[Callable[[], None]] = []
_previous: Any = signal.SIG_DFL


def listen(listener: Callable[[], None]) -> None:
    """Only the main thread can set a handler. Elsewhere this relies on one that is already set."""
    global _previous
    if listener not in _listeners:
        _listeners.append(listener)
    if _can_set_handler() and signal.getsignal(signal.SIGTERM) is not _handle:
        _previous = signal.signal(signal.SIGTERM, _handle) or signal.SIG_DFL


def ignore(listener: Callable[[], None]) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    if not _listeners:
        _restore()


def _can_set_handler() -> bool:
    return threading.current_thread() is threading.main_thread()


def _restore() -> None:
    if _can_set_handler() and signal.getsignal(signal.SIGTERM) is _handle:
        signal.signal(signal.SIGTERM, _previous)


def _handle(number: int, frame: FrameType | None) -> None:
    if not _listeners:  # The last one left from another thread.
        _restore()
        signal.raise_signal(number)
        return
    for listener in list(_listeners):
        listener()
    if callable(_previous):
        _previous(number, frame)


def _leave_children_killable() -> None:
    _listeners.clear()
    _restore()


os.register_at_fork(after_in_child=_leave_children_killable)
