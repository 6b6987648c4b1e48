"""Where a loaded JAX array goes: by the `sharding` argument if there is one, or else by `like`."""

from typing import Any, NamedTuple

from shardkeep import _dtypes, _jax_private, _trees
from shardkeep._errors import MismatchError


class Destination(NamedTuple):
    # None leaves the array uncommitted, on the default device.
    sharding: Any = None
    layout: Any = None

    def for_rank(self, rank: int) -> "Destination":
        """Scalars, which no spec can cut, are replicated."""
        if rank == 0 and getattr(self.sharding, "spec", None):
            return Destination(self.sharding.update(spec=()))
        return self


def chosen(argument: Any, mesh: Any) -> Destination | None:
    """What the `sharding` argument stands for."""
    if argument is None:
        return None
    import jax

    sharding = _with_devices(getattr(argument, "sharding", argument), mesh)
    if not isinstance(sharding, jax.sharding.Sharding):
        raise MismatchError(f"sharding must be a Sharding or a PartitionSpec, not {sharding!r}")
    return Destination(sharding, getattr(argument, "layout", None))


def like(leaf: Any, mesh: Any) -> Destination:
    import jax

    sharding = getattr(leaf, "sharding", None)
    if sharding is None:
        # As JAX does with a new array: replicated on the current mesh, if there is one.
        has_mesh = _current(mesh) is not None
        return Destination(_with_devices(jax.P(), mesh) if has_mesh else None)
    is_concrete = _trees.is_jax_array(leaf)
    if is_concrete and not leaf.committed and sharding.num_devices == 1:
        return Destination()
    layout = None
    if _dtypes.is_storable(leaf.dtype) and not (is_concrete and leaf.is_deleted()):
        layout = getattr(getattr(leaf, "format", None), "layout", None)
    is_definite = hasattr(layout, "major_to_minor")
    return Destination(_with_devices(sharding, mesh), layout if is_definite else None)


def spans_processes(holder: Any, mesh: Any) -> bool:
    """Whether a leaf of `like`, or the `sharding` argument, puts an array in several processes."""
    import jax

    sharding = getattr(holder, "sharding", holder)
    if _lacks_devices(sharding):
        return bool(getattr(_current(mesh), "is_multi_process", False))
    if isinstance(sharding, jax.NamedSharding):
        return bool(sharding.mesh.is_multi_process)
    devices: Any = sharding.device_set if isinstance(sharding, jax.sharding.Sharding) else ()
    return len({device.process_index for device in devices}) > 1


def _current(mesh: Any) -> Any:
    return _jax_private.concrete_mesh() if mesh is None else mesh


def _lacks_devices(sharding: Any) -> bool:
    import jax

    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    return is_abstract or isinstance(sharding, jax.P)


def _with_devices(sharding: Any, mesh: Any) -> Any:
    """Puts a `PartitionSpec`, or a sharding on an abstract mesh, on `mesh` or the current one."""
    import jax

    if not _lacks_devices(sharding):
        return sharding
    spec, mesh = getattr(sharding, "spec", sharding), _current(mesh)
    if not isinstance(mesh, jax.sharding.Mesh):
        raise MismatchError(f"{spec} names no devices: pass a `mesh` that has them")
    try:
        return jax.NamedSharding(mesh, spec, memory_kind=getattr(sharding, "memory_kind", None))
    except ValueError as error:
        raise MismatchError(f"{spec} does not fit the mesh: {error}") from None
