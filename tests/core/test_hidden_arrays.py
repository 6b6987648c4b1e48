"""A save never leaves weights behind in a callable, a static field or another attribute."""

import collections
import dataclasses
import functools
import logging
import types
import warnings
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import shardkeep as sk
import shardkeep.orbax as ocp
from shardkeep.orbax import v1
from tests.support import releases
from tests.support.oracle import assert_bits, sharded


class Model:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __call__(self, x):
        return x

    def predict(self, x):
        return x


class Slotted:
    __slots__ = ("__w",)

    def __init__(self, w):
        self.__w = w

    def __call__(self):
        return self.__w


class Tensor:
    """As the arrays of PyTorch, whose elements Python cannot see."""

    def __dlpack__(self):
        raise NotImplementedError


def in_object_array(w):
    holder = np.empty(1, object)
    holder[0] = w
    return Model(layers=holder)


def closed_over(w):
    class Layer:
        def __call__(self, x):
            return x @ w

    return Layer()


HOLDERS = {
    "module named like jax": lambda w: type("GPT", (Model,), {"__module__": "jax_gpt.model"})(w=w),
    "large vocabulary": lambda w: Model(w=w, words={f"t{i}": [i] for i in range(32_000)}),
    "deque": lambda w: Model(layers=collections.deque([w])),
    "set": lambda w: Model(layers={Model(w=w)}),
    "mapping proxy": lambda w: Model(layers=types.MappingProxyType({"w": w})),
    "object array": in_object_array,
    "private slot": Slotted,
    "jit": lambda w: jax.jit(Model(w=w)),
    "vmap of grad": lambda w: jax.vmap(jax.grad(Model(w=w))),
    "custom_vjp": lambda w: jax.custom_vjp(Model(w=w)),
    "cache": lambda w: functools.cache(Model(w=w)),
    "bound method": lambda w: Model(w=w).predict,
    "method of an array": lambda w: w.dot,
    "closure": lambda w: lambda x: x @ w,
    "class made by a function": closed_over,
    "default": lambda w: lambda x, w=w: x @ w,
    "pytree Partial": lambda w: jax.tree_util.Partial(Model(w=w), 1),
}


@pytest.mark.parametrize("make_array", [np.ones, jnp.ones])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_callable_is_refused_unless_the_tree_stores_its_arrays(path, holder, make_array):
    w = make_array(3)
    model = HOLDERS[holder](w)
    with pytest.raises(sk.UnsupportedError, match="state/model: it is callable and holds arrays"):
        sk.save(path, {"state": {"model": model}, "equal": make_array(3)})
    assert not path.exists()
    sk.save(path, {"model": model, "w": w})
    assert_bits(sk.load(path, {"model": model, "w": w})["w"], w)


@pytest.mark.parametrize("make", [Tensor, lambda: jax.random.key(0)])
def test_keys_and_the_arrays_of_other_libraries_count(path, make):
    with pytest.raises(sk.UnsupportedError, match="model: it is callable"):
        sk.save(path, {"model": Model(w=make())})


def test_a_load_does_not_pass_off_the_weights_in_like_as_loaded(path):
    sk.save(path, {"model": Model(), "step": 1})
    with pytest.raises(sk.MismatchError, match=r"not in the checkpoint +model"):
        sk.load(path, {"model": Model(w=np.zeros(3)), "step": 0})


TABLE = np.arange(8.0)


def test_code_passes_also_once_it_has_run(path):
    rows = sharded(["x"])
    functions = [
        *(jax.nn.relu, jax.nn.gelu, jax.nn.silu, jax.nn.softmax, jnp.tanh, jnp.negative, np.exp),
        functools.partial(jax.nn.gelu, approximate=False),
        lambda x: x + TABLE,
        jax.jit(lambda x: x + TABLE, out_shardings=rows),
        releases.shard_map(
            jnp.sin,
            mesh=rows.mesh,
            in_specs=jax.sharding.PartitionSpec("x"),
            out_specs=jax.sharding.PartitionSpec("x"),
        ),
        eqx.filter_jit(jnp.cos),
        Model(log=logging.getLogger("model"), scale=np.float32(2), sharding=rows),
    ]
    for function in functions:
        function(jnp.ones(8))
    table = functools.cache(np.ones)
    table(3)
    tree = [functions, table, nn.Dense(3).apply, optax.adamw(optax.cosine_decay_schedule(1, 9))]
    with warnings.catch_warnings(action="error"):
        sk.save(path, tree)
    assert sk.load(path, tree)[1] is table


@dataclasses.dataclass
class State:
    step: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class RegisteredState:
    step: int


class Params(dict):
    pass


class Pair(NamedTuple):
    step: Any


class OpenPair(Pair):
    pass


@jax.tree_util.register_pytree_node_class
class Flattens:
    __slots__ = ("ema", "note", "step")

    def __init__(self, step):
        self.step = step

    def tree_flatten(self):
        return (self.step,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@pytest.mark.parametrize("kind", [State, RegisteredState, Params, OpenPair, Flattens])
def test_an_array_outside_the_leaves_is_refused(path, kind):
    node, w = kind(step=1), np.ones(3)
    node.note = "no array"
    sk.save(path, {"state": node})
    node.ema = {"w": w}
    # A load would not put the loaded `w` there.
    for tree in ({"state": node}, {"state": node, "w": w}):
        with pytest.raises(sk.UnsupportedError, match="state/ema: it holds arrays that are not"):
            sk.save(path, tree, overwrite=True)


@dataclasses.dataclass
class Rotary:
    base: float

    def __post_init__(self):
        self.table = np.arange(3) * self.base


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class RegisteredRotary(Rotary):
    pass


@dataclasses.dataclass(frozen=True)
class CachedRotary:
    base: float

    @functools.cached_property
    def table(self):
        return np.arange(3) * self.base


class RotaryDict(dict):
    def __init__(self, base):
        super().__init__(base=base)
        self.table = np.arange(3) * base


@pytest.mark.parametrize("kind", [Rotary, RegisteredRotary, CachedRotary, RotaryDict])
def test_a_derived_array_is_derived_again_from_the_loaded_leaves(path, kind):
    node, like = kind(base=2.0), kind(base=5.0)
    assert (node.table[1], like.table[1]) == (2, 5)
    sk.save(path, {"rotary": node})
    assert_bits(sk.load(path, {"rotary": like})["rotary"].table, np.array([0.0, 2, 4]))
    node.table[0] = 7
    with pytest.raises(sk.UnsupportedError, match="rotary/table"):
        sk.save(path, {"rotary": node}, overwrite=True)


def test_a_dict_whose_attributes_are_its_items_has_the_loaded_ones(path):
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    sk.save(path, Attributes(w=np.ones(2), step=3))
    loaded = sk.load(path, Attributes(w=np.zeros(2), step=0))
    assert (loaded.w[0], loaded["w"][0], loaded.step) == (1, 1, 3)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Features:
    w: Any
    projection: Any = dataclasses.field(metadata={"static": True})


SAVES = {
    "sk": sk.save,
    "convert": lambda path, tree: sk.convert(tree, path),
    "pytree": lambda path, tree: ocp.PyTreeCheckpointer().save(path, tree),
    "standard": lambda path, tree: ocp.Checkpointer(ocp.StandardCheckpointHandler()).save(
        path, tree
    ),
    "v1": v1.save,
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("step", [1, np.int32(1)])
def test_every_save_refuses_static_and_stray_arrays(path, save, step):
    stray = RegisteredRotary(2.0)
    stray.table += 1
    with pytest.raises(sk.UnsupportedError, match="model/table: it holds arrays"):
        SAVES[save](path, {"model": stray, "step": step})
    static = Features(np.ones(2), Model(matrix=np.ones(2)))
    with pytest.raises(sk.UnsupportedError, match="model/projection: it is static"):
        SAVES[save](path, {"model": static, "step": step})
    assert not path.exists()


def test_functions_in_static_fields_may_close_over_constants(path):
    rates = jnp.array([0.1, 0.01])
    optimizer = optax.sgd(lambda step: rates[step])
    state = TrainState.create(apply_fn=Model(w=rates).predict, params=jnp.ones(2), tx=optimizer)
    sk.save(path, state)
    assert sk.load(path, state).tx is optimizer
