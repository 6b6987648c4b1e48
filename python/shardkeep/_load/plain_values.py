"""Fits a stored number or string to a leaf of `like`."""

import enum
from typing import Any

from numpy.typing import NDArray

from shardkeep._errors import MismatchError
from shardkeep._load.differences import Difference, Kind
from shardkeep._load.stored import Node
from shardkeep._records import Role
from shardkeep._tree import named, pytrees

_NUMBERS = bool | int | float | complex


def stands_for_number(leaf: Any, value: Any) -> bool:
    """Whether `value` is a Python number, and `leaf` is what `jax.eval_shape` makes of one."""
    if not (isinstance(value, _NUMBERS) and pytrees.is_abstract(leaf) and leaf.shape == ()):
        return False
    return bool(leaf.weak_type)


def from_array(place: str, leaf: Any, node: Node, data: NDArray[Any]) -> Any:
    """The value for `leaf`, from a stored array that holds one number or a long string."""
    try:
        return as_value(leaf, node.as_saved(data) if node.is_text else data.item())
    except Difference as difference:
        raise MismatchError(f"{place}: {difference.detail}") from None


def _kind_of(leaf: Any) -> str:
    leaf = named.to_plain(leaf)
    if isinstance(leaf, _NUMBERS):
        return "a number"
    plain = next((kind for kind in (str, bytes) if isinstance(leaf, kind)), type(leaf))
    return f"a {plain.__name__}"


def check_array(leaf: Any, node: Node) -> None:
    """Raises unless a stored array holds one value of the kind that `leaf` is."""
    if node.is_text:
        _check_kind(leaf, "" if node.role is Role.TEXT else b"")
    elif node.shape:
        stored = f"{node.dtype_name}{list(node.shape)}"
        raise Difference(Kind.TYPE, f"stored {stored}, wanted {_kind_of(leaf)}")
    else:
        _check_kind(leaf, 0)


def _check_kind(leaf: Any, value: Any) -> None:
    if _kind_of(leaf) != _kind_of(value):
        raise Difference(Kind.TYPE, f"stored {_kind_of(value)}, wanted {_kind_of(leaf)}")


def as_value(leaf: Any, value: Any) -> Any:
    """A stored number keeps its own type: turning 0.5 into `like`'s int would lose it."""
    # The members of one enum may have values of several kinds.
    if not isinstance(leaf, enum.Enum):
        _check_kind(leaf, value)
    try:
        return named.from_plain(leaf, value) if named.is_named(leaf) else value
    except ValueError as error:
        raise Difference(Kind.TYPE, str(error)) from None
