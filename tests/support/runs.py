"""Small training runs."""

import dataclasses
from typing import Any

import jax.numpy as jnp

import shardkeep as sk
from tests.support.oracle import weights


def state(step):
    return {"step": step, "w": weights((100,), seed=step)}


def run(folder, steps, losses=None, **options):
    with sk.Checkpointer(folder, **options) as ckpt:
        for step in steps:
            ckpt.maybe_save(
                step, state(step), metrics=losses and {"loss": jnp.float32(losses[step])}
            )
    return ckpt.steps()


@dataclasses.dataclass
class Where:
    """A run in a folder, in a bucket or with the tier service."""

    directory: Any
    options: dict

    def open(self, **more):
        return sk.Checkpointer(self.directory, **self.options, **more)
