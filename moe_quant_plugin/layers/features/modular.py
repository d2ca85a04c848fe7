"""Our experts in vLLM's modular interface, between the steps that send tokens to their ranks and fetch the results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from moe_quant_plugin import ops
from moe_quant_plugin.formats.layout import ceil_div
from moe_quant_plugin.ops.batched import batched_moe
from moe_quant_plugin.ops.operands import Experts

Shape = tuple[int, ...]


class _Experts(FusedMoEExpertsModular):
    """Tokens travel in 16 bits. Some back ends pad them to a hidden size of their own, which our matrices lack."""

    def __init__(self, moe: Any, experts: Callable[[], Experts], **batching: Any) -> None:
        super().__init__(moe, FUSED_MOE_UNQUANTIZED_CONFIG, **batching)
        self._experts = experts

    @staticmethod
    def _is_supported(*_: Any, **__: Any) -> bool:
        """vLLM asks these when it chooses among its own kernels. The method has made its checks by then."""
        return True

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _is_supported
    _supports_activation = _supports_parallel_config = _supports_batch_invariance = _is_supported

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> tuple[int, int, int, int, int]:
        return w1.shape[0], a1.shape[-2], self._experts().w13.layout.rows, a1.shape[-1], topk_ids.shape[1]


class StandardExperts(_Experts):
    """Takes a row for each token, and gives each token's weighted sum."""

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        # The padded format also admits rows of garbage whose ids are all -1.
        return getattr(FusedMoEActivationFormat, "PaddedStandard", FusedMoEActivationFormat.Standard)

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceNoOP:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> tuple[Shape, Shape, Shape]:
        return (0,), (0,), (M, K)

    def apply(  # type: ignore[override]
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        experts = self._experts()
        if apply_router_weight_on_input:  # the step before has done that
            topk_weights = torch.ones_like(topk_weights)
        hidden = experts.w2.layout.rows
        if hidden < output.shape[1]:
            output[:, hidden:].zero_()
            output, hidden_states = output[:, :hidden], hidden_states[:, :hidden]
        self._compute(output, hidden_states, experts, topk_weights, topk_ids, expert_map)

    def _compute(
        self, out: Tensor, x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, expert_map: Tensor | None
    ) -> None:
        w13, w2, w13_bias, w2_bias, activation = experts
        more: dict[str, Any] = {"expert_map": expert_map, "w13_bias": w13_bias, "w2_bias": w2_bias}
        out.copy_(ops.moe(x, w13, w2, weights, ids, activation=activation, **more))


class BatchedExperts(_Experts):
    """Takes a buffer of rows for each local expert, and leaves the routing weights to the step that follows."""

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceDelegate:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> tuple[Shape, Shape, Shape]:
        return (0,), (0,), (self.moe_config.num_local_experts, M, K)

    def apply(  # type: ignore[override]
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        topk_ids: Tensor,
        global_num_experts: int,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        experts, counts = self._experts(), expert_tokens_meta.expert_num_tokens[: len(output)]
        # Other ranks are taken to send as many tokens as this one.
        expected_rows = max(1, ceil_div(topk_ids.numel() * (self.num_dispatchers or 1), global_num_experts))
        hidden = experts.w2.layout.rows
        if hidden == output.shape[2]:
            batched_moe(hidden_states, experts, counts, expected_rows, output)
            return
        x = hidden_states[..., :hidden].contiguous()
        narrow = torch.empty_like(x)
        batched_moe(x, experts, counts, expected_rows, narrow)
        output[..., :hidden].copy_(narrow)
        output[..., hidden:].zero_()
