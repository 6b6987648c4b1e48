import socket
import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tests.support.scripts import ENVIRONMENT

pytestmark = pytest.mark.processes


SCRIPT = ROOT / "benchmarks/accelerator.py"
POSED = ENVIRONMENT | {
    "SHARDKEEP_POSE_AS": "gpu",
    "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
}


def start(options):
    command = [sys.executable, SCRIPT, *options.split()]
    return subprocess.Popen(command, env=POSED, stdout=subprocess.PIPE, text=True)


def test_the_accelerator_benchmark_runs_on_cpus_that_pose_as_gpus(tmp_path):
    sizes = "--mib 16 --pool-mib 4 --matrix 16 --rounds 1"
    process = start(f"{sizes} --who shardkeep shardkeep-device safetensors --dir {tmp_path}")
    output = process.communicate()[0]
    assert process.returncode == 0
    assert "posing as gpu" in output
    assert "The first save stalls" in output and "peak resident memory" in output
    assert output.count("ok: ") == 7
    assert output.count("donated before the save wrote any of it") == 5
    for name in ("shardkeep", "shardkeep-device", "safetensors"):
        assert f"| {name} | " in output


def test_the_accelerator_benchmark_runs_on_two_hosts(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = f"--distributed --coordinator 127.0.0.1:{port} --processes 2 --mib 32 --dir {tmp_path}"
    processes = [start(f"{job} --process-id {rank}") for rank in range(2)]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert all("ok: a broadcast among 2 processes" in output for output in outputs)
    assert not list(tmp_path.iterdir())
