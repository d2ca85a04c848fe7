"""What the benchmarks measure on the GPU, beyond what `moe-quant compare` does."""

import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch

from moe_quant_plugin.cli.compare import meter
from moe_quant_plugin.cli.compare.meter import Call, capture, sweep_l2
from moe_quant_plugin.runtime.device import Device
from moe_quant_plugin.runtime.gpu import gpu

INTERLEAVED_SAMPLES = 5
HOST_SAMPLES = 15
HOST_CALLS = 32  # so few that the launch queue never fills, and the host never waits for the GPU


def replay_in_turn(graphs: Sequence[torch.cuda.CUDAGraph], samples: int) -> list[float]:
    """The median microseconds of each graph. They take turns, so that all meet the same clock rate."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(samples * len(graphs))]
    for graph in graphs:  # uploads them, and puts the host ahead of the GPU
        graph.replay()
    for graph, (start, end) in zip(samples * list(graphs), events, strict=True):
        sweep_l2()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    times = [1e3 * start.elapsed_time(end) for start, end in events]
    return [statistics.median(times[i :: len(graphs)]) for i in range(len(graphs))]


class Meter(meter.Meter):
    def runtime(self, emulate: int | None = None) -> Device:
        return gpu(0, emulate)

    @functools.cached_property
    def runtime_without_pdl(self) -> Device:
        return gpu(0).without_pdl()

    def dtype(self) -> torch.dtype:
        """The activations' type: BF16, or FP16 on Turing, which has no BF16."""
        return torch.bfloat16 if self.runtime().card.arch >= 80 else torch.float16

    def engine_options(self) -> dict[str, Any]:
        """Triton's attention runs on every card, and needs no other package."""
        return {"attention_backend": "TRITON_ATTN"}

    def has_fp8(self) -> bool:
        return torch.cuda.get_device_capability(self.device) >= (8, 9)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def memory(self) -> tuple[int, int]:
        """The bytes in live tensors now, and the most since the last call."""
        torch.cuda.init()
        self.release_memory()
        statistic = torch.cuda.memory_stats(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        return statistic["requested_bytes.all.current"], statistic["requested_bytes.all.peak"]

    def graph_microseconds(self, calls: Sequence[Call], sweeps_l2: bool = False) -> float:
        return statistics.median(self.graph_samples(calls, sweeps_l2))

    def interleaved_microseconds(self, sequences: Sequence[Sequence[Call]]) -> list[float]:
        """`graph_microseconds` for each sequence, with their graphs taking turns."""
        times = replay_in_turn([capture(calls) for calls in sequences], INTERLEAVED_SAMPLES)
        return [us / len(calls) for us, calls in zip(times, sequences, strict=True)]

    def host_microseconds(self, call: Call) -> float:
        """The median time that an eager call takes to return."""
        samples = []
        for _ in range(HOST_SAMPLES):
            self.synchronize()
            start = time.perf_counter()
            for _ in range(HOST_CALLS):
                call()
            samples.append(time.perf_counter() - start)
        return statistics.median(samples) * 1e6 / HOST_CALLS

    def seconds(self, call: Call) -> float:
        """The time until a call's work on the GPU is done."""
        self.synchronize()
        start = time.perf_counter()
        call()
        self.synchronize()
        return time.perf_counter() - start
