"""A trainer hands each step's weights to two samplers, each in its own process and on its own mesh.

python examples/live_weights.py                     # all three, in a temporary folder
python examples/live_weights.py train FOLDER        # kill it at any time, and start it again
python examples/live_weights.py stacked FOLDER      # a sampler, which may join at any time
python examples/live_weights.py split FOLDER        # one that wants each layer apart, transposed
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import shardkeep as sk

STEPS = 20
LAYERS = 4
WIDTH = 256
RATE = 1e-6
PROMPTS = np.random.default_rng(0).standard_normal((8, WIDTH), np.float32)


def sharding(shape: tuple[int, int], *spec: str | None) -> NamedSharding:
    devices = np.array(jax.devices()[: shape[0] * shape[1]]).reshape(shape)
    return NamedSharding(Mesh(devices, ("data", "model")), PartitionSpec(*spec))


def loss(layers: Any) -> Any:
    x = PROMPTS
    for layer in layers:
        x = np.tanh(x @ layer) if isinstance(layer, np.ndarray) else jnp.tanh(x @ layer)
    return ((x - PROMPTS) ** 2).mean()


def score(layers: Any) -> str:
    """The loss with bfloat16 weights, on the host, where no mesh changes the order of a sum."""
    rounded = [np.asarray(layer).astype(jnp.bfloat16) for layer in layers]
    return f"{loss([layer.astype(np.float64, order='C') for layer in rounded]):.9f}"


@jax.jit
def train_step(layers: jax.Array) -> jax.Array:
    """Each float32 weight moves by the rate, as at Adam's start. Few change in bfloat16."""
    return layers - RATE * jnp.sign(jax.grad(loss)(layers))


def train(folder: str) -> None:
    start = np.random.default_rng(1).standard_normal((LAYERS, WIDTH, WIDTH), np.float32)
    layers = jax.device_put(start / WIDTH**0.5, sharding((4, 1), None, "data"))
    with sk.Publisher(folder, dtype=jnp.bfloat16) as out:
        for step in range(1, STEPS + 1):
            time.sleep(0.1)  # A real step takes its time.
            layers = train_step(layers)
            publishing = out.publish(step, {"layers": layers})
            # A real trainer would go on with its next step, and not wait for the report.
            written = publishing.result().written_bytes
            say(f"trainer: version {step} has loss {score(layers)}, and took {written} bytes")


def sample(role: str, folder: str) -> None:
    if role == "stacked":
        place = sharding((2, 2), "data", None, "model")
        mapping = None
        like = {
            "layers": jax.ShapeDtypeStruct((LAYERS, WIDTH, WIDTH), jnp.bfloat16, sharding=place)
        }
    else:
        place = sharding((1, 2), "model")
        mapping = sk.WeightMap([sk.MapRule("layers", "layer{l}", "l i o -> l o i")])
        layer = jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.bfloat16, sharding=place)
        like = {f"layer{number}": layer for number in range(LAYERS)}

    with sk.Subscriber(folder, like, mapping=mapping) as feed:
        params = None
        version = 0
        while version < STEPS:
            params, version = feed.update(params, at_least=version + 1)
            layers = params["layers"] if role == "stacked" else [w.T for w in params.values()]
            say(f"{role}: version {version} has loss {score(layers)}")


def say(line: str) -> None:
    """In one write, since three processes share the terminal."""
    print(f"{line}\n", end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", nargs="?", choices=["train", "stacked", "split"])
    parser.add_argument("folder", nargs="?", default="policy", help="a path or a bucket's URL")
    arguments = parser.parse_args()
    if arguments.role == "train":
        return train(arguments.folder)
    if arguments.role is not None:
        return sample(arguments.role, arguments.folder)
    with tempfile.TemporaryDirectory() as folder:
        commands = [[sys.executable, __file__, role, folder] for role in ("stacked", "split")]
        samplers = [subprocess.Popen(command) for command in commands]
        try:
            train(folder)
            sys.exit(any(sampler.wait() for sampler in samplers))
        finally:
            for sampler in samplers:
                sampler.kill()


if __name__ == "__main__":
    main()
