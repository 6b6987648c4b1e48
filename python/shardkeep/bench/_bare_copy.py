"""What memory can do at best: as many bytes as the arrays have, copied through the page cache."""

import contextlib
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

from shardkeep import _engine, multihost
from shardkeep.bench import _folder
from shardkeep.bench._definition import Skip
from shardkeep.bench._folder import Folder
from shardkeep.bench._metrics import Metrics

_BLOCK = 16 << 20


def measure(folder: Folder, nbytes: int, loads: list[str], metrics: Metrics) -> None:
    """Each core writes and syncs one file. For each of `loads`, it reads that into new memory."""
    if not _folder.is_local(folder):
        raise Skip("a bare copy is measured on a local or mounted folder")
    cores = _engine.share_of_cores()
    size = max(1, -(-nbytes // (multihost.process_count() * cores)))
    noise = memoryview(os.urandom(min(size, _BLOCK)))
    paths = [folder / f"{multihost.process_index()}-{core}" for core in range(cores)]

    def write(path: str) -> None:
        with open(path, "wb", buffering=0) as file:
            while left := size - file.tell():
                file.write(noise[:left])
            os.fsync(file.fileno())

    def read(path: str) -> mmap.mmap:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        _ask_for_huge_pages(memory)
        with open(path, "rb", buffering=0) as file, memoryview(memory) as view:
            while file.tell() < size:
                if not file.readinto(view[file.tell() :]):
                    raise OSError(f"{path} is shorter than what was written to it")
        return memory

    with ThreadPoolExecutor(cores) as pool:
        _folder.flush(folder)
        with metrics.measure("save"):
            list(pool.map(write, paths))
        for figure in loads:
            _folder.set_cached(folder, cached=True)
            with metrics.measure(figure):
                copies = list(pool.map(read, paths))
            # As with a library's arrays, freeing them is not timed.
            del copies
    metrics.record("size", size * cores, "bytes", combine="sum")


def _ask_for_huge_pages(memory: mmap.mmap) -> None:
    """As Shardkeep's loads do. Some systems have none."""
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
