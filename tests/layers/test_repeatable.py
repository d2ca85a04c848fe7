"""The same bits for the same call and, with VLLM_BATCH_INVARIANT=1, for the same token in any batch."""

import pytest
import torch

from loading.stored_forms import FORMS
from moe_quant_plugin import ops
from vllm_layers import (
    DEVICE,
    EXPERTS,
    LINEAR,
    ON_THIS_DEVICE,
    assert_close,
    engine_config,
    expected_experts,
    random_experts,
    run_experts,
    whole_experts,
    whole_linear,
)

pytestmark = ON_THIS_DEVICE

SIZES, SHAPE = (8, 1024, 256), (256, 1024)


def routing(tokens, experts, top_k):
    return torch.rand(tokens, top_k) + 0.25, torch.rand(tokens, experts).argsort()[:, :top_k].int()


def both_layers(folder, form, **settings):
    (tensors, weights), (stored, matrix) = random_experts(FORMS[form], *SIZES), FORMS[form].random(*SHAPE)
    experts = whole_experts(folder / "moe", FORMS[form], tensors, SIZES, engine_config(**settings))
    return experts, weights, whole_linear(folder / "linear", FORMS[form], stored, SHAPE, **settings), matrix


@pytest.mark.gpu
def test_a_large_call_gives_the_same_bits_a_hundred_times(tmp_path):
    form, sizes = FORMS["gptq"], (128, 128, 128)
    layer = whole_experts(tmp_path, form, random_experts(form, *sizes)[0], sizes)
    operands = [tensor.to(DEVICE) for tensor in (torch.randn(4097, 128).bfloat16(), *routing(4097, 128, 16))]
    first = layer.forward_modular(*operands)
    assert first.isfinite().all()
    assert all(torch.equal(layer.forward_modular(*operands), first) for _ in range(100))


@pytest.mark.parametrize(("form", "activations"), [("gptq", "int8"), ("fp8-block", "auto")])
def test_batch_invariance_reaches_every_matrix_and_rules_out_rounding(
    tmp_path, monkeypatch, card, log, form, activations
):
    card(90)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    for name in ("prepare_linear", "prepare_moe"):
        monkeypatch.setattr(ops, name, lambda *_: None)
    experts, _, linear, _ = both_layers(tmp_path, form, activations=activations)
    for matrix in (experts.quant_method.w13, experts.quant_method.w2, linear.quant_method.weights):
        assert matrix.layout.policy.batch_invariant
        assert not (matrix.layout.policy.activations.is_fp8 or matrix.layout.policy.activations == "int8")
    for layer in (EXPERTS, LINEAR):
        assert f"{layer}: it keeps 16-bit activations, since rounding only large calls" in log.text


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["gptq", "fp8-block"])
def test_a_token_has_the_same_bits_in_any_batch(tmp_path, monkeypatch, form):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    experts, weights, linear, matrix = both_layers(tmp_path, form, activations="auto")
    x, (shares, ids) = torch.randn(257, 1024).bfloat16(), routing(257, 8, 4)
    routed, dense = run_experts(experts, x, (shares, ids)), linear(x.to(DEVICE))
    assert_close(routed, expected_experts(x, (shares, ids), weights))
    assert_close(dense, x.double() @ matrix.T)
    for rows in (slice(-tokens, None) for tokens in (1, 4, 16, 64)):
        assert torch.equal(run_experts(experts, x[rows], (shares[rows], ids[rows])), routed[rows])
        assert torch.equal(linear(x[rows].to(DEVICE)), dense[rows])
