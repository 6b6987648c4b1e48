"""`python -m tests.support.old_orbax` writes the golden files of the Orbax that is installed."""

import importlib.metadata

import numpy as np

from tests.support.paths import DATA

GOLDEN = DATA / "golden" / "orbax"


def state():
    import ml_dtypes

    return {
        "layers": [np.arange(6, dtype=np.int32).reshape(2, 3), np.array([True, False])],
        "name": "été",
        "nothing": None,
        "params": {
            "half": np.linspace(-2, 2, 16).astype(ml_dtypes.bfloat16),
            "w": np.arange(1024, dtype=np.float32).reshape(32, 32) ** 0.5,
            "zeros": np.zeros((4, 4), np.float32),
        },
        "rate": 0.25,
        "step": 7,
    }


def write():
    import jax
    import orbax.checkpoint as ocp

    folder = GOLDEN.resolve() / importlib.metadata.version("orbax-checkpoint")
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",))
    tree = state()
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    tree["params"] = jax.device_put(tree["params"], sharding)
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(folder / "files", tree)
    manager = ocp.CheckpointManager(folder / "run", ocp.Checkpointer(ocp.PyTreeCheckpointHandler()))
    manager.save(7, tree)
    manager.wait_until_finished()
    if folder.name.startswith("0.4"):
        small = jax.tree_util.tree_map(
            lambda x: ocp.SaveArgs(aggregate=not isinstance(x, jax.Array)), tree
        )
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, write_tree_metadata=False)
        ocp.Checkpointer(handler).save(folder / "aggregated", tree, save_args=small)


if __name__ == "__main__":
    write()
