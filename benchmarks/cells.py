"""A cell of the results, which is one back end at one number of tokens, and how it is checked and timed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from benchmarks.meter import Meter
from benchmarks.schedule import Results


@dataclass(frozen=True)
class Cell:
    """The calls of one graph, and the least that one of them must move and compute."""

    calls: Sequence[Callable[[], Tensor]]
    bytes: int
    flops: int


def require_finite(cells: Mapping[int, Cell]) -> None:
    """Makes every call, which also compiles whatever it needs."""
    for tokens, cell in cells.items():
        # The GPU is asked once a cell, since a process that waits for it waits for the others' time slices too.
        if sum(call().isfinite().all() for call in cell.calls) != len(cell.calls):
            raise ValueError(f"the output for {tokens} tokens is not finite")


def time_cells(cells: Mapping[int, Cell], meter: Meter) -> Iterator[Results]:
    timed = []
    for tokens, cell in sorted(cells.items()):
        microseconds = round(meter.graph_microseconds(cell.calls), 2)
        timed.append({"tokens": tokens, "us": microseconds, "bytes": cell.bytes, "flops": cell.flops})
        yield {"cells": timed}
