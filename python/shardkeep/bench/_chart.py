"""Results as an SVG: for each figure, a panel with a bar for each case."""

from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from shardkeep import _engine
from shardkeep.bench import _results, _table
from shardkeep.bench._results import Outcome, Quantity, Results

_MARGIN = 20
_ROW = 24
_BAR = 170
_PANEL = 250
# A generous mean width of a character, since the reader's font is unknown.
_CHARACTER = 7.2
_INK = "#1f2328"
_FAINT = "#59636e"
_OURS = "#0b6bcb"
_OTHERS = "#9aa4af"
_LIMIT = "#d8dee4"


class _Bar(NamedTuple):
    label: str
    quantity: Quantity | None
    colour: str


def draw(results: Results) -> str:
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "role": "img"})
    svg.attrib |= {"font-family": "Helvetica, Arial, sans-serif", "font-size": "13"}
    _add(svg, "title", f"{results.suite}: benchmark results")
    _add(svg, "rect", width="100%", height="100%", fill="white")
    notes = [_table.setting(results), "Bars are medians, and lines span the repeats."]
    width = max(map(len, notes)) * _CHARACTER * 0.85
    top = _MARGIN
    for title, cases in results.tables().items():
        if not (panels := _panels(cases, results.chart)):
            continue
        top += 14
        heading = f"{results.suite}: {title}"
        _add(svg, "text", heading, x=_MARGIN, y=top, fill=_INK, font_size=16, font_weight="bold")
        longest = max(len(bar.label) for bars in panels.values() for bar in bars)
        left = _MARGIN + longest * _CHARACTER + 10
        # Panels side by side share their labels. Four look better as two and two.
        across = 1 if len(cases) == 1 else 2 if len(panels) == 4 else min(len(panels), 3)
        pitch = max(_PANEL, max(map(len, panels)) * _CHARACTER + 20)
        width = max(width, left + across * pitch - _MARGIN, len(heading) * _CHARACTER * 1.3)
        for first in range(0, len(panels), across):
            top += 30
            for column, (name, bars) in enumerate(list(panels.items())[first : first + across]):
                _panel(svg, name, bars, left + column * pitch, top)
            for row, bar in enumerate(bars):
                y = top + 22 + row * _ROW
                _add(svg, "text", bar.label, x=left - 10, y=y, fill=_INK, text_anchor="end")
            top += len(bars) * _ROW + 10
        top += 16
    for note in notes:
        top += 16
        _add(svg, "text", note, x=_MARGIN, y=top, fill=_FAINT, font_size=12)
    size = {"width": str(round(width + 2 * _MARGIN)), "height": str(top + _MARGIN)}
    svg.attrib |= size | {"viewBox": f"0 0 {size['width']} {size['height']}"}
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, "unicode") + "\n"


def _panels(cases: list[Outcome], wanted: list[str] | None) -> dict[str, list[_Bar]]:
    """One panel for each figure. A table with a single case gets one for each unit instead."""
    measured = _results.figure_names(cases)
    names = [name for name in wanted or measured if name in measured]
    if len(cases) > 1:
        drawn = [case for case in cases if any(map(case.headline, names))]
        return {n: [_Bar(c.label, c.headline(n), _colour(c)) for c in drawn] for n in names}
    panels: dict[str, list[_Bar]] = {}
    for name in names:
        if quantity := cases[0].headline(name):
            unit = "seconds" if quantity.unit == "s" else quantity.unit
            panels.setdefault(unit, []).append(_Bar(name, quantity, _colour(cases[0])))
    return panels


def _panel(svg: Element, name: str, bars: list[_Bar], left: float, top: float) -> None:
    """Draws the bars on a linear scale that starts at zero."""
    _add(svg, "text", name, x=left, y=top, fill=_INK, font_weight="bold")
    most = max((max(bar.quantity.repeats) for bar in bars if bar.quantity), default=0)
    scale = _BAR / most if most > 0 else 0
    _add(svg, "line", x1=left, x2=left, y1=top + 7, y2=top + 5 + len(bars) * _ROW, stroke=_LIMIT)
    for row, (_, quantity, colour) in enumerate(bars):
        if quantity is None:
            continue
        y = top + 18 + row * _ROW
        length, low, high = (
            max(0, value) * scale
            for value in (quantity.median, min(quantity.repeats), max(quantity.repeats))
        )
        _add(svg, "rect", x=left, y=y - 8, width=length, height=16, fill=colour)
        _add(svg, "line", x1=left + low, x2=left + high, y1=y, y2=y, stroke=_INK)
        value = _table.format_value(quantity.median, quantity.unit)
        _add(svg, "text", value, x=left + high + 6, y=y + 4, fill=_INK, font_size=12)


def _colour(case: Outcome) -> str:
    contender = str(case.options.get("contender", "shardkeep"))
    if contender in ("storage", "copy"):
        return _LIMIT
    return _OURS if contender.startswith("shardkeep") else _OTHERS


def _add(svg: Element, tag: str, text: str | None = None, **attributes: str | float) -> None:
    formatted = {
        name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 1):g}"
        for name, value in attributes.items()
    }
    ElementTree.SubElement(svg, tag, formatted).text = text and _engine.printable(text)
