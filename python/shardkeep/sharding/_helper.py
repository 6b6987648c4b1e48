"""`MeshShardingHelper`: a mesh, and the ways to put trees and functions on it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardkeep._devices.placement import place
from shardkeep._errors import MismatchError
from shardkeep._load.rules import ShardingRule, is_rule
from shardkeep.sharding import _context, _mesh
from shardkeep.sharding._context import MeshShardingContext
from shardkeep.sharding._sjit import SJITCompiledFunction


class MeshShardingHelper:
    """A mesh of all devices, on which rules can stand wherever JAX wants shardings.

    Args:
        axis_dims: The mesh's shape. One size may be -1, for all that remains.
        axis_names: The names of its axes.
        mesh_axis_splitting: Whether a mesh axis may take only part of an axis of a TPU torus.

    Raises:
        MismatchError: The shape does not fit the names, or the number of devices.

    Example:
        ```python
        helper = MeshShardingHelper([-1, 4], ["data", "fsdp"])
        rule = FSDPShardingRule("fsdp", 4)
        params = helper.sjit(init_params, out_shardings=rule)(jax.random.key(0))
        ```
    """

    get_global_mesh_helper = staticmethod(_context.get_global_mesh_helper)
    get_global_mesh = staticmethod(_context.get_global_mesh)
    get_global_annotation_shardings = staticmethod(_context.get_global_annotation_shardings)
    with_sharding_constraint = staticmethod(_context.with_sharding_constraint)
    with_sharding_annotation = staticmethod(_context.with_sharding_annotation)

    def __init__(
        self, axis_dims: Sequence[int], axis_names: Sequence[str], mesh_axis_splitting: bool = False
    ) -> None:
        self.axis_dims = tuple(axis_dims)
        self.axis_names = _mesh.axis_names(axis_names)
        shape = _mesh.fit_shape(
            "axis_dims", self.axis_names, self.axis_dims, jax.device_count(), "devices"
        )
        sizes = dict(zip(self.axis_names, shape, strict=True))
        self._mesh = _mesh.create_mesh(
            _mesh.MeshConfig(self.axis_names, sizes, allow_split_physical_axes=mesh_axis_splitting)
        )

    @classmethod
    def from_mesh(cls, mesh: Mesh) -> "MeshShardingHelper":
        """A helper for a mesh that exists, such as a hybrid one from `create_mesh`.

        Args:
            mesh: The mesh, which need not have all devices.

        Returns:
            The helper.
        """
        helper = cls.__new__(cls)
        helper.axis_dims = mesh.axis_sizes
        helper.axis_names = mesh.axis_names
        helper._mesh = mesh
        return helper

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    def get_context(
        self, annotation_shardings: Mapping[str, Any] | None = None
    ) -> MeshShardingContext:
        """A context manager that makes this helper current in one thread.

        Args:
            annotation_shardings: Rules or specs by name, for `with_sharding_annotation`.

        Returns:
            The context, which may be entered many times and by several threads.
        """
        return MeshShardingContext(self, annotation_shardings)

    def match_sharding_rule(self, sharding_rules: Any, pytree: Any) -> Any:
        """A `NamedSharding` for each leaf of `pytree`.

        Args:
            sharding_rules: A rule, a spec, None to replicate, or a prefix of `pytree` with those
                for leaves. Each rule sees only its own subtree.
            pytree: Arrays, which may be abstract.

        Returns:
            A tree of the same form as `pytree`.

        Raises:
            MismatchError: A strict rule has no spec for a leaf, or a rule is of another kind.
        """

        def match(rule: Any, subtree: Any) -> Any:
            if isinstance(rule, ShardingRule):
                return jax.tree.map(spread, rule.apply(subtree), subtree, is_leaf=is_rule)
            return spread(rule, subtree)

        def spread(spec: Any, subtree: Any) -> Any:
            if isinstance(spec, PartitionSpec | None):
                spec = NamedSharding(self._mesh, PartitionSpec() if spec is None else spec)
            elif not isinstance(spec, jax.sharding.Sharding):
                raise MismatchError(f"{spec!r} is not a rule, a PartitionSpec or a Sharding")
            return jax.tree.map(lambda _: spec, subtree)

        return jax.tree.map(match, sharding_rules, pytree, is_leaf=is_rule)

    def sjit(
        self,
        fun: Callable[..., Any],
        in_shardings: Any = None,
        out_shardings: Any = None,
        static_argnums: int | Iterable[int] | None = None,
        args_sharding_constraint: Any = None,
        annotation_shardings: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> SJITCompiledFunction:
        """`jax.jit`, with whatever `match_sharding_rule` takes for shardings.

        Rules are matched anew for each new set of shapes, dtypes and static arguments.

        Args:
            fun: The function. It is traced in this helper's context.
            in_shardings: For the tuple of arguments that are not static. None leaves them to JAX.
            out_shardings: For the result. None leaves it to JAX.
            static_argnums: As for `jax.jit`.
            args_sharding_constraint: For the same tuple, as the function's first step.
            annotation_shardings: By name, for `with_sharding_annotation`.
            kwargs: For `jax.jit`, such as `donate_argnums`.

        Returns:
            The compiled function. A call raises the errors of `match_sharding_rule`.
        """
        options: dict[str, Any] = kwargs | {"static_argnums": static_argnums}
        for name, single in [("static_argnums", int), ("static_argnames", str)]:
            if (value := options.get(name)) is not None:
                options[name] = (value,) if isinstance(value, single) else tuple(value)
        rules = in_shardings, out_shardings, args_sharding_constraint
        return SJITCompiledFunction(fun, self.get_context(annotation_shardings), rules, options)

    def make_shard_and_gather_fns(self, pytree: Any, sharding_rule: Any) -> tuple[Any, Any]:
        """Two trees of functions: to put each leaf on the mesh, and to fetch it whole as NumPy.

        With many processes, all must call each function, and shard equal values.

        Args:
            pytree: Arrays, which may be abstract.
            sharding_rule: As for `match_sharding_rule`, whose errors this raises.

        Returns:
            The functions that shard and those that gather, each in the form of `pytree`.
        """
        shardings = self.match_sharding_rule(sharding_rule, pytree)
        return (
            jax.tree.map(lambda sharding: functools.partial(_shard, sharding), shardings),
            jax.tree.map(lambda _: self._gather, shardings),
        )

    @staticmethod
    def apply_shard_and_gather_fns(fns: Any, pytree: Any) -> Any:
        """Calls each function of `fns` on its leaf of `pytree`.

        Args:
            fns: One of the trees from `make_shard_and_gather_fns`.
            pytree: Arrays, in a tree of the same form.

        Returns:
            The tree of the functions' results.
        """
        return jax.tree.map(lambda function, leaf: function(leaf), fns, pytree)

    def _gather(self, leaf: Any) -> Any:
        if not getattr(leaf, "is_fully_addressable", True):
            leaf = jax.device_put(leaf, NamedSharding(self._mesh, PartitionSpec()))
        return jax.device_get(leaf)

    def local_data_to_global_array(
        self, pytree: Any, batch_axis: int = 0, mesh_axis_subset: str | Sequence[str] | None = None
    ) -> Any:
        """Joins each process's batch into global arrays. Every process must call this.

        Args:
            pytree: This process's arrays. Their shapes are the same in all processes.
            batch_axis: The axis along which they are joined and sharded.
            mesh_axis_subset: The mesh axes to shard it over. The default is all.

        Returns:
            The same tree, of arrays on the mesh.

        Raises:
            MismatchError: An array or the mesh has no such axis.
        """
        axes = self.axis_names if mesh_axis_subset is None else mesh_axis_subset
        axes = (axes,) if isinstance(axes, str) else tuple(axes)
        if unknown := [axis for axis in axes if axis not in self.axis_names]:
            raise MismatchError(f"the mesh has the axes {list(self.axis_names)}, and not {unknown}")
        rows = place(NamedSharding(self._mesh, PartitionSpec(axes)), (self._mesh.size,))[0]
        processes = len({rank for holders in rows.holders for rank in holders})
        # Where processes share rows, each first puts its own on its own devices.
        is_direct = processes == 1 or (
            axes == self.axis_names[: len(axes)] and all(len(h) == 1 for h in rows.holders)
        )

        def join(local: Any) -> Any:
            shape = list(np.shape(local))
            if not -len(shape) <= batch_axis < len(shape):
                raise MismatchError(f"an array of shape {tuple(shape)} has no axis {batch_axis}")
            before = [None] * (batch_axis % len(shape))
            target = NamedSharding(self._mesh, PartitionSpec(*before, axes))
            if processes == 1:
                return _shard(target, local)
            first = NamedSharding(self._mesh, PartitionSpec(*before, self.axis_names))
            shape[batch_axis] *= processes
            joined = jax.make_array_from_process_local_data(
                target if is_direct else first,
                local if isinstance(local, jax.Array) else np.array(local),
                tuple(shape),
            )
            return jax.device_put(joined, target)

        return jax.tree.map(join, pytree)


def _shard(sharding: jax.sharding.Sharding, leaf: Any) -> Any:
    """A copy of `leaf`, so that the caller may change or donate either one."""
    if isinstance(leaf, np.ndarray):
        return jax.make_array_from_callback(leaf.shape, sharding, lambda at: np.array(leaf[at]))
    return jax.device_put(leaf, sharding, may_alias=False)
