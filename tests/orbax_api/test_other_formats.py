"""Orbax's checkpointers restore whatever `sk.load` reads."""

import jax
import numpy as np
import pytest

import shardkeep as sk
import shardkeep.orbax as ours
from shardkeep.orbax.metadata import ArrayMetadata
from tests.orbax_api.test_checkpointers import state
from tests.orbax_api.trees import Nothing, assert_same, describe, is_key
from tests.support.oracle import weights
from tests.support.paths import DATA


@pytest.mark.parametrize("name", ["native", "model.safetensors"])
def test_other_formats_restore_as_orbaxs_does(tmp_path, name):
    path, tree = tmp_path / name, {"layers": [state()["params"]], "scale": np.ones(2)}
    sk.convert(tree, path)
    target = tree | {"optimizer": Nothing()}
    assert_same(ours.StandardCheckpointer().restore(path, target), dict(sorted(target.items())))
    checkpointer = ours.PyTreeCheckpointer()
    assert_same(checkpointer.restore(path, tree), tree)
    assert_same(
        checkpointer.restore(path, {"scale": 0}, partial_restore=True), {"scale": np.ones(2)}
    )
    assert_same(jax.tree.leaves(checkpointer.restore(path)), [weights((8, 4)), np.ones(2)])
    described = checkpointer.metadata(path).item_metadata
    assert [leaf.shape for leaf in jax.tree.leaves(described)] == [(8, 4), (2,)]
    with pytest.raises(ValueError, match="layers"):
        checkpointer.restore(path, {"scale": 0})


def test_the_top_keys_of_a_native_checkpoint_are_its_items(path):
    config = {"name": "x" * 5000, "sizes": (1, 2)}
    tree = {"state": state(), "config": config, "key": jax.random.key(3)}
    sk.save(path, tree, metadata={"run": "a"})
    args = ours.args.Composite(
        state=ours.args.StandardRestore(state()),
        config=ours.args.JsonRestore(),
        key=ours.args.ArrayRestore(),
    )
    checkpointer = ours.Checkpointer(ours.CompositeCheckpointHandler())
    got = checkpointer.restore(path, args)
    assert_same(dict(got), dict(sorted(tree.items())) | {"config": config | {"sizes": [1, 2]}})
    found = checkpointer.metadata(path)
    assert found.custom_metadata == {"run": "a"}
    assert found.item_metadata.state["params"]["w"].shape == (8, 4)


def test_keys_that_are_the_same_as_strings_are_refused(path):
    sk.save(path, {1: 1.0, "1": 2.0})
    with pytest.raises(sk.MismatchError, match="two keys"):
        ours.PyTreeCheckpointer().restore(path)


def test_a_leaf_that_cannot_be_read_is_described_and_can_be_skipped(tmp_path):
    np.savez(path := tmp_path / "weights.npz", w=np.ones(2), text=np.array(["a"]))
    checkpointer = ours.PyTreeCheckpointer()
    assert checkpointer.metadata(path).item_metadata["text"].dtype is None
    assert_same(checkpointer.restore(path, {"w": 0}, partial_restore=True), {"w": np.ones(2)})
    with pytest.raises(sk.UnsupportedError, match="text"):
        checkpointer.restore(path)


def test_a_function_comes_from_the_target_and_never_stands_for_data(path):
    tree = {"activation": jax.nn.relu, "w": np.ones(2)}
    sk.save(path, tree)
    checkpointer = ours.PyTreeCheckpointer()
    assert_same(checkpointer.restore(path, tree), tree)
    assert_same(checkpointer.restore(path), tree | {"activation": None})
    with pytest.raises(sk.MismatchError, match=r"checkpoint +activation"):
        checkpointer.restore(path, tree | {"activation": np.ones(2)})


@pytest.mark.parametrize(
    "name",
    [
        "orbax/0.4.8/aggregated",
        "orbax/0.4.8/files",
        "orbax/0.6.4/files",
        "orbax/0.6.4/run/7/default",
        "orbax/0.11.5/files",
        "samples/equinox/model.eqx",
        "samples/flax",
        "samples/jax",
        "v2/1",
    ],
)
def test_the_golden_files_have_the_values_that_load_gives(name):
    def values(tree):
        """Orbax has only strings for keys, and Python's numbers for NumPy's scalars."""
        if isinstance(tree, dict):
            return {str(key): values(child) for key, child in tree.items()}
        if isinstance(tree, list | tuple):
            return list(map(values, tree))
        leaf = jax.random.key_data(tree) if is_key(tree) else tree
        leaf = leaf.item() if isinstance(leaf, np.generic) else leaf
        return describe(np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf)

    path, checkpointer = DATA / "golden" / name, ours.PyTreeCheckpointer()
    args = jax.tree.map(
        lambda leaf: ours.RestoreArgs(np.ndarray if type(leaf) is ArrayMetadata else None),
        checkpointer.metadata(path).item_metadata,
    )
    assert values(checkpointer.restore(path, restore_args=args)) == values(sk.load(path))
