"""`delete`, `rollback`, and saving a step that exists."""

import os

import pytest

import shardkeep as sk
from tests.support import internals
from tests.support.oracle import assert_same, flip
from tests.support.runs import run, state


def test_after_a_rollback_the_step_is_resumed_and_later_ones_can_be_saved_again(where):
    with where.open(incremental=True) as ckpt:
        for step in (300, 400, 500, 600):
            ckpt.save(step, state(step))
        ckpt.add_metrics(500, {"loss": 1})
        with pytest.raises(sk.AlreadyExistsError, match="rollback"):
            ckpt.save(500, state(0))
        for call in ckpt.rollback, ckpt.delete:
            with pytest.raises(sk.NotFoundError, match="450"):
                call(450)
        ckpt.delete(300)
        ckpt.rollback(400)
        assert ckpt.steps() == [400]
        assert_same(where.open().restore_or(state(0)), (state(400), 400))
        assert not ckpt.maybe_save(400, state(0))
        assert ckpt.maybe_save(500, state(1))
        assert_same((ckpt.load(), ckpt.metrics(500)), (state(1), {}))
        ckpt.delete(500)
        assert ckpt.maybe_save(500, state(2))


def test_only_our_files_go_and_the_rest_do_not_stop_a_new_save(path, tmp_path):
    run(path, [1, 2, 3, 4])
    sk.save(tmp_path / "other run", state(5))
    (path / "5").symlink_to(tmp_path / "other run")
    (path / "6").mkdir()
    for step in (2, 6):
        (path / f"{step}/samples.txt").write_text("mine")
    flip(path / "3/root.shardkeep", 80)
    (path / "4/root.shardkeep").unlink()
    with sk.Checkpointer(path) as ckpt:
        with pytest.raises(sk.CorruptError):
            ckpt.rollback(3)
        ckpt.rollback(1)
        assert sorted(os.listdir(path)) == ["1", "2", "6", "run.shardkeep"]
        assert os.listdir(path / "2") == os.listdir(path / "6") == ["samples.txt"]
        ckpt.save(2, state(7))
        assert_same(ckpt.load(), state(7))
    assert (path / "2/samples.txt").read_text() == "mine"
    assert_same(sk.load(tmp_path / "other run"), state(5))


def test_a_save_beside_other_files_still_replaces_no_checkpoint(path):
    run(path, [1])
    # As if another job had committed just after the look.
    with internals.IS_TAKEN.set(lambda _: False):
        assert isinstance(sk.Checkpointer(path).save(1, 0).exception(), sk.AlreadyExistsError)
    assert_same(sk.load(path / "1"), state(1))


def test_another_librarys_step_is_refused_before_anything_goes(path):
    run(path, [1, 2])
    sk.convert(path / "2", path / "3", to="orbax")
    ckpt = sk.Checkpointer(path)
    for call in lambda: ckpt.rollback(1), lambda: ckpt.delete(3):
        with pytest.raises(sk.UnsupportedError, match="another library"):
            call()
    with pytest.raises(sk.UnsupportedError, match="another library"):
        ckpt.add_metrics(3, {"loss": 1})
    with pytest.raises(sk.AlreadyExistsError):
        ckpt.save(3, 0)
    assert ckpt.steps() == [1, 2, 3]


@pytest.mark.parametrize("done", range(3))
def test_a_rollback_that_is_cut_short_does_not_change_what_is_resumed(path, done):
    run(path, range(4))
    with internals.PLAN_ROLLBACK.wrap(lambda plan, *given: plan(*given)[:done]):
        sk.Checkpointer(path).rollback(0)
    ckpt = sk.Checkpointer(path)
    assert (len(ckpt.steps()), ckpt.restore_or(state(0))[1]) == (4 - done, 3)
    ckpt.rollback(0)
    assert sorted(os.listdir(path)) == ["0", "run.shardkeep"]
