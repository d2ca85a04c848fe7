"""Each op as a sequence of kernel launches, for operands that have passed their checks.

A temporary tensor may be freed as soon as its last kernel is queued, since torch hands its memory only to later work on
the same stream. An op that takes a plan asks the dispatcher if it gets none; tests and benchmarks pass their own.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import Layout, ceil_div
from moe_quant_plugin.formats.packed import PackedMatrix
from moe_quant_plugin.kernels import auxiliary, dispatch, specs
from moe_quant_plugin.kernels.activation import Activation
from moe_quant_plugin.kernels.mainloops import cuda_cores
from moe_quant_plugin.kernels.params import (
    ActivateParams,
    ActivateQuantParams,
    ActivationParams,
    AddActivateParams,
    ByTokenParams,
    CombineParams,
    ContiguousParams,
    DenseParams,
    EpilogueParams,
    GemmParams,
    IndexedParams,
    MaskedParams,
    PartialsParams,
    PlainFp8Params,
    ReduceParams,
    RepackParams,
    RoutingParams,
    SchedulerParams,
    SortParams,
    SplitKParams,
    StoreParams,
    TmaGemmParams,
    TopKSumParams,
    WeightsParams,
    ZeroFillParams,
)
from moe_quant_plugin.kernels.plans import GemmPlan, MoePlan
from moe_quant_plugin.kernels.workspace import moe_workspace, partials_stride
from moe_quant_plugin.ops.inputs import GemmInput, address, empty_fp8, prepare_input, quantized_input, readable
from moe_quant_plugin.ops.operands import Experts, Routing
from moe_quant_plugin.runtime.device import Device

_PLAIN_PREFETCH_BYTES = 1024  # of each row of fp8_gemm's weights, which a block asks L2 for before its PDL wait


def _launch_gemm(
    device: Device,
    plan: GemmPlan,
    packed: PackedMatrix,
    bias: Tensor | None,
    input: GemmInput,
    *,
    m_blocks: int,
    scheduler: SchedulerParams,
    epilogue: EpilogueParams,
) -> None:
    """`m_blocks` is the most that the scheduler can find. It sizes the grid."""
    layout, kernel = packed.layout, plan.kernel
    weights = WeightsParams(
        codes=packed.codes.data_ptr(),
        records=address(packed.scales),
        row_scales=address(packed.row_scales),
        bias=address(bias),
        n=layout.rows,
        panels=layout.panels,
        chunks=layout.chunks,
        records_per_row=layout.records,
    )
    if plan.tma_box_m:
        box_rows = min(input.rows, plan.tma_box_m)
        params: GemmParams = TmaGemmParams(
            weights=weights,
            input=input,
            n_blocks=plan.n_blocks,
            prefetch_chunks=plan.prefetch_chunks,
            scheduler=scheduler,
            epilogue=epilogue,
            input_rows=input.rows,
            tensor_map=device.tensor_map(input.x, input.rows, input.columns, input.row_bytes, box_rows),
        )
    else:
        params = GemmParams(
            weights=weights,
            input=input,
            n_blocks=plan.n_blocks,
            prefetch_chunks=plan.prefetch_chunks,
            scheduler=scheduler,
            epilogue=epilogue,
        )
    device.launch(kernel, (min(plan.n_blocks * m_blocks, plan.max_grid), 1, 1), kernel.params.pack(params))


def _launch_reduce(device: Device, plan: GemmPlan, tokens: int, params: ReduceParams) -> None:
    kernel = plan.reduce_kernel
    assert kernel is not None
    grid = tokens, ceil_div(params.n, auxiliary.REDUCE_VECTOR * kernel.threads), 1
    device.launch(kernel, grid, kernel.params.pack(params))


# --- Linear layers and grouped GEMMs


def linear(
    device: Device, x: Tensor, packed: PackedMatrix, bias: Tensor | None, plan: GemmPlan | None = None
) -> Tensor:
    layout = packed.layout
    out = device.empty((*x.shape[:-1], layout.rows), x.dtype)
    if not (m := x.numel() // layout.columns):
        return out
    plan = plan or dispatch.linear_plan(layout.key, device.card, m)
    ready = prepare_input(device, plan, packed, readable(device, x, layout))
    m_blocks = ceil_div(m, plan.tile.block_m)
    if not plan.part_chunks:
        store = StoreParams(out=out.data_ptr())
        _launch_gemm(device, plan, packed, bias, ready, m_blocks=m_blocks, scheduler=DenseParams(m=m), epilogue=store)
        return out

    parts, stride, dtype = (
        ceil_div(layout.chunks, plan.part_chunks),
        partials_stride(layout.rows),
        plan.partials_dtype,
    )
    assert dtype is not None
    workspace = device.empty((m * parts, stride), dtype)
    partials = PartialsParams(values=workspace.data_ptr(), out=out.data_ptr(), stride=stride, per_token=parts)
    split_k, combine = SplitKParams(m=m, parts=parts, part_chunks=plan.part_chunks), CombineParams(partials=partials)
    _launch_gemm(device, plan, packed, bias, ready, m_blocks=m_blocks * parts, scheduler=split_k, epilogue=combine)
    _launch_reduce(device, plan, m, ReduceParams(routing=RoutingParams(slots=m), partials=partials, n=layout.rows))
    return out


def fp8_gemm(
    device: Device, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    (m, k), n = a.shape, b.shape[0]
    out = device.empty((m, n), dtype)
    if not m:
        return out
    x, weights, x_stride, weight_stride = a.data_ptr(), b.data_ptr(), a.stride(0), b.stride(0)
    is_aligned = not (weights % 16 or weight_stride % 16 or x % 2 or x_stride % 2)
    params = PlainFp8Params(
        x=x,
        weights=weights,
        token_scales=a_scales.data_ptr(),
        row_scales=b_scales.data_ptr(),
        bias=address(bias),
        out=out.data_ptr(),
        x_stride=x_stride,
        weight_stride=weight_stride,
        n=n,
        k=k,
        token_scale_stride=a_scales.numel() > 1,
        row_scale_stride=b_scales.numel() > 1,
        is_aligned=is_aligned,
        prefetch_bytes=min(_PLAIN_PREFETCH_BYTES, k // 16 * 16) if is_aligned else 0,
    )
    tile = cuda_cores.tile_for(m, n, device.card)
    kernel = cuda_cores.plain_kernel(tile, dtype)
    device.launch(kernel, (ceil_div(n, tile.block_n), 1, 1), kernel.params.pack(params))
    return out


def grouped(
    device: Device, a: Tensor, scales: Tensor, packed: PackedMatrix, index: Tensor, out: Tensor, plan: GemmPlan
) -> None:
    """`index` is the group ids of the contiguous form, or the row counts of the masked form."""
    groups, m = packed.codes.shape[0], a.shape[-2]
    if not m:
        return
    m_blocks = ceil_div(m, plan.tile.block_m)
    scheduler: SchedulerParams
    if plan.spec.scheduler is specs.Scheduler.MASKED:
        scheduler, m_blocks = MaskedParams(counts=index.data_ptr(), groups=groups, capacity=m), m_blocks * groups
    else:
        scheduler = ContiguousParams(group_ids=index.data_ptr(), groups=groups, m=m)
    x, store = quantized_input(a, scales), StoreParams(out=out.data_ptr())
    _launch_gemm(device, plan, packed, None, x, m_blocks=m_blocks, scheduler=scheduler, epilogue=store)


# --- Experts


def moe(device: Device, x: Tensor, experts: Experts, routing: Routing, plan: MoePlan | None = None) -> Tensor:
    slots, width = routing.ids.numel(), experts.w13.layout.outputs
    if not slots:
        return device.empty((0, experts.w2.layout.rows), x.dtype)
    plan = plan or _plan_moe(device, experts, routing, adapted=False)
    if not plan.first.spec.activations.has_block_scales:
        return _launch_moe(device, x, experts, routing, plan, device.empty((slots, width), x.dtype))
    hidden, scales = empty_fp8(device, slots, width)
    return _launch_moe(device, x, experts, routing, plan, hidden, hidden_scales=scales)


def adapted_moe(
    device: Device, x: Tensor, experts: Experts, routing: Routing, addend: Tensor, plan: MoePlan | None = None
) -> tuple[Tensor, Tensor]:
    """`moe`, with `addend` added to each slot's result of the first GEMM. Also returns the hidden activations."""
    hidden = device.empty((routing.ids.numel(), experts.w13.layout.outputs), x.dtype).zero_()
    if not len(hidden):
        return device.empty((0, experts.w2.layout.rows), x.dtype), hidden
    plan = plan or _plan_moe(device, experts, routing, adapted=True)
    return _launch_moe(device, x, experts, routing, plan, hidden, addend=addend), hidden


def _plan_moe(device: Device, experts: Experts, routing: Routing, adapted: bool) -> MoePlan:
    w13, w2, function = experts.w13.layout, experts.w2.layout, experts.activation.function
    local = experts.w13.codes.shape[0]
    total = local if routing.expert_map is None else routing.expert_map.shape[0]
    tokens, top_k = routing.ids.shape
    return dispatch.moe_plan(w13.key, w2.key, function, device.card, tokens, top_k, local, total, adapted)


@functools.cache
def _activation_params(activation: Activation) -> ActivationParams:
    return ActivationParams(limit=activation.limit, alpha=activation.alpha, beta=activation.beta)


def _launch_moe(
    device: Device,
    x: Tensor,
    experts: Experts,
    routing: Routing,
    plan: MoePlan,
    hidden: Tensor,
    *,
    hidden_scales: Tensor | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """The launches that docs/architecture.md draws. `hidden_scales` is given if `hidden` has block scales."""
    w13, w2, (first, second, sorts, late_m_blocks) = experts.w13, experts.w2, plan
    (tokens, top_k), local, n = routing.ids.shape, w13.codes.shape[0], w2.layout.rows
    out = device.empty((tokens, n), x.dtype)
    workspace = moe_workspace(plan, tokens=tokens, top_k=top_k, experts=local, n=n)
    # The second GEMM may write while the first still reads, so its memory is allocated before any input can be freed.
    memory, m_blocks = device.empty((workspace.words,), workspace.DTYPE), workspace.max_m_blocks
    zero_fill = workspace.zero_fill(memory, out)
    route = RoutingParams(
        ids=routing.ids.data_ptr(),
        expert_map=address(routing.expert_map),
        slots=tokens * top_k,
        top_k=top_k,
        experts=local,
        map_size=0 if routing.expert_map is None else routing.expert_map.shape[0],
    )
    indexed = IndexedParams(routing=route, sorted=workspace.sorted_slots(memory), late_m_blocks=late_m_blocks)
    routing_weights = routing.weights.data_ptr()

    # 1. Prepare the tokens, and sort the slots by expert. With block scales, one launch does both.
    sort = None
    if sorts:
        sort = SortParams(routing=route, sorted=indexed.sorted, block_m=first.tile.block_m, max_m_blocks=m_blocks)
    x = readable(device, x, w13.layout)
    fused_sort = None if hidden_scales is None else sort
    ready = prepare_input(device, first, w13, x, routing=route, slots_per_row=top_k, sort=fused_sort)
    if sort and not fused_sort:
        device.launch(auxiliary.SORT, (auxiliary.sort_blocks(local), 1, 1), auxiliary.SORT.params.pack(sort))

    # 2. Multiply by w13, and apply the activation function.
    activate = ActivateParams(
        hidden=hidden.data_ptr(),
        routing_weights=routing_weights if routing.weight_on_input else 0,
        activation=_activation_params(experts.activation),
        zero_fill=zero_fill,
    )
    epilogue: EpilogueParams = activate
    if hidden_scales is not None:
        scales, static_scale = hidden_scales.data_ptr(), address(w2.input_scale)
        epilogue = ActivateQuantParams(activate=activate, hidden_scales=scales, static_scale=static_scale)
    elif addend is not None:
        epilogue = AddActivateParams(activate=activate, addend=addend.data_ptr())
    _launch_gemm(device, first, w13, experts.w13_bias, ready, m_blocks=m_blocks, scheduler=indexed, epilogue=epilogue)

    # 3. Multiply by w2, into a weighted partial for each slot. A skinny tile adds those up in each block instead.
    if hidden_scales is None:
        # In sorted order, the slots that other ranks serve are the last rows.
        served = workspace.served_slots(memory) if second.spec.scheduler is specs.Scheduler.FROM_SORTED else 0
        middle = prepare_input(device, second, w2, hidden, routing=route, rows_in_use=served)
    else:
        middle = quantized_input(hidden, hidden_scales)
    multiply = functools.partial(_launch_gemm, device, second, w2, experts.w2_bias, middle)
    weights_on_output = 0 if routing.weight_on_input else routing_weights
    if second.tile.is_skinny:
        top_k_sum = TopKSumParams(out=out.data_ptr(), routing_weights=weights_on_output)
        multiply(m_blocks=tokens, scheduler=ByTokenParams(routing=route), epilogue=top_k_sum)
        return out
    partials = workspace.partials(memory, out)
    combine = CombineParams(partials=partials, routing_weights=weights_on_output, counters=zero_fill.counters)
    multiply(m_blocks=m_blocks, scheduler=indexed, epilogue=combine)

    # 4. Add up each token's partials. In an unsorted call, the second GEMM has done that.
    if sorts:
        _launch_reduce(device, second, tokens, ReduceParams(routing=route, partials=partials, n=n))
    return out


def batched_moe(
    device: Device,
    x: Tensor,
    experts: Experts,
    counts: Tensor,
    expected_rows: int,
    out: Tensor,
    plans: Sequence[GemmPlan] = (),
) -> None:
    """x is [experts, capacity, K], and the first `counts[e]` rows of expert e are in use."""
    w13, w2, (groups, capacity, _) = experts.w13, experts.w2, x.shape
    if not capacity:
        return
    up, down = specs.batched_specs(experts.activation.function, w13.layout.gated)
    first, second = plans or (
        dispatch.grouped_plan(packed.layout.key, spec, device.card, groups, min(capacity, expected_rows))
        for packed, spec in ((w13, up), (w2, down))
    )
    hidden = device.empty((groups * capacity, w13.layout.outputs), x.dtype)
    masked = MaskedParams(counts=counts.data_ptr(), groups=groups, capacity=capacity)
    route = RoutingParams(slots=capacity)

    def multiply(
        plan: GemmPlan, packed: PackedMatrix, bias: Tensor | None, x: Tensor, epilogue: EpilogueParams
    ) -> None:
        ready = prepare_input(device, plan, packed, x, routing=route)
        # A Marlin block loops over all of its group's rows, so that unused ones cost no blocks.
        m_blocks = groups * (ceil_div(capacity, plan.tile.block_m) if plan.tile.is_persistent else 1)
        _launch_gemm(device, plan, packed, bias, ready, m_blocks=m_blocks, scheduler=masked, epilogue=epilogue)

    activation = _activation_params(experts.activation)
    activate = ActivateParams(
        hidden=hidden.data_ptr(), routing_weights=0, activation=activation, zero_fill=ZeroFillParams()
    )
    multiply(first, w13, experts.w13_bias, readable(device, x, w13.layout), activate)
    multiply(second, w2, experts.w2_bias, hidden, StoreParams(out=out.data_ptr()))


# --- Packing


def repack(device: Device, codes: Tensor, layout: Layout) -> Tensor:
    """formats.marlin.pack_codes, as a kernel. It runs only while a model loads, so it may compile."""
    kernel = auxiliary.repack(layout.format)
    device.load([kernel])
    if not codes.is_contiguous() or codes.data_ptr() % 16:
        codes = device.empty(codes.shape, torch.uint8).copy_(codes)
    packed = device.empty((len(codes), layout.code_bytes), torch.uint8)
    params = RepackParams(
        codes=codes.data_ptr(), packed=packed.data_ptr(), n=layout.rows, chunks=layout.chunks, is_gated=layout.gated
    )
    device.launch(kernel, (layout.panels * layout.chunks, len(codes), 1), kernel.params.pack(params))
    return packed
