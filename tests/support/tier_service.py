"""A real `shardkeep serve` on loopback, with its tiers in a test's folder."""

import contextlib
import subprocess
import sys
import time

import shardkeep as sk
from shardkeep.tiers import Client
from tests.support import scripts
from tests.support.oracle import noise

COMMAND = [sys.executable, "-m", "shardkeep", "serve"]


class Service:
    def __init__(self, folder):
        self.fast, self.durable = folder / "fast", folder / "durable"
        self.state, self.log = folder / "state.db", folder / "service.log"
        self.process, self.url, self._options = None, "http://127.0.0.1:0", ()

    def command(self, *options):
        places = ["--fast", self.fast, "--durable", self.durable, "--state", self.state]
        listen = [] if "--listen" in options else ["--listen", "127.0.0.1:0"]
        return list(map(str, [*COMMAND, *places, *listen, *options]))

    def start(self, *options):
        """Starts, or after `kill -9` starts again; by default with the same options."""
        self.kill()
        self._options = options or self._options
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command(*self._options),
                env=scripts.ENVIRONMENT,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        line = self.process.stdout.readline()
        assert line.startswith("listening on http://127.0.0.1:"), self.log.read_text()
        self.url = line.split()[-1]
        self.client = Client(self.url, retries=0)
        return self.client

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.communicate()
            self.process = None

    def lose_database(self):
        self.kill()
        for file in self.state.parent.glob("state.db*"):
            file.unlink()

    def save(self, step, run="run"):
        sk.save(self.client.resolve(run, step), tree(step), compression="none")
        self.client.finalize(run, step)

    def states(self, run="run"):
        return {step.step: step.state for step in self.client.steps(run)}

    def settles(self, states, run="run"):
        until(
            lambda: self.states(run) == states, lambda: (self.client.steps(), self.log.read_text())
        )

    def metric(self, name):
        samples = dict(line.rsplit(" ", 1) for line in self.client.metrics().splitlines())
        return int(samples[f"shardkeep_tiers_{name}"])


def tree(step):
    """About 256 kB."""
    return {"step": step, "w": noise((64, 1024), seed=step)}


def until(condition, explain=lambda: ""):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.01)


@contextlib.contextmanager
def out_of_reach(folder):
    """As when a file system is unmounted: an empty folder stands in its place."""
    folder.rename(away := folder.with_name("away"))
    folder.mkdir()
    yield
    folder.rmdir()
    away.rename(folder)
