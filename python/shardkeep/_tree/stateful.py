"""Objects that hand out their state and take it back, such as a data loader's iterator."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from shardkeep._tree import pytrees

_PROTOCOLS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


class Accessors(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def accessors(node: Any) -> Accessors | None:
    """The two methods of a stateful object. None for a pytree, even if it has such methods."""
    if isinstance(node, dict | tuple | type) or pytrees.is_registered(node):
        return None
    if dataclasses.is_dataclass(node) and node.__dataclass_params__.frozen:  # type: ignore[union-attr]
        # It cannot be set in place.
        return None
    for names in _PROTOCOLS:
        getter, setter = (getattr(node, name, None) for name in names)
        if callable(getter) and callable(setter):
            return Accessors(getter, setter)
    return None
