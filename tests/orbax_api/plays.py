"""Plays one seed's random calls of checkpointers on Orbax and on Shardkeep, and compares them."""

import random
import warnings

import jax
import numpy as np
import orbax.checkpoint as orbax

import shardkeep.orbax as ours
from tests.orbax_api import trees
from tests.orbax_api.trees import outcome

KINDS = ["PyTree", "PyTree", "Standard", "Standard", "Json", "Array"]


def random_item(rng, kind):
    if kind == "Json":
        return {"rate": rng.random(), "names": ["é", None, (1, 2)], 3: True}
    if kind == "Array":
        return trees.random_leaf(rng, strings=rng.random() < 0.1)
    if rng.random() < 0.03:
        return rng.choice([{}, [], None, {"a": None, "b": object()}])
    return trees.random_tree(rng, strings=kind == "PyTree" or rng.random() < 0.05)


def save_args(ocp, rng, kind, item):
    def for_leaf(leaf):
        dtype = None if isinstance(leaf, str) else trees.random_dtype(rng, leaf)
        if dtype == np.float64 and isinstance(leaf, jax.Array):
            dtype = None
        return ocp.SaveArgs(dtype=dtype, chunk_byte_size=rng.choice([None, None, 64]))

    cls = getattr(ocp.args, f"{kind}Save")
    if kind == "Json" or rng.random() < 0.7:
        return cls(item)
    if kind == "Array":
        return cls(item, for_leaf(item))
    return cls(item, jax.tree.map(for_leaf, item), custom_metadata={"about": "the tree"})


def leaf_args(ocp, rng, leaf):
    choice = rng.random()
    if isinstance(leaf, str) or leaf is ... or choice < 0.25:
        return ocp.RestoreArgs()
    dtype, shape = trees.random_dtype(rng, leaf), getattr(leaf, "shape", ())
    if choice < 0.5:
        return ocp.RestoreArgs(np.ndarray, dtype)
    if choice < 0.6 and not shape and getattr(leaf, "dtype", None) != np.complex64:
        return ocp.RestoreArgs(rng.choice([int, float]), dtype)
    if trees.is_key(leaf):
        return ocp.ArrayRestoreArgs(sharding=trees.random_sharding(rng, ()))
    shape = trees.random_shape(rng, shape)
    sharding = trees.random_sharding(rng, shape)
    where = {"sharding": sharding}
    if isinstance(sharding, jax.NamedSharding) and rng.random() < 0.2:
        where = {"mesh": sharding.mesh, "mesh_axes": sharding.spec}
    wanted = rng.choice([None, shape])
    return ocp.ArrayRestoreArgs(
        dtype=dtype, global_shape=wanted, strict=rng.random() < 0.7, **where
    )


def tree_restore_args(ocp, rng, item):
    way = rng.choice(["plain", "args", "target", "by leaf", "constructed", "skip", "transforms"])
    if way == "plain":
        return ocp.args.PyTreeRestore()
    if way == "args":
        plain = ocp.tree.serialize_tree(item, keep_empty_nodes=True)
        return ocp.args.PyTreeRestore(None, jax.tree.map(lambda x: leaf_args(ocp, rng, x), plain))
    target = trees.random_target(rng, item)
    partial = way != "skip" and rng.random() < 0.3
    if partial or way == "transforms" or rng.random() < 0.15:
        target = trees.misshape(rng, target)
    if way == "skip":
        target = jax.tree.map(lambda x: ocp.PLACEHOLDER if rng.random() < 0.4 else x, target)
    if way == "target":
        args = None
    elif way == "by leaf":
        args = jax.tree.map(lambda x: leaf_args(ocp, rng, x), target)
    else:
        args = ocp.checkpoint_utils.construct_restore_args(
            target, set_global_shape=rng.random() < 0.7, strict=rng.random() < 0.8
        )
    if way != "transforms":
        return ocp.args.PyTreeRestore(target, args, partial_restore=partial)
    names = list(ocp.tree.to_flat_dict(target, sep="/"))
    transforms = {name: ocp.Transform(use_fallback=True) for name in names if rng.random() < 0.2}
    return ocp.args.PyTreeRestore(target, args, transforms, rng.random() < 0.8)


def restore_args(ocp, rng, kind, item):
    if kind == "PyTree":
        return tree_restore_args(ocp, rng, item)
    if kind == "Json":
        return ocp.args.JsonRestore()
    if kind == "Array":
        return ocp.args.ArrayRestore(rng.choice([None, item]), leaf_args(ocp, rng, item))
    target = None if rng.random() < 0.25 else trees.random_target(rng, item)
    if rng.random() < 0.15:
        target = trees.misshape(rng, target)
    return ocp.args.StandardRestore(target, strict=rng.random() < 0.7)


class Play:
    """One checkpoint, of one item or of named ones, which each library keeps in a folder."""

    def __init__(self, seed, folder):
        self.rng = rng = random.Random(seed)
        names = rng.sample(["state", "config", "extra"], rng.choice([0, 0, 1, 3]))
        self.kinds = {name: rng.choice(KINDS) for name in names or [None]}
        self.is_async, self.names_handlers = rng.random() < 0.5, rng.random() < 0.5
        self.paths = {orbax: f"{folder}/one", ours: f"{folder}/two"}
        self.items = None
        self.layout = {f"use_{name}": rng.random() < 0.7 for name in ("ocdbt", "compression")}
        self.layout["use_zarr3"] = rng.random() < 0.3

    def checkpointer(self, ocp):
        layout = self.layout
        if ocp is not orbax:
            # Ours writes only OCDBT, and zarr 2 only with compression.
            is_raw = not layout["use_compression"]
            layout = layout | {"use_ocdbt": True, "use_zarr3": layout["use_zarr3"] or is_raw}
        handlers = {
            name: getattr(ocp, f"{kind}CheckpointHandler")(**layout if kind == "PyTree" else {})
            for name, kind in self.kinds.items()
        }
        handler = handlers.get(None) or ocp.CompositeCheckpointHandler(
            **handlers if self.names_handlers else {}
        )
        return (ocp.AsyncCheckpointer if self.is_async else ocp.Checkpointer)(handler)

    def arguments(self, ocp, seed, make, items):
        """Both libraries get the same, since each starts from the same seed."""
        rng = random.Random(seed)
        made = {name: make(ocp, rng, self.kinds[name], item) for name, item in items.items()}
        return made[None] if None in made else ocp.args.Composite(**made)

    def save(self):
        """Returns whether the two folders still match."""
        rng = self.rng
        items = {name: random_item(rng, kind) for name, kind in self.kinds.items()}
        seed, force, custom = rng.random(), rng.random() < 0.6, rng.choice([None, {"run": [1]}])
        if force:
            # Each replaces what the other wrote.
            self.paths = {orbax: self.paths[ours], ours: self.paths[orbax]}

        def save(ocp):
            with self.checkpointer(ocp) as checkpointer:
                args = self.arguments(ocp, seed, save_args, items)
                checkpointer.save(self.paths[ocp], args=args, force=force, custom_metadata=custom)

        want = outcome(save, orbax)
        outcome(save, ours).assert_agrees_with(want, f"saving {self.kinds}")
        if want.error is None:
            self.items = items
        # Before a forced save fails, Orbax has deleted the old checkpoint, and we have not.
        return want.error is None or not force

    def read(self, call):
        """Orbax on its own folder says what each library must make of each folder."""
        want = outcome(call, orbax, self.paths[orbax])
        for reader, writer in [(ours, orbax), (ours, ours), (orbax, ours)]:
            note = f"{reader.__name__} reading what {writer.__name__} wrote of {self.kinds}"
            outcome(call, reader, self.paths[writer]).assert_agrees_with(want, note)
        return want

    def restore(self):
        rng, seed = self.rng, self.rng.random()
        names = rng.sample(list(self.items), rng.randint(1, len(self.items)))
        has_args = rng.random() < 0.9

        def restore(ocp, path):
            items = {name: self.items[name] for name in names}
            given = {"args": self.arguments(ocp, seed, restore_args, items)} if has_args else {}
            return self.checkpointer(ocp).restore(path, **given)

        return self.read(restore)


def play(seed, folder, restores=3):
    """Returns how many restores succeeded."""
    game, successes = Play(seed, folder), 0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sharding info not provided")
        if game.rng.random() < 0.2:
            game.read(lambda ocp, path: game.checkpointer(ocp).restore(path))
        for _ in range(game.rng.choice([1, 1, 2])):
            if not game.save():
                return successes
        if game.items is not None:
            game.read(lambda ocp, path: game.checkpointer(ocp).metadata(path))
            successes = sum(game.restore().error is None for _ in range(restores))
    return successes
