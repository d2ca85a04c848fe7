"""The MoE layer: each tile on both schedules, each format, each activation, and unusual routing."""

from dataclasses import replace

import pytest
import torch

from kernel_runs import MMA_SYNC, MOE_TILES, SKINNY, SMALL, WGMMA, Layer, route, route_to_each_m_step
from matrices import BF16, FP16, FP32, Scheme
from moe_quant_plugin.ops import Activation

GPTQ = Scheme("int4", FP16, 128)
AWQ = Scheme("int4", FP16, 64, zeros=True)
PLANS = {
    "unsorted": {"tile": SMALL},
    "sorted": {"tile": SMALL, "sorts": True},
    "wgmma": {"tile": WGMMA},
    "mma_sync": {"tile": MMA_SYNC},
}
each_large_schedule = pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
each_schedule = pytest.mark.parametrize("plan", [*PLANS.values(), {"tile": SKINNY}], ids=[*PLANS, "skinny"])


@pytest.mark.parametrize("sorts", [False, True], ids=["unsorted", "sorted"])
@pytest.mark.parametrize("tile", MOE_TILES, ids=str)
def test_each_tile_with_more_slots_than_it_holds(device, tile, sorts):
    layer = Layer.random(GPTQ, 3, 264, 264, has_bias=True)
    weights, ids = route(tile.block_m + 5, 3, 2)
    ids[:, 0] = 1
    layer.check(device, weights, ids, tile=tile, sorts=sorts)


@pytest.mark.parametrize("tile", [tile for tile in MOE_TILES if tile.is_persistent], ids=str)
def test_each_m_step_of_a_persistent_tile(device, tile):
    weights, ids = route_to_each_m_step(tile)
    Layer.random(GPTQ, int(ids.max()) + 1, 136, 72, has_bias=True).check(device, weights, ids, tile=tile)


@pytest.mark.parametrize("sms", [1, 3])
@pytest.mark.parametrize("tile", [tile for tile in MOE_TILES if tile.is_persistent], ids=str)
def test_few_blocks_fetch_every_work_tile_of_both_gemms(device, tile, sms):
    """There are more M blocks than a band has, and the two GEMMs have different numbers of work tiles."""
    device.card = replace(device.card, sms=sms)
    Layer.random(GPTQ, 15, 392, 72).check(device, *route(20, 15, 4), tile=tile)


@pytest.mark.parametrize(
    "scheme",
    [
        AWQ,
        Scheme("int4", FP16, 32, zeros=True, shuffled=True),
        Scheme("int8", BF16),
        Scheme("fp8", BF16, 128, scale_dtype=FP32, block_rows=64),
        Scheme("nvfp4", FP16, 16),
        Scheme("mxfp4", BF16, 32),
        Scheme("mxfp8", BF16, 32),
    ],
    ids=str,
)
@pytest.mark.parametrize("tile", [SMALL, WGMMA, MMA_SYNC, SKINNY], ids=["marlin", "wgmma", "mma_sync", "skinny"])
def test_each_format(device, scheme, tile):
    Layer.random(scheme, 5, 200, 136, has_bias=True).check(device, *route(3, 5, 2), tile=tile)


@pytest.mark.parametrize("tokens", [0, 1, 2, 7, 32, 33, 200])
def test_any_number_of_tokens(device, tokens):
    Layer.random(GPTQ, 9, 256, 256).check(device, *route(tokens, 9, 4))


@pytest.mark.parametrize(
    ("activation", "gated"),
    [
        (Activation("silu", limit=1.5, alpha=1.702, beta=1), True),
        (Activation("gelu"), True),
        (Activation("gelu_tanh", limit=1), True),
        (Activation("relu2"), True),
        (Activation("silu_capped", limit=0.7), True),
        (Activation("situ", alpha=1.5), True),
        (Activation("situ", limit=2, alpha=0.8), True),
        (Activation("silu"), False),
        (Activation("gelu"), False),
        (Activation("relu2", limit=2), False),
    ],
    ids=str,
)
def test_each_activation(device, activation, gated):
    layer = Layer.random(AWQ, 3, 128, 72, gated=gated, activation=activation, has_bias=True)
    layer.check(device, *route(4, 3, 2), tile=SMALL)


@each_schedule
@pytest.mark.parametrize("top_k", [1, 3])
def test_routing_weight_on_the_input(device, top_k, plan):
    layer = Layer.random(AWQ, 4, 128, 128, has_bias=True, weight_on_input=True)
    weights, ids = route(6, 4, top_k)
    layer.check(device, weights * torch.linspace(0.2, 2, 6)[:, None], ids, **plan)


@each_schedule
@pytest.mark.parametrize(("hidden", "width"), [(136, 70), (67, 130), (129, 129)])
def test_sizes_that_fit_no_tile(device, hidden, width, plan):
    Layer.random(AWQ, 3, hidden, width, has_bias=True).check(device, *route(5, 3, 2), **plan)


@each_large_schedule
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(40, 3, 2), (9, 90, 9), (2, 64, 64), (14, 20, 9), (56, 20, 9)]
)
def test_ids_that_name_no_expert_add_nothing(device, tokens, experts, top_k, plan):
    weights, ids = route(tokens, experts, top_k)
    ids.view(-1)[::3] = -1
    ids[0] = -1
    ids[-1, -1] = experts
    weights[ids == -1] = torch.nan
    out = Layer.random(AWQ, experts, 72, 72).check(device, weights, ids, **plan)
    assert not out[0].any()


@each_schedule
@pytest.mark.parametrize("tokens", [1, 30])
def test_expert_map(device, tokens, plan):
    expert_map = torch.tensor([-1, 4, -1, 0, 3, -1, -1, 1, 2, -1], dtype=torch.int32)
    weights, ids = route(tokens, 10, 4)
    ids[0] = torch.tensor([-1, 10, 7, 2**31 - 1])
    layer = Layer.random(AWQ, 5, 72, 72, has_bias=True, expert_map=expert_map)
    layer.check(device, weights, ids, **plan)
