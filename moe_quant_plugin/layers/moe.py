"""The method of vLLM's routed experts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from moe_quant_plugin import ops
from moe_quant_plugin.dialects.headers import DAMAGED, PLAIN_DTYPES
from moe_quant_plugin.dialects.scheme import Role, Scheme
from moe_quant_plugin.layers.activations import activation_of
from moe_quant_plugin.layers.ledger import Ledger
from moe_quant_plugin.layers.parameters import Matrix, add_parameter, naming, remove_parameter
from moe_quant_plugin.layers.slices import expert_share
from moe_quant_plugin.layers.staging import Span, Staging, separate_halves
from moe_quant_plugin.limits import check_routing

_PARTS = {"w1": 0, "w3": 1, "w2": 0, "gpt_oss_w13": 0, "gpt_oss_w2": 0, None: 0}

Store = Callable[[Tensor, int, int, bool], None]  # a tensor, its local expert and part, and whether it is already cut


class _Projection:
    """The first or second matrix of every local expert, with its bias, while they load."""

    def __init__(self, prefix: str, staging: Staging, rows: Span, names: list[str], *, idle: bool) -> None:
        """`names` are the parts' names on disk. An `idle` rank has no share, and computes zeros."""
        self.prefix, self.matrix, self.names = prefix, Matrix(staging, prefix), names
        self._rows, self._idle = rows, idle
        self.bias: Tensor | None = None
        self._biases: set[tuple[int, int]] = set()

    def _span(self, cut: bool) -> Span:
        return Span(0, self._rows.length, self._rows.length) if cut else self._rows

    def store(self, role: Role | None, tensor: Tensor, expert: int, part: int, cut: bool) -> None:
        if role and not self._idle:
            if role is Role.CODES and tensor.dim() == 3:  # gpt-oss gives each block of codes an axis
                tensor = tensor.flatten(1)
            self.matrix.staging.load(role, tensor, expert, part, self._span(cut), cut=cut)

    def store_bias(self, tensor: Tensor, expert: int, part: int, cut: bool) -> None:
        rows = self._span(cut)
        if self.bias is None:
            if tensor.any():  # some GPTQ tools write biases of zeros
                raise ValueError("the checkpoint has a bias, which this architecture lacks; check config.json")
            return
        if tensor.shape != (rows.total,) or tensor.dtype not in PLAIN_DTYPES:
            raise ValueError(f"bias is {tensor.dtype} {list(tensor.shape)}, not {rows.total} numbers; {DAMAGED}")
        self.bias[expert, part * rows.length :][: rows.length].copy_(tensor[rows.indices])
        self._biases.add((expert, part))

    def missing(self) -> list[tuple[str, int, int]]:
        staging, parts = self.matrix.staging, range(len(self.names))
        biases = [] if self.bias is None else [(expert, part) for expert in range(staging.experts) for part in parts]
        matrices = [] if self._idle else staging.missing(parts)
        return matrices + [("bias", *key) for key in biases if key not in self._biases]


class MoeQuantMoEMethod(FusedMoEMethodBase):
    w13: ops.PackedMatrix  # once loaded
    w2: ops.PackedMatrix

    def __init__(self, moe: Any, name: str, schemes: tuple[Scheme, Scheme], ledger: Ledger, *, gpt_oss: bool) -> None:
        """gpt-oss keeps gate and up in one tensor, and its loader cuts that itself."""
        super().__init__(moe)
        self._name, self._schemes, self._ledger, self._gpt_oss = name, schemes, ledger, gpt_oss
        with naming(name):
            ledger.policy.admit(*schemes)
            self._activation = activation_of(moe)
        ledger.expect(self)

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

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
        moe, hidden = self.moe, Span(0, hidden_size, hidden_size)
        place = moe.intermediate_size, moe.tp_rank, moe.tp_size
        share, width = expert_share(self._schemes[0], *place, gpt_oss=self._gpt_oss)
        names = [name for name in (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name) if name]
        rows, parts = share, [width.length] * len(names)
        if self._gpt_oss:
            names, rows, parts = ["gate_up_proj"], Span(*(2 * size for size in share)), [2 * width.length]
        gating = {"gated": moe.is_act_and_mul, "interleaved": moe.activation.value == "swigluoai"}
        with naming(self._name):
            check_routing(num_experts, moe.experts_per_token)
            first = Staging(self._schemes[0], num_experts, parts, hidden, params_dtype, first_row=rows.start, **gating)
            second = Staging(self._schemes[1], num_experts, [hidden_size], width, params_dtype)
        self._projections = (
            _Projection("w13_", first, rows, names, idle=not share.length),
            _Projection("w2_", second, hidden, [layer.ckpt_down_proj_name], idle=not share.length),
        )
        for projection in self._projections:
            self._register(layer, projection)

    def _register(self, layer: Any, projection: _Projection) -> None:
        staging = projection.matrix.staging
        projection.matrix.register(
            layer, lambda role: self._loader(layer, projection, partial(projection.store, role)), {}
        )
        data = torch.zeros((staging.experts, staging.rows) if self.moe.has_bias else (0,), dtype=staging.dtype)
        loader = self._loader(layer, projection, projection.store_bias)
        bias = add_parameter(layer, f"{projection.prefix}bias", data, weight_loader=loader)
        projection.bias = bias if self.moe.has_bias else None

    def _loader(self, layer: Any, projection: _Projection, store: Store) -> Callable:
        def load(
            param: Tensor,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str | None,
            expert_id: int | None,
            return_success: bool = False,
        ) -> bool | None:
            local = 0 if expert_id is None else layer._map_global_expert_id_to_local_expert_id(expert_id)
            if local < 0:
                if weight_name.endswith("input_scale") and projection.matrix.staging.scheme.input_scale:
                    projection.matrix.staging.load_input_scale(loaded_weight)  # so that all ranks round alike
                return False if return_success else None
            # gpt-oss passes all local experts at once, cut for this rank. Llama 4 passes them whole.
            part, cut = _PARTS[shard_id], expert_id is None
            is_stack = cut or (loaded_weight.dim() == 3 and not self._gpt_oss)
            with naming(f"{self._name}.{'*' if is_stack else expert_id}.{projection.names[part]}"):
                projection.matrix.check_open()
                experts = projection.matrix.staging.experts
                if is_stack and len(loaded_weight) != experts:
                    raise ValueError(f"{weight_name} has {len(loaded_weight)} experts here, not {experts}; {DAMAGED}")
                for expert, tensor in enumerate(loaded_weight) if is_stack else [(local, loaded_weight)]:
                    store(tensor, expert, part, cut)
            return True if return_success else None

        vars(load)["supports_moe_loading"] = True
        return load

    def process_weights_after_loading(self, layer: Any) -> None:
        packed, biases, options = [], [], self._ledger.policy.options("MoE", self._schemes)
        for projection in self._projections:
            with naming(self._name):
                projection.matrix.check_open()
            if not self._ledger.is_dummy:
                self._check_complete(layer, projection)
            with naming(f"{self._name}.*.{' and '.join(projection.names)}"):
                packed.append(projection.matrix.pack(layer, options))
            if projection.bias is None:
                remove_parameter(layer, f"{projection.prefix}bias")
            elif projection.matrix.staging.interleaved:
                projection.bias.data = separate_halves(projection.bias.data).contiguous()
            biases.append(projection.bias)
        self.w13, self.w2 = packed
        self._w13_bias = biases[0]
        self._w2_bias = biases[1] if self.moe.tp_rank == 0 else None  # the ranks' results are added
        expert_map = layer.expert_map
        self._expert_map = None if expert_map is None else expert_map.to(self.w13.codes.device, torch.int32)
        self._weight_on_input = bool(layer.apply_router_weight_on_input)
        with naming(self._name):
            ops.prepare_moe(self.w13, self.w2, self._activation)
        self._ledger.record(self, self._name, "MoE", self._schemes, self.w13, self.w2)

    def _check_complete(self, layer: Any, projection: _Projection) -> None:
        if missing := projection.missing():
            suffix, local, part = missing[0]
            expert = local if layer.expert_map is None else layer.expert_map.tolist().index(local)
            raise ValueError(f"{self._name}.{expert}.{projection.names[part]}.{suffix} is missing; {DAMAGED}")

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """The routed experts' weighted sum. vLLM runs the shared experts, and adds the ranks' results."""
        return ops.moe(
            x,
            self.w13,
            self.w2,
            topk_weights,
            topk_ids,
            activation=self._activation,
            expert_map=self._expert_map,
            w13_bias=self._w13_bias,
            w2_bias=self._w2_bias,
            weight_on_input=self._weight_on_input,
        )
