"""Meshes from a description of the parallelism within slices and between them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from shardkeep import _arguments
from shardkeep._errors import MismatchError


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """The form of a device mesh. An axis's size is the product of its two kinds of parallelism.

    Attributes:
        mesh_axes: The axes' names, from the least traffic to the most.
        ici_parallelism: Each axis's size within a slice. The default is 1, and one size may be -1,
            for all that remains.
        dcn_parallelism: Each axis's size across slices, in the same form. None gives an ordinary
            mesh, and not a hybrid one.
        allow_split_physical_axes: Whether a mesh axis may take only part of an axis of a TPU torus.
        process_is_granule: Whether the slow network joins processes, and not slices.
    """

    mesh_axes: Sequence[str]
    ici_parallelism: Mapping[str, int] = dataclasses.field(default_factory=dict)
    dcn_parallelism: Mapping[str, int] | None = None
    allow_split_physical_axes: bool = False
    process_is_granule: bool = False


def create_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> jax.sharding.Mesh:
    """The mesh that `config` describes, on `devices` or on all devices of the job.

    CPUs have no slices. For a hybrid mesh, equal runs of them stand in for as many as it asks for.

    Args:
        config: The mesh's axes and their sizes.
        devices: The devices to arrange.

    Returns:
        A mesh whose axes are all `Auto`.

    Raises:
        MismatchError: The sizes do not fit the axes, the devices or the slices.

    Example:
        ```python
        mesh = create_mesh(MeshConfig(["data", "fsdp"], {"fsdp": -1}, {"data": 2}))
        ```
    """
    axes = axis_names(config.mesh_axes)
    devices = jax.devices() if devices is None else list(devices)
    granules = [devices]
    outer = [1] * len(axes)
    within = ""
    if config.dcn_parallelism is not None:
        outer = _sizes("dcn_parallelism", config.dcn_parallelism, axes)
        unit = "process" if config.process_is_granule else "slice"
        granules = _granules(devices, unit, math.prod(outer))
        within = f" in each {unit}"
        counted = "processes" if config.process_is_granule else "slices"
        outer = fit_shape("dcn_parallelism", axes, outer, len(granules), counted)
    inner = _sizes("ici_parallelism", config.ici_parallelism, axes)
    inner = fit_shape("ici_parallelism", axes, inner, len(granules[0]), f"devices{within}")

    grid = np.empty([a * b for a, b in zip(outer, inner, strict=True)], object)
    for corner, granule in zip(np.ndindex(*outer), granules, strict=True):
        block = tuple(slice(i * n, (i + 1) * n) for i, n in zip(corner, inner, strict=True))
        grid[block] = mesh_utils.create_device_mesh(
            inner, granule, allow_split_physical_axes=config.allow_split_physical_axes
        )
    return jax.sharding.Mesh(grid, axes, axis_types=(jax.sharding.AxisType.Auto,) * len(axes))


def axis_names(names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str) or not names or len(set(names)) != len(names):
        raise MismatchError(f"a mesh's axes must be a list of different names, not {names!r}")
    return tuple(names)


def fit_shape(
    argument: str, axes: Sequence[str], sizes: Sequence[int], total: int, counted: str
) -> list[int]:
    """`sizes` with its -1 worked out, if their product is `total`."""
    if len(sizes) != len(axes):
        raise MismatchError(f"{argument} has {len(sizes)} sizes for the axes {list(axes)}")
    sizes = [-1 if n == -1 else _arguments.whole(f"a size in {argument}", n, 1) for n in sizes]
    if sizes.count(-1) > 1:
        raise MismatchError(f"only one size in {argument} can be -1")
    product = abs(math.prod(sizes))
    if total % product if -1 in sizes else total != product:
        spelt = ", ".join(f"{axis}={size}" for axis, size in zip(axes, sizes, strict=True))
        amount = f"a multiple of {product}" if -1 in sizes else product
        raise MismatchError(f"{argument} ({spelt}) needs {amount} {counted}, and there are {total}")
    return [total // product if size == -1 else size for size in sizes]


def _sizes(argument: str, by_axis: Mapping[str, int], axes: Sequence[str]) -> list[int]:
    if unknown := [axis for axis in by_axis if axis not in axes]:
        raise MismatchError(f"{argument} names {unknown}, and mesh_axes has only {list(axes)}")
    for axis, size in by_axis.items():
        if size != -1:
            _arguments.whole(f"{argument}[{axis!r}]", size, 1)
    return [by_axis.get(axis, 1) for axis in axes]


def _granules(devices: list[Any], unit: str, asked: int) -> list[list[Any]]:
    """The groups of devices that the slow network joins."""
    if unit == "slice" and asked > 0 and all(device.platform == "cpu" for device in devices):
        size, rest = divmod(len(devices), asked)
        if rest or not size:
            raise MismatchError(
                f"dcn_parallelism needs {asked} slices, which {len(devices)} devices cannot form"
            )
        return [devices[start : start + size] for start in range(0, len(devices), size)]
    groups: dict[int, list[Any]] = {}
    for device in devices:
        groups.setdefault(getattr(device, f"{unit}_index", 0), []).append(device)
    if len(counts := sorted({len(group) for group in groups.values()})) > 1:
        raise MismatchError(f"a hybrid mesh needs as many devices in each {unit}, not {counts}")
    return [groups[index] for index in sorted(groups)]
