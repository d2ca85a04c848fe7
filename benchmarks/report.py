"""Make markdown tables of benchmark results, and put them between the markers in docs/performance.md.

    python -m benchmarks.report
    python -m benchmarks.report some.json --print

Each row comes whole from the latest run that timed the plugin on it, so both sides of a ratio share a run.
Each card gets its own tables.
"""

import argparse
import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.activations_report import render_activations
from benchmarks.catalog import (
    COLD_START,
    DEEP_GEMM,
    FLOOR,
    MARLIN,
    PLUGIN,
    SCALE_TYPES,
    Experts,
    Grouped,
    Row,
    parse_row,
)
from benchmarks.markdown import MISSING, show, table
from benchmarks.schedule import Results

RESULTS = Path(__file__).resolve().parent / "results"
DOCUMENT = RESULTS.parents[1] / "docs" / "performance.md"
BEGIN, END = "<!-- benchmarks:begin -->", "<!-- benchmarks:end -->"
DECODE_TOKENS = 16


@dataclass(frozen=True)
class Line:
    """One row's results from one run."""

    name: str
    backends: dict[str, Results]
    limits: Results

    @property
    def row(self) -> Row:
        return Row.parse(self.name)

    @property
    def tokens(self) -> list[int]:
        return sorted({tokens for backend in self.backends for tokens in self.times(backend)})

    def cells(self, backend: str) -> dict[int, Results]:
        return {cell["tokens"]: cell for cell in self.backends.get(backend, {}).get("cells", [])}

    def times(self, backend: str) -> dict[int, float]:
        return {tokens: cell["us"] for tokens, cell in self.cells(backend).items()}

    def figure(self, backend: str, name: str) -> float | None:
        return self.backends.get(backend, {}).get(name)

    def fastest_peer(self, tokens: int) -> str | None:
        peers = [backend for backend in self.backends if backend != PLUGIN and tokens in self.times(backend)]
        return min(peers, key=lambda peer: self.times(peer)[tokens], default=None)

    def speedups(self, peer: str | None = None, backend: str = PLUGIN) -> dict[int, float]:
        """A peer's time over the plugin's; by default, that of each cell's fastest peer."""
        ratios = {}
        for tokens, ours in self.times(backend).items():
            if (other := peer or self.fastest_peer(tokens)) and tokens in self.times(other):
                ratios[tokens] = self.times(other)[tokens] / ours
        return ratios

    def floors(self) -> dict[int, float]:
        limits = self.limits
        if not (plain := sixteen_bit_tflops(limits)):
            return {}
        # A card may have no FP8.
        tflops = {"16bit": plain, "fp8": limits.get("fp8_tflops", plain), "int8": 2 * plain}[self.row.arithmetic]
        return {
            cell["tokens"]: max(
                limits["launch_us"] + cell["bytes"] / limits["read_tb_per_s"] / 1e6, cell["flops"] / tflops / 1e6
            )
            for job in self.backends.values()
            for cell in job.get("cells", [])
        }


def sixteen_bit_tflops(limits: Results) -> float | None:
    return limits.get("bf16_tflops") or limits.get("fp16_tflops")


def collect(runs: Sequence[Results]) -> list[Line]:
    """The rows of runs that are in order of time."""
    lines: dict[str, Line] = {}
    for run in runs:
        rows: dict[str, dict[str, Results]] = {}
        for name, job in run["jobs"].items():
            if name not in (FLOOR, COLD_START):
                row, _, backend = name.rpartition(":")
                rows.setdefault(row, {})[backend] = job
        for name, backends in rows.items():
            line = Line(name, backends, run["jobs"].get(FLOOR, {}))
            if name not in lines or any(line.times(backend) for backend in (PLUGIN, *SCALE_TYPES)):
                lines[name] = line
    return list(lines.values())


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


def costs(lines: Sequence[Line]) -> list[str]:
    both, held, repacked = (PLUGIN, MARLIN), [], []
    for line in lines:
        size = line.row.checkpoint_bytes
        memory = [show(line.figure(backend, "weight_bytes"), "{:.1%}", size) for backend in both]
        host = [show(line.figure(backend, "host_us"), "{:.1f}") for backend in both]
        held.append([line.name, f"{size / 1e6:.1f}", *memory, *host])
        if any(line.figure(backend, "repack_seconds") is not None for backend in both):
            time = [show(line.figure(backend, "repack_seconds"), "{:.0f}", 1e-3) for backend in both]
            peak = [show(line.figure(backend, "repack_extra_bytes"), "{:.1%}", size) for backend in both]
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
    return text


def latest(runs: Sequence[Results], part: str) -> Any:
    """That part of the last run that has it."""
    return next((run[part] for run in reversed(runs) if run.get(part)), None)


def render(runs: Iterable[Results]) -> str:
    sections: dict[str, list[Results]] = {}
    for run in sorted(runs, key=lambda run: run["started"]):
        sections.setdefault(f"### {run['card'] or 'Unknown card'}", []).append(run)
    blocks = []
    for heading, chosen in sections.items():
        lines = collect(chosen)
        grouped = [line for line in lines if isinstance(parse_row(line.name), Grouped)]
        experts = [line for line in lines if line not in grouped and isinstance(line.row.shape, Experts)]
        linear = [line for line in lines if line not in grouped + experts]
        blocks += [heading, *map(describe, chosen)]
        if layers := experts + linear:
            blocks += [*summary(layers), *times("Expert layers", experts), *times("Linear layers", linear)]
            blocks += [*losses(layers), *costs(layers)]
        blocks += [*cold_start(chosen), *grouped_gemms("contiguous", grouped), *grouped_gemms("masked", grouped)]
        blocks += render_activations(latest(chosen, "activations") or [])
        blocks += failures(lines, latest(chosen, "jobs") or {})
    return "\n\n".join(blocks)


def rewrite(document: Path, tables: str) -> None:
    before, _, rest = document.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{document} has no place for the tables. Add the lines {BEGIN} and {END} to it.")
    document.write_text(f"{before}{BEGIN}\n\n{tables}\n\n{END}{after}")


def load(path: Path) -> Results:
    try:
        run = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}). Pass a file that benchmarks.run wrote.") from None
    if not isinstance(run, dict) or not {"started", "card", "cores", "versions", "jobs"} <= set(run):
        raise ValueError(f"{path} holds no benchmark results. Pass a file that benchmarks.run wrote.")
    return run


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.report", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path, help="results (default: all in benchmarks/results/)")
    parser.add_argument("--document", type=Path, default=DOCUMENT, help="the page to rewrite")
    parser.add_argument("--print", action="store_true", help="print the tables and change no file")
    options = parser.parse_args(argv)
    if not (files := options.files or sorted(RESULTS.glob("*.json"))):
        parser.error(f"{RESULTS} holds no results. Make some with: python -m benchmarks.run")
    try:
        tables = render(map(load, files))
        if options.print:
            print(tables)
        else:
            rewrite(options.document, tables)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
