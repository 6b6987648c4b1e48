"""Runs programs in the environment that has PyTorch, transformers and peft."""

import os
import subprocess

from tests.support.paths import ROOT

_PYTHON = os.environ.get("TORCH_PYTHON", str(ROOT / ".venv-torch/bin/python"))


def run(program, *arguments):
    """Runs a file of `programs/`, which has neither Shardkeep nor JAX. Returns its output."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [_PYTHON, ROOT / "tests/pytorch/programs" / program, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout
