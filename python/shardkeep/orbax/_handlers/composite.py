"""A checkpoint of named items, each with a folder and a handler of its own."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from shardkeep import _engine
from shardkeep._errors import MismatchError, NotFoundError
from shardkeep._load import opening
from shardkeep.orbax import _options, _paths, _registry, _saving
from shardkeep.orbax._handlers.builtin import PyTreeCheckpointHandler
from shardkeep.orbax._options import (
    AsyncOptions,
    AtomicityOptions,
    FileOptions,
    MultiprocessingOptions,
)
from shardkeep.orbax._paths import PathLike
from shardkeep.orbax._registry import (
    CheckpointArgs,
    CheckpointHandlerRegistry,
    DefaultCheckpointHandlerRegistry,
    Handler,
)
from shardkeep.orbax._saving import BuiltinHandler
from shardkeep.orbax._trees import describing, orbax_tree
from shardkeep.orbax._trees.descriptions import StepMetadata
from shardkeep.orbax._uncovered import refuse
from shardkeep.orbax._write.items import Item


class _NoSuchItemError(KeyError, AttributeError):
    """Orbax raises a `KeyError` for an attribute too, but `copy` and `hasattr` need the other."""


class Composite(Mapping[str, Any], CheckpointArgs):
    """Arguments, results or metadata for named items. Each is both a key and an attribute.

    Example:
        ```python
        checkpointer.save(path, ocp.args.Composite(state=ocp.args.StandardSave(state)))
        state = checkpointer.restore(path).state
        ```
    """

    _items: dict[str, Any]

    def __init__(self, /, **items: Any) -> None:
        for name in items:
            if name.startswith("__"):
                raise MismatchError(f"the name of an item cannot start with __, as {name!r} does")
        vars(self)["_items"] = items

    def __getitem__(self, name: str) -> Any:
        items = vars(self).get("_items", {})
        if name not in items:
            raise _NoSuchItemError(f"there is no item {name!r}, only {list(items)}")
        return items[name]

    def __getattr__(self, name: str) -> Any:
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        raise MismatchError("a Composite cannot be changed")

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __and__(self, other: Mapping[str, Any]) -> "Composite":
        return Composite(**{name: value for name, value in self._items.items() if name in other})

    def __or__(self, other: Mapping[str, Any]) -> "Composite":
        return Composite(**{**self, **other})

    def __repr__(self) -> str:
        return f"Composite({self._items!r})"


@dataclasses.dataclass
class CompositeOptions:
    """Options for a direct call of the handler's `save`. A checkpointer goes by its own."""

    multiprocessing_options: MultiprocessingOptions = dataclasses.field(
        default_factory=MultiprocessingOptions
    )
    temporary_path_class: Any = None
    file_options: FileOptions | None = None
    atomicity_options: AtomicityOptions | None = None
    async_options: AsyncOptions | None = None


class CompositeCheckpointHandler(BuiltinHandler):
    """Saves and restores the items of a `Composite`. The first use of a name fixes its handler.

    In a checkpoint of another format, such as Shardkeep's own, the top-level keys are the items.

    Args:
        *item_names: Items whose handlers follow from their arguments. If any item is named here or
            in `items_and_handlers`, no other can be used.
        composite_options: See `CompositeOptions`.
        handler_registry: Handlers by item and class of arguments, in place of the two other ways.
        **items_and_handlers: A handler for each item.

    Raises:
        ValueError: `handler_registry` is given together with names or handlers.
    """

    _orbax_module = "composite_checkpoint_handler"

    def __init__(
        self,
        *item_names: str,
        composite_options: CompositeOptions | None = None,
        handler_registry: CheckpointHandlerRegistry | None = None,
        **items_and_handlers: Handler,
    ) -> None:
        if handler_registry is not None and (item_names or items_and_handlers):
            raise MismatchError("pass either `handler_registry`, or items' names and handlers")
        options = composite_options or CompositeOptions()
        _options.check_storage(temporary_path_class=options.temporary_path_class)
        self._multiprocessing_options = options.multiprocessing_options
        self._registry = DefaultCheckpointHandlerRegistry(handler_registry)
        # The only names that may be used, unless there are none.
        self._names = dict.fromkeys([*item_names, *items_and_handlers])
        for name, handler in items_and_handlers.items():
            if handler is not None:
                _registry.add_both_ways(self._registry, name, _registry.with_args(handler))

    def known_handlers(self) -> dict[str, Handler | None]:
        """The items that have been named or used so far, each with its handler if it has one."""
        entries = self._registry.get_all_entries().items()
        return self._names | {name: handler for (name, _), handler in entries if name is not None}

    def handler_for(self, name: str, args: Any) -> Handler:
        """The handler for an item and its arguments, which may be None if it has one already."""
        registry = self._registry
        known = self.known_handlers().get(name)
        if args is None:
            if known is None:
                raise MismatchError(f"the item {name!r} has no handler yet: give it CheckpointArgs")
            return known
        if not registry.has(name, args) and registry.has(None, args):
            registry.add(name, args, registry.get(None, args))
        if registry.has(name, args):
            return registry.get(name, args)
        handler_class = _registry.get_registered_handler_cls(args)
        if known is not None:
            raise MismatchError(
                f"the item {name!r} has a {type(known).__name__}, which takes no"
                f" {type(args).__name__}"
            )
        if self._names and name not in self._names:
            raise MismatchError(f"{name!r} is not among the items {list(self._names)}")
        _registry.add_both_ways(registry, name, handler := handler_class())
        return handler

    def _contents(self, args: Composite) -> dict[str, Item]:
        if not isinstance(args, Composite) or not args:
            raise MismatchError("a save of named items needs a Composite with at least one")
        items = {}
        builtin = []
        for name in sorted(args):
            handler = self.handler_for(name, args[name])
            if args[name] is None:
                raise MismatchError(f"the item {name!r} needs CheckpointArgs to be saved")
            items[name] = _saving.item_of(handler, args[name])
            if isinstance(handler, BuiltinHandler):
                builtin.append(handler)
        self._save_limit = min(filter(None, (each._save_limit for each in builtin)), default=None)
        # The items share one snapshot.
        self._snapshot = "device" if any(each._snapshot == "device" for each in builtin) else "host"
        return items

    def restore(self, directory: PathLike, args: Composite | None = None) -> Composite:
        """Restores the items that `args` name, or else all.

        Raises:
            KeyError: The checkpoint lacks one of the items.
            ValueError: An item has neither arguments nor a known handler.
        """
        where = _paths.location(directory)
        return opening.from_one_save(where, lambda: self._restore_items(directory, args))

    def _restore_items(self, directory: PathLike, args: Composite | None) -> Composite:
        places = _places(directory)
        wanted = args or {
            name: self._default_args(directory, name, places[name]) for name in places
        }
        restored = {}
        for name in sorted(wanted):
            if name not in places:
                where = _engine.printable(_paths.location(directory))
                raise KeyError(f"{where} has no item {name!r}, only {list(places)}")
            handler = self.handler_for(name, wanted[name])
            if _lacks_folder(handler, places[name]):
                refuse(
                    f"A {type(handler).__name__} on a checkpoint that is not in Orbax's format",
                    f"There, {name!r} has no folder. Restore it with `args.PyTreeRestore`.",
                )
            check_before(handler, places[name])
            restored[name] = handler.restore(places[name], args=wanted[name])
        return Composite(**restored)

    def _default_args(self, directory: PathLike, name: str, place: orbax_tree.TreeLocation) -> Any:
        known = self.known_handlers()
        if name in known:
            handler = known[name]
        elif isinstance(place, orbax_tree.Subtree):
            handler = PyTreeCheckpointHandler
        else:
            saved = _saved_handlers(describing.read_step(directory))
            handler = _registry.handler_class_named(saved.get(name))
        advice = f"the item {name!r} cannot be restored without its CheckpointArgs"
        if handler is None:
            raise MismatchError(advice)
        try:
            return _registry.args_class(handler, _registry.Purpose.RESTORE)()
        except TypeError as error:
            raise MismatchError(advice) from error

    def metadata(self, directory: PathLike) -> StepMetadata:
        """Describes the checkpoint, and each item that has a known handler. The rest are None."""
        where = _paths.location(directory)
        return opening.from_one_save(where, lambda: self._describe_items(directory))

    def _describe_items(self, directory: PathLike) -> StepMetadata:
        places = _places(directory)
        step = describing.read_step(directory)
        known = self.known_handlers()
        handlers = _saved_handlers(step)
        items = dict.fromkeys(places)
        for name, place in places.items():
            handler = known.get(name)
            handlers[name] = handlers.get(name) or (handler and _registry.typestr(handler))
            if _lacks_folder(handler, place):
                continue
            with contextlib.suppress(FileNotFoundError):
                items[name] = _registry.call_if_defined(handler, "metadata", place)
        return dataclasses.replace(step, item_handlers=handlers, item_metadata=Composite(**items))

    def close(self) -> None:
        """Closes each item's handler."""
        for handler in {id(x): x for x in self.known_handlers().values()}.values():
            _registry.call_if_defined(handler, "close")


_registry.register_with_handler(CompositeCheckpointHandler, for_save=True, for_restore=True)(
    Composite
)


def check_before(handler: Handler, place: orbax_tree.TreeLocation) -> None:
    """Checks the files that a user's handler is about to read. Built-in ones check their own."""
    if not isinstance(handler, BuiltinHandler) and not isinstance(place, orbax_tree.Subtree):
        _engine.check_orbax_files(_paths.location(place))


def check_has_all_items(step: PathLike) -> None:
    """Raises if an item is missing, which a restore that names none would not notice."""
    if orbax_tree.top_keys(step) is None:
        _engine.check_orbax_items(_paths.location(step))


def _lacks_folder(handler: Handler, place: orbax_tree.TreeLocation) -> bool:
    """A user's handler needs a folder, and an item in another format has none."""
    return isinstance(place, orbax_tree.Subtree) and not isinstance(handler, BuiltinHandler)


def _places(directory: PathLike) -> dict[str, orbax_tree.TreeLocation]:
    """Where each item of a checkpoint is."""
    folder = _paths.as_path(directory)
    if (keys := orbax_tree.top_keys(folder)) is not None:
        return {key: orbax_tree.Subtree(folder, key) for key in keys}
    names = _paths.subfolders(folder)
    if not names and not folder.exists():
        raise NotFoundError(f"there is no checkpoint at {_engine.printable(str(folder))}")
    return {name: folder / name for name in names}


def _saved_handlers(step: StepMetadata) -> dict[str, Any]:
    if not isinstance(step.item_handlers, dict | None):
        raise MismatchError(
            "the checkpoint is a single item and has no named ones: restore it with the handler"
            f" {step.item_handlers!r}"
        )
    return dict(step.item_handlers or {})
