"""vLLM's routers on kernels of ours, which are shorter and let the experts' first kernel start early."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter, get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from moe_quant_plugin.kernels.routers import LOGIT_TYPES, RoutingRule, Scoring
from moe_quant_plugin.ops.routing import top_k
from moe_quant_plugin.runtime.gpu import gpu

_SCORINGS = {"softmax": Scoring.SOFTMAX, "sigmoid": Scoring.SIGMOID}


def _bias_of(router: Any) -> Tensor | None:
    return getattr(router, "e_score_correction_bias", None)


def rule_of(router: Any) -> RoutingRule | None:
    """The rule by which a kernel of ours chooses what this router of vLLM's would, if there is one."""
    if type(router) not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return None
    bias, scoring = _bias_of(router), _SCORINGS.get(router.scoring_func)
    if scoring is None or getattr(router, "num_fused_shared_experts", 0) > 0:
        return None
    if bias is not None and (bias.dtype != torch.float32 or bias.shape != (router.global_num_experts,)):
        return None
    if type(router) is FusedTopKBiasRouter and not (router._hash_indices_table is None and router.bias_vl is None):
        return None  # it goes by the tokens' ids
    rule = RoutingRule(
        experts=router.global_num_experts,
        top_k=router.top_k,
        renormalizes=router.renormalize,
        scoring=scoring,
        has_bias=bias is not None,
        scaling_factor=getattr(router, "routed_scaling_factor", 1.0),
    )
    if type(router) is GroupedTopKRouter:
        # Otherwise vLLM goes through torch, with scores in the logits' dtype and no rule for ties.
        is_fused = envs.VLLM_USE_FUSED_MOE_GROUPED_TOPK and bias is not None and scoring is Scoring.SIGMOID
        if not is_fused or not 0 < router.num_expert_group < rule.experts or rule.experts % router.num_expert_group:
            return None
        rule = rule._replace(
            scoring=Scoring.SIGMOID_BY_TANH, groups=router.num_expert_group, kept_groups=router.topk_group
        )
    return rule if rule.has_kernel else None


def logit_types(rule: RoutingRule) -> tuple[torch.dtype, ...]:
    """Those for which vLLM's scores are FP32, as ours are. Its kernel for unusual groups keeps the logits' dtype."""
    if rule.scoring is not Scoring.SIGMOID_BY_TANH:
        return LOGIT_TYPES
    has_usual_groups = rule.groups == 1 or (rule.is_grouped and rule.kept_groups <= 4)
    return LOGIT_TYPES if has_usual_groups and rule.top_k <= 8 else (torch.float32,)


class WithOurKernel(BaseRouter):
    """Goes before vLLM's class. Only the choice is ours: load balancing and the recording of ids follow as before."""

    rule: RoutingRule
    logit_types: tuple[torch.dtype, ...]

    def _compute_routing(
        self, hidden_states: Tensor, router_logits: Tensor, indices_type: torch.dtype | None, **extras: Any
    ) -> tuple[Tensor, Tensor]:
        logits, bias, is_padding = router_logits, _bias_of(self), get_moe_padding_mask(len(router_logits))
        is_usual = logits.is_cuda and logits.shape[1:] == (self.rule.experts,) and logits.is_contiguous()
        is_usual &= logits.dtype in self.logit_types and (bias is None or (bias.is_cuda and bias.is_contiguous()))
        has_usual_mask = is_padding is None or (is_padding.dtype is torch.bool and len(is_padding) == len(logits))
        if torch.compiler.is_compiling() or not (is_usual and has_usual_mask):
            return super()._compute_routing(hidden_states, logits, indices_type, **extras)  # type: ignore[safe-super]
        return top_k(gpu(logits.get_device()), logits, self.rule, bias=bias, is_padding=is_padding)


@functools.cache
def _subclass(native: type) -> type:
    return type(native.__name__, (WithOurKernel, native), {"__module__": __name__})


def take_over(router: Any, device: torch.device) -> None:
    """Every other kind of router stays vLLM's."""
    if device.type == "cuda" and (rule := rule_of(router)):
        gpu(device.index).load([rule.kernel])
        router.rule, router.logit_types, router.__class__ = rule, logit_types(rule), _subclass(router.__class__)
