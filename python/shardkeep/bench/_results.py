"""The results of a run: how readings become figures, and their JSON file."""

import argparse
import dataclasses
import json
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from shardkeep._errors import MismatchError
from shardkeep.bench import _fields

DEFAULT_FOLDER = Path("bench-results")
_HEADER = {"format": "shardkeep-bench", "version": 1}
_COMBINE: dict[str, Callable[[list[float]], float]] = {
    "max": max,
    "min": min,
    "sum": sum,
    "mean": statistics.fmean,
}


@dataclasses.dataclass(frozen=True)
class Quantity:
    unit: str
    median: float
    # All processes combined, for each repeat.
    repeats: list[float]
    # Each process's own median, which shows stragglers. None where it took no reading.
    processes: list[float | None]

    def __post_init__(self) -> None:
        if not self.repeats:
            raise MismatchError("`repeats` is empty")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What came of one case."""

    benchmark: str
    label: str
    options: dict[str, Any]
    mesh: dict[str, Any] | None
    leaves: int = 0
    nbytes: int = 0
    status: Literal["ok", "skipped", "failed"] = "ok"
    reason: str = ""
    figures: dict[str, dict[str, Quantity]] = dataclasses.field(default_factory=dict)

    def headline(self, figure: str) -> Quantity | None:
        quantities = self.figures.get(figure, {})
        return quantities.get("time") or quantities.get("value")


@dataclasses.dataclass
class Results:
    suite: str
    run_id: int
    started: str
    versions: dict[str, str]
    hardware: dict[str, Any]
    chart: list[str] | None
    cases: list[Outcome]

    def tables(self) -> dict[str, list[Outcome]]:
        titles = dict.fromkeys(case.benchmark for case in self.cases)
        return {title: [c for c in self.cases if c.benchmark == title] for title in titles}

    def counterpart(self, case: Outcome) -> Outcome | None:
        """The same case in this run. An option that only one of the two has does not count."""
        alike = [
            other
            for other in self.cases
            if (other.benchmark, other.mesh, other.status) == (case.benchmark, case.mesh, "ok")
            and all(other.options.get(name, value) == value for name, value in case.options.items())
        ]
        return min(alike, key=lambda other: other.label != case.label, default=None)

    def to_json(self) -> str:
        return json.dumps(_HEADER | dataclasses.asdict(self), indent=1) + "\n"


def figure_names(cases: list[Outcome]) -> list[str]:
    """The names of all figures, in the order of the case that has the most."""
    fullest_first = sorted(cases, key=lambda case: -len(case.figures))
    return list(dict.fromkeys(name for case in fullest_first for name in case.figures))


def summarise(repeats: list[list[Any]]) -> dict[str, dict[str, Quantity]]:
    """Combines readings that are nested by repeat, process, figure and quantity, with any gaps."""
    found: dict[str, dict[str, list[tuple[int, int, Any]]]] = {}
    for repeat, processes in enumerate(repeats):
        for process, figures in enumerate(processes):
            for figure, quantities in figures.items():
                for name, reading in quantities.items():
                    readings = found.setdefault(figure, {}).setdefault(name, [])
                    readings.append((repeat, process, reading))
    return {
        figure: {name: _quantity(readings, len(repeats[0])) for name, readings in group.items()}
        for figure, group in found.items()
    }


def _quantity(readings: list[tuple[int, int, Any]], processes: int) -> Quantity:
    by_repeat: dict[int, list[float]] = {}
    by_process: list[list[float]] = [[] for _ in range(processes)]
    for repeat, process, reading in readings:
        by_repeat.setdefault(repeat, []).append(reading["value"])
        by_process[process].append(reading["value"])
    first = readings[0][2]
    combined = list(map(_COMBINE[first["combine"]], by_repeat.values()))
    medians = [statistics.median(values) if values else None for values in by_process]
    return Quantity(first["unit"], statistics.median(combined), combined, medians)


def add_folder_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="default: %(default)s"
    )


def make_folder(folder: Path) -> None:
    """Creates the folder for results. Nobody asked for the default one, so Git ignores it."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    if is_new and folder == DEFAULT_FOLDER:
        (folder / ".gitignore").write_text("*\n")


def write(path: Path, text: str) -> None:
    """Replaces the file all at once, so that an interrupted run keeps its finished cases."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def read(path: Path) -> Results:
    try:
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict) or data.pop("format", None) != _HEADER["format"]:
            raise MismatchError('it lacks "format": "shardkeep-bench"')
        if (version := data.pop("version", None)) != _HEADER["version"]:
            raise MismatchError(f"their version is {version!r}, and this Shardkeep reads only 1")
        return _fields.build(Results, data, "")
    except ValueError as error:
        raise MismatchError(f"cannot read the results in {path}: {error}") from None
