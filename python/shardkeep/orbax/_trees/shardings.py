"""The shardings that Orbax notes beside a tree, which need not fit this job's devices."""

import abc
import base64
import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import NDArray

from shardkeep import _engine, _jax_versions
from shardkeep._errors import CorruptError, MismatchError
from shardkeep.orbax import _paths

_ADVICE = "Restore with a target, or with restore arguments, that give each array a sharding."


@dataclasses.dataclass
class DeviceMetadata:
    """One device of a saved mesh."""

    id: int


@dataclasses.dataclass
class DeviceMetadataMesh:
    """The devices of a saved mesh, as nested lists of `DeviceMetadata`."""

    mesh: Sequence[Any]

    @classmethod
    def from_jax_mesh(cls, mesh: jax.sharding.Mesh) -> Self:
        """Describes the devices of `mesh`."""
        return cls(jax.tree.map(lambda device: DeviceMetadata(device.id), mesh.devices.tolist()))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """The reverse of `dataclasses.asdict`."""

        def parse(level: Any) -> Any:
            if isinstance(level, list):
                return [parse(part) for part in level]
            return DeviceMetadata(int(level["id"]))

        return cls(parse(data["mesh"]))

    def to_jax_device_mesh(self) -> Any:
        """This job's devices, in the same lists. Raises `ValueError` if it lacks one."""
        present = {device.id: device for device in jax.devices()}
        saved = jax.tree.leaves(self.mesh)
        if not all(device.id in present for device in saved):
            raise _other_devices(len(saved))
        return jax.tree.map(lambda device: present[device.id], self.mesh)


def _other_devices(count: int) -> MismatchError:
    return MismatchError(
        f"the array was saved on a mesh of {count} devices, and this job's"
        f" {jax.device_count()} do not include them. {_ADVICE}"
    )


class ShardingMetadata(abc.ABC):
    """How an array was sharded when it was saved."""

    @classmethod
    @abc.abstractmethod
    def from_jax_sharding(cls, jax_sharding: Any) -> Self:
        """Describes a sharding of this class's kind."""

    @classmethod
    @abc.abstractmethod
    def from_deserialized_dict(cls, deserialized_dict: dict[str, Any]) -> Self:
        """Takes the parsed JSON of `to_serialized_string`."""

    @abc.abstractmethod
    def to_serialized_string(self) -> str:
        """The JSON that the file `_sharding` has for it."""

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
        device_mesh: The devices, if they were noted.
    """

    shape: NDArray[Any]
    axis_names: list[str]
    partition_spec: tuple[Any, ...]
    axis_types: tuple[Any, ...] | None = None
    device_mesh: DeviceMetadataMesh | None = None

    def __eq__(self, other: object) -> bool:
        def fields(sharding: "NamedShardingMetadata") -> dict[str, Any]:
            return vars(sharding) | {"shape": list(sharding.shape)}

        return isinstance(other, NamedShardingMetadata) and fields(self) == fields(other)

    @classmethod
    def from_jax_sharding(cls, jax_sharding: Any) -> Self:
        mesh = jax_sharding.mesh
        return cls(
            shape=np.array(list(mesh.shape.values()), int),
            axis_names=list(mesh.axis_names),
            partition_spec=tuple(jax_sharding.spec),
            axis_types=tuple(mesh.axis_types),
            device_mesh=DeviceMetadataMesh.from_jax_mesh(mesh),
        )

    @classmethod
    def from_deserialized_dict(cls, deserialized_dict: dict[str, Any]) -> Self:
        fields = deserialized_dict
        _require(fields, "shape", "axis_names", "partition_spec")
        types = {str(kind): kind for kind in jax.sharding.AxisType}
        devices = fields.get("device_mesh")
        return cls(
            shape=np.array(fields["shape"], int),
            axis_names=list(fields["axis_names"]),
            partition_spec=tuple(fields["partition_spec"]),
            axis_types=tuple(types[name] for name in fields.get("axis_types") or ()) or None,
            device_mesh=DeviceMetadataMesh.from_dict(devices) if devices else None,
        )

    def to_serialized_string(self) -> str:
        fields = {
            "sharding_type": "NamedSharding",
            "shape": self.shape.tolist(),
            "axis_names": self.axis_names,
            "axis_types": self.axis_types and [f"AxisType.{kind.name}" for kind in self.axis_types],
            "partition_spec": self.partition_spec,
            "device_mesh": self.device_mesh and dataclasses.asdict(self.device_mesh),
        }
        return json.dumps({name: value for name, value in fields.items() if value is not None})

    def to_jax_sharding(self) -> jax.NamedSharding:
        found = self.device_mesh.to_jax_device_mesh() if self.device_mesh else jax.devices()
        if np.size(found) != np.prod(self.shape):
            raise _other_devices(int(np.prod(self.shape)))
        devices = np.array(found).reshape(self.shape)
        mesh = jax.sharding.Mesh(devices, tuple(self.axis_names), axis_types=self.axis_types)
        return jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*self.partition_spec))


@dataclasses.dataclass(eq=False)
class SingleDeviceShardingMetadata(ShardingMetadata):
    """A `SingleDeviceSharding`, on the device that prints as `device_str`."""

    device_str: str

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SingleDeviceShardingMetadata):
            return False
        return _device_name(self.device_str) == _device_name(other.device_str)

    @classmethod
    def from_jax_sharding(cls, jax_sharding: Any) -> Self:
        (device,) = jax_sharding.device_set
        return cls(str(device))

    @classmethod
    def from_deserialized_dict(cls, deserialized_dict: dict[str, Any]) -> Self:
        _require(deserialized_dict, "device_str")
        return cls(str(deserialized_dict["device_str"]))

    def to_serialized_string(self) -> str:
        return json.dumps({"sharding_type": "SingleDeviceSharding", "device_str": self.device_str})

    def to_jax_sharding(self) -> jax.sharding.Sharding:
        for device in jax.local_devices():
            if _device_name(str(device)) == _device_name(self.device_str):
                sharding: jax.sharding.Sharding = _jax_versions.single_device_sharding(device)
                return sharding
        raise MismatchError(
            f"the array was saved on {_engine.printable(self.device_str)}, which this process does"
            f" not have. {_ADVICE}"
        )


# By the name of JAX's class, which the file has too. JAX is retiring one of these names, and older
# versions have no other test for that class.
_CLASSES: dict[str, type[ShardingMetadata]] = {
    "NamedSharding": NamedShardingMetadata,
    "SingleDeviceSharding": SingleDeviceShardingMetadata,
}


def from_jax_sharding(sharding: Any) -> ShardingMetadata | None:
    """None for a kind of sharding that the file cannot hold."""
    kind = _CLASSES.get(type(sharding).__name__)
    return kind.from_jax_sharding(sharding) if kind else None


def _require(fields: dict[str, Any], *names: str) -> None:
    if absent := [name for name in names if fields.get(name) is None]:
        raise MismatchError(f"the description of a sharding lacks {', '.join(absent)}")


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
            kind = _CLASSES.get(fields["sharding_type"])
            return kind.from_deserialized_dict(fields) if kind else None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._damaged() from None

    def _damaged(self) -> CorruptError:
        return CorruptError(f"{_engine.printable(str(self._file))} is damaged. {_ADVICE}")
