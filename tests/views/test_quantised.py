"""A quantised weight that cannot be dequantised is never widened without its scale."""

import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import shardkeep as sk
import shardkeep.orbax as ocp
from shardkeep import MapRule, WeightMap
from tests.support import scripts
from tests.support.oracle import assert_same, sharded

W = np.arange(-16, 16, dtype=np.float32).reshape(8, 4)
FP8, INT8 = W.astype(ml_dtypes.float8_e4m3fn), W.astype(np.int8)
SCALE = np.full((1, 1), 1 / 1024, np.float32)
WIDE = np.zeros_like(W)
UNKNOWN_SCHEME = '{"quantization_config": {"quant_method": "unknown"}}'
REFUSAL = r"up\.weight is a quantised float8_e4m3fn weight.*up\.weight_scale_inv"


@pytest.fixture
def model(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({"up.weight": FP8, "up.weight_scale_inv": SCALE, "norm.scale": W[0]}, file)
    (tmp_path / "config.json").write_text(UNKNOWN_SCHEME)
    return file


def dropping(*rules):
    return WeightMap(rules, rest="drop")


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": ml_dtypes.bfloat16},
        {"dtype": np.float32, "select": "up.weight", "casting": "unsafe"},
        {"dtype": np.float32, "at": "up.weight"},
        {"dtype": np.float32, "rename": {"weight_scale_inv": "other"}},
        {"dtype": np.float32, "mapping": dropping(MapRule("up.weight", "k", "o i -> i o"))},
    ],
    ids=["all", "select", "at", "rename", "mapping"],
)
def test_dtype_widens_it_in_no_view(model, tmp_path, options):
    with pytest.raises(sk.MismatchError, match=REFUSAL):
        sk.load(model, **options)
    for to in "shardkeep", "orbax", "safetensors":
        with pytest.raises(sk.MismatchError, match=REFUSAL):
            sk.convert(model, tmp_path / "out", to=to, **options)
        assert not (tmp_path / "out").exists()


def test_like_does_not_widen_it_while_the_scale_is_left_out(model):
    on_devices = jax.ShapeDtypeStruct(W.shape, np.float32, sharding=sharded(["x"]))
    for leaf in WIDE, on_devices:
        with pytest.raises(sk.MismatchError, match=REFUSAL):
            sk.load(model, {"up.weight": leaf, "norm.scale": W[0]}, extra="ignore")
    with pytest.raises(sk.MismatchError, match=REFUSAL):
        sk.load(model, {"k": WIDE}, mapping=dropping(MapRule("up.weight", "k")))


def test_it_loads_as_it_is_stored_or_together_with_its_scale(model):
    assert_same(sk.load(model, select="up.weight"), {"up.weight": FP8})
    assert_same(
        sk.load(model, select="norm.*", dtype=np.float64), {"norm.scale": W[0].astype("f8")}
    )
    mapping = dropping(MapRule("up.weight", "k", "o i -> i o"), MapRule("up.weight_scale_inv", "s"))
    assert_same(
        sk.load(model, {"k": WIDE.T, "s": SCALE * 0}, mapping=mapping), {"k": W.T, "s": SCALE}
    )


def test_every_layer_of_a_stack_needs_its_scale(path):
    sk.save(path, {"0": {"w": INT8, "w_scale": SCALE}, "1": {"w": INT8, "w_scale": SCALE * 2}})
    like = {"w": np.stack([WIDE, WIDE]), "s": SCALE}
    with pytest.raises(sk.MismatchError, match="1/w_scale"):
        sk.load(path, like, mapping=dropping(MapRule("{l}/w", "w"), MapRule("0/w_scale", "s")))
    like["s"] = np.stack([SCALE, SCALE])
    loaded = sk.load(
        path, like, mapping=dropping(MapRule("{l}/w", "w"), MapRule("{l}/w_scale", "s"))
    )
    assert_same(loaded["w"] * loaded["s"], np.stack([W / 1024, W / 512]))


def test_a_mapping_does_not_advise_dropping_a_scale(model):
    mapping = WeightMap([MapRule("up.weight", "k"), MapRule("norm.scale", "n")])
    with pytest.raises(sk.MismatchError, match=r"these scales.*\n +up\.weight_scale_inv") as caught:
        sk.load(model, mapping=mapping)
    assert "drop" not in str(caught.value).partition("does not fit")[2]


@pytest.mark.parametrize("weight", [WIDE, FP8], ids=["wide", "as stored"])
def test_a_like_that_lacks_a_scale_is_not_advised_to_ignore_it(model, weight):
    with pytest.raises(sk.MismatchError, match=r"a scale, not in `like` up\.weight_sc") as caught:
        sk.load(model, {"up.weight": weight})
    assert "ignore" not in str(caught.value).partition("does not fit")[2]


def test_an_opened_array_is_not_widened(model):
    weight = sk.open(model)["up.weight"]
    assert_same(np.asarray(weight), FP8)
    with pytest.raises(sk.MismatchError, match=REFUSAL):
        np.asarray(weight, np.float32)


@pytest.mark.processes
def test_the_command_does_not_widen_it(model, tmp_path):
    words = ["convert", model, tmp_path / "out.safetensors", "--dtype", "bfloat16"]
    command = [sys.executable, "-m", "shardkeep", *words]
    done = subprocess.run(command, capture_output=True, text=True, env=scripts.ENVIRONMENT)
    assert (done.returncode, "up.weight_scale_inv" in done.stderr) == (6, True)


def test_the_drop_in_does_not_widen_it_in_a_partial_restore(path):
    checkpointer = ocp.PyTreeCheckpointer()
    checkpointer.save(path, {"kernel": INT8, "kernel_scale": SCALE})

    def restore(item):
        arguments = {name: ocp.RestoreArgs(np.ndarray, np.float32) for name in item}
        args = ocp.args.PyTreeRestore(item, restore_args=arguments, partial_restore=True)
        return checkpointer.restore(path, args)

    with pytest.raises(sk.MismatchError, match="kernel_scale"):
        restore({"kernel": WIDE})
    both = {"kernel": W, "kernel_scale": SCALE}
    assert_same(restore(both), both)


@pytest.mark.parametrize(
    ("tree", "weight"),
    [
        ({"q.weight": INT8, "q.weight_scale": SCALE}, "q.weight"),
        ({"q.weight": FP8, "q.scale": SCALE}, "q.weight"),
        ({"q.weight": INT8, "q.SCB": W[0]}, "q.weight"),
        ({"up_blocks": INT8.view("u1"), "up_scales": INT8.view("u1")}, "up_blocks"),
        ({"w": INT8.astype(ml_dtypes.int4), "w_scale": SCALE}, "w"),
        ({"k": {"qvalue": INT8, "scale": [SCALE]}}, "k/qvalue"),
        ({"kernel": {"value": INT8}, "kernel_scale": {"value": SCALE}}, "kernel/value"),
        ({"w": INT8, "w_scale": 0.1}, "w"),
    ],
)
def test_each_librarys_name_for_a_scale_is_known(path, tree, weight):
    sk.save(path, tree)
    (path / "config.json").write_text(UNKNOWN_SCHEME)
    with pytest.raises(sk.MismatchError, match=f"{weight} is a quantised"):
        sk.load(path, WIDE, at=weight)


@pytest.mark.parametrize("scale", [0.0, np.float32(0)])
def test_a_scale_that_is_a_python_number_counts_when_it_is_loaded(path, scale):
    sk.save(path, {"w": INT8, "w_scale": 0.1})
    assert_same(sk.load(path, {"w": WIDE, "w_scale": scale})["w"], W)


def test_a_weight_is_not_written_without_its_scale(model, tmp_path):
    only_weight = WeightMap([MapRule("up.weight", "kernel", "o i -> i o")], rest="drop")
    for options in {"select": "*.weight"}, {"mapping": only_weight}:
        with pytest.raises(sk.MismatchError, match=r"without its scale, up\.weight_scale_inv"):
            sk.convert(model, tmp_path / "out", **options)
    sk.convert(model, tmp_path / "both", select="up.*")
    sk.convert(model, tmp_path / "neither", select="norm.*")
    sk.convert(model, tmp_path / "out", select="*.weight", casting="unsafe")
    assert_same(sk.load(tmp_path / "out"), {"up.weight": FP8})


def test_a_number_that_equals_a_scale_does_not_stand_for_it(path):
    sk.save(path, {"w": INT8, "w_scale": 0.5, "lr": 0.5})
    for number in "lr", "w_scale":
        with pytest.raises(sk.MismatchError, match="Another stored number equals that scale"):
            sk.load(path, {"w": WIDE, number: 0.0}, extra="ignore")
    with pytest.raises(sk.MismatchError, match="written without its scale"):
        sk.convert(path, path.with_name("out"), select=["w", "lr"])
    assert_same(sk.load(path, {"w": WIDE, "w_scale": 0.0, "lr": 0.0})["w"], W)
    assert_same(sk.load(path, {"w": WIDE}, extra="ignore")["w"], W * 0.5)


@pytest.mark.parametrize(
    ("tree", "name"),
    [
        ({"kernel": W.astype(ml_dtypes.bfloat16), "scale": W[0]}, "kernel"),
        ({"kernel": FP8, "norm": {"scale": W[0]}}, "kernel"),
        ({"mask": INT8, "scale": W[0]}, "mask"),
        ({"q.weight": FP8, "k.weight_scale": SCALE}, "q.weight"),
    ],
)
def test_a_leaf_without_a_scale_of_its_own_is_widened(path, tree, name):
    sk.save(path, tree)
    assert_same(sk.load(path, {name: WIDE}, extra="ignore"), {name: W})
