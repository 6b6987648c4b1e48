"""Libraries that import Orbax run after `install()`, with or without it, each in a new process.

Real Orbax then reads what they wrote, in this one.
"""

import json

import numpy as np
import orbax.checkpoint as real
import pytest

from tests.orbax_api.test_install import HIDING_ORBAX, WITHOUT_ORBAX
from tests.support import scripts

pytestmark = pytest.mark.processes


INSTALL = """
import shardkeep.orbax
shardkeep.orbax.install()
import jax, jax.numpy as jnp
import orbax.checkpoint as ocp

def same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b), (a, b)
    jax.tree.map(np.testing.assert_array_equal, a, b)

def raises(kind, call):
    try:
        call()
    except kind:
        return True
"""

# `flax.training.checkpoints` imports TensorStore itself, through JAX's own serializer.
FLAX = """
import optax
from flax import nnx
from flax.training import checkpoints, orbax_utils, train_state

run = os.path.abspath("run")
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))

def state_of(value):
    params = {"kernel": jax.device_put(np.full((8, 2), value, "float32"), rows), "frozen": None}
    return train_state.TrainState.create(apply_fn=None, params=params, tx=adam).replace(step=value)

adam = optax.adam(0.1)
for step in (1, 2, 3):
    checkpoints.save_checkpoint(run, state_of(step), step, keep=2)
assert sorted(os.listdir(run)) == ["checkpoint_2", "checkpoint_3"]
restored = checkpoints.restore_checkpoint(run, state_of(0))
same(restored, state_of(3))
assert restored.params["kernel"].sharding == rows
assert checkpoints.restore_checkpoint(run, None, step=2)["step"] == 2
assert raises(ValueError, lambda: checkpoints.save_checkpoint(run, state_of(3), 3))
assert raises(ValueError, lambda: checkpoints.save_checkpoint(run, np.ones(2), 9))
assert raises(ValueError, lambda: checkpoints.save_checkpoint(run, {}, 9))

background = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(), timeout_secs=50)
checkpoints.save_checkpoint_multiprocess(
    run, state_of(4), 3, overwrite=True, keep=2, orbax_checkpointer=background
)
same(checkpoints.restore_checkpoint(run, state_of(0), orbax_checkpointer=background), state_of(4))

# Flax does not enforce a target's shape, and reads a bare array through the handler for one.
assert checkpoints.restore_checkpoint(run, state_of(0).replace(step=np.zeros(5))).step == 4
bare = ocp.Checkpointer(ocp.ArrayCheckpointHandler())
checkpoints.save_checkpoint(f"{run}_bare", np.arange(3), 1, orbax_checkpointer=bare)
same(checkpoints.restore_checkpoint(f"{run}_bare", None, orbax_checkpointer=bare), np.arange(3))

tree = {"state": state_of(5), "config": {"sizes": [2, 3]}}
options = ocp.CheckpointManagerOptions()
manager = ocp.CheckpointManager(f"{run}_managed", ocp.PyTreeCheckpointer(), options)
manager.save(0, tree, save_kwargs={"save_args": orbax_utils.save_args_from_target(tree)})
target = {"state": state_of(0), "config": {"sizes": [0, 0]}}
restore_args = orbax_utils.restore_args_from_target(target)
same(manager.restore(0, items=target, restore_kwargs={"restore_args": restore_args}), tree)

class Model(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)])

def plain(state):
    is_key = lambda x: jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, state)

state = nnx.state(Model(1))
checkpointer = ocp.StandardCheckpointer()
folder = ocp.test_utils.erase_and_create_empty(f"{run}_nnx")
checkpointer.save(folder / "state", state)
checkpointer.wait_until_finished()
same(plain(checkpointer.restore(folder / "state", nnx.state(Model(2)))), plain(state))
pure = nnx.restore_int_paths(checkpointer.restore(folder / "state"))
same(pure["layers"][0]["kernel"]["value"], state["layers"][0]["kernel"][...])
ocp.v1.save(folder / "v1", state)
same(plain(ocp.v1.load(folder / "v1", nnx.state(nnx.eval_shape(lambda: Model(2))))), plain(state))
"""

# Flax prunes the run as soon as `save` returns. Here the save has begun by then, and goes on after.
FLAX_OVERWRITE = """
import threading
from flax.training import checkpoints
from shardkeep.orbax._write.destination import OrbaxDestination

def write_late(self):
    begun.set()
    assert pruned.wait(100)
    return write(self)

def prune_once_begun(*args):
    assert begun.wait(100)
    before = sorted(os.listdir(run))
    try:
        prune(*args)
        assert len(before) == 2 and sorted(os.listdir(run)) == before
    finally:
        pruned.set()

run = os.path.abspath("run")
checkpoints.save_checkpoint(run, {"w": jnp.full(2, 1)}, 3)
begun, pruned = threading.Event(), threading.Event()
write, OrbaxDestination.write = OrbaxDestination.write, write_late
prune, checkpoints._remove_invalid_ckpts = checkpoints._remove_invalid_ckpts, prune_once_begun
background = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())
new = {"w": jnp.full(2, 2)}
checkpoints.save_checkpoint(run, new, 3, overwrite=True, orbax_checkpointer=background)
background.wait_until_finished()
assert os.listdir(run) == ["checkpoint_3"]
"""

GRAIN = """
import grain
from grain.checkpoint import CheckpointRestore, CheckpointSave

def batches():
    return iter(grain.MapDataset.range(100).shuffle(seed=1).batch(4).to_iter_dataset())

def loader():
    sampler = grain.samplers.IndexSampler(100, grain.sharding.NoSharding(), shuffle=True, seed=1)
    source = grain.sources.RangeDataSource(0, 100, 1)
    return iter(grain.DataLoader(data_source=source, sampler=sampler))

for fresh in (batches, loader):
    iterator, name = fresh(), fresh.__name__
    next(iterator)
    with ocp.CheckpointManager(name) as manager:
        params = ocp.args.StandardSave({"w": jnp.ones(2)})
        manager.save(1, args=ocp.args.Composite(params=params, data=CheckpointSave(iterator)))
        response = ocp.v1.save_checkpointables_async(f"{name}_v1", {"data": iterator, "step": 1})
        expected = next(iterator)
        response.result()

        resumed = fresh()
        manager.restore(1, args=ocp.args.Composite(data=CheckpointRestore(resumed)))
        same(next(resumed), expected)
    for path in (f"{name}_v1", f"{name}/1"):
        resumed = fresh()
        assert ocp.v1.load_checkpointables(path, {"data": resumed})["data"] is resumed
        same(next(resumed), expected)
"""

KERAS = """
os.environ |= {"KERAS_BACKEND": "jax", "KERAS_HOME": os.path.abspath("keras_home")}
import keras

def new_model():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="out")])
    model.compile(optimizer="sgd", loss="mse")
    return model

model, x, run = new_model(), np.ones((4, 2), "float32"), os.path.abspath("run")
callback = keras.callbacks.OrbaxCheckpoint(run, max_to_keep=2)
model.fit(x, x[:, :1], epochs=3, callbacks=[callback], verbose=0)
callback.wait_until_finished()
assert sorted(os.listdir(run)) == ["1", "2"]
np.save("kernel.npy", model.get_weights()[0])

loaded = keras.saving.load_model(run)
same(loaded.get_weights(), model.get_weights())
assert int(loaded.optimizer.iterations) == 3

# With a distribution, Keras makes a target from the checkpoint's metadata.
keras.distribution.set_distribution(keras.distribution.DataParallel())
spread = keras.saving.load_model(run)
spread.set_weights([np.zeros((2, 1)), np.zeros(1)])
spread.load_weights(run)
same(spread.get_weights(), model.get_weights())
assert len(spread.weights[0].value.devices()) == 8
"""


@pytest.mark.parametrize("orbax", ["", HIDING_ORBAX], ids=["under Orbax", "without it"])
def test_flax(tmp_path, orbax):
    scripts.run(orbax + INSTALL + FLAX, cwd=tmp_path)
    restored = real.PyTreeCheckpointer().restore(tmp_path / "run/checkpoint_3")
    np.testing.assert_array_equal(restored["params"]["kernel"], np.full((8, 2), 4))


@pytest.mark.parametrize("orbax", ["", HIDING_ORBAX], ids=["under Orbax", "without it"])
def test_flax_does_not_prune_an_overwrite_that_is_under_way(tmp_path, orbax):
    scripts.run(orbax + INSTALL + FLAX_OVERWRITE, cwd=tmp_path)
    assert real.PyTreeCheckpointer().restore(tmp_path / "run/checkpoint_3")["w"].tolist() == [2, 2]


@pytest.mark.parametrize("orbax", ["", WITHOUT_ORBAX], ids=["under Orbax", "without it"])
def test_grain(tmp_path, orbax):
    scripts.run(orbax + INSTALL + GRAIN, cwd=tmp_path)
    state = json.loads((tmp_path / "batches/1/data/process_0-of-1.json").read_text())
    assert state["next_index"] == 1
    assert real.v1.load_checkpointables(tmp_path / "batches_v1", {"step": 0}) == {"step": 1}


@pytest.mark.parametrize("orbax", ["", WITHOUT_ORBAX], ids=["under Orbax", "without it"])
def test_keras(tmp_path, orbax):
    scripts.run(orbax + INSTALL + KERAS, cwd=tmp_path)
    with real.v1.training.Checkpointer(tmp_path / "run") as checkpointer:
        loaded = checkpointer.load_checkpointables()
    [layers] = loaded["pytree"]["trainable_variables"].values()
    np.testing.assert_array_equal(layers["out"]["kernel"], np.load(tmp_path / "kernel.npy"))
    assert json.loads(loaded["model_config"]["config"])["class_name"] == "Sequential"
