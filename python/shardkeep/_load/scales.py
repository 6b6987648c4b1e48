"""Quantised weights in a load: which are dequantised, and which scales the caller takes.

The engine widens such a weight only by dequantising it, or for a caller who takes its scale too.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shardkeep import _engine
from shardkeep._load.objects import Like
from shardkeep._load.pairing import pair
from shardkeep._load.stored import StoredTree, loaded_dtype
from shardkeep._load.wanted import Wanted
from shardkeep._load.weight_map import WeightMap
from shardkeep._records import Casting
from shardkeep._tree import dtypes, pytrees


def is_wide(dtype: dtypes.DType | None) -> bool:
    """Whether it is a float of 16 bits or more, in which a weight is dequantised."""
    return dtype is not None and dtypes.is_float(dtype) and dtype.itemsize > 1


def lenient(mapping: WeightMap | None) -> str | None:
    """The mapping's JSON, such that it fits whether or not its rules take the scales."""
    if mapping is None:
        return None
    rules = [dataclasses.replace(rule, optional=True) for rule in mapping.rules]
    return WeightMap(rules, "keep" if mapping.rest == "keep" else "drop").to_json()


def named_by(
    like: Like, stored: StoredTree, floats: dtypes.DType | None
) -> tuple[list[int], list[float]]:
    """The arrays and numbers that `like` asks for, besides the quantised weights that it widens."""
    leaves = {path: leaf for path, leaf in like.flat.leaves() if leaf is not None}
    nodes = {node.path: node for node in stored.with_data()}
    whole = like.shaped_by_checkpoint
    named = [node for path, node in nodes.items() if pytrees.is_under(path, whole)]
    for path, other in pair(list(leaves), nodes, by_name=stored.source.matches_by_name).items():
        node = nodes[other]
        is_narrow = node.is_numeric_array and node.dtype.itemsize == 1
        is_weight = is_narrow and not stored.source.is_scale(node.content)
        if not (is_weight and _asks_for_wide(leaves[path], floats)):
            named.append(node)
    arrays = [
        array for node in named if node.is_array for array in stored.source.origins(node.content)
    ]
    return arrays, [node.content for node in named if isinstance(node.content, float)]


def _asks_for_wide(leaf: Any, floats: dtypes.DType | None) -> bool:
    if not (pytrees.is_array(leaf) and dtypes.is_storable(leaf.dtype)):
        return False
    return is_wide(loaded_dtype(dtypes.from_name(dtypes.name_of(leaf.dtype)), floats))


def check_narrowing(source: _engine.Source, wanted: Iterable[Wanted], casting: Casting) -> None:
    """Refuses to round what is computed to 8 bits or fewer.

    It may have been dequantised, and then a scale in `like` is no longer its own.
    """
    casts = [
        (one.origin, dtypes.name_of(one.dtype))
        for one in wanted
        if one.dtype.itemsize == 1
        and isinstance(one.origin, int)
        and source.is_computed(one.origin)
    ]
    source.check_narrowing(casts, casting)


def checked(
    source: _engine.Source, wanted: Iterable[Wanted], asked: Sequence[Any]
) -> _engine.Source:
    """The source from which to read `wanted`, unless that would widen a weight without its scale.

    `asked` has a value or a `Wanted` for each leaf that the caller has named. A scale that merely
    comes along with the whole checkpoint does not count, because the caller may not know of it.
    """
    if not source.has_scales:
        return source
    arrays: list[int] = []
    numbers: list[float] = []
    for leaf in asked:
        if type(leaf) is Wanted and isinstance(leaf.origin, int):
            arrays.append(leaf.origin)
            continue
        value = leaf.origin if type(leaf) is Wanted else leaf
        if isinstance(value, np.ndarray | np.generic) and value.shape == ():
            value = value.item()
        if isinstance(value, float):
            numbers.append(value)
    source = source.taking(arrays, numbers)
    source.check_widening(
        [(one.origin, dtypes.name_of(one.dtype)) for one in wanted if isinstance(one.origin, int)]
    )
    return source
