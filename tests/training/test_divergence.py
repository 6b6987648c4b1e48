"""A run whose state gets NaNs or infinities is told so, and keeps the last step without them."""

import logging
import shutil

import numpy as np
import pytest

import shardkeep as sk
from tests.support import golden, releases
from tests.support.paths import DATA

MASK = np.triu(np.full((4, 4), -np.inf, np.float32), 1)


def state(step, *, nan=False):
    weights = np.full(100, step, np.float32)
    weights[7] = np.nan if nan else step
    return {"params": {"w": weights, "b": np.ones(3)}, "mask": MASK, "step": step}


def train(ckpt, steps, nan_from):
    for step in steps:
        ckpt.save(step, state(step, nan=step >= nan_from), metrics={"loss": 1 / step})
        ckpt.wait()


def alarms(caplog):
    warnings = (record for record in caplog.records if record.levelno == logging.WARNING)
    return [record.getMessage() for record in warnings]


def test_the_last_finite_step_outlasts_retention_and_restarts(where, caplog):
    with where.open(keep=sk.Last(2)) as ckpt:
        train(ckpt, range(1, 7), nan_from=3)
        assert ckpt.steps() == [2, 5, 6]
    (alarm,) = alarms(caplog)
    assert "Step 3 has diverged, with new NaNs or infinities in params/w." in alarm
    assert "rollback(2)" in alarm

    with where.open(keep=sk.Last(1)) as ckpt:
        with pytest.warns(RuntimeWarning, match=r"Step 6 has diverged.*params/w.*rollback\(2\)"):
            restored, last = ckpt.restore_or(state(0))
        assert last == 6 and np.isnan(restored["params"]["w"][7])
        train(ckpt, [7, 8], nan_from=3)
        assert ckpt.steps() == [2, 8]
        assert (ckpt.latest_step(), ckpt.latest_step(finite=True)) == (8, 2)

        ckpt.rollback(2)
        restored, last = ckpt.restore_or(state(0))
        assert last == 2 and (restored["params"]["w"] == 2).all()
        caplog.clear()
        train(ckpt, [3, 4, 5], nan_from=5)
        assert ckpt.steps() == [4, 5]
        assert [alarm[:19] for alarm in alarms(caplog)] == ["Step 5 has diverged"]


def test_a_mask_is_no_divergence_even_if_it_joins_the_tree_later(path, caplog):
    with sk.Checkpointer(path, keep=sk.Last(1)) as ckpt:
        assert ckpt.latest_step(finite=True) is None
        train(ckpt, [1, 2], nan_from=9)
        ckpt.save(3, state(3) | {"second_mask": MASK})
        assert ckpt.steps() == [3]
        assert ckpt.latest_step(finite=True) == 3
        assert ckpt.restore_or(None)[1] == 3
    assert alarms(caplog) == []


def test_a_leaf_that_starts_infinite_can_diverge_once_it_has_been_finite(path, caplog):
    with sk.Checkpointer(path, keep=sk.Last(1)) as ckpt:
        for step, best_loss in enumerate([np.inf, 0.5, np.nan]):
            ckpt.save(step, {"best_loss": float(best_loss)})
        assert ckpt.steps() == [1, 2]
    assert len(alarms(caplog)) == 1


def test_a_run_that_recovers_lets_the_finite_step_go_and_warns_anew(path, caplog):
    with sk.Checkpointer(path, keep=sk.Last(2)) as ckpt:
        train(ckpt, [1, 2, 3], nan_from=2)
        train(ckpt, [4], nan_from=9)
        assert ckpt.steps() == [1, 3, 4]
        train(ckpt, [5], nan_from=9)
        assert ckpt.steps() == [4, 5]
        train(ckpt, [6], nan_from=6)
        assert ckpt.latest_step(finite=True) == 5
    assert [alarm[:6] for alarm in alarms(caplog)] == ["Step 2", "Step 6"]


def test_best_ranks_a_diverged_step_last_whatever_its_metric_says(where):
    with where.open(keep=sk.Best(2, "loss")) as ckpt:
        train(ckpt, range(1, 7), nan_from=4)
        assert ckpt.steps() == [2, 3, 6]
        assert ckpt.best_step("loss") == 3


def test_a_policy_sees_which_steps_have_diverged(path):
    class Diverged(sk.Policy):
        def keeps(self, steps, now):
            return [step for step in steps if step.has_diverged]

    with sk.Checkpointer(path, keep=Diverged()) as ckpt:
        train(ckpt, [1, 2, 3], nan_from=3)
        train(ckpt, [4, 5], nan_from=9)
        assert ckpt.steps() == [2, 3, 5]


def test_the_finite_step_stays_while_a_follower_holds_a_diverged_one(path):
    with sk.Checkpointer(path, keep=sk.Last(1)) as ckpt:
        train(ckpt, [1, 2], nan_from=2)
        following = sk.Checkpointer(path).follow(after=1)
        assert next(following) == 2
        train(ckpt, [3], nan_from=9)
        assert ckpt.steps() == [1, 2, 3]
        following.close()
        train(ckpt, [4], nan_from=9)
        assert ckpt.steps() == [4]


def test_an_earlier_step_stands_in_for_a_finite_one_whose_root_is_damaged(path):
    with sk.Checkpointer(path) as ckpt:
        train(ckpt, [1, 2, 3], nan_from=3)
    (path / "2" / "root.shardkeep").write_bytes(b"damaged")
    with sk.Checkpointer(path, keep=sk.Last(1)) as ckpt:
        train(ckpt, [4], nan_from=3)
        assert ckpt.steps() == [1, 2, 4]
        assert ckpt.latest_step(finite=True) == 1


def test_a_step_of_another_library_is_read_to_tell_a_mask_from_a_divergence(path, caplog):
    sk.convert(state(1), path / "1", to="orbax")
    with sk.Checkpointer(path) as ckpt:
        train(ckpt, [2], nan_from=2)
        assert ckpt.latest_step(finite=True) == 1
    (alarm,) = alarms(caplog)
    assert "infinities in params/w." in alarm


def test_a_step_from_before_saves_counted_is_kept_as_the_finite_one(path, caplog):
    releases.need_dtypes(*golden.DTYPE_NAMES.split())
    shutil.copytree(DATA / "golden" / "v2" / "0", path / "0")
    leaves = sk.describe(path / "0").leaves
    assert {leaf.nonfinite for leaf in leaves} == {None}
    with sk.Checkpointer(path, keep=sk.Last(1)) as ckpt:
        for step in (1, 2):
            # Of these two leaves, only the second was nonfinite in step 0 already.
            ckpt.save(step, {"tiled": np.full(3, np.nan), "values": (0, 0, 0, 0, -np.inf)})
        assert ckpt.steps() == [0, 2]
        assert ckpt.latest_step(finite=True) == 0
    (alarm,) = alarms(caplog)
    assert "infinities in tiled." in alarm
