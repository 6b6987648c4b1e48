"""A save never leaves weights behind in a callable or an attribute without saying so."""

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

import shardkeep as sk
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
        jax.shard_map(jnp.sin, mesh=rows.mesh, in_specs=jax.P("x"), out_specs=jax.P("x")),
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


@pytest.mark.parametrize("kind", [State, RegisteredState, Params, OpenPair])
def test_an_array_outside_the_fields_gets_a_warning(path, kind):
    node, w = kind(step=1), np.ones(3)
    node.note, node.ema = "no array", {"w": w}
    with pytest.warns(RuntimeWarning, match=r"not saved: state/ema\. ") as caught:
        sk.save(path, {"state": node})
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        sk.save(path, {"state": node, "w": w}, overwrite=True)
