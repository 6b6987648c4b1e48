"""Chooses the address and the port on which a process serves its local steps."""

import contextlib
import errno
import fnmatch
import ipaddress
import os
import re
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from shardkeep import _engine, _jax_private
from shardkeep._errors import MismatchError, StorageError

IP = ipaddress.IPv4Address | ipaddress.IPv6Address
Reach = Literal["routable", "link-local", "loopback"]

_INTERFACE = "SHARDKEEP_INTERFACE"
_PORTS = "SHARDKEEP_PORTS"
_ANY_PORT = range(1)
_HIGHEST_PORT = 65535
# A server that has just been stopped gives up its port a moment later.
_SECONDS_FOR_PORT = 5.0
_PAUSE = 0.05


class Settings(NamedTuple):
    # Names, globs and subnets, best first. Empty if the route to the coordinator decides.
    interfaces: list[str]
    ports: range


def settings() -> Settings:
    """What this process's environment says."""
    interfaces = [word.strip() for word in os.environ.get(_INTERFACE, "").split(",")]
    ports = os.environ.get(_PORTS, "").strip()
    return Settings([word for word in interfaces if word], _port_range(ports))


def own_ip(interfaces: list[str]) -> str:
    """An address of one of `interfaces`, or else the one that leads to JAX's coordinator."""
    return str(_on_interface(interfaces) if interfaces else _towards_coordinator())


def landmark(ips: Iterable[str]) -> str | None:
    """One of the processes' addresses to which any host can find its route."""
    return next((ip for ip in ips if _reach(ipaddress.ip_address(ip)) == "routable"), None)


def towards_others(ip: str, landmark: str | None) -> str:
    """`ip`, or if other hosts cannot reach that, the address that leads to `landmark`.

    Many systems map their own name to loopback, so this befalls the coordinator's host.
    """
    if landmark is None or _reach(ipaddress.ip_address(ip)) == "routable":
        return ip
    # Any port has the same route.
    return str(next(_sources(landmark, "1"), ip))


def listen(serve: Callable[[str], _engine.PeerServer], ip: str, ports: range) -> _engine.PeerServer:
    """Calls `serve` with `ip` and each of the `ports` in turn, until one is free."""
    host = f"[{ip}]" if ":" in ip else ip
    deadline = time.monotonic() + _SECONDS_FOR_PORT
    while True:
        for port in ports:
            try:
                return serve(f"{host}:{port}")
            except StorageError as error:
                if error.errno != errno.EADDRINUSE or port == 0:
                    raise
        if time.monotonic() > deadline:
            raise StorageError(
                f"all ports from {ports[0]} to {ports[-1]} are in use on {ip}. {_PORTS} needs one"
                " for each process of a host, and for each of its Checkpointers with `local`."
            )
        time.sleep(_PAUSE)


def check_reachable(addresses: list[str], machines: list[str]) -> None:
    """Raises if some of the servers' addresses can mean nothing to some of the processes."""
    ips = [ipaddress.ip_address(_split(address)[0]) for address in addresses]
    by_reach = {_reach(ip): ip for ip in ips}
    advice = f"Set {_INTERFACE} to a network that all hosts share."
    if len(by_reach) > 1:
        (_, narrow), *_, (_, other) = sorted(by_reach.items())
        raise MismatchError(
            f"one process would serve its local steps on {narrow}, where the process at {other}"
            f" cannot fetch them. {advice}"
        )
    if "loopback" in by_reach and len(set(machines)) > 1:
        raise MismatchError(
            "processes on several machines would all serve their local steps on loopback, where"
            f" the others cannot fetch them. {advice}"
        )


def as_seen_from(own_ip: str, address: str) -> str:
    """A link-local address names its interface by a number, which differs from host to host."""
    return re.sub(r"%\d+", "%" + own_ip.partition("%")[2], address)


def _port_range(text: str) -> range:
    if not text:
        return _ANY_PORT
    if found := re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text):
        first = int(found[1])
        last = int(found[2] or first)
        if 1 <= first <= last <= _HIGHEST_PORT:
            return range(first, last + 1)
    raise MismatchError(
        f"{_PORTS} must be a port from 1 to {_HIGHEST_PORT}, or a range such as 20000-20015, not"
        f" {text!r}"
    )


def _reach(ip: IP) -> Reach:
    if ip.is_loopback:
        return "loopback"
    return "link-local" if ip.version == 6 and ip.is_link_local else "routable"


def _scoped(text: str, interface: int) -> IP:
    """A link-local address is of use only with the index of its interface."""
    ip = ipaddress.ip_address(text.partition("%")[0])
    return ipaddress.ip_address(f"{ip}%{interface}") if _reach(ip) == "link-local" else ip


def _on_interface(wanted: list[str]) -> IP:
    found = [(name, _scoped(ip, index)) for name, index, ip in _engine.interface_addresses()]
    for pattern in wanted:
        if ips := [ip for name, ip in found if _matches(pattern, name, ip)]:
            return min(ips, key=lambda ip: (_reach(ip) != "routable", ip.version))
    present = ", ".join(f"{_engine.printable(name)} ({ip})" for name, ip in found)
    raise MismatchError(
        f"{_INTERFACE} is {','.join(wanted)!r}, but no such interface of {socket.gethostname()} is"
        f" up and has an address. It has {present or 'none'}."
    )


def _matches(pattern: str, name: str, ip: IP) -> bool:
    try:
        return ip in ipaddress.ip_network(pattern, strict=False)
    except ValueError:
        return fnmatch.fnmatchcase(name, pattern)


def _towards_coordinator() -> IP:
    coordinator = _jax_private.distributed_state().coordinator_address
    try:
        ips = list(_sources(*_split(coordinator)))
    except OSError as error:
        raise StorageError(f"cannot look up JAX's coordinator {coordinator}: {error}") from None
    if not ips:
        raise StorageError(f"this host has no route to JAX's coordinator {coordinator}")
    return min(ips, key=lambda ip: _reach(ip) == "link-local")


def _sources(name: str, port: str) -> Iterator[IP]:
    """The addresses from which this host would reach each of a name's. No packet is sent."""
    for family, kind, protocol, _, target in socket.getaddrinfo(name, port, type=socket.SOCK_DGRAM):
        with contextlib.suppress(OSError), socket.socket(family, kind, protocol) as route:
            route.connect(target)
            source = route.getsockname()
            yield _scoped(source[0], source[3] if family == socket.AF_INET6 else 0)


def _split(address: str) -> tuple[str, str]:
    """The host and the port of `host:1`, `[::1]:1` or gRPC's `dns:///host:1`."""
    host, _, port = address.rpartition("/")[2].rpartition(":")
    return host.strip("[]"), port
