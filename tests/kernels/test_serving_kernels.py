"""The kernels behind vLLM's serving features: batched experts, adapters on experts, and batch invariance."""

import pytest
import torch

from kernel_runs import (
    SMALL,
    WGMMA,
    Layer,
    activate,
    assert_within,
    plan_gemm,
    randn,
    require,
    route,
    run_linear,
    sum_error,
)
from matrices import FP16, FP32, Scheme
from moe_quant_plugin import ops
from moe_quant_plugin.kernels import dispatch, specs
from moe_quant_plugin.kernels.mainloops import tiles_for
from moe_quant_plugin.kernels.mainloops.marlin import MarlinTile
from moe_quant_plugin.ops import launches

GPTQ, BLOCKS = Scheme("int4", FP16, 128), Scheme("fp8", FP16, 128, scale_dtype=FP32, block_rows=128)
SHUFFLED = Scheme("int4", FP16, 32, zeros=True, shuffled=True)


@pytest.mark.parametrize(
    ("scheme", "tile"),
    [
        (GPTQ, None),
        (SHUFFLED, SMALL),
        (BLOCKS, WGMMA),
        (GPTQ, MarlinTile(block_m=32, block_n=128, block_k=128, warps_m=1, warps_n=4, warps_k=2, stages=4)),
    ],
    ids=str,
)
def test_batched_experts_compute_only_the_rows_in_use(device, scheme, tile):
    layer, counts, rows = Layer.random(scheme, 5, 200, 136, has_bias=True), torch.tensor([3, 0, 70, -1, 99]), 70
    used = torch.arange(rows) < counts[:, None]
    x = randn(5, rows, 200, dtype=FP16).masked_fill(~used[..., None], torch.nan)
    experts, out = layer.on(device), device.copy(torch.full((5, rows, 200), 7, dtype=FP16))
    pairs = zip(experts[:2], specs.batched_specs("silu", True), strict=True)
    if tile:
        gemm_plans = [plan_gemm(device, packed.layout, tile, spec) for packed, spec in pairs]
    else:
        gemm_plans = [dispatch.grouped_plan(packed.layout.key, spec, device.card, 5, 9) for packed, spec in pairs]
        ready = dispatch.batched_kernels(experts.w13.layout, experts.w2.layout, "silu", device.card)
        assert {plan.kernel for plan in gemm_plans} <= set(ready)
    device.load([kernel for plan in gemm_plans for kernel in plan.kernels])
    launches.batched_moe(device, device.copy(x), experts, device.copy(counts.int()), 9, out, gemm_plans if tile else ())
    ids = used.nonzero()[:, :1]
    layer.assert_right(out.cpu()[used], x[used], torch.ones(ids.shape), ids, sum_error(device.card, tile))
    assert (out.cpu()[~used] == 7).all()


@pytest.mark.parametrize(
    ("tile", "options"),
    [
        (None, {"weight_on_input": True}),
        (WGMMA, {}),
        (SMALL, {"gated": False, "activation": ops.Activation("relu2")}),
    ],
    ids=str,
)
def test_an_addend_reaches_the_activation_function(device, tile, options):
    layer = Layer.random(GPTQ, 3, 200, 137, has_bias=True, **options)
    (weights, ids), x = route(9, 3, 2), randn(9, 200, dtype=FP16)
    ids[4, 1] = -1
    addend = randn(18, layer.w13[0].rows, dtype=FP16, seed=5)
    out, hidden = layer.run(device, x, weights, ids, tile=tile, addend=addend)
    assert_within(out, *layer.expect(x, weights, ids, sum_error(device.card, tile), addend=addend))

    sums = torch.einsum("sk,snk->sn", x.double().repeat_interleave(2, 0), layer.w13[1][ids.flatten()]) + addend
    sums = sums * (weights.view(-1, 1) if layer.weight_on_input else 1) + layer.w13_bias[ids.flatten()]
    expected = activate(sums, layer.activation, layer.gated) * (ids.view(-1, 1) >= 0)
    torch.testing.assert_close(hidden.cpu().double(), expected, rtol=5e-3, atol=1e-2)


@pytest.mark.parametrize("scheme", [GPTQ, BLOCKS], ids=str)
def test_with_batch_invariance_every_tile_and_batch_gives_a_token_the_same_bits(device, scheme):
    packed = ops.pack(scheme.random(1, 70, 1000)[0], FP16, batch_invariant=True)
    layer = Layer.random(scheme, 3, 328, 264, has_bias=True, batch_invariant=True)
    require(device, packed.layout)
    tiles = tiles_for(packed.layout.format, specs.LINEAR, device.card, packed.layout.policy)
    assert len(tiles) > 1
    x, (weights, ids), found = randn(257, 1000, dtype=FP16), route(257, 3, 2), []
    for tokens, tile in [(1, None), (4, None), (16, None), (64, None), (257, None), *((40, tile) for tile in tiles)]:
        rows = x[:tokens].flip(0)  # so that the token's place in a tile differs too
        linear = run_linear(device, device.copy(rows), packed, tile=tile)
        routed = layer.run(device, rows[:, :328], weights[:tokens].flip(0), ids[:tokens].flip(0), tile=tile)
        found.append(torch.cat([linear[-1], routed[-1]]).cpu())
    assert all(one.equal(found[0]) for one in found)
    layer.assert_right(found[0][None, 70:], x[:1, :328], weights[:1], ids[:1])
