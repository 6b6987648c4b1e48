"""What is in memory now: the live arrays with their labels, and the allocator's own figures."""

import collections
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardkeep._devices import partition_specs
from shardkeep._display import tables
from shardkeep._display.tables import size, text
from shardkeep.inspect import _spread

_SMALL = 3 << 10
# By `id`, since arrays have no hash. The reference's callback removes the entry.
_labels: dict[int, tuple[str, Any]] = {}


def label_array(arr: Any, name: str) -> None:
    """Names a JAX array for `print_array_stats`. The label does not keep the array alive.

    Args:
        arr: The array. Anything but a live JAX array is passed over.
        name: Its label.
    """
    if not _spread.is_concrete(arr) or arr.is_deleted():
        return
    if _spread.is_key(arr):
        import jax

        arr = jax.random.key_data(arr)
    key = id(arr)
    # The callback may run at exit, after this module's globals are gone.
    forget = _labels.pop
    _labels[key] = str(name), weakref.ref(arr, lambda _: forget(key, None))


class _Live(NamedTuple):
    array: Any
    label: str
    per_device: int


def _live_arrays() -> list[_Live]:
    """The live arrays, largest first. A shard that JAX lists beside its array is left out."""
    import jax

    arrays = sorted(
        jax.live_arrays(), key=lambda a: (-a.sharding.num_devices, id(a) not in _labels)
    )
    found = []
    seen = set[Any]()
    for array in arrays:
        try:
            shards = array.addressable_shards if array.sharding.num_devices > 1 else ()
            parts = [shard.data for shard in shards]
            if not parts and array.is_fully_addressable:
                parts = [array]
            buffers = {(part.device, part.unsafe_buffer_pointer()) for part in parts}
        except RuntimeError:  # Another thread has donated it, or its computation failed.
            continue
        if not buffers <= seen or (parts and not array.size):
            seen |= buffers
            cuts = _spread.spread(array.sharding, array.ndim).cuts
            label = _labels.get(id(array), ("",))[0]
            per_device = partition_specs.nbytes(array.shape, array.dtype, cuts)
            found.append(_Live(array, label, per_device))
    return sorted(found, key=lambda live: (-live.per_device, -live.array.nbytes))


def print_array_stats(hide_small_arrays: bool = False) -> None:
    """Prints this process's live JAX arrays, each with the bytes that it takes on one device.

    Scalars are counted by dtype. An array with a label always has its own row.

    Args:
        hide_small_arrays: Sum up the arrays below 3 KiB in one row.
    """
    import jax
    from rich.table import Table

    everything = _live_arrays()
    rows = []
    small = []
    scalars = collections.defaultdict(list)
    for array, label, each in everything:
        if not label and not array.shape:
            scalars[str(array.dtype)].append(each)
        elif not label and hide_small_arrays and each < _SMALL:
            small.append(each)
        else:
            spread = _spread.spread(array.sharding, array.ndim)
            how = f"✔ ({size(array.nbytes)} total)" if spread.is_cut else ""
            how = "replicated" if spread.is_replicated else how
            rows.append([size(each), array.shape, array.dtype, how, label])
    if small:
        rows.append([size(sum(small)), "small arrays"])
    counted = [
        [size(sum(sizes)), f"{len(sizes)}\N{MULTIPLICATION SIGN}s", dtype]
        for dtype, sizes in sorted(scalars.items())
    ]
    total = [size(sum(live.per_device for live in everything))]

    headings = ["size", "shape", "dtype", "sharded", "label"]
    is_used = [True, True, True, jax.device_count() > 1, any(live.label for live in everything)]
    columns = [i for i, used in enumerate(is_used) if used]
    table = Table(title="allocated jax arrays")
    for i in columns:
        side: Any = "center" if headings[i] == "sharded" else "left"
        table.add_column(headings[i], justify=side, overflow="fold")
    for section in (rows, counted, [total]):
        for row in section:
            table.add_row(*(text(row[i]) for i in columns if i < len(row)))
        table.add_section()
    tables.show(table)


def pretty_memory_stats(device: Any = None, override: Mapping[str, int] | None = None) -> None:
    """Prints `device.memory_stats()`, or `override` in its place.

    The default device is this process's first. A CPU keeps no such figures, so for it the bytes of
    its live arrays are printed.

    Args:
        device: The device to ask.
        override: Figures to print, by the names that `memory_stats` uses.
    """
    import jax

    device = jax.local_devices()[0] if device is None else device
    if override is None and device.process_index != jax.process_index():
        tables.show(text(f"No memory stats for {device}: it is process {device.process_index}'s"))
        return
    if (stats := device.memory_stats() if override is None else override) is None:
        held = sum(x.per_device for x in _live_arrays() if device in x.array.sharding.device_set)
        tables.show(text(f"No memory stats for {device}. Live arrays take {size(held)} of it."))
        return
    rows = [
        tables.Row([name, size(value), str(value)])
        for name, value in stats.items()
        if name != "num_allocs"
    ]
    allocations = f": {stats['num_allocs']} allocs" if "num_allocs" in stats else ""
    title = f"Memory Stats of {device}{allocations}"
    tables.show(tables.Table(title, ["name", "size", "size (raw)"], rows))
