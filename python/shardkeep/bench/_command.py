"""The command line: runs a suite, shows earlier results, builds an image, launches a JobSet."""

import argparse
import contextlib
import datetime
import re
import signal
import sys
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from shardkeep import _engine, multihost
from shardkeep._display import tables
from shardkeep._errors import CheckpointError, MismatchError
from shardkeep.bench import _chart, _fields, _image, _launch, _results, _suite_file, _table
from shardkeep.bench._results import Outcome, Results

if TYPE_CHECKING:
    from shardkeep.bench._suite import Case

_OTHER_COMMANDS = """other commands, each with its own --help:
  show RESULTS.json     print, compare or chart earlier results
  image                 build a container image
  launch SUITE.yaml     run a suite on Kubernetes"""


def main(arguments: Sequence[str]) -> int:
    """Returns 0, or 1 if a case or a tool failed, or 2 for bad input."""
    commands = {
        "show": (_add_show_arguments, _show),
        "image": (_image.add_arguments, _image.build),
        "launch": (_launch.add_arguments, _launch.launch),
    }
    name = arguments[0] if arguments and arguments[0] in commands else ""
    add_arguments, action = commands.get(name, (_add_run_arguments, _run_suite))
    parser = argparse.ArgumentParser(
        f"python -m shardkeep.bench {name}".strip(),
        description=action.__doc__,
        epilog=None if name else _OTHER_COMMANDS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_arguments(parser)
    options = parser.parse_args(arguments[bool(name) :])
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return action(options)
    except (CheckpointError, OSError) as error:
        _note(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        _note("Interrupted.")
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)


def _add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--compare", type=Path, metavar="JSON", help="show the change from earlier results")
    add("--details", action="store_true", help="add the spread, CPU time, memory and I/O")
    add("--chart", type=Path, metavar="SVG", help="write the chart to this file")
    add("--json", action="store_true", help="print the JSON, and the tables on standard error")


def _add_show_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, metavar="RESULTS.json")
    _add_output_arguments(parser)


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", type=Path, metavar="SUITE.yaml")
    add("--processes", type=int, metavar="N", help="run N processes on this machine")
    add("--folder", metavar="PATH_OR_URL", help="the storage to measure")
    add("--repeats", type=int, metavar="N", help="repeat every case N times")
    add("--only", action="append", metavar="TEXT", help="run the cases with this in their names")
    _results.add_folder_argument(parser)
    add("--dry-run", action="store_true", help="check the suite, and list its cases")
    _add_output_arguments(parser)
    add = parser.add_argument_group("as one process of a job on a cluster").add_argument
    add("--distributed", action="store_true", help="join the job that JAX detects")
    add("--coordinator", metavar="HOST:PORT", help="join this job, of --processes processes")
    add("--process-id", type=int, metavar="I", help="this process's index, with --coordinator")


def _show(options: argparse.Namespace) -> int:
    """Prints the results of an earlier run."""
    earlier = options.compare and _results.read(options.compare)
    _present(_results.read(options.results), earlier, options)
    return 0


def _run_suite(options: argparse.Namespace) -> int:
    """Runs a benchmark suite, and writes its results as JSON and as a chart."""
    # These import JAX, which the other commands and --help can do without.
    from shardkeep.bench import _cluster, _local, _machine, _suite

    data = _suite_file.read(options.suite)
    overrides = {key: getattr(options, key) for key in ("processes", "folder", "repeats")}
    data |= {key: value for key, value in overrides.items() if value is not None}
    if options.repeats is not None:
        for entry in _suite_file.entries(data):
            entry.pop("repeats", None)
    suite, cases = _suite.parse(data)
    chosen = _choose(cases, options.only or [""])
    earlier = options.compare and _results.read(options.compare)
    if options.dry_run:
        for number in chosen:
            print(_engine.printable(f"{_name(cases[number])} x {cases[number].repeats}"))
        return 0

    run_id = time.time_ns() // 1000
    if options.distributed or options.coordinator or options.process_id is not None:
        run_id = _cluster.join(suite, options.coordinator, options.process_id, run_id)
        outcomes = _cluster.run(suite, cases, chosen, run_id)
    else:
        outcomes = _local.run(data, suite, cases, chosen, run_id)
    if multihost.process_index() != 0:
        return int(any(outcome.status == "failed" for outcome, _ in list(outcomes)))
    started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    results = Results(suite.name, run_id, started, _machine.versions(), {}, suite.chart, [])
    file = options.out / f"{re.sub(r'[^a-zA-Z0-9_-]+', '-', suite.name)[:100]}-{run_id}.json"
    _results.make_folder(options.out)
    _collect(outcomes, len(chosen), results, file)
    _present(results, earlier, options)
    _results.write(file.with_suffix(".svg"), _chart.draw(results))
    _note(f"Wrote {file} and {file.with_suffix('.svg').name}")
    return int(any(case.status == "failed" for case in results.cases))


def _name(case: "Case") -> str:
    return f"{case.title}: {case.label}"


def _choose(cases: list["Case"], texts: list[str]) -> list[int]:
    for text in texts:
        if not any(text in _name(case) for case in cases):
            raise MismatchError(f"no case has {text!r} in its name. List them with --dry-run.")
    return [n for n, case in enumerate(cases) if any(text in _name(case) for text in texts)]


def _collect(
    outcomes: Generator[tuple[Outcome, dict[str, Any]]], count: int, results: Results, file: Path
) -> None:
    began = time.monotonic()
    _note(f"Running {tables.count(count, 'case')} of {results.suite}, as run {results.run_id}")
    with contextlib.closing(outcomes):
        for outcome, hardware in outcomes:
            results.cases.append(outcome)
            results.hardware |= hardware
            _results.write(file, results.to_json())
            _note(
                f"{len(results.cases)}/{count} after {time.monotonic() - began:.0f} s,"
                f" {outcome.benchmark}: {outcome.label}: {outcome.status}"
            )


def _present(results: Results, earlier: Results | None, options: argparse.Namespace) -> None:
    _table.show(results, earlier, Console(stderr=options.json), details=options.details)
    if options.json:
        print(results.to_json(), end="")
    measured = _results.figure_names(results.cases)
    for name in results.chart or ():
        if measured and name not in measured:
            _note(f"warning: chart: {_fields.unknown('figure', name, measured)}")
    if options.chart:
        _results.write(options.chart, _chart.draw(results))


def _note(text: str) -> None:
    print(*map(_engine.printable, text.splitlines()), sep="\n", file=sys.stderr, flush=True)
