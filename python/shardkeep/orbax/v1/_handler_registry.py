"""What a v1 handler is, and which one saves or loads a checkpointable."""

from collections.abc import Awaitable, Sequence
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

from shardkeep.orbax._paths import Path
from shardkeep.orbax.v1._awaited_path import PathAwaitingCreation

Value = TypeVar("Value")
Abstract = TypeVar("Abstract")


@runtime_checkable
class StatefulCheckpointable(Protocol):
    """An object that saves itself, and is loaded in place, as Grain's iterators are."""

    async def save(self, directory: PathAwaitingCreation) -> Awaitable[None]:
        """Takes the object's state, and returns the work of writing it, for the background."""

    async def load(self, directory: Path) -> Awaitable[None]:
        """Returns the work of reading the state and setting it."""


class CheckpointableHandler(Protocol[Value, Abstract]):
    """Saves and loads one kind of object, in a folder of its own. It is made without arguments."""

    async def save(self, directory: PathAwaitingCreation, checkpointable: Value) -> Awaitable[None]:
        """Takes the object's state, and returns the work of writing it, for the background."""

    async def load(
        self, directory: Path, abstract_checkpointable: Abstract | None = None
    ) -> Awaitable[Value]:
        """Returns the work of reading the object."""

    async def metadata(self, directory: Path) -> Abstract:
        """Describes what is stored, without loading it."""

    def is_handleable(self, checkpointable: Any) -> bool:
        """Returns whether this handler can save the object."""

    def is_abstract_handleable(self, abstract_checkpointable: Any) -> bool | None:
        """Returns whether this handler can load into this target."""


Handler = CheckpointableHandler[Any, Any]
HandlerType = TypeVar("HandlerType", bound=type[Handler])


class NoEntryError(KeyError):
    """No handler fits a checkpointable, or the one that was chosen could not load it."""

    def __str__(self) -> str:
        return Exception.__str__(self)


class CheckpointableHandlerRegistry:
    """Classes of handlers, each for one name or for all that it can handle. Later ones win."""

    def __init__(self) -> None:
        self._entries: list[tuple[type[Handler], str | None]] = []
        self._secondary_typestrs: dict[type[Handler], Sequence[str]] = {}

    def add(
        self,
        handler_type: type[Handler],
        *,
        checkpointable_name: str | None = None,
        secondary_typestrs: Sequence[str] | None = None,
    ) -> Self:
        """Adds a class of handlers.

        Args:
            handler_type: The class.
            checkpointable_name: The one name that it is for, if any.
            secondary_typestrs: Dotted names of other classes, whose checkpoints it also loads.

        Returns:
            This registry.

        Raises:
            ValueError: It is no class, or the name or the class is here already.
        """
        if not isinstance(handler_type, type):
            raise ValueError(f"register the class of a handler, not {handler_type!r}")
        if checkpointable_name and self.has(checkpointable_name):
            raise ValueError(f"a handler for {checkpointable_name!r} is registered already")
        if not checkpointable_name and any(handler_type is known for known, _ in self._entries):
            raise ValueError(f"{handler_type.__name__} is registered already")
        self._entries.append((handler_type, checkpointable_name))
        if secondary_typestrs is not None:
            self._secondary_typestrs[handler_type] = secondary_typestrs
        return self

    def get(self, checkpointable_name: str) -> type[Handler]:
        """Returns the class that was added for this name, or raises `KeyError`."""
        for handler_type, name in self._entries:
            if name == checkpointable_name:
                return handler_type
        raise NoEntryError(f"no handler is registered for {checkpointable_name!r}")

    def has(self, checkpointable_name: str) -> bool:
        """Returns whether a class was added for this name."""
        return any(name == checkpointable_name for _, name in self._entries)

    def get_all_entries(self) -> Sequence[tuple[type[Handler], str | None]]:
        """Returns each class with its name, in the order in which they were added."""
        return list(self._entries)

    def get_secondary_typestrs(self, handler_type: type[Handler]) -> Sequence[str]:
        """Returns the dotted names of the other classes whose checkpoints this one loads."""
        return self._secondary_typestrs.get(handler_type, [])


_GLOBAL = CheckpointableHandlerRegistry()


def global_registry() -> CheckpointableHandlerRegistry:
    """Returns the registry that every new `Context` starts from."""
    return _GLOBAL


def local_registry(
    other_registry: CheckpointableHandlerRegistry | None = None,
    *,
    include_global_registry: bool = True,
) -> CheckpointableHandlerRegistry:
    """Makes a registry, for `Context.checkpointables.registry`.

    Args:
        other_registry: One whose entries it starts with.
        include_global_registry: Whether those of the global registry come before them.

    Returns:
        The new registry, which shares nothing with the others.
    """
    registry = CheckpointableHandlerRegistry()
    for source in filter(None, [_GLOBAL if include_global_registry else None, other_registry]):
        for handler_type, name in source.get_all_entries():
            also = source.get_secondary_typestrs(handler_type)
            registry.add(handler_type, checkpointable_name=name, secondary_typestrs=also)
    return registry


def register_handler(
    cls: HandlerType,
    *,
    checkpointable_name: str | None = None,
    secondary_typestrs: Sequence[str] | None = None,
) -> HandlerType:
    """Adds a class of handlers to the global registry. It can be used as a decorator.

    Args:
        cls: The class.
        checkpointable_name: The one name that it is for, if any.
        secondary_typestrs: Dotted names of other classes, whose checkpoints it also loads.

    Returns:
        `cls`.

    Raises:
        ValueError: The name or the class is registered already.
    """
    _GLOBAL.add(cls, checkpointable_name=checkpointable_name, secondary_typestrs=secondary_typestrs)
    return cls


def typestr(handler_type: type[Handler]) -> str:
    """The name that a checkpoint records. Our own handlers go by those of Orbax's classes."""
    dotted = f"{handler_type.__module__}.{handler_type.__qualname__}"
    return str(vars(handler_type).get("_TYPESTR", dotted))


def handler_for_save(registry: CheckpointableHandlerRegistry, name: str, value: Any) -> Handler:
    """The handler for `name`, or else the last that takes `value`, as a stateful object prefers."""
    if value is None:
        raise ValueError(f"the checkpointable {name!r} is None, which cannot be saved")
    if registry.has(name) and not isinstance(value, StatefulCheckpointable):
        return _make(registry.get(name))
    for handler in _general_handlers(registry):
        if handler.is_handleable(value):
            return handler
    if registry.has(name):
        return _make(registry.get(name))
    raise NoEntryError(
        f"no handler can save the checkpointable {name!r}, a {type(value).__name__}. It must be a "
        "tree of arrays, JSON, a `StatefulCheckpointable`, or what a registered handler takes."
    )


def handler_for_load(
    registry: CheckpointableHandlerRegistry, name: str, target: Any, saved_by: str | None
) -> Handler:
    """The first to take `target` of the handler for `name`, the one that saved, and the rest."""
    named = [registry.get(name)] if registry.has(name) else []
    savers = [
        handler_type
        for handler_type, _ in reversed(registry.get_all_entries())
        if saved_by in (typestr(handler_type), *registry.get_secondary_typestrs(handler_type))
    ][:1]
    preferred = savers + named if isinstance(target, StatefulCheckpointable) else named + savers
    candidates = [_make(handler_type) for handler_type in preferred]
    if target is not None:
        candidates = [
            handler
            for handler in candidates + _general_handlers(registry)
            if handler.is_abstract_handleable(target)
        ]
    if candidates:
        return candidates[0]
    # The handler of the default name stands in, so that a tree of an unknown handler still loads.
    for fallback in (name, "state"):
        if registry.has(fallback):
            return _make(registry.get(fallback))
    raise NoEntryError(f"no registered handler loads {name!r}, which {saved_by} saved")


def _general_handlers(registry: CheckpointableHandlerRegistry) -> list[Handler]:
    return [_make(cls) for cls, name in reversed(registry.get_all_entries()) if name is None]


def _make(handler_type: type[Handler]) -> Handler:
    try:
        return handler_type()
    except TypeError as error:
        raise ValueError(f"{handler_type.__name__} must be made without arguments") from error
