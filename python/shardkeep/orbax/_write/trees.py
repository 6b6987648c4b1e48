"""Takes the trees of a save apart as Orbax does, into the engine's terms."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from shardkeep import _arguments, _engine
from shardkeep._distributed.group import ProcessGroup
from shardkeep._errors import MismatchError, UnsupportedError, abridge
from shardkeep._records import Entry, NodeKind, OrbaxLeaf, OrbaxTree
from shardkeep._save.contents import Contents
from shardkeep._tree import dtypes, pytrees
from shardkeep._tree.hidden_arrays import HiddenArrays
from shardkeep._tree.pytrees import Branch, Flattened, KeyPath
from shardkeep.orbax import _foreign
from shardkeep.orbax._trees import flattening
from shardkeep.orbax._trees.leaf_args import SaveArgs
from shardkeep.orbax._write import shardings
from shardkeep.orbax._write.items import LeafOptions, TreeItem, metadata_json

_NUMPY = OrbaxLeaf(is_jax=False, is_number=False, sharding=None)
_NUMBER = OrbaxLeaf(is_jax=False, is_number=True, sharding=None)
_HOST_LOCAL = (
    "it is host local, so only one process's values could be stored. Make it a global array, as"
    " `utils.fully_replicated_host_local_array_to_global_array` does."
)


class Trees:
    """The trees of one save. Their arrays are numbered in one series."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self.leaves: list[OrbaxLeaf] = []
        # Each array by its name, which messages use. The number tells equal names apart.
        self._arrays: dict[str, Any] = {}
        self._refused: list[str] = []

    def add(self, name: str, item: TreeItem) -> OrbaxTree:
        self._item = item
        self._top = (name,) if name else ()
        self._entries = list[Entry]()
        flat = Flattened(item.tree, any_keys=True)
        for path, node in flat.nodes:
            self._add(path, node)
        for path, why in HiddenArrays(flat).refusals():
            self._refuse(path, why)
        del self._item
        _, kind, content = self._entries[0]
        if kind in pytrees.CONTAINERS and content == 0 and not item.allows_empty:
            self._refuse((), "it has no keys")
        return OrbaxTree(
            self._entries,
            is_zarr3=item.use_zarr3,
            compressed=bool(item.use_compression),
            file_bytes=item.data_file_size,
            has_array_metadata=item.has_array_metadata,
            metadata=metadata_json(item.custom_metadata),
        )

    def contents(self) -> Contents:
        """All arrays that were added. Raises, naming the leaves, if some cannot be stored."""
        if self._refused:
            raise UnsupportedError("\n  ".join(["cannot save the tree:", *abridge(self._refused)]))
        arrays, self._arrays = self._arrays, {}
        return Contents(arrays, self._group)

    def _add(self, path: KeyPath, node: Any) -> None:
        # Orbax stores every key as text.
        key = str(path[-1]) if path else None
        if type(node) is not Branch:
            self._entries.append(Entry(key, *self._store(path, node)))
        elif node.kind is NodeKind.PER_PROCESS:
            self._entries.append(Entry(key, *self._store(path, node.itself)))
        elif path and not node.keys and _is_stored_as_none(node.itself):
            self._entries.append(Entry(key, NodeKind.VALUE, None))
        else:
            kind = NodeKind.LIST if _is_sequence(node) else node.kind
            self._entries.append(Entry(key, kind, len(node.keys)))
            if kind is NodeKind.DICT:
                self._check_keys(path, node.keys)

    def _check_keys(self, path: KeyPath, keys: Sequence[Any]) -> None:
        texts = set(map(str, keys))
        if len(texts) < len(keys):
            self._refuse(path, "it has two keys that are the same as text")
        elif not all(map(pytrees.is_storable_key, texts)):
            self._refuse(path, "it has a key that is not Unicode")

    def _store(self, path: KeyPath, leaf: Any) -> tuple[NodeKind, Any]:
        if pytrees.is_jax_array(leaf):
            how = self._on_devices(path, leaf)
        elif isinstance(leaf, np.ndarray):
            how = _NUMPY
        elif leaf is None or (isinstance(leaf, str) and pytrees.is_storable_key(leaf)):
            return NodeKind.VALUE, leaf
        elif isinstance(leaf, int | float | complex | np.generic):
            leaf = np.asarray(leaf)
            how = _NUMBER
        else:
            self._refuse(path, f"Orbax's format cannot hold this {type(leaf).__name__}")
            return NodeKind.VALUE, None
        name = self._name(path)
        if self._item.leaf_options and (options := self._item.leaf_options(path)):
            how = _with_options(how, options, name, leaf)
        if most := self._item.data_file_size:
            how = how._replace(chunk_bytes=min(most, how.chunk_bytes or most))
        number = len(self.leaves)
        self._arrays[f"{name} ({number})" if name in self._arrays else name] = leaf
        self.leaves.append(how)
        return NodeKind.ARRAY, number

    def _on_devices(self, path: KeyPath, array: Any) -> OrbaxLeaf:
        # A tracer has no sharding. `Contents` refuses it.
        sharding = getattr(array, "sharding", None)
        if self._group.size > 1 and sharding is not None and sharding.is_fully_addressable:
            self._refuse(path, _HOST_LOCAL)
        return OrbaxLeaf(is_jax=True, is_number=False, sharding=shardings.format_sharding(sharding))

    def _name(self, path: KeyPath) -> str:
        name = "/".join(map(str, (*self._top, *path))) or "(the whole tree)"
        return name if name.isascii() else name.encode(errors="replace").decode()

    def _refuse(self, path: KeyPath, why: str) -> None:
        self._refused.append(f"{_engine.printable(self._name(path))}: {why}")


def leaf_options(tree: Any, save_args: Any) -> Callable[[Any], LeafOptions | None]:
    """What a tree of `SaveArgs`, ours or Orbax's, says of the leaf at each path."""
    paths, _, structure = flattening.flatten(tree)
    options = {
        flattening.as_text(path): LeafOptions(
            args.dtype, args.chunk_byte_size, tuple(args.shard_axes)
        )
        for path, given in zip(paths, structure.flatten_up_to(save_args), strict=True)
        if isinstance(args := _foreign.converted(given, SaveArgs), SaveArgs)
    }
    return lambda path: options.get(flattening.as_text(path))


def _is_sequence(branch: Branch) -> bool:
    """Whether this is a registered class whose children have only positions."""
    if branch.structure is None or not branch.keys:
        return False
    if list(branch.keys) != list(range(len(branch.keys))):
        return False
    pairs = jax.tree.leaves_with_path(branch.itself, is_leaf=lambda node: node is not branch.itself)
    first_key = pairs[0][0][0]
    return isinstance(first_key, jax.tree_util.SequenceKey | jax.tree_util.FlattenedIndexKey)


def _is_stored_as_none(empty: Any) -> bool:
    """Orbax has a type for an empty mapping, list or tuple, and none for other empty containers."""
    return hasattr(empty, "_fields") or not isinstance(empty, Mapping | list | tuple)


def _with_options(how: OrbaxLeaf, options: LeafOptions, name: str, array: Any) -> OrbaxLeaf:
    name = _engine.printable(name)
    dtype = None
    most = options.chunk_byte_size
    # The data of PRNG keys is never cast.
    if options.dtype is not None and dtypes.is_storable(array.dtype):
        if not dtypes.is_storable(wanted := np.dtype(options.dtype)):
            raise UnsupportedError(f"{name} cannot be stored as {wanted}")
        dtype = dtypes.name_of(wanted)
    if most is not None:
        most = _arguments.whole(f"the chunk_byte_size of {name}", most, 1)
    if not all(-array.ndim <= axis < array.ndim for axis in options.shard_axes):
        raise MismatchError(f"{name} has {array.ndim} axes, and shard_axes={options.shard_axes}")
    axes = [axis % array.ndim for axis in options.shard_axes]
    return how._replace(dtype=dtype, chunk_bytes=most, first_axes=axes)
