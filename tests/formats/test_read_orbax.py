"""Checkpoints that Orbax wrote: the installed version as an oracle, and frozen older ones."""

import json
import random
import shutil
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

import shardkeep as sk
from tests.support import old_orbax
from tests.support.jobs import spread
from tests.support.oracle import abstract, assert_bits, assert_same, flip, noise, sharded, weights

pytestmark = pytest.mark.engine


DTYPES = ["bool", "int8", "uint16", "int32", "float16", "float32", "complex64"]
DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4]
SPECS = [(), ("x",), (None, "y"), ("x", "y"), (("x", "y"),)]


def save(path, tree, save_args=None, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(path, tree, save_args=save_args)


def values(array):
    """The high bits of a narrow integer's byte mean nothing, and Orbax may store another NaN."""
    array = np.asarray(array)
    if array.dtype == ml_dtypes.float8_e5m2:
        return np.where(np.isnan(array), 0x7F, array.view(np.uint8))
    return array.astype(np.int8) if array.dtype == ml_dtypes.int4 else array


@pytest.mark.parametrize("seed", range(8))
def test_random_trees_load_onto_any_mesh(path, seed):
    choose = random.Random(seed).choice
    options = {"use_ocdbt": seed & 1, "use_zarr3": seed & 2, "use_compression": seed & 4}
    plain = {
        f"leaf{i}": noise((8 * choose([1, 3, 20]), 4 * choose([1, 5, 90])), choose(DTYPES), i)
        for i in range(8)
    }
    tree = {k: jax.device_put(v, sharded(choose(SPECS), (2, 4))) for k, v in plain.items()}
    chunking = {k: ocp.SaveArgs(chunk_byte_size=choose([None, 4 << 10])) for k in tree}
    save(path, tree, chunking, **{name: bool(value) for name, value in options.items()})

    assert sk.describe(path).format == "orbax"
    like = {k: abstract(v, sharded(choose(SPECS), (2, 4))) for k, v in plain.items()}
    as_numpy = dict.fromkeys(plain, ocp.RestoreArgs(restore_type=np.ndarray))
    stored = ocp.PyTreeCheckpointer().restore(path, restore_args=as_numpy)
    for loaded in sk.load(path), sk.load(path, like, memory_limit=1 << 20):
        for name, want in plain.items():
            assert loaded[name].dtype == want.dtype
            assert_bits(values(loaded[name]), values(want))
            if want.dtype == ml_dtypes.float8_e5m2:
                assert_bits(loaded[name], stored[name])
    assert all(loaded[name].sharding == like[name].sharding for name in like)


@pytest.mark.parametrize("version", ["0.4.8", "0.6.4", "0.11.5"])
def test_older_versions(version):
    folder, want = old_orbax.GOLDEN / version, old_orbax.state()
    assert_same(sk.load(folder / "files"), want)
    assert_same(sk.load(folder / "run" / "7"), {"default": want})
    restored, step = sk.Checkpointer(folder / "run").restore_or(want)
    assert step == 7
    assert_same(restored, want)


def test_the_layout_whose_tree_is_in_msgpack():
    want = old_orbax.state()
    assert_same(sk.load(old_orbax.GOLDEN / "0.4.8" / "aggregated", want), want)
    with pytest.raises(sk.NotFoundError, match="Pass its folder"):
        sk.load(old_orbax.GOLDEN / "0.4.8" / "aggregated" / "checkpoint")


def test_a_train_state_comes_back_in_its_own_containers(path):
    params = {"dense": jnp.asarray(weights((8, 4))), "by_number": {3: jnp.ones(2), 10: jnp.ones(3)}}
    state = {
        "params": params,
        "opt": optax.adamw(1e-3).init(params),
        "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"), 3)],
        "text": "a\nb",
        "numbers": (2**40, 0.1, True, np.float32(1.5)),
        "empty": {"dict": {}, "list": [], "none": None},
    }
    save(path, state)
    loaded = sk.load(path, state)
    assert jax.tree.structure(loaded) == jax.tree.structure(state)
    for got, want in zip(jax.tree.leaves(loaded), jax.tree.leaves(state), strict=True):
        assert type(got) is type(want)
        assert np.all(got == want)
    keys = sk.load(path, select="keys/*", sharding=sharded())["keys"]
    assert [key.dtype for key in keys] == [key.dtype for key in state["keys"]]
    plain = sk.load(path)
    assert_same(plain["empty"], state["empty"])
    assert_same(plain["numbers"], list(state["numbers"]))


def test_options_of_load_apply(path):
    tree = {"a": {"w": weights((6, 10))}, "b": np.arange(4)}
    save(path, tree)
    loaded = sk.load(path, select="a/*", rename={"^a": "c"}, dtype="bfloat16")
    assert_same(loaded, {"c": {"w": tree["a"]["w"].astype(ml_dtypes.bfloat16)}})
    like = {"a": {"w": np.ones((8, 8), np.float32)}}
    resized = sk.load(path, like, resize="a/w", extra="ignore")
    assert_bits(resized["a"]["w"], np.pad(tree["a"]["w"][:, :8], [(0, 2), (0, 0)]))


def test_a_step_is_a_dict_of_its_items(tmp_path):
    tree, config = {"params": {"w": weights((4, 4))}}, {"rate": float("inf"), "seed": [2**70, None]}
    items = ocp.args.Composite(
        params=ocp.args.StandardSave(tree),
        config=ocp.args.JsonSave(config),
        lone=ocp.args.ArraySave(np.arange(3)),
        key=ocp.args.JaxRandomKeySave(jax.random.key(5)),
    )
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        manager.save(3, args=items, metrics={"loss": 0.5}, custom_metadata={"by": "me"})
    step = tmp_path / "3"
    want = {"config": config, "key": np.uint32([0, 5]), "lone": np.arange(3), "params": tree}
    assert_same(sk.load(step), want)
    for name, item in want.items():
        assert_same(sk.load(step / name), item)
    assert sk.describe(step).metadata == {"by": "me"}
    assert sk.Checkpointer(tmp_path).metrics(3) == {"loss": 0.5}
    # The item is named as the tree's one key is.
    assert_same(sk.load(step, tree), tree)
    assert_same(sk.load(step, {"params": tree}, extra="ignore"), {"params": tree})
    assert sk.load(step, select="key", sharding=sharded())["key"] == jax.random.key(5)

    described = json.loads((step / "_CHECKPOINT_METADATA").read_text())
    described["item_handlers"]["data"] = "their.own.Handler"
    (step / "_CHECKPOINT_METADATA").write_text(json.dumps(described))
    for folder in "data", "stray":
        (step / folder).mkdir()
        (step / folder / "position").write_bytes(b"\x00\xff")
    assert_same(sk.load(step, select="*position"), {"data": {"position": b"\x00\xff"}})
    shutil.rmtree(step / "config")
    with pytest.raises(sk.CorruptError, match="config is missing"):
        sk.load(step)


def test_the_v1_api(tmp_path):
    tree = {"w": weights((4, 4)), "z": [1, "two"]}
    v1.save(tmp_path / "plain", tree)
    v1.save(tmp_path / "leaf", tree["w"])
    v1.save_checkpointables(tmp_path / "two", {"config": {"a": 1}, "state": tree})
    assert_same(sk.load(tmp_path / "plain"), tree)
    assert_same(sk.load(tmp_path / "plain", {"state": tree}), {"state": tree})
    assert_same(sk.load(tmp_path / "leaf"), tree["w"])
    assert_same(sk.load(tmp_path / "two"), {"config": {"a": 1}, "state": tree})


def test_leaves_that_orbax_stored_under_one_name_are_never_returned(path):
    save(path, {"a.b": np.ones(2), "a": {"b": np.zeros(2)}, "c": np.ones(1)})
    with pytest.raises(sk.CorruptError, match=r"two leaves under the one name a\.b"):
        sk.load(path)
    assert_same(sk.load(path, select="c"), {"c": np.ones(1)})


@pytest.mark.parametrize("naming", [{}, {"step_prefix": "ckpt", "step_format_fixed_length": 4}])
def test_a_checkpointer_continues_an_orbax_run_and_leaves_it_alone(tmp_path, naming):
    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(**naming)) as manager:
        for step in 1, 2, 3:
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(4, step)}))
    last = max(tmp_path.glob("*3"))
    last.rename(f"{last}.orbax-checkpoint-tmp-0")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    with pytest.raises(sk.NotFoundError, match=r"Pass one, such as .*2\.$"):
        sk.load(tmp_path)
    for unfinished in f"{last}.orbax-checkpoint-tmp-0", f"{last}.orbax-checkpoint-tmp-0/default":
        with pytest.raises(sk.NotFoundError, match="has not finished"):
            sk.load(unfinished)

    with sk.Checkpointer(tmp_path, keep=sk.Last(1), incremental=True) as ckpt:
        state, step = ckpt.restore_or({"w": np.full(4, 0)})
        assert_same((state, step), ({"w": np.full(4, 2)}, 2))
        for step in 3, 4:
            ckpt.save(step, {"w": np.full(4, step)})
        assert ckpt.steps() == [1, 2, 4]
        assert ckpt.restore_or(state)[1] == 4
        assert_same(ckpt.load(1, state), {"w": np.full(4, 1)})
    assert all(file.read_bytes() == content for file, content in before.items())


@pytest.fixture(scope="module", params=["ocdbt", "files", "raw zarr3"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax") / "ckpt"
    tree = {"n": 3, "s": "text", "w": weights((64, 64)), "zeros": np.zeros((64, 64), np.float32)}
    options = {"use_ocdbt": request.param == "ocdbt"}
    if request.param == "raw zarr3":
        options |= {"use_zarr3": True, "use_compression": False}
    save(folder, tree | {"w": jax.device_put(tree["w"], sharded(["x"], (2,)))}, **options)
    return folder, tree


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize("harm", ["delete", "halve", "empty", "point"])
def test_harm_to_any_file_is_named_or_harmless(saved, path, harm):
    folder, tree = saved
    shutil.copytree(folder, path)
    noticed = 0
    for file in [file for file in path.rglob("*") if file.is_file()]:
        content = file.read_bytes()
        file.unlink()
        if harm != "delete":
            file.write_bytes(
                {"halve": content[: len(content) // 2], "empty": b""}.get(harm, POINTER)
            )
        try:
            assert_same(sk.load(path), tree)
        except sk.CorruptError as error:
            noticed += 1
            assert str(file.relative_to(path)) in str(error)
            assert ("Git LFS" in str(error)) == (harm == "point")
            with pytest.raises(sk.CorruptError):
                sk.verify(path)
        file.write_bytes(content)
    assert noticed >= 5


def test_verify_says_that_there_are_no_checksums(saved):
    with pytest.warns(RuntimeWarning, match="no checksums") as caught:
        sk.verify(saved[0])
    assert caught[0].filename == __file__


def test_a_flipped_bit_in_ocdbts_own_structures_is_caught(path):
    save(path, {"w": np.arange(4)})
    for file in path / "manifest.ocdbt", *(path / "d").iterdir():
        for byte in range(0, file.stat().st_size, 7):
            flip(file, byte)
            with pytest.raises(sk.CorruptError, match=file.name):
                sk.load(path)
            flip(file, byte)


def test_untidiness_changes_nothing(saved, tmp_path):
    folder, tree = saved
    copy, blobs = tmp_path / "copy", tmp_path / "blobs"
    shutil.copytree(folder, copy)
    blobs.mkdir()
    for number, file in enumerate([file for file in copy.rglob("*") if file.is_file()]):
        if file.name.startswith(("_", ".zarray", "zarr.json")):
            text = json.dumps(json.loads(file.read_text()), indent=2)
            file.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
        file.symlink_to(file.rename(blobs / str(number)))
    for inner in [copy, *(inner for inner in copy.rglob("*") if inner.is_dir())]:
        (inner / ".DS_Store").write_bytes(b"\0")
        (inner / "README.md").write_text("notes")
        inner.chmod(0o555)
    with warnings.catch_warnings(action="error"):
        assert_same(sk.load(f"{copy}/"), tree)


def test_no_key_leads_outside(tmp_path):
    save(tmp_path / "ckpt", {"w": np.ones(2)}, use_ocdbt=False)
    shutil.copytree(tmp_path / "ckpt" / "w", tmp_path / "secret")
    metadata = tmp_path / "ckpt" / "_METADATA"
    text = metadata.read_text()
    for key in "../secret", str(tmp_path / "secret"):
        metadata.write_text(text.replace('"key": "w"', f'"key": "{key}"'))
        with pytest.raises(sk.CorruptError, match="outside"):
            sk.load(tmp_path / "ckpt")


def test_what_four_processes_wrote_loads_in_one_and_in_four(job, path):
    def write(rank, path):
        tree = {"split": spread(weights((16, 300)), ["x"]), "same": spread(weights((16, 300)))}
        save(path, tree)
        like = {
            name: abstract(x, jax.NamedSharding(x.sharding.mesh, jax.P()))
            for name, x in tree.items()
        }
        for loaded in sk.load(path, like, broadcast=True).values():
            assert_bits(loaded, weights((16, 300)))

    job.run(write, str(path))
    assert len(list(path.glob("ocdbt.process_*"))) == 4
    assert_same(sk.load(path), {"same": weights((16, 300)), "split": weights((16, 300))})


@pytest.mark.skipif(sys.platform != "linux", reason="counts the bytes read in /proc")
def test_a_crop_stops_reading_a_compressed_chunk_after_its_last_row(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    value = weights((4096, 1024))
    save(tmp_path / "a", {"w": value})
    for rows in (1, 64, 65, 200, 4095):
        like, before = {"w": np.empty((rows, 700), np.float32)}, bytes_read()
        loaded = sk.load(tmp_path / "a", like, resize=True)
        assert bytes_read() - before < 1.1 * value[:rows].nbytes + (1 << 20)
        assert_bits(loaded["w"], value[:rows, :700])
