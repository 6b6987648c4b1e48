"""Quantised weights that are wanted in wider floats, against their exact products in float64."""

import jax
import ml_dtypes
import numpy as np
import pytest

import shardkeep as sk
from shardkeep import LeafInfo, MapRule, WeightMap
from tests.support.computed import BF16, FP8, quantised, rounded, wide, write_model
from tests.support.oracle import abstract, assert_bits, assert_same, sharded, weights

WEIGHT, SCALE, EXACT = quantised((24, 40), (1, 40))
WIDE = rounded(EXACT, np.float32)
NORM = weights((40,), BF16)
ZEROS = np.zeros_like(WIDE)


def blocks_of(*block):
    return {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}


@pytest.fixture
def model(path):
    tensors = {"up.weight": WEIGHT, "up.weight_scale": SCALE, "norm.scale": NORM}
    return write_model(path, tensors)


@pytest.mark.parametrize("stored", [FP8, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz, np.int8])
@pytest.mark.parametrize("block", [(40, 72), (1, 72), (40, 1), (1, 8), (16, 16), (7, 50)])
def test_a_scale_for_the_tensor_each_row_or_each_block(path, stored, block):
    weight, scale, exact = quantised((40, 72), block, stored)
    groups = {"0": {"weights": {"block_structure": block}}}
    scheme = {"quant_method": "compressed-tensors", "config_groups": groups}
    write_model(path, {"q.weight": weight, "q.weight_scale": scale}, quantization_config=scheme)
    for dtype in BF16, np.float16, np.float32, np.float64:
        assert_same(sk.load(path, dtype=dtype), {"q.weight": rounded(exact, dtype)})
    part = np.s_[13:33, 17:55]
    assert_bits(sk.open(path, dtype=BF16)["q.weight"][part], rounded(exact, BF16)[part])


@pytest.mark.parametrize("stored", [FP8, ml_dtypes.float8_e5m2, np.int8])
@pytest.mark.parametrize("block", [(400, 700), (100, 300), (400, 50)])
def test_large_blocks_whose_products_are_looked_up(path, stored, block):
    weight, scale, exact = quantised((400, 700), block, stored)
    groups = {"0": {"weights": {"block_structure": block}}}
    scheme = {"quant_method": "compressed-tensors", "config_groups": groups}
    write_model(path, {"w": weight, "w_scale": scale}, quantization_config=scheme)
    part = np.s_[33:390, 77:655]
    for dtype in BF16, np.float16, np.float32:
        assert_bits(sk.load(path, dtype=dtype)["w"], rounded(exact, dtype))
        assert_bits(sk.open(path, dtype=dtype)["w"][part], rounded(exact, dtype)[part])


def test_only_a_product_that_occurs_can_overflow(path):
    weight = np.ones((100, 100), np.int8)
    sk.save(path, {"w": weight, "w_scale": np.float32([1000])})
    assert_bits(sk.load(path, dtype=np.float16)["w"], np.full(weight.shape, 1000, np.float16))
    weight[-1, -1] = 100
    sk.save(path, {"w": weight, "w_scale": np.float32([1000])}, overwrite=True)
    with pytest.raises(sk.MismatchError, match="float16"):
        sk.load(path, dtype=np.float16)


@pytest.mark.parametrize("limit", [None, 4 << 20])
def test_shards_may_cut_the_ragged_blocks_of_experts(path, limit):
    weight, scale, exact = quantised((2, 600, 1000), (1, 128, 128))
    write_model(path, {"w": weight, "w_scale_inv": scale}, **blocks_of(128, 128))
    like = {
        "w": jax.ShapeDtypeStruct(exact.shape, BF16, sharding=sharded((None, "x", "y"), (4, 2)))
    }
    assert_bits(sk.load(path, like, memory_limit=limit)["w"], rounded(exact, BF16))


@pytest.mark.parametrize(
    ("name", "shape", "block"),
    [
        ("w_scale_inv", (200, 300), (128, 128)),
        ("w_scale_inv", (64, 96), (32, 32)),
        ("w_scale", (256, 301), (128, 128)),
        ("w_scale", (30, 3), (6, 1)),
    ],
)
def test_without_a_config_the_shapes_give_the_block(path, name, shape, block):
    weight, scale, exact = quantised(shape, block)
    write_model(path, {"w": weight, name: scale})
    assert_bits(sk.load(path, dtype=np.float64)["w"], exact)


@pytest.mark.parametrize(
    ("tree", "name", "exact"),
    [
        ({"q.weight": WEIGHT, "q.weight_scale": SCALE[:, 0]}, "q.weight", EXACT),
        ({"kernel": WEIGHT.T, "kernel_scale": SCALE[:, 0]}, "kernel", EXACT.T),
        ({"k": {"qvalue": WEIGHT, "scale": [SCALE]}}, "k/qvalue", EXACT),
        ({"q.weight": WEIGHT, "q.scale": SCALE, "q.bias": SCALE}, "q.weight", EXACT),
        ({"q.weight": WEIGHT, "q.qscale_weight": SCALE}, "q.weight", EXACT),
        ({"w": WEIGHT.T[None], "w_scale": SCALE.T}, "w", EXACT.T[None]),
        ({"k": {"value": WEIGHT}, "k_scale": {"value": SCALE}}, "k/value", EXACT),
        ({"w": WEIGHT, "w_scale": 0.1}, "w", wide(WEIGHT) * 0.1),
        ({"w": WEIGHT, "w_scale": np.float32(3)}, "w", wide(WEIGHT) * 3),
        ({"w": WEIGHT, "w_scale": np.uint8([125])}, "w", wide(WEIGHT) / 4),
    ],
)
def test_each_layout_of_a_scale(path, tree, name, exact):
    sk.save(path, tree)
    assert_bits(sk.load(path, np.zeros_like(exact), at=name), exact)


def test_the_scales_of_stacked_layers_follow_the_only_axes_that_fit(path):
    weight, scale, exact = quantised((3, 8, 5), (1, 8, 1))
    sk.save(path, {"w": weight, "w_scale": scale[:, 0]})
    assert_bits(sk.load(path, dtype=np.float64)["w"], exact)


@pytest.mark.parametrize("shape", [(8, 8), (3, 8, 8)])
def test_a_square_weight_has_a_scale_for_each_row_only_in_a_model_of_pytorch(tmp_path, shape):
    weight, scale, exact = quantised(shape, (*[1] * (len(shape) - 1), 8))

    def load(name, **config):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        write_model(folder, {name: weight, f"{name}_scale": scale[..., 0]}, **config)
        return sk.load(folder, dtype=np.float64)[name]

    assert_bits(load("q.weight", model_type="llama"), exact)
    for name, config in ("q.weight", {}), ("q.weight", {"model_type": "gpt2"}), ("kernel", {}):
        with pytest.raises(sk.MismatchError, match="which axes"):
            load(name, **config)


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ({"kernel": WEIGHT.view(np.int8), "kernel_scale": SCALE}, "Keras divides"),
        ({"embeddings": WEIGHT.view(np.int8), "embeddings_scale": SCALE}, "Keras divides"),
        ({"qvalue": WEIGHT, "scale": [SCALE, SCALE]}, "several scales"),
        ({"qvalue": WEIGHT, "scale": [SCALE], "bias": [SCALE]}, "depends on k/bias/0"),
        ({"qvalue": WEIGHT, "scale": [SCALE], "sparsity_mask": WIDE > 0}, "sparsity_mask"),
    ],
)
def test_what_only_looks_like_a_product_is_refused(path, layer, words):
    sk.save(path, {"k": layer})
    name = next(iter(layer))
    with pytest.raises(sk.MismatchError, match=words):
        sk.load(path, ZEROS, at=f"k/{name}")


@pytest.mark.parametrize("model_type", ["gpt_oss", "other"])
def test_mxfp4(path, model_type):
    random = np.random.default_rng(0)
    packed = random.integers(0, 256, (2, 8, 3, 16), np.uint8)
    exponents = random.integers(110, 140, (2, 8, 3), np.uint8)
    halves = np.stack([packed & 15, packed >> 4], -1).reshape(2, 8, 3, 32)
    exact = wide(halves.view(ml_dtypes.float4_e2m1fn)) * 2 ** (wide(exponents)[..., None] - 127)
    exact = exact.reshape(2, 8, 96)
    # transformers has that model's experts transposed, once they are dequantised.
    exact = (exact.swapaxes(1, 2) if model_type == "gpt_oss" else exact).astype(BF16)
    stored = {"up_blocks": packed, "up_scales": exponents}
    write_model(path, stored, model_type=model_type)
    assert_same(sk.load(path, dtype=BF16), {"up": exact})
    for spec in (None, "x"), (None, None, "x"):
        assert_bits(sk.load(path, {"up": abstract(exact, sharded(spec))})["up"], exact)
    assert_bits(sk.open(path, dtype=BF16)["up"][1, 3:7, 5:8], exact[1, 3:7, 5:8])
    assert_same(sk.load(path, stored), stored)
    assert sk.describe(path, dtype=BF16).leaves == [LeafInfo("up", exact.shape, BF16, exact.nbytes)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"norm.scale": NORM.astype(np.float32), "up.weight": WIDE}),
        ({"select": "up.*"}, {"up.weight": WIDE}),
        ({"select": "up.weight", "rename": {"up.": ""}}, {"weight": WIDE}),
        (
            {"mapping": WeightMap([MapRule("up.weight", "k", "o i -> i o")], rest="drop")},
            {"k": WIDE.T},
        ),
    ],
)
def test_dtype_dequantises_in_every_view(model, tmp_path, options, expected):
    def by_name(tree):
        return dict(sorted(tree.items()))

    assert_same(by_name(sk.load(model, dtype=np.float32, **options)), expected)
    for to in "shardkeep", "orbax", "safetensors":
        sk.convert(model, tmp_path / to, to=to, dtype=np.float32, **options)
        assert_same(by_name(sk.load(tmp_path / to)), expected)


@pytest.mark.parametrize("dtype", [None, BF16, np.float32])
def test_describe_lists_what_a_load_gives(model, tmp_path, dtype):
    sk.save(tmp_path / "plain", {"w": WIDE, "count": np.arange(3)})
    for source in model, sk.Average([model, model]), tmp_path / "plain":
        loaded = sk.load(source, dtype=dtype)
        described = sk.describe(source, dtype=dtype)
        expected = {LeafInfo(name, x.shape, x.dtype, x.nbytes) for name, x in loaded.items()}
        assert set(described.leaves) == expected
        assert described.nbytes == sum(x.nbytes for x in loaded.values())


def test_the_scale_counts_as_used(model):
    assert_bits(sk.load(model, {"up.weight": ZEROS, "norm.scale": NORM})["up.weight"], WIDE)
    mapping = WeightMap([MapRule("up.weight", "k"), MapRule("norm.scale", "n")])
    assert_bits(sk.load(model, {"k": ZEROS, "n": NORM}, mapping=mapping)["k"], WIDE)


def test_like_decides_for_each_weight(path):
    pair = {"w": WEIGHT, "w_scale": SCALE}
    sk.save(path, {"kept": pair, "raw": pair, "wide": pair})
    expected = {"kept": pair, "raw": pair | {"w": WEIGHT.astype(np.float32)}, "wide": {"w": WIDE}}
    like = jax.tree.map(np.zeros_like, expected)
    assert_same(sk.load(path, like), expected)
    names = ["kept/w", "kept/w_scale", "raw/w", "raw/w_scale", "wide/w"]
    mapping = WeightMap([MapRule(name, name) for name in names])
    assert_same(sk.load(path, like, mapping=mapping), expected)


def test_an_objects_state_comes_back_as_it_was_saved(path):
    class Optimiser:
        def __init__(self, state):
            self.state = state

        def get_state(self):
            return self.state

        def set_state(self, state):
            self.state = state

    pair = {"w": WEIGHT, "w_scale": SCALE}
    sk.save(path, pair | {"optimiser": Optimiser(pair)})
    loaded = sk.load(path, {"w": ZEROS, "optimiser": Optimiser(None)})
    assert_bits(loaded["w"], WIDE)
    assert_same(loaded["optimiser"].state, pair)


def test_a_resume_dequantises_only_if_it_is_given_a_dtype(path):
    with sk.Checkpointer(path) as checkpointer:
        checkpointer.save(1, {"w": WEIGHT, "w_scale": SCALE})
        with pytest.raises(sk.MismatchError, match="w_scale"):
            checkpointer.restore_or({"w": ZEROS})
        state, _ = checkpointer.restore_or({"w": ZEROS}, dtype=np.float32)
    assert_bits(state["w"], WIDE)


def test_an_opened_weight_is_as_stored_until_it_is_widened(model):
    weight = sk.open(model)["up.weight"]
    assert_bits(np.asarray(weight), WEIGHT)
    assert_bits(np.asarray(weight, np.float32), WIDE)
    assert sorted(sk.open(model, dtype=BF16)) == ["norm.scale", "up.weight"]


def test_a_template_that_is_not_quantised_dequantises(model, tmp_path):
    template = write_model(tmp_path / "plain", {"up.weight": ZEROS, "norm.scale": NORM}, a=1)
    sk.convert(model, tmp_path / "out", template=template)
    assert_bits(sk.load(tmp_path / "out")["up.weight"], WIDE)


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        ({"q.weight_scale": SCALE, "q.weight_zero_point": SCALE}, {}, "weight_zero_point"),
        ({"q.weight_scale": SCALE, "q.weight_scale_2": SCALE}, {}, "several scales"),
        ({"q.SCB": SCALE}, {}, "not known to be a factor"),
        ({"q.weight_scale": SCALE}, {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"q.weight_scale": SCALE[:2]}, {}, "size of a block"),
        ({"q.weight_scale": SCALE[:3]}, blocks_of(16, 16), "size of a block"),
        ({"q.weight_scale": SCALE[:3, 0]}, {}, "which axes"),
    ],
)
def test_a_scheme_that_is_not_known_stays_refused(path, tmp_path, tensors, config, words):
    write_model(path, {"q.weight": WEIGHT} | tensors, **config)
    for call in [
        lambda: sk.load(path, dtype=BF16),
        lambda: sk.load(path, {"q.weight": ZEROS}, extra="ignore"),
        lambda: sk.load(sk.Average([path, path])),
        lambda: sk.describe(path, dtype=BF16),
        lambda: sk.open(path, dtype=BF16)["q.weight"][0],
        lambda: np.asarray(sk.open(path)["q.weight"], np.float32),
        lambda: sk.convert(path, tmp_path / "out", dtype=BF16),
    ]:
        with pytest.raises(sk.MismatchError, match=f"(?s)q.weight is a quantised.*{words}"):
            call()


def test_a_narrowing_without_scales_takes_an_unsafe_cast(path, tmp_path):
    tree = {"w": NORM, "q": WEIGHT, "i": np.arange(3)}
    sk.save(path, tree)
    for call in [
        lambda: sk.load(sk.Average([path, path]), dtype=FP8),
        lambda: sk.open(sk.Average([path, path]), dtype=FP8)["w"],
        lambda: sk.convert(path, tmp_path / "out", dtype=FP8),
        lambda: sk.convert(tree, tmp_path / "out", dtype="float8_e4m3fn"),
    ]:
        with pytest.raises(sk.MismatchError, match=r"(?s)w is bfloat16.*without a scale.*unsafe"):
            call()
    with pytest.raises(sk.MismatchError, match="unsafe"):
        sk.load(path, np.zeros(40, np.int8), at="w")
    assert_bits(sk.load(path, at="q", dtype=FP8), WEIGHT)
    narrowed = tree | {"w": NORM.astype(FP8)}
    assert_same(sk.load(sk.Average([path, path]), dtype=FP8, casting="unsafe"), narrowed)
    sk.convert(path, tmp_path / "out", dtype=FP8, casting="unsafe")
    assert_same(sk.load(tmp_path / "out"), narrowed)
