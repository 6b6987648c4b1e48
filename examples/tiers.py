"""Starts the tier service on two local folders, trains through it, and loses the fast one."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import shardkeep as sk
from shardkeep.tiers import Client


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[Client]:
    command = [sys.executable, "-m", "shardkeep", "serve", "--listen", "127.0.0.1:0"]
    command += ["--fast", folder / "fast", "--durable", folder / "durable"]
    command += ["--state", folder / "fast/state.db", "--capacity", "5MB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:
        try:
            # It prints "listening on URL" when it is ready.
            yield Client(service.stdout.readline().split()[-1])
        finally:
            service.terminate()


def train(client: Client, until: int) -> None:
    state = {"weights": np.random.default_rng(0).standard_normal((1024, 1024), np.float32)}
    with sk.Checkpointer("demo", tiers=client, every=10, keep=sk.Last(3)) as ckpt:
        state, last = ckpt.restore_or(state)
        print("A fresh run" if last is None else f"The run resumed from step {last}")
        for step in range(0 if last is None else last + 1, until + 1):
            state = {"weights": state["weights"] * 0.99}
            ckpt.maybe_save(step, state)
    client.wait("demo", until)
    for step in client.steps("demo"):
        print(f"  step {step.step}: {step.state}, at {step.path}")


with tempfile.TemporaryDirectory() as name:
    with serving(Path(name)) as client:
        train(client, until=40)
    print("Deleting the fast tier, and the service's database with it")
    shutil.rmtree(Path(name) / "fast")
    with serving(Path(name)) as client:
        train(client, until=60)
