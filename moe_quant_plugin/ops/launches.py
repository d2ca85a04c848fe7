"""The ops as kernel launches, given operands that have passed their checks.

Scratch tensors may be freed as soon as their last kernel is queued: torch hands the memory only to later work on
the same stream.
"""

import struct

import torch
from torch import Tensor

from moe_quant_plugin import dispatch, kernels
from moe_quant_plugin.activation import FUNCTIONS
from moe_quant_plugin.dispatch import Gemm, MoePlan
from moe_quant_plugin.layouts.layout import Layout, PackedMatrix, ceil_div, round_up
from moe_quant_plugin.ops.operands import Experts, Routing
from moe_quant_plugin.runtime.kernel import Device

_NO_ROUTING = (0, 0, 0, 0, 0, 0)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _readable(device: Device, x: Tensor, layout: Layout) -> Tensor:
    """x as rows that a kernel can read, copied only if it must be."""
    if x.dim() != 2:
        x = x.reshape(-1, layout.columns)
    row_stride, column_stride = x.stride()
    if column_stride == 1 and (layout.gathered or not (row_stride % 8 or x.data_ptr() % 16)):
        return x
    return device.empty(x.shape, x.dtype).copy_(x)


def _launch_gemm(
    device: Device,
    gemm: Gemm,
    items: int,
    x: Tensor,
    slots_per_row: int,
    packed: PackedMatrix,
    bias: Tensor | None,
    routing: tuple[int, ...],
    rest: tuple[float, ...],
    params: struct.Struct,
) -> None:
    """`rest` is the parameters of the schedule and the epilogue."""
    layout = packed.layout
    if layout.gathered:
        gathered = device.empty((x.shape[0] * slots_per_row, layout.depth), x.dtype)
        addresses = x.data_ptr(), _address(packed.columns), gathered.data_ptr()
        gather = kernels.GATHER_PARAMS.pack(*routing, *addresses, x.stride(0), layout.depth, slots_per_row)
        device.launch(kernels.GATHER, (len(gathered), 1, 1), gather)
        rows = (gathered.data_ptr(), layout.depth, layout.depth, 0, 1)
    else:
        rows = (x.data_ptr(), x.stride(0), layout.columns, layout.lead, slots_per_row)
    addresses = packed.codes.data_ptr(), _address(packed.scales), _address(packed.row_scales)
    sizes = layout.rows, layout.panels, layout.chunks, layout.records
    packed_params = params.pack(*addresses, _address(bias), *sizes, *rows, gemm.row_blocks, gemm.prefetch_chunks, *rest)
    device.launch(gemm.kernel, (gemm.row_blocks * items, 1, 1), packed_params)


def linear(device: Device, x: Tensor, packed: PackedMatrix, bias: Tensor | None, gemm: Gemm | None = None) -> Tensor:
    layout = packed.layout
    out = device.empty((*x.shape[:-1], layout.rows), x.dtype)
    if tokens := x.numel() // layout.columns:
        gemm = gemm or dispatch.linear_plan(layout.key, device.card, tokens)
        x, items, rest = _readable(device, x, layout), ceil_div(tokens, gemm.tokens), (tokens, out.data_ptr())
        _launch_gemm(device, gemm, items, x, 1, packed, bias, _NO_ROUTING, rest, kernels.LINEAR_PARAMS)
    return out


def moe(device: Device, x: Tensor, experts: Experts, routing: Routing, plan: MoePlan | None = None) -> Tensor:
    w13, w2, activation = experts.w13, experts.w2, experts.activation
    tokens, top_k = routing.ids.shape
    slots, count, rows = tokens * top_k, w13.codes.shape[0], w2.layout.rows
    out = device.empty((tokens, rows), x.dtype)
    if not tokens:
        return out
    mapped = 0 if routing.expert_map is None else routing.expert_map.shape[0]
    plan = plan or dispatch.moe_plan(w13.layout.key, w2.layout.key, device.card, tokens, top_k, count, mapped or count)
    x = _readable(device, x, w13.layout)
    route = (routing.ids.data_ptr(), _address(routing.expert_map), slots, top_k, count, mapped)
    weights = routing.weights.data_ptr()
    input_weights, output_weights = (weights, 0) if routing.weight_on_input else (0, weights)

    stride = round_up(rows, 4)
    hidden = device.empty((slots, w13.layout.outputs), x.dtype)
    term_values = device.empty((slots, stride), torch.float32)
    terms = (term_values.data_ptr(), out.data_ptr(), stride, top_k)
    if plan.sorts:
        items = slots // plan.first.tokens + count
        lists = device.empty((slots + 3 * items,), torch.int32)
        schedule = (*route, lists.data_ptr(), lists.data_ptr() + 4 * slots)
        device.launch(kernels.SORT, (count, 1, 1), kernels.SORT_PARAMS.pack(*schedule, plan.first.tokens))
        cleared = (0, 0, 0, 0)
    else:
        items = min(slots, count)
        counters = device.empty((tokens, plan.second.row_blocks), torch.int32)
        schedule = (*route, 0, 0)
        cleared = (counters.data_ptr(), out.data_ptr(), tokens * plan.second.row_blocks, tokens * rows)

    function = FUNCTIONS.index(activation.function), activation.limit, activation.alpha, activation.beta
    rest = (*schedule, hidden.data_ptr(), input_weights, *function, *cleared)
    _launch_gemm(device, plan.first, items, x, top_k, w13, experts.w13_bias, route, rest, kernels.FIRST_PARAMS)
    rest = (*schedule, *terms, output_weights, cleared[0])
    _launch_gemm(device, plan.second, items, hidden, 1, w2, experts.w2_bias, route, rest, kernels.SECOND_PARAMS)
    if plan.sorts:
        kernel = kernels.SUM[x.dtype]
        device.launch(
            kernel, (tokens, ceil_div(rows, 4 * kernel.threads), 1), kernels.SUM_PARAMS.pack(*route, *terms, rows)
        )
    return out


def repack(device: Device, codes: Tensor, layout: Layout) -> Tensor:
    """What layouts.marlin.pack_codes returns."""
    kernel = kernels.REPACK[layout.format.weight_type.bits]
    device.load([kernel])
    if not codes.is_contiguous() or codes.data_ptr() % 16:
        codes = device.empty(codes.shape, torch.uint8).copy_(codes)
    packed = device.empty((len(codes), layout.code_bytes), torch.uint8)
    params = kernels.REPACK_PARAMS.pack(codes.data_ptr(), packed.data_ptr(), layout.rows, layout.chunks, layout.gated)
    device.launch(kernel, (layout.panels * layout.chunks, len(codes), 1), params)
    return packed
