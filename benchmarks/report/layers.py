"""The tables of expert and linear layers."""

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.catalog import (
    CUDA_CORE,
    EXPERT_ROWS,
    FP8_GEMM,
    LINEAR_ROWS,
    MARLIN,
    PLUGIN,
    SCALED_MM,
    SETS,
    TENSOR_CORE,
    Row,
)
from benchmarks.report.ratios import Line
from moe_quant_plugin.cli.compare.report import MISSING, show, table

DECODE_TOKENS = 16
_FP8_ROWS = [name for name in SETS["layers"] if ":fp8-" in name]
HEADLINES = (  # a label, its rows, and the fewest tokens that count
    ("Expert layers", EXPERT_ROWS, 1),
    ("Linear layers", LINEAR_ROWS, 1),
    ("FP8 checkpoints among those, from 16 tokens", _FP8_ROWS, 16),
    ("Small batches", SETS["small-batch"], 1),
    ("Block-FP8 linear layers in prefill", SETS["block-fp8"], 1),
    ("MXFP8, and integer weights with 8-bit activations", SETS["8-bit"], 1),
    ("Held-out models", SETS["held-out"], 1),
    ("Skewed routing", SETS["skewed"], 1),
)
_SMALL_BATCH_COLUMNS = {
    PLUGIN: "plugin",
    "cutlass": "CUTLASS",
    "humming": "Humming",
    CUDA_CORE: "our CUDA-core kernel",
    TENSOR_CORE: "our tensor-core kernel",
    FP8_GEMM: "`ops.fp8_gemm`",
    SCALED_MM: "`torch._scaled_mm`",
}


def headlines(lines: Sequence[Line]) -> list[str]:
    by_name, rows = {line.name: line for line in lines}, []
    for label, names, fewest in HEADLINES:
        wanted = [(name, n) for name in names for n in Row.parse(name).default_tokens if n >= fewest]
        cells = [(by_name[name], n) for name, n in wanted if name in by_name and n in by_name[name].speedups()]
        if not cells:
            continue
        mean = statistics.geometric_mean(line.speedups()[n] for line, n in cells)
        partial = sum(any(n not in line.times(peer) for peer in line.row.peers) for line, n in cells)
        line, n = min(cells, key=lambda cell: cell[0].speedups()[cell[1]])
        worst = f"{line.speedups()[n]:.3f}x ({line.name} at {n}, {line.fastest_peer(n)})"
        rows.append([label, f"{mean:.2f}x", worst, f"{len(cells)} of {len(wanted)}", partial])
    header = ["rows", "geometric mean", "worst cell (row at tokens, peer)", "cells measured", "cells that lack a peer"]
    return table("**Speed-up over each cell's fastest peer**", header, rows)


def summary(lines: Sequence[Line]) -> list[str]:
    def means(chosen: Sequence[Line]) -> Iterable[str]:
        for peer in (None, MARLIN):
            cells = [cell for line in chosen for cell in line.speedups(peer).items()]
            for is_decode in (True, False):
                ratios = [ratio for tokens, ratio in cells if (tokens <= DECODE_TOKENS) == is_decode]
                yield show(statistics.geometric_mean(ratios) if ratios else None, "{:.2f}x")

    sides = (f"up to {DECODE_TOKENS} tokens", f"above {DECODE_TOKENS}")
    header = ["layer", *(f"{peer}, {side}" for peer in ("fastest peer", "Marlin") for side in sides)]
    rows = [[line.name, *means([line])] for line in lines] + [["**all**", *means(lines)]]
    return table("**Speed-up**: a peer's time over the plugin's, in geometric mean.", header, rows)


def times(title: str, lines: Sequence[Line]) -> list[str]:
    tokens = sorted({count for line in lines for count in line.tokens})
    rows = []
    for line in lines:
        series = [(backend, line.times(backend), "{:.1f}") for backend in line.backends] + [
            ("floor", line.floors(), "{:.1f}"),
            ("*over the fastest peer*", line.speedups(), "{:.2f}x"),
            ("*over Marlin*", line.speedups(MARLIN), "{:.2f}x"),
        ]
        for index, (label, values, pattern) in enumerate(series):
            rows.append(["" if index else line.name, label, *(show(values.get(n), pattern) for n in tokens)])
    return table(f"**{title}**: microseconds and speed-ups, by tokens.", ["layer", "", *tokens], rows, labels=2)


def losses(lines: Sequence[Line]) -> list[str]:
    rows = []
    for line in lines:
        lost = [f"{n} ({ratio:.3f}x, {line.fastest_peer(n)})" for n, ratio in line.speedups().items() if ratio < 1]
        if lost:
            rows.append([line.name, ", ".join(lost)])
    cells = [ratio for line in lines for ratio in line.speedups().values()]
    title = f"**Cells where a peer is faster**: {sum(ratio < 1 for ratio in cells)} of {len(cells)}."
    return table(title, ["layer", "tokens (speed-up, peer)"], rows, labels=2) or [title]


def costs(lines: Sequence[Line], with_extras: Sequence[Line]) -> list[str]:
    """Host time and repacking come from `with_extras`, since the latest run may have skipped them."""
    extras = {line.name: line for line in with_extras}
    both, held, repacked = (PLUGIN, MARLIN), [], []
    for line in lines:
        size, extra = line.row.checkpoint_bytes, extras[line.name]
        memory = [show(line.figure(backend, "weight_bytes"), "{:.1%}", size) for backend in both]
        host = [show(extra.figure(backend, "host_us"), "{:.1f}") for backend in both]
        held.append([line.name, f"{size / 1e6:.1f}", *memory, *host])
        if any(extra.figure(backend, "repack_seconds") is not None for backend in both):
            time = [show(extra.figure(backend, "repack_seconds"), "{:.0f}", 1e-3) for backend in both]
            peak = [show(extra.figure(backend, "repack_extra_bytes"), "{:.1%}", size) for backend in both]
            repacked.append([line.name, *time, *peak])
    return table(
        "**Weight memory**, as a share of the checkpoint's, and **host time** of an eager call.",
        ["layer", "checkpoint, MB", "plugin, memory", "Marlin, memory", "plugin, host us", "Marlin, host us"],
        held,
    ) + table(
        "**Repacking** one layer, with its peak extra memory as a share of the layer.",
        ["layer", "plugin, ms", "Marlin, ms", "plugin, extra memory", "Marlin, extra memory"],
        repacked,
    )


def small_batches(lines: Sequence[Line]) -> list[str]:
    def figures(line: Line, backend: str, tokens: int) -> str:
        if not (cell := line.cells(backend).get(tokens)):
            return MISSING
        rate = line.limits.get("read_tb_per_s")
        return f"{cell['us']:.1f}" + (f" ({cell['bytes'] / cell['us'] / rate / 1e6:.0%})" if rate else "")

    title = "**Small batches**: microseconds, and the share of the measured read rate, in FP8 with channel scales."
    if ratios := [ratio for line in lines for ratio in line.speedups(SCALED_MM, FP8_GEMM).values()]:
        title += (
            f" The last two columns take activations that are already FP8; ours is "
            f"{statistics.geometric_mean(ratios):.2f}x as fast in geometric mean and {min(ratios):.2f}x at worst."
        )
    rows = [
        ["" if index else line.name.partition(":")[0], n, show(line.speedups().get(n), "{:.2f}x")]
        + [figures(line, backend, n) for backend in _SMALL_BATCH_COLUMNS]
        for line in lines
        for index, n in enumerate(line.tokens)
    ]
    return table(title, ["N x K", "tokens", "plugin over the faster peer", *_SMALL_BATCH_COLUMNS.values()], rows)
