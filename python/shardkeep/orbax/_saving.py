"""From a handler and its arguments to the job that writes and commits an Orbax folder."""

import abc
import contextlib
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

import jax

from shardkeep._distributed import operation
from shardkeep._distributed.group import ProcessGroup
from shardkeep._save.driver import SaveJob
from shardkeep._save.snapshot import Snapshot
from shardkeep.orbax import _options, _paths, _registry
from shardkeep.orbax._futures import Future, run_sync
from shardkeep.orbax._options import MultiprocessingOptions
from shardkeep.orbax._paths import PathLike
from shardkeep.orbax._registry import AsyncCheckpointHandler, Handler, Purpose
from shardkeep.orbax._write.destination import OrbaxDestination
from shardkeep.orbax._write.items import HandlerItem, Item, OrbaxOptions

# One item that is the folder itself, or items by the names of their folders.
Contents: TypeAlias = Item | Mapping[str, Item]


class BuiltinHandler(AsyncCheckpointHandler):
    """A handler whose files the save job writes, so that a checkpointer never calls its `save`."""

    # The module in which Orbax has the class of the same name.
    _orbax_module: ClassVar[str]
    # Whether Orbax's `save` calls `async_save`, so that a subclass need override only that.
    _saves_through_async: ClassVar[bool] = True
    _multiprocessing_options: MultiprocessingOptions | None = None
    # Bytes of arrays that a save may hold on the host.
    _save_limit: int | None = None
    # As for `sk.save_async`.
    _snapshot = "host"

    @abc.abstractmethod
    def _contents(self, args: Any) -> Contents:
        """What to write for `args`, which it checks."""

    @classmethod
    def typestr(cls) -> str:
        """Orbax's name for the class, so that Orbax knows how to restore its items."""
        if "_orbax_module" not in vars(cls):
            return super().typestr()
        return f"orbax.checkpoint._src.handlers.{cls._orbax_module}.{cls.__name__}"

    def save(self, directory: PathLike, *args: Any, **kwargs: Any) -> None:
        """Writes into `directory` and commits nothing: this is for use within another handler."""
        if type(self).async_save is BuiltinHandler.async_save or not self._saves_through_async:
            futures = self._write_into(directory, args, kwargs, background=False)
        else:
            futures = run_sync(self.async_save(directory, *args, **kwargs))
        for future in jax.tree.leaves(futures):
            future.result()

    async def async_save(self, directory: PathLike, *args: Any, **kwargs: Any) -> list[Future]:
        """As `save`, but returns futures once the values are safe from donation and mutation."""
        return self._write_into(directory, args, kwargs, background=True)

    def _args(self, purpose: Purpose, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes the built-in class's arguments, since a subclass need not register its own."""
        builtin = next(cls for cls in type(self).__mro__ if "_orbax_module" in vars(cls))
        given = {
            name: value for name, value in kwargs.items() if name != "args" or value is not None
        }
        return _registry.make_args(builtin, purpose, *args, **given)

    def _write_into(
        self,
        directory: PathLike,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        background: bool,
    ) -> list[Future]:
        contents = self._contents(self._args(Purpose.SAVE, args, kwargs))
        folder = _paths.as_path(directory)
        if isinstance(contents, Mapping):
            places = [(folder / name, item) for name, item in contents.items()]
        else:
            places = [(folder, contents)]
        processes = _options.processes(self._multiprocessing_options)
        futures: list[Future] = []
        for place, item in places:
            job = job_for_items(
                place, item, processes=processes, part_of_save=True, snapshot=self._snapshot
            )
            futures.append(job.run(background=background))
            if not background:
                job.future.result()
        return futures


def _is_plain(handler: Handler) -> bool:
    """Whether `handler` is a built-in one, or a subclass that leaves saving as it is."""
    methods = ("save", "async_save", "finalize")
    return isinstance(handler, BuiltinHandler) and all(
        getattr(type(handler), name) is getattr(BuiltinHandler, name) for name in methods
    )


def item_of(handler: Handler, args: Any) -> Item:
    """The item that `handler` makes of `args`. It writes in the background if it can."""
    contents: Contents | None = handler._contents(args) if _is_plain(handler) else None
    if contents is None or isinstance(contents, Mapping):
        return _users_item(handler, args, blocking=False)
    return contents


def _users_item(handler: Handler, args: Any, *, blocking: bool) -> HandlerItem:
    def save(folder: pathlib.Path) -> list[Callable[[], object]]:
        if blocking or not hasattr(handler, "async_save"):
            handler.save(_paths.as_path(folder), args=args)
            return []
        futures = run_sync(handler.async_save(_paths.as_path(folder), args=args))
        return [future.result for future in jax.tree.leaves(futures)]

    def finalize(folder: pathlib.Path) -> None:
        _registry.call_if_defined(handler, "finalize", _paths.as_path(folder))

    named = handler.handler if isinstance(handler, _registry.Unregistered) else handler
    return HandlerItem(save, _registry.typestr(named), finalize)


def declining(processes: Any) -> contextlib.AbstractContextManager[None]:
    """If the block fails before a save can start, tells the processes that have started theirs."""
    return operation.declining("save", ProcessGroup.of(processes))


def job_for(
    path: PathLike, handler: Handler, args: Any, *, background: bool, **options: Any
) -> SaveJob:
    """As `job_for_items`, for what `handler` makes of `args`."""
    with declining(options.get("processes")):
        if _is_plain(handler):
            contents = handler._contents(args)
            options.setdefault("memory_limit", handler._save_limit)
            options.setdefault("snapshot", handler._snapshot)
        else:
            contents = _users_item(handler, args, blocking=not background)
    return job_for_items(path, contents, **options)


def job_for_items(path: PathLike, items: Contents, **options: Any) -> SaveJob:
    """A save with these `OrbaxOptions`, which the caller must run at once."""
    destination = OrbaxDestination(_paths.location(path), OrbaxOptions(**options))
    return SaveJob(destination, Snapshot(items))
