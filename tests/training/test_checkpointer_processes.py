import os
import resource
import signal
import threading
import time

import numpy as np
import pytest

import shardkeep as sk
from shardkeep._distributed import heartbeat
from shardkeep._errors import AbsentChunksError
from tests.support import internals
from tests.support.jobs import Job, coordinator_keys, spread
from tests.support.oracle import assert_bits, flip, noise
from tests.support.tier_service import until

pytestmark = [pytest.mark.longest, pytest.mark.posed, pytest.mark.processes]


def state(step):
    return {"step": step, "w": spread(noise((64, 1024), seed=step), ["x"])}


@pytest.mark.parametrize("options", [{"every_seconds": 0.3}, {"max_overhead": 0.05}])
def test_loops_of_different_speeds_save_the_same_steps(job, path, options):
    def train(rank, path, options):
        with sk.Checkpointer(path, keep=sk.Last(2), **options) as ckpt:
            saved = []
            # It ends after three saves and not at a time, since a busy machine makes saves rarer.
            for step in range(0, 30_000, 2):
                time.sleep(0.004 + 0.002 * rank)
                if ckpt.should_save(step):
                    saved.append(step)
                    ckpt.save(step, state(step))
                if len(saved) == 3:
                    break
            kept = ckpt.steps()
        assert coordinator_keys() == []
        return saved, kept

    (saved, kept), *others = job.run(train, path, options)
    assert others == [(saved, kept)] * 3
    assert len(saved) == 3
    assert kept == saved[-2:]


def train_until_preempted(rank, path):
    # JAX's own handler turns the signal into its notice.
    with sk.Checkpointer(path, every=10**9, handle_sigterm=False) as ckpt:
        for step in range(1, 10**6):
            time.sleep(0.002 * (1 + rank))
            if (rank, step) == (1, 20):
                os.kill(os.getpid(), signal.SIGTERM)
            ckpt.maybe_save(step, {"step": step})
            if ckpt.preempted:
                return sk.load(path / str(step))["step"]


def test_sigterm_to_one_process_makes_all_save_one_step_and_reaches_jax_too(path):
    def train(rank, path):
        with sk.Checkpointer(path, every=10**9) as ckpt:
            preempted_at, noticed_at = [], []
            for step in range(1, 5000):
                time.sleep(0.002 * (1 + rank))
                if (rank, step) == (1, 20):
                    os.kill(os.getpid(), signal.SIGTERM)
                if ckpt.maybe_save(step, {"step": step}) and ckpt.preempted:
                    preempted_at.append(step)
                if sk.multihost.reached_preemption(step):
                    noticed_at.append(step)
                if preempted_at and noticed_at:
                    return preempted_at[0]
        raise AssertionError((preempted_at, noticed_at))

    # A job of its own, since JAX's notice outlasts the test.
    with Job(3) as job:
        (step,) = set(job.run(train, path))
    assert sk.load(path / str(step)) == {"step": step}


def test_a_request_to_stop_after_the_last_step_counts_even_once_it_is_voted_on(job, path):
    def train(rank, path):
        with sk.Checkpointer(path, every=100) as ckpt:
            ckpt.maybe_save(1, {"step": 1})
            if rank == 1:
                internals.pretend_sigterm(ckpt)
            until(lambda: internals.has_voted(ckpt))
            sk.multihost.sync_global_processes("voted")
        return ckpt.preempted

    assert job.run(train, path) == [True] * 4


def test_jaxs_preemption_notice_makes_all_save_one_step(path):
    with Job(2) as job:
        (step,) = set(job.run(train_until_preempted, path))
    assert sorted(os.listdir(path)) == [str(step), "run.shardkeep"]


def test_a_process_that_cannot_resume_raises_its_own_error_though_others_fail_first(job, path):
    def resume(rank, path):
        def find_chunks_absent():
            if rank == 2:
                raise AbsentChunksError("chunks are absent")

        with sk.Checkpointer(path) as ckpt:
            ckpt.save(1, state(1)).result()
            with (
                internals.LOAD.before(find_chunks_absent),
                internals.failing_in_turn(is_last=rank == 2),
                pytest.raises(AbsentChunksError if rank == 2 else sk.PeerError),
            ):
                ckpt.restore_or(state(0))

    job.run(resume, path)


def test_damage_that_one_process_sees_makes_all_fall_back(job, path):
    def save(rank, path):
        with sk.Checkpointer(path, incremental=True) as ckpt:
            assert ckpt.restore_or(0) == (0, None)
            for step in (1, 2):
                ckpt.save(step, state(step))

    def resume(rank, path):
        with sk.Checkpointer(path) as ckpt:
            with pytest.warns(RuntimeWarning, match="Step 2 is damaged"):
                got, step = ckpt.restore_or(state(0))
            assert_bits(got["w"], noise((64, 1024), seed=1))
            ckpt.save(2, state(2))
            return step, ckpt.steps()

    job.run(save, path)
    flip(next(path.glob("2/*-p3-*.pack")), 100)
    assert job.run(resume, path) == [(1, [1, 2])] * 4


def test_later_saves_commit_after_one_process_fails_alone(job, path):
    def train(rank, path):
        failures = 0
        with sk.Checkpointer(path) as ckpt:
            for step in range(5):
                try:
                    ckpt.save(step, sk.PerProcess(object() if (rank, step) == (1, 1) else 0))
                except sk.CheckpointError:
                    failures += 1
            return failures, ckpt.steps()

    assert job.run(train, path) == [(1, [0, 2, 3, 4])] * 4


def test_a_failed_save_raises_at_the_same_step_everywhere(job, path):
    def train(rank, path):
        w = spread(np.ones(8, np.float32), ["x"])
        with sk.Checkpointer(path, every=10**9) as ckpt:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000 if rank == 1 else -1, -1))
            try:
                for step in range(10**6):
                    float(w.sum())  # A process that left early would hang the others here.
                    ckpt.maybe_save(step, state(0))
            except sk.CheckpointError as error:
                return step, "File too large" in str(error)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))

    assert [named for _, named in set(job.run(train, path))] == [True]


def test_closing_gives_sigterm_back_to_jax(path):
    def train(rank, path):
        sk.Checkpointer(path, every=1).close()
        os.kill(os.getpid(), signal.SIGTERM)
        return next(step for step in range(10**9) if sk.multihost.reached_preemption(step))

    with Job(2) as job:
        assert len(set(job.run(train, path))) == 1


@pytest.mark.parametrize("end", ["is killed", "fails and leaves"])
def test_a_peers_error_leaves_the_block_without_waiting_for_another_save(path, end):
    def train(rank, path, end):
        def stop(*_, **__):
            while not list(path.glob("1/*.pending")):
                time.sleep(0.01)
            if end == "is killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("out of memory")

        heartbeat.SILENCE_SECONDS = 4
        # With no timeout, a save that waited for process 1 would wait for ever.
        with sk.Checkpointer(path, every=1, timeout=None) as ckpt:
            for step in range(3):
                if (rank, step) == (1, 1):
                    internals.FEED.set(stop).start()
                ckpt.maybe_save(step, state(step))

    def wait_for_threads(rank):
        for thread in threading.enumerate():
            if thread.name.startswith("shardkeep"):
                thread.join()

    with Job(2) as job:
        error, _ = job.attempt(train, path, end)
        assert isinstance(error, sk.PeerError) and error.rank == 1
        if end != "is killed":
            job.run(wait_for_threads)
    assert sk.Checkpointer(path).steps() == [0]


def test_files_that_a_peer_writes_after_an_aborted_first_save_block_no_restart(path):
    def save(rank, path):
        def write_late_and_die(transaction):
            while list(path.glob("0/*.pending")):
                time.sleep(0.01)
            (path / "0").mkdir(exist_ok=True)
            (path / f"0/{transaction.id}-p1-0.pack").write_bytes(b"late")
            os.kill(os.getpid(), signal.SIGKILL)

        def begin(real_begin, *arguments):
            transaction = real_begin(*arguments)
            arguments[0].barrier("all have seen the marker")
            if rank == 1:
                write_late_and_die(transaction)
            raise RuntimeError("out of memory")

        internals.BEGIN.wrap(begin).start()
        internals.SECONDS_TO_LEAVE.set(1).start()
        sk.save(path / "0", state(0))

    with Job(2) as job:
        assert list(map(type, job.attempt(save, path))) == [RuntimeError, ChildProcessError]
    assert list(path.glob("0/*.pack"))
    with sk.Checkpointer(path) as ckpt:
        assert (ckpt.steps(), ckpt.restore_or("fresh")) == ([], ("fresh", None))
        ckpt.save(1, 1)
    # Its data goes at once, and its tombstone once nothing more can arrive.
    (tombstone,) = (path / "0").iterdir()
    os.utime(tombstone, (0, 0))
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(2, 2)
    assert sorted(os.listdir(path)) == ["1", "2", "run.shardkeep"]


def test_processes_follow_score_and_roll_back_together(job, path):
    def work(rank, path):
        if rank == 0:
            return None
        random, reports = np.random.RandomState(rank), []
        tree = {"random": sk.PerProcess(random)}
        options = {"processes": [1, 2, 3], "on_save": lambda step, _: reports.append(step)}
        with sk.Checkpointer(path, **options) as ckpt:
            draws = {}
            for step in (1, 2, 3, 4):
                ckpt.save(step, tree)
                draws[step] = random.normal()
            for step in ckpt.follow(timeout=0.1):
                ckpt.load(step, tree)
                assert random.normal() == draws[step]
                ckpt.add_metrics(step, {"val": abs(step - 2)})
            with pytest.raises(sk.NotFoundError):
                ckpt.rollback(7)
            with pytest.raises(sk.MismatchError, match="different calls"):
                ckpt.delete(rank)
            with pytest.raises(sk.AlreadyExistsError, match="rollback"):
                ckpt.save(4, tree)
            ckpt.delete(1)
            ckpt.rollback(3)
            ckpt.load(like=tree)
            assert random.normal() == draws[3]
            ckpt.save(4, tree)
            return ckpt.steps(), ckpt.best_step("val"), reports

    assert job.run(work, path) == [None] + [([2, 3, 4], 2, [1, 2, 3, 4, 4])] * 3

    random = np.random.RandomState(0)
    like = {"random": sk.PerProcess(random)}
    with pytest.raises(sk.MismatchError, match=r'saved by 3 processes.*missing="keep"'):
        sk.Checkpointer(path).restore_or(like)
    with pytest.warns(RuntimeWarning, match="saved by 3 processes, and loaded by 1"):
        assert sk.Checkpointer(path).restore_or(like, missing="keep") == (like, 4)
    assert random.normal() == np.random.RandomState(0).normal()


def test_an_error_of_on_save_in_one_process_leaves_the_others_in_step(job, path):
    def work(rank, path):
        def on_save(step, report):
            if (rank, step) == (2, 1):
                raise KeyError("upload")

        failures = 0
        with sk.Checkpointer(path, on_save=on_save) as ckpt:
            for step in (1, 2, 3):
                try:
                    ckpt.maybe_save(step, step)
                except KeyError:
                    failures += 1
            return ckpt.steps(), failures

    assert job.run(work, path) == [([1, 2, 3], int(rank == 2)) for rank in range(4)]


def test_processes_list_the_same_steps_when_a_score_comes_after_the_pass(job, path):
    def work(rank, path):
        with sk.Checkpointer(path, keep=sk.Best(1, "val")) as ckpt:
            ckpt.save(1, 1, metrics={"val": 1})
            ckpt.save(2, 2)
            ckpt.wait()
            sk.multihost.sync_global_processes("passed")
            ckpt.add_metrics(2, {"val": 0})
            return ckpt.steps()

    assert job.run(work, path) == [[1, 2]] * 4


def test_all_start_again_if_the_latest_step_is_deleted_under_one(job, path):
    def work(rank, path):
        def overtaken(read, location, *arguments, **keywords):
            step = int(os.path.basename(location))
            if rank == 2 and step % 2:
                (path / f"later/{step + 1}").rename(path / str(step + 1))
                (path / str(step)).rename(path / f"later/{step}")
            return read(location, *arguments, **keywords)

        ckpt = sk.Checkpointer(path)
        for step in (2, 4):
            sk.save(path / f"later/{step}", state(step))
        with internals.OPEN.wrap(overtaken):
            ckpt.save(1, state(1))
            loaded = ckpt.load(like=state(0))
            ckpt.save(3, state(3))
            return loaded["step"], ckpt.restore_or(state(0))[1]

    assert job.run(work, path) == [(2, 4)] * 4
