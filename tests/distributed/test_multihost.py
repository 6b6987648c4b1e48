import os
import signal
import time
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import shardkeep as sk
from shardkeep import multihost
from tests.support.jobs import Job, coordinator_keys
from tests.support.oracle import assert_same, noise

EXACT = {
    "int64": np.array([2**40 + 5]),
    "bool": np.array([True, False]),
    "bfloat16": noise((3, 2), jnp.bfloat16),
    "scalars": (2**100, True, -0.0, 1j, np.float32(1), None),
    "text": ["é\udc80", b"\xff", "long" * 2000],
    3: np.zeros((0, 2)),
}


class Pair(NamedTuple):
    first: Any
    second: Any


def test_everything_works_in_a_single_process():
    assert (multihost.process_index(), multihost.process_count()) == (0, 1)
    assert [multihost.is_primary_host(host) for host in (0, None, 1)] == [True, True, False]
    assert not multihost.should_skip_process_sync()
    assert not multihost.reached_preemption(3)
    multihost.sync_global_processes("alone", {0})
    multihost.assert_equal(EXACT)
    assert_same(multihost.broadcast_one_to_all(EXACT), EXACT)
    assert_same(multihost.all_gather(Pair(1, jnp.ones(2))), [Pair(1, np.ones(2, np.float32))])
    with pytest.raises(ValueError, match="has 1 processes"):
        multihost.broadcast_one_to_some(1, processes={1})
    with pytest.raises(sk.UnsupportedError, match="cannot send a/0"):
        multihost.all_gather({"a": [object()]})


def test_broadcast_values_arrive_exactly(job):
    def check(rank):
        assert (multihost.process_index(), multihost.process_count()) == (rank, 4)
        assert_same(multihost.broadcast_one_to_all(EXACT if rank == 0 else None), EXACT)
        assert_same(
            multihost.broadcast_one_to_all(Pair(rank, "x" * rank), rank == 2), Pair(2, "xx")
        )
        large = noise((10_000_000,))
        assert_same(multihost.broadcast_one_to_all(large if rank == 3 else 0, rank == 3), large)
        assert coordinator_keys() == []

    job.run(check)


def test_subsets_meet_without_the_others(job):
    def check(rank):
        team = {1, 3} if rank % 2 else {0, 2}
        for _ in range(1 + rank % 2):
            multihost.sync_global_processes(f"team {rank % 2}", team)
        with pytest.raises(ValueError, match=f"process {rank} made a call that is only for"):
            multihost.sync_global_processes("other team", {0, 1, 2, 3} - team)
        return multihost.broadcast_one_to_some(rank, processes=team), multihost.all_gather(
            np.arange(rank)
        )

    for rank, (first, gathered) in enumerate(job.run(check)):
        assert first == rank % 2
        assert_same(gathered, [np.arange(n) for n in range(4)])


def test_a_barrier_holds_until_the_last_arrives(job, tmp_path):
    def check(rank, folder):
        time.sleep(0.2 * rank)
        (folder / str(rank)).touch()
        multihost.sync_global_processes("all here")
        return len(os.listdir(folder))

    assert job.run(check, tmp_path) == [4] * 4


def test_names_and_values_that_differ_are_errors_everywhere(job):
    for error in job.attempt(lambda rank: multihost.sync_global_processes("ab"[rank == 2])):
        assert isinstance(error, AssertionError)
        assert "process 0 is in the barrier 'a', and process 2 is in the barrier 'b'" in str(error)

    def compare(rank):
        multihost.assert_equal(dict(reversed(EXACT.items())) if rank else EXACT)
        multihost.assert_equal(
            {"same": 1, "seed": 1 + rank // 3, "w": np.full(2, rank // 3)}, "Oh."
        )

    for error in job.attempt(compare):
        assert isinstance(error, AssertionError) and isinstance(error, sk.MismatchError)
        assert [line.split(":")[0] for line in str(error).splitlines()[1:]] == ["  seed", "  w"]
        assert str(error).startswith("Oh. ")
    for error in job.attempt(lambda rank: multihost.broadcast_one_to_all(1, rank < 2)):
        assert "exactly one source, and this has [0, 1]" in str(error)


@pytest.mark.processes
def test_a_barrier_times_out_naming_the_absent():
    def wait(rank):
        if rank == 0:
            multihost.sync_global_processes("lonely", timeout=1)

    def until_preempted(rank):
        for step in range(10**6):
            if rank == 1 and step == 3:
                os.kill(os.getpid(), signal.SIGTERM)
            if multihost.reached_preemption(step):
                return step
            time.sleep(0.01)

    with Job(2) as job:
        error, _ = job.attempt(wait)
        assert (type(error), error.rank) == (sk.PeerError, 1)
        assert "lonely" in str(error)
        first, second = job.run(until_preempted)
        assert first == second >= 3
