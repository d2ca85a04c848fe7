"""A row's results from one run, and the ratios that the tables and the chart are made of."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.catalog import (
    ASIDES,
    COLD_START,
    FLOOR,
    PLUGIN,
    PREFILL,
    SCALE_TYPES,
    SETS,
    SKEWED,
    SMALL,
    Row,
    parse_row,
)
from moe_quant_plugin.cli.compare.shapes import Experts
from moe_quant_plugin.cli.compare.workers import Results

EXPERTS, LINEAR, SMALL_BATCHES = "Expert layers", "Linear layers", "Small batches"
LINEAR_PREFILL, HELD_OUT, SKEWED_ROUTING = "Linear layers in prefill", "Held-out models", "Skewed routing"


@dataclass(frozen=True)
class Line:
    """One row's results from one run: each back end's job, and the floor job's rates in `limits`."""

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
        peers = [
            backend for backend in self.backends if backend not in (PLUGIN, *ASIDES) and tokens in self.times(backend)
        ]
        return min(peers, key=lambda peer: self.times(peer)[tokens], default=None)

    def speedups(self, peer: str | None = None, backend: str = PLUGIN) -> dict[int, float]:
        """A peer's time over the plugin's; by default, that of each cell's fastest peer."""
        ratios = {}
        for tokens, ours in self.times(backend).items():
            if (other := peer or self.fastest_peer(tokens)) and tokens in self.times(other):
                ratios[tokens] = self.times(other)[tokens] / ours
        return ratios

    def floors(self) -> dict[int, float]:
        """The roofline at each token count: the larger of the time to read the bytes and to do the arithmetic."""
        limits = self.limits
        if not (plain := sixteen_bit_tflops(limits)):
            return {}
        # On a card without FP8, the 16-bit rate stands in for it.
        tflops = {"16bit": plain, "fp8": limits.get("fp8_tflops", plain), "int8": 2 * plain}[self.row.arithmetic]
        return {
            cell["tokens"]: max(
                limits["launch_us"] + cell["bytes"] / limits["read_tb_per_s"] / 1e6, cell["flops"] / tflops / 1e6
            )
            for backend, job in self.backends.items()
            if backend not in ASIDES
            for cell in job.get("cells", [])
        }

    def ceilings(self) -> dict[int, float]:
        """The speed-up that a kernel at the floor would have."""
        peers = {tokens: peer for tokens in self.tokens if (peer := self.fastest_peer(tokens))}
        return {n: self.times(peers[n])[n] / floor for n, floor in self.floors().items() if n in peers}


def sixteen_bit_tflops(limits: Results) -> float | None:
    return limits.get("bf16_tflops") or limits.get("fp16_tflops")


def collect(runs: Sequence[Results], having: str | None = None) -> list[Line]:
    """Each row from the last of `runs` that has the plugin's times for it, or else the figure named by `having`."""
    lines: dict[str, Line] = {}
    for run in runs:
        rows: dict[str, dict[str, Results]] = {}
        for name, job in run["jobs"].items():
            if name not in (FLOOR, COLD_START):
                row, _, backend = name.rpartition(":")
                rows.setdefault(row, {})[backend] = job
        for name, backends in rows.items():
            line = Line(name, backends, run["jobs"].get(FLOOR, {}))
            figures = [having] if having else ["cells", "tokens_per_s"]
            if name not in lines or any(line.figure(ours, key) for ours in (PLUGIN, *SCALE_TYPES) for key in figures):
                lines[name] = line
    return list(lines.values())


def sort_layers(lines: Sequence[Line]) -> dict[str, list[Line]]:
    """The lines that are layers, by kind. The comparison's rows come first, in its order."""
    titles = EXPERTS, LINEAR, SMALL_BATCHES, LINEAR_PREFILL, HELD_OUT, SKEWED_ROUTING
    kinds: dict[str, list[Line]] = {kind: [] for kind in titles}
    places = {name: place for place, name in enumerate(SETS["comparison"])}
    for line in sorted(lines, key=lambda line: places.get(line.name, len(places))):
        if not isinstance(row := parse_row(line.name), Row):
            continue
        if row.variant:
            kinds[{SMALL: SMALL_BATCHES, PREFILL: LINEAR_PREFILL, SKEWED: SKEWED_ROUTING}[row.variant]].append(line)
        elif line.name in SETS["held-out"]:
            kinds[HELD_OUT].append(line)
        else:
            kinds[EXPERTS if isinstance(row.shape, Experts) else LINEAR].append(line)
    return kinds
