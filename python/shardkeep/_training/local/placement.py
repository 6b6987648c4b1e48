"""Which hosts hold copies of which shares. A share is the files that one process has written."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Site(NamedTuple):
    """What a host may be lost with. Containers with folders of their own can share a machine."""

    slice: int
    machine: str


def copy_targets(sites: Sequence[Site], replicas: int) -> list[list[int]]:
    """For each host, the others that get copies of its shares.

    They are in other slices as far as those have hosts, and within that rule on machines that have
    no copy yet. If all slices and all machines are of one size, each host gets as many copies.
    """
    ring = _ring(sites)
    sizes = collections.Counter(site.slice for site in sites)
    wanted = min(replicas, len(ring) - 1)
    copies = _Copies(sites)
    start = 0
    for _, size in sorted(sizes.items()):
        members = ring[start : start + size]
        outsiders = ring[start + size :] + ring[:start]
        machines_inside = {sites[host].machine for host in members}
        machines_outside = {sites[host].machine for host in outsiders}
        outside = min(wanted, len(outsiders))
        for place, host in enumerate(members):
            for replica in range(outside):
                # Each further copy goes one slice further round the ring.
                copies.add(host, outsiders, place + replica * size, machines_outside)
            for replica in range(wanted - outside):
                copies.add(host, members, place + 1 + replica, machines_inside)
        start += size
    return copies.targets


def replacements(
    holders: Mapping[int, Sequence[int]], sites: Sequence[Site], replicas: int
) -> dict[int, list[int]]:
    """For each share that has too few `holders`, the hosts to add to them.

    A host in a slice that lacks the share comes first, then one on a machine that lacks it, and
    then one that holds little.
    """
    loads = collections.Counter(host for hosts in holders.values() for host in hosts)
    added: dict[int, list[int]] = {}
    for share, hosts in holders.items():
        chosen = list(hosts)
        while len(chosen) < min(1 + replicas, len(sites)):
            slices = {sites[host].slice for host in chosen}
            machines = {sites[host].machine for host in chosen}
            *_, best = min(
                (site.slice in slices, site.machine in machines, loads[host], host)
                for host, site in enumerate(sites)
                if host not in chosen
            )
            loads[best] += 1
            chosen.append(best)
            added.setdefault(share, []).append(best)
    return added


def _ring(sites: Sequence[Site]) -> list[int]:
    """The hosts by slice. Within a slice, its machines take turns."""
    first_host: dict[Site, int] = {}
    seen: collections.Counter[Site] = collections.Counter()
    keys = []
    for host, site in enumerate(sites):
        keys.append((site.slice, seen[site], first_host.setdefault(site, host)))
        seen[site] += 1
    return sorted(range(len(sites)), key=keys.__getitem__)


class _Copies:
    """The targets that have been chosen so far."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self._machine_of = [site.machine for site in sites]
        self._loads = [0] * len(sites)
        self.targets: list[list[int]] = [[] for _ in sites]

    def add(self, host: int, candidates: list[int], offset: int, machines: set[str]) -> None:
        """Gives `host` the candidate at `offset`, unless one on another of `machines` is safer."""
        holders = [host, *self.targets[host]]
        while (target := candidates[offset % len(candidates)]) in holders:
            offset += 1
        covered = {self._machine_of[holder] for holder in holders}
        if self._machine_of[target] in covered and not machines <= covered:
            elsewhere = (other for other in candidates if self._machine_of[other] not in covered)
            target = min(elsewhere, key=self._loads.__getitem__)
        self._loads[target] += 1
        self.targets[host].append(target)
