"""What the serializer wrote loads as it was saved, or raises."""

import asyncio
import shutil

import jax
import numpy as np
import pytest
import tensorstore as ts
from jax.experimental.array_serialization import serialization as theirs

import shardkeep as sk
from shardkeep import serialization as ours
from tests.support.oracle import assert_bits, flip, noise, sharded
from tests.support.serialized import ROWS, database, read, stored, write

HALVES = sharded(["x"], (2,))


@pytest.mark.parametrize("ocdbt", [False, True])
@pytest.mark.parametrize(
    ("driver", "metadata", "chunk"),
    [("zarr", {}, "1"), ("zarr", {"fill_value": 7}, "1"), ("zarr3", {}, "c/1")],
)
def test_a_lost_chunk_is_an_error_for_every_reader(tmp_path, driver, metadata, chunk, ocdbt):
    run = tmp_path / "run"
    spec = ours.get_tensorstore_spec(run / "w", ocdbt, driver=driver)
    write(ours, np.arange(8, dtype=np.int32), spec | {"metadata": metadata}, HALVES)
    assert stored(spec).tolist() == list(range(8))
    if ocdbt:
        del database(run)[f"w/{chunk}"]
    else:
        (run / "w" / chunk).unlink()
    for call in (
        lambda: read(ours, spec),
        lambda: sk.load(run),
        lambda: sk.verify(run),
        lambda: sk.convert(run, tmp_path / "converted"),
    ):
        with pytest.raises(sk.CorruptError, match=f"{chunk} (in .* )?is missing"):
            call()


def test_an_array_of_an_orbax_checkpoint_says_by_itself_that_it_has_every_chunk(tmp_path):
    sk.convert({"w": np.ones(8, np.float32)}, tmp_path / "c", to="orbax")
    manifest = next((tmp_path / "c").rglob("manifest.ocdbt"))
    del database(manifest.parent)["w/c/0"]
    spec = ours.get_tensorstore_spec(manifest.parent / "w", True, driver="zarr3")
    with pytest.raises(sk.CorruptError, match="is missing"):
        read(ours, spec)


def test_a_chunk_that_jax_left_out_is_the_fill_value_unless_the_spec_forbids_that(path):
    spec = ours.get_tensorstore_spec(path, driver="zarr3")
    value = np.repeat(np.float32([1, 0]), 4)
    write(theirs, value, spec, HALVES)
    with pytest.warns(match="c/1"):
        assert_bits(read(ours, spec), value)
    with pytest.raises(sk.CorruptError, match="c/1"):
        read(ours, spec | {"fill_missing_data_reads": False})


@pytest.mark.parametrize("ocdbt", [False, True])
@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
def test_a_flipped_bit_is_noticed_even_by_a_read_of_the_first_rows(path, driver, ocdbt):
    spec = ours.get_tensorstore_spec(path / "w", ocdbt, driver=driver)
    value = noise((1024, 256), np.uint32)
    write(ours, value, spec, sharded())
    assert_bits(read(theirs, spec), value)
    flip(max(path.rglob("*"), key=lambda file: file.stat().st_size), 1000)
    for shape in (None, (8, 256)):
        with pytest.raises(sk.CorruptError, match="checksum"):
            read(ours, spec, shape=shape)
    with pytest.raises(sk.CorruptError, match="checksum"):
        sk.verify(path)


@pytest.mark.parametrize("large", [np.int64(5_000_000_000), np.uint64(1 << 32), np.float64(0.1)])
def test_without_x64_a_value_that_would_change_is_an_error(path, large):
    spec = ours.get_tensorstore_spec(path)
    value = np.arange(16).astype(large.dtype)
    narrow = jax.dtypes.canonicalize_dtype(large.dtype)
    with jax.enable_x64():
        write(ours, value, spec, ROWS)
    assert_bits(read(ours, spec), value.astype(narrow))

    value[0] = large
    shutil.rmtree(path)
    with jax.enable_x64():
        write(ours, value, spec, ROWS)
    for call in (
        lambda: read(ours, spec),
        lambda: read(ours, spec, dtype=large.dtype),
        lambda: read(ours, ts.open(spec).result()[:8].spec()),
        lambda: read(ours, ts.array(value).spec()),
        lambda: asyncio.run(ours.async_deserialize(ROWS, spec)),
    ):
        with pytest.raises(sk.MismatchError, match="jax_enable_x64"):
            call()
    assert_bits(read(ours, spec, dtype=narrow), value.astype(narrow))
