"""Saves real bfloat16 weights from one mesh, loads them onto another, and checks every bit.

Downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB). Needs huggingface_hub and safetensors.
"""

import os
import sys
import tempfile
import time
from typing import Any

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import shardkeep as sk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def cut_along(axis: int, devices: list[Any], weight: np.ndarray) -> jax.NamedSharding:
    spec: list[str | None] = [None] * weight.ndim
    if weight.shape[axis] % len(devices) == 0:
        spec[axis] = "model"
    return jax.NamedSharding(jax.sharding.Mesh(devices, ("model",)), jax.P(*spec))


def has_same_bits(array: jax.Array, weight: np.ndarray) -> bool:
    shards = array.addressable_shards
    return all(np.asarray(s.data).tobytes() == weight[s.index].tobytes() for s in shards)


def main() -> None:
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    devices = jax.devices()
    fewer = devices[: max(1, len(devices) // 2)]
    params = {name: jax.device_put(w, cut_along(0, devices, w)) for name, w in weights.items()}
    like = {
        name: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=cut_along(-1, fewer, w))
        for name, w in weights.items()
    }
    jax.block_until_ready(params)
    print(f"{MODEL}: {len(weights)} arrays, {sum(w.nbytes for w in weights.values()) / 1e6:.0f} MB")
    print(f"Saved by rows from {len(devices)} devices, loaded by columns onto {len(fewer)}.")
    for compression in ("auto", "float", "none"):
        with tempfile.TemporaryDirectory() as folder:
            report = sk.save(folder, params, compression=compression)
            began = time.perf_counter()
            loaded = jax.block_until_ready(sk.load(folder, like))
            seconds = time.perf_counter() - began
        if wrong := [name for name in weights if not has_same_bits(loaded[name], weights[name])]:
            sys.exit(f"Other bits in {wrong}")
        print(
            f"  {compression:5}  {report.stored_bytes / 1e6:.0f} MB"
            f" ({report.stored_bytes / report.nbytes:.2f} of the arrays),"
            f" save {report.nbytes / report.seconds['total'] / 1e9:.1f} GB/s,"
            f" load {report.nbytes / seconds / 1e9:.1f} GB/s, every bit the same"
        )


if __name__ == "__main__":
    main()
