"""`init=`: what a checkpoint lacks is computed, and nothing else is."""

import contextlib
import gc
import logging
import weakref

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import shardkeep as sk
from tests.support import releases
from tests.support.jobs import spread
from tests.support.oracle import (
    abstract,
    assert_bits,
    assert_same,
    flip,
    largest_pack,
    noise,
    sharded,
)

pytestmark = pytest.mark.posed

STORED = {"base": np.full((8, 4), -1, np.float32), "embed": np.full((5, 16), -2, np.float32)}
GROW = {"missing": "keep", "resize": "embed"}


def make():
    keys = jax.random.split(jax.random.key(0), 3)
    shapes = {"base": (8, 4), "embed": (16, 8), "head": (16,)}
    made = zip(keys, shapes.items(), strict=True)
    return {name: jax.random.uniform(key, shape) for key, (name, shape) in made}


def grown(dtype=np.float32):
    want = jax.tree.map(np.array, make())
    want["base"] = STORED["base"]
    want["embed"][:5] = -2
    return {name: array.astype(dtype) for name, array in want.items()}


def untraceable():
    return jax.tree.map(np.asarray, make())


def on_other_devices():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    return jax.jit(make, out_shardings=jax.NamedSharding(mesh, jax.sharding.PartitionSpec()))()


def assert_values(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert_bits(got[name], want[name])


@pytest.fixture
def saved(path):
    sk.save(path, STORED)
    return path


@pytest.mark.parametrize("init", [make, untraceable, on_other_devices])
def test_missing_leaves_and_padding_come_from_init_on_their_shardings(saved, init, caplog):
    rows = sharded(["x"])
    options = {"sharding": rows, "dtype": jnp.bfloat16}
    got = sk.load(saved, jax.eval_shape(make), init=init, **GROW, **options)
    assert_values(got, grown(jnp.bfloat16))
    assert all(array.sharding == rows for array in got.values())
    assert "embed was padded with values of `init` and cropped" in caplog.text


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("is_set", [False, True])
def test_init_is_only_traced_on_any_kind_of_mesh(saved, axis_type, is_set):
    types = (getattr(jax.sharding.AxisType, axis_type),)
    mesh = jax.make_mesh((8,), ("x",), axis_types=types)
    rows = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    like = {name: abstract(array, rows) for name, array in grown().items()}

    def init():
        state = make()
        assert isinstance(state["head"], jax.core.Tracer)
        return state

    with releases.set_mesh(mesh) if is_set else contextlib.nullcontext():
        got = sk.load(saved, like, init=init, **GROW)
    assert_values(got, grown())
    assert all(array.sharding == rows for array in got.values())


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4])
def test_padding_changes_no_stored_bit(path, dtype):
    """XLA widens narrow floats even to select them, which changes NaNs."""
    stored = noise((4096,), dtype)
    sk.save(path, stored)

    def init():
        return jnp.asarray(np.ones(4104, dtype)).copy()

    got = sk.load(path, jax.eval_shape(init), init=init, resize=True, sharding=sharded(["x"]))
    assert_bits(got, np.concatenate([stored, np.ones(8, dtype)]))


def test_an_integer_from_init_is_not_narrowed(saved):
    like = STORED | {"count": jax.ShapeDtypeStruct((2,), np.int8)}
    with pytest.raises(sk.MismatchError, match=r"count: it gives int32\[2\], and not int8\[2\]"):
        sk.load(saved, like, init=lambda: {"count": jnp.full(2, 300)}, missing="keep")


def test_what_is_stored_is_not_computed(saved):
    def init():
        def fail():
            raise AssertionError

        return make() | {"base": jax.pure_callback(fail, abstract(STORED["base"], None))}

    assert_values(sk.load(saved, jax.eval_shape(make), init=init, **GROW), grown())
    assert_values(sk.load(saved, STORED, init=lambda: 1 / 0, **GROW), STORED)


def test_leaves_keep_the_kind_and_the_place_that_like_has(saved):
    two = jax.NamedSharding(
        jax.sharding.Mesh(jax.devices()[2:4], "x"), jax.sharding.PartitionSpec()
    )
    host = releases.offloaded(sharded(["x"]))

    def init():
        return make() | {"count": 7, "weak": 0.5, "name": "new", "table": np.arange(3)}

    like = jax.eval_shape(make) | {"count": 0, "name": "", "table": np.zeros(3, np.int64)}
    like["weak"] = jax.eval_shape(lambda: 0.0)
    like["head"] = abstract(like["head"], two)
    for embed in (np.zeros((16, 8), np.float32), abstract(like["embed"], host)):
        got = sk.load(saved, like | {"embed": embed}, init=init, **GROW)
        assert_same([got.pop(name) for name in ("count", "weak", "name")], [7, 0.5, "new"])
        assert_same(got.pop("table"), np.arange(3))
        assert_values(got, grown())
        assert got["head"].sharding == two
        assert getattr(got["embed"], "sharding", None) == getattr(embed, "sharding", None)


def test_new_keys_come_from_init(path):
    def init():
        keys = jax.random.split(jax.random.key(1), 8)
        return {"keys": keys, "other": jax.random.key(2, impl="rbg")}

    old = jax.random.split(jax.random.key(0), 3)
    sk.save(path, {"keys": old})
    options = {"missing": "keep", "resize": True, "sharding": sharded(["x"])}
    got = sk.load(path, jax.eval_shape(init), init=init, **options)
    want = init() | {"keys": jnp.concatenate([old, init()["keys"][3:]])}
    assert_values(jax.tree.map(jax.random.key_data, got), jax.tree.map(jax.random.key_data, want))
    assert got["other"].dtype == want["other"].dtype


@pytest.mark.parametrize("stored_as", ["embed", "head"])
@pytest.mark.parametrize("keeps_ties", [False, True])
def test_an_nnx_model_gets_fresh_adapters_and_keeps_its_ties(path, stored_as, keeps_ties):
    releases.need_nnx_pytrees()
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.embed = nnx.Embed(6, 4, rngs=rngs)
            self.head = self.embed
            self.lora = nnx.LoRA(4, 2, 4, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

    sk.save(path, {stored_as: {"embedding": np.ones((4, 4), np.float32)}})
    like = (nnx if keeps_ties else jax).eval_shape(Model)
    model = sk.load(path, like, init=Model, missing="keep", resize=True)
    fresh = Model()
    assert model.head is model.embed
    assert_bits(model.embed.embedding[:4], np.ones((4, 4), np.float32))
    np.testing.assert_allclose(model.embed.embedding[4:], fresh.embed.embedding[4:], rtol=1e-6)
    np.testing.assert_allclose(model.lora.lora_a[...], fresh.lora.lora_a[...], rtol=1e-6)
    assert_bits(model.dropout(jnp.ones(32)), fresh.dropout(jnp.ones(32)))


@pytest.mark.parametrize(
    ("head", "complaint"),
    [
        (None, "it has no such leaf"),
        (np.zeros(3, np.float32), r"it gives float32\[3\], and not float32\[16\]"),
        (np.zeros(16, np.int32), r"it gives int32\[16\]"),
        (jax.ShapeDtypeStruct((16,), np.float32), "it gives a ShapeDtypeStruct"),
    ],
)
def test_an_init_that_does_not_fit_is_refused(saved, head, complaint):
    with pytest.raises(sk.MismatchError, match=f"`init` does not fit `like`:\n  head: {complaint}"):
        sk.load(saved, jax.eval_shape(make), init=lambda: make() | {"head": head}, **GROW)


def test_init_allows_nothing_by_itself(saved):
    with pytest.raises(sk.MismatchError, match=r"(?s)embed: stored.*not in the checkpoint  head"):
        sk.load(saved, jax.eval_shape(make), init=make)
    with pytest.raises(sk.MismatchError, match="`init` needs `like`"):
        sk.load(saved, init=make)
    with pytest.raises(sk.MismatchError, match="cannot be sharded      head"):
        like = STORED | {"head": jax.ShapeDtypeStruct((3,), np.float32)}
        sk.load(saved, like, init=make, missing="keep", sharding=sharded(["x"]))


@pytest.mark.parametrize("init", [make, untraceable])
def test_a_dropped_result_is_freed_at_once(saved, init):
    gc.disable()
    try:
        got = sk.load(saved, jax.eval_shape(make), init=init, **GROW)
        arrays = list(map(weakref.ref, got.values()))
        del got
        assert [array() for array in arrays] == [None] * 3
    finally:
        gc.enable()


def test_a_resume_grows_from_an_init_that_loads_and_outlives_its_damage(tmp_path, caplog):
    caplog.set_level(logging.INFO, "shardkeep")
    like = jax.eval_shape(make)
    sk.save(tmp_path / "base", make(), compression="none")

    def init():
        return sk.load(tmp_path / "base", like)

    with sk.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, STORED)
        ckpt.save(2, STORED)
        state, step = ckpt.restore_or(like, init, **GROW)
        assert step == 2 and "`init` cannot be traced" in caplog.text
        assert_values(state, grown())
        assert_values(ckpt.load(1, like, init=make, **GROW), grown())
        flip(largest_pack(tmp_path / "base"), 5)
        with pytest.raises(sk.MismatchError, match=r"`init` failed: .*checksum"):
            ckpt.restore_or(like, init, **GROW)
        assert ckpt.steps() == [1, 2]


def test_several_processes_grow_a_model_together(job, saved):
    def load(rank, path):
        want = grown()
        like = {name: spread(np.zeros_like(array), ["x"]) for name, array in want.items()}
        for init in (make, untraceable):
            got = sk.load(
                path,
                like | {"local": jnp.zeros(2)},
                init=lambda init=init: init() | {"local": jnp.full(2, float(rank))},
                **GROW,
            )
            assert_bits(got.pop("local"), np.full(2, rank, np.float32))
            assert_values(got, want)
            assert all(got[name].sharding == like[name].sharding for name in want)

    job.run(load, saved)
