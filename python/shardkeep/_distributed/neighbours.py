"""Finds the job's other processes on this host, with which this one shares cores and memory.

A process lists itself under its host's boot ID before its first message in any call. So once the
first round of a call has ended, all of that group are listed, and each reads its own host's list.
"""

import contextlib
import functools
import secrets
import socket
from pathlib import Path

from shardkeep import _engine
from shardkeep._devices import host_memory
from shardkeep._distributed import messages
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.kv_store import Mailbox
from shardkeep._distributed.signature import short_hash
from shardkeep._errors import PeerError

# It tells this process from the others. In containers, they may all have the same process ID.
_TOKEN = secrets.token_hex(8)


@functools.cache
def host_id() -> str:
    """The same in all containers of a machine, and different on every other machine."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


class Neighbours:
    """A coordinator that does not answer fails no call here. The next call tries again."""

    def __init__(self, hosts: Mailbox, rank: int) -> None:
        self._list = hosts.child(short_hash(host_id()))
        self._rank = rank
        self._is_listed = False
        self._counted: set[ProcessGroup] = set()
        self._has_counted_all = False

    def announce(self) -> None:
        """Lists this process, unless it is listed already."""
        if not self._is_listed:
            with contextlib.suppress(PeerError):
                self._list.write(str(self._rank), messages.encode((_TOKEN, _engine.allotment())))
                self._is_listed = True

    def count(self, group: ProcessGroup) -> None:
        """After a round of `group`: tells the engine who is on this host, unless it knows."""
        if self._has_counted_all or group in self._counted:
            return
        with contextlib.suppress(PeerError):
            others = dict(map(messages.decode, self._list.read_all().values()))
            others.pop(_TOKEN, None)
            _engine.set_neighbours(list(others.values()))
            host_memory.note_processes_on_host(1 + len(others))
            self._counted.add(group)
            self._has_counted_all = group.is_whole_job
