"""`shardkeep cp`, between folders and buckets."""

import os
import shutil
import urllib.request

import numpy as np
import orbax.checkpoint as real
import pytest

import shardkeep as sk
import shardkeep.orbax as ocp
from tests.project.test_command import ask, run
from tests.support import buckets, proxy, runs
from tests.support.oracle import assert_same, flip, largest_pack, noise

FROZEN = noise((100_000,))


def state(step):
    return {"frozen": FROZEN, "step": step}


def states(copied):
    return {entry["step"]: entry["state"] for entry in copied["checkpoints"]}


def reach(bucket):
    return [f"--storage-option={name}={value}" for name, value in bucket.options.items()]


def disk_bytes(folder):
    files = [file.stat() for file in folder.glob("*/*")]
    return sum({file.st_ino: file.st_size for file in files}.values())


@pytest.fixture
def source(tmp_path):
    """A run whose three steps share a pack."""
    with sk.Checkpointer(tmp_path / "run", incremental=True) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, state(step), metrics={"loss": 1 / step})
        ckpt.wait()
        ckpt.add_metrics(2, {"val": 0.5})
    return tmp_path / "run"


def assert_same_run(copy, source):
    with sk.Checkpointer(copy) as ckpt:
        assert_same(ckpt.restore_or(state(0)), (state(3), 3))
        assert ckpt.metrics(2) == {"loss": 0.5, "val": 0.5}
    for step in "123":
        assert sk.describe(copy / step).created == sk.describe(source / step).created
    assert disk_bytes(copy) == disk_bytes(source) < 2 * FROZEN.nbytes


def test_a_copy_keeps_times_metrics_and_shared_packs(source, path):
    (source / "events.log").write_text("mine")
    before = sorted(source.rglob("*"))
    copied = ask("cp", source, path)
    assert states(copied) == {1: "copied", 2: "copied", 3: "copied"}
    assert copied["written_bytes"] == disk_bytes(source)
    assert copied["left_out"] == ["events.log"]
    assert sorted(source.rglob("*")) == before
    assert_same_run(path, source)


def test_a_run_comes_back_from_a_bucket_as_small_as_it_was(source, path, s3):
    sent = ask("cp", source, s3 / "run", *reach(s3))
    assert sent["written_bytes"] == disk_bytes(source)
    assert_same(s3.load("run/2"), state(2))
    run("cp", s3 / "run", path, *reach(s3))
    assert_same_run(path, source)


def test_a_copy_from_a_bucket_lists_only_folders_even_one_with_a_files_name():
    with buckets.gcs_server() as endpoint, proxy.Proxy(endpoint) as counter:
        gcs = buckets.gcs_prefix(endpoint)
        gcs.save("a", state(1))
        extra = ["notes", "notes/inner", "logs/1", "logs/2"]
        for name in extra:
            ask_mock(gcs, "PUT", f"a/{name}", name.encode())
        run("cp", gcs / "a", gcs / "b", *reach(gcs.behind(counter)))
        assert [ask_mock(gcs, "GET", f"b/{name}").decode() for name in extra] == extra
    listed = {request.query.get("prefix", "") for request in counter.log}
    source = f"{gcs.key}/a/"
    inside = {prefix.removeprefix(source) for prefix in listed if prefix.startswith(source)}
    assert inside == {"", "notes/", "logs/"}


def ask_mock(gcs, method, name, body=None):
    url = f"{gcs.endpoint}/{buckets.BUCKET}/{gcs.key}/{name}"
    headers = {"authorization": f"Bearer {buckets.SECRET}"}
    with urllib.request.urlopen(urllib.request.Request(url, body, headers, method=method)) as reply:
        return reply.read()


def test_a_second_copy_sends_only_what_is_new(source, path):
    assert states(ask("cp", source, path, "--last", 2)) == {2: "copied", 3: "copied"}
    sk.Checkpointer(source).add_metrics(3, {"val": 0.25})
    copied = ask("cp", source, path)
    assert states(copied) == {1: "copied", 2: "present", 3: "present"}
    assert copied["written_bytes"] < FROZEN.nbytes / 2
    assert sk.Checkpointer(path).best_step("val") == 3
    assert_same_run(path, source)


def test_leaving_out_the_last_finite_step_gives_a_warning(tmp_path):
    for step, value in enumerate([1, 2, np.nan, np.nan, np.nan]):
        sk.save(tmp_path / f"run/{step}", {"mask": np.float32([-np.inf]), "w": np.float32([value])})
    for last in 1, 3, 4:
        printed = run("cp", tmp_path / "run", tmp_path / f"last{last}", "--last", last)
        assert ("diverged after step 1, which is not copied" in printed) == (last < 4)
    sk.save(tmp_path / "run/5", {"mask": np.float32([-np.inf]), "w": np.float32([3])})
    assert "after step" not in run("cp", tmp_path / "run", tmp_path / "recovered", "--last", 2)


def test_a_copied_step_without_counts_may_be_finite_and_a_damaged_one_is_not(tmp_path):
    folder = tmp_path / "run"
    sk.save(folder / "1", {"w": np.float32([1])})
    sk.convert(folder / "1", folder / "2", to="orbax")
    for step in "34":
        sk.save(folder / step, {"w": np.float32([np.nan])})
    assert "diverged" not in run("cp", folder, tmp_path / "uncounted", "--last", 3)
    shutil.rmtree(folder / "2")
    flip(folder / "3/root.shardkeep", 40)
    printed = run("cp", folder, tmp_path / "damaged", "--last", 2, code=5)
    assert "diverged after step 1" in printed


def test_a_copy_that_failed_is_no_fresh_run_and_resumes(source, s3):
    with proxy.Proxy(s3.endpoint) as between:
        between.rule = proxy.when(
            lambda request: request.method == "PUT" and "3/root.shardkeep" in request.target,
            proxy.deny,
        )
        run("cp", source, s3 / "run", *reach(s3.behind(between)), code=7)
    assert any(name.endswith(".pack") for name in s3.names("run/3"))
    copy = sk.Checkpointer(s3 / "run", storage_options=s3.options)
    with pytest.raises(sk.MismatchError, match="has saved"):
        copy.restore_or(state(0))
    assert ask("cp", source, s3 / "run", *reach(s3))["written_bytes"] < FROZEN.nbytes / 2
    assert_same(copy.restore_or(state(0)), (state(3), 3))


def test_half_a_folder_of_another_library_does_not_load(tmp_path, s3):
    tree = {"a": FROZEN, "b": FROZEN}
    sk.convert(tree, tmp_path / "model", to="safetensors")
    (tmp_path / "model/config.json").write_text("{}")
    with proxy.Proxy(s3.endpoint) as between:
        between.rule = proxy.when(
            lambda request: request.method == "PUT" and "config.json" in request.target, proxy.deny
        )
        run("cp", tmp_path / "model", s3 / "model", *reach(s3.behind(between)), code=7)
    with pytest.raises(sk.NotFoundError, match="copy that has not finished"):
        s3.load("model")
    run("cp", tmp_path / "model", s3 / "model", *reach(s3))
    assert s3.names("model") == ["config.json", "model.safetensors"]
    assert_same(s3.load("model", tree), tree)


def test_a_copy_does_not_take_the_local_steps_of_its_original(tmp_path, path):
    local = tmp_path / "local"
    with sk.Checkpointer(tmp_path / "run", every=2, local=local, local_every=1) as ckpt:
        for step in (2, 3):
            ckpt.maybe_save(step, state(step))
            ckpt.wait()
    assert "step 3 of" in run("cp", tmp_path / "run", path)
    with sk.Checkpointer(path, local=local) as ckpt:
        assert ckpt.restore_or(state(0))[1] == 2
    with sk.Checkpointer(tmp_path / "run", local=local) as ckpt:
        assert ckpt.restore_or(state(0))[1] == 3


def test_a_damaged_step_is_not_copied_and_the_others_are(tmp_path, path):
    runs.run(tmp_path / "run", [1, 2, 3])
    flip(largest_pack(tmp_path / "run/2"), 10)
    copied = ask("cp", tmp_path / "run", path, code=5)
    assert states(copied) == {1: "copied", 2: "failed", 3: "copied"}
    assert sorted(os.listdir(path)) == ["1", "3", "run.shardkeep"]


def test_nothing_at_the_target_is_replaced(source, path, tmp_path):
    sk.save(path / "3", state(9))
    assert states(ask("cp", source, path, code=4)) == {1: "copied", 2: "copied", 3: "failed"}
    assert "is a checkpoint" in run("cp", source, path / "3", code=4)
    assert "holds other files" in run("cp", source / "1", path, code=4)
    assert_same(sk.load(path / "3"), state(9))
    assert "--last" in run("cp", source / "1", tmp_path / "one", "--last", 1, code=6)
    assert "must end in the name" in run("cp", source / "1", path / "..", code=6)


def test_orbax_continues_a_run_of_its_own_that_went_through_a_bucket(tmp_path, path, s3):
    options = real.CheckpointManagerOptions(step_prefix="step", best_fn=lambda it: it["loss"])
    with real.CheckpointManager(tmp_path / "run", options=options, metadata={"lr": 1}) as manager:
        for step in (1, 2):
            manager.save(step, args=real.args.StandardSave(state(step)), metrics={"loss": -step})
    assert ask("cp", tmp_path / "run", s3 / "run", *reach(s3))["left_out"] == []
    run("cp", s3 / "run", path, *reach(s3))
    with real.CheckpointManager(path, options=options) as manager:
        assert (sorted(manager.all_steps()), manager.best_step()) == ([1, 2], 1)
        assert manager.metadata().custom_metadata == {"lr": 1}
        assert_same(manager.restore(2, args=real.args.StandardRestore()), state(2))


@pytest.mark.parametrize("name", ["model.safetensors", "parts", "orbax", "native"])
def test_one_checkpoint_is_copied_as_old_and_as_private_as_it_is(tmp_path, name):
    original, copy = tmp_path / name, tmp_path / "copies" / name
    tree = {"a": FROZEN, "b": np.ones(3)}
    if name == "orbax":
        ocp.PyTreeCheckpointer().save(original, tree)
    elif name == "parts":
        sk.convert(tree, original, to="safetensors", max_shard_size=FROZEN.nbytes)
    else:
        sk.convert(tree, original)
    original.chmod(0o700)
    assert states(ask("cp", original, copy)) == {None: "copied"}
    assert_same(sk.load(copy, tree), tree)
    assert sk.describe(copy).created == sk.describe(original).created
    assert copy.stat().st_mode & 0o077 == 0
    assert states(ask("cp", original, copy)) == {None: "present"}


def test_a_file_that_needs_others_beside_it_is_not_copied_alone(tmp_path, path):
    tree = {"a": FROZEN, "b": FROZEN}
    sk.convert(tree, tmp_path / "parts", to="safetensors", max_shard_size=FROZEN.nbytes)
    index = tmp_path / "parts/model.safetensors.index.json"
    assert "Copy its folder" in run("cp", index, path, code=6)


def test_a_step_that_is_a_link_is_copied_as_what_it_leads_to(source, tmp_path, path):
    (tmp_path / "fork").mkdir()
    (tmp_path / "fork/3").symlink_to(source / "3")
    run("cp", tmp_path / "fork", path)
    shutil.rmtree(source)
    assert_same(sk.load(path / "3"), state(3))
