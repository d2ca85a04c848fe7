"""Lays the tables out as a page, and writes it and the chart into docs/."""

import importlib.util
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.catalog import COLD_START, DEEP_GEMM, FLOOR, PLUGIN, SCALE_TYPES, SETS, STOCK, Engine, parse_row
from benchmarks.report.activations import render_activations
from benchmarks.report.layers import costs, headlines, losses, small_batches, summary, times
from benchmarks.report.ratios import (
    EXPERTS,
    HELD_OUT,
    LINEAR,
    LINEAR_PREFILL,
    SKEWED_ROUTING,
    SMALL_BATCHES,
    Line,
    collect,
    sixteen_bit_tflops,
    sort_layers,
)
from moe_quant_plugin.cli.compare.report import MISSING, Panel, show, table
from moe_quant_plugin.cli.compare.workers import Results

DOCUMENT = Path(__file__).resolve().parents[2] / "docs" / "performance.md"
BEGIN, END = "<!-- benchmarks:begin -->", "<!-- benchmarks:end -->"
CHART = "speedup.svg"  # beside the page


def grouped_gemms(form: str, lines: Sequence[Line]) -> list[str]:
    def figures(line: Line, backend: str, tokens: int) -> list[str]:
        if not (cell := line.cells(backend).get(tokens)):
            return 5 * [MISSING]
        us, speedup = cell["us"], show(line.speedups(DEEP_GEMM, backend).get(tokens), "{:.2f}x")
        rates = f"{cell['bytes'] / us / 1e3:.0f}", f"{cell['flops'] / us / 1e6:.0f}"
        return [f"{us:.1f}", speedup, *rates, f"{cell['relative_error']:.1e}"]

    chosen = [line for line in lines if line.name.startswith(form)]
    title = f"**Grouped GEMM, {form}**: FP8 x FP4 against DeepGEMM's FP8 x FP8."
    header = ["groups x N x K", "rows a group", "DeepGEMM, us"]
    for backend, name in SCALE_TYPES.items():
        header += [f"{name} scales, us", "speed-up", "GB/s", "TFLOPS", "error"]
        if ratios := [ratio for line in chosen for ratio in line.speedups(DEEP_GEMM, backend).values()]:
            mean = statistics.geometric_mean(ratios)
            title += f" With {name} scales, {mean:.2f}x in geometric mean and {min(ratios):.2f}x at worst."
    rows = [
        [line.name.partition(":")[2], tokens, show(line.times(DEEP_GEMM).get(tokens), "{:.1f}")]
        + [figure for backend in SCALE_TYPES for figure in figures(line, backend, tokens)]
        for line in chosen
        for tokens in line.tokens
    ]
    return table(title, header, rows)


def engine(name: str, lines: Sequence[Line]) -> list[str]:
    row, jobs = parse_row(name), next((line.backends for line in lines if line.name == name), {})
    assert isinstance(row, Engine)
    ours, stock = (jobs.get(backend, {}).get("tokens_per_s", {}) for backend in (PLUGIN, STOCK))
    speedups = {load: ours[load] / stock[load] for load in ours if load in stock}
    rows = [
        [load, show(stock.get(load), "{:,.0f}"), show(ours.get(load), "{:,.0f}"), show(speedups.get(load), "{:.2f}x")]
        for load in ours | stock
    ]
    title = f"**A whole engine** with the shape of {row.model} and dummy {row.format} weights: tokens a second."
    return table(title, ["load", "stock vLLM", "plugin", "speed-up"], rows)


def cold_start(runs: Sequence[Results]) -> list[str]:
    for run in reversed(runs):
        if "kernels" in (job := run["jobs"].get(COLD_START, {})):
            return [
                f"**From an empty kernel cache**, the first block of {job['row']} (attention and experts) is ready in "
                f"{job['first_block_seconds']:.1f} s on {run['cores']} cores, with {job['kernels']} kernels compiled. "
                f"The next takes {job['second_block_seconds']:.2f} s."
            ]
    return []


def failures(lines: Sequence[Line], latest_jobs: Results) -> list[str]:
    jobs = {f"{line.name}:{backend}": job for line in lines for backend, job in line.backends.items()}
    jobs |= {name: job for name, job in latest_jobs.items() if name in (FLOOR, COLD_START)}
    rows = [
        [name, " ".join(job.get("error", "the run was stopped").replace("|", "/").split())[:200]]
        for name, job in jobs.items()
        if not job.get("finished")
    ]
    return table("**Jobs that did not finish.** Their missing cells are in no ratio.", ["job", "cause"], rows, labels=2)


def describe(run: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    text, limits = f"Run of {run['started']}: {versions}.", run["jobs"].get(FLOOR, {})
    if sixteen_bit_tflops(limits):
        rates = [
            f"{limits[key]:.0f} TFLOPS in {key.split('_')[0].upper()}" for key in limits if key.endswith("_tflops")
        ]
        text += (
            f" A read took {limits['launch_us']:.1f} us plus its bytes at {limits['read_tb_per_s']:.2f} TB/s, "
            f"and cuBLAS reached {' and '.join(rates)}."
        )
    return text + (" Each model had its own router." if run.get("own_routers") else "")


def latest(runs: Sequence[Results], part: str) -> Any:
    """That part of the last run that has it."""
    return next((run[part] for run in reversed(runs) if run.get(part)), None)


def by_card(runs: Iterable[Results]) -> dict[str, list[Results]]:
    """Each card's runs, in order of time."""
    cards: dict[str, list[Results]] = {}
    for run in sorted(runs, key=lambda run: run["started"]):
        cards.setdefault(run["card"] or "Unknown card", []).append(run)
    return cards


def render(runs: Iterable[Results]) -> str:
    blocks = []
    for card, chosen in by_card(runs).items():
        lines = collect(chosen)
        kinds = sort_layers(lines)
        layers, main_rows = [line for kind in kinds.values() for line in kind], kinds[EXPERTS] + kinds[LINEAR]
        blocks += [f"### {card}", *map(describe, chosen), *headlines(layers)]
        blocks += [block for name in SETS["engines"] for block in engine(name, lines)]
        blocks += summary(main_rows) if main_rows else []
        for title in (EXPERTS, LINEAR, LINEAR_PREFILL, HELD_OUT, SKEWED_ROUTING):
            blocks += times(title, kinds[title])
        blocks += small_batches(kinds[SMALL_BATCHES])
        blocks += losses(layers) if layers else []
        blocks += costs(main_rows, collect(chosen, having="host_us"))
        blocks += [*cold_start(chosen), *grouped_gemms("contiguous", lines), *grouped_gemms("masked", lines)]
        blocks += render_activations(latest(chosen, "activations") or [])
        blocks += failures(lines, latest(chosen, "jobs") or {})
    return "\n\n".join(blocks)


def publish(runs: Sequence[Results], document: Path) -> None:
    """Rewrites the page's tables, and draws the chart of the card that has the most layers."""
    cards = {
        card: sort_layers([line for line in collect(chosen) if line.speedups()])
        for card, chosen in by_card(runs).items()
    }
    card = max(cards, key=lambda card: sum(map(len, cards[card].values())))
    if not any(cards[card].values()):
        return rewrite(document, render(runs))
    rewrite(document, f"![Speed-up over the fastest peer, by tokens]({CHART})\n\n{render(runs)}")
    if not importlib.util.find_spec("matplotlib"):
        return print(f"{CHART} was not redrawn. Run: pip install matplotlib && python -m benchmarks.report")
    from moe_quant_plugin.cli.compare.chart import draw  # here, since measuring does not need matplotlib

    panels = {
        kind: [Panel(line.name.partition("@")[0], line.speedups(), line.ceilings()) for line in lines]
        for kind, lines in cards[card].items()
    }
    title = f"Speed-up over the fastest peer, by tokens: {card}"
    draw(title, panels, document.with_name(CHART), baseline="fastest peer")


def rewrite(document: Path, tables: str) -> None:
    before, _, rest = document.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{document} has no place for the tables. Add the lines {BEGIN} and {END} to it.")
    document.write_text(f"{before}{BEGIN}\n\n{tables}\n\n{END}{after}")
