"""An overwrite that fails leaves the old arrays or the new ones, and never some of each."""

import itertools
import json
import math
import shutil
import threading

import jax
import numpy as np
import pytest
from jax.experimental.array_serialization import serialization as theirs

import shardkeep as sk
from shardkeep import serialization as ours
from tests.support import proxy
from tests.support.oracle import assert_bits, sharded
from tests.support.serialized import read, stored, write

HALVES = sharded(["x"], (2,))


def filled(generation):
    return np.full(8, generation, np.float32)


def files(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("ocdbt", [False, True])
@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
def test_a_chunk_that_cannot_be_written_leaves_the_old_arrays(path, driver, ocdbt):
    specs = [ours.get_tensorstore_spec(path / name, ocdbt, driver=driver) for name in "ab"]
    specs = [spec | {"dtype": "float16"} for spec in specs]
    ours.run_serialization([jax.device_put(filled(1), HALVES)] * 2, specs)
    before = files(path)
    too_large = filled(2)
    too_large[-1] = 1e9
    with pytest.raises(sk.MismatchError, match="does not fit float16"):
        ours.run_serialization([jax.device_put(v, HALVES) for v in (filled(2), too_large)], specs)
    for spec in specs:
        assert stored(spec).tolist() == read(ours, spec).tolist() == [1] * 8
    assert ocdbt or files(path) == before


@pytest.mark.parametrize(("driver", "chunk"), [("zarr", "1"), ("zarr3", "c/1")])
def test_an_overwrite_that_stops_after_its_commit_loads_and_can_be_repeated(path, driver, chunk):
    spec = ours.get_tensorstore_spec(path, driver=driver)
    write(ours, filled(1), spec, HALVES)
    before = files(path)
    (path / chunk).unlink()
    (path / chunk / "in the way").mkdir(parents=True)
    with pytest.raises(sk.StorageError):
        write(ours, filled(2), spec, HALVES)
    assert_bits(read(ours, spec), filled(2))
    assert_bits(sk.load(path), filled(2))
    with pytest.raises(ValueError, match="NOT_FOUND"):
        stored(spec)

    shutil.rmtree(path / chunk)
    write(ours, filled(3), spec, HALVES)
    assert_bits(stored(spec), filled(3))
    assert files(path) == before


def test_an_overwrite_keeps_the_stored_codecs_and_attributes(path):
    spec = ours.get_tensorstore_spec(path, driver="zarr3")
    described = ours.get_tensorstore_spec(path, arr=filled(1), driver="zarr3")
    described["metadata"]["attributes"] = {"unit": "m"}
    write(theirs, filled(1), described, sharded())
    write(ours, filled(0), spec, sharded())
    assert_bits(stored(described), filled(0))
    assert json.loads((path / "zarr.json").read_text())["attributes"]["unit"] == "m"
    (path / "c/0").unlink()
    with pytest.raises(sk.CorruptError, match="c/0 is missing"):
        sk.load(path)


def test_an_overwrite_keeps_the_numbers_that_python_puts_in_attributes(path):
    spec = ours.get_tensorstore_spec(path) | {"metadata": {"fill_value": 0, "dtype": "<f4"}}
    write(ours, filled(1), spec, sharded())
    attributes = {"range": [-math.inf, 0.1], "seed": 2**70 + 1}
    (path / ".zattrs").write_text(json.dumps(attributes))
    write(ours, filled(2), spec, sharded())
    assert json.loads((path / ".zattrs").read_text()).items() >= attributes.items()


@pytest.mark.parametrize("ocdbt", [False, True])
def test_an_array_whose_files_are_private_stays_private(path, ocdbt):
    spec = ours.get_tensorstore_spec(path / "w", ocdbt)
    write(ours, filled(1), spec, HALVES)
    for name in files(path):
        (path / name).chmod(0o600)
    write(ours, filled(2), spec, HALVES)
    assert {(path / name).stat().st_mode & 0o777 for name in files(path)} == {0o600}


@pytest.mark.parametrize("count", [1, 2])
def test_a_bucket_that_stops_taking_writes_at_any_request(s3, monkeypatch, count):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, s3.env[name])

    def save(generation):
        ours.run_serialization([jax.device_put(filled(generation), HALVES)] * count, specs)

    def generations():
        try:
            return np.unique(ours.run_deserialization([HALVES] * count, specs)).tolist()
        except sk.NotFoundError:
            return []

    def allowing(writes):
        made = itertools.count()
        lock = threading.Lock()

        def rule(gate, request):
            if request.method in ("GET", "HEAD"):
                return proxy.forward(gate, request)
            # The allowed writes land before one is denied, since a failed save waits only briefly.
            with lock:
                return (proxy.forward if next(made) < writes else proxy.deny)(gate, request)

        return rule

    with proxy.Proxy(s3.endpoint) as gate:
        specs = [ours.get_tensorstore_spec(s3 / f"run/{i}") for i in range(count)]
        for spec in specs:
            spec["kvstore"].update(endpoint=gate.endpoint, aws_region="us-east-1")
        save(1)
        before, seen = s3.names(), []
        for writes in itertools.count():
            gate.rule = allowing(writes)
            try:
                save(2)
            except sk.StorageError:
                seen.append(generations())
            else:
                break
            gate.rule = proxy.forward
            save(1)
            assert generations() == [1]
        assert generations() == [2]
        gate.rule = proxy.forward
        save(3)
        assert s3.names() == before
    # Several arrays cannot change at once, so there is a moment when they do not load.
    phases = [state for state, _ in itertools.groupby(seen)]
    assert phases == ([[1], [2]] if count == 1 else [[1], [], [2]])
