"""The routers' kernels: the plain softmax, and scores with a correction bias and groups."""

import pytest
import torch

from kernel_runs import put, randn
from matrices import BF16, FP16, FP32
from moe_quant_plugin.kernels.routers import RoutingRule, Scoring
from moe_quant_plugin.ops.routing import top_k as launch_router


def route(device, logits, rule, bias=None, is_padding=None):
    assert rule.has_kernel
    device.load([rule.kernel])
    extras = {"bias": put(device, bias), "is_padding": put(device, is_padding)}
    return [result.cpu() for result in launch_router(device, device.copy(logits), rule, **extras)]


def run(device, logits, top_k, renormalizes=True, is_padding=None):
    return route(device, logits, RoutingRule(logits.shape[1], top_k, renormalizes), is_padding=is_padding)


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


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)
def test_ties_go_to_the_lowest_expert_and_extreme_logits_do_not_overflow(device, dtype):
    logits = randn(5, 128, dtype=dtype).round()
    logits[1] = torch.tensor([-0.0, 0.0]).repeat(64)
    logits[2] *= torch.finfo(dtype).max / 10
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


def best(values, count):
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]


def check_scores(device, logits, rule, bias):
    scores = logits.double().softmax(1) if rule.scoring is Scoring.SOFTMAX else logits.double().sigmoid()
    groups = (scores + (0 if bias is None else bias.double())).unflatten(1, (rule.groups, -1))
    if rule.groups > 1:
        kept = best(groups.topk(2).values.sum(2), rule.kept_groups)
        groups[torch.ones(groups.shape[:2], dtype=torch.bool).scatter(1, kept, False)] = -torch.inf
    wanted_ids = best(groups.flatten(1), rule.top_k)
    wanted = scores.gather(1, wanted_ids)
    wanted *= rule.scaling_factor / (wanted.sum(1, keepdim=True) if rule.renormalizes else 1)
    weights, ids = route(device, logits, rule, bias)
    assert torch.equal(ids.long(), wanted_ids)
    # Near 0, the sigmoid by tanh is a difference of two numbers near 0.5.
    torch.testing.assert_close(weights.double(), wanted, rtol=4e-6, atol=2e-6 * (rule.scoring is TANH))


TANH = Scoring.SIGMOID_BY_TANH
DEEPSEEK_V3 = RoutingRule(256, 8, True, TANH, has_bias=True, groups=8, kept_groups=4, scaling_factor=2.5)
RULES = [
    DEEPSEEK_V3,
    RoutingRule(160, 6, False, TANH, has_bias=True, groups=8, kept_groups=3),
    RoutingRule(60, 8, True, TANH, has_bias=True, groups=5, kept_groups=1),
    RoutingRule(6, 4, True, TANH, has_bias=True, groups=3, kept_groups=2),
    RoutingRule(128, 8, True, TANH, has_bias=True, groups=2, kept_groups=2),
    RoutingRule(384, 8, True, TANH, has_bias=True, scaling_factor=2.827),
    RoutingRule(1000, 32, True, Scoring.SIGMOID, has_bias=True),
    RoutingRule(5, 5, False, Scoring.SIGMOID),
    RoutingRule(33, 6, True, has_bias=True),
    RoutingRule(64, 2, False, scaling_factor=16.0),
]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: f"{rule.scoring.name}-{rule.experts}-in-{rule.groups}")
def test_each_rule_and_type(device, rule):
    bias = randn(rule.experts, dtype=FP32, seed=1) / 8 - 0.7 if rule.has_bias else None  # some sums are negative
    for dtype in (FP32, FP16, BF16):
        check_scores(device, randn(9, rule.experts, dtype=dtype) - 1, rule, bias)


@pytest.mark.parametrize("rule", [DEEPSEEK_V3, RULES[2], RULES[6]], ids=["groups of 32", "groups of 12", "no groups"])
def test_ties_go_to_the_lowest_group_and_expert(device, rule):
    """Scores of 0, 0.5 and 1, and biases in quarters, add up exactly."""
    logits = (randn(40, rule.experts, dtype=FP32) / 4).round() * 1000
    logits[0] = 0
    for bias in (torch.zeros(rule.experts), randn(rule.experts, dtype=FP32).round() / 4):
        check_scores(device, logits, rule._replace(renormalizes=False), bias)


@pytest.mark.parametrize("rule", [DEEPSEEK_V3, RULES[6], RULES[8]], ids=lambda rule: rule.scoring.name)
def test_any_logits_give_distinct_experts_and_finite_weights_and_padding_gives_none(device, rule):
    logits, bias = randn(6, rule.experts, dtype=BF16), randn(rule.experts, dtype=FP32)
    clean_weights, clean_ids = route(device, logits, rule, bias)
    logits[1], logits[2, 7], logits[3, 5], logits[4] = torch.nan, -torch.nan, torch.inf, -torch.inf
    weights, ids = route(device, logits, rule, bias, is_padding=torch.arange(6) == 5)
    assert torch.equal(weights[0], clean_weights[0])
    assert torch.equal(ids[0], clean_ids[0])
    assert weights.isfinite().all()
    assert not weights[[1, 4, 5]].any()
    assert all(len(set(row) & set(range(rule.experts))) == rule.top_k for row in ids[1:5].tolist())
    assert (ids[5] == -1).all()


@pytest.mark.parametrize(
    "change",
    [{"groups": 16}, {"groups": 7}, {"experts": 512}, {"experts": 8}, {"experts": 16, "kept_groups": 3}, {"top_k": 33}],
    ids=str,
)
def test_rules_that_no_kernel_holds(change):
    assert not DEEPSEEK_V3._replace(**change).has_kernel
