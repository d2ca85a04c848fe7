"""MXFP4 experts with their activations quantized to FP8."""

from dataclasses import replace

import pytest
import torch

from kernel_runs import FP8_MOE_TILES, Layer, Recording, randn, route, route_to_each_m_step
from matrices import BF16, FP16, Scheme
from moe_quant_plugin.formats import marlin
from moe_quant_plugin.ops import Activation
from quantized_runs import check_moe

MXFP4 = Scheme("mxfp4", BF16, 32)
NARROW = FP8_MOE_TILES[0]


def check(device, layer, weights, ids, tile=NARROW, x=None):
    x = randn(len(ids), layer.w13[1].shape[2], dtype=layer.dtype) if x is None else x
    return check_moe(device, layer, x, weights, ids, tile)


@pytest.mark.parametrize("tile", FP8_MOE_TILES, ids=str)
def test_each_tile_on_sizes_that_fit_no_block(device, tile):
    layer = Layer.random(MXFP4, 3, 320, 160, has_bias=True, activations="fp8")
    weights, ids = route(tile.block_m + 5, 3, 2)
    ids[:, 0] = 1
    ids[3] = -1
    check(device, layer, weights, ids, tile)


@pytest.mark.parametrize("tile", FP8_MOE_TILES, ids=str)
def test_each_m_step_of_a_tile(device, tile):
    weights, ids = route_to_each_m_step(tile)
    check(device, Layer.random(MXFP4, int(ids.max()) + 1, 256, 128, activations="fp8"), weights, ids, tile)


@pytest.mark.parametrize("tile", FP8_MOE_TILES, ids=str)
def test_work_tiles_of_one_stage_and_of_more_than_the_pipeline_holds_follow_each_other(device, tile):
    device.card = replace(device.card, sms=2)
    check(device, Layer.random(MXFP4, 4, 1664, 128, activations="fp8"), *route(12, 4, 2), tile)


@pytest.mark.parametrize("stages", [3, 4, 9])
def test_many_tokens_in_whole_spans_of_stages_and_in_the_rest(device, stages):
    device.card = replace(device.card, sms=2)
    layer = Layer.random(MXFP4, 2, 128 * stages, 128, activations="fp8")
    check(device, layer, *route(100, 2, 2), FP8_MOE_TILES[-1])


def test_slots_that_other_ranks_serve_are_not_quantized(device):
    expert_map = torch.tensor([-1, 1, -1, 0], dtype=torch.int32)
    layer, (weights, ids) = Layer.random(MXFP4, 2, 256, 128, activations="fp8", expert_map=expert_map), route(40, 4, 2)
    check(device, layer, weights, ids)
    recording = Recording(device)
    layer.run(recording, randn(40, 256, dtype=BF16), weights, ids, tile=NARROW)
    (_, (_, scales)), served = recording.with_next(torch.uint8), int((expert_map[ids] >= 0).sum())
    assert 0 < served < len(scales)
    assert scales[:served].isfinite().all()
    assert (scales[served:].view(torch.int32) == -1).all()  # still poison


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


def test_weights_that_were_saved_in_the_marlin_order_give_the_same_bits(device):
    layer, x = Layer.random(MXFP4, 2, 256, 128, activations="fp8"), randn(20, 256, dtype=BF16)
    expected, saved = check(device, layer, *route(20, 2, 2), x=x), []
    for packed in layer.pack():
        layout = replace(packed.layout, format=replace(packed.layout.format, order="marlin"))
        saved.append(replace(packed, layout=layout, codes=marlin.change_order(packed.codes, "signs", back=True)))
    layer.pack = lambda: saved
    assert torch.equal(layer.run(device, x, *route(20, 2, 2), tile=NARROW).cpu(), expected.cpu())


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
