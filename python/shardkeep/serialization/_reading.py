"""Reads arrays by their specs, through the reader that `shardkeep.load` uses."""

import asyncio
import itertools
import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from shardkeep import _arguments, _engine, _jax_versions, _threads
from shardkeep._devices.boxes import Box
from shardkeep._errors import CorruptError, MismatchError, NotFoundError
from shardkeep._load.reader import Reader
from shardkeep._load.stored import Node, StoredTree
from shardkeep._load.wanted import UnshardableError, Wanted
from shardkeep._records import Casting, NodeKind, ReadRequest
from shardkeep.serialization import _specs
from shardkeep.serialization._specs import ArrayLocation, Spec

# Arrays that are read side by side: one alone may have too few chunks to keep the storage busy.
_SIDE_BY_SIDE = 4
# A memory limit of this size or more needs no enforcing: the reader's default stays well below.
_AMPLE = 4 << 30


class _NoArrayError(NotFoundError, ValueError):
    """Programs that were written for TensorStore expect a ValueError."""


class LimitInFlightBytes:
    """Bytes of host memory that concurrent calls of `async_deserialize` share."""

    def __init__(self, host_memory_bytes_limit: int) -> None:
        self._max_bytes = self._available_bytes = host_memory_bytes_limit
        self._released = asyncio.Condition()

    async def wait_for_bytes(self, requested_bytes: int) -> None:
        """A request for more than the limit raises the limit, or it would wait for ever."""
        growth = max(0, requested_bytes - self._max_bytes)
        self._max_bytes += growth
        self._available_bytes += growth
        async with self._released:
            await self._released.wait_for(lambda: requested_bytes <= self._available_bytes)
            self._available_bytes -= requested_bytes

    async def release_bytes(self, requested_bytes: int) -> None:
        async with self._released:
            self._available_bytes += requested_bytes
            self._released.notify_all()


def run_deserialization(
    shardings: Sequence[Any],
    tensorstore_specs: Sequence[Any],
    global_shapes: Sequence[Sequence[int] | None] | None = None,
    dtypes: Sequence[Any] | None = None,
    concurrent_gb: float = 32,
) -> list[jax.Array]:
    """Reads an array for each spec.

    Args:
        shardings: For each, a `Sharding`, a `Format` or a `ShapeDtypeStruct`.
        tensorstore_specs: Dicts, or objects with `to_json()`.
        global_shapes: Shapes to pad the arrays to, with zeros, or to crop them to.
        dtypes: Dtypes to cast them to, as NumPy would.
        concurrent_gb: Gigabytes of working memory, at most.

    Returns:
        The arrays, in the order of their specs.

    Raises:
        NotFoundError: There is no array where a spec says. This error is also a `ValueError`.
        MismatchError: A spec, a shape or a sharding does not fit the stored array.
        CorruptError: A chunk or the metadata is damaged.
        StorageError: The storage failed.
    """
    limit = _engine_limit(_arguments.positive("concurrent_gb", concurrent_gb) * 1e9)
    specs = [_specs.parse(spec) for spec in tensorstore_specs]
    unset = [None] * len(specs)
    columns = [unset if c is None else list(c) for c in (shardings, global_shapes, dtypes)]
    for name, column in zip(("shardings", "global_shapes", "dtypes"), columns, strict=True):
        if len(column) != len(specs):
            raise MismatchError(f"there are {len(specs)} specs and {len(column)} {name}")
    origins = _open(specs)
    wanted = [origin.want(i, *(c[i] for c in columns)) for i, origin in enumerate(origins)]
    Reader(origins, limit, _engine.Monitor()).read(wanted)
    for origin in origins:
        origin.report_missing_chunks()
    return [array.result for array in wanted]


async def async_deserialize(
    in_type: Any,
    tensorstore_spec: Any,
    global_shape: Sequence[int] | None = None,
    dtype: Any = None,
    byte_limiter: LimitInFlightBytes | None = None,
    context: Any = None,
    chunk_layout: Any = None,
    assume_metadata: bool = False,
) -> jax.Array:
    """Reads one array as `run_deserialization` does, within the memory of `byte_limiter`.

    Args:
        in_type: A `Sharding`, a `Format` or a `ShapeDtypeStruct`.
        tensorstore_spec: A dict, or an object with `to_json()`.
        global_shape: A shape to pad the array to, with zeros, or to crop it to.
        dtype: A dtype to cast it to, as NumPy would.
        byte_limiter: Host memory that concurrent calls share.
        context: Tunes TensorStore, and changes nothing here.
        chunk_layout: Accepted as in JAX, and unused.
        assume_metadata: Accepted as in JAX, and unused.

    Returns:
        The array.

    Raises:
        NotFoundError: There is no array where a spec says. This error is also a `ValueError`.
        MismatchError: A spec, a shape or a sharding does not fit the stored array.
        CorruptError: A chunk or the metadata is damaged.
        StorageError: The storage failed.
    """
    origins = await asyncio.to_thread(_open, [_specs.parse(tensorstore_spec)])
    wanted = origins[0].want(0, in_type, global_shape, dtype)
    allowed = getattr(byte_limiter, "_max_bytes", _AMPLE)
    claim = min(allowed, wanted.nbytes)
    monitor = _engine.Monitor()

    def read() -> None:
        # The caller may have enabled 64-bit dtypes for its own thread alone.
        with _jax_versions.enable_x64(wanted.dtype.itemsize > 4):
            Reader(origins, _engine_limit(allowed), monitor).read([wanted])

    if byte_limiter is not None:
        await byte_limiter.wait_for_bytes(claim)
    try:
        await asyncio.to_thread(read)
    finally:
        monitor.cancel()
        if byte_limiter is not None:
            await byte_limiter.release_bytes(claim)
    origins[0].report_missing_chunks()
    result: jax.Array = wanted.result
    return result


class _Origin:
    """The array that a spec stands for."""

    def __init__(self, spec: Spec, source: _engine.Source | None) -> None:
        self.source = source
        self._spec = spec
        if isinstance(spec.origin, np.ndarray):
            self._name = "an inline array"
            self.shape = spec.origin.shape
            stored = spec.origin.dtype
        elif source is None:
            document = ".zarray" if spec.version == 2 else "zarr.json"
            raise _NoArrayError(f"NOT_FOUND: no array is at {spec.origin}: it has no {document}")
        else:
            (array,) = StoredTree(source).with_data()
            self._name = str(spec.origin)
            self.shape = array.shape
            stored = array.dtype
        shape = tuple((spec.metadata or {}).get("shape", self.shape))
        dtype = stored if spec.dtype is None else spec.dtype
        if (shape, dtype) != (self.shape, stored):
            raise MismatchError(
                f"{self._name} holds {stored}{list(self.shape)}, and its spec says"
                f" {dtype}{list(map(int, shape))}"
            )
        if spec.bounds is not None:
            self._check_rank(spec.bounds)
            cut = zip(self.shape, spec.bounds, strict=True)
            self.shape = tuple(n if bound is None else min(n, bound) for n, bound in cut)
        self._dtypes = (stored, *spec.casts)
        self._is_cut = self.shape != shape

    def want(self, number: int, target: Any, shape: Sequence[int] | None, dtype: Any) -> Wanted:
        if isinstance(target, jax.ShapeDtypeStruct):
            dtype = target.dtype if dtype is None else dtype
            target = _jax_versions.format_of(target)
        sharding = getattr(target, "sharding", target)
        layout = _jax_versions.layout_in(target)
        if not isinstance(sharding, jax.sharding.Sharding):
            raise TypeError(f"{self._name} needs a concrete Sharding, not {target!r}")
        shape = self.shape if shape is None else tuple(map(operator.index, shape))
        self._check_rank(shape)
        asked = self._dtypes[-1] if dtype is None else _specs.as_dtype(dtype)
        self._dtypes = (*self._dtypes, asked)
        # Without x64, JAX narrows a 64-bit dtype. Nobody asked for that, so no value may change.
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(asked))
        casting = Casting.UNSAFE if dtype == asked else Casting.EXACT
        # To the reader, all specs together are one source, in which this array has `number`.
        node = Node((), NodeKind.ARRAY, number, self.shape, self._dtypes[0].name)
        try:
            return Wanted(
                node, shape=shape, dtype=dtype, casting=casting, sharding=sharding, layout=layout
            )
        except UnshardableError as error:
            raise MismatchError(f"the sharding does not fit {self._name}: {error}") from None

    def fill(self, requests: list[ReadRequest], limit: int | None, reads: _engine.Reads) -> None:
        """Each request's memory stays as it is where the array does not reach."""
        try:
            self._fill(requests, limit, reads)
        except MismatchError as error:
            if requests[0].casting is not Casting.EXACT:
                raise
            # The engine's own advice names options of `load`.
            cause = str(error).splitlines()[0]
            raise MismatchError(
                f"{self._name} would lose values, since jax_enable_x64 is off: {cause}\n"
                "  Enable it, or ask for the narrower dtype if that loss is intended."
            ) from None

    def _fill(self, requests: list[ReadRequest], limit: int | None, reads: _engine.Reads) -> None:
        wanted = requests[0].memory.dtype
        stored, *steps = (dtype for dtype, _ in itertools.groupby([*self._dtypes, wanted]))
        if self.source is not None and len(steps) <= 1 and not self._is_cut:
            self.source.read([request._replace(array=0) for request in requests], limit, reads)
            return
        whole = Box.whole(self.shape)
        for _, start, _, memory, casting in requests:
            box = Box(tuple(start), memory.shape)
            inside = box.intersect(whole)
            values = np.zeros(inside.shape, stored)
            if isinstance(self._spec.origin, np.ndarray):
                values[...] = self._spec.origin[inside.slices_in(whole)]
            elif self.source is not None:
                request = ReadRequest(0, inside.start, stored.name, values)
                self.source.read([request], limit, reads)
            for dtype in steps[:-1] if casting is Casting.EXACT else steps:
                values = values.astype(dtype)
            if casting is Casting.EXACT:
                narrowed = _engine.cast(values.tobytes(), values.dtype.name, wanted.name, casting)
                values = np.frombuffer(narrowed, wanted).reshape(values.shape)
            memory[inside.slices_in(box)] = values

    def report_missing_chunks(self) -> None:
        for message in self.source.take_warnings() if self.source else ():
            if not self._spec.fills_missing_chunks:
                raise CorruptError(f"{message} (`fill_missing_data_reads` forbids that)")
            warnings.warn(message, stacklevel=3)

    def _check_rank(self, shape: Sequence[int | None]) -> None:
        if len(shape) != len(self.shape):
            raise MismatchError(f"{self._name} has the shape {self.shape}, and so not {shape}")


class _Origins(list[_Origin]):
    """Arrays that each have a source of their own, as one source for a `Reader`."""

    def edges(self, array: int) -> list[list[int]]:
        source = self[array].source
        return source.edges(0) if source else []

    def read(
        self, requests: Sequence[ReadRequest], memory_limit: int | None, reads: _engine.Reads
    ) -> None:
        groups: dict[int, list[ReadRequest]] = {}
        for request in requests:
            groups.setdefault(request.array, []).append(request)
        threads = max(1, min(len(groups), _SIDE_BY_SIDE))
        arrays = iter(groups)

        def fill() -> None:
            for array in arrays:
                self[array].fill(groups[array], memory_limit, reads)

        helpers: list[_threads.Future[None]] = []
        try:
            helpers.extend(_threads.submit(fill, "shardkeep") for _ in range(threads - 1))
            fill()
            for helper in helpers:
                helper.result()
        except BaseException:
            reads.cancel()
            for helper in helpers:
                helper.wait()
            raise


def _open(specs: list[Spec]) -> _Origins:
    places = [
        s.origin.with_version(s.version) for s in specs if isinstance(s.origin, ArrayLocation)
    ]
    sources = iter(_engine.open_zarr(places))
    return _Origins(
        _Origin(spec, next(sources) if isinstance(spec.origin, ArrayLocation) else None)
        for spec in specs
    )


def _engine_limit(allowed: float) -> int | None:
    return None if allowed >= _AMPLE else max(1, math.ceil(allowed))
