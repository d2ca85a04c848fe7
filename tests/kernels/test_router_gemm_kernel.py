"""The GEMM of a plain router."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from host import H100
from kernel_runs import SUM_ERROR, T4, put, randn
from matrices import BF16, FP16, FP32
from moe_quant_plugin.kernels import router_gemm
from moe_quant_plugin.kernels.router_gemm import TILES, tile_for
from moe_quant_plugin.ops import launches


def run(device, x, weight, bias, tile):
    """The rows of x lie apart, with NaN between them."""
    device.load([router_gemm.kernel(tile, x.dtype)])
    spaced = device.copy(torch.nn.functional.pad(x, (0, 24), value=torch.nan))[:, : x.shape[1]]
    return launches.router_logits(device, spaced, device.copy(weight), put(device, bias), tile).cpu()


def check_router_gemm(device, m, n, k, dtype, tile, *, has_bias):
    x, weight = randn(m, k, dtype=dtype), randn(n, k, dtype=dtype) / 8
    bias = randn(n, dtype=dtype) if has_bias else None
    offset = bias.double() if has_bias else torch.zeros(n, dtype=torch.float64)
    wanted, sizes = x.double() @ weight.double().T + offset, x.double().abs() @ weight.double().abs().T + offset.abs()
    limits = torch.finfo(dtype)
    bound = SUM_ERROR * sizes + limits.eps / 2 * (wanted.abs() + limits.smallest_normal)
    assert ((run(device, x, weight, bias, tile).double() - wanted).abs() <= bound).all()


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: f"m{tile.block_m}n{tile.block_n}")
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
def test_each_tile_and_type(device, dtype, tile):
    if dtype is BF16 and BF16 not in device.card.architecture.dtypes:
        pytest.skip("this card has no BF16")
    for m, n, k, has_bias in ((1, 1, 8, True), (3, 5, 2880, False), (8, 4, 2048, True), (9, 6, 8200, True)):
        check_router_gemm(device, m, n, k, dtype, tile, has_bias=has_bias)


def test_a_tokens_bits_depend_on_neither_the_tile_nor_the_other_tokens(device):
    """Ranks must choose the same experts, and a padding row may hold anything."""
    x, weight = randn(7, 4104, dtype=FP32), randn(5, 4104, dtype=FP32)
    alone = run(device, x[5:6], weight, None, TILES[0])
    x[4], x[6] = torch.nan, torch.inf
    for tile in TILES:
        assert torch.equal(run(device, x, weight, None, tile)[5:6], alone)


def test_decode_is_ours_and_prefill_and_empty_calls_are_not():
    for card in (H100, T4):
        served = [m for m in (0, 1, 8, 512, 8192) if tile_for(m, 128, 2 * 2048, card)]
        assert served == [1, 8]


@given(m=st.integers(1, 200), n=st.integers(1, 1024), vectors=st.integers(1, 2048), card=st.sampled_from([H100, T4]))
def test_the_calls_that_it_serves_are_those_up_to_some_size(m, n, vectors, card):
    """A layer loads the kernels only if they would serve one token."""
    assert tile_for(m, n, 16 * vectors, card) or not tile_for(m + 1, n, 16 * vectors, card)
