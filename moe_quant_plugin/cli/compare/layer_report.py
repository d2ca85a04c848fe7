"""The table and the verdict of a model's single layers."""

import itertools
import statistics
from typing import NamedTuple

from moe_quant_plugin.cli.compare.report import MISSING, Panel, Report, sentence, show
from moe_quant_plugin.cli.compare.sides import PLUGIN, SIDES, STOCK, TITLES
from moe_quant_plugin.cli.compare.speedup import Speedup, judge, ratio_of
from moe_quant_plugin.cli.compare.workers import Results
from moe_quant_plugin.settings import NAME

_NOTES = [
    "Microseconds a call, by tokens, on random weights. ~ marks a speed-up within the noise",
    "An engine also spends time on attention and communication, so it gains less than its layers",
]

Samples = dict[int, list[float]]  # microseconds, by tokens


class _Line(NamedTuple):
    """A layer, or the sum of several, with the samples of each side that has a time of its own."""

    name: str
    labels: list[str]  # up to three
    stock_kernel: str | None
    stock: Samples
    ours: Samples

    @property
    def speedups(self) -> dict[int, Speedup]:
        return {m: ratio_of(self.stock[m], self.ours[m]) for m in self.ours if m in self.stock}

    def rows(self, tokens: list[int]) -> list[list[str]]:
        def times(samples: Samples) -> list[str]:
            return [show(statistics.median(samples[m]) if samples else None, "{:,.1f}") for m in tokens]

        rows = [
            [f"stock: {self.stock_kernel}" if self.stock_kernel else "stock", *times(self.stock)],
            ["plugin", *times(self.ours)],
            ["speed-up", *(str(self.speedups.get(m, MISSING)) for m in tokens)],
        ]
        return [[label, *row] for row, label in itertools.zip_longest(rows, self.labels, fillvalue="")]


def summarize(results: Results) -> Report:
    tokens, layers = results["tokens"], results["layers"]
    lines = [_line(layer) for layer in layers]
    verdict = [_failure(layer, side) for layer in layers for side in SIDES if "error" in layer[side]]
    is_complete = not verdict
    verdict += [f"The plugin leaves to vLLM's kernels {text}" for text in results["left_to_vllm"]]
    verdict += [
        f"The plugin left {_short(layer['name'])} to vLLM's {kernel}, so it has no time of ours"
        for layer in layers
        if (kernel := layer[PLUGIN].get("kernel", NAME)) != NAME
    ]
    if compared := [layer for layer, line in zip(layers, lines, strict=True) if line.speedups]:
        count = _counted(sum(layer["count"] for layer in compared), "layer")
        total = _Line("total", [f"sum of {count}"], None, *(_total(compared, side, tokens) for side in (STOCK, PLUGIN)))
        verdict += [f"Over {count}, {clause}" for clause in _judge(total.speedups)]
        for line in lines if len(compared) > 1 else ():
            lost = {m: speedup for m, speedup in line.speedups.items() if speedup.is_slower}
            verdict += [f"On {_short(line.name)} alone, {clause}" for clause in _judge(lost)]
        lines.append(total)
    elif not layers:
        verdict.append("The plugin would serve no layer of this model, so there is nothing of ours to time")

    notes = results["notes"] + _NOTES * bool(layers)
    if any(word in (line.stock_kernel or "").lower() for line in lines for word in ("flashinfer", "trtllm")):
        notes.append("An engine autotunes FlashInfer's kernels and this does not, so stock may be faster in an engine")
    speedups = {line.name: line.speedups for line in lines if line.speedups}
    panels = [Panel(_short(name), {m: one.ratio for m, one in found.items()}) for name, found in speedups.items()]
    figures = {name: [{"tokens": m, **one._asdict()} for m, one in found.items()] for name, found in speedups.items()}
    return Report(
        title=f"The layers of {results['model']} on {results['card']}, for one rank of {results['ranks']}",
        header=["layer", "", *map(str, tokens)],
        rows=[row for line in lines for row in line.rows(tokens)],
        labels=2,
        verdict=list(map(sentence, verdict)),
        notes=list(map(sentence, notes)),
        figures={"speedups": figures},
        panels={"By tokens": panels} if panels else {},
        is_complete=is_complete,
    )


def _line(layer: Results) -> _Line:
    labels = [f"{layer['count']} x {_short(layer['name'])}", f"  {layer['shape']}", f"  {layer['weights']}"]
    return _Line(layer["name"], labels, layer[STOCK].get("kernel"), _samples(layer, STOCK), _samples(layer, PLUGIN))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)}"


def _judge(speedups: dict[int, Speedup]) -> list[str]:
    return judge({_counted(m, "token"): speedup for m, speedup in speedups.items()})


def _short(name: str) -> str:
    return ".".join(name.split(".")[-2:])


def _samples(layer: Results, side: str) -> Samples:
    """Empty where the plugin's side ran a kernel of vLLM's."""
    if side == PLUGIN and layer[side].get("kernel") != NAME:
        return {}
    return {cell["tokens"]: cell["us"] for cell in layer[side].get("cells", ())}


def _total(layers: list[Results], side: str, tokens: list[int]) -> Samples:
    """Each layer as often as the model has it. Sorted samples are added, so that medians and spreads add up too."""
    totals = {}
    for m in tokens:
        weighted = ([layer["count"] * us for us in sorted(_samples(layer, side)[m])] for layer in layers)
        totals[m] = [sum(samples) for samples in zip(*weighted, strict=True)]
    return totals


def _failure(layer: Results, side: str) -> str:
    return f"{TITLES[side]} failed on {_short(layer['name'])}: {layer[side]['error']}"
