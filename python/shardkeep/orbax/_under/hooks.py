"""The functions that take the place of Orbax's. Each gets the original as its first argument."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from shardkeep._errors import UnsupportedError, warn
from shardkeep.orbax._under import calls, declining, internals, reading, writing
from shardkeep.orbax._under.calls import Save
from shardkeep.orbax._under.reading import TreeReader

# The save that this thread or task is taking part in.
_save = contextvars.ContextVar[Save | None]("save", default=None)
# What reads the tree that this task is restoring.
_reader = contextvars.ContextVar[TreeReader | None]("reader", default=None)
# The step that v1's `training.Checkpointer` is saving, and may be replacing.
_step = contextvars.ContextVar[internals.KeptStep | None]("step", default=None)
_is_attached = False


def attach(*, strict: bool) -> None:
    """Puts all hooks into the imported Orbax, or else none."""
    global _is_attached
    declining.is_strict = strict
    if _is_attached:
        return
    try:
        targets = internals.find_targets()
        replacements = {target: _replacement(hook, target) for hook, target in targets.items()}
    except internals.MisfitError as error:
        message = f"Shardkeep's hooks do not fit Orbax {internals.version()}: {error}."
        if strict:
            raise UnsupportedError(message) from None
        warn(f"{message} Orbax runs as it is, without Shardkeep's engine.")
        return
    for target, replacement in replacements.items():
        setattr(target.owner, target.name, replacement)
    _is_attached = True


def _replacement(name: str, target: internals.Target) -> Callable[..., Any]:
    original = target.function
    is_async = inspect.iscoroutinefunction(original)
    hook = _commit_async if name == "commit" and is_async else _HOOKS[name]
    if inspect.iscoroutinefunction(hook) != is_async:
        raise internals.MisfitError(f"its {target.name} is another kind of function")

    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await hook(original, *args, **kwargs)

    return functools.wraps(original)(call_async if is_async else call)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def _saving(path: Any, options: internals.CallOptions, overwrite: bool) -> Iterator[Save]:
    save = Save(internals.as_path(path), options)
    with _setting(_save, save), save.blocking():
        save.begin(overwrite=overwrite)
        yield save


def _blocking_save(
    original: Any, self: Any, directory: Any, *args: Any, force: bool = False, **kwargs: Any
) -> Any:
    with _saving(directory, internals.checkpointer_options(self), force) as save, save.finishing():
        return original(self, save.written, *args, force=force, **kwargs)


def _async_save(
    original: Any, self: Any, directory: Any, *args: Any, force: bool = False, **kwargs: Any
) -> Any:
    step = _step.get()
    force = force or bool(step and step.is_spared)
    if force or calls.save_into(directory):
        # What this save finds there may be the previous one's.
        self.wait_until_finished()
    with _saving(directory, internals.checkpointer_options(self), force) as save:
        result = original(self, save.written, *args, force=force, **kwargs)
    if step is not None:
        # Only now, since the manager can cancel its previous save until another is under way.
        step.watch(lambda: save.has_failed)
    return result


def _background(original: Any, directory: Any, *args: Any, sync_fn: Any, **kwargs: Any) -> Any:
    if (save := calls.save_into(directory)) is None:
        return original(directory, *args, sync_fn=sync_fn, **kwargs)

    def meet_and_sync(key: str, *timeout_ms: int) -> None:
        save.meet(key, timeout_ms[0] / 1000 if timeout_ms else None)
        sync_fn(key, *timeout_ms)

    with save.finishing():
        return original(directory, *args, sync_fn=meet_and_sync, **kwargs)


def _barrier(original: Any, name: str, **kwargs: Any) -> Any:
    if (save := _save.get()) and save.takes_part_in(kwargs.get("processes")):
        save.meet(name, kwargs.get("timeout"))
    return original(name, **kwargs)


def _create(original: Any, *args: Any, **kwargs: Any) -> Any:
    creation = original(*args, **kwargs)
    _note_creation(creation)
    return creation


def _note_creation(creation: Any) -> None:
    if creation is not None and (save := _save.get()):
        save.creations.append(creation)


def _committing(temporary_path: Any) -> contextlib.AbstractContextManager[None]:
    save = calls.save_into(temporary_path.get_final())
    return save.committing(temporary_path) if save else contextlib.nullcontext()


def _commit(original: Any, tmp_dir: Any, **kwargs: Any) -> None:
    with _committing(tmp_dir):
        original(tmp_dir, **kwargs)


async def _commit_async(original: Any, tmp_dir: Any, **kwargs: Any) -> None:
    with _committing(tmp_dir):
        await original(tmp_dir, **kwargs)


def _new_tree_handler(original: Any, self: Any, **kwargs: Any) -> None:
    original(self, **kwargs)
    if options := kwargs.get("multiprocessing_options"):
        writing.active_processes[self] = options.active_processes


async def _write_tree(original: Any, self: Any, directory: Any, args: Any) -> Any:
    write = writing.start(self, directory, args)
    return await original(self, directory, args) if write is None else [write]


async def _merge(original: Any, self: Any, directory: Any) -> None:
    if not internals.is_merged(directory):
        await original(self, directory)


def _restore(original: Any, self: Any, directory: Any, args: Any) -> Any:
    options = internals.checkpointer_options(self)
    items = list(args.keys()) if hasattr(args, "keys") else []
    return calls.restore(directory, options, items, lambda: original(self, directory, args))


def _batches(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Orbax calls this once for each tree, in the task that then has the handlers read it."""
    batches = original(*args, **kwargs)
    is_restore = bool(batches) and hasattr(batches[0].args[0], "restore_type")
    _reader.set(TreeReader.open(batches) if is_restore else None)
    return batches


def _read(convert: Any, infos: Any, args: Any) -> list[Any] | None:
    reader = _reader.get()
    return None if reader is None else reader.read(infos, args, convert)


async def _read_jax(original: Any, self: Any, infos: Any, args: Any = None) -> Any:
    if (arrays := _read(reading.as_jax, infos, args)) is None:
        return await original(self, infos, args)
    return arrays if internals.restores_keys(self) else list(map(reading.without_keys, arrays))


async def _read_numpy(original: Any, self: Any, infos: Any, args: Any = None) -> Any:
    return _read(reading.as_numpy, infos, args) or await original(self, infos, args)


async def _read_numbers(original: Any, self: Any, infos: Any, args: Any = None) -> Any:
    return _read(reading.as_number, infos, args) or await original(self, infos, args)


def _v1_save(original: Any, path: Any, *args: Any, overwrite: bool, **kwargs: Any) -> Any:
    # A partial save adds to a folder of its own kind, which only Orbax can commit.
    if kwargs.get("partial_save"):
        return original(path, *args, overwrite=overwrite, **kwargs)
    with _saving(path, internals.context_options(), overwrite) as save:
        return original(save.written, *args, overwrite=overwrite, **kwargs)


async def _v1_background(original: Any, self: Any) -> Any:
    save = _save.get() or calls.save_into(internals.saved_path(self))
    with _setting(_save, save), save.finishing() if save else contextlib.nullcontext():
        return await original(self)


async def _v1_barrier(original: Any, key: str, **kwargs: Any) -> Any:
    if (save := _save.get()) and save.takes_part_in(kwargs.get("processes")):
        await asyncio.to_thread(save.meet_apart, key, kwargs.get("timeout"))
    return await original(key, **kwargs)


async def _v1_write_tree(
    original: Any, self: Any, directory: Any, *args: Any, **kwargs: Any
) -> Any:
    # A snapshot may wait for the writes, which need the folder.
    _note_creation(await internals.start_creation(directory))
    return await original(self, directory, *args, **kwargs)


def _v1_save_step(original: Any, self: Any, step: int, *args: Any, **kwargs: Any) -> Any:
    kept = internals.KeptStep(self, step)
    with _setting(_step, kept), kept.saving():
        return original(self, step, *args, **kwargs)


def _v1_load(original: Any, path: Any, load_fn: Any, *args: Any, **kwargs: Any) -> Any:
    options = internals.context_options()
    items = internals.names_to_load(load_fn)

    async def load() -> Any:
        return await (await load_fn())

    async def load_together() -> Any:
        return calls.restore(path, options, items, lambda: internals.run_sync(load()))

    async def start() -> Any:
        return load_together()

    return original(path, start, *args, **kwargs)


_HOOKS: dict[str, Callable[..., Any]] = {
    "save": _blocking_save,
    "async_save": _async_save,
    "background": _background,
    "barrier": _barrier,
    "create": _create,
    "commit": _commit,
    "new_tree_handler": _new_tree_handler,
    "write_tree": _write_tree,
    "merge": _merge,
    "restore": _restore,
    "batches": _batches,
    "read_jax": _read_jax,
    "read_numpy": _read_numpy,
    "read_numbers": _read_numbers,
    "v1_save": _v1_save,
    "v1_background": _v1_background,
    "v1_barrier": _v1_barrier,
    "v1_write_tree": _v1_write_tree,
    "v1_save_step": _v1_save_step,
    "v1_load": _v1_load,
}
