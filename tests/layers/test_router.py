"""Which of vLLM's routers get our kernel, and that they then choose as before."""

import copy

import pytest
import torch
from vllm.forward_context import get_forward_context, set_forward_context

from loading.stored_forms import FORMS, write_folder
from moe_quant_plugin.layers.router import SoftmaxRouter
from vllm_layers import DEVICE, ON_THIS_DEVICE, as_rank, build_runner, load_experts, quant_config, random_experts

pytestmark = ON_THIS_DEVICE
SIZES, FORM = (12, 128, 128), FORMS["gptq"]


def loaded_router(folder, **options):
    """The router before and after its experts are loaded, and the engine's configuration."""
    tensors, _ = random_experts(FORM, *SIZES)
    write_folder(folder, FORM.config, tensors)
    with as_rank() as config:
        runner = build_runner(quant_config(folder), *SIZES, top_k=3, **options)
    before = copy.copy(runner.router)
    load_experts(runner.routed_experts, tensors)
    return before, runner.router, config


@pytest.mark.parametrize(
    ("options", "is_ours"),
    [
        ({}, True),
        ({"scoring_func": "sigmoid"}, False),
        ({"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}, False),
        ({"custom_routing_function": print}, False),
    ],
    ids=["softmax", "sigmoid", "grouped", "custom"],
)
def test_only_the_plain_softmax_router_is_taken_over_and_only_on_a_gpu(tmp_path, options, is_ours):
    before, after, _ = loaded_router(tmp_path, **options)
    assert type(after) is (SoftmaxRouter if is_ours and DEVICE.type == "cuda" else type(before))


@pytest.mark.gpu
@pytest.mark.parametrize("renormalize", [False, True])
def test_it_chooses_as_vllm_does(tmp_path, renormalize):
    before, after, config = loaded_router(tmp_path, renormalize=renormalize)
    x, is_padding = torch.zeros(37, 128, device=DEVICE), torch.arange(37, device=DEVICE) >= 30
    for dtype in (torch.float32, torch.bfloat16):
        logits = torch.randn(37, 12, device=DEVICE).to(dtype)
        with set_forward_context(None, config):
            get_forward_context().is_padding = is_padding
            (wanted, wanted_ids), (weights, ids) = (router.select_experts(x, logits) for router in (before, after))
        assert torch.equal(ids, wanted_ids)
        torch.testing.assert_close(weights[:30], wanted[:30], rtol=1e-5, atol=0)
