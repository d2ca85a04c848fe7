"""Integer weights with activations quantized to INT8. Each step is held to float64, given the step before it."""

import pytest
import torch

import quantized_runs
from kernel_runs import FP8_MOE_TILES, INT8_TILES, WGMMA, Layer, randn, route, run_linear
from matrices import BF16, FP16, FP32, Scheme, build
from moe_quant_plugin import ops
from moe_quant_plugin.formats.activation_format import ActivationFormat

CHANNEL, AWQ = Scheme("int4", FP16), Scheme("int4", FP16, 128, zeros=True)
W8A8 = Scheme("int8", FP16, scale_dtype=FP32)
NARROW = INT8_TILES[0]
both_loops = pytest.mark.parametrize("tile", [NARROW, WGMMA], ids=["marlin", "wgmma"])


def check_linear(device, matrix, weights, x, tile=NARROW):
    packed, bias = ops.pack(matrix, x.dtype, activations="int8"), randn(matrix.rows, dtype=x.dtype)
    quantized_runs.check_linear(device, x, packed, weights[0], bias, tile=tile)


@pytest.mark.parametrize("tile", INT8_TILES, ids=str)
@pytest.mark.parametrize("bits", [4, 8])
def test_each_tile_with_ragged_edges_and_any_number_of_stages(device, bits, tile):
    scheme = W8A8 if bits == 8 else CHANNEL if tile.warp_tiles_n > 2 or INT8_TILES.index(tile) % 2 else AWQ
    for columns in (136, 1672):
        x = randn(tile.block_m + 3, columns, dtype=FP16)
        check_linear(device, *scheme.random(1, tile.block_n + 20, columns), x, tile)


@pytest.mark.parametrize(
    "scheme",
    [
        CHANNEL,
        Scheme("int4", FP16, zeros=True),
        Scheme("int4", BF16, 128),
        Scheme("int4", FP16, 32, zeros=True),
        Scheme("int4", FP16, 64, scale_dtype=FP32),
        Scheme("int4", FP16, 128, zeros=True, offset=24),
        Scheme("int4", FP16, 128, zeros=True, shuffled=True),
        Scheme("int8", BF16, 128, offset=24),
        Scheme("int8", FP16, 32, scale_dtype=FP32),
    ],
    ids=str,
)
@both_loops
def test_each_format_with_scales_of_either_sign(device, scheme, tile):
    check_linear(device, *scheme.random(1, 70, 1000), randn(5, 1000, dtype=scheme.dtype), tile)


@pytest.mark.parametrize("scheme", [CHANNEL, AWQ], ids=str)
def test_rows_longer_than_a_quantizing_block_holds(device, scheme):
    x = randn(2, 8456, dtype=FP16)
    x[0, -1] = 40
    check_linear(device, *scheme.random(1, 8, 8456), x)


@both_loops
def test_every_code_with_every_zero_point_and_opposite_scales(device, tile):
    codes = ((torch.arange(256) + torch.arange(17)[:, None]) % 16)[None]
    scales = torch.tensor([0.01, -0.01], dtype=FP16).expand(1, 17, 2)
    zeros = torch.arange(17, dtype=torch.uint8)[None, :, None].expand(1, 17, 2)
    x = torch.cat([torch.eye(256)[::5], torch.full((1, 256), -1), torch.full((1, 256), 1)]).half()
    check_linear(device, *build("int4", codes, scales, zeros=zeros, group=128), x, tile)


@pytest.mark.parametrize("group", [None, 128])
@both_loops
def test_every_int8_code_and_the_largest_sums(device, group, tile):
    codes = torch.stack([torch.arange(512) % 256, torch.zeros(512), torch.full((512,), 255)])[None]
    scales = torch.tensor(2.0**-10, dtype=FP16).expand(1, 3, 512 // (group or 512))
    x = torch.cat([torch.eye(512)[:256], torch.full((1, 512), -1), torch.full((1, 512), 1)]).half()
    check_linear(device, *build("int8", codes, scales, group=group), x, tile)


def test_tiny_and_zero_rows_stay_finite(device):
    x = randn(3, 256, dtype=BF16) * torch.tensor([1e-38, 0, 1e-20], dtype=BF16)[:, None]
    check_linear(device, *Scheme("int4", BF16, 128).random(1, 40, 256), x)


def test_a_nan_stays_in_its_row(device):
    packed, x = ops.pack(AWQ.random(1, 40, 256)[0], FP16, activations="int8"), randn(4, 256, dtype=FP16)
    x[2, 200] = torch.nan
    out = run_linear(device, device.copy(x), packed, tile=NARROW).cpu()
    assert out[2].isnan().all()
    assert out[[0, 1, 3]].isfinite().all()


@pytest.mark.parametrize(
    ("scheme", "tile"),
    [
        (AWQ, NARROW),
        (CHANNEL, INT8_TILES[1]),
        *zip((Scheme("int4", FP16, 128), CHANNEL, AWQ, CHANNEL), FP8_MOE_TILES, strict=True),
        (Scheme("int4", FP16, 256, shuffled=True), NARROW),
        (W8A8, NARROW),
        (W8A8, FP8_MOE_TILES[-1]),
    ],
    ids=str,
)
def test_experts(device, scheme, tile):
    layer = Layer.random(scheme, 3, 648, 520, has_bias=True, activations="int8")
    (weights, ids), x = route(tile.block_m + 5, 3, 2), randn(tile.block_m + 5, 648, dtype=FP16)
    ids[:, 0], ids[3] = 1, -1
    quantized_runs.check_moe(device, layer, x, weights, ids, tile)


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [
        (Scheme("fp8", FP16), "only INT4 and INT8"),
        (Scheme("int8", FP16, 64, zeros=True), "do not fit 8 bits"),
        (Scheme("int4", FP16, 16), "under the 32 columns"),
    ],
)
def test_weights_that_cannot_take_int8_say_why(scheme, reason):
    layout = ops.pack(scheme.random(1, 8, 256)[0], FP16, activations="int8").layout
    assert layout.policy.activations is ActivationFormat.A16
    assert reason in layout.notes[0]
