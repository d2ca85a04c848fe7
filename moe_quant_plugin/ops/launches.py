"""The ops as kernel launches, given operands that have passed their checks.

Scratch tensors may be freed as soon as their last kernel is queued: torch hands the memory only to later work on
the same stream.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_quant_plugin import dispatch, kernels
from moe_quant_plugin.dispatch import Gemm, MoePlan
from moe_quant_plugin.layouts.layout import FP8_BLOCK, TILE_ROWS, Layout, PackedMatrix, ceil_div, round_up
from moe_quant_plugin.ops.operands import Experts, Routing
from moe_quant_plugin.runtime.kernel import Device
from moe_quant_plugin.tiles import CudaCoreTile

Fields = tuple[float, ...]  # the members of a parameter struct

_PREFETCH_BYTES = 1024  # of each row of plain weights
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


def _sorting_blocks(packed: PackedMatrix) -> int:
    return ceil_div(packed.codes.shape[0], kernels.SORTED_EXPERTS)


def _consecutive(slots: int) -> Fields:
    """A Routing for the gather, in which each expert has so many slots in a row."""
    return 0, 0, slots, 0, 0, 0


def _input(
    device: Device, x: Tensor, slots_per_row: int, packed: PackedMatrix, routing: Fields, gemm: Gemm, sort: Fields = ()
) -> tuple[Fields, object]:
    """16-bit activations as a GEMM's Input, gathered and rounded if it needs that, and what this points to.

    With the parameters of a `sort`, the launch that rounds does that too.
    """
    layout = packed.layout
    if layout.gathered:
        gathered = device.empty((x.shape[0] * slots_per_row, layout.depth), x.dtype)
        addresses = x.data_ptr(), _address(packed.columns), gathered.data_ptr()
        params = kernels.GATHER_PARAMS.pack(*routing, *addresses, x.stride(0), layout.depth, slots_per_row)
        device.launch(kernels.GATHER, (len(gathered), 1, 1), params)
        x, slots_per_row = gathered, 1
    fields = x.data_ptr(), 2 * x.stride(0), x.shape[1], layout.lead, _fraction(slots_per_row), *_NO_SCALES
    if gemm.rounding is None:
        return fields, x
    if gemm.role.activations == "fp8":
        rounded, scales = _empty_fp8(device, len(x), layout.depth)
        blocks = ceil_div(rounded.numel(), 32 * gemm.rounding.threads)
    else:
        rounded = device.empty((len(x), layout.depth), torch.uint8 if gemm.role.fp8 else torch.int8)
        scales, blocks = device.empty((len(x), 1), torch.float32), len(x)
    rest = rounded.data_ptr(), scales.data_ptr(), _address(packed.input_scale), len(x), rounded.shape[1] // 32
    params = (kernels.SORT_AND_ROUND_PARAMS if sort else kernels.ROUNDING_PARAMS).pack(*sort, *fields, *rest)
    device.launch(gemm.rounding, (blocks + (_sorting_blocks(packed) if sort else 0), 1, 1), params)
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
        rows, _held = _input(device, _readable(device, x, layout), 1, packed, _consecutive(tokens), gemm)
        _launch_gemm(device, gemm, ceil_div(tokens, gemm.tokens), packed, bias, rows, tokens, out.data_ptr())
    return out


def fp8_gemm(
    device: Device, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    (tokens, columns), rows = a.shape, len(b)
    out = device.empty((tokens, rows), dtype)
    if tokens:
        is_aligned = not (b.data_ptr() % 16 or b.stride(0) % 16 or a.data_ptr() % 2 or a.stride(0) % 2)
        prefetch_bytes = min(_PREFETCH_BYTES, columns // 16 * 16) * is_aligned
        addresses = map(_address, (a, b, a_scales, b_scales, bias, out))
        sizes = a.stride(0), b.stride(0), rows, columns, a_scales.numel() > 1, b_scales.numel() > 1
        params = kernels.PLAIN_FP8_PARAMS.pack(*addresses, *sizes, is_aligned, prefetch_bytes)
        kernel = kernels.plain_fp8(CudaCoreTile.for_rows(rows, tokens, device.card), dtype)
        device.launch(kernel, (ceil_div(rows, TILE_ROWS), 1, 1), params)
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


def batched_moe(
    device: Device,
    x: Tensor,
    experts: Experts,
    counts: Tensor,
    expected_rows: int,
    out: Tensor,
    gemms: Sequence[Gemm] = (),
) -> None:
    """x is [experts, rows, K], and the first `counts` of each expert's rows are in use."""
    w13, w2, activation, (count, rows, _) = experts.w13, experts.w2, experts.activation, x.shape
    if not rows:
        return
    roles = kernels.batched_roles(activation.function, w13.layout.gated)
    first, second = gemms or (
        dispatch.grouped_plan(packed.layout.key, role, device.card, count, min(rows, expected_rows))
        for packed, role in zip((w13, w2), roles, strict=True)
    )
    hidden = device.empty((count * rows, w13.layout.outputs), x.dtype)
    epilogue = hidden.data_ptr(), 0, activation.limit, activation.alpha, activation.beta, 0, 0, 0, 0
    for gemm, packed, bias, source, rest in (
        (first, w13, experts.w13_bias, _readable(device, x, w13.layout), epilogue),
        (second, w2, experts.w2_bias, hidden, (out.data_ptr(),)),
    ):
        fields, _held = _input(device, source, 1, packed, _consecutive(rows), gemm)
        items = count * (ceil_div(rows, gemm.tokens) if gemm.is_persistent else 1)
        _launch_gemm(device, gemm, items, packed, bias, fields, counts.data_ptr(), count, rows, *rest)


def _plan_moe(device: Device, experts: Experts, routing: Routing, adapted: bool) -> MoePlan:
    keys, count = (experts.w13.layout.key, experts.w2.layout.key), experts.w13.codes.shape[0]
    known = count if routing.expert_map is None else routing.expert_map.shape[0]
    tokens, top_k = routing.ids.shape
    return dispatch.moe_plan(*keys, experts.activation.function, device.card, tokens, top_k, count, known, adapted)


def moe(device: Device, x: Tensor, experts: Experts, routing: Routing, plan: MoePlan | None = None) -> Tensor:
    slots, width = routing.ids.numel(), experts.w13.layout.outputs
    if not slots:
        return device.empty((0, experts.w2.layout.rows), x.dtype)
    plan = plan or _plan_moe(device, experts, routing, False)
    if not plan.first.role.fp8:
        return _route(device, x, experts, routing, plan, device.empty((slots, width), x.dtype))
    hidden, scales = _empty_fp8(device, slots, width)
    return _route(
        device, x, experts, routing, plan, hidden, scales, (scales.data_ptr(), _address(experts.w2.input_scale))
    )


def adapted_moe(
    device: Device, x: Tensor, experts: Experts, routing: Routing, addend: Tensor, plan: MoePlan | None = None
) -> tuple[Tensor, Tensor]:
    """`moe` with an addend for each slot's first products. Also returns the hidden activations of each slot."""
    hidden = device.empty((routing.ids.numel(), experts.w13.layout.outputs), x.dtype).zero_()
    if not len(hidden):
        return device.empty((0, experts.w2.layout.rows), x.dtype), hidden
    plan = plan or _plan_moe(device, experts, routing, True)
    return _route(device, x, experts, routing, plan, hidden, None, (addend.data_ptr(),)), hidden


def _route(
    device: Device,
    x: Tensor,
    experts: Experts,
    routing: Routing,
    plan: MoePlan,
    hidden: Tensor,
    hidden_scales: Tensor | None = None,
    extras: Fields = (),
) -> Tensor:
    """`extras` is what the first GEMM's epilogue takes beyond Activate's parameters."""
    w13, w2, activation, (first, second, sorts) = experts.w13, experts.w2, experts.activation, plan
    tokens, top_k = routing.ids.shape
    slots, count, rows = tokens * top_k, w13.codes.shape[0], w2.layout.rows
    out = device.empty((tokens, rows), x.dtype)
    mapped = 0 if routing.expert_map is None else routing.expert_map.shape[0]
    route = (routing.ids.data_ptr(), _address(routing.expert_map), slots, top_k, count, mapped)
    weights = routing.weights.data_ptr()
    input_weights, output_weights = (weights, 0) if routing.weight_on_input else (0, weights)

    # One allocation holds the terms, then either the sorted lists or the counters.
    stride, items = round_up(rows, 4), min(slots, count) + (slots // first.tokens if sorts else 0)
    integers = slots + 3 * items + 1 if sorts else tokens * second.row_blocks
    scratch = device.empty((slots * stride + integers,), torch.float32)
    terms = (scratch.data_ptr(), out.data_ptr(), stride, top_k)
    rest = terms[0] + 4 * slots * stride
    schedule = (*route, rest, rest + 4 * slots, rest + 4 * (integers - 1)) if sorts else (*route, 0, 0, 0)
    cleared = (0, 0, 0, 0) if sorts else (rest, out.data_ptr(), integers, tokens * rows)
    sort = (*schedule, first.tokens, items)
    x = _readable(device, x, w13.layout)
    first_input, _held = _input(device, x, top_k, w13, route, first, sort if first.role.fp8 else ())
    if sorts and not first.role.fp8:
        device.launch(kernels.SORT, (_sorting_blocks(w13), 1, 1), kernels.SORT_PARAMS.pack(*sort))

    epilogue = hidden.data_ptr(), input_weights, activation.limit, activation.alpha, activation.beta, *cleared
    _launch_gemm(device, first, items, w13, experts.w13_bias, first_input, *schedule, *epilogue, *extras)
    if hidden_scales is None:
        second_input, _also_held = _input(device, hidden, 1, w2, route, second)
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


def repack(device: Device, codes: Tensor, layout: Layout) -> Tensor:
    """What layouts.marlin.pack_codes returns."""
    kernel = kernels.repack(layout.format)
    device.load([kernel])
    if not codes.is_contiguous() or codes.data_ptr() % 16:
        codes = device.empty(codes.shape, torch.uint8).copy_(codes)
    packed = device.empty((len(codes), layout.code_bytes), torch.uint8)
    params = kernels.REPACK_PARAMS.pack(codes.data_ptr(), packed.data_ptr(), layout.rows, layout.chunks, layout.gated)
    device.launch(kernel, (layout.panels * layout.chunks, len(codes), 1), params)
    return packed
