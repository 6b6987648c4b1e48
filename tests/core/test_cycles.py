"""No call leaves arrays in a reference cycle, where they would hold device memory until Python's
collector happens to run.
"""

import asyncio
import contextlib
import gc

import jax
import numpy as np
import pytest
from flax import nnx

import shardkeep as sk
import shardkeep.orbax as ocp
from shardkeep import inspect, multihost, serialization
from shardkeep.orbax import v1
from shardkeep.sharding import FSDPShardingRule, MeshShardingHelper, TreePathShardingRule, explain
from tests.support.oracle import sharded

pytestmark = pytest.mark.slow


SHAPE = (8, 37)
SHARDING = sharded(["x"])
MESH = SHARDING.mesh
RULE = TreePathShardingRule((".*", jax.sharding.PartitionSpec("x")))


def array():
    return jax.device_put(np.ones(SHAPE, np.float32), SHARDING)


def state():
    return {"params": {"w": array()}, "host": np.ones(SHAPE, np.float32), "step": 3}


def unsaveable():
    return state() | {"x": object()}


def arrays_in_garbage():
    """The weights that only the cycle collector would free, or that such garbage refers to."""
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        queue = list(gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    found = []
    while queue:
        for part in gc.get_referents(queue.pop()):
            if issubclass(type(part), np.ndarray) or type(part).__name__ == "ArrayImpl":
                found += [part.shape] if part.shape[-1:] == SHAPE[-1:] else []
            elif type(part) in (dict, tuple) and not gc.is_tracked(part):
                queue.append(part)
    return found


def saved(path, tree=None):
    sk.save(path, state() if tree is None else tree)
    return path


class Loader:
    def __init__(self):
        self.state = state()

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def objects():
    tied = nnx.Param(array()) if hasattr(nnx, "Pytree") else {"value": array()}
    return {"a": tied, "b": tied, "data": sk.PerProcess(Loader())}


def training(path, **options):
    for _ in range(2):
        with sk.Checkpointer(path / "run", every=1, keep=sk.Last(2), **options) as ckpt:
            tree, last = ckpt.restore_or(state(), init=state)
            for step in range((last or 0) + 1, (last or 0) + 4):
                ckpt.maybe_save(step, tree, metrics={"loss": 1.0})
            ckpt.wait()
            ckpt.load(like=state())
            ckpt.load(sharding=RULE, mesh=MESH)


def following(path):
    saved(path / "1")
    ckpt = sk.Checkpointer(path)
    for step in ckpt.follow(timeout=0):
        ckpt.load(step, state())


def damaged_resume(path):
    saved(path / "1")
    for pack in saved(path / "2").glob("*.pack"):
        pack.write_bytes(bytes(pack.stat().st_size))
    with pytest.warns(RuntimeWarning, match="damaged"), sk.Checkpointer(path) as ckpt:
        ckpt.restore_or(state())


def orbax_checkpointers(path):
    with ocp.StandardCheckpointer() as standard:
        standard.save(path, state())
        standard.wait_until_finished()
        standard.restore(path, state())
        standard.restore(path)
    args = ocp.checkpoint_utils.construct_restore_args(state())
    ocp.PyTreeCheckpointer().restore(path, state(), restore_args=args)
    ocp.PyTreeCheckpointer().restore(path, state(), restore_args=args, transforms={})


def orbax_manager(path):
    with ocp.CheckpointManager(path) as manager:
        manager.save(0, args=ocp.args.Composite(state=ocp.args.StandardSave(state())))
        manager.wait_until_finished()
        manager.restore(0, args=ocp.args.Composite(state=ocp.args.StandardRestore(state())))


def orbax_v1(path):
    v1.save_async(path / "one", state()).result()
    v1.load(path / "one", state())
    v1.load_async(path / "one").result()
    with v1.training.Checkpointer(path / "run") as ckpt:
        ckpt.save(0, state())
        ckpt.load(0, state())


def orbax_trees(_):
    ocp.tree.deserialize_tree(ocp.tree.serialize_tree(state()), state())
    ocp.tree.from_flat_dict(ocp.tree.to_flat_dict(state()), state())
    ocp.apply_transformations(state(), {}, state())


def serializer(path):
    manager = serialization.GlobalAsyncCheckpointManager()
    manager.serialize_with_paths([array()], [str(path / "a")], on_commit_callback=lambda: None)
    manager.wait_until_finished()
    manager.deserialize_with_paths([SHARDING], [str(path / "a")])
    spec = serialization.get_tensorstore_spec(str(path / "b"))
    asyncio.run(serialization.async_serialize(array(), spec, primary_host=None))
    asyncio.run(serialization.async_deserialize(SHARDING, spec))


def mesh_helper(_):
    helper = MeshShardingHelper.from_mesh(MESH)
    tree = {"w": array()}
    helper.sjit(lambda x: x, in_shardings=(RULE,), out_shardings=RULE)(tree)
    shard, gather = helper.make_shard_and_gather_fns(tree, RULE)
    helper.apply_shard_and_gather_fns(gather, helper.apply_shard_and_gather_fns(shard, tree))
    helper.local_data_to_global_array({"w": np.ones(SHAPE, np.float32)})
    helper.match_sharding_rule(FSDPShardingRule("x"), tree)
    explain(RULE, tree, MESH)


def inspection(_):
    repr(inspect.tree_info(state()))
    inspect.print_array_stats()
    inspect.sharding_vis(array())
    inspect.sharding_info(SHARDING)
    inspect.simple_array_info(array())


def between_hosts(_):
    multihost.broadcast_one_to_all({"w": np.ones(SHAPE, np.float32)})
    multihost.all_gather({"w": np.ones(SHAPE, np.float32)})
    multihost.assert_equal({"w": np.ones(SHAPE, np.float32)})


def failing(call):
    def fail(path):
        try:
            call(path)
        except sk.CheckpointError:
            return
        pytest.fail("the call did not raise")

    return fail


MAPPING = sk.WeightMap([sk.MapRule("params/w", "w")], rest="keep")
CALLS = {
    "save and load": lambda path: sk.load(saved(path), state()),
    "save_async": lambda path: sk.save_async(path, state()).result(),
    "load to NumPy": lambda path: sk.load(saved(path)),
    "load by a spec": lambda path: sk.load(
        saved(path), sharding=jax.sharding.PartitionSpec("x"), mesh=MESH
    ),
    "load by a rule": lambda path: sk.load(saved(path), sharding=RULE, mesh=MESH),
    "load like, by a rule": lambda path: sk.load(saved(path), state(), sharding=RULE, mesh=MESH),
    "load by a mapping": lambda path: sk.load(saved(path), mapping=MAPPING, progress=True),
    "objects": lambda path: sk.load(saved(path, objects()), objects()),
    "open": lambda path: sk.open(saved(path))["params/w"][:],
    "convert": lambda path: sk.convert(state()["params"], path, to="safetensors"),
    "training": training,
    "incremental": lambda path: training(path, incremental=True),
    "local steps": lambda path: training(path, local=path / "local"),
    "following": following,
    "damaged resume": damaged_resume,
    "orbax checkpointers": orbax_checkpointers,
    "orbax manager": orbax_manager,
    "orbax v1": orbax_v1,
    "orbax trees": orbax_trees,
    "serializer": serializer,
    "mesh helper": mesh_helper,
    "inspection": inspection,
    "between hosts": between_hosts,
    "refused save": failing(lambda path: sk.save(path, unsaveable())),
    "failed save": failing(lambda path: sk.save(saved(path), state())),
    "failed save_async": failing(lambda path: sk.save_async(saved(path), state()).result()),
    "refused step": failing(lambda path: sk.Checkpointer(path).save(1, unsaveable())),
    "refused due step": failing(
        lambda path: sk.Checkpointer(path, every=1).maybe_save(1, unsaveable())
    ),
    "refused by orbax": failing(lambda path: ocp.PyTreeCheckpointer().save(path, unsaveable())),
    "refused by orbax's manager": failing(
        lambda path: ocp.CheckpointManager(path).save(0, args=ocp.args.PyTreeSave(unsaveable()))
    ),
    "refused by orbax v1": failing(lambda path: v1.save(path, unsaveable())),
    "failed in orbax": failing(lambda path: ocp.StandardCheckpointer().save(saved(path), state())),
    "failed conversion": failing(lambda path: sk.convert(state(), saved(path))),
    "failed resume": failing(
        lambda path: sk.Checkpointer(saved(path / "1").parent).restore_or(array())
    ),
    "failed load": failing(lambda path: sk.load(saved(path), state() | {"step": array()})),
    "absent load": failing(lambda path: sk.load(path, state())),
}


@contextlib.contextmanager
def no_collector():
    gc.disable()
    # What is there already is left out of the search, which makes it quick.
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        gc.enable()


@pytest.mark.parametrize("call", CALLS)
def test_no_array_is_left_to_the_collector(path, call):
    with no_collector():
        CALLS[call](path)
        assert arrays_in_garbage() == []


@pytest.mark.parametrize("make", [array, lambda: np.ones(SHAPE)])
def test_the_search_finds_an_array_in_a_cycle(make):
    with no_collector():
        cycle = [{"w": make()}]
        cycle.append(cycle)
        del cycle
        assert SHAPE in arrays_in_garbage()
