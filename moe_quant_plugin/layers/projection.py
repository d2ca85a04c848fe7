"""The first or second matrix of every local expert, with its bias, while they load."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_quant_plugin.layers.parameters import Matrix, add_parameter, naming, remove_parameter
from moe_quant_plugin.layers.reloading import Arrivals
from moe_quant_plugin.loading.headers import DAMAGED, PLAIN_DTYPES
from moe_quant_plugin.loading.scheme import Role
from moe_quant_plugin.loading.staging import Span, separate_halves

_PARTS = {"w1": 0, "w3": 1, "w2": 0, "gpt_oss_w13": 0, "gpt_oss_w2": 0, None: 0}


class Projection:
    def __init__(
        self, layer: str, arrivals: Arrivals, matrix: Matrix, rows: Span, names: list[str], *, idle: bool, gpt_oss: bool
    ) -> None:
        """`names` are the parts' names on disk. An `idle` rank has no share, and computes zeros."""
        self.matrix, self.names = matrix, names
        self._layer, self._arrivals, self._rows, self._idle, self._gpt_oss = layer, arrivals, rows, idle, gpt_oss
        self._bias = f"{matrix.prefix}bias"
        self._biases: set[tuple[int, int]] = set()

    def register(self, layer: Any, may_come: Callable[[str, Role | None], bool]) -> None:
        staging, has_bias = self.matrix.staging, layer.moe_config.has_bias
        pieces = layer.global_num_experts * len(self.names)
        self.matrix.register(layer, partial(self._loader, layer), {})
        for name, role in self.matrix.roles.items():
            self._arrivals.add(name, pieces, may_come(name.removeprefix(self.matrix.prefix), role))
        data = torch.zeros((staging.experts, staging.rows) if has_bias else (1,), dtype=staging.dtype)
        add_parameter(layer, self._bias, data, weight_loader=self._loader(layer, self._bias, None))
        self._arrivals.add(self._bias, pieces, has_bias)

    def _loader(self, layer: Any, name: str, role: Role | None) -> Callable:
        # vLLM keeps loaders in a table for reloads, where they must not keep the layer alive.
        projection, owner = weakref.proxy(self), weakref.ref(layer)

        def load(
            param: Tensor,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str | None,
            expert_id: int | None,
            return_success: bool = False,
        ) -> bool | None:
            is_local = projection._load(owner(), name, role, param, loaded_weight, _PARTS[shard_id], expert_id)
            return is_local if return_success else None

        vars(load)["supports_moe_loading"] = True
        return load

    def _load(
        self, layer: Any, name: str, role: Role | None, param: Tensor, tensor: Tensor, part: int, expert: int | None
    ) -> bool:
        local = 0 if expert is None else layer._map_global_expert_id_to_local_expert_id(expert)
        # gpt-oss passes all local experts at once, cut for this rank. Llama 4 passes them whole.
        cut, experts = expert is None, self.matrix.staging.experts
        is_stack = cut or (tensor.dim() == 3 and not self._gpt_oss)
        pieces = ((one, part) for one in (range(layer.global_num_experts) if is_stack else [expert]))
        if not self._arrivals.note(layer, name, param, pieces) or (local < 0 and role is not Role.INPUT_SCALE):
            return local >= 0
        with naming(f"{self._layer}.{'*' if is_stack else expert}.{self.names[part]}"):
            if local < 0:
                with self.matrix.opened(layer) as staging:
                    staging.load_input_scale(tensor)  # so that all ranks round alike
                return False
            if is_stack and len(tensor) != experts:
                raise ValueError(f"{name} has {len(tensor)} experts here, not {experts}; {DAMAGED}")
            rows = Span(0, self._rows.length, self._rows.length) if cut else self._rows
            with self.matrix.opened(layer) as staging:
                for index, one in enumerate(tensor) if is_stack else [(local, tensor)]:
                    if name == self._bias:
                        self._store_bias(layer, one, index, part, rows)
                    elif role and not self._idle:
                        if role is Role.CODES and one.dim() == 3:  # gpt-oss gives each block of codes an axis
                            one = one.flatten(1)
                        staging.load(role, one, index, part, rows, cut=cut)
        return True

    def _store_bias(self, layer: Any, tensor: Tensor, expert: int, part: int, rows: Span) -> None:
        if not layer.moe_config.has_bias:
            if tensor.any():  # some GPTQ tools write biases of zeros
                raise ValueError("the checkpoint has a bias, which this architecture lacks; check config.json")
            return
        if tensor.shape != (rows.total,) or tensor.dtype not in PLAIN_DTYPES:
            raise ValueError(f"bias is {tensor.dtype} {list(tensor.shape)}, not {rows.total} numbers; {DAMAGED}")
        getattr(layer, self._bias).data[expert, part * rows.length :][: rows.length].copy_(tensor[rows.indices])
        self._biases.add((expert, part))

    def check_complete(self, layer: Any) -> None:
        staging, parts = self.matrix.staging, range(len(self.names))
        missing = [] if self._idle else staging.missing(parts)
        if layer.moe_config.has_bias:
            wanted = ((expert, part) for expert in range(staging.experts) for part in parts)
            missing += [("bias", *key) for key in wanted if key not in self._biases]
        if missing:
            suffix, local, part = missing[0]
            expert = local if layer.expert_map is None else layer.expert_map.tolist().index(local)
            raise ValueError(f"{self._layer}.{expert}.{self.names[part]}.{suffix} is missing; {DAMAGED}")

    def finish_bias(self, layer: Any) -> None:
        self._biases = set()
        if not layer.moe_config.has_bias:
            remove_parameter(layer, self._bias)
        elif self.matrix.staging.interleaved:
            bias = getattr(layer, self._bias).data
            bias.copy_(separate_halves(bias).clone())
