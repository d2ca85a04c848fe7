"""INT4 and MXFP8 weights with activations quantized to FP8. Their 16-bit or E8M0 scales multiply the accumulators."""

from dataclasses import replace

import pytest
import torch

import quantized_runs
from host import H100
from kernel_runs import WGMMA, Layer, randn, route, route_to_each_m_step, run_linear
from matrices import BF16, FP16, FP32, Scheme, build
from moe_quant_plugin import ops
from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.kernels import specs
from moe_quant_plugin.kernels.mainloops import tiles_for

GPTQ, AWQ, MXFP8 = Scheme("int4", BF16, 128), Scheme("int4", FP16, 128, zeros=True), Scheme("mxfp8", BF16, 32)
CHANNEL = Scheme("int4", FP16)


def tiles(scheme, of_experts=False):
    form = ops.pack(scheme.random(1, 8, 256)[0], scheme.dtype, activations="fp8").layout.format
    up = specs.moe_specs("silu", True, specs.experts_fp8(form))[0]
    return tiles_for(form, up if of_experts else specs.LINEAR_FP8, H100)


def check_linear(device, matrix, weights, x, tile=WGMMA):
    packed = ops.pack(matrix, x.dtype, activations="fp8")
    quantized_runs.check_linear(device, x, packed, weights[0], randn(matrix.rows, dtype=x.dtype), tile=tile)


@pytest.mark.parametrize(("scheme", "tile"), [(one, tile) for one in (GPTQ, MXFP8) for tile in tiles(one)], ids=str)
def test_each_tile_with_ragged_edges_and_any_number_of_stages(device, scheme, tile):
    for columns in (136, 1416):
        x = randn(tile.block_m + 3, columns, dtype=BF16)
        check_linear(device, *scheme.random(1, tile.block_n + 20, columns), x, tile)


@pytest.mark.parametrize(
    "scheme",
    [
        AWQ,
        CHANNEL,
        replace(CHANNEL, zeros=True),
        replace(GPTQ, group=256, scale_dtype=FP32),
        replace(MXFP8, dtype=FP16),
        replace(MXFP8, dtype=FP16, unruly=True),
    ],
    ids=str,
)
def test_each_kind_of_weight_scales(device, scheme):
    check_linear(device, *scheme.random(1, 70, 1000), randn(5, 1000, dtype=scheme.dtype))


@pytest.mark.parametrize("has_zeros", [False, True])
def test_every_int4_code_with_every_zero_point_is_exact(device, has_zeros):
    """One-hot activations of 448 are exact in FP8, and read the weights out."""
    codes = ((torch.arange(256) * 7 // 3 + torch.arange(17 * 16)[:, None]) % 16)[None]
    scales = torch.tensor([2.0**-6, -(2.0**-3)], dtype=FP16).expand(1, 17 * 16, 2)
    zeros = (torch.arange(17 * 16) // 16).byte()[None, :, None].expand(scales.shape) if has_zeros else None
    matrix, weights = build("int4", codes, scales, zeros=zeros, group=128)
    packed, x = ops.pack(matrix, FP16, activations="fp8"), 448 * torch.eye(256, dtype=FP16)[::3]
    assert packed.layout.policy.activations.is_fp8
    assert torch.equal(run_linear(device, device.copy(x), packed, tile=WGMMA).cpu().double(), x.double() @ weights[0].T)


def test_mxfp8_scales_as_far_apart_as_they_may_be_are_exact(device):
    codes = torch.randint(0x7F, (1, 125, 64), generator=torch.Generator().manual_seed(0)) | 8  # none is subnormal
    exponents = torch.stack([torch.full((125,), 190), 190 - torch.arange(125)], -1).byte()[None]
    matrix, weights = build("mxfp8", codes.clamp(max=0x7E), exponents, group=32)
    packed, x = ops.pack(matrix, BF16, activations="fp8"), 448 * torch.eye(64, dtype=BF16)[::5]
    assert not packed.layout.notes
    assert torch.equal(run_linear(device, device.copy(x), packed, tile=WGMMA).cpu().double(), x.double() @ weights[0].T)


@pytest.mark.parametrize(
    ("scheme", "tile"),
    [
        *((one, tile) for one in (GPTQ, MXFP8) for tile in tiles(one, of_experts=True)),
        (AWQ, WGMMA),
        (AWQ, tiles(AWQ, of_experts=True)[-1]),
        *((CHANNEL, tile) for tile in tiles(CHANNEL, of_experts=True)[1::2]),
    ],
    ids=str,
)
def test_experts_on_each_m_step_and_sizes_that_fit_no_block(device, scheme, tile):
    weights, ids = route_to_each_m_step(tile)
    layer = Layer.random(scheme, int(ids.max()) + 1, 320, 160, has_bias=True, activations="fp8")
    quantized_runs.check_moe(device, layer, randn(len(ids), 320, dtype=scheme.dtype), weights, ids, tile)


def test_experts_with_zero_points_in_only_one_matrix(device):
    layer = Layer.random(AWQ, 3, 256, 256, activations="fp8")
    layer.w2 = replace(AWQ, zeros=False).random(3, 256, 256)
    quantized_runs.check_moe(device, layer, randn(9, 256, dtype=FP16), *route(9, 3, 2), WGMMA)


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [
        (replace(GPTQ, group=64), "whole runs of 128 columns"),
        (replace(GPTQ, offset=24), "whole runs of 128 columns"),
        (replace(GPTQ, shuffled=True), "whole runs of 128 columns"),
        (replace(MXFP8, offset=16), "the 32 columns of an FP8 MMA"),
        (Scheme("int8", BF16, 128), "only FP8, MXFP8, MXFP4 and INT4"),
    ],
    ids=str,
)
def test_weights_that_cannot_take_fp8_say_why(scheme, reason):
    layout = ops.pack(scheme.random(1, 8, 256)[0], BF16, activations="fp8").layout
    assert layout.policy.activations is ActivationFormat.A16
    assert reason in layout.notes[-1]
