"""Throughput to an S3 server, through a proxy that delays each request and caps each connection.

Run it with `PYTHONPATH=.`. All contenders sign their bodies, as they must over plain HTTP.
"""

import argparse
import concurrent.futures
import contextlib
import os
import queue
import statistics
import time

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")

import numpy as np
import tensorstore as ts

from tests.support import buckets
from tests.support.accelerators import posing
from tests.support.oracle import abstract, sharded
from tests.support.proxy import slow_proxy
from tests.support.s3_client import S3Client

PIECE = 8 << 20


class Plain:
    """PUTs and GETs of pieces of the array, with no checksum, index or commit."""

    def __init__(self, connections):
        self._connections = connections

    def _each_piece(self, prefix, array, send):
        starts, data = queue.SimpleQueue(), memoryview(array).cast("B")
        for start in range(0, len(data), PIECE):
            starts.put(start)

        def work(_):
            client = S3Client(prefix.endpoint, buckets.KEY, buckets.SECRET)
            with client, contextlib.suppress(queue.Empty):
                while True:
                    start = starts.get_nowait()
                    path = f"/{buckets.BUCKET}/{prefix.key}/{start}"
                    send(client, path, data[start : start + PIECE])

        with concurrent.futures.ThreadPoolExecutor(self._connections) as pool:
            list(pool.map(work, range(self._connections)))

    def save(self, prefix, array):
        self._each_piece(prefix, array, lambda c, path, piece: c.request("PUT", path, piece))

    def load(self, prefix, like):
        array = np.empty_like(like)
        self._each_piece(prefix, array, lambda c, path, piece: c.request("GET", path, into=piece))
        return array


class Shardkeep:
    def __init__(self, compression):
        self._compression = compression

    def save(self, prefix, array):
        prefix.save("ckpt", array, compression=self._compression)

    def load(self, prefix, like):
        return prefix.load("ckpt")


class OntoDevices(Shardkeep):
    """Loads onto 8 CPU devices, which take the code path of `platform` if that is not None."""

    def __init__(self, platform):
        super().__init__("none")
        self._platform = platform

    def load(self, prefix, like):
        with posing(self._platform):
            return prefix.load("ckpt", abstract(like, sharded(["x"]))).block_until_ready()


class TensorStore:
    """An uncompressed zarr array, in chunks of the size of the plain pieces."""

    def __init__(self, connections):
        self._connections = connections

    def _open(self, prefix, **options):
        kvstore = {
            "driver": "s3",
            "bucket": buckets.BUCKET,
            "path": f"{prefix.key}/",
            "endpoint": prefix.endpoint,
            "aws_region": "us-east-1",
            "use_conditional_write": True,
            "aws_credentials": {"type": "environment"},
            "s3_request_concurrency": {"limit": self._connections},
        }
        return ts.open({"driver": "zarr3", "kvstore": kvstore}, **options).result()

    def save(self, prefix, array):
        layout = ts.ChunkLayout(chunk_shape=[PIECE // array[0].nbytes, array.shape[1]])
        options = {"dtype": array.dtype, "shape": array.shape, "chunk_layout": layout}
        self._open(prefix, create=True, **options).write(array).result()

    def load(self, prefix, like):
        return self._open(prefix).read().result()


def measure(contender, array, direct, endpoint, count):
    """MB/s and requests of a save, and of a load."""
    prefix, began = buckets.S3Prefix.fresh(endpoint), time.perf_counter()
    contender.save(prefix, array)
    saving = array.nbytes / 1e6 / (time.perf_counter() - began), count()
    began = time.perf_counter()
    loaded = contender.load(prefix, array)
    loading = array.nbytes / 1e6 / (time.perf_counter() - began), count()
    assert np.array_equal(loaded, array)
    prefix = buckets.S3Prefix(prefix.url, prefix.options | {"endpoint": direct}, {})
    for name in prefix.names():
        prefix.request("DELETE", name)
    return *saving, *loading


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512, help="size of the array")
    parser.add_argument("--delay", type=float, default=0.03, help="seconds added to each request")
    parser.add_argument("--rate", type=float, default=10, help="MB/s of each connection")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    array = np.random.default_rng(0).standard_normal((options.mib * 64, 4096), np.float32)
    contenders = {
        "plain, 64 connections": Plain(64),
        "shardkeep, uncompressed": Shardkeep("none"),
        "shardkeep, uncompressed, onto CPU devices": OntoDevices(None),
        "shardkeep, uncompressed, posed as a GPU": OntoDevices("gpu"),
        "shardkeep": Shardkeep("auto"),
        # Its default, and then as many as Shardkeep's loads open on two cores.
        "tensorstore, 32 connections": TensorStore(32),
        "tensorstore, 66 connections": TensorStore(66),
    }
    rounds = {name: [] for name in contenders}
    with (
        buckets.keep_off_the_clouds(),
        buckets.s3_server() as direct,
        slow_proxy(direct, options.delay, options.rate * 1e6) as (endpoint, count),
    ):
        os.environ.update(buckets.S3Prefix.fresh(endpoint).env)
        for _ in range(options.rounds):
            for name, contender in contenders.items():
                rounds[name].append(measure(contender, array, direct, endpoint, count))
    medians = {
        name: list(map(statistics.median, zip(*r, strict=True))) for name, r in rounds.items()
    }
    puts, _, gets, _ = medians["plain, 64 connections"]
    print(f"{options.mib} MiB, {options.delay} s a request, {options.rate} MB/s a connection")
    print("| | Save, MB/s | x plain | Requests | Load, MB/s | x plain | Requests |")
    print("|---|---|---|---|---|---|---|")
    for name, (save, writes, load, reads) in medians.items():
        print(
            f"| {name} | {save:.0f} | {save / puts:.2f} | {writes:.0f}"
            f" | {load:.0f} | {load / gets:.2f} | {reads:.0f} |"
        )


if __name__ == "__main__":
    main()
