"""Finds out which processes share a local folder, and where each of them serves it."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from shardkeep import _engine
from shardkeep._arguments import Location
from shardkeep._distributed.compare import first_differing
from shardkeep._distributed.neighbours import host_id
from shardkeep._distributed.operation import Operation
from shardkeep._errors import MismatchError
from shardkeep._training.local import network
from shardkeep._training.local.placement import Site

# Far longer than a process waits for the others to join.
_SECONDS_TO_KEEP_PROBES = 24 * 3600


class Host(NamedTuple):
    """The processes that share one folder."""

    # In the group, ascending.
    positions: list[int]
    # Of their servers, in the same order.
    addresses: list[str]
    site: Site


@dataclasses.dataclass(frozen=True)
class Roster:
    """The hosts of one job, as one process sees them. The primary's host is number 0."""

    hosts: list[Host]
    # This process, and its host.
    position: int
    host: int
    # The id of the run, if it has one yet, and then those of the runs of which it is a copy.
    runs: list[int]
    # What every request must carry.
    token: str = dataclasses.field(repr=False)
    # The server stops when the roster is dropped. A process that is alone has none.
    server: _engine.PeerServer | None

    @property
    def is_leader(self) -> bool:
        """Whether this is the one process that commits and removes steps on its host."""
        return self.position == self.hosts[self.host].positions[0]

    @property
    def sites(self) -> list[Site]:
        return [host.site for host in self.hosts]

    def address(self, host: int) -> str | None:
        """Where to ask a host for files. None stands for this one."""
        addresses = self.hosts[host].addresses
        return None if host == self.host else addresses[self.position % len(addresses)]

    def nearest_first(self, hosts: Iterable[int]) -> list[int]:
        """This host if it is among them, then those of its slice. Readers spread over equals."""
        own_slice = self.hosts[self.host].site.slice

        def distance(host: int) -> tuple[bool, int]:
            return self.hosts[host].site.slice != own_slice, (host - self.host) % len(self.hosts)

        return sorted(hosts, key=distance)

    def routes(self, hosts: Iterable[int]) -> list[str | None]:
        return [self.address(host) for host in self.nearest_first(hosts)]


class _Member(NamedTuple):
    """What a process says of itself."""

    probe: str
    probes_seen: list[str]
    address: str
    site: Site


def directory_hash(directory: str) -> int:
    """The hash of a run's `directory` that is part of the name of each of its local steps."""
    return int.from_bytes(hashlib.sha256(os.fsencode(directory)).digest()[:8], "big")


def join(
    operation: Operation,
    folder: Location,
    directory: Location,
    replicas: int,
    runs: list[int],
    stop_old_server: Callable[[], None],
) -> Roster:
    """Makes the roster, in two rounds. Only the primary's `runs` count.

    Neither a host's name nor a path says whether two containers have the same folder. So each
    process puts an empty file into its own, and looks for those of the others.

    `stop_old_server` frees an earlier roster's port. It is called once all processes have come,
    and so have ended their reads.
    """
    position = operation.group.position
    if operation.group.size == 1:
        return Roster([Host([0], [""], Site(0, ""))], position, 0, runs, "", None)
    key = directory_hash(directory)
    prefix = f".{key:016x}-probe-"
    probe = prefix + secrets.token_hex(8)
    seen: list[str] = []
    # If the folder is of no use, this process counts as a host, whose saves fail with the cause.
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
        os.close(os.open(os.path.join(folder, probe), os.O_CREAT | os.O_EXCL | os.O_WRONLY))
    try:
        settings = f"directory={_engine.printable(directory)!r} and replicas={replicas}"
        interfaces, ports = network.settings()
        ip = network.own_ip(interfaces)
        welcome = functools.partial(_welcome, runs)
        token, runs, landmark = operation.gather("join", (settings, ip), welcome)
        with contextlib.suppress(OSError):
            seen = [name for name in os.listdir(folder) if name.startswith(prefix)]
        if not interfaces:
            ip = network.towards_others(ip, landmark)
        stop_old_server()
        serve = functools.partial(_engine.PeerServer, folder, key, runs, token=token)
        server = network.listen(serve, ip, ports)
        member = _Member(probe, seen, server.address, Site(_own_slice(), host_id()))
        hosts = operation.gather("join", member, _sort_into_hosts)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, probe))
    _remove_old_probes(folder, seen)
    for host in hosts:
        host.addresses[:] = [network.as_seen_from(ip, address) for address in host.addresses]
    own = next(number for number, host in enumerate(hosts) if position in host.positions)
    return Roster(hosts, position, own, runs, token, server)


def _welcome(
    runs: list[int], greetings: list[tuple[str, str]]
) -> tuple[str, list[int], str | None]:
    """Gives all processes a new token, the run's ids, and an address that is not loopback."""
    settings = [settings for settings, _ in greetings]
    if (other := first_differing(settings)) is not None:
        raise MismatchError(
            f"processes passed different settings: one has {settings[0]}, and another"
            f" {settings[other]}"
        )
    return secrets.token_hex(32), runs, network.landmark(ip for _, ip in greetings)


def _sort_into_hosts(members: list[_Member]) -> list[Host]:
    machines = [member.site.machine for member in members]
    network.check_reachable([member.address for member in members], machines)
    positions = {member.probe: position for position, member in enumerate(members)}
    hosts: list[Host] = []
    host_of: list[Host] = []
    for position, member in enumerate(members):
        first = min([position, *(positions.get(probe, position) for probe in member.probes_seen)])
        if first == position:
            hosts.append(Host([], [], member.site))
        host_of.append(hosts[-1] if first == position else host_of[first])
        host_of[position].positions.append(position)
        host_of[position].addresses.append(member.address)
    return hosts


def _own_slice() -> int:
    return int(getattr(sys.modules["jax"].local_devices()[0], "slice_index", None) or 0)


def _remove_old_probes(folder: Location, names: list[str]) -> None:
    """Removes those that killed jobs have left. A newer one may be of a job that is starting."""
    for name in names:
        path = os.path.join(folder, name)
        with contextlib.suppress(OSError):
            if time.time() - os.lstat(path).st_mtime > _SECONDS_TO_KEEP_PROBES:
                os.unlink(path)
