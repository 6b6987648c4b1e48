"""Processes that end, are interrupted or are replaced while threads wait on the coordinator."""

import contextlib
import signal
import socket
import subprocess

import pytest

import shardkeep as sk
from tests.support import releases, scripts

pytestmark = [pytest.mark.processes, pytest.mark.stress]


JOIN = """
    import faulthandler, jax, os, threading, time
    from shardkeep._jax_private import bind_collectives_to_loopback
    from tests.support import internals

    address, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    options = {}
    if "recoverable" in sys.argv:
        jax.config.update("jax_enable_recoverability", True)
        options["heartbeat_timeout_seconds"] = 4
    jax.distributed.initialize(
        address,
        2,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        **options,
    )
    bind_collectives_to_loopback()
"""


@pytest.fixture
def start(path):
    """Starts one process of a job of two. The report of a failed test has the logs of all."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:

        def start(code, rank, *more, **options):
            if "recoverable" in more:
                releases.need_recoverability()
            # Standard error is inherited, so pytest captures it.
            process = scripts.start(JOIN + code, address, rank, path, *more, stderr=None, **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def finish(process):
    out, _ = process.communicate(timeout=200)
    assert process.returncode == 0, out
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


@pytest.mark.parametrize("death", ["after a save", "in a vote", "after a vote"])
def test_a_process_that_rejoins_a_recoverable_job_saves_with_the_survivor(start, path, death):
    code = """
    # The survivor must wait for the replacement, however slowly that starts.
    os.environ["SHARDKEEP_SILENCE_SECONDS"] = "150"
    is_replacement = "replacement" in sys.argv
    death = sys.argv[-1] if rank == 1 and not is_replacement else None
    with sk.Checkpointer(folder, every_seconds=0.05, timeout=150) as ckpt:
        step, saves = 0, 0
        while saves < (1 if is_replacement else 2):
            step += 1
            time.sleep(0.01)
            if ckpt.should_save(step):
                if death == "after a vote" and saves == 1:
                    os._exit(0)
                if death == "in a vote":
                    internals.replace_vote(ckpt, lambda vote: os._exit(0))
                ckpt.save(step, sk.PerProcess(is_replacement)).result()
                saves += 1
                if death == "after a save":
                    os._exit(0)
        print(step, flush=True)
    os._exit(0) if rank == 1 else time.sleep(1000)
    """
    survivor = start(code, 0, "recoverable")
    finish(start(code, 1, "recoverable", death))
    step = finish(start(code, 1, "recoverable", "replacement"))
    assert survivor.stdout.readline() == step
    assert sk.load(path / step.strip()) == [False, True]


@pytest.mark.parametrize("handler", ["ours", "JAX's"])
def test_a_preemption_save_does_not_wait_for_a_dead_process_outside_its_group(start, path, handler):
    code = f"""
    sk.multihost.sync_global_processes("joined")
    if rank == 1:
        os._exit(0)
    sys.stdin.readline()
    options = dict(every=10**9, processes=[0], handle_sigterm={handler == "ours"})
    # If JAX were asked while it waits for the dead process, this would end the program.
    faulthandler.dump_traceback_later(120, exit=True)
    with sk.Checkpointer(folder, **options) as ckpt:
        for step in range(1, 10**6):
            if step == 2:
                signal.raise_signal(signal.SIGTERM)
                # JAX looks for the signal once a second.
                time.sleep(2.5)
            ckpt.maybe_save(step, step)
            if ckpt.preempted:
                break
            time.sleep(0.1)
    print(step, flush=True)
    # JAX's own exit would wait for the dead process.
    os._exit(0)
    """
    survivor = start(code, 0, "recoverable", stdin=subprocess.PIPE)
    finish(start(code, 1, "recoverable"))
    survivor.stdin.write("the other process is dead\n")
    step = int(finish(survivor))
    assert sk.load(path / str(step)) == step


def test_a_notice_that_has_been_answered_does_not_stop_a_replacement(start, path):
    code = """
    sk.multihost.process_index()
    if rank == 0:
        time.sleep(1000)
    with sk.Checkpointer(folder, every=10**9, processes=[1]) as ckpt:
        _, last = ckpt.restore_or(0)
        for step in range((last or 0) + 1, 5):
            if step == 2:
                signal.raise_signal(signal.SIGTERM)
            ckpt.maybe_save(step, step)
            if ckpt.preempted:
                break
    jax._src.distributed.global_state.client.blocking_key_value_get(
        "RECEIVED_PREEMPTION_NOTICE", 100_000
    )
    print(step, ckpt.preempted, flush=True)
    os._exit(0)
    """
    start(code, 0, "recoverable")
    assert finish(start(code, 1, "recoverable")) == "2 True\n"
    assert finish(start(code, 1, "recoverable")) == "4 False\n"
