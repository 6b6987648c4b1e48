"""Reads stored leaves through the loader, each as its `RestoreArgs` ask."""

import functools
import time
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from shardkeep import _engine, _jax_private
from shardkeep._display import activity
from shardkeep._errors import MismatchError, with_advice
from shardkeep._load import resizing, scales, target_sharding
from shardkeep._load.reader import Reader
from shardkeep._load.stored import Node
from shardkeep._load.wanted import UnshardableError, Wanted, released_on_failure, result_of
from shardkeep._records import Casting, KeyRole, UnreadableRole
from shardkeep._tree import dtypes, pytrees
from shardkeep.orbax._trees.leaf_args import PLACEHOLDER, ArrayRestoreArgs, RestoreArgs, is_key
from shardkeep.orbax._trees.orbax_tree import OrbaxTree, inline_value, stored_name
from shardkeep.orbax._trees.shardings import ShardingMetadata

AS_SAVED = RestoreArgs()
_NUMBERS = (int, float, np.number)
# The engine's advice on a cast names options of `sk.load`, which Orbax's API lacks.
_CAST_HINTS = {"UnsafeCast", "AskToRound"}
_CAST_ADVICE = (
    "Restore it in the stored dtype. For 64 bits, set jax_enable_x64 or ask for a NumPy array."
)


def read(
    stored: OrbaxTree, requests: Iterable[tuple[Node, RestoreArgs]], memory_limit: int | None
) -> list[Any]:
    """The value for each request, as one restore that is logged."""
    began = time.perf_counter()
    values, nbytes = read_part(stored, requests, memory_limit)
    seconds = time.perf_counter() - began
    activity.record("restore", stored.place, nbytes, seconds=seconds, stall=seconds)
    return values


def read_part(
    stored: OrbaxTree, requests: Iterable[tuple[Node, RestoreArgs]], memory_limit: int | None
) -> tuple[list[Any], int]:
    """The value for each request, and the bytes read. All are checked before any array is read."""
    planned = []
    for leaf, args in requests:
        try:
            planned.append(_plan(stored, leaf, args))
        except MismatchError as error:
            if str(error).startswith(stored.place):
                raise
            cause = with_advice(error, _CAST_HINTS, _CAST_ADVICE)
            raise MismatchError(f"{stored.place}: {pytrees.name(leaf.path)}: {cause}") from None
    wanted = [plan for plan in planned if type(plan) is Wanted]
    source = scales.checked(stored.source, wanted, asked=planned)
    with released_on_failure(wanted):
        try:
            Reader(source, memory_limit, _engine.Monitor()).read(wanted)
        except MismatchError as error:
            raise with_advice(error, _CAST_HINTS, _CAST_ADVICE) from None
    return list(map(result_of, planned)), sum(array.nbytes for array in wanted)


def _plan(stored: OrbaxTree, leaf: Node, args: RestoreArgs) -> Any:
    """The leaf's value if that is at hand, and otherwise the array to read for it."""
    asked = args.restore_type
    if not leaf.has_data:
        return inline_value(leaf)
    if asked is type(PLACEHOLDER):
        return PLACEHOLDER
    if leaf.is_text:
        if asked not in (None, str, bytes, "string"):
            raise MismatchError(f"a string cannot be restored as {asked}")
        if not leaf.is_array:
            return inline_value(leaf)
        return Wanted(leaf, on_host=leaf.as_saved)
    asked = _saved_type(stored, leaf) if asked is None else _NAMED_TYPES.get(asked, asked)
    if not isinstance(asked, type):
        raise MismatchError(f"restore_type must be a class, not {asked!r}")
    if issubclass(asked, np.ndarray):
        return _on_host(leaf, args, _unchanged)
    if issubclass(asked, _NUMBERS) or asked is complex:
        if leaf.shape:
            raise MismatchError(f"an array of shape {leaf.shape} cannot be restored as a number")
        convert = args.restore_type if isinstance(args.restore_type, type) else _unchanged
        return _on_host(leaf, args, functools.partial(_as_number, stored, leaf, convert))
    if asked is jax.Array or issubclass(asked, jax.Array):
        return _on_devices(stored, leaf, args)
    raise MismatchError(f"numbers cannot be restored as {asked.__name__}")


# Orbax's own names for the types, which `restore_type` may have too.
_NAMED_TYPES = {"jax.Array": jax.Array, "np.ndarray": np.ndarray, "scalar": float}


def _unchanged(value: Any) -> Any:
    return value


def _as_number(stored: OrbaxTree, leaf: Node, convert: Any, data: NDArray[Any]) -> Any:
    """As with arrays, a float may be rounded to another float, and nothing else may change."""
    value = data.item()
    try:
        number = convert(value)
    except (OverflowError, TypeError, ValueError):
        number = None
    is_rounded = isinstance(value, float) and isinstance(number, float | np.floating)
    if number is value or is_rounded or number == value:
        return number
    raise MismatchError(
        f"{stored.place}: {pytrees.name(leaf.path)} is {value!r}, which the target's"
        f" {convert.__name__} cannot hold. Give the target a {type(value).__name__} there."
    )


def _saved_type(stored: OrbaxTree, leaf: Node) -> type:
    if not leaf.is_numeric_array:
        return float
    was_on_devices = isinstance(leaf.role, KeyRole) or stored.shardings.metadata(stored_name(leaf))
    return jax.Array if was_on_devices else np.ndarray


def _dtype(leaf: Node, args: RestoreArgs) -> dtypes.DType:
    if isinstance(leaf.role, UnreadableRole):
        raise leaf.role.error(leaf.role.reason)
    if args.dtype is None or is_key(args.dtype):
        return leaf.dtype
    dtype: dtypes.DType = np.dtype(args.dtype)
    if not dtypes.is_storable(dtype):
        raise MismatchError(f"numbers cannot be restored in the dtype {dtype}")
    return dtype


def _on_host(leaf: Node, args: RestoreArgs, finish: Any) -> Any:
    wanted = Wanted(leaf, dtype=_dtype(leaf, args), on_host=finish)
    return wanted if leaf.is_array else finish(wanted.origin)


def _on_devices(stored: OrbaxTree, leaf: Node, args: RestoreArgs) -> Wanted:
    dtype = _dtype(leaf, args)
    casting = Casting.CHECKED
    if dtype.itemsize >= 8 and (narrow := np.dtype(jax.dtypes.canonicalize_dtype(dtype))) != dtype:
        # Without x64, JAX narrows what Orbax hands it. Nobody has asked for that.
        dtype = narrow
        casting = Casting.EXACT
    shape = _shape(leaf, args)
    sharding, layout = _array_format(stored, leaf, args)
    try:
        return Wanted(
            leaf, shape=shape, dtype=dtype, casting=casting, sharding=sharding, layout=layout
        )
    except UnshardableError as error:
        spec = getattr(sharding, "spec", sharding)
        raise MismatchError(f"the shape {shape} cannot be sharded by {spec}") from error


def _shape(leaf: Node, args: RestoreArgs) -> tuple[int, ...]:
    if not isinstance(args, ArrayRestoreArgs) or args.global_shape is None:
        return leaf.shape
    shape = tuple(args.global_shape)
    if is_key(args.dtype):
        shape += _jax_private.key_implementation(args.dtype)[2]
    difference = f"stored with the shape {leaf.shape}, and wanted with {shape}"
    if len(shape) != len(leaf.shape):
        raise MismatchError(difference)
    if shape != leaf.shape and args.strict:
        advice = "Pass strict=False to pad or crop it."
        if resizing.pads_and_crops(leaf.shape, shape):
            advice = "It may need a transpose or a reshape: restore it in the stored shape."
        raise MismatchError(f"{difference}. {advice}")
    return shape


def _array_format(stored: OrbaxTree, leaf: Node, args: RestoreArgs) -> target_sharding.ArrayFormat:
    given = None
    if isinstance(args, ArrayRestoreArgs):
        has_mesh = args.mesh is not None and args.mesh_axes is not None
        given = jax.NamedSharding(args.mesh, args.mesh_axes) if has_mesh else args.sharding
    if given is None:
        saved = stored.shardings.on_devices(stored_name(leaf))
        if saved is None and stored.is_orbax:
            raise MismatchError("it was saved without a sharding: give one in ArrayRestoreArgs")
        return target_sharding.ArrayFormat(saved)
    if isinstance(given, ShardingMetadata):
        return target_sharding.ArrayFormat(given.to_jax_sharding())
    if not isinstance(getattr(given, "sharding", given), jax.sharding.Sharding):
        raise MismatchError(f"sharding must be a jax.sharding.Sharding, not {given!r}")
    return target_sharding.given(given, mesh=None)
