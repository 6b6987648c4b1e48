"""Runs cases in one process of a job, in step with the others."""

import contextlib
import dataclasses
import gc
import ipaddress
import json
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from shardkeep import _arguments, _jax_private, multihost
from shardkeep._errors import MismatchError
from shardkeep.bench import _checkpoint, _folder, _results
from shardkeep.bench._definition import Context, Skip
from shardkeep.bench._folder import Folder
from shardkeep.bench._metrics import Metrics
from shardkeep.bench._results import Outcome
from shardkeep.bench._suite import Case, Suite
from shardkeep.sharding import create_mesh


def use_cpu_devices(suite: Suite) -> None:
    if suite.cpu_devices is not None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", suite.cpu_devices // suite.processes)


def join(coordinator: str, processes: int, rank: int) -> None:
    """Joins a job. If its coordinator is on loopback, its collectives listen only there too."""
    is_local = coordinator.startswith("localhost:")
    with contextlib.suppress(ValueError):
        is_local = ipaddress.IPv4Address(coordinator.rpartition(":")[0]).is_loopback
    jax.distributed.initialize(
        coordinator,
        processes,
        rank,
        local_device_ids=[rank] if is_local else None,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if is_local else None,
    )
    if is_local:
        _jax_private.bind_collectives_to_loopback()


def scratch_folder(suite: Suite, run_id: int) -> Folder:
    """The only place in the suite's folder that a run writes to, or removes."""
    base = _arguments.location(suite.folder or tempfile.gettempdir())
    return Folder(base) / f"shardkeep-bench-{run_id}"


class Runner:
    def __init__(self, suite: Suite, run_id: int) -> None:
        self._suite = suite
        self._run_id = run_id
        self._made: tuple[Mesh, Any] | None = None

    def run(self, number: int, case: Case) -> Outcome:
        mesh = Mesh(jax.devices(), ("devices",)) if case.mesh is None else create_mesh(case.mesh)
        tree = self._tree(mesh)
        repeats = []
        nbytes = _checkpoint.nbytes(tree)
        outcome = case.outcome(leaves=len(jax.tree.leaves(tree)), nbytes=nbytes)
        prime = int(self._suite.prime_memory * nbytes / multihost.process_count())
        for index in range(case.repeats):
            metrics = Metrics(_prime_bytes=prime)
            with _fresh(scratch_folder(self._suite, self._run_id) / f"{number}-{index}") as path:
                copy = _checkpoint.fresh_copy(tree)
                try:
                    case.benchmark.function(
                        Context(copy, path, case.options, mesh, index, self._run_id), metrics
                    )
                except Skip as skip:
                    return dataclasses.replace(outcome, status="skipped", reason=str(skip))
                del copy
            gc.collect()
            own = json.dumps(metrics._figures, default=dataclasses.asdict)
            gathered = [json.loads(figures) for figures in multihost.all_gather(own)]
            if not any(gathered):
                raise MismatchError(
                    "the benchmark measured nothing with the `metrics` it was given"
                )
            repeats.append(gathered)
        return dataclasses.replace(outcome, figures=_results.summarise(repeats))

    def _tree(self, mesh: Mesh) -> Any:
        if self._made is None or self._made[0] != mesh:
            self._made = None
            self._made = mesh, self._suite.checkpoint.make(mesh)
        return self._made[1]


@contextlib.contextmanager
def _fresh(path: Folder) -> Iterator[Folder]:
    """After an error the processes are out of step, so removal is left to whoever ends the run."""
    _folder.create(path)
    multihost.sync_global_processes("the repeat begins")
    yield path
    multihost.sync_global_processes("the repeat ends", timeout=None)
    if multihost.process_index() == 0:
        _folder.remove(path)
