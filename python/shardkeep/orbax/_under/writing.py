"""Has the engine write one tree into a folder that Orbax makes and commits."""

import concurrent.futures
import os
import time
import weakref
from collections.abc import Callable
from typing import Any

import jax

from shardkeep import _threads
from shardkeep._devices import platforms
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._save.driver import SaveJob, SaveReport
from shardkeep._save.snapshot import Snapshot
from shardkeep.orbax import _paths
from shardkeep.orbax._under import calls, declining, internals
from shardkeep.orbax._under.internals import CallOptions
from shardkeep.orbax._write import trees
from shardkeep.orbax._write.destination import OrbaxDestination
from shardkeep.orbax._write.items import OrbaxOptions, TreeItem

# Orbax's tree handlers do not keep the `active_processes` that they are given.
active_processes = weakref.WeakKeyDictionary[Any, set[int] | None]()


def start(handler: Any, directory: Any, args: Any) -> "_Write | None":
    """Returns once the arrays are safe from changes. None if Orbax is to write the tree."""
    began = time.perf_counter()
    leaves = jax.tree.leaves(args.item)
    types = sorted(set(map(type, leaves)), key=str)
    is_empty = not leaves or any(0 in getattr(leaf, "shape", ()) for leaf in leaves)
    # Orbax has errors of its own for these.
    if is_empty or not internals.handles_all(handler, types):
        return None
    if not isinstance(directory, os.PathLike | str):
        declining.decline("save", f"its folder is a {type(directory).__name__}")
        return None
    save = calls.save_into(directory)
    # That has been logged.
    if save is not None and save.obstacle:
        return None
    options = internals.tree_options(handler)
    processes = active_processes.get(handler)
    if processes is None and save is not None:
        call = CallOptions(save.operation.group.primary, set(save.operation.ranks))
        call = call if options.primary_host is not None else call._replace(primary_host=None)
    else:
        call = CallOptions(options.primary_host, processes)
    reason = (
        calls.obstacle(directory, call)
        or internals.obstacle_to_save(handler, args, types)
        or _obstacle_in_devices(leaves, ProcessGroup.of(call.active_processes))
    )
    if not reason and not options.use_zarr3 and not options.use_compression:
        reason = "zarr 2 without compression has no place for checksums. Set use_zarr3=True"
    if reason:
        declining.decline("save", reason)
        return None

    item = TreeItem(
        args.item,
        handler.typestr(),
        None if args.save_args is None else trees.leaf_options(args.item, args.save_args),
        options.use_compression,
        args.custom_metadata,
        allows_empty=True,
        use_zarr3=options.use_zarr3,
        data_file_size=args.ocdbt_target_data_file_size or None,
        has_array_metadata=options.has_array_metadata,
    )
    job_options = OrbaxOptions(
        part_of_save=True,
        processes=call.active_processes,
        timeout=calls.TIMEOUT,
        snapshot=options.snapshot,
        # Copies of arrays get half of it.
        memory_limit=options.transfer_limit and 2 * options.transfer_limit,
        buffer_limit=options.write_limit,
    )
    destination = _InOrbaxsFolder(_paths.location(directory), job_options)
    destination.save = save
    destination.wait_for_folder = internals.folder_creation()
    job = SaveJob(destination, Snapshot(item))
    job.run(background=True)
    return _Write(job, save, began)


def _obstacle_in_devices(leaves: list[Any], group: ProcessGroup) -> str | None:
    shardings = {getattr(leaf, "sharding", None) for leaf in leaves}
    devices = {device for sharding in shardings if sharding for device in sharding.device_set}
    if platforms.are_remote(devices):
        return "its devices are on other hosts, as under Pathways"
    if group.outsiders([{device.process_index for device in devices}]):
        return "its arrays have shards outside active_processes"
    return None


class _InOrbaxsFolder(OrbaxDestination):
    """Orbax makes the folder in the background, and would remove one that we had made first."""

    begins_early = False
    save: calls.Save | None
    wait_for_folder: Callable[[], object]

    def join(self, group: ProcessGroup) -> Operation:
        if self.save is None or self.save.operation.group != group:
            return super().join(group)
        within = os.path.relpath(self.path, _paths.location(self.save.written.parent))
        return self.save.operation.inner("save", str(within))

    def begin(self) -> None:
        created = _threads.submit(self.wait_for_folder, "shardkeep-folder", daemon=True)
        self.operation.wait_for(created)
        created.result()
        super().begin()


class _Write:
    """A running job, as one of Orbax's futures."""

    def __init__(self, job: SaveJob, save: calls.Save | None, began: float) -> None:
        self._job = job
        self._save = save
        self._blocked = time.perf_counter() - began
        self._is_reported = False
        # Orbax reports a failure.
        job.is_unattended = False

    def result(self, timeout: float | None = None) -> None:
        if not self._job.future.wait(timeout):
            raise TimeoutError(f"the arrays were not written within {timeout:g} s")
        report = self._job.future.result()
        if not self._is_reported:
            self._is_reported = True
            self._report(report)

    def cancel(self) -> None:
        """Returns once nothing more is written, since Orbax then removes the folder."""
        if not self._job.future.done():
            self._job.abort(concurrent.futures.CancelledError())

    def _report(self, report: SaveReport) -> None:
        """Records the events that Orbax's own code would have, for programs that chart them."""
        if self._save is not None:
            self._save.trees.append(report.nbytes)
        event = "/jax/orbax/write/"
        jax.monitoring.record_event_duration_secs(
            f"{event}blocking_d2h_duration_secs", self._blocked
        )
        record = getattr(jax.monitoring, "record_scalar", None)
        if record is not None and self._job.operation.is_primary:
            size = report.nbytes / 2**30
            record(f"{event}gbytes", size)
            record(f"{event}blocking_gbytes_per_sec", size / self._blocked)
            record(f"{event}gbytes_per_sec", size / report.seconds["total"])
