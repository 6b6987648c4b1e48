"""Processes of a job divide the cores and the memory of the host that they share."""

import math
import os

import pytest

from shardkeep import _engine

pytestmark = pytest.mark.slow


def test_only_processes_on_one_host_divide_it_and_those_pinned_apart_keep_their_cores(job):
    def work(rank):
        from shardkeep import _engine, multihost
        from shardkeep._devices import host_memory
        from shardkeep._distributed import neighbours

        if rank == 3:
            neighbours.host_id = lambda: "another machine"
        multihost.sync_global_processes("first call")
        shares = _engine.share_of_cores(), host_memory.sharers()
        # One neighbour that may run only on cores that this process may not.
        cpus, _ = _engine.allotment()
        _engine.set_neighbours([([cpus[-1] + 1], [])])
        return *shares, _engine.share_of_cores()

    _engine.set_neighbours([])
    cores = _engine.share_of_cores()
    assert cores <= len(os.sched_getaffinity(0))
    *together, apart = job.run(work)
    assert apart == (cores, 1, cores)
    for share, sharers, when_pinned in together:
        assert (share, sharers, when_pinned) == (math.ceil(cores / 3), 3, cores)
