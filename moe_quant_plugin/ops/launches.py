"""The ops as kernel launches, given operands that have passed their checks.

Scratch tensors may be freed as soon as their last kernel is queued: torch hands the memory only to later work on
the same stream.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import TILE_ROWS, Layout, PackedMatrix, ceil_div, round_up
from moe_quant_plugin.kernels import dispatch, specs
from moe_quant_plugin.kernels.dispatch import Gemm, MoePlan
from moe_quant_plugin.kernels.tiles import CudaCoreTile
from moe_quant_plugin.ops.inputs import (
    Fields,
    Input,
    address,
    byte_input,
    consecutive,
    empty_fp8,
    prepare_input,
    readable,
    sorting_blocks,
)
from moe_quant_plugin.ops.operands import Experts, Routing
from moe_quant_plugin.runtime.kernel import Device

_PREFETCH_BYTES = 1024  # of each row of plain weights


def _launch_gemm(
    device: Device, gemm: Gemm, items: int, packed: PackedMatrix, bias: Tensor | None, x: Input, *rest: float
) -> None:
    """`rest` is the parameters of the schedule and the epilogue."""
    layout = packed.layout
    addresses = packed.codes.data_ptr(), address(packed.scales), address(packed.row_scales), address(bias)
    sizes = layout.rows, layout.panels, layout.chunks, layout.records
    params = gemm.role.params.pack(*addresses, *sizes, *x.fields, gemm.row_blocks, gemm.prefetch_chunks, *rest)
    if gemm.is_persistent and not gemm.role.indexed:  # WithRowMap in csrc/kernels/wgmma_gemm.cuh
        row_map = device.map_rows(x.values.data_ptr(), x.rows, x.columns, x.row_bytes, min(x.rows, gemm.tokens))
        params = (params + x.rows.to_bytes(4, "little")).ljust(gemm.kernel.params_bytes - len(row_map)) + row_map
    device.launch(gemm.kernel, (min(gemm.row_blocks * items, gemm.most_blocks), 1, 1), params)


def _sum_terms(device: Device, gemm: Gemm, routing: Fields, terms: Fields, tokens: int, layout: Layout) -> None:
    kernel = specs.summing(layout.format, gemm.role)
    grid = tokens, ceil_div(layout.rows, 4 * kernel.threads), 1
    device.launch(kernel, grid, specs.SUM_PARAMS.pack(*routing, *terms, layout.rows))


def linear(device: Device, x: Tensor, packed: PackedMatrix, bias: Tensor | None, gemm: Gemm | None = None) -> Tensor:
    layout = packed.layout
    out = device.empty((*x.shape[:-1], layout.rows), x.dtype)
    if not (tokens := x.numel() // layout.columns):
        return out
    gemm = gemm or dispatch.linear_plan(layout.key, device.card, tokens)
    rows = prepare_input(device, readable(device, x, layout), 1, packed, consecutive(tokens), gemm)
    items = ceil_div(tokens, gemm.tokens)
    if not gemm.part_chunks:
        _launch_gemm(device, gemm, items, packed, bias, rows, tokens, out.data_ptr())
        return out
    parts, stride = ceil_div(layout.chunks, gemm.part_chunks), round_up(layout.rows, 4)
    scratch = device.empty((tokens * parts, stride), torch.float32)
    terms = scratch.data_ptr(), out.data_ptr(), stride, parts
    _launch_gemm(device, gemm, items * parts, packed, bias, rows, tokens, parts, gemm.part_chunks, *terms, 0, 0)
    _sum_terms(device, gemm, consecutive(tokens), terms, tokens, layout)
    return out


def fp8_gemm(
    device: Device, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    (tokens, columns), rows = a.shape, len(b)
    out = device.empty((tokens, rows), dtype)
    if tokens:
        is_aligned = not (b.data_ptr() % 16 or b.stride(0) % 16 or a.data_ptr() % 2 or a.stride(0) % 2)
        prefetch_bytes = min(_PREFETCH_BYTES, columns // 16 * 16) * is_aligned
        addresses = map(address, (a, b, a_scales, b_scales, bias, out))
        sizes = a.stride(0), b.stride(0), rows, columns, a_scales.numel() > 1, b_scales.numel() > 1
        params = specs.PLAIN_FP8_PARAMS.pack(*addresses, *sizes, is_aligned, prefetch_bytes)
        kernel = specs.plain_fp8(CudaCoreTile.for_rows(rows, tokens, device.card), dtype)
        device.launch(kernel, (ceil_div(rows, TILE_ROWS), 1, 1), params)
    return out


def grouped(
    device: Device, a: Tensor, scales: Tensor, packed: PackedMatrix, index: Tensor, out: Tensor, gemm: Gemm
) -> None:
    """`index` is the group ids of the contiguous form, or the row counts of the masked form."""
    groups, rows = packed.codes.shape[0], a.shape[-2]
    if rows:
        items = ceil_div(rows, gemm.tokens) * (groups if gemm.role is specs.MASKED else 1)
        schedule = index.data_ptr(), groups, rows
        _launch_gemm(device, gemm, items, packed, None, byte_input(a, scales), *schedule, out.data_ptr())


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
    roles = specs.batched_roles(activation.function, w13.layout.gated)
    first, second = gemms or (
        dispatch.grouped_plan(packed.layout.key, role, device.card, count, min(rows, expected_rows))
        for packed, role in zip((w13, w2), roles, strict=True)
    )
    hidden = device.empty((count * rows, w13.layout.outputs), x.dtype)
    epilogue = hidden.data_ptr(), 0, activation.limit, activation.alpha, activation.beta, 0, 0, 0, 0
    for gemm, packed, bias, source, rest in (
        (first, w13, experts.w13_bias, readable(device, x, w13.layout), epilogue),
        (second, w2, experts.w2_bias, hidden, (out.data_ptr(),)),
    ):
        ready = prepare_input(device, source, 1, packed, consecutive(rows), gemm)
        items = count * (ceil_div(rows, gemm.tokens) if gemm.is_persistent else 1)
        _launch_gemm(device, gemm, items, packed, bias, ready, counts.data_ptr(), count, rows, *rest)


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
    hidden, scales = empty_fp8(device, slots, width)
    return _route(
        device, x, experts, routing, plan, hidden, scales, (scales.data_ptr(), address(experts.w2.input_scale))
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
    route = (routing.ids.data_ptr(), address(routing.expert_map), slots, top_k, count, mapped)
    weights = routing.weights.data_ptr()
    input_weights, output_weights = (weights, 0) if routing.weight_on_input else (0, weights)

    # One allocation holds the terms, then either the sorted lists or the counters.
    stride, items = round_up(rows, 4), min(slots, count) + (slots // first.tokens if sorts else 0)
    listed, term_words = items * first.tokens, slots * stride * second.role.term_bytes // 4
    integers = listed + 2 * items + 2 if sorts else tokens * second.row_blocks  # SlotLists in csrc/schedule/routing.cuh
    scratch = device.empty((term_words + integers,), torch.float32)
    terms = (scratch.data_ptr(), out.data_ptr(), stride, top_k)
    rest = terms[0] + 4 * term_words
    schedule = (*route, rest, rest + 4 * listed, rest + 4 * (integers - 2)) if sorts else (*route, 0, 0, 0)
    cleared = (0, 0, 0, 0) if sorts else (rest, out.data_ptr(), integers, tokens * rows)
    sort = (*schedule, first.tokens, items)
    x = readable(device, x, w13.layout)
    first_input = prepare_input(device, x, top_k, w13, route, first, sort if first.role.fp8 else ())
    if sorts and not first.role.fp8:
        device.launch(specs.SORT, (sorting_blocks(w13), 1, 1), specs.SORT_PARAMS.pack(*sort))

    epilogue = hidden.data_ptr(), input_weights, activation.limit, activation.alpha, activation.beta, *cleared
    _launch_gemm(device, first, items, w13, experts.w13_bias, first_input, *schedule, *epilogue, *extras)
    if hidden_scales is None:
        second_input = prepare_input(device, hidden, 1, w2, route, second)
    else:
        second_input = byte_input(hidden, hidden_scales)
    _launch_gemm(
        device, second, items, w2, experts.w2_bias, second_input, *schedule, *terms, output_weights, cleared[0]
    )
    if sorts:
        _sum_terms(device, second, route, terms, tokens, w2.layout)
    return out


def top_k(
    device: Device, logits: Tensor, choices: int, renormalizes: bool, is_padding: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The routing weights and ids for contiguous logits of [tokens, experts]."""
    tokens, experts = logits.shape
    weights, ids = (device.empty((tokens, choices), dtype) for dtype in (torch.float32, torch.int32))
    if tokens:
        kernel, addresses = specs.route(experts), map(address, (logits, is_padding, weights, ids))
        kind = specs.LOGIT_TYPES.index(logits.dtype)
        params = specs.ROUTE_PARAMS.pack(*addresses, kind, tokens, experts, choices, renormalizes)
        device.launch(kernel, (ceil_div(tokens, kernel.threads // 32), 1, 1), params)
    return weights, ids


def repack(device: Device, codes: Tensor, layout: Layout) -> Tensor:
    """What layouts.marlin.pack_codes returns."""
    kernel = specs.repack(layout.format)
    device.load([kernel])
    if not codes.is_contiguous() or codes.data_ptr() % 16:
        codes = device.empty(codes.shape, torch.uint8).copy_(codes)
    packed = device.empty((len(codes), layout.code_bytes), torch.uint8)
    params = specs.REPACK_PARAMS.pack(codes.data_ptr(), packed.data_ptr(), layout.rows, layout.chunks, layout.gated)
    device.launch(kernel, (layout.panels * layout.chunks, len(codes), 1), params)
    return packed
