"""Rules that give each array of a tree a `PartitionSpec`."""

import math
import re
from collections.abc import Callable
from typing import Any

from jax.sharding import PartitionSpec

from shardkeep import _arguments
from shardkeep._errors import MismatchError
from shardkeep._load.rules import Choice, LeafRule


class FSDPShardingRule(LeafRule):
    """Cuts each large array along one axis, as fully sharded data parallelism does.

    Args:
        fsdp_axis_name: The mesh axis to shard over, or a tuple of them.
        fsdp_axis_size: Its size. An array is cut along the longest axis that this divides, and
            replicated if there is none. None picks the axis that can be halved most often.
        min_fsdp_size: Arrays with fewer elements are replicated.
    """

    def __init__(
        self,
        fsdp_axis_name: str | tuple[str, ...] = "fsdp",
        fsdp_axis_size: int | None = None,
        min_fsdp_size: int = 1 << 20,
    ) -> None:
        if fsdp_axis_size is not None:
            fsdp_axis_size = _arguments.whole("fsdp_axis_size", fsdp_axis_size, 1)
        self.fsdp_axis_name = fsdp_axis_name
        self.fsdp_axis_size = fsdp_axis_size
        self.min_fsdp_size = min_fsdp_size

    def _choose(self, name: str, leaf: Any) -> Choice:
        shape = getattr(leaf, "shape", ())
        if math.prod(shape) < self.min_fsdp_size:
            return Choice(PartitionSpec(), "FSDP: too small")
        if (parts := self.fsdp_axis_size) is None:
            # `n & -n` is the largest power of two that divides `n`.
            merit = {axis: n & -n for axis, n in enumerate(shape) if n > 1}
        else:
            merit = {axis: n for axis, n in enumerate(shape) if n % parts == 0}
        if not merit:
            return Choice(PartitionSpec(), "FSDP: no axis divides")
        best = max(merit, key=merit.__getitem__)
        entries = [self.fsdp_axis_name if axis == best else None for axis in range(len(shape))]
        return Choice(PartitionSpec(*entries), "FSDP")


class TreePathShardingRule(LeafRule):
    """Gives a leaf the spec of the first pattern that is found in its name.

    Arrays of one element are replicated, whatever their names.

    Args:
        rules: Pairs of a regular expression and a `PartitionSpec`.
        strict: Whether a leaf that no pattern matches is an error. If not, it is replicated.
    """

    def __init__(
        self, *rules: tuple[str | re.Pattern[str], PartitionSpec | None], strict: bool = True
    ) -> None:
        for rule in rules:
            try:
                pattern, spec = rule
                re.compile(pattern)
            except (TypeError, ValueError, re.error) as error:
                raise MismatchError(
                    f"a rule is a pair of a regular expression and a spec, not {rule!r}: {error}"
                ) from None
            _as_spec(spec, f"the pattern {pattern!r} has")
        self.rules = rules
        self.strict = strict

    def _choose(self, name: str, leaf: Any) -> Choice:
        if math.prod(getattr(leaf, "shape", ())) == 1:
            return Choice(PartitionSpec(), "scalar")
        for position, (pattern, spec) in enumerate(self.rules):
            if found := re.search(pattern, name):
                return Choice(PartitionSpec() if spec is None else spec, found.re.pattern, position)
        return Choice(None if self.strict else PartitionSpec(), "no pattern")


class PolicyShardingRule(LeafRule):
    """Asks `policy(name, leaf)` for each leaf's spec. The leaf may be abstract.

    Args:
        policy: Returns a `PartitionSpec`, or None to replicate.
    """

    def __init__(self, policy: Callable[[str, Any], PartitionSpec | None]) -> None:
        if not callable(policy):
            raise MismatchError(f"policy must be a function of a name and a leaf, not {policy!r}")
        self.policy = policy

    def _choose(self, name: str, leaf: Any) -> Choice:
        spec = _as_spec(self.policy(name, leaf), f"for {name!r} the policy returned")
        return Choice(spec, getattr(self.policy, "__name__", type(self.policy).__name__))


def _as_spec(spec: Any, origin: str) -> PartitionSpec:
    if not isinstance(spec, PartitionSpec | None):
        raise MismatchError(f"{origin} {spec!r}, which is not a PartitionSpec")
    return PartitionSpec() if spec is None else spec
