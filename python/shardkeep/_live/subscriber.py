"""`Subscriber`: a sampler's side of live weights."""

import dataclasses
import os
import time
import weakref
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np

from shardkeep import _arguments, _engine
from shardkeep._arguments import Path
from shardkeep._display import tables
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import MismatchError, log
from shardkeep._live.agreement import Outcome, agree
from shardkeep._live.donation import Donation, without_device_arrays
from shardkeep._live.follower import Follower, Pinned
from shardkeep._live.rehearsal import Rehearsal
from shardkeep._load import api as load
from shardkeep._load.objects import Like
from shardkeep._load.weight_map import WeightMap
from shardkeep._records import Arrived
from shardkeep._tree import pytrees

# However short a wait for a version is, another process may take this long to make the call.
_SECONDS_FOR_PEERS = 600


class Subscriber:
    """Follows a `Publisher`'s folder in the background, and gives a sampler its newest weights.

    Each process keeps a host copy of the tiles that its shards need, and patches that.

    Args:
        directory: The publisher's folder, which need not exist yet.
        like: As for `load`. Without it the arrays are NumPy's.
        mapping: A `WeightMap` from the trainer's leaves to the sampler's.
        memory_limit: Bytes of working memory beyond the arrays, the host copy and one patch.
        processes: The indices of the sampler's processes, which all make each call. By default,
            all.
        storage_options: The endpoint, credentials and the like for `s3://`, `gs://` or `az://`.

    Example:
        ```python
        with sk.Subscriber("s3://bucket/policy", like) as feed:
            params, version = feed.update()
            while True:
                sample(params)
                params, version = feed.update(params)
        ```
    """

    def __init__(
        self,
        directory: Path,
        like: Any = None,
        *,
        mapping: WeightMap | None = None,
        memory_limit: int | None = None,
        processes: Collection[int] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        location = _arguments.location(directory, storage_options)
        limit = _arguments.byte_limit(memory_limit)
        self._place = _engine.printable(location)
        self._group = ProcessGroup.of(processes)
        self._like = without_device_arrays(like)
        self._options = load.Options(mapping=mapping, memory_limit=limit)
        self._options.view()
        self._returned: _Returned | None = None
        self._fetched_bytes = 0
        self._rehearsal = Rehearsal(self._target(), self._options, self._group)
        self._follower: Follower | None = Follower(location, limit, self._rehearsal.run)
        self._finalizer = weakref.finalize(self, self._follower.cancel)

    def update(
        self, params: Any = None, *, at_least: int | None = None, timeout: float | None = 600
    ) -> tuple[Any, int]:
        """The newest version that has arrived, which is the same in all `processes`.

        It waits only for a first version, or for `at_least`. After the trainer's rollback, the
        newest version may have a lower number than the last.

        Args:
            params: The weights that the last call returned. They come back as they are if nothing
                is new. Otherwise their arrays are donated, a few at a time.
            at_least: The lowest version that will do.
            timeout: Seconds to wait for such a version.

        Returns:
            The weights, in the form of `like`, and their version.

        Raises:
            TimeoutError: No such version has arrived in time.
            MismatchError: The version does not fit `like` or `mapping`.
            CorruptError: A file is damaged or missing, and no full version leads around it yet.
            StorageError: The storage failed.
            PeerError: Another process failed, died or did not come.
        """
        began = time.perf_counter()
        if (follower := self._follower) is None:
            raise MismatchError("this Subscriber is closed")
        if os.getpid() != follower.pid:
            raise MismatchError("a forked process cannot use its parent's Subscriber")
        lowest = 0 if at_least is None else _arguments.whole("at_least", at_least, 0)
        seconds = 0 if timeout == 0 else _arguments.seconds(timeout)
        leaves = _leaves_of(params)
        held = None if params is None else self._version_of(leaves)
        patience = max(seconds, _SECONDS_FOR_PEERS)
        with (
            # It comes first, since an operation that ends may raise another process's error.
            Donation(_arrays_among(leaves)) as donation,
            Operation("update", self._group, subject=self._place, timeout=patience) as operation,
        ):
            chosen = agree(operation, follower, held, lowest, seconds)
            waited = time.perf_counter() - began
            if isinstance(chosen, Pinned):
                params = self._load(chosen, donation, operation)
        if chosen is Outcome.KEEP and held is not None:
            return params, held.number
        if not isinstance(chosen, Pinned):
            wanted = "version" if at_least is None else f"version from {lowest} up"
            raise TimeoutError(f"no {wanted} has arrived from {self._place} in {seconds:g} s")
        self._returned = _Returned(chosen.version, params)
        fetched = follower.subscription.fetched_bytes() - self._fetched_bytes
        self._fetched_bytes += fetched
        log.info(
            "Updated to version %d of %s: fetched %s, waited %.3f s, and loaded in %.3f s.",
            chosen.version.number,
            self._place,
            tables.size(fetched),
            waited,
            time.perf_counter() - began - waited,
        )
        return params, chosen.version.number

    def close(self) -> None:
        """Stops following, and frees the host copy. The weights that were returned stay."""
        if self._follower is not None:
            self._follower.stop()
            self._finalizer.detach()
            self._follower = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _target(self) -> Like | None:
        return None if self._like is None else Like(self._like)

    def _version_of(self, leaves: list[Any]) -> Arrived | None:
        """Other leaves than the last result's may have any values."""
        last = self._returned
        return last.version if last is not None and last.has(leaves) else None

    def _load(self, pinned: Pinned, donation: Donation, operation: Operation) -> Any:
        target = self._target()
        options = dataclasses.replace(self._options, read=donation.read)
        tree = load.load_within(operation, self._group, pinned.source, target, options)
        if target is not None and target.object_paths:
            target.set_objects()
            # A target holds the states that its objects had when it was made.
            self._rehearsal.target = self._target()
        return tree


def _leaves_of(tree: Any) -> list[Any]:
    return [leaf for _, leaf in pytrees.Flattened(tree, any_keys=True).leaves()]


def _arrays_among(leaves: list[Any]) -> list[Any]:
    """Each array once."""
    arrays = (a for a in leaves if isinstance(a, np.ndarray) or pytrees.is_jax_array(a))
    return list({id(array): array for array in arrays}.values())


class _Returned:
    """A result of `update`, which it can tell from any other tree without keeping its arrays."""

    def __init__(self, version: Arrived, tree: Any) -> None:
        self.version = version
        leaves = _leaves_of(tree)
        self._arrays = list(map(weakref.ref, _arrays_among(leaves)))
        self._plain_leaves = [] if self._arrays else leaves

    def has(self, leaves: list[Any]) -> bool:
        if not self._arrays:
            return list(map(id, leaves)) == list(map(id, self._plain_leaves))
        arrays = _arrays_among(leaves)
        usable = {id(a) for a in arrays if not (pytrees.is_jax_array(a) and a.is_deleted())}
        return all(id(returned()) in usable for returned in self._arrays)
