"""`describe` and `verify`: what a checkpoint holds, and whether it is whole."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardkeep import _arguments, _engine
from shardkeep._arguments import Path
from shardkeep._display import progress_bar, tables
from shardkeep._errors import warn
from shardkeep._load import opening
from shardkeep._tree import dtypes, pytrees


@dataclasses.dataclass(frozen=True)
class LeafInfo:
    """One leaf of a checkpoint.

    A Python number, string or byte string has the shape `()` and NumPy's dtype for its type, and a
    function's placeholder has the dtype None. PRNG keys are described by their `uint32` data.
    `nbytes` is 0 for the short values that the root holds itself.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None
    nbytes: int


@dataclasses.dataclass(frozen=True)
class Description:
    """A checkpoint's format, the metadata saved with it, its arrays' bytes, and its leaves."""

    format: str
    metadata: Any
    nbytes: int
    leaves: list[LeafInfo]

    def __rich__(self) -> Any:
        return self._table().__rich__()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> tables.Table:
        rows = [
            tables.Row([leaf.name, str(leaf.shape), _kind(leaf.dtype), tables.size(leaf.nbytes)])
            for leaf in self.leaves
        ]
        leaves = tables.count(len(rows), "leaf", "leaves")
        return tables.Table(
            f"{self.format} checkpoint: {tables.size(self.nbytes)} in {leaves}",
            ["leaf", "shape", "dtype", "size"],
            tables.fold(rows),
            [f"metadata: {self.metadata!r}"] if self.metadata else [],
        )


def _kind(dtype: np.dtype[Any] | None) -> str:
    return "function" if dtype is None else dtype.name


def describe(path: Path, *, storage_options: Mapping[str, Any] | None = None) -> Description:
    """Says what the checkpoint at `path` holds, without reading its arrays."""
    return opening.read(_arguments.location(path, storage_options), _describe)


def _describe(source: _engine.Source) -> Description:
    arrays, leaves = source.arrays(), []
    for keys, kind, content in pytrees.paths(source.tree(None, [])):
        if kind == "array":
            shape, name, role = arrays[content]
            dtype = dtypes.from_name(name)
            nbytes = math.prod(shape) * dtype.itemsize
            if role in ("text", "bytes"):
                shape, dtype = (), np.dtype(str if role == "text" else bytes)
            leaves.append(LeafInfo(_engine.leaf_name(keys), shape, dtype, nbytes))
        elif kind == "placeholder" or (kind == "value" and content is not None):
            of_value = None if content is None else np.dtype(type(content))
            leaves.append(LeafInfo(_engine.leaf_name(keys), (), of_value, 0))
    metadata = pytrees.build_plain(source.metadata(), lambda _: None)
    return Description(source.format, metadata, sum(leaf.nbytes for leaf in leaves), leaves)


def verify(
    path: Path, *, storage_options: Mapping[str, Any] | None = None, progress: bool = False
) -> None:
    """Reads the whole checkpoint, and raises a `CorruptError` that lists any damage.

    It warns if the format has no checksums, so that some damage would not show.
    """
    location, monitor = _arguments.location(path, storage_options), _engine.Monitor()
    with progress_bar.show(progress, "Verifying", monitor):
        opening.read(location, lambda source: _verify(source, monitor))


def _verify(source: _engine.Source, monitor: _engine.Monitor) -> None:
    source.verify(monitor)
    if source.unchecked:
        warn(f"{source.place}: {source.unchecked}")
