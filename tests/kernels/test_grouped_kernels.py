"""The FP8xFP4 grouped GEMM in both forms, with both kinds of scale."""

from dataclasses import replace

import pytest
import torch

from kernel_runs import FP8_SUM_ERROR, assert_within, put, require
from matrices import fp8_rows, random_fp4
from moe_quant_plugin import dispatch, kernels, ops
from moe_quant_plugin.layouts.layout import ScaleType
from moe_quant_plugin.ops import launches
from moe_quant_plugin.ops.grouped import check_grouped

each_scale = pytest.mark.parametrize("scale", ["fp32", "e8m0"])
each_tile = pytest.mark.parametrize("tile", dispatch.FP8_TILES, ids=str)
LARGE = dispatch.FP8_TILES[-1]


def run(device, a, a_scales, weights, index, tile):
    require(device, tile)
    role = kernels.MASKED if a.dim() == 3 else kernels.CONTIGUOUS
    packed, a, index = put(device, weights._packed), device.copy(a), device.copy(index)
    a_scales = device.copy(a_scales) if a_scales.is_contiguous() else device.copy(a_scales.mT).mT
    out = device.empty((*a.shape[:-1], packed.layout.rows), torch.bfloat16)
    check_grouped(out, a, a_scales, index, role, packed)
    gemm = dispatch.plan_gemm(packed.layout, tile, role, device.card)
    device.load([gemm.kernel])
    launches.grouped(device, a, a_scales, packed, index, out, gemm)
    return out.cpu()


def check(out, x, weights, ids):
    """`ids` has the group of each row of `x`. Other rows must still be poison."""
    for group, matrix in enumerate(weights):
        rows = x[ids == group]
        assert_within(out[ids == group], rows @ matrix.T, FP8_SUM_ERROR * rows.abs() @ matrix.abs().T)
    assert (out[(ids < 0) | (ids >= len(weights))].view(torch.int16) == -1).all()


def check_contiguous(device, ids, scale, rows, columns, tile=LARGE, groups=3):
    codes, scales, weights = random_fp4(groups, rows, columns, scale)
    a, a_scales, x = fp8_rows(len(ids), columns)
    check(run(device, a, a_scales, ops.pack_fp8_fp4(codes, scales), ids, tile), x, weights, ids)


@each_scale
@each_tile
def test_contiguous_groups_of_each_width_with_padding(device, scale, tile):
    step = tile.tokens // tile.widths
    counts = torch.tensor([tile.tokens + 1, 0, *range(step + 1, tile.tokens, step)])
    padded = [torch.where(torch.arange(-(-n // 128) * 128) < n, group, -1) for group, n in enumerate(counts.tolist())]
    check_contiguous(device, torch.cat(padded).int(), scale, 264, 384, tile, len(counts))


@pytest.mark.parametrize("order", ["unaligned", "shuffled", "only padding", "empty"])
def test_contiguous_rows_in_any_order(device, order):
    ids = {
        "unaligned": torch.arange(3).repeat_interleave(torch.tensor([5, 140, 17])),
        "shuffled": torch.randint(-1, 5, (150,), generator=torch.Generator().manual_seed(0)),
        "only padding": torch.full((130,), -1),
        "empty": torch.zeros(0),
    }[order]
    check_contiguous(device, ids.int(), "e8m0", 70, 128)


@each_scale
def test_more_stages_and_tiles_than_a_block_holds(device, scale):
    device.card = replace(device.card, sms=2)
    check_contiguous(device, torch.arange(3).repeat_interleave(128).int(), scale, 264, 128 * 13)


@each_scale
@each_tile
@pytest.mark.parametrize("transposed", [False, True], ids=["rows", "columns"])
def test_masked(device, scale, tile, transposed):
    capacity = tile.tokens + 9
    counts = torch.tensor([1, 0, capacity, 17, -3, capacity + 50], dtype=torch.int32)
    codes, scales, weights = random_fp4(6, 72, 256, scale)
    a, a_scales, x = (t.unflatten(0, (6, -1)) for t in fp8_rows(6 * capacity, 256))
    ids = torch.where(torch.arange(capacity) < counts[:, None], torch.arange(6)[:, None], -1)
    a_scales[ids < 0] = torch.nan
    a_scales = a_scales.mT.contiguous().mT if transposed else a_scales
    check(run(device, a, a_scales, ops.pack_fp8_fp4(codes, scales), counts, tile), x, weights, ids)


@pytest.mark.filterwarnings("ignore:These weights take a slower")
@pytest.mark.parametrize(
    ("span", "scale_type"), [(26, ScaleType.EXPONENT), (27, ScaleType.FLOAT), (40, ScaleType.FLOAT)]
)
def test_every_code_at_every_exponent_is_exact(device, span, scale_type):
    """One-hot activations read the converted weights out."""
    codes = (torch.arange(128) + torch.arange(span + 1)[:, None]) % 16
    exponents = torch.full((span + 1, 4), 127)
    exponents[:, 1] -= torch.arange(span + 1)
    exponents[:, 3], codes[:, 96:] = 0, codes[:, 96:] & 8  # a block of zeros may have any scale
    packed_codes, scales, weights = random_fp4(1, span + 1, 128, "e8m0", codes[None], exponents[None])
    packed = ops.pack_fp8_fp4(packed_codes, scales)
    assert packed._packed.layout.format.scale_type is scale_type
    a, ids = torch.eye(128).to(torch.float8_e4m3fn), torch.zeros(128, dtype=torch.int32)
    assert torch.equal(run(device, a, torch.ones(128, 1), packed, ids, LARGE).double(), weights[0].T)


@each_scale
def test_the_error_of_long_sums_stays_at_bf16_rounding(device, scale):
    codes, scales, weights = random_fp4(1, 64, 7168, scale)
    a, a_scales, x = fp8_rows(16, 7168)
    out = run(device, a, a_scales, ops.pack_fp8_fp4(codes, scales), torch.zeros(16, dtype=torch.int32), LARGE)
    expected = x @ weights[0].T
    assert (out.double() - expected).norm() <= 1.05 * (expected.bfloat16().double() - expected).norm()
