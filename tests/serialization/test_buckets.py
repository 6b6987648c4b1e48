"""`shardkeep.serialization` on object stores. TensorStore works on local copies of the objects."""

import concurrent.futures

import jax
import numpy as np
import pytest
from jax.experimental.array_serialization import serialization as theirs

from shardkeep import serialization as ours
from tests.support import buckets
from tests.support.oracle import assert_bits, noise
from tests.support.serialized import (
    ROWS,
    read,
    stored,
    write,
)

pytestmark = [pytest.mark.bucket, pytest.mark.engine]


@pytest.fixture
def gcs():
    with buckets.gcs_server() as endpoint:
        yield buckets.gcs_prefix(endpoint)


@pytest.mark.parametrize("ocdbt", [False, True])
def test_each_reads_what_the_other_put_in_s3(s3, tmp_path, monkeypatch, ocdbt):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, s3.env[name])

    def remote(name):
        spec = ours.get_tensorstore_spec(s3 / f"run/{name}", ocdbt)
        kvstore = spec["kvstore"].get("base", spec["kvstore"])
        kvstore.update(endpoint=s3.endpoint, aws_region="us-east-1")
        return spec

    small, large = noise((8, 8)), noise((8, 300_000))
    write(theirs, small, ours.get_tensorstore_spec(tmp_path / "up/a", ocdbt))
    s3.upload(tmp_path / "up", "run")
    assert_bits(read(ours, remote("a"), ROWS), small)
    write(ours, large, remote("b") | {"metadata": {"chunks": large.shape}})
    assert_bits(read(ours, remote("b"), ROWS), large)
    copy = s3.download("run", tmp_path / "down")
    for name, value in [("a", small), ("b", large)]:
        assert_bits(stored(ours.get_tensorstore_spec(copy / name, ocdbt)), value)


@pytest.mark.parametrize("ocdbt", [False, True])
@pytest.mark.parametrize("cloud", ["s3", "gcs"])
def test_writers_side_by_side_in_a_bucket_lose_nothing(request, monkeypatch, cloud, ocdbt):
    bucket = request.getfixturevalue(cloud)
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    specs = [ours.get_tensorstore_spec(bucket / f"run/{i}", ocdbt) for i in range(6)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda i: write(ours, np.arange(8) + i, specs[i], ROWS), range(6)))
    for i, array in enumerate(ours.run_deserialization([ROWS] * 6, specs)):
        assert_bits(array, jax.numpy.arange(8) + i)
