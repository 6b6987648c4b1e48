"""Loads checkpoints into MaxText, and saves its logits. The argument is a file of JSON."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from maxtext.common import checkpointing
from maxtext.configs import pyconfig
from maxtext.utils import model_creation_utils


def logits(settings, tokens):
    config = pyconfig.initialize(["maxtext", *settings])
    model, mesh = model_creation_utils.from_pretrained(config)

    # The trainer has a loader of its own.
    params = nnx.state(model, nnx.Param)
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), params
    )
    again = checkpointing.load_params_from_path(config.load_parameters_path, like, 1)
    jax.tree.map(np.testing.assert_array_equal, again.to_pure_dict(), params.to_pure_dict())

    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)

    @nnx.jit
    def forward(model):
        return model(tokens, positions, np.ones_like(tokens), enable_dropout=False)

    with jax.set_mesh(mesh), nnx.logical_axis_rules(config.logical_axis_rules):
        return forward(model)


# Each model runs once, so compiling is most of the time.
jax.config.update("jax_disable_most_optimizations", True)
job = json.loads(Path(sys.argv[1]).read_text())
for output, settings in job["settings"].items():
    np.save(output, logits(settings, np.load(job["tokens"])))
