"""The job that measures a grouped GEMM with FP8 activations: ours on FP4 weights, or DeepGEMM's on FP8 weights."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import reference
from benchmarks.catalog import DEEP_GEMM, MASKED_COPIES, SCALE_TYPES, Grouped
from benchmarks.jobs.cells import Cell
from benchmarks.meter import Meter
from benchmarks.weights import e2m1_values
from moe_quant_plugin import ops
from moe_quant_plugin.cli.compare.workers import Results

BLOCK = 128  # columns of K that share an FP32 scale
MASKED_CAPACITY = 128  # the largest M that a masked group has room for
ERROR_LIMIT = 0.005  # The reference has the same quantized operands, and a BF16 output alone is 0.0017 from it.


class Weights(NamedTuple):
    """Random weights, and a back end's two GEMMs on them."""

    contiguous: Callable[[Tensor, Tensor, Tensor, Tensor], object]  # a, its scales, out, each row's group
    masked: Callable[[Tensor, Tensor, Tensor, Tensor, int], object]  # a, its scales, out, counts, expected M
    exact: Callable[[int], Tensor]  # one group in float64
    bytes: int


def _random_fp8(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16).to(torch.float8_e4m3fn)


def _random_scales(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32).uniform_(0.01, 0.03)


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    """A matrix in float64, from scales that each cover a block of it."""
    blocks = values.float().double().view(len(scales), -1, scales.shape[1], values.shape[1] // scales.shape[1])
    return (blocks * scales.double()[:, None, :, None]).reshape(values.shape)


def _plugin_weights(shape: Grouped, scale_type: str) -> Weights:
    codes = torch.randint(256, (shape.groups, shape.n, shape.k // 2), dtype=torch.uint8)
    if scale_type == "E8M0":
        scales = torch.randint(118, 122, (shape.groups, shape.n, shape.k // 32), dtype=torch.uint8)
    else:
        scales = _random_scales(shape.groups, shape.n, shape.k // BLOCK)
    packed = ops.pack_fp8_fp4(codes, scales)

    def exact(group: int) -> Tensor:
        values = e2m1_values(codes[group])
        return _scaled(values, torch.exp2(scales[group].double() - 127) if scale_type == "E8M0" else scales[group])

    return Weights(
        lambda a, a_scales, out, ids: ops.grouped_gemm_contiguous(a, a_scales, packed, ids, out=out),
        lambda a, a_scales, out, counts, m: ops.grouped_gemm_masked(a, a_scales, packed, counts, m, out=out),
        exact,
        codes.nbytes + scales.nbytes,
    )


def _deep_gemm_weights(shape: Grouped) -> Weights:
    from vllm.utils import deep_gemm  # here, since vLLM takes long to import

    values = _random_fp8(shape.groups, shape.n, shape.k)
    scales = _random_scales(shape.groups, shape.n // BLOCK, shape.k // BLOCK)
    contiguous, masked = deep_gemm.m_grouped_fp8_gemm_nt_contiguous, deep_gemm.fp8_m_grouped_gemm_nt_masked
    return Weights(
        lambda a, a_scales, out, ids: contiguous((a, a_scales), (values, scales), out, ids),
        lambda a, a_scales, out, counts, m: masked((a, a_scales), (values, scales), out, counts, m),
        lambda group: _scaled(values[group], scales[group]),
        values.nbytes + scales.nbytes,
    )


def _make_cell(shape: Grouped, copies: Sequence[Weights], m: int) -> tuple[Cell, float]:
    """The cell for `m` rows a group, and its error in a sample of the first and last groups' rows."""
    torch.manual_seed(m)
    total = shape.groups * m
    size = (shape.groups, max(m, MASKED_CAPACITY)) if shape.is_masked else (total,)
    a, out = _random_fp8(*size, shape.k), torch.full((*size, shape.n), math.nan, dtype=torch.bfloat16)
    a_scales = _random_scales(*size, shape.k // BLOCK).mT.contiguous().mT  # M-major, or DeepGEMM would transpose them
    if shape.is_masked:
        counts = torch.full((shape.groups,), m, dtype=torch.int32)
        calls = [functools.partial(weights.masked, a, a_scales, out, counts, m) for weights in copies]
    else:
        ids = torch.arange(total, dtype=torch.int32) // m
        calls = 2 * [functools.partial(copies[0].contiguous, a, a_scales, out, ids)]
    calls[0]()

    errors = []
    for group in (0, shape.groups - 1):
        start, step = 0 if shape.is_masked else group * m, max(1, m // 16 - 1)
        sample = slice(start + (m - 1) % step, start + m, step)  # ends on the group's last row
        x, x_scales, got = ((part[group] if shape.is_masked else part)[sample] for part in (a, a_scales, out))
        expected = _scaled(x, x_scales) @ copies[0].exact(group).T
        errors.append(reference.check(got, expected, ERROR_LIMIT, f"the output of group {group} at M = {m}"))
    row_bytes = shape.k + 4 * shape.k // BLOCK + 2 * shape.n
    return Cell(m, calls, copies[0].bytes + total * row_bytes, 2 * total * shape.n * shape.k), max(errors)


def measure_grouped(
    shape: Grouped, backend: str, tokens: Sequence[int], meter: Meter | None = None
) -> Iterator[Results]:
    """One back end's time and error at each M of a group."""
    meter = meter or Meter()
    torch.manual_seed(0)
    with meter.device:
        copies = [
            _deep_gemm_weights(shape) if backend == DEEP_GEMM else _plugin_weights(shape, SCALE_TYPES[backend])
            for _ in range(MASKED_COPIES if shape.is_masked else 1)
        ]
        cells = [_make_cell(shape, copies, m) for m in sorted(tokens)]
    meter.release_memory()
    yield {"card": meter.card()}

    yield {"cells": [cell.time(meter) | {"relative_error": error} for cell, error in cells]}
