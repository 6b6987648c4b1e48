"""The `resize` argument: which leaves may be padded or cropped, and the log of those that were."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

from shardkeep import _engine
from shardkeep._errors import MismatchError
from shardkeep._tree.pytrees import KeyPath

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Resize:
    """Which leaves of a load may change their shapes."""

    # Whether any leaf may be padded, or be cropped, but not both.
    every_leaf: bool = False
    # The leaves that these name may be padded, cropped, or both.
    globs: tuple[str, ...] = ()

    @staticmethod
    def of(argument: Any) -> "Resize":
        if isinstance(argument, bool):
            return Resize(every_leaf=argument)
        globs = tuple(argument) if isinstance(argument, list | tuple) else (argument,)
        if not all(isinstance(glob, str) for glob in globs):
            raise MismatchError(f"resize must be True, a glob or a list of globs, not {argument!r}")
        return Resize(globs=globs)

    def named(self, paths: Iterable[KeyPath]) -> set[KeyPath]:
        """The leaves that the globs name. Raises for a glob that names none."""
        if not self.globs:
            return set()
        by_name = collections.defaultdict(list)
        for path in paths:
            name = _engine.leaf_name(path)
            # A variable of Flax NNX also goes by its own name.
            for spelling in {name, name.removesuffix("/value")}:
                by_name[spelling].append(path)
        names = sorted(by_name)
        by_glob = collections.defaultdict(list)
        for name, positions in zip(names, _engine.match_globs(self.globs, names), strict=True):
            for position in positions:
                by_glob[self.globs[position]].append(name)
        chosen: set[KeyPath] = set()
        for glob in self.globs:
            matches = [glob] if glob in by_name else by_glob[glob]
            if not matches:
                examples = _engine.printable(", ".join(names[:4]))
                raise MismatchError(
                    f"resize {glob!a} matches no leaf of `like`. Names look like: {examples}."
                )
            chosen.update(path for name in matches for path in by_name[name])
        return chosen


def pads(stored: Shape, wanted: Shape) -> bool:
    return any(old < new for old, new in zip(stored, wanted, strict=True))


def pads_and_crops(stored: Shape, wanted: Shape) -> bool:
    """Whether one axis grows and another shrinks, which suggests a forgotten transpose."""
    return pads(stored, wanted) and pads(wanted, stored)


def describe(stored: Shape, wanted: Shape, *, has_init: bool) -> str:
    padding = "values of `init`" if has_init else "zeros"
    done = [f"padded with {padding}"] if pads(stored, wanted) else []
    if pads(wanted, stored):
        done.append("cropped")
    return f"{' and '.join(done)} from {stored} to {wanted}"
