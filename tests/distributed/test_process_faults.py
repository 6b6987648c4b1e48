"""Processes that fail, die, dawdle or disagree."""

import contextlib
import logging.handlers
import os
import resource
import signal
import time

import jax.numpy as jnp
import numpy as np
import pytest

import shardkeep as sk
from shardkeep._distributed import at_exit, heartbeat
from tests.support import internals, scripts
from tests.support.jobs import Job, coordinator_keys, spread
from tests.support.oracle import assert_bits, flip, noise

pytestmark = [pytest.mark.processes, pytest.mark.stress]


VALUE = noise((2048, 1024))


def assert_the_next_save_works(job, path):
    assert not list(path.glob("*"))

    def save(rank, path):
        sk.save(path, spread(VALUE, ["x"]))
        assert coordinator_keys() == []

    job.run(save, path)
    assert_bits(sk.load(path), VALUE)


def assert_blamed(outcomes, rank, kind, cause):
    assert isinstance(outcomes[rank], kind), outcomes
    for error in outcomes[:rank] + outcomes[rank + 1 :]:
        assert isinstance(error, sk.PeerError), outcomes
        assert error.rank == rank
        assert f"process {rank}" in str(error)
        assert cause in str(error)


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_full_disk_on_one_process_fails_all(job, path, culprit):
    def save(rank, path, culprit):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000 if rank == culprit else -1, -1))
        try:
            sk.save_async(path, spread(VALUE, ["x"])).result()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))

    assert_blamed(job.attempt(save, path, culprit), culprit, sk.StorageError, "File too large")
    assert_the_next_save_works(job, path)


def test_a_process_that_finishes_after_the_abort_leaves_nothing(job, path):
    def save(rank, path):
        def wait_for_the_abort(feed, *arguments, **keywords):
            while not (path / "began").exists() and not list(path.glob("*.pending")):
                time.sleep(0.001)
            (path / "began").touch()
            time.sleep(0.1)
            assert rank, "process 0 gives up"
            while list(path.glob("*.pending")):
                time.sleep(0.001)
            feed(*arguments, **keywords)

        with internals.FEED.wrap(wait_for_the_abort):
            sk.save(path, spread(VALUE[:8], ["x"]), overwrite=True)

    path.mkdir()
    assert_blamed(job.attempt(save, path), 0, AssertionError, "gives up")
    assert os.listdir(path) == ["began"]


def test_no_process_clears_up_after_a_primary_that_exits_while_it_commits(job, tmp_path):
    def save(rank, folder):
        def wait_for(name):
            while not (folder / name).exists():
                time.sleep(0.005)

        def exit_in_the_commit(*_):
            # As after Ctrl-C in the interpreter's wait for this thread, which then goes on.
            at_exit._end_all()
            (folder / "left").touch()
            wait_for("ended")
            packs.extend(folder.glob("step/*.pack"))
            raise SystemExit

        packs = []
        with (
            internals.COMMIT.set(exit_in_the_commit),
            internals.DISCARD.before(lambda: wait_for("left")),
        ):
            if rank < 2:
                with pytest.raises((SystemExit, sk.PeerError)):
                    sk.save(folder / "step", sk.PerProcess(VALUE[:8]), processes=[0, 1])
                (folder / "ended").touch()
        return len(packs)

    assert job.run(save, tmp_path)[0] == 2


def test_an_unsupported_leaf_on_one_process_fails_all(job, path):
    outcomes = job.attempt(
        lambda rank, path: sk.save(path, {"x": object() if rank == 3 else 1}), path
    )
    assert_blamed(outcomes, 3, sk.UnsupportedError, "x: a object")
    assert_the_next_save_works(job, path)


def test_a_failure_stops_processes_that_are_still_writing(job, path):
    def save(rank, path):
        # Process 1 has a terabyte of zeros, which would take it minutes.
        own = np.broadcast_to(np.zeros(1 << 17), (1 << 20, 1 << 17)) if rank == 1 else VALUE
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000 if rank == 2 else -1, -1))
        try:
            sk.save(path, sk.PerProcess(own))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))

    assert_blamed(job.attempt(save, path), 2, sk.StorageError, "File too large")
    assert_the_next_save_works(job, path)


@pytest.mark.parametrize("broadcast", [False, True])
def test_damage_that_one_process_reads_fails_all(job, path, broadcast):
    job.run(lambda rank, path: sk.save(path, spread(VALUE, ["x"])), path)
    flip(next(path.glob("*-p1-*.pack")), 1000)

    def load(rank, path, broadcast):
        sk.load(path, spread(VALUE, [] if broadcast else ["x"]), broadcast=broadcast)

    assert_blamed(job.attempt(load, path, broadcast), 1, sk.CorruptError, "fails its checksum")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("key", "extra: process 0 has nothing, and process 2 has Int(1)"),
        ("shape", "host: process 0 has int64[3]"),
        ("sharding", "w: process 0 has float32[2048, 1024]"),
        ("scalar", "step: process 0 has Int(5), and process 2 has Int(6)"),
        ("numpy", "host: process 2 has other values"),
        ("local", "local: process 2 has other values"),
        ("path", "different paths"),
    ],
)
def test_processes_that_disagree_are_all_told_how(job, path, case, message):
    def save(rank, path, case):
        tree = {"w": spread(VALUE, ["x"]), "step": 5, "host": np.arange(3), "local": jnp.ones(2)}
        changes = {
            "key": {"extra": 1},
            "shape": {"host": np.arange(4)},
            "sharding": {"w": spread(VALUE, [None, "x"])},
            "scalar": {"step": 6},
            "numpy": {"host": np.arange(3)[::-1]},
            "local": {"local": jnp.zeros(2)},
        }
        odd = rank == 2
        sk.save(
            path / "x" if odd and case == "path" else path, tree | changes.get(odd and case, {})
        )

    for error in job.attempt(save, path, case):
        assert isinstance(error, sk.MismatchError)
        assert message in str(error)
    assert_the_next_save_works(job, path)


def test_processes_that_do_not_see_the_same_storage_are_all_told(job, tmp_path):
    def save(rank, folder):
        # The same path then leads elsewhere in process 3, as /tmp does on another host.
        (own := folder / str(rank == 3)).mkdir(exist_ok=True)
        os.chdir(own)
        sk.save("/proc/self/cwd/ckpt", spread(VALUE, ["x"]))

    for error in job.attempt(save, tmp_path):
        assert isinstance(error, sk.MismatchError)
        assert "do not see the same storage: process 3" in str(error)
    assert not list(tmp_path.glob("*/*"))


def test_an_existing_checkpoint_is_the_same_error_everywhere(job, path):
    sk.save(path, 1)
    assert {type(e) for e in job.attempt(lambda rank, path: sk.save(path, 2), path)} == {
        sk.AlreadyExistsError
    }


@pytest.mark.parametrize("culprit", [0, 3])
def test_a_late_process_is_named_in_the_log_and_at_the_timeout(job, path, culprit):
    def save(rank, path, culprit):
        log = logging.handlers.BufferingHandler(100)
        logging.getLogger("shardkeep").addHandler(log)
        while rank == culprit and len(list(path.parent.glob("gave up *"))) < 3:
            time.sleep(0.05)
        with pytest.raises(sk.PeerError) as caught:
            sk.save(path, 1, timeout=4)
        (path.parent / f"gave up {rank}").touch()
        return str(caught.value), [record.getMessage() for record in log.buffer]

    for rank, (error, log) in enumerate(job.run(save, path, culprit)):
        assert error.startswith(
            f"process {culprit} made no progress for 4 s (it has not made the call"
        )
        assert "phase 'begin'" in error
        assert rank == culprit or f"for process {culprit} in phase 'begin'" in log[-1]
    assert_the_next_save_works(job, path)


def save_slowly(rank, path, pauses):
    """Process 1 hands over its rows a part at a time, with a pause before each."""

    def feed(save, contents, **_):
        for part, pause in enumerate(pauses):
            time.sleep(pause)
            save.push([(0, (part << 18,), np.ones(1 << 18, np.float32))], False)

    with internals.FEED.set(feed) if rank == 1 else contextlib.nullcontext():
        sk.save(path, sk.PerProcess(np.ones(len(pauses) << 18, np.float32)), timeout=3)


def test_a_slow_process_that_makes_progress_is_waited_for(job, path):
    job.run(save_slowly, path, [0.4] * 16)
    assert sk.load(path)[1].all()


def test_a_stuck_process_is_named_with_its_phase(job, path):
    for error in job.attempt(save_slowly, path, [0, 7]):
        assert isinstance(error, sk.PeerError)
        assert "process 1 made no progress for 3 s (in phase 'write')" in str(error)
    assert_the_next_save_works(job, path)


def save_and_die(rank, path, victim):
    def die_once_writing():
        while len(list(path.glob("*.pack"))) < 2:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    heartbeat.SILENCE_SECONDS = 4
    if rank == victim:
        internals.FEED.before(die_once_writing).start()
    sk.save(path, spread(VALUE, ["x"]), overwrite=True)


def test_a_killed_process_is_named_and_the_old_checkpoint_stays(path):
    assert heartbeat.SILENCE_SECONDS <= 25
    sk.save(path, "old")
    with Job(4) as job:
        assert_blamed(job.attempt(save_and_die, path, 2), 2, ChildProcessError, "died")
    assert os.listdir(path) == ["root.shardkeep"]
    assert sk.load(path) == "old"


def test_a_killed_coordinator_leaves_storage_consistent(path):
    sk.save(path, "old")
    with Job(4) as job:
        for outcome in job.attempt(save_and_die, path, 0):
            assert isinstance(outcome, ChildProcessError | sk.PeerError)
    assert sk.load(path) == "old"
    scripts.clean(path)
    assert os.listdir(path) == ["root.shardkeep"]
