"""What programs rely on in Orbax's checkpointers. Most tests run on Orbax too, as a check."""

import copy
import dataclasses
import enum
import os
import pickle
import stat
import threading
import types

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as orbax
import pytest
import tensorstore
from flax import nnx
from flax.training import orbax_utils
from flax.training.train_state import TrainState

import shardkeep as sk
import shardkeep.orbax as ours
from tests.orbax_api.trees import Layer, Nothing, Pair, assert_same, outcome
from tests.support import internals
from tests.support.oracle import abstract, flip, sharded, weights

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")


@pytest.fixture(params=[ours, orbax], ids=["ours", "orbax"])
def ocp(request):
    return request.param


def state():
    return {"params": {"w": jax.device_put(weights((8, 4)), sharded(["x"]))}, "step": 3}


def saved(ocp, path, tree=None, **options):
    ocp.PyTreeCheckpointer().save(path, state() if tree is None else tree, **options)
    return path


def test_flax_finds_a_file_by_which_it_knows_the_format(ocp, path):
    assert {"_METADATA", "manifest.ocdbt"} <= set(os.listdir(saved(ocp, path)))


def test_items_are_folders_and_a_checkpoint_takes_more_files(ocp, path):
    checkpointer = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
    items = {"model_params": ocp.args.StandardSave(state()), "config": ocp.args.JsonSave([1])}
    checkpointer.save(path, ocp.args.Composite(**items))
    (path / "notes.json").write_text("{}")
    (path / "model_params" / "network.json").write_text("{}")
    assert (path / "config" / "metadata").read_text() == "[1]"
    assert_same(dict(checkpointer.restore(path)), {"config": [1], "model_params": state()})
    assert_same(ocp.PyTreeCheckpointer().restore(path / "model_params"), state())


def test_only_the_standard_checkpointer_saves_in_the_background(tmp_path, request):
    gate = threading.Event()
    patch = internals.ORBAX_WRITE.before(lambda: gate.wait(60))
    patch.start()
    request.addfinalizer(patch.stop)
    tree = state() | {"host": np.arange(3)}
    ours.StandardCheckpointer().save(tmp_path / "later", tree)
    assert not (tmp_path / "later").exists()
    tree["params"]["w"].delete()
    tree["host"][:] = 0
    threading.Timer(0.05, gate.set).start()
    # Another checkpointer, and no wait.
    got = ours.StandardCheckpointer().restore(tmp_path / "later")
    assert_same(got, {"host": np.arange(3)} | state())
    assert (saved(ours, tmp_path / "now") / "_METADATA").exists()


def test_the_types_of_errors(ocp, path):
    tree, standard = ocp.PyTreeCheckpointer(), ocp.StandardCheckpointer()
    for checkpointer in (tree, standard):
        with pytest.raises(FileNotFoundError):
            checkpointer.restore(path)
        with pytest.raises(ValueError):
            checkpointer.save(f"{path}-empty", {})
    # Each has a folder of its own, which Orbax may go on creating after it has raised.
    for number, item in enumerate([jnp.ones(2), 3, {"name": "text"}]):
        with pytest.raises(ValueError):
            standard.save(f"{path}-{number}", item)
    with pytest.raises(TypeError):
        ocp.Checkpointer(ocp.ArrayCheckpointHandler()).save(path, state())
    with pytest.raises(TypeError):
        tree.save(path, state(), custom_metadata={"set": {1}})
    saved(ocp, path)
    for checkpointer in (tree, standard):
        with pytest.raises(ValueError, match="exists"):
            checkpointer.save(path, state())
    with pytest.raises(ValueError, match="do not match"):
        standard.restore(path, {"step": 0})
    unfinished = path.rename(f"{path}.orbax-checkpoint-tmp")
    with pytest.raises(ValueError, match="incomplete"):
        tree.restore(unfinished)


def test_errors_are_shardkeeps_too_and_name_the_leaf(path):
    checkpointer = ours.PyTreeCheckpointer()
    with pytest.raises(sk.UnsupportedError, match="params/f"):
        checkpointer.save(path, {"params": {"f": object()}})
    with pytest.raises(sk.AlreadyExistsError):
        saved(ours, saved(ours, path))
    wider = {"params": {"w": jnp.zeros((8, 5))}, "step": 0}
    with pytest.raises(sk.MismatchError, match=r"params/w: .*\(8, 4\).*\(8, 5\).*strict=False"):
        ours.StandardCheckpointer().restore(path, wider)
    with pytest.raises(sk.MismatchError, match=r"checkpoint +new\n.*target +step"):
        checkpointer.restore(path, {"params": {"w": 0}, "new": 0})


def test_a_forced_save_that_fails_leaves_the_old_checkpoint(path):
    with pytest.raises(ValueError):
        saved(ours, saved(ours, path), {"bad": object()}, force=True)
    assert_same(ours.PyTreeCheckpointer().restore(path), state())
    assert os.listdir(path.parent) == [path.name]


def test_a_flipped_bit_is_refused(path):
    saved(ours, path, {"w": weights((256, 256))})
    largest = max(filter(os.path.isfile, path.rglob("*")), key=os.path.getsize)
    flip(largest, largest.stat().st_size // 2)
    with pytest.raises(sk.CorruptError):
        ours.PyTreeCheckpointer().restore(path)


def test_metadata_as_brax_and_gemma_read_it(ocp, path):
    checkpointer = ocp.PyTreeCheckpointer()
    found = checkpointer.metadata(saved(ocp, path, custom_metadata={"run": "a"}))
    leaf = found.item_metadata.tree["params"]["w"]
    assert (leaf.name, leaf.shape, leaf.dtype) == ("params.w", (8, 4), np.float32)
    assert leaf.sharding.to_jax_sharding() == sharded(["x"])
    assert isinstance(leaf, ocp.metadata.ArrayMetadata) and found.custom_metadata == {"run": "a"}
    args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), found.item_metadata)
    got = checkpointer.restore(path, ocp.args.PyTreeRestore(restore_args=args), item=None)
    assert_same(got, jax.tree.map(np.asarray, state()))


def test_a_step_of_items_is_no_tree(ocp, path):
    """Gemma looks in `default` when it gets no metadata."""
    composite = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
    composite.save(path, ocp.args.Composite(default=ocp.args.PyTreeSave(state())))
    assert ocp.PyTreeCheckpointer().metadata(path).item_metadata is None
    with pytest.raises(FileNotFoundError):
        ocp.PyTreeCheckpointer().restore(path)


def test_metadata_as_openpi_and_penzai_read_it(path):
    checkpointer = ours.PyTreeCheckpointer()
    found = checkpointer.metadata(saved(ours, path, {"params": state()["params"]}))
    item = {"params": found["params"]}
    args = jax.tree.map(
        lambda _: ours.ArrayRestoreArgs(sharding=sharded(), dtype=jnp.float16), item
    )
    want = {"params": {"w": jax.device_put(weights((8, 4), np.float16), sharded())}}
    assert_same(checkpointer.restore(path, ours.args.PyTreeRestore(item, args)), want)
    mapped = jax.tree.map(lambda _: args["params"]["w"], found.item_metadata)
    assert_same(checkpointer.restore(path, restore_args=mapped), want)
    assert list(found) == list(found.keys()) == ["params"] and found.get("other") is None
    assert ours.metadata.RootMetadata(custom_metadata={"version": 2})["version"] == 2
    for described in (found, found.item_metadata):
        constructed = ours.checkpoint_utils.construct_restore_args(described)
        got = checkpointer.restore(path, restore_args=constructed)
        assert_same(got, {"params": state()["params"]})


def test_without_a_target_arrays_go_where_they_were(ocp, path):
    assert_same(ocp.PyTreeCheckpointer().restore(saved(ocp, path)), state())
    noted = path / "_sharding"
    noted.write_text(noted.read_text().replace("7", "70"))
    for checkpointer in (ocp.PyTreeCheckpointer(), ocp.StandardCheckpointer()):
        with pytest.raises(ValueError):
            checkpointer.restore(path)
    args = ocp.args.StandardRestore(fallback_sharding=sharded())
    got = ocp.Checkpointer(ocp.StandardCheckpointHandler()).restore(path, args)
    assert got["params"]["w"].sharding == sharded()


@pytest.mark.parametrize("text", ["[", "[1]", '{"cGFyYW1zLnc=": "{}"}'])
def test_a_damaged_note_of_shardings_matters_only_without_a_target(path, text):
    (saved(ours, path) / "_sharding").write_text(text)
    with pytest.raises(sk.CorruptError, match="_sharding"):
        ours.StandardCheckpointer().restore(path)
    assert_same(ours.StandardCheckpointer().restore(path, state()), state())


def test_flaxs_restore_leaves_the_stored_shape(ocp, path):
    target = {"params": {"w": jnp.zeros((2, 3))}, "step": 0, "absent": None}
    args = ocp.checkpoint_utils.construct_restore_args(target, set_global_shape=False)
    transforms = {"absent": ocp.Transform(use_fallback=True)}
    got = ocp.PyTreeCheckpointer().restore(
        saved(ocp, path), item=target, restore_args=args, transforms=transforms
    )
    assert_same(got, {"absent": None, "params": {"w": jnp.asarray(weights((8, 4)))}, "step": 3})


def test_integer_keys_come_back_as_strings_without_a_target(ocp, path):
    tree = {"layers": {0: 1.0, 10: (2.0,)}, "pair": Pair(1, Nothing())}
    checkpointer = ocp.PyTreeCheckpointer()
    want = {"layers": {"0": 1.0, "10": [2.0]}, "pair": {"first": 1, "second": None}}
    assert_same(checkpointer.restore(saved(ocp, path, tree)), want)
    assert_same(checkpointer.restore(path, tree), tree)


def test_a_targets_leaves_may_be_shardings(ocp, path):
    shardings = Layer(sharded([None, "x"], (4,)), sharded([], (4,)))
    args = jax.tree.map(lambda sharding: ocp.ArrayRestoreArgs(sharding=sharding), shardings)
    tree = Layer(weights((2, 4)), weights((3,)))
    got = ocp.PyTreeCheckpointer().restore(
        saved(ocp, path, tree), args=ocp.args.PyTreeRestore(shardings, restore_args=args)
    )
    assert_same(got, jax.device_put(tree, shardings))


def test_an_array_without_elements_is_refused(ocp, path):
    with pytest.raises(ValueError):
        saved(ocp, path, {"w": jnp.zeros((0, 3))})


def test_a_relative_path_is_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_same(ours.PyTreeCheckpointer().restore(saved(ours, "run/final")), state())
    assert (tmp_path / "run" / "final").is_dir()


def test_transforms_rename_change_and_keep_leaves(ocp, path):
    old = {"layer_0": np.ones(2), "layer_1": np.zeros(2), "kept": 1, "scaled": 2, "dropped": 3}
    new = {"block_0": np.empty(2), "block_1": np.empty(2), "kept": 10, "scaled": 0, "fresh": 20}
    transforms = {
        r"block_(\d)": ocp.Transform(original_key=r"layer_\1"),
        "kept": ocp.Transform(use_fallback=True),
        "scaled": ocp.Transform(value_fn=lambda value: 2 * value),
    }
    want = {"block_0": np.ones(2), "block_1": np.zeros(2), "fresh": 20, "kept": 10, "scaled": 4}
    args = ocp.checkpoint_utils.construct_restore_args(new)
    checkpointer = ocp.PyTreeCheckpointer()
    assert_same(checkpointer.restore(saved(ocp, path, old), new, args, transforms), want)
    transforms["fresh"] = ocp.Transform(
        multi_value_fn=lambda _, tree: tree["dropped"] + tree["kept"]
    )
    assert_same(ocp.apply_transformations(old, transforms, new), want | {"fresh": 4})
    with pytest.raises(ValueError):
        checkpointer.restore(path, new, args, {"fresh": ocp.Transform(original_key="gone")})


def test_transforms_refuse_two_leaves_of_one_name(path):
    saved(ours, path, {"a/b": 1, "a": {"b": 2}})
    with pytest.raises(sk.MismatchError, match="two leaves named 'a/b'"):
        ours.PyTreeCheckpointer().restore(path, {"a/b": 0}, {"a/b": ours.RestoreArgs()}, {})


def test_a_class_that_is_no_pytree_is_refused_by_the_save(ocp, path):
    """No target could restore it."""
    config = dataclasses.make_dataclass("Config", ["rate"])
    with pytest.raises(ValueError, match="Config"):
        saved(ocp, path, {"config": config(0.1)})


class Part(enum.IntEnum):
    ENCODER = 1


def test_the_containers_of_libraries_are_stored_as_orbax_stores_them(tmp_path):
    params = flax.core.freeze({"dense": {"kernel": jnp.ones((2, 2))}})
    tree = {
        "linen": TrainState.create(apply_fn=None, params=params, tx=optax.adamw(0.1)),
        "nnx": nnx.State({"layers": {0: {"bias": nnx.Param(jnp.ones(2))}}}),
        "keys": [{Part.ENCODER: jnp.ones(1)}, {(1, "a"): jnp.ones(1)}, {0.5: jnp.ones(1)}],
    }
    for ocp in (ours, orbax):
        args = jax.tree.map(lambda _, ocp=ocp: ocp.SaveArgs(dtype=np.dtype("float16")), tree)
        saved(ocp, tmp_path / ocp.__name__, tree, save_args=args)
    plain = orbax.PyTreeCheckpointer().restore(tmp_path / orbax.__name__)
    for reader, writer in [(ours, orbax), (orbax, ours), (ours, ours)]:
        path = tmp_path / writer.__name__
        assert_same(reader.PyTreeCheckpointer().restore(path), plain)
        got = reader.StandardCheckpointer().restore(path, tree)
        assert_same(jax.tree.flatten(got), jax.tree.flatten(tree))


def test_arguments_that_flax_makes_with_orbax_itself_are_honoured(path):
    halved = jax.tree.map(lambda _: orbax.SaveArgs(dtype=np.float16), {"w": 0, "host": 0})
    saved(ours, path, {"w": weights((8, 4)), "host": jnp.ones(2)}, save_args=halved)
    stored = weights((8, 4)).astype(np.float16).astype(np.float32)
    want = {"host": np.ones(2, np.float16), "w": jax.device_put(stored, sharded(["x"]))}
    args, checkpointer = orbax_utils.restore_args_from_target(want), ours.PyTreeCheckpointer()
    assert isinstance(args["w"], orbax.ArrayRestoreArgs)
    assert_same(checkpointer.restore(path, want, args), want)
    assert_same(checkpointer.restore(path, want, args, transforms={}), want)
    with pytest.raises(TypeError, match="install"):
        checkpointer.restore(path, args=orbax.args.PyTreeRestore(want, args))


def test_what_a_killed_deletion_left_is_refused(path):
    checkpointer = ours.Checkpointer(ours.CompositeCheckpointHandler())
    checkpointer.save(path, ours.args.Composite(config=ours.args.JsonSave(1)))
    (path / "commit_success.txt").rename(path / "deleted.orbax-checkpoint-tmp")
    with pytest.raises(ValueError, match="incomplete"):
        checkpointer.restore(path)


@pytest.mark.parametrize("name", ["", "..", "../beside", "a/b", "_CHECKPOINT_METADATA"])
def test_an_items_name_must_be_fit_for_a_folder(path, name):
    items = ours.args.Composite(**{name: ours.args.JsonSave(1)})
    with pytest.raises(ValueError):
        ours.Checkpointer(ours.CompositeCheckpointHandler()).save(path, items)
    assert not os.listdir(path.parent)


def test_a_layout_is_restored_on_request(ocp, path):
    layout = jax.experimental.layout.Layout(major_to_minor=(1, 0))
    place = jax.experimental.layout.Format(layout, sharded(["x"]))
    target = {"params": {"w": abstract(weights((8, 4)), place)}, "step": 0}
    checkpointer = ocp.Checkpointer(ocp.StandardCheckpointHandler())
    saved(ocp, path)
    for wanted, order in [(True, (1, 0)), (False, (0, 1))]:
        got = checkpointer.restore(path, ocp.args.StandardRestore(target, support_layout=wanted))
        assert got["params"]["w"].format.layout.major_to_minor == order
        np.testing.assert_array_equal(got["params"]["w"], weights((8, 4)))


TREES = [
    {"a": {"b": 1, "c": [3, (4,)]}, "n": {2: 5}},
    {"layer": Layer(1, Pair(2, 3)), "none": None, "empty": {}},
    [{"a": 1}, 2],
    7,
]


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("keep", [False, True])
def test_functions_on_trees(tree, keep):
    def results(ocp):
        plain = ocp.tree.serialize_tree(tree, keep)
        flat = ocp.tree.to_flat_dict(tree, keep_empty_nodes=keep)
        joined = ocp.tree.to_flat_dict(tree, "/")
        rebuilt = ocp.tree.from_flat_dict(flat), ocp.tree.from_flat_dict(joined, tree, "/")
        return plain, flat, joined, rebuilt, ocp.tree.deserialize_tree(plain, tree, keep)

    assert_same(results(ours), results(orbax))


def test_trees_intersect_and_merge(ocp):
    first, second = {"a": {"b": 1, "c": 2}, "d": 3}, {"a": {"b": 10}, "e": 20}
    assert ocp.transform_utils.intersect_trees(first, second) == {"a": {"b": 10}}
    assert ocp.merge_trees(first, second) == {"a": {"b": 10, "c": 2}, "d": 3, "e": 20}


def test_abstract_leaves():
    tree = state() | {"key": jax.random.key(0), "host": np.ones(2)}
    got, want = (jax.tree.map(ocp.tree.to_shape_dtype_struct, tree) for ocp in (ours, orbax))
    assert got == want


def test_a_composite_is_a_frozen_mapping_with_attributes(ocp):
    items = ocp.args.Composite(state=1, keys=2)
    assert (items.state, items["keys"], list(items.keys())) == (1, 2, ["state", "keys"])
    assert dict(items | {"more": 3}) == {"state": 1, "keys": 2, "more": 3}
    assert dict(items & {"state": 0}) == {"state": 1} and items.get("other") is None
    with pytest.raises(KeyError):
        _ = items.other
    with pytest.raises(ValueError):
        items.state = 2


def test_a_composite_can_be_copied():
    items = ours.args.Composite(state=[1])
    assert copy.deepcopy(items) == pickle.loads(pickle.dumps(items)) == items


def test_an_items_name_fixes_its_handler(tmp_path):
    def calls(ocp):
        args, path = ocp.args, tmp_path / ocp.__name__
        tree, text = args.PyTreeSave({"a": 1}), args.JsonSave([1])
        named = ocp.Checkpointer(
            ocp.CompositeCheckpointHandler("one", two=ocp.JsonCheckpointHandler())
        )
        registry = ocp.DefaultCheckpointHandlerRegistry()
        registry.add(None, args.JsonSave, ocp.JsonCheckpointHandler("other.json"))
        general = ocp.Checkpointer(ocp.CompositeCheckpointHandler(handler_registry=registry))
        yield outcome(named.save, path / "0", args.Composite(three=text))
        yield outcome(named.save, path / "1", args.Composite(two=tree))
        yield outcome(named.save, path / "2", args.Composite(one=tree, two=text))
        yield outcome(named.save, path / "3", args.Composite(one=text))
        yield outcome(named.save, path / "4", args.Composite())
        yield outcome(named.restore, path / "2", args.Composite(two=None))
        yield outcome(named.restore, path / "2", args.Composite(three=args.JsonRestore()))
        yield outcome(general.restore, path / "2", args.Composite(two=None))
        yield outcome(general.metadata, path / "2")
        yield outcome(general.metadata, path / "absent")
        yield outcome(general.save, path / "5", args.Composite(any=text))
        yield outcome((path / "5" / "any" / "other.json").read_text)
        yield outcome(registry.add, None, args.JsonSave)
        yield outcome(registry.get, "any", args.PyTreeSave)
        yield outcome(ocp.CompositeCheckpointHandler, "one", handler_registry=registry)

    for number, (got, want) in enumerate(zip(calls(ours), calls(orbax), strict=True)):
        got.assert_agrees_with(want, f"call {number}")


def test_options_are_honoured(path):
    seen = []
    with ours.StandardCheckpointer(
        async_options=ours.AsyncOptions(
            post_finalization_callback=lambda: seen.append(path.exists())
        ),
        file_options=ours.options.FileOptions(path_permission_mode=0o750),
        temporary_path_class=ours.path.atomicity.CommitFileTemporaryPath,
        restore_concurrent_gb=1,
    ) as checkpointer:
        checkpointer.save(path, state())
        assert_same(checkpointer.restore(path), state())
    assert seen == [True] and stat.S_IMODE(path.stat().st_mode) == 0o750


@pytest.mark.parametrize(
    "call",
    [
        lambda _: ours.PyTreeCheckpointHandler("other"),
        lambda _: ours.PyTreeCheckpointHandler(type_handler_registry=object()),
        lambda _: ours.StandardCheckpointer(temporary_path_class=Layer),
        lambda _: ours.StandardCheckpointer(checkpoint_metadata_store=object()),
        lambda _: ours.StandardCheckpointer(
            pytree_metadata_options=types.SimpleNamespace(support_rich_types=True)
        ),
        lambda path: ours.PyTreeCheckpointer(primary_host=1).save(path, state(), force=True),
        lambda path: ours.PyTreeCheckpointer().restore(path, legacy_transform_fn=print),
        lambda path: ours.PyTreeCheckpointer().restore(
            path, {"a": 0}, {"a": ours.RestoreArgs()}, {"a": ours.Transform(multi_value_fn=print)}
        ),
    ],
)
def test_options_that_are_not_honoured_are_refused(call, path):
    with pytest.raises(sk.UnsupportedError, match="not covered"):
        call(saved(ours, path, {"a": 1}))


@pytest.mark.parametrize(
    "make",
    [
        lambda ocp: ocp.PyTreeCheckpointer(use_ocdbt=False),
        lambda ocp: ocp.PyTreeCheckpointer(use_zarr3=False, use_compression=False),
        lambda ocp: ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)),
        lambda ocp: ocp.Checkpointer(ocp.StandardCheckpointHandler(use_ocdbt=False)),
    ],
)
def test_another_layout_is_restored_but_not_saved(make, path):
    with pytest.raises(sk.UnsupportedError, match=r"use_(ocdbt|zarr3)=False"):
        make(ours).save(path, state())
    assert not list(path.parent.iterdir())
    make(orbax).save(path, state())
    assert_same(make(ours).restore(path), make(orbax).restore(path))


def test_zarr_2_and_small_data_files_are_written_on_request(path):
    tree = {"w": np.random.default_rng(0).standard_normal((64, 64))}
    saving = ours.args.PyTreeSave(tree, ocdbt_target_data_file_size=4096)
    ours.PyTreeCheckpointer(use_zarr3=False).save(path, saving)
    store = {"driver": "ocdbt", "base": f"file://{path}", "path": "w"}
    array = tensorstore.open({"driver": "zarr", "kvstore": store}).result()
    np.testing.assert_array_equal(array.read().result(), tree["w"])
    assert max(file.stat().st_size for file in path.glob("d/*")) < 2 * 4096 + 100
    assert_same(orbax.PyTreeCheckpointer().restore(path), tree)


def test_a_checkpoint_is_restored_from_a_folder_whose_name_is_not_utf8(tmp_path):
    ours.PyTreeCheckpointer().save(tmp_path / "saved", {"w": np.arange(3.0)})
    renamed = (tmp_path / "saved").rename(tmp_path / "caf\udce9")
    assert ours.PyTreeCheckpointer().restore(renamed)["w"].tolist() == [0, 1, 2]


def nested(depth):
    return float("nan") if depth == 0 else {"inner": nested(depth - 1)}


@pytest.mark.parametrize("owner", ["step", "tree"])
def test_custom_metadata_that_would_not_open_again_is_refused(tmp_path, owner):
    def save(metadata):
        own = {"step": None, "tree": None, owner: metadata}
        args = ours.args.PyTreeSave({"w": 1.5}, custom_metadata=own["tree"])
        ours.PyTreeCheckpointer().save(tmp_path / "saved", args, custom_metadata=own["step"])

    for metadata in [{"paths": ["caf\udce9"]}, {"caf\udce9": 1}, nested(126)]:
        with pytest.raises(ValueError, match=r"custom_metadata .*(Unicode|125 deep)"):
            save(metadata)
        assert not list(tmp_path.iterdir())
    save(nested(125))
    assert ours.PyTreeCheckpointer().restore(tmp_path / "saved") == {"w": 1.5}
