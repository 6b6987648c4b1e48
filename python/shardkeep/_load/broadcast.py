"""`load(broadcast=True)`: each holder of a replicated shard reads a part, and devices gather them.

A byte crosses the link to a device once. The devices then cut what they have gathered into the
results, which stay there. Results that belong on the host are cut out by NumPy instead.
"""

import abc
import collections
import functools
import hashlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep import _engine
from shardkeep._devices import transfer
from shardkeep._devices.boxes import Box
from shardkeep._devices.collectives import Replicas
from shardkeep._devices.placement import Placement, place
from shardkeep._distributed import compare
from shardkeep._distributed.operation import Operation
from shardkeep._errors import MismatchError, PeerError
from shardkeep._load.reader import Reader
from shardkeep._load.shares import Form, Span, WavePlan, plan_waves
from shardkeep._load.stream import Allocate, Budget, Wave
from shardkeep._load.wanted import Buffers, Wanted
from shardkeep._load.waves import allocate_shards
from shardkeep._records import ReadRequest
from shardkeep._tree import dtypes

_BYTE = np.dtype(np.uint8)
# What one collective brings to each device, for results on devices and for those on the host.
_DEVICE_WAVE = 512 << 20
_HOST_WAVE = 64 << 20


def read_and_broadcast(reader: Reader, wanted: Sequence[Wanted], operation: Operation) -> None:
    import jax

    members = set(operation.ranks)
    devices = [device for device in jax.devices() if device.process_index in members]
    everywhere = jax.NamedSharding(
        jax.sharding.Mesh(devices, ("all",)), jax.sharding.PartitionSpec()
    )
    groups: dict[tuple[Placement, str | None], list[Wanted]] = {}
    alone = []
    # Sorted: the order of a dict may differ between processes, and that of collectives must not.
    for array in sorted(wanted, key=lambda w: w.origin if isinstance(w.origin, int) else -1):
        placement = array.placement or place(everywhere, ())[0]
        is_read = isinstance(array.origin, int) and not array.is_private and array.shard_bytes
        if is_read and any(len(holders) > 1 for holders in placement.holders):
            groups.setdefault((placement, _carrier_on_devices(array)), []).append(array)
        else:
            alone.append(array)
    outline = [
        (placement.holders, carrier, [(w.origin, w.shape, w.dtype.name) for w in arrays])
        for (placement, carrier), arrays in groups.items()
    ]
    claim = hashlib.sha256(repr((outline, reader.limit)).encode()).digest()
    operation.gather("begin", claim, functools.partial(_same_request, operation.ranks))
    operation.phase = "read"
    reader.read(alone)
    # Waves must be the same everywhere, so they are sized for the process with the most devices.
    most_devices = max(collections.Counter(d.process_index for d in devices).values())
    budget = Budget.of(
        reader.limit, {device for placement, _ in groups for device in placement.local}
    )
    waves: list[Wave] = []
    for (placement, carrier), arrays in groups.items():
        if not placement.local:
            # This process has no shard of them, and only takes part in the barriers.
            reader.read(arrays)
        group = (
            _OnHost(placement, arrays)
            if carrier is None
            else _OnDevices(placement, arrays, carrier)
        )
        forms = [Form(_shard_shape(w), w.dtype.itemsize, reader.edges(w)) for w in arrays]
        size = group.wave_bytes(reader.limit, most_devices)
        plans = plan_waves(forms, group.replicas.count, size)
        waves += [_SharedWave(group, plan, operation, budget) for plan in plans]
    reader.stream(waves, budget)


def _same_request(ranks: Sequence[int], claims: list[bytes]) -> None:
    if (other := compare.first_differing(claims)) is not None:
        raise MismatchError(
            f"with broadcast=True all processes must ask for the same, but process {ranks[other]}"
            " asks for other leaves, shapes, dtypes, shardings or another memory_limit than"
            f" process {ranks[0]}"
        )


def _carrier_on_devices(array: Wanted) -> str | None:
    """The dtype in which the devices build the result, or None if the host does."""
    if array.placement is None or array.placement.on_host or array.is_offloaded:
        return None
    carrier = dtypes.as_integers(array.dtype)
    return None if carrier is None else carrier.name


def _shard_shape(array: Wanted) -> tuple[int, ...]:
    return array.shape if array.sharding is None else array.sharding.shard_shape(array.shape)


class _Group(abc.ABC):
    """Arrays with one placement, and their results so far."""

    # The dtype in which their bytes travel.
    dtype: dtypes.DType = _BYTE

    def __init__(self, placement: Placement, arrays: list[Wanted]) -> None:
        self.placement = placement
        self.arrays = arrays
        self.replicas = Replicas(placement)
        self._lacking = [array.shard_bytes for array in arrays]
        # Each local device's number in its row.
        self.replica_numbers = {
            device: placement.devices[shard].index(device) % self.replicas.count
            for device, shard in placement.local.items()
        }

    @abc.abstractmethod
    def wave_bytes(self, limit: int | None, most_devices: int) -> int: ...

    @abc.abstractmethod
    def unpack(self, gathered: Any, spans: list[Span]) -> None:
        """Moves the spans into their arrays, and returns once `gathered` is no longer needed."""

    def _completes(self, span: Span) -> bool:
        self._lacking[span.array] -= span.nbytes
        return not self._lacking[span.array]


class _OnDevices(_Group):
    def __init__(self, placement: Placement, arrays: list[Wanted], carrier: str) -> None:
        super().__init__(placement, arrays)
        self.dtype = np.dtype(carrier)

    def wave_bytes(self, limit: int | None, most_devices: int) -> int:
        if limit is None:
            return _DEVICE_WAVE
        # The host holds only its own devices' parts of a wave.
        on_host = limit // 4 * self.replicas.count // most_devices
        return min(_DEVICE_WAVE, limit // 2, on_host)

    def unpack(self, gathered: Any, spans: list[Span]) -> None:
        link = transfer.link
        for span in spans:
            array = self.arrays[span.array]
            offset = span.offset // self.dtype.itemsize
            shape = _shard_shape(array)
            array.result = self.replicas.paste(array.result, shape, span.box, gathered, offset)
            if self._completes(span):
                shards = self.replicas.shards(link.view(array.result, array.dtype))
                array.shards = {device: array.laid_out(shard) for device, shard in shards.items()}
                array.join()
        link.wait([self.arrays[number].result for number in {span.array for span in spans}])


class _OnHost(_Group):
    def __init__(self, placement: Placement, arrays: list[Wanted]) -> None:
        super().__init__(placement, arrays)
        self._buffers: dict[int, Buffers] = {}

    def wave_bytes(self, limit: int | None, most_devices: int) -> int:
        return _HOST_WAVE if limit is None else min(_HOST_WAVE, limit // 4 // most_devices)

    def unpack(self, gathered: Any, spans: list[Span]) -> None:
        link = transfer.link
        shards = self.replicas.shards(gathered)
        holders = self.placement.local_holders
        rows = {number: link.elements(shards[devices[0]]) for number, devices in holders.items()}
        for span in spans:
            array = self.arrays[span.array]
            if span.array not in self._buffers:
                (self._buffers[span.array],) = allocate_shards([array], _engine.allocate)
            for number, buffer in zip(array.boxes, self._buffers[span.array], strict=True):
                index: Any = (*span.box.slices_in(Box.whole(buffer.shape)), ...)
                buffer[index] = np.ndarray(span.box.shape, array.dtype, rows[number], span.offset)
            if self._completes(span):
                array.assemble(self._buffers.pop(span.array))
                if array.is_staged:
                    link.wait([array.result])


class _SharedWave(Wave):
    """Each local device's part of a wave, and the collectives that follow once all are read."""

    def __init__(self, group: _Group, plan: WavePlan, operation: Operation, budget: Budget) -> None:
        self._staging = budget.staging
        self._group = group
        self._plan = plan
        self._operation = operation
        # A buffer reaches to the end of the last round that sends from it.
        starts = {r: start for round in plan.rounds for r, start in round.starts.items()}
        self._sizes = {
            device: starts[replica] + plan.round_bytes
            for device, replica in group.replica_numbers.items()
            if replica in starts
        }
        self.nbytes = sum(self._sizes.values())
        self.needs_new_memory = any(array.is_resized for array in group.arrays)
        self._buffers: dict[Any, NDArray[Any]] = {}

    def begin(self, allocate: Allocate) -> list[ReadRequest]:
        group = self._group
        requests = []
        memory = allocate(list(self._sizes.values()))
        self._buffers = dict(zip(self._sizes, memory, strict=True))
        for device, buffer in self._buffers.items():
            for span in self._plan.parts[group.replica_numbers[device]].spans:
                array = group.arrays[span.array]
                corner = array.boxes[group.placement.local[device]].start
                start = [a + b for a, b in zip(corner, span.box.start, strict=True)]
                elements = np.ndarray(span.box.shape, array.dtype, buffer, span.offset)
                requests.append(array.request(start, elements))
        return requests

    def send(self) -> list[Any]:
        buffers, self._buffers = self._buffers, {}
        for starts, spans in self._plan.rounds:
            if self._group.placement.local:
                self._group.unpack(self._gather(buffers, starts), spans)
            else:
                self._operation.barrier("broadcast")
        self._operation.phase = "read"
        return []

    def _gather(self, buffers: dict[Any, NDArray[Any]], starts: Mapping[int, int]) -> Any:
        operation = self._operation
        staged = self._stage(buffers, starts)
        # A process that has failed by now would leave the others hanging in the collective.
        operation.barrier("broadcast")
        gathered = self._group.replicas.gather(staged)
        deadline = time.monotonic() + operation.timeout
        has_ended = transfer.poll_until_ready(
            [gathered], lambda: operation.failure is None and time.monotonic() < deadline
        )
        operation.check()
        if not has_ended:
            raise PeerError(
                f"a collective of this load has not ended after {operation.timeout:g} s, although"
                " all processes began it. Check the network between the devices."
            )
        return gathered

    def _stage(self, buffers: dict[Any, NDArray[Any]], starts: Mapping[int, int]) -> Any:
        group = self._group
        size = self._plan.round_bytes
        parts: dict[Any, NDArray[Any] | None] = dict.fromkeys(group.replica_numbers)
        for device, buffer in buffers.items():
            if (start := starts.get(group.replica_numbers[device])) is not None:
                parts[device] = buffer[start : start + size].view(group.dtype)
        return group.replicas.stage(parts, size // group.dtype.itemsize, group.dtype, self._staging)
