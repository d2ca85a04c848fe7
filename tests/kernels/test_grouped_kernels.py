"""The FP8xFP4 grouped GEMM in both forms, with both kinds of scale."""

from dataclasses import replace

import pytest
import torch

from grouped_runs import LARGE, check_contiguous, check_masked, run
from kernel_runs import GROUPED_TILES
from matrices import fp8_rows, random_fp4
from moe_quant_plugin import ops
from moe_quant_plugin.formats.layout import ScaleType

each_scale = pytest.mark.parametrize("scale", ["fp32", "e8m0"])
each_tile = pytest.mark.parametrize("tile", GROUPED_TILES, ids=str)


@each_scale
@each_tile
def test_contiguous_groups_of_each_m_step_with_padding(device, scale, tile):
    step = tile.m_step
    counts = torch.tensor([tile.block_m + 1, 0, *range(step + 1, tile.block_m, step)])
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
@each_tile
def test_more_stages_and_tiles_than_a_block_holds(device, scale, tile):
    device.card = replace(device.card, sms=2)
    check_contiguous(device, torch.arange(3).repeat_interleave(128).int(), scale, 264, 128 * 13, tile)


@each_scale
@each_tile
@pytest.mark.parametrize("transposed", [False, True], ids=["rows", "columns"])
def test_masked(device, scale, tile, transposed):
    check_masked(device, scale, tile, transposed)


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
