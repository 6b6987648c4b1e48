"""Objects that hand out their state and take it back, such as a data loader's iterator."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardkeep._tree import pytrees

_PROTOCOLS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


class Accessors(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def accessors(node: Any) -> Accessors | None:
    """The two methods of a stateful object. None for a node of JAX's, whatever its methods."""
    if isinstance(node, tuple | type) or pytrees.is_registered(node):
        return None
    if dataclasses.is_dataclass(node) and node.__dataclass_params__.frozen:  # type: ignore[union-attr]
        # It cannot be set in place.
        return None
    for names in _PROTOCOLS:
        # Some dicts answer for any attribute, with an item or with a `KeyError`.
        if isinstance(node, dict) and not all(hasattr(type(node), name) for name in names):
            continue
        getter, setter = (getattr(node, name, None) for name in names)
        if callable(getter) and callable(setter):
            return Accessors(getter, setter)
    return None


@contextlib.contextmanager
def naming(path: pytrees.KeyPath, node: Any, failure: str) -> Iterator[None]:
    """Notes on an error from an object's own code which object of the tree that is."""
    try:
        yield
    except Exception as error:
        error.add_note(f"The {type(node).__name__} at {pytrees.name(path)} {failure}.")
        raise


def state_of(path: pytrees.KeyPath, node: Any, methods: Accessors) -> Any:
    with naming(path, node, "could not give its state"):
        return methods.get()
