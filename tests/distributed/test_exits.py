"""Processes that end, are interrupted or are replaced while threads wait on the coordinator."""

import contextlib
import signal
import socket

import pytest

import shardkeep as sk
from tests.support import scripts

JOIN = """
    import jax, os, threading, time
    from shardkeep._jax_private import bind_collectives_to_loopback

    address, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    jax.config.update("jax_enable_recoverability", "recoverable" in sys.argv)
    jax.distributed.initialize(
        address,
        2,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=4 if "recoverable" in sys.argv else 100,
    )
    bind_collectives_to_loopback()
"""


@pytest.fixture
def start(path):
    """Starts one process of a job of two."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:

        def start(code, rank, *more):
            process = stack.enter_context(scripts.start(JOIN + code, address, rank, path, *more))
            stack.callback(process.kill)
            return process

        yield start


def finish(process):
    out, err = process.communicate(timeout=200)
    assert process.returncode == 0, err
    return out


@pytest.mark.parametrize("ending", ["pass", "jax.distributed.shutdown()"])
def test_waits_that_are_interrupted_or_left_open_let_the_process_exit(start, ending):
    code = f"""
    ckpt = sk.Checkpointer(folder, every=10)
    ckpt.should_save(1)
    try:
        if rank == 1:
            threading.Timer(0.5, os.kill, [os.getpid(), {int(signal.SIGINT)}]).start()
            sk.multihost.sync_global_processes("only one comes")
    except KeyboardInterrupt:
        print("interrupted")
    jax._src.distributed.global_state.client.wait_at_barrier("given up", 60_000)
    print(sk.multihost.all_gather(rank))

    def wait_in_vain():
        try:
            sk.multihost.sync_global_processes("never")
        except BaseException:
            pass

    if rank == 1:
        threading.Thread(target=wait_in_vain, daemon=True).start()
        time.sleep(0.3)
    {ending}
    """
    processes = [start(code, rank) for rank in range(2)]
    assert list(map(finish, processes)) == ["[0, 1]\n", "interrupted\n[0, 1]\n"]


def test_a_process_that_rejoins_a_recoverable_job_saves_with_the_survivor(start, path):
    code = """
    is_replacement = "replacement" in sys.argv
    with sk.Checkpointer(folder, every_seconds=0.05, timeout=150) as ckpt:
        step, saves = 0, 0
        while saves < (2 if rank == 0 else 1):
            step += 1
            time.sleep(0.01)
            if ckpt.should_save(step):
                ckpt.save(step, sk.PerProcess(is_replacement)).result()
                saves += 1
                if rank == 1 and not is_replacement:
                    os._exit(0)
        print(step, flush=True)
    os._exit(0) if rank == 1 else time.sleep(1000)
    """
    survivor = start(code, 0, "recoverable")
    finish(start(code, 1, "recoverable"))
    step = finish(start(code, 1, "recoverable", "replacement"))
    assert survivor.stdout.readline() == step
    assert sk.load(path / step.strip()) == [False, True]
