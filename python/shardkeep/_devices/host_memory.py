"""How much of the host's memory is free for copies of arrays."""

import math
import os
import sys

from shardkeep import _engine

# Until the neighbours are known, this many of the job's processes may be on this host.
_MOST_PROCESSES_ON_A_HOST = 16
# The job's processes on this host, this one included, once they are known.
_processes_on_host: int | None = None


def note_processes_on_host(count: int) -> None:
    global _processes_on_host
    _processes_on_host = count


def free_bytes() -> int:
    """What the host or the container has left. Where the system does not say, half of all."""
    free = _engine.free_memory()
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if free is None else free


def sharers() -> int:
    """How many of the job's processes may be taking the same free memory at the same moment."""
    if _processes_on_host is None:
        return min(int(sys.modules["jax"].process_count()), _MOST_PROCESSES_ON_A_HOST)
    if _processes_on_host == 1:
        return 1
    free = _engine.free_memory()
    share = _engine.share_of_memory()
    if not free or not share:
        return _processes_on_host
    # They are fewer where containers have limits of their own. The margin is for what was
    # allocated between the two readings.
    return max(1, min(math.ceil(free / share - 0.05), _processes_on_host))
