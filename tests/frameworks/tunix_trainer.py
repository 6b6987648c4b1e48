"""A user's program for Tunix's trainer, which knows nothing of Shardkeep.

Takes the run's folder, the last step, and a file for each step's loss.
"""

import json
import pathlib
import sys

import jax
import numpy as np
import optax
from flax import nnx
from orbax.checkpoint import v1 as ocp
from tunix import PeftTrainer, TrainingConfig
from tunix.sft import checkpoint_options, hooks


class Losses(hooks.TrainingHooks):
    def __init__(self):
        self.by_step = {}

    def on_train_step_end(self, train_ctx, train_step, train_loss, *args, **kwargs):
        self.by_step[train_step] = float(train_loss)

    def _ignore(self, *args, **kwargs):
        pass

    on_train_start = on_train_end = on_train_step_start = _ignore
    on_eval_step_start = on_eval_step_end = _ignore


def batches(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        x = rng.normal(size=(4, 8)).astype(np.float32)
        yield {"x": x, "y": np.sin(x)}


def main(run, last_step, losses_file):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(8, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 8, rngs=rngs))
    every_other_step = ocp.training.save_decision_policies.FixedIntervalPolicy(2)
    config = TrainingConfig(
        eval_every_n_steps=1000,
        max_steps=last_step,
        checkpoint_root_directory=run,
        checkpointing_options=checkpoint_options.create_checkpointing_options(
            save_decision_policy=every_other_step
        ),
    )
    losses = Losses()
    with jax.sharding.Mesh(np.array(jax.devices()), ("fsdp",)) as mesh:
        nnx.update(model, jax.device_put(nnx.state(model), jax.NamedSharding(mesh, jax.P())))
        trainer = PeftTrainer(model, optax.adam(1e-2), config)
        trainer.with_loss_fn(lambda model, x, y: ((model(x) - y) ** 2).mean())
        trainer.with_gen_model_input_fn(lambda batch: batch)
        trainer.with_training_hooks(losses)
        trainer.train(batches(last_step))
    pathlib.Path(losses_file).write_text(json.dumps(losses.by_step))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
