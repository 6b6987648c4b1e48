"""The scratch folders of a run: their size, their removal, and their place in the page cache."""

import os
import shutil
import socket
import time
from pathlib import Path

from shardkeep import _engine, multihost


class Folder(str):
    """An absolute path or a URL, which `pathlib` would mangle."""

    def __truediv__(self, name: str | int) -> "Folder":
        return Folder(f"{self.rstrip('/')}/{name}")


def is_local(folder: str) -> bool:
    return os.path.isabs(folder)


def create(folder: Folder) -> None:
    if is_local(folder):
        os.makedirs(folder, exist_ok=True)


def remove(folder: Folder) -> None:
    if not is_local(folder):
        _engine.remove_all(folder)
    elif os.path.exists(folder):
        shutil.rmtree(folder)


def remove_together(folder: Folder) -> None:
    """All processes call this. Process 0 removes the folder, and the others wait for it."""
    if multihost.process_index() == 0:
        remove(folder)
    multihost.sync_global_processes("a folder is removed")


def size(folder: Folder) -> int:
    if is_local(folder):
        return sum(file.stat().st_size for file in _files(folder))
    return _engine.total_size(folder)


def flush(folder: Folder) -> None:
    """Makes what was written durable, also for a library that does not."""
    if is_local(folder):
        os.sync()


def set_cached(folder: Folder, *, cached: bool) -> None:
    """Reads the files into the page cache of every host, or drops them from it."""
    hosts = multihost.all_gather(socket.gethostname())
    if not is_local(folder) or hosts.index(socket.gethostname()) != multihost.process_index():
        return
    buffer = bytearray(4 << 20)
    for file in _files(folder):
        # JAX's serializer serves decoded chunks from its own cache while a file's date stands.
        os.utime(file, ns=(time.time_ns(),) * 2)
        with file.open("rb", buffering=0) as stream:
            if not cached:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while cached and stream.readinto(buffer):
                pass


def _files(folder: Folder) -> list[Path]:
    return [file for file in Path(folder).rglob("*") if file.is_file()]
