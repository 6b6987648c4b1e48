"""The panel that sums up one array."""

import functools
import reprlib
from collections.abc import Iterator, Sized
from typing import Any

from shardkeep import _jax_versions
from shardkeep._devices import partition_specs
from shardkeep._display import tables
from shardkeep._display.tables import text
from shardkeep._tree import pytrees
from shardkeep.inspect import _spread
from shardkeep.inspect._memory import label_array


def sharding_info(arr: Any, name: str | None = None) -> None:
    """Prints an array's shape, dtype, size and sharding, and labels it with `name`.

    Under `jit` it prints when the function is compiled, with the sharding that the compiler chose.

    Args:
        arr: An array: of JAX or NumPy, traced or abstract. Any other value is summed up briefly.
        name: The panel's title, and the array's label in `print_array_stats`.
    """
    if not pytrees.is_array(arr):
        _show(_of_other(arr), name)
        return
    if name is not None:
        label_array(arr, name)
    facts = list(_facts(arr))
    if axes := _spread.manual_axes(arr):
        facts.append(text(f"one block of a shard_map over {', '.join(map(repr, axes))}", "dim"))
    _spread.when_known(arr, functools.partial(_report, name, len(arr.shape), arr.dtype, facts))


def simple_array_info(arr: Any, name: str | None = None) -> None:
    """As `sharding_info`, but it prints at once, and adds nothing to a traced computation.

    Args:
        arr: As for `sharding_info`.
        name: The panel's title.
    """
    if not pytrees.is_array(arr):
        _show(_of_other(arr), name)
        return
    sharding = _spread.known_sharding(arr)
    _report(name, len(arr.shape), arr.dtype, list(_facts(arr)), tuple(arr.shape), sharding)


def _of_other(value: Any) -> list[Any]:
    """The lines for a value that is not an array."""
    if value is None:
        return [text(None)]
    if isinstance(value, Sized) and not isinstance(value, str | bytes):
        detail = f"len: {len(value)}"
    else:
        detail = f"value: {value if isinstance(value, str | float) else reprlib.repr(value)}"
    return [text(f"type: {type(value).__name__}"), text(detail)]


def _facts(array: Any) -> Iterator[Any]:
    """The lines that need no sharding. They are made early, so no tracer outlives its trace."""
    is_live = _spread.is_concrete(array)
    is_deleted = is_live and array.is_deleted()
    if not array.shape and _spread.is_numpy(array):
        yield text(f"value: {array}")
    elif not array.shape and is_live and not is_deleted and not _spread.is_key(array):
        yield from (text(f"value: {shard.data}") for shard in array.addressable_shards[:1])
    if _spread.is_numpy(array):
        yield text("numpy array", "bold")
    elif _spread.is_tracer(array):
        yield text("called in jit", "dim")
    elif not is_live:
        yield text(type(array).__name__, "dim")
    elif not array.sharding.is_fully_addressable:
        yield text("!is_fully_addressable")
    if is_deleted:
        yield text("deleted or donated", "red")
    if getattr(array, "weak_type", False):
        yield text("weakly-typed")


def _report(
    name: str | None, rank: int, dtype: Any, facts: list[Any], shape: tuple[int, ...], sharding: Any
) -> None:
    spread = None if sharding is None else _spread.spread(sharding, len(shape))
    dimensions = [
        text(length, "bold green" if spread and spread.cuts[axis] > 1 else "bold magenta")
        for axis, length in enumerate(shape)
    ]
    values = [fact for fact in facts if fact.plain.startswith("value: ")]
    lines = [
        text("shape: (") + text(", ").join(dimensions) + (",)" if len(shape) == 1 else ")"),
        text(f"dtype: {dtype}"),
        *values,
        text(f"size: {tables.size(partition_specs.nbytes(shape, dtype))}"),
        *facts[len(values) :],
        *(text(f"axis {axis} is a batch of vmap", "dim") for axis in range(len(shape) - rank)),
    ]
    if spread is not None:
        lines += _of_sharding(shape, sharding, spread)
    _show(lines, name)


def _of_sharding(shape: tuple[int, ...], sharding: Any, spread: _spread.Spread) -> Iterator[Any]:
    import jax

    if isinstance(sharding, jax.NamedSharding):
        yield text(f"NamedSharding: {partition_specs.format_spec(sharding.spec)}")
    elif sharding.num_devices > 1:
        yield text(type(sharding).__name__)
    elif jax.device_count() > 1:
        if (device := next(iter(sharding.device_set))) != jax.local_devices()[0]:
            yield text(f"device: {device}", "dim")
        yield text("not sharded", "red")
    if (memory_kind := _jax_versions.memory_kind(sharding)) not in (None, "device"):
        yield text(f"memory_kind: {memory_kind}")
    first = f"{spread.platform} {spread.ids[0][0]}"
    for axis, (length, parts) in enumerate(zip(shape, spread.cuts, strict=True)):
        if parts > 1:
            lead = f"axis {axis} is sharded: "
            yield text(f"{lead}{first} contains {_spread.span(length, parts, 0)} (1/{parts})")
            yield text(f"{' ' * len(lead)}Total size: {length}")


def _show(lines: list[Any], name: str | None) -> None:
    from rich.console import Group
    from rich.panel import Panel

    title = None if name is None else text(name, "bold")
    tables.show(Panel(Group(*lines), title=title, expand=False))
