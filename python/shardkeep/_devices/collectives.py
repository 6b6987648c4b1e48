"""Spreads bytes from each device that holds a shard to all others that hold it."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep import _jax_versions
from shardkeep._devices import transfer, uploads
from shardkeep._devices.boxes import Box
from shardkeep._devices.placement import Placement, place
from shardkeep._tree import dtypes

# Every device of a row sends the same number of bytes, and at least a stored tile. With thousands,
# each would gather gigabytes of zeros, at offsets beyond 32 bits.
_LONGEST_ROW = 256


def row_length(holders: int) -> int:
    """How many of a shard's holders gather together. It divides their number."""
    return max(length for length in range(1, _LONGEST_ROW + 1) if holders % length == 0)


class Replicas:
    """The devices of a placement, in rows that hold the same shard, with a column for each replica.

    A shard with very many holders has several rows, each of which reads all of it. The arrays
    hold a block for each row, laid end to end along their first axis. Every process that has one
    of the devices must make the same calls in the same order.
    """

    def __init__(self, placement: Placement) -> None:
        import jax

        # The devices in a row.
        self.count = row_length(len(placement.devices[0]))
        rows = np.array(placement.devices).reshape(-1, self.count)
        self._mesh = jax.sharding.Mesh(rows, ("shard", "replica"))
        self._apart = jax.NamedSharding(
            self._mesh, jax.sharding.PartitionSpec(("shard", "replica"))
        )

    def stage(
        self,
        parts: dict[Any, NDArray[Any] | None],
        size: int,
        dtype: dtypes.DType,
        staging: int | None,
    ) -> Any:
        """Does all of a `gather` that needs no other process. None stands for `size` zeros."""
        link = transfer.link
        given = {device: part for device, part in parts.items() if part is not None}
        shards = uploads.put(list(given.values()), list(given), staging)
        shards += [link.zeros((size,), dtype, device) for device in parts if device not in given]
        apart = link.join(shards, (self._mesh.size * size,), dtype, self._apart)
        link.compile(_gatherer(self._mesh), apart)
        # A device may report only now that it had no memory. The zeros are as large as the result,
        # so they show that there is room for it while the others can still be told.
        link.wait([apart, *(link.zeros((self.count * size,), dtype, device) for device in parts)])
        return apart

    def gather(self, staged: Any) -> Any:
        """Gives each device the parts of its whole row."""
        return transfer.link.run(_gatherer(self._mesh), staged)

    def paste(
        self, target: Any, whole: tuple[int, ...], box: Box, gathered: Any, offset: int
    ) -> Any:
        """Fills `box` of blocks of the shape `whole` with the elements from `offset` on.

        `target` is donated. It is None for the first box.
        """
        start = np.array([offset, *box.start], np.int64 if max((0, *whole)) >> 31 else np.int32)
        return transfer.link.run(_paster(self._mesh, whole, box.shape), target, gathered, start)

    def shards(self, array: Any) -> dict[Any, transfer.Shard]:
        placement = place(array.sharding, array.shape)[0]
        return dict(zip(placement.local, transfer.link.shards(array, placement), strict=True))


@functools.lru_cache(maxsize=16)
def _gatherer(mesh: Any) -> Any:
    import jax

    def gather(part: Any) -> Any:
        return jax.lax.all_gather(part, "replica", tiled=True)

    apart = jax.sharding.PartitionSpec(("shard", "replica"))
    rows = jax.sharding.PartitionSpec("shard")
    return jax.jit(_jax_versions.unchecked_shard_map(gather, mesh, apart, rows))


@functools.lru_cache(maxsize=1024)
def _paster(mesh: Any, whole: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    """The positions are arguments, so arrays of one shape share the program."""
    import jax

    def paste(target: Any, gathered: Any, start: Any) -> Any:
        size = Box.whole(shape).size
        piece = jax.lax.dynamic_slice(gathered, [start[0]], [size]).reshape(shape)
        if shape == whole:
            return piece
        if target is None:
            target = jax.numpy.zeros(whole, piece.dtype)
        return jax.lax.dynamic_update_slice(target, piece, list(start[1:]))

    blocks = jax.sharding.PartitionSpec("shard") if whole else jax.sharding.PartitionSpec()
    arguments = (blocks, jax.sharding.PartitionSpec("shard"), jax.sharding.PartitionSpec())
    on_each = _jax_versions.unchecked_shard_map(paste, mesh, arguments, blocks)
    return jax.jit(on_each, donate_argnums=0)
