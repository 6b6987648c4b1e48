"""Saves in Orbax's format from several processes. The last test kills one of them."""

import os
import resource
import signal
import threading
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardkeep as sk
import shardkeep.orbax as ocp
from shardkeep._distributed import heartbeat
from tests.distributed.test_process_faults import assert_blamed
from tests.support import internals
from tests.support.jobs import Job, coordinator_keys, spread
from tests.support.oracle import abstract, assert_bits, noise, sharded
from tests.support.orbax_items import save_step

VALUE = noise((768, 1536))


@pytest.fixture(scope="module")
def job():
    with Job(3) as job:
        yield job


def save_in_the_background(path, write=lambda folder: None, force=False):
    """In a job: saves `VALUE`, and what `write` puts in an item's folder, and waits for that."""
    save_step(path, {"w": spread(VALUE, ["x"])}, write, force=force, kind=ocp.AsyncCheckpointer)


def test_each_element_is_stored_once_and_orbax_restores_it(job, path):
    import orbax.checkpoint as real

    def save(rank, path):
        tree = {
            "rows": spread(VALUE, ["x"]),
            "half replicated": spread(VALUE, [None, "y"], (3, 2)),
            "replicated": spread(VALUE),
            "numpy": VALUE,
            "step": 0,
        }
        ocp.PyTreeCheckpointer().save(path, tree)
        assert coordinator_keys() == []

    job.run(save, path)
    want = dict.fromkeys(["rows", "half replicated", "replicated", "numpy"], VALUE)
    assert sum(file.stat().st_size for file in (path / "d").iterdir()) < 4.01 * VALUE.nbytes
    like = dict.fromkeys(want, abstract(VALUE, sharded([None, "x"])))
    for got in (real.StandardCheckpointer().restore(path, like | {"step": 9}), sk.load(path)):
        assert got.pop("step") == 0
        jax.tree.map(assert_bits, got, want)


def test_in_a_bucket_every_process_stores_its_arrays_and_files(job, s3):
    def save(rank, path, environment):
        for text in ("old", "new"):

            def write(folder, text=text):
                (folder / f"{text} {rank}").write_text(text)

            with mock.patch.dict(os.environ, environment):
                save_in_the_background(path, write, force=True)

    job.run(save, s3 / "1", s3.env)
    step = s3.load("1")
    assert step["own"] == {f"new {rank}": b"new" for rank in range(3)}
    assert_bits(step["state"]["w"], VALUE)


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_full_disk_on_one_process_fails_all_and_the_old_checkpoint_stays(job, path, culprit):
    def save(rank, path, culprit):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000 if rank == culprit else -1, -1))
        try:
            save_in_the_background(path, force=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))

    ocp.PyTreeCheckpointer().save(path, {"old": 1})
    assert_blamed(job.attempt(save, path, culprit), culprit, sk.StorageError, "File too large")
    assert (os.listdir(path.parent), sk.load(path)) == (["ckpt"], {"old": 1})


def test_one_handlers_failure_ends_the_wait_for_the_others(job, path):
    def save(rank, path):
        def fail():
            raise KeyError("the handler gives up")

        save_in_the_background(path, lambda _: [fail if rank == 1 else threading.Event().wait])

    assert_blamed(job.attempt(save, path), 1, KeyError, "gives up")
    assert os.listdir(path.parent) == []


def test_a_tree_that_one_process_refuses_fails_all_with_the_cause(job, path):
    def save(rank, path):
        time.sleep(0.3 * (rank == 1))
        ocp.PyTreeCheckpointer().save(path, {"w": object() if rank == 1 else 1})

    assert_blamed(job.attempt(save, path), 1, ValueError, "cannot hold this object")
    assert os.listdir(path.parent) == []


def test_an_array_that_is_local_to_each_process_is_refused(job, path):
    def save(rank, path):
        with pytest.raises((ValueError, sk.PeerError), match="key: it is host local"):
            ocp.PyTreeCheckpointer().save(path, {"key": jax.random.key(rank)})
        alone = ocp.options.MultiprocessingOptions(primary_host=rank, active_processes={rank})
        checkpointer = ocp.Checkpointer(
            ocp.PyTreeCheckpointHandler(), multiprocessing_options=alone
        )
        checkpointer.save(path.parent / str(rank), {"w": jnp.full(3, rank)})

    job.run(save, path)
    assert sorted(os.listdir(path.parent)) == ["0", "1", "2"]
    assert sk.load(path.parent / "2")["w"].tolist() == [2, 2, 2]


def test_processes_that_would_store_an_array_differently_are_told(job, path):
    def save(rank, path):
        how = {"w": ocp.SaveArgs(dtype=np.float16 if rank == 2 else None)}
        ocp.PyTreeCheckpointer().save(path, {"w": spread(VALUE, ["x"])}, save_args=how)

    for error in job.attempt(save, path):
        assert isinstance(error, ValueError)
        assert "w, as stored: process 0 has float32" in str(error)
    assert os.listdir(path.parent) == []


def test_a_killed_process_is_named_and_the_old_checkpoint_stays(job, path):
    def save(rank, path):
        heartbeat.SILENCE_SECONDS = 4
        if rank == 2:
            internals.FEED.before(lambda: os.kill(os.getpid(), signal.SIGKILL)).start()
        save_in_the_background(path, force=True)

    ocp.PyTreeCheckpointer().save(path, {"old": 1})
    assert_blamed(job.attempt(save, path), 2, ChildProcessError, "died")
    assert (os.listdir(path.parent), sk.load(path)) == (["ckpt"], {"old": 1})
