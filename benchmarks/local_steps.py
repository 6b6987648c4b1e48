"""The benchmark of `local_steps.yaml`: saves and resumes with local steps, beside a bucket's."""

import dataclasses
import shutil
import tempfile

import jax
import numpy as np
import slow_bucket

import shardkeep as sk
from shardkeep import bench


@dataclasses.dataclass(frozen=True)
class Options(bench.Options):
    # It needs room for four times the state.
    local: str = "/dev/shm"


def seconds_to_commit(ckpt, step, state):
    sk.multihost.sync_global_processes("save")
    assert ckpt.should_save(step)
    return ckpt.save(step, state).result().seconds["total"]


def check(resumed, state, step):
    got, last = resumed
    assert last == step
    for array, saved in zip(jax.tree.leaves(got), jax.tree.leaves(state), strict=True):
        assert np.array_equal(array.addressable_data(0), saved.addressable_data(0))


@bench.benchmark(Options)
def local_steps(context, metrics):
    slow_bucket.require(context.path)
    state = context.pytree
    run = context.path / "run"

    with sk.Checkpointer(run) as ckpt:
        metrics.record("bucket save", seconds_to_commit(ckpt, 100, state), "s")
    with metrics.measure("bucket resume"):
        ckpt = sk.Checkpointer(run)
        resumed = jax.block_until_ready(ckpt.restore_or(state))
    ckpt.close()
    check(resumed, state, 100)

    with tempfile.TemporaryDirectory(dir=context.options.local) as host:
        local = f"{host}/steps"
        with sk.Checkpointer(run, local=local) as ckpt:
            # A local save has a previous one, which it removes after its commit.
            ckpt.maybe_save(109, state)
            ckpt.wait()
            metrics.record("local save", seconds_to_commit(ckpt, 110, state), "s")
        sk.multihost.sync_global_processes("closed")
        if jax.process_index() == context.repeat_index % jax.process_count():
            shutil.rmtree(local)
        with metrics.measure("until lost copies are made again"):
            with metrics.measure("local resume"):
                ckpt = sk.Checkpointer(run, local=local)
                resumed = jax.block_until_ready(ckpt.restore_or(state))
            ckpt.wait()
        ckpt.close()
        check(resumed, state, 110)
        sk.multihost.sync_global_processes("checked")
