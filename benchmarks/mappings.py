"""The benchmarks of `mappings.yaml`: a load through a weight map, and a large export."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Literal

import jax
import ml_dtypes
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

import shardkeep as sk
from examples.smollm import MODEL, llama_mapping
from shardkeep import bench
from shardkeep.sharding import FSDPShardingRule


def assert_bits(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert np.asarray(got).tobytes() == np.asarray(want).tobytes()


def by_hand(folder, config, shardings):
    """The usual code: safetensors, NumPy and `device_put`."""
    tensors = load_file(folder / "model.safetensors")
    e = config["hidden_size"]
    d = e // config["num_attention_heads"]

    def stack(*names, change=lambda x: x.T):
        def layer(number):
            parts = [change(tensors[f"model.layers.{number}.{name}.weight"]) for name in names]
            return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

        return np.stack([layer(number) for number in range(config["num_hidden_layers"])])

    def rotary(x):
        return x.reshape(-1, 2, d // 2, e).transpose(3, 0, 2, 1).reshape(e, -1, d)

    layers = {
        "attention_norm": stack("input_layernorm"),
        "q": stack("self_attn.q_proj", change=rotary),
        "k": stack("self_attn.k_proj", change=rotary),
        "v": stack("self_attn.v_proj", change=lambda x: x.T.reshape(e, -1, d)),
        "o": stack("self_attn.o_proj", change=lambda x: x.T.reshape(-1, d, e)),
        "mlp_norm": stack("post_attention_layernorm"),
        "wi": stack("mlp.gate_proj", "mlp.up_proj"),
        "wo": stack("mlp.down_proj"),
    }
    tree = {"embed": tensors["model.embed_tokens.weight"], "norm": tensors["model.norm.weight"]}
    return jax.device_put(tree | {"layers": layers}, shardings)


@functools.cache
def checked_loads(mesh):
    """The ways to load the model, once the mapping has given the same bits as the usual code."""
    folder = Path(snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    mapping = llama_mapping(config)
    onto = {"sharding": FSDPShardingRule("devices", mesh.size), "mesh": mesh}
    mapped = sk.load(folder, mapping=mapping, **onto)
    shardings = jax.tree.map(lambda x: x.sharding, mapped)
    jax.tree.map(assert_bits, mapped, by_hand(folder, config, shardings))
    return {
        "mapped, sharded": lambda: sk.load(folder, mapping=mapping, **onto),
        "plain, sharded": lambda: sk.load(folder, **onto),
        "plain, as NumPy": lambda: sk.load(folder),
        "safetensors, NumPy, device_put": lambda: by_hand(folder, config, shardings),
    }


@bench.benchmark(bench.Options)
def load(context, metrics):
    for name, call in checked_loads(context.mesh).items():
        with metrics.measure(name):
            loaded = jax.block_until_ready(call())
        del loaded


@dataclasses.dataclass(frozen=True)
class ExportOptions(bench.Options):
    source: Literal["checkpoint", "memory"] = "checkpoint"
    mib: int = 4096
    limit_mib: int = 256


@bench.benchmark(ExportOptions)
def export(context, metrics):
    """One stacked leaf, which is unstacked and transposed."""
    options = context.options
    layer = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    layer = layer.astype(ml_dtypes.bfloat16)
    layers = (options.mib << 20) // layer.nbytes
    source = {"w": np.broadcast_to(layer, (layers, *layer.shape))}
    if options.source == "checkpoint":
        sk.save(context.path / "saved", source)
        source = context.path / "saved"
    target = context.path / "export"
    mapping = sk.WeightMap([sk.MapRule("w", "layers.{l}.weight", "l e f -> l f e")])
    limit = options.limit_mib << 20
    with metrics.measure("export"):
        sk.convert(source, target, to="safetensors", mapping=mapping, memory_limit=limit)
    assert_bits(sk.open(target)[f"layers.{layers - 1}.weight"][:], layer.T)
