"""Which hosts hold copies of which shares. A share is the files that one process has written."""

import collections
from collections.abc import Mapping, Sequence


def copy_targets(slices: Sequence[int], replicas: int) -> list[list[int]]:
    """For each host, the others that get copies of its shares. `slices` has each host's slice.

    They are in other slices as far as those have hosts. If the slices are of one size, each host
    gets the same number of copies.
    """
    ring = sorted(range(len(slices)), key=slices.__getitem__)
    sizes = collections.Counter(slices)
    wanted = min(replicas, len(ring) - 1)
    targets: list[list[int]] = [[] for _ in ring]
    start = 0
    for _, size in sorted(sizes.items()):
        members = ring[start : start + size]
        outsiders = ring[start + size :] + ring[:start]
        for place, host in enumerate(members):
            chosen = targets[host]
            for replica in range(min(wanted, len(outsiders))):
                # Each further copy goes one slice further round the ring.
                offset = place + replica * size
                while outsiders[offset % len(outsiders)] in chosen:
                    offset += 1
                chosen.append(outsiders[offset % len(outsiders)])
            chosen += [members[(place + 1 + n) % size] for n in range(wanted - len(chosen))]
        start += size
    return targets


def replacements(
    holders: Mapping[int, Sequence[int]], slices: Sequence[int], replicas: int
) -> dict[int, list[int]]:
    """For each share that has too few `holders`, the hosts to add to them.

    A host in a slice that lacks the share comes first, and then one that holds little.
    """
    loads = collections.Counter(host for hosts in holders.values() for host in hosts)
    added: dict[int, list[int]] = {}
    for share, hosts in holders.items():
        chosen = list(hosts)
        while len(chosen) < min(1 + replicas, len(slices)):
            covered = {slices[host] for host in chosen}
            free = (host for host in range(len(slices)) if host not in chosen)
            *_, best = min((slices[host] in covered, loads[host], host) for host in free)
            loads[best] += 1
            chosen.append(best)
            added.setdefault(share, []).append(best)
    return added
