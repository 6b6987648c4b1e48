"""`Transform`s, which say where each leaf of a new tree comes from in an old one."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from shardkeep._errors import MismatchError
from shardkeep.orbax._trees.flattening import from_flat_dict, to_flat_dict


@dataclasses.dataclass
class Transform:
    """The origin of the leaves whose names match the pattern that this is stored under.

    Attributes:
        original_key: The old name. It may refer to the pattern's groups.
        use_fallback: Does the opposite of the default, which is to take the old value.
        value_fn: Makes the new value from the old one.
        multi_value_fn: Makes the new value from its name and the whole old tree.
    """

    original_key: str | None = None
    use_fallback: bool = False
    value_fn: Callable[..., Any] | None = None
    multi_value_fn: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        has_one_origin = self.original_key is not None or self.value_fn is not None
        if has_one_origin + bool(self.use_fallback) + (self.multi_value_fn is not None) > 1:
            raise AssertionError("use_fallback and multi_value_fn each rule out all other fields")


# A leaf's name in the old tree, and the transform that leads there, if one does.
Origin = tuple[str, Transform]
_AS_IT_IS = Transform()


def by_name(tree: Any) -> dict[str, Any]:
    """The leaves by the names that patterns are matched with, which must tell them apart."""
    named: dict[str, Any] = {}
    for keys, leaf in to_flat_dict(tree).items():
        if (name := "/".join(keys)) in named:
            raise MismatchError(f"transforms cannot tell apart the two leaves named {name!r}")
        named[name] = leaf
    return named


def origins(
    old: Mapping[str, Any], new: Mapping[str, Any], transforms: Any, default_to_original: bool
) -> dict[str, Origin]:
    """The origin of each leaf of `new` that does not keep its value. Names are joined by `/`."""
    rules = [(re.compile(pattern), rule) for pattern, rule in to_flat_dict(transforms, "/").items()]
    found: dict[str, Origin] = {}
    for name in new:
        matches = [(match, rule) for pattern, rule in rules if (match := pattern.fullmatch(name))]
        if not matches and default_to_original and name in old:
            found[name] = name, _AS_IT_IS
        for match, rule in matches:
            if rule.use_fallback and default_to_original:
                continue
            origin = name if rule.original_key is None else match.expand(rule.original_key)
            if origin not in old and rule.multi_value_fn is None:
                raise MismatchError(f"the transform for {name!r} needs {origin!r}, which is absent")
            found[name] = origin, rule
    return found


def apply_transformations(
    original_tree: Any, transformations: Any, new_tree: Any, default_to_original: bool = True
) -> Any:
    """Fills a tree of a new form with the leaves of an old one.

    Args:
        original_tree: The old tree.
        transformations: A tree of `Transform`s, whose keys are patterns for the new names.
        new_tree: The form of the result, and the values for leaves that have no origin.
        default_to_original: A leaf without a transform takes the old value of the same name.

    Returns:
        A tree of the form of `new_tree`.

    Raises:
        ValueError: A transform names a leaf that the old tree lacks.
    """
    old = by_name(original_tree)
    new = by_name(new_tree)
    for name, (origin, rule) in origins(old, new, transformations, default_to_original).items():
        if rule.multi_value_fn is not None:
            new[name] = rule.multi_value_fn(name, original_tree)
        else:
            new[name] = old[origin] if rule.value_fn is None else rule.value_fn(old[origin])
    return from_flat_dict(new, new_tree, "/")


def merge_trees(*trees: Any, target: Any = None) -> Any:
    """The leaves of all `trees`, in dicts or in the form of `target`. Later trees win."""
    return from_flat_dict({k: v for tree in trees for k, v in to_flat_dict(tree).items()}, target)


def intersect_trees(*trees: Any, target: Any = None) -> Any:
    """The last tree's leaves that all `trees` have, in dicts or in the form of `target`."""
    *others, last = map(to_flat_dict, trees)
    shared = {keys: leaf for keys, leaf in last.items() if all(keys in other for other in others)}
    return from_flat_dict(shared, target)
