"""`explain`: what a rule would do to a tree on a mesh, and what is wrong with that."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from numpy.typing import DTypeLike

from shardkeep import _arguments, _engine
from shardkeep._devices import partition_specs
from shardkeep._display import tables
from shardkeep._errors import MismatchError, abridge
from shardkeep._load import opening, sources
from shardkeep._load.options import float_dtype, view_of
from shardkeep._load.rules import Assignment, LeafRule, assign
from shardkeep._load.scales import is_wide
from shardkeep._load.stored import StoredTree
from shardkeep._load.weight_map import WeightMap
from shardkeep._tree import pytrees
from shardkeep.sharding._rules import TreePathShardingRule


@dataclasses.dataclass(frozen=True)
class LeafPlan:
    """How one array would be sharded.

    Attributes:
        name: The leaf's keys, joined by `/`.
        shape: The shape of the whole array.
        dtype: Its dtype.
        spec: Its `PartitionSpec`, or None if no rule gives one.
        rule: The pattern, or else the kind of rule, that chose the spec.
        nbytes: The size of the whole array.
        bytes_per_device: The size of its largest shard. If the spec cannot be used, the array
            counts as replicated.
        problems: What was flagged, each in a few words.
    """

    name: str
    shape: tuple[int, ...]
    dtype: Any
    spec: jax.sharding.PartitionSpec | None
    rule: str
    nbytes: int
    bytes_per_device: int
    problems: tuple[str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(tables.Report):
    """How a tree would be sharded. It prints as a table.

    Attributes:
        mesh_shape: The size of each of the mesh's axes.
        leaves: The plan for each array.
        unused_patterns: The patterns that chose no array's spec.
    """

    mesh_shape: dict[str, int]
    leaves: list[LeafPlan]
    unused_patterns: list[str]

    @property
    def nbytes(self) -> int:
        """The size of all arrays together."""
        return sum(leaf.nbytes for leaf in self.leaves)

    @property
    def bytes_per_device(self) -> int:
        """The most that one device would hold of them."""
        return sum(leaf.bytes_per_device for leaf in self.leaves)

    @property
    def problems(self) -> list[str]:
        """Everything that was flagged, fit for a terminal. It is empty for a sound plan."""
        lines = [f"{leaf.name}: {problem}" for leaf in self.leaves for problem in leaf.problems]
        return [_engine.printable(line) for line in lines + self._pattern_problems()]

    def _pattern_problems(self) -> list[str]:
        return [f"unused pattern: {pattern}" for pattern in self.unused_patterns]

    def __repr__(self) -> str:
        problems = tables.count(len(self.problems), "problem")
        return f"<Explanation: {tables.size(self.bytes_per_device)} per device, {problems}>"

    def _table(self) -> tables.Table:
        rows = []
        flags = []
        for leaf in self.leaves:
            spec = "" if leaf.spec is None else partition_specs.format_spec(leaf.spec)
            each = tables.size(leaf.bytes_per_device)
            cells = [leaf.name, str(leaf.shape), str(leaf.dtype), spec, leaf.rule, each]
            rows.append(tables.Row(cells, bool(leaf.problems)))
            flags += [tables.Row([leaf.name, problem]) for problem in leaf.problems]
        mesh = ", ".join(f"{axis}={size}" for axis, size in self.mesh_shape.items())
        devices = math.prod(self.mesh_shape.values())
        total = (
            f"{tables.size(self.bytes_per_device)} per device, of {tables.size(self.nbytes)}"
            f" in {tables.count(len(self.leaves), 'array')}"
        )
        warnings = abridge([": ".join(flag.cells) for flag in tables.fold(flags, 20)], 100)
        return tables.Table(
            f"plan for {tables.count(devices, 'device')} ({mesh})",
            ["leaf", "shape", "dtype", "spec", "chosen by", "per device"],
            tables.fold(rows),
            [total],
            [*warnings, *self._pattern_problems()],
        )


def explain(
    tree: Any,
    rule: Any,
    mesh: Any,
    *,
    at: str | None = None,
    select: str | Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    mapping: WeightMap | None = None,
    dtype: DTypeLike | None = None,
    large: int = 4 << 20,
    show: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Explanation:
    """Prints and returns how `rule` would shard `tree` on `mesh`. No array is read or moved.

    It flags leaves with no spec or with one that does not fit, large leaves that every device
    would hold whole, and patterns that chose nothing.

    Args:
        tree: A tree of arrays, which may be abstract, or the path of a checkpoint.
        rule: A rule, a spec, or a tree of those.
        mesh: A `Mesh`, an `AbstractMesh`, a `MeshShardingHelper`, or `{axis: size}`.
        at: For a checkpoint, as for `load`. So are `select`, `rename`, `mapping` and `dtype`: the
            plan is for the arrays that such a load would give.
        large: The bytes from which a replicated leaf is flagged.
        show: Whether to print.
        storage_options: As for `load`.

    Returns:
        The plan for each array, and its problems.

    Raises:
        MismatchError: `rule` or `mesh` is not one, or the checkpoint does not fit the options.
        CheckpointError: `tree` is a path, and cannot be read, as for `load`.

    Example:
        ```python
        plan = explain("run/final", FSDPShardingRule("fsdp", 256), {"fsdp": 256})
        assert not plan.problems
        ```
    """
    sizes = _axis_sizes(mesh)
    large = _arguments.whole("large", large, 0)
    view = view_of(at=at, select=select, rename=rename, mapping=mapping)
    floats = None if dtype is None else float_dtype(dtype)
    if sources.is_source(tree):
        tree = opening.read(
            sources.locate(tree, storage_options),
            lambda source: StoredTree(source.view(view, is_wide(floats))).abstract(floats),
        )
    elif view != view_of() or floats is not None:
        raise MismatchError("at, select, rename, mapping and dtype need the path of a checkpoint")
    assignments = list(assign(rule, tree))
    plans = [_plan(assignment, sizes, large) for assignment in assignments]
    explanation = Explanation(sizes, plans, list(_unused_patterns(rule, assignments)))
    if show:
        explanation._show()
    return explanation


def _axis_sizes(mesh: Any) -> dict[str, int]:
    mesh = getattr(mesh, "mesh", mesh)
    if isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh):
        return dict(mesh.shape)
    if not isinstance(mesh, Mapping):
        raise MismatchError(f"mesh must be a mesh, or a dict of its axes' sizes, not {mesh!r}")
    return {axis: _arguments.whole(f"mesh[{axis!r}]", size, 1) for axis, size in mesh.items()}


def _plan(assignment: Assignment, sizes: dict[str, int], large: int) -> LeafPlan:
    path, leaf, (spec, reason, _), _ = assignment
    shape = tuple(leaf.shape)
    nbytes = partition_specs.nbytes(shape, leaf.dtype)
    if not isinstance(spec, jax.sharding.PartitionSpec | None):
        sharding = getattr(spec, "sharding", spec)
        if not isinstance(sharding, jax.NamedSharding):
            raise MismatchError(f"{pytrees.name(path)} is given {spec!r}, which has no spec")
        spec = sharding.spec
    if spec is not None and not shape:
        spec = jax.sharding.PartitionSpec()
    cuts: tuple[int, ...] = ()
    if not (problems := _misfits(spec, sizes, shape)):
        cuts = partition_specs.cuts(spec, sizes, len(shape))
        problems = [
            f"axis {axis} of length {length} does not divide into {parts} shards"
            for axis, (length, parts) in enumerate(zip(shape, cuts, strict=True))
            if length % parts
        ]
        if nbytes >= large and math.prod(cuts) == 1 and math.prod(sizes.values()) > 1:
            problems.append(f"{tables.size(nbytes)} replicated on every device")
    each = partition_specs.nbytes(shape, leaf.dtype, cuts)
    return LeafPlan(
        pytrees.leaf_name(path), shape, leaf.dtype, spec, reason, nbytes, each, tuple(problems)
    )


def _misfits(spec: Any, sizes: dict[str, int], shape: tuple[int, ...]) -> list[str]:
    """Each reason why `spec` cannot be used for this shape on this mesh."""
    if spec is None:
        return ["no rule matches"]
    names = [name for group in partition_specs.axes(spec) for name in group]
    problems = [f"the mesh has no axis {name!r}" for name in names if name not in sizes]
    problems += [f"the spec uses {name!r} twice" for name in sizes if names.count(name) > 1]
    if len(spec) > len(shape):
        problems.append(f"the spec has {len(spec)} entries, and the array only {len(shape)}")
    return problems


def _unused_patterns(rules: Any, assignments: list[Assignment]) -> Iterator[str]:
    used = {(id(assignment.rule), assignment.choice.pattern) for assignment in assignments}
    for rule in {id(rule): rule for rule in jax.tree.leaves(rules)}.values():
        # A subclass with its own `apply` does not say which patterns it used.
        if isinstance(rule, TreePathShardingRule) and type(rule).apply is LeafRule.apply:
            for position, (pattern, _) in enumerate(rule.rules):
                if (id(rule), position) not in used:
                    yield getattr(pattern, "pattern", str(pattern))
