"""The built-in handlers: for trees, for JSON and for single arrays."""

import json
import numbers
from typing import Any

import jax
import numpy as np

from shardkeep._errors import MismatchError
from shardkeep._tree import pytrees
from shardkeep._tree.hidden_arrays import HiddenArrays
from shardkeep.orbax._errors import UnsupportedValueError
from shardkeep.orbax._handlers import json_items
from shardkeep.orbax._handlers.arguments import (
    ArrayRestore,
    ArraySave,
    JsonRestore,
    JsonSave,
    PyTreeRestore,
    PyTreeSave,
    StandardRestore,
    StandardSave,
)
from shardkeep.orbax._options import MultiprocessingOptions, check_layout
from shardkeep.orbax._registry import Purpose, register_with_handler
from shardkeep.orbax._saving import BuiltinHandler
from shardkeep.orbax._trees import describing, flattening, orbax_tree, restoring
from shardkeep.orbax._trees.descriptions import TreeMetadata
from shardkeep.orbax._trees.orbax_tree import Subtree, TreeLocation
from shardkeep.orbax._uncovered import refuse
from shardkeep.orbax._write.items import FilesItem, TreeItem
from shardkeep.orbax._write.trees import leaf_options

# Orbax's default for the gigabytes in flight. The engine's own is far below it.
_AMPLE_GB = 96


def _limit(gigabytes: float | str | None) -> int | None:
    if gigabytes is None or isinstance(gigabytes, str) or gigabytes >= _AMPLE_GB:
        return None
    if gigabytes <= 0:
        raise MismatchError(f"a limit in gigabytes must be positive, not {gigabytes}")
    return max(1, round(gigabytes * 1e9))


def _tree_item(tree: Any, save_args: Any, handler: str, **fields: Any) -> TreeItem:
    if flattening.is_terminal(tree) and flattening.is_empty(tree):
        raise UnsupportedValueError("the item is empty, so there is nothing to save")
    _check_containers(tree)
    options = None if save_args is None else leaf_options(tree, save_args)
    return TreeItem(tree, handler, options, allows_empty=True, **fields)


def _check_containers(tree: Any) -> None:
    """Refuses containers that JAX takes for leaves, since no target could restore them."""
    if all(map(pytrees.is_ordinary, flattening.leaves(tree))):
        return
    for keys, leaf in zip(*flattening.flatten(tree, None)[:2], strict=True):
        if pytrees.open_node(leaf) is not None:
            raise UnsupportedValueError(
                f"{pytrees.name(keys)} is a {type(leaf).__name__}, which is not registered as a"
                " pytree. Register it with jax.tree_util, or use `sk.save`."
            )


def _check_plain_metadata(options: Any) -> None:
    if getattr(options, "support_rich_types", False):
        refuse("`support_rich_types`", "Restore with a target, which gives the containers' types.")


class PyTreeCheckpointHandler(BuiltinHandler):
    """Saves and restores a tree of arrays, numbers and strings.

    Arrays always go into OCDBT, with checksums, and a restore reads any of Orbax's layouts.
    The options that only tune Orbax's transfers have no effect.

    Args:
        aggregate_filename: Is refused, unless it is the default.
        restore_concurrent_gb: Bounds the working memory of a restore.
        save_device_host_concurrent_gb: Bounds the working memory of a save.
        use_ocdbt: If False, a save is refused.
        use_zarr3: If False, arrays are zarr 2, which needs compression. The default is zarr 3.
        use_compression: If False, arrays are stored raw.
        multiprocessing_options: The processes that call `save` directly, if any do.
        type_handler_registry: Is refused, as is `handler_impl`.
        pytree_metadata_options: Is refused if it asks for rich types.
        copy_device_arrays_for_async_transfer: As `snapshot="device"` for `sk.save_async`.
    """

    _orbax_module = "pytree_checkpoint_handler"
    _saves_through_async = False

    def __init__(
        self,
        aggregate_filename: str | None = None,
        *,
        save_concurrent_gb: int | None = None,
        restore_concurrent_gb: int | None = None,
        save_device_host_concurrent_gb: int | str | None = None,
        memory_limit_options: Any = None,
        use_ocdbt: bool = True,
        use_zarr3: bool | None = None,
        use_compression: bool = True,
        multiprocessing_options: MultiprocessingOptions | None = None,
        type_handler_registry: Any = None,
        handler_impl: Any = None,
        pytree_metadata_options: Any = None,
        array_metadata_validator: Any = None,
        enable_pinned_host_transfer: bool | None = None,
        is_prioritized_key_fn: Any = None,
        copy_device_arrays_for_async_transfer: bool = False,
    ) -> None:
        if aggregate_filename not in (None, "checkpoint"):
            refuse("`aggregate_filename`", "Rename the file to `checkpoint`.")
        if type_handler_registry is not None or handler_impl is not None:
            refuse("A `type_handler_registry` or `handler_impl`", "Turn such leaves into arrays.")
        _check_plain_metadata(pytree_metadata_options)
        if save_device_host_concurrent_gb == "auto":
            save_device_host_concurrent_gb = getattr(
                memory_limit_options, "max_transfer_concurrent_gb", None
            )
        self._snapshot = "device" if copy_device_arrays_for_async_transfer else "host"
        self._save_limit = _limit(save_device_host_concurrent_gb)
        self._restore_limit = _limit(restore_concurrent_gb)
        self._use_ocdbt = use_ocdbt
        self._use_zarr3 = use_zarr3 is None or bool(use_zarr3)
        self._use_compression = use_compression is not False
        self._multiprocessing_options = multiprocessing_options

    def _contents(self, args: PyTreeSave) -> TreeItem:
        check_layout(
            use_ocdbt=self._use_ocdbt,
            use_zarr3=self._use_zarr3,
            use_compression=self._use_compression,
        )
        return _tree_item(
            args.item,
            args.save_args,
            self.typestr(),
            custom_metadata=args.custom_metadata,
            use_compression=self._use_compression,
            use_zarr3=self._use_zarr3,
            data_file_size=args.ocdbt_target_data_file_size or None,
        )

    def restore(self, directory: TreeLocation, *args: Any, **kwargs: Any) -> Any:
        """Restores the tree in `directory`, given a `PyTreeRestore` or its fields."""
        given: PyTreeRestore = self._args(Purpose.RESTORE, args, kwargs)
        if given.legacy_transform_fn is not None:
            refuse("`legacy_transform_fn`", "Use `transforms`.")
        if given.transforms is None:
            return restoring.restore_tree(
                directory,
                given.item,
                given.restore_args,
                partial=given.partial_restore,
                memory_limit=self._restore_limit,
            )
        return restoring.restore_transformed(
            directory,
            given.item,
            given.restore_args,
            given.transforms,
            default_to_original=given.transforms_default_to_original,
            memory_limit=self._restore_limit,
        )

    def metadata(self, directory: TreeLocation) -> TreeMetadata:
        """Describes each leaf of the tree in `directory`."""
        return describing.read_tree(directory)


class StandardCheckpointHandler(BuiltinHandler):
    """Saves a tree of arrays and numbers, and restores it to be like a target.

    The arguments are those of `PyTreeCheckpointHandler`.
    """

    _orbax_module = "standard_checkpoint_handler"

    def __init__(
        self,
        *,
        save_concurrent_gb: int = _AMPLE_GB,
        restore_concurrent_gb: int = _AMPLE_GB,
        multiprocessing_options: MultiprocessingOptions | None = None,
        pytree_metadata_options: Any = None,
        use_ocdbt: bool = True,
    ) -> None:
        _check_plain_metadata(pytree_metadata_options)
        self._restore_limit = _limit(restore_concurrent_gb)
        self._use_ocdbt = use_ocdbt
        self._multiprocessing_options = multiprocessing_options

    def _contents(self, args: StandardSave) -> TreeItem:
        check_layout(use_ocdbt=self._use_ocdbt)
        if isinstance(args.item, jax.Array | numbers.Number):
            raise UnsupportedValueError("StandardSave takes a tree: for one array, use ArraySave")
        tree = _standard_tree(args.item)
        return _tree_item(
            tree, args.save_args, self.typestr(), custom_metadata=args.custom_metadata
        )

    def restore(self, directory: TreeLocation, *args: Any, **kwargs: Any) -> Any:
        """Restores the tree in `directory`, given a `StandardRestore` or its fields."""
        given: StandardRestore = self._args(Purpose.RESTORE, args, kwargs)
        return restoring.restore_like(
            directory,
            given.item,
            strict=given.strict,
            with_layout=given.support_layout,
            fallback_sharding=given.fallback_sharding,
            memory_limit=self._restore_limit,
        )

    def metadata(self, directory: TreeLocation) -> TreeMetadata:
        """Describes each leaf of the tree in `directory`."""
        return describing.read_tree(directory)


def _standard_tree(tree: Any) -> Any:
    """`tree` with arrays in place of NumPy's scalars, and of whatever else NumPy can convert."""

    def is_standard(leaf: Any) -> bool:
        return isinstance(leaf, restoring.STANDARD_TYPES) and not isinstance(leaf, np.generic)

    def convert(path: Any, leaf: Any) -> Any:
        if is_standard(leaf):
            return leaf
        if not hasattr(leaf, "__array__"):
            name = pytrees.name(flattening.as_text(map(pytrees.plain_key, path)))
            raise UnsupportedValueError(
                f"{name} is a {type(leaf).__name__}, and StandardSave takes only arrays, ints and"
                " floats. PyTreeSave takes strings too."
            )
        return np.asarray(leaf)

    if all(map(is_standard, flattening.leaves(tree))):
        return tree
    # Mapping drops arrays that a node keeps outside its leaves, so look for those first.
    for path, why in HiddenArrays(pytrees.Flattened(tree, any_keys=True)).refusals():
        raise UnsupportedValueError(f"{pytrees.name(path)}: {why}")
    return jax.tree.map_with_path(convert, tree)


class JsonCheckpointHandler(BuiltinHandler):
    """Saves a value as one JSON file, which is named `filename` or else `metadata`."""

    _orbax_module = "json_checkpoint_handler"

    def __init__(
        self,
        filename: str | None = None,
        *,
        multiprocessing_options: MultiprocessingOptions | None = None,
    ) -> None:
        self._filename = filename or "metadata"
        self._multiprocessing_options = multiprocessing_options

    def _contents(self, args: JsonSave) -> FilesItem:
        return FilesItem({self._filename: json.dumps(args.item).encode()}, self.typestr())

    def restore(
        self, directory: TreeLocation, item: Any = None, args: JsonRestore | None = None
    ) -> Any:
        """Returns the value in `directory`."""
        if isinstance(directory, Subtree):
            return restoring.restore_tree(directory)
        return json_items.read(directory, self._filename)


class ArrayCheckpointHandler(BuiltinHandler):
    """Saves one array or number, under the name `checkpoint_name` or else `checkpoint`."""

    _orbax_module = "array_checkpoint_handler"

    def __init__(self, checkpoint_name: str | None = None) -> None:
        self._name = checkpoint_name or "checkpoint"

    def _contents(self, args: ArraySave) -> TreeItem:
        if not isinstance(args.item, (*restoring.STANDARD_TYPES, np.number)):
            raise TypeError(
                f"ArraySave takes an array or a number, not a {type(args.item).__name__}"
            )
        return _tree_item({self._name: args.item}, {self._name: args.save_args}, self.typestr())

    def restore(self, directory: TreeLocation, *args: Any, **kwargs: Any) -> Any:
        """Restores the array in `directory`, given an `ArrayRestore` or its fields."""
        given: ArrayRestore = self._args(Purpose.RESTORE, args, kwargs)
        if isinstance(directory, Subtree) or orbax_tree.top_keys(directory) is not None:
            return restoring.restore_tree(directory, given.item, given.restore_args)
        item = None if given.item is None else {self._name: given.item}
        return restoring.restore_tree(directory, item, {self._name: given.restore_args})[self._name]


for _handler, _for_save, _for_restore in [
    (PyTreeCheckpointHandler, PyTreeSave, PyTreeRestore),
    (StandardCheckpointHandler, StandardSave, StandardRestore),
    (JsonCheckpointHandler, JsonSave, JsonRestore),
    (ArrayCheckpointHandler, ArraySave, ArrayRestore),
]:
    register_with_handler(_handler, for_save=True)(_for_save)
    register_with_handler(_handler, for_restore=True)(_for_restore)
