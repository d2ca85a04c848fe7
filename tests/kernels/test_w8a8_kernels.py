"""FP8 weights with activations quantized to FP8, on wgmma and on mma.sync."""

from dataclasses import replace

import pytest
import torch

import quantized_runs
from host import H100
from kernel_runs import (
    RTX_4090,
    SMALL,
    WGMMA,
    Layer,
    assert_within,
    multiply,
    randn,
    route,
    route_to_each_m_step,
    run_linear,
)
from matrices import BF16, FP16, FP32, Scheme, build
from moe_quant_plugin import ops
from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.kernels import specs
from moe_quant_plugin.kernels.mainloops import tiles_for
from moe_quant_plugin.kernels.mainloops.marlin import MarlinTile
from moe_quant_plugin.kernels.mainloops.wgmma import SsTile

BLOCKS, CHANNEL = Scheme("fp8", BF16, 128, scale_dtype=FP32, block_rows=128), Scheme("fp8", BF16, scale_dtype=FP32)
TENSOR = Scheme("fp8", FP16, scale_dtype=FP32, block_rows=2**20)
FORMS = {
    scheme: ops.pack(scheme.random(1, 8, 256)[0], BF16, activations="fp8").layout.format for scheme in (BLOCKS, CHANNEL)
}
UP = specs.moe_specs("silu", True, ActivationFormat.FP8)[0]
MARLIN, SS = (
    MarlinTile(block_m=32, block_n=64, block_k=256, warps_m=1, warps_n=2, warps_k=2, stages=3),
    SsTile(block_n=256),
)


def tiles(scheme, spec=None, cards=(RTX_4090, H100)):
    form = FORMS[scheme]
    return [tile for card in cards for tile in tiles_for(form, spec or specs.LINEAR_FP8, card)]


both_loops = pytest.mark.parametrize("tile", [MARLIN, WGMMA], ids=["marlin", "wgmma"])
each_moe_loop = pytest.mark.parametrize("tile", [tiles(BLOCKS, UP)[0], WGMMA, SS], ids=str)


def check_linear(device, matrix, weights, x, tile, input_scale=None):
    packed = ops.pack(matrix, x.dtype, activations="fp8", input_scale=input_scale)
    quantized_runs.check_linear(device, x, packed, weights[0], randn(matrix.rows, dtype=x.dtype), tile=tile)


@pytest.mark.parametrize(("scheme", "tile"), [(scheme, tile) for scheme in FORMS for tile in tiles(scheme)], ids=str)
def test_each_tile_with_ragged_edges_and_any_number_of_stages(device, scheme, tile):
    for columns in (136, 1416):
        x = randn(tile.block_m + 3, columns, dtype=BF16)
        check_linear(device, *scheme.random(1, tile.block_n + 20, columns), x, tile)


@pytest.mark.parametrize("tokens", [65, 128, 200, 300])
def test_the_ss_loop_halves_the_tiles_of_a_last_wave_that_is_nearly_empty(device, tokens):
    device.card = replace(device.card, sms=4)  # so the last wave has one or two tiles, or is not halved
    check_linear(device, *BLOCKS.random(1, 5 * 256, 256), randn(tokens, 256, dtype=BF16), SS)


def test_the_ss_loop_with_two_scales_a_stage(device):
    scheme = replace(BLOCKS, offset=64)
    check_linear(device, *scheme.random(1, 300, 448), randn(150, 448, dtype=BF16), SS)


def test_only_weights_whose_panels_share_their_scales_are_direct():
    for block_rows, group, order in ((64, 128, "direct"), (32, 128, "marlin"), (128, 32, "marlin")):
        matrix, _ = replace(BLOCKS, block_rows=block_rows, group=group).random(1, 256, 256)
        layout = ops.pack(matrix, BF16, activations="fp8").layout
        assert (layout.format.order, layout.policy.activations.is_fp8) == (order, True)


@pytest.mark.parametrize("tile", [SMALL, WGMMA], ids=["marlin", "wgmma"])
def test_direct_weights_with_16_bit_activations(device, tile):
    (matrix, weights), x = BLOCKS.random(1, 150, 1000), randn(11, 1000, dtype=BF16)
    packed = ops.pack(matrix, BF16, activations="fp8")
    packed = replace(packed, layout=packed.layout.with_policy(activations=ActivationFormat.A16))
    assert_within(run_linear(device, device.copy(x), packed, tile=tile), *multiply(x, weights[0], 0, BF16))


@pytest.mark.parametrize(
    "scheme",
    [
        TENSOR,
        Scheme("fp8", FP16, 128, scale_dtype=FP32),
        Scheme("fp8", BF16, 128, scale_dtype=FP32, block_rows=128, offset=64),
        Scheme("fp8", BF16, 32, scale_dtype=FP32, block_rows=32),
    ],
    ids=str,
)
@both_loops
def test_each_kind_of_weight_scales(device, scheme, tile):
    check_linear(device, *scheme.random(1, 150, 960), randn(5, 960, dtype=scheme.dtype), tile)


@pytest.mark.parametrize("scheme", [CHANNEL, BLOCKS], ids=str)
@both_loops
def test_static_scales_that_fit_that_saturate_and_that_are_zero(device, scheme, tile):
    for input_scale in (0.011, 1e-3, 0.0):
        check_linear(device, *scheme.random(1, 40, 320), randn(7, 320, dtype=BF16), tile, input_scale)


@both_loops
def test_long_rows_of_one_sign_lose_nothing_to_the_short_fp8_accumulators(device, tile):
    codes = torch.randint(0x30, 0x40, (1, 16, 16520), generator=torch.Generator().manual_seed(0))
    x = 1 + randn(2, 16520, dtype=BF16).abs()
    x[0, -1] = 40
    check_linear(device, *build("fp8", codes, torch.full((1, 16, 1), 1e-3)), x, tile)


@pytest.mark.parametrize("group", [None, 128])
@both_loops
def test_tiny_and_zero_scales_and_rows_stay_finite(device, group, tile):
    codes = torch.randint(0x7F, (1, 32, 256), generator=torch.Generator().manual_seed(0))
    scales = torch.tensor([1e-23, 0]).repeat_interleave(16)[None, :, None].expand(1, 32, 2 if group else 1)
    x = randn(4, 256, dtype=BF16) * torch.tensor([1, 1e-38, 0, 1e20], dtype=BF16)[:, None]
    matrix, weights = build("fp8", codes, scales, group=group)
    quantized_runs.check_linear(device, x, ops.pack(matrix, BF16, activations="fp8"), weights[0], tile=tile)


@pytest.mark.parametrize("input_scale", [None, 0.01])
@both_loops
def test_a_nan_stays_in_its_row(device, tile, input_scale):
    packed = ops.pack(CHANNEL.random(1, 40, 256)[0], BF16, activations="fp8", input_scale=input_scale)
    x = randn(4, 256, dtype=BF16)
    x[2, 200] = torch.nan
    out = run_linear(device, device.copy(x), packed, tile=tile).cpu()
    assert out[2].isnan().all()
    assert out[[0, 1, 3]].isfinite().all()


@pytest.mark.parametrize("tile", tiles(BLOCKS, UP), ids=str)
def test_experts_on_sizes_that_fit_no_block(device, tile):
    layer = Layer.random(BLOCKS, 3, 320, 160, has_bias=True, activations="fp8")
    (weights, ids), x = route(tile.block_m + 5, 3, 2), randn(tile.block_m + 5, 320, dtype=BF16)
    ids[:, 0], ids[3] = 1, -1
    quantized_runs.check_moe(device, layer, x, weights, ids, tile)


@pytest.mark.parametrize("tile", tiles(BLOCKS, UP, [H100]), ids=str)
def test_each_m_step_of_a_tile(device, tile):
    weights, ids = route_to_each_m_step(tile)
    layer = Layer.random(BLOCKS, int(ids.max()) + 1, 256, 128, activations="fp8")
    quantized_runs.check_moe(device, layer, randn(len(ids), 256, dtype=BF16), weights, ids, tile)


@pytest.mark.parametrize(
    "options",
    [
        {"input_scales": (0.006, 0.01), "weight_on_input": True},
        {"activation": ops.Activation("relu2"), "gated": False},
    ],
    ids=["static", "ungated"],
)
@each_moe_loop
def test_experts_with_a_scale_a_tensor(device, options, tile):
    layer = Layer.random(TENSOR, 3, 128, 288, has_bias=True, activations="fp8", **options)
    x = randn(9, 128, dtype=FP16)
    x[4] = 0
    quantized_runs.check_moe(device, layer, x, *route(9, 3, 2), tile)
