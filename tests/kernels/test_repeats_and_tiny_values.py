"""Results that must not depend on timing or on other calls, and values at the bottom of their range."""

import itertools
from dataclasses import replace

import pytest
import torch

import grouped_runs
from kernel_runs import GROUPED_TILES, SMALL, WGMMA, Layer, assert_within, multiply, randn, route, run_linear
from matrices import BF16, FP16, FP32, Scheme, fp8_rows, random_fp4
from moe_quant_plugin import ops

GPTQ, FP8_BLOCKS = Scheme("int4", FP16, 128), Scheme("fp8", BF16, 128, scale_dtype=FP32, block_rows=128)
PLANS = {"unsorted": {"tile": SMALL}, "sorted": {"tile": SMALL, "sorts": True}, "wgmma": {"tile": WGMMA}}
FLUSHED = torch.finfo(FP32).tiny  # what a GPU may lose of each product that is too small for a normal FP32


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_repeats_give_the_same_bits(device, plan):
    """The host build runs blocks, warps and lanes in another order at each launch. Terms that cancel show it."""
    layer, x = Layer.random(GPTQ, 4, 128, 128), randn(20, 128, dtype=FP16)
    layer.w2_bias = torch.tensor([3e4, -3e4, 1e4, -1e4], dtype=FP16)[:, None].repeat(1, 128)
    routing = torch.ones(20, 4), route(20, 4, 4)[1]
    first, *repeats = (layer.run(device, x, *routing, **plan) for _ in range(3))
    layer.assert_right(first, x, *routing)
    assert all(torch.equal(repeat, first) for repeat in repeats)


class Stream:
    """A device whose launches wait for their turn."""

    def __init__(self, device):
        self.card, self.load, self.empty, self.copy = device.card, device.load, device.empty, device.copy
        self.launches = []

    def launch(self, *launch):
        self.launches.append(launch)


def test_calls_on_several_streams_share_no_work_memory(device):
    """Their kernels take turns here. On a GPU, tests/layers also runs them at once."""
    layer, packed = Layer.random(GPTQ, 4, 128, 128), ops.pack(GPTQ.random(1, 72, 128)[0], FP16)

    def moe(seed, sorts):
        x, routing = randn(5, 128, dtype=FP16, seed=seed), route(5, 4, 2, seed)
        return lambda on: layer.run(on, x, *routing, tile=SMALL, sorts=sorts)

    calls = [moe(seed, sorts=seed > 1) for seed in range(4)]
    calls.append(lambda on: run_linear(on, on.copy(randn(5, 128, dtype=FP16)), packed, tile=SMALL))
    streams = [Stream(device) for _ in calls]
    results = [call(stream) for call, stream in zip(calls, streams, strict=True)]
    for turn in itertools.zip_longest(*(stream.launches for stream in streams)):
        for launch in filter(None, turn):
            device.launch(*launch)
    assert all(torch.equal(result, call(device)) for call, result in zip(calls, results, strict=True))


@pytest.mark.parametrize("tile", [SMALL, WGMMA], ids=["marlin", "wgmma"])
@pytest.mark.parametrize(("scale", "sizes"), [(2.0**-66, [1, 2**-20, 0]), (1, [1e-38, 0, 1e-20, 1e-30])], ids=str)
def test_tiny_block_scales_and_tiny_rows(device, tile, scale, sizes):
    """The small scales are near 1e-23."""
    matrix, weights = FP8_BLOCKS.random(1, 136, 256)
    x = randn(len(sizes), 256, dtype=FP32)
    x = (x / x.abs().amax(1, keepdim=True) * torch.tensor(sizes)[:, None]).to(BF16)
    packed = ops.pack(replace(matrix, scales=matrix.scales * scale), BF16)
    expected, bound = multiply(x, weights[0] * scale, 0, BF16)
    actual = run_linear(device, device.copy(x), packed, tile=tile)
    assert_within(actual, expected, bound + FLUSHED)
    assert not actual[sizes.index(0)].any()


def test_tiny_scales_in_a_grouped_gemm(device):
    (codes, scales, weights), (a, a_scales, x) = random_fp4(1, 72, 256, "fp32"), fp8_rows(3, 256)
    sizes, ids = torch.tensor([[1], [2.0**-20], [0]]), torch.zeros(3, dtype=torch.int32)
    out = grouped_runs.run(
        device, a, a_scales * sizes, ops.pack_fp8_fp4(codes, scales * 2.0**-70), ids, GROUPED_TILES[0]
    )
    grouped_runs.check(out, x * sizes, weights * 2.0**-70, ids)
