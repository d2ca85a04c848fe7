"""MXFP4 experts with their activations rounded to FP8."""

import pytest
import torch

from kernel_runs import FP8_MOE_TILES, FP8_SUM_ERROR, Layer, Recording, assert_within, randn, route, route_to_each_width
from matrices import BF16, FP16, Scheme
from moe_quant_plugin.ops import Activation

MXFP4 = Scheme("mxfp4", BF16, 32)
NARROW = FP8_MOE_TILES[0]


def fp8_rows(recording):
    """The rounded hidden activations and the rounded input, each as float64 in plain order with its scales."""
    found = []
    for codes, scales in recording.with_next(torch.uint8):
        values = codes.view(torch.float8_e4m3fn).double().unflatten(1, (-1, 2, 4, 4)).transpose(2, 4)
        scales = scales.double().repeat_interleave(128, 1)
        found.append((values.flatten(1) * scales, scales))
    return found


def assert_rounded(rounded, scales, exact, slack):
    """Each block's largest size sets its scale, and each value is the nearest that E4M3 then has."""
    exact, slack = (torch.nn.functional.pad(t, (0, rounded.shape[1] - t.shape[1])) for t in (exact, slack))
    slack = slack + 1e-6 * exact.abs()
    largest, leeway = (t.unflatten(1, (-1, 128)).amax(2).repeat_interleave(128, 1) for t in (exact.abs(), slack))
    assert ((scales - (largest / 448).clamp(min=2.0**-126)).abs() <= leeway / 448 + 1e-6 * scales).all()
    spacing = 2.0 ** ((exact.abs() + slack) / scales).log2().floor().clamp(min=-6) / 8 * scales
    assert ((rounded - exact).abs() <= spacing / 2 + slack).all()


def check(device, layer, weights, ids, tile=NARROW, x=None):
    """Holds each step to float64, given the rounded values that the step before it left."""
    (w13, w2), recording = (layer.w13[1], layer.w2[1]), Recording(device)
    x = randn(len(ids), w13.shape[2], dtype=layer.dtype) if x is None else x
    actual = layer.run(recording, x, weights, ids, tile=tile)
    (hidden, hidden_scales), (rounded, scales) = fp8_rows(recording)
    assert_rounded(rounded, scales, x.double(), torch.zeros(x.shape))

    expected, bound = torch.zeros(actual.shape).double(), torch.zeros(actual.shape).double()
    for expert in range(len(w13)):
        tokens, ranks = (ids == expert).nonzero(as_tuple=True)
        slots, weight = tokens * ids.shape[1] + ranks, weights[tokens, ranks, None].double()
        before, after = (weight, 1) if layer.weight_on_input else (1, weight)
        rows = rounded[tokens, : x.shape[1]] * before
        sums = rows @ w13[expert].T + (0 if layer.w13_bias is None else layer.w13_bias[expert].double())
        exact, drift = layer.activate(sums, FP8_SUM_ERROR * rows.abs() @ w13[expert].abs().T)
        assert_rounded(hidden[slots], hidden_scales[slots], exact, drift)
        rows = hidden[slots, : w2.shape[2]]
        terms = rows @ w2[expert].T + (0 if layer.w2_bias is None else layer.w2_bias[expert].double())
        expected.index_add_(0, tokens, terms * after)
        bound.index_add_(0, tokens, (FP8_SUM_ERROR * rows.abs() @ w2[expert].abs().T + 1e-6 * terms.abs()) * after)
    assert_within(actual, expected, bound)
    return actual


@pytest.mark.parametrize("tile", FP8_MOE_TILES, ids=str)
def test_each_tile_on_sizes_that_fit_no_block(device, tile):
    layer = Layer.random(MXFP4, 3, 320, 160, has_bias=True, activations="fp8")
    weights, ids = route(tile.tokens + 5, 3, 2)
    ids[:, 0] = 1
    ids[3] = -1
    check(device, layer, weights, ids, tile)


@pytest.mark.parametrize("tile", FP8_MOE_TILES, ids=str)
def test_each_width_of_a_tile(device, tile):
    weights, ids = route_to_each_width(tile)
    check(device, Layer.random(MXFP4, int(ids.max()) + 1, 256, 128, activations="fp8"), weights, ids, tile)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (FP16, {"activation": Activation("silu", limit=1.5, alpha=1.702, beta=1), "weight_on_input": True}),
        (BF16, {"activation": Activation("relu2"), "gated": False}),
    ],
    ids=["swiglu", "ungated"],
)
def test_other_forms(device, dtype, options):
    layer = Layer.random(Scheme("mxfp4", dtype, 32), 3, 128, 288, has_bias=True, activations="fp8", **options)
    check(device, layer, *route(9, 3, 2))


def test_tiny_and_zero_rows_stay_finite(device):
    x = randn(4, 256, dtype=BF16) * torch.tensor([1, 1e-38, 0, 1e-20], dtype=BF16)[:, None]
    out = check(device, Layer.random(MXFP4, 2, 256, 128, activations="fp8"), *route(4, 2, 2), x=x)
    assert out.isfinite().all()


def test_a_nan_stays_in_its_row(device):
    layer, x = Layer.random(MXFP4, 2, 256, 128, activations="fp8"), randn(20, 256, dtype=BF16)
    clean = layer.run(device, x, *route(20, 2, 2), tile=NARROW)
    x[7, 200] = torch.nan
    out = layer.run(device, x, *route(20, 2, 2), tile=NARROW)
    assert out[7].isnan().all()
    assert torch.equal(out[torch.arange(20) != 7], clean[torch.arange(20) != 7])
