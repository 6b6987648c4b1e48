"""Finds out which processes share a local folder, and where each of them serves it."""

import contextlib
import dataclasses
import functools
import hashlib
import ipaddress
import os
import secrets
import socket
import sys
from collections.abc import Iterable
from typing import NamedTuple

from shardkeep import _engine, _jax_private
from shardkeep._arguments import Location
from shardkeep._distributed.compare import first_differing
from shardkeep._distributed.operation import Operation
from shardkeep._errors import MismatchError, StorageError


class Host(NamedTuple):
    """The processes that share one folder."""

    # In the group, ascending.
    positions: list[int]
    # Of their servers, in the same order.
    addresses: list[str]
    slice: int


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
    def slices(self) -> list[int]:
        return [host.slice for host in self.hosts]

    def address(self, host: int) -> str | None:
        """Where to ask a host for files. None stands for this one."""
        addresses = self.hosts[host].addresses
        return None if host == self.host else addresses[self.position % len(addresses)]

    def nearest_first(self, hosts: Iterable[int]) -> list[int]:
        """This host if it is among them, then those of its slice. Readers spread over equals."""
        own_slice = self.hosts[self.host].slice

        def distance(host: int) -> tuple[bool, int]:
            return self.hosts[host].slice != own_slice, (host - self.host) % len(self.hosts)

        return sorted(hosts, key=distance)

    def routes(self, hosts: Iterable[int]) -> list[str | None]:
        return [self.address(host) for host in self.nearest_first(hosts)]


class _Member(NamedTuple):
    """What a process says of itself."""

    probe: str
    probes_seen: list[str]
    address: str
    slice: int


def directory_hash(directory: str) -> int:
    """The hash of a run's `directory` that is part of the name of each of its local steps."""
    return int.from_bytes(hashlib.sha256(os.fsencode(directory)).digest()[:8], "big")


def join(
    operation: Operation, folder: Location, directory: Location, replicas: int, runs: list[int]
) -> Roster:
    """Makes the roster, in two rounds. Only the primary's `runs` count.

    Neither a host's name nor a path says whether two containers have the same folder. So each
    process puts an empty file into its own, and looks for those of the others.
    """
    position = operation.group.position
    if operation.group.size == 1:
        return Roster([Host([0], [""], 0)], position, 0, runs, "", None)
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
        welcome = functools.partial(_welcome, runs)
        token, runs = operation.gather("join", settings, welcome)
        with contextlib.suppress(OSError):
            seen = [name for name in os.listdir(folder) if name.startswith(prefix)]
        server = _engine.PeerServer(folder, key, runs, _own_address(), token)
        member = _Member(probe, seen, server.address, _own_slice())
        hosts = operation.gather("join", member, _sort_into_hosts)
    except BaseException:
        _remove(folder, [probe])
        raise
    # This also removes the probes that a killed job has left.
    _remove(folder, seen)
    own = next(number for number, host in enumerate(hosts) if position in host.positions)
    return Roster(hosts, position, own, runs, token, server)


def _welcome(runs: list[int], settings: list[str]) -> tuple[str, list[int]]:
    """Gives all processes a new token, and the run's ids."""
    if (other := first_differing(settings)) is not None:
        raise MismatchError(
            f"processes passed different settings: one has {settings[0]}, and another"
            f" {settings[other]}"
        )
    return secrets.token_hex(32), runs


def _sort_into_hosts(members: list[_Member]) -> list[Host]:
    _check_reachable([member.address for member in members])
    positions = {member.probe: position for position, member in enumerate(members)}
    hosts: list[Host] = []
    host_of: list[Host] = []
    for position, member in enumerate(members):
        first = min([position, *(positions.get(probe, position) for probe in member.probes_seen)])
        if first == position:
            hosts.append(Host([], [], member.slice))
        host_of.append(hosts[-1] if first == position else host_of[first])
        host_of[position].positions.append(position)
        host_of[position].addresses.append(member.address)
    return hosts


def _check_reachable(addresses: list[str]) -> None:
    """To a process on another machine, a loopback address would mean that machine itself."""
    by_kind = {ipaddress.ip_address(_split(a)[0]).is_loopback: a for a in addresses}
    if len(by_kind) > 1:
        raise MismatchError(
            f"one process reaches JAX's coordinator from {_split(by_kind[True])[0]}, where the"
            f" process at {_split(by_kind[False])[0]} cannot fetch its local steps. Give"
            " jax.distributed.initialize a coordinator_address that is not loopback on any host."
        )


def _own_address() -> str:
    """The IP address from which this process reaches the coordinator. No packet is sent."""
    coordinator = _jax_private.distributed_state().coordinator_address
    name, port = _split(coordinator)
    try:
        routes = socket.getaddrinfo(name, port, type=socket.SOCK_DGRAM)
    except OSError as error:
        raise StorageError(f"cannot look up JAX's coordinator {coordinator}: {error}") from None
    for family, kind, protocol, _, address in routes:
        with contextlib.suppress(OSError), socket.socket(family, kind, protocol) as route:
            route.connect(address)
            return str(route.getsockname()[0])
    raise StorageError(f"this host has no route to JAX's coordinator {coordinator}")


def _split(address: str) -> tuple[str, str]:
    """The host and the port of `host:1`, `[::1]:1` or gRPC's `dns:///host:1`."""
    host, _, port = address.rpartition("/")[2].rpartition(":")
    return host.strip("[]"), port


def _own_slice() -> int:
    return int(getattr(sys.modules["jax"].local_devices()[0], "slice_index", None) or 0)


def _remove(folder: Location, names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, name))
