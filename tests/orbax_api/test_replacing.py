"""What a save replaces, and what a deletion takes, when it fails or finds more than it expects."""

import itertools
import os
import shutil
import threading

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as real
import pytest

import shardkeep as sk
import shardkeep.orbax as ocp
from shardkeep.orbax import v1
from tests.orbax_api.test_managers import manager, save, tree
from tests.project.test_command import ask, run
from tests.support import proxy, scripts


@pytest.fixture
def bucket(s3, monkeypatch):
    """A folder that Orbax's API, which takes no storage options, reaches through a proxy."""
    with proxy.Proxy(s3.endpoint) as between:
        for name, value in s3.behind(between).env.items():
            monkeypatch.setenv(name, value)
        yield s3, between


@pytest.fixture(scope="module")
def dead_save():
    """How the name of a draft ends, for a save whose process is gone."""
    name = scripts.run("from shardkeep import _engine; print(_engine.staged_orbax_name('1'))")[0]
    return name.strip().partition(ocp.utils.TMP_DIR_SUFFIX)[2]


def save_items(path, number):
    items = {"state": ocp.args.StandardSave(tree(number)), "data": ocp.args.JsonSave(number)}
    checkpointer = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
    checkpointer.save(path, ocp.args.Composite(**items), force=True)


def start_second_save(url):
    """In a process of its own, since a load waits for its own process's saves."""
    program = """
        import shardkeep.orbax as ocp
        state, data = ocp.args.StandardSave({"w": np.full(2, 2)}), ocp.args.JsonSave(2)
        checkpointer = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
        checkpointer.save(sys.argv[1], ocp.args.Composite(state=state, data=data), force=True)
    """
    settings = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    return scripts.start(program, url, env=scripts.ENVIRONMENT | settings)


def number_in(items):
    assert items["state"]["w"].tolist() == [items["data"]] * 2
    return items["data"]


def restored_by(library, path):
    return number_in(library.Checkpointer(library.CompositeCheckpointHandler()).restore(path))


@pytest.mark.processes
def test_the_old_or_the_new_checkpoint_loads_at_every_moment_of_a_forced_save(bucket):
    s3, between = bucket
    save_items(s3 / "best", 1)
    count = len(s3.names())
    seen = []
    lock = threading.Lock()

    def load_after_each_change(between, request):
        with lock:
            reply = between.forward(request)
            if request.method not in ("GET", "HEAD"):
                try:
                    seen.append(number_in(s3.load("best")))
                except Exception as error:
                    seen.append(error)
            return reply

    between.rule = load_after_each_change
    with start_second_save(s3 / "best") as saver:
        assert saver.wait() == 0, saver.stderr.read()
    assert [number for number, _ in itertools.groupby(seen)] == [1, 2]
    assert len(s3.names()) == count


def test_a_forced_save_that_fails_puts_the_old_checkpoint_back(bucket, tmp_path):
    s3, between = bucket
    save_items(s3 / "best", 1)
    before = s3.names()
    between.rule = proxy.when(
        lambda it: it.method == "PUT" and it.target.endswith("/_METADATA"), proxy.deny, times=1
    )
    with pytest.raises(sk.StorageError):
        save_items(s3 / "best", 2)
    assert s3.names() == before
    assert restored_by(real, s3.download("best", tmp_path / "best")) == 1


@pytest.mark.processes
@pytest.mark.parametrize("remedy", ["clean", "save"])
def test_after_a_killed_forced_save_we_read_the_old_one_and_soon_orbax_does(
    bucket, tmp_path, remedy
):
    s3, between = bucket
    save_items(s3 / "run/1", 1)
    count = len(s3.names())
    between.rule = proxy.when(
        lambda it: it.method == "PUT" and it.target.endswith("/1/commit_success.txt"),
        lambda between, request: saver.kill(),
    )
    with start_second_save(s3 / "run/1") as saver:
        assert saver.wait() == -9, saver.stderr.read()
    between.rule = proxy.forward

    assert number_in(s3.load("run/1")) == restored_by(ocp, s3 / "run/1") == 1
    assert number_in(v1.load_checkpointables(s3 / "run/1")) == 1
    assert number_in(ocp.CheckpointManager(s3 / "run").restore(None)) == 1
    if remedy == "clean":
        run("clean", s3 / "run", *(f"--storage-option={k}={v}" for k, v in s3.options.items()))
    else:
        save_items(s3 / "run/1", 3)
    assert len(s3.names()) == count
    expected = 1 if remedy == "clean" else 3
    assert restored_by(real, s3.download("run/1", tmp_path / "1")) == expected


def test_deleted_steps_stay_deleted_where_empty_folders_are_still_listed(bucket):
    s3, _ = bucket
    with manager(s3 / "run", max_to_keep=2) as steps:
        for step in (1, 2, 3):
            steps.save(step, args=ocp.args.StandardSave({"w": jnp.ones(2)}))
        steps.wait_until_finished()
        steps.delete(3)
    with manager(s3 / "run") as steps:
        assert steps.all_steps() == [2]
        assert steps.save(3, args=ocp.args.StandardSave(tree(3)))


def test_rmtree_in_a_bucket_unlists_each_step_before_its_data_goes(bucket):
    s3, between = bucket
    for step in (1, 2):
        save_items(s3 / f"run/{step}", step)
    folder = manager(s3 / "run").directory
    between.rule = proxy.when(
        lambda it: it.method in ("DELETE", "POST") and b"/d/" in it.target.encode() + it.body,
        proxy.deny,
    )
    with pytest.raises(sk.StorageError):
        folder.rmtree()
    between.rule = proxy.forward
    assert manager(s3 / "run").all_steps() == [2]
    assert restored_by(ocp, s3 / "run/2") == 2
    folder.rmtree()
    assert s3.names() == []


def test_clean_finishes_a_deletion_that_was_killed(path):
    with manager(path) as steps:
        save(steps, 1)
        save(steps, 2)
    (path / "1").rename(path / "1.deleted.orbax-checkpoint-tmp")
    planned = ask("clean", path, "--dry-run")
    assert planned["bytes"] > 0 and len(os.listdir(path)) == 2
    assert ask("clean", path)["debris"] == planned["debris"]
    assert os.listdir(path) == ["2"]


@pytest.mark.processes
@pytest.mark.parametrize("prefix", ["", ".shardkeep_"])
@pytest.mark.parametrize("remedy", ["clean", "save", "our manager", "Orbax's manager"])
def test_the_draft_of_a_killed_overwrite_is_no_step_and_is_removed(path, dead_save, prefix, remedy):
    save_items(path / "1", 1)
    draft = shutil.copytree(path / "1", path / f"{prefix}1{ocp.utils.TMP_DIR_SUFFIX}{dead_save}")
    assert manager(path).all_steps() == manager(path, real).all_steps() == [1]
    assert sk.Checkpointer(path).steps() == [1]
    [found] = ocp.step.all_temporary_paths(path)
    assert found.get_final().name == "1" and ocp.step.step_from_checkpoint_name(draft.name) == 1
    if remedy == "clean":
        run("clean", path)
    elif remedy == "save":
        save_items(path / "1", 1)
    else:
        library = ocp if remedy == "our manager" else real
        with manager(path, library, cleanup_tmp_directories=True) as steps:
            save(steps, 2, library)
    assert set(os.listdir(path)) - {"2"} == {"1"}


def test_numbered_folders_and_files_of_the_users_are_no_steps_and_stay(path):
    notes = [path / name / "events.log" for name in ("0", "10", "20260101")]
    for file in notes:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    with manager(path, max_to_keep=1) as steps:
        assert steps.all_steps() == []
        assert save(steps, 10) and save(steps, 20)
    assert all(file.exists() for file in notes)
    assert os.listdir(path / "10") == ["events.log"]
    assert manager(path).all_steps() == [20]


def test_a_manager_does_not_replace_a_step_that_another_job_has_saved(path):
    late = manager(path, enable_async_checkpointing=False)
    with manager(path) as first:
        first.save(1, args=ocp.args.StandardSave(tree(1)))
    with pytest.raises(ValueError, match="Another job"):
        late.save(1, args=ocp.args.StandardSave(tree(2)))
    assert sk.load(path / "1/default")["w"].tolist() == [1, 1]


@pytest.mark.parametrize("options", [{}, {"step_prefix": "step"}, {"todelete_subdir": "trash"}])
def test_a_step_that_an_evaluator_holds_goes_only_once_it_is_released(path, options, caplog):
    with manager(path, max_to_keep=1, enable_async_checkpointing=False, **options) as steps:
        steps.save(1, args=ocp.args.StandardSave(tree(1)))
        evaluator = sk.Checkpointer(path)
        following = evaluator.follow(timeout=0)
        assert next(following) == 1
        steps.save(2, args=ocp.args.StandardSave(tree(2)))
        steps.wait_until_finished()
        assert evaluator.load(1)["default"]["w"].tolist() == [1, 1]
        assert list(following) == [2]
        steps.save(3, args=ocp.args.StandardSave(tree(3)))
    assert evaluator.steps() == [3]
    assert "cannot be held" not in caplog.text


def test_steps_that_are_single_files_are_followed_without_a_warning(path, caplog):
    sk.convert(tree(1), path / "checkpoint_1.safetensors")
    assert list(sk.Checkpointer(path).follow(timeout=0)) == [1]
    assert "cannot be held" not in caplog.text


def test_a_conversion_replaces_a_checkpoint_and_leaves_the_users_files(path):
    sk.convert(tree(1), path, to="orbax")
    (path / "notes.txt").write_text("mine")
    with pytest.raises(sk.AlreadyExistsError, match="overwrite"):
        sk.convert(tree(2), path, to="orbax")
    sk.convert(path, path, to="orbax", rename={"w": "v"}, overwrite=True)
    assert real.PyTreeCheckpointer().restore(path)["v"].tolist() == [1, 1]
    assert (path / "notes.txt").read_text() == "mine"


OVERWRITES = {
    "forced": lambda path: ocp.PyTreeCheckpointer().save(path, tree(1), force=True),
    "native": lambda path: sk.save(path, tree(1), overwrite=True),
    "converted": lambda path: sk.convert(tree(1), path, to="orbax", overwrite=True),
    "model.safetensors": lambda path: sk.convert(tree(1), path, overwrite=True),
    "parts": lambda path: sk.convert(
        {"a": np.ones(99), "b": np.ones(99)},
        path,
        to="safetensors",
        max_shard_size=800,
        overwrite=True,
    ),
}


@pytest.mark.parametrize("closed", ["the top", "the files"])
@pytest.mark.parametrize("name", OVERWRITES)
def test_what_replaces_a_private_checkpoint_is_private(tmp_path, name, closed, request):
    usual = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(usual))
    path = tmp_path / name

    def files():
        return [file for file in (path, *path.rglob("*")) if file.is_file()]

    def is_open(file):
        way = [part for part in (file, *file.parents) if part.is_relative_to(path)]
        return all(part.stat().st_mode & 0o077 for part in way)

    OVERWRITES[name](path)
    OVERWRITES[name](path)
    assert all(map(is_open, files()))
    for entry in [path] if closed == "the top" else files():
        entry.chmod(0o700)
    OVERWRITES[name](path)
    assert not any(map(is_open, files()))
