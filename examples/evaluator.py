"""Fine-tunes an NNX model with LoRA on Grain's batches, while a second process evaluates it.

python examples/evaluator.py                 # both, in a temporary folder
python examples/evaluator.py train RUN       # kill it at any time, and start it again
python examples/evaluator.py evaluate RUN    # its scores decide which steps the trainer keeps
"""

import argparse
import dataclasses
import enum
import os
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import shardkeep as sk

STEPS, EVERY, WIDTH = 120, 10, 32


class Activation(enum.Enum):
    GELU = "gelu"
    RELU = "relu"


@dataclasses.dataclass(frozen=True)
class Config:
    rank: int = 4
    dropout: float = 0.1
    learning_rate: float = 3e-2
    activation: Activation = Activation.GELU
    dtype: Any = jnp.bfloat16
    dataset: Path = Path("synthetic/sines")


class Model(nnx.Module):
    def __init__(self, config: Config) -> None:
        rngs, options = nnx.Rngs(0), {"lora_rank": config.rank, "dtype": config.dtype}
        self.up = nnx.LoRALinear(WIDTH, 4 * WIDTH, rngs=rngs, **options)
        self.down = nnx.LoRALinear(4 * WIDTH, WIDTH, rngs=rngs, **options)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)
        self.activation = config.activation

    def loss(self, x: jax.Array) -> jax.Array:
        hidden = self.dropout(getattr(nnx, self.activation.value)(self.up(x)))
        return jnp.mean((self.down(hidden) - jnp.sin(x)) ** 2)


def examples(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=(count, WIDTH)).astype(np.float32)


def make_trainer(config: Config) -> tuple[Model, nnx.Optimizer]:
    model = Model(config)
    return model, nnx.Optimizer(model, optax.adam(config.learning_rate), wrt=nnx.LoRAParam)


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, batch: jax.Array) -> jax.Array:
    only_adapters = nnx.DiffState(0, nnx.LoRAParam)
    loss, gradients = nnx.value_and_grad(Model.loss, argnums=only_adapters)(model, batch)
    optimizer.update(model, gradients)
    return loss


def train(run: str, log: Callable[[str], object] = print) -> None:
    config = Config()
    dataset = grain.MapDataset.source(examples(200, seed=1)).shuffle(seed=2).repeat().batch(16)
    batches = iter(
        dataset.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4))
    )

    def tree_of(model: Model, optimizer: nnx.Optimizer) -> dict[str, Any]:
        return {
            "model": nnx.state(model),
            "optimizer": nnx.state(optimizer),
            "data": sk.PerProcess(batches),
            "config": config,
        }

    def on_save(step: int, report: sk.SaveReport) -> None:
        print(f"saved step {step} in {report.seconds['total']:.3f} s", file=sys.stderr)

    keep = [sk.Last(2), sk.Best(2, "val_loss")]
    with sk.Checkpointer(run, every=EVERY, keep=keep, on_save=on_save) as ckpt:
        # These have no weights yet. A resume also moves `batches` to where the run had come.
        model, optimizer = nnx.eval_shape(lambda: make_trainer(config))
        state, last = ckpt.restore_or(
            tree_of(model, optimizer), init=lambda: tree_of(*make_trainer(config))
        )
        if state["config"] != config:
            sys.exit(f"The run was started with another configuration: {state['config']}")
        model = nnx.merge(nnx.graphdef(model), state["model"])
        optimizer = nnx.merge(nnx.graphdef(optimizer), state["optimizer"])

        for step in range(1 if last is None else last + 1, STEPS + 1):
            batch = next(batches)
            loss = train_step(model, optimizer, batch)
            ckpt.maybe_save(step, tree_of(model, optimizer), metrics={"loss": loss})
            log(f"step {step} batch {zlib.crc32(batch):08x} loss {float(loss)!r}")
            if ckpt.preempted:
                break


def evaluate(run: str, patience: float = 600) -> None:
    ckpt, held_out = sk.Checkpointer(run), examples(64, seed=3)
    for step in ckpt.follow(timeout=patience):
        if "val_loss" not in ckpt.metrics(step):
            config = ckpt.load(step, like=Config(), at="config")
            graph, abstract = nnx.split(nnx.eval_shape(lambda config=config: Model(config)))
            model = nnx.merge(graph, ckpt.load(step, like=abstract, at="model"))
            model.eval()
            ckpt.add_metrics(step, {"val_loss": model.loss(held_out)})
        print(f"evaluated step {step}: {ckpt.metrics(step)['val_loss']:.5f}", flush=True)
        if step == STEPS:
            break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", nargs="?", choices=["train", "evaluate"])
    parser.add_argument("run", nargs="?", default="run")
    arguments = parser.parse_args()
    if arguments.role is not None:
        {"train": train, "evaluate": evaluate}[arguments.role](arguments.run)
        return
    with tempfile.TemporaryDirectory() as run:
        with subprocess.Popen([sys.executable, __file__, "evaluate", run]) as evaluator:
            try:
                train(run, log=lambda line: None)
                evaluator.wait()
            finally:
                evaluator.kill()
        ckpt = sk.Checkpointer(run)
        print(f"Steps kept: {ckpt.steps()}. The best is {ckpt.best_step('val_loss')}.")


if __name__ == "__main__":
    main()
