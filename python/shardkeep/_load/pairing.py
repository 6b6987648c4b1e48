"""Pairs the leaves of a checkpoint with those of `like`."""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence

from shardkeep import _engine
from shardkeep._tree.pytrees import KeyPath

# The key under which a variable of Flax NNX keeps its array.
_BOX = "value"


def pair(
    wanted: Sequence[KeyPath], stored: Iterable[KeyPath], *, by_name: bool
) -> dict[KeyPath, KeyPath]:
    """The stored leaf for each wanted one that has any. Each is given out once.

    Leaves pair up by their keys first, and then if that is allowed by their names. Last, `a/value`
    pairs with `a`, if `a/value` is the only leaf under `a` on its side.
    """
    all_stored = list(stored)
    free = dict.fromkeys(all_stored)
    pairs: dict[KeyPath, KeyPath] = {}
    for path in wanted:
        if path in free:
            pairs[path] = path
            del free[path]

    def pair_by(
        of_wanted: Callable[[KeyPath], Hashable], of_stored: Callable[[KeyPath], Hashable]
    ) -> None:
        candidates = {of_stored(path): path for path in free}
        for path in wanted:
            if path not in pairs and (other := candidates.pop(of_wanted(path), None)) is not None:
                pairs[path] = other
                del free[other]

    if by_name and free:
        pair_by(_engine.leaf_name, _engine.leaf_name)
    if free and len(pairs) < len(wanted):
        pair_by(_unboxer(wanted, by_name), _unboxer(all_stored, by_name))
    return pairs


def _unboxer(paths: Sequence[KeyPath], by_name: bool) -> Callable[[KeyPath], Hashable]:
    """A function that gives one of `paths` without its last key, if that is a variable's box."""

    def parts(path: KeyPath) -> KeyPath:
        return tuple(_engine.leaf_name(path).split("/")) if by_name and path else path

    leaves_under = collections.Counter(
        keys[:length] for keys in map(parts, paths) for length in range(len(keys) + 1)
    )

    def unbox(path: KeyPath) -> KeyPath:
        keys = parts(path)
        return keys[:-1] if keys[-1:] == (_BOX,) and leaves_under[keys[:-1]] == 1 else keys

    return unbox
