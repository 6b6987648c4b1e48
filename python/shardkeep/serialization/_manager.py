"""The managers: one write at a time, in the background."""

import abc
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax

from shardkeep import _arguments
from shardkeep._errors import releasing_on_error
from shardkeep._save.queue import SaveQueue
from shardkeep.serialization import _reading, _transactions, _writing
from shardkeep.serialization._capture import capture
from shardkeep.serialization._specs import get_tensorstore_spec

Paths = Sequence[str | os.PathLike[str]]


class GlobalAsyncCheckpointManagerBase(abc.ABC):
    """What a manager offers, for annotations and for managers of a program's own."""

    __module__ = "shardkeep.serialization"

    @abc.abstractmethod
    def serialize(
        self, arrays: Any, tensorstore_specs: Any, *, on_commit_callback: Callable[[], object]
    ) -> None: ...

    @abc.abstractmethod
    def deserialize(
        self,
        shardings: Sequence[Any],
        tensorstore_specs: Sequence[Any],
        global_shapes: Sequence[Sequence[int] | None] | None = None,
        dtypes: Sequence[Any] | None = None,
    ) -> list[jax.Array]: ...

    @abc.abstractmethod
    def wait_until_finished(self) -> None: ...

    @abc.abstractmethod
    def check_for_errors(self) -> None: ...


class AsyncManager:
    """Sees one write at a time to its end, in all processes.

    A subclass that starts its own writes passes their futures to `_add_futures`, and then calls
    `_start_async_commit`, as with JAX's class.

    Args:
        timeout_secs: How long to wait for another process that makes no progress.
    """

    __module__ = "shardkeep.serialization"

    def __init__(self, timeout_secs: float = 300) -> None:
        self._timeout = _arguments.positive("timeout_secs", timeout_secs)
        self._pending = SaveQueue()
        self._commit_futures: Sequence[Any] = ()
        self._transactions: dict[Any, _transactions.Deferred] = {}

    def wait_until_finished(self) -> None:
        """Waits for the write and its callback, in all processes, and raises their error once.

        It does not wait for a transaction that has not begun to commit.

        Raises:
            MismatchError: The array that was already there does not fit.
            StorageError: The storage failed.
            BarrierTimeoutError: Another process died, or did not finish its part in time.
            PeerError: Another process failed.
            Exception: In process 0, whatever `on_commit_callback` raised.
        """
        if _writing.is_calling_back():
            return
        self._pending.outcome()
        for transaction in self._transactions:
            if transaction.commit_started:
                transaction.future.exception()
        self.check_for_errors()

    def check_for_errors(self) -> None:
        """Raises, once, the error of a write that has failed. It does not wait.

        Raises:
            Exception: Any error of `wait_until_finished`.
        """
        if not self._pending.is_running:
            self._pending.settle()
        for transaction in [t for t in self._transactions if t.future.done()]:
            self._transactions.pop(transaction).raise_if_failed()

    def _add_futures(self, futures: Sequence[Any]) -> None:
        self._commit_futures = futures

    def _start_async_commit(self, on_commit_callback: Callable[[], object] | None) -> None:
        self.wait_until_finished()
        job = _writing.WriteJob(self._timeout)
        job.futures = self._commit_futures
        self._commit_futures = ()
        self._start_job(job, on_commit_callback)

    def _start_job(self, job: _writing.WriteJob, callback: Callable[[], object] | None) -> None:
        job.callbacks += [callback] if callback else []
        self._pending.start(job)


class GlobalAsyncCheckpointManager(AsyncManager, GlobalAsyncCheckpointManagerBase):
    """Writes arrays in the background. In a `jax.distributed` job every process makes each call.

    Args:
        timeout_secs: How long to wait for another process that makes no progress.

    Example:
        ```python
        manager = GlobalAsyncCheckpointManager()
        manager.serialize_with_paths([kernel], ["/data/run/kernel"])
        manager.wait_until_finished()
        (restored,) = manager.deserialize_with_paths([kernel.sharding], ["/data/run/kernel"])
        ```
    """

    __module__ = "shardkeep.serialization"

    @releasing_on_error
    def serialize(
        self,
        arrays: Any,
        tensorstore_specs: Any,
        *,
        on_commit_callback: Callable[[], object] | None = None,
        transaction: Any = None,
    ) -> None:
        """Waits for the write before, and returns once `arrays` may be donated or deleted.

        Args:
            arrays: The `jax.Array`s.
            tensorstore_specs: A spec for each.
            on_commit_callback: Called in process 0, once every process's data is durable.
            transaction: A `tensorstore.Transaction`. The arrays are written when it commits.

        Raises:
            MismatchError: A spec does not fit its array, or the array that is already there.
            UnsupportedError: A spec or a dtype asks for something that cannot be written.
            CheckpointError: The write before failed, as `wait_until_finished` says.
        """
        self.wait_until_finished()
        if transaction is not None:
            deferred = _transactions.join(transaction, self._timeout)
            self._transactions[transaction] = deferred
            deferred.add(lambda: capture(arrays, tensorstore_specs), on_commit_callback)
            return
        job = _writing.WriteJob(self._timeout, (arrays, tensorstore_specs))
        self._start_job(job, on_commit_callback)

    @releasing_on_error
    def serialize_with_paths(
        self,
        arrays: Any,
        paths: Paths,
        *,
        on_commit_callback: Callable[[], object] | None = None,
        transaction: Any = None,
    ) -> None:
        """As `serialize`, with a folder for each array.

        Args:
            arrays: The `jax.Array`s.
            paths: A local path, or a `gs://` or `s3://` URL, for each.
            on_commit_callback: Called in process 0, once every process's data is durable.
            transaction: A `tensorstore.Transaction`. The arrays are written when it commits.

        Raises:
            MismatchError: A spec does not fit its array, or the array that is already there.
            UnsupportedError: A spec or a dtype asks for something that cannot be written.
            CheckpointError: The write before failed, as `wait_until_finished` says.
        """
        specs = jax.tree.map(get_tensorstore_spec, paths)
        self.serialize(
            arrays, specs, on_commit_callback=on_commit_callback, transaction=transaction
        )

    def deserialize(
        self,
        shardings: Sequence[Any],
        tensorstore_specs: Sequence[Any],
        global_shapes: Sequence[Sequence[int] | None] | None = None,
        dtypes: Sequence[Any] | None = None,
        concurrent_gb: float = 32,
    ) -> list[jax.Array]:
        """As `run_deserialization`, once this manager's write has finished.

        Args:
            shardings: For each array, a `Sharding`, a `Format` or a `ShapeDtypeStruct`.
            tensorstore_specs: Dicts, or objects with `to_json()`.
            global_shapes: Shapes to pad the arrays to, with zeros, or to crop them to.
            dtypes: Dtypes to cast them to, as NumPy would.
            concurrent_gb: Gigabytes of working memory, at most.

        Returns:
            The arrays, in the same order.

        Raises:
            NotFoundError: There is no array where a spec says. This error is also a `ValueError`.
            MismatchError: A spec, a shape or a sharding does not fit the stored array.
            CorruptError: A chunk or the metadata is damaged.
            StorageError: The storage failed.
        """
        self.wait_until_finished()
        return _reading.run_deserialization(
            shardings, tensorstore_specs, global_shapes, dtypes, concurrent_gb
        )

    def deserialize_with_paths(
        self,
        shardings: Sequence[Any],
        paths: Paths,
        global_shapes: Sequence[Sequence[int] | None] | None = None,
        dtypes: Sequence[Any] | None = None,
        concurrent_gb: float = 32,
    ) -> list[jax.Array]:
        """As `deserialize`, with a folder for each array.

        Args:
            shardings: For each array, a `Sharding`, a `Format` or a `ShapeDtypeStruct`.
            paths: A local path, or a `gs://` or `s3://` URL, for each.
            global_shapes: Shapes to pad the arrays to, with zeros, or to crop them to.
            dtypes: Dtypes to cast them to, as NumPy would.
            concurrent_gb: Gigabytes of working memory, at most.

        Returns:
            The arrays, in the same order.

        Raises:
            NotFoundError: There is no array where a spec says. This error is also a `ValueError`.
            MismatchError: A spec, a shape or a sharding does not fit the stored array.
            CorruptError: A chunk or the metadata is damaged.
            StorageError: The storage failed.
        """
        specs = [get_tensorstore_spec(path) for path in paths]
        return self.deserialize(shardings, specs, global_shapes, dtypes, concurrent_gb)
