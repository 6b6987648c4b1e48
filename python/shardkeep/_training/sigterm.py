"""Tells listeners of SIGTERM, and leaves the signal as it was once the last has gone."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_listeners: list[Callable[[], None]] = []
# While our handler is set, or is called by one that was set after it: what came before, as Python
# knows it and as the system does. They differ where JAX's runtime has set a handler in C++.
_previous: tuple[Any, int | None] | None = None


def listen(listener: Callable[[], None]) -> None:
    """Only the main thread can set a handler. Elsewhere this relies on one that is already set."""
    global _previous
    if listener not in _listeners:
        _listeners.append(listener)
    is_ours_gone = not callable(signal.getsignal(signal.SIGTERM))
    if _can_set_handler() and (_previous is None or is_ours_gone):
        native = _python_api("PyOS_getsig")(signal.SIGTERM)
        _previous = signal.signal(signal.SIGTERM, _handle) or signal.SIG_DFL, native


def ignore(listener: Callable[[], None]) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    if not _listeners:
        _restore()


def _python_api(name: str, *more: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, *more)((name, ctypes.pythonapi))


def _can_set_handler() -> bool:
    return threading.current_thread() is threading.main_thread()


def _restore(*, native: bool = True) -> bool:
    global _previous
    if not (_previous and _can_set_handler() and signal.getsignal(signal.SIGTERM) is _handle):
        return False
    signal.signal(signal.SIGTERM, _previous[0])
    if native:
        _python_api("PyOS_setsig", ctypes.c_void_p)(signal.SIGTERM, _previous[1])
    _previous = None
    return True


def _handle(number: int, frame: FrameType | None) -> None:
    if not _listeners and _restore():  # The last one left from another thread.
        signal.raise_signal(number)
        return
    for listener in list(_listeners):
        listener()
    if _previous and callable(_previous[0]):
        _previous[0](number, frame)


def _leave_children_killable() -> None:
    _listeners.clear()
    _restore(native=False)


os.register_at_fork(after_in_child=_leave_children_killable)
