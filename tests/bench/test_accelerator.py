import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tests.support.scripts import ENVIRONMENT

pytestmark = pytest.mark.processes


def test_the_accelerator_benchmark_runs_on_cpus_that_pose_as_gpus(tmp_path):
    options = f"--mib 16 --matrix 16 --rounds 1 --who shardkeep safetensors --dir {tmp_path}"
    devices = "--xla_force_host_platform_device_count=2"
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/accelerator.py", *options.split()],
        env=ENVIRONMENT | {"SHARDKEEP_POSE_AS": "gpu", "XLA_FLAGS": devices},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "posing as gpu" in done.stdout
    assert done.stdout.count("ok: ") == 5
    assert "| shardkeep | " in done.stdout
    assert "| safetensors | " in done.stdout
