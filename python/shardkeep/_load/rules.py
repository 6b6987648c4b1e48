"""What a sharding rule is, and how one applies to the arrays of a checkpoint or of a tree."""

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardkeep import _engine
from shardkeep._errors import MismatchError, abridge
from shardkeep._tree import pytrees
from shardkeep._tree.pytrees import Branch, KeyPath

_KINDS = "a Sharding, a PartitionSpec or a rule"


class ShardingRule(abc.ABC):
    """The base of all rules. A subclass needs only `apply`."""

    @abc.abstractmethod
    def apply(self, pytree: Any) -> Any:
        """A tree of the same form, with a `PartitionSpec` for each leaf.

        Args:
            pytree: Arrays, which may be abstract.

        Returns:
            The specs.

        Raises:
            MismatchError: The rule has no spec for a leaf.
        """


class Choice(NamedTuple):
    # This is None where a strict rule has no answer.
    spec: Any
    reason: str
    # The position of the pattern that matched, if one did.
    pattern: int | None = None


class LeafRule(ShardingRule):
    """A rule that looks at one leaf at a time, and can say why it chose as it did."""

    @abc.abstractmethod
    def _choose(self, name: str, leaf: Any) -> Choice: ...

    def apply(self, pytree: Any) -> Any:
        import jax

        pairs, structure = jax.tree.flatten_with_path(pytree)
        names = [pytrees.leaf_name(map(pytrees.plain_key, path)) for path, _ in pairs]
        specs = [self._choose(n, leaf).spec for n, (_, leaf) in zip(names, pairs, strict=True)]
        unmatched = [_engine.printable(n) for n, s in zip(names, specs, strict=True) if s is None]
        if unmatched:
            remedy = "Add a pattern, or pass strict=False to replicate such leaves."
            raise MismatchError("\n  ".join(["no pattern matches:", *abridge(unmatched), remedy]))
        return jax.tree.unflatten(structure, specs)


def is_rule(node: Any) -> bool:
    """Whether `node` says how to shard a whole subtree. None replicates it."""
    import jax

    return isinstance(
        node, ShardingRule | jax.sharding.PartitionSpec | jax.sharding.Sharding | None
    )


class Assignment(NamedTuple):
    path: KeyPath
    leaf: Any
    choice: Choice
    # The rule or spec that made the choice.
    rule: Any


def assign(rules: Any, tree: Any, path: KeyPath = ()) -> Iterator[Assignment]:
    """A choice for each array of `tree`. `rules` is as for `match_sharding_rule`.

    A tree of rules is laid over `tree` by its keys, so a dict will do for any kind of node.
    """
    import jax

    if isinstance(rules, LeafRule) and type(rules).apply is LeafRule.apply:
        for below, leaf in _arrays(tree):
            choice = rules._choose(pytrees.leaf_name(below), leaf)
            yield Assignment(path + below, leaf, choice, rules)
    elif isinstance(rules, ShardingRule):
        for found in assign(rules.apply(_only_arrays(tree)), tree, path):
            choice = Choice(found.choice.spec, type(rules).__name__)
            yield found._replace(choice=choice, rule=rules)
    elif is_rule(rules) or (given := pytrees.open_node(rules)) is None:
        if not is_rule(getattr(rules, "sharding", rules)):
            raise MismatchError(f"sharding must be {_KINDS}, not {rules!r}")
        choice = Choice(jax.sharding.PartitionSpec() if rules is None else rules, "given")
        yield from (Assignment(path + below, leaf, choice, rules) for below, leaf in _arrays(tree))
    elif (branch := _open(tree)) is not None:
        by_key = dict(zip(given.keys, given.children, strict=True))
        if unknown := sorted(by_key.keys() - set(branch.keys), key=str):
            name = pytrees.name((*path, unknown[0]))
            raise MismatchError(f"there is a sharding for {name}, and no such part of the tree")
        for key, child in zip(branch.keys, branch.children, strict=True):
            if key in by_key:
                yield from assign(by_key[key], child, (*path, key))
            else:
                for below, leaf in _arrays(child):
                    yield Assignment((*path, key, *below), leaf, Choice(None, "no rule"), None)
    elif pytrees.is_array(tree):
        raise MismatchError(f"{pytrees.name(path)} is one array, so {rules!r} must be {_KINDS}")


def _open(node: Any) -> Branch | None:
    """What is under a `PerProcess` is on no mesh, so rules do not see it."""
    return None if type(node) is pytrees.PerProcess else pytrees.open_node(node)


def _arrays(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if (branch := _open(tree)) is not None:
        for key, child in zip(branch.keys, branch.children, strict=True):
            yield from _arrays(child, (*path, key))
    elif pytrees.is_array(tree):
        yield path, tree


def _only_arrays(tree: Any) -> Any:
    if (branch := _open(tree)) is not None:
        return branch.rebuild([_only_arrays(child) for child in branch.children])
    return tree if pytrees.is_array(tree) else None
