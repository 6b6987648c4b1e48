"""The shardings that Orbax notes beside a tree, which need not fit this job's devices."""

import abc
import base64
import dataclasses
import functools
import json
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from shardkeep import _engine, _jax_versions
from shardkeep._errors import CorruptError, MismatchError
from shardkeep.orbax import _paths

_ADVICE = "Restore with a target, or with restore arguments, that give each array a sharding."


class ShardingMetadata(abc.ABC):
    """How an array was sharded when it was saved."""

    @abc.abstractmethod
    def to_jax_sharding(self) -> jax.sharding.Sharding:
        """The same sharding in this job. Raises `ValueError` if the job lacks its devices."""


@dataclasses.dataclass(eq=False)
class NamedShardingMetadata(ShardingMetadata):
    """A `NamedSharding`.

    Attributes:
        shape: The size of each axis of the mesh.
        axis_names: Their names.
        partition_spec: The entries of the `PartitionSpec`.
        axis_types: Each axis's type, if it was noted.
        device_mesh: The devices' ids as nested lists, if they were noted.
    """

    shape: NDArray[Any]
    axis_names: list[str]
    partition_spec: tuple[Any, ...]
    axis_types: tuple[Any, ...] | None = None
    device_mesh: list[Any] | None = None

    def __eq__(self, other: object) -> bool:
        def fields(sharding: "NamedShardingMetadata") -> dict[str, Any]:
            return vars(sharding) | {"shape": list(sharding.shape)}

        return isinstance(other, NamedShardingMetadata) and fields(self) == fields(other)

    def to_jax_sharding(self) -> jax.NamedSharding:
        present = {device.id: device for device in jax.devices()}
        ids = list(present) if self.device_mesh is None else np.ravel(self.device_mesh).tolist()
        if len(ids) != np.prod(self.shape) or not present.keys() >= set(ids):
            raise MismatchError(
                f"the array was saved on a mesh of {np.prod(self.shape)} devices, and this job's"
                f" {len(present)} do not include them. {_ADVICE}"
            )
        devices = np.array([present[number] for number in ids]).reshape(self.shape)
        mesh = jax.sharding.Mesh(devices, tuple(self.axis_names), axis_types=self.axis_types)
        return jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*self.partition_spec))


@dataclasses.dataclass
class SingleDeviceShardingMetadata(ShardingMetadata):
    """A `SingleDeviceSharding`, on the device that prints as `device_str`."""

    device_str: str

    def to_jax_sharding(self) -> jax.sharding.Sharding:
        for device in jax.local_devices():
            if _device_name(str(device)) == _device_name(self.device_str):
                sharding: jax.sharding.Sharding = _jax_versions.single_device_sharding(device)
                return sharding
        raise MismatchError(
            f"the array was saved on {_engine.printable(self.device_str)}, which this process does"
            f" not have. {_ADVICE}"
        )


def _device_name(text: str) -> str:
    """JAX has had two names for its CPU devices."""
    return text.replace("TFRT_CPU_", "cpu:")


class SavedShardings:
    """The file `_sharding` of one tree. Many arrays share a sharding, which is parsed once."""

    def __init__(self, folder: _paths.Path | None) -> None:
        """`folder` is None for a format that has no such file."""
        self._file = folder and folder / "_sharding"
        self._parsed = functools.cache(self._parse)
        self._on_devices: dict[int, Any] = {}

    @functools.cached_property
    def _texts(self) -> dict[str, str]:
        texts = (self._file and _paths.read_json(self._file)) or {}
        if not isinstance(texts, dict) or not all(isinstance(x, str) for x in texts.values()):
            raise self._damaged()
        return texts

    def metadata(self, name: str) -> ShardingMetadata | None:
        """That of the array that is stored under `name`. A NumPy array has none."""
        encoded = base64.urlsafe_b64encode(name.encode()).decode()
        text = self._texts.get(encoded) or self._texts.get(name)
        return self._parsed(text) if text else None

    def on_devices(self, name: str) -> Any:
        """As `metadata`, but as a sharding of JAX's."""
        if (saved := self.metadata(name)) is None:
            return None
        if id(saved) not in self._on_devices:
            self._on_devices[id(saved)] = saved.to_jax_sharding()
        return self._on_devices[id(saved)]

    def _parse(self, text: str) -> ShardingMetadata | None:
        try:
            fields = json.loads(text)
            if fields["sharding_type"] == "SingleDeviceSharding":
                return SingleDeviceShardingMetadata(str(fields["device_str"]))
            return _named(fields) if fields["sharding_type"] == "NamedSharding" else None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._damaged() from None

    def _damaged(self) -> CorruptError:
        return CorruptError(f"{_engine.printable(str(self._file))} is damaged. {_ADVICE}")


def _named(fields: dict[str, Any]) -> NamedShardingMetadata:
    def ids(level: Any) -> Any:
        return [ids(part) for part in level] if isinstance(level, list) else int(level["id"])

    types = {str(kind): kind for kind in jax.sharding.AxisType}
    devices = fields.get("device_mesh")
    return NamedShardingMetadata(
        shape=np.array(fields["shape"], int),
        axis_names=list(fields["axis_names"]),
        partition_spec=tuple(fields["partition_spec"]),
        axis_types=tuple(types[name] for name in fields.get("axis_types") or ()) or None,
        device_mesh=ids(devices["mesh"]) if devices else None,
    )
