"""What the engine's entries of a run mean to Orbax's API."""

from collections.abc import Callable

from shardkeep import _engine
from shardkeep._arguments import Location
from shardkeep._errors import MismatchError, NotFoundError
from shardkeep._records import RunEntry, State
from shardkeep._save import pending
from shardkeep._tree import pytrees
from shardkeep.orbax._paths import PathLike, as_path, location


def entries(directory: PathLike, is_wanted: Callable[[str], object] = bool) -> list[RunEntry]:
    """The entries of `directory` whose names `is_wanted`."""
    run = location(directory)
    return _engine.Run(run).entries([name for name in _engine.folder_names(run) if is_wanted(name)])


def entry_at(path: PathLike) -> RunEntry:
    where = location(path)
    parent, _, name = where.rstrip("/").rpartition("/")
    return _engine.Run(Location(parent or "/", where.options)).entries([name])[0]


def is_native_step(path: PathLike) -> bool:
    """Whether `shardkeep.Checkpointer` saved it."""
    entry = entry_at(path)
    return entry.was_saved and entry.is_native


def is_temporary(entry: RunEntry) -> bool:
    """An unfinished save with Shardkeep's marker is left to the engine, which knows if it lives."""
    is_unfinished = entry.state is State.UNFINISHED and not entry.is_native
    return is_unfinished or entry.state is State.HALF_DELETED


def check_finished(path: PathLike) -> None:
    """Waits for this process's saves to `path`, and raises unless something whole is there."""
    where = location(path)
    folder = as_path(where)
    pending.wait_for(where)
    # No run has the root of a bucket as an entry, or a name that is not UTF-8.
    is_entry = folder.parent != folder and pytrees.is_storable_key(folder.name)
    entry = entry_at(where) if is_entry else None
    if entry is not None and entry.was_saved:
        return
    if not folder.exists():
        raise NotFoundError(f"there is no checkpoint at {_engine.printable(where)}")
    if entry is not None and is_temporary(entry):
        raise MismatchError(
            f"{_engine.printable(where)} is an incomplete checkpoint: its save or its deletion is"
            " still running, or was killed"
        )
