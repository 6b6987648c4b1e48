"""Real models from Hugging Face (800 MB). `make test-models` runs these; `make test` does not."""

import subprocess
import sys

import jax
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import shardkeep as sk
from shardkeep import MapRule
from shardkeep.sharding import FSDPShardingRule
from tests.support.oracle import assert_bits, sharded
from tests.support.paths import ROOT

QKV = ["layers/q/{p}", "layers/k/{p}", "layers/v/{p}"]
GPT2 = sk.WeightMap(
    [
        MapRule("wte.weight", "tokens"),
        MapRule("wpe.weight", "positions"),
        MapRule("ln_f.{p}", "norm/{p}"),
        MapRule("h.{l}.ln_{n}.{p}", "layers/norm{n}/{p}"),
        MapRule("h.{l}.attn.bias", "layers/mask"),
        MapRule(
            "h.{l}.attn.c_attn.{p}", QKV, "l ... (h d) -> l h ... d", sizes={"d": 64}, join="h"
        ),
        MapRule("h.{l}.attn.c_proj.{p}", "layers/out/{p}"),
        MapRule("h.{l}.mlp.c_{name}.{p}", "layers/mlp_{name}/{p}"),
    ]
)


def test_smollm_generates_sense_and_is_exported_bit_for_bit():
    example = [sys.executable, ROOT / "examples/smollm.py"]
    result = subprocess.run(example, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "The capital of France is Paris" in result.stdout
    assert "Exported 272 tensors" in result.stdout


def gpt2_next_token(params, tokens):
    def norm(x, p):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * p["weight"] + p["bias"]

    def dense(x, p):
        return x @ p["weight"] + p["bias"][..., None, :]

    count = len(tokens)
    x = params["tokens"][tokens] + params["positions"][:count]
    for number in range(12):
        layer = jax.tree.map(lambda leaf, number=number: leaf[number], params["layers"])
        q, k, v = (dense(norm(x, layer["norm1"]), layer[name]) for name in "qkv")
        scores = np.where(layer["mask"][0, :, :count, :count], q @ k.swapaxes(1, 2) / 8, -np.inf)
        heads = np.asarray(jax.nn.softmax(scores)) @ v
        x = x + dense(heads.swapaxes(0, 1).reshape(count, -1), layer["out"])
        hidden = jax.nn.gelu(dense(norm(x, layer["norm2"]), layer["mlp_fc"]))
        x = x + dense(np.asarray(hidden), layer["mlp_proj"])
    return int(np.argmax(params["tokens"] @ norm(x[-1], params["norm"])))


def test_gpt2s_fused_projection_is_split_and_fused_again(tmp_path):
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = snapshot_download("openai-community/gpt2", allow_patterns=files)
    original = load_file(f"{folder}/model.safetensors")
    rule, mesh = FSDPShardingRule("x", 8), sharded().mesh
    params = sk.load(folder, mapping=GPT2, sharding=rule, mesh=mesh)

    fused = np.stack([original[f"h.{layer}.attn.c_attn.weight"] for layer in range(12)])
    for name, part in zip("qkv", np.split(fused, 3, axis=2), strict=True):
        assert_bits(params["layers"][name]["weight"], part.reshape(12, 768, 12, 64).swapaxes(1, 2))
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json").compile()
    tokens = tokenizer.encode("Monday, Tuesday, Wednesday,").ids
    assert tokenizer.decode([gpt2_next_token(jax.device_get(params), tokens)]) == " Thursday"

    sk.save(tmp_path / "stacked", params)
    options = {"to": "safetensors", "mapping": GPT2.inverse, "memory_limit": 64 << 20}
    sk.convert(tmp_path / "stacked", tmp_path / "export", **options)
    exported = load_file(tmp_path / "export/model.safetensors")
    assert sorted(exported) == sorted(original)
    for name, tensor in original.items():
        assert_bits(exported[name], tensor)
