"""A sharding as Orbax's `_sharding` file spells it."""

import functools
import json
from typing import Any

import jax
import numpy as np


@functools.lru_cache(maxsize=256)
def format_sharding(sharding: Any) -> str | None:
    """Returns the JSON, or None for a kind of sharding that the file cannot hold."""
    # JAX is retiring the name of this class, and older versions have no other test for it.
    if type(sharding).__name__ == "SingleDeviceSharding":
        (device,) = sharding.device_set
        return json.dumps({"sharding_type": "SingleDeviceSharding", "device_str": str(device)})
    if not isinstance(sharding, jax.NamedSharding):
        return None
    mesh = sharding.mesh
    devices = np.array([{"id": device.id} for device in mesh.devices.flat], object)
    fields = {
        "sharding_type": "NamedSharding",
        "shape": list(mesh.shape.values()),
        "axis_names": list(mesh.axis_names),
        "axis_types": [f"AxisType.{kind.name}" for kind in mesh.axis_types],
        "partition_spec": list(sharding.spec),
        "device_mesh": {"mesh": devices.reshape(mesh.devices.shape).tolist()},
    }
    return json.dumps(fields)
