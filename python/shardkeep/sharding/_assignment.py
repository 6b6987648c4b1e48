"""Applies rules to the arrays of a checkpoint or of any tree that can be saved."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from shardkeep import _dtypes, _trees
from shardkeep._errors import MismatchError
from shardkeep._trees import Branch, Entry, KeyPath
from shardkeep.sharding._rules import Choice, LeafRule, ShardingRule, is_rule, leaf_name

_KINDS = "a Sharding, a PartitionSpec or a rule"


class Assignment(NamedTuple):
    path: KeyPath
    leaf: Any
    choice: Choice
    # The rule or spec that made the choice.
    rule: Any


def stored_tree(
    entries: Sequence[Entry],
    arrays: Sequence[tuple[tuple[int, ...], str, str]],
    cast: Callable[[_dtypes.DType], _dtypes.DType] = lambda dtype: dtype,
) -> Any:
    """What a load onto devices would give, in the abstract, with None for all else."""
    rest = iter(entries)

    def build() -> tuple[Any, Any]:
        key, kind, content = next(rest)
        if kind not in _trees.CONTAINERS:
            return key, abstract(*arrays[content]) if kind == "array" else None
        children = dict([build() for _ in range(content)])
        if kind == "dict":
            # JAX sorts the keys of a plain dict, which it cannot do for every mix of types.
            is_sortable = set(map(type, children)) in ({str}, {int})
            return key, children if is_sortable else collections.OrderedDict(children)
        items = list(children.values())
        return key, {"list": items, "tuple": tuple(items)}.get(kind)

    def abstract(shape: tuple[int, ...], dtype: str, role: str) -> Any:
        if role in ("text", "bytes", "scalar"):
            return None
        if role.startswith("key:"):
            return jax.ShapeDtypeStruct(shape[:-1], _key_dtype(role.removeprefix("key:")))
        return jax.ShapeDtypeStruct(shape, cast(_dtypes.from_name(dtype)))

    return build()[1]


@functools.cache
def _key_dtype(implementation: str) -> Any:
    return jax.eval_shape(lambda: jax.random.key(0, impl=implementation)).dtype


def assign(rules: Any, tree: Any, path: KeyPath = ()) -> Iterator[Assignment]:
    """A choice for each array of `tree`. `rules` is as for `match_sharding_rule`.

    A tree of rules is laid over `tree` by its keys, so a dict will do for any kind of node.
    """
    if isinstance(rules, LeafRule) and type(rules).apply is LeafRule.apply:
        for below, leaf in _arrays(tree):
            yield Assignment(path + below, leaf, rules._choose(leaf_name(below), leaf), rules)
    elif isinstance(rules, ShardingRule):
        for found in assign(rules.apply(_only_arrays(tree)), tree, path):
            choice = Choice(found.choice.spec, type(rules).__name__)
            yield found._replace(choice=choice, rule=rules)
    elif is_rule(rules) or (given := _trees.open_node(rules)) is None:
        if not is_rule(getattr(rules, "sharding", rules)):
            raise MismatchError(f"sharding must be {_KINDS}, not {rules!r}")
        choice = Choice(jax.P() if rules is None else rules, "given")
        yield from (Assignment(path + below, leaf, choice, rules) for below, leaf in _arrays(tree))
    elif (branch := _open(tree)) is not None:
        by_key = dict(zip(given.keys, given.children, strict=True))
        if unknown := sorted(by_key.keys() - set(branch.keys), key=str):
            name = _trees.name((*path, unknown[0]))
            raise MismatchError(f"there is a sharding for {name}, and no such part of the tree")
        for key, child in zip(branch.keys, branch.children, strict=True):
            if key in by_key:
                yield from assign(by_key[key], child, (*path, key))
            else:
                for below, leaf in _arrays(child):
                    yield Assignment((*path, key, *below), leaf, Choice(None, "no rule"), None)
    elif _trees.is_array(tree):
        raise MismatchError(f"{_trees.name(path)} is one array, so {rules!r} must be {_KINDS}")


def _open(node: Any) -> Branch | None:
    """What is under a `PerProcess` is on no mesh, so rules do not see it."""
    return None if type(node) is _trees.PerProcess else _trees.open_node(node)


def _arrays(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if (branch := _open(tree)) is not None:
        for key, child in zip(branch.keys, branch.children, strict=True):
            yield from _arrays(child, (*path, key))
    elif _trees.is_array(tree):
        yield path, tree


def _only_arrays(tree: Any) -> Any:
    if (branch := _open(tree)) is not None:
        return branch.rebuild([_only_arrays(child) for child in branch.children])
    return tree if _trees.is_array(tree) else None
