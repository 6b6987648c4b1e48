"""After a call that only some processes made, no two different calls are taken for one."""

import contextlib

import numpy as np
import pytest

import shardkeep as sk
import shardkeep.orbax as ocp
from shardkeep import multihost, serialization
from tests.support.jobs import coordinator_keys, spread

pytestmark = pytest.mark.stress

TIMEOUT = 3


def weights(step):
    return spread(np.full(8, step), ["x"])


def save(folder, step, rank):
    sk.save(folder / "latest", weights(step), overwrite=True, timeout=TIMEOUT)
    return sk.load(folder / "latest").tolist()


def save_with_orbax(folder, step, rank):
    options = ocp.AsyncOptions(timeout_secs=TIMEOUT)
    with ocp.StandardCheckpointer(async_options=options) as checkpointer:
        checkpointer.save(folder / "latest", {"w": weights(step)}, force=True)
    return sk.load(folder / "latest")["w"].tolist()


def serialize(folder, step, rank):
    manager = serialization.GlobalAsyncCheckpointManager(timeout_secs=TIMEOUT)
    manager.serialize_with_paths([weights(step)], [folder / "latest"])
    manager.wait_until_finished()
    return sk.load(folder / "latest").tolist()


def load(folder, step, rank):
    like = sk.PerProcess(0)
    return sk.load(folder / "published", like, timeout=TIMEOUT).value


def gather(folder, step, rank):
    return multihost.all_gather(step, timeout=TIMEOUT)


def save_from_a_line_of_its_own(folder, step, rank):
    if rank == 1:
        return save(folder, step, rank)
    return save(folder, step, rank)


@pytest.mark.parametrize(
    "call", [save, save_with_orbax, serialize, load, gather, save_from_a_line_of_its_own]
)
def test_calls_that_may_be_one_off_are_refused_until_the_processes_meet(job, tmp_path, call):
    def work(rank, folder, name):
        call, results, errors = globals()[name], {}, []
        sk.save(folder / "published", sk.PerProcess(rank))
        for step in range(5):
            try:
                if step > 0 or rank == 1:
                    results[step] = call(folder, step, rank)
            except sk.CheckpointError as error:
                errors.append(str(error))
            if step == 0:
                coordinator_keys()
        multihost.assert_equal(step)
        return results, errors[-1]

    for results, last_error in job.run(work, tmp_path, call.__name__):
        assert results == {}
        assert "multihost.assert_equal(step)" in last_error


@pytest.mark.parametrize("call", [save, save_with_orbax, serialize])
def test_a_barrier_shows_that_a_call_was_stray(job, tmp_path, call):
    def work(rank, folder, name):
        call, results = globals()[name], {}
        for step in range(3):
            with contextlib.suppress(sk.PeerError):
                if step > 0 or rank == 1:
                    results[step] = set(call(folder, step, rank))
            multihost.sync_global_processes("step")
        assert coordinator_keys() == []
        return results

    assert job.run(work, tmp_path, call.__name__) == [{1: {1}, 2: {2}}] * 4


@pytest.mark.parametrize("stray", ["meets the others", "fails by itself"])
def test_a_stray_save_to_another_path_does_not_shift_a_loop(job, tmp_path, stray):
    def work(rank, folder, stray):
        if rank == 1:
            with pytest.raises(sk.CheckpointError):
                sk.save(folder / "best", object() if stray == "fails by itself" else 0)
        for step in range(4):
            with contextlib.suppress(sk.CheckpointError):
                sk.save(folder / "latest", weights(step), overwrite=True)
        multihost.assert_equal(step)
        assert not (folder / "latest").exists()
        sk.save(folder / "final", weights(9))

    job.run(work, tmp_path, stray)
    assert sk.load(tmp_path / "final").tolist() == [9] * 8


def test_a_loop_whose_paths_name_the_step_goes_on_after_a_process_was_late(job, tmp_path):
    def work(rank, folder):
        manager = serialization.GlobalAsyncCheckpointManager(timeout_secs=TIMEOUT)
        saved = []
        for step in range(3):
            if (rank, step) == (2, 0):
                coordinator_keys()
            with contextlib.suppress(sk.PeerError):
                sk.save(folder / str(step), weights(step), timeout=TIMEOUT)
                saved.append(step)
            with contextlib.suppress(sk.PeerError):
                manager.serialize_with_paths([weights(step)], [folder / f"zarr {step}"])
                manager.wait_until_finished()
                saved.append(step)
            if rank != 2 and step == 0:
                coordinator_keys()
        return saved

    assert job.run(work, tmp_path) == [[1, 1, 2, 2]] * 4
