"""The option classes that checkpointers and managers share, and what they mean for a save."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

from shardkeep._distributed.group import ProcessGroup
from shardkeep.orbax._uncovered import refuse


@dataclasses.dataclass
class AsyncOptions:
    """Options of saves in the background.

    Attributes:
        timeout_secs: How long to wait for another process that makes no progress, and for the
            futures and the `finalize` of your own asynchronous handlers.
        barrier_sync_fn: Never called, since processes meet through JAX's coordinator.
        post_finalization_callback: The primary process calls this after each commit.
        create_directories_asynchronously: Has no effect on what is saved.
    """

    timeout_secs: int = 1200
    barrier_sync_fn: Callable[..., None] | None = None
    post_finalization_callback: Callable[[], None] | None = None
    create_directories_asynchronously: bool = True


@dataclasses.dataclass
class MultiprocessingOptions:
    """Which processes of a job make the calls.

    Attributes:
        primary_host: The process that commits. It must be the lowest of the active ones.
        active_processes: The processes that make each call. By default, all.
        barrier_sync_key_prefix: Not needed, since calls of different groups never mix.
    """

    primary_host: int | None = 0
    active_processes: set[int] | None = None
    barrier_sync_key_prefix: str | None = None


@dataclasses.dataclass(frozen=True)
class FileOptions:
    """Options of a checkpoint's folders.

    Attributes:
        path_permission_mode: The mode of new folders, such as `0o750`.
        skip_sync_file_validations: Has no effect: `save` itself reports a path that is taken.
    """

    path_permission_mode: int | None = None
    skip_sync_file_validations: bool = False


class AtomicityMode(enum.StrEnum):
    """How a reader knows that a save is whole. Every save here satisfies all three."""

    AUTO = "auto"
    COMMIT_FILE = "commit_file"
    ATOMIC_RENAME = "atomic_rename"


@dataclasses.dataclass(frozen=True)
class AtomicityOptions:
    """Has no effect: a save always writes the commit file, and renames where storage can."""

    mode: AtomicityMode = AtomicityMode.AUTO
    allow_legacy_atomic_rename: bool = False


def processes(options: MultiprocessingOptions | None) -> list[int] | None:
    """The argument `processes` that `options` stand for."""
    options = options or MultiprocessingOptions()
    active = None if options.active_processes is None else sorted(options.active_processes)
    if options.primary_host is None:
        if ProcessGroup.of(active).size > 1:
            refuse(
                "`primary_host=None` among several processes",
                "For steps on each host's own storage, use `sk.Checkpointer`.",
            )
    elif options.primary_host != (active[0] if active else 0):
        refuse(
            f"`primary_host={options.primary_host}`",
            "The primary is always the lowest of the active processes.",
        )
    return active


def check_storage(
    *, temporary_path_class: Any = None, checkpoint_metadata_store: Any = None
) -> None:
    """Refuses the hooks with which a program would take over a part of the commit."""
    is_ours = getattr(temporary_path_class, "__module__", "").startswith("shardkeep.orbax")
    if temporary_path_class is not None and not is_ours:
        refuse("A `temporary_path_class` of your own", "Leave it out: every save is atomic.")
    if checkpoint_metadata_store is not None:
        refuse("`checkpoint_metadata_store`", "Leave it out: each save writes its own metadata.")


def check_layout(*, use_ocdbt: bool, use_zarr3: bool = True, use_compression: bool = True) -> None:
    """Refuses to save where the program has asked for other files than the engine writes."""
    advice = "Leave it out, or use Orbax itself, under `shardkeep run`."
    if not use_ocdbt:
        refuse("A save with `use_ocdbt=False`", f"Arrays always go into OCDBT. {advice}")
    if not use_zarr3 and not use_compression:
        why = "Without compression, zarr 2 has no place for checksums."
        refuse("A save with `use_zarr3=False`", f"{why} {advice}")


def storage(
    multiprocessing: MultiprocessingOptions | None = None,
    files: FileOptions | None = None,
    background: AsyncOptions | None = None,
) -> dict[str, Any]:
    """The options of the save job that these stand for."""
    background = background or AsyncOptions()
    return {
        "processes": processes(multiprocessing),
        "mode": (files or FileOptions()).path_permission_mode,
        "timeout": background.timeout_secs,
        "on_commit": background.post_finalization_callback,
    }
