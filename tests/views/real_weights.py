"""Real models from Hugging Face (800 MB). `make test-models` runs these; `make test` does not."""

import subprocess
import sys

import jax
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import shardkeep as sk
from shardkeep.sharding import FSDPShardingRule
from tests.support import gpt2
from tests.support.oracle import assert_bits, sharded
from tests.support.paths import ROOT


def test_smollm_generates_sense_and_is_exported_bit_for_bit():
    example = [sys.executable, ROOT / "examples/smollm.py"]
    result = subprocess.run(example, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "The capital of France is Paris" in result.stdout
    assert "Exported 272 tensors" in result.stdout


def test_gpt2s_fused_projection_is_split_and_fused_again(tmp_path):
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = snapshot_download(gpt2.MODEL, allow_patterns=files)
    original = load_file(f"{folder}/model.safetensors")
    rule, mesh = FSDPShardingRule("x", 8), sharded().mesh
    params = sk.load(folder, mapping=gpt2.MAPPING, sharding=rule, mesh=mesh)

    fused = np.stack([original[f"h.{layer}.attn.c_attn.weight"] for layer in range(12)])
    for name, part in zip("qkv", np.split(fused, 3, axis=2), strict=True):
        assert_bits(params["layers"][name]["weight"], part.reshape(12, 768, 12, 64).swapaxes(1, 2))
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json").compile()
    tokens = tokenizer.encode("Monday, Tuesday, Wednesday,").ids
    next_token = gpt2.logits(jax.device_get(params), tokens)[-1].argmax()
    assert tokenizer.decode([int(next_token)]) == " Thursday"

    sk.save(tmp_path / "stacked", params)
    options = {"to": "safetensors", "mapping": gpt2.MAPPING.inverse, "memory_limit": 64 << 20}
    sk.convert(tmp_path / "stacked", tmp_path / "export", **options)
    exported = load_file(tmp_path / "export/model.safetensors")
    assert sorted(exported) == sorted(original)
    for name, tensor in original.items():
        assert_bits(exported[name], tensor)
