"""Tunix's trainer, which uses Orbax's v1 API, under `shardkeep run`."""

import json
from pathlib import Path

import pytest

from tests.frameworks.programs import Program, has_checksums, needs_namespace, steps

pytestmark = [needs_namespace, pytest.mark.timeout(900)]

TRAINER = Path(__file__).with_name("tunix_trainer.py")


def train(folder, name, *, until, run="run", on_engine):
    arguments = [TRAINER, folder / run, until, folder / f"{name}.json"]
    return Program(folder, name, arguments, on_engine=on_engine).finish()


def losses(folder, name):
    found = json.loads((folder / f"{name}.json").read_text())
    return {int(step): loss for step, loss in found.items()}


def test_tunix_resumes_with_the_losses_of_plain_orbax(tmp_path):
    run = tmp_path / "run"
    first = train(tmp_path, "first", until=4, on_engine=True)
    assert first.engine_did("saved", run / "4"), first.engine_log()
    assert has_checksums(run / "4")

    resumed = train(tmp_path, "resumed", until=8, on_engine=True)
    assert resumed.engine_did("restored", run / "4"), resumed.engine_log()
    assert has_checksums(run / "8")

    train(tmp_path, "continued", until=12, on_engine=False)
    assert steps(run) == [8, 10, 12]
    assert not has_checksums(run / "12")

    train(tmp_path, "unbroken", until=12, run="control", on_engine=False)
    wanted = losses(tmp_path, "unbroken")
    assert losses(tmp_path, "resumed") == {n: wanted[n] for n in range(5, 9)}
    assert losses(tmp_path, "continued") == {n: wanted[n] for n in range(9, 13)}
