"""Tells the engine which scales a caller loads. It widens a quantised weight only with those."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shardkeep import _engine
from shardkeep._load.wanted import Wanted
from shardkeep._tree import dtypes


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
