"""How much of the host's memory is free for copies of arrays."""

import os
import sys

from shardkeep import _engine

# No host is expected to run more of a job's processes than this.
_MOST_PROCESSES_ON_A_HOST = 16


def free_bytes() -> int:
    """What the host or the container has left. Where the system does not say, half of all."""
    free = _engine.free_memory()
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if free is None else free


def sharers() -> int:
    """How many of the job's processes may be taking the same free memory at the same moment."""
    return min(int(sys.modules["jax"].process_count()), _MOST_PROCESSES_ON_A_HOST)
