"""Measures time and memory on the GPU."""

import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from moe_quant_plugin.runtime.device import Device
from moe_quant_plugin.runtime.gpu import gpu

Call = Callable[[], object]

GRAPH_SAMPLES = 11
INTERLEAVED_SAMPLES = 5
HOST_SAMPLES = 15
HOST_CALLS = 32  # so few that the launch queue never fills, and the host never waits for the GPU


def _capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


class Meter:
    """Everything that the jobs ask of CUDA, so that a test can run them on a CPU by replacing it."""

    device = torch.device("cuda", 0)
    distributed_backend = "nccl"

    def card(self) -> str:
        name, device = torch.cuda.get_device_name(self.device), gpu(0)
        return name if device.card == device.real_card else f"{name} emulating sm{device.card.arch}"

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

    def release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def memory(self) -> tuple[int, int]:
        """The bytes in live tensors now, and the most since the last call."""
        torch.cuda.init()
        self.release_memory()
        statistic = torch.cuda.memory_stats(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        return statistic["requested_bytes.all.current"], statistic["requested_bytes.all.peak"]

    def graph_microseconds(self, calls: Sequence[Call]) -> float:
        """The median time of a call, in replays of one CUDA graph of them all."""
        graph, samples = _capture(calls), []
        for _ in range(GRAPH_SAMPLES):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # the timed replay is queued while this one runs, so its launch costs nothing
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end))
        return statistics.median(samples) * 1e3 / len(calls)

    def interleaved_microseconds(self, sequences: Sequence[Sequence[Call]]) -> list[float]:
        """`graph_microseconds` for each sequence. Their graphs take turns, so that all meet the same clock rate."""
        graphs = [_capture(calls) for calls in sequences]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(INTERLEAVED_SAMPLES * len(graphs) + 1)]
        for graph in graphs:  # uploads them, and puts the host ahead of the GPU
            graph.replay()
        events[0].record()
        for graph, end in zip(INTERLEAVED_SAMPLES * graphs, events[1:], strict=True):
            graph.replay()
            end.record()
        events[-1].synchronize()
        samples = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
        return [statistics.median(samples[i :: len(graphs)]) * 1e3 / len(calls) for i, calls in enumerate(sequences)]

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
