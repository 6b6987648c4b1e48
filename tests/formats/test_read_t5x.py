"""T5X's checkpoints, laid out as T5X does with the libraries that it uses: Flax and TensorStore."""

import shutil

import flax.serialization
import ml_dtypes
import numpy as np
import pytest
import tensorstore as ts

import shardkeep as sk
from tests.support.oracle import assert_same, weights

pytestmark = pytest.mark.engine


KERNEL = weights((6, 5))
NAME = "target.head.kernel"


def write_array(folder, name, array):
    """Returns the spec that T5X would put in the array's place."""
    chunks = [max(length // 2, 1) for length in array.shape]
    metadata = {"shape": array.shape, "chunks": chunks, "compressor": {"id": "gzip"}}
    spec = {"driver": "zarr", "dtype": array.dtype.name, "metadata": metadata}
    kvstore = {"driver": "file", "path": str(folder / name)}
    ts.open(spec | {"kvstore": kvstore}, create=True).result().write(array).result()
    return ts.Spec(spec | {"kvstore": {"driver": "file", "path": name}}).to_json()


def state(kernel, version=3):
    optimizer = {"state": {"step": np.int32(20)}, "target": {"head": {"kernel": kernel}}}
    return {"optimizer": optimizer, "version": version}


def write_state(folder, kernel, version=3):
    (folder / "checkpoint").write_bytes(
        flax.serialization.msgpack_serialize(state(kernel, version))
    )


@pytest.fixture
def step(tmp_path):
    return tmp_path / "checkpoint_20"


@pytest.fixture
def spec(step):
    spec = write_array(step, NAME, KERNEL)
    write_state(step, spec)
    return spec


@pytest.mark.parametrize(
    "place",
    [
        {},
        {"kvstore": {"driver": "gfile", "path": f"{NAME}/"}},
        {"kvstore": {"driver": "gcs", "bucket": "t5x-dummy-bucket", "path": f"{NAME}/"}},
        {"kvstore": {"driver": "gcs", "bucket": "t5x-dummy-bucket"}, "path": NAME},
        {"kvstore": {"driver": "gfile"}, "path": NAME},
    ],
)
def test_each_form_of_spec_leads_to_the_array_beside_the_file(step, spec, place):
    write_state(step, spec | place)
    for path in step, step / "checkpoint":
        assert_same(sk.load(path), state(KERNEL))
        assert sk.describe(path).format == "t5x"


def test_the_arrays_are_described_converted_and_resumed_from(step, spec, tmp_path_factory):
    assert (
        sk.LeafInfo("optimizer/target/head/kernel", (6, 5), KERNEL.dtype, KERNEL.nbytes)
        in sk.describe(step).leaves
    )
    converted = tmp_path_factory.mktemp("converted")
    sk.convert(step, converted)
    assert_same(sk.load(converted), state(KERNEL))
    with sk.Checkpointer(step.parent) as ckpt:
        assert_same(ckpt.restore_or(state(KERNEL * 0)), (state(KERNEL), 20))


def test_a_tree_in_t5xs_own_order_with_arrays_of_no_axes(step):
    arrays = {"count": np.asarray(7, np.int32), "half": weights((4,), ml_dtypes.bfloat16)}
    specs = {name: write_array(step, name, array) for name, array in arrays.items()}
    (step / "checkpoint").write_bytes(
        flax.serialization.to_bytes({"version": 3, "optimizer": specs})
    )
    assert_same(sk.load(step), {"version": 3, "optimizer": arrays})


def test_version_2_stored_bfloat16_as_uint16(step):
    half = weights((4, 3), ml_dtypes.bfloat16)
    write_state(step, write_array(step, NAME, half.view(np.uint16)), version=2)
    assert_same(sk.load(step), state(half, version=2))


@pytest.mark.parametrize("lost", ["1.0", ".zarray", ""])
def test_verify_misses_no_lost_weights(step, spec, lost):
    if lost:
        (step / NAME / lost).unlink()
    else:
        shutil.rmtree(step / NAME)
    with pytest.raises(sk.CorruptError, match=f"{NAME}/{lost}"):
        sk.verify(step)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kvstore": {"driver": "file", "path": "../other"}}, sk.CorruptError, "outside"),
        ({"path": "../../other"}, sk.CorruptError, "outside"),
        ({"kvstore": {"driver": "file", "path": "/other"}}, sk.CorruptError, "outside"),
        ({"kvstore": {"driver": "file"}}, sk.CorruptError, "no path"),
        ({"dtype": "int32"}, sk.CorruptError, "unlike the spec"),
        ({"metadata": {"shape": [5, 6]}}, sk.CorruptError, "unlike the spec"),
        ({"kvstore": {"driver": "memory", "path": NAME}}, sk.UnsupportedError, "not a folder"),
        ({"driver": "n5"}, sk.UnsupportedError, "head/kernel that has the driver n5"),
        ({"transform": {"input_shape": [2, 2]}}, sk.UnsupportedError, "transform"),
    ],
)
def test_a_spec_that_cannot_be_followed_is_refused(step, spec, change, error, message):
    write_array(step.parent, "other", KERNEL)
    write_state(step, spec | change)
    with pytest.raises(error, match=message):
        sk.load(step)


def test_two_leaves_that_t5x_stored_under_one_name_are_refused(step, spec):
    write_state(step, {"a.b": spec, "a": {"b": spec}})
    with pytest.raises(sk.CorruptError, match="another leaf's array"):
        sk.load(step)
