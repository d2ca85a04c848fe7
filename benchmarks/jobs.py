"""The jobs that measure vLLM layers."""

import contextlib
import functools
import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence

import torch
from torch.nn import Module
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context

from benchmarks import humming_ranges, layers
from benchmarks.catalog import MARLIN, PLUGIN, SKEW, SKEWED, Experts, Linear, Row
from benchmarks.cells import Cell, require_finite, time_cells
from benchmarks.meter import Meter
from benchmarks.schedule import Results


def measure_layer(
    row: Row, backend: str, tokens: Sequence[int], has_extras: bool = True, meter: Meter | None = None
) -> Iterator[Results]:
    """One back end's time for each number of tokens. The extras are its host time and its cost of repacking."""
    meter = meter or Meter()
    slots = [count * (row.shape.top_k if isinstance(row.shape, Experts) else 1) for count in tokens]
    compiling = humming_ranges.only_for(slots) if backend == "humming" else contextlib.nullcontext()
    with layers.configured(row, backend, max(tokens), meter) as config:
        with layers.current(config), compiling:
            meter.release_memory()
            before, _ = meter.memory()
            built = []
            for index in range(row.copies):
                built.append(layers.create(row.shape, index, config, row, meter.device))
                layers.repack(built[-1], meter.device)
            meter.release_memory()
            facts = {
                "card": meter.card(),
                "method": layers.method_name(built[0], backend),
                "checkpoint_bytes": row.checkpoint_bytes,
                "weight_bytes": (meter.memory()[0] - before) // row.copies,
            }
            # The most tokens come first, so that work buffers never grow again.
            cells = {count: _make_cell(row, built, count, meter.device) for count in sorted(tokens, reverse=True)}
            with set_forward_context(None, config):
                require_finite(cells)
        meter.release_memory()
        yield facts

        with layers.current(config), compiling:
            with set_forward_context(None, config):
                yield from time_cells(cells, meter)
                if has_extras:
                    yield {"host_us": round(meter.host_microseconds(cells[min(tokens)].calls[0]), 1)}
            if has_extras and isinstance(row.shape, Experts) and backend in (PLUGIN, MARLIN):
                yield _measure_repack(row, config, meter)
        meter.release_memory()  # the graphs' memory, for the jobs that are still to be timed


def _make_cell(row: Row, built: Sequence[Module], tokens: int, device: torch.device) -> Cell:
    """Calls differ in their weights or their routing, so that none finds its weights in L2."""
    shape = row.shape
    torch.manual_seed(tokens)  # every back end gets the same routing
    if isinstance(shape, Linear):
        x = torch.randn(tokens, shape.columns, device=device)
        moved = row.checkpoint_bytes + x.itemsize * tokens * (shape.rows + shape.columns)
        return Cell([functools.partial(layer, x) for layer in built], moved, 2 * tokens * shape.weights)

    x = torch.randn(tokens, shape.hidden, device=device)
    routings = [torch.randn(tokens, shape.experts, device=device) for _ in range(16 if tokens <= 64 else 2)]
    if row.variant == SKEWED:
        for logits in routings:
            logits[:, ::10] += SKEW
    used = statistics.mean(len(logits.topk(shape.top_k).indices.unique()) for logits in routings)
    return Cell(
        [functools.partial(built[0], hidden_states=x, router_logits=logits) for logits in routings],
        round(row.checkpoint_bytes * used / shape.experts) + 2 * x.nbytes,
        2 * tokens * shape.top_k * shape.weights // shape.experts,
    )


def _measure_repack(row: Row, config: VllmConfig, meter: Meter) -> Results:
    """On a second layer, so that nothing compiles."""
    layer = layers.create(row.shape, 1, config, row, meter.device)
    meter.release_memory()
    before, _ = meter.memory()
    seconds = meter.seconds(functools.partial(layers.repack, layer, meter.device))
    return {"repack_seconds": round(seconds, 4), "repack_extra_bytes": meter.memory()[1] - before}


def measure_cold_start(row: Row, meter: Meter | None = None) -> Iterator[Results]:
    """The time to make a model's first block ready with an empty kernel cache, and its second block after that.

    It needs a process to itself.
    """
    assert isinstance(row.shape, Experts)
    meter = meter or Meter()
    shapes: list[Experts | Linear] = [*row.shape.attention, row.shape]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MOE_QUANT_CACHE_DIR"] = cache
        with layers.configured(row, PLUGIN, 1, meter) as config, layers.current(config):
            built = [layers.create(shape, index, config, row, meter.device) for index, shape in enumerate(2 * shapes)]
            method = layers.method_name(built[-1], PLUGIN)
            meter.synchronize()
            yield {"card": meter.card(), "row": row.name, "method": method}

            seconds = [meter.seconds(functools.partial(layers.repack, layer, meter.device)) for layer in built]
            yield {
                "first_block_seconds": round(sum(seconds[: len(shapes)]), 2),
                "second_block_seconds": round(sum(seconds[len(shapes) :]), 2),
                "kernels": len(os.listdir(cache)),
            }
