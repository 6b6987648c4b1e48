"""Writes in a TensorStore transaction, which wait in host memory and run as part of its commit."""

import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from shardkeep import _threads
from shardkeep._errors import MismatchError
from shardkeep._records import ZarrWrite
from shardkeep.serialization._writing import WriteJob

_POLL_SECONDS = 0.05
# A program may let go of a transaction whose commit it has only just started.
_GRACE_SECONDS = 30

_deferred: "weakref.WeakKeyDictionary[Any, Deferred]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class Deferred:
    """All that was written in one transaction.

    It ends once, in the first of three ways: TensorStore's thread commits it, a thread of its own
    finds the transaction aborted, or the caller's thread fails to add to it.
    """

    def __init__(self, transaction: Any, timeout: float | None) -> None:
        self._writes: dict[tuple[str, str | None], ZarrWrite] = {}
        # Whoever ends the transaction first takes this lock, and never releases it.
        self._ended = threading.Lock()
        self._has_run = False
        self._job = WriteJob(timeout)
        try:
            # A transaction has no hook for its commit, and waiting for its future would start it.
            # But it does call the writer of a virtual array, and waits for it and fails with it.
            virtual = sys.modules["tensorstore"].virtual_chunked
            self._hook = virtual(write_function=self._run, dtype="bool", shape=[1])
            self._hook.with_transaction(transaction).write([True]).result()
            watch = functools.partial(self._watch, weakref.ref(transaction), transaction.future)
            _threads.start(watch, "shardkeep", daemon=True)
        except BaseException as error:
            self._abandon(error)
            raise

    def add(
        self, capture: Callable[[], list[ZarrWrite]], callback: Callable[[], object] | None = None
    ) -> None:
        try:
            self._writes |= {(w.place.location, w.place.prefix): w for w in capture()}
        except BaseException as error:
            # The other processes must not publish arrays that lack this one's shards.
            if len(self._job.operation.ranks) > 1:
                self._abandon(error)
            raise
        self._job.callbacks += [callback] if callback else []

    def raise_if_failed(self) -> None:
        """Raises the error of the write. A transaction that was aborted has none."""
        if self._has_run and self._job.future.done():
            self._job.future.result()

    def _run(self, *_: object) -> None:
        if not self._ended.acquire(blocking=False):
            raise MismatchError("an earlier write in this transaction has failed")
        self._has_run = True
        self._job.writes = list(self._writes.values())
        self._writes = {}
        self._job.run_here(background=True)
        self._job.future.result()

    def _watch(self, transaction: Callable[[], Any], ended: Any) -> None:
        """After an abort, frees the arrays and tells the other processes."""
        forgotten = 0.0
        while not self._ended.locked() and not ended.done() and forgotten < _GRACE_SECONDS:
            time.sleep(_POLL_SECONDS)
            if transaction() is None:
                forgotten += _POLL_SECONDS
        self._abandon(MismatchError("its transaction was aborted"))

    def _abandon(self, error: BaseException) -> None:
        if self._ended.acquire(blocking=False):
            self._writes.clear()
            self._job.abort(error)


def join(transaction: Any, timeout: float | None) -> Deferred:
    """With a `timeout`, the processes publish together, and only if all of them commit."""
    tensorstore = sys.modules.get("tensorstore")
    if tensorstore is None or not isinstance(transaction, tensorstore.Transaction):
        raise TypeError(f"transaction must be TensorStore's, not a {type(transaction).__name__}")
    if not transaction.open:
        raise MismatchError("the transaction has already been committed or aborted")
    with _lock:
        if transaction not in _deferred:
            _deferred[transaction] = Deferred(transaction, timeout)
        return _deferred[transaction]
