"""What the caller's thread does for a write: it checks the specs, and takes the snapshot."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from shardkeep import _engine
from shardkeep._devices import downloads, partition_specs
from shardkeep._devices.placement import place
from shardkeep._distributed.group import place_in_job
from shardkeep._errors import MismatchError, UnsupportedError
from shardkeep._records import Casting, ZarrDocument, ZarrPiece, ZarrWrite
from shardkeep._tree import dtypes, leaves
from shardkeep.serialization import _metadata, _specs
from shardkeep.serialization._specs import ArrayLocation, Spec


def capture(
    arrays: Any,
    specs: Any,
    primary_host: int | None = None,
    replica_id: int = 0,
    meet: Callable[[], None] = lambda: None,
) -> list[ZarrWrite]:
    """Copies this process's shards. `arrays` is a pytree, and `specs` has a spec for each leaf.

    `meet` runs before any collective, and raises if another process has failed and will not join.
    """
    if isinstance(arrays, Sequence) and isinstance(specs, Sequence):
        if len(arrays) != len(specs):
            raise MismatchError(f"there are {len(arrays)} arrays and {len(specs)} specs")
        arrays = list(arrays)
        specs = list(specs)
    pairs: list[tuple[Any, Any]] = []
    jax.tree.map(lambda *pair: pairs.append(pair), arrays, specs)
    rank, processes = place_in_job()
    writes = []
    shards = []
    for array, given in pairs:
        spec = _specs.parse(given)
        if not isinstance(spec.origin, ArrayLocation):
            raise UnsupportedError("what is written to the array driver would be stored nowhere")
        _check(array, spec.origin, processes)
        document = _document(array, spec, spec.origin)
        for dtype in reversed(spec.casts):
            array = array if array.dtype == dtype else array.astype(dtype)
        if processes > 1:
            array = _with_whole_chunks(array, document.chunks, replica_id, meet)
        write = ZarrWrite(
            place=spec.origin.with_version(spec.version),
            config=spec.origin.config,
            document=document.text,
            with_document=primary_host in (None, rank),
            dtype=dtypes.name_of(array.dtype),
            casting=Casting.UNSAFE if spec.casts else Casting.CHECKED,
            pieces=[],
        )
        writes.append(write)
        shards += [(write, start, data) for start, data in _own_shards(array, replica_id)]
    copies = downloads.to_host([data for _, _, data in shards])
    for (write, start, _), copy in zip(shards, copies, strict=True):
        write.pieces.append(ZarrPiece(start, copy))
    return writes


def _check(array: Any, where: ArrayLocation, processes: int) -> None:
    if not isinstance(array, jax.Array):
        raise TypeError(f"only a jax.Array can be written to {where}, not a {type(array).__name__}")
    try:
        if not dtypes.is_storable(array.dtype):
            raise leaves.Refusal(f"zarr has no dtype {array.dtype}")
        leaves.as_data(array)
    except leaves.Refusal as refusal:
        raise UnsupportedError(f"cannot write the array for {where}: {refusal}") from None
    if processes > 1 and array.is_fully_addressable:
        raise MismatchError(
            f"the array for {where} is fully addressable, so each process would write its own"
            " over the others': give it a sharding that spans the processes"
        )


def _document(array: Any, spec: Spec, where: ArrayLocation) -> ZarrDocument:
    given = spec.metadata or {}
    if not isinstance(given, dict):
        raise MismatchError(f"the metadata for {where} must be a dict")
    if spec.metadata is not None and not _metadata.settles_storage(given, spec.version):
        # Such a spec fits an array with any chunks, so one that is already there decides.
        stored = _engine.stored_zarr_document(where.with_version(spec.version))
        given = json.loads(stored or "{}") | given
    dtype = next(d for d in (spec.dtype, *spec.casts, array.dtype) if d is not None)
    shard = array.sharding.shard_shape(array.shape)
    document = _metadata.complete(spec.version, given, array.shape, shard, dtype)
    bounds = zip(array.shape, spec.bounds or (), strict=False)
    if document.shape != array.shape or any(bound not in (None, n) for n, bound in bounds):
        raise MismatchError(f"the array for {where} has the shape {array.shape}, unlike its spec")
    if spec.dtype is not None and document.dtype != spec.dtype.name:
        raise MismatchError(f"the spec of {where} says both {spec.dtype} and {document.dtype}")
    return document


def _own_shards(array: Any, replica_id: int) -> list[tuple[tuple[int, ...], Any]]:
    placement, boxes = place(array.sharding, array.shape)
    if not 0 <= replica_id < len(placement.devices[0]):
        raise MismatchError(f"the array has no replica {replica_id}, so nobody would write it")
    numbered = ((placement.local[shard.device], shard) for shard in array.addressable_shards)
    return [
        (boxes[number].start, shard.data)
        for number, shard in numbered
        if placement.devices[number][replica_id] == shard.device
    ]


def _with_whole_chunks(
    array: Any, chunks: tuple[int, ...], replica_id: int, meet: Callable[[], None]
) -> Any:
    """`array`, gathered along the axes on which a chunk would need several processes' shards."""
    placement, _ = place(array.sharding, array.shape)
    shard = array.sharding.shard_shape(array.shape)
    inside = [axis for axis in range(len(placement.grid)) if shard[axis] % chunks[axis]]
    if not inside or not array.size:
        return array
    owners = np.reshape(
        [d[replica_id % len(d)].process_index for d in placement.devices], placement.grid
    )
    borders = (
        (axis, cut) for axis in inside for cut in np.diff(owners, axis=axis).nonzero()[axis] + 1
    )
    if not any(cut * shard[axis] % chunks[axis] for axis, cut in borders):
        return array
    if not isinstance(array.sharding, jax.NamedSharding):
        raise UnsupportedError(f"chunks of {chunks} span processes, which needs a NamedSharding")
    # Any cut left inside a chunk could come to lie between processes once there are more replicas.
    kept = [None if axis in inside else names for axis, names in enumerate(array.sharding.spec)]
    meet()
    return jax.jit(_unchanged, out_shardings=partition_specs.with_spec(array.sharding, kept))(array)


def _unchanged(array: Any) -> Any:
    return array
