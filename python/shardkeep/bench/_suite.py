"""A suite, checked and expanded into the cases that it stands for."""

import collections
import dataclasses
import functools
import importlib
import importlib.util
import itertools
import json
import math
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from shardkeep import _arguments
from shardkeep._errors import MismatchError
from shardkeep.bench import _fields, _save_load, _sparse, _suite_file, _tiers, _training
from shardkeep.bench._checkpoint import Checkpoint
from shardkeep.bench._definition import Benchmark, Options
from shardkeep.bench._results import Outcome
from shardkeep.sharding import MeshConfig

_BUILT_IN = {
    "save_load": _save_load.save_load,
    "reshard": _save_load.reshard,
    "incremental": _training.incremental,
    "sparse": _sparse.sparse,
    "background": _training.background,
    "tiers": _tiers.tiers,
}


@dataclasses.dataclass(frozen=True)
class Entry:
    benchmark: str
    name: str | None = None
    options: dict[str, Any] | None = None
    repeats: int | None = None

    def __post_init__(self) -> None:
        if self.repeats is not None:
            _arguments.whole("repeats", self.repeats, 1)


@dataclasses.dataclass(frozen=True)
class Suite:
    name: str
    checkpoint: Checkpoint
    benchmarks: list[Entry]
    meshes: list[MeshConfig] = dataclasses.field(default_factory=list)
    repeats: int = 3
    folder: str | None = None
    processes: int = 1
    cpu_devices: int | None = None
    isolate: bool = False
    prime_memory: float = 0
    chart: list[str] | None = None

    def __post_init__(self) -> None:
        for name in ("repeats", "processes", "cpu_devices"):
            if getattr(self, name) is not None:
                _arguments.whole(name, getattr(self, name), 1)
        if not 0 <= self.prime_memory < math.inf:
            raise MismatchError(f"prime_memory must be 0 or more, not {self.prime_memory}")
        if not self.benchmarks:
            raise MismatchError("`benchmarks` is empty")
        if (self.cpu_devices or 0) % self.processes:
            raise MismatchError(
                f"{self.processes} processes cannot share cpu_devices: {self.cpu_devices} evenly"
            )


@dataclasses.dataclass(frozen=True)
class Case:
    """One benchmark with one combination of options on one mesh: a row of the table `title`."""

    title: str
    benchmark: Benchmark
    options: Options
    mesh: MeshConfig | None
    repeats: int
    label: str = ""

    def settings(self) -> dict[str, Any]:
        """The options as JSON has them."""
        return dict(json.loads(json.dumps(dataclasses.asdict(self.options), default=str)))

    def outcome(self, **fields: Any) -> Outcome:
        mesh = json.loads(json.dumps(self.mesh, default=dataclasses.asdict))
        return Outcome(self.title, self.label, self.settings(), mesh, **fields)


def parse(data: dict[str, Any]) -> tuple[Suite, list[Case]]:
    suite = _fields.build(Suite, data, "")
    meshes: list[MeshConfig | None] = [*suite.meshes] or [None]
    tables = collections.defaultdict(list)
    for number, entry in enumerate(suite.benchmarks):
        where = f"benchmarks[{number}]"
        repeats = entry.repeats or suite.repeats
        benchmark = _find(entry.benchmark, where)
        title = entry.name or entry.benchmark.rpartition(":")[2]
        sweep = _sweep(benchmark.options, entry.options or {}, f"{where}.options")
        for mesh, options in itertools.product(meshes, sweep):
            tables[title].append(Case(title, benchmark, options, mesh, repeats))
    labelled = [_labelled(table, show_mesh=len(meshes) > 1) for table in tables.values()]
    return suite, list(itertools.chain(*labelled))


def _sweep(kind: type[Options], given: dict[str, Any], where: str) -> list[Options]:
    """Every valid combination. A default that is a list is swept too."""
    defaults = {
        field.name: field.default_factory()
        for field in dataclasses.fields(kind)
        if field.init and field.default_factory is not dataclasses.MISSING
    }
    swept = {name: value for name, value in defaults.items() if value and type(value) is list}
    choices = {name: v if isinstance(v, list) else [v] for name, v in (swept | given).items()}
    for name, values in choices.items():
        if not values:
            raise MismatchError(f"{where}.{name}: an empty list leaves nothing to run")
    combinations = [
        _fields.build(kind, dict(zip(choices, values, strict=True)), where)
        for values in itertools.product(*choices.values())
    ]
    if not (valid := [options for options in combinations if options.is_valid()]):
        raise MismatchError(f"{where}: `is_valid` refuses every combination")
    return valid


def _labelled(table: list[Case], *, show_mesh: bool) -> list[Case]:
    """Names each row by its contender, and by what tells it from that contender's other rows."""
    settings = [case.settings() for case in table]
    labelled = dict[str, Case]()
    for case, own in zip(table, settings, strict=True):
        rivals = [other for other in settings if other.get("contender") == own.get("contender")]
        parts = [str(own["contender"])] if "contender" in own else []
        parts += [
            f"{name}={_brief(value)}"
            for name, value in own.items()
            if any(other.get(name) != value for other in rivals)
        ]
        if show_mesh and case.mesh is not None:
            parts.append(f"mesh {_brief(dataclasses.asdict(case.mesh))}")
        label = ", ".join(parts) or case.title
        if label in labelled:
            raise MismatchError(f"{case.title} has the case {label!r} twice. Drop one, or name it.")
        labelled[label] = dataclasses.replace(case, label=label)
    return list(labelled.values())


def _brief(value: Any) -> str:
    if isinstance(value, dict) and "mesh_axes" in value:
        ici = value["ici_parallelism"]
        dcn = value["dcn_parallelism"] or {}
        sizes = [
            f"{axis}:{f'{dcn[axis]}x' if axis in dcn else ''}{ici.get(axis, 1)}"
            for axis in value["mesh_axes"]
        ]
        return f"({' '.join(sizes + [name for name, flag in value.items() if flag is True])})"
    if isinstance(value, dict):
        return " ".join(f"{key} {_brief(item)}" for key, item in value.items() if item is not None)
    if isinstance(value, list):
        return f"[{', '.join(map(_brief, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _find(name: str, where: str) -> Benchmark:
    source, _, function = name.rpartition(":")
    if not source:
        if name not in _BUILT_IN:
            complaint = _fields.unknown("benchmark", name, _BUILT_IN)
            raise MismatchError(f"{where}: {complaint} Name your own as `file.py:function`.")
        return _BUILT_IN[name]
    file = _suite_file.source_file(name)
    try:
        module = _import_file(file) if file else importlib.import_module(source)
    except (FileNotFoundError, ModuleNotFoundError) as error:
        raise MismatchError(f"{where}: cannot import {source}: {error}") from None
    found = {key: value for key, value in vars(module).items() if isinstance(value, Benchmark)}
    if function not in found:
        complaint = _fields.unknown("@benchmark", function, found)
        raise MismatchError(f"{where}: in {source}, {complaint}")
    return found[function]


@functools.cache
def _import_file(file: Path) -> ModuleType:
    """Imports a file under a name that shadows no module. It can import the files beside it."""
    name = "_benchmark" + re.sub(r"\W", "_", str(file))
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    sys.path.append(str(file.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
