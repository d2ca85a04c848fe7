"""Draws each row's speed-up over its fastest peer, against tokens."""

import io
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.report.ratios import Line

COLUMNS = 5
WIDTH, PANEL_HEIGHT, HEADING_HEIGHT, TOP_HEIGHT = 10, 1.55, 0.3, 0.6  # in inches
TICKS = (0.25, 0.5, 0.7, 1, 1.5, 2, 3, 5, 8)
STYLE = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8c959f",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "speedup",  # or the elements' names would be random
}
OURS: dict[str, Any] = {"color": "#0969da", "linewidth": 1.6, "marker": "o", "markersize": 3}
AT_FLOOR: dict[str, Any] = {"color": "#bc4c00", "linewidth": 1, "linestyle": "--"}
PEER: dict[str, Any] = {"color": "#24292f", "linewidth": 0.8}


def make_figure(card: str, kinds: Mapping[str, Sequence[Line]]) -> Figure:
    """A heading for each kind of row, and a panel for each row. All panels have one scale of speed-ups."""
    kinds = {title: lines for title, lines in kinds.items() if lines}
    series = [values for lines in kinds.values() for line in lines for values in (line.speedups(), line.ceilings())]
    ratios = [1, *(ratio for values in series for ratio in values.values())]
    heights = [HEADING_HEIGHT + PANEL_HEIGHT * math.ceil(len(lines) / COLUMNS) for lines in kinds.values()]
    height, width = TOP_HEIGHT + sum(heights), WIDTH / COLUMNS
    figure = Figure((WIDTH, height), facecolor="white")  # opaque, so that a dark page does not show through
    inches, top = figure.dpi_scale_trans, height - TOP_HEIGHT
    title = f"Speed-up over the fastest peer, by tokens: {card}"
    figure.text(0.1, height - 0.3, title, transform=inches, size=11, weight="bold")
    keys = {"plugin": OURS, "a kernel at the floor": AT_FLOOR, "fastest peer": PEER}
    handles = [Line2D([], [], label=label, **style) for label, style in keys.items()]
    figure.legend(handles=handles, loc="upper right", ncols=len(keys), frameon=False)
    for (heading, lines), taken in zip(kinds.items(), heights, strict=True):
        figure.text(0.1, top - 0.12, heading, transform=inches, size=10, weight="bold")
        for index, line in enumerate(lines):
            down, across = divmod(index, COLUMNS)
            left, bottom = across * width + 0.42, top - HEADING_HEIGHT - (down + 1) * PANEL_HEIGHT + 0.3
            axes = figure.add_axes((left / WIDTH, bottom / height, (width - 0.6) / WIDTH, 1.08 / height))
            _draw_panel(axes, line, (min(ratios) / 1.1, max(ratios) * 1.1))
        top -= taken
    return figure


def _draw_panel(axes: Axes, line: Line, limits: tuple[float, float]) -> None:
    axes.axhline(1, **PEER)
    for values, style in ((line.ceilings(), AT_FLOOR), (line.speedups(), OURS)):
        axes.plot(sorted(values), [values[tokens] for tokens in sorted(values)], **style)
    axes.set(xscale="log", yscale="log")
    axes.minorticks_off()
    tokens = line.tokens if len(line.tokens) <= 4 else line.tokens[::-2]
    axes.set_xticks(tokens, map(str, tokens))
    axes.set_yticks(TICKS, [f"{tick:g}x" for tick in TICKS])
    axes.set_ylim(limits)
    axes.set_title(line.name.partition("@")[0], size=8, pad=3)


def draw(card: str, kinds: Mapping[str, Sequence[Line]], path: Path) -> None:
    """The same results give the same bytes."""
    svg = io.StringIO()
    with matplotlib.style.context(["default", STYLE]):
        make_figure(card, kinds).savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator")))
    text = re.sub(r"(\d\.\d\d)\d+", r"\1", svg.getvalue())
    text = re.sub(r"font-family: [^;\"]+", "font-family: sans-serif", text)
    text = re.sub(r' transform="rotate\(-0 [^"]+"| id="(?:text|line2d|patch|[xy]tick)_\d+"', "", text)
    path.write_text(re.sub(r"\s*\n\s*", "\n", text))
