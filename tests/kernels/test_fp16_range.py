"""Partial sums that FP16 cannot hold, on the way to a result that it can. Turing's FP16 accumulators must notice."""

import pytest
import torch

from kernel_runs import SMALL, WGMMA, Layer, assert_within, multiply, randn, run_linear
from matrices import FP16, FP32, Scheme, build
from moe_quant_plugin import ops
from moe_quant_plugin.kernels.mainloops.marlin import MarlinTile

LARGE = MarlinTile(
    block_m=64, block_n=128, block_k=64, warps_m=1, warps_n=4, warps_k=1, stages=4
)  # has FP16 accumulators on Turing
each_loop = pytest.mark.parametrize("tile", [SMALL, LARGE, WGMMA], ids=["small", "large", "wgmma"])


def constant(rows, columns, value):
    return build("int4", torch.full((1, rows, columns), 9), torch.full((1, rows, 1), value, dtype=FP16))


@each_loop
@pytest.mark.parametrize("size", [64, 16384])
def test_large_activations_that_cancel(device, tile, size):
    """Each token changes sign after another number of columns."""
    signs = 1 - 2 * (torch.arange(4096) // 2 ** torch.arange(12)[:, None] % 2)
    out = run_linear(device, device.copy((size * signs).half()), ops.pack(constant(8, 4096, 1)[0], FP16), tile=tile)
    assert not out.any()


@each_loop
def test_no_overflow_before_the_last_scale(device, tile):
    scales, last = torch.full((1, 8, 8), 126, dtype=torch.uint8), torch.full((1, 8), 2.0**-12)
    matrix, _ = build("nvfp4", torch.full((1, 8, 128), 7), scales, row_scales=last, group=16)
    x = torch.tensor([1, 256], dtype=FP16)[:, None].expand(2, 128)
    assert run_linear(device, device.copy(x), ops.pack(matrix, FP16), tile=tile).T.tolist() == [[84, 84 * 256]] * 8


@each_loop
def test_no_overflow_before_the_routing_weight(device, tile):
    """The hidden values are 25 x 25, and the down projection's 100,000."""
    down = build("int4", torch.full((1, 64, 160), 9), torch.ones(1, 64, 1, dtype=FP16))
    layer, ids = Layer(constant(320, 64, 1), down, FP16), torch.zeros(1, 1, dtype=torch.int32)
    out = layer.run(device, torch.full((1, 64), 25 / 64, dtype=FP16), torch.full((1, 1), 0.25), ids, tile=tile)
    assert (out == 25000).all()


@pytest.mark.parametrize("scheme", [Scheme("fp8", FP16, scale_dtype=FP32), Scheme("int4", FP16, 128)], ids=str)
def test_products_below_the_normal_range_keep_their_digits(device, scheme):
    matrix, weights = scheme.random(1, 40, 512)
    last = torch.full((1, 40), 4096.0)
    matrix = ops.QuantizedMatrix(**vars(matrix) | {"row_scales": last})
    x = randn(20, 512, dtype=FP16)
    x[17] *= 2**-20
    actual = run_linear(device, device.copy(x), ops.pack(matrix, FP16), tile=LARGE)
    assert_within(actual[17:18], *multiply(x[17:18], 4096 * weights[0], scheme.roundings, FP16))


def test_fp32_accumulation_is_as_exact_as_on_newer_cards(device):
    matrix, weights = Scheme("int4", FP16).random(1, 136, 512)
    x = randn(20, 512, dtype=FP16)
    actual = run_linear(device, device.copy(x), ops.pack(matrix, FP16, accumulation="fp32"), tile=LARGE)
    assert_within(actual, *multiply(x, weights[0], 0, FP16))


@pytest.mark.parametrize(
    "tile",
    [LARGE, MarlinTile(block_m=32, block_n=128, block_k=128, warps_m=1, warps_n=4, warps_k=2, stages=4)],
    ids=["from registers", "through smem"],
)
def test_a_token_that_overflows_changes_no_bit_of_the_others(device, tile):
    packed = ops.pack(Scheme("int4", FP16).random(1, 136, 512)[0], FP16)
    x = randn(20, 512, dtype=FP16)
    before = run_linear(device, device.copy(x), packed, tile=tile)
    x[5] *= 8000
    after = run_linear(device, device.copy(x), packed, tile=tile)
    assert after.isfinite().all()
    assert torch.equal(after[torch.arange(20) != 5], before[torch.arange(20) != 5])
