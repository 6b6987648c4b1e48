"""The benchmark of `real_weights.yaml`. It needs huggingface_hub and safetensors."""

import dataclasses
from typing import Any

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import shardkeep as sk
from shardkeep import bench

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def cut_along(axis: int, devices: list[Any], weight: np.ndarray) -> jax.NamedSharding:
    spec: list[str | None] = [None] * weight.ndim
    if weight.shape[axis] % len(devices) == 0:
        spec[axis] = "model"
    return jax.NamedSharding(jax.sharding.Mesh(devices, ("model",)), jax.P(*spec))


def has_same_bits(array: jax.Array, weight: np.ndarray) -> bool:
    shards = array.addressable_shards
    return all(np.asarray(s.data).tobytes() == weight[s.index].tobytes() for s in shards)


@dataclasses.dataclass(frozen=True)
class Options(bench.Options):
    compression: str = "auto"


@bench.benchmark(Options)
def real_weights(context: bench.Context[Options], metrics: bench.Metrics) -> None:
    """Saves by rows from all devices, and loads by columns onto half of them."""
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    devices = jax.devices()
    fewer = devices[: max(1, len(devices) // 2)]
    params = {name: jax.device_put(w, cut_along(0, devices, w)) for name, w in weights.items()}
    like = {
        name: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=cut_along(-1, fewer, w))
        for name, w in weights.items()
    }
    jax.block_until_ready(params)
    path = context.path / "checkpoint"
    with metrics.measure("save"):
        report = sk.save(path, params, compression=context.options.compression)
    with metrics.measure("load"):
        loaded = jax.block_until_ready(sk.load(path, like))
    wrong = [name for name in weights if not has_same_bits(loaded[name], weights[name])]
    assert not wrong, f"other bits in {wrong}"
    metrics.record("arrays", report.nbytes, "bytes")
    metrics.record("size", report.stored_bytes, "bytes")
