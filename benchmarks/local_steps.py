"""Local steps against a bucket: how long a save takes to commit, and how long a resume takes.

Four processes each have a local folder. The bucket is behind the proxy of `object_store.py`, which
delays each request and caps each connection. Run it with `PYTHONPATH=.`.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time

import numpy as np

import shardkeep as sk
from tests.support import buckets
from tests.support.jobs import Job
from tests.support.proxy import slow_proxy

PROCESSES, LEAVES, COLUMNS = 4, 8, 4096
TARGET = 0.25
# In each process: its state, which lasts from one call to the next.
STATE = {}


def make_state(rank, mib):
    """Float32 weights that are fully sharded, so that no process has another's."""
    import jax

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    rows, random = (mib << 20) // (4 * COLUMNS * LEAVES * PROCESSES), np.random.default_rng(rank)
    for leaf in range(LEAVES):
        own = random.standard_normal((rows, COLUMNS), np.float32)
        STATE[f"w{leaf}"] = jax.make_array_from_process_local_data(sharding, own)


def open_run(bucket, folder):
    local = {} if folder is None else {"local": folder}
    return sk.Checkpointer(bucket / "run", storage_options=bucket.options, **local)


def time_save(rank, bucket, folders, step):
    """From the call to the commit. A local save has a previous one, which it removes after that."""
    with open_run(bucket, folders and folders[rank]) as ckpt:
        if folders:
            ckpt.maybe_save(step - 1, STATE)
            ckpt.wait()
        sk.multihost.sync_global_processes("save")
        assert ckpt.should_save(step)
        return ckpt.save(step, STATE).result().seconds["total"]


def time_resume(rank, bucket, folders, step):
    """Until the state is back, and until the lost copies are too. The hosts keep their ranks."""
    import jax

    sk.multihost.sync_global_processes("resume")
    began = time.perf_counter()
    with open_run(bucket, folders and folders[rank]) as ckpt:
        state, last = jax.block_until_ready(ckpt.restore_or(STATE))
        resumed = time.perf_counter() - began
        ckpt.wait()
        repaired = time.perf_counter() - began
    assert last == step
    for name, array in state.items():
        assert np.array_equal(array.addressable_data(0), STATE[name].addressable_data(0))
    return resumed, repaired


def measure(job, bucket, folders, lost):
    """The seconds that the slowest process takes for each row of the table."""
    # The processes find functions by their module's name, which `__main__` is not.
    import local_steps as this

    durable_save = max(job.run(this.time_save, bucket, None, 100))
    durable_resume = max(seconds for seconds, _ in job.run(this.time_resume, bucket, None, 100))
    local_save = max(job.run(this.time_save, bucket, folders, 110))
    shutil.rmtree(folders[lost])
    resumed, repaired = zip(*job.run(this.time_resume, bucket, folders, 110), strict=True)
    return durable_save, local_save, durable_resume, max(resumed), max(repaired)


def print_rows(mib, durable_save, local_save, durable_resume, local_resume, repair):
    rows = {
        "Save, until it has committed": (durable_save, local_save),
        "Resume, with one host replaced": (durable_resume, local_resume),
    }
    for name, (durable, local) in rows.items():
        print(f"| {name} | {mib} | {durable:.2f} | {local:.2f} | {local / durable:.2f} |")
    print(
        f"| The same, until its lost copies are made again | {mib} | | {repair:.2f} | |", flush=True
    )


def main():
    import local_steps as this

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, nargs="+", default=[128, 512], help="sizes of the state")
    parser.add_argument("--delay", type=float, default=0.03, help="seconds added to each request")
    parser.add_argument("--rate", type=float, default=10, help="MB/s of each connection")
    parser.add_argument("--rounds", type=int, default=3)
    default = "/dev/shm" if os.path.isdir("/dev/shm") else None
    parser.add_argument("--local", default=default, help="needs room for 4 times the state")
    options = parser.parse_args()
    print(f"{options.delay} s a request, {options.rate} MB/s a connection, target {TARGET}")
    print(f"| Median of {options.rounds} | MiB | Bucket, s | Local, s | Ratio |")
    print("|---|---|---|---|---|")
    with (
        buckets.keep_off_the_clouds(),
        Job(PROCESSES, devices=1) as job,
        buckets.s3_server() as direct,
        slow_proxy(direct, options.delay, options.rate * 1e6) as (endpoint, _),
    ):
        for mib in options.mib:
            job.run(this.make_state, mib)
            rounds = []
            for number in range(options.rounds):
                with tempfile.TemporaryDirectory(dir=options.local) as top:
                    folders = [f"{top}/host{host}" for host in range(PROCESSES)]
                    bucket = buckets.S3Prefix.fresh(endpoint)
                    rounds.append(measure(job, bucket, folders, number % PROCESSES))
            print_rows(mib, *map(statistics.median, zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
