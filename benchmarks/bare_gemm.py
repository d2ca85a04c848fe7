"""The job that measures an FP8 GEMM on activations that are already FP8: `ops.fp8_gemm`, or `torch._scaled_mm`."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from benchmarks.catalog import FP8_GEMM, Linear, Row
from benchmarks.cells import Cell, require_finite, time_cells
from benchmarks.meter import Meter
from benchmarks.schedule import Results
from moe_quant_plugin import ops


def random_operand(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Row-major E4M3 values, and a scale for each row."""
    values = torch.randn(rows, columns, dtype=torch.bfloat16, device=device).to(torch.float8_e4m3fn)
    return values, torch.empty(rows, dtype=torch.float32, device=device).uniform_(0.01, 0.03)


def scaled_mm(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    """With the arguments of `ops.fp8_gemm`."""
    return torch._scaled_mm(a, b.T, a_scales.view(-1, 1), b_scales.view(1, -1), out_dtype=torch.bfloat16)


def measure_bare_gemm(row: Row, backend: str, tokens: Sequence[int], meter: Meter | None = None) -> Iterator[Results]:
    """One GEMM's time for each number of tokens."""
    shape, meter = row.shape, meter or Meter()
    assert isinstance(shape, Linear)
    if backend == FP8_GEMM:
        ops.prepare_fp8_gemm(meter.device)
    gemm = ops.fp8_gemm if backend == FP8_GEMM else scaled_mm
    torch.manual_seed(0)
    weights = [random_operand(shape.rows, shape.columns, meter.device) for _ in range(row.copies)]
    cells = {}
    for count in tokens:
        a, a_scales = random_operand(count, shape.columns, meter.device)
        calls = [functools.partial(gemm, a, b, a_scales, b_scales) for b, b_scales in weights]
        moved = row.checkpoint_bytes + a.nbytes + a_scales.nbytes + 2 * count * shape.rows
        cells[count] = Cell(calls, moved, 2 * count * shape.weights)
    require_finite(cells)
    meter.release_memory()
    yield {"card": meter.card()}

    yield from time_cells(cells, meter)
