"""Rules that give each array of a tree a `PartitionSpec`."""

import abc
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from shardkeep import _arguments, _engine, _trees
from shardkeep._errors import MismatchError, abridge


class ShardingRule(abc.ABC):
    """The base of all rules. A subclass needs only `apply`."""

    @abc.abstractmethod
    def apply(self, pytree: Any) -> Any:
        """A tree of the same form, with a `PartitionSpec` for each leaf."""


class Choice(NamedTuple):
    # None where a strict rule has no answer.
    spec: Any
    reason: str
    # The position of the pattern that matched, if one did.
    pattern: int | None = None


class LeafRule(ShardingRule):
    """A rule that looks at one leaf at a time, and can say why it chose as it did."""

    @abc.abstractmethod
    def _choose(self, name: str, leaf: Any) -> Choice: ...

    def apply(self, pytree: Any) -> Any:
        pairs, structure = jax.tree.flatten_with_path(pytree)
        names = [leaf_name(map(_trees.plain_key, path)) for path, _ in pairs]
        specs = [self._choose(n, leaf).spec for n, (_, leaf) in zip(names, pairs, strict=True)]
        if unmatched := [
            _engine.printable(n) for n, s in zip(names, specs, strict=True) if s is None
        ]:
            remedy = "Add a pattern, or pass strict=False to replicate such leaves."
            raise MismatchError("\n  ".join(["no pattern matches:", *abridge(unmatched), remedy]))
        return jax.tree.unflatten(structure, specs)


def leaf_name(keys: Iterable[Any]) -> str:
    """As in a checkpoint. JAX allows more kinds of key than a checkpoint does."""
    return _engine.leaf_name([key if _trees.is_storable_key(key) else str(key) for key in keys])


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
        shape, parts = getattr(leaf, "shape", ()), self.fsdp_axis_size
        if math.prod(shape) < self.min_fsdp_size:
            return Choice(PartitionSpec(), "FSDP: too small")
        if parts is None:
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
    """Asks `policy(name, leaf)` for each leaf's spec. The leaf may be abstract."""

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


def is_rule(node: Any) -> bool:
    """Whether `node` says how to shard a whole subtree. None replicates it."""
    return isinstance(node, ShardingRule | PartitionSpec | jax.sharding.Sharding | None)
