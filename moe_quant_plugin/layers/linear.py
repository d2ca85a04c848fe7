"""The method of vLLM's linear layers and output head."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from moe_quant_plugin import ops
from moe_quant_plugin.layers import compat
from moe_quant_plugin.layers.context import LoadContext
from moe_quant_plugin.layers.features.reloading import ReloadCounter
from moe_quant_plugin.layers.own_loader import StagedMatrix
from moe_quant_plugin.layers.policy import is_read_through_identity
from moe_quant_plugin.layers.probe import Takeover
from moe_quant_plugin.layers.takeover import TakenMatrix
from moe_quant_plugin.loading.errors import NOT_UNDERSTOOD
from moe_quant_plugin.loading.headers import Header, Module
from moe_quant_plugin.loading.scheme import Scheme, TensorKind
from moe_quant_plugin.loading.slices import Span
from moe_quant_plugin.loading.staging import Staging
from moe_quant_plugin.plain_text import naming


def stored_rows(layer: Any, parts: list[int]) -> dict[Any, Span]:
    """This rank's rows of each part, by vLLM's name for the part."""
    if isinstance(layer, ParallelLMHead):
        start, stop = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
        return {None: Span(start, stop - start, layer.org_vocab_size)}
    if isinstance(layer, ColumnParallelLinear):
        return {shard: Span(*rows) for shard, rows in compat.column_parallel_rows(layer).items()}
    return {None if len(parts) == 1 else part: Span(0, rows, rows) for part, rows in enumerate(parts)}


class MoeQuantLinearMethod(LinearMethodBase):
    weights: ops.PackedMatrix  # once loaded
    is_dropped = False  # the model built the layer and did not keep it
    _matrix: TakenMatrix | StagedMatrix

    def __init__(
        self,
        name: str,
        scheme: Scheme,
        context: LoadContext,
        takeover: Takeover | None,
        stored: Module,
        suffixes: set[str] | None,
    ) -> None:
        """Without `takeover` our own loader fills the layer. `stored` has the headers of its first part, if known."""
        self._suffixes = suffixes
        self._name, self._scheme, self._context, self._takeover, self._stored = name, scheme, context, takeover, stored
        self._rows: dict[Any, Span] = {}
        self._counter = ReloadCounter()
        self._is_left_to_vllm = False
        if takeover:
            compat.pose_as(self, takeover.method)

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
        first = layer.tp_rank * input_size_per_partition if input_size_per_partition != input_size else 0
        self._parts, self._columns = list(output_partition_sizes), Span(first, input_size_per_partition, input_size)
        self._is_offloaded = self._context.is_offloaded and not isinstance(layer, ParallelLMHead)
        loader = partial(self._loader, layer)
        if self._takeover:
            native, (fit,) = self._takeover
            sizes = input_size_per_partition, output_partition_sizes, input_size, output_size, params_dtype
            with compat.skipping_kernel_selection(), compat.quietly():
                native.create_weights(layer, *sizes, **extra_weight_attrs)
            compat.forget_kernel(layer)
            compat.stop_posing(self)
            self._matrix = TakenMatrix(
                self._scheme, fit, native, self._context, "", self._suffixes, offloaded=self._is_offloaded
            )
            self._matrix.adopt(layer, loader)
        else:
            stage = partial(Staging, self._scheme, 1, self._parts, self._columns, params_dtype)
            with naming(self._name):
                self._matrix = StagedMatrix(stage, self._context, "", self._suffixes, offloaded=self._is_offloaded)
            self._matrix.register(layer, loader, self._stored)
        if self._is_offloaded:
            self._matrix.keep_names(*self._matrix.loaded_names)
        for name in self._matrix.kinds:
            self._counter.add(name, len(self._parts), self._matrix.is_expected(name))

    def after_construction(self, layer: Any) -> None:
        """The model is built. Finding the rows makes copies, which vLLM would count if it happened in a reload."""
        if self._rows:
            return
        # A model's own class may load by other rules than those of its bias, and needs no check of ours.
        if isinstance(self._matrix, StagedMatrix) or type(layer).__module__ == ColumnParallelLinear.__module__:
            with naming(self._name):
                self._rows = stored_rows(layer, self._parts)
        if isinstance(self._matrix, StagedMatrix):
            with naming(self._name):
                self._matrix.check_loaders(layer)
            self._matrix.filled_parts = [part for part, rows in enumerate(self._rows.values()) if rows.total]

    def leave_to_vllm(self) -> None:
        """The model has wrapped this method in one that reads vLLM's parameters, and will never call it."""
        if isinstance(self._matrix, StagedMatrix):
            raise ValueError(
                f"{self._name}: the model dequantizes this layer itself, and cannot read its {self._scheme}; "
                "use a checkpoint that leaves it unquantized"
            )
        self._is_left_to_vllm = True

    def _loader(self, layer: Any, name: str) -> Callable:
        # vLLM keeps loaders in a table for reloads, where they must not keep the layer alive.
        method, owner = weakref.proxy(self), weakref.ref(layer)

        def load(param: Tensor, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
            method._load(owner(), name, param, loaded_weight, loaded_shard_id)

        vars(load)["is_counted"] = True
        return load

    def _shard_ids(self, layer: Any) -> list[Any]:
        return list(self._rows or getattr(layer, "shard_ids", None) or [None])

    def _load(self, layer: Any, name: str, param: Tensor, tensor: Tensor, shard: Any) -> None:
        """The tensor holds one part, or the parts in a tuple, or all of them."""
        matrix, kind, shard_argument = self._matrix, self._matrix.kinds[name], [] if shard is None else [shard]
        if isinstance(matrix, TakenMatrix) and self._is_left_to_vllm:
            return matrix.load_unchecked(layer, name, param, tensor, *shard_argument)
        self.after_construction(layer)
        order = self._shard_ids(layer)
        shards = order if shard is None else list(shard) if isinstance(shard, tuple) else [shard]
        with naming(self._name if shard is None else f"{self._name}, part {shard}"):
            if kind and self._rows and not set(shards) <= set(order):
                raise ValueError(f"the layer has only the parts {order}; serve this model without moe_quant")
            if not self._counter.note(layer, name, param, shards) or kind is None:
                return None
            matrix.open(layer)
            if kind is TensorKind.INPUT_SCALE:
                return matrix.load_input_scale(tensor)
            total, before = sum(self._rows[shard].total for shard in shards if self._rows), 0
            if isinstance(matrix, TakenMatrix):
                # vLLM would take the start of a tensor that is too large, without a word.
                header = Header(tensor.dtype, tuple(tensor.shape))
                is_sliced = kind is not TensorKind.GROUP_INDEX and not matrix.shape.is_scalar(kind)
                if (
                    self._rows
                    and is_sliced
                    and (fault := self._scheme.misfit(kind, header, total, self._columns.total))
                ):
                    raise ValueError(f"{fault}; {NOT_UNDERSTOOD}")
                return matrix.load(layer, name, tensor, *shard_argument)
            for one in shards:
                rows = self._rows[one]
                matrix.load(name, tensor, 0, order.index(one), Span(before + rows.start, rows.length, total))
                before += rows.total
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        matrix = self._matrix
        if self.is_dropped or matrix.is_serving(layer):
            return
        is_reload = matrix.packed is not None
        self.after_construction(layer)
        with naming(self._name):
            if is_reload:
                self._context.check_reload()
            matrix.open(layer)
            for suffix, _, part in () if matrix.is_dummy else matrix.missing(layer):
                shards = self._shard_ids(layer)
                where = f" of part {shards[part]}" if len(shards) > 1 else ""
                raise ValueError(f"{suffix}{where} is missing; {matrix.why_missing}")
            options = self._context.options(layer)
            packed = matrix.pack(layer, options, static=not is_read_through_identity(self._name))
            self.weights = matrix.install(layer, packed)
            self._counter.finish()
            if is_reload:
                return
            ops.prepare_linear(self.weights)
        if self._context.has_adapters and isinstance(layer, ParallelLMHead):  # LoRA reads its dtype and device
            vars(layer)["weight"] = packed.codes.new_empty(0, dtype=packed.layout.dtype)
        self._context.record(layer, sorted(matrix.notes), self.weights)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self._is_offloaded:
            return ops.linear(x, self.weights, bias)
        # MLA takes codes that are called `weight` as a sign that the layer accepts its FP8 cache.
        x = x.to(self.weights.layout.dtype) if x.dtype is torch.float8_e4m3fn else x
        return ops.linear(x, self._matrix.current(layer), bias)
