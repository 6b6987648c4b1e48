"""Copies from the host to devices, within the window of the pool in which a GPU stages them."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from shardkeep._devices import pools, transfer


def put(
    buffers: Sequence[NDArray[Any]], places: Sequence[Any], window: int | None
) -> list[transfer.Shard]:
    """As `Link.put`, but waits for some of the copies if all together would not fit in `window`."""
    link = transfer.link
    shards = list[transfer.Shard]()
    used = 0
    for position, buffer in enumerate(buffers):
        weight = staged_bytes(buffer.nbytes, window)
        if window is not None and used + weight > window:
            first = len(shards)
            shards += link.put(buffers[first:position], places[first:position])
            link.wait(shards[first:])
            used = 0
        used += weight
    return shards + link.put(buffers[len(shards) :], places[len(shards) :])


def staged_bytes(nbytes: int, window: int | None) -> int:
    """What one copy takes of the `window`, which is None where nothing is staged."""
    return 0 if window is None else pools.staging_weight(nbytes, window)
