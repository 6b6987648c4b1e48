"""Tiles of floats that are encoded in one pass, and decoded a strip at a time."""

import jax
import ml_dtypes
import numpy as np
import pytest

import shardkeep as sk
from tests.support.oracle import assert_bits, weights


def by_columns(value, dtype):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    spec = jax.sharding.PartitionSpec(*[None] * (value.ndim - 1), "x")
    return jax.ShapeDtypeStruct(value.shape, dtype, sharding=jax.NamedSharding(mesh, spec))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(700, 1024), (333, 1000), (5, 70, 768), (300_008,)], ids=str)
def test_they_load_onto_another_layout_and_dtype(path, shape, dtype):
    value = weights(shape, dtype)
    report = sk.save(path, value)
    assert report.stored_bytes < 0.9 * value.nbytes
    assert_bits(np.asarray(sk.load(path, by_columns(value, dtype))), value)
    assert_bits(np.asarray(sk.load(path, by_columns(value, np.float32))), value.astype(np.float32))


def test_a_constant_tile_is_still_stored_as_one_element(path):
    assert sk.save(path, np.full((1024, 1024), 0.37, np.float32)).stored_bytes < 4096


def test_damage_is_reported_as_that_and_not_as_a_failed_cast(path):
    value = weights((256, 1024))
    value[0, 0] = 1e30
    sk.save(path, value)
    with pytest.raises(sk.MismatchError, match="cannot cast"):
        sk.load(path, by_columns(value, np.float16))
    (pack,) = path.glob("*.pack")
    stored = bytearray(pack.read_bytes())
    stored[len(stored) // 2] ^= 1
    pack.write_bytes(stored)
    with pytest.raises(sk.CorruptError, match="fails its checksum"):
        sk.load(path, by_columns(value, np.float16))
