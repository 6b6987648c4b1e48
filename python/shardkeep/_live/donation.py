"""Replaces a sampler's arrays a few at a time, so that its devices never hold two models."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, Self

from shardkeep._jax_versions import make_format, supported_jax
from shardkeep._load import target_sharding
from shardkeep._load.reader import Reader
from shardkeep._load.wanted import Wanted
from shardkeep._tree import pytrees, sharing, stateful
from shardkeep._tree.pytrees import Branch, Flattened

# A group of arrays ends with the one that takes it past this share of what a device gets.
_GROUP_SHARE = 1 / 12


class Donation:
    """The arrays that a load may delete: each once another of its form has been read."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self._has_begun = False
        self._by_shape = collections.defaultdict[Any, list[Any]](list)
        for array in arrays:
            if pytrees.is_jax_array(array) and not array.is_deleted():
                self._by_shape[array.shape].append(array)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._has_begun:
            error.add_note("Some of `params` has been donated. The next update loads it anew.")

    def read(self, reader: Reader, wanted: Sequence[Wanted]) -> None:
        for group in _groups(wanted) if self._by_shape else [wanted]:
            reader.read(group)
            for array in group:
                if pytrees.is_jax_array(array.result):
                    self._make_up_for(array.result)

    def _make_up_for(self, new: Any) -> None:
        candidates = self._by_shape[new.shape]
        for position, old in enumerate(candidates):
            if old.sharding.is_equivalent_to(new.sharding, new.ndim):
                self._has_begun = True
                candidates.pop(position).delete()
                return


def _groups(wanted: Sequence[Wanted]) -> Iterator[list[Wanted]]:
    totals = collections.Counter[Any]()
    for array in wanted:
        totals.update(_device_bytes(array))
    group: list[Wanted] = []
    taken = collections.Counter[Any]()
    for array in wanted:
        group.append(array)
        taken.update(_device_bytes(array))
        if any(nbytes > totals[device] * _GROUP_SHARE for device, nbytes in taken.items()):
            yield group
            group = []
            taken.clear()
    if group:
        yield group


def _device_bytes(array: Wanted) -> dict[Any, int]:
    return {} if array.on_host else dict.fromkeys(array.local_shards, array.shard_bytes)


def without_device_arrays(like: Any) -> Any:
    """`like`, in a form that keeps no memory on devices and does not depend on the current mesh."""
    flat = Flattened(like)
    leaves = [leaf for _, leaf in flat.leaves()]
    abstract = list(map(_abstract, leaves))
    if all(new is old for new, old in zip(abstract, leaves, strict=True)):
        return like
    # A load sets these objects in place, so they must not be copied.
    objects = {
        path: node.itself
        for path, node in flat.nodes
        if type(node) is Branch and stateful.accessors(node.itself) is not None
    }
    ties = sharing.ties_of(flat, saved=sharing.shared_names(flat))
    return flat.rebuild(iter(abstract), objects.get, ties.nodes)


def _abstract(leaf: Any) -> Any:
    if not (pytrees.is_jax_array(leaf) or pytrees.is_abstract(leaf)):
        return leaf
    sharding, layout = target_sharding.like(leaf, None)
    if pytrees.is_abstract(leaf) and sharding is leaf.sharding:
        return leaf
    place = sharding if layout is None else make_format(layout, sharding)
    is_weak = getattr(leaf, "weak_type", False)
    jax = supported_jax()
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place, weak_type=is_weak)
