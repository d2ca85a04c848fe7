"""The method of routed experts that are quantized on load."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.utils.quant_utils import amax_for_moe_weight_quant

from moe_quant_plugin import ops
from moe_quant_plugin.layers import compat
from moe_quant_plugin.layers.context import LoadContext, building
from moe_quant_plugin.layers.moe import MoeQuantMoEMethod
from moe_quant_plugin.layers.online.forms import Form
from moe_quant_plugin.layers.online.matrix import PlainMatrix, PlainShape, is_unloaded
from moe_quant_plugin.layers.parameters import ALREADY_PACKED, add_parameter
from moe_quant_plugin.loading.slices import Span, split_evenly
from moe_quant_plugin.loading.staging import separate_halves
from moe_quant_plugin.plain_text import plain_error


class _CopiedWhole(nn.Parameter):
    """gpt-oss fills plain experts by `copy_`, past their loader. On the meta device that would store nothing."""

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:  # type: ignore[override]
        if not self.is_meta:
            return super().copy_(other, non_blocking)
        self.weight_loader(self, other, is_whole=True)  # type: ignore[attr-defined]
        return self


class PlainProjection:
    """The first or second matrix of every local expert, with its bias.

    Attributes:
        names: The parts' names on disk.
    """

    def __init__(self, layer: str, names: list[str], matrix: PlainMatrix, shape: PlainShape) -> None:
        self.names, self.matrix, self._layer, self._shape = names, matrix, layer, shape
        self._bias = f"{matrix.prefix}bias"

    def check_complete(self, layer: Any) -> None:
        missing = self.matrix.missing(layer)
        for index, part in enumerate(self._shape.parts) if layer.moe_config.has_bias else ():
            biases = getattr(layer, self._bias).data[:, part.start : part.stop]
            if is_unloaded(biases):
                missing += [("bias", expert, index) for expert, bias in enumerate(biases) if is_unloaded(bias)]
        for suffix, local, index in missing:
            expert = local if layer.expert_map is None else layer.expert_map.tolist().index(local)
            name = f"{self._layer}.{expert}.{self.names[index]}.{suffix}"
            raise plain_error(f"{name} is missing; {self.matrix.why_missing}")

    def finish_bias(self, layer: Any, *, interleaved: bool) -> None:
        """Bring it to the rows of the packed matrix."""
        if layer.moe_config.has_bias:
            loaded = getattr(layer, self._bias).data
            bias = torch.cat([loaded[:, part.start : part.stop] for part in self._shape.parts], dim=1)
            add_parameter(layer, self._bias, separate_halves(bias).contiguous() if interleaved else bias)


class OnLoadMoEMethod(MoeQuantMoEMethod):
    uses_meta_device = True
    _projections: tuple[PlainProjection, PlainProjection]  # type: ignore[assignment]

    def __init__(self, moe: Any, name: str, form: Form, context: LoadContext, *, gpt_oss: bool) -> None:
        super().__init__(moe, name, [form.scheme] * 2, context, takeover=None, suffixes=None, gpt_oss=gpt_oss)
        self._form, self._is_watching = form, False
        self._padded_width = moe.intermediate_size_per_partition  # a model may pad its experts, and their tensors

    def _share(self, rank: int) -> tuple[Span, Span]:
        share = split_evenly(self._width, rank, self.moe.tp_size, unit=1)
        return share, share

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        moe, hidden, width = self.moe, self._hidden_size, self._padded_width
        used, is_split = self._share(moe.tp_rank)[0].length, moe.tp_size > 1
        names = [name for name in (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name) if name]
        rows, parts = width * len(names), PlainShape.stacked([width] * len(names), [used] * len(names))
        if self._is_interleaved:
            names, parts = ["gate_up_proj"], [range(2 * used)]
        order = {"gated": moe.is_act_and_mul, "interleaved": self._is_interleaved}
        w13 = PlainShape(experts=num_experts, rows=rows, parts=parts, columns=hidden, splits_rows=is_split, **order)
        w2 = PlainShape(experts=num_experts, rows=hidden, parts=[range(hidden)], columns=used, splits_columns=is_split)

        def project(prefix: str, names: list[str], shape: PlainShape, columns: int) -> PlainProjection:
            sizes = {"weight": (num_experts, shape.rows, columns), "bias": (num_experts, shape.rows)}
            for suffix in sizes if moe.has_bias else ["weight"]:
                data = torch.empty(sizes[suffix], dtype=params_dtype, device="meta")
                parameter = add_parameter(layer, prefix + suffix, data, **extra_weight_attrs)
                parameter.__class__ = _CopiedWhole if self._gpt_oss else nn.Parameter
            largest = partial(amax_for_moe_weight_quant, moe_tp_size=moe.tp_size)
            matrix = PlainMatrix(self._form, shape, self._context, prefix, largest)
            matrix.keep_names("weight", "weight_scale")  # other ranks' experts may still come, and look for it
            return PlainProjection(self._name, names, matrix, shape)

        self._projections = project("w13_", names, w13, hidden), project("w2_", [layer.ckpt_down_proj_name], w2, width)
        if building.get() is None:  # nothing will tell us when the model is built
            self.after_construction(layer)

    def after_construction(self, layer: Any) -> None:
        """The model is built, and has given the parameters whatever loaders it wants."""
        if self._is_watching:
            return
        self._is_watching = True
        for projection in self._projections:
            projection.matrix.watch(layer, self._name, bias=self.moe.has_bias)
        # Under load balancing the ranks compare their layouts, so all must finish their layers in one order.
        self._projections[0].matrix.collect(layer, at_the_end=self.moe.moe_parallel_config.enable_eplb)

    def _pack(self, layer: Any, projection: Any, is_reload: bool) -> ops.PackedMatrix:
        packed = super()._pack(layer, projection, is_reload)
        for suffix in ("weight", "bias") if self.moe.has_bias else ("weight",):
            getattr(layer, projection.matrix.prefix + suffix).weight_loader = _late_loader(layer, self._name)
        return packed


def _late_loader(layer: Any, name: str) -> Callable:
    """The layer is packed once this rank's experts have come. The checkpoint goes on to those of other ranks."""
    owner = weakref.ref(layer)

    def load(
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int | None,
        return_success: bool = False,
    ) -> bool | None:
        if expert_id is None or compat.local_expert(owner(), expert_id) >= 0:
            raise plain_error(
                f"{name}: {ALREADY_PACKED}. If the model loads an expert twice, add the layer to the ignore list of "
                "--quantization-config"
            )
        return False if return_success else None

    vars(load)["supports_moe_loading"] = True
    return load
