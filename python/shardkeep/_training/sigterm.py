"""Tells listeners of SIGTERM, and leaves the signal as it was once the last has gone."""

import ctypes
import enum
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeAlias


class Answer(enum.IntEnum):
    """What a listener needs after a signal. The highest answer counts."""

    NOTHING = 0
    # The process must go on.
    TIME = 1
    # Also, JAX must not hear of the signal before `tell_jax`. It would then wait for all processes
    # of the job, for three minutes if one is dead, and a thread that asked it about preemption
    # meanwhile would wait too, and hold the GIL.
    TIME_TO_SAVE = 2


# Called at each signal.
Listener: TypeAlias = Callable[[], Answer]


class _Previous(NamedTuple):
    """The handler that ours replaced. The two views differ if C or C++ code had set it."""

    # As Python knows it.
    handler: Any
    # As the system knows it.
    address: int | None
    # Whether it is JAX's, which turns the signal into a preemption notice for the whole job.
    is_jaxs: bool


_listeners: list[Listener] = []
# Set while our handler is, or is called by one that was set after it.
_previous: _Previous | None = None
# The address of JAX's handler, while a signal is being kept from it.
_untold: int | None = None


def listen(listener: Listener) -> None:
    """Only the main thread can set a handler. Elsewhere this relies on one that is already set."""
    global _previous
    if listener not in _listeners:
        _listeners.append(listener)
    is_ours_gone = not callable(signal.getsignal(signal.SIGTERM))
    if _can_set_handler() and (_previous is None or is_ours_gone):
        address = _python_api("PyOS_getsig")(signal.SIGTERM)
        is_jaxs = _is_in_jaxlib(address)
        handler = signal.signal(signal.SIGTERM, _handle) or signal.SIG_DFL
        _previous = _Previous(handler, address, is_jaxs)


def ignore(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    if not _listeners:
        _restore()
        tell_jax()


def tell_jax() -> None:
    """Passes on the signal that has been kept from JAX, if there is one."""
    global _untold
    address = _untold
    _untold = None
    if address is not None:
        ctypes.CFUNCTYPE(None, ctypes.c_int)(address)(signal.SIGTERM)


def _python_api(name: str, *more: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, *more)((name, ctypes.pythonapi))


class _SymbolInfo(ctypes.Structure):
    """The C library's `Dl_info`."""

    _fields_ = (("library", ctypes.c_char_p), ("unused", ctypes.c_void_p * 3))


def _is_in_jaxlib(address: int | None) -> bool:
    """No other native handler is safe to call: it may take more arguments, or end the process."""
    info = _SymbolInfo()
    is_found = ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    return bool(is_found) and b"/jaxlib/" in (info.library or b"")


def _can_set_handler() -> bool:
    return threading.current_thread() is threading.main_thread()


def _restore(*, native: bool = True) -> bool:
    global _previous
    if not (_previous and _can_set_handler() and signal.getsignal(signal.SIGTERM) is _handle):
        return False
    signal.signal(signal.SIGTERM, _previous.handler)
    if native:
        _python_api("PyOS_setsig", ctypes.c_void_p)(signal.SIGTERM, _previous.address)
    _previous = None
    return True


def _handle(number: int, frame: FrameType | None) -> None:
    global _untold
    answers = [listener() for listener in list(_listeners)]
    if (previous := _previous) is None:
        return
    would_end_process = previous.handler == signal.SIG_DFL and not previous.is_jaxs
    # There are no answers if the last listener left from another thread.
    if (not answers or (would_end_process and not any(answers))) and _restore():
        signal.raise_signal(number)
        return
    if previous.is_jaxs:
        _untold = previous.address
        if Answer.TIME_TO_SAVE not in answers:
            tell_jax()
    if callable(previous.handler):
        previous.handler(number, frame)


def _leave_children_killable() -> None:
    global _untold
    _untold = None
    _listeners.clear()
    _restore(native=False)


os.register_at_fork(after_in_child=_leave_children_killable)
