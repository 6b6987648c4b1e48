"""`tree_info`: every array of a tree, and the memory that the tree takes on each device."""

import collections
import dataclasses
from typing import Any

from shardkeep import _engine
from shardkeep._devices import partition_specs
from shardkeep._devices.platforms import is_in_host_memory
from shardkeep._display import tables
from shardkeep._display.tables import size
from shardkeep._tree import pytrees
from shardkeep.inspect import _spread

_BAR = 24
# Groups of equally loaded devices beyond so many are summed up in one line.
_MOST_GROUPS = 16


@dataclasses.dataclass(frozen=True)
class LeafView:
    """One array of a tree.

    Attributes:
        name: The leaf's keys, joined by `/`.
        shape: The shape of the whole array.
        dtype: Its dtype.
        sharding: Its sharding, or None if its devices are not known.
        where: Its place in words, such as "replicated" or "host".
        nbytes: The size of the whole array.
        bytes_per_device: The size of one shard.
    """

    name: str
    shape: tuple[int, ...]
    dtype: Any
    sharding: Any
    where: str
    nbytes: int
    bytes_per_device: int


@dataclasses.dataclass(frozen=True, repr=False)
class TreeInfo(tables.Report):
    """A tree's arrays. It prints as a table.

    Attributes:
        leaves: Each array, in the order of the tree.
        nbytes: The size of all arrays. Here and below, one that is in the tree twice counts once.
        device_bytes: The bytes on each device, by its id or by its position in an abstract mesh.
        host_bytes: The bytes in NumPy arrays, and in this process's shards in host memory.
    """

    leaves: list[LeafView]
    nbytes: int
    device_bytes: dict[int, int]
    host_bytes: int
    _platform: str

    def __repr__(self) -> str:
        return f"<TreeInfo: {self._summary()}>"

    def _summary(self) -> str:
        return f"{size(self.nbytes)} in {tables.count(len(self.leaves), 'array')}"

    def _table(self) -> tables.Table:
        rows = []
        for leaf in self.leaves:
            each = size(leaf.bytes_per_device) if leaf.bytes_per_device else ""
            form = [str(leaf.shape), str(leaf.dtype)]
            rows.append(tables.Row([leaf.name, *form, leaf.where, size(leaf.nbytes), each]))
        columns = ["leaf", "shape", "dtype", "sharding", "size", "per device"]
        return tables.Table(self._summary(), columns, tables.fold(rows), self._bars())

    def _bars(self) -> list[str]:
        by_load = collections.defaultdict(list)
        for device, load in self.device_bytes.items():
            by_load[load].append(device)
        groups = sorted(by_load.items(), reverse=True)
        bars = [
            (f"{self._platform} {_spread.shorten(ids)}", load, " each" if len(ids) > 1 else "")
            for load, ids in groups[:_MOST_GROUPS]
        ]
        if rest := groups[_MOST_GROUPS:]:
            bars.append(("the others", rest[0][0], " at most"))
        if self.host_bytes:
            bars.append(("host", self.host_bytes, ""))
        width = max((len(label) for label, _, _ in bars), default=0)
        most = max([1, *(load for _, load, _ in bars)])
        return [
            f"{label:<{width}} {'━' * -(-_BAR * load // most):<{_BAR}} {size(load):>10}{suffix}"
            for label, load, suffix in bars
        ]


def tree_info(tree: Any, *, show: bool = True) -> TreeInfo:
    """Prints and returns a tree's arrays, with the memory on each device, remote ones included.

    The arrays may be of NumPy, abstract or traced. Other leaves are passed over.

    Args:
        tree: Any pytree.
        show: Whether to print.

    Returns:
        The arrays, and their bytes on each device.

    Example:
        ```python
        fullest = max(tree_info(state, show=False).device_bytes.values())
        ```
    """
    leaves = []
    seen = set()
    nbytes = host_bytes = 0
    loads: collections.Counter[_spread.Spread] = collections.Counter()
    for path, leaf in pytrees.Flattened(tree).nodes:
        if not pytrees.is_array(leaf):
            continue
        shape = tuple(leaf.shape)
        sharding = _spread.known_sharding(leaf)
        spread = None if sharding is None else _spread.spread(sharding, len(shape))
        whole = partition_specs.nbytes(shape, leaf.dtype)
        is_live = _spread.is_concrete(leaf)
        each = 0
        on_host = whole if _spread.is_numpy(leaf) else 0
        if spread is None:
            where = "host" if _spread.is_numpy(leaf) else "unknown"
        elif is_live and leaf.is_deleted():
            where = "deleted"
        else:
            where = _where(sharding, spread)
            each = partition_specs.nbytes(shape, leaf.dtype, spread.cuts)
            if is_in_host_memory(sharding):
                where += f" in {sharding.memory_kind}"
                if spread.platform != "device":
                    on_host = each * len(sharding.addressable_devices)
                each = 0
        name = _engine.leaf_name(path)
        leaves.append(LeafView(name, shape, leaf.dtype, sharding, where, whole, each))
        # One abstract array may well stand for many real ones.
        if id(leaf) not in seen or not (is_live or _spread.is_numpy(leaf)):
            seen.add(id(leaf))
            nbytes += whole
            host_bytes += on_host
            if spread is not None and each:
                loads[spread] += each

    platforms = {spread.platform for spread in loads}
    device_bytes: collections.Counter[int] = collections.Counter()
    for spread, load in loads.items():
        # Beside an accelerator, a CPU device is the host. Its ids would clash with the others'.
        if spread.platform == "CPU" and platforms - {"CPU", "device"}:
            host_bytes += load * sum(map(len, spread.ids))
        else:
            device_bytes.update({device: load for ids in spread.ids for device in ids})
    platform = min(platforms or {"device"}, key=lambda name: (name == "CPU", name))
    info = TreeInfo(leaves, nbytes, dict(sorted(device_bytes.items())), host_bytes, platform)
    if show:
        info._show()
    return info


def _where(sharding: Any, spread: _spread.Spread) -> str:
    if spread.is_replicated:
        return "replicated"
    if not spread.is_cut:
        return f"{spread.platform} {spread.ids[0][0]}"
    if hasattr(sharding, "spec"):
        return partition_specs.format_spec(sharding.spec)
    return f"cut {spread.cuts}"
