"""The method of vLLM's routed experts."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from moe_quant_plugin import ops
from moe_quant_plugin.formats.limits import check_routing
from moe_quant_plugin.layers.activations import activation_of
from moe_quant_plugin.layers.ledger import Ledger
from moe_quant_plugin.layers.parameters import Matrix, naming
from moe_quant_plugin.layers.projection import Projection
from moe_quant_plugin.layers.reloading import Arrivals
from moe_quant_plugin.layers.router import take_over
from moe_quant_plugin.layers.slices import expert_share
from moe_quant_plugin.loading.scheme import Scheme
from moe_quant_plugin.loading.staging import Span, Staging
from moe_quant_plugin.ops.operands import Experts


class MoeQuantMoEMethod(FusedMoEMethodBase):
    w13: ops.PackedMatrix  # once loaded
    w2: ops.PackedMatrix

    def __init__(self, moe: Any, name: str, schemes: tuple[Scheme, Scheme], ledger: Ledger, *, gpt_oss: bool) -> None:
        """gpt-oss keeps gate and up in one tensor, and its loader cuts that itself."""
        super().__init__(moe)
        self._name, self._schemes, self._ledger, self._gpt_oss = name, schemes, ledger, gpt_oss
        self._hidden_size = moe.hidden_dim  # before an all-to-all back end pads it
        self._arrivals = Arrivals()
        with naming(name):
            ledger.policy.admit(*schemes)
            self._activation = activation_of(moe)
        ledger.expect(self)

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        wanted = None if self.moe_kernel is None else self.moe_kernel.prepare_finalize.topk_indices_dtype()
        return torch.int32 if wanted is None else wanted

    @property
    def supports_eplb(self) -> bool:
        return True

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def _share(self, rank: int) -> tuple[Span, Span]:
        return expert_share(self._schemes[0], self.moe.intermediate_size, rank, self.moe.tp_size, gpt_oss=self._gpt_oss)

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: torch.dtype, moe_parallel_config: Any
    ) -> tuple[int, int]:
        width = intermediate_size_per_partition
        if self.moe.is_lora_enabled:  # vLLM cuts adapters by this size, and must cut them where we cut the experts
            width = self.moe.intermediate_size_per_partition_unpadded = self._share(0)[1].length
        return super().maybe_roundup_sizes(hidden_size, width, act_dtype, moe_parallel_config)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        if not num_experts:
            raise ValueError(f"{self._name}: this rank has no expert; use no more ranks than there are experts")
        moe, hidden = self.moe, Span(0, self._hidden_size, self._hidden_size)
        share, width = self._share(moe.tp_rank)
        names = [name for name in (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name) if name]
        rows, parts = share, [width.length] * len(names)
        if self._gpt_oss:
            names, rows, parts = ["gate_up_proj"], Span(*(2 * size for size in share)), [2 * width.length]
        gating = {"gated": moe.is_act_and_mul, "interleaved": moe.activation.value == "swigluoai"}
        first = partial(
            Staging, self._schemes[0], num_experts, parts, hidden, params_dtype, first_row=rows.start, **gating
        )
        second = partial(Staging, self._schemes[1], num_experts, [hidden.length], width, params_dtype)
        offloaded = self._ledger.is_offloaded
        matrix = partial(Matrix, offloaded=offloaded, keeps_names=offloaded or moe.is_lora_enabled)
        projection = partial(Projection, self._name, self._arrivals, idle=not share.length, gpt_oss=self._gpt_oss)
        with naming(self._name):
            check_routing(num_experts, moe.experts_per_token)
            self._projections = (
                projection(matrix(first, "w13_"), rows, names),
                projection(matrix(second, "w2_"), hidden, [layer.ckpt_down_proj_name]),
            )
        for one in self._projections:
            one.register(layer, self._ledger.may_come)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._projections[0].matrix.is_serving(layer):
            return
        is_reload = self._projections[0].matrix.packed is not None
        self.w13, self.w2 = (self._pack(layer, projection, is_reload) for projection in self._projections)
        self._arrivals.finish()
        if is_reload:
            return
        self._experts = self._with_biases(layer, self.w13, self.w2)
        expert_map = layer.expert_map
        self._expert_map = None if expert_map is None else expert_map.to(self.w13.codes.device, torch.int32)
        self._weight_on_input = bool(layer.apply_router_weight_on_input)
        with naming(self._name):
            self._prepare(layer)
        take_over(self._ledger.router_of(layer.layer_name), self.w13.codes.device)
        self._ledger.record(self, self._name, "MoE", self._schemes, self.w13, self.w2)

    def _pack(self, layer: Any, projection: Projection, is_reload: bool) -> ops.PackedMatrix:
        matrix, ledger = projection.matrix, self._ledger
        with naming(self._name):
            if is_reload:
                ledger.check_reload()
            matrix.reopen(layer)
        if is_reload or not ledger.is_dummy:
            projection.check_complete(layer)
        with naming(f"{self._name}.*.{' and '.join(projection.names)}"):
            packed = matrix.pack(layer, ledger.policy.options("MoE", self._schemes))
            if self.moe.moe_parallel_config.enable_eplb and not is_reload:  # a reload keeps the layout
                packed = ledger.balancer.agree(self._name, matrix.prefix, packed)
        projection.finish_bias(layer)
        return matrix.install(layer, packed)

    def _prepare(self, layer: Any) -> None:
        """Without adapters or tokens of other ranks, `apply` calls the op itself."""
        moe = self.moe
        if not (moe.is_lora_enabled or moe.dp_size > 1 or moe.moe_parallel_config.use_all2all_kernels):
            return ops.prepare_moe(self.w13, self.w2, self._activation)
        from moe_quant_plugin.layers.exchange import modular_kernel

        self.moe_kernel = modular_kernel(layer, partial(self._operands, weakref.proxy(layer)))
        for name in ("w13_weight", "w2_weight") if moe.is_lora_enabled else ():
            if not hasattr(layer, name):  # LoRA's method passes these on, and reads their length and device
                vars(layer)[name] = self.w13.codes.new_empty(len(self.w13.codes), 0)

    def _with_biases(self, layer: Any, w13: ops.PackedMatrix, w2: ops.PackedMatrix) -> Experts:
        first, second = (layer.w13_bias, layer.w2_bias) if self.moe.has_bias else (None, None)
        second = second if self.moe.tp_rank == 0 else None  # the ranks' results are added
        return Experts(w13, w2, first, second, self._activation)

    def _operands(self, layer: Any) -> Experts:
        if self._ledger.is_offloaded:
            return self._with_biases(layer, *(projection.matrix.current(layer) for projection in self._projections))
        return self._experts

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Any:
        """The routed experts' weighted sum. vLLM runs the shared experts, and adds the ranks' results."""
        w13, w2, w13_bias, w2_bias, activation = self._operands(layer)
        if self.moe_kernel is not None:
            return self.moe_kernel.apply(
                x,
                w13.codes,
                w2.codes,
                topk_weights,
                topk_ids,
                activation=layer.activation,
                global_num_experts=layer.global_num_experts,
                expert_map=self._expert_map,
                apply_router_weight_on_input=self._weight_on_input,
                shared_experts=shared_experts,
                shared_experts_input=shared_experts_input,
            )
        return ops.moe(
            x,
            w13,
            w2,
            topk_weights,
            topk_ids,
            activation=activation,
            expert_map=self._expert_map,
            w13_bias=w13_bias,
            w2_bias=w2_bias,
            weight_on_input=self._weight_on_input,
        )
