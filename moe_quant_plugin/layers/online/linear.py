"""The method of a linear layer or an output head that is quantized on load."""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import ColumnParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import amax_for_tp_weight_quant

from moe_quant_plugin.layers import compat
from moe_quant_plugin.layers.context import LoadContext, building
from moe_quant_plugin.layers.linear import MoeQuantLinearMethod, stored_rows
from moe_quant_plugin.layers.online.compat import forget_plain_weight
from moe_quant_plugin.layers.online.forms import Form
from moe_quant_plugin.layers.online.matrix import PlainMatrix, PlainShape
from moe_quant_plugin.loading.errors import NOT_UNDERSTOOD
from moe_quant_plugin.loading.slices import Span
from moe_quant_plugin.plain_text import naming, plain_error


class OnLoadLinearMethod(MoeQuantLinearMethod):
    uses_meta_device = True
    _matrix: PlainMatrix  # type: ignore[assignment]

    def __init__(self, name: str, form: Form, context: LoadContext) -> None:
        super().__init__(name, form.scheme, context, takeover=None, stored={}, suffixes=None)
        self._form, self._plain, self._is_watching, self._is_offloaded = form, UnquantizedLinearMethod(), False, False
        compat.pose_as(self, self._plain)  # the layer then picks the loader that it has for plain weights

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        sizes = input_size_per_partition, output_partition_sizes, input_size, output_size, params_dtype
        with torch.device("meta"):
            self._plain.create_weights(layer, *sizes, **extra_weight_attrs)
        compat.stop_posing(self)
        layer.input_size_per_partition = input_size_per_partition  # vLLM reads it to dequantize, even if replicated
        self._parts, self._all_columns = list(output_partition_sizes), input_size
        shape = PlainShape(
            experts=1,
            rows=sum(self._parts),
            parts=PlainShape.stacked(self._parts, self._parts),
            columns=input_size_per_partition,
            splits_rows=sum(self._parts) != output_size,
            splits_columns=input_size_per_partition != input_size,
        )
        largest = partial(amax_for_tp_weight_quant, is_sharded=True)
        self._matrix = PlainMatrix(self._form, shape, self._context, "", largest)
        if building.get() is None:  # nothing will tell us when the model is built
            self._watch(layer)

    def after_construction(self, layer: Any) -> None:
        """The model is built, and has given the weight whatever loader it wants."""
        forget_plain_weight(layer)
        if self._is_watching:
            return
        is_usual = getattr(layer.weight.weight_loader, "__self__", None) is layer
        if is_usual and type(layer).__module__ == ColumnParallelLinear.__module__:
            with naming(self._name):
                self._rows = stored_rows(layer, self._parts)
        self._watch(layer)

    def _watch(self, layer: Any) -> None:
        self._is_watching = True
        check = partial(_check_size, self._rows, self._all_columns) if self._rows else None
        self._matrix.watch(layer, self._name, check)
        self._matrix.collect(layer)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> NoReturn:
        raise plain_error(f"{self._name} shares the embedding's weights; take it out of --quantization-config")


def _check_size(rows: dict[Any, Span], columns: int, tensor: Tensor, loaded_shard_id: Any = None) -> None:
    """vLLM would take the start of a tensor that is too large, without a word."""
    shard = loaded_shard_id
    shards = list(rows) if shard is None else list(shard) if isinstance(shard, tuple) else [shard]
    if not set(shards) <= rows.keys():
        return  # vLLM refuses the id
    wanted = [sum(rows[one].total for one in shards), columns]
    if tensor.dim() == 2 and list(tensor.shape) != wanted:
        part = "" if shard is None else f" of part {shard}"
        raise ValueError(f"weight{part} is {list(tensor.shape)}, not {wanted}; {NOT_UNDERSTOOD}")
