"""Small checkpoints as other libraries write them.

`python -m tests.support.samples` wrote those in `data/golden/samples`, which seed the fuzz targets.
"""

import json

import equinox as eqx
import flax.serialization
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.experimental.array_serialization import pytree_serialization

from tests.support.paths import DATA

W = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
FLAX_INDEX = "flax_model.msgpack.index.json"


def write_flax_parts(folder, parts):
    """`parts` are flat dicts, whose names have `/` between keys."""
    weight_map = {}
    for number, part in enumerate(parts, 1):
        file = f"flax_model-{number:05}-of-{len(parts):05}.msgpack"
        (folder / file).write_bytes(flax.serialization.to_bytes(unflatten_dict(part, sep="/")))
        weight_map |= dict.fromkeys(part, file)
    (folder / FLAX_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


if __name__ == "__main__":
    root = DATA / "golden/samples"
    for name in ("npz", "equinox", "flax"):
        (root / name).mkdir(parents=True)
    np.savez_compressed(root / "npz/params.npz", w=W, t=W.T, text=np.array(["a"]))
    eqx.tree_serialise_leaves(root / "equinox/model.eqx", [W, W.T.astype(">i2"), 3])
    write_flax_parts(root / "flax", [{"a/w": W}, {"a/b": W[0]}])
    pytree_serialization.save({"w": jnp.array(W), "rest": ([jnp.ones(2)], None)}, root / "jax")
