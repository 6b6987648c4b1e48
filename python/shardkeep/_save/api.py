"""`save` and `save_async`: the caller's thread takes the snapshot, and another does the rest."""

import concurrent.futures
from collections.abc import Collection, Mapping
from typing import Any, Literal

from shardkeep._arguments import Path
from shardkeep._errors import releasing_on_error
from shardkeep._save.driver import SaveJob, SaveReport
from shardkeep._save.native import FolderDestination, Options
from shardkeep._save.snapshot import Snapshot


@releasing_on_error
def save(
    path: Path,
    tree: Any,
    *,
    overwrite: bool = False,
    metadata: Mapping[Any, Any] | None = None,
    compression: Literal["auto", "float", "none"] = "auto",
    base: Path | None = None,
    memory_limit: int | None = None,
    timeout: float | None = 600,
    processes: Collection[int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> SaveReport:
    """Saves a pytree in the folder `path`: atomically, durably and with checksums.

    In a `jax.distributed` job all `processes` must call this, with the same path and tree. Other
    threads must not write to the tree's NumPy arrays during the call, which reads them in place.

    Args:
        path: The checkpoint's folder. Its parents are created.
        tree: Arrays, numbers, strings and bytes, in any containers.
        overwrite: Replace a checkpoint that is there. It stays whole until the new one is.
        metadata: Plain values, which `describe` gives back.
        compression: "auto" compresses only where that makes the save faster, "float" compresses as
            much as it can, and "none" stores raw bytes. All are lossless.
        base: An earlier checkpoint whose unchanged data is shared, not written again.
        memory_limit: Bytes of working memory beyond the arrays themselves.
        timeout: Seconds to wait for another process that makes no progress.
        processes: The indices of the processes that make this call. By default, all.
        storage_options: The endpoint, credentials and the like for `s3://`, `gs://` or `az://`.
        progress: Show a bar on standard error.

    Returns:
        The sizes of the checkpoint, and the time that each phase took.

    Raises:
        AlreadyExistsError: The folder is taken, and `overwrite` is not set.
        UnsupportedError: A leaf or a key cannot be stored. The message names it.
        MismatchError: An option is invalid, an array has shards outside `processes`, or the
            processes passed different paths or trees.
        NotFoundError: There is no checkpoint at `base`.
        StorageError: The storage failed.
        PeerError: Another process failed, died, or made no progress for `timeout` seconds.

    Example:
        ```python
        report = sk.save("run/final", {"params": params, "step": 1000})
        params = sk.load("run/final")["params"]
        ```
    """
    # Not `Options.among(locals())`: after an error, that dict would keep the tree alive.
    options = Options(
        overwrite=overwrite,
        metadata=metadata,
        compression=compression,
        base=base,
        memory_limit=memory_limit,
        timeout=timeout,
        processes=processes,
        storage_options=storage_options,
        progress=progress,
    )
    return SaveJob(FolderDestination(path, options), Snapshot(tree)).run(background=False).result()


@releasing_on_error
def save_async(
    path: Path,
    tree: Any,
    *,
    overwrite: bool = False,
    metadata: Mapping[Any, Any] | None = None,
    compression: Literal["auto", "float", "none"] = "auto",
    base: Path | None = None,
    snapshot: Literal["host", "device"] = "host",
    memory_limit: int | None = None,
    timeout: float | None = 600,
    processes: Collection[int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> concurrent.futures.Future[SaveReport]:
    """As `save`, but returns once the values are safe from donation, deletion and mutation.

    Saves to one folder commit in the order of their calls, and a load of that folder waits for
    them. The interpreter waits for pending saves before it exits. If one has failed, and the
    program has not read that from its future, it does not exit with status 0.

    Args:
        path: The checkpoint's folder. Its parents are created.
        tree: Arrays, numbers, strings and bytes, in any containers.
        overwrite: Replace a checkpoint that is there. It stays whole until the new one is.
        metadata: Plain values, which `describe` gives back.
        compression: "auto" compresses only where that makes the save faster, "float" compresses as
            much as it can, and "none" stores raw bytes. All are lossless.
        base: An earlier checkpoint whose unchanged data is shared, not written again.
        snapshot: Where the arrays of accelerators are copied before this returns. With "device",
            those that fit stay on their devices, and go to the host in the background.
        memory_limit: Bytes of working memory beyond the arrays themselves. If copies of the arrays
            need more, this call waits until enough of them are written.
        timeout: Seconds to wait for another process that makes no progress.
        processes: The indices of the processes that make this call. By default, all.
        storage_options: The endpoint, credentials and the like for `s3://`, `gs://` or `az://`.
        progress: Show a bar on standard error.

    Returns:
        A future of the report, which is done once the checkpoint is durable. It cannot be
        cancelled. It raises the errors of `save` that are not listed below, and logs them.

    Raises:
        UnsupportedError: A leaf or a key cannot be stored. The message names it.
        MismatchError: An option is invalid, or an array has shards outside `processes`.

    Example:
        ```python
        saving = sk.save_async("run/1000", state)
        state = train_step(state, batch)  # This may donate `state`.
        saving.result()
        ```
    """
    options = Options(
        overwrite=overwrite,
        metadata=metadata,
        compression=compression,
        base=base,
        snapshot=snapshot,
        memory_limit=memory_limit,
        timeout=timeout,
        processes=processes,
        storage_options=storage_options,
        progress=progress,
    )
    return SaveJob(FolderDestination(path, options), Snapshot(tree)).run(background=True)
