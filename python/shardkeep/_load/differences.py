"""How a checkpoint differs from what was asked for, and the error that says what to do about it."""

import enum
from typing import Any

from shardkeep._errors import MismatchError, abridge
from shardkeep._load import resizing
from shardkeep._load.renames import Leftovers, likely_rename
from shardkeep._tree import pytrees
from shardkeep._tree.pytrees import KeyPath


class Kind(enum.StrEnum):
    MISSING = "not in the checkpoint"
    ABSTRACT = "abstract, not stored"
    EXTRA = "not in `like`"
    SCALE = "a scale, not in `like`"
    SHAPE = "other shape"
    RANK = "other shape and rank"
    TRANSPOSED = "transposed"
    RESHAPED = "longer and shorter"
    MORE_KEYS = "more PRNG keys"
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
        self.kind = kind
        self.detail = detail

    @staticmethod
    def of_shapes(stored: tuple[int, ...], wanted: tuple[int, ...]) -> "Difference":
        if len(stored) != len(wanted):
            kind = Kind.RANK
        elif sorted(stored) == sorted(wanted):
            kind = Kind.TRANSPOSED
        elif resizing.pads_and_crops(stored, wanted):
            kind = Kind.RESHAPED
        else:
            kind = Kind.SHAPE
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

    def misfit(self, leftovers: Leftovers, *, loads_no_array: bool) -> MismatchError:
        """The error for a `like`. It names no argument that would hide the likely cause."""
        advice = []
        allowing = {
            Kind.MISSING: 'missing="keep"',
            Kind.EXTRA: 'extra="ignore"',
            Kind.SHAPE: "resize=True",
        }
        if loads_no_array:
            advice.append("No stored array matches one in `like`, so no weights would be loaded.")
        if self._has(Kind.MISSING, Kind.ABSTRACT) and (cause := likely_rename(leftovers)):
            advice.append(cause)
        if advice:
            del allowing[Kind.MISSING], allowing[Kind.EXTRA]
        if self._has(Kind.SCALE):
            allowing.pop(Kind.EXTRA, None)
            advice.append(
                "A quantised weight is wrong without its scale. Ask for both, or to dequantise the"
                " weight, ask for it in a wider float."
            )
        if self._has(Kind.TRANSPOSED):
            advice.append("To transpose an array as it loads, pass a WeightMap as mapping=.")
        if self._has(Kind.RESHAPED):
            advice.append(
                "An array that is longer on one axis and shorter on another may need a transpose or"
                " a reshape. To pad and crop it instead, name it in resize=."
            )
        if self._has(Kind.TRANSPOSED, Kind.RESHAPED):
            del allowing[Kind.SHAPE]
        if arguments := [allowing[kind] for kind in self._lines if kind in allowing]:
            advice.append(f"Pass {' and '.join(arguments)} if that is intended.")
        if allowing.get(Kind.SHAPE) in arguments:
            advice.append("resize= pads with the values of init=, and without that with zeros.")
        would_keep = allowing.get(Kind.MISSING) in arguments
        if self._has(Kind.ABSTRACT) or (would_keep and leftovers.has_abstract):
            advice.append(
                'missing="keep" takes the leaf from `like`, so put a real array there, or pass'
                " init=."
            )
        return self.error("does not fit `like`", advice)

    def _has(self, *kinds: Kind) -> bool:
        return any(kind in self._lines for kind in kinds)
