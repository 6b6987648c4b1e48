"""How a checkpoint differs from what was asked for, and the error that says what to do about it."""

import enum
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from shardkeep import _engine
from shardkeep._errors import MismatchError, abridge
from shardkeep._tree import pytrees
from shardkeep._tree.pytrees import KeyPath

# Each leaf's shape, by its name.
Shapes = Mapping[str, tuple[int, ...]]
# Patterns and their replacements, as `load` takes them.
Rename = tuple[tuple[str, str], ...]
# How many of the missing names are looked at to guess a `rename`.
_SAMPLE = 16


class Kind(enum.StrEnum):
    MISSING = "not in the checkpoint"
    EXTRA = "not in `like`"
    SHAPE = "other shape"
    RANK = "other shape and rank"
    TRANSPOSED = "transposed"
    TYPE = "other kind"
    PER_PROCESS = "other PerProcess"
    NO_RULE = "no rule matches"
    NEEDS_X64 = "needs x64"
    UNSHARDABLE = "cannot be sharded"
    OUTSIDE = "outside `processes`"
    UNCASTABLE = "cannot be cast"


class Difference(Exception):
    """One leaf cannot be loaded as it was asked for."""

    def __init__(self, kind: Kind, detail: str = "") -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail

    @staticmethod
    def of_shapes(stored: tuple[int, ...], wanted: tuple[int, ...]) -> "Difference":
        kind = Kind.SHAPE if len(stored) == len(wanted) else Kind.RANK
        if sorted(stored) == sorted(wanted):
            kind = Kind.TRANSPOSED
        return Difference(kind, f"stored {stored}, wanted {wanted}")

    @staticmethod
    def of_sharding(shape: tuple[int, ...], sharding: Any) -> "Difference":
        if not hasattr(sharding, "spec"):
            return Difference(Kind.UNSHARDABLE, f"{shape} by {sharding}")
        mesh = ", ".join(f"{axis}={size}" for axis, size in sharding.mesh.shape.items())
        if len(sharding.spec) > len(shape):
            reason = "the spec has more entries than the array has axes"
        else:
            reason = "each axis must divide evenly into its shards"
        return Difference(Kind.UNSHARDABLE, f"{shape} by {sharding.spec} on {mesh}: {reason}")


class Differences:
    """Collects the differences of one load, so that one error can list them all."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._lines: dict[Kind, list[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, path: KeyPath, difference: Difference) -> None:
        name = pytrees.name(path)
        line = f"{name}: {difference.detail}" if difference.detail else name
        self._lines.setdefault(difference.kind, []).append(line)

    def error(self, summary: str, advice: list[str]) -> MismatchError:
        lines = [f"{self._place} {summary}:"]
        for kind, found in self._lines.items():
            lines += [f"{kind:<22} {line}" for line in abridge(found)]
        return MismatchError("\n  ".join([*lines, *advice]))

    def misfit(self, stored: Shapes, wanted: Shapes, *, loads_no_array: bool) -> MismatchError:
        """The error for a `like`. It names no argument that would hide the likely cause."""
        advice = []
        allowing = {
            Kind.MISSING: 'missing="keep"',
            Kind.EXTRA: 'extra="ignore"',
            Kind.SHAPE: "resize=True",
        }
        if loads_no_array:
            advice.append("No stored array matches one in `like`, so no weights would be loaded.")
        if Kind.MISSING in self._lines and (cause := _likely_rename(stored, wanted)):
            advice.append(cause)
        if advice:
            del allowing[Kind.MISSING], allowing[Kind.EXTRA]
        if Kind.TRANSPOSED in self._lines:
            advice.append("Ask for a transposed array in its stored shape, and then transpose it.")
            del allowing[Kind.SHAPE]
        if arguments := [allowing[kind] for kind in self._lines if kind in allowing]:
            advice.append(f"Pass {' and '.join(arguments)} if that is intended.")
        return self.error("does not fit `like`", advice)


def _likely_rename(stored: Shapes, wanted: Shapes) -> str | None:
    """Advice on the one `rename` that fits most of the missing leaves, if there is one."""
    missing = [name for name in wanted if name not in stored]
    extra = [name for name in stored if name not in wanted]

    def fitting(rename: Rename) -> int:
        names = list(stored)
        for pattern, replacement in rename:
            names = [re.sub(pattern, replacement, name) for name in names]
        shapes = zip(names, stored.values(), strict=True)
        return sum(sorted(wanted.get(name, (-1,))) == sorted(shape) for name, shape in shapes)

    guesses = dict(_guesses(extra, missing))
    best = max(guesses, key=fitting, default=())
    gain = fitting(best) - fitting(())
    if gain <= 0 or 2 * gain < min(len(missing), len(extra)):
        return None
    spelt = _engine.printable(json.dumps(dict(best), ensure_ascii=False))
    return f"The names seem to differ by {guesses[best]}: rename={spelt} would match {gain} more."


def _guesses(extra: list[str], missing: list[str]) -> Iterator[tuple[Rename, str]]:
    """Renames that might turn the extra names into the missing ones, each with its reason."""
    columns = zip(*(name.split("/")[:-1] for name in extra), strict=False)
    common = itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)
    shared = re.escape("".join(f"{parts[0]}/" for parts in common))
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
