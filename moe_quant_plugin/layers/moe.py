"""The method of vLLM's routed experts."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from moe_quant_plugin import ops
from moe_quant_plugin.layers import compat
from moe_quant_plugin.layers.activations import activation_of
from moe_quant_plugin.layers.context import LoadContext
from moe_quant_plugin.layers.features.reloading import ReloadCounter
from moe_quant_plugin.layers.own_loader import StagedMatrix
from moe_quant_plugin.layers.probe import Takeover, expert_sizes
from moe_quant_plugin.layers.projection import Projection
from moe_quant_plugin.layers.router import take_over
from moe_quant_plugin.layers.takeover import TakenMatrix
from moe_quant_plugin.loading.scheme import Scheme
from moe_quant_plugin.loading.slices import Span, expert_share, split_evenly
from moe_quant_plugin.loading.staging import Staging
from moe_quant_plugin.ops.operands import Experts
from moe_quant_plugin.plain_text import naming


class MoeQuantMoEMethod(FusedMoEMethodBase):
    w13: ops.PackedMatrix  # once loaded
    w2: ops.PackedMatrix
    is_dropped = False  # the model built the layer and did not keep it

    def __init__(
        self,
        moe: Any,
        name: str,
        schemes: Sequence[Scheme],
        context: LoadContext,
        takeover: Takeover | None,
        suffixes: set[str] | None,
        *,
        gpt_oss: bool,
    ) -> None:
        """Without `takeover` our own loader fills the layer. gpt-oss keeps gate and up in one tensor."""
        super().__init__(moe)
        self._name, self._schemes, self._context, self._gpt_oss = name, schemes, context, gpt_oss
        self._takeover, self._counter, self._activation = takeover, ReloadCounter(), activation_of(moe)
        self._suffixes = suffixes
        # These are the stored sizes. An all-to-all back end may pad the first, and a model may have padded the second.
        self._hidden_size, self._width = moe.hidden_dim, moe.intermediate_size
        if moe.intermediate_size_per_partition_unpadded != moe.intermediate_size_per_partition:
            self._width = moe.intermediate_size_per_partition_unpadded * moe.tp_size
        self._is_interleaved = moe.activation.value == "swigluoai"
        if takeover:
            compat.pose_as(self, takeover.method)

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
        """A rank's share of the experts' width, and what it packs. vLLM's loader splits evenly, but for gpt-oss."""
        if self._takeover and not self._gpt_oss:
            share = split_evenly(self._width, rank, self.moe.tp_size, unit=1)
            return share, share
        return expert_share(self._schemes[0], self._width, rank, self.moe.tp_size, gpt_oss=self._gpt_oss)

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
        moe, context, hidden = self.moe, self._context, Span(0, self._hidden_size, self._hidden_size)
        share, width = self._share(moe.tp_rank)
        names = [name for name in (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name) if name]
        rows, parts = share, [width.length] * len(names)
        if self._gpt_oss:
            names, rows, parts = ["gate_up_proj"], Span(*(2 * size for size in share)), [2 * width.length]
        projection = partial(Projection, self._name, self._counter, gpt_oss=self._gpt_oss)
        first = projection(names, rows=rows, columns=hidden)
        second = projection([layer.ckpt_down_proj_name], rows=hidden, columns=share)
        self._projections = first, second
        if self._takeover:
            native, fits = self._takeover
            with compat.skipping_kernel_selection(), compat.quietly():
                native.create_weights(layer=layer, **extra_weight_attrs | expert_sizes(layer, fits[1].shape))
            for one, scheme, fit, prefix in zip(self._projections, self._schemes, fits, ("w13_", "w2_"), strict=True):
                matrix = TakenMatrix(
                    scheme, fit, native, context, prefix, self._suffixes, offloaded=context.is_offloaded
                )
                matrix.is_gated = one is first and moe.is_act_and_mul
                one.take_over(layer, matrix)
        else:
            order = {"first_row": rows.start, "gated": moe.is_act_and_mul, "interleaved": self._is_interleaved}
            w13 = partial(Staging, self._schemes[0], num_experts, parts, hidden, params_dtype, **order)
            w2 = partial(Staging, self._schemes[1], num_experts, [hidden.length], width, params_dtype)
            with naming(self._name):
                first.stage(layer, StagedMatrix(w13, context, "w13_", self._suffixes, offloaded=context.is_offloaded))
                second.stage(layer, StagedMatrix(w2, context, "w2_", self._suffixes, offloaded=context.is_offloaded))
        for one in self._projections if context.is_offloaded or moe.is_lora_enabled else ():
            one.matrix.keep_names(*one.matrix.loaded_names)

    def after_construction(self, layer: Any) -> None:
        """The model is built. If it padded the experts, it may have zeroed their parameters, and our marks."""
        for one in self._projections if self._width != self.moe.intermediate_size else ():
            if isinstance(one.matrix, TakenMatrix):
                one.matrix.mark_unloaded(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_dropped or self._projections[0].matrix.is_serving(layer):
            return
        is_reload = self._projections[0].matrix.packed is not None
        self.w13, self.w2 = (self._pack(layer, projection, is_reload) for projection in self._projections)
        self._counter.finish()
        if is_reload:
            return
        compat.stop_posing(self)
        self._experts = self._with_biases(layer, self.w13, self.w2)
        expert_map = layer.expert_map
        self._expert_map = None if expert_map is None else expert_map.to(self.w13.codes.device, torch.int32)
        self._weight_on_input = bool(layer.apply_router_weight_on_input)
        with naming(self._name):
            self._prepare(layer)
        take_over(compat.router_of(self._context.compilation, layer), self.w13.codes.device)
        notes = {note for projection in self._projections for note in projection.matrix.notes}
        self._context.record(layer, sorted(notes), self.w13, self.w2)

    def _pack(self, layer: Any, projection: Projection, is_reload: bool) -> ops.PackedMatrix:
        matrix, context = projection.matrix, self._context
        with naming(self._name):
            if is_reload:
                context.check_reload()
            matrix.open(layer)
        if not matrix.is_dummy:
            projection.check_complete(layer)
        with naming(f"{self._name}.*.{' and '.join(projection.names)}"):
            packed = matrix.pack(layer, context.options(layer))
            if self.moe.moe_parallel_config.enable_eplb and not is_reload:  # a reload keeps the layout
                packed = context.balancer.agree(self._name, matrix.prefix, packed)
        projection.finish_bias(layer, interleaved=self._is_interleaved and projection is self._projections[0])
        return matrix.install(layer, packed)

    def _prepare(self, layer: Any) -> None:
        """Without adapters or tokens of other ranks, `apply` calls the op itself."""
        moe = self.moe
        if not (moe.is_lora_enabled or moe.dp_size > 1 or moe.moe_parallel_config.use_all2all_kernels):
            return ops.prepare_moe(self.w13, self.w2, self._activation)
        from moe_quant_plugin.layers.features.exchange import modular_kernel

        self.moe_kernel = modular_kernel(layer, partial(self._operands, weakref.proxy(layer)))
        for name in ("w13_weight", "w2_weight") if moe.is_lora_enabled else ():
            if not hasattr(layer, name):  # LoRA's method passes these on, and reads their length and device
                vars(layer)[name] = self.w13.codes.new_empty(len(self.w13.codes), 0)

    def _with_biases(self, layer: Any, w13: ops.PackedMatrix, w2: ops.PackedMatrix) -> Experts:
        first, second = (layer.w13_bias, layer.w2_bias) if self.moe.has_bias else (None, None)
        second = second if self.moe.tp_rank == 0 else None  # the ranks' results are added
        return Experts(w13, w2, first, second, self._activation)

    def _operands(self, layer: Any) -> Experts:
        if self._context.is_offloaded:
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
