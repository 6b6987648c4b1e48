"""v1's calls, contexts and handlers. `test_v1_against_orbax.py` compares them with Orbax's."""

import asyncio
import dataclasses
import json
import pathlib
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from etils import epath
from orbax.checkpoint import v1 as real

import shardkeep as sk
import shardkeep.orbax as ocp
from shardkeep.orbax import v1
from tests.orbax_api import trees
from tests.support.jobs import Job, spread
from tests.support.oracle import sharded


def context_with(option, value, api=v1):
    context = group = api.Context()
    *path, last = option.split(".")
    for name in path:
        group = getattr(group, name)
    setattr(group, last, value)
    return context


def test_a_benchmarks_calls_save_and_load_a_sharded_tree(tmp_path):
    """It saves to a string and to a path, loads with the tree as target, and frees the result."""
    w = np.arange(32, dtype="float32").reshape(8, 4)
    tree = {"layer": {"w": jax.device_put(w, sharded(["x"]))}, "step": 3}
    for path in (str(tmp_path / "cache/0"), epath.Path(tmp_path) / str(0)):
        v1.save_pytree(path, tree)
        restored = v1.load_pytree(path, tree)
        assert restored["step"] == 3 and restored["layer"]["w"].sharding == sharded(["x"])
        np.testing.assert_array_equal(restored["layer"]["w"], w)
        restored["layer"]["w"].delete()
        np.testing.assert_array_equal(tree["layer"]["w"], w)


def test_a_context_is_copied_nested_and_fixed_while_entered(path):
    v1.save(path, {"a": 1, "b": 2})
    partial = context_with("pytree.loading.partial_load", True)
    copy = v1.Context(partial)
    with partial:
        assert v1.load(path, {"a": 0}) == {"a": 1}
        for change in (
            lambda: setattr(partial.pytree.loading, "partial_load", False),
            lambda: setattr(partial.array.saving.storage_options, "dtype", "int8"),
            lambda: setattr(partial, "checkpoint_layout", "auto"),
        ):
            with pytest.raises(RuntimeError, match="inside `with`"):
                change()
        copy.pytree.loading.partial_load = False
        with copy, pytest.raises(ValueError):
            v1.load(path, {"a": 0})
        with partial:
            assert v1.load_async(path, {"b": 0}).result() == {"b": 2}
        assert v1.load(path, {"a": 0}) == {"a": 1}
    partial.pytree_options.loading.partial_load = False
    with partial, pytest.raises(ValueError):
        v1.load(path, {"a": 0})


def test_numpys_scalars_are_saved(path):
    v1.save(path, [np.float32(1.5), np.int8(2), np.True_])
    assert [(type(x), x) for x in v1.load(path)] == [(float, 1.5), (int, 2), (bool, True)]


def test_classes_serve_as_targets_as_in_orbax(path):
    v1.save(path, [1, jnp.ones(2), jax.device_put(np.arange(8), sharded(["x"])), jnp.ones(1), "a"])

    def load(api):
        arrays = [api.arrays.AbstractArray, api.arrays.AbstractShardedArray, jax.ShapeDtypeStruct]
        return api.load(path, [float, *arrays, str])

    trees.assert_same(load(v1), load(real))


@pytest.mark.parametrize("api", [v1, real])
def test_load_and_broadcast_needs_a_target_with_shardings(path, api):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 4), ("replica", "model"))
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("model"))
    tree = {"w": jax.device_put(np.arange(8, dtype=np.float32), sharding)}
    api.save(path, tree)
    with context_with("array.loading.use_load_and_broadcast", True, api):
        assert api.load(path, tree)["w"].tolist() == list(range(8))
        for target in (None, {"w": jax.ShapeDtypeStruct((8,), np.float32)}):
            with pytest.raises(ValueError, match="sharding"):
                api.load(path, target)


def test_a_misspelt_option_is_an_error():
    with pytest.raises(AttributeError, match="partial_load"):
        v1.Context().pytree.loading.partial_restore = True


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("checkpoint_layout", "safetensors"),
        ("pytree.saving.pytree_metadata_options.support_rich_types", True),
        ("array.saving.enable_write_sharding_file", False),
        ("array.saving.use_ocdbt", False),
        ("array.saving.enable_replica_parallel_separate_folder", True),
        ("array.saving.array_metadata_store", object()),
        ("memory.regulator_options", object()),
        ("memory.serialization_status_callback", object()),
        ("multiprocessing.primary_host", 1),
        ("pathways.checkpointing_impl", ocp.pathways.CheckpointingImpl.PERSISTENCE),
        ("file.path_class", str),
    ],
)
def test_a_save_refuses_an_option_that_it_would_not_honour(tmp_path, option, value):
    with context_with(option, value), pytest.raises(sk.UnsupportedError, match="not covered"):
        v1.save(tmp_path / "ckpt", {"a": 1})
    assert not list(tmp_path.iterdir())


def test_a_load_never_makes_up_missing_data(path):
    v1.save(path, {"a": 1})
    lax = context_with("array.loading.raise_array_data_missing_error", False)
    with lax, pytest.raises(sk.UnsupportedError):
        v1.load(path)


def test_options_of_folders_chunks_and_the_commit_are_honoured(path):
    commits = []
    context = context_with("file.path_permission_mode", 0o700)
    context.asynchronous.post_finalization_callback = lambda: commits.append(path.exists())
    context.array.saving.storage_options.chunk_byte_size = 1024
    with v1.Context(context):
        v1.save(path, {"w": jnp.ones((64, 64))})
    assert commits == [True] and path.stat().st_mode & 0o777 == 0o700
    assert np.prod(real.metadata(path).metadata["w"].storage_metadata.chunk_shape) * 4 <= 1024


@dataclasses.dataclass
class Point:
    x: int
    weights: object


def point_handler(api):
    """One that writes a file of its own, and hands an array to the handler of trees."""

    class PointHandler:
        async def save(self, directory, point):
            x, inner = point.x, await api.handlers.PyTreeHandler().save(directory, [point.weights])

            async def write():
                await inner
                if api.multihost.is_primary_host(0):
                    (await directory.await_creation() / "x.txt").write_text(str(x))

            return write()

        async def load(self, directory, abstract=None):
            inner = await api.handlers.PyTreeHandler().load(directory)

            async def read():
                return Point(int((directory / "x.txt").read_text()), (await inner)[0])

            return read()

        async def metadata(self, directory):
            return "a point"

        def is_handleable(self, value):
            return isinstance(value, Point)

        def is_abstract_handleable(self, value):
            return value is Point

    registry = api.handlers.local_registry().add(PointHandler)
    registry.add(api.handlers.JsonHandler, checkpointable_name="config")
    return context_with("checkpointables.registry", registry, api)


@pytest.mark.parametrize(("writer", "reader"), [(v1, v1), (v1, real), (real, v1)])
def test_users_handlers_are_found_by_value_by_name_and_by_the_record(path, writer, reader):
    with point_handler(writer):
        point = Point(3, np.arange(2))
        response = writer.save_checkpointables_async(path, {"p": point, "config": {"a": (1, None)}})
        point.x = 4
        response.result()
    assert json.loads((path / "config/data.json").read_text()) == {"a": [1, None]}
    with point_handler(reader):
        assert reader.checkpointables_metadata(path).metadata == {"p": "a point", "config": None}
        for targets in (None, {"p": Point, "config": None}):
            loaded = reader.load_checkpointables(path, targets)
            assert (loaded["p"].x, loaded["p"].weights.tolist()) == (3, [0, 1])
            assert loaded["config"] == {"a": [1, None]}


def test_a_registry_refuses_instances_and_second_entries():
    registry = v1.handlers.local_registry()
    for handler, name in [
        (v1.handlers.JsonHandler(), "a"),
        (v1.handlers.JsonHandler, None),
        (Point, "state"),
    ]:
        with pytest.raises(ValueError):
            registry.add(handler, checkpointable_name=name)
    registry.add(Point, checkpointable_name="mine")
    assert registry.get("mine") is Point and not v1.handlers.global_registry().has("mine")


class Counter:
    def __init__(self, count, before_writing=lambda: None):
        self.count, self.before_writing = count, before_writing

    async def save(self, directory):
        count = self.count

        async def write():
            await asyncio.to_thread(self.before_writing)
            file = await (directory / f"{jax.process_index()}.txt").await_creation()
            file.write_text(str(count))

        return write()

    async def load(self, directory):
        async def read():
            self.count = int((directory / f"{jax.process_index()}.txt").read_text())

        return read()


def test_an_object_writes_in_the_background_and_under_the_commit(path):
    go, told = threading.Event(), []
    response = v1.save_checkpointables_async(path, {"counter": Counter(5, go.wait), "state": [1]})
    response.on_complete(told.append)
    with pytest.raises(TimeoutError):
        response.result(timeout=0.01)
    assert not path.exists() and not told
    go.set()
    assert response.result() is None
    response.on_complete(told.append)
    assert told and set(told) == {None}

    counter = Counter(0)
    assert isinstance(counter, v1.StatefulCheckpointable)
    loaded = v1.load_checkpointables_async(path, {"counter": counter, "state": None}).result()
    assert loaded == {"counter": counter, "state": [1]} and counter.count == 5
    assert real.load_checkpointables(path, {"counter": Counter(0)})["counter"].count == 5
    with pytest.raises(ValueError, match="pass that object"):
        v1.load_checkpointables(path)


def test_an_object_that_fails_leaves_the_old_checkpoint(path):
    v1.save(path, [1])
    broken = {"state": [2], "counter": Counter(0, lambda: 1 / 0)}
    response, told = v1.save_checkpointables_async(path, broken, overwrite=True), []
    with pytest.raises(ZeroDivisionError):
        response.result()
    response.on_complete(told.append)
    assert v1.load(path) == [1] and not told and list(path.parent.iterdir()) == [path]


def test_calls_work_inside_a_running_event_loop(path):
    async def notebook_cell():
        v1.save_checkpointables(path, {"counter": Counter(5), "state": [1]})
        return v1.load_checkpointables(path, {"counter": Counter(0)})["counter"].count

    assert asyncio.run(notebook_cell()) == 5


@pytest.mark.parametrize("name", ["", ".", "..", "../out", "a/b", "metrics", "AUTO", 3])
def test_a_name_that_is_no_folder_of_its_own_is_refused(tmp_path, name):
    with pytest.raises(ValueError):
        v1.save_checkpointables(tmp_path / "ckpt", {name: [1]})
    assert not list(tmp_path.iterdir())


def test_damage_is_not_reported_as_a_missing_key(path):
    weights = np.random.default_rng(0).bytes(1 << 16)
    v1.save(path, {"w": np.frombuffer(weights, np.uint8)})
    file = max((one for one in path.rglob("*") if one.is_file()), key=lambda f: f.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    for load in (v1.load, v1.load_checkpointables):
        with pytest.raises(sk.CorruptError):
            load(path)


def test_a_placeholder_is_not_read_and_an_abstract_mesh_means_the_current_one(path):
    v1.save(path, {"a": jnp.arange(8), "b": jnp.ones(2)})
    mesh = sharded(["x"]).mesh
    abstract = jax.ShapeDtypeStruct(
        (8,), "int32", sharding=jax.NamedSharding(mesh.abstract_mesh, jax.P("x"))
    )
    with jax.set_mesh(mesh):
        loaded = v1.load(path, {"a": abstract, "b": v1.PLACEHOLDER})
    assert loaded["a"].sharding == sharded(["x"]) and loaded["b"] is v1.PLACEHOLDER


def test_a_load_in_another_thread_has_the_callers_mesh_and_64_bit_dtypes(path):
    v1.save(path, {"a": np.arange(8) << 40})
    mesh = sharded(["x"]).mesh
    rows = jax.NamedSharding(mesh.abstract_mesh, jax.P("x"))

    async def notebook_cell():
        return v1.load(path, target)

    with jax.set_mesh(mesh), jax.enable_x64(True):
        target = {"a": jax.ShapeDtypeStruct((8,), "int64", sharding=rows)}
        for loaded in (v1.load_async(path, target).result(), asyncio.run(notebook_cell())):
            assert loaded["a"].sharding == sharded(["x"])
            np.testing.assert_array_equal(loaded["a"], np.arange(8) << 40, strict=True)


def test_shardkeeps_own_format_loads_with_its_top_keys_as_names(path):
    sk.save(path, {"state": {"w": np.arange(3)}, "step": 7}, metadata={"run": "a"})
    assert v1.load(path)["step"] == 7 and not v1.is_orbax_checkpoint(path)
    assert v1.load(path, {"w": jnp.zeros(3)}, checkpointable_name="state")["w"].dtype == "float32"
    assert v1.load_checkpointables(path, {"step": None}) == {"step": 7}
    described = v1.checkpointables_metadata(path)
    assert described.metadata["state"]["w"].shape == (3,) and described.custom_metadata == {
        "run": "a"
    }
    assert v1.metadata(path, "state").metadata.keys() == {"w"}
    for call in (v1.load, v1.metadata):
        with pytest.raises(v1.errors.InvalidLayoutError):
            call(path, checkpointable_name="other")


@pytest.mark.parametrize("api", [v1, real])
@pytest.mark.parametrize("layout", ["safetensors", "auto"])
def test_the_safetensors_layout(tmp_path, api, layout):
    w, file = np.arange(16, dtype="float32").reshape(8, 2), tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"a.w": w, "a.b": w[0]}, file, metadata={"format": "np"})
    with api.Context(checkpoint_layout=layout):
        for path in (file, tmp_path):
            loaded = api.load(path)
            assert loaded.keys() == {"a.w", "a.b"} and type(loaded["a.w"]) is np.ndarray
        described = api.metadata(file)
        assert described.metadata["a.w"] == jax.ShapeDtypeStruct((8, 2), "float32")
        assert described.custom_metadata == {"format": "np"}
        assert api.load(file, described)["a.w"].sharding.is_fully_replicated

        target = {"a.w": jax.ShapeDtypeStruct((8, 2), "bfloat16", sharding=sharded(["x"]))}
        [loaded] = api.load(file, target).values()
        assert (loaded.dtype, loaded.sharding) == ("bfloat16", sharded(["x"]))
        np.testing.assert_array_equal(loaded, w)
        for error, call in [
            (KeyError, lambda: api.load(file, {"absent": w})),
            (ValueError, lambda: api.load(file, {"a.b": w})),
            (NotImplementedError, lambda: api.load_checkpointables(file)),
            (api.errors.InvalidLayoutError, lambda: api.load(tmp_path / "no.safetensors")),
        ]:
            with pytest.raises(error):
                call()
    with api.Context(checkpoint_layout="safetensors"):
        np.testing.assert_array_equal(api.load_async(file).result()["a.w"], w)


def test_a_bucket(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    url = f"{s3.url}/ckpt"
    v1.save_checkpointables(url, {"state": {"w": jnp.arange(4)}, "counter": Counter(5)})
    assert v1.is_orbax_checkpoint(url) and not v1.is_orbax_checkpoint(f"{url}/state")
    assert v1.load(url)["w"].tolist() == [0, 1, 2, 3]
    assert v1.load_checkpointables(url, {"counter": Counter(0)})["counter"].count == 5
    with pytest.raises(ValueError, match="exists"):
        v1.save(url, [1])


def save_and_load_together(rank, folder):
    folder, w = pathlib.Path(folder), np.arange(16).reshape(8, 2)
    meet = lambda: asyncio.run(v1.multihost.sync_global_processes("written", operation_id="1"))  # noqa: E731
    state = {"w": spread(w, ["x"]), "step": 3}
    with point_handler(v1):
        named = {"state": state, "counter": Counter(rank, meet), "p": Point(1, state["w"])}
        response = v1.save_checkpointables_async(folder / "all", named)
        ocp.multihost.sync_global_processes("meanwhile")
        response.result()
        targets = {"state": {"w": spread(w * 0), "step": 0}, "counter": Counter(-1), "p": None}
        loaded = v1.load_checkpointables(folder / "all", targets)
    np.testing.assert_array_equal(loaded["state"]["w"], w)
    assert loaded["counter"].count == rank and loaded["p"].weights.sharding == state["w"].sharding
    assert ocp.multihost.is_jax_distributed_client_initialized()
    assert ocp.multihost.broadcast_one_to_all({"rank": rank + 5})["rank"] == 5

    # A tree that only one process cannot save fails in all, and their next save is in step again.
    with pytest.raises(ValueError if rank else sk.PeerError):
        v1.save(folder / "refused", {"a": object() if rank else 1})
    v1.save(folder / "next", [1])

    # So does a load in the background, and others may overlap it.
    failing = v1.load_async(folder / "next", [0, 0] if rank else [0])
    assert v1.load(folder / "next") == [1]
    with pytest.raises(ValueError if rank else sk.PeerError):
        failing.result()
    assert v1.load_checkpointables_async(folder / "next").result() == {"state": [1]}

    alone = v1.options.MultiprocessingOptions(primary_host=rank, active_processes={rank})
    with v1.Context(multiprocessing_options=alone):
        v1.save(folder / f"own{rank}", [rank])
        assert v1.load(folder / f"own{rank}") == [rank]


@pytest.mark.processes
def test_several_processes(tmp_path):
    with Job(2) as job:
        job.run(save_and_load_together, str(tmp_path))
    loaded = real.load(tmp_path / "all", {"w": np.zeros((8, 2), int), "step": 0})
    np.testing.assert_array_equal(loaded["w"], np.arange(16).reshape(8, 2))
