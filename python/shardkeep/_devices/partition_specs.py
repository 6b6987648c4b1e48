"""What a `PartitionSpec` does to an array, worked out with no devices."""

import math
from collections.abc import Iterable, Mapping
from typing import Any


def axes(spec: Any) -> list[tuple[Any, ...]]:
    """For each entry of `spec`, the mesh axes that cut the array there."""
    return [
        () if entry in (None, spec.UNCONSTRAINED) else entry if type(entry) is tuple else (entry,)
        for entry in spec
    ]


def cuts(spec: Any, sizes: Mapping[Any, int], rank: int) -> tuple[int, ...]:
    """The number of shards along each axis of an array, on a mesh whose axes have `sizes`."""
    found = [math.prod(sizes[name] for name in names) for names in axes(spec)]
    return (*found, *[1] * rank)[:rank]


def nbytes(shape: tuple[int, ...], dtype: Any, cuts: tuple[int, ...] = ()) -> int:
    """The size of the largest shard, or with no `cuts` that of the whole array."""
    parts = cuts or [1] * len(shape)
    elements = math.prod(-(-n // k) for n, k in zip(shape, parts, strict=True))
    return int(elements * dtype.itemsize)


def with_spec(sharding: Any, entries: Iterable[Any]) -> Any:
    """A `NamedSharding` like `sharding`, whose spec has these entries."""
    import jax

    spec = jax.sharding.PartitionSpec(*entries)
    return jax.NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def format_spec(spec: Any) -> str:
    """The spec as text, which is the same in every version of JAX."""
    is_whole = all(entry is None for entry in spec)
    return "P()" if is_whole else f"P{tuple(spec)}"
