"""Draws speed-ups, against tokens or the batch size."""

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

from moe_quant_plugin.cli.compare.report import Panel

COLUMNS = 5
WIDTH, PANEL_HEIGHT, HEADING_HEIGHT, TOP_HEIGHT = 10, 1.55, 0.3, 0.6  # in inches
TICKS = (0.25, 0.5, 0.7, 1, 1.5, 2, 3, 5, 8)
FINE_TICKS = (0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 1.75, 2, 2.5)  # for limits within a factor of 2.5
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


def _make_figure(title: str, kinds: Mapping[str, Sequence[Panel]], baseline: str) -> Figure:
    """A heading for each kind of panel. All panels have one scale of speed-ups."""
    kinds = {heading: panels for heading, panels in kinds.items() if panels}
    every = [panel for panels in kinds.values() for panel in panels]
    ratios = [1, *(ratio for panel in every for ratio in (*panel.speedups.values(), *panel.ceilings.values()))]
    heights = [HEADING_HEIGHT + PANEL_HEIGHT * math.ceil(len(panels) / COLUMNS) for panels in kinds.values()]
    height, width = TOP_HEIGHT + sum(heights), WIDTH / min(COLUMNS, max(map(len, kinds.values())))
    figure = Figure((WIDTH, height), facecolor="white")  # opaque, so that a dark page does not show through
    inches, top = figure.dpi_scale_trans, height - TOP_HEIGHT
    figure.text(0.1, height - 0.3, title, transform=inches, size=11, weight="bold")
    floor = {"a kernel at the floor": AT_FLOOR} if any(panel.ceilings for panel in every) else {}
    keys = {"plugin": OURS, **floor, baseline: PEER}
    handles = [Line2D([], [], label=label, **style) for label, style in keys.items()]
    figure.legend(handles=handles, loc="upper right", ncols=len(keys), frameon=False)
    for (heading, panels), taken in zip(kinds.items(), heights, strict=True):
        figure.text(0.1, top - 0.12, heading, transform=inches, size=10, weight="bold")
        for index, panel in enumerate(panels):
            down, across = divmod(index, COLUMNS)
            left, bottom = across * width + 0.42, top - HEADING_HEIGHT - (down + 1) * PANEL_HEIGHT + 0.3
            axes = figure.add_axes((left / WIDTH, bottom / height, (width - 0.6) / WIDTH, 1.08 / height))
            _draw_panel(axes, panel, (min(ratios) / 1.1, max(ratios) * 1.1))
        top -= taken
    return figure


def _draw_panel(axes: Axes, panel: Panel, limits: tuple[float, float]) -> None:
    axes.axhline(1, **PEER)
    for values, style in ((panel.ceilings, AT_FLOOR), (panel.speedups, OURS)):
        axes.plot(sorted(values), [values[tokens] for tokens in sorted(values)], **style)
    axes.set(xscale="log", yscale="log")
    axes.minorticks_off()
    tokens = sorted({*panel.speedups, *panel.ceilings})
    tokens = tokens if len(tokens) <= 4 else tokens[::-2]
    axes.set_xticks(tokens, map(str, tokens))
    ticks = FINE_TICKS if limits[1] <= 2.5 * limits[0] else TICKS
    axes.set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_ylim(limits)
    axes.set_title(panel.name, size=8, pad=3)


def draw(title: str, kinds: Mapping[str, Sequence[Panel]], path: Path, *, baseline: str) -> None:
    """As PNG or SVG, by the path's suffix. The same results give the same SVG. `baseline` names the line at 1x."""
    svg = io.StringIO()
    with matplotlib.style.context(["default", STYLE]):
        figure = _make_figure(title, kinds, baseline)
        if path.suffix == ".png":
            return figure.savefig(path, dpi=150)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator")))
    text = re.sub(r"(\d\.\d\d)\d+", r"\1", svg.getvalue())
    text = re.sub(r"font-family: [^;\"]+", "font-family: sans-serif", text)
    text = re.sub(r' transform="rotate\(-0 [^"]+"| id="(?:text|line2d|patch|[xy]tick)_\d+"', "", text)
    path.write_text(re.sub(r"\s*\n\s*", "\n", text))
