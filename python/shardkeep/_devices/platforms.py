"""What kind of device a device is, and so which way its arrays take to the host."""

import os
from collections.abc import Iterable
from typing import Any

from shardkeep import _jax_versions
from shardkeep._errors import MismatchError, warn


def _pose() -> str | None:
    value = os.environ.get("SHARDKEEP_POSE_AS") or None
    if value not in (None, "gpu", "tpu"):
        raise MismatchError(f"SHARDKEEP_POSE_AS must be gpu or tpu, not {value!r}")
    return value


# For tests and benchmarks: the platform whose code path CPU devices take.
POSE = _pose()


def platform_of(device: Any) -> str:
    platform: str = device.platform
    return POSE if POSE and platform == "cpu" else platform


def is_host(device: Any) -> bool:
    """Whether the device's memory is this process's own."""
    return platform_of(device) == "cpu" and not _is_remote(device.client)


def is_in_host_memory(sharding: Any) -> bool:
    """Whether arrays with this sharding are offloaded from their devices."""
    return _jax_versions.memory_kind(sharding) in ("pinned_host", "unpinned_host")


def are_remote(devices: Iterable[Any]) -> bool:
    """Whether JAX calls some of them local although they are on other hosts."""
    return any(map(_is_remote, {device.client for device in devices}))


def warn_if_remote(devices: Iterable[Any]) -> None:
    if are_remote(devices):
        warn(
            "these devices look local but are on other hosts, as under Pathways. Every byte of"
            " their arrays will pass through this one host's network link and memory. For a large"
            " state, run one JAX process on each host, or use the checkpointing of Pathways itself."
        )


def _is_remote(client: Any) -> bool:
    runtime = getattr(client, "runtime_type", "")
    return "pathways" in runtime or runtime.startswith("proxy") or hasattr(client, "pathways")
