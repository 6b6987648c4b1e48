"""`Publisher`: the trainer's side of live weights."""

import concurrent.futures
import os
from collections.abc import Collection, Mapping
from typing import Any, Self

from numpy.typing import DTypeLike

from shardkeep import _arguments, _engine, _unseen
from shardkeep._arguments import Path
from shardkeep._display import tables
from shardkeep._errors import MismatchError, log, releasing_on_error
from shardkeep._live.destinations import Outlet, VersionDestination
from shardkeep._load.options import float_dtype
from shardkeep._save.destination import CommonOptions
from shardkeep._save.driver import SaveJob, SaveReport
from shardkeep._save.queue import SaveQueue
from shardkeep._save.snapshot import Snapshot
from shardkeep._tree import dtypes

_HIGHEST_VERSION = (1 << 63) - 1


class Publisher:
    """Hands each version of a trainer's weights to any number of `Subscriber`s, as what changed.

    Each process keeps a host copy of its share of the last version, with which it compares the
    next. At its first `publish` it takes over `directory`, and any earlier publisher is stopped.

    Args:
        directory: A folder on a file system, in `/dev/shm` or in a bucket.
        dtype: What floats of 16 bits or more are cast to, before they are compared.
        full_every: How many patches come before a version is written in full too, for those who
            join late. By default 100, or fewer if they add up to half of the weights.
        memory_limit: Bytes of working memory beyond the arrays and the host copy.
        processes: The indices of the trainer's processes, which all make each call. By default,
            all.
        storage_options: The endpoint, credentials and the like for `s3://`, `gs://` or `az://`.

    Example:
        ```python
        with sk.Publisher("s3://bucket/policy", dtype=jnp.bfloat16) as out:
            for step in range(1000):
                params = train_step(params)
                out.publish(step, params)
        ```
    """

    def __init__(
        self,
        directory: Path,
        *,
        dtype: DTypeLike | None = None,
        full_every: int | None = None,
        memory_limit: int | None = None,
        processes: Collection[int] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        location = _arguments.location(directory, storage_options)
        if full_every is not None:
            full_every = min(_arguments.whole("full_every", full_every, 1), _HIGHEST_VERSION)
        self._outlet: Outlet | None = Outlet(
            directory=location,
            publisher=_engine.Publisher(location, full_every),
            dtype=None if dtype is None else dtypes.name_of(float_dtype(dtype)),
            options=CommonOptions(memory_limit=memory_limit, processes=processes).checked(),
            background=SaveQueue(),
        )
        self._queue = SaveQueue()
        self._pid = os.getpid()
        # The last version that was published, and the one in the queue.
        self._published = -1
        self._queued = -1

    @releasing_on_error
    def publish(self, version: int, tree: Any) -> concurrent.futures.Future[SaveReport]:
        """Returns once the values are safe from donation, as `save_async` does.

        It first waits for the previous version, and raises its error unless the program has read
        that from its future. It never waits for a subscriber.

        Args:
            version: A whole number above this publisher's last. After a rollback, a new `Publisher`
                may start at any number.
            tree: Arrays, numbers, strings and bytes, in any containers.

        Returns:
            A future of the report, which is done once subscribers can get the version. It raises
            the errors of `save`, and `AlreadyExistsError` if another publisher has taken over.

        Raises:
            UnsupportedError: A leaf or a key cannot be stored. The message names it.
            MismatchError: `version` is too low, or the publisher is closed.
        """
        if self._outlet is None:
            raise MismatchError("this Publisher is closed")
        if os.getpid() != self._pid:
            raise MismatchError("a forked process cannot use its parent's Publisher")
        version = _arguments.whole("version", version, 0)
        if version > _HIGHEST_VERSION:
            raise MismatchError(f"version must be at most {_HIGHEST_VERSION}, not {version}")
        self._settle()
        if version <= self._published:
            raise MismatchError(
                f"versions must ascend, but {version} comes after {self._published}. After a"
                " rollback, make a new Publisher."
            )
        job = _PublishJob(VersionDestination(self._outlet, version), Snapshot(tree))
        self._queue.start(job, on_start=lambda: setattr(self, "_queued", version))
        return job.future

    def close(self) -> None:
        """Waits for all that is being written, and frees the host copy. It raises as `publish`."""
        if self._outlet is None or os.getpid() != self._pid:
            return
        self._queue.outcome()
        self._outlet.background.dismiss()
        self._outlet = None
        self._settle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except Exception:
            # That failure has been logged, and must not hide this one.
            if error is None:
                raise

    def _settle(self) -> None:
        failure = self._queue.outcome()
        if failure is None and self._queue:
            self._published = self._queued
        if _unseen.was_seen(failure):
            self._queue.dismiss()
        self._queue.settle()


class _PublishJob(SaveJob):
    _destination: VersionDestination

    def announce(self, report: SaveReport, stall: float) -> None:
        log.info(
            "Published %s: %s of weights as %s of %s, in %.3f s, with a stall of %.3f s.",
            self._destination.name,
            tables.size(report.nbytes),
            "a patch" if self._destination.is_patch else "a full version",
            tables.size(report.stored_bytes),
            report.seconds["total"],
            stall,
        )
