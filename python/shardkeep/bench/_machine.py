"""The versions and the hardware behind a run's figures."""

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax

from shardkeep.bench import _folder

_PACKAGES = [
    "shardkeep",
    "jax",
    "jaxlib",
    "libtpu",
    "numpy",
    "orbax-checkpoint",
    "tensorstore",
    "safetensors",
]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def hardware(folder: str) -> dict[str, Any]:
    """This process's machine, and the devices of the whole job."""
    models = re.findall(r"^model name\s*: (.*)", _read("/proc/cpuinfo"), re.MULTILINE)
    return {
        "system": platform.platform(),
        "cpu": models[0] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "device_kind": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "storage": _file_system(folder) if _folder.is_local(folder) else folder.partition(":")[0],
    }


def _file_system(folder: str) -> str:
    real = Path(folder).resolve()
    mounts = map(str.split, _read("/proc/self/mounts").splitlines())
    kinds = {Path(point.replace("\\040", " ")): kind for _, point, kind, *_ in mounts}
    return next((kinds[point] for point in [real, *real.parents] if point in kinds), "unknown")


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
