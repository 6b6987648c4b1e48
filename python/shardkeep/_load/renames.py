"""Guesses why leaves of `like` and stored leaves are left over, if their names are the cause."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardkeep import _engine
from shardkeep._errors import abridge

# Each leaf's shape, by its name.
Shapes = Mapping[str, tuple[int, ...]]
# Patterns and their replacements, as `load` takes them.
Rename = tuple[tuple[str, str], ...]
# How many of the missing names are looked at to guess a `rename`.
_SAMPLE = 16


class Leftovers(NamedTuple):
    """What came of pairing the leaves of `like` with the stored ones."""

    missing: Shapes
    extra: Shapes
    # The name in `like` of each stored leaf that has a match.
    pairs: Mapping[str, str]
    # Whether any missing leaf is a `ShapeDtypeStruct`.
    has_abstract: bool


def likely_rename(leftovers: Leftovers) -> str | None:
    """Advice on how the missing leaves may be stored under other names, if they seem to be."""
    missing = leftovers.missing
    extra = leftovers.extra
    if not missing.keys().isdisjoint(extra):
        return (
            'Some names are equal, but their keys are not: "a/b" is not {"a": {"b": ...}}, and "0"'
            ' is not 0. rename={"^": ""} matches leaves by their names.'
        )
    guesses = dict(_guesses(list(extra), list(missing)))
    usable = [rename for rename in guesses if _keeps_pairs(rename, leftovers.pairs)]
    gains = {rename: _gained(rename, leftovers) for rename in usable}
    best = max(gains, key=lambda rename: len(gains[rename]), default=())
    gained = gains.get(best, [])
    if not gained or 2 * len(gained) < min(len(missing), len(extra)):
        return _same_shapes(leftovers)
    if len(rivals := _rival_prefixes(gained, extra)) > 1:
        names = _engine.printable(", ".join(abridge(rivals, 4)))
        return f"Several stored subtrees would fit: {names}. Choose one with at= or rename=."
    argument = _engine.printable(json.dumps(dict(best), ensure_ascii=False))
    reason = guesses[best]
    return (
        f"The names seem to differ by {reason}: rename={argument} would match {len(gained)} more."
    )


def _renamed(name: str, rename: Rename) -> str:
    for pattern, replacement in rename:
        name = re.sub(pattern, replacement, name)
    return name


def _keeps_pairs(rename: Rename, pairs: Mapping[str, str]) -> bool:
    """Whether each stored leaf that has a match would still have that match."""
    return all(_renamed(stored, rename) in (stored, wanted) for stored, wanted in pairs.items())


def _gained(rename: Rename, leftovers: Leftovers) -> list[tuple[str, str]]:
    """Each extra name that `rename` turns into a missing one of its shape, with that name."""
    renamed = ((name, _renamed(name, rename)) for name in leftovers.extra)
    return [
        (old, new)
        for old, new in renamed
        if sorted(leftovers.missing.get(new, (-1,))) == sorted(leftovers.extra[old])
    ]


def _rival_prefixes(gained: list[tuple[str, str]], extra: Shapes) -> list[str]:
    """The subtrees that have all the `gained` leaves, as weights and their average both do."""
    old, new = (name.removesuffix("/value").split("/") for name in gained[0])
    kept = itertools.takewhile(
        lambda pair: pair[0] == pair[1], zip(old[::-1], new[::-1], strict=False)
    )
    top = "".join(f"{part}/" for part in old[: len(old) - len(list(kept))])
    if not all(name.startswith(top) for name, _ in gained):
        return []
    endings = [name.removeprefix(top) for name, _ in gained]
    prefixes = (name.removesuffix(endings[0]) for name in extra if name.endswith(f"/{endings[0]}"))
    return [
        prefix.rstrip("/")
        for prefix in prefixes
        if all(extra.get(prefix + ending) == extra[top + ending] for ending in endings)
    ]


def _same_shapes(leftovers: Leftovers) -> str | None:
    """Keeping one array and ignoring another of its shape would lose a weight that was renamed."""
    by_shape = {shape: name for name, shape in leftovers.extra.items() if shape}
    for name, shape in leftovers.missing.items():
        if shape in by_shape:
            return _engine.printable(
                f"{name} has the shape of the stored {by_shape[shape]}. If it was renamed, pass"
                " rename=. Only if it is new, keep the missing leaves and ignore the extra ones."
            )
    return None


def _common_parents(names: list[str]) -> list[str]:
    columns = zip(*(name.split("/")[:-1] for name in names), strict=False)
    common = itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)
    return [parts[0] for parts in common]


def _guesses(extra: list[str], missing: list[str]) -> Iterator[tuple[Rename, str]]:
    """Renames that might turn the extra names into the missing ones, each with its reason."""
    shared = re.escape("".join(f"{part}/" for part in _common_parents(extra)))
    endings: dict[Rename, str] = {
        (): "",
        (("/value$", ""),): "the suffix /value",
        ((f"^({shared}.*)$", r"\1/value"),): "the suffix /value",
        ((r"\.", "/"),): "their separator",
    }
    targets = missing[:: len(missing) // _SAMPLE + 1]
    for ending, reason in endings.items():
        yield ending, reason
        names = [re.sub(*ending[0], name) for name in extra] if ending else extra
        for old, new in _prefixes(names, targets):
            prefix = (f"^{re.escape(old)}", new.replace("\\", r"\\"))
            yield (*ending, prefix), f"a prefix and {reason}" if reason else "a prefix"


def _prefixes(names: list[str], targets: list[str]) -> list[tuple[str, str]]:
    """What is left of a name and of a target once their longest common ending is cut off."""
    by_ending = {name[start:]: name for name in reversed(names) for start in _starts(name)}
    found: dict[tuple[str, str], None] = {}
    for target in targets:
        for start in _starts(target):
            if (name := by_ending.get(target[start:])) is not None:
                found[name.removesuffix(target[start:]), target[:start]] = None
                break
    # Each guess costs a pass over all names.
    return [(old, new) for old, new in found if old != new][:4]


def _starts(name: str) -> list[int]:
    """Where each part of a name starts."""
    return [0, *(slash.end() for slash in re.finditer("/", name))]
