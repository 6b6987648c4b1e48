"""Which steps and files a run keeps."""

import functools
import os
import shutil
import time

import numpy as np
import pytest

import shardkeep as sk
from tests.support import internals, scripts
from tests.support.internals import Gate
from tests.support.oracle import assert_bits, assert_same
from tests.support.runs import run, state

NAN = float("nan")
LOSSES = [5, 1, NAN, 3, 0.5, 9, NAN, 4, 8, NAN]


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (None, list(range(10))),
        ([], [9]),
        (sk.Last(3), [7, 8, 9]),
        (sk.Best(2, "loss"), [1, 4, 9]),
        (sk.Best(2, "loss", mode="max"), [5, 8, 9]),
        ([sk.Every(4), sk.Last(1), sk.Best(2, "loss")], [0, 1, 4, 8, 9]),
        (sk.Within(3600), list(range(10))),
    ],
)
def test_retention_is_the_same_with_and_without_restarts(tmp_path, keep, expected):
    assert run(tmp_path / "once", range(10), LOSSES, keep=keep) == expected
    for step in range(10):
        kept = run(tmp_path / "restarted", [step], LOSSES, keep=keep)
    assert kept == expected == sorted(int(step.name) for step in tmp_path.glob("restarted/[0-9]*"))


def test_within_lets_old_steps_go(path):
    run(path, [1, 2])
    time.sleep(0.3)
    assert run(path, [3], keep=sk.Within(0.2)) == [3]


def test_deleting_holds_up_no_save_and_follows_a_durable_step(path):
    with Gate(internals.DELETE_STEP) as deletion, sk.Checkpointer(path, keep=sk.Last(1)) as ckpt:
        for step in range(2):
            ckpt.save(step, state(step))
        assert deletion.reached.wait(60)
        assert_same(sk.load(path / "1"), state(1))
        for step in range(2, 4):
            ckpt.save(step, state(step)).result()
        deletion.opened.set()
        assert ckpt.steps() == [3]
    assert [step for _, step, *_ in deletion.calls] == [0, 1, 2]


def test_one_pass_serves_all_saves_that_ended_meanwhile(path, caplog):
    with Gate(internals.TIDY) as tidy, sk.Checkpointer(path, keep=sk.Last(2)) as ckpt:
        ckpt.save(0, 0)
        assert tidy.reached.wait(60)
        for step in range(1, 20):
            ckpt.save(step, step).result()
        tidy.opened.set()
        assert ckpt.steps() == [18, 19]
    assert len(tidy.calls) == 2
    # The first pass was late, and saw later steps than its own. That is no rollback.
    assert caplog.text == ""


def test_a_run_that_was_rolled_back_is_told_once_what_a_restart_would_resume(path, caplog):
    run(path, [10])
    run(path, [5, 6], overwrite=True)
    assert caplog.text.count("is below step 10") == 1


def test_a_step_that_another_job_saves_anew_during_a_pass_stays(path):
    class SavesMeanwhile(sk.Policy):
        """It is asked once the pass has read the steps."""

        def keeps(self, steps, now):
            sk.save(path / "1", "anew", overwrite=True)
            return []

    run(path, [1])
    assert run(path, [2], keep=SavesMeanwhile()) == [1, 2]
    assert sk.load(path / "1") == "anew"


def test_a_late_pass_spares_the_step_that_a_rolled_back_run_has_just_saved(path):
    run(path, [2, 8, 9])
    with (
        Gate(internals.TIDY) as tidy,
        sk.Checkpointer(path, keep=sk.Last(2), overwrite=True) as ckpt,
    ):
        ckpt.save(1, "anew")
        assert tidy.reached.wait(60)
        ckpt.save(2, "anew").result()
        tidy.opened.set()
        assert (ckpt.steps(), ckpt.load(2)) == ([2, 8, 9], "anew")


def test_steps_from_before_a_change_of_metric_stay(path, caplog):
    assert run(path, range(3), [5, 1, 3], keep=sk.Best(1, "loss")) == [1, 2]
    for steps, expected in [([3, 4, 5], [1, 2, 3, 5]), ([6], [1, 2, 3, 6])]:
        caplog.clear()
        with sk.Checkpointer(path, keep=sk.Best(1, "error")) as ckpt:
            for step in steps:
                ckpt.save(step, step, metrics={"error": step})
            assert ckpt.steps() == expected
        assert caplog.text.count("before the run had the metric 'error'") == 1


def test_best_keeps_all_steps_until_one_has_its_metric(path, caplog):
    with sk.Checkpointer(path, keep=sk.Best(1, "val_loss")) as ckpt:
        for step, loss in enumerate([0.1, 0.5, 0.9]):
            ckpt.save(step, step, metrics={"val/loss": loss})
        assert ckpt.steps() == [0, 1, 2]
        assert "no metric 'val_loss'" in caplog.text
        ckpt.add_metrics(0, {"val_loss": 0.1})
        ckpt.save(3, 3)
        assert ckpt.steps() == [0, 3]


def test_a_long_run_that_keeps_all_steps_is_not_listed_after_every_save(path):
    run(path, [0])
    for step in range(1, 160):
        shutil.copytree(path / "0", path / str(step))
    with Gate(internals.TIDY) as tidy, sk.Checkpointer(path) as ckpt:
        tidy.opened.set()
        for step in range(160, 181):
            ckpt.save(step, step)
            ckpt.wait()
    assert len(tidy.calls) == 3


def test_steps_between_evaluations_still_go_after_a_restart(path, caplog):
    for steps, expected in [(range(4), [1, 2, 3]), (range(4, 8), [5, 6, 7])]:
        with sk.Checkpointer(path, keep=[sk.Last(2), sk.Best(1, "val")]) as ckpt:
            for step in steps:
                ckpt.save(step, step, {"train": 1} | ({"val": -step} if step % 4 == 1 else {}))
            assert ckpt.steps() == expected
    assert "before the run had" not in caplog.text


def test_another_hosts_debris_in_a_saved_step_goes_once_it_is_old(path):
    (path / "0").mkdir(parents=True)
    debris = [path / f"0/{'a' * 32}-{rest}" for rest in (f"{1:016x}-1.pending", "p0-0.pack")]
    for file in debris:
        file.write_text("from a save that may still be running")
    with sk.Checkpointer(path) as ckpt:
        for step, expected in enumerate([True, False]):
            ckpt.save(step, state(step))
            ckpt.wait()
            assert [file.exists() for file in debris] == [expected] * 2
            expected and os.utime(debris[0], (0, 0))
        assert_same(ckpt.load(0), state(0))


STALLED_SAVE = """
    from tests.support import internals
    def stall(feed, *arguments, **keywords):
        feed(*arguments, **keywords)
        input()
    internals.FEED.wrap(stall).start()
    sk.save(sys.argv[1], np.arange(3_000_000), compression="none")
"""


@pytest.mark.processes
def test_only_the_debris_of_dead_saves_is_reclaimed(path, tmp_path):
    sk.save(tmp_path / "other run", state(0))
    path.mkdir()
    (path / "0").symlink_to(tmp_path / "other run")
    foreign = [path / name for name in ("notes.txt", "3/notes.txt", "007/x", "logs/x", "4")]
    for file in foreign:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    with (
        scripts.start(STALLED_SAVE, path / "1", stdin=-1) as dead,
        scripts.start(STALLED_SAVE, path / "2", stdin=-1) as alive,
    ):
        while len({file.parent for file in path.glob("[12]/*.pack")}) < 2:
            time.sleep(0.01)
        dead.kill()
        dead.wait()
        assert run(path, [8, 9], keep=sk.Last(1)) == [0, 9]
        assert not (path / "1").exists()
        assert alive.communicate("\n")[1] == ""
    assert_bits(sk.load(path / "2"), np.arange(3_000_000))
    assert_same(sk.load(path / "0"), state(0))
    assert all(file.read_text() == "mine" for file in foreign)


@pytest.mark.parametrize("answer", [lambda step: step, lambda step: step.number])
def test_a_policy_of_the_users_own(path, answer):
    class PowersOfTwo(sk.Policy):
        def keeps(self, steps, now):
            return [answer(step) for step in steps if step.number.bit_count() == 1]

    assert run(path, range(11), keep=PowersOfTwo()) == [1, 2, 4, 8, 10]


def test_a_step_that_is_deleted_between_the_listing_and_its_reading_counts_as_deleted(path):
    with sk.Checkpointer(path) as ckpt:
        for step in range(4):
            ckpt.save(step, step)
    delete = functools.partial(sk.Checkpointer(path).delete, 0)
    assert internals.predict_deletions(path, [sk.Last(2)], 3, delete) == ({0, 1}, True)
