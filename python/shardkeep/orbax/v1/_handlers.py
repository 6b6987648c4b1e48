"""The handlers that v1 starts with: for trees, for JSON, and for objects that save themselves."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import jax

from shardkeep._errors import MismatchError
from shardkeep._tree import pytrees
from shardkeep.multihost import is_primary_host
from shardkeep.orbax import _saving
from shardkeep.orbax._errors import UnsupportedValueError
from shardkeep.orbax._handlers import json_items
from shardkeep.orbax._options import check_layout
from shardkeep.orbax._paths import Path
from shardkeep.orbax._trees import describing, flattening, restoring
from shardkeep.orbax._trees.leaf_args import ArrayRestoreArgs
from shardkeep.orbax._trees.orbax_tree import TreeLocation
from shardkeep.orbax._uncovered import refuse
from shardkeep.orbax._write.items import FilesItem, LeafOptions, TreeItem
from shardkeep.orbax.v1 import _leaves
from shardkeep.orbax.v1._awaited_path import PathAwaitingCreation
from shardkeep.orbax.v1._context import Context, current_context, job_options
from shardkeep.orbax.v1._handler_registry import StatefulCheckpointable, register_handler

T = TypeVar("T")

_V0 = "orbax.checkpoint._src.handlers"
_V1 = "orbax.checkpoint.experimental.v1._src.handlers"


async def later(work: Callable[[], T]) -> T:
    return work()


class PyTreeHandler:
    """Saves and loads a tree of arrays, numbers and strings, or one such leaf.

    Args:
        context: Its options. By default, those of the context in which it is made.
        array_metadata_validator: Has no effect, since every array is checked as it is written.
        leaf_handler_registry: Not supported.
        partial_save_mode: Not supported.
    """

    _TYPESTR = f"{_V1}.pytree_handler.PyTreeHandler"

    def __init__(
        self,
        *,
        context: Context | None = None,
        array_metadata_validator: Any = None,
        leaf_handler_registry: Any = None,
        partial_save_mode: bool = False,
    ) -> None:
        if leaf_handler_registry is not None:
            refuse("`leaf_handler_registry`", "Turn such leaves into arrays before saving.")
        if partial_save_mode:
            refuse("`partial_save_mode`", "Save the whole tree.")
        self._context = context or current_context()

    async def save(self, directory: PathAwaitingCreation, checkpointable: Any) -> Awaitable[None]:
        """Starts to save a tree in `directory`, for a handler that wraps this one."""
        options = job_options(self._context) | {"part_of_save": True, "on_commit": None}
        item = self._item(checkpointable)
        job = _saving.job_for_items(await directory.await_creation(), item, **options)
        job.run(background=True)

        async def finish() -> None:
            await asyncio.to_thread(job.future.result)

        return finish()

    async def load(self, directory: Path, abstract_checkpointable: Any = None) -> Awaitable[Any]:
        """Returns the work of loading the tree in `directory`, in the form of the target."""
        check_target(abstract_checkpointable)
        return later(lambda: self._load(directory, abstract_checkpointable))

    async def metadata(self, directory: Path) -> Any:
        """Returns a tree that describes the stored leaves, and can serve as a target."""
        return self._describe(directory)

    def is_handleable(self, checkpointable: Any) -> bool:
        """Returns whether it is a tree all of whose leaves can be saved."""
        return _is_tree_of(checkpointable, _leaves.can_save)

    def is_abstract_handleable(self, abstract_checkpointable: Any) -> bool:
        """Returns whether it is a tree all of whose leaves say what to load."""
        return _is_tree_of(abstract_checkpointable, _leaves.can_load_into)

    def _item(self, tree: Any) -> TreeItem:
        check_state(tree)
        saving = self._context.array.saving
        check_layout(
            use_ocdbt=saving.use_ocdbt,
            use_zarr3=saving.use_zarr3,
            use_compression=saving.use_compression,
        )
        if saving.enable_replica_parallel_separate_folder:
            refuse("`enable_replica_parallel_separate_folder`", "A tree has one database.")
        shared = saving.storage_options
        chosen = {}
        if saving.scoped_storage_options_creator is not None:
            for path, leaf in jax.tree.leaves_with_path(tree):
                own = saving.scoped_storage_options_creator(path, leaf)
                chosen[tuple(map(pytrees.plain_key, path))] = _leaf_options(shared, own)
        default = _leaf_options(shared)
        is_plain = not chosen and default == LeafOptions()
        return TreeItem(
            tree,
            self._TYPESTR,
            leaf_options=None if is_plain else lambda path: chosen.get(path, default),
            use_compression=saving.use_compression,
            use_zarr3=saving.use_zarr3,
            data_file_size=saving.ocdbt_target_data_file_size or None,
        )

    def _load(self, path: TreeLocation, target: Any) -> Any:
        context = self._context
        if context.array.loading.use_load_and_broadcast and self._lacks_shardings(path, target):
            raise MismatchError(
                "`use_load_and_broadcast` needs a target that gives each jax.Array a sharding"
            )
        strict = not context.array.loading.enable_padding_and_truncation
        return restoring.restore_tree(
            path,
            target,
            jax.tree.map(lambda leaf: _leaves.restore_args(leaf, strict), target),
            partial=context.pytree.loading.partial_load,
            memory_limit=context.memory.read_concurrent_bytes,
        )

    def _lacks_shardings(self, path: TreeLocation, target: Any) -> bool:
        """Whether some array would go to the devices that it was saved on."""
        if target is None:
            stored = jax.tree.leaves(self._describe(path))
            return any(isinstance(leaf, _leaves.ArrayMetadata) for leaf in stored)
        asked = (_leaves.restore_args(leaf, strict=True) for leaf in jax.tree.leaves(target))
        return any(isinstance(args, ArrayRestoreArgs) and args.sharding is None for args in asked)

    def _describe(self, path: TreeLocation) -> Any:
        return jax.tree.map(_leaves.describe, describing.read_tree(path).tree)


def _leaf_options(*layers: Any) -> LeafOptions:
    """The storage options that are set, with those of later layers on top."""
    given = (pair for layer in layers if layer is not None for pair in vars(layer).items())
    return LeafOptions(**{name: value for name, value in given if value is not None})


def _is_tree_of(tree: Any, fits: Callable[[Any], bool]) -> bool:
    try:
        return all(map(fits, flattening.leaves(tree)))
    except (TypeError, ValueError):  # JAX cannot sort the keys of some dict.
        return False


def check_state(state: Any) -> None:
    if misfit := _leaves.misfits(state, _leaves.can_save):
        raise UnsupportedValueError(f"a tree holds arrays, numbers and strings, but {misfit}")


def check_target(target: Any, error: type[Exception] = UnsupportedValueError) -> None:
    if misfit := _leaves.misfits(target, _leaves.can_load_into):
        raise error(f"a target holds abstract or real arrays, numbers and strings, but {misfit}")


class JsonHandler:
    """Saves a value as a JSON file. It is used for the names that it is registered for.

    Args:
        filename: The file's name, by default `data.json`.
    """

    _TYPESTR = f"{_V1}.json_handler.JsonHandler"

    def __init__(self, filename: str | None = None) -> None:
        self._filename = filename or "data.json"

    async def save(self, directory: PathAwaitingCreation, checkpointable: Any) -> Awaitable[None]:
        """Returns the work of writing the value as it is now, which only the primary does."""
        text = json.dumps(checkpointable)
        folder = await directory.await_creation()
        is_primary = is_primary_host(current_context().multiprocessing.primary_host)

        def write() -> None:
            if is_primary:
                (folder / self._filename).write_text(text)

        return later(write)

    async def load(self, directory: Path, abstract_checkpointable: None = None) -> Awaitable[Any]:
        """Returns the work of reading the value, also from the file that v0's handler writes."""
        return later(lambda: json_items.read(directory, self._filename, "data.json", "metadata"))

    async def metadata(self, directory: Path) -> None:
        """There is nothing to say about JSON, short of reading it."""

    def is_handleable(self, checkpointable: Any) -> bool:
        """Returns whether `json` can write the value."""
        try:
            json.dumps(checkpointable)
        except (TypeError, ValueError):
            return False
        return True

    def is_abstract_handleable(self, abstract_checkpointable: Any) -> bool | None:
        """Returns None, since JSON needs no target."""
        return None

    def _item(self, value: Any) -> FilesItem:
        return FilesItem({self._filename: json.dumps(value).encode()}, self._TYPESTR)


class MetricsHandler(JsonHandler):
    """The metrics of a training step."""

    _TYPESTR = f"{_V1}.json_handler.MetricsHandler"

    def __init__(self) -> None:
        super().__init__("metrics")


class StatefulCheckpointableHandler:
    """Lets an object save and load itself."""

    _TYPESTR = f"{_V1}.stateful_checkpointable_handler.StatefulCheckpointableHandler"

    async def save(self, directory: PathAwaitingCreation, checkpointable: Any) -> Awaitable[None]:
        writing: Awaitable[None] = await checkpointable.save(directory)
        return writing

    async def load(self, directory: Path, abstract_checkpointable: Any = None) -> Awaitable[Any]:
        if abstract_checkpointable is None:
            raise ValueError(f"{directory.name!r} is an object's state: pass that object to load")
        reading = await abstract_checkpointable.load(directory)

        async def finish() -> Any:
            await reading
            return abstract_checkpointable

        return finish()

    async def metadata(self, directory: Path) -> None:
        return None

    def is_handleable(self, checkpointable: Any) -> bool:
        return isinstance(checkpointable, StatefulCheckpointable)

    def is_abstract_handleable(self, abstract_checkpointable: Any) -> bool:
        return self.is_handleable(abstract_checkpointable)


# Where several can take a value, the last one does. So plain data is saved as a tree.
register_handler(
    JsonHandler, secondary_typestrs=[f"{_V0}.json_checkpoint_handler.JsonCheckpointHandler"]
)
register_handler(StatefulCheckpointableHandler)
register_handler(MetricsHandler, checkpointable_name="metrics")
register_handler(
    PyTreeHandler,
    secondary_typestrs=[
        f"{_V0}.pytree_checkpoint_handler.PyTreeCheckpointHandler",
        f"{_V0}.standard_checkpoint_handler.StandardCheckpointHandler",
    ],
)
register_handler(PyTreeHandler, checkpointable_name="state")
