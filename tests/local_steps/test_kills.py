"""A real job is killed at random, loses a host, is shuffled and damaged, and ends as if unbroken.

`SHARDKEEP_KILLS` sets how many times, and `SHARDKEEP_KILL_SEED` repeats a run's choices.
"""

import os
import random
import threading
import time

import pytest

from tests.local_steps.runs import train, trained
from tests.support.jobs import Job
from tests.support.oracle import flip

pytestmark = [pytest.mark.processes, pytest.mark.stress]


MESHES = [(("x",), (-1,)), ((None, "x"), (-1,)), (("y", "x"), (2, 2))]


def train_and_report(rank, run, mesh):
    """Each process leaves a file once it is training, and one for each commit that it hears of."""

    def report(step, _):
        (run.top / f"committed-{step}").touch()

    def after_step(ckpt, step):
        if step % 2 == 0:
            (run.top / f"running-{rank}").touch()

    train(rank, run.using(on_save=report), 10**6, *mesh, after_step)


def kill_at_random(job, run, choices):
    def kill():
        deadline = time.monotonic() + 150
        while len(list(run.top.glob("running-*"))) < 4 and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(pause)
        for process in order:
            process.kill()

    pause, order = choices.uniform(0.2, 0.8), choices.sample(job.processes, 4)
    killer = threading.Thread(target=kill)
    killer.start()
    try:
        outcomes = job.attempt(train_and_report, run, choices.choice(MESHES))
    finally:
        killer.join()
    assert not any(isinstance(outcome, AssertionError) for outcome in outcomes), outcomes
    for file in list(run.top.glob("running-*")):
        file.unlink()


def test_a_job_that_is_killed_and_loses_hosts_reaches_the_same_bits(run):
    seed = int(os.environ.get("SHARDKEEP_KILL_SEED", random.randrange(1 << 32)))
    print(f"SHARDKEEP_KILL_SEED={seed}")
    choices, kills = random.Random(seed), int(os.environ.get("SHARDKEEP_KILLS", "1"))
    run = run.using(every=16)
    for attempt in range(kills + 1):
        with Job(4, devices=1) as job:
            committed = [int(file.name.split("-")[1]) for file in run.top.glob("committed-*")]
            resumed_from, _, warned = trained(job, run, 0, *choices.choice(MESHES))
            assert warned == []
            assert (resumed_from or 0) >= max(committed, default=0)
            # `train` holds the state against NumPy's unbroken run, after a resume and at the end.
            until = (resumed_from or 0) + 4
            assert trained(job, run, until).warnings == []
            if attempt == kills:
                break
            kill_at_random(job, run, choices)
        lost = choices.randrange(4)
        # The bit is in a share that the lost host had no copy of. A second fault would be too many.
        spared = [share for share in range(4) if lost not in run.packs(share)]
        run.wipe(lost)
        share = choices.choice(spared)
        host = choices.choice(sorted(run.packs(share)))
        for pack in run.folder(host).glob(f"*/*-p{share}-0.pack"):
            if pack.stat().st_size > 1000:
                flip(pack, choices.randrange(1000), choices.randrange(8))
        run = run.on(*choices.sample(range(4), 4))
