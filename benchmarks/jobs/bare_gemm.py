"""The job that measures an FP8 GEMM on activations that are already FP8: `ops.fp8_gemm`, or `torch._scaled_mm`."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from benchmarks import reference
from benchmarks.catalog import FP8_GEMM, Row
from benchmarks.jobs.cells import Cell
from benchmarks.meter import Meter
from moe_quant_plugin import ops
from moe_quant_plugin.cli.compare.shapes import Linear
from moe_quant_plugin.cli.compare.workers import Results

ERROR_LIMIT = 0.01  # The reference has the same FP8 operands, so the error is mostly that of the BF16 output.


def _random_operand(rows: int, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """K-major E4M3 values, and a scale for each row."""
    values = torch.randn(rows, k, dtype=torch.bfloat16, device=device).to(torch.float8_e4m3fn)
    return values, torch.empty(rows, dtype=torch.float32, device=device).uniform_(0.01, 0.03)


def _scaled_mm(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    """With the arguments of `ops.fp8_gemm`."""
    return torch._scaled_mm(a, b.T, a_scales.view(-1, 1), b_scales.view(1, -1), out_dtype=torch.bfloat16)


def measure_bare_gemm(row: Row, backend: str, tokens: Sequence[int], meter: Meter | None = None) -> Iterator[Results]:
    """One GEMM's time and error at each M."""
    shape, meter = row.shape, meter or Meter()
    assert isinstance(shape, Linear)
    if backend == FP8_GEMM:
        ops.prepare_fp8_gemm(meter.device)
    gemm = ops.fp8_gemm if backend == FP8_GEMM else _scaled_mm
    torch.manual_seed(0)
    weights = [_random_operand(shape.n, shape.k, meter.device) for _ in range(row.copies)]
    cells = []
    for m in sorted(tokens):
        a, a_scales = _random_operand(m, shape.k, meter.device)
        calls = [functools.partial(gemm, a, b, a_scales, b_scales) for b, b_scales in weights]
        b, b_scales = weights[0]
        expected = a.float() @ b.float().T * a_scales[:, None] * b_scales
        error = reference.check(calls[0](), expected, ERROR_LIMIT, f"the output for {m} tokens")
        moved = row.checkpoint_bytes + a.nbytes + a_scales.nbytes + 2 * m * shape.n
        cells.append((Cell(m, calls, moved, 2 * m * shape.weights, sweeps_l2=True), error))
    meter.release_memory()
    yield {"card": meter.card()}

    yield {"cells": [cell.time(meter) | {"relative_error": error} for cell, error in cells]}
