"""`Subscriber`: a sampler's side of live weights."""

import contextlib
import dataclasses
import functools
import os
import time
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn, Self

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
from shardkeep._load import api as load
from shardkeep._load.objects import Like
from shardkeep._load.reader import Reader
from shardkeep._load.wanted import Wanted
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
        # The version that `update` last returned, and the arrays in which it did.
        self._version: Arrived | None = None
        self._arrays: list[weakref.ref[Any]] = []
        self._fetched_bytes = 0
        rehearse = functools.partial(_rehearse, self._target(), self._options, self._group)
        self._follower: Follower | None = Follower(location, limit, rehearse)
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
        arrays = _arrays_in(params)
        held = self._version if params is not None and self._are_returned(arrays) else None
        patience = max(seconds, _SECONDS_FOR_PEERS)
        with Operation("update", self._group, subject=self._place, timeout=patience) as operation:
            chosen = agree(operation, follower, held, lowest, seconds)
            waited = time.perf_counter() - began
            if isinstance(chosen, Pinned):
                params = self._load(chosen, Donation(arrays), operation)
        if chosen is Outcome.KEEP and held is not None:
            return params, held.number
        if not isinstance(chosen, Pinned):
            wanted = "version" if at_least is None else f"version from {lowest} up"
            raise TimeoutError(f"no {wanted} has arrived from {self._place} in {seconds:g} s")
        self._version = None
        self._arrays = list(map(weakref.ref, _arrays_in(params)))
        self._version = chosen.version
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

    def _are_returned(self, arrays: list[Any]) -> bool:
        """Other arrays may have any values, and are never taken for the last version."""
        usable = {id(a) for a in arrays if not (pytrees.is_jax_array(a) and a.is_deleted())}
        return all(id(returned()) in usable for returned in self._arrays)

    def _load(self, pinned: Pinned, donation: Donation, operation: Operation) -> Any:
        target = self._target()
        options = dataclasses.replace(self._options, read=donation.read)
        try:
            tree = load.load_within(operation, self._group, pinned.source, target, options)
        except BaseException as error:
            if donation.has_begun:
                error.add_note("Some of `params` has been donated. The next update loads it anew.")
            raise
        if target is not None:
            target.set_objects()
        return tree


def _arrays_in(tree: Any) -> list[Any]:
    """Each array once."""
    leaves = (leaf for _, leaf in pytrees.Flattened(tree, any_keys=True).leaves())
    arrays = (a for a in leaves if isinstance(a, np.ndarray) or pytrees.is_jax_array(a))
    return list({id(array): array for array in arrays}.values())


class _Rehearsed(Exception):
    """Ends a load that has made its reads."""


def _rehearse(
    target: Like | None, options: load.Options, group: ProcessGroup, source: _engine.Source
) -> None:
    """Shows `source` what a load would read of it. No device or other process takes part."""

    def read(reader: Reader, wanted: Sequence[Wanted]) -> NoReturn:
        reader.rehearse(wanted)
        raise _Rehearsed

    operation = Operation("update", ProcessGroup.alone())
    with contextlib.suppress(_Rehearsed):
        load.load_within(operation, group, source, target, dataclasses.replace(options, read=read))
