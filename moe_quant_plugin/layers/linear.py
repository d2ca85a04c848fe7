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
from moe_quant_plugin.layers.ledger import Ledger
from moe_quant_plugin.layers.parameters import Matrix, naming
from moe_quant_plugin.layers.policy import is_read_through_identity
from moe_quant_plugin.layers.reloading import Arrivals
from moe_quant_plugin.layers.slices import column_parallel_rows
from moe_quant_plugin.loading.headers import DAMAGED, Module
from moe_quant_plugin.loading.scheme import Role, Scheme
from moe_quant_plugin.loading.staging import Span, Staging


def _stored_rows(layer: Any, parts: list[int]) -> dict[Any, Span]:
    """This rank's rows of each part, by vLLM's name for the part."""
    if isinstance(layer, ParallelLMHead):
        start, stop = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
        return {None: Span(start, stop - start, layer.org_vocab_size)}
    if isinstance(layer, ColumnParallelLinear):
        return column_parallel_rows(layer)
    return {None if len(parts) == 1 else part: Span(0, rows, rows) for part, rows in enumerate(parts)}


class MoeQuantLinearMethod(LinearMethodBase):
    weights: ops.PackedMatrix  # once loaded

    def __init__(self, name: str, scheme: Scheme, ledger: Ledger, stored: Module) -> None:
        """`stored` has the headers of the layer's first part, if its tensors will be loaded."""
        self._name, self._scheme, self._ledger, self._stored = name, scheme, ledger, stored
        self._rows: dict[Any, Span] = {}
        self._arrivals = Arrivals()
        with naming(name):
            ledger.policy.admit(scheme)
        ledger.expect(self)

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
        columns = Span(first, input_size_per_partition, input_size)
        self._parts = list(output_partition_sizes)
        stage = partial(Staging, self._scheme, 1, self._parts, columns, params_dtype)
        self._is_offloaded = self._ledger.is_offloaded and not isinstance(layer, ParallelLMHead)
        with naming(self._name):
            self._matrix = Matrix(stage, offloaded=self._is_offloaded, keeps_names=self._is_offloaded)
        self._matrix.register(layer, partial(self._loader, layer), self._stored)
        for name, role in self._matrix.roles.items():
            self._arrivals.add(name, len(self._parts), self._ledger.may_come(name, role))

    def _loader(self, layer: Any, name: str, role: Role | None) -> Callable:
        # vLLM keeps loaders in a table for reloads, where they must not keep the layer alive.
        method, owner = weakref.proxy(self), weakref.ref(layer)

        def load(param: Tensor, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
            with naming(method._name if loaded_shard_id is None else f"{method._name}, part {loaded_shard_id}"):
                method._load(owner(), name, role, param, loaded_weight, loaded_shard_id)

        return load

    def _load(self, layer: Any, name: str, role: Role | None, param: Tensor, tensor: Tensor, shard: Any) -> None:
        """The tensor holds one part, or the parts in a tuple, or all of them."""
        self._rows = self._rows or _stored_rows(layer, self._parts)
        order = list(self._rows)
        shards = order if shard is None else shard if isinstance(shard, tuple) else [shard]
        if role and not set(shards) <= set(order):
            raise ValueError(f"the layer has only the parts {order}; serve this model without moe_quant")
        if not self._arrivals.note(layer, name, param, shards) or role is None:
            return
        total, before = sum(self._rows[shard].total for shard in shards), 0
        with self._matrix.opened(layer) as staging:
            for shard in shards:
                rows = self._rows[shard]
                staging.load(role, tensor, 0, order.index(shard), Span(before + rows.start, rows.length, total))
                before += rows.total

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._matrix.is_serving(layer):
            return
        is_reload = self._matrix.packed is not None
        with naming(self._name):
            if is_reload:
                self._ledger.check_reload()
            self._matrix.reopen(layer)
            # Finding the rows makes copies, which vLLM would count if it happened in a reload.
            self._rows = self._rows or _stored_rows(layer, self._parts)
            if is_reload or not self._ledger.is_dummy:
                self._check_complete(self._rows)
            options = self._ledger.policy.options("linear", [self._scheme])
            packed = self._matrix.pack(layer, options, static=not is_read_through_identity(self._name))
            self.weights = self._matrix.install(layer, packed)
            self._arrivals.finish()
            if is_reload:
                return
            ops.prepare_linear(self.weights)
        if self._ledger.has_adapters and isinstance(layer, ParallelLMHead):  # LoRA reads its dtype and device
            vars(layer)["weight"] = packed.codes.new_empty(0, dtype=packed.layout.dtype)
        self._ledger.record(self, self._name, "linear", [self._scheme], self.weights)

    def _check_complete(self, rows: dict[Any, Span]) -> None:
        shards = list(rows)
        if missing := self._matrix.staging.missing([part for part, span in enumerate(rows.values()) if span.total]):
            suffix, _, part = missing[0]
            where = "" if shards[part] is None else f" of part {shards[part]}"
            raise ValueError(f"{suffix}{where} is missing; {DAMAGED}")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear(x, self._matrix.current(layer) if self._is_offloaded else self.weights, bias)
