"""The exceptions that Shardkeep raises, its warnings and its logger."""

import contextlib
import functools
import inspect
import logging
import os
import traceback
import warnings
from collections.abc import Callable, Sequence
from types import FrameType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("shardkeep")
_PACKAGE = os.path.dirname(__file__) + os.sep


class CheckpointError(Exception):
    """The base of all of Shardkeep's errors."""

    __module__ = "shardkeep"
    # The engine sets these where its message ends in advice: what comes before the advice, and
    # the names of the variants of its `Hint`.
    _text = ""
    _hints: Sequence[str] = ()


class NotFoundError(CheckpointError, FileNotFoundError):
    """There is no checkpoint at the path."""

    __module__ = "shardkeep"


class AlreadyExistsError(CheckpointError, FileExistsError):
    """The path is taken."""

    __module__ = "shardkeep"


class MismatchError(CheckpointError, ValueError):
    """What was asked for does not fit what there is, or processes disagree."""

    __module__ = "shardkeep"


class StorageError(CheckpointError, OSError):
    """The storage failed. `errno` has the system's code, where there is one."""

    __module__ = "shardkeep"


class CorruptError(CheckpointError):
    """A file of the checkpoint is damaged or missing."""

    __module__ = "shardkeep"


class AbsentChunksError(CorruptError):
    """A checkpoint in JAX's pytree format lacks chunks. It may be unfinished, or whole."""


class PeerError(CheckpointError):
    """Another process of the job failed, died or did not come. `rank` says which."""

    __module__ = "shardkeep"

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self._is_absent = False


class UnsupportedError(CheckpointError):
    """This version of Shardkeep cannot store the leaf, or read the checkpoint."""

    __module__ = "shardkeep"


class CancelledError(CheckpointError):
    """The engine stopped on request. Whoever asked for that raises the real cause instead."""


def absent(message: str, rank: int | None) -> PeerError:
    """The error for a process that is dead or stuck, so that nothing more can be agreed with it."""
    error = PeerError(message, rank)
    error._is_absent = True
    return error


def is_absent(error: BaseException) -> bool:
    return isinstance(error, PeerError) and error._is_absent


def with_advice(error: CheckpointError, hints: set[str], advice: str) -> CheckpointError:
    """If the error has one of `hints`, the same error with `advice` in place of the engine's."""
    if hints.isdisjoint(error._hints):
        return error
    return type(error)(f"{error._text}\n  {advice}")


def abridge(lines: list[str], most: int = 10) -> list[str]:
    """The first few of a message's lines, and how many are left out."""
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], f"{lines[most - 1]} (and {len(lines) - most} more)"]


def is_own_frame(frame: FrameType) -> bool:
    """Whether the frame runs this package's code, and not the program's."""
    return frame.f_code.co_filename.startswith(_PACKAGE)


def warn(message: str) -> None:
    """Warns in the name of the line that called into this package."""
    level = 1
    frame = inspect.currentframe()
    while frame is not None and is_own_frame(frame):
        level += 1
        frame = frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def releasing_on_error(save: Callable[P, T]) -> Callable[P, T]:
    """Keeps the error of a call that saves from holding on to the tree.

    A failed job refers to its error, whose traceback refers to the job. Only Python's collector
    frees such a cycle, and until then the traceback's frames would keep a state on the devices.
    """

    @functools.wraps(save)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return save(*args, **kwargs)
        except Exception as error:
            del args, kwargs
            _clear_own_frames(error)
            raise

    return call


def _clear_own_frames(error: Exception) -> None:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if is_own_frame(frame):
            # A frame that is still running refuses.
            with contextlib.suppress(RuntimeError):
                frame.clear()
