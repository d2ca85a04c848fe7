"""Runs the grouped GEMMs on guarded memory, and holds their results to a float64 reference."""

import torch

from kernel_runs import GROUPED_TILES, assert_within, multiply_fp8, plan_gemm, put
from matrices import fp8_rows, random_fp4
from moe_quant_plugin import ops
from moe_quant_plugin.kernels import dispatch, specs
from moe_quant_plugin.ops import launches
from moe_quant_plugin.ops.grouped import check_grouped

LARGE = GROUPED_TILES[-1]


def run(device, a, a_scales, weights, index, tile=None, expected_rows=128):
    spec = specs.MASKED if a.dim() == 3 else specs.CONTIGUOUS
    packed, a, index = put(device, weights._packed), device.copy(a), device.copy(index)
    a_scales, out = put(device, a_scales), device.empty((*a.shape[:-1], packed.layout.rows), torch.bfloat16)
    check_grouped(out, a, a_scales, index, spec, packed)
    if tile:
        plan = plan_gemm(device, packed.layout, tile, spec)
    else:
        plan = dispatch.grouped_plan(packed.layout.key, spec, device.card, len(packed.codes), expected_rows)
        assert plan.kernel in dispatch.grouped_kernels(packed.layout, device.card)
    device.load([plan.kernel])
    launches.grouped(device, a, a_scales, packed, index, out, plan)
    return out.cpu()


def check(out, x, weights, ids):
    """`ids` has the group of each row of `x`. Other rows must still be poison."""
    for group, matrix in enumerate(weights):
        assert_within(out[ids == group], *multiply_fp8(x[ids == group], matrix))
    assert (out[(ids < 0) | (ids >= len(weights))].view(torch.int16) == -1).all()


def check_contiguous(device, ids, scale, rows, columns, tile=LARGE, groups=3):
    codes, scales, weights = random_fp4(groups, rows, columns, scale)
    a, a_scales, x = fp8_rows(len(ids), columns)
    check(run(device, a, a_scales, ops.pack_fp8_fp4(codes, scales), ids, tile), x, weights, ids)


def check_masked(device, scale, tile, transposed=False):
    capacity = tile.block_m + 9
    counts = torch.tensor([1, 0, capacity, 17, -3, capacity + 50], dtype=torch.int32)
    codes, scales, weights = random_fp4(6, 72, 256, scale)
    a, a_scales, x = (t.unflatten(0, (6, -1)) for t in fp8_rows(6 * capacity, 256))
    ids = torch.where(torch.arange(capacity) < counts[:, None], torch.arange(6)[:, None], -1)
    a_scales[ids < 0] = torch.nan
    a_scales = a_scales.mT.contiguous().mT if transposed else a_scales
    check(run(device, a, a_scales, ops.pack_fp8_fp4(codes, scales), counts, tile), x, weights, ids)
