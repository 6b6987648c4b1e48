"""Where a loaded JAX array goes: by the `sharding` argument if there is one, or else by `like`."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from shardkeep import _jax_private, _jax_versions
from shardkeep._devices import partition_specs
from shardkeep._errors import MismatchError
from shardkeep._load.rules import assign
from shardkeep._tree import dtypes, pytrees
from shardkeep._tree.pytrees import KeyPath


class ArrayFormat(NamedTuple):
    """As JAX's `Format`, but either part may be left open."""

    # None leaves the array uncommitted, on the default device.
    sharding: Any = None
    layout: Any = None

    def for_rank(self, rank: int) -> "ArrayFormat":
        """Scalars, which no spec can cut, are replicated."""
        if rank == 0 and getattr(self.sharding, "spec", None):
            return ArrayFormat(partition_specs.with_spec(self.sharding, ()))
        return self


class NoRule(Exception):
    """The rules have no answer for a leaf."""


Chooser: TypeAlias = Callable[[KeyPath], ArrayFormat | None]


def chosen(argument: Any, mesh: Any, tree: Callable[[], Any]) -> Chooser:
    """Where the `sharding` argument sends each array of `tree()`, if anywhere."""
    if argument is None:
        return lambda _: None
    if _is_one_sharding(argument):
        everything = given(argument, mesh)
        return lambda _: everything
    specs = {found.path: found.choice.spec for found in assign(argument, tree())}
    array_format = functools.cache(lambda spec: given(spec, mesh))

    def choose(path: KeyPath) -> ArrayFormat | None:
        if path not in specs:
            return None
        if (spec := specs[path]) is None:
            raise NoRule
        try:
            return array_format(spec) if isinstance(spec, Hashable) else given(spec, mesh)
        except MismatchError as error:
            raise MismatchError(f"{pytrees.name(path)}: {error}") from None

    return choose


def _is_one_sharding(argument: Any) -> bool:
    jax = _jax_versions.supported_jax()
    return isinstance(
        getattr(argument, "sharding", argument), jax.sharding.PartitionSpec | jax.sharding.Sharding
    )


def given(argument: Any, mesh: Any) -> ArrayFormat:
    sharding = _with_devices(getattr(argument, "sharding", argument), mesh)
    return ArrayFormat(sharding, _jax_versions.layout_in(argument))


def like(leaf: Any, mesh: Any) -> ArrayFormat:
    jax = _jax_versions.supported_jax()
    sharding = getattr(leaf, "sharding", None)
    if sharding is None:
        # As JAX does with a new array: replicated on the current mesh, if there is one.
        has_mesh = _current(mesh) is not None
        return ArrayFormat(_with_devices(jax.sharding.PartitionSpec(), mesh) if has_mesh else None)
    is_concrete = pytrees.is_jax_array(leaf)
    if is_concrete and not leaf.committed and sharding.num_devices == 1:
        return ArrayFormat()
    layout = None
    if dtypes.is_storable(leaf.dtype) and not (is_concrete and leaf.is_deleted()):
        layout = _jax_versions.layout_of(leaf)
    is_definite = hasattr(layout, "major_to_minor")
    return ArrayFormat(_with_devices(sharding, mesh), layout if is_definite else None)


def chosen_spans_processes(argument: Any, mesh: Any) -> bool:
    """Whether the `sharding` argument can put an array in several processes."""
    if argument is None:
        return False
    import jax

    parts = jax.tree.leaves(argument, is_leaf=lambda part: part is None)
    return any(
        spans_processes(p if _is_one_sharding(p) else jax.sharding.PartitionSpec(), mesh)
        for p in parts
    )


def spans_processes(holder: Any, mesh: Any) -> bool:
    """Whether a leaf of `like`, a sharding or a spec puts an array in several processes."""
    jax = _jax_versions.supported_jax()
    sharding = getattr(holder, "sharding", holder)
    if _lacks_devices(sharding):
        return bool(getattr(_current(mesh), "is_multi_process", False))
    if isinstance(sharding, jax.NamedSharding):
        return bool(sharding.mesh.is_multi_process)
    devices: Any = sharding.device_set if isinstance(sharding, jax.sharding.Sharding) else ()
    return len({device.process_index for device in devices}) > 1


def _current(mesh: Any) -> Any:
    """A `MeshShardingHelper` stands for its mesh."""
    return _jax_private.concrete_mesh() if mesh is None else getattr(mesh, "mesh", mesh)


def _lacks_devices(sharding: Any) -> bool:
    import jax

    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    return is_abstract or isinstance(sharding, jax.sharding.PartitionSpec)


def _with_devices(sharding: Any, mesh: Any) -> Any:
    """Puts a `PartitionSpec`, or a sharding on an abstract mesh, on `mesh` or the current one."""
    import jax

    if not _lacks_devices(sharding):
        return sharding
    spec = getattr(sharding, "spec", sharding)
    mesh = _current(mesh)
    if not isinstance(mesh, jax.sharding.Mesh):
        raise MismatchError(f"{spec} names no devices: pass a `mesh` that has them")
    try:
        return jax.NamedSharding(mesh, spec, memory_kind=getattr(sharding, "memory_kind", None))
    except Exception as error:  # JAX's error for an axis that is used twice has no public base.
        raise MismatchError(f"{spec} does not fit the mesh: {error}") from None
