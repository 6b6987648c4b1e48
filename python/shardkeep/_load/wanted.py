"""One array that a load will produce: its form, its place, and how to make it from host memory."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from shardkeep import _jax_private
from shardkeep._devices.boxes import Box
from shardkeep._devices.placement import Placement, is_host, place
from shardkeep._tree import dtypes


@dataclasses.dataclass(slots=True, eq=False)
class Wanted:
    # The stored array's number, or the elements themselves where the root holds them.
    origin: int | NDArray[Any]
    shape: tuple[int, ...]
    dtype: dtypes.DType
    # Set for a result that is no JAX array: what to make of the elements.
    on_host: Callable[[NDArray[Any]], Any] | None = None
    # None leaves a JAX array uncommitted, on the default device.
    sharding: Any = None
    layout: Any = None
    is_weak: bool = False
    key_implementation: Any = None
    # Whether this is under a `PerProcess`.
    is_private: bool = False
    placement: Placement | None = None
    # What this process needs, by shard number.
    boxes: dict[int, Box] = dataclasses.field(default_factory=dict)
    result: Any = None

    def locate(self) -> None:
        """Works out the boxes. Raises ValueError if the sharding does not fit the shape."""
        if self.sharding is None:
            self.boxes = {0: Box.whole(self.shape)}
        else:
            self.placement, self.boxes = place(self.sharding, self.shape)

    @property
    def shard_bytes(self) -> int:
        shards = math.prod(self.placement.grid) if self.placement else 1
        return math.prod(self.shape) // shards * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """Of this process's boxes."""
        return len(self.boxes) * self.shard_bytes

    @property
    def is_staged(self) -> bool:
        """Whether host memory is only a stop on the way to an accelerator."""
        if self.placement is not None:
            return not self.placement.on_host
        if self.on_host is not None:
            return False
        import jax

        return not is_host(jax.local_devices()[0])

    def assemble(self, buffers: list[NDArray[Any]]) -> None:
        """Makes the result from the elements of each box. On the CPU, JAX adopts the buffers."""
        if self.on_host is not None:
            self.result = self.on_host(buffers[0])
            return
        import jax

        if self.sharding is None:
            self.finish(jax.device_put(buffers[0], may_alias=True))
            return
        by_start = {box.start: b for box, b in zip(self.boxes.values(), buffers, strict=True)}

        def fetch(index: Any) -> NDArray[Any]:
            return by_start[tuple([part.start or 0 for part in index])]

        self.finish(jax.make_array_from_callback(self.shape, self.sharding, fetch, self.dtype))

    def finish(self, array: Any) -> None:
        """Makes the result from a JAX array of the elements."""
        import jax

        if self.layout is not None and array.format.layout != self.layout:
            from jax.experimental.layout import Format

            array = jax.device_put(array, Format(self.layout, array.sharding))
        if self.is_weak:
            array = _jax_private.weakly_typed(array)
        if self.key_implementation is not None:
            array = jax.random.wrap_key_data(array, impl=self.key_implementation)
        self.result = array
