"""The trees that the benchmarks save, with every array cut by rows over all devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def cut(axis: int, rank: int) -> jax.NamedSharding:
    spec: list[str | None] = [None] * rank
    spec[axis] = "all"
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P(*spec))


def on_devices(value: np.ndarray) -> jax.Array:
    return jax.make_array_from_callback(
        value.shape, cut(0, value.ndim), lambda at: value[at].copy()
    )


def train() -> dict[str, Any]:
    """A transformer of width 1024, in bfloat16 with two float32 moments: 1.25 GiB in 123 leaves."""
    block = [(1024, 3072), (1024, 1024), (1024, 4096), (4096, 1024), (1024,)]
    random, state = np.random.default_rng(0), {"weights": {}, "mean": {}, "variance": {}}
    for number, shape in enumerate([(32768, 1024), *block * 8]):
        normal = random.standard_normal(shape, np.float32)
        state["weights"][f"w{number}"] = on_devices((normal / 50).astype(jnp.bfloat16))
        state["mean"][f"w{number}"] = on_devices(normal / 1e3)
        state["variance"][f"w{number}"] = on_devices(np.square(normal / 1e3))
    return state


def many() -> dict[str, Any]:
    """2,000 float32 arrays of 16 KiB."""
    values = np.random.default_rng(0).standard_normal((2000, 64, 64), np.float32)
    return {f"w{number}": on_devices(value) for number, value in enumerate(values)}
