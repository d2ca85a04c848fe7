"""The ops as kernel launches, given operands that have passed their checks.

Scratch tensors may be freed as soon as their last kernel is queued: torch hands the memory only to later work on
the same stream.
"""

import torch
from torch import Tensor

from moe_quant_plugin import dispatch, kernels
from moe_quant_plugin.dispatch import Gemm, MoePlan
from moe_quant_plugin.kernels import Role
from moe_quant_plugin.layouts.layout import FP8_BLOCK, Layout, PackedMatrix, ceil_div, round_up
from moe_quant_plugin.ops.operands import Experts, Routing
from moe_quant_plugin.runtime.kernel import Device

Fields = tuple[float, ...]  # the members of a parameter struct

_NO_ROUTING = (0, 0, 0, 0, 0, 0)
_NO_SCALES = (0, 1, 0, 0, 0)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _fraction(slots_per_row: int) -> int:
    """Lets a kernel divide by multiplying, which is exact while slots times the divisor stays below 2^31."""
    return ceil_div(2**31, slots_per_row)


def _readable(device: Device, x: Tensor, layout: Layout) -> Tensor:
    """x as rows that a kernel can read, copied only if it must be."""
    if x.dim() != 2:
        x = x.reshape(-1, layout.columns)
    row_stride, column_stride = x.stride()
    if column_stride == 1 and row_stride < 2**31 and (layout.gathered or not (row_stride % 8 or x.data_ptr() % 16)):
        return x
    return device.empty(x.shape, x.dtype).copy_(x)


def _input(
    device: Device, x: Tensor, slots_per_row: int, packed: PackedMatrix, routing: Fields, role: Role
) -> tuple[Fields, object]:
    """16-bit activations as a GEMM's Input, gathered and rounded to INT8 if it needs that, and what this points to."""
    layout = packed.layout
    if layout.gathered:
        gathered = device.empty((x.shape[0] * slots_per_row, layout.depth), x.dtype)
        addresses = x.data_ptr(), _address(packed.columns), gathered.data_ptr()
        params = kernels.GATHER_PARAMS.pack(*routing, *addresses, x.stride(0), layout.depth, slots_per_row)
        device.launch(kernels.GATHER, (len(gathered), 1, 1), params)
        x, slots_per_row = gathered, 1
    fields = x.data_ptr(), 2 * x.stride(0), x.shape[1], layout.lead, _fraction(slots_per_row), *_NO_SCALES
    if role.activations != "int8":
        return fields, x
    rounded, scales = device.empty((len(x), layout.depth), torch.int8), device.empty((len(x), 1), torch.float32)
    params = kernels.ROUND_TO_INT8_PARAMS.pack(*fields, rounded.data_ptr(), scales.data_ptr(), layout.depth // 32)
    device.launch(kernels.ROUND_TO_INT8[x.dtype], (len(x), 1, 1), params)
    return _byte_input(rounded, scales, slots_per_row), (rounded, scales)


def _byte_input(x: Tensor, scales: Tensor, slots_per_row: int) -> Fields:
    """Contiguous 8-bit rows, with scales of [rows, blocks] or [groups, rows, blocks]."""
    strides, (rows, width) = (0, *scales.stride())[-3:], x.shape[-2:]
    return x.data_ptr(), width, width // 2, 0, _fraction(slots_per_row), scales.data_ptr(), rows, *strides


def _empty_fp8(device: Device, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    blocks = ceil_div(columns, FP8_BLOCK)
    return device.empty((rows, blocks * FP8_BLOCK), torch.uint8), device.empty((rows, blocks), torch.float32)


def _launch_gemm(
    device: Device, gemm: Gemm, items: int, packed: PackedMatrix, bias: Tensor | None, rows: Fields, *rest: float
) -> None:
    """`rest` is the parameters of the schedule and the epilogue."""
    layout = packed.layout
    addresses = packed.codes.data_ptr(), _address(packed.scales), _address(packed.row_scales), _address(bias)
    sizes = layout.rows, layout.panels, layout.chunks, layout.records
    params = gemm.role.params.pack(*addresses, *sizes, *rows, gemm.row_blocks, gemm.prefetch_chunks, *rest)
    device.launch(gemm.kernel, (min(gemm.row_blocks * items, gemm.most_blocks), 1, 1), params)


def linear(device: Device, x: Tensor, packed: PackedMatrix, bias: Tensor | None, gemm: Gemm | None = None) -> Tensor:
    layout = packed.layout
    out = device.empty((*x.shape[:-1], layout.rows), x.dtype)
    if tokens := x.numel() // layout.columns:
        gemm = gemm or dispatch.linear_plan(layout.key, device.card, tokens)
        rows, _held = _input(device, _readable(device, x, layout), 1, packed, _NO_ROUTING, gemm.role)
        _launch_gemm(device, gemm, ceil_div(tokens, gemm.tokens), packed, bias, rows, tokens, out.data_ptr())
    return out


def grouped(
    device: Device, a: Tensor, scales: Tensor, packed: PackedMatrix, index: Tensor, out: Tensor, gemm: Gemm
) -> None:
    """`index` is the group ids of the contiguous form, or the row counts of the masked form."""
    groups, rows = packed.codes.shape[0], a.shape[-2]
    if rows:
        items = ceil_div(rows, gemm.tokens) * (groups if gemm.role is kernels.MASKED else 1)
        schedule = index.data_ptr(), groups, rows
        _launch_gemm(device, gemm, items, packed, None, _byte_input(a, scales, 1), *schedule, out.data_ptr())


def moe(device: Device, x: Tensor, experts: Experts, routing: Routing, plan: MoePlan | None = None) -> Tensor:
    w13, w2, activation = experts.w13, experts.w2, experts.activation
    tokens, top_k = routing.ids.shape
    slots, count, rows = tokens * top_k, w13.codes.shape[0], w2.layout.rows
    out = device.empty((tokens, rows), x.dtype)
    if not tokens:
        return out
    mapped = 0 if routing.expert_map is None else routing.expert_map.shape[0]
    first, second, sorts = plan or dispatch.moe_plan(
        w13.layout.key, w2.layout.key, activation.function, device.card, tokens, top_k, count, mapped or count
    )
    route = (routing.ids.data_ptr(), _address(routing.expert_map), slots, top_k, count, mapped)
    weights = routing.weights.data_ptr()
    input_weights, output_weights = (weights, 0) if routing.weight_on_input else (0, weights)
    first_input, _held = _input(device, _readable(device, x, w13.layout), top_k, w13, route, first.role)
    if first.role.fp8:
        hidden, hidden_scales = _empty_fp8(device, slots, w13.layout.outputs)
    else:
        hidden, hidden_scales = device.empty((slots, w13.layout.outputs), x.dtype), None

    # One allocation holds the terms, then either the sorted lists or the counters.
    stride, items = round_up(rows, 4), min(slots, count) + (slots // first.tokens if sorts else 0)
    integers = slots + 3 * items + 1 if sorts else tokens * second.row_blocks
    scratch = device.empty((slots * stride + integers,), torch.float32)
    terms = (scratch.data_ptr(), out.data_ptr(), stride, top_k)
    rest = terms[0] + 4 * slots * stride
    schedule = (*route, rest, rest + 4 * slots, rest + 4 * (integers - 1)) if sorts else (*route, 0, 0, 0)
    cleared = (0, 0, 0, 0) if sorts else (rest, out.data_ptr(), integers, tokens * rows)
    if first.role.fp8:
        rounded, scales = _sort_and_round(device, (*schedule, first.tokens, items), count, x, first_input)
        first_input = _byte_input(rounded, scales, top_k)
    elif sorts:
        device.launch(kernels.SORT, (count, 1, 1), kernels.SORT_PARAMS.pack(*schedule, first.tokens, items))

    function = activation.limit, activation.alpha, activation.beta
    epilogue = hidden.data_ptr(), _address(hidden_scales), input_weights, *function, *cleared
    _launch_gemm(device, first, items, w13, experts.w13_bias, first_input, *schedule, *epilogue)
    if hidden_scales is None:
        second_input, _also_held = _input(device, hidden, 1, w2, route, second.role)
    else:
        second_input = _byte_input(hidden, hidden_scales, 1)
    _launch_gemm(
        device, second, items, w2, experts.w2_bias, second_input, *schedule, *terms, output_weights, cleared[0]
    )
    if sorts:
        kernel = kernels.SUM[x.dtype]
        grid = (tokens, ceil_div(rows, 4 * kernel.threads), 1)
        device.launch(kernel, grid, kernels.SUM_PARAMS.pack(*route, *terms, rows))
    return out


def _sort_and_round(device: Device, sort: Fields, experts: int, x: Tensor, rows: Fields) -> tuple[Tensor, Tensor]:
    kernel = kernels.SORT_AND_ROUND[x.dtype]
    rounded, scales = _empty_fp8(device, *x.shape)
    params = kernels.SORT_AND_ROUND_PARAMS.pack(*sort, *rows, rounded.data_ptr(), scales.data_ptr(), *scales.shape)
    device.launch(kernel, (experts + ceil_div(rounded.numel(), 32 * kernel.threads), 1, 1), params)
    return rounded, scales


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
