"""The picture of an array as a grid of the devices that hold it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shardkeep import _arguments
from shardkeep._display import tables
from shardkeep._display.tables import text
from shardkeep._errors import MismatchError
from shardkeep._tree import pytrees
from shardkeep.inspect import _spread

_LINES = 10
# A character's height in units of its width.
_CHARACTER_ASPECT = 2.5
# Beyond so many rows, or grids, the middle ones are left out.
_MOST_ROWS = 16
_MOST_GRIDS = 8
_PALETTE = ["#364fc7", "#a35200", "#237032", "#a61e4d", "#0b7285", "#862e9c", "#7a6500", "#495057"]


def sharding_vis(
    arr: Any,
    *,
    use_color: bool = False,
    scale: float = 1.0,
    min_width: int = 9,
    max_width: int = 80,
    color_map: Callable[[float], Sequence[float]] | None = None,
) -> None:
    """Draws which devices hold which part of an array. Under `jit` it draws when it is compiled.

    An array that is cut along more than two axes gets a grid for each slice of the leading ones.

    Args:
        arr: An array of any rank: of JAX or NumPy, traced or abstract.
        use_color: Give each shard a background colour.
        scale: Enlarges the picture.
        min_width: Of a cell, in characters.
        max_width: Of the picture. Columns that do not fit are left out from the middle.
        color_map: From [0, 1] to red, green and blue in [0, 1], as Matplotlib's do.

    Raises:
        MismatchError: `arr` is no array, or a size is not valid.
    """
    if not pytrees.is_array(arr):
        raise MismatchError(f"is not a jax array, got {type(arr)}")
    canvas = _Canvas(
        _LINES * _arguments.positive("scale", scale),
        _arguments.whole("min_width", min_width, 0),
        _arguments.whole("max_width", max_width, 1),
        use_color,
        color_map,
    )
    if _spread.is_numpy(arr):
        nowhere = "host"
    else:
        nowhere = "each device" if _spread.manual_axes(arr) else "no device"

    def draw(shape: tuple[int, ...], sharding: Any) -> None:
        if sharding is None:
            tables.show(*canvas.pictures(shape, (1,) * len(shape), lambda _: nowhere))
        else:
            spread = _spread.spread(sharding, len(shape))
            tables.show(*canvas.pictures(shape, spread.cuts, spread.holders))

    _spread.when_known(arr, draw)


@dataclasses.dataclass(frozen=True)
class _Canvas:
    lines: float
    min_width: int
    max_width: int
    use_color: bool
    color_map: Callable[[float], Sequence[float]] | None

    def pictures(
        self, shape: tuple[int, ...], cuts: tuple[int, ...], label: Callable[[tuple[int, ...]], str]
    ) -> Iterator[Any]:
        cut = [axis for axis, parts in enumerate(cuts) if parts > 1]
        whole = [axis for axis, parts in enumerate(cuts) if parts == 1]
        shown = sorted((cut[-2:] + whole)[:2])
        sliced = cut[:-2]
        if len(shape) > 2:
            title = f" showing dims {shown} from original shape {shape} "
            yield text(title.center(self.max_width, "\N{BOX DRAWINGS LIGHT HORIZONTAL}"), "dim")
        rows, columns = [1, 1, *(cuts[axis] for axis in shown)][-2:]
        aspect = shape[1] / max(shape[0], 1) if len(shape) == 2 else 0
        height = int(self.lines / rows) - 1 if len(shape) > 1 else 1
        width = int(int(self.lines * aspect) * _CHARACTER_ASPECT / columns)

        slices = list(itertools.product(*(range(cuts[axis]) for axis in sliced)))
        for number in _ends(len(slices), _MOST_GRIDS):
            if number is None:
                yield text("…")
                continue
            fixed = dict(zip(sliced, slices[number], strict=True))
            spans = [f"axis {a}: {_spread.span(shape[a], cuts[a], i)}" for a, i in fixed.items()]
            if spans:
                yield text(", ".join(spans), "italic")

            def cell(row: int, column: int, fixed: dict[int, int] = fixed) -> str:
                at = fixed | dict(zip(shown[::-1], (column, row), strict=False))
                return label(tuple(at.get(axis, 0) for axis in range(len(shape))))

            yield self._grid(cell, rows, columns, max(height, 1), width)

    def _grid(
        self, cell: Callable[[int, int], str], rows: int, columns: int, height: int, width: int
    ) -> Any:
        from rich import box, table
        from rich.align import Align

        kept_rows = _ends(rows, _MOST_ROWS)
        room = (self.max_width - 1) // columns - 1
        width = max(min(width - 2, room), self.min_width - 2, 1)
        for most in range(min(columns, max(self.max_width // 2, 3)), 0, -1):
            kept = _ends(columns, most)
            labels = [
                ["…" if row is None or column is None else cell(row, column) for column in kept]
                for row in kept_rows
            ]
            widths = [
                1 if column is None else max(width, *(len(line[i]) for line in labels))
                for i, column in enumerate(kept)
            ]
            if most <= 3 or sum(widths) + len(widths) < self.max_width:
                break

        grid = table.Table(box=box.SQUARE, show_header=False, show_lines=True, padding=0)
        for each in widths:
            grid.add_column(width=each, overflow="fold")
        for i, line in enumerate(labels):
            cells = []
            for j, label in enumerate(line):
                style = self._colour(i, j, len(labels), len(line))
                cells.append(Align.center(text(label), style, vertical="middle", height=height))
            grid.add_row(*cells)
        return grid

    def _colour(self, row: int, column: int, rows: int, columns: int) -> str:
        if not self.use_color:
            return ""
        if self.color_map is None:
            step = columns % len(_PALETTE) or 3  # No cell has the colour of the one above it.
            return f"#ffffff on {_PALETTE[(row * step + column) % len(_PALETTE)]}"
        mix = self.color_map((row * columns + column) / (rows * columns))[:3]
        red, green, blue = (round(255 * part) for part in mix)
        return f"{'#000000' if sum(mix) > 1.5 else '#ffffff'} on rgb({red},{green},{blue})"


def _ends(count: int, most: int) -> list[int | None]:
    """The numbers below `count`. If they are too many, None stands for those in the middle."""
    if count <= most:
        return list(range(count))
    return [*range(most // 2), None, *range(count - math.ceil(most / 2) + 1, count)]
