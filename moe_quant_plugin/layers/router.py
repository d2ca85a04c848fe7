"""vLLM's plain softmax router on a kernel of ours, which is shorter and lets the experts' first kernel start early."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

from moe_quant_plugin.kernels import auxiliary
from moe_quant_plugin.ops import launches
from moe_quant_plugin.runtime.gpu import gpu


class SoftmaxRouter(FusedTopKRouter):
    """Only the choice is ours. Load balancing and the recording of ids follow it as before."""

    def _compute_routing(
        self, hidden_states: Tensor, router_logits: Tensor, indices_type: torch.dtype | None, **extras: Any
    ) -> tuple[Tensor, Tensor]:
        logits, is_padding = router_logits, get_moe_padding_mask(len(router_logits))
        is_usual = logits.is_cuda and logits.shape[1:] == (self.global_num_experts,) and logits.is_contiguous()
        has_usual_mask = is_padding is None or (is_padding.dtype is torch.bool and len(is_padding) == len(logits))
        if torch.compiler.is_compiling() or not (is_usual and has_usual_mask and logits.dtype in auxiliary.LOGIT_TYPES):
            return super()._compute_routing(hidden_states, logits, indices_type, **extras)
        return launches.top_k(gpu(logits.get_device()), logits, self.top_k, self.renormalize, is_padding)


def take_over(router: Any, device: torch.device) -> None:
    """Every other kind of router stays vLLM's."""
    if device.type != "cuda" or type(router) is not FusedTopKRouter or router.scoring_func != "softmax":
        return
    experts = router.global_num_experts
    if experts <= auxiliary.MAX_ROUTED_EXPERTS and router.top_k <= min(experts, auxiliary.MAX_ROUTED_CHOICES):
        gpu(device.index).load([auxiliary.route(experts)])
        router.__class__ = SoftmaxRouter
