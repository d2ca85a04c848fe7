"""The ops in plain torch, for CPU tensors. A GPU never falls back to these."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moe_quant_plugin.formats.fp8_fp4 import dequantize_group
from moe_quant_plugin.formats.layout import FP8_BLOCK
from moe_quant_plugin.formats.packed import PackedMatrix
from moe_quant_plugin.formats.packing import unpack
from moe_quant_plugin.kernels.activation import Activation
from moe_quant_plugin.ops.operands import Experts, Routing


def _multiply(x: Tensor, packed: PackedMatrix, expert: int) -> Tensor:
    return x.float() @ unpack(packed.select(slice(expert, expert + 1))).dequantize()[0].T


def _activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    gate, up = x.chunk(2, -1) if gated else (x, x)
    limit, alpha = activation.limit, activation.alpha
    clamped = gate.clamp(max=limit)
    match activation.function:
        case "silu":
            result = clamped * torch.sigmoid(alpha * clamped)
        case "gelu":
            result = functional.gelu(clamped)
        case "gelu_tanh":
            result = functional.gelu(clamped, approximate="tanh")
        case "relu2":
            result = clamped.relu().square()
        case "silu_capped":
            result = (gate * torch.sigmoid(alpha * gate)).clamp(max=limit)
        case "situ":
            result = alpha * torch.tanh(gate / alpha) * torch.sigmoid(gate)
            up = limit * torch.tanh(up / limit) if math.isfinite(limit) else up
    return result * (up.clamp(-limit, limit) + activation.beta) if gated else result


def linear(x: Tensor, packed: PackedMatrix, bias: Tensor | None) -> Tensor:
    result = _multiply(x, packed, 0)
    return (result if bias is None else result + bias).to(x.dtype)


def fp8_gemm(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    result = a.float() @ b.float().T * b_scales.view(1, -1) * a_scales.view(-1, 1)
    return (result if bias is None else result + bias).to(dtype)


def moe(x: Tensor, experts: Experts, routing: Routing) -> Tensor:
    return adapted_moe(x, experts, routing, None)[0]


def adapted_moe(x: Tensor, experts: Experts, routing: Routing, addend: Tensor | None) -> tuple[Tensor, Tensor]:
    """The result, and each slot's hidden activations."""
    w13, w2, ids, top_k = experts.w13, experts.w2, routing.ids.flatten().long(), routing.ids.shape[1]
    if routing.expert_map is not None:
        known = (ids >= 0) & (ids < len(routing.expert_map))
        ids = torch.where(known, routing.expert_map[ids * known], -1)
    out, hidden = x.new_zeros(len(x), w2.layout.rows, dtype=torch.float32), x.new_zeros(len(ids), w13.layout.outputs)
    for expert in ids[(ids >= 0) & (ids < len(w13.codes))].unique().tolist():
        (slots,) = (ids == expert).nonzero(as_tuple=True)
        weights = routing.weights.flatten()[slots, None]
        result = _multiply(x[slots // top_k], w13, expert) + (0 if addend is None else addend[slots])
        result *= weights if routing.weight_on_input else 1
        if experts.w13_bias is not None:
            result += experts.w13_bias[expert]
        hidden[slots] = _activate(result, experts.activation, w13.layout.gated).to(x.dtype)
        partials = _multiply(hidden[slots], w2, expert)
        if experts.w2_bias is not None:
            partials += experts.w2_bias[expert]
        out.index_add_(0, slots // top_k, partials if routing.weight_on_input else partials * weights)
    return out.to(x.dtype), hidden


def grouped(a: Tensor, scales: Tensor, packed: PackedMatrix, index: Tensor, out: Tensor) -> None:
    for group in range(len(packed.codes)):
        rows: Any = index == group if a.dim() == 2 else (group, slice(max(0, int(index[group]))))
        x = a.float()[rows] * scales[rows].repeat_interleave(FP8_BLOCK, -1)
        out[rows] = (x @ dequantize_group(packed, group).T).to(out.dtype)
