"""Which of vLLM's routers get our kernels, and that they then choose as before."""

import copy

import pytest
import torch
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

from host import H100, HostDevice
from loading.stored_forms import FORMS, write_folder
from moe_quant_plugin.layers.router import WithOurKernel, logit_types, rule_of
from moe_quant_plugin.ops.routing import top_k
from vllm_layers import DEVICE, ON_THIS_DEVICE, as_rank, build_runner, load_experts, quant_config, random_experts

pytestmark = ON_THIS_DEVICE
SIZES, FORM = (24, 128, 128), FORMS["gptq"]
BIAS = torch.randn(24, generator=torch.Generator().manual_seed(0)).to(DEVICE) / 8
SIGMOID, BIASED = {"scoring_func": "sigmoid"}, {"e_score_correction_bias": BIAS}
GROUPED = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
OURS = {
    "softmax": {},
    "biased softmax": BIASED,
    "sigmoid": SIGMOID,
    "biased sigmoid": SIGMOID | BIASED | {"routed_scaling_factor": 2.5},
    "groups": SIGMOID | BIASED | GROUPED | {"routed_scaling_factor": 2.5},
    "one group": SIGMOID | BIASED | GROUPED | {"num_expert_group": 1, "topk_group": 1},
}
VLLMS = {
    "groups without a bias": GROUPED,
    "groups of softmax scores": GROUPED | BIASED,
    "too many groups": OURS["groups"] | {"num_expert_group": 12},
    "unequal groups": OURS["groups"] | {"num_expert_group": 5},
    "16-bit bias": OURS["groups"] | {"e_score_correction_bias": BIAS.bfloat16()},
    "sqrtsoftplus": BIASED | {"scoring_func": "sqrtsoftplus"},
    "by token ids": SIGMOID | {"hash_indices_table": torch.zeros(9, 3, dtype=torch.int32)},
    "custom": {"custom_routing_function": print},
}


def loaded_router(folder, **options):
    """The router before and after its experts are loaded, and the engine's configuration."""
    tensors, _ = random_experts(FORM, *SIZES)
    write_folder(folder, FORM.config, tensors)
    with as_rank() as config:
        runner = build_runner(quant_config(folder), *SIZES, top_k=3, **options)
    before = copy.copy(runner.router)
    load_experts(runner.routed_experts, tensors)
    return before, runner.router, config


@pytest.mark.parametrize("name", OURS | VLLMS)
def test_which_routers_are_taken_over_and_only_on_a_gpu(tmp_path, name):
    before, after, _ = loaded_router(tmp_path, **(OURS | VLLMS)[name])
    assert (rule_of(before) is not None) == (name in OURS)
    assert isinstance(after, WithOurKernel) == (name in OURS and DEVICE.type == "cuda")
    assert isinstance(after, type(before))


def test_16_bit_logits_stay_vllms_where_it_would_round_their_scores(tmp_path):
    rule = rule_of(loaded_router(tmp_path, **OURS["groups"])[0])
    assert torch.bfloat16 in logit_types(rule)
    for change in ({"top_k": 9}, {"groups": 8, "kept_groups": 5}, {"kept_groups": 4}):
        assert logit_types(rule._replace(**change)) == (torch.float32,)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the next test compares with vLLM's kernels there")
@pytest.mark.parametrize("name", OURS)
def test_the_rule_is_that_of_vllms_torch_code(tmp_path, name):
    router, host, logits = loaded_router(tmp_path, **OURS[name])[0], HostDevice(H100), torch.randn(37, 24)
    rule, options = rule_of(router), {"num_expert_group": 1, "topk_group": 1} | OURS[name]
    options.pop("use_grouped_topk", None)
    with torch.compiler.set_stance("force_eager"):
        wanted, wanted_ids = grouped_topk(logits, logits, 3, True, **options)
    host.load([rule.kernel])
    weights, ids = top_k(host, logits, rule, bias=options.get("e_score_correction_bias"))
    by_expert = torch.zeros_like(logits)
    torch.testing.assert_close(
        by_expert.scatter(1, ids.long(), weights), by_expert.scatter(1, wanted_ids.long(), wanted)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("renormalize", [False, True])
def test_it_chooses_as_vllm_does(tmp_path, name, renormalize):
    before, after, config = loaded_router(tmp_path, renormalize=renormalize, **OURS[name])
    x, is_padding = torch.zeros(3007, 128, device=DEVICE), torch.arange(3007, device=DEVICE) >= 3000
    for dtype in (torch.float32, torch.bfloat16):
        logits = torch.randn(3007, 24, device=DEVICE).to(dtype)
        logits[:500] = logits[:500].round()
        logits[500:1000] *= 12 if "scoring_func" in OURS[name] else 1  # many sigmoids then round to 1
        with set_forward_context(None, config):
            get_forward_context().is_padding = is_padding
            (wanted, wanted_ids), (weights, ids) = (router.select_experts(x, logits) for router in (before, after))
        assert torch.equal(ids, wanted_ids)
        torch.testing.assert_close(weights[:3000], wanted[:3000], rtol=1e-5, atol=0)
