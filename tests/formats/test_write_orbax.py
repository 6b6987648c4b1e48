"""The files that `shardkeep.orbax` writes, with Orbax itself as their reader."""

import json
import os
import re
import resource
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as real
import pytest

import shardkeep as sk
import shardkeep.orbax as ocp
from tests.project.test_command import run as command
from tests.support import proxy, scripts
from tests.support.oracle import assert_bits, assert_same, flip, noise, sharded, weights
from tests.support.orbax_items import save_step

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:Sharding info not provided")]


def save(path, tree, *, force=False, **options):
    handler = ocp.PyTreeCheckpointHandler(**options)
    ocp.Checkpointer(handler).save(path, tree, force=force)


def largest_file(folder):
    return max(filter(os.path.isfile, folder.rglob("*")), key=os.path.getsize)


@pytest.mark.parametrize("use_compression", [True, False])
def test_orbax_restores_arrays_of_many_chunks_through_both_its_apis(path, use_compression):
    host = {
        "rows": weights((1536, 1000)),
        "grid": weights((1028, 1030), ml_dtypes.bfloat16),
        "replicated": noise((700, 501)),
        "uneven": noise((1_000_003,), np.int16),
        "strided": weights((900, 700)).T[::-1],
        "zeros": np.zeros((1024, 1024), np.float32),
    }
    layouts = {
        "rows": sharded(("x",)),
        "grid": sharded(("x", "y"), (4, 2)),
        "replicated": sharded(),
    }
    tree = host | {name: jax.device_put(host[name], to) for name, to in layouts.items()}
    save(path, tree, use_compression=use_compression)
    by_orbax = [real.PyTreeCheckpointer().restore(path), real.v1.load(path)]
    for got in [*by_orbax, sk.load(path)]:
        jax.tree.map(assert_bits, got, host)
    assert all(got[name].sharding == to for got in by_orbax for name, to in layouts.items())
    stored = sum(file.stat().st_size for file in (path / "d").iterdir())
    assert (stored < sum(x.nbytes for x in host.values()) - 4_000_000) == use_compression


@pytest.mark.parametrize(
    ("array", "use_compression"),
    [(noise((64, 64)), True), (noise((64, 64)), False), (np.arange(1 << 15) // 9, True)],
    ids=["framed", "raw", "compressed"],
)
def test_a_flipped_bit_anywhere_in_a_chunk_is_refused_by_both(path, array, use_compression):
    save(path, {"w": array}, use_compression=use_compression)
    data = largest_file(path / "d")
    size = data.stat().st_size
    for byte in [0, 5, 15, size // 2, size - 5, size - 1]:
        flip(data, byte, byte % 8)
        with pytest.raises(sk.CorruptError, match=r"w cannot be read: d/\w+ has a \w+ chunk"):
            sk.load(path)
        with pytest.raises(sk.CorruptError):
            sk.verify(path)
        with pytest.raises(Exception, match=r"(?i)digest|checksum|zstd"):
            real.PyTreeCheckpointer().restore(path)
        flip(data, byte, byte % 8)
    assert_bits(real.PyTreeCheckpointer().restore(path)["w"], array)


def test_a_read_of_one_row_checks_its_whole_chunk(path):
    save(path, {"w": noise((512, 512))})
    flip(largest_file(path), 1 << 20)
    with pytest.raises(sk.CorruptError, match="fails its checksum"):
        sk.open(path)["w"][0]


@pytest.mark.filterwarnings("error")
def test_verify_says_that_it_checked_the_checksums(path):
    save(path, {"w": noise((8, 8)), "step": 3})
    sk.verify(path)
    assert "all checksums match" in command("verify", path)


@pytest.mark.parametrize(
    ("tree", "why"),
    [
        ({"a.b": 1, "a": {"b": 2}}, "both call a.b"),
        ({"a": ["x"], "a.0": "y"}, "both call a.0"),
        ({"a/b": np.ones(1), "a": {"b/../c": 1}}, "take for a path"),
    ],
)
def test_keys_that_orbax_would_merge_are_refused_before_a_byte_is_written(path, tree, why):
    with pytest.raises(ValueError, match=re.escape(why)):
        save(path, tree)
    assert not list(path.parent.iterdir())


def test_a_forced_save_that_fails_leaves_the_old_checkpoint(path):
    save(path, {"old": 1})
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, -1))
    try:
        with pytest.raises(sk.StorageError, match="File too large"):
            save(path, {"new": noise((1 << 24,))}, force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    assert (os.listdir(path.parent), sk.load(path)) == (["ckpt"], {"old": 1})
    save(path, {"new": 2}, force=True)
    assert (os.listdir(path.parent), sk.load(path)) == (["ckpt"], {"new": 2})


@pytest.mark.processes
def test_orbaxs_managers_pass_over_a_killed_save_which_the_next_one_removes(tmp_path):
    save_step(tmp_path / "1", {"w": 1}, lambda _: None)
    killed = """
        from tests.support.orbax_items import save_step
        save_step(sys.argv[1], {"w": 2}, lambda _: os._exit(0))
    """
    scripts.run(killed, tmp_path / "2")
    assert len(os.listdir(tmp_path)) == 2
    with real.CheckpointManager(tmp_path) as old, real.v1.training.Checkpointer(tmp_path) as new:
        assert (old.all_steps(), new.latest.step) == ([1], 1)
    save_step(tmp_path / "2", {"w": 2}, lambda _: None)
    assert sorted(os.listdir(tmp_path)) == ["1", "2"]


def test_a_checkpoint_that_was_moved_aside_goes_only_once_another_has_its_place(tmp_path):
    aside = tmp_path / f"1.replaced-{7:032x}-{7:016x}-1.pending"
    save(tmp_path / "1", {"w": 1})
    (tmp_path / "1").rename(aside)
    (tmp_path / "1").mkdir()
    (tmp_path / "1/log").touch()
    scripts.clean(tmp_path)
    assert aside.exists()
    (tmp_path / "1/log").unlink()
    scripts.clean(tmp_path)
    assert (os.listdir(tmp_path), sk.load(tmp_path / "1")) == (["1"], {"w": 1})


def test_a_conversion_is_a_step_for_both_of_orbaxs_managers(path, tmp_path):
    tree = {"w": weights((4, 3)), "step": 5}
    sk.save(path, tree)
    sk.convert(path, tmp_path / "v0/5/default", to="orbax")
    sk.convert(path, tmp_path / "v1/5/state", to="orbax")
    for arguments in (None, real.args.StandardRestore(tree)):
        with real.CheckpointManager(tmp_path / "v0") as manager:
            jax.tree.map(assert_same, manager.restore(None, args=arguments), tree)
    for run, item in [("v0", "default"), ("v1", "state")]:
        with real.v1.training.Checkpointer(tmp_path / run) as manager:
            assert manager.latest.step == 5
            jax.tree.map(assert_same, manager.load(checkpointable_name=item), tree)
    flip(largest_file(tmp_path / "v0/5/default/d"), 20)
    with pytest.raises(sk.CorruptError):
        sk.verify(tmp_path / "v0/5")


def save_with_files(bucket, generation, force=False):
    """A handler's file may be named as a database's are, and alike in each save."""

    def write(folder):
        (folder / "d").mkdir()
        (folder / "d" / ("0" * 32)).write_text(json.dumps(generation))

    tree = {"w": np.full(9999, generation)}
    with mock.patch.dict(os.environ, bucket.env):
        save_step(bucket / "1", tree, write, force=force)


def test_a_forced_save_in_a_bucket_replaces_every_file(s3, tmp_path):
    save_with_files(s3, 1)
    count = len(s3.names())
    with pytest.raises(ValueError, match="exists"):
        save_with_files(s3, 2)
    save_with_files(s3, 2, force=True)
    assert len(s3.names()) == count
    assert s3.load("1")["own"] == {"d": {"0" * 32: b"2"}}
    copy = s3.download("1", tmp_path / "1")
    assert_bits(real.PyTreeCheckpointer().restore(copy / "state")["w"], np.full(9999, 2))


def test_a_forced_save_in_a_bucket_that_cannot_store_its_arrays_leaves_the_old_one(s3):
    save_with_files(s3, 1)
    before = s3.names()
    with proxy.Proxy(s3.endpoint) as between, pytest.raises(sk.StorageError):
        between.rule = proxy.when(lambda it: it.method == "PUT" and "/d/" in it.target, proxy.deny)
        save_with_files(s3.behind(between), 2, force=True)
    assert s3.names() == before
    assert_bits(s3.load("1")["state"]["w"], np.full(9999, 1))
