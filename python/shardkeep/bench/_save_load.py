"""The built-in benchmarks `save_load` and `reshard`."""

import dataclasses
import math
from typing import Any, Literal

import jax
from jax.sharding import Mesh

from shardkeep import multihost
from shardkeep._errors import MismatchError
from shardkeep.bench import _bare_copy, _checkpoint, _contenders, _fields, _folder, _storage_limit
from shardkeep.bench._checkpoint import Axes
from shardkeep.bench._definition import Context, Options, benchmark
from shardkeep.bench._metrics import Metrics
from shardkeep.bench._trial import Trial
from shardkeep.sharding import MeshConfig, create_mesh


@dataclasses.dataclass(frozen=True)
class SaveLoadOptions(Options):
    contender: Literal[_contenders.Name, "storage", "copy"] = "shardkeep"
    cold: bool = True
    warm: bool = True
    reshard: bool = True
    cross_load: bool = False


@benchmark(SaveLoadOptions)
def save_load(context: Context[SaveLoadOptions], metrics: Metrics) -> None:
    options = context.options
    path = context.path / "checkpoint"
    if options.contender == "storage":
        _storage_limit.measure(context.path, _checkpoint.nbytes(context.pytree), metrics)
        return
    if options.contender == "copy":
        # A copy has no layout, so a reshard has the same limit as any warm load.
        figures = ["warm load", "reshard"] if options.reshard else ["warm load"]
        nbytes = _checkpoint.nbytes(context.pytree)
        _bare_copy.measure(context.path, nbytes, figures if options.warm else [], metrics)
        return
    trial = Trial(options.contender, context.pytree, metrics)
    trial.save("save", path, itemise=True)
    # A bucket has no page cache, so every load from it is cold.
    wanted = {"cold load": options.cold, "warm load": options.warm and _folder.is_local(path)}
    loads = {figure: figure == "warm load" for figure in wanted if wanted[figure]}
    for figure, cached in loads.items():
        trial.load(figure, path, cached=cached)
    if options.reshard:
        trial.load("reshard", path, cached=options.warm, like=_onto(trial.like, context.mesh, None))
    if multihost.process_index() == 0:
        metrics.record("size", _folder.size(path), "bytes")
    if options.cross_load and not options.contender.startswith("shardkeep"):
        reader = trial.contender.load_by_shardkeep
        for figure, cached in loads.items():
            trial.load(f"{figure} by Shardkeep", path, cached=cached, by=reader)


@dataclasses.dataclass(frozen=True)
class Target:
    mesh: MeshConfig | None = None
    sharding: Axes | None = None


@dataclasses.dataclass(frozen=True)
class ReshardOptions(Options):
    contender: _contenders.Name = "shardkeep"
    onto: Target = dataclasses.field(default_factory=Target)
    warm: bool = False


@benchmark(ReshardOptions)
def reshard(context: Context[ReshardOptions], metrics: Metrics) -> None:
    options = context.options
    path = context.path / "checkpoint"
    mesh = context.mesh if options.onto.mesh is None else create_mesh(options.onto.mesh)
    trial = Trial(options.contender, context.pytree, metrics)
    like = _onto(trial.like, mesh, options.onto.sharding)
    trial.save("save", path)
    trial.load("load", path, cached=options.warm)
    trial.load("reshard", path, cached=options.warm, like=like)


def _onto(like: Any, mesh: Mesh, axes: Axes | None) -> Any:
    """`like` cut by `axes`, or else along its last axis. What does not divide stays whole."""
    groups = [[axis] if isinstance(axis, str) else axis or [] for axis in axes or ()]
    for name in {name for group in groups for name in group} - set(mesh.axis_names):
        raise MismatchError(f"onto.sharding: {_fields.unknown('mesh axis', name, mesh.axis_names)}")

    def place(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        wanted = [[]] * (leaf.ndim - 1) + [list(mesh.axis_names)] if axes is None else groups
        spec: Axes = [
            group if group and size % math.prod(mesh.shape[name] for name in group) == 0 else None
            for size, group in zip(leaf.shape, wanted, strict=False)
        ]
        sharding = jax.NamedSharding(mesh, _checkpoint.partition_spec(spec))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(place, like)
