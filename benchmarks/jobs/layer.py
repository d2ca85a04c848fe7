"""The jobs that measure single vLLM layers."""

import contextlib
import functools
import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Module
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context

from benchmarks import reference
from benchmarks.catalog import MARLIN, PLUGIN, Model, Row
from benchmarks.jobs import humming_ranges, vllm_layers
from benchmarks.jobs.cells import Cell
from benchmarks.meter import Meter
from moe_quant_plugin.cli.compare import compat, single_layers
from moe_quant_plugin.cli.compare.shapes import Experts, Linear
from moe_quant_plugin.cli.compare.workers import Results

Inputs = tuple[Tensor, Tensor | None]  # the activations and router logits of a cell's first call


def measure_layer(
    row: Row, backend: str, tokens: Sequence[int], has_extras: bool = True, meter: Meter | None = None
) -> Iterator[Results]:
    """One back end's time and error at each token count. The extras are its host time and its cost of repacking."""
    meter = meter or Meter()
    slots = [count * (row.shape.top_k if isinstance(row.shape, Experts) else 1) for count in tokens]
    compiling = humming_ranges.only_for(slots) if backend == "humming" else contextlib.nullcontext()
    with vllm_layers.configured(row, backend, max(tokens), meter) as config:
        with compat.loading(config), compiling:
            before, _ = meter.memory()
            layers = []
            for index in range(row.copies):
                layers.append(vllm_layers.create(row, row.shape, index, config, meter.device))
                single_layers.repack(layers[-1], meter.device)
            facts = {
                "card": meter.card(),
                "method": vllm_layers.kernel_name(layers[0], backend),
                "weight_bytes": (meter.memory()[0] - before) // row.copies,
            }
            cells, inputs = zip(*(_make_cell(row, layers, m, meter.device) for m in sorted(set(tokens))), strict=True)
            with set_forward_context(None, config):
                for cell in reversed(cells):  # the most tokens first, so that workspaces grow only once
                    cell.warm_up()
        meter.release_memory()
        yield facts

        with compat.loading(config), compiling:
            with set_forward_context(None, config):
                results: Results = {"cells": [cell.time(meter) for cell in cells]}
                if has_extras:
                    results["host_us"] = round(meter.host_microseconds(cells[0].calls[0]), 1)
                # After the timing, since the reference's arithmetic could lower the card's clock.
                for timed, error in zip(results["cells"], _check(row, cells, inputs), strict=True):
                    timed["relative_error"] = error
            if has_extras and isinstance(row.shape, Experts) and backend in (PLUGIN, MARLIN):
                results |= _measure_repack(row, config, meter)
        meter.release_memory()
        yield results


def _make_cell(row: Row, layers: Sequence[Module], tokens: int, device: torch.device) -> tuple[Cell, Inputs]:
    shape, draw_logits = row.shape, functools.partial(reference.random_logits, row)
    calls, x, routings = single_layers.make_calls(layers, shape, tokens, device, draw_logits)
    if isinstance(shape, Linear):
        moved = row.checkpoint_bytes + x.itemsize * tokens * (shape.n + shape.k)
        return Cell(tokens, calls, moved, 2 * tokens * shape.weights, sweeps_l2=True), (x, None)
    used = statistics.mean(len(reference.route(shape, logits)[1].unique()) for logits in routings)
    moved = round(row.checkpoint_bytes * used / shape.experts) + 2 * x.nbytes
    return Cell(tokens, calls, moved, 2 * tokens * shape.top_k * shape.weights // shape.experts), (x, routings[0])


def _check(row: Row, cells: Sequence[Cell], inputs: Sequence[Inputs]) -> list[float]:
    """The error of each cell's first call. The reference takes all cells together, to dequantize each expert once."""
    x, logits = zip(*inputs, strict=True)
    expected = reference.expected_output(row, torch.cat(x), None if logits[0] is None else torch.cat(logits))
    limit, width = reference.ERROR_LIMITS[row.arithmetic], expected.shape[1]
    return [
        # A back end may pad the hidden size, and vLLM's gpt-oss cuts the padding off in the same way.
        reference.check(cell.calls[0]()[:, :width], part, limit, f"the output for {cell.tokens} tokens")
        for cell, part in zip(cells, expected.split([cell.tokens for cell in cells]), strict=True)
    ]


def _measure_repack(row: Row, config: VllmConfig, meter: Meter) -> Results:
    """On a second layer, so that nothing compiles."""
    layer = vllm_layers.create(row, row.shape, 1, config, meter.device)
    before, _ = meter.memory()
    seconds = meter.seconds(functools.partial(single_layers.repack, layer, meter.device))
    return {"repack_seconds": round(seconds, 4), "repack_extra_bytes": meter.memory()[1] - before}


def measure_cold_start(row: Row, meter: Meter | None = None) -> Iterator[Results]:
    """The time to make a model's first block ready with an empty kernel cache, and its second block after that.

    It needs a process to itself, in which no kernel is loaded yet.
    """
    assert isinstance(row.shape, Model)
    meter = meter or Meter()
    shapes: list[Experts | Linear] = [*row.shape.attention, row.shape]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MOE_QUANT_CACHE_DIR"] = cache
        with vllm_layers.configured(row, PLUGIN, 1, meter) as config, compat.loading(config):
            layers = [vllm_layers.create(row, shape, i, config, meter.device) for i, shape in enumerate(2 * shapes)]
            meter.synchronize()
            yield {"card": meter.card(), "row": row.name}

            seconds = [meter.seconds(functools.partial(single_layers.repack, layer, meter.device)) for layer in layers]
            yield {
                "methods": sorted({vllm_layers.kernel_name(layer, PLUGIN) for layer in layers}),
                "first_block_seconds": round(sum(seconds[: len(shapes)]), 2),
                "second_block_seconds": round(sum(seconds[len(shapes) :]), 2),
                "kernels": len(os.listdir(cache)),
            }
