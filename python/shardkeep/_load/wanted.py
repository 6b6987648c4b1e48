"""One array that a load will produce: its form, its place, and how to make it from host memory."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardkeep import _engine, _jax_private, _jax_versions
from shardkeep._devices import platforms, transfer, uploads
from shardkeep._devices.boxes import Box
from shardkeep._devices.placement import Placement, place
from shardkeep._errors import MismatchError
from shardkeep._load.stored import Node
from shardkeep._records import Casting, KeyRole, ReadRequest, Role
from shardkeep._tree import dtypes

# The elements of each of an array's boxes: a list, or one array with a first axis for the boxes.
Buffers: TypeAlias = list[NDArray[Any]] | NDArray[Any]


class UnshardableError(Exception):
    """The sharding does not fit the shape. Each API says so in its own words."""


def placed(sharding: Any, shape: tuple[int, ...]) -> tuple[Placement, dict[int, Box]]:
    """Where an array's shards lie, and this process's boxes. It may raise `UnshardableError`."""
    try:
        return place(sharding, shape)
    except (ValueError, IndexError, AssertionError) as error:
        raise UnshardableError(str(error)) from error


class Wanted:
    """A stored leaf that is to be read. It is as it was saved in all that the arguments leave open.

    Making one works out the boxes to read, and may raise `UnshardableError`. A Python number is
    cast at once, and raises `MismatchError` if `casting` forbids that.
    """

    def __init__(
        self,
        node: Node,
        *,
        shape: tuple[int, ...] | None = None,
        dtype: dtypes.DType | None = None,
        casting: Casting = Casting.CHECKED,
        on_host: Callable[[NDArray[Any]], Any] | None = None,
        sharding: Any = None,
        layout: Any = None,
    ) -> None:
        self.shape = node.shape if shape is None else shape
        self.dtype = node.dtype if dtype is None else dtype
        self.casting = casting
        self.is_resized = self.shape != node.shape
        # The stored array's number, or the elements themselves where the root holds them.
        self.origin: int | NDArray[Any] = (
            node.content if node.is_array else _cast(node.content, self.dtype, casting)
        )
        # Set for a result that is no JAX array: what to make of the elements.
        self.on_host = on_host
        # None leaves a JAX array uncommitted, on the default device.
        self.sharding = sharding
        self.layout = layout
        self.is_weak = node.role is Role.WEAK and self.dtype == node.dtype
        self.key_implementation: Any = None
        if isinstance(node.role, KeyRole):
            self.key_implementation = node.role.implementation
        # Whether this is under a `PerProcess`.
        self.is_private = False
        # While the result is being built: what has arrived on each device.
        self.shards: dict[Any, transfer.Shard] = {}
        self.result: Any = None
        self.placement: Placement | None = None
        # What this process needs, by shard number.
        self.boxes = {0: Box.whole(self.shape)}
        if sharding is not None:
            self.placement, self.boxes = placed(sharding, self.shape)

    def request(self, start: Sequence[int], memory: NDArray[Any]) -> ReadRequest:
        """Asks for the stored elements from `start` on, as many as fill `memory`."""
        assert isinstance(self.origin, int)
        return ReadRequest(self.origin, start, dtypes.name_of(self.dtype), memory, self.casting)

    @property
    def shard_bytes(self) -> int:
        shards = math.prod(self.placement.grid) if self.placement else 1
        return math.prod(self.shape) // shards * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The size of this process's boxes."""
        return len(self.boxes) * self.shard_bytes

    @property
    def is_staged(self) -> bool:
        """Whether host memory is only a stop on the way to an accelerator."""
        if self.placement is not None:
            return not self.placement.on_host
        return self.on_host is None and not platforms.is_host(self.devices[0])

    @property
    def devices(self) -> list[Any]:
        """Those of this process's devices that get a part of a JAX array."""
        import jax

        return list(self.placement.local) if self.placement else jax.local_devices()[:1]

    @property
    def needs_new_memory(self) -> bool:
        """A read leaves padding as it finds it, and a result in host memory may keep its buffer."""
        return self.is_resized or self.is_offloaded

    def staged_bytes(self, window: int | None) -> int:
        """What the copies to all of its devices take of the staging `window`."""
        if self.is_offloaded:
            return 0
        return len(self.local_shards) * uploads.staged_bytes(self.shard_bytes, window)

    @property
    def is_offloaded(self) -> bool:
        return platforms.is_in_host_memory(self.sharding)

    @property
    def local_shards(self) -> dict[Any, int]:
        """The shard on each of this process's devices. None stands for the default device."""
        return self.placement.local if self.placement else {None: 0}

    def assemble(self, buffers: Buffers) -> None:
        """Makes the result from the elements of each box. On the CPU, JAX adopts the buffers."""
        if self.on_host is not None:
            self.result = self.on_host(buffers[0])
            return
        link = transfer.link
        placement = self.placement
        if placement is None:
            self._finish(link.put([buffers[0]], [None])[0])
            return
        numbered = dict(zip(self.boxes, buffers, strict=True))
        array = link.put_array(numbered, self.shape, self.dtype, self.sharding, placement)
        if not placement.local or self._has_layout(array):
            self._finish(array)
            return
        shards = map(self.laid_out, link.shards(array, placement))
        self.shards = dict(zip(placement.local, shards, strict=True))
        self.join()

    def laid_out(self, shard: transfer.Shard) -> transfer.Shard:
        """Each device changes the layout of its own shard, so no other process has to take part."""
        return shard if self._has_layout(shard) else transfer.link.lay_out(shard, self.layout)

    def _has_layout(self, array: Any) -> bool:
        return self.layout is None or _jax_versions.layout_of(array) == self.layout

    def join(self) -> None:
        """Makes the result from `shards`, which are all there and laid out."""
        shards = list(self.shards.values())
        self.shards = {}
        if self.sharding is None:
            self._finish(shards[0])
        else:
            self._finish(transfer.link.join(shards, self.shape, self.dtype, self.sharding))

    def _finish(self, array: Any) -> None:
        if self.is_weak:
            array = _jax_private.weakly_typed(array)
        if self.key_implementation is not None:
            import jax

            array = jax.random.wrap_key_data(array, impl=self.key_implementation)
        self.result = array


def result_of(leaf: Any) -> Any:
    """The array that a `Wanted` has become. Any other leaf was at hand without a read."""
    return leaf.result if type(leaf) is Wanted else leaf


def _cast(number: Any, dtype: dtypes.DType, casting: Casting) -> NDArray[Any]:
    stored = np.asarray(number)
    if stored.dtype == dtype:
        return stored
    if stored.dtype == object:
        raise MismatchError(f"an integer of {number.bit_length()} bits does not fit {dtype}")
    data = _engine.cast(stored.tobytes(), stored.dtype.name, dtypes.name_of(dtype), casting)
    return np.frombuffer(data, dtype).reshape(()).copy()


@contextlib.contextmanager
def released_on_failure(wanted: list[Wanted]) -> Iterator[None]:
    """An error's traceback can live long, and must not keep a half-loaded state on the devices."""
    try:
        yield
    except BaseException:
        for array in wanted:
            array.result = None
            array.shards.clear()
        raise
