"""A cell of the results: one back end at one token count."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks.meter import Meter
from moe_quant_plugin.cli.compare.workers import Results


class Cell(NamedTuple):
    """The calls of one CUDA graph, and the least that one of them must read, write and compute."""

    tokens: int
    calls: Sequence[Callable[[], Any]]
    bytes: int
    flops: int
    sweeps_l2: bool = False

    def warm_up(self) -> None:
        """Compiles and allocates whatever the calls need, which cannot happen while a graph is captured."""
        for call in self.calls:
            call()

    def time(self, meter: Meter) -> Results:
        microseconds = round(meter.graph_microseconds(self.calls, self.sweeps_l2), 2)
        return {"tokens": self.tokens, "us": microseconds, "bytes": self.bytes, "flops": self.flops}
