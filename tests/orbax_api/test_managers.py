"""What programs count on in Orbax's managers. A test that takes `ocp` runs on both libraries."""

import dataclasses
import operator
import os
import threading

import numpy as np
import orbax.checkpoint as real
import pytest

import shardkeep as sk
import shardkeep.orbax as ours
from tests.support import internals

LOSS = operator.itemgetter("loss")


@pytest.fixture(params=[real, ours], ids=["orbax", "shardkeep"])
def ocp(request):
    return request.param


def tree(value):
    return {"w": np.full(2, value)}


def manager(directory, ocp=ours, **options):
    return ocp.CheckpointManager(directory, options=ocp.CheckpointManagerOptions(**options))


def save(manager, step, ocp=ours, **options):
    return manager.save(step, args=ocp.args.JsonSave({"step": step}), **options)


class Gate:
    """A checkpointable of v1's whose save ends once it is opened, and then may fail."""

    def __init__(self, error=None):
        self.error, self.opened = error, threading.Event()

    async def save(self, directory):
        async def finish():
            assert self.opened.wait(100)
            if self.error:
                raise self.error

        return finish()

    async def load(self, directory):
        raise NotImplementedError


def always(ocp=ours):
    return ocp.v1.training.save_decision_policies.FixedIntervalPolicy(1)


def test_the_first_step_is_saved_and_none_at_or_below_the_latest(ocp, path):
    with manager(path, ocp, save_interval_steps=5) as run:
        saved = [save(run, step, ocp) for step in (3, 4, 5, 5, 0)]
        assert saved == [True, False, True, False, False]
        with pytest.raises(ocp.checkpoint_manager.StepAlreadyExistsError) as caught:
            save(run, 5, ocp, force=True)
        assert isinstance(caught.value, ValueError)
        assert save(run, 4, ocp, force=True)


def test_the_best_stay_in_place_of_the_latest_and_so_do_those_without_metrics(ocp, path):
    with manager(path, ocp, max_to_keep=1, best_fn=LOSS) as run:
        for step, metrics in enumerate([None, {"loss": 1}, {"loss": 9}, {"loss": 5}]):
            save(run, step, ocp, metrics=metrics)
        assert (run.all_steps(), run.best_step()) == ([0, 2], 2)
    assert sorted(os.listdir(path)) == ["0", "2"]


def test_the_list_of_steps_is_cached_until_a_reload(ocp, path):
    with manager(path, ocp) as writer, manager(path, ocp) as reader:
        save(writer, 1, ocp)
        assert writer.latest_step() == 1
        writer.wait_until_finished()
        assert (reader.all_steps(), reader.latest_step()) == ([], None)
        reader.reload()
        assert reader.all_steps() == [1]


def test_the_first_call_or_the_folder_says_whether_items_have_names(ocp, tmp_path):
    single = ocp.args.JsonSave({"a": 1})
    named = ocp.args.Composite(model_params=single)
    for folder, first, other, expected in [
        ("default", single, named, {"a": 1}),
        ("model_params", named, single, {"model_params": {"a": 1}}),
    ]:
        with manager(tmp_path / folder, ocp) as run:
            run.save(0, args=first)
            with pytest.raises(ValueError):
                run.save(1, args=other)
        assert (tmp_path / folder / "0" / folder).is_dir()
        with manager(tmp_path / folder, ocp) as run:
            assert dict(run.restore(0)) == expected
            with pytest.raises(ValueError):
                run.save(1, args=other)


def test_the_legacy_form_as_mava_and_stoix_use_it(ocp, path):
    options = ocp.CheckpointManagerOptions(best_fn=LOSS, max_to_keep=1, create=True)
    made = {"checkpointers": ocp.PyTreeCheckpointer(), "options": options}
    run = ocp.CheckpointManager(directory=path, metadata={"version": 1.0}, **made)
    assert run.save(step=7, items={"learner": tree(7)}, metrics={"loss": 1.0})
    again = ocp.CheckpointManager(directory=path, metadata={"version": 2.0}, **made)
    assert again.restore(again.latest_step())["learner"]["w"].tolist() == [7, 7]
    assert again.metadata().custom_metadata == {"version": 1.0}
    if ocp is ours:
        assert again.metadata()["version"] == 1.0


def test_a_subclass_sees_the_options(path):
    class Even(ours.CheckpointManager):
        def should_save(self, step):
            return step % self._options.keep_period == 0 and super().should_save(step)

    with Even(path, options=ours.CheckpointManagerOptions(keep_period=2)) as run:
        assert [run.should_save(step) for step in (1, 2)] == [False, True]


def test_a_preempted_job_saves_a_step_that_is_not_due(path, monkeypatch):
    monkeypatch.setattr("shardkeep._jax_private.reached_preemption", lambda step: step == 3)
    with manager(path, save_interval_steps=100) as run:
        assert [step for step in range(5) if save(run, step)] == [0, 3]
        assert run.reached_preemption(3)


def test_a_restore_waits_for_its_steps_save(path):
    with manager(path) as run:
        run.save(1, args=ours.args.StandardSave(tree(1)))
        assert run.restore(1)["w"].tolist() == [1, 1]


def test_v1s_errors_and_its_name_for_a_tree(ocp, path):
    errors = ocp.v1.training.errors
    with ocp.v1.training.Checkpointer(path) as run:
        with pytest.raises(errors.StepNotFoundError) as caught:
            run.load()
        assert isinstance(caught.value, FileNotFoundError)
        assert run.save(1, tree(1))
        with pytest.raises(errors.StepAlreadyExistsError) as caught:
            run.save(1, tree(2))
        assert isinstance(caught.value, FileExistsError)
        assert not isinstance(caught.value, ValueError)
        assert list(run.load_checkpointables()) == ["state"]
        with pytest.raises(KeyError):
            run.load_checkpointables(1, {"pytree": None})
        with pytest.raises(NotImplementedError):
            run.load_async()


@pytest.mark.parametrize("how", ["passed", "made inside", "entered later"])
def test_v1s_context_is_passed_or_entered(path, how):
    partial, training = ours.v1.Context(), ours.v1.training
    partial.pytree.loading.partial_load = True
    run = training.Checkpointer(path)
    run.save(0, {"a": 1, "b": 2})
    with pytest.raises(KeyError):
        run.load(0, {"a": 0})
    if how == "entered later":
        with partial:
            assert run.load(0, {"a": 0}) == {"a": 1}
        return
    if how == "passed":
        run = training.Checkpointer(path, context=partial)
    else:
        with partial:
            run = training.Checkpointer(path)
    assert run.load(0, {"a": 0}) == {"a": 1}


def test_v1s_response_waits_and_reports(path):
    with ours.v1.training.Checkpointer(path) as run:
        gate, reported = Gate(), threading.Event()
        response = run.save_checkpointables_async(1, {"gate": gate})
        response.on_complete(lambda saved: saved and reported.set())
        with pytest.raises(TimeoutError):
            response.result(timeout=0)
        assert run.is_saving_in_progress() and run.latest.step == 1
        assert run.save_async(2, tree(2)) is None
        gate.opened.set()
        assert response.result() is True and reported.wait(100)
        assert run.delete_async(run.latest).result() and run.latest is None


def test_a_save_is_given_up_for_a_step_that_must_be_saved(path):
    policy = ours.checkpoint_managers.ContinuousCheckpointingPolicy(target_interval_steps=10)
    with ours.v1.training.Checkpointer(path, save_decision_policy=policy) as run:
        gate = Gate()
        given_up = run.save_checkpointables_async(7, {"gate": gate})
        operation = internals.pending_operation(run)

        def open_once_cancelled():
            while operation.failure is None:
                gate.opened.wait(0.01)
            gate.opened.set()

        threading.Thread(target=open_once_cancelled, daemon=True).start()
        assert run.save(10, tree(10))
        assert given_up.result() is False
        assert [step.step for step in run.checkpoints] == [10]
    assert os.listdir(path) == ["10"]


def test_both_managers_continue_a_run_in_shardkeeps_own_format(path):
    with sk.Checkpointer(path) as native:
        for step in range(3):
            native.save(step, tree(step), metrics={"loss": step})
    with ours.v1.training.Checkpointer(path) as run:
        assert run.load(None, run.metadata())["w"].tolist() == [2, 2]
        assert run.latest.metrics == {"loss": 2}
    with manager(path, max_to_keep=2, best_fn=LOSS, best_mode="min") as run:
        assert run.restore(1, args=ours.args.StandardRestore(tree(0)))["w"].tolist() == [1, 1]
        run.save(3, args=ours.args.StandardSave(tree(3)), metrics={"loss": 0.5})
    assert sorted(os.listdir(path)) == ["0", "3", "run.shardkeep"]


def test_a_run_in_a_bucket(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    options = ours.CheckpointManagerOptions(max_to_keep=1, todelete_subdir="trash")
    with ours.CheckpointManager(s3 / "run", options=options, metadata={"job": 1}) as run:
        for step in range(2):
            run.save(step, args=ours.args.Composite(state=ours.args.StandardSave(tree(step))))
    s3.request("PUT", "run/7/orbax.checkpoint")
    s3.request("PUT", "run/logs/events", b"mine")
    with ours.v1.training.Checkpointer(s3 / "run", cleanup_tmp_directories=True) as run:
        assert [step.step for step in run.checkpoints] == [1]
        assert run.root_metadata().custom_metadata == {"job": 1}
        assert run.save(1, tree(5), overwrite=True)
        assert run.load()["w"].tolist() == [5, 5]
    assert {name.split("/")[0] for name in s3.names("run")} == {"1", "logs", "metadata", "trash"}
    assert "0/commit_success.txt" in s3.names("run/trash")


def test_the_callback_the_logger_and_permissions(path):
    calls = []

    class Logger:
        def log_entry(self, entry):
            calls.append((entry["event_type"], entry["step"]))

    options = ours.CheckpointManagerOptions(
        async_options=ours.AsyncOptions(post_finalization_callback=lambda: calls.append("commit")),
        file_options=ours.checkpoint_manager.FileOptions(path_permission_mode=0o700),
    )
    with ours.CheckpointManager(path, options=options, logger=Logger()) as run:
        save(run, 4)
        run.restore(4)
    assert set(calls) == {"commit", ("save", 4), ("restore", 4)}
    assert {folder.stat().st_mode & 0o777 for folder in (path, path / "4")} == {0o700}
    with pytest.raises(ValueError, match="post_finalization_callback"):
        blocking = dataclasses.replace(options, enable_async_checkpointing=False)
        ours.CheckpointManager(path, options=blocking)


@pytest.mark.parametrize(
    "call",
    [
        lambda path: manager(path, temporary_path_class=dict),
        lambda path: manager(path, todelete_full_path="trash"),
        lambda path: ours.v1.training.Checkpointer(path).delete(0, checkpointable_name="state"),
    ],
)
def test_options_that_are_not_honoured_are_refused(path, call):
    with pytest.raises(sk.UnsupportedError, match="is not covered"):
        call(path)


@pytest.mark.parametrize("prefix", [None, "run"])
@pytest.mark.parametrize("length", [None, 3])
def test_the_same_folders_count_as_steps(tmp_path, prefix, length):
    steps = ["1", "002", "1000", "run_3", "run_004", "other_5"]
    for name in [*steps, "6x", "7.orbax-checkpoint-tmp", "metadata"]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "commit_success.txt").touch()
    (tmp_path / "8").touch()

    def found(ocp):
        names = ocp.step.standard_name_format(step_prefix=prefix, step_format_fixed_length=length)
        return sorted((step.step, step.path.name) for step in names.find_all(tmp_path))

    assert found(ours) == found(real) != []
    assert ours.utils.checkpoint_steps(tmp_path) == sorted(real.utils.checkpoint_steps(tmp_path))
    assert ours.step.tmp_checkpoints(tmp_path) == real.step.tmp_checkpoints(tmp_path)


def test_an_evaluator_keeps_a_copy_of_a_step_that_is_deleted(path):
    with manager(path, max_to_keep=1, enable_async_checkpointing=False) as run:
        save(run, 1)
        seen = []
        for step in ours.checkpoint_utils.checkpoints_iterator(path, timeout=0):
            if step == 1:
                save(run, 2), save(run, 3)
            seen.append(run.restore(step, directory=path / "_SNAPSHOTS")["step"])
    assert seen == [1, 3] and not os.listdir(path / "_SNAPSHOTS")
    with ours.checkpoint_utils.wait_for_new_checkpoint(path, until_step=4, timeout=0) as step:
        assert step == -1


def test_an_iterator_ends_when_timeout_fn_agrees_twice_in_a_row(ocp, path):
    path.mkdir()
    answers = iter([False, True, False, False, True, True, "never asked for"])
    options = {"timeout": 0, "seconds_to_sleep": 0, "timeout_fn": lambda: next(answers)}
    assert not list(ocp.checkpoint_utils.checkpoints_iterator(path, **options))
    assert list(answers) == ["never asked for"]


def test_a_step_may_be_given_as_text(ocp, path):
    with manager(path, ocp) as run:
        save(run, 5, ocp)
        run.wait_until_finished()
        assert run.restore("5") == {"step": 5}
        with pytest.raises(FileNotFoundError):
            run.restore("6")
