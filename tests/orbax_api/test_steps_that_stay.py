"""Orbax's managers, as we have them, delete no step that should stay."""

import math
import os
import shutil

import pytest

import shardkeep.orbax as ocp
from shardkeep import _engine
from tests.orbax_api.test_managers import LOSS, Gate, always, manager, save, tree

LatestN = ocp.checkpoint_managers.LatestN


def on_disk(run):
    return sorted(os.listdir(run))


def latest_only(path, **options):
    return ocp.v1.training.Checkpointer(
        path, save_decision_policy=always(), preservation_policy=LatestN(1), **options
    )


def failing():
    gate = Gate(OSError("the disk is full"))
    gate.opened.set()
    return {"gate": gate}


def test_a_step_goes_only_once_its_successor_is_committed(path):
    with latest_only(path) as run:
        run.save(1, tree(1))
        run.save_checkpointables_async(2, {"gate": (gate := Gate())})
        run.reload()
        assert [step.step for step in run.checkpoints] == [2] and "1" in on_disk(path)
        gate.opened.set()
    assert on_disk(path) == ["2"]


@pytest.mark.parametrize(
    "next_call",
    [
        lambda run: run.wait(),
        lambda run: run.save(2, tree(2)),
        lambda run: run.save(3, tree(3)),
        lambda run: run.load(),
        lambda run: run.delete(1),
    ],
)
def test_a_failed_save_is_raised_once_and_displaces_nothing(path, next_call):
    with latest_only(path) as run:
        run.save(1, tree(1))
        response = run.save_checkpointables_async(2, failing())
        with pytest.raises(OSError, match="disk is full"):
            next_call(run)
        assert run.load()["w"].tolist() == [1, 1] and on_disk(path) == ["1"]
        with pytest.raises(OSError, match="disk is full"):
            response.result()
        assert run.save(2, tree(2))
    assert on_disk(path) == ["2"]


def test_a_failed_save_does_not_pass_for_a_run_without_steps(path):
    class Fragile(ocp.JsonCheckpointHandler):
        def finalize(self, directory):
            raise OSError("the disk is full")

    with ocp.CheckpointManager(path, item_handlers=Fragile()) as run:
        run.save(1, {"step": 1})
        with pytest.raises(OSError, match="disk is full"):
            run.restore(None)
        assert run.all_steps() == []


def test_a_step_outlasts_a_failed_overwrite(path):
    with latest_only(path) as run:
        run.save(1, tree(1), metrics={"loss": 1})
        gate = Gate(OSError("the disk is full"))
        run.save_checkpointables_async(1, {"gate": gate}, overwrite=True, metrics={"loss": 2})
        run.reload()
        gate.opened.set()
        with pytest.raises(OSError, match="disk is full"):
            run.wait()
        assert run.load()["w"].tolist() == [1, 1] and run.latest.metrics == {"loss": 1}


def test_a_step_that_a_killed_overwrite_had_moved_aside_comes_back(path):
    with latest_only(path) as run:
        run.save(1, tree(1))
        run.save_checkpointables_async(1, {"gate": (gate := Gate())}, overwrite=True)
        [temporary] = set(on_disk(path)) - {"1"}
        shutil.copytree(path / "1", path.parent / "old")
        gate.opened.set()
    shutil.rmtree(path / "1")
    _, _, save_name = temporary.partition(ocp.utils.TMP_DIR_SUFFIX)
    (path.parent / "old").rename(path / f"1.replaced{save_name}")
    assert latest_only(path).load()["w"].tolist() == [1, 1]


def test_an_overwritten_step_with_an_earlier_name_is_read_back(path):
    names = ocp.v1.path.step
    old, new = names.standard_name_format(), names.standard_name_format(step_prefix="step")
    latest_only(path).save(1, tree(1))
    with latest_only(path, step_name_format=names.composite_name_format(new, [old, new])) as run:
        assert run.save(1, tree(5), overwrite=True)
        assert run.load()["w"].tolist() == [5, 5]
        run.save(2, tree(2))
    assert on_disk(path) == ["step_2"]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_nan_displaces_no_better_step(path, mode, sign):
    with manager(path, max_to_keep=2, best_fn=LOSS, best_mode=mode) as run:
        for step, loss in enumerate([1, math.nan, 2, math.nan, math.nan]):
            save(run, step, metrics={"loss": sign * loss})
        assert run.best_step() == 0
    assert on_disk(path) == ["0", "2"]


def test_a_best_step_that_is_gone_does_not_displace_all_others(path):
    with manager(path, max_to_keep=1, best_fn=LOSS, enable_async_checkpointing=False) as run:
        save(run, 0, metrics={"loss": 9})
        shutil.rmtree(path / "0")
        save(run, 1, metrics={"loss": 1})
    assert on_disk(path) == ["1"]


def test_a_loop_may_reuse_its_dict_of_metrics(path):
    metrics = {}
    with manager(path, max_to_keep=1, best_fn=LOSS, best_mode="min") as run:
        for step in range(3):
            metrics["loss"] = step
            save(run, step, metrics=metrics)
    assert on_disk(path) == ["0"]


def test_a_step_whose_metrics_are_damaged_stays(path, caplog):
    options = {"max_to_keep": 1, "best_fn": LOSS, "keep_checkpoints_without_metrics": False}
    with manager(path, **options) as run:
        save(run, 0, metrics={"loss": 9})
    (path / "0/metrics/metrics").write_text('{"loss"')
    with manager(path, **options) as run:
        save(run, 1, metrics={"loss": 1})
    assert on_disk(path) == ["0", "1"] and "step 0 are damaged" in caplog.text


@pytest.mark.parametrize(
    ("answer", "error"), [(lambda: [False], ValueError), (lambda: 1 / 0, ZeroDivisionError)]
)
def test_a_policy_without_an_answer_for_each_step_deletes_none(path, answer, error):
    class Faulty:
        def should_preserve(self, checkpoints, *, context):
            return answer() if len(checkpoints) > 1 else [True]

    with manager(path, preservation_policy=Faulty()) as run:
        save(run, 0)
        with pytest.raises(error):
            save(run, 1)
    assert on_disk(path) == ["0", "1"]


def test_a_read_only_manager_deletes_nothing(path):
    with manager(path) as run:
        save(run, 0)
    with manager(path, read_only=True, preservation_policy=LatestN(1)) as run:
        run.delete(0)
        assert not save(run, 1)
        save(run, 1, force=True)
    assert "0" in on_disk(path)


def test_an_expired_step_that_is_saved_again_stays(path):
    with manager(path, max_to_keep=1, enable_background_delete=True) as run:
        for step in [0, 1, 0, 1, 0]:
            assert save(run, step, force=True)
    assert on_disk(path) == ["0"]


@pytest.mark.parametrize("inner", ["best", "seed_1"])
def test_cleaning_up_leaves_a_run_that_lies_inside_another(path, inner):
    for folder in path, path / inner:
        with manager(folder) as run:
            save(run, 1)
        (folder / f"2{ocp.utils.TMP_DIR_SUFFIX}/item").mkdir(parents=True)
    manager(path, cleanup_tmp_directories=True).close()
    assert on_disk(path) == ["1", inner] and "1" in on_disk(path / inner)


def test_deleting_a_link_to_a_step_leaves_the_step(tmp_path):
    with manager(tmp_path / "first") as run:
        save(run, 1)
    with manager(tmp_path / "second", max_to_keep=1) as run:
        (tmp_path / "second/1").symlink_to(tmp_path / "first/1")
        run.reload()
        assert run.restore(None) == {"step": 1}
        save(run, 2)
    assert on_disk(tmp_path / "second") == ["2"]
    assert manager(tmp_path / "first").restore(1) == {"step": 1}


@pytest.mark.parametrize("moment", ["before its notes are read", "while they are"])
@pytest.mark.parametrize("api", ["v0", "v1"])
def test_a_step_that_is_deleted_during_a_listing_gives_way_to_its_successor(
    path, monkeypatch, caplog, api, moment
):
    def read_during_retention(steps):
        monkeypatch.undo()
        if moment == "while they are":
            # The marker is read before the deletion, and the file that it lists after it.
            (path / "1/metrics/metrics").write_text("null")
            notes = _engine.read_step_notes(steps)
        save(writer, 2, metrics={"loss": 2})
        return notes if moment == "while they are" else _engine.read_step_notes(steps)

    writer = manager(path, max_to_keep=1, best_fn=LOSS, enable_async_checkpointing=False)
    save(writer, 1, metrics={"loss": 1})
    reader = manager(path, best_fn=LOSS)
    monkeypatch.setattr(_engine, "read_step_notes", read_during_retention)
    if api == "v0":
        reader.reload()
        assert reader.all_steps() == [2] and reader.best_step() == 2
    else:
        listed = ocp.v1.path.step.standard_name_format().find_all(path)
        assert [found.step for found in listed] == [2]
    assert "damaged" not in caplog.text


def test_the_trash_keeps_two_steps_of_one_number(path):
    with manager(path, todelete_subdir="trash") as run:
        for _ in range(2):
            save(run, 1)
            run.delete(1)
    assert len(on_disk(path / "trash")) == 2


def test_neither_the_trash_nor_snapshots_may_be_the_run_itself(path):
    with pytest.raises(ValueError, match="own folder"):
        manager(path, todelete_subdir=".")
    with pytest.raises(ValueError, match="own folder"):
        next(ocp.checkpoint_utils.checkpoints_iterator(path, snapshot_dir=path))
