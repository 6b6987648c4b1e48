"""`describe` and `verify`: what a checkpoint holds, and whether it is whole."""

import contextlib
import dataclasses
import datetime
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from shardkeep import _engine
from shardkeep._display import progress_bar, tables
from shardkeep._errors import warn
from shardkeep._load import hub, opening, scales, sources
from shardkeep._load.options import fills_absent_chunks, float_dtype, view_of
from shardkeep._load.sources import Source
from shardkeep._load.stored import StoredTree, loaded_dtype
from shardkeep._tree import dtypes, pytrees


@dataclasses.dataclass(frozen=True)
class LeafInfo:
    """One leaf of a checkpoint.

    A Python number, string or byte string has the shape `()` and NumPy's dtype for its type, and a
    function's placeholder has the dtype None. PRNG keys are described by their `uint32` data.
    An array of another format that cannot be read, such as one of text, has the dtype `np.void`.

    Attributes:
        name: The leaf's keys, joined by `/`.
        shape: The shape of the whole array.
        dtype: The dtype in which it is stored, or which `describe` was given.
        nbytes: Its size in memory. This is 0 for an array that cannot be read, and for numbers and
            short strings, which are stored with the tree's structure.
        sharding: How the saving program had the array split, as in `P('data', None) on data=8`.
        nonfinite: How many NaNs and infinities the save counted in it. None if it did not count,
            or if the checkpoint is averaged, merged or dequantised.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None
    nbytes: int
    # They describe one save of the leaf, so equality ignores them.
    sharding: str | None = dataclasses.field(default=None, compare=False)
    nonfinite: int | None = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True)
class Description(tables.Report):
    """What a checkpoint holds. It prints as a table, also in a notebook.

    Attributes:
        format: The name of its format, such as "shardkeep" or "orbax".
        metadata: What was saved with it.
        nbytes: Bytes in its arrays.
        leaves: Each leaf, in the order of the tree.
        metrics: The metrics of a run's step: those saved with it, and those added later.
        created: When it was committed, in UTC, or else when its files last changed.
    """

    format: str
    metadata: Any
    nbytes: int
    leaves: list[LeafInfo]
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    created: datetime.datetime | None = dataclasses.field(default=None, compare=False)

    def _table(self) -> tables.Table:
        columns = ["leaf", "shape", "dtype", "size"]
        if any(leaf.nonfinite for leaf in self.leaves):
            columns.append("nonfinite")
        if any(leaf.sharding for leaf in self.leaves):
            columns.append("sharding")
        rows = [_row(leaf, columns) for leaf in self.leaves]
        leaves = tables.count(len(rows), "leaf", "leaves")
        notes = {
            "saved": self.created and f"{self.created:%Y-%m-%dT%H:%M:%SZ}",
            "metadata": self.metadata and repr(self.metadata),
            "metrics": self.metrics and repr(self.metrics),
        }
        return tables.Table(
            f"{self.format} checkpoint: {tables.size(self.nbytes)} in {leaves}",
            columns,
            tables.fold(rows),
            [f"{name}: {note}" for name, note in notes.items() if note],
        )


def _row(leaf: LeafInfo, columns: list[str]) -> tables.Row:
    # A Python number is stored in the root, and has no size of its own.
    size = tables.size(leaf.nbytes) if leaf.nbytes or leaf.shape else ""
    cells = {
        "leaf": leaf.name,
        "shape": str(leaf.shape),
        "dtype": _kind(leaf.dtype),
        "size": size,
        "nonfinite": f"{leaf.nonfinite:,}" if leaf.nonfinite else "",
        "sharding": leaf.sharding or "",
    }
    return tables.Row([cells[column] for column in columns])


def _kind(dtype: np.dtype[Any] | None) -> str:
    if dtype is None:
        return "function"
    return "unreadable" if dtype.type is np.void else dtype.name


def describe(
    path: Source, *, dtype: Any = None, storage_options: Mapping[str, Any] | None = None
) -> Description:
    """Says what the checkpoint at `path` holds, without reading its arrays.

    Args:
        path: A checkpoint of any format that `load` reads.
        dtype: Describe the leaves as `load` gives them with this `dtype`. Quantised weights are
            then dequantised, and their scales are not listed.
        storage_options: The endpoint, credentials and the like for `s3://`, `gs://` or `az://`.

    Returns:
        The checkpoint's format, time, metadata and metrics, and each leaf's name, shape, dtype,
        size, saved sharding and count of NaNs and infinities.

    Raises:
        NotFoundError: There is no checkpoint at `path`.
        UnsupportedError: It is of a format that Shardkeep does not read.
        MismatchError: `dtype` would widen a weight whose scheme Shardkeep does not know.
        CorruptError: Its metadata is damaged. Damage to its arrays takes `verify` to find.
        StorageError: The storage failed.

    Example:
        List the leaves:

        ```python
        for leaf in sk.describe("run/9000").leaves:
            print(leaf.name, leaf.shape, leaf.dtype)
        ```
    """
    floats = None if dtype is None else float_dtype(dtype)
    if isinstance(path, sources.Merged | sources.Average):
        # A view refuses a mean whose sources differ.
        located = sources.locate(path, storage_options)
        return opening.read(located, lambda source: _describe(source.view(view_of()), floats))
    with hub.locate_headers(path, storage_options) as location:
        return opening.read(location, lambda source: _describe(source, floats))


def _describe(source: _engine.Source, floats: dtypes.DType | None) -> Description:
    if floats is not None and source.has_scales:
        source = _as_loaded(source, floats)
    leaves = [_leaf_info(leaf, floats) for leaf in _engine.list_leaves(source)]
    metadata = pytrees.build_plain(source.metadata(), lambda _: None)
    nbytes = sum(leaf.nbytes for leaf in leaves)
    return Description(source.format, metadata, nbytes, leaves, source.metrics(), _created(source))


def _as_loaded(source: _engine.Source, floats: dtypes.DType) -> _engine.Source:
    """The view that a load with `dtype=floats` reads. It raises where that load would."""
    source = source.view(view_of(), scales.is_wide(floats))
    arrays = [node for node in StoredTree(source).with_data() if node.is_numeric_array]
    source.check_widening(
        [(node.content, dtypes.name_of(loaded_dtype(node.dtype, floats))) for node in arrays]
    )
    return source


def _leaf_info(leaf: _engine.ListedLeaf, floats: dtypes.DType | None) -> LeafInfo:
    dtype = _dtype(leaf)
    nbytes = leaf.nbytes
    if leaf.is_numeric_array and dtype is not None:
        count = nbytes // dtype.itemsize
        dtype = loaded_dtype(dtype, floats)
        nbytes = count * dtype.itemsize
    return LeafInfo(leaf.name, tuple(leaf.shape), dtype, nbytes, leaf.sharding, leaf.nonfinite)


def _created(source: _engine.Source) -> datetime.datetime | None:
    # Another library's file may claim a time that no calendar has.
    with contextlib.suppress(OverflowError, OSError, ValueError):
        if source.created is not None:
            return datetime.datetime.fromtimestamp(source.created, datetime.UTC)
    return None


def _dtype(leaf: _engine.ListedLeaf) -> np.dtype[Any] | None:
    if leaf.is_numeric_array:
        return dtypes.from_name(leaf.kind)
    if leaf.kind == "unreadable":
        return np.dtype(np.void)
    return None if leaf.kind == "function" else np.dtype(leaf.kind)


def verify(
    path: Source,
    *,
    absent_chunks: Literal["error", "fill"] = "error",
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> None:
    """Reads the whole checkpoint, and raises a `CorruptError` that lists any damage.

    It warns if the format has no checksums, so that some damage would not show. It returns
    nothing: a checkpoint is whole if this does not raise.

    Args:
        path: A checkpoint of any format that `load` reads.
        absent_chunks: As for `load`.
        storage_options: The endpoint, credentials and the like for `s3://`, `gs://` or `az://`.
        progress: Show a bar on standard error.

    Raises:
        CorruptError: A file is damaged or missing. The message names the leaves that are affected.
        NotFoundError: There is no checkpoint at `path`.
        UnsupportedError: It is of a format that Shardkeep does not read.
        StorageError: The storage failed.

    Example:
        Check a copy before deleting the original:

        ```python
        sk.verify("s3://bucket/run/9000", progress=True)
        shutil.rmtree("run/9000")
        ```
    """
    location = sources.locate(path, storage_options)
    monitor = _engine.Monitor()
    fills = fills_absent_chunks(absent_chunks)
    with progress_bar.show(progress, "Verifying", monitor):
        opening.read(location, lambda source: _verify(source, monitor), fill_absent_chunks=fills)


def _verify(source: _engine.Source, monitor: _engine.Monitor) -> None:
    source.verify(monitor)
    # Reading them checks the files of added metrics.
    source.metrics()
    if source.unchecked:
        warn(f"{source.place}: {source.unchecked}")
