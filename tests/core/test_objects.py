"""Stateful objects, enums, paths and dtypes as leaves, and the variables of Flax NNX."""

import collections
import dataclasses
import enum
import pathlib

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import shardkeep as sk
from tests.support.oracle import assert_bits, assert_same, flip, largest_pack, noise, sharded


class Loader:
    def __init__(self, state=None):
        self.state = state

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


class Scaler:
    """It is callable and holds an array, as a module of PyTorch does."""

    def __init__(self, scale):
        self.scale = scale

    def __call__(self, x):
        return self.scale * x

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


@pytest.mark.parametrize("present", [None, {}, {"buffer": [9], "other": 1, "seen": np.ones(7)}])
def test_a_state_is_taken_at_the_call_and_comes_back_in_its_stored_form(path, present):
    def make_state():
        return {"buffer": [1, (2.5, b"x" * 5000)], "seen": noise((3,)), 7: None, "empty": {}}

    saved = Loader(make_state())
    saving = sk.save_async(path, {"data": saved})
    saved.state["buffer"].clear()
    saved.state["seen"][:] = 0
    saving.result()
    loader = Loader(present)
    assert sk.load(path, {"data": loader}, dtype=jnp.bfloat16)["data"] is loader
    assert_same(loader.state, make_state())
    assert_same(sk.load(path)["data"], make_state())


def test_the_present_state_lends_its_shardings_and_types(path):
    Pair = collections.namedtuple("Pair", "w folder")
    w = jax.device_put(noise((8, 4)), sharded(["x"]))
    inner = Loader(3)
    sk.save(path, Loader([Pair(w, pathlib.Path("a")), collections.OrderedDict(b=inner, a=2)]))
    inner = Loader(0)
    present = [Pair(w * 0, pathlib.Path()), collections.OrderedDict(a=0, b=inner)]
    pair, ordered = sk.load(path, Loader(present)).state
    assert (type(pair), pair.w.sharding, pair.folder) == (Pair, w.sharding, pathlib.Path("a"))
    assert_bits(pair.w, w)
    assert (ordered, inner.state) == (collections.OrderedDict(b=inner, a=2), 3)


def test_a_callable_object_and_numpys_generator_are_stored_by_their_states(path):
    random = np.random.RandomState(1)
    random.normal()
    sk.save(path, [Scaler(np.arange(3)), random])
    scaler, other = sk.load(path, [Scaler(np.zeros(3)), np.random.RandomState(2)])
    assert (scaler(2).tolist(), other.normal()) == ([0, 2, 4], random.normal())


def test_an_object_is_set_only_if_the_whole_load_succeeds(path):
    class Picky(Loader):
        def set_state(self, state):
            raise KeyError("not my state")

    sk.save(path, {"a": Loader(1), "b": Loader(2), "w": noise((1000,))})
    like = {"a": Loader(0), "b": Loader(0), "w": noise((1000,))}
    with pytest.raises(sk.MismatchError, match="other shape"):
        sk.load(path, like | {"w": np.ones(2)})
    with pytest.raises(KeyError, match="not my state"):
        sk.load(path, like | {"b": Picky(0)})
    flip(largest_pack(path), 10)
    with pytest.raises(sk.CorruptError):
        sk.load(path, like)
    assert (like["a"].state, like["b"].state) == (0, 0)


def test_an_object_that_is_not_stored_is_missing(path):
    sk.save(path, {"step": 1})
    like = {"step": 0, "data": Loader({"position": 5})}
    with pytest.raises(sk.MismatchError, match=r"not in the checkpoint +data/position"):
        sk.load(path, like)
    assert sk.load(path, like, missing="keep") == {"step": 1, "data": like["data"]}
    assert like["data"].state == {"position": 5}


def test_what_cannot_be_stored_in_a_state_is_named(path):
    with pytest.raises(sk.UnsupportedError, match="data/seen: a set is not"):
        sk.save(path, {"data": Loader({"seen": {1}})})


def test_a_registered_pytree_is_stored_as_its_leaves_whatever_methods_it_has(path):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Registered(Scaler):
        scale: int
        shift: int

    sk.save(path, Registered(2, 3))
    like = Registered(0, 0)
    assert sk.load(path) == {"scale": 2, "shift": 3}
    assert (sk.load(path, like), like) == (Registered(2, 3), Registered(0, 0))


class Colour(enum.Enum):
    RED, BLUE = "red", 2


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


class Shape(enum.Enum):
    SQUARE, NOTHING = (1, 1), None


class Mode(enum.Flag):
    READ, WRITE = 1, 2


@pytest.mark.parametrize(
    ("value", "like", "stored"),
    [
        (Colour.BLUE, Colour.RED, 2),
        (Level.HIGH, Level.LOW, 2),
        (Shape.NOTHING, Shape.SQUARE, "NOTHING"),
        (Mode.READ | Mode.WRITE, Mode.READ, 3),
        (pathlib.Path("/data/é"), pathlib.Path(), "/data/é"),
        (pathlib.PurePosixPath("a" * 5000), pathlib.PurePosixPath(), "a" * 5000),
        (jnp.bfloat16, jnp.float32, "bfloat16"),
        (ml_dtypes.float8_e4m3fn, np.float32, "float8_e4m3fn"),
        (np.dtype(">i4"), np.dtype(bool), ">i4"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_configs_values_are_stored_plainly_and_take_their_types_from_like(
    path, value, like, stored
):
    Config = dataclasses.make_dataclass("Config", ["field"], frozen=True)
    sk.save(path, Config(value), metadata={"field": value} if len(str(stored)) < 99 else None)
    loaded = sk.load(path, Config(like)).field
    assert (loaded, type(loaded)) == (value, type(value))
    assert sk.load(path) == {"field": stored}
    assert sk.describe(path).metadata in ({}, {"field": stored})


@pytest.mark.parametrize(
    ("like", "message"),
    [(Colour.RED, "not a valid"), (Shape.SQUARE, "not a member"), (jnp.int8, "not a dtype")],
)
def test_a_stored_name_is_never_imported(path, like, message):
    sk.save(path, {"x": "os.system"})
    with pytest.raises(sk.MismatchError, match=message):
        sk.load(path, {"x": like})


def test_trees_as_the_first_release_stored_them_still_load(path):
    @dataclasses.dataclass
    class Counter:
        count: int

        def get_state(self):
            return self.count

        def set_state(self, state):
            self.count = state

    # It had placeholders for a dtype and for any callable, and the fields of any dataclass.
    sk.save(path, {"dtype": len, "level": 2, "scaler": len, "counter": {"count": 5}})
    like = {"dtype": jnp.bfloat16, "level": Level.LOW, "scaler": Scaler(3), "counter": Counter(0)}
    loaded = sk.load(path, like)
    assert loaded == like | {"level": 2, "counter": Counter(5)}
    assert (loaded["level"] is Level.HIGH, like["scaler"].scale) == (True, 3)
    sk.save(path, Counter(7), overwrite=True)
    assert (sk.load(path), sk.load(path, like["counter"]) is like["counter"]) == (7, True)


def test_linen_and_nnx_load_each_others_weights(path, tmp_path):
    from flax import linen, nnx

    x, layer = jnp.ones(3), nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    variables = linen.Dense(2).init(jax.random.key(1), x)
    sk.save(path, variables)
    sk.convert(path, tmp_path / "linen.safetensors", at="params")
    sk.save(tmp_path / "nnx", nnx.state(layer))
    assert "kernel/value" in [leaf.name for leaf in sk.describe(tmp_path / "nnx").leaves]
    params = sk.load(tmp_path / "nnx", variables["params"])
    assert_bits(linen.Dense(2).apply({"params": params}, x), layer(x))
    graph, state = nnx.split(layer)
    for loaded in sk.load(path, state, at="params"), sk.load(tmp_path / "linen.safetensors", state):
        assert_bits(nnx.merge(graph, loaded)(x), linen.Dense(2).apply(variables, x))


def test_a_value_with_siblings_is_no_variable(path):
    sk.save(path, {"a": {"value": 1, "count": 2}, "b": 3})
    like = {"a": 0, "b": {"value": 0, "count": 0}}
    assert sk.load(path, like, missing="keep", extra="ignore") == like


def test_describe_gives_metrics_time_and_shardings(path):
    with sk.Checkpointer(path) as ckpt:
        w = jax.device_put(noise((8, 4)), sharded(["x"]))
        ckpt.save(1, {"w": w, "step": 1}, metrics={"loss": 0.5})
        ckpt.add_metrics(1, {"top1": 3})
    found = sk.describe(path / "1")
    assert found.metrics == {"loss": 0.5, "top1": 3}
    assert abs(found.created.timestamp() - (path / "1/root.shardkeep").stat().st_mtime) < 100
    assert [leaf.sharding for leaf in found.leaves] == ["P('x') on x=8", None]
    assert "top1" in found._repr_html_() and "on x=8" in found._repr_html_()


class DictLoader(dict):
    position = 0

    def state_dict(self):
        return {"position": self.position, "items": dict(self)}

    def load_state_dict(self, state):
        self.position = state["position"]
        self.update(state["items"])


def test_a_dict_with_a_state_is_stored_as_that_state(path):
    saved, loader = DictLoader(epoch=3), DictLoader(epoch=0)
    saved.position = 1200
    sk.save(path, {"data": saved})
    assert sk.load(path, {"data": loader})["data"] is loader
    assert (loader, loader.position) == ({"epoch": 3}, 1200)
    # Earlier releases stored its items.
    sk.save(path, {"data": {"epoch": 4}}, overwrite=True)
    assert sk.load(path, {"data": loader})["data"] == {"epoch": 4}


def test_an_object_that_refuses_or_cannot_give_its_state_is_named(path):
    sk.save(path, {"train": {"loss": Loader({"other": 1})}})
    with pytest.raises(KeyError, match="The Scaler at train/loss refused the state"):
        sk.load(path, {"train": {"loss": Scaler(1)}})
    broken = Loader()
    del broken.state
    with pytest.raises(AttributeError, match="The Loader at data could not give its state"):
        sk.save(path, {"data": broken}, overwrite=True)
