"""No process waits long for one that is dead or has failed, and none gives up on a late one."""

import os
import signal
import time

import pytest

import shardkeep as sk
from shardkeep import multihost
from shardkeep._devices import transfer
from tests.support.jobs import Job, spread
from tests.support.oracle import noise

pytestmark = [pytest.mark.processes, pytest.mark.stress]


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_a_peer_that_is_lost_between_saves_is_named_and_a_late_one_is_waited_for(path, end):
    def train(rank, path, end):
        os.environ["SHARDKEEP_SILENCE_SECONDS"] = "4"
        peer = multihost.all_gather(os.getpid())[1]
        # With no timeout, only the limit on silence can end a wait.
        with sk.Checkpointer(path, timeout=None) as ckpt:
            for step in range(3):
                if (rank, step) == (1, 1):
                    time.sleep(7)
                if (rank, step) == (1, 2):
                    os.kill(os.getpid(), end)
                try:
                    ckpt.save(step, step).result()
                except sk.PeerError:
                    # The test waits for both processes, so a frozen one must end too.
                    os.kill(peer, signal.SIGKILL)
                    raise

    with Job(2) as job:
        error, _ = job.attempt(train, path, end)
    assert isinstance(error, sk.PeerError) and error.rank == 1
    assert "process 1 died, froze or exited before this save" in str(error)
    assert sk.Checkpointer(path).steps() == [0, 1]


@pytest.mark.parametrize("failing", ["put", "compile"])
def test_a_broadcast_ends_everywhere_if_one_process_runs_out_of_memory(job, path, failing):
    def load(rank, path, failing):
        def exhaust(*arguments):
            raise MemoryError("out of memory")

        like = spread(noise((256, 1024)))
        with pytest.MonkeyPatch.context() as patch:
            if rank == 1:
                patch.setattr(transfer.link, failing, exhaust)
            sk.load(path, like, broadcast=True, memory_limit=1 << 20)

    sk.save(path, noise((256, 1024)))
    for rank, error in enumerate(job.attempt(load, path, failing)):
        assert isinstance(error, MemoryError if rank == 1 else sk.PeerError)
        assert "out of memory" in str(error)
    assert job.run(lambda rank: multihost.all_gather(rank)) == [[0, 1, 2, 3]] * 4
