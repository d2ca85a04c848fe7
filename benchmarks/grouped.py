"""The job that measures a grouped GEMM with FP8 activations: ours on FP4 weights, or DeepGEMM's on FP8 weights."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.catalog import DEEP_GEMM, MASKED_COPIES, SCALE_TYPES, Grouped
from benchmarks.meter import Meter
from benchmarks.schedule import Results
from moe_quant_plugin import ops

BLOCK = 128  # columns that share an FP32 scale
MASKED_CAPACITY = 128  # rows that a group has room for
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Weights(NamedTuple):
    """Random weights, and a back end's two GEMMs on them."""

    contiguous: Callable[[Tensor, Tensor, Tensor, Tensor], object]  # a, its scales, out, each row's group
    masked: Callable[[Tensor, Tensor, Tensor, Tensor, int], object]  # a, its scales, out, counts, expected rows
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
    codes = torch.randint(256, (shape.groups, shape.rows, shape.columns // 2), dtype=torch.uint8)
    if scale_type == "E8M0":
        scales = torch.randint(118, 122, (shape.groups, shape.rows, shape.columns // 32), dtype=torch.uint8)
    else:
        scales = _random_scales(shape.groups, shape.rows, shape.columns // BLOCK)
    packed = ops.pack_fp8_fp4(codes, scales)

    def exact(group: int) -> Tensor:
        nibbles = torch.stack([codes[group] & 15, codes[group] >> 4], -1).flatten(1)
        values = torch.tensor([*E2M1, *(-size for size in E2M1)])[nibbles.int()]
        return _scaled(values, torch.exp2(scales[group].double() - 127) if scale_type == "E8M0" else scales[group])

    return Weights(
        lambda a, a_scales, out, ids: ops.grouped_gemm_contiguous(a, a_scales, packed, ids, out=out),
        lambda a, a_scales, out, counts, rows: ops.grouped_gemm_masked(a, a_scales, packed, counts, rows, out=out),
        exact,
        codes.nbytes + scales.nbytes,
    )


def _deep_gemm_weights(shape: Grouped) -> Weights:
    from vllm.utils import deep_gemm  # here, since vLLM takes long to import

    values = _random_fp8(shape.groups, shape.rows, shape.columns)
    scales = _random_scales(shape.groups, shape.rows // BLOCK, shape.columns // BLOCK)
    contiguous, masked = deep_gemm.m_grouped_fp8_gemm_nt_contiguous, deep_gemm.fp8_m_grouped_gemm_nt_masked
    return Weights(
        lambda a, a_scales, out, ids: contiguous((a, a_scales), (values, scales), out, ids),
        lambda a, a_scales, out, counts, rows: masked((a, a_scales), (values, scales), out, counts, rows),
        lambda group: _scaled(values[group], scales[group]),
        values.nbytes + scales.nbytes,
    )


def _make_cell(shape: Grouped, copies: Sequence[Weights], rows: int) -> tuple[Sequence[Callable[[], object]], Results]:
    """The calls of one graph for `rows` rows a group, and what one of them moves, computes and gets wrong."""
    torch.manual_seed(rows)
    total = shape.groups * rows
    size = (shape.groups, max(rows, MASKED_CAPACITY)) if shape.is_masked else (total,)
    a, out = _random_fp8(*size, shape.columns), torch.full((*size, shape.rows), math.nan, dtype=torch.bfloat16)
    a_scales = _random_scales(*size, shape.columns // BLOCK).mT.contiguous().mT  # or DeepGEMM would transpose them
    if shape.is_masked:
        counts = torch.full((shape.groups,), rows, dtype=torch.int32)
        calls = [functools.partial(weights.masked, a, a_scales, out, counts, rows) for weights in copies]
    else:
        ids = torch.arange(total, dtype=torch.int32) // rows
        calls = 2 * [functools.partial(copies[0].contiguous, a, a_scales, out, ids)]
    calls[0]()

    errors = []
    for group in (0, shape.groups - 1):
        start, step = 0 if shape.is_masked else group * rows, max(1, rows // 16 - 1)
        sample = slice(start + (rows - 1) % step, start + rows, step)  # ends on the group's last row
        x, x_scales, got = ((part[group] if shape.is_masked else part)[sample] for part in (a, a_scales, out))
        expected = _scaled(x, x_scales) @ copies[0].exact(group).T
        errors.append((got.double() - expected).norm(dim=1) / expected.norm(dim=1))
    if not math.isfinite(error := torch.cat(errors).max().item()):
        raise ValueError(f"the output for {rows} rows a group is not finite")
    row_bytes = shape.columns + 4 * shape.columns // BLOCK + 2 * shape.rows
    return calls, {
        "tokens": rows,
        "bytes": copies[0].bytes + total * row_bytes,
        "flops": 2 * total * shape.rows * shape.columns,
        "relative_error": float(f"{error:.3g}"),
    }


def measure_grouped(
    shape: Grouped, backend: str, tokens: Sequence[int], meter: Meter | None = None
) -> Iterator[Results]:
    """One back end's time and error for each number of rows a group."""
    meter = meter or Meter()
    torch.manual_seed(0)
    with meter.device:
        copies = [
            _deep_gemm_weights(shape) if backend == DEEP_GEMM else _plugin_weights(shape, SCALE_TYPES[backend])
            for _ in range(MASKED_COPIES if shape.is_masked else 1)
        ]
        cells = [_make_cell(shape, copies, rows) for rows in sorted(tokens)]
    meter.release_memory()
    yield {"card": meter.card()}

    timed = []
    for calls, facts in cells:
        timed.append({**facts, "us": round(meter.graph_microseconds(calls), 2)})
        yield {"cells": timed}
