"""Models and adapters in their libraries' layouts, and what NumPy computes of them in float64."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support.oracle import weights

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def write_model(folder, tensors, **config):
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_adapter(folder, tensors, **config):
    folder.mkdir(parents=True)
    prefixed = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(prefixed, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def lora(module, outputs, inputs, rank=4, seed=0):
    """The two tensors of a module's update, and their product."""
    a = weights((rank, inputs), seed=seed + 100) * 5
    b = weights((outputs, rank), seed=seed + 200) * 5
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, wide(b) @ wide(a)


def wide(array):
    return np.asarray(array).astype(np.float64)


def quantised(shape, block, dtype=FP8, seed=0):
    """A weight of finite values, a float32 scale for each block, and their exact product."""
    random = np.random.default_rng(seed)
    weight = random.integers(0, 256, shape, np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        weight[~np.isfinite(wide(weight))] = 1
    counts = [-(-n // length) for n, length in zip(shape, block, strict=True)]
    scale = random.uniform(1e-3, 2e-3, counts).astype(np.float32)
    indices = [np.arange(n) // length for n, length in zip(shape, block, strict=True)]
    return weight, scale, wide(weight) * wide(scale)[np.ix_(*indices)]


def rounded(exact, dtype):
    """Rounds once. ml_dtypes would round to float32 first."""
    if dtype != BF16:
        return exact.astype(dtype)
    mantissa, exponent = np.frexp(exact)
    return np.ldexp(np.rint(mantissa * 256) / 256, exponent).astype(dtype)


def assert_within_ulp(got, exact, dtype):
    assert (got.dtype, got.shape) == (dtype, exact.shape)
    info = ml_dtypes.finfo(dtype)
    exponent = np.maximum(np.frexp(exact)[1] - 1, info.minexp)
    assert (np.abs(wide(got) - exact) <= np.ldexp(float(info.eps), exponent)).all()
