"""Starts the frameworks' programs, in their own environment and with no network."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

# MaxText's defaults contact a cloud. A new network namespace has only loopback, and if `unshare`
# cannot make one, it does not start its program.
_WITHOUT_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]
_PYTHON = os.environ.get("FRAMEWORKS_PYTHON", str(ROOT / ".venv-frameworks/bin/python"))
_UNDER_SHARDKEEP = [_PYTHON, "-m", "shardkeep", "run", "--strict", "--verbose"]


def _can_cut_off_network():
    try:
        return subprocess.run([*_WITHOUT_NETWORK, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


needs_namespace = pytest.mark.skipif(
    not _can_cut_off_network(), reason="`unshare` cannot make a network namespace here"
)


class Program:
    """A Python program, on Shardkeep's engine or on plain Orbax. Leaving `with` kills it."""

    def __init__(self, folder, name, arguments, *, on_engine):
        # Nothing else is inherited, so no credential is.
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "DECOUPLE_GCLOUD": "TRUE",
            "NO_GCE_CHECK": "true",
            "HF_HUB_OFFLINE": "1",
            "JAX_PLATFORMS": "cpu",
            "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
        }
        if on_engine:
            environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", str(ROOT / "python"))
        launcher = _UNDER_SHARDKEEP if on_engine else []
        self._log = folder / f"{name}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*_WITHOUT_NETWORK, *launcher, _PYTHON, *map(str, arguments)],
                cwd=folder,
                env=environment,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def output(self):
        return self._log.read_text()

    def finish(self):
        with self:
            assert self.process.wait() == 0, self.output()[-6000:]
        return self

    def engine_log(self):
        """The lines of the logger `shardkeep`."""
        lines = self.output().splitlines()
        return [line for line in lines if line.startswith("shardkeep: [process")]

    def engine_did(self, verb, folder):
        """Whether the engine has logged `verb` for `folder`, or for one inside it."""
        places = (f"{folder}/", f"{folder}:")
        lines = [line for line in self.engine_log() if verb in line.lower()]
        return any(place in line for place in places for line in lines)


def steps(run):
    """The steps that Orbax has committed."""
    names = os.listdir(run) if run.exists() else []
    return sorted(int(name) for name in names if name.isdigit())


def has_checksums(step):
    """Whether all arrays of a step, which must be whole, have them. Orbax writes none."""
    command = [sys.executable, "-m", "shardkeep", "verify", "--json", step]
    report = json.loads(subprocess.run(command, capture_output=True).stdout)
    assert report.get("ok"), report
    return report["unchecked"] is None
