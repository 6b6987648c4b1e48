"""What `restore_or` makes of the folder that it finds."""

import os
import pickle
import re
import shutil

import flax.serialization
import numpy as np
import pytest
import safetensors.numpy
import tensorstore as ts

import shardkeep as sk
from shardkeep._training.steps import run_file
from tests.support import old_orbax
from tests.support.oracle import assert_same, flip, largest_pack
from tests.support.runs import run, state

pytestmark = pytest.mark.posed


@pytest.mark.parametrize("damage", ["pack", "root", "no root"])
def test_a_damaged_step_is_set_aside_and_can_be_saved_again(path, damage):
    run(path, [1, 2])
    root = path / "2/root.shardkeep"
    root.unlink() if damage == "no root" else flip(
        root if damage == "root" else largest_pack(path / "2"), 60
    )
    with sk.Checkpointer(path) as ckpt:
        with pytest.warns(RuntimeWarning, match=r"Step 2 is damaged.* from step 1.*2\.damaged"):
            assert_same(ckpt.restore_or(state(0)), (state(1), 1))
        ckpt.save(2, state(2))
        assert_same(ckpt.restore_or(state(0)), (state(2), 2))
    assert sorted(os.listdir(path)) == ["1", "2", "2.damaged", "run.shardkeep"]


def test_a_run_never_restarts_from_scratch_silently(path):
    run(path, [1, 2])
    with pytest.raises(sk.MismatchError, match="other"):
        sk.Checkpointer(path).restore_or({"other": 1})
    for step in "12":
        flip(largest_pack(path / step), 0)
    for _ in range(2):
        with pytest.raises(sk.CorruptError, match="every step"):
            sk.Checkpointer(path).restore_or(state(0))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("5/_CHECKPOINT_METADATA", "_METADATA is missing"),
        ("step_5", "plain number"),
        ("005", "plain number"),
        (".", "is a checkpoint"),
        ("5", "link"),
    ],
)
def test_a_folder_that_only_looks_fresh_is_refused(path, name, message):
    (path / name).parent.mkdir(parents=True, exist_ok=True)
    if message == "link":
        (path / name).symlink_to("unmounted")
    elif name.endswith("_METADATA"):
        (path / name).write_text("{}")
    else:
        sk.save(path / name, 1)
    with pytest.raises(sk.CheckpointError, match=message):
        sk.Checkpointer(path).restore_or(0)


def weights(step):
    return {"w": np.full(3, step, np.float32)}


def write(path, kind, step=0):
    """Writes the weights of `step` as another library would."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tree = weights(step)
    if kind == "flax":
        path.write_bytes(flax.serialization.to_bytes(tree))
    elif kind == "pickle":
        path.write_bytes(pickle.dumps(tree))
    elif kind == "npz":
        np.savez(path, **tree)
    elif kind == "safetensors":
        safetensors.numpy.save_file(tree, path)
    elif kind == "zarr":
        spec = {"driver": "zarr", "kvstore": f"file://{path}/w/", "metadata": {"compressor": None}}
        array = ts.open(spec, create=True, shape=[3], dtype=np.float32).result()
        array.write(tree["w"]).result()
    elif kind == "orbax":
        shutil.copytree(old_orbax.GOLDEN / "0.11.5/run/7", path, dirs_exist_ok=True)
    elif kind == "old orbax":
        shutil.copytree(old_orbax.GOLDEN / "0.4.8/files", path, dirs_exist_ok=True)
    else:
        sk.save(path, tree)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("checkpoint_{}", "flax"),
        ("ckpt{}.msgpack", "flax"),
        ("step-{}", "zarr"),
        ("{}/model.safetensors", "safetensors"),
        ("checkpoint-{}/model.safetensors", "safetensors"),
    ],
)
def test_a_run_resumes_where_format_and_number_are_clear(path, name, kind):
    for step in (9, 100):
        write(path / name.format(step), kind, step)
    before = contents(path)
    with sk.Checkpointer(path, keep=sk.Last(1)) as ckpt:
        assert ckpt.steps() == [9, 100]
        assert_same(ckpt.restore_or(weights(0)), (weights(100), 100))
        for step in (101, 102):
            ckpt.save(step, weights(step))
        assert_same(ckpt.restore_or(weights(0)), (weights(102), 102))
    assert before.items() <= contents(path).items()


def test_a_run_resumes_from_orbax_under_a_prefix_without_an_underscore(path):
    write(path / "ckpt100", "orbax")
    assert_same(sk.Checkpointer(path).restore_or(old_orbax.state()), (old_orbax.state(), 100))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"step-100": "shardkeep"}, "step-100 looks like a step"),
        ({"checkpoint_0.5": "orbax"}, r"checkpoint_0\.5 is a checkpoint, but it is not clear"),
        ({"checkpoint_1": "flax", "checkpoint_1.5": "flax"}, "checkpoint_1 is a checkpoint, but"),
        ({"ckpt_1": "orbax", "ema_2": "orbax"}, "one prefix"),
        ({"policy100": "flax"}, "policy100 is a checkpoint, but"),
        ({"1000/params.pkl": "pickle"}, r"1000/params\.pkl is a pickle"),
        ({"1000/actor/params": "pickle"}, "1000/actor/params is a pickle"),
        ({"1000/actor": "shardkeep"}, "1000/actor is a checkpoint"),
        ({"1000/actor": "orbax"}, "1000/actor is a checkpoint"),
        ({"1000": "pickle"}, "1000 is a pickle"),
        ({"agent_100.npz": "npz"}, r"agent_100\.npz is a checkpoint"),
        ({".": "orbax"}, "is a checkpoint, and not the folder of a run"),
        ({".": "old orbax"}, "is a checkpoint, and not the folder of a run"),
        ({"model.safetensors": "safetensors"}, r"model\.safetensors is a checkpoint"),
        ({"checkpoint.pkl": "pickle"}, r"checkpoint\.pkl is a pickle"),
    ],
)
def test_weights_that_cannot_be_resumed_are_named(path, files, message):
    for name, kind in files.items():
        write(path / name, kind)
    with pytest.raises(sk.MismatchError, match=message):
        sk.Checkpointer(path).restore_or(weights(0))


def test_logs_configs_and_unfinished_saves_are_a_fresh_run(path, caplog):
    write(path / "5.orbax-checkpoint-tmp-0", "orbax")
    write(path / "6.damaged", "shardkeep")
    files = {
        "events.out.tfevents.1700000000.host": b"\x18" + bytes(40),
        "step_100/plot.png": b"\x89PNG\r\n\x1a\n" + bytes(40),
        "version_0/hparams.yaml": b"lr: 0.1",
        "slurm-4711.out": b"started",
        "code_v2.zip": b"PK\x03\x04" + bytes(40),
        "model.py": b"import jax",
        "200/notes.txt": b"",
        "checkpoint": b'model_checkpoint_path: "none"',
    }
    for name, content in files.items():
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_bytes(content)
    assert sk.Checkpointer(path).restore_or("fresh") == ("fresh", None)
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("latest", "shardkeep"),
        ("checkpoints/100", "shardkeep"),
        ("best/model.safetensors", "safetensors"),
        ("adapter_model.safetensors", "safetensors"),
        ("logs/eval/state.pkl", "pickle"),
        ("samples.npz", "npz"),
        ("tuned", "orbax"),
    ],
)
def test_a_first_start_raises_for_any_weights_that_are_not_ignored(path, name, kind):
    write(path / name, kind)
    entry = name.split("/")[0]
    with pytest.raises(sk.MismatchError, match=re.escape(f"ignore={[entry]!r}")):
        sk.Checkpointer(path).restore_or("fresh")
    assert sk.Checkpointer(path, ignore=[f"{entry[:3]}*"]).restore_or("fresh") == ("fresh", None)
    # Only a first start judges other files.
    assert sk.Checkpointer(path).restore_or("fresh") == ("fresh", None)


def test_a_heap_of_other_files_hides_no_weights(path):
    write(path / "outputs/params.pkl", "pickle")
    for number in range(100):
        for name in (f"image_{number}.png", f"rollout_{number}.txt"):
            (path / "outputs" / name).touch()
    with pytest.raises(sk.MismatchError, match=r"params\.pkl is a pickle"):
        sk.Checkpointer(path).restore_or("fresh")


def test_a_first_start_in_a_bucket_raises_for_other_weights(s3):
    sk.save(s3 / "run/start/here", 1, storage_options=s3.options)
    with pytest.raises(sk.MismatchError, match="start/here is a checkpoint"):
        sk.Checkpointer(s3 / "run", storage_options=s3.options).restore_or(0)
    with sk.Checkpointer(s3 / "run", ignore="start", storage_options=s3.options) as ckpt:
        assert ckpt.restore_or(0) == (0, None)


def test_ignored_entries_are_no_steps_and_are_never_deleted(path):
    write(path / "20260101", "shardkeep")
    write(path / "0", "shardkeep")
    write(path / "ema_7", "orbax")
    before = contents(path)
    with sk.Checkpointer(path, keep=sk.Last(1), ignore=["2026*", "0", "ema_*"]) as ckpt:
        assert ckpt.restore_or(0) == (0, None)
        for step in (1, 2):
            ckpt.save(step, step)
        ckpt.rollback(2)
        assert (ckpt.steps(), ckpt.restore_or(0)) == ([2], (2, 2))
        with pytest.raises(sk.NotFoundError):
            ckpt.delete(0)
        with pytest.raises(sk.MismatchError, match="matches its name"):
            ckpt.save(2026, 0)
    assert before.items() <= contents(path).items()


@pytest.mark.parametrize("ignore", [5, [5], ["a/b"]])
def test_ignore_takes_globs_of_names(path, ignore):
    with pytest.raises(sk.MismatchError, match="ignore m"):
        sk.Checkpointer(path, ignore=ignore)


@pytest.mark.parametrize("pattern", ["*/*", "**/*", "[12]"])
def test_a_run_whose_steps_are_gone_starts_over_only_once_its_folder_is_removed(path, pattern):
    run(path, [1, 2])
    for entry in list(path.glob(pattern)):
        if entry.is_file():
            entry.unlink()
        elif pattern == "[12]":
            shutil.rmtree(entry)
    with pytest.raises(sk.MismatchError, match="To start over"):
        sk.Checkpointer(path).restore_or(0)
    shutil.rmtree(path)
    assert sk.Checkpointer(path).restore_or(0) == (0, None)


def test_a_run_without_a_file_is_known_to_have_saved_though_its_next_save_fails(path):
    run(path, [1])
    (path / "run.shardkeep").unlink()
    (path / "2").write_text("in the way")
    with pytest.raises(sk.CheckpointError), sk.Checkpointer(path) as ckpt:
        ckpt.restore_or(state(0))
        ckpt.save(2, state(2))
    shutil.rmtree(path / "1")
    with pytest.raises(sk.MismatchError, match="none is left"):
        sk.Checkpointer(path).restore_or(0)


def test_a_run_whose_files_appear_when_its_folder_is_made_does_not_start_over(path, monkeypatch):
    """So it is on gcsfuse without --implicit-dirs, which shows no folder that it has not made."""
    run(path, [1])
    hidden = path.rename(path.with_name("hidden"))
    ensure = run_file.ensure

    def reveal_and_ensure(directory):
        path.mkdir(exist_ok=True)
        shutil.copy(hidden / "run.shardkeep", path)
        return ensure(directory)

    monkeypatch.setattr(run_file, "ensure", reveal_and_ensure)
    with pytest.raises(sk.MismatchError, match="looked empty, but its run has saved steps"):
        sk.Checkpointer(path).restore_or(0)
    with pytest.raises(sk.MismatchError, match="none is left"):
        sk.Checkpointer(path).restore_or(0)


def test_a_run_that_died_in_its_first_save_starts_from_scratch(path):
    sk.Checkpointer(path).restore_or(0)
    (path / "1").mkdir()
    assert sk.Checkpointer(path).restore_or(0) == (0, None)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("900", "link"),
        ("checkpoint_900", "orbax"),
        ("000900", "orbax"),
        ("step_900", "shardkeep"),
        ("checkpoint_900", "flax"),
    ],
)
def test_a_later_step_that_is_out_of_reach_or_not_understood_is_an_error(path, name, kind):
    run(path, [100])
    (path / name).symlink_to("unmounted") if kind == "link" else write(path / name, kind)
    with pytest.raises(sk.MismatchError, match=rf"(?s)from step 100.*{name}"):
        sk.Checkpointer(path).restore_or(state(0))
    assert_same(sk.Checkpointer(path, ignore=name).restore_or(state(0)), (state(100), 100))


def test_a_fall_back_from_damage_does_not_pass_a_step_that_is_out_of_reach(path):
    run(path, [1, 3])
    (path / "2").symlink_to("unmounted")
    flip(largest_pack(path / "3"), 0)
    with pytest.raises(sk.MismatchError, match="2 is a link"):
        sk.Checkpointer(path).restore_or(state(0))
    assert (path / "3").exists()


def test_a_newest_step_that_was_emptied_is_named(path):
    run(path, [1, 2])
    for file in (path / "2").iterdir():
        file.unlink()
    with pytest.warns(RuntimeWarning, match="Step 2 has lost its files.* from step 1"):
        assert_same(sk.Checkpointer(path).restore_or(state(0)), (state(1), 1))


@pytest.mark.parametrize("has_run_file", [True, False])
def test_a_reader_writes_nothing(path, has_run_file):
    run(path, [1])
    if not has_run_file:
        (path / "run.shardkeep").unlink()
    moved = path.rename(path.with_name("moved"))
    before = contents(moved), moved.stat().st_mtime_ns
    with sk.Checkpointer(moved) as ckpt:
        assert_same(ckpt.restore_or(state(0)), (state(1), 1))
        assert_same(ckpt.load(), state(1))
    assert (contents(moved), moved.stat().st_mtime_ns) == before


def test_a_damaged_run_file_raises_until_a_rollback(path):
    run(path, [1, 2])
    flip(path / "run.shardkeep", 60)
    with sk.Checkpointer(path) as ckpt:
        with pytest.raises(sk.CorruptError, match="`rollback`"):
            ckpt.restore_or(state(0))
        ckpt.rollback(2)
        assert_same(ckpt.restore_or(state(0)), (state(2), 2))


def test_a_step_below_the_highest_needs_overwrite(where):
    with where.open() as ckpt:
        ckpt.save(5, 5)
        ckpt.save(20, 20)
        with pytest.raises(sk.AlreadyExistsError, match="step 10 is below step 20"):
            ckpt.save(10, 10)
    with where.open() as ckpt:
        with pytest.raises(sk.AlreadyExistsError, match="step 10 is below step 20"):
            ckpt.save(10, 10)
        assert ckpt.steps() == [5, 20]
        ckpt.rollback(5)
        ckpt.save(10, 10)
    with where.open(overwrite=True) as ckpt:
        ckpt.save(7, 7)
        assert ckpt.steps() == [5, 7, 10]


def test_an_export_beside_a_runs_own_steps_is_no_step(path):
    run(path, [5])
    for name in ("step_2.safetensors", "step_9.safetensors", "10/model.safetensors"):
        write(path / name, "safetensors")
    assert sk.Checkpointer(path).steps() == [5]
    assert sk.Checkpointer(path).restore_or(state(0))[1] == 5


@pytest.mark.parametrize("name", ["{}", "checkpoint_{}"])
def test_another_librarys_damaged_step_stays_where_it_is(path, name, caplog):
    want = old_orbax.state()
    for step in (5, 7):
        write(path / name.format(step), "orbax")
    (path / name.format(7) / "default/manifest.ocdbt").write_bytes(b"damaged")
    before = contents(path)
    with sk.Checkpointer(path, keep=sk.Last(1)) as ckpt:
        with pytest.warns(RuntimeWarning, match="Step 7 is damaged.* stays where it is"):
            assert_same(ckpt.restore_or(want), (want, 5))
        assert (ckpt.steps(), contents(path)) == ([5], before)
        for step in (6, 7):
            ckpt.save(step, state(step))
        assert_same(ckpt.restore_or(state(0)), (state(7), 7))
        ckpt.save(8, state(8))
    assert before.items() <= contents(path).items()
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing": "ignore"}, "missing must be"),
        ({"extra": "keep"}, "extra must be"),
        ({"casting": "safe"}, "casting must be"),
        ({"absent_chunks": "zeros"}, "absent_chunks must be"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"memory_limit": -1}, "memory_limit must be"),
        ({"select": 5}, "select must be"),
        ({"rename": {"(": ""}}, "is not valid"),
        ({"rename": {"a": r"\3"}}, "is not valid"),
        ({"storage_options": "none"}, "storage_options must be"),
    ],
)
def test_bad_options_are_refused_on_a_fresh_run(path, options, message):
    with pytest.raises(sk.MismatchError, match=message):
        sk.Checkpointer(path).restore_or(state(0), **options)


def test_with_tiers_the_durable_folder_is_judged_too(service):
    write(service.durable / "run/pretrained", "shardkeep")
    service.start()
    with pytest.raises(sk.MismatchError, match=re.escape("ignore=['pretrained']")):
        sk.Checkpointer("run", tiers=service.url).restore_or(0)
    with sk.Checkpointer("run", tiers=service.url, ignore="pretrained") as ckpt:
        assert ckpt.restore_or(0) == (0, None)
        ckpt.save(1, 1)
        assert ckpt.restore_or(0) == (1, 1)
        (service.durable / "run/5").mkdir()
        with pytest.warns(RuntimeWarning, match="Step 5 has lost its files"):
            assert ckpt.restore_or(0) == (1, 1)
        write(service.durable / "run/checkpoint_900", "orbax")
        with pytest.raises(sk.MismatchError, match="checkpoint_900"):
            ckpt.restore_or(0)
