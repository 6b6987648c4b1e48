"""What the storage can do at best: as many bytes as the checkpoint has, and no work on them."""

import errno
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shardkeep import multihost
from shardkeep.bench import _folder
from shardkeep.bench._definition import Skip
from shardkeep.bench._folder import Folder
from shardkeep.bench._metrics import Metrics

_REQUEST = 8 << 20
_STREAMS = 4


def measure(folder: Folder, nbytes: int, metrics: Metrics) -> None:
    """Each process writes and reads its share, by direct I/O in four streams of 8 MiB requests."""
    if not _folder.is_local(folder):
        raise Skip("the storage limit is measured on a local or mounted folder")
    size = max(1, -(-nbytes // multihost.process_count() // mmap.PAGESIZE)) * mmap.PAGESIZE
    buffers = [memoryview(mmap.mmap(-1, min(size, _REQUEST))) for _ in range(_STREAMS)]
    for buffer in buffers:
        buffer[:] = os.urandom(len(buffer))
    descriptor = _create(folder / multihost.process_index())

    def transfer(call: Callable[[int, Any, int], int]) -> None:
        def stream(number: int) -> None:
            for offset in range(number * _REQUEST, size, _STREAMS * _REQUEST):
                part = buffers[number][: size - offset]
                if call(descriptor, [part], offset) != len(part):
                    raise OSError(f"{folder} cut a request short. Is it full?")

        with ThreadPoolExecutor(_STREAMS) as pool:
            list(pool.map(stream, range(_STREAMS)))

    try:
        _folder.flush(folder)
        with metrics.measure("save"):
            os.posix_fallocate(descriptor, 0, size)
            transfer(os.pwritev)
            os.fsync(descriptor)
        _folder.set_cached(folder, cached=False)
        with metrics.measure("cold load"):
            transfer(os.preadv)
    finally:
        os.close(descriptor)
    metrics.record("size", size, "bytes", combine="sum")


def _create(path: str) -> int:
    try:
        return os.open(path, os.O_CREAT | os.O_RDWR | os.O_DIRECT, 0o600)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
