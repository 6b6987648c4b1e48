"""Results in the terminal, as tables that are also Markdown."""

import contextlib

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardkeep._display import tables
from shardkeep.bench import _results
from shardkeep.bench._results import Outcome, Quantity, Results

_DETAILS = {
    "cpu": "CPU",
    "peak_rss": "peak RSS",
    "added_rss": "added RSS",
    "read": "read",
    "written": "written",
    "disk_read": "disk read",
    "disk_written": "disk written",
}


def format_value(value: float, unit: str) -> str:
    """The value with about three digits, in a unit that suits its size."""
    if unit == "bytes":
        return f"{value / 2**20:,.0f} MiB" if 100 << 20 <= value < 10 << 30 else tables.size(value)
    if unit == "s" and 0 < abs(value) < 0.001:
        value, unit = value * 1e6, "µs"
    elif unit == "s":
        return f"{value:,.{3 if abs(value) < 1 else 2}f} s"
    return f"{value:{',.0f' if abs(value) >= 100 else '.3g'}} {unit}".strip()


def setting(results: Results) -> str:
    """What was saved, and on what."""
    parts = []
    if case := next((case for case in results.cases if case.leaves), None):
        leaves = tables.count(case.leaves, "leaf", "leaves")
        parts.append(f"{format_value(case.nbytes, 'bytes')} in {leaves}")
    # A run in which every case failed has no hardware.
    with contextlib.suppress(KeyError):
        hardware = results.hardware
        devices = tables.count(hardware["devices"], f"{hardware['device_kind']} device")
        parts += [
            f"{devices} in {tables.count(hardware['processes'], 'process', 'processes')}",
            f"{tables.count(hardware['cores'], 'core')} of {hardware['cpu']}",
            str(hardware["storage"]),
        ]
    return "; ".join(parts)


def show(results: Results, earlier: Results | None, console: Console, *, details: bool) -> None:
    def say(text: str, style: str = "") -> None:
        console.print(tables.text(text, style), soft_wrap=True)

    say(f"{results.suite}: {setting(results)}", "bold")
    for title, cases in results.tables().items():
        if measured := [case for case in cases if case.status == "ok"]:
            for make in (_overview, _details) if details else (_overview,):
                _print(console, make(title, measured, earlier))
        for case in cases:
            if case.status != "ok":
                heading = f"{title}, {case.label} {case.status}: {case.reason}"
                for line in heading.splitlines():
                    say(line, "red" if case.status == "failed" else "dim")
    if earlier is not None:
        say(f"Changes are from the run of {earlier.started}. With ~, the repeats overlap.")
        for difference in _differences(results, earlier):
            say(f"  {difference}")


def _overview(title: str, cases: list[Outcome], earlier: Results | None) -> Table:
    names = _results.figure_names(cases)
    table = _table([title], names)
    for case in cases:
        old = earlier.counterpart(case) if earlier else None
        cells = (_cell(case.headline(name), old.headline(name) if old else None) for name in names)
        table.add_row(tables.text(case.label), *cells)
    return table


def _details(title: str, cases: list[Outcome], earlier: Results | None) -> Table:
    table = _table([title, "figure"], ["median", "least", "most", *_DETAILS.values()])
    for case in cases:
        old = earlier.counterpart(case) if earlier else None
        for name, quantities in case.figures.items():
            if main := case.headline(name):
                before = old.figures.get(name, {}) if old else {}
                table.add_row(
                    tables.text(case.label),
                    tables.text(name),
                    _cell(main, old.headline(name) if old else None),
                    *(
                        tables.text(format_value(pick(main.repeats), main.unit))
                        for pick in (min, max)
                    ),
                    *(_cell(quantities.get(key), before.get(key)) for key in _DETAILS),
                )
    return table


def _cell(now: Quantity | None, before: Quantity | None) -> Text:
    if now is None:
        return Text()
    cell: Text = tables.text(format_value(now.median, now.unit))
    if before is not None and before.unit == now.unit and before.median:
        least = max(min(now.repeats), min(before.repeats))
        overlap = least <= min(max(now.repeats), max(before.repeats))
        change = (now.median - before.median) / abs(before.median)
        cell.append(f" ({'~' * overlap}{change:+.0%})", "dim" if overlap else "bold")
    return cell


def _differences(now: Results, before: Results) -> list[str]:
    """Whatever else changed, and so may explain a change in the figures."""

    def facts(results: Results) -> dict[str, object]:
        sizes = {(case.leaves, case.nbytes) for case in results.cases if case.leaves}
        checkpoint = ", ".join(f"{nbytes:,} bytes in {n:,} leaves" for n, nbytes in sorted(sizes))
        return {"checkpoint": checkpoint, **results.versions, **results.hardware}

    new = facts(now)
    old = facts(before)
    lines = [
        f"{name} was {old.get(name, 'absent')}, and is {new.get(name, 'absent')}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
    return lines + [
        f"{case.benchmark}, {case.label} was not measured with these options and this mesh"
        for case in now.cases
        if case.status == "ok" and before.counterpart(case) is None
    ]


def _table(names: list[str], figures: list[str]) -> Table:
    table = Table(box=box.MARKDOWN)
    for name in names:
        table.add_column(tables.text(name), overflow="fold")
    for figure in figures:
        table.add_column(tables.text(figure), justify="right", overflow="fold")
    return table


def _print(console: Console, table: Table) -> None:
    """Folds long cells only in a terminal, since a file or a pipe has no width."""
    if not console.is_terminal:
        console.width = 10_000
    console.print(table)
