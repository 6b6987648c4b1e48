"""How many transfers are in flight, when their bytes are decoded, and which are sent twice."""

import collections
import contextlib
import dataclasses
import itertools
import json
import pathlib
import re
import threading
import time
import uuid

import jax
import numpy as np
import pytest

import shardkeep as sk
import shardkeep.orbax as ocp
from shardkeep import serialization
from shardkeep._load import stream
from tests.support import buckets, gcs_mock, proxy as faults, scripts
from tests.support.accelerators import simulated
from tests.support.oracle import assert_bits, sharded
from tests.support.proxy import when

pytestmark = [pytest.mark.bucket, pytest.mark.engine, pytest.mark.stress]

MIB = 1 << 20
# Only a test that has failed waits this long.
PATIENCE = 150
_numbers = itertools.count()


@pytest.fixture
def mock():
    with gcs_mock.GcsMock(buckets.BUCKET, buckets.SECRET) as mock:
        yield mock


@pytest.fixture
def gcs(mock):
    return buckets.gcs_prefix(mock.endpoint)


@pytest.fixture
def proxy(gcs):
    with faults.Proxy(gcs.endpoint) as proxy:
        yield proxy


def patient(folder, proxy):
    """Options that no other test has, so that the client knows nothing of earlier transfers."""
    return folder.behind(proxy).using(stall_timeout=PATIENCE + next(_numbers))


def values(mib):
    return np.random.default_rng(0).integers(0, 1 << 32, (int(mib * 256), 1024), np.uint32)


def is_part(request):
    return "partNumber" in request.query or request.query.get("comp") == "block"


def is_pack_read(request):
    return request.method == "GET" and request.path.endswith(".pack")


def is_chunk(request):
    """A download of a chunk, and not the request for its first bytes that finds its size."""
    return re.search(r"/\d+\.0$", request.path) and span(request) != range(64 << 10)


def span(request):
    first, last = map(int, re.findall(r"\d+", request.headers["range"]))
    return range(first, last + 1)


def engine_threads():
    """Those that are not the network's, of which a process has a fixed number."""
    names = []
    for task in pathlib.Path("/proc/self/task").glob("*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names.append((task / "comm").read_text())
    return sum(name.startswith("sk-") and "network" not in name for name in names)


class Crowd:
    """A rule that keeps the requests that match from ending, until `size` are in flight."""

    def __init__(self, matches, size):
        self._matches = matches
        self._size = size
        self._count = itertools.count(1)
        self._deadline = time.monotonic() + PATIENCE
        self.has_gathered = threading.Event()
        self.threads = None

    def __call__(self, proxy, request):
        reply = proxy.forward(request)
        if not self._matches(request):
            return reply
        if next(self._count) == self._size and time.monotonic() < self._deadline:
            self.threads = engine_threads()
            self.has_gathered.set()
        if request.method == "GET":
            return dataclasses.replace(reply, pieces=self._trickle)
        self.has_gathered.wait(self._deadline - time.monotonic())
        return reply

    def _trickle(self, body):
        """Each connection is as slow as the others, however many there are."""
        sent = 0
        while not self.has_gathered.wait(0.2) and time.monotonic() < self._deadline:
            yield body[sent : sent + 1]
            sent += 1
        yield body[sent:]


class Gauge:
    """A rule that notes the most requests, and the most bytes of them, that it has had at once."""

    def __init__(self):
        self._lock = threading.Lock()
        self._sizes = []
        self.requests = 0
        self.bytes = 0

    def __call__(self, proxy, request):
        size = len(span(request)) if "range" in request.headers else len(request.body)
        with self._lock:
            self._sizes.append(size)
            self.requests = max(self.requests, len(self._sizes))
            self.bytes = max(self.bytes, sum(self._sizes))
        time.sleep(0.1)
        reply = proxy.forward(request)
        with self._lock:
            self._sizes.remove(size)
        return reply


def put_zarr(mock, gcs, array, rows):
    """Stores `array` as "a", in uncompressed chunks of so many rows."""
    metadata = {
        "zarr_format": 2,
        "shape": array.shape,
        "chunks": [rows, array.shape[1]],
        "dtype": array.dtype.str,
        "order": "C",
        "compressor": None,
        "filters": None,
        "fill_value": None,
    }
    mock.store(f"{gcs.key}/a/.zarray", json.dumps(metadata).encode())
    for number, start in enumerate(range(0, len(array), rows)):
        mock.store(f"{gcs.key}/a/{number}.0", array[start : start + rows].tobytes())


def test_downloads_grow_to_256_on_a_few_threads(mock, gcs, proxy, monkeypatch):
    monkeypatch.setenv("SHARDKEEP_THREADS", "2")
    array = values(1.25)
    put_zarr(mock, gcs, array, rows=1)
    proxy.rule = Crowd(is_chunk, 256)
    assert_bits(patient(gcs, proxy).load("a"), array)
    assert proxy.rule.has_gathered.is_set()
    assert proxy.rule.threads <= 8


def test_the_waves_of_a_load_to_devices_download_side_by_side(gcs, proxy, monkeypatch):
    monkeypatch.setenv("SHARDKEEP_THREADS", "2")
    monkeypatch.setattr(stream, "_WAVE_BYTES", MIB // 4)
    arrays = np.split(values(6), 24)
    gcs.save("a", arrays, compression="none")
    proxy.rule = Crowd(is_pack_read, 16)
    with simulated():
        loaded = patient(gcs, proxy).load("a", sharding=sharded(shape=(1,)))
    assert proxy.rule.has_gathered.is_set()
    for got, array in zip(loaded, arrays, strict=True):
        assert_bits(got, array)


@pytest.mark.parametrize("layout", ["shardkeep", "ocdbt", "files"])
def test_uploads_grow_past_their_first_32_on_a_few_threads(gcs, proxy, monkeypatch, layout):
    monkeypatch.setenv("SHARDKEEP_THREADS", "2")
    folder = patient(gcs, proxy)
    for name, value in folder.env.items():
        monkeypatch.setenv(name, value)
    if layout == "files":
        tree = dict(zip(map(str, range(40)), np.split(values(50), 40), strict=True))
    else:
        tree = {"w": values(200)}
    proxy.rule = Crowd(lambda request: len(request.body) > MIB, 34)
    if layout == "shardkeep":
        folder.save("a", tree, compression="none")
    elif layout == "ocdbt":
        ocp.PyTreeCheckpointer().save(folder / "a", tree)
    else:
        specs = [serialization.get_tensorstore_spec(folder / f"a/{name}") for name in tree]
        serialization.run_serialization(jax.device_put(list(tree.values())), specs)
    assert proxy.rule.has_gathered.is_set()
    assert proxy.rule.threads <= 24
    for name, array in tree.items():
        assert_bits(gcs.load(f"a/{name}") if layout == "files" else gcs.load("a")[name], array)


def test_transfers_stay_within_the_memory_limit_and_max_connections(gcs, proxy):
    array = values(60)
    for name, options, limit in [("a", {}, 64 * MIB), ("b", {"max_connections": 3}, None)]:
        folder = patient(gcs, proxy).using(**options)
        proxy.rule = gauge = Gauge()
        folder.save(name, array, compression="none", memory_limit=limit)
        assert_bits(folder.load(name, memory_limit=limit), array)
        assert gauge.bytes <= limit / 2 if limit else gauge.requests <= 3


@pytest.mark.processes
def test_transfers_leave_the_program_half_of_its_files(mock, gcs, proxy, monkeypatch):
    put_zarr(mock, gcs, values(0.5), rows=1)
    monkeypatch.setattr(scripts, "ENVIRONMENT", scripts.ENVIRONMENT | gcs.behind(proxy).env)
    proxy.rule = Gauge()
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        print(sk.load(sys.argv[1]).shape)
    """
    assert scripts.run(script, gcs / "a")[0] == "(128, 1024)\n"
    assert proxy.rule.requests <= 24


def test_a_tile_is_checked_before_the_rest_of_its_request_has_arrived(gcs, proxy):
    def spoil_and_stall(proxy, request):
        reply = proxy.forward(request)
        return dataclasses.replace(reply, body=bytes(8) + reply.body[8:], mishap="stall")

    gcs.save("a", values(4), compression="none")
    proxy.rule = when(is_pack_read, spoil_and_stall, times=1)
    with pytest.raises(sk.CorruptError, match=r"fails its checksum in .* at byte 0"):
        patient(gcs, proxy).load("a")
    assert [span(request) for request in proxy.log if is_pack_read(request)] == [range(4 * MIB)]


def test_the_ranges_of_one_large_chunk_download_side_by_side(mock, gcs, proxy):
    array = values(24)
    put_zarr(mock, gcs, array, rows=len(array))
    proxy.rule = Crowd(is_chunk, 6)
    assert_bits(patient(gcs, proxy).load("a"), array)
    assert proxy.rule.has_gathered.is_set()
    assert sum(len(span(request)) for request in proxy.log if is_chunk(request)) == array.nbytes


def test_large_chunks_load_with_one_core_and_hardly_any_memory(mock, gcs, monkeypatch):
    monkeypatch.setenv("SHARDKEEP_THREADS", "1")
    array = values(24)
    put_zarr(mock, gcs, array, rows=len(array) // 4)
    for limit in (MIB, 28 * MIB):
        assert_bits(gcs.load("a", memory_limit=limit), array)


def test_a_chunk_is_never_put_together_from_two_versions(mock, gcs, proxy):
    def replace(proxy, request):
        mock.store(f"{gcs.key}/a/0.0", uuid.uuid4().bytes * (array.nbytes // 16))
        return proxy.forward(request)

    array = values(8)
    put_zarr(mock, gcs, array, rows=len(array))
    proxy.rule = when(is_chunk, replace)
    with pytest.raises(sk.StorageError, match="replaced while it was read"):
        patient(gcs, proxy).using(max_connections=1).load("a")


@pytest.mark.parametrize(("size", "message"), [(None, "is missing"), (5 * MIB, "is truncated")])
def test_a_pack_that_is_missing_or_short_is_damage(mock, gcs, size, message):
    gcs.save("a", values(9), compression="none")
    (pack,) = (key for key in mock.objects if key.endswith(".pack"))
    data = mock.objects.pop(pack).data
    if size:
        mock.store(pack, data[:size])
    with pytest.raises(sk.CorruptError, match=message):
        gcs.load("a")


def test_patches_download_beside_their_tiles(gcs, proxy):
    array = values(4)
    gcs.save("a", array, compression="none")
    array[::64, 0] += 1
    assert gcs.save("b", array, compression="none", base=gcs / "a").written_bytes < MIB
    proxy.rule = Crowd(is_pack_read, 2)
    assert_bits(patient(gcs, proxy).load("b"), array)
    assert proxy.rule.has_gathered.is_set()


def test_a_slow_read_gets_a_twin_for_the_bytes_that_it_lacks(gcs, proxy):
    # Eight requests must end before the ninth can be called slow.
    array = values(36)
    gcs.save("a", array, compression="none")
    proxy.rule = when(is_pack_read, faults.stall, times=1)
    folder = gcs.behind(proxy).using(stall_timeout=100_000 + next(_numbers))
    assert_bits(folder.load("a"), array)
    slow = span(proxy.rule.hits[0])
    *firsts, twin = (span(request) for request in proxy.log if is_pack_read(request))
    assert sum(map(len, firsts)) == array.nbytes
    assert twin == slow[len(slow) // 2 :]


def test_few_of_many_slow_reads_get_a_twin(mock, gcs, proxy):
    def slow(proxy, request):
        time.sleep(3)
        return proxy.forward(request)

    array = values(0.25)
    put_zarr(mock, gcs, array, rows=1)
    proxy.rule = when(lambda it: is_chunk(it) and re.search(r"/[2-6]\d\.0$", it.path), slow)
    assert_bits(patient(gcs, proxy).load("a"), array)
    assert len(list(filter(is_chunk, proxy.log))) <= 64 + 1 + 64 // 16


def deliver(proxy, request):
    """A server that refuses a request may hang up before it has the whole body."""
    with contextlib.suppress(ConnectionError):
        proxy.forward(request)


@pytest.mark.parametrize("cloud", ["s3", "gcs", "azure"])
def test_a_part_that_lost_to_its_twin_neither_changes_nor_revives_its_object(request, cloud):
    folder = request.getfixturevalue(cloud)
    array = values(45)
    with faults.Proxy(folder.endpoint) as proxy:
        proxy.rule = when(is_part, faults.hang, times=1)
        slow = folder.behind(proxy).using(stall_timeout=100_000 + next(_numbers))
        slow.save("run/1", array, compression="none")
        assert [part.body for part in proxy.log if is_part(part)] == [5 * MIB] * 10
        (late,) = proxy.rule.hits
        deliver(proxy, late)
        assert_bits(folder.load("run/1"), array)
        with sk.Checkpointer(folder / "run", storage_options=folder.options) as ckpt:
            ckpt.delete(1)
        deliver(proxy, late)
    for name in ("run/1", "run/1/" + late.path.rpartition("/")[2]):
        with pytest.raises(sk.NotFoundError):
            folder.load(name)
    # A save refuses a folder that holds anything else.
    folder.save("run/1", 7)
    if cloud == "s3":
        assert (folder.names("run/1"), folder.unfinished_uploads()) == (["root.shardkeep"], [])


def test_a_late_part_that_gets_another_etag_does_not_fail_the_save(gcs, proxy, monkeypatch):
    # As in a bucket that encrypts with the customer's keys.
    monkeypatch.setattr(gcs_mock, "_etag", lambda _: f'"{uuid.uuid4().hex}"')
    hold = when(is_part, faults.hang, times=1)
    statuses = []

    def rule(proxy, request):
        if not (request.method == "POST" and "uploadId" in request.query):
            return hold(proxy, request)
        if not statuses:
            proxy.forward(hold.hits[0])
        reply = proxy.forward(request)
        statuses.append(reply.status)
        return reply

    array = values(45)
    proxy.rule = rule
    folder = gcs.behind(proxy).using(stall_timeout=100_000 + next(_numbers))
    folder.save("a", array, compression="none")
    assert statuses == [400, 200]
    assert sum(map(is_part, proxy.log)) == 11
    assert_bits(gcs.load("a"), array)


def test_no_request_that_changes_an_object_gets_a_twin(gcs, proxy):
    def slow_once(proxy, request):
        kind = (request.method, request.path.rpartition(".")[2])
        if request.method != "GET" and kind in awaited:
            awaited.remove(kind)
            time.sleep(2)
        return proxy.forward(request)

    folder = patient(gcs, proxy)
    folder.save("peers", values(40), compression="none")
    folder.save("a", values(1), compression="none")
    proxy.log.clear()
    awaited = {("PUT", "pack"), ("PUT", "shardkeep"), ("DELETE", "pack")}
    proxy.rule = slow_once
    folder.save("a", values(5), compression="none", overwrite=True)
    assert not awaited
    writes = [it for it in proxy.log if it.method != "GET" and not it.path.endswith(".pending")]
    assert set(collections.Counter(map(repr, writes)).values()) == {1}
