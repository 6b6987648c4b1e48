"""`Merged`, against NumPy in float64. `tests/pytorch/check_computed.py` compares it with PEFT."""

import json

import numpy as np
import pytest

import shardkeep as sk
from shardkeep import MapRule, WeightMap
from tests.support.computed import (
    BF16,
    assert_within_ulp,
    lora,
    quantised,
    wide,
    write_adapter,
    write_model,
)
from tests.support.oracle import abstract, assert_bits, sharded, weights

W = weights((24, 40), BF16)
Q, UPDATE = lora("model.0.q", 24, 40)
BASE = {"model.0.q.weight": W, "model.0.q.bias": W[:, 0].copy(), "model.norm.weight": W[0]}


@pytest.fixture
def merged(tmp_path):
    def make(tensors=Q, base=BASE, model=(), **config):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        write_model(folder / "base", base, **dict(model))
        return sk.Merged(folder / "base", write_adapter(folder / "lora", tensors, **config))

    return make


@pytest.mark.parametrize(
    ("config", "factor"),
    [
        ({}, 1.5),
        ({"use_rslora": True}, 3),
        ({"r": 9, "rank_pattern": {"k": 2, "q": 4}}, 1.5),
        ({"alpha_pattern": {r"0\.(q|v)": 10, "q": 1}}, 2.5),
        ({"alpha_pattern": {"^q": 1, "del.0.q": 1, "model.0": 1}}, 1.5),
        ({"alpha_pattern": {"^model.0.q": 2}, "use_rslora": True}, 1),
        ({"use_dora": False, "loftq_config": {}, "init_lora_weights": "gaussian"}, 1.5),
    ],
)
def test_the_config_gives_the_factor(merged, config, factor):
    loaded = sk.load(merged(**config))
    assert loaded.keys() == BASE.keys()
    assert_within_ulp(loaded["model.0.q.weight"], wide(W) + factor * UPDATE, BF16)
    assert_bits(loaded["model.norm.weight"], W[0])


@pytest.mark.parametrize("shape", [(1, 1), (7, 19), (9, 140_001), (1031, 701)])
def test_any_shape_and_any_part_of_it(merged, shape):
    weight = weights(shape)
    tensors, update = lora("q", *shape, rank=3)
    source = merged(tensors, {"q.weight": weight}, r=3)
    exact = weight + 2 * update
    assert_within_ulp(sk.load(source, memory_limit=4 << 20)["q.weight"], exact, np.float32)
    part = np.s_[shape[0] // 3 :, shape[1] // 3 : shape[1] // 2 + 1]
    assert_within_ulp(sk.open(source)["q.weight"][part], exact[part], np.float32)


def test_it_comes_before_a_mapping_onto_a_mesh(merged):
    base = {f"model.{layer}.q.weight": weights((24, 40), BF16, layer) for layer in range(3)}
    exact = wide(list(base.values()))
    exact[0] += 1.5 * UPDATE
    rule = MapRule("model.{l}.q.weight", "q", "l (h d) e -> l e h d", sizes={"h": 4})
    exact = exact.reshape(3, 4, 6, 40).transpose(0, 3, 1, 2)
    like = {"q": abstract(exact.astype(np.float32), sharded((None, "x", "y"), (4, 2)))}
    loaded = sk.load(merged(base=base), like, mapping=WeightMap([rule]))
    assert_within_ulp(loaded["q"], exact, np.float32)


@pytest.mark.parametrize(
    ("model", "stated", "inputs"),
    [("gpt2", True, 24), ("gpt2", False, 24), ("other", True, 24), ("other", False, 40)],
)
def test_a_conv1d_in_a_file_without_the_models_prefix(merged, model, stated, inputs):
    weight = weights((inputs, 24))
    tensors, update = lora("transformer.h.0.attn.c_proj", 24, inputs)
    base = {"h.0.attn.c_proj.weight": weight}
    loaded = sk.load(merged(tensors, base, {"model_type": model}, fan_in_fan_out=stated))
    assert_within_ulp(loaded["h.0.attn.c_proj.weight"], weight + 1.5 * update.T, np.float32)


def test_a_square_weight_is_refused_if_other_shapes_contradict_the_config(merged):
    tensors = Q | lora("model.0.o", 24, 24)[0]
    base = BASE | {"model.0.o.weight": weights((24, 24))}
    with pytest.raises(sk.MismatchError, match=r"model.0.o is square.*fan_in_fan_out"):
        sk.load(merged(tensors, base, fan_in_fan_out=True))


def test_whole_tensors_replace_or_join_and_biases_and_embeddings_are_updated(merged):
    table = weights((40, 24), seed=1)
    a, b = Q.values()
    bias, norm, score = weights((24,)), weights((40,), seed=2), weights((2, 40))
    tensors = Q | {"model.0.q.lora_B.bias": bias, "model.norm.weight": norm, "score.weight": score}
    tensors |= {"model.embed.lora_embedding_A": a, "model.embed.lora_embedding_B": b}
    loaded = sk.load(merged(tensors, BASE | {"model.embed.weight": table}, lora_bias=True))
    assert_bits(loaded["model.norm.weight"], norm.astype(BF16))
    assert_bits(loaded["score.weight"], score)
    assert_within_ulp(loaded["model.0.q.bias"], wide(W[:, 0]) + 1.5 * wide(bias), BF16)
    assert_within_ulp(loaded["model.embed.weight"], table + 1.5 * UPDATE.T, np.float32)


def test_an_update_of_a_tied_head_unties_it(merged, tmp_path):
    tensors, update = lora("lm_head", 24, 40)
    source = merged(tensors, {"model.embed_tokens.weight": W}, {"tie_word_embeddings": True})
    sk.convert(source, tmp_path / "out", template=source.base)
    loaded = sk.load(tmp_path / "out")
    assert_bits(loaded["model.embed_tokens.weight"], W)
    assert_within_ulp(loaded["lm_head.weight"], wide(W) + 1.5 * update, BF16)
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is False


def test_a_head_under_a_prefix_gets_no_second_one(merged):
    tensors, update = lora("lm_head", 24, 40)
    base = {"text.model.embed_tokens.weight": W, "text.lm_head.weight": W}
    loaded = sk.load(merged(tensors, base, {"model_type": "other"}))
    assert loaded.keys() == base.keys()
    assert_within_ulp(loaded["text.lm_head.weight"], wide(W) + 1.5 * update, BF16)


def test_adapters_stack_and_may_be_means(merged):
    first = merged()
    tensors, update = lora("model.0.q", 24, 40, seed=1)
    second = merged(tensors).adapter
    loaded = sk.load(sk.Merged(first, second), at="model.0.q.weight")
    assert_within_ulp(loaded, wide(W) + 1.5 * (UPDATE + update), BF16)
    a, b = ((wide(Q[name]) + tensors[name]) / 2 for name in Q)
    loaded = sk.load(sk.Merged(first.base, sk.Average([first.adapter, second])))
    assert_within_ulp(loaded["model.0.q.weight"], wide(W) + 1.5 * b @ a, BF16)


def test_a_quantised_base_is_dequantised_and_so_is_its_template(merged, tmp_path):
    weight, scale, exact = quantised((24, 40), (16, 16))
    base = {"model.0.q.weight": weight, "model.0.q.weight_scale_inv": scale}
    base |= {"model.0.q.input_scale": np.ones((), np.float32), "model.norm.weight": W[0]}
    scheme = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    source = merged(base=base, model={"dtype": "bfloat16", "quantization_config": scheme})
    sk.convert(source, tmp_path / "out", template=source.base)
    loaded = sk.load(tmp_path / "out")
    assert sorted(loaded) == ["model.0.q.weight", "model.norm.weight"]
    assert_within_ulp(loaded["model.0.q.weight"], exact + 1.5 * UPDATE, BF16)
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    with pytest.raises(sk.MismatchError, match="without a scale"):
        sk.load(source, base, missing="keep")


def test_both_may_be_on_the_hub(merged, hub):
    source = merged()
    hub.publish("owner/base", source.base)
    hub.publish("owner/lora", source.adapter)
    loaded = sk.load(sk.Merged("hf://owner/base", "hf://owner/lora"))
    assert_within_ulp(loaded["model.0.q.weight"], wide(W) + 1.5 * UPDATE, BF16)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (Q | lora("model.1.q", 24, 40)[0], "model.1.q fits nothing"),
        (lora("model.0.q", 24, 41)[0], "model.0.q has A and B of"),
        (lora("model.0.q", 24, 40, rank=2)[0], "model.0.q has rank 2, and adapter_config.json"),
        (dict([*Q.items()][:1]), "model.0.q lacks its lora_A or its lora_B"),
        (Q | {"model.0.q.lora_magnitude_vector": W[0]}, "lora_magnitude_vector is not of plain"),
        ({"model.norm.weight": W[0]}, "no lora_A and lora_B"),
    ],
)
def test_a_tensor_that_cannot_be_merged_is_named(merged, tensors, words):
    with pytest.raises(sk.MismatchError, match=words):
        sk.describe(merged(tensors))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("use_dora", True),
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 1]]),
        ("target_parameters", ["experts.up"]),
        ("of_a_later_release", 1),
    ],
)
def test_a_kind_that_cannot_be_merged_is_named(merged, field, value):
    with pytest.raises(sk.UnsupportedError, match=f"adapter_config.json.* has {field} = "):
        sk.load(merged(**{field: value}))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"lora_alpha": "16"}, "no finite number for lora_alpha"),
        ({"use_rslora": "no"}, "neither true nor false"),
        ({"rank_pattern": {"(": 2}}, "pattern .* is not valid"),
        ({"rank_pattern": dict.fromkeys(range(4097), 4)}, "more than 4096 entries"),
    ],
)
def test_a_bad_config_says_what_is_wrong(merged, config, words):
    with pytest.raises(sk.CheckpointError, match=words):
        sk.load(merged(**config))


def test_arguments_in_the_wrong_order_are_refused(merged):
    source = merged()
    with pytest.raises(sk.MismatchError, match="base is no PEFT adapter"):
        sk.load(sk.Merged(source.adapter, source.base))
