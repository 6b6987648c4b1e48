"""Copies of shards on their own devices, in the memory that training has never needed."""

import collections
from collections.abc import Sequence
from typing import Any

from shardkeep._devices import transfer
from shardkeep._devices.claims import Claim, Claims
from shardkeep._devices.downloads import Download

# This fraction of a device's memory is left free, since the free memory is not all in one piece.
_MARGIN = 1 / 20

_claims = Claims()
# By device: the most that the program has needed, and the most that clones have taken beside that.
_program_peak: collections.Counter[Any] = collections.Counter()
_clones_peak: collections.Counter[Any] = collections.Counter()


def clone(downloads: Sequence[Download]) -> tuple[set[Download], list[Claim]]:
    """Gives as many downloads as fit a source of their own, whose original may then be donated.

    Returns those, and the claims that must live as long as they do. The sources must be computed.
    """
    by_device = collections.defaultdict(list)
    for download in downloads:
        if not download.is_offloaded:
            by_device[download.device].append(download)
    claims = []
    started = []
    for device, own in by_device.items():
        wanted = sum(download.nbytes for download in own)
        claim = _claims.take(device, wanted, _spare_bytes(device, wanted))
        chosen = _those_that_fit(own, claim.nbytes)
        claim.nbytes = sum(download.nbytes for download in chosen)
        claims.append(claim)
        _clones_peak[device] = max(_clones_peak[device], _claims.taken(device))
        started += _start(chosen)
    cloned = set()
    for download, copy in started:
        if _has_succeeded(copy):
            download.source = copy
            download.held = download.wanted
            cloned.add(download)
    return cloned, claims


def _spare_bytes(device: Any, wanted: int) -> int:
    """What all clones together may take, so that the next step finds as much as any before it."""
    stats = transfer.link.memory_stats(device)
    taken = _claims.taken(device)
    if not (limit := stats.get("bytes_limit")):
        return taken + wanted
    margin = int(limit * _MARGIN)
    # A TPU counts the scratch memory of programs apart, as reserved.
    peak = stats.get("peak_bytes_in_use", 0) + stats.get("peak_bytes_reserved", 0)
    # The device's peak includes earlier clones. Only a peak that they cannot explain is news.
    explained = _program_peak[device] + _clones_peak[device] + margin // 4
    if peak > explained or not _clones_peak[device]:
        _program_peak[device] = peak
    needed = max(_program_peak[device], stats.get("bytes_in_use", 0) - taken)
    return limit - margin - needed


def _those_that_fit(downloads: list[Download], room: int) -> list[Download]:
    chosen = []
    for download in downloads:
        if download.nbytes <= room:
            room -= download.nbytes
            chosen.append(download)
    return chosen


def _start(downloads: list[Download]) -> list[tuple[Download, transfer.Shard]]:
    """Starts the clones on one device, until it refuses one."""
    whole = [download for download in downloads if not download.needs_cut]
    started: list[tuple[Download, transfer.Shard]] = []
    try:
        copies = transfer.link.clone([download.source for download in whole])
        started += zip(whole, copies, strict=True)
        for download in downloads:
            if download.needs_cut:
                started.append((download, download.cut()))
    except Exception as error:
        if not transfer.is_out_of_memory(error):
            raise
    return started


def _has_succeeded(copy: transfer.Shard) -> bool:
    """A GPU says only now that it had no memory, and after a donation it would be too late."""
    try:
        transfer.link.wait([copy])
    except Exception as error:
        if not transfer.is_out_of_memory(error):
            raise
        return False
    return True
