"""INT4 weights with activations rounded to INT8. Each step is held to float64, given the step before it."""

import pytest
import torch

from kernel_runs import (
    FP8_MOE_TILES,
    INT8_TILES,
    SUM_ERROR,
    WGMMA,
    Layer,
    Recording,
    assert_within,
    multiply,
    randn,
    rounding,
    route,
    run_linear,
)
from matrices import BF16, FP16, FP32, Scheme, build
from moe_quant_plugin import ops

CHANNEL, AWQ = Scheme("int4", FP16), Scheme("int4", FP16, 128, zeros=True)
NARROW = INT8_TILES[0]
both_loops = pytest.mark.parametrize("tile", [NARROW, WGMMA], ids=["marlin", "wgmma"])


def rounded_rows(recording):
    """Each buffer of rounded activations, as float64 in packed column order, with its scales."""
    found = []
    for codes, scales in recording.with_next(torch.int8):
        plain = codes.unflatten(1, (-1, 2, 8, 2)).permute(0, 1, 4, 2, 3).flatten(1)
        found.append((plain.double() * scales.double(), scales.double()))
    return found


def in_plain_order(rounded, packed, expert=0):
    layout = packed.layout
    if packed.columns is None:
        return rounded[:, layout.lead : layout.lead + layout.columns]
    return rounded[:, packed.columns[expert].argsort()[-layout.columns :]]


def assert_rounded(rounded, scales, exact, slack=0.0):
    """A row's largest size maps to 127, and each value is the nearest step."""
    slack = slack + 1e-6 * exact.abs()
    wanted = (exact.abs().amax(1, keepdim=True) / 127).clamp(min=2.0**-126)
    assert ((scales - wanted).abs() <= slack.amax(1, keepdim=True) / 127 + 1e-6 * scales).all()
    assert ((rounded - exact).abs() <= scales / 2 + slack).all()


def check_linear(device, matrix, weights, x, tile=NARROW):
    packed, recording = ops.pack(matrix, x.dtype, activations="int8"), Recording(device)
    assert packed.layout.rounds_to_int8
    bias = randn(matrix.rows, dtype=x.dtype)
    actual = run_linear(recording, device.copy(x), packed, bias, tile)
    ((rounded, scales),) = rounded_rows(recording)
    rounded = in_plain_order(rounded, packed)
    assert_rounded(rounded, scales, x.double())
    expected, bound = multiply(rounded, weights[0], 0, x.dtype)
    assert_within(actual, expected + bias.double(), bound)


@pytest.mark.parametrize("tile", INT8_TILES, ids=str)
def test_each_tile_with_ragged_edges_and_any_number_of_stages(device, tile):
    scheme = CHANNEL if tile.warp_row_tiles > 2 or INT8_TILES.index(tile) % 2 else AWQ
    for columns in (136, 1672):
        x = randn(tile.tokens + 3, columns, dtype=FP16)
        check_linear(device, *scheme.random(1, tile.rows + 20, columns), x, tile)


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
    ],
    ids=str,
)
@both_loops
def test_each_format_with_scales_of_either_sign(device, scheme, tile):
    check_linear(device, *scheme.random(1, 70, 1000), randn(5, 1000, dtype=scheme.dtype), tile)


@pytest.mark.parametrize("scheme", [CHANNEL, AWQ], ids=str)
def test_rows_longer_than_a_rounding_block(device, scheme):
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
        *zip((Scheme("int4", FP16, 128), AWQ, CHANNEL), FP8_MOE_TILES, strict=True),
        (Scheme("int4", FP16, 256, shuffled=True), NARROW),
    ],
    ids=str,
)
def test_experts(device, scheme, tile):
    layer, recording = Layer.random(scheme, 3, 648, 520, has_bias=True, activations="int8"), Recording(device)
    (weights, ids), x = route(tile.tokens + 5, 3, 2), randn(tile.tokens + 5, 648, dtype=FP16)
    ids[:, 0], ids[3] = 1, -1
    actual = layer.run(recording, x, weights, ids, tile=tile)
    (inputs, input_scales), (hidden, hidden_scales) = rounded_rows(recording)
    w13, w2 = layer.pack()
    expected, bound = torch.zeros(actual.shape).double(), torch.zeros(actual.shape).double()
    for expert in range(3):
        tokens, ranks = (ids == expert).nonzero(as_tuple=True)
        slots, weight = 2 * tokens + ranks, weights[tokens, ranks, None].double()
        at = slots if w13.layout.gathered else tokens
        rows = in_plain_order(inputs[at], w13, expert)
        assert_rounded(rows, input_scales[at], x[tokens].double())
        sums, slack = multiply(rows, layer.w13[1][expert], 0, FP16)
        exact, drift = layer.activate(sums + layer.w13_bias[expert].double(), slack)
        rows = in_plain_order(hidden[slots], w2, expert)
        assert_rounded(rows, hidden_scales[slots], exact, drift + rounding(exact.abs() + drift, FP16))
        terms, slack = multiply(rows, layer.w2[1][expert], 0, FP16)
        terms += layer.w2_bias[expert].double()
        expected.index_add_(0, tokens, terms * weight)
        bound.index_add_(0, tokens, (slack + SUM_ERROR * terms.abs()) * weight)
    assert_within(actual, expected, bound)


@pytest.mark.parametrize(
    ("scheme", "reason"), [(Scheme("int8", FP16, 64), "only INT4"), (Scheme("int4", FP16, 16), "under the 32 columns")]
)
def test_weights_that_cannot_take_int8_say_why(scheme, reason):
    layout = ops.pack(scheme.random(1, 8, 256)[0], FP16, activations="int8").layout
    assert not layout.rounds_to_int8
    assert reason in layout.notes[0]
