"""What a handler is, and how the class of some arguments leads to one."""

import abc
import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from shardkeep._errors import MismatchError
from shardkeep.orbax import _foreign
from shardkeep.orbax._futures import Future

# A handler need not inherit from `CheckpointHandler`, so long as it has the methods.
Handler: TypeAlias = Any
Entries: TypeAlias = dict[tuple[str | None, type], Handler]
ArgsClass = TypeVar("ArgsClass", bound=type)


class CheckpointHandler(abc.ABC):
    """Saves one kind of object as files in a folder, and restores it. Every process calls it."""

    @abc.abstractmethod
    def save(self, directory: Any, *args: Any, **kwargs: Any) -> Any:
        """Writes into `directory`, which exists, and is committed with the rest of the save."""

    @abc.abstractmethod
    def restore(self, directory: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns what was saved in `directory`."""

    def metadata(self, directory: Any) -> Any:
        """Describes what was saved in `directory`, if it can."""
        return None

    def finalize(self, directory: Any) -> None:
        """The primary process calls this once all have written, before the commit."""
        return None

    def close(self) -> None:
        """Lets go of what the handler holds."""
        return None

    @classmethod
    def typestr(cls) -> str:
        """The name by which a checkpoint remembers this class."""
        return _full_name(cls)


class AsyncCheckpointHandler(CheckpointHandler):
    """A handler that can go on writing after the save has returned."""

    @abc.abstractmethod
    async def async_save(
        self, directory: Any, *args: Any, **kwargs: Any
    ) -> Sequence[Future] | None:
        """Takes a copy of the object, and returns futures that the commit will wait for."""


@dataclasses.dataclass
class CheckpointArgs:
    """The base of the classes that hold the arguments of a handler's `save` or `restore`."""


class Purpose(enum.Enum):
    """The call of a handler that a class of arguments is for."""

    SAVE = enum.auto()
    RESTORE = enum.auto()


# The class of handlers for each class of arguments.
_FOR_SAVE: dict[type, type] = {}
_FOR_RESTORE: dict[type, type] = {}
_BY_TYPESTR: dict[str, type] = {}


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _class_of(thing: Any) -> type:
    return thing if isinstance(thing, type) else type(thing)


def typestr(handler: Handler) -> str:
    """The name by which a checkpoint remembers a handler, or a class of handlers."""
    try:
        return str(handler.typestr())
    except (AttributeError, NotImplementedError, TypeError):
        return _full_name(_class_of(handler))


def handler_class_named(name: str | None) -> type | None:
    """The registered class that has this `typestr`."""
    return _BY_TYPESTR.get(name or "")


def register_with_handler(
    handler_cls: type, for_save: bool = False, for_restore: bool = False
) -> Callable[[ArgsClass], ArgsClass]:
    """Makes a decorator that ties a subclass of `CheckpointArgs` to a class of handlers.

    Args:
        handler_cls: The handlers' class.
        for_save: The decorated class holds the arguments of their `save`.
        for_restore: It holds those of their `restore`.

    Returns:
        The decorator. It raises `TypeError` for a class that is no `CheckpointArgs`.

    Raises:
        ValueError: Neither flag is set.
    """
    if not (for_save or for_restore):
        raise MismatchError("register_with_handler needs for_save=True, for_restore=True or both")

    def register(cls: ArgsClass) -> ArgsClass:
        _check_is_args(cls)
        if for_save:
            _FOR_SAVE[cls] = handler_cls
        if for_restore:
            _FOR_RESTORE[cls] = handler_cls
        _BY_TYPESTR[typestr(handler_cls)] = handler_cls
        return cls

    return register


def is_args(thing: Any) -> bool:
    """Whether `thing` derives from our `CheckpointArgs`, or from Orbax's as Grain's may."""
    cls = type(thing)
    is_foreign = _foreign.is_like(cls, CheckpointArgs)
    if is_foreign:
        get_registered_handler_cls(cls)
    return is_foreign or issubclass(cls, CheckpointArgs)


def _adopt(cls: type) -> None:
    """Takes over what a library has registered with Orbax for a class of handlers or arguments."""
    if found := _foreign.registration(cls):
        handler, for_save, for_restore = found
        _FOR_SAVE.setdefault(for_save, handler)
        _FOR_RESTORE.setdefault(for_restore, handler)
        _BY_TYPESTR.setdefault(typestr(handler), handler)


def _check_is_args(cls: type) -> None:
    if _foreign.is_orbaxs(cls):
        raise TypeError(
            f"{cls.__name__} is Orbax's own class. Use that of shardkeep.orbax.args, or use"
            " Orbax's own checkpointers after shardkeep.orbax.install()."
        )
    if not issubclass(cls, CheckpointArgs) and not _foreign.is_like(cls, CheckpointArgs):
        raise TypeError(f"{cls.__name__} is no subclass of CheckpointArgs")


def get_registered_handler_cls(arg: Any) -> type:
    """The class of handlers for some arguments, or for a class of them.

    Raises:
        TypeError: They are no `CheckpointArgs`.
        ValueError: They are not registered.
    """
    cls = _class_of(arg)
    _check_is_args(cls)
    _adopt(cls)
    if (found := _FOR_SAVE.get(cls) or _FOR_RESTORE.get(cls)) is None:
        raise MismatchError(
            f"{cls.__name__} has no handler: decorate it with register_with_handler"
        )
    return found


def _registered_args(table: dict[type, type], handler: Handler) -> type | None:
    if _class_of(handler) not in table.values():
        _adopt(_class_of(handler))
    return next((args for args, cls in table.items() if cls is _class_of(handler)), None)


def get_registered_args_cls(handler: Handler) -> tuple[type, type]:
    """The classes of a handler's arguments for `save` and for `restore`.

    Raises:
        ValueError: One of the two is not registered.
    """
    for_save = _registered_args(_FOR_SAVE, handler)
    for_restore = _registered_args(_FOR_RESTORE, handler)
    if for_save is None or for_restore is None:
        raise MismatchError(
            f"{_class_of(handler).__name__} needs CheckpointArgs both for save and for restore:"
            " tie them to it with register_with_handler"
        )
    return for_save, for_restore


def has_registered_args(handler: Handler) -> bool:
    """Whether a handler has classes of arguments both for `save` and for `restore`."""
    return all(_registered_args(table, handler) for table in (_FOR_SAVE, _FOR_RESTORE))


def args_class(handler: Handler, purpose: Purpose) -> type:
    for_save, for_restore = get_registered_args_cls(handler)
    return for_save if purpose is Purpose.SAVE else for_restore


def make_args(handler: Handler, purpose: Purpose, /, *args: Any, **kwargs: Any) -> Any:
    """The `CheckpointArgs` among a call's arguments, or else new ones that hold them."""
    for argument in (*args, *kwargs.values()):
        if is_args(argument):
            return argument
    return args_class(handler, purpose)(*args, **kwargs)


class Unregistered(AsyncCheckpointHandler):
    """Adapts a handler that has no class of arguments, and takes those of the call as they are."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def save(self, directory: Any, args: "PlainArgs") -> None:
        self.handler.save(directory, *args.args, **args.kwargs)

    async def async_save(self, directory: Any, args: "PlainArgs") -> Any:
        if isinstance(self.handler, AsyncCheckpointHandler):
            return await self.handler.async_save(directory, *args.args, **args.kwargs)
        self.save(directory, args)
        return None

    def restore(self, directory: Any, args: "PlainArgs") -> Any:
        return self.handler.restore(directory, *args.args, **args.kwargs)

    def metadata(self, directory: Any) -> Any:
        return call_if_defined(self.handler, "metadata", directory)

    def finalize(self, directory: Any) -> None:
        call_if_defined(self.handler, "finalize", directory)

    def close(self) -> None:
        call_if_defined(self.handler, "close")


@register_with_handler(Unregistered, for_save=True, for_restore=True)
class PlainArgs(CheckpointArgs):
    """The arguments of a call to an `Unregistered` handler."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs


def with_args(handler: Handler) -> Handler:
    """`handler`, or an adapter if it has no registered classes of arguments."""
    return handler if has_registered_args(handler) else Unregistered(handler)


def call_if_defined(handler: Handler, method: str, *args: Any) -> Any:
    """Calls an optional method, which a handler without our base class may lack."""
    return getattr(handler, method)(*args) if hasattr(handler, method) else None


class CheckpointHandlerRegistry(Protocol):
    """Gives the handler for an item's name and the class of its arguments."""

    def add(self, item: str | None, args: Any, handler: Handler = None) -> None: ...
    def get(self, item: str | None, args: Any) -> Handler: ...
    def has(self, item: str | None, args: Any) -> bool: ...
    def get_all_entries(self) -> Entries: ...


class DefaultCheckpointHandlerRegistry:
    """A `CheckpointHandlerRegistry`, which starts with the entries of `other_registry`."""

    def __init__(self, other_registry: CheckpointHandlerRegistry | None = None) -> None:
        self._entries: Entries = dict(other_registry.get_all_entries()) if other_registry else {}

    def add(self, item: str | None, args: Any, handler: Handler = None) -> None:
        """Adds an entry.

        Args:
            item: An item's name, or None for every item that has no entry of its own.
            args: A class of arguments, or an instance of one.
            handler: A handler or its class. By default, the class that `args` is tied to.

        Raises:
            ValueError: There is such an entry already, or no handler can be made.
        """
        if self.has(item, args):
            raise MismatchError(f"{item!r} has a handler for {_class_of(args).__name__} already")
        handler = get_registered_handler_cls(args) if handler is None else handler
        if isinstance(handler, type):
            try:
                handler = handler()
            except TypeError as error:
                raise MismatchError(
                    f"{handler.__name__} needs arguments: pass an instance"
                ) from error
        self._entries[item, _class_of(args)] = handler

    def get(self, item: str | None, args: Any) -> Handler:
        """The handler of an entry. Raises `KeyError` if there is none."""
        if not self.has(item, args):
            raise KeyError(f"{item!r} has no handler for {_class_of(args).__name__}")
        return self._entries[item, _class_of(args)]

    def has(self, item: str | None, args: Any) -> bool:
        """Whether there is such an entry."""
        return (item, _class_of(args)) in self._entries

    def get_all_entries(self) -> Entries:
        """Each handler, by the item's name and the class of arguments."""
        return self._entries


def add_both_ways(registry: CheckpointHandlerRegistry, item: str, handler: Handler) -> None:
    """Makes `handler` the one that saves and restores `item`."""
    for cls in dict.fromkeys(get_registered_args_cls(handler)):
        registry.add(item, cls, handler)


def create_default_handler_registry(**items_to_handlers: Handler) -> CheckpointHandlerRegistry:
    """A registry in which each of these handlers saves and restores the item of its keyword."""
    registry = DefaultCheckpointHandlerRegistry()
    for item, handler in items_to_handlers.items():
        add_both_ways(registry, item, handler)
    return registry
