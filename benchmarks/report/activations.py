"""The tables of what benchmarks.activations measured."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from moe_quant_plugin.cli.compare.report import show, table
from moe_quant_plugin.cli.compare.workers import Results

TORCH = "torch FP16"
W4A16, W4A8 = "W4A16", "W4A8"
W4A16_MMA, W4A8_MMA = "W4A16, mma.sync", "W4A8, mma.sync"
NO_PDL = "W4A16, no PDL"
TURING = "compute_75 "  # before a column's name, for that build

DECODE_ROWS, PREFILL_ROWS = 16, 1024


class Ratio(NamedTuple):
    """The time of one column over that of another, at small M (decode) or at large M (prefill)."""

    name: str
    numerator: str
    denominator: str
    is_decode: bool

    def mean(self, cells: Sequence[Results]) -> float | None:
        return _mean(
            [
                cell["us"][self.numerator] / cell["us"][self.denominator]
                for cell in cells
                if (cell["rows"] <= DECODE_ROWS if self.is_decode else cell["rows"] >= PREFILL_ROWS)
                and {self.numerator, self.denominator} <= set(cell["us"])
            ]
        )

    @property
    def rows(self) -> str:
        return f"up to {DECODE_ROWS}" if self.is_decode else f"from {PREFILL_ROWS}"


RATIOS = (
    Ratio("Speed-up of W4A8 over W4A16, both on mma.sync", W4A16_MMA, W4A8_MMA, False),
    Ratio("The same in the compute_75 build", TURING + W4A16_MMA, TURING + W4A8_MMA, False),
    Ratio("Speed-up of W4A8 over W4A16, both as dispatched", W4A16, W4A8, False),
    Ratio("Speed-up of W4A8 over torch FP16", TORCH, W4A8, False),
    Ratio("Speed-up of W4A16 over torch FP16", TORCH, W4A16, True),
    Ratio("Time of the compute_75 build over the native one, W4A16", TURING + W4A16, W4A16, True),
    Ratio("The same, with the native one launched without PDL", TURING + W4A16, NO_PDL, True),
)


def _mean(values: Sequence[float]) -> float | None:
    return statistics.geometric_mean(values) if values else None


def _ratios(cells: Sequence[Results], shapes: Sequence[str]) -> list[str]:
    groups = [cells, *([cell for cell in cells if cell["shape"] == shape] for shape in shapes)]
    rows = [
        [ratio.name, ratio.rows, *(show(ratio.mean(group), "{:.2f}x") for group in groups)]
        for ratio in RATIOS
        if ratio.mean(cells)
    ]
    title = "**INT8 activations and the Turing build**, on per-channel GPTQ: geometric means, by NxK."
    return table(title, ["", "rows", "**all**", *shapes], rows, labels=2)


def _times(cells: Sequence[Results], shapes: Sequence[str]) -> list[str]:
    counts = sorted({cell["rows"] for cell in cells})
    rows = []
    for column in dict.fromkeys(column for cell in cells for column in cell["us"]):
        means = (_mean([cell["us"][column] for cell in cells if cell["rows"] == count]) for count in counts)
        rows.append([column, *(show(mean, "{:.1f}") for mean in means)])
    title = (
        f"**Microseconds by rows**, in geometric mean over {len(shapes)} shapes. W4A8 includes quantizing the "
        "activations to INT8; as dispatched, it keeps 16 bits where that is faster. PDL is programmatic dependent "
        "launch, which only code for sm90 or later can use."
    )
    return table(title, ["", *counts], rows)


def render_activations(cells: Sequence[Results]) -> list[str]:
    shapes = list(dict.fromkeys(cell["shape"] for cell in cells))
    return _ratios(cells, shapes) + _times(cells, shapes)
