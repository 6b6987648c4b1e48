"""`load(broadcast=True)`: each holder of a replicated shard reads a part, and devices sum them.

What a process did not read is zero, so a sum of unsigned words puts the bits together exactly.
"""

import collections
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep._devices.boxes import windows
from shardkeep._devices.placement import Placement, place
from shardkeep._distributed import compare
from shardkeep._distributed.operation import Operation
from shardkeep._errors import MismatchError
from shardkeep._load.reader import Reader, all_parts, allocate, assemble, waves
from shardkeep._load.wanted import Wanted

_WORD = np.dtype(np.uint32)


def read_and_broadcast(reader: Reader, wanted: Sequence[Wanted], operation: Operation) -> None:
    import jax

    members = set(operation.ranks)
    devices = [device for device in jax.devices() if device.process_index in members]
    everywhere = jax.NamedSharding(jax.sharding.Mesh(devices, ("all",)), jax.P())
    groups: dict[Any, list[Wanted]] = {}
    alone = []
    # Sorted: the order of a dict may differ between processes, and that of collectives must not.
    for array in sorted(wanted, key=lambda w: w.origin if isinstance(w.origin, int) else -1):
        placement = array.placement or place(everywhere, ())[0]
        is_read = isinstance(array.origin, int) and not array.is_private and array.shard_bytes
        if is_read and any(len(holders) > 1 for holders in placement.holders):
            groups.setdefault(placement, []).append(array)
        else:
            alone.append(array)
    outline = [
        (placement.holders, [(w.origin, w.shape, w.dtype.name) for w in arrays])
        for placement, arrays in groups.items()
    ]
    claim = hashlib.sha256(repr((outline, reader.wave_bytes)).encode()).digest()
    operation.decide("begin", claim, functools.partial(_same_request, operation.ranks))
    reader.read(alone)
    # Waves must be the same everywhere, so they are sized for the process with the most devices.
    most_shards = max(collections.Counter(d.process_index for d in devices).values())
    for placement, arrays in groups.items():
        # For accelerators the host holds one wave at a time. Otherwise it holds the result anyway.
        size = reader.wave_bytes if any(array.is_staged for array in arrays) else math.inf
        for wave in waves(arrays, size, lambda array: array.shard_bytes * most_shards):
            operation.phase = "read"
            buffers = _read_own_parts(reader, wave, placement, operation.rank)
            # A process that failed would leave the others hanging in the collective.
            operation.barrier("broadcast")
            _add_up(buffers, wave, placement, reader.wave_bytes, operation)
            assemble(wave, [buffer for _, buffer in buffers])


def _same_request(ranks: Sequence[int], claims: list[bytes]) -> bytes:
    if (other := compare.first_differing(claims)) is not None:
        raise MismatchError(
            f"with broadcast=True all processes must ask for the same, but process {ranks[other]}"
            " asks for other leaves, shapes, dtypes, shardings or another memory_limit than"
            f" process {ranks[0]}"
        )
    return b""


def _read_own_parts(
    reader: Reader, wave: list[Wanted], placement: Placement, rank: int
) -> list[tuple[int, NDArray[Any]]]:
    """Each shard's number and buffer. The holders of a shard read equal stretches of the wave."""
    numbers = [number for array in wave for number in array.boxes]
    buffers = allocate(all_parts(wave))
    total, before = sum(array.shard_bytes for array in wave), 0
    # Windows much finer than a stretch, so that the stretches come out even.
    window_bytes = min(reader.wave_bytes // 2, total // (16 * len(placement.holders[0])))
    own, rest = [], iter(buffers)
    for array in wave:
        edges, item_size = reader.edges(array), array.dtype.itemsize
        for (number, box), buffer in zip(array.boxes.items(), rest, strict=False):
            holders, done = placement.holders[number], before
            for window in windows(box, edges, window_bytes // item_size):
                size = window.size * item_size
                if holders[(done + size // 2) * len(holders) // total] == rank:
                    index: Any = (*window.slices_in(box), ...)
                    own.append(((array, window), buffer[index]))
                done += size
        before += array.shard_bytes
    for batch in waves(own, reader.wave_bytes, lambda item: item[1].nbytes):
        parts = [part for part, _ in batch]
        staged = allocate(parts)
        reader.fill(parts, staged)
        for (_, destination), elements in zip(batch, staged, strict=True):
            destination[...] = elements
    return list(zip(numbers, buffers, strict=True))


def _add_up(
    buffers: list[tuple[int, NDArray[Any]]],
    wave: list[Wanted],
    placement: Placement,
    room: int,
    operation: Operation,
) -> None:
    """Replaces each buffer by its sum over the shard's holders, a bounded stretch at a time."""
    import jax

    if not placement.local:
        return
    mesh = jax.sharding.Mesh(np.array(placement.devices), ("shard", "replica"))
    # Of a shard's devices in this process, one contributes its bytes and the others add zeros.
    contributors = {number: device for device, number in placement.local.items()}
    streams: dict[int, list[NDArray[np.uint8]]] = {number: [] for number in contributors}
    for number, buffer in buffers:
        streams[number].append(buffer.reshape(-1).view(np.uint8))
    total = sum(array.shard_bytes for array in wave)
    # A power of two, so that few sizes are ever compiled.
    per_device = min(2 * total, room * len(operation.ranks) // mesh.size)
    words = 1 << max(10, (per_device // _WORD.itemsize).bit_length() - 1)
    zeros = np.zeros((1, 1, words), _WORD)
    for start in range(0, total, zeros.nbytes):
        operation.phase = f"broadcast from byte {start}"
        spans = {n: _span(stream, start, zeros.nbytes) for n, stream in streams.items()}
        contributions = {contributors[n]: np.zeros_like(zeros) for n in streams}
        for number, span in spans.items():
            filled = contributions[contributors[number]].reshape(-1).view(np.uint8)
            np.concatenate(span, out=filled[: sum(map(len, span))])
        pieces = [
            jax.device_put(contributions.get(device, zeros), device) for device in placement.local
        ]
        sharding = jax.NamedSharding(mesh, jax.P("shard", "replica"))
        with jax.set_mesh(None):
            shape = (*mesh.devices.shape, words)
            summed = _summer(mesh)(
                jax.make_array_from_single_device_arrays(shape, sharding, pieces)
            )
        for shard in summed.addressable_shards:
            if shard.device in contributions:
                result = np.asarray(shard.data).reshape(-1).view(np.uint8)
                for part in spans[placement.local[shard.device]]:
                    part[:], result = result[: len(part)], result[len(part) :]


def _span(stream: list[NDArray[np.uint8]], start: int, size: int) -> list[NDArray[np.uint8]]:
    """Views of `size` bytes from `start` on, were the arrays of `stream` laid end to end."""
    views = []
    for part in stream:
        if start < len(part) and start + size > 0:
            views.append(part[max(0, start) : start + size])
        start -= len(part)
    return views


@functools.lru_cache(maxsize=16)
def _summer(mesh: Any) -> Any:
    import jax

    whole = jax.NamedSharding(mesh, jax.P("shard"))
    return jax.jit(lambda parts: parts.sum(1, dtype=_WORD), out_shardings=whole)
