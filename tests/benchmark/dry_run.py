"""Runs the real jobs on the CPU, on small layers or a small engine, and writes their results to a JSON file."""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import catalog
from benchmarks.bare_gemm import measure_bare_gemm
from benchmarks.catalog import (
    BARE_GEMMS,
    COLD_START,
    DEFAULT_ROWS,
    FLOOR,
    FORCED_KERNELS,
    PLUGIN,
    SCALE_TYPES,
    SETS,
    Engine,
    Experts,
    Linear,
    Row,
    parse_row,
)
from benchmarks.floor import measure_floor
from benchmarks.grouped import measure_grouped
from benchmarks.meter import Meter
from benchmarks.schedule import Results
from host import H100, HostDevice
from moe_quant_plugin.kernels.cards import ARCHITECTURES, Card
from moe_quant_plugin.runtime.emulation import emulated_card
from moe_quant_plugin.testing.cpu import use_cpu_engine


class CpuMeter(Meter):
    """Makes every call once, and invents its time."""

    device = torch.device("cpu")
    distributed_backend = "gloo"

    def __init__(self, card: Card = H100) -> None:
        self._devices = {None: HostDevice(card), 75: HostDevice(emulated_card(card, 75))}
        self.runtime_without_early_start = HostDevice(card)

    def card(self) -> str:
        return "CPU"

    def runtime(self, emulate: int | None = None) -> HostDevice:
        return self._devices[emulate]

    def engine_options(self) -> dict[str, bool]:
        return {"enforce_eager": True}

    def has_fp8(self) -> bool:
        return self.runtime().card.arch >= 89

    def synchronize(self) -> None:
        """Calls on the CPU are done when they return."""

    def release_memory(self) -> None:
        """Nothing is cached."""

    def memory(self) -> tuple[int, int]:
        return 0, 0

    def graph_microseconds(self, calls: Sequence[Callable[[], object]]) -> float:
        for call in calls:
            call()
        return 1 + 64 / len(calls)

    def interleaved_microseconds(self, sequences: Sequence[Sequence[Callable[[], object]]]) -> list[float]:
        return [place + self.graph_microseconds(calls[:1]) for place, calls in enumerate(sequences)]

    def host_microseconds(self, call: Callable[[], object]) -> float:
        return self.graph_microseconds([call])


def shrink(name: str) -> Row:
    row, linear = Row.parse(name), Linear(128, 256)
    if isinstance(row.shape, Linear):
        return dataclasses.replace(row, shape=linear)
    return dataclasses.replace(row, shape=Experts(256, 128, 4, 2, row.is_gpt_oss, (linear,)))


def merge(steps: Iterator[Results]) -> Results:
    return {name: value for results in steps for name, value in results.items()} | {"finished": True}


def run_engine() -> Results:
    from benchmarks.engine import Load, measure_engine

    sizes = {"blocks": 1, "heads": 2, "kv_heads": 2, "head_size": 64, "vocabulary": 64, "cache_bytes": 1 << 24}
    loads = [Load("decode", 2, 3, 4), Load("prefill", 2, 16, 1)]
    meter = CpuMeter()
    meter.seconds = lambda call: call() or 0.5
    return merge(measure_engine(Engine(shape=Experts(128, 128, 4, 2), **sizes), PLUGIN, loads, meter))


def run_layers() -> list[Results]:
    from benchmarks import jobs

    catalog.ROTATED_BYTES, meter = 0, CpuMeter()
    results = {FLOOR: merge(measure_floor(meter, data_bytes=1 << 20, side=256))}
    shared = {
        f"{name}:{PLUGIN}": jobs.measure_layer(shrink(name), PLUGIN, [1, 80], meter=meter)
        for name in (*DEFAULT_ROWS, "qwen3-30b:gptq+int8")
    }
    small, wide = SETS["small-batch"][0], Experts(128, 128, 40, 2)
    for backend in (PLUGIN, *FORCED_KERNELS):
        shared[f"{small}:{backend}"] = jobs.measure_layer(shrink(small), backend, [1, 3], False, meter)
    for backend in BARE_GEMMS:
        shared[f"{small}:{backend}"] = measure_bare_gemm(shrink(small), backend, [1, 3], meter)
    for name in ("qwen3-next:gptq", "qwen3-next:gptq@skewed"):
        row = dataclasses.replace(Row.parse(name), shape=wide)
        shared[f"{name}:{PLUGIN}"] = jobs.measure_layer(row, PLUGIN, [16], False, meter)
    built = {name: next(steps) for name, steps in shared.items()}  # all build before any is timed, as in a process
    results |= {name: built[name] | merge(steps) for name, steps in shared.items()}
    for name, rows in (("contiguous:3x128x256", 256), ("masked:3x128x256", 5)):
        for backend in SCALE_TYPES:
            results[f"{name}:{backend}"] = merge(measure_grouped(parse_row(name), backend, [rows], meter))
    results[COLD_START] = merge(jobs.measure_cold_start(shrink(DEFAULT_ROWS[0]), meter))
    turing = CpuMeter(ARCHITECTURES[75].card)
    on_turing = {FLOOR: merge(measure_floor(turing, data_bytes=1 << 20, side=256))}
    for name in SETS["turing"]:
        on_turing[f"{name}:{PLUGIN}"] = merge(jobs.measure_layer(shrink(name), PLUGIN, [1, 80], meter=turing))
    return [results, on_turing]


if __name__ == "__main__":
    use_cpu_engine()
    Path(sys.argv[2]).write_text(json.dumps({"engine": run_engine, "layers": run_layers}[sys.argv[1]]()))
