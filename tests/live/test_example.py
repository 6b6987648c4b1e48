import os
import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.processes


def test_both_samplers_of_the_example_compute_the_trainers_losses():
    command = [sys.executable, ROOT / "examples/live_weights.py"]
    # OpenBLAS's idle threads spin, which would take a third of the time.
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    def losses(role):
        return dict(re.findall(rf"^{role}: version (\d+) has loss ([\d.]+)", done.stdout, re.M))

    trained = losses("trainer")
    assert len(set(trained.values())) == 20
    for role in ("stacked", "split"):
        assert "20" in losses(role) and losses(role).items() <= trained.items()
