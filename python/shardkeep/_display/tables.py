"""Tables about trees, for terminals and for notebooks. Every cell is text, and never markup."""

import builtins
import dataclasses
import html
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from shardkeep import _engine

# A table with more rows than this merges those that differ only by the numbers in their names.
_MOST_UNFOLDED = 100
_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,17})(?![0-9])")
# Columns of amounts, which are set flush right.
_AMOUNTS = frozenset({"size", "per device", "size (raw)", "nonfinite"})
# In a notebook, a table with more rows than this scrolls.
_MOST_UNSCROLLED = 30
# Translucent, so that a theme's own text can be read on it, be that light or dark.
_WARNING_TINT = "rgba(255,140,0,0.25)"


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if abs(nbytes) < 1023.95 or unit == "PiB":
            break
        nbytes /= 1024
    return f"{nbytes:.1f} {unit}"


def count(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def runs(numbers: Iterable[int], dash: str = "-") -> str:
    """As in `0-3,6,7`."""
    parts = []
    for _, group in itertools.groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0]):
        run = [str(number) for _, number in group]
        parts.append(f"{run[0]}{dash}{run[-1]}" if len(run) > 2 else ",".join(run))
    return ",".join(parts)


class Row(NamedTuple):
    cells: Sequence[str]
    is_flagged: bool = False


def fold(rows: list[Row], most: int = _MOST_UNFOLDED) -> list[Row]:
    """In a long table, merges rows that differ only by numbers in the first cell: `w/{0..31}`."""
    if len(rows) <= most:
        return rows
    groups: dict[Any, list[list[str]]] = {}
    for (name, *rest), is_flagged in rows:
        parts = _NUMBER.split(name)
        groups.setdefault((tuple(parts[::2]), tuple(rest), is_flagged), []).append(parts)
    folded = []
    for (_, others, is_flagged), names in groups.items():
        name = "".join(
            parts[0] if len(set(parts)) == 1 else f"{{{runs(map(int, parts), '..')}}}"
            for parts in zip(*names, strict=True)
        )
        times = f" \N{MULTIPLICATION SIGN}{len(names)}" if len(names) > 1 else ""
        folded.append(Row([name + times, *others], is_flagged))
    return folded


def text(content: object, style: str = "") -> Any:
    """A rich `Text` that shows control characters, and does not obey them."""
    from rich.text import Text

    return Text(_engine.printable(str(content)), style)


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Row]
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def __rich__(self) -> Any:
        from rich import console, table

        grid = table.Table(title=text(self.title, "table.title"))
        for name in self.columns:
            grid.add_column(name, justify="right" if name in _AMOUNTS else "left", overflow="fold")
        for row in self.rows:
            grid.add_row(*map(text, row.cells), style="yellow" if row.is_flagged else None)
        warnings = [text(f"! {line}", "yellow") for line in self.warnings]
        return console.Group(grid, *map(text, self.notes), *warnings)

    def html(self) -> str:
        def tag(name: str, content: str, style: str, is_flagged: bool = False) -> str:
            if is_flagged:
                style += f";background:{_WARNING_TINT}"
            return f'<{name} style="{style}">{html.escape(_engine.printable(content))}</{name}>'

        def line(name: str, row: Row) -> str:
            cells = (
                tag(name, cell, f"text-align:{side};padding:0.25em 0.75em", row.is_flagged)
                for cell, side in zip(row.cells, sides, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        sides = ["right" if name in _AMOUNTS else "left" for name in self.columns]
        title = self.title
        frame = "width:fit-content;max-width:100%;margin:0.5em 0;overflow:auto"
        if len(self.rows) > _MOST_UNSCROLLED:
            # Some systems hide scroll bars, and the table would then seem to end early.
            title += f" (scroll for all {len(self.rows):,} rows)"
            frame += ";max-height:40em;border:1px solid gray"
        # The classes keep a notebook from setting `$a$` in a name as mathematics.
        parts = [
            '<div class="tex2jax_ignore mathjax_ignore" style="font-family:monospace">',
            tag("div", title, "font-weight:bold"),
            f'<div style="{frame}">',
            '<table style="margin:0;border-collapse:collapse;white-space:nowrap">',
            f"<thead>{line('th', Row(self.columns))}</thead><tbody>",
            *(line("td", row) for row in self.rows),
            "</tbody></table></div>",
            *(tag("div", note, "white-space:pre-wrap") for note in self.notes),
            *(tag("div", f"! {w}", "width:fit-content", is_flagged=True) for w in self.warnings),
            "</div>",
        ]
        return "".join(parts)


def show(*renderables: Any) -> None:
    """Prints to standard output. In a log or a pipe, no line is broken to fit a width."""
    from rich.console import Console

    console = Console()
    if not console.is_terminal:
        console.width = 1000
    with console:  # One write, which other threads and processes cannot cut into.
        for renderable in renderables:
            console.print(renderable)


class Report:
    """A result that is a table: as text in a terminal, and as HTML in a notebook."""

    # The notebook cell that has shown this already.
    _shown_in: int | None = None

    def _table(self) -> Table:
        raise NotImplementedError

    def __rich__(self) -> Any:
        return self._table().__rich__()

    def __str__(self) -> str:
        from rich.console import Console

        console = Console(width=1000, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return capture.get().rstrip("\n")

    def _repr_html_(self) -> str:
        return self._table().html()

    def _ipython_display_(self) -> None:
        """A call that ends a cell has shown its result, which must not then appear again."""
        if self._shown_in is None or self._shown_in != _cell():
            self._show()

    def _show(self) -> None:
        object.__setattr__(self, "_shown_in", _cell())
        if (shell := _shell()) is not None and hasattr(shell, "kernel"):
            shell.display_pub.publish({"text/html": self._repr_html_(), "text/plain": str(self)})
        else:
            show(self)


def _shell() -> Any:
    return getattr(builtins, "get_ipython", lambda: None)()


def _cell() -> int | None:
    return getattr(_shell(), "execution_count", None)
