"""`shardkeep.serialization` in a job of four processes."""

import asyncio
import concurrent.futures
import contextlib
import os
import sys
import time

import jax
import numpy as np
import pytest
import tensorstore as ts
from jax.experimental.array_serialization import serialization as theirs

import shardkeep as sk
from shardkeep import serialization as ours
from tests.support.jobs import coordinator_keys, spread
from tests.support.oracle import assert_bits, noise
from tests.support.serialized import (
    arrays_in,
    dump,
    stored,
)

VALUE = noise((16, 24))
SPECS = [(["x"], (8,)), (["y", "x"], (4, 2)), (["y"], (4, 2)), ([], (8,))]


def specs_in(path, ocdbt):
    return [ours.get_tensorstore_spec(path / str(i), ocdbt) for i in range(len(SPECS))]


def arrays():
    return [spread(VALUE, *spec) for spec in SPECS]


@pytest.mark.parametrize("ocdbt", [False, True])
@pytest.mark.parametrize("we_write", [True, False])
def test_each_reads_what_the_other_wrote(job, path, ocdbt, we_write):
    def work(rank, path, ocdbt, we_write):
        writer, reader = (ours, theirs) if we_write else (theirs, ours)
        manager, calls, partial = writer.GlobalAsyncCheckpointManager(), [], path.with_name("tmp")

        def commit():
            calls.append(os.rename(partial, path))

        manager.serialize(arrays(), specs_in(partial, ocdbt), on_commit_callback=commit)
        manager.wait_until_finished()
        shardings = [array.sharding for array in arrays()[::-1]]
        for array in reader.run_deserialization(shardings, specs_in(path, ocdbt)):
            assert_bits(array, VALUE)
        return len(calls), coordinator_keys()

    assert job.run(work, path, ocdbt, we_write) == [(1, []), (0, []), (0, []), (0, [])]
    if ocdbt and we_write:
        assert len(dump(path)["versions"]) == 1


def test_no_process_waits_in_the_collective_for_a_chunk_of_one_that_has_failed(job, path):
    def work(rank, path):
        specs = [spec | {"metadata": {"chunks": [3, 12]}} for spec in specs_in(path, False)]
        ours.run_serialization(arrays(), specs[rank == 2 :])

    for rank, error in enumerate(job.attempt(work, path)):
        assert type(error).__name__ == ("MismatchError" if rank == 2 else "PeerError")


@pytest.mark.parametrize("ocdbt", [False, True])
def test_a_chunk_may_span_processes(job, path, ocdbt):
    def work(rank, path, ocdbt):
        specs = [spec | {"metadata": {"chunks": [3, 12]}} for spec in specs_in(path, ocdbt)]
        ours.run_serialization(arrays(), specs)

    job.run(work, path, ocdbt)
    for spec in specs_in(path, ocdbt):
        assert_bits(stored(spec), VALUE)


@pytest.mark.parametrize("ocdbt", [False, True])
def test_coroutines_need_no_other_process(job, path, ocdbt):
    def work(rank, path, ocdbt, turn):
        async def main():
            pairs = zip(arrays(), specs_in(path, ocdbt), strict=True)
            await asyncio.gather(*(ours.async_serialize(*pair, primary_host=1) for pair in pairs))

        if rank in turn:
            asyncio.run(main())

    job.run(work, path, ocdbt, [2])
    job.run(work, path, ocdbt, [0, 1, 3])
    for spec in specs_in(path, ocdbt):
        assert_bits(stored(spec), VALUE)


def test_each_process_may_have_a_database_of_its_own(job, path):
    def work(rank, path):
        ours.run_serialization(arrays()[:1], [ours.get_tensorstore_spec(path / "a", True, rank)])

    job.run(work, path)
    for rank in range(4):
        rows = slice(4 * rank, 4 * rank + 4)
        assert_bits(stored(ours.get_tensorstore_spec(path / "a", True, rank))[rows], VALUE[rows])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("ocdbt", [False, True])
def test_one_path_may_be_another_disk_in_each_process(job, path, ocdbt):
    def work(rank, path, ocdbt):
        (path / str(rank)).mkdir(parents=True)
        with contextlib.chdir(path / str(rank)):
            spec = ours.get_tensorstore_spec("/proc/self/cwd/a", ocdbt)
            for value in (np.zeros_like(VALUE), VALUE):
                ours.run_serialization([spread(value, *SPECS[0])], [spec])

    job.run(work, path, ocdbt)
    for rank in range(4):
        rows, spec = slice(4 * rank, 4 * rank + 4), path / str(rank) / "a"
        assert_bits(stored(ours.get_tensorstore_spec(spec, ocdbt))[rows], VALUE[rows])


@pytest.mark.parametrize("ocdbt", [False, True])
def test_one_process_failing_fails_all_and_publishes_nothing(job, path, ocdbt):
    def work(rank, path, ocdbt):
        value = np.ones((8, 100), np.float32)
        value[4] = 1e9
        manager = ours.GlobalAsyncCheckpointManager()
        spec = ours.get_tensorstore_spec(path / "a", ocdbt) | {"dtype": "float16"}
        manager.serialize([spread(value, ["x"])], [spec], on_commit_callback=(path / "ok").touch)
        manager.wait_until_finished()

    errors = job.attempt(work, path, ocdbt)
    assert list(map(type, errors)) == [sk.PeerError, sk.PeerError, sk.MismatchError, sk.PeerError]
    assert not {"ok", ".zarray", "manifest.ocdbt"} & {file.name for file in path.rglob("*")}


@pytest.mark.parametrize("ocdbt", [False, True])
@pytest.mark.parametrize("together", [True, False])
def test_an_overwrite_that_fails_in_one_process_never_loads_as_a_mixture(
    job, path, ocdbt, together
):
    def work(rank, spec, value, together):
        if together:
            ours.run_serialization([spread(value, ["x"])], [spec])
        else:
            asyncio.run(ours.async_serialize(spread(value, ["x"]), spec))

    spec = ours.get_tensorstore_spec(path / "a", ocdbt) | {"dtype": "float16"}
    old, new, too_large = (np.full((8, 100), n, np.float32) for n in (1, 2, 2))
    too_large[4] = 1e9
    job.run(work, spec, old, together)
    assert isinstance(job.attempt(work, spec, too_large, together)[2], sk.MismatchError)
    if together:
        assert (sk.load(path)["a"] == 1).all()
    else:
        with pytest.raises(sk.CorruptError, match="is missing"):
            sk.load(path)
    job.run(work, spec, new, together)
    assert (stored(spec) == 2).all()
    assert not list(path.rglob(".shardkeep*"))


def test_an_array_of_one_process_is_refused(job, path):
    def work(rank, path):
        with pytest.raises(ValueError, match="fully addressable"):
            ours.run_serialization([jax.numpy.ones(3)], specs_in(path, False)[:1])

    job.run(work, path)


def test_a_late_process_times_the_others_out(job, path):
    def work(rank, path):
        while rank == 3 and not (path / "gave up").exists():
            time.sleep(0.05)
        manager = ours.GlobalAsyncCheckpointManager(timeout_secs=1)
        manager.serialize(arrays(), specs_in(path, True))
        try:
            manager.wait_until_finished()
        finally:
            (path / "gave up").touch()

    path.mkdir()
    assert [type(error) for error in job.attempt(work, path)] == [ours.BarrierTimeoutError] * 4
    assert arrays_in(path) == []


@pytest.mark.parametrize("aborting", [None, 2])
def test_a_transaction_publishes_only_if_every_process_commits(job, path, aborting):
    def work(rank, path, aborting):
        manager, transaction = ours.GlobalAsyncCheckpointManager(), ts.Transaction(atomic=True)
        manager.serialize(arrays(), specs_in(path, True), transaction=transaction)
        transaction.abort() if rank == aborting else transaction.commit_async()
        manager.wait_until_finished()

    outcomes = job.attempt(work, path, aborting)
    if aborting is None:
        assert (outcomes, arrays_in(path)) == ([None] * 4, list("0123"))
    else:
        assert ["was aborted" in str(error) for error in outcomes] == [True, True, False, True]
        assert arrays_in(path) == []


def test_a_manager_commits_the_writes_that_a_program_started_itself(job, path):
    def work(rank, path):
        manager, futures, seen = ours.AsyncManager(), [], []
        spec = ours.get_tensorstore_spec(path)
        asyncio.run(ours.async_serialize(arrays()[0], spec, futures))
        manager._add_futures(futures)
        manager._start_async_commit(lambda: seen.append(stored(spec).tobytes() == VALUE.tobytes()))
        manager.wait_until_finished()

        failed = concurrent.futures.Future()
        failed.set_exception(OSError("the disk is full"))
        manager._add_futures([failed] if rank == 2 else [])
        manager._start_async_commit(lambda: seen.append("too soon"))
        with pytest.raises(OSError if rank == 2 else sk.PeerError, match="disk is full"):
            manager.wait_until_finished()
        return seen

    assert job.run(work, path) == [[True], [], [], []]
