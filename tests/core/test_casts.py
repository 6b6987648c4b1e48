import warnings

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import shardkeep as sk
from tests.support import releases
from tests.support.oracle import DTYPES, assert_bits, noise, weights, width

pytestmark = pytest.mark.posed


def inputs(dtype):
    """Every value of a narrow dtype. Of a wide one: noise, and values around narrow types' ties."""
    if dtype.itemsize <= 2:
        return np.arange(1 << width(dtype)).astype(f"u{dtype.itemsize}").view(dtype)
    ties = np.arange(0, 1 << 16, 3, np.uint16).view(np.float16).astype(float)
    ties = ties[np.isfinite(ties)]
    near = np.concatenate([ties, ties * (1 + 2**-11), ties * (1 + 2**-20), ties * (1 - 2**-40)])
    return np.concatenate([noise((5000,), dtype), reference(near, dtype)])


def reference(values, dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return values.astype(dtype)
        except TypeError:  # ml_dtypes has no direct cast between some of its own types.
            return values.astype(np.float32).astype(dtype)


def is_defined(values, target):
    """NumPy leaves it to the processor what a float becomes if no integer holds it."""
    if values.dtype.kind not in "fc" and "complex" not in values.dtype.name:
        return np.ones(values.shape, bool)
    if target.kind not in "iu" or values.dtype.name.startswith(("float8", "bfloat")):
        return np.ones(values.shape, bool)
    with np.errstate(invalid="ignore"):
        whole, limits = np.trunc(reference(values, float)), np.iinfo(target)
    return (whole >= limits.min) & (whole < limits.max + 1)


@pytest.mark.skipif(
    ml_dtypes.__version__.startswith("0.4."), reason="it wraps floats that no integer holds"
)
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_unsafe_casts_agree_with_numpy_and_ml_dtypes(path, source):
    values = inputs(source)
    sk.save(path, values)
    wrong = {}
    for target in DTYPES:
        got, want = (
            sk.load(path, np.empty(values.shape, target), casting="unsafe"),
            reference(values, target),
        )
        bits = [array.view(np.uint8).reshape(len(values), -1) for array in (got, want)]
        wide = [reference(array, complex) for array in (got, want)]
        both_nan = np.isnan(wide[0]) & np.isnan(wide[1])
        differs = (bits[0] != bits[1]).any(1) & ~both_nan & is_defined(values, target)
        if differs.any():
            wrong[target.name] = [array[differs][:3].tolist() for array in (values, got, want)]
    assert not wrong


@pytest.mark.parametrize(
    ("value", "target"),
    [
        (np.float32(-1e6), np.float16),
        (np.float32(3.4e38), ml_dtypes.bfloat16),
        (np.float64(1e39), np.float32),
        (np.float32("nan"), np.int8),
        (np.float32("inf"), np.int64),
        (np.float32(128), np.int8),
        (np.float32(0.9), np.int32),
        (np.float32(-0.6), np.uint8),
        (np.float64(2**51 + 0.5), np.int64),
        (np.float16(6e-8), np.int16),
        (ml_dtypes.bfloat16(1.5), ml_dtypes.int4),
        (np.complex64(2.5), np.int32),
        (np.float32(0.5), np.bool_),
        (np.float16(465), ml_dtypes.float8_e4m3fn),
        (np.float32("inf"), ml_dtypes.float8_e4m3fn),
        (np.float32(7), "float4_e2m1fn"),
        (np.float32("nan"), "float4_e2m1fn"),
        (np.int32(-1), np.uint32),
        (np.int8(8), ml_dtypes.int4),
        (np.int32(70_000), np.float16),
        (np.int32(1001), ml_dtypes.bfloat16),
        (np.int64(2**53 + 1), np.float64),
        (np.int8(2), np.bool_),
        (np.complex64(1j), np.float32),
    ],
    ids=str,
)
def test_a_checked_cast_refuses_to_lose_a_value(path, value, target):
    if isinstance(target, str):
        releases.need_dtypes(target)
        target = np.dtype(target)
    values = np.zeros(1000, value.dtype)
    values[777] = value
    sk.save(path, {"w": values})
    with pytest.raises(
        sk.MismatchError, match=f'(?s)cannot cast w: .*{np.dtype(target)}.*"unsafe"'
    ):
        sk.load(path, {"w": np.empty(1000, target)})


@pytest.mark.parametrize("target", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_a_checked_cast_rounds_and_keeps_infinities_and_nans(path, target):
    values = np.array([0.1, -0.0, 1e-44, 57000, np.inf, -np.inf, np.nan], np.float32)
    sk.save(path, values)
    assert_bits(sk.load(path, dtype=target), values.astype(target))


def test_a_checked_cast_to_integers_takes_whole_numbers_and_no_fractions(path):
    like = {"w": np.zeros(3, np.int64), "lr": np.int32(0)}
    sk.save(path, {"w": np.array([-0.0, -7, 2**62]), "lr": 3.0})
    got = sk.load(path, like)
    assert (got["w"].tolist(), got["lr"]) == ([0, -7, 2**62], 3)
    sk.save(path, {"w": np.zeros(3), "lr": 0.9}, overwrite=True)
    with pytest.raises(sk.MismatchError, match=r"lr: the float64 value 0\.9 does not fit int32"):
        sk.load(path, like)
    assert sk.load(path, like, casting="unsafe")["lr"] == 0
    # A tile of one repeated value is cast once, and not element by element.
    sk.save(path, np.full(10_000, 0.5), overwrite=True)
    with pytest.raises(sk.MismatchError, match=r"0\.5 does not fit int8"):
        sk.load(path, np.zeros(10_000, np.int8))


def test_dtype_casts_only_floating_point_arrays(path):
    tree = {"w": weights((700, 900)), "n": np.arange(3), "z": np.ones(2, np.complex64), "lr": 0.1}
    sk.save(path, tree, compression="float")
    for like in (None, tree):
        got = sk.load(path, like, dtype=jnp.bfloat16)
        assert_bits(got["w"], tree["w"].astype(jnp.bfloat16))
        assert (got["n"].dtype, got["z"].dtype, got["lr"]) == (np.int64, np.complex64, 0.1)
    with pytest.raises(sk.MismatchError, match="floating-point"):
        sk.load(path, dtype=np.int8)


def test_python_numbers_come_back_where_like_has_their_abstract_form(path):
    saved = {"tokens": 123_456_789_012.0, "step": 2**40, "rate": 0.1, "w": jnp.ones(2)}
    sk.save(path, saved)
    like = jax.eval_shape(lambda: {"tokens": 0.0, "step": 0, "rate": 0, "w": jnp.ones(2)})
    loaded = sk.load(path, like)
    for name in ("tokens", "step", "rate"):
        assert (loaded[name], type(loaded[name])) == (saved[name], type(saved[name]))


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        (np.full(2, 1.003, np.float32), jnp.bfloat16),
        (np.full(2, 1e-9, np.float32), jnp.float16),
        (np.full(2, 1e9 + 1), jnp.float32),
        (0.1, jnp.float32),
    ],
)
def test_a_resume_rounds_only_if_dtype_asks_for_it(path, stored, wanted):
    like, rounded = {"x": jnp.zeros(np.shape(stored), wanted)}, np.asarray(stored).astype(wanted)
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"x": stored})
        with pytest.raises(sk.MismatchError, match=r"(?s)x: .*would be rounded.*dtype="):
            ckpt.restore_or(like)
        assert_bits(ckpt.restore_or(like, dtype=wanted)[0]["x"], rounded)
        assert_bits(ckpt.load(1, like)["x"], rounded)


def test_a_resume_casts_what_survives_and_never_changes_an_integer(path):
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"w": np.full(2, 1.5), "n": np.full(2, 1001)})
        like = {"w": jnp.zeros(2, jnp.bfloat16), "n": jnp.zeros(2, jnp.int16)}
        state, _ = ckpt.restore_or(like)
        assert_bits(state["w"], np.full(2, 1.5, jnp.bfloat16))
        assert_bits(state["n"], np.full(2, 1001, np.int16))
        for dtype in (None, jnp.bfloat16):
            with pytest.raises(sk.MismatchError, match=r"(?s)1001 does not fit.*dtype="):
                ckpt.restore_or(like | {"n": like["w"]}, dtype=dtype)


@pytest.mark.parametrize("to", ["shardkeep", "orbax"])
def test_a_resume_gives_back_python_numbers_from_any_format(path, to):
    def make_state():
        return {"tokens": 0.0, "step": 0, "w": jnp.ones(2)}

    sk.convert(make_state() | {"tokens": 123_456_789_012.0, "step": 2**40}, path / "1", to=to)
    with sk.Checkpointer(path) as ckpt:
        state, _ = ckpt.restore_or(jax.eval_shape(make_state), init=make_state)
    assert repr([state["tokens"], state["step"]]) == repr([123_456_789_012.0, 2**40])
