"""Measures time and memory on the GPU."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from moe_quant_plugin.runtime.gpu import gpu
from moe_quant_plugin.runtime.kernel import Device

Call = Callable[[], object]

GRAPH_SAMPLES = 11
HOST_SAMPLES = 15
HOST_CALLS = 32  # so few that the launch queue never fills, and the host never waits for the GPU


class Meter:
    """Everything that the jobs ask of CUDA."""

    device = torch.device("cuda", 0)
    distributed_backend = "nccl"

    def card(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def runtime(self) -> Device:
        return gpu(0)

    def has_fp8(self) -> bool:
        return torch.cuda.get_device_capability(self.device) >= (8, 9)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def memory(self) -> tuple[int, int]:
        """The bytes in tensors now, and the most since the last call."""
        torch.cuda.init()
        statistic = torch.cuda.memory_stats(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        return statistic["requested_bytes.all.current"], statistic["requested_bytes.all.peak"]

    def graph_microseconds(self, calls: Sequence[Call]) -> float:
        """The median time a call, in replays of one CUDA graph of them all."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in calls:
                call()
        samples = []
        for _ in range(GRAPH_SAMPLES):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # the timed replay is queued while this one runs, so its launch costs nothing
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end))
        return statistics.median(samples) * 1e3 / len(calls)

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
