"""Random calls of v1, with random trees and options, give here what they give in Orbax.

Each save is made by both libraries, and each read by both, on both folders.
"""

import functools
import random

import jax
import numpy as np
import orbax.checkpoint as real
import pytest

import shardkeep.orbax as ours
from tests.orbax_api import trees
from tests.orbax_api.test_v1 import context_with

pytestmark = pytest.mark.slow


NAMES = ["state", "pytree", "data"]


def random_state(rng):
    """Orbax's v1 can neither save NumPy's scalars nor describe a tree that has a bool."""
    kind = rng.random()
    if kind < 0.04:
        return rng.choice([{}, {"a": object()}, {"a": 1j}])
    state = trees.random_leaf(rng) if kind < 0.2 else trees.random_tree(rng, depth=2)
    return jax.tree.map(lambda x: float(x) if isinstance(x, np.generic | bool) else x, state)


def random_target(rng, state):
    if rng.random() < 0.3:
        return None
    target = trees.random_target(rng, state)
    return trees.misshape(rng, target) if rng.random() < 0.3 else target


def saving_context(rng):
    """A function from a library to its context, with the same random option for each."""
    option, value = rng.choice(
        [
            ("asynchronous.timeout_secs", 100),
            ("array.saving.use_compression", False),
            ("array.saving.use_zarr3", False),
            ("array.saving.use_ocdbt", False),
            ("array.saving.storage_options.chunk_byte_size", 64),
            ("array.saving.scoped_storage_options_creator", None),
        ]
    )

    def make(v1):
        def halve(path, leaf):
            if getattr(leaf, "dtype", None) == "float32" and len(jax.tree_util.keystr(path)) % 2:
                return v1.options.ArrayOptions.Saving.StorageOptions(dtype="float16")

        # Ours writes only OCDBT.
        if option.endswith("use_ocdbt") and v1.__name__.startswith("shardkeep"):
            return v1.Context()
        return context_with(option, halve if value is None else value, v1)

    return make


def random_save(rng):
    """What is saved by name, and a function that saves it with a library."""
    form = rng.choice(["save", "save_checkpointables", "save_checkpointables", "v0", "v0 items"])
    names = rng.sample(NAMES, 1 if form in ("save", "v0") else rng.randint(1, 2))
    is_v0 = form.startswith("v0")
    named = {name: random_state(rng) for name in names}
    if is_v0:
        named = {name: {"w": np.arange(3), "n": rng.randrange(9)} for name in names}
    options = {"overwrite": rng.random() < 0.7}
    options["custom_metadata"] = rng.choice([None, None, {"run": [1, "a"]}, {"n": 2}])
    context, suffix = saving_context(rng), rng.choice(["", "_async"])

    def save(ocp, path):
        if form == "v0":
            return ocp.PyTreeCheckpointer().save(path, named[names[0]], force=True)
        if form == "v0 items":
            items = {name: ocp.args.StandardSave(state) for name, state in named.items()}
            args = ocp.args.Composite(config=ocp.args.JsonSave({"a": [1]}), **items)
            return ocp.Checkpointer(ocp.CompositeCheckpointHandler()).save(path, args, force=True)
        call = functools.partial(getattr(ocp.v1, form + suffix), path, **options)
        with context(ocp.v1):
            if form == "save":
                response = call(named[names[0]], checkpointable_name=names[0])
            else:
                response = call(named)
        return response and response.result()

    return named, save


def summary(described):
    """The comparable parts of a result of `metadata`."""

    def of_leaf(leaf):
        if not hasattr(leaf, "shape"):
            return leaf
        sharding = trees.placement(getattr(leaf, "sharding", None), leaf.shape)
        return f"{type(leaf).__name__} {leaf.shape} {leaf.dtype} {sharding}"

    in_order = described.init_timestamp <= described.commit_timestamp
    leaves = jax.tree.map(of_leaf, described.metadata)
    return leaves, described.custom_metadata, in_order, described.path.name


def random_read(rng, named):
    """Its description, and a function that makes it with a library."""
    name = rng.choice([*named, *named, *named, "absent"])
    target = random_target(rng, named.get(name))
    first = "state" if "state" in named else min(named)
    asked = rng.choice([name, name, None, "AUTO" if name == first else name])
    targets = rng.choice([None, {name: target}, {name: target}, dict.fromkeys(named)])
    calls = {
        "load": lambda v1, path: v1.load(path, target, checkpointable_name=asked),
        "load like its metadata": lambda v1, path: v1.load_pytree(path, v1.pytree_metadata(path)),
        "load named": lambda v1, path: dict(sorted(v1.load_checkpointables(path, targets).items())),
        "metadata": lambda v1, path: summary(v1.metadata(path, asked)),
        "named metadata": lambda v1, path: summary(v1.checkpointables_metadata(path)),
        "what it is": lambda v1, path: [v1.is_orbax_checkpoint(x) for x in (path, path / first)],
        "load the parent": lambda v1, path: v1.load(path.parent),
    }
    kind = rng.choice(["load", "load", "load named", *calls])
    option = rng.choice(
        ["pytree.loading.partial_load", "array.loading.enable_padding_and_truncation"]
    )
    is_on = rng.random() < 0.6

    def read(ocp, path):
        with context_with(option, is_on, ocp.v1):
            return calls[kind](ocp.v1, path)

    return f"{kind}: {asked=} {target=} {targets=} {option}={is_on}", read


def assert_agree(got, want, note):
    got.assert_agrees_with(want, note)
    if type(want.error).__name__ == "InvalidLayoutError":
        assert type(got.error).__name__ == "InvalidLayoutError", f"{note}: {got}"


@pytest.mark.parametrize("seed", trees.seeds(6))
def test_random_calls_agree_with_orbax(tmp_path, seed):
    rng, stored = random.Random(seed), {"state": None}
    our_path, their_path = tmp_path / "ours/ckpt", tmp_path / "theirs/ckpt"
    for _ in range(2):
        named, save = random_save(rng)
        existed, want = their_path.exists(), trees.outcome(save, real, their_path)
        assert_agree(trees.outcome(save, ours, our_path), want, f"saving {named}")
        if want.error is None:
            stored = named
        elif existed and not their_path.exists():
            # Orbax removed the old checkpoint before it found that it could not write the new one.
            assert ours.v1.is_orbax_checkpoint(our_path)
            return
        for _ in range(4):
            note, read = random_read(rng, stored)
            want = trees.outcome(read, real, their_path)
            for ocp, path in [(ours, our_path), (ours, their_path), (real, our_path)]:
                where = f"{ocp.__name__} on {path.parent.name}, {stored=}: {note}"
                assert_agree(trees.outcome(read, ocp, path), want, where)
