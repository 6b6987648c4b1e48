"""The benchmark of `pytorch.yaml`: one state dict, from a `.pt` file and from safetensors."""

import dataclasses

import jax
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import shardkeep as sk
from shardkeep import bench
from shardkeep.sharding import FSDPShardingRule
from tests.support import torch_files
from tests.support.oracle import assert_bits, noise


@dataclasses.dataclass(frozen=True)
class Options(bench.Options):
    layers: int = 16
    width: int = 1024


def state_dict(options):
    """The shapes of a transformer's layers."""
    e = options.width
    shapes = dict.fromkeys("qkvo", (e, e)) | {"gate": (4 * e, e), "up": (4 * e, e)}
    shapes |= {"down": (e, 4 * e), "attention_norm": (e,), "mlp_norm": (e,)}
    layer = {name: noise(shape, ml_dtypes.bfloat16) for name, shape in shapes.items()}
    return {f"layers.{i}.{name}": w for i in range(options.layers) for name, w in layer.items()}


@bench.benchmark(Options)
def load(context, metrics):
    weights = state_dict(context.options)
    files = {"safetensors": context.path / "model.safetensors"}
    save_file(weights, files["safetensors"])
    files[".pt"] = torch_files.save(context.path / "model.pt", weights)
    by_columns = {name: np.asfortranarray(w) for name, w in weights.items()}
    files[".pt, transposed"] = torch_files.save(context.path / "transposed.pt", by_columns)
    del by_columns
    mesh = context.mesh
    sharded = {"sharding": FSDPShardingRule("devices", mesh.size), "mesh": mesh}
    for target, options in {"as NumPy": {}, "sharded": sharded}.items():
        for name, file in files.items():
            # The load that is checked also warms up the one that is timed.
            jax.tree.map(assert_bits, sk.load(file, **options), weights)
            with metrics.measure(f"{name}, {target}"):
                loaded = jax.block_until_ready(sk.load(file, **options))
            del loaded
