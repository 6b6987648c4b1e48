"""Barriers and exact exchanges of host values between the processes of a `jax.distributed` job.

All of it goes through the job's coordinator and none through devices, so any thread may call it.
Processes must make these calls in the same order. All of it also works in a single process.
"""

import sys
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from shardkeep import _arguments, _jax_private
from shardkeep._distributed import encoding
from shardkeep._distributed.compare import differences, first_differing
from shardkeep._distributed.group import ProcessGroup, place_in_job
from shardkeep._distributed.operation import Operation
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

V = TypeVar("V")
R = TypeVar("R")


class _UnequalError(MismatchError, AssertionError):
    """Also an `AssertionError`, which is what Orbax's and JAX's versions of these calls raise."""


def process_index() -> int:
    """This process's index in the job."""
    return place_in_job()[0]


def process_count() -> int:
    """The number of processes in the job."""
    return place_in_job()[1]


def is_primary_host(primary_host: int | None) -> bool:
    """Whether this process is the primary.

    Args:
        primary_host: The primary's index. With None, every process is a primary.

    Returns:
        True in process `primary_host`.
    """
    return primary_host is None or primary_host == process_index()


def should_skip_process_sync() -> bool:
    """Always False: barriers are never skipped."""
    return False


def reached_preemption(step: int) -> bool:
    """Asks JAX's preemption service whether to stop. Call it at every step, in every process.

    Args:
        step: The step that the loop has reached.

    Returns:
        True in all processes at one step after a preemption notice. Always False outside a job.
    """
    return _jax_private.reached_preemption(step)


def sync_global_processes(
    name: str, processes: Collection[int] | None = None, *, timeout: float | None = 600
) -> None:
    """Waits until all `processes` have called this.

    Args:
        name: The barrier's name, which must be the same in all of them.
        processes: The processes that make this call. By default, all.
        timeout: Seconds to wait for another process, or None to wait for ever.

    Raises:
        MismatchError: The names differ, or `processes` does not fit this process and the job.
        PeerError: Another process failed, died, or did not come within `timeout`.

    Example:
        ```python
        if multihost.process_index() == 0:
            download(url, folder)
        multihost.sync_global_processes("downloaded")
        ```
    """
    began = time.monotonic()
    _exchange(f"the barrier {name!r}", processes, timeout, lambda: None, lambda _: None)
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

    Args:
        in_tree: In the source, the values. In the others, only its containers are used.
        is_source: True in exactly one process. By default the lowest is the source.
        processes: The processes that make this call. By default, all.
        timeout: Seconds to wait for another process, or None to wait for ever.

    Returns:
        The source's tree. Arrays arrive as NumPy arrays, and other leaves as they were.

    Raises:
        MismatchError: There is not exactly one source, or `processes` does not fit.
        UnsupportedError: A leaf is a function or another object, or its shards span processes.
        PeerError: Another process failed, died, or did not come within `timeout`.
    """
    ranks = _group(processes).ranks
    ours = Flattened(in_tree)
    sends = process_index() == ranks[0] if is_source is None else is_source

    def pick(messages: list[bytes]) -> bytes:
        sources = [rank for rank, message in zip(ranks, messages, strict=True) if message]
        if len(sources) != 1:
            raise MismatchError(f"a broadcast needs exactly one source, and this has {sources}")
        return messages[ranks.index(sources[0])]

    message = _exchange(
        "a broadcast", processes, timeout, lambda: encoding.encode(ours) if sends else b"", pick
    )
    return encoding.decode(message, ours)


def broadcast_one_to_all(
    in_tree: Any, is_source: bool | None = None, *, timeout: float | None = 600
) -> Any:
    """Returns the source's `in_tree` on all processes.

    Args:
        in_tree: In the source, the values. In the others, only its containers are used.
        is_source: True in exactly one process. By default process 0 is the source.
        timeout: Seconds to wait for another process, or None to wait for ever.

    Returns:
        The source's tree. Arrays arrive as NumPy arrays, and other leaves as they were.

    Raises:
        MismatchError: There is not exactly one source.
        UnsupportedError: A leaf is a function or another object, or its shards span processes.
        PeerError: Another process failed, died, or did not come within `timeout`.

    Example:
        ```python
        run_name = multihost.broadcast_one_to_all(time.strftime("%Y%m%d-%H%M%S"))
        ```
    """
    return broadcast_one_to_some(in_tree, is_source=is_source, timeout=timeout)


def all_gather(
    in_tree: Any, *, processes: Collection[int] | None = None, timeout: float | None = 600
) -> list[Any]:
    """Gives each of `processes` the trees of all.

    Args:
        in_tree: This process's values. Their shapes may differ from the others'.
        processes: The processes that make this call. By default, all.
        timeout: Seconds to wait for another process, or None to wait for ever.

    Returns:
        The trees in a list, by rank. Arrays arrive as NumPy arrays.

    Raises:
        MismatchError: `processes` leaves out this process, or has one that is not in the job.
        UnsupportedError: A leaf is a function or another object, or its shards span processes.
        PeerError: Another process failed, died, or did not come within `timeout`.

    Example:
        ```python
        examples_seen = sum(multihost.all_gather(len(batch)))
        ```
    """
    ours = Flattened(in_tree)
    gathered = _exchange("all_gather", processes, timeout, lambda: encoding.encode(ours), list)
    return [encoding.decode(message, ours) for message in gathered]


def assert_equal(
    in_tree: Any,
    fail_message: str = "",
    *,
    processes: Collection[int] | None = None,
    timeout: float | None = 600,
) -> None:
    """Raises on all `processes`, naming the leaves, unless their trees have equal types and bits.

    Args:
        in_tree: This process's values.
        fail_message: The start of the error's message.
        processes: The processes that make this call. By default, all.
        timeout: Seconds to wait for another process, or None to wait for ever.

    Raises:
        MismatchError: The trees differ. This error is also an `AssertionError`.
        UnsupportedError: A leaf is a function or another object, or its shards span processes.
        PeerError: Another process failed, died, or did not come within `timeout`.
    """
    ranks = _group(processes).ranks

    def digest() -> dict[str, str]:
        return dict(sorted(encoding.digests(encoding.encode(Flattened(in_tree))).items()))

    def compare(digests: list[dict[str, str]]) -> None:
        if (other := first_differing(digests)) is None:
            return
        accounts = {ranks[i]: digests[i] for i in (0, other)}
        heading = f"{fail_message} Values differ between processes:".strip()
        raise _UnequalError("\n  ".join([heading, *differences(accounts)]))

    _exchange("assert_equal", processes, timeout, digest, compare)


def _group(processes: Collection[int] | None) -> ProcessGroup:
    # As in Orbax, an empty collection stands for all processes.
    return ProcessGroup.of(processes or None)


def _exchange(
    call: str,
    processes: Collection[int] | None,
    timeout: float | None,
    message: Callable[[], V],
    rule: Callable[[list[V]], R],
) -> R:
    """One round, which also finds out whether all processes are in the same `call`.

    If it succeeds, they are all at this point of the program. So no later call can be the partner
    of an earlier one that failed, and the round tells each process which those were.
    """
    group = _group(processes)
    ranks = group.ranks

    def judge(messages: list[tuple[str, dict[str, int], V]]) -> _Verdict:
        calls, failures, bodies = zip(*messages, strict=True)
        if (other := first_differing(calls)) is not None:
            complaint = (
                f"name mismatch: process {ranks[0]} is in {calls[0]},"
                f" and process {ranks[other]} is in {calls[other]}"
            )
            return _Verdict(complaint, are_calls_different=True)
        try:
            answer = rule(list(bodies))
        except _UnequalError as error:
            return _Verdict(str(error))
        settled: dict[str, int] = {}
        for latest in failures:
            settled |= {key: max(number, settled.get(key, 0)) for key, number in latest.items()}
        return _Verdict(settled=settled, answer=answer)

    with Operation("exchange", group, subject=f"{call} {timeout}") as operation:
        operation.timeout = _arguments.seconds(timeout)
        member = operation.member
        failures = {} if member is None else member.latest_failures(group)
        verdict = operation.gather(call, (call, failures, message()), judge)
        if verdict.are_calls_different:
            operation.note_different_calls()
        if member is not None:
            member.settle(verdict.settled)
    if verdict.complaint:
        raise _UnequalError(verdict.complaint)
    answer: R = verdict.answer
    return answer


class _Verdict(NamedTuple):
    complaint: str = ""
    are_calls_different: bool = False
    # For `Member.settle`.
    settled: Mapping[str, int] = {}
    answer: Any = None
