"""The GEMMs of a linear layer that is not quantized."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from host import H100
from kernel_runs import SUM_ERROR, T4, put, randn
from matrices import BF16, FP16, FP32
from moe_quant_plugin.kernels import plain_gemm
from moe_quant_plugin.kernels.plain_gemm import CUDA_CORE_TILES, MMA_TILES, tile_for
from moe_quant_plugin.ops import plain


def run(device, x, weight, bias, tile):
    """The rows of x lie apart, with NaN between them."""
    if tile.stages and not plain_gemm.has_mma_tiles(x.dtype, device.card):
        pytest.skip("this card leaves such calls to cuBLAS")
    device.load([plain_gemm.kernel(tile, x.dtype)])
    spaced = device.copy(torch.nn.functional.pad(x, (0, 24), value=torch.nan))[:, : x.shape[1]]
    return plain.launch(device, spaced, device.copy(weight), put(device, bias), tile).cpu()


def check_plain_gemm(device, m, n, k, dtype, tile, *, has_bias):
    x, weight = randn(m, k, dtype=dtype), randn(n, k, dtype=dtype) / 8
    bias = randn(n, dtype=dtype) if has_bias else None
    offset = bias.double() if has_bias else torch.zeros(n, dtype=torch.float64)
    wanted, sizes = x.double() @ weight.double().T + offset, x.double().abs() @ weight.double().abs().T + offset.abs()
    limits = torch.finfo(dtype)
    bound = SUM_ERROR * sizes + limits.eps / 2 * (wanted.abs() + limits.smallest_normal)
    assert ((run(device, x, weight, bias, tile).double() - wanted).abs() <= bound).all()


@pytest.mark.parametrize("tile", CUDA_CORE_TILES, ids=lambda tile: f"m{tile.block_m}n{tile.block_n}")
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
def test_each_cuda_core_tile_and_type(device, dtype, tile):
    if dtype is BF16 and BF16 not in device.card.architecture.dtypes:
        pytest.skip("this card has no BF16")
    for m, n, k, has_bias in ((1, 1, 8, True), (3, 5, 2880, False), (8, 4, 2048, True), (9, 6, 8200, True)):
        check_plain_gemm(device, m, n, k, dtype, tile, has_bias=has_bias)


def test_a_tokens_bits_depend_on_neither_the_tile_nor_the_other_tokens(device):
    """Ranks must choose the same experts, and a padding row may hold anything."""
    x, weight = randn(7, 4104, dtype=FP32), randn(5, 4104, dtype=FP32)
    alone = run(device, x[5:6], weight, None, CUDA_CORE_TILES[0])
    x[4], x[6] = torch.nan, torch.inf
    for tile in CUDA_CORE_TILES:
        assert torch.equal(run(device, x, weight, None, tile)[5:6], alone)


@pytest.mark.parametrize("tile", MMA_TILES, ids=lambda tile: f"m{tile.block_m}n{tile.block_n}w{tile.warps}")
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_each_mma_tile_and_type_with_ragged_edges_and_any_number_of_stages(device, dtype, tile):
    pipeline = 128 * tile.warps * tile.stages
    for m, n, k in ((1, 1, 8), (tile.block_m, tile.block_n, pipeline), (tile.block_m + 3, 37, pipeline + 648)):
        check_plain_gemm(device, m, n, k, dtype, tile, has_bias=m != tile.block_m)


def test_a_padding_row_reaches_no_other_token_in_an_mma_tile(device):
    x, weight = randn(7, 1096, dtype=BF16), randn(21, 1096, dtype=BF16)
    alone = run(device, x[5:6], weight, None, MMA_TILES[0])
    x[4], x[6] = torch.nan, torch.inf
    assert torch.equal(run(device, x, weight, None, MMA_TILES[0])[5:6], alone)


@pytest.mark.parametrize(
    ("card", "n", "k", "served"),
    [(H100, 128, 2048, [1, 8, 32, 200]), (T4, 128, 2048, [1, 8]), (H100, 6144, 3072, [1, 8]), (T4, 6144, 3072, [])],
)
def test_decode_is_ours_and_prefill_and_empty_calls_are_not(card, n, k, served):
    assert [m for m in (0, 1, 8, 32, 200, 512, 8192) if tile_for(m, n, k, FP16, card)] == served


def test_an_fp32_router_is_ours_for_as_many_tokens_as_give_each_sm_a_block():
    assert [m for m in (1, 8, 32, 64, 512) if tile_for(m, 128, 4096, FP32, H100)] == [1, 8, 32]


sizes = st.integers(0, 14).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))


@given(m=sizes, n=sizes, vectors=sizes, dtype=st.sampled_from([FP16, FP32]), card=st.sampled_from([H100, T4]))
def test_a_call_gets_a_kernel_that_its_layer_has_loaded(m, n, vectors, dtype, card):
    if tile := tile_for(m, n, 8 * vectors, dtype, card):
        assert plain_gemm.kernel(tile, dtype) in plain_gemm.kernels(card, dtype)
        assert plain_gemm.kernel(tile, dtype).shared_bytes <= card.shared_per_block
