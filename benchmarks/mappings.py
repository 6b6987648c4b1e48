"""Times a load of SmolLM2 through a weight map, and measures the memory of a large export.

The load downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB). The export needs Linux, and room on
the disk for three times its size.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")

import jax
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

import shardkeep as sk
from examples.smollm import download, llama_mapping
from shardkeep.sharding import FSDPShardingRule
from tests.support.oracle import assert_bits
from tests.support.scripts import growth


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


def time_loads(rounds):
    folder = download()
    config = json.loads((folder / "config.json").read_text())
    mapping, mesh = llama_mapping(config), jax.sharding.Mesh(jax.devices(), ("fsdp",))
    onto = {"sharding": FSDPShardingRule("fsdp", mesh.size), "mesh": mesh}
    mapped = sk.load(folder, mapping=mapping, **onto)
    shardings = jax.tree.map(lambda x: x.sharding, mapped)
    jax.tree.map(assert_bits, mapped, by_hand(folder, config, shardings))
    del mapped
    loads = {
        "through the mapping, sharded": lambda: sk.load(folder, mapping=mapping, **onto),
        "plain, sharded": lambda: sk.load(folder, **onto),
        "plain, as NumPy": lambda: sk.load(folder),
        "safetensors, NumPy, device_put": lambda: by_hand(folder, config, shardings),
    }
    seconds = {name: [] for name in loads}
    for _ in range(rounds):
        for name, load in loads.items():
            began = time.perf_counter()
            result = jax.block_until_ready(load())
            seconds[name].append(time.perf_counter() - began)
            del result
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    ours = next(iter(medians.values()))
    print(f"{'SmolLM2, from the page cache':34}{'seconds':>9}{'mapped / this':>15}")
    for name, median in medians.items():
        print(f"{name:34}{median:9.3f}{ours / median:15.2f}")


def measure_exports(mib, limit_mib, where):
    """One stacked leaf, which is unstacked and transposed."""
    layer = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    layer = layer.astype(ml_dtypes.bfloat16)
    tree = {"w": np.broadcast_to(layer, ((mib << 20) // layer.nbytes, *layer.shape))}
    mapping = sk.WeightMap([sk.MapRule("w", "layers.{l}.weight", "l e f -> l f e")])
    options = {"to": "safetensors", "mapping": mapping, "memory_limit": limit_mib << 20}
    print(f"{f'Export of {mib} MiB within {limit_mib} MiB':34}{'seconds':>9}{'MiB added':>15}")
    with tempfile.TemporaryDirectory(dir=where) as folder:
        saved, export = Path(folder, "saved"), Path(folder, "export")
        sk.save(saved, tree)
        for name, source in [("from a checkpoint", saved), ("from memory", tree)]:
            began = time.perf_counter()
            added = growth(lambda source=source: sk.convert(source, export, **options))
            print(f"{name:34}{time.perf_counter() - began:9.1f}{added:15}")
            assert_bits(sk.open(export)[f"layers.{len(tree['w']) - 1}.weight"][:], layer.T)
            shutil.rmtree(export)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["load", "export"])
    parser.add_argument("--rounds", type=int, default=7, help="of each load")
    parser.add_argument("--mib", type=int, default=4096, help="in the export")
    parser.add_argument("--limit", type=int, default=256, help="the export's memory limit, in MiB")
    parser.add_argument("--dir", help="where to write")
    arguments = parser.parse_args()
    if arguments.only != "load":
        measure_exports(arguments.mib, arguments.limit, arguments.dir)
    if arguments.only != "export":
        time_loads(arguments.rounds)


if __name__ == "__main__":
    main()
