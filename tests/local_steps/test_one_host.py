"""What needs no second host: which steps go where, which count, and the command."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import shardkeep as sk
from shardkeep import _threads
from tests.local_steps.runs import Run
from tests.support import internals, proxy
from tests.support.accelerators import posing
from tests.support.oracle import assert_bits, flip, noise, sharded
from tests.support.paths import ROOT

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path).using(replicas=0)


def tree(step):
    return {"step": step, "w": noise((2000,), seed=step)}


def advance(run, until):
    """The step that it resumed from."""
    with run.open() as ckpt:
        state, last = ckpt.restore_or(tree(0))
        assert state["step"] == (last or 0)
        assert_bits(state["w"], tree(last or 0)["w"])
        for step in range((last or 0) + 1, until + 1):
            ckpt.maybe_save(step, tree(step), {"loss": 1 / step})
    return last


def durable(run):
    return sk.Checkpointer(run.directory).steps()


def command(*arguments):
    line = [sys.executable, "-m", "shardkeep", *map(str, arguments)]
    return subprocess.run(line, check=True, capture_output=True, text=True).stdout


def test_which_steps_go_where(run):
    saved = []
    run = run.using(every=3, on_save=lambda step, report: saved.append((step, report.is_local)))
    with run.open() as ckpt:
        assert [step for step in range(1, 9) if ckpt.maybe_save(step, tree(step))] == [
            2,
            3,
            4,
            6,
            8,
        ]
        assert (ckpt.steps(), ckpt.latest_step()) == ([3, 6, 8], 8)
        assert not ckpt.should_save(8)
        # Nobody asked whether it was due, so it is meant to last.
        ckpt.save(8, tree(8))
    assert sorted(saved) == [(2, True), (3, False), (4, True), (6, False), (8, False), (8, True)]
    assert (durable(run), run.held(0)) == ([3, 6, 8], [8])


def test_a_step_is_safe_on_return_if_only_one_of_its_two_saves_gets_a_thread(run, monkeypatch):
    changed = threading.Event()
    try_start = _threads.try_start
    jobs = []

    def start_only_the_first_job(work, name, **options):
        if getattr(work, "__name__", "") != "_finish":
            return try_start(work, name, **options)
        jobs.append(work)
        return len(jobs) == 1 and try_start(lambda: (changed.wait(1), work()), name)

    state = tree(1)
    with run.using(every=1, local_every=1).open() as ckpt:
        monkeypatch.setattr(_threads, "try_start", start_only_the_first_job)
        ckpt.save(1, state)
        state["w"][:] = 0
        changed.set()
    monkeypatch.undo()
    assert len(jobs) == 2
    # Only the local step is left to resume from.
    shutil.rmtree(run.directory / "1")
    assert advance(run, 1) == 1


def test_local_alone_saves_every_step_there_and_none_to_the_directory(run):
    advance(run.using(every=None, local_every=None), 3)
    assert (durable(run), run.held(0)) == ([], [3])


def test_a_later_step_in_the_directory_wins(run):
    run = run.using(every=5)
    advance(run, 5)
    assert (run.held(0), advance(run, 6), advance(run, 0)) == ([4], 5, 6)


def test_a_loop_that_forgets_to_resume_does_not_replace_a_later_step(run):
    advance(run, 8)
    with pytest.raises(sk.AlreadyExistsError, match="below local step 8"), run.open() as ckpt:
        ckpt.maybe_save(2, tree(2))
    assert advance(run, 0) == 8
    with run.using(overwrite=True).open() as ckpt:
        ckpt.maybe_save(2, tree(2))
    assert advance(run, 0) == 2


def test_another_save_of_the_same_step_in_the_directory_wins(run):
    advance(run, 10)
    sk.save(run.directory / "10", tree(77), overwrite=True)
    with run.open() as ckpt:
        assert ckpt.restore_or(tree(0))[0]["step"] == ckpt.load(10)["step"] == 77


def test_a_loop_that_repeats_its_restored_step_gives_it_to_a_directory_that_lacks_it(run):
    advance(run, 10)
    for is_there in (True, False):
        with run.open() as ckpt:
            assert ckpt.restore_or(tree(0))[1] == 10
            assert ckpt.maybe_save(10, tree(10)) != is_there
        assert durable(run) == [10]
        shutil.rmtree(run.directory / "10")


def test_a_damaged_later_step_in_the_directory_gives_way_to_a_local_one(run):
    run = run.using(every=5)
    advance(run, 5)
    flip(next((run.directory / "5").glob("*.pack")), 10)
    with pytest.warns(RuntimeWarning, match="Step 5 is damaged, so training resumes from step 4"):
        assert advance(run, 5) == 4
    assert advance(run, 0) == 5


def test_steps_metrics_and_load_cover_the_local_step_before_and_after_a_resume(run):
    advance(run, 14)
    ckpt = run.open()
    for call in (lambda: None, lambda: ckpt.restore_or(tree(0)), ckpt.close):
        call()
        assert (ckpt.steps(), ckpt.metrics(14)) == ([10, 14], {"loss": 1 / 14})
        assert [ckpt.load(step)["step"] for step in (None, 14, 10)] == [14, 14, 10]
    with pytest.raises(sk.NotFoundError):
        ckpt.load(12)


def test_runs_that_share_a_folder_keep_apart(run):
    other = run.using(directory=run.top / "other")
    run = run.using(directory=f"{run.directory}/")
    advance(run, 4)
    assert (advance(other, 8), run.held(0)) == (None, [4, 8])
    assert (advance(run.using(directory=run.directory), 0), advance(other, 0)) == (4, 8)


def test_steps_of_an_earlier_run_at_the_same_path_are_neither_taken_nor_deleted(run):
    advance(run, 8)
    shutil.rmtree(run.directory)
    assert run.open().steps() == []
    with pytest.warns(RuntimeWarning, match="from scratch. Local step 8 is of an earlier run"):
        assert advance(run, 2) is None
    assert (run.held(0), advance(run, 0)) == ([2, 8], 2)


@pytest.mark.processes
@pytest.mark.parametrize(
    "roll_back",
    [
        lambda run: run.open().rollback(10),
        lambda run: sk.Checkpointer(run.directory).rollback(10),
        lambda run: command("rm", run.directory, "--after", 10),
    ],
    ids=["with local", "without local", "command"],
)
def test_a_rolled_back_step_is_never_taken(run, roll_back):
    advance(run, 24)
    roll_back(run)
    assert run.open().steps() == [10]
    assert (advance(run, 12), advance(run, 0), run.held(0)) == (10, 12, [12])


def test_a_loop_rolls_back_and_goes_on(run):
    with run.using(every=5).open() as ckpt:
        for step in range(1, 16):
            ckpt.maybe_save(step, tree(step))
        with pytest.raises(sk.NotFoundError):
            ckpt.rollback(12)
        assert ckpt.steps() == [5, 10, 14, 15]
        ckpt.rollback(14)
        assert (ckpt.steps(), ckpt.restore_or(tree(0))[1]) == ([5, 10, 14], 14)
        ckpt.rollback(5)
        assert (ckpt.steps(), run.held(0)) == ([5], [])
        ckpt.maybe_save(6, tree(6))
    assert advance(run, 0) == 6


@pytest.mark.parametrize(("step", "left"), [(14, [10]), (20, [10])])
def test_delete_takes_the_local_copy_too(run, step, left):
    advance(run, step)
    with run.open() as ckpt:
        ckpt.delete(step)
        assert (ckpt.steps(), run.held(0), ckpt.restore_or(tree(0))[1]) == (left, [], 10)


def test_steps_saved_after_another_job_has_rolled_back_count_again(run):
    advance(run, 10)
    with internals.SECONDS_BETWEEN_NOTES.set(0), run.open() as ckpt:
        ckpt.restore_or(tree(0))
        sk.Checkpointer(run.directory).rollback(10)
        for step in (12, 14):
            ckpt.maybe_save(step, tree(step))
            ckpt.wait()
            internals.hosts_of(ckpt).record.flush()
    assert advance(run, 0) == 14


def test_sigterm_commits_locally_while_an_earlier_durable_save_is_stuck(run):
    def wait_for_local_step_11():
        while not list(run.folder(0).glob("11-*/root.shardkeep")):
            assert not is_late.wait(0.01)

    is_late = threading.Event()
    (timer := threading.Timer(100, is_late.set)).start()
    with (
        internals.WRITE.before(wait_for_local_step_11),
        # Otherwise this process would take JAX's later notices for answered.
        internals.HAS_ANSWERED_SIGTERM.set(False),
        sk.Checkpointer(run.directory, local=run.folder(0), **run.options) as ckpt,
    ):
        try:
            ckpt.maybe_save(10, tree(10))
            os.kill(os.getpid(), signal.SIGTERM)
            assert ckpt.maybe_save(11, tree(11))
        finally:
            timer.cancel()
        assert ckpt.preempted
    assert (durable(run), run.held(0)) == ([10, 11], [11])
    # The two saves have one id, so the directory makes up for a flipped bit.
    flip(next(run.step_folder(0).glob("*.pack")), 10)
    with pytest.warns(RuntimeWarning, match="repair of local step 11 failed"):
        assert advance(run, 0) == 11


def test_local_steps_commit_while_the_bucket_does_not_answer(run, s3):
    is_back = threading.Event()
    with proxy.Proxy(s3.endpoint) as slow:
        bucket = s3.behind(slow)
        run = run.using(directory=bucket / "run", storage_options=bucket.options)
        with run.open() as ckpt:
            ckpt.restore_or(tree(0))
            slow.rule = lambda server, request: is_back.wait() and server.forward(request)
            try:
                for step in range(1, 7):
                    ckpt.maybe_save(step, tree(step))
                ckpt.wait()
                assert run.held(0) == [6]
            finally:
                is_back.set()
        assert (advance(run, 12), advance(run, 0)) == (6, 12)


def test_a_folder_that_cannot_be_made_stops_neither_training_nor_durable_saves(run):
    run.folder(0).write_text("a file")
    with pytest.warns(RuntimeWarning, match=os.strerror(errno.ENOTDIR)) as caught:
        advance(run, 10)
    assert (len(caught), durable(run)) == (5, [10])


def test_a_failed_start_of_a_durable_save_leaves_no_local_step(run):
    advance(run, 12)
    with run.open() as ckpt:
        with pytest.raises(sk.AlreadyExistsError):
            ckpt.save(10, tree(77))
        with pytest.raises(sk.UnsupportedError):
            ckpt.maybe_save(14, {"leaf": object()})
    assert (run.held(0), advance(run, 0)) == ([12], 12)


def test_ctrl_c_right_after_a_local_save_has_started_does_not_orphan_it(run):
    def start_and_interrupt(start, job, **options):
        futures.append(start(job, **options))
        raise KeyboardInterrupt

    advance(run, 2)
    futures = []
    with run.open() as ckpt:
        with (
            internals.JOB_RUN.wrap(start_and_interrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            ckpt.maybe_save(4, tree(4))
        ckpt.maybe_save(6, tree(6))
        assert futures[0].done()
    assert (run.held(0), advance(run, 0)) == ([6], 6)


@pytest.mark.parametrize("limit", [None, 1 << 20])
def test_one_snapshot_of_an_accelerator_feeds_both_saves(run, limit):
    values = noise((512, 2048))
    host = values.copy()
    with posing("gpu"), run.using(memory_limit=limit).open() as ckpt:
        array = jax.device_put(values, sharded(["x"]))
        ckpt.maybe_save(10, [array, host])
        array.delete()
        host[:] = 0
    for folder in (run.directory / "10", run.step_folder(0)):
        for loaded in sk.load(folder):
            assert_bits(loaded, values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"local": None}, "need `local`"),
        ({"local_every": 0}, "local_every must be a whole number from 1"),
        ({"replicas": -1}, "replicas must be a whole number from 0"),
        ({"local": "s3://bucket/run"}, "local must be a folder of this host"),
        ({"local": "same", "directory": "same"}, "another folder than `directory`"),
        ({"directory": "run", "tiers": "http://127.0.0.1:1"}, "cannot be combined with `tiers`"),
    ],
)
def test_bad_arguments(run, options, message):
    with pytest.raises(sk.MismatchError, match=message):
        run.using(**options).open()


def test_too_few_hosts_are_logged_once(run, caplog):
    advance(run.using(replicas=1), 4)
    assert caplog.text.count("replicas=1 needs 2 hosts, and the job has 1") == 1


@pytest.mark.processes
def test_the_command_lists_and_cleans_a_local_folder(run):
    advance(run, 4)
    committed = run.step_folder(0)
    killed = shutil.copytree(committed, committed.with_name("6" + committed.name[1:]))
    (killed / "root.shardkeep").rename(killed / "root.draft")
    (run.folder(0) / "notes.txt").write_text("not ours")

    listed = json.loads(command("ls", run.folder(0), "--json"))["steps"]
    assert [(row["step"], row["state"]) for row in listed] == [(4, "committed"), (6, "unfinished")]
    assert (listed[0]["shares"], listed[0]["metrics"]) == ([0], {"loss": 0.25})
    assert "1 of 1" in command("ls", run.folder(0))
    assert json.loads(command("ls", run.directory, "--json"))["steps"] == []
    command("clean", run.directory)
    command("clean", run.folder(0), "--dry-run")
    assert run.held(0) == [4, 6]
    command("clean", run.folder(0))
    assert sorted(os.listdir(run.folder(0))) == [committed.name, "notes.txt"]
    assert advance(run, 0) == 4


def test_the_golden_folders_resume(run):
    """They are what two hosts and the directory held."""
    golden = ROOT / "tests/data/golden/local"
    shutil.copytree(golden / "run", run.directory)
    for host in ("host0", "host1"):
        (source,) = (golden / host).iterdir()
        run.wipe(0)
        shutil.copytree(source, run.folder(0) / source.name)
        with run.open() as ckpt:
            weights, last = ckpt.restore_or(np.zeros((4, 12), np.int32))
            assert (last, ckpt.metrics(6)) == (6, {"loss": 0.25})
        assert_bits(weights, np.arange(48, dtype=np.int32).reshape(4, 12))
    assert internals.DIRECTORY_HASH.get()("gs://bucket/run") == 0xE69E696CACD7EC22
