"""What a tree holds twice is one object after a load, and children without keys never swap."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import shardkeep as sk
import shardkeep.orbax as ocp
from shardkeep.orbax import v1
from tests.support import releases
from tests.support.oracle import assert_bits


class Model(nnx.Module):
    """Its layers share a kernel, and its noise comes from one `Rngs` under two names."""

    def __init__(self, tied=True):
        self.rngs = self.noise = nnx.Rngs(0)
        self.embed = nnx.Linear(4, 4, rngs=self.rngs)
        self.head = nnx.Linear(4, 4, rngs=self.rngs)
        if tied:
            self.head.kernel = self.embed.kernel

    def __call__(self, x):
        x = self.embed(x) + jax.random.normal(self.rngs(), x.shape)
        return self.head(jnp.tanh(x)) + jax.random.normal(self.noise(), x.shape)


class Trainer(nnx.Module):
    def __init__(self, model):
        self.model = model
        self.optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


def make_state():
    model = Model()
    return {"model": model, "trainer": Trainer(model)}


@nnx.jit
def train_step(model, trainer):
    loss, grads = nnx.value_and_grad(lambda model: (model(jnp.eye(4)) ** 2).mean())(model)
    trainer.optimizer.update(trainer.model, grads)
    return loss


def is_tied(model):
    return model.head.kernel is model.embed.kernel and model.noise is model.rngs


@pytest.mark.parametrize("abstract", [nnx.eval_shape, jax.eval_shape, lambda make: make()])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(tmp_path, abstract):
    releases.need_nnx_pytrees()

    def train(folder, steps):
        with sk.Checkpointer(tmp_path / folder, every=2) as ckpt:
            state, last = ckpt.restore_or(abstract(make_state), init=make_state)
            for step in range(1 if last is None else last + 1, steps + 1):
                loss = train_step(state["model"], state["trainer"])
                ckpt.maybe_save(step, state)
        return loss, state

    train("stopped", 2)
    loss, state = train("stopped", 5)
    unbroken_loss, unbroken = train("unbroken", 5)
    assert state["trainer"].model is state["model"] and is_tied(state["model"])
    assert_bits(loss, unbroken_loss)
    assert_bits(state["model"].head.kernel[...], unbroken["model"].head.kernel[...])


def test_a_tied_module_and_its_state_load_into_each_other(tmp_path):
    releases.need_nnx_pytrees()
    model = Model()
    model.embed.kernel[...] += 1
    sk.save(tmp_path / "module", model)
    sk.save(tmp_path / "state", nnx.state(model))
    state = sk.load(tmp_path / "module", nnx.state(Model()))
    module = sk.load(tmp_path / "state", nnx.eval_shape(Model))
    assert is_tied(module)
    assert_bits(state["embed"]["kernel"][...], model.embed.kernel[...])
    assert_bits(module.head.kernel[...], model.embed.kernel[...])
    # A leaf of its own is no copy.
    sk.save(tmp_path / "untied", Model(tied=False))
    with pytest.raises(sk.MismatchError, match=r"not in `like` +head/kernel/value\n"):
        sk.load(tmp_path / "untied", nnx.state(Model()))


def test_a_load_unties_what_like_has_apart(path):
    releases.need_nnx_pytrees()
    sk.save(path, Model())
    model = sk.load(path, nnx.eval_shape(lambda: Model(tied=False)))
    assert model.head.kernel is not model.embed.kernel
    assert_bits(model.head.kernel[...], model.embed.kernel[...])


def test_stored_copies_that_differ_are_refused(path):
    releases.need_nnx_pytrees()
    sk.save(path, Model(tied=False))
    with pytest.raises(sk.MismatchError, match="embed/kernel/value and head/kernel/value"):
        sk.load(path, nnx.eval_shape(Model))


def test_a_dict_or_an_array_that_like_uses_twice_is_one_only_if_it_was_saved_as_one(tmp_path):
    part, array = {"w": jnp.ones(2)}, np.ones(2)
    like = {"a": part, "b": part, "c": part, "x": array, "y": array, "z": array}
    saved = like | {"c": {"w": jnp.zeros(2)}, "z": np.zeros(2)}
    sk.save(tmp_path / "saved", {"top": saved})
    sk.convert(tmp_path / "saved", tmp_path / "part", at="top", metadata={})
    sk.convert(saved, tmp_path / "converted")
    for folder, at in [("saved", "top"), ("part", None), ("converted", None)]:
        got = sk.load(tmp_path / folder, like, at=at)
        assert got["a"] is got["b"] and got["x"] is got["y"]
        assert (got["b"]["w"][0], got["c"]["w"][0], got["y"][0], got["z"][0]) == (1, 0, 1, 0)


def test_a_tied_leaf_is_resized_under_any_of_its_names(path, caplog):
    releases.need_nnx_pytrees()

    def tied(rows):
        table = nnx.Param(jnp.ones((rows, 2)))
        return {"embed": table, "head": table}

    sk.save(path, tied(1))
    got = sk.load(path, tied(2), resize="head")
    assert got["embed"] is got["head"] and got["head"][...].tolist() == [[1, 1], [0, 0]]
    assert len(caplog.messages) == 1


RESTORES = {
    "pytree": lambda path, target: ocp.PyTreeCheckpointer().restore(path, target),
    "standard": lambda path, target: ocp.StandardCheckpointer().restore(path, target),
    "transformed": lambda path, target: ocp.PyTreeCheckpointer().restore(
        path, target, transforms={}, restore_args=jax.tree.map(lambda _: ocp.RestoreArgs(), target)
    ),
    "v1": v1.load,
}


@pytest.mark.parametrize("restore", RESTORES)
def test_orbax_keeps_the_objects_of_a_target_one(tmp_path, restore):
    releases.need_nnx_pytrees()

    def pair(first, second=None):
        embed = nnx.Param(jnp.full(2, first))
        return {"embed": embed, "head": embed if second is None else nnx.Param(jnp.full(2, second))}

    save = v1.save if restore == "v1" else ocp.PyTreeCheckpointer().save
    save(tmp_path / "tied", pair(1.0))
    save(tmp_path / "untied", pair(1.0, 2.0))
    got = RESTORES[restore](tmp_path / "tied", pair(0.0))
    assert got["embed"] is got["head"] and jax.tree.leaves(got)[1].tolist() == [1, 1]
    with pytest.raises(ValueError, match="embed/value and head/value"):
        RESTORES[restore](tmp_path / "untied", pair(0.0))


def test_one_description_may_stand_for_many_leaves_of_an_orbax_target(path):
    checkpointer, leaf = ocp.PyTreeCheckpointer(), ocp.RestoreArgs()
    checkpointer.save(path, {"a": 1, "b": 2})
    assert checkpointer.restore(path, {"a": leaf, "b": leaf}) == {"a": 1, "b": 2}


@dataclasses.dataclass(frozen=True)
class Names:
    names: tuple[str, ...]


# Ways in which a class may keep its children and their names.
FLATTENERS = {
    "tuple": lambda items: (list(items.values()), tuple(items)),
    "one child": lambda items: ([list(items.values())], tuple(items)),
    "dataclass": lambda items: (list(items.values()), Names(tuple(items))),
    "structure": jax.tree.flatten,
}


@pytest.mark.parametrize("flatten", FLATTENERS)
def test_children_without_keys_are_not_swapped(path, flatten):
    class Layer:
        def __init__(self, **items):
            self.children, self.static = FLATTENERS[flatten](collections.OrderedDict(items))

    def unflatten(static, children):
        layer = Layer()
        layer.children, layer.static = children, static
        return layer

    jax.tree_util.register_pytree_node(Layer, lambda x: (x.children, x.static), unflatten)
    sk.save(path, {"model": {"layer": Layer(q=1, k=2)}})
    same, swapped = Layer(q=0, k=0), Layer(k=0, q=0)
    for nest, options in [
        (lambda layer: {"model": {"layer": layer}}, {}),
        (lambda layer: layer, {"at": "model/layer"}),
        (lambda layer: {"net": {"layer": layer}}, {"rename": {"^model": "net"}}),
    ]:
        assert jax.tree.leaves(sk.load(path, nest(same), **options)) == [1, 2]
        with pytest.raises(sk.MismatchError, match=r"stored \['q', 'k'\], wanted \['k', 'q'\]"):
            sk.load(path, nest(swapped), **options)
