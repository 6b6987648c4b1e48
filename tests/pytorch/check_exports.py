"""transformers and peft open our exports of SmolLM2 and GPT-2, and give the logits of JAX."""

import importlib
import json

import jax.numpy as jnp
import numpy as np

import shardkeep as sk
from tests.pytorch import oracle
from tests.support import gpt2
from tests.support.paths import ROOT

# Of float32 arithmetic in another order. The adapters move the logits by over 1.
TOLERANCE = 2e-3


def logits_in_pytorch(tokens, *folders_and_bases):
    """The dtype that transformers chose for each, and their logits in float32."""
    cases = [[str(folder), base, tokens] for folder, base in folders_and_bases]
    dtypes = json.loads(oracle.run("open_exports.py", json.dumps(cases)).splitlines()[-1])
    return dtypes, [np.load(f"{folder}.npy") for folder, _ in folders_and_bases]


def test_the_fine_tuning_example_ships_smollm(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("finetune")
    name = example.smollm.MODEL
    hub = f"hf://{name}"
    tokens = list(example.smollm.read_tokenizer(name).encode(example.TEXT).ids)
    model = example.finetune(name, tmp_path, steps=3)
    tuned = np.asarray(model(jnp.array(tokens)))
    model.layers.q_b[...] *= 0
    model.layers.v_b[...] *= 0
    effect = np.abs(tuned - model(jnp.array(tokens))).max()
    assert effect > 1

    exact = tmp_path / "exact"
    sk.convert(sk.Merged(hub, tmp_path / "adapter"), exact, template=hub, dtype="float32")
    dtypes, (adapted, merged, rounded) = logits_in_pytorch(
        tokens, (tmp_path / "adapter", name), (exact, None), (tmp_path / "merged", None)
    )
    assert dtypes[1:] == ["torch.float32", "torch.bfloat16"]
    np.testing.assert_allclose(adapted, tuned, rtol=0, atol=TOLERANCE)
    np.testing.assert_allclose(merged, tuned, rtol=0, atol=TOLERANCE)
    assert np.abs(rounded - tuned).max() < effect / 20


def test_gpt2_with_two_ranks_with_biases_and_with_a_head_of_its_own(tmp_path):
    hub = f"hf://{gpt2.MODEL}"
    tokens = [23810, 11, 3431, 11, 3583, 11]
    alpha = 6
    random = np.random.default_rng(0)
    params = sk.load(hub, mapping=gpt2.MAPPING)
    untuned = gpt2.logits(params, tokens)
    lora = {}
    # The first weight is square, so its shape does not show that GPT-2 stores it transposed.
    for ours, rank in [("out", 2), ("mlp_fc", 8)]:
        weight = params["layers"][ours]["weight"]
        a = random.normal(0, 0.03, (12, 768, rank)).astype(np.float32)
        b = random.normal(0, 0.1, (12, rank, weight.shape[-1])).astype(np.float32)
        params["layers"][ours]["weight"] = weight + alpha / rank * a @ b
        lora[ours] = {"A": a, "B": b}
    # The biases of an adapted module, and of one that is not.
    for ours in ["out", "mlp_proj"]:
        bias = params["layers"][ours]["bias"] + random.normal(0, 0.05, (12, 768)).astype(np.float32)
        params["layers"][ours]["bias"] = lora[f"{ours}_bias"] = bias
    tuned = gpt2.logits(params, tokens)
    assert np.abs(tuned - untuned).max() > 1

    names = sk.WeightMap(
        [
            sk.MapRule(
                f"{ours}/{{m}}",
                f"transformer.h.{{l}}.{theirs}.lora_{{m}}.weight",
                "l i o -> l o i",
            )
            for ours, theirs in [("out", "attn.c_proj"), ("mlp_fc", "mlp.c_fc")]
        ]
        + [
            sk.MapRule("out_bias", "transformer.h.{l}.attn.c_proj.bias"),
            sk.MapRule("mlp_proj_bias", "transformer.h.{l}.mlp.c_proj.bias"),
        ]
    )
    adapter, merged, untied = (tmp_path / name for name in ["adapter", "merged", "untied"])
    peft = {"lora_alpha": alpha, "fan_in_fan_out": True, "bias": "all"}
    sk.convert(lora, adapter, mapping=names, peft=peft)
    sk.convert(sk.Merged(hub, adapter), merged, template=hub)
    # As PyTorch's model names them, without the masks, and with the head negated.
    state = {f"transformer.{name}": x for name, x in sk.load(merged).items() if x.ndim < 4}
    sk.convert(state | {"lm_head.weight": -params["tokens"]}, untied, template=hub)

    _, found = logits_in_pytorch(tokens, (adapter, gpt2.MODEL), (merged, None), (untied, None))
    for logits, expected in zip(found, [tuned, tuned, -tuned], strict=True):
        np.testing.assert_allclose(logits, expected, rtol=0, atol=TOLERANCE)
