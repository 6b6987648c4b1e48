"""`open`: leaves by name, read as they are indexed."""

import numpy as np
import pytest

import shardkeep as sk
from shardkeep._load import lazy
from tests.support import scripts
from tests.support.oracle import assert_bits, flip, largest_pack, noise

X = noise((6, 10, 7))


@pytest.fixture
def opened(path):
    sk.save(path, {"p": [{"x": X}], "step": 3, "note": "n" * 5000, "s": np.int8(2), "no": None})
    return sk.open(path)


def test_at_and_dtype_are_as_in_load(opened, path):
    assert list(sk.open(path, at="p")) == ["0/x"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(sk.open(path, at="p/0", dtype="float64")["x"][2], X[2])
    assert [sk.open(path, dtype="float64")[name].dtype for name in ("p/0/x", "s")] == ["f8", "i1"]
    with pytest.raises(sk.MismatchError, match="typo"):
        sk.open(path, at="typo")


def test_it_is_a_read_only_mapping_of_leaves(opened):
    assert list(opened) == ["p/0/x", "step", "note", "s"]
    assert (opened["step"], opened["note"], opened["s"][()]) == (3, "n" * 5000, 2)
    assert "p" not in opened and opened.get("p") is None
    array = opened["p/0/x"]
    assert (array.shape, array.dtype, len(array), array.nbytes) == (X.shape, X.dtype, 6, X.nbytes)
    assert_bits(np.asarray(array), X)
    with pytest.raises(TypeError):
        opened["step"] = 4
    with pytest.raises(TypeError):
        array[0] = 4


@pytest.mark.parametrize("most_skipped", [0, 300, 1 << 20])
def test_indices_mean_what_they_do_in_numpy(opened, monkeypatch, most_skipped):
    monkeypatch.setattr(lazy, "_MOST_SKIPPED", most_skipped)
    s = np.s_
    for index in [
        *[(), ..., -1, np.int64(2), s[1, 2, 3], s[1, 2, 3, ...], s[..., 2], s[None, 1, ..., None]],
        *[s[5, :, :2], s[4:2], s[-100:100], s[::-1], s[::2, ::-3], s[1::4, 3, ::2], s[:, :, ::5]],
    ]:
        got = opened["p/0/x"][index]
        assert type(got) is type(X[index])
        assert_bits(got, X[index])


@pytest.mark.parametrize("index", [6, -7, (0, 0, 0, 0), (..., ...), [0, 1], True, 1.0, "a"])
def test_other_indices_are_refused(opened, index):
    with pytest.raises(IndexError):
        opened["p/0/x"][index]


def test_only_the_blocks_that_an_index_touches_are_read(path):
    x = noise((4, 1 << 18))
    sk.save(path, {"x": x}, compression="none")
    flip(largest_pack(path), 100)
    array, damaged = sk.open(path)["x"], 0
    for start in range(0, 1 << 18, 1 << 16):
        index = np.s_[:, start : start + (1 << 16)]
        try:
            assert_bits(array[index], x[index])
        except sk.CorruptError:
            damaged += 1
    assert damaged == 1


def test_a_checkpoint_that_has_been_replaced_is_not_mixed_with_the_new_one(opened, path):
    sk.save(path, {"p": [{"x": X + 1}]}, overwrite=True)
    with pytest.raises(sk.NotFoundError, match="deleted or replaced"):
        opened["p/0/x"][0]


@pytest.mark.processes
def test_it_needs_no_jax_and_leaves_pythons_open_alone(opened, path):
    code = """
        import builtins
        from shardkeep import *
        assert open is builtins.open
        sk.convert({"x": sk.open(sys.argv[1])["p/0/x"][0]}, sys.argv[1] + ".safetensors")
        assert "jax" not in sys.modules
    """
    scripts.run(code, path)
