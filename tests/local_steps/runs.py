"""A small training run whose processes each have a local folder, and NumPy's account of it."""

import dataclasses
import shutil
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import shardkeep as sk
from tests.support.jobs import spread
from tests.support.oracle import assert_bits, noise

_FACTOR = np.uint32(1664525)


@dataclasses.dataclass(frozen=True)
class Run:
    top: Path
    # By rank, the host whose folder a process has.
    hosts: tuple = (0, 1, 2, 3)
    options: dict = dataclasses.field(default_factory=lambda: {"every": 10, "local_every": 2})

    @property
    def directory(self):
        return self.top / "run"

    def on(self, *hosts):
        return dataclasses.replace(self, hosts=hosts)

    def using(self, **options):
        return dataclasses.replace(self, options=self.options | options)

    def folder(self, host):
        return self.top / f"host{host}"

    def open(self, rank=0):
        options = {"directory": self.directory, "local": self.folder(self.hosts[rank])}
        return sk.Checkpointer(handle_sigterm=False, **options | self.options)

    def wipe(self, *hosts):
        for host in hosts:
            shutil.rmtree(self.folder(host), ignore_errors=True)

    def take_from_directory(self, step):
        """Deletes a step all at once, unless that has been done."""
        if (folder := self.directory / str(step)).exists():
            folder.rename(self.top / "taken")

    def held(self, host):
        """The numbers of the steps that have a folder on a host."""
        return sorted(int(entry.name.split("-")[0]) for entry in self.folder(host).glob("[0-9]*"))

    def step_folder(self, host):
        (found,) = self.folder(host).glob("[0-9]*")
        return found

    def shares(self, host):
        indexes = self.step_folder(host).glob("*.index")
        return sorted(int(index.stem.rpartition("-p")[2]) for index in indexes)

    def packs(self, share):
        """By host, the first pack of a share."""
        found = ((host, self.folder(host).glob(f"*/*-p{share}-0.pack")) for host in set(self.hosts))
        return {host: pack for host, packs in found for pack in packs}


def expected(last):
    """The weights after step `last` of an unbroken run."""
    weights = noise((64, 1024), np.uint32)
    for step in range(1, last + 1):
        weights = weights * _FACTOR + np.uint32(step)
    return weights


def state_at(step, rank, spec=("x",), shape=(-1,)):
    """In a job: the state after a step."""
    weights = expected(step)
    own = sk.PerProcess(np.array([rank, step]))
    return {"w": spread(weights, spec, shape), "b": spread(weights[0]), "step": step, "own": own}


def assert_state(state, step, rank):
    assert state["step"] == step
    assert_bits(state["w"], expected(step))
    assert_bits(state["b"], expected(step)[0])
    assert state["own"].value.tolist() == [rank, step]


class Outcome(NamedTuple):
    resumed_from: int | None
    steps: list
    warnings: list


def train(rank, run, until, spec=("x",), shape=(-1,), after_step=None):
    """In a job: resumes, goes on to step `until`, and checks the bits at both ends."""
    with warnings.catch_warnings(record=True) as caught, run.open(rank) as ckpt:
        warnings.simplefilter("always", RuntimeWarning)
        state, last = ckpt.restore_or(state_at(0, rank, spec, shape))
        assert_state(state, last or 0, rank)
        for step in range((last or 0) + 1, until + 1):
            w, b = (state[name] * _FACTOR + np.uint32(step) for name in ("w", "b"))
            state = {"w": w, "b": b, "step": step, "own": sk.PerProcess(np.array([rank, step]))}
            ckpt.maybe_save(step, state)
            if after_step is not None:
                after_step(ckpt, step)
        assert_state(state, max(until, last or 0), rank)
        steps = ckpt.steps()
    return Outcome(last, steps, [str(w.message) for w in caught if w.category is RuntimeWarning])


def trained(job, run, until=0, spec=("x",), shape=(-1,)):
    """What `train` comes to, which must be the same in all processes but for a warning's cause."""
    first, *others = job.run(train, run, until, spec, shape, None)
    for other in others:
        assert (*other[:2], len(other.warnings)) == (*first[:2], len(first.warnings))
    return first
