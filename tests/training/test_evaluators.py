"""`follow`, `add_metrics` and `best_step`, beside a trainer that deletes steps."""

import concurrent.futures
import os
import shutil

import pytest

import shardkeep as sk
from tests.support import internals, scripts
from tests.support.oracle import assert_same, flip
from tests.support.runs import run, state


def test_an_evaluators_scores_drive_best_and_its_step_is_spared_meanwhile(where):
    evaluator, scores, seen = where.open(), {1: 3, 3: 1, 5: 2}, []
    with where.open(keep=sk.Best(1, "val")) as trainer:
        assert evaluator.best_step("val") is None
        trainer.save(1, state(1)).result()
        for step in evaluator.follow(timeout=0):
            seen.append(step)
            # While no step has the metric, all would stay. This score ranks the step last.
            evaluator.add_metrics(step, {"val": 9})
            if step < 5:
                trainer.save(step + 1, state(step + 1))
                trainer.save(step + 2, state(step + 2))
            assert step in trainer.steps() and step + 1 not in trainer.steps()
            assert_same(evaluator.load(step), state(step))
            evaluator.add_metrics(step, {"val": scores[step]})
        assert seen == [1, 3, 5]
        assert (evaluator.best_step("val"), trainer.best_step("val", "max")) == (3, 1)
        trainer.save(6, state(6))
        assert trainer.steps() == [3, 6]
    assert list(evaluator.follow(after=3, timeout=0.01)) == [6]
    with pytest.raises(sk.NotFoundError):
        evaluator.add_metrics(5, {"val": 0})


@pytest.mark.parametrize(
    "ask", [lambda run: run.best_step("loss"), lambda run: run.latest_step(finite=True)]
)
def test_an_evaluator_finds_the_successor_of_a_step_that_goes_after_its_listing(path, ask):
    with sk.Checkpointer(path, keep=sk.Last(1)) as trainer:
        due = [1]

        def save_what_is_due():
            if due:
                trainer.save(due.pop(), 0, metrics={"loss": 1})
                trainer.wait()

        save_what_is_due()
        due.append(2)
        with internals.READ_SUMMARIES.before(save_what_is_due):
            assert ask(sk.Checkpointer(path)) == 2


def test_metrics_from_many_writers_are_all_kept_and_the_later_value_counts(where):
    with where.open() as ckpt:
        ckpt.save(1, 1, metrics={"loss": 1, "kept": True})
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: where.open().add_metrics(1, {f"m{n}": n}), range(4)))
    for value in (2, float("inf"), 2):
        ckpt.add_metrics(1, {"loss": value})
    assert ckpt.metrics(1) == {"loss": 2, "kept": True, "m0": 0, "m1": 1, "m2": 2, "m3": 3}
    with pytest.raises(sk.UnsupportedError, match="metrics/loss"):
        ckpt.add_metrics(1, {"new": 1, "loss": [1]})


def test_the_later_value_counts_after_many_additions_and_a_repeat_adds_no_file(path):
    run(path, [1])
    writers = [sk.Checkpointer(path), sk.Checkpointer(path)]
    for turn in range(140):
        writers[turn % 2].add_metrics(1, {"last": turn % 3, f"task{turn}": turn})
        if turn in (5, 31, 32, 33, 63, 64, 65, 128):
            files = os.listdir(path / "1")
            writers[0].add_metrics(1, {"last": turn % 3, f"task{turn}": turn})
            assert sorted(os.listdir(path / "1")) == sorted(files)
            assert writers[0].metrics(1)["last"] == turn % 3
    assert writers[0].metrics(1) == {"last": 139 % 3} | {f"task{n}": n for n in range(140)}
    writers[0].delete(1)
    assert not (path / "1").exists()


@pytest.mark.parametrize("to", ["shardkeep", "orbax"])
def test_a_follower_that_is_far_behind_leaves_out_a_step_that_has_gone(path, to):
    sk.convert(state(0), path / "0", to=to)
    for step in range(1, 64):
        shutil.copytree(path / "0", path / str(step))
    following = sk.Checkpointer(path).follow(timeout=0)
    assert next(following) == 0
    shutil.rmtree(path / "2")
    assert list(following) == [1, *range(3, 64)]


def test_added_metrics_leave_the_root_alone_and_go_where_their_save_goes(path, tmp_path):
    run(path, [1, 2])
    ckpt, root = sk.Checkpointer(path), (path / "1/root.shardkeep").read_bytes()
    for step in (1, 2):
        ckpt.add_metrics(step, {"val": step})
    assert (path / "1/root.shardkeep").read_bytes() == root
    shutil.copytree(path / "1", tmp_path / "copy")
    sk.convert(path / "1", tmp_path / "converted")
    for copy in "copy", "converted":
        assert sk.describe(tmp_path / copy).metrics == {"val": 1}
    sk.save(path / "1", 0, overwrite=True)
    assert (ckpt.metrics(1), list(path.glob("1/*.metrics"))) == ({}, [])
    ckpt.delete(2)
    assert sorted(os.listdir(path)) == ["1", "run.shardkeep"]


def test_damaged_metrics_are_reported_and_cost_no_step(path):
    run(path, [1])
    sk.Checkpointer(path).add_metrics(1, {"val": 0})
    flip(next(path.glob("1/*.metrics")), 50)
    with pytest.raises(sk.CorruptError, match=r"\.metrics fails its checksum"):
        sk.verify(path / "1")
    assert_same(sk.load(path / "1"), state(1))
    assert run(path, [2, 3], {2: 1, 3: 0}, keep=sk.Best(1, "loss")) == [1, 3]


def test_a_score_that_arrives_during_a_pass_saves_its_step(path):
    class ScoresMeanwhile(sk.Policy):
        """It is asked once the pass has read the steps' metrics."""

        def keeps(self, steps, now):
            if len(steps) == 3:
                sk.Checkpointer(path).add_metrics(2, {"val": 0})
            return []

    with sk.Checkpointer(path, keep=[sk.Best(1, "val"), ScoresMeanwhile()]) as ckpt:
        for step, metrics in [(1, {"val": 1}), (2, {}), (3, {})]:
            ckpt.save(step, step, metrics=metrics)
            ckpt.wait()
        assert ckpt.steps() == [1, 2, 3]


def test_a_step_from_before_a_restart_is_ranked_once_it_has_a_score(path):
    run(path, [1, 2])
    with sk.Checkpointer(path, keep=sk.Best(1, "val")) as ckpt:
        ckpt.save(3, 3)
        assert ckpt.steps() == [1, 2, 3]
        for step in (1, 2):
            ckpt.add_metrics(step, {"val": step})
        ckpt.save(4, 4)
        assert ckpt.steps() == [1, 4]


@pytest.mark.processes
def test_a_hold_ends_with_its_process(where):
    code = f"""
        for step in sk.Checkpointer({where.directory!r}, **{where.options!r}).follow():
            print(step)
            input()
    """
    with scripts.start(code, stdin=-1) as follower, where.open(keep=sk.Last(1)) as ckpt:
        ckpt.save(1, 1)
        assert follower.stdout.readline() == "1\n"
        ckpt.save(2, 2)
        assert ckpt.steps() == [1, 2]
        follower.kill()
        follower.wait()
        ckpt.save(3, 3)
        assert ckpt.steps() == [3]


def test_another_hosts_hold_expires_and_a_break_releases_ours(path):
    run(path, [1])
    for _ in sk.Checkpointer(path).follow():
        (ours,) = path.glob("1/*.hold")
        break
    assert not ours.exists()
    theirs = ours.with_name(f"{ours.name[:32]}-{1:016x}-1-{0:016x}.hold")
    theirs.touch()
    assert run(path, [2], keep=sk.Last(1)) == [1, 2]
    os.utime(theirs, (0, 0))
    assert run(path, [3], keep=sk.Last(1)) == [3]
    assert sorted(os.listdir(path)) == ["3", "run.shardkeep"]


@pytest.mark.parametrize("method", ["load", "restore_or"])
def test_loading_the_latest_starts_again_if_it_is_deleted(where, method):
    trainer = where.open()
    trainer.save(0, state(0)).result()

    def overtaken():
        if (step := trainer.latest_step()) < 2:
            trainer.save(step + 1, state(step + 1))
            trainer.delete(step)

    with internals.LOAD.before(overtaken):
        loaded = getattr(where.open(), method)(like=state(9))
    assert_same(loaded, state(2) if method == "load" else (state(2), 2))
