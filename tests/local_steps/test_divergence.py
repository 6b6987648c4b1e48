"""The hosts keep the last finite step beside the newest, for as long as that has diverged."""

import warnings

import numpy as np
import pytest

import shardkeep as sk
from tests.support.jobs import spread


def weights(step, nan_from):
    values = np.full((8, 16), step, np.float32)
    if step >= nan_from:
        values[-1, -1] = np.nan
    return values


def state(step, nan_from=100):
    return {"w": weights(step, nan_from), "mask": np.array([0, -np.inf])}


def train(ckpt, steps, nan_from):
    for step in steps:
        ckpt.maybe_save(step, state(step, nan_from), metrics={"at": step})
        ckpt.wait()


@pytest.fixture
def alone(run):
    return run.on(0).using(replicas=0)


def test_a_run_whose_only_finite_step_is_local_can_go_back_to_it(alone, caplog):
    run = alone.using(keep=sk.Last(1))
    with run.open() as ckpt:
        train(ckpt, range(1, 25), nan_from=5)
        assert ckpt.steps() == [4, 20, 24]
        assert ckpt.latest_step(finite=True) == 4
    assert run.held(0) == [4, 24]
    (alarm,) = [message for message in caplog.messages if "diverged" in message]
    assert "Step 6 has diverged" in alarm and "rollback(4)" in alarm

    with run.open() as ckpt:
        # Before a resume, these go by this host's folder.
        assert ckpt.steps() == [4, 20, 24]
        assert ckpt.latest_step(finite=True) == 4
        assert ckpt.metrics(4) == {"at": 4}
        with pytest.warns(RuntimeWarning, match=r"Step 24 has diverged.* w\..*rollback\(4\)"):
            assert ckpt.restore_or(state(0))[1] == 24
        train(ckpt, range(25, 29), nan_from=5)
        assert (ckpt.load(4)["w"] == 4).all()
        ckpt.rollback(4)
    assert run.held(0) == [4]

    with warnings.catch_warnings(action="error"), run.open() as ckpt:
        restored, last = ckpt.restore_or(state(0))
        assert last == 4 and (restored["w"] == 4).all()
        train(ckpt, range(5, 9), nan_from=100)
        assert ckpt.steps() == [8]
    assert run.held(0) == [8]


def test_the_finite_step_goes_once_the_run_has_recovered(alone):
    with alone.open() as ckpt:
        train(ckpt, range(1, 7), nan_from=3)
        assert alone.held(0) == [2, 6]
        train(ckpt, [8], nan_from=100)
        assert alone.held(0) == [8]


def test_a_local_step_is_compared_with_a_later_finite_one_in_the_directory(alone, caplog):
    with alone.open() as ckpt:
        train(ckpt, [2], nan_from=4)
        ckpt.save(3, state(3))
        ckpt.wait()
        train(ckpt, [4], nan_from=4)
        assert ckpt.latest_step(finite=True) == 3
    assert "rollback(3)" in caplog.text


@pytest.mark.parametrize(("deleted", "left"), [(2, 6), (6, 2)])
def test_either_local_step_can_be_deleted(alone, deleted, left):
    with alone.open() as ckpt:
        train(ckpt, range(1, 7), nan_from=3)
        ckpt.delete(deleted)
        assert ckpt.steps() == alone.held(0) == [left]
    with warnings.catch_warnings(action="error"), alone.open() as ckpt:
        assert ckpt.restore_or(state(0))[1] == left


def test_the_finite_step_survives_the_loss_of_one_host_after_another(job, run):
    def save(rank, run):
        with run.open(rank) as ckpt:
            for step in range(1, 9):
                ckpt.maybe_save(step, {"w": spread(weights(step, 3), ["x"])})
            return ckpt.latest_step(finite=True), ckpt.steps()

    def resume(rank, run, rolls_back):
        like = {"w": spread(weights(0, 3), ["x"])}
        with run.open(rank) as ckpt:
            with pytest.warns(RuntimeWarning, match=r"Step 8 has diverged.*rollback\(2\)"):
                _, last = ckpt.restore_or(like)
            if rolls_back:
                ckpt.rollback(ckpt.latest_step(finite=True))
                restored, last = ckpt.restore_or(like)
                assert all(
                    (np.asarray(s.data) == 2).all() for s in restored["w"].addressable_shards
                )
        return last

    assert job.run(save, run) == [(2, [2, 8])] * 4
    for lost in range(4):
        run.wipe(lost)
        assert job.run(resume, run, False) == [8] * 4
        assert [run.held(host) for host in range(4)] == [[2, 8]] * 4
    assert job.run(resume, run, True) == [2] * 4


def test_the_first_local_step_after_a_resume_from_the_directory_is_judged(alone, caplog):
    with sk.Checkpointer(alone.directory) as ckpt:
        ckpt.save(1, state(1))
    with alone.open() as ckpt:
        ckpt.restore_or(state(0))
        train(ckpt, range(2, 13), nan_from=2)
        assert ckpt.latest_step(finite=True) == 1
    (alarm,) = [message for message in caplog.messages if "diverged" in message]
    assert "Step 2 has diverged" in alarm and "rollback(1)" in alarm
