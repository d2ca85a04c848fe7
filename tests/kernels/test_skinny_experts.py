"""Experts for a few tokens: the second GEMM on a skinny tile, with the top-k sum in the block."""

import pytest
import torch

from kernel_runs import SKINNY, SKINNY_SECONDS, SMALL, Layer, randn, route
from matrices import FP16, Scheme

GPTQ = Scheme("int4", FP16, 128)


@pytest.mark.parametrize("second", SKINNY_SECONDS, ids=str)
def test_each_second_tile_with_any_top_k_and_any_number_of_stages(device, second):
    """Its warps are shared out evenly, with some left over, or one to a choice."""
    for choices, width in ((1, 72), (3, 128 * (second.warps // 3) * second.stages + 200), (second.warps, 392)):
        layer = Layer.random(GPTQ, choices + 1, 2 * second.block_n + 6, width, has_bias=True)
        layer.check(device, *route(2, choices + 1, choices), tile=(SMALL, second))


def test_a_token_with_no_expert_gets_zeros(device):
    weights, ids = route(7, 9, 4)
    ids[2], ids[4, 1] = -1, 9
    out = Layer.random(GPTQ, 9, 136, 72, has_bias=True).check(device, weights, ids, tile=SKINNY)
    assert not out[2].any()


def test_padding_may_hold_anything(device):
    (weights, ids), x = route(4, 6, 3), randn(4, 136, dtype=FP16)
    ids[1], weights[1], x[1] = -1, torch.nan, torch.nan
    assert not Layer.random(GPTQ, 6, 136, 72).check(device, weights, ids, x=x, tile=SKINNY)[1].any()
