"""Fits a stored number or string to a leaf of `like`."""

import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep import _engine
from shardkeep._errors import MismatchError
from shardkeep._load.differences import Difference, Kind
from shardkeep._records import Casting, KeyRole, Role
from shardkeep._tree import dtypes, named, pytrees
from shardkeep._tree.leaves import from_data

_NUMBERS = bool | int | float | complex
_KEEP_NUMBER = (
    "To keep it, put a Python number in `like`. To round a float, pass dtype=, which applies to all"
    " floating-point arrays."
)


def stands_for_number(leaf: Any, value: Any) -> bool:
    """Whether `value` is a Python number, and `leaf` is what `jax.eval_shape` makes of one."""
    if not (isinstance(value, _NUMBERS) and pytrees.is_abstract(leaf) and leaf.shape == ()):
        return False
    return bool(leaf.weak_type)


def from_array(place: str, leaf: Any, role: Role | KeyRole, data: NDArray[Any]) -> Any:
    """The value for `leaf`, from a stored array that holds one number or a long string."""
    is_string = role in (Role.TEXT, Role.BYTES)
    try:
        return as_value(leaf, from_data(data, role) if is_string else data.item())
    except Difference as difference:
        raise MismatchError(f"{place}: {difference.detail}") from None


def kind_of(leaf: Any) -> str:
    leaf = named.to_plain(leaf)
    if isinstance(leaf, _NUMBERS):
        return "a number"
    plain = next((kind for kind in (str, bytes) if isinstance(leaf, kind)), type(leaf))
    return f"a {plain.__name__}"


def check_kind(leaf: Any, value: Any) -> None:
    if kind_of(leaf) != kind_of(value):
        raise Difference(Kind.TYPE, f"stored {kind_of(value)}, wanted {kind_of(leaf)}")


def as_value(leaf: Any, value: Any) -> Any:
    """A stored number keeps its own type: turning 0.5 into `like`'s int would lose it."""
    # The members of one enum may have values of several kinds.
    if not isinstance(leaf, enum.Enum):
        check_kind(leaf, value)
    try:
        return named.from_plain(leaf, value) if named.is_named(leaf) else value
    except ValueError as error:
        raise Difference(Kind.TYPE, str(error)) from None


def cast(number: Any, dtype: dtypes.DType, casting: Casting) -> NDArray[Any]:
    source = np.asarray(number)
    try:
        if source.dtype == object:
            raise MismatchError(f"an integer of {number.bit_length()} bits does not fit {dtype}")
        data = _engine.cast(source.tobytes(), source.dtype.name, dtypes.name_of(dtype), casting)
    except MismatchError as error:
        raise Difference(Kind.UNCASTABLE, f"{error}. {_KEEP_NUMBER}") from None
    return np.frombuffer(data, dtype).reshape(())
