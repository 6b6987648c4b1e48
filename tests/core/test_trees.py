import collections
import dataclasses
import enum
import functools
import struct
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import shardkeep as sk
import shardkeep.orbax as ocp
from tests.support import releases
from tests.support.oracle import assert_bits, assert_same, noise

pytestmark = pytest.mark.posed


PAYLOAD_NAN = struct.unpack("d", struct.pack("Q", 0xFFF8_0000_0000_1234))[0]


def assert_same_pytree(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        if isinstance(b, jax.Array) and jnp.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        assert_same(a, b)


@pytest.mark.parametrize(
    "tree",
    [
        {"a.b": 1, "a/b": 2, "a": {"b": 3}, "": 4, "..": 5, "é\n\x1b": 6},
        {2: "int", "2": "str", 2.5: 0, None: 1, (1, ("a", b"b")): 2, True: 3, 2**70: 4, b"\xff": 5},
        {"z": 1, "a": [(), [], {}, None, (None,)], "m": ([1], (2,))},
        [2**100, -(2**100), 2**63, 10**5000, True, 1.0, -0.0, PAYLOAD_NAN, float("inf"), 1 - 2j],
        ["", "text", "\udc80", "long é" * 5000, b"", b"\x00\xff", bytes(range(256)) * 9000],
        [
            np.float32(1),
            np.float64(2),
            np.bool_(True),
            np.array(3),
            np.zeros((0, 3)),
            np.zeros((2, 0)),
        ],
        {},
        None,
        7,
        np.ones((1,) * min(40, getattr(np, "MAXDIMS", 40))),  # NumPy 1 allows only 32 axes.
    ],
    ids=range(10),
)
def test_keys_leaves_and_containers_come_back_exactly(path, tree):
    sk.save(path, tree)
    assert_same(sk.load(path), tree)
    assert_same(sk.load(path, tree), tree)


def test_arrays_in_any_memory_order_keep_their_values(path):
    base = noise((600, 700, 3), np.int32)
    tree = {
        "fortran": np.asfortranarray(base),
        "transposed": base.transpose(2, 0, 1),
        "strided": base[::2, 1::3],
        "reversed": base[::-1, :, ::-1],
        "broadcast": np.broadcast_to(base[0, :, 0], (900, 700)),
        "big-endian": base.astype(">i4")[::-1],
        "big-endian complex": (np.arange(5) + 2j).astype(">c8"),
        "unaligned": noise((4001,), np.uint8)[1:].view(np.int32),
    }
    for save in (sk.save, lambda *a, **k: sk.save_async(*a, **k).result()):
        save(path, tree, overwrite=True)
        for name, got in sk.load(path).items():
            assert_bits(got, tree[name].astype(tree[name].dtype.newbyteorder("=")))
            assert got.flags.writeable


def test_weak_types_survive(path):
    tree = {"weak": jnp.asarray(1.5), "strong": jnp.float32(1.5), "wide": jnp.full(3, 2)}
    sk.save(path, tree)
    device = releases.on_one_device(jax.devices()[0])
    for got in (sk.load(path, tree), sk.load(path, sharding=device)):
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, tree)
        assert (got["weak"] * jnp.ones(1, jnp.bfloat16)).dtype == jnp.bfloat16


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass(frozen=True)
class Plain:
    w: Any
    note: str


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    w: Any
    label: str = dataclasses.field(metadata={"static": True})


class Stage(enum.IntEnum):
    WARMUP = 0
    DECAY = 1


def test_other_nodes_come_from_like_and_are_dicts_without_it(path):
    def make(n):
        ordered = collections.OrderedDict(b=n, a=Stage(n))
        return Pair(Plain(np.full(2, n), str(n)), [Registered(n, f"label {n}"), ordered])

    sk.save(path, make(1))
    got = sk.load(path, make(0))
    assert (type(got), type(got.first), got.first.note, got.first.w[0]) == (Pair, Plain, "1", 1)
    assert got.second == [Registered(1, "label 0"), make(1).second[1]]
    assert got.second[1]["a"] is Stage.DECAY
    plain = {"first": {"w": np.full(2, 1), "note": "1"}, "second": [{"w": 1}, {"b": 1, "a": 1}]}
    assert_same(sk.load(path), plain)
    sk.save(path, plain, overwrite=True)
    assert sk.load(path, make(0)).second[0] == Registered(1, "label 0")


def test_a_linen_train_state_resumes_into_a_fresh_or_an_abstract_one(path):
    model, optimizer = nn.Dense(4), optax.chain(optax.clip(1), optax.adamw(1e-2))

    def init():
        params = model.init(jax.random.key(0), jnp.ones(3))
        return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)

    fresh = init().replace(step=0)
    state = jax.jit(lambda s: s.apply_gradients(grads=s.params))(fresh)
    sk.save(path, state)
    got = sk.load(path, jax.eval_shape(lambda: fresh))
    assert_same_pytree(got, state)
    assert_same(sk.load(path, fresh).step, 1)
    sk.save(path, fresh.replace(step=41), overwrite=True)
    assert_same(sk.load(path, state).step, jnp.asarray(41))


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = getattr(nnx, "List", list)([nnx.Linear(3, 3, rngs=rngs) for _ in range(2)])
        self.norm, self.dropout = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)


def test_nnx_state_resumes(path):
    def make(seed):
        model = Net(seed)
        return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    state = nnx.state(make(1))
    sk.save(path, state)
    assert_same_pytree(sk.load(path, nnx.state(nnx.eval_shape(lambda: make(2)))), state)
    assert list(sk.load(path)[0]["layers"]) == [0, 1]


def test_nnx_modules_resume(path):
    releases.need_nnx_pytrees()
    sk.save(path, Net(1))
    assert_same_pytree(nnx.state(sk.load(path, Net(2))), nnx.state(Net(1)))


def test_an_equinox_modules_functions_come_from_like(path):
    def make(seed):
        return eqx.nn.MLP(3, 2, 4, 2, activation=jax.nn.gelu, key=jax.random.key(seed))

    sk.save(path, make(1))
    for like in (make(2), eqx.filter_eval_shape(make, 2)):
        assert_bits(sk.load(path, like)(jnp.ones(3)), make(1)(jnp.ones(3)))
    assert sk.load(path)["activation"] is None
    assert sk.load(path, eqx.filter(make(2), eqx.is_array)).activation is None


def test_tied_equinox_weights_and_wrapped_functions_come_from_like(path):
    def make(seed):
        pair = [eqx.nn.Linear(2, 2, key=jax.random.key(seed + i)) for i in range(2)]
        tied = eqx.nn.Shared(pair, lambda p: p[1].weight, lambda p: p[0].weight)
        return tied, jax.nn.relu, jax.jit(abs), functools.partial(jax.nn.gelu, approximate=False)

    sk.save(path, make(1))
    assert_bits(sk.load(path, make(5))[0]()[1].weight, make(1)[0]()[0].weight)


class Opaque(nnx.Module, **{"pytree": False} if hasattr(nnx, "Pytree") else {}):
    def __init__(self):
        self.layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.layer(x)


class Proxy:
    """Passes for the array in it, and is callable, as a variable of Flax 0.10 is."""

    def __init__(self):
        self.value = jnp.ones(2)

    def __getattr__(self, name):
        return getattr(self.value, name)

    def __call__(self):
        return self.value


def deleted():
    array = jnp.ones(2)
    array.delete()
    return array


@pytest.mark.parametrize(
    "make",
    [
        object,
        lambda: {1, 2},
        lambda: np.array(["a"]),
        lambda: np.array([None]),
        lambda: np.zeros(1, "datetime64[s]"),
        lambda: np.zeros(1, [("a", int)]),
        lambda: np.ma.masked_array([1], [True]),
        lambda: jax.ShapeDtypeStruct((1,), np.float32),
        lambda: {frozenset(): 1},
        lambda: functools.partial(jnp.dot, jnp.ones(2)),
        Opaque,
        Proxy,
        deleted,
    ],
)
def test_a_leaf_that_cannot_be_stored_is_refused_by_name_before_any_write(path, make):
    for save in (sk.save, sk.save_async):
        with pytest.raises(sk.UnsupportedError, match="state/1/bad"):
            save(path, {"ok": np.ones(3), "state": [0, {"bad": make()}]})
    assert not path.exists()


def test_tracers_and_cycles_are_refused(path):
    with pytest.raises(sk.UnsupportedError, match="w: it is a tracer"):
        jax.jit(lambda w: sk.save(path, {"w": w}))(1.0)
    cycle = []
    cycle.append(cycle)
    with pytest.raises(sk.UnsupportedError, match="contains itself"):
        sk.save(path, cycle)


def test_the_deepest_tree_that_saves_also_loads(path):
    tree = 1
    for _ in range(200):
        tree = [tree]
    sk.save(path, tree)
    assert sk.load(path) == sk.load(path, tree) == sk.load(path, rename={"0$": "0"}) == tree


def test_describe_lists_every_leaf_and_the_metadata(path):
    tree = {"p": [jnp.ones((2, 3), jnp.bfloat16), None], "step": 3, "f": len, "s": "x"}
    sk.save(path, tree, metadata={"loss": jnp.float32(0.5), "shape": (1, 2), 3: [float("inf")]})
    found = sk.describe(path)
    assert (found.format, found.nbytes) == ("shardkeep", 12)
    assert_same(found.metadata, {"loss": 0.5, "shape": (1, 2), 3: [float("inf")]})
    assert [dataclasses.astuple(leaf)[:4] for leaf in found.leaves] == [
        ("p/0", (2, 3), jnp.bfloat16, 12),
        ("step", (), np.int64, 0),
        ("f", (), None, 0),
        ("s", (), np.dtype(str), 0),
    ]
    with pytest.raises(sk.UnsupportedError, match="metadata/when"):
        sk.save(path, tree, overwrite=True, metadata={"when": object()})


def test_per_process_values_work_in_one_process(path):
    sk.save(path, {"data": sk.PerProcess({"at": 5, "order": np.arange(3)})})
    assert_same(sk.load(path), {"data": [{"at": 5, "order": np.arange(3)}]})
    got = sk.load(path, {"data": sk.PerProcess({"at": 0, "order": np.zeros(3, int)})})
    assert_same(got["data"].value, {"at": 5, "order": np.arange(3)})


@pytest.mark.parametrize("handler", [ocp.StandardCheckpointHandler, ocp.PyTreeCheckpointHandler])
def test_orbax_refuses_a_tree_of_too_many_nodes(path, handler):
    tree = [[0] * 1000] * 5000
    checkpointer = ocp.Checkpointer(handler())
    checkpointer.save(path, {"x": 1})
    calls = (checkpointer.save, checkpointer.restore, ocp.v1.save, ocp.v1.load)
    for call, where in zip(calls, [path.with_name("new"), path] * 2, strict=True):
        with pytest.raises(sk.UnsupportedError, match="more than 4194304 nodes"):
            call(where, {"x": tree})
