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
from shardkeep._load.wanted import Wanted, released_on_failure
from shardkeep._records import Casting, KeyRole, Role
from shardkeep._tree import dtypes, pytrees
from shardkeep._tree.leaves import from_data
from shardkeep.orbax._trees.leaf_args import PLACEHOLDER, ArrayRestoreArgs, RestoreArgs, is_key
from shardkeep.orbax._trees.orbax_tree import Kind, Leaf, StoredTree
from shardkeep.orbax._trees.shardings import ShardingMetadata

AS_SAVED = RestoreArgs()
_NUMBERS = (int, float, np.number)
# The engine's advice on a cast names options of `sk.load`, which Orbax's API lacks.
_CAST_HINTS = {"UnsafeCast", "AskToRound"}
_CAST_ADVICE = (
    "Restore it in the stored dtype. For 64 bits, set jax_enable_x64 or ask for a NumPy array."
)


def read(
    stored: StoredTree, requests: Iterable[tuple[Leaf, RestoreArgs]], memory_limit: int | None
) -> list[Any]:
    """The value for each request. All are checked before any array is read."""
    began, planned = time.perf_counter(), []
    for leaf, args in requests:
        try:
            planned.append(_plan(stored, leaf, args))
        except MismatchError as error:
            place = stored.source.place
            raise MismatchError(f"{place}: {pytrees.name(leaf.keys)}: {error}") from None
    wanted = [plan for plan in planned if type(plan) is Wanted]
    source = scales.checked(stored.source, wanted, asked=planned)
    with released_on_failure(wanted):
        try:
            Reader(source, memory_limit, _engine.Monitor()).read(wanted)
        except MismatchError as error:
            raise with_advice(error, _CAST_HINTS, _CAST_ADVICE) from None
    seconds, nbytes = time.perf_counter() - began, sum(array.nbytes for array in wanted)
    activity.record("restore", stored.source.place, nbytes, seconds=seconds, stall=seconds)
    return [plan.result if type(plan) is Wanted else plan for plan in planned]


def _plan(stored: StoredTree, leaf: Leaf, args: RestoreArgs) -> Any:
    """The leaf's value if that is at hand, and otherwise the array to read for it."""
    asked = args.restore_type
    if not leaf.has_data:
        return leaf.value
    if asked is type(PLACEHOLDER):
        return PLACEHOLDER
    if leaf.kind is Kind.TEXT:
        if asked not in (None, str, bytes, "string"):
            raise MismatchError(f"a string cannot be restored as {asked}")
        if leaf.array is None:
            return leaf.value
        role = Role.TEXT if leaf.role is Role.TEXT else Role.BYTES
        return _on_host(leaf, AS_SAVED, functools.partial(from_data, role=role))
    asked = _saved_type(stored, leaf) if asked is None else _NAMED_TYPES.get(asked, asked)
    if asked is jax.Array:
        return _on_devices(stored, leaf, args)
    if not isinstance(asked, type):
        raise MismatchError(f"restore_type must be a class, not {asked!r}")
    if issubclass(asked, np.ndarray):
        return _on_host(leaf, args, _unchanged)
    if issubclass(asked, _NUMBERS) or asked is complex:
        if leaf.shape:
            raise MismatchError(f"an array of shape {leaf.shape} cannot be restored as a number")
        convert = args.restore_type if isinstance(args.restore_type, type) else _unchanged
        return _on_host(leaf, args, functools.partial(_as_number, stored, leaf, convert))
    if issubclass(asked, jax.Array):
        return _on_devices(stored, leaf, args)
    raise MismatchError(f"numbers cannot be restored as {asked.__name__}")


# Orbax's own names for the types, which `restore_type` may have too.
_NAMED_TYPES = {"jax.Array": jax.Array, "np.ndarray": np.ndarray, "scalar": float}


def _unchanged(value: Any) -> Any:
    return value


def _as_number(stored: StoredTree, leaf: Leaf, convert: Any, data: NDArray[Any]) -> Any:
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
        f"{stored.source.place}: {pytrees.name(leaf.keys)} is {value!r}, which the target's"
        f" {convert.__name__} cannot hold. Give the target a {type(value).__name__} there."
    )


def _saved_type(stored: StoredTree, leaf: Leaf) -> type:
    if leaf.kind is Kind.NUMBER:
        return float
    was_on_devices = isinstance(leaf.role, KeyRole) or stored.shardings.metadata(leaf.name)
    return jax.Array if was_on_devices else np.ndarray


def _dtype(leaf: Leaf, args: RestoreArgs) -> dtypes.DType:
    own = leaf.dtype
    if args.dtype is None or is_key(args.dtype):
        return own
    dtype: dtypes.DType = np.dtype(args.dtype)
    if not dtypes.is_storable(dtype):
        raise MismatchError(f"numbers cannot be restored in the dtype {dtype}")
    return dtype


def _origin(leaf: Leaf, dtype: dtypes.DType, casting: Casting) -> int | NDArray[Any]:
    """The number of the stored array, or else the stored number as an array."""
    if leaf.array is not None:
        return leaf.array
    number = np.asarray(leaf.value)
    if number.dtype == dtype:
        return number
    if number.dtype == object:
        raise MismatchError(f"an integer of {leaf.value.bit_length()} bits does not fit {dtype}")
    try:
        cast = _engine.cast(number.tobytes(), number.dtype.name, dtypes.name_of(dtype), casting)
    except MismatchError as error:
        raise with_advice(error, _CAST_HINTS, _CAST_ADVICE) from None
    return np.frombuffer(cast, dtype).reshape(()).copy()


def _on_host(leaf: Leaf, args: RestoreArgs, finish: Any) -> Any:
    dtype = _dtype(leaf, args)
    if isinstance(origin := _origin(leaf, dtype, Casting.CHECKED), np.ndarray):
        return finish(origin)
    wanted = Wanted(origin, leaf.shape, dtype, Casting.CHECKED, on_host=finish)
    wanted.locate()
    return wanted


def _on_devices(stored: StoredTree, leaf: Leaf, args: RestoreArgs) -> Wanted:
    dtype = _dtype(leaf, args)
    casting = Casting.CHECKED
    if dtype.itemsize >= 8 and (narrow := np.dtype(jax.dtypes.canonicalize_dtype(dtype))) != dtype:
        # Without x64, JAX narrows what Orbax hands it. Nobody has asked for that.
        dtype = narrow
        casting = Casting.EXACT
    wanted = Wanted(_origin(leaf, dtype, casting), _shape(leaf, args), dtype, casting)
    wanted.sharding, wanted.layout = _destination(stored, leaf, args)
    if isinstance(leaf.role, KeyRole):
        wanted.key_implementation = leaf.role.implementation
    wanted.is_weak = leaf.role is Role.WEAK and dtype == leaf.dtype
    try:
        wanted.locate()
    except (ValueError, IndexError, AssertionError) as error:
        spec = getattr(wanted.sharding, "spec", wanted.sharding)
        raise MismatchError(f"the shape {wanted.shape} cannot be sharded by {spec}") from error
    return wanted


def _shape(leaf: Leaf, args: RestoreArgs) -> tuple[int, ...]:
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


def _destination(stored: StoredTree, leaf: Leaf, args: RestoreArgs) -> target_sharding.Destination:
    given = None
    if isinstance(args, ArrayRestoreArgs):
        has_mesh = args.mesh is not None and args.mesh_axes is not None
        given = jax.NamedSharding(args.mesh, args.mesh_axes) if has_mesh else args.sharding
    if given is None:
        saved = stored.shardings.on_devices(leaf.name)
        if saved is None and stored.is_orbax:
            raise MismatchError("it was saved without a sharding: give one in ArrayRestoreArgs")
        return target_sharding.Destination(saved)
    if isinstance(given, ShardingMetadata):
        return target_sharding.Destination(given.to_jax_sharding())
    if not isinstance(getattr(given, "sharding", given), jax.sharding.Sharding):
        raise MismatchError(f"sharding must be a jax.sharding.Sharding, not {given!r}")
    return target_sharding.given(given, mesh=None)
