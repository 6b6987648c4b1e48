"""v1's saves: each checkpointable becomes an item of the job that writes Orbax's layout."""

import contextlib
import contextvars
import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from shardkeep._errors import releasing_on_error
from shardkeep._save.driver import SaveJob
from shardkeep.orbax import _saving
from shardkeep.orbax._futures import run_sync
from shardkeep.orbax._paths import PathLike, as_path
from shardkeep.orbax._write.items import HandlerItem, Item, Replace
from shardkeep.orbax.v1._awaited_path import CreatedPath
from shardkeep.orbax.v1._context import (
    active_processes,
    context_for_save,
    current_context,
    job_options,
)
from shardkeep.orbax.v1._handler_registry import Handler, handler_for_save, typestr
from shardkeep.orbax.v1._handlers import JsonHandler, MetricsHandler, PyTreeHandler, check_state
from shardkeep.orbax.v1._layout import INDICATOR_FILE, STATE, check_names
from shardkeep.orbax.v1._responses import AsyncResponse, FutureResponse


@releasing_on_error
def save(
    path: PathLike,
    state: Any,
    *,
    checkpointable_name: str = STATE,
    overwrite: bool = False,
    custom_metadata: Mapping[str, Any] | None = None,
) -> None:
    """Saves a tree, and returns once it is committed. Every process of the job must call this.

    Args:
        path: A folder that does not exist yet, or such a URL in a bucket.
        state: A tree of arrays, numbers and strings.
        checkpointable_name: The name of the tree's folder inside `path`.
        overwrite: Replace what is at `path`.
        custom_metadata: A dict of JSON values, which `metadata` gives back.

    Raises:
        ValueError: `path` is taken, the tree is empty, or a leaf cannot be stored.

    Example:
        >>> save(path, {"w": jnp.ones(3), "step": 7})
        >>> load(path)["step"]
        7
    """
    with _declining():
        check_state(state)
    save_checkpointables(
        path, {checkpointable_name: state}, overwrite=overwrite, custom_metadata=custom_metadata
    )


@releasing_on_error
def save_async(
    path: PathLike,
    state: Any,
    *,
    checkpointable_name: str = STATE,
    overwrite: bool = False,
    custom_metadata: Mapping[str, Any] | None = None,
) -> AsyncResponse[None]:
    """As `save`, but returns as soon as the arrays may be changed or donated.

    Returns:
        A response whose `result()` waits for the commit, and raises if the save failed.
    """
    with _declining():
        check_state(state)
    return save_checkpointables_async(
        path, {checkpointable_name: state}, overwrite=overwrite, custom_metadata=custom_metadata
    )


@releasing_on_error
def save_checkpointables(
    path: PathLike,
    checkpointables: dict[str, Any],
    *,
    overwrite: bool = False,
    custom_metadata: Mapping[str, Any] | None = None,
) -> None:
    """Saves several named things under one commit. Every process of the job must call this.

    Args:
        path: A folder that does not exist yet, or such a URL in a bucket.
        checkpointables: By name: trees, objects that save themselves, or whatever a registered
            handler takes.
        overwrite: Replace what is at `path`.
        custom_metadata: A dict of JSON values, which `checkpointables_metadata` gives back.

    Raises:
        ValueError: `path` is taken, a name is reserved, or a tree cannot be stored.
        KeyError: No handler takes one of them.
    """
    options = {"replace": Replace.if_forced(overwrite), "custom_metadata": custom_metadata}
    job_for(path, checkpointables, **options).run(background=False).result()


@releasing_on_error
def save_checkpointables_async(
    path: PathLike,
    checkpointables: dict[str, Any],
    *,
    overwrite: bool = False,
    custom_metadata: Mapping[str, Any] | None = None,
) -> AsyncResponse[None]:
    """As `save_checkpointables`, but returns as soon as what is saved may be changed.

    Returns:
        A response whose `result()` waits for the commit, and raises if the save failed.
    """
    options = {"replace": Replace.if_forced(overwrite), "custom_metadata": custom_metadata}
    saving = job_for(path, checkpointables, **options).run(background=True)
    return FutureResponse(saving, lambda report: None)


def check_checkpointables(checkpointables: object) -> None:
    if not isinstance(checkpointables, dict) or not checkpointables:
        raise ValueError("`checkpointables` must be a dict with at least one name")
    check_names(checkpointables)


def job_for(
    path: PathLike, checkpointables: dict[str, Any], *, metrics: Any = None, **options: Any
) -> SaveJob:
    """A save to run at once. Its `options` win over those of the current context."""
    with _declining():
        context = context_for_save()
        check_checkpointables(checkpointables)
        _check_custom_metadata(options.get("custom_metadata"))
        registry = context.checkpointables.registry
        items = {
            name: _item(handler_for_save(registry, name, value), value)
            for name, value in checkpointables.items()
        }
        if metrics:
            items["metrics"] = MetricsHandler()._item(metrics)
    options = job_options(context) | {"files": {INDICATOR_FILE: b""}} | options
    return _saving.job_for_items(path, items, **options)


def _declining() -> contextlib.AbstractContextManager[None]:
    return _saving.declining(active_processes(current_context()))


def _check_custom_metadata(metadata: object) -> None:
    if metadata is None:
        return
    if not isinstance(metadata, dict) or not all(isinstance(key, str) for key in metadata):
        raise ValueError("`custom_metadata` must be a dict whose keys are strings")


def _item(handler: Handler, value: Any) -> Item:
    # A subclass may save in another way, so only our own classes take the direct one.
    if type(handler) is PyTreeHandler or type(handler) is JsonHandler:
        return handler._item(value)

    def begin(folder: PathLike) -> list[Callable[[], object]]:
        writing = run_sync(handler.save(CreatedPath(as_path(folder)), value))
        return [functools.partial(contextvars.copy_context().run, _finish, writing)]

    return HandlerItem(begin, typestr(type(handler)))


def _finish(writing: Awaitable[None]) -> None:
    async def wait() -> None:
        await writing

    run_sync(wait())
