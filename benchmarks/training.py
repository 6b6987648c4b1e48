"""What a training loop pays: idle steps, memory, listing a long run, and failing peers."""

import os
import signal
import tempfile
import time
from pathlib import Path

import numpy as np

import shardkeep as sk
from shardkeep.multihost import sync_global_processes
from tests.support.jobs import Job, spread
from tests.support.scripts import growth


def idle_step(rank: int, folder: Path) -> float:
    with sk.Checkpointer(folder, every_seconds=1e6) as ckpt:
        began = time.perf_counter()
        for step in range(100_000):
            ckpt.maybe_save(step, None)
        return (time.perf_counter() - began) / 100_000


def memory(rank: int, folder: Path, limit: int | None) -> tuple[int, int]:
    values = np.random.default_rng(0).standard_normal((16384, 16384), np.float32)
    array = spread(values, ["x"]).block_until_ready()
    saving = growth(lambda: sk.save(folder, array, memory_limit=limit, overwrite=True))
    return saving, growth(lambda: sk.load(folder, array, memory_limit=limit)) - 1024


def listing(folder: Path) -> float:
    sk.save(folder / "0", 0)
    for step in range(1, 10_000):
        (folder / str(step)).mkdir()
        os.link(folder / "0/root.shardkeep", folder / f"{step}/root.shardkeep")
    began = time.perf_counter()
    assert len(sk.Checkpointer(folder).steps()) == 10_000
    return time.perf_counter() - began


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
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Job(1, 8) as job:
            print(f"idle maybe_save: {job.run(idle_step, folder / 'idle')[0] * 1e6:.1f} µs")
            for limit in (64 << 20, None):
                saving, loading = job.run(memory, folder / "memory", limit)[0]
                print(f"1 GiB, memory_limit={limit}: save adds {saving} MiB, load {loading} MiB")
        print(f"listing 10,000 steps: {listing(folder / 'steps'):.3f} s")
        with Job(4, 1) as job:
            print(
                f"maybe_save, 4 processes: {max(job.run(idle_step, folder / 'idle')) * 1e6:.1f} µs"
            )
            for kill, what in enumerate(["failed", "was killed"]):
                seconds = [
                    x for x in job.attempt(fault, folder / "fault", kill) if type(x) is float
                ]
                print(f"{len(seconds)} processes heard within {max(seconds):.2f} s that one {what}")


if __name__ == "__main__":
    # The job's processes look functions up by their module's name.
    import training

    training.main()
