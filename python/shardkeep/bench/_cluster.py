"""Runs a suite in this process, as one of a job that something else has started."""

import contextlib
import traceback
from collections.abc import Generator
from typing import Any

import jax

from shardkeep import multihost
from shardkeep._errors import CheckpointError, MismatchError
from shardkeep.bench import _folder, _machine, _run
from shardkeep.bench._results import Outcome
from shardkeep.bench._suite import Case, Suite

_FAILED = "the case failed with"


def join(suite: Suite, coordinator: str | None, rank: int | None, run_id: int) -> int:
    """Returns the run id of process 0."""
    if (coordinator is None) != (rank is None):
        raise MismatchError("--coordinator and --process-id go together")
    if rank is not None and not 0 <= rank < suite.processes:
        raise MismatchError(f"--process-id {rank} is not one of --processes {suite.processes}")
    if suite.folder is None:
        raise MismatchError("a job on a cluster needs a --folder that all its processes see")
    _run.use_cpu_devices(suite)
    if coordinator is not None and rank is not None:
        _run.join(coordinator, suite.processes, rank)
    else:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise MismatchError(f"JAX detects no cluster: pass --coordinator. {error}") from None
    return int(multihost.broadcast_one_to_all(run_id))


def run(
    suite: Suite, cases: list[Case], chosen: list[int], run_id: int
) -> Generator[tuple[Outcome, dict[str, Any]]]:
    """Yields each case's outcome. It stops at a failure, which leaves the processes out of step."""
    runner = _run.Runner(suite, run_id)
    scratch = _run.scratch_folder(suite, run_id)
    hardware = _machine.hardware(scratch)
    try:
        for number in chosen:
            try:
                outcome = runner.run(number, cases[number])
            except Exception as error:
                traceback.print_exc()
                reason = f"{type(error).__name__}: {error}"
                _tell_the_others(reason)
                yield cases[number].outcome(status="failed", reason=reason), hardware
                return
            yield outcome, hardware
    finally:
        if multihost.process_index() == 0:
            with contextlib.suppress(CheckpointError, OSError):
                _folder.remove(scratch)


def _tell_the_others(reason: str) -> None:
    """Enters a barrier that is named for the reason. The others' barrier fails, and quotes it."""
    if _FAILED not in reason:
        with contextlib.suppress(CheckpointError):
            multihost.sync_global_processes(f"{_FAILED} {reason[:500]}", timeout=30)
