"""`sk.convert`, with the safetensors library and Orbax as the readers of what it writes."""

import json
import math
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import shardkeep as sk
from tests.support import scripts
from tests.support.oracle import (
    DTYPES,
    assert_bits,
    assert_same,
    flip,
    largest_pack,
    noise,
    sharded,
    weights,
)
from tests.support.paths import DATA

pytestmark = pytest.mark.engine


TARGETS = ["shardkeep", "orbax", "safetensors"]
SAFETENSORS_DTYPES = {
    **{
        f"{kind}int{bits}": f"{kind.upper() or 'I'}{bits}"
        for kind in ("", "u")
        for bits in (8, 16, 32, 64)
    },
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def tensors_in(folder):
    """What the safetensors library finds in the files of a folder, held against its index."""
    files = {file.name: safetensors.numpy.load_file(file) for file in folder.glob("*.safetensors")}
    found = {name: tensor for tensors in files.values() for name, tensor in tensors.items()}
    if list(files) != ["model.safetensors"]:
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert index["weight_map"] == {name: file for file in files for name in files[file]}
        assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in found.values())
    return found


def assert_tensors(got, want):
    assert_same(dict(sorted(got.items())), dict(sorted(want.items())))


def restore(folder, *like):
    import orbax.checkpoint as ocp

    return ocp.StandardCheckpointer().restore(folder, *like)


def test_a_copy_in_our_own_format_keeps_everything(path, out):
    import jax

    tree = {
        "w": jax.device_put(weights((16, 8)), sharded(("x", "y"), (4, 2))),
        "all": [noise((3, 5), dtype) for dtype in DTYPES],
        (1, "k"): (None, {}, 2**100, 1j, b"\0" * 5000, "é" * 5000, np.float16(1), np.zeros((0, 3))),
        "key": jax.random.key(3),
        "f": math.sin,
    }
    with sk.Checkpointer(path) as run:
        run.save(7, tree, metrics={"loss": 0.5})
    report = sk.convert(path / "7", out / "7")
    assert_same(sk.load(out / "7"), sk.load(path / "7"))
    assert sk.describe(out / "7") == sk.describe(path / "7")
    assert report.nbytes == sk.describe(path / "7").nbytes
    assert report.stored_bytes == sum(file.stat().st_size for file in (out / "7").iterdir())
    key = sk.load(out / "7", select="key", sharding=sharded())["key"]
    assert key.dtype == tree["key"].dtype
    assert sk.Checkpointer(out).metrics(7) == {"loss": 0.5}


def test_the_values_of_each_process_survive(out):
    golden = DATA / "golden/v1/0"
    sk.convert(golden, out)
    assert_same(sk.load(out), sk.load(golden))
    assert b'"per_process":2' in (out / "root.shardkeep").read_bytes()
    with pytest.raises(sk.UnsupportedError, match="a value for each process"):
        sk.convert(golden, out / "orbax", to="orbax", select="own/*")


@pytest.mark.parametrize("to", TARGETS)
def test_select_rename_and_dtype_apply_as_in_load(path, out, to):
    w, steps = weights((6, 5)), np.arange(3)
    sk.save(path, {"params": {"w": w, "steps": steps}, "opt": {"mu": w, "note": b"unfit"}})
    sk.convert(path, out, to=to, select="params/*", rename={"^params/": "m."}, dtype="float16")
    read = {"shardkeep": sk.load, "orbax": restore, "safetensors": tensors_in}[to]
    assert_tensors(read(out), {"m.w": w.astype(np.float16), "m.steps": steps})


@pytest.mark.parametrize("to", TARGETS)
def test_a_failure_midway_leaves_nothing(path, out, to):
    sk.save(path, {"a": weights((1 << 19,)), "b": np.float32([1, -1e6])}, compression="none")
    with pytest.raises(sk.MismatchError, match="cannot cast b"):
        sk.convert(path, out, to=to, dtype=np.float16, memory_limit=1)
    assert not out.exists()
    sk.convert(path, out, to=to, dtype=np.float16, casting="unsafe")
    assert_bits(sk.load(out)["b"], np.float16([1, -np.inf]))
    shutil.rmtree(out)
    flip(largest_pack(path), 1 << 20)
    with pytest.raises(sk.CorruptError, match="fails its checksum"):
        sk.convert(path, out, to=to, memory_limit=1)
    assert not out.exists()


@pytest.mark.parametrize("to", TARGETS)
def test_arrays_larger_than_the_limit_are_cut_and_joined_again(path, out, to):
    import jax

    shapes = {"long": (700_001,), "wide": (2, 3, 290_001), "square": (1031, 701)}
    tree = {name: noise(shape, np.uint32) for name, shape in shapes.items()}
    tree["columns"] = noise((700, 1024), np.uint32)
    sk.save(path, tree | {"columns": jax.device_put(tree["columns"], sharded((None, "x")))})
    sk.convert(path, out, to=to, memory_limit=4 << 20)
    read = {"shardkeep": sk.load, "orbax": restore, "safetensors": tensors_in}[to]
    assert_tensors(read(out), tree)


@pytest.mark.processes
def test_memory_stays_within_the_limit(path, out):
    sk.save(path, {"w": np.broadcast_to(noise((4096,)), (12_000, 4096))}, compression="none")
    measure = """
        from tests.support.scripts import growth

        convert = sk.convert
        options = {"memory_limit": 48 << 20, "compression": "none"}
        for to in sys.argv[3:]:
            print(growth(lambda: convert(sys.argv[1], f"{sys.argv[2]}/{to}", to=to, **options)))
    """
    peaks = [int(line) for line in scripts.run(measure, path, out, *TARGETS)[0].split()]
    assert len(peaks) == len(TARGETS)
    assert max(peaks) < 48


def test_safetensors_gets_every_dtype_that_it_has_and_names_the_others(path, tmp_path):
    tree = {dtype.name: noise((3, 5), dtype) for dtype in DTYPES}
    sk.save(path, tree)
    file = tmp_path / "new/all.safetensors"
    report = sk.convert(path, file, to="safetensors", select=list(SAFETENSORS_DTYPES))
    assert (report.stored_bytes, list(file.parent.iterdir())) == (file.stat().st_size, [file])
    found = dict(safetensors.deserialize(file.read_bytes()))
    for name, spelling in SAFETENSORS_DTYPES.items():
        assert found.pop(name) == {"dtype": spelling, "shape": [3, 5], "data": tree[name].tobytes()}
    assert not found
    for name in tree.keys() - SAFETENSORS_DTYPES.keys():
        with pytest.raises(sk.UnsupportedError, match=f"{name}: the dtype {name}"):
            sk.convert(path, tmp_path / "x.safetensors", to="safetensors", select=name)


def test_safetensors_gets_numbers_as_tensors_and_metadata_as_strings(path, out):
    tree = {"step": 3, "lr": [0.5, None], "on": True, "none": np.ones((0, 2)), "empty": {}}
    sk.save(path, tree, metadata={"format": "pt", "sizes": {"d": [1, 2**70]}, "best": math.inf})
    sk.convert(path, out, to="safetensors")
    want = {"step": 3, "lr/0": 0.5, "on": True, "none": tree["none"]}
    assert_tensors(tensors_in(out), {name: np.asarray(leaf) for name, leaf in want.items()})
    with safetensors.safe_open(out / "model.safetensors", "np") as file:
        assert file.metadata() == {
            "format": "pt",
            "sizes": f'{{"d": [1, {2**70}]}}',
            "best": "Infinity",
        }


@pytest.mark.parametrize("metrics", [None, {"loss": 0.5}])
def test_every_exported_file_names_a_format_for_transformers(path, out, metrics):
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"a": np.ones(4), "b": np.ones(4)}, metrics)
    sk.convert(path / "1", out, to="safetensors", max_shard_size=32)
    files = list(out.glob("*.safetensors"))
    assert len(files) == 2
    for file in files:
        with safetensors.safe_open(file, "np") as opened:
            assert opened.metadata()["format"] == "pt"


def test_the_format_follows_the_targets_suffix_unless_it_is_given(path, tmp_path):
    sk.save(path, {"w": np.ones(4)})
    sk.convert(path, tmp_path / "a.safetensors")
    assert list(safetensors.numpy.load_file(tmp_path / "a.safetensors")) == ["w"]
    sk.convert(path, tmp_path / "b.safetensors", to="shardkeep")
    sk.convert(path, tmp_path / "c")
    assert [sk.describe(tmp_path / n).format for n in ("b.safetensors", "c")] == ["shardkeep"] * 2


@pytest.mark.parametrize(
    ("to", "leaves"),
    [
        ("safetensors", {"text": "a", "long": "a" * 5000, "__metadata__": 1, "a/b": 1}),
        ("orbax", {"a.b": 1, "none": np.ones(0), "tiny": np.ones(1, ml_dtypes.uint2), "x/y": "a"}),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(path, out, to, leaves):
    leaves = leaves | {"raw": b"a", "big": 2**100, "complex": 1j, "function": math.sin}
    sk.save(path, {"fit": 1, "a": {"b": 2}, **leaves}, metadata={"fine": 1, "blob": [b"a"]})
    with pytest.raises(sk.UnsupportedError) as refusal:
        sk.convert(path, out, to=to)
    named = [
        line.split(":")[0].strip() for line in str(refusal.value).splitlines()[1:] if ":" in line
    ]
    assert sorted(named) == sorted([*leaves, "metadata/blob/0"])
    assert not out.exists()
    sk.convert(path, out, to=to, select="fit", metadata={"a": "b"})
    assert sk.describe(out).metadata.items() - {("format", "pt")} == {("a", "b")}


@pytest.mark.parametrize(
    ("tree", "why"),
    [
        ({"d": {1: {"a": 1}, "1": {"b": 1}}}, "d: two keys that are the same as text"),
        ({1.5: 1}, "1.5: a key that is no string"),
        ({"../up": 1}, "../up: a name that it would take for a path"),
        ({"s": "\ud800"}, "s: a string that is not Unicode"),
        (np.ones(2), "a tree without keys"),
    ],
)
def test_keys_that_orbax_would_misread_are_refused(path, out, tree, why):
    sk.save(path, tree)
    with pytest.raises(sk.UnsupportedError, match=why):
        sk.convert(path, out, to="orbax")


def test_a_safetensors_folder_is_sharded_and_replaced_beside_the_models_other_files(path, out):
    sizes = {"a": 600, "b": 400, "c": 5000, "d": 1, "e": 999}
    out.mkdir()
    (out / "config.json").write_text("{}")
    for seed, (size, count) in enumerate([(1000, 3), (1000, 3), (None, 1), (6000, 2), (1000, 3)]):
        tree = {name: noise((n,), np.uint8, seed) for name, n in sizes.items()}
        sk.save(path, tree, overwrite=True)
        if seed:
            with pytest.raises(sk.AlreadyExistsError, match="overwrite=True"):
                sk.convert(path, out, to="safetensors")
        sk.convert(path, out, to="safetensors", max_shard_size=size, overwrite=bool(seed))
        assert_tensors(tensors_in(out), tree)
        assert len(list(out.iterdir())) == 1 + count + (count > 1)
    assert (out / "model-00002-of-00003.safetensors").stat().st_size < 5000 + 150  # c alone
    assert (out / "config.json").read_text() == "{}"


@pytest.mark.parametrize("name", ["ckpt", "model.safetensors", "hub"])
def test_a_checkpoint_converts_onto_itself(tmp_path, path, name):
    tree, target = {"a": weights((300,)), "b": weights((200,))}, tmp_path / name
    options = {} if name == "ckpt" else {"to": "safetensors"}
    options |= {"max_shard_size": 100} if name == "hub" else {}
    sk.save(path, tree)
    sk.convert(path, target, overwrite=True, **options)
    sk.convert(target, target, overwrite=True, dtype=np.float16, **options)
    assert_tensors(sk.load(target), {name: x.astype(np.float16) for name, x in tree.items()})


def test_what_is_at_the_target_is_never_harmed(path, out):
    sk.save(path, {"a": np.ones(9), "b": np.ones(9)})
    sk.convert(path, out / "orbax", to="orbax")
    sk.convert(path, out / "one.safetensors", to="safetensors")
    sk.convert(path, out / "stray", to="safetensors", max_shard_size=1)
    (out / "stray/model.safetensors.index.json").unlink()
    before = {file: file.read_bytes() for file in path.parent.rglob("*") if file.is_file()}
    for target, to, overwrite, why in [
        (path, "shardkeep", False, "already a checkpoint"),
        (path, "safetensors", True, "another format"),
        (path, "orbax", True, "not empty"),
        (out / "orbax", "orbax", False, "already a checkpoint"),
        (out / "orbax", "safetensors", True, "another format"),
        (out / "one.safetensors", "safetensors", False, "exists"),
        (out / "one.safetensors", "orbax", True, "is a file"),
        (out / "stray", "safetensors", True, "no index lists"),
    ]:
        with pytest.raises(sk.AlreadyExistsError, match=why):
            sk.convert(path, target, to=to, overwrite=overwrite)
    assert {file: file.read_bytes() for file in path.parent.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"to": "zarr"}, "to must be one of"),
        ({"select": "typo"}, "matches no leaf"),
        ({"dtype": "int8"}, "floating-point"),
        ({"max_shard_size": 0, "to": "safetensors"}, "max_shard_size"),
        ({"max_shard_size": 10, "to": "shardkeep"}, "only to safetensors"),
        ({"max_shard_size": 10, "to": "safetensors"}, "Name a folder"),
    ],
)
def test_bad_arguments_say_what_is_wrong(path, tmp_path, options, why):
    sk.save(path, {"a": np.ones(9), "b": np.ones(9)})
    with pytest.raises(sk.MismatchError, match=why):
        sk.convert(path, tmp_path / "x.safetensors", **options)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.parametrize("compression", ["auto", "none"])
def test_orbax_opens_the_output_through_both_its_apis(path, out, compression):
    import jax
    import orbax.checkpoint as ocp
    from orbax.checkpoint.experimental import v1

    host = {
        "layers": [{"w": weights((16, 8), ml_dtypes.bfloat16)}, None, {}, [], ()],
        "odd names": {"a/b": np.ones(2), "it's \\": np.arange(3), "é\n": np.array(True)},
        "plain": {"on": True, "rate": 0.5, "step": 3, "text": "é", "long": "é" * 5000},
    }
    key = jax.random.split(jax.random.key(1, impl="rbg"), 3)
    sk.save(path, host | {"key": key}, metadata={"note": [1, "a"]})
    sk.convert(path, out, to="orbax", compression=compression)
    for got in (ocp.PyTreeCheckpointer().restore(out), restore(out), v1.load(out)):
        assert (got.pop("key") == key).all()
        jax.tree.map(assert_same, got, host)
    assert ocp.PyTreeCheckpointer().metadata(out).custom_metadata == {"note": [1, "a"]}
    assert sk.describe(out).metadata == {"note": [1, "a"]}

    like = host | {"key": key}
    like["layers"] = [
        {"w": jax.ShapeDtypeStruct((16, 8), "bfloat16", sharding=sharded(("x",)))},
        None,
        {},
        [],
        (),
    ]
    arguments = ocp.args.PyTreeRestore(like, ocp.checkpoint_utils.construct_restore_args(like))
    for got in (ocp.PyTreeCheckpointer().restore(out, arguments), v1.load(out, like)):
        assert got["layers"][0]["w"].sharding == sharded(("x",))
        assert_bits(got["layers"][0]["w"], host["layers"][0]["w"])
    back = sk.load(out)
    assert_bits(back.pop("key"), jax.random.key_data(key))
    assert_same(back, host)


def test_orbax_reads_every_dtype_that_is_not_refused(path, out):
    tree = {dtype.name: noise((3, 5), dtype) for dtype in DTYPES}
    sk.save(path, tree)
    for name in list(tree):
        try:
            sk.convert(path, out / name, to="orbax", select=name)
        except sk.UnsupportedError as refusal:
            assert f"{name}: the dtype {name}" in str(refusal)
            del tree[name]
    assert tree.keys() >= SAFETENSORS_DTYPES.keys() | {"int4", "complex128"}
    sk.convert(path, out / "all", to="orbax", select=list(tree))
    assert_tensors(restore(out / "all"), tree)


def test_orbax_restores_a_train_state_onto_its_own_types(path, out):
    import jax
    import optax
    import orbax.checkpoint as ocp

    params = {"layers": {0: jax.numpy.ones((4, 2)), 1: jax.numpy.arange(3.0)}}
    state = (params, optax.adamw(0.1).init(params))
    sk.save(path, state)
    sk.convert(path, out, to="orbax")
    jax.tree.map(assert_bits, restore(out, state), state)
    sk.convert(path, out.parent / "run/5/default", to="orbax")
    with ocp.CheckpointManager(out.parent / "run") as manager:
        got = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(state))
    jax.tree.map(assert_bits, got, state)


def test_metrics_go_through_orbax_and_into_safetensors(path, out):
    with sk.Checkpointer(path) as run:
        run.save(1, {"w": np.ones(2)}, metrics={"loss": math.inf})
    sk.convert(path / "1", out / "orbax", to="orbax")
    sk.convert(out / "orbax", out / "w.safetensors", to="safetensors")
    with safetensors.safe_open(out / "w.safetensors", "np") as file:
        assert json.loads(file.metadata()["metrics"]) == {"loss": math.inf}


def test_a_bucket_can_be_at_either_end(path, out, s3):
    tree = {"a": noise((2_500_000,), np.uint32), "b": np.arange(3)}
    sk.save(path, tree)
    options, source = {"storage_options": s3.options}, path
    for name, more in [
        ("ours", {}),
        ("orbax", {"to": "orbax"}),
        ("one.safetensors", {"to": "safetensors"}),
        ("hub", {"to": "safetensors", "max_shard_size": 100}),
        ("hub", {"to": "safetensors", "max_shard_size": 100, "overwrite": True}),
    ]:
        sk.convert(source, s3 / name, **options, **more)
        source = s3 / name
    assert_tensors(tensors_in(s3.download("hub", out / "hub")), tree)
    assert_tensors(restore(s3.download("orbax", out / "orbax")), tree)
    assert (len(s3.names("hub")), s3.unfinished_uploads()) == (3, [])
    assert not [name for name in s3.names() if "unfinished" in name or "pending" in name]


def test_other_formats_convert_to_each_other(tmp_path):
    import jax
    import orbax.checkpoint as ocp
    from flax import serialization

    tree = {"a": weights((64, 24)), "b": np.arange(5, dtype=np.int32)}
    on_mesh = tree | {"a": jax.device_put(tree["a"], sharded(("x", "y"), (4, 2)))}
    ocp.PyTreeCheckpointer().save(tmp_path / "orbax", on_mesh)
    safetensors.numpy.save_file(tree, tmp_path / "one.safetensors")
    (tmp_path / "flax.msgpack").write_bytes(serialization.msgpack_serialize(tree))
    for source in list(tmp_path.iterdir()):
        for to, read in zip(TARGETS, [sk.load, restore, tensors_in], strict=True):
            sk.convert(source, tmp_path / f"{source.stem}-to-{to}", to=to)
            assert_tensors(read(tmp_path / f"{source.stem}-to-{to}"), tree)


def test_a_tree_that_fits_the_source_fits_its_conversions(path, tmp_path):
    tree = {"layers": {0: weights((2, 3)), 1: weights((4,))}, "pair": (np.arange(3), np.arange(2))}
    sk.save(path, tree)
    for to in ("orbax", "safetensors"):
        other, back, copy = (tmp_path / f"{to}{number}" for number in range(3))
        sk.convert(path, other, to=to)
        sk.convert(other, back)
        sk.convert(back, copy, metadata={})
        for folder in (other, back, copy):
            assert_same(sk.load(folder, tree), tree)
    sk.convert(path, tmp_path / "renamed", select="layers/*", rename={"layers": "blocks"})
    blocks = {"blocks": tree["layers"]}
    assert_same(sk.load(tmp_path / "renamed", blocks), blocks)
    sk.convert(path, tmp_path / "exact", select="layers/0")
    with pytest.raises(sk.MismatchError, match="layers/0"):
        sk.load(tmp_path / "exact", {"layers": {"0": tree["layers"][0]}})


def test_a_run_resumes_from_a_converted_orbax_step(path, out):
    import orbax.checkpoint as ocp

    state = {"w": weights((4, 3))}
    with ocp.CheckpointManager(path) as manager:
        manager.save(7, args=ocp.args.StandardSave(state))
    sk.convert(path / "7", out / "7")
    assert_same(sk.load(out / "7"), {"default": state})
    with sk.Checkpointer(out) as run:
        restored, last = run.restore_or({"w": np.zeros_like(state["w"])})
    assert last == 7
    assert_same(restored, state)
