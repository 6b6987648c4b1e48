"""The benchmark of `object_store.yaml`. All contenders sign their bodies, as plain HTTP needs."""

import concurrent.futures
import contextlib
import dataclasses
import os
import queue
import time

import jax
import numpy as np
import slow_bucket
import tensorstore as ts

import shardkeep as sk
from shardkeep import bench

PIECE = 8 << 20


class Plain:
    """PUTs and GETs of pieces of the array, with no checksum, index or commit."""

    def __init__(self, connections):
        self._connections = connections

    def _each_piece(self, path, array, send):
        data = memoryview(array).cast("B")
        starts = queue.SimpleQueue()
        for start in range(0, len(data), PIECE):
            starts.put(start)

        def work(_):
            client = slow_bucket.plain_client()
            with client, contextlib.suppress(queue.Empty):
                while True:
                    start = starts.get_nowait()
                    key = path.removeprefix("s3:/") + f"/{start}"
                    send(client, key, data[start : start + PIECE])

        with concurrent.futures.ThreadPoolExecutor(self._connections) as pool:
            list(pool.map(work, range(self._connections)))

    def save(self, path, array):
        self._each_piece(path, array, lambda c, key, piece: c.request("PUT", key, piece))

    def load(self, path, like):
        array = np.empty_like(like)
        self._each_piece(path, array, lambda c, key, piece: c.request("GET", key, into=piece))
        return array


class Shardkeep:
    def __init__(self, compression, connections=None):
        self._compression = compression
        self._options = {"max_connections": connections} if connections else None

    def save(self, path, array):
        sk.save(path, array, compression=self._compression, storage_options=self._options)

    def load(self, path, like):
        return sk.load(path, storage_options=self._options)


class OntoDevices(Shardkeep):
    def load(self, path, like):
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
        like = jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
        return sk.load(path, like, storage_options=self._options).block_until_ready()


class TensorStore:
    """An uncompressed zarr array, in chunks of the size of the plain pieces."""

    def __init__(self, connections):
        self._connections = connections

    def _open(self, path, **options):
        bucket, _, key = path.removeprefix("s3://").partition("/")
        kvstore = {
            "driver": "s3",
            "bucket": bucket,
            "path": f"{key}/",
            "endpoint": os.environ["AWS_ENDPOINT_URL"],
            "aws_region": "us-east-1",
            "use_conditional_write": True,
            "aws_credentials": {"type": "environment"},
            "s3_request_concurrency": {"limit": self._connections},
        }
        return ts.open({"driver": "zarr3", "kvstore": kvstore}, **options).result()

    def save(self, path, array):
        layout = ts.ChunkLayout(chunk_shape=[PIECE // array[0].nbytes, array.shape[1]])
        options = {"dtype": array.dtype, "shape": array.shape, "chunk_layout": layout}
        self._open(path, create=True, **options).write(array).result()

    def load(self, path, like):
        return self._open(path).read().result()


CONTENDERS = {
    "plain, 64 connections": Plain(64),
    "shardkeep, uncompressed": Shardkeep("none"),
    "shardkeep, uncompressed, onto devices": OntoDevices("none"),
    "shardkeep": Shardkeep("auto"),
    # TensorStore's default, and then one for each of its chunks.
    "tensorstore, 32 connections": TensorStore(32),
    "shardkeep, uncompressed, 32 connections": Shardkeep("none", 32),
    "tensorstore, 64 connections": TensorStore(64),
    "shardkeep, uncompressed, 64 connections": Shardkeep("none", 64),
}


@dataclasses.dataclass(frozen=True)
class Options(bench.Options):
    contender: str = dataclasses.field(default_factory=lambda: list(CONTENDERS))


@bench.benchmark(Options)
def throughput(context, metrics):
    slow_bucket.require(context.path)
    contender = CONTENDERS[context.options.contender]
    array = np.asarray(context.pytree["w"])

    @contextlib.contextmanager
    def transfer(name):
        slow_bucket.take_request_count()
        with metrics.measure(name):
            began = time.perf_counter()
            yield
            seconds = time.perf_counter() - began
        metrics.record(f"{name} rate", array.nbytes / 1e6 / seconds, "MB/s")
        metrics.record(f"{name} requests", slow_bucket.take_request_count())

    with transfer("save"):
        contender.save(context.path / "array", array)
    with transfer("load"):
        loaded = contender.load(context.path / "array", array)
    assert np.array_equal(loaded, array)
