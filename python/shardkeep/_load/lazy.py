"""`open`: a checkpoint as a read-only mapping, whose arrays are read as they are indexed."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardkeep import _engine
from shardkeep._errors import MismatchError, warn
from shardkeep._load import opening, scales, sources
from shardkeep._load.options import fills_absent_chunks, float_dtype, view_of
from shardkeep._load.sources import Source
from shardkeep._load.stored import Node, StoredTree, loaded_dtype
from shardkeep._load.weight_map import WeightMap
from shardkeep._records import Casting, ReadRequest, UnreadableRole, View
from shardkeep._tree import dtypes

# A stepped slice is read whole if it spans less than this, or else one index at a time.
_MOST_SKIPPED = 16 << 20
# Each request has a buffer of its own, so one read has only this many.
_REQUESTS = 1024


def open(
    path: Source,
    *,
    at: str | None = None,
    mapping: WeightMap | None = None,
    dtype: DTypeLike | None = None,
    absent_chunks: Literal["error", "fill"] = "error",
    storage_options: Mapping[str, Any] | None = None,
) -> Mapping[str, Any]:
    """Opens the checkpoint at `path` without reading its arrays. It needs no JAX, and no closing.

    Args:
        path: Whatever `load` reads.
        at: The name of a subtree, such as "model/params", that stands for the whole checkpoint.
        mapping: Rules that give the leaves other names and shapes.
        dtype: The dtype for all floating-point arrays. Weights that have scales are dequantised.
        absent_chunks: As for `load`.
        storage_options: The endpoint, credentials and the like for `s3://`, `gs://` or `az://`.

    Returns:
        A read-only mapping from leaf names. Numbers and strings are themselves. An array has
        `shape` and `dtype`, and gives NumPy for integers and slices, or from `np.asarray`. Only the
        stored blocks that the index touches are read.

    Raises:
        NotFoundError: There is no checkpoint at `path`. Indexing raises it too, if the checkpoint
            has since been deleted or replaced.
        MismatchError: The checkpoint has no `at`, or does not fit `mapping`.
        CorruptError: A file is damaged or missing.
        UnsupportedError: The checkpoint is of a format that this version cannot read.
        StorageError: The storage failed.

    Example:
        ```python
        kernel = sk.open("run/9000")["params/layers/q/kernel"]
        print(kernel.shape, kernel[7, :, :2])
        ```
    """
    view = view_of(at=at, mapping=mapping)
    floats = None if dtype is None else float_dtype(dtype)
    return opening.read(
        sources.locate(path, storage_options),
        lambda source: OpenCheckpoint(source, view, floats),
        fill_absent_chunks=fills_absent_chunks(absent_chunks),
    )


class OpenCheckpoint(Mapping[str, Any]):
    """The leaves of a checkpoint by name."""

    def __init__(self, source: _engine.Source, view: View, floats: dtypes.DType | None) -> None:
        self._source = source.view(view, scales.is_wide(floats))
        self._floats = floats
        self._as_dtype = functools.cache(functools.partial(OpenCheckpoint, source, view))
        self._leaves: dict[str, list[Node]] = {}
        for node in StoredTree(self._source).with_data():
            self._leaves.setdefault(_engine.leaf_name(node.path), []).append(node)

    def __getitem__(self, name: str) -> Any:
        node, *namesakes = self._leaves[name]
        if namesakes:
            raise MismatchError(f"{self._source.place} has several leaves named {name!r}")
        if not node.is_array:
            return node.content
        if isinstance(node.role, UnreadableRole):
            raise node.role.error(f"{self._source.place}: {node.role.reason}")
        dtype = loaded_dtype(node.dtype, self._floats)
        array = LazyArray(self._source, node, dtype, lambda wide: self._as_dtype(wide).get(name))
        return node.as_saved(np.asarray(array)) if node.is_text else array

    def __contains__(self, name: object) -> bool:
        return name in self._leaves

    def __iter__(self) -> Iterator[str]:
        return iter(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)

    def __repr__(self) -> str:
        return f"<{self._source.format} checkpoint {self._source.place}: {len(self)} leaves>"


class LazyArray:
    """A stored array. Each use reads it anew, so keep the result if it is needed twice."""

    def __init__(
        self,
        source: _engine.Source,
        node: Node,
        dtype: dtypes.DType,
        widened: "Callable[[dtypes.DType], LazyArray | None]",
    ) -> None:
        """`widened` gives the array of the same name in the checkpoint opened with a `dtype`."""
        if source.is_computed(node.content):
            source.check_narrowing([(node.content, dtypes.name_of(dtype))], Casting.CHECKED)
        self._source = source
        self._widened = widened
        self._number = node.content
        self.shape = node.shape
        self.dtype = dtype
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"<stored array {self.dtype.name}{list(self.shape)}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no length")
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a stored array cannot be had without a copy")
        if dtype is None or not dtypes.is_storable(np.dtype(dtype)):
            return np.asarray(self[...], dtype)
        wanted = dtypes.from_name(dtypes.name_of(np.dtype(dtype)))
        if scales.is_wide(wanted) and (self._source.has_scales or self._is_computed):
            # The engine dequantises it, and rounds what it computes only once.
            wide = self._widened(wanted)
            if wide is not None and wide.shape == self.shape and wide._is_computed:
                return np.asarray(wide[...], dtype)
        self._source.check_widening([(self._number, dtypes.name_of(wanted))])
        return np.asarray(self[...], dtype)

    @property
    def _is_computed(self) -> bool:
        return self._source.is_computed(self._number)

    def __getitem__(self, index: Any) -> Any:
        ranges, rest = _parse_index(index, self.shape)
        return self._gather(ranges)[rest]

    def _gather(self, ranges: list[range]) -> NDArray[Any]:
        """The elements at these ascending indices of each axis."""
        result = self._allocate([len(indices) for indices in ranges])
        if result.size == 0:
            return result
        spans = [indices[-1] + 1 - indices[0] for indices in ranges]
        if math.prod(spans) == result.size:
            self._read([([indices[0] for indices in ranges], result)])
            return result
        # Leading axes are taken one index at a time, until little that is not wanted remains.
        most_skipped = _MOST_SKIPPED // result.itemsize
        lead = 0
        while math.prod(spans[lead:]) - math.prod(result.shape[lead:]) > most_skipped:
            lead += 1
        shape = [*[1] * lead, *spans[lead:]]
        steps: tuple[Any, ...] = (
            *[0] * lead,
            *(slice(None, None, indices.step) for indices in ranges[lead:]),
        )
        at_once = min(_REQUESTS, max(1, _MOST_SKIPPED // (math.prod(shape) * result.itemsize)))
        positions = np.ndindex(*result.shape[:lead])
        while batch := list(itertools.islice(positions, at_once)):
            parts = [(_corner(ranges, position), self._allocate(shape)) for position in batch]
            self._read(parts)
            for position, (_, part) in zip(batch, parts, strict=True):
                result[position] = part[steps]
        return result

    def _allocate(self, shape: list[int]) -> NDArray[Any]:
        (memory,) = _engine.allocate([math.prod(shape) * self.dtype.itemsize])
        return np.ndarray(shape, self.dtype, memory)

    def _read(self, parts: list[tuple[list[int], NDArray[Any]]]) -> None:
        name = dtypes.name_of(self.dtype)
        requests = [ReadRequest(self._number, start, name, memory) for start, memory in parts]
        self._source.read(requests, None, _engine.Reads(_engine.Monitor()))
        for message in dict.fromkeys(self._source.take_warnings()):
            warn(message)


def _corner(ranges: list[range], position: tuple[int, ...]) -> list[int]:
    within = [*position, *[0] * (len(ranges) - len(position))]
    return [indices[i] for indices, i in zip(ranges, within, strict=True)]


def _parse_index(index: Any, shape: tuple[int, ...]) -> tuple[list[range], tuple[Any, ...]]:
    """The ascending indices to read on each axis, and the index that makes the result of those."""
    items = index if isinstance(index, tuple) else (index,)
    given = sum(1 for item in items if item is not None and item is not ...)
    if given > len(shape):
        raise IndexError(f"{given} indices are too many for an array of shape {shape}")
    if sum(1 for item in items if item is ...) > 1:
        raise IndexError("an index can have only one ellipsis")
    ranges: list[range] = []
    rest: list[Any] = []
    for item in items:
        if item is None:
            rest.append(None)
        elif item is ...:
            ranges += map(range, shape[len(ranges) :][: len(shape) - given])
            rest.append(...)
        elif isinstance(item, slice):
            indices = range(shape[len(ranges)])[item]
            direction = slice(None, None, 1 if indices.step > 0 else -1)
            ranges.append(indices[direction])
            rest.append(direction)
        else:
            at = _position(item, shape[len(ranges)])
            ranges.append(range(at, at + 1))
            rest.append(0)
    return [*ranges, *map(range, shape[len(ranges) :])], tuple(rest)


def _position(item: Any, length: int) -> int:
    try:
        at = None if isinstance(item, bool) else operator.index(item)
    except TypeError:
        at = None
    if at is None:
        raise IndexError(
            f"a stored array takes integers, slices, ... and None, not a {type(item).__name__}."
            " Read it with np.asarray first."
        )
    if not -length <= at < length:
        raise IndexError(f"index {at} is out of bounds for an axis of length {length}")
    return at % length
