"""How soon the other processes hear that one has failed, or was killed during a save.

Run it with `PYTHONPATH=.`. It is no suite, since a suite's case fails when a process dies.
"""

import signal
import tempfile
import time
from pathlib import Path

import numpy as np

import shardkeep as sk
from shardkeep.multihost import sync_global_processes
from tests.support.jobs import Job


def fault(rank: int, folder: Path, kill: bool) -> float | None:
    """Seconds until this process hears that process 2 failed, or was killed during a save."""
    endless = np.broadcast_to(np.zeros(1 << 17), (1 << 20, 1 << 17))
    sync_global_processes("fault")
    if rank == 2 and kill:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(1)
    began = time.perf_counter() + kill
    try:
        sk.save(folder, sk.PerProcess((endless if kill else object()) if rank == 2 else 0))
    except sk.PeerError:
        return time.perf_counter() - began
    except sk.UnsupportedError:
        return None
    raise AssertionError("the save succeeded")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Job(4, 1) as job:
        for kill, what in [(False, "failed"), (True, "was killed")]:
            outcomes = job.attempt(fault, Path(folder, "checkpoint"), kill)
            seconds = [outcome for outcome in outcomes if type(outcome) is float]
            print(f"{len(seconds)} processes heard within {max(seconds):.2f} s that one {what}")


if __name__ == "__main__":
    # The job's processes look functions up by their module's name.
    import failures

    failures.main()
