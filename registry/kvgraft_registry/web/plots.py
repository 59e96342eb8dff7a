"""Plots by day, as SVG that goes into a page. The style sheet colours them, so they follow light and dark."""

import io
import threading
from collections.abc import Callable
from datetime import date, timedelta
from functools import lru_cache
from typing import Any
from xml.etree import ElementTree

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

# matplotlib draws in these, and each then becomes a class.
_CLASSES = {
    "#000001": "first",
    "#000002": "second",
    "#000003": "rule",
    "#000004": "label",
    "#000005": "third",
}
_FIRST, _SECOND, _RULE, _LABEL, _THIRD = _CLASSES
_SETTINGS: Any = {
    "svg.fonttype": "none",
    "font.size": 9,
    "xtick.labelcolor": _LABEL,
    "ytick.labelcolor": _LABEL,
}

_drawing = threading.Lock()  # matplotlib's settings are global.


def _draw(
    first_day: date, series: tuple[tuple[float, ...], ...], spell: Callable[[float], str], level: bool
) -> bytes:
    figure = Figure((4.2, 2.1))
    days = range(len(series[0]))
    axes = figure.add_axes((0.14, 0.14, 0.80, 0.80))
    edges = [day - 0.5 for day in (*days, len(days))]
    below = [0.0] * len(days)
    for values, colour in zip(series, (_FIRST, _SECOND, _THIRD), strict=False):
        tops = [low + value for low, value in zip(below, values, strict=True)]
        if level or len(days) > 100:
            axes.stairs(tops, edges, baseline=below, fill=True, color=colour, linewidth=0, clip_on=False)
        else:
            shown = [day for day in days if values[day]]
            heights, bottoms = ([each[day] for day in shown] for each in (values, below))
            axes.bar(shown, heights, 0.72, bottoms, color=colour, linewidth=0, clip_on=False)
        below = tops
    ticks = MaxNLocator(3, integer=True).tick_values(0, max(*below, 1))
    axes.set_yticks(ticks)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: spell(value) if value else "0"))
    marked = days[:: -max(len(days) // 4, 1)]
    axes.set_xticks(marked, [f"{(day := first_day + timedelta(n)).day} {day:%b}" for n in marked])
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, ticks[-1]), axisbelow=True, frame_on=False)
    axes.tick_params(bottom=False, left=False, length=2)
    axes.grid(axis="y", color=_RULE, linewidth=0.6, clip_on=False)
    figure.patch.set_visible(False)
    figure.savefig(drawn := io.BytesIO(), format="svg")
    return drawn.getvalue()


def _inline(drawn: bytes, description: str) -> Markup:
    """Rewrite matplotlib's SVG so that it can stand inside a page.

    The content policy allows no `style`, and several plots in one page must not share ids.
    """
    root = ElementTree.fromstring(drawn)
    for parent in root.iter():
        parent.tag = parent.tag.rpartition("}")[2]
        parent[:] = [child for child in parent if not child.tag.endswith(("}metadata", "}defs"))]
        style = parent.attrib.pop("style", "")
        for name in ("id", "clip-path"):
            parent.attrib.pop(name, None)
        classes = [name for colour, name in _CLASSES.items() if colour in style]
        if classes := classes + [side for side in ("end", "middle") if f"text-anchor: {side}" in style]:
            parent.set("class", " ".join(classes))
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": description}
    return Markup(ElementTree.tostring(root, "unicode"))


@lru_cache(256)
def by_day(
    description: str,
    first_day: date,
    spell: Callable[[float], str],
    *series: tuple[float, ...],
    level: bool = False,
) -> Markup:
    """Plot up to three series, stacked. A `level` lasts from day to day, and is drawn as an area."""
    with _drawing, matplotlib.rc_context(_SETTINGS):
        return _inline(_draw(first_day, series, spell, level), description)
