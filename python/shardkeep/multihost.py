"""Barriers and exact exchanges of host values between the processes of a `jax.distributed` job.

All of it goes through the job's coordinator and none through devices, so any thread may call it.
Processes must make these calls in the same order. All of it also works in a single process.
"""

import json
import sys
import time
from collections.abc import Callable, Collection
from typing import Any

from shardkeep import _arguments, _jax_private
from shardkeep._distributed import encoding
from shardkeep._distributed.compare import differences, dissenter
from shardkeep._distributed.operation import Operation, place_in_job
from shardkeep._errors import MismatchError
from shardkeep._tree.pytrees import Flattened

__all__ = [
    "all_gather",
    "assert_equal",
    "broadcast_one_to_all",
    "broadcast_one_to_some",
    "is_primary_host",
    "process_count",
    "process_index",
    "reached_preemption",
    "should_skip_process_sync",
    "sync_global_processes",
]


class _UnequalError(MismatchError, AssertionError):
    """Also an `AssertionError`, which is what Orbax's and JAX's versions of these calls raise."""


def process_index() -> int:
    """This process's index in the job."""
    return place_in_job()[0]


def process_count() -> int:
    """The number of processes in the job."""
    return place_in_job()[1]


def is_primary_host(primary_host: int | None) -> bool:
    """Whether this is process `primary_host`. With None, every process is."""
    return primary_host is None or primary_host == process_index()


def should_skip_process_sync() -> bool:
    """Always False: barriers are never skipped."""
    return False


def reached_preemption(step: int) -> bool:
    """Whether JAX's preemption service has picked this step. Call it at every step, everywhere."""
    return _jax_private.reached_preemption(step)


def sync_global_processes(
    name: str, processes: Collection[int] | None = None, *, timeout: float | None = 600
) -> None:
    """Waits until all `processes` have called this. It is an error if their names differ."""
    began = time.monotonic()
    _exchange(f"the barrier {name!r}", processes, timeout, lambda: b"", lambda _: b"")
    if jax := sys.modules.get("jax"):
        event = "/jax/checkpoint/sync_global_devices_duration_sec"
        jax.monitoring.record_event_duration_secs(event, time.monotonic() - began)


def broadcast_one_to_some(
    in_tree: Any,
    *,
    is_source: bool | None = None,
    processes: Collection[int] | None = None,
    timeout: float | None = 600,
) -> Any:
    """Returns the source's `in_tree` on all `processes`, which alone call this.

    The source is the one process that passes `is_source=True`, or by default the lowest. The
    others' trees lend only their containers. Arrays arrive as NumPy, other leaves as they were.
    """
    ranks, ours = _members(processes), Flattened(in_tree)
    sends = process_index() == ranks[0] if is_source is None else is_source

    def pick(messages: list[bytes]) -> bytes:
        sources = [rank for rank, message in zip(ranks, messages, strict=True) if message]
        if len(sources) != 1:
            raise MismatchError(f"a broadcast needs exactly one source, and this has {sources}")
        return messages[ranks.index(sources[0])]

    message = _exchange(
        "a broadcast", ranks, timeout, lambda: encoding.encode(ours) if sends else b"", pick
    )
    return encoding.decode(message, ours)


def broadcast_one_to_all(
    in_tree: Any, is_source: bool | None = None, *, timeout: float | None = 600
) -> Any:
    """`broadcast_one_to_some`, among all processes."""
    return broadcast_one_to_some(in_tree, is_source=is_source, timeout=timeout)


def all_gather(
    in_tree: Any, *, processes: Collection[int] | None = None, timeout: float | None = 600
) -> list[Any]:
    """The `in_tree` of each of `processes`, in a list by rank. Their shapes may differ."""
    ours = Flattened(in_tree)
    gathered = _exchange(
        "all_gather", processes, timeout, lambda: encoding.encode(ours), encoding.pack
    )
    return [encoding.decode(message, ours) for message in encoding.unpack(gathered)]


def assert_equal(
    in_tree: Any,
    fail_message: str = "",
    *,
    processes: Collection[int] | None = None,
    timeout: float | None = 600,
) -> None:
    """Raises on all `processes`, naming the leaves, unless their trees have equal types and bits.

    The error is both a `MismatchError` and an `AssertionError`.
    """
    ranks = _members(processes)

    def digest() -> bytes:
        return json.dumps(
            encoding.digests(encoding.encode(Flattened(in_tree))), sort_keys=True
        ).encode()

    def compare(digests: list[bytes]) -> bytes:
        if (other := dissenter(digests)) is None:
            return b""
        accounts = {ranks[i]: json.loads(digests[i]) for i in (0, other)}
        heading = f"{fail_message} Values differ between processes:".strip()
        return "\n  ".join([heading, *differences(accounts)]).encode()

    if complaint := _exchange("assert_equal", ranks, timeout, digest, compare):
        raise _UnequalError(complaint.decode())


def _members(processes: Collection[int] | None) -> list[int]:
    rank, count = place_in_job()
    ranks = sorted({int(process) for process in processes or range(count)})
    if ranks[0] < 0 or ranks[-1] >= count:
        raise MismatchError(f"the job has {count} processes, so it lacks some of {ranks}")
    if rank not in ranks:
        raise MismatchError(f"process {rank} made a call that is only for processes {ranks}")
    return ranks


def _exchange(
    call: str,
    processes: Collection[int] | None,
    timeout: float | None,
    message: Callable[[], bytes],
    rule: Callable[[list[bytes]], bytes],
) -> bytes:
    """One round, which also finds out whether all processes are in the same `call`."""
    ranks = _members(processes)

    def judge(messages: list[bytes]) -> bytes:
        calls, bodies = zip(*map(encoding.unpack, messages), strict=True)
        if (other := dissenter(calls)) is None:
            return encoding.pack([b"", rule(list(bodies))])
        complaint = (
            f"name mismatch: process {ranks[0]} is in {calls[0].decode()},"
            f" and process {ranks[other]} is in {calls[other].decode()}"
        )
        return encoding.pack([complaint.encode(), b""])

    with Operation("exchange", ranks=ranks) as operation:
        operation.timeout = _arguments.seconds(timeout)
        verdict = operation.decide(call, encoding.pack([call.encode(), message()]), judge)
    complaint, answer = encoding.unpack(verdict)
    if complaint:
        raise _UnequalError(complaint.decode())
    return answer
