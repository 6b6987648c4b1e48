"""The state that these tests save, and the checks of what comes back."""

import contextlib
import logging

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint.experimental import v1

import shardkeep.orbax
from tests.support.jobs import spread

LOG = []
VALUES = np.random.default_rng(0).standard_normal((64, 32), np.float32)
# Older releases of Orbax have other names for these.
V1_SAVE = getattr(v1, "save", None) or v1.save_pytree
V1_LOAD = getattr(v1, "load", None) or v1.load_pytree
OVERWRITE = {"force" if ocp.__version__ == "0.11.13" else "overwrite": True}


def install(rank):
    shardkeep.orbax.install(strict=True)
    handler = logging.Handler()
    handler.emit = lambda record: LOG.append(record.getMessage())
    logging.getLogger("shardkeep").addHandler(handler)
    logging.getLogger("shardkeep").setLevel(logging.INFO)


@contextlib.contextmanager
def logging_that(*verbs):
    """Requires that the engine reports just these saves and restores."""
    LOG.clear()
    yield
    assert [line.split()[0] for line in LOG] == list(verbs), LOG


def state(scale=1):
    return {
        "w": spread(VALUES * scale, ["x"]),
        "layers": [{"b": spread(np.arange(4).astype(jnp.bfloat16))}, None],
        "host": np.arange(5) * scale,
        "step": 7,
        "rate": 0.5,
        "empty": {},
    }


def assert_is_state(found, scale=1):
    assert found.keys() == {"w", "layers", "host", "step", "rate", "empty"}
    for shard in getattr(found["w"], "addressable_shards", ()):
        np.testing.assert_array_equal(shard.data, (VALUES * scale)[shard.index], strict=True)
    if isinstance(found["w"], np.ndarray):
        np.testing.assert_array_equal(found["w"], VALUES * scale, strict=True)
    assert found["layers"][0]["b"].dtype == jnp.bfloat16 and found["layers"][1] is None
    np.testing.assert_array_equal(found["host"], np.arange(5) * scale, strict=True)
    assert (found["step"], found["rate"], found["empty"]) == (7, 0.5, {})


def by_plain_orbax(path):
    """The tree at `path`, with NumPy arrays for JAX's."""
    args = jax.tree.map(lambda _: ocp.RestoreArgs(), state())
    args["w"] = args["layers"][0]["b"] = ocp.RestoreArgs(np.ndarray)
    return ocp.PyTreeCheckpointer().restore(path, restore_args=args)
