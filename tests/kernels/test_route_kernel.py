"""The router's softmax and top-k."""

import pytest
import torch

from kernel_runs import randn
from matrices import BF16, FP16, FP32
from moe_quant_plugin.kernels import auxiliary
from moe_quant_plugin.ops import launches


def run(device, logits, top_k, renormalizes=True, is_padding=None):
    device.load([auxiliary.route(logits.shape[1])])
    mask = None if is_padding is None else device.copy(is_padding)
    return [result.cpu() for result in launches.top_k(device, device.copy(logits), top_k, renormalizes, mask)]


def check(device, logits, top_k, renormalizes):
    weights, ids = run(device, logits, top_k, renormalizes)
    wanted_ids = logits.double().argsort(dim=1, descending=True, stable=True)[:, :top_k]
    wanted = logits.double().softmax(1).gather(1, wanted_ids)
    wanted /= wanted.sum(1, keepdim=True) if renormalizes else 1
    assert torch.equal(ids.long(), wanted_ids)
    torch.testing.assert_close(weights.double(), wanted, rtol=4e-6, atol=1e-37)


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (8, 8), (33, 2), (128, 8), (160, 6), (512, 10), (1024, 32)])
def test_each_size_and_type(device, experts, top_k):
    for dtype in (FP32, FP16, BF16):
        for renormalizes in (False, True):
            check(device, 3 * randn(7, experts, dtype=dtype) - 4, top_k, renormalizes)


def test_ties_go_to_the_lowest_expert_and_extreme_logits_do_not_overflow(device):
    logits = randn(5, 128, dtype=FP32).round()
    logits[1] = torch.tensor([-0.0, 0.0]).repeat(64)
    logits[2] *= 1e38 / 3
    logits[3] -= 1000
    logits[4, :125] = -torch.inf
    check(device, logits, 8, False)


def test_padding_has_no_experts_and_garbage_has_no_weight(device):
    logits = randn(6, 100, dtype=BF16)
    clean_weights, clean_ids = run(device, logits, 4)
    logits[1], logits[2, 70], logits[3, 5], logits[4] = torch.nan, -torch.nan, torch.inf, -torch.inf
    weights, ids = run(device, logits, 4, is_padding=torch.arange(6) == 5)
    assert torch.equal(weights[0], clean_weights[0])
    assert torch.equal(ids[0], clean_ids[0])
    assert not weights[1:5].any()
    assert all(len(set(row) & set(range(100))) == 4 for row in ids[1:5].tolist())
    assert (ids[5] == -1).all()


def test_no_tokens(device):
    assert [result.shape for result in run(device, torch.empty(0, 8), 2)] == [(0, 2), (0, 2)]
