"""The items in a v0 manager's steps: their handlers, and the two ways of passing them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from shardkeep._errors import MismatchError
from shardkeep.orbax import _entries
from shardkeep.orbax._checkpointers import AsyncCheckpointer, Checkpointer
from shardkeep.orbax._handlers.arguments import JsonRestore, JsonSave
from shardkeep.orbax._handlers.builtin import JsonCheckpointHandler, PyTreeCheckpointHandler
from shardkeep.orbax._handlers.composite import (
    Composite,
    CompositeCheckpointHandler,
    CompositeOptions,
    check_has_all_items,
)
from shardkeep.orbax._paths import Path, subfolders
from shardkeep.orbax._registry import (
    CheckpointHandlerRegistry,
    DefaultCheckpointHandlerRegistry,
    Handler,
    Purpose,
    args_class,
    is_args,
)
from shardkeep.orbax._run.manager_options import CheckpointManagerOptions
from shardkeep.orbax._trees.descriptions import StepMetadata

DEFAULT_ITEM_NAME = "default"
METRIC_ITEM_NAME = "metrics"


class Items:
    """Turns the arguments of a manager's calls into those of one composite handler, and back.

    Attributes:
        is_single: Whether a step is one item in the folder `default`, which calls take and give
            bare. The manager's arguments decide that, or else the first call does.
        async_timeouts: The timeout of each `AsyncCheckpointer` in the legacy form.
    """

    def __init__(
        self,
        options: CheckpointManagerOptions,
        *,
        checkpointers: Any,
        names: Sequence[str] | None,
        handlers: Any,
        registry: CheckpointHandlerRegistry | None,
    ) -> None:
        given = {"checkpointers": checkpointers, "item_names": names, "item_handlers": handlers}
        if registry is not None and (others := [k for k, v in given.items() if v is not None]):
            raise MismatchError(f"handler_registry takes the place of {others[0]}: pass only one")
        if checkpointers and (names or handlers):
            raise MismatchError("checkpointers takes the place of item_names and item_handlers")
        self.async_timeouts: list[int] = []
        if checkpointers is not None:
            handlers = self._handlers_of(checkpointers)
        is_single = handlers is not None and not isinstance(handlers, Mapping)
        if is_single and names:
            raise MismatchError("with item_names, item_handlers must be a dict of handlers by name")

        shared = CompositeOptions(options.multiprocessing_options)
        metrics = JsonCheckpointHandler(
            filename=METRIC_ITEM_NAME, multiprocessing_options=options.multiprocessing_options
        )
        self.is_single: bool | None = None
        if names is None and handlers is None:
            registry = DefaultCheckpointHandlerRegistry(registry)
            for args in JsonSave, JsonRestore:
                if not registry.has(METRIC_ITEM_NAME, args):
                    registry.add(METRIC_ITEM_NAME, args, metrics)
            self.handler = CompositeCheckpointHandler(
                composite_options=shared, handler_registry=registry
            )
        else:
            self.is_single = is_single
            by_name: dict[str, Handler] = dict.fromkeys(names or ())
            by_name.update({DEFAULT_ITEM_NAME: handlers} if is_single else handlers or {})
            by_name[METRIC_ITEM_NAME] = metrics
            self.handler = CompositeCheckpointHandler(composite_options=shared, **by_name)

    def _handlers_of(self, checkpointers: Any) -> Any:
        is_dict = isinstance(checkpointers, dict)
        for one in checkpointers.values() if is_dict else [checkpointers]:
            if not isinstance(one, Checkpointer):
                raise MismatchError(
                    f"checkpointers must be a Checkpointer or a dict of them, but has a"
                    f" {type(one).__name__}. Pass options by keyword."
                )
            if isinstance(one, AsyncCheckpointer):
                self.async_timeouts.append(one._async_options.timeout_secs)
        if is_dict:
            return {name: one.handler for name, one in checkpointers.items()}
        return checkpointers.handler

    def check_save(self, items: Any, args: Any) -> None:
        if items is None and args is None:
            raise MismatchError("save needs args, such as args=StandardSave(tree)")
        if self.is_single is None:
            self.is_single = not isinstance(args, Composite)
        _check(items, args, self.is_single)

    def save_args(self, items: Any, keywords: Any, args: Any) -> Composite:
        if args is not None:
            return self._composite(args)
        return self._legacy_args(Purpose.SAVE, items, keywords, bool(self.is_single))

    def restore(self, step: Path, items: Any, keywords: Any, args: Any) -> Any:
        is_bare = self._is_bare(step, args)
        is_single = is_bare or bool(self.is_single)
        _check(items, args, is_single)
        if args is None:
            wanted = self._legacy_args(Purpose.RESTORE, items, keywords, is_single)
        else:
            wanted = Composite(**{DEFAULT_ITEM_NAME: args}) if is_bare else self._composite(args)
        if not is_bare:
            if not wanted:
                check_has_all_items(step)
            return self._result(self.handler.restore(step, args=wanted), step)
        args = wanted.get(DEFAULT_ITEM_NAME)
        handler = self._bare_handler(args)
        return handler.restore(step, args=args or args_class(handler, Purpose.RESTORE)())

    def metadata(self, step: Path) -> StepMetadata:
        is_bare = self._is_bare(step, None)
        found = self.handler.metadata(step)
        if is_bare:
            return dataclasses.replace(found, item_metadata=self._bare_handler(None).metadata(step))
        return dataclasses.replace(found, item_metadata=self._result(found.item_metadata, step))

    def _is_bare(self, step: Path, args: Any) -> bool:
        """Whether the whole step is the single item, as a step in Shardkeep's format can be.

        Such a step does not say whether its keys are items, so it leaves `is_single` open.
        """
        if _entries.is_native_step(step):
            return not isinstance(args, Composite) if self.is_single is None else self.is_single
        # A step that has just been deleted says nothing about the others.
        if self.is_single is None and (folders := subfolders(step)):
            self.is_single = DEFAULT_ITEM_NAME in folders
        return False

    def _bare_handler(self, args: Any) -> Handler:
        if args is not None:
            return self.handler.handler_for(DEFAULT_ITEM_NAME, args)
        return self.handler.known_handlers().get(DEFAULT_ITEM_NAME) or PyTreeCheckpointHandler()

    def _legacy_args(
        self, purpose: Purpose, items: Any, keywords: Any, is_single: bool
    ) -> Composite:
        """Makes the `args` that bare items, and the keywords for their handlers, stand for."""
        if is_single:
            items = None if items is None else {DEFAULT_ITEM_NAME: items}
            keywords = None if keywords is None else {DEFAULT_ITEM_NAME: keywords}
        items = items or {}
        keywords = keywords or {}
        # Only a restore can do without the item itself.
        names = items.keys() if purpose is Purpose.SAVE else {**items, **keywords}
        made = {
            name: self._args_class(name, purpose)(items.get(name), **(keywords.get(name) or {}))
            for name in names
        }
        return Composite(**made)

    def _args_class(self, name: str, purpose: Purpose) -> type:
        if (handler := self.handler.known_handlers().get(name)) is None:
            raise MismatchError(
                f"the manager has no handler for the item {name!r}. Pass args= in place of items,"
                " such as args=StandardSave(tree), or give the manager item_handlers."
            )
        return args_class(handler, purpose)

    def _composite(self, args: Any) -> Composite:
        return Composite(**({DEFAULT_ITEM_NAME: args} if self.is_single else args))

    def _result(self, by_name: Any, step: Path) -> Any:
        if not self.is_single:
            return by_name
        if DEFAULT_ITEM_NAME not in by_name:
            raise MismatchError(
                f"this manager has a single item, but step {step.name} has named ones:"
                f" {', '.join(map(repr, by_name))}. Read it with a manager of its own."
            )
        return by_name[DEFAULT_ITEM_NAME]


def _check(items: Any, args: Any, is_single: bool) -> None:
    if is_args(items):
        raise MismatchError(f"pass {type(items).__name__} by keyword, as args=...")
    if args is None:
        return
    if not is_args(args):
        raise MismatchError(f"args must be a CheckpointArgs, not a {type(args).__name__}")
    if is_single and isinstance(args, Composite):
        raise MismatchError(
            "this manager's steps have a single item, so args must not be a Composite"
        )
    if not is_single and not isinstance(args, Composite):
        raise MismatchError("this manager's steps have named items, so args must be a Composite")
