"""Trains a small Flax model while it saves, resumes on another mesh, and compares the losses."""

import os
import sys
import tempfile
import time

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import shardkeep as sk

STEPS, EVERY, STOP = 60, 10, 30


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(3):
            x = nn.gelu(nn.Dense(512)(x))
        return nn.Dense(32)(x)


MODEL, OPTIMIZER = Model(), optax.adamw(1e-3)


def make_state() -> TrainState:
    params = MODEL.init(jax.random.key(0), jnp.ones(32))
    return TrainState.create(apply_fn=MODEL.apply, params=params, tx=OPTIMIZER)


def sharded_on(mesh_shape: tuple[int, int]) -> jax.stages.Wrapped:
    """`make_state`, with each array made on the devices that will hold it."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), mesh_shape), ("data", "model"))
    specs = [jax.P(), jax.P("model"), jax.P("data", "model")]
    shapes = jax.eval_shape(make_state)
    shardings = jax.tree.map(lambda x: jax.NamedSharding(mesh, specs[x.ndim]), shapes)
    return jax.jit(make_state, out_shardings=shardings)


@jax.jit(donate_argnums=0)
def train_step(state: TrainState) -> tuple[TrainState, jax.Array]:
    x = jax.random.normal(jax.random.key(state.step), (64, 32))
    loss, grads = jax.value_and_grad(lambda p: ((state.apply_fn(p, x) - jnp.sin(x)) ** 2).mean())(
        state.params
    )
    return state.apply_gradients(grads=grads), loss


def train(folder: str, mesh_shape: tuple[int, int], steps: int) -> dict[int, float]:
    losses, init = {}, sharded_on(mesh_shape)
    with sk.Checkpointer(folder, every=EVERY, keep=[sk.Last(2), sk.Best(1, "loss")]) as ckpt:
        # A resume needs only shapes and shardings, so it never holds two states in memory.
        state, last = ckpt.restore_or(init.eval_shape(), init=init)
        print(
            f"  mesh {mesh_shape},",
            "from scratch" if last is None else f"resuming after step {last}",
        )
        for step in range(0 if last is None else last + 1, steps + 1):
            state, loss = train_step(state)
            losses[step], began = float(loss), time.perf_counter()
            if ckpt.maybe_save(step, state, metrics={"loss": loss}):
                stall = 1000 * (time.perf_counter() - began)
                print(f"  step {step:2}  loss {loss:.6f}  saving; training waited {stall:.0f} ms")
            if ckpt.preempted:
                sys.exit("Preempted, and saved.")
        print(f"  steps kept: {ckpt.steps()}")
    return losses


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print("A run that is never interrupted:")
        reference = train(f"{folder}/reference", (8, 1), STEPS)
        print(f"A run that stops after step {STOP}:")
        train(f"{folder}/run", (8, 1), STOP)
        print("The same run, started again on another mesh:")
        resumed = train(f"{folder}/run", (2, 4), STEPS)
    # Another mesh adds in another order, so the last digits may differ.
    worst = max(abs(loss / reference[step] - 1) for step, loss in resumed.items())
    if min(resumed) != STOP + 1 or not worst < 1e-4:
        sys.exit(f"The losses differ by {worst:.1e}.")
    print(f"The losses of steps {STOP + 1} to {STEPS} agree, to a relative {worst:.1e}.")


if __name__ == "__main__":
    main()
