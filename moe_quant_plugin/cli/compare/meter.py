"""Measures time on the GPU."""

import gc
from collections.abc import Callable, Sequence

import torch

from moe_quant_plugin.runtime.gpu import gpu

Call = Callable[[], object]

GRAPH_SAMPLES = 11


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def sweep_l2() -> None:
    """Fills L2 with other data. Of weights that are to be evicted first, a few MB would stay there for good."""
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    torch.empty(3 * l2_bytes // 4, dtype=torch.float32, device="cuda").sum()


class Meter:
    """Everything that the layers' jobs ask of CUDA, so that a test can run them on a CPU by replacing it."""

    device = torch.device("cuda", 0)
    distributed_backend = "nccl"

    def card(self) -> str:
        name, device = torch.cuda.get_device_name(self.device), gpu(0)
        return name if device.card == device.real_card else f"{name} emulating sm{device.card.arch}"

    def release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def graph_samples(self, calls: Sequence[Call], sweeps_l2: bool = False) -> list[float]:
        """The microseconds of a call, in each replay of one CUDA graph of them all.

        `sweeps_l2` is for linear layers, whose graphs read only a few times what L2 holds.
        """
        graph, samples = capture(calls), []
        for _ in range(GRAPH_SAMPLES):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # the timed replay is queued while this one runs, so its launch costs nothing
            if sweeps_l2:
                sweep_l2()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1e3 / len(calls))
        return samples
