"""The Python twin of each kernel parameter struct. Each names its C++ struct, whose comments explain the members."""

from dataclasses import dataclass

from moe_quant_plugin.kernels.structs import F32, I32, I64, U32, Pointer, TensorMap

# --- The operands of a GEMM


@dataclass(slots=True, kw_only=True)
class WeightsParams:
    """Weights in csrc/mainloop/operands.cuh."""

    codes: Pointer
    records: Pointer
    row_scales: Pointer
    bias: Pointer
    n: I32
    panels: I32
    chunks: I32
    records_per_row: I32


@dataclass(slots=True, kw_only=True)
class InputParams:
    """Input in csrc/mainloop/operands.cuh. The defaults are those of 16-bit activations, which have no scales."""

    x: Pointer
    row_bytes: U32
    columns: I32
    lead: I32
    rows_per_slot: U32
    scales: Pointer = 0
    group_rows: U32 = 1
    scale_group_stride: U32 = 0
    scale_row_stride: U32 = 0
    scale_block_stride: U32 = 0


# --- Schedulers


@dataclass(slots=True, kw_only=True)
class RoutingParams:
    """Routing in csrc/scheduler/routing.cuh. Without ids, each matrix has `slots` consecutive slots."""

    ids: Pointer = 0
    expert_map: Pointer = 0
    slots: I32
    top_k: U32 = 0
    experts: U32 = 0
    map_size: U32 = 0


@dataclass(slots=True, kw_only=True)
class SortedSlotsParams:
    """SortedSlots in csrc/scheduler/routing.cuh. All null in a call that does not sort."""

    slots: Pointer = 0
    m_blocks: Pointer = 0
    counters: Pointer = 0


@dataclass(slots=True, kw_only=True)
class DenseParams:
    """DenseScheduler::Params in csrc/scheduler/dense.cuh."""

    m: I32


@dataclass(slots=True, kw_only=True)
class SplitKParams:
    """SplitKScheduler::Params in csrc/scheduler/split_k.cuh."""

    m: I32
    parts: U32
    part_chunks: I32


@dataclass(slots=True, kw_only=True)
class IndexedParams:
    """IndexedScheduler::Params in csrc/scheduler/indexed.cuh."""

    routing: RoutingParams
    sorted: SortedSlotsParams
    late_m_blocks: U32


@dataclass(slots=True, kw_only=True)
class ByTokenParams:
    """ByTokenScheduler::Params in csrc/kernels/skinny_top_k_sum.cuh."""

    routing: RoutingParams


@dataclass(slots=True, kw_only=True)
class ContiguousParams:
    """ContiguousScheduler::Params in csrc/scheduler/contiguous.cuh."""

    group_ids: Pointer
    groups: U32
    m: I32


@dataclass(slots=True, kw_only=True)
class MaskedParams:
    """MaskedScheduler::Params in csrc/scheduler/masked.cuh."""

    counts: Pointer
    groups: U32
    capacity: I32


SchedulerParams = DenseParams | SplitKParams | IndexedParams | ByTokenParams | ContiguousParams | MaskedParams

# --- Epilogues


@dataclass(slots=True, kw_only=True)
class StoreParams:
    """StoreEpilogue::Params in csrc/epilogue/store.cuh."""

    out: Pointer


@dataclass(slots=True, kw_only=True)
class PartialsParams:
    """Partials in csrc/epilogue/partials.cuh."""

    values: Pointer
    out: Pointer
    stride: I32
    per_token: U32


@dataclass(slots=True, kw_only=True)
class CombineParams:
    """CombineEpilogue::Params in csrc/epilogue/combine.cuh."""

    partials: PartialsParams
    routing_weights: Pointer = 0
    counters: Pointer = 0


@dataclass(slots=True, kw_only=True)
class TopKSumParams:
    """TopKSumEpilogue::Params in csrc/kernels/skinny_top_k_sum.cuh."""

    out: Pointer
    routing_weights: Pointer


@dataclass(slots=True, kw_only=True)
class ActivationParams:
    """Activation in csrc/epilogue/activate.cuh."""

    limit: F32
    alpha: F32
    beta: F32


@dataclass(slots=True, kw_only=True)
class ZeroFillParams:
    """ZeroFill in csrc/epilogue/activate.cuh. The defaults fill nothing."""

    counters: Pointer = 0
    out: Pointer = 0
    counter_count: U32 = 0
    out_count: U32 = 0


@dataclass(slots=True, kw_only=True)
class ActivateParams:
    """ActivateEpilogue::Params in csrc/epilogue/activate.cuh."""

    hidden: Pointer
    routing_weights: Pointer
    activation: ActivationParams
    zero_fill: ZeroFillParams


@dataclass(slots=True, kw_only=True)
class AddActivateParams:
    """AddActivateEpilogue::Params in csrc/epilogue/activate.cuh."""

    activate: ActivateParams
    addend: Pointer


@dataclass(slots=True, kw_only=True)
class ActivateQuantParams:
    """ActivateQuantEpilogue::Params in csrc/epilogue/activate_quant.cuh."""

    activate: ActivateParams
    hidden_scales: Pointer
    static_scale: Pointer


EpilogueParams = StoreParams | CombineParams | TopKSumParams | ActivateParams | AddActivateParams | ActivateQuantParams

# --- Whole kernels


@dataclass(slots=True, kw_only=True)
class GemmParams:
    """GemmParams in csrc/mainloop/operands.cuh. The GemmSpec says which scheduler and epilogue a kernel has."""

    weights: WeightsParams
    input: InputParams
    n_blocks: U32
    prefetch_chunks: I32
    scheduler: SchedulerParams
    epilogue: EpilogueParams


@dataclass(slots=True, kw_only=True)
class TmaGemmParams(GemmParams):
    """WithTensorMap in csrc/kernels/wgmma_gemm.cuh."""

    input_rows: I32
    tensor_map: TensorMap


@dataclass(slots=True, kw_only=True)
class PlainFp8Params:
    """PlainSource::Params in csrc/kernels/cuda_core_gemm.cuh."""

    x: Pointer
    weights: Pointer
    token_scales: Pointer
    row_scales: Pointer
    bias: Pointer
    out: Pointer
    x_stride: I64
    weight_stride: I64
    n: I32
    k: I32
    token_scale_stride: I32
    row_scale_stride: I32
    is_aligned: I32
    prefetch_bytes: I32


@dataclass(slots=True, kw_only=True)
class QuantParams:
    """QuantParams in csrc/kernels/quant_segment.cuh."""

    input: InputParams
    quantized: Pointer
    scales: Pointer
    static_scale: Pointer
    rows_in_use: Pointer
    rows: U32
    segments: U32


@dataclass(slots=True, kw_only=True)
class SortParams:
    """SortSlots::Params in csrc/kernels/sort_slots.cuh."""

    routing: RoutingParams
    sorted: SortedSlotsParams
    block_m: U32
    max_m_blocks: I32


@dataclass(slots=True, kw_only=True)
class SortAndQuantParams:
    """SortAndQuant::Params in csrc/kernels/sort_and_quant.cuh."""

    sort: SortParams
    quant: QuantParams


@dataclass(slots=True, kw_only=True)
class ReduceParams:
    """ReducePartials::Params in csrc/kernels/reduce_partials.cuh."""

    routing: RoutingParams
    partials: PartialsParams
    n: I32


@dataclass(slots=True, kw_only=True)
class GatherParams:
    """GatherColumns::Params in csrc/kernels/gather_columns.cuh."""

    routing: RoutingParams
    x: Pointer
    columns: Pointer
    out: Pointer
    x_stride: I64
    padded_k: I32
    slots_per_row: U32


@dataclass(slots=True, kw_only=True)
class PlainGemmParams:
    """PlainGemmParams in csrc/mainloop/plain_operands.cuh."""

    x: Pointer
    weights: Pointer
    bias: Pointer
    out: Pointer
    x_row_bytes: I64
    m: U32
    n: U32
    vectors: U32


@dataclass(slots=True, kw_only=True)
class RouteParams:
    """RouteParams in csrc/kernels/top_k.cuh."""

    logits: Pointer
    is_padding: Pointer
    weights: Pointer
    ids: Pointer
    logit_type: I32
    tokens: U32
    experts: U32
    top_k: U32
    renormalizes: U32


@dataclass(slots=True, kw_only=True)
class RouteScoresParams:
    """RouteScores::Params in csrc/kernels/route_scores.cuh."""

    route: RouteParams
    bias: Pointer
    scoring: I32
    width: U32
    kept_groups: U32
    scaling_factor: F32


@dataclass(slots=True, kw_only=True)
class RepackParams:
    """Repack::Params in csrc/kernels/repack.cuh."""

    codes: Pointer
    packed: Pointer
    n: I32
    chunks: U32
    is_gated: I32
