"""LoRA on experts. vLLM holds the adapters and multiplies by them; our kernels take the results in."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin

from moe_quant_plugin.layers.features.modular import StandardExperts
from moe_quant_plugin.ops.adapted import adapted_moe
from moe_quant_plugin.ops.operands import Experts, Routing


def _has_no_adapter(context: Any) -> bool:
    """vLLM's own kernels skip on this flag, so it also holds for a CUDA graph. It says nothing of others' tokens."""
    is_local = context.local_token_lora_mapping is None
    return is_local and bool(context.punica_wrapper.token_mapping_meta.no_lora_flag_cpu)


class AdaptedExperts(LoRAExpertsMixin, StandardExperts):
    """Adapters have the width of a full share of the experts, which the last ranks' matrices may fall short of."""

    def _compute(
        self, out: Tensor, x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, expert_map: Tensor | None
    ) -> None:
        context, layout = self._lora_context, experts.w13.layout
        if context is None or (_has_no_adapter(context) and not layout.policy.batch_invariant):
            return super()._compute(out, x, experts, weights, ids, expert_map)
        routing = Routing(weights.float().contiguous(), ids.int().contiguous(), expert_map, False)
        (tokens, top_k), hidden = ids.shape, layout.columns
        count, width = self.moe_config.num_local_experts, self.moe_config.intermediate_size_per_partition
        rows, x = (1 + layout.gated) * width, x.contiguous()
        common: dict[str, Any] = {"topk_weights": routing.weights, "num_tokens": tokens, "top_k_num": top_k}
        # vLLM chooses its tiles by the shapes of these two.
        common["w1"] = torch.empty(count, rows, hidden, device="meta")
        common["w2"] = torch.empty(count, hidden, width, device="meta")

        # An id of -1 may pass for expert 0 here: its addend is not read, and its activations are zero.
        first, known = x.new_zeros(tokens * top_k, rows), routing.ids.clamp(min=0)
        order = self.apply_w13_lora(context, y=first, x=x, topk_ids=known, expert_map=expert_map, **common)
        result, activations = adapted_moe(x, experts, routing, self._addend(first, layout.gated, layout.outputs))

        names = "sorted_token_ids_lora", "expert_ids_lora", "num_tokens_post_padded_lora", "token_lora_mapping"
        second = x.new_zeros(tokens, top_k, hidden)
        if layout.outputs < width:
            activations = pad(activations, (0, width - layout.outputs))
        common.update(zip(names, order, strict=True))
        self.apply_w2_lora(context, y=second, x=activations, **common)
        torch.add(result, second.sum(1), out=out)

    def _addend(self, first: Tensor, gated: bool, width: int) -> Tensor:
        """From the checkpoint's order of rows to all gate rows, then all up rows."""
        if self.moe_config.activation.value == "swigluoai":
            halves = first.unflatten(1, (-1, 2)).transpose(1, 2)
        else:
            halves = first.unflatten(1, (1 + gated, -1))
        return halves[..., :width].contiguous().flatten(1)
