"""Routed experts that let an adapter in: a term enters before the activation function, whose output comes back."""

import torch
from torch import Tensor

from moe_quant_plugin import dispatch
from moe_quant_plugin.ops import launches
from moe_quant_plugin.ops.operands import Experts, Routing, check_moe, expect
from moe_quant_plugin.ops.reference import _activate, _multiply
from moe_quant_plugin.runtime.gpu import gpu


def _reference(x: Tensor, experts: Experts, routing: Routing, addend: Tensor) -> tuple[Tensor, Tensor]:
    w13, w2, ids, top_k = experts.w13, experts.w2, routing.ids.flatten().long(), routing.ids.shape[1]
    if routing.expert_map is not None:
        known = (ids >= 0) & (ids < len(routing.expert_map))
        ids = torch.where(known, routing.expert_map[ids * known], -1)
    out, hidden = x.new_zeros(len(x), w2.layout.rows, dtype=torch.float32), x.new_zeros(len(ids), w13.layout.outputs)
    for expert in ids[(ids >= 0) & (ids < len(w13.codes))].unique().tolist():
        (slots,) = (ids == expert).nonzero(as_tuple=True)
        weights = routing.weights.flatten()[slots, None]
        sums = (_multiply(x[slots // top_k], w13, expert) + addend[slots]) * (weights if routing.weight_on_input else 1)
        if experts.w13_bias is not None:
            sums += experts.w13_bias[expert]
        hidden[slots] = _activate(sums, experts.activation, w13.layout.gated).to(x.dtype)
        terms = _multiply(hidden[slots], w2, expert)
        if experts.w2_bias is not None:
            terms += experts.w2_bias[expert]
        out.index_add_(0, slots // top_k, terms if routing.weight_on_input else terms * weights)
    return out.to(x.dtype), hidden


def adapted_moe(x: Tensor, experts: Experts, routing: Routing, addend: Tensor) -> tuple[Tensor, Tensor]:
    """`ops.moe` with `addend` added to the first product, and the activation function's output.

    Both have a row for each entry of `routing.ids`. `addend` has all gate columns before all up columns. The output
    is zero where the id names no expert here. On a GPU, call `prepare_adapted` once first.
    """
    check_moe(x, experts, routing)
    expect("addend", addend, x.dtype, (routing.ids.numel(), experts.w13.layout.rows), x.device)
    if x.is_cuda:
        return launches.adapted_moe(gpu(x.get_device()), x, experts, routing, addend)
    return _reference(x, experts, routing, addend)


def prepare_adapted(experts: Experts) -> None:
    """Compile and load every kernel that `adapted_moe` can need."""
    w13, w2 = experts.w13, experts.w2
    if w13.codes.is_cuda:
        device = gpu(w13.codes.get_device())
        device.load(dispatch.adapted_kernels(w13.layout, w2.layout, experts.activation.function, device.card))
