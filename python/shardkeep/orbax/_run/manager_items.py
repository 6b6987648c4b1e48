"""The items in a v0 manager's steps: their handlers, and the two ways of passing them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from shardkeep._errors import MismatchError
from shardkeep._records import FolderState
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
    get_registered_args_cls,
    is_args,
)
from shardkeep.orbax._run import listing
from shardkeep.orbax._run.manager_options import CheckpointManagerOptions
from shardkeep.orbax._trees.descriptions import StepMetadata

DEFAULT_ITEM_NAME = "default"
METRIC_ITEM_NAME = "metrics"


class Items:
    """Turns the arguments of a manager's calls into those of one composite handler, and back.

    Attributes:
        is_single: Whether a step is one item in the folder `default`, which calls take and give
            bare. The manager's arguments decide that, or else the first call does.
        checkpointers: Those of the legacy form.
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
        self.checkpointers: list[Checkpointer] = []
        if checkpointers is not None:
            handlers = self._handlers_of(checkpointers)
        is_single = handlers is not None and not isinstance(handlers, Mapping)
        if is_single and names:
            raise MismatchError("with item_names, item_handlers must be a dict of handlers by name")

        shared = CompositeOptions(
            multiprocessing_options=options.multiprocessing_options,
            file_options=options.file_options,
            async_options=options.async_options,
        )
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
        self.checkpointers = list(checkpointers.values()) if is_dict else [checkpointers]
        for one in self.checkpointers:
            if not isinstance(one, Checkpointer):
                raise MismatchError(
                    f"checkpointers must be a Checkpointer or a dict of them, but has a"
                    f" {type(one).__name__}. Pass options by keyword."
                )
        if is_dict:
            return {name: one.handler for name, one in checkpointers.items()}
        return checkpointers.handler

    @property
    def async_checkpointers(self) -> list[AsyncCheckpointer]:
        return [one for one in self.checkpointers if isinstance(one, AsyncCheckpointer)]

    def check_save(self, items: Any, args: Any) -> None:
        if items is None and args is None:
            raise MismatchError("save needs args, such as args=StandardSave(tree)")
        if self.is_single is None:
            self.is_single = not isinstance(args, Composite)
        _check(items, args, self.is_single)

    def save_args(self, items: Any, keywords: Any, args: Any) -> Composite:
        if args is not None:
            return self._composite(args)
        if self.is_single:
            items, keywords = {DEFAULT_ITEM_NAME: items}, {DEFAULT_ITEM_NAME: keywords}
        made = {
            name: self._args_classes(name)[0](item, **((keywords or {}).get(name) or {}))
            for name, item in items.items()
        }
        return Composite(**made)

    def restore(self, step: Path, items: Any, keywords: Any, args: Any) -> Any:
        is_bare = self._is_bare(step, args)
        _check(items, args, is_bare or bool(self.is_single))
        if args is None:
            wanted = self._restore_args(items, keywords, is_bare or bool(self.is_single))
        else:
            wanted = Composite(**{DEFAULT_ITEM_NAME: args}) if is_bare else self._composite(args)
        if not is_bare:
            if not wanted:
                check_has_all_items(step)
            return self._result(self.handler.restore(step, args=wanted), step)
        args = wanted.get(DEFAULT_ITEM_NAME)
        handler = self._bare_handler(args)
        return handler.restore(step, args=args or get_registered_args_cls(handler)[1]())

    def metadata(self, step: Path) -> StepMetadata:
        is_bare, found = self._is_bare(step, None), self.handler.metadata(step)
        if is_bare:
            return dataclasses.replace(found, item_metadata=self._bare_handler(None).metadata(step))
        return dataclasses.replace(found, item_metadata=self._result(found.item_metadata, step))

    def _is_bare(self, step: Path, args: Any) -> bool:
        """Whether the step itself is the single item, as one of `shardkeep.Checkpointer` can be.

        Such a step does not say whether its keys are items, so it leaves `is_single` open.
        """
        if listing.state_of(step) == FolderState.NATIVE:
            return not isinstance(args, Composite) if self.is_single is None else self.is_single
        # A step that has just been deleted says nothing about the others.
        if self.is_single is None and (folders := subfolders(step)):
            self.is_single = DEFAULT_ITEM_NAME in folders
        return False

    def _bare_handler(self, args: Any) -> Handler:
        if args is not None:
            return self.handler.handler_for(DEFAULT_ITEM_NAME, args)
        return self.handler.known_handlers().get(DEFAULT_ITEM_NAME) or PyTreeCheckpointHandler()

    def _restore_args(self, items: Any, keywords: Any, is_single: bool) -> Composite:
        if is_single:
            items = None if items is None else {DEFAULT_ITEM_NAME: items}
            keywords = None if keywords is None else {DEFAULT_ITEM_NAME: keywords}
        items, keywords = items or {}, keywords or {}
        made = {
            name: self._args_classes(name)[1](items.get(name), **(keywords.get(name) or {}))
            for name in {**items, **keywords}
        }
        return Composite(**made)

    def _args_classes(self, name: str) -> tuple[type, type]:
        if (handler := self.handler.known_handlers().get(name)) is None:
            raise MismatchError(
                f"the manager has no handler for the item {name!r}. Pass args= in place of items,"
                " such as args=StandardSave(tree), or give the manager item_handlers."
            )
        return get_registered_args_cls(handler)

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
