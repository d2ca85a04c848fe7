"""The kernels around the GEMMs: sorting, gathering, quantizing, reducing and repacking."""

import functools

from moe_quant_plugin.formats.layout import FP8_BLOCK, Format, ceil_div, round_up
from moe_quant_plugin.formats.limits import MAX_EXPERTS, MAX_TOP_K
from moe_quant_plugin.kernels import params
from moe_quant_plugin.kernels.dequant import activation_order
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.specs import CPP_TYPES, GemmSpec
from moe_quant_plugin.kernels.structs import layout_of

# --- Sorting slots by expert

_SORTED_EXPERTS_PER_BLOCK = 8
SORT = Kernel(
    name="sort_slots",
    header="kernels/sort_slots.cuh",
    body="SortSlots",
    threads=1024,
    params=layout_of(params.SortParams),
    shared_bytes=4 * (MAX_EXPERTS + _SORTED_EXPERTS_PER_BLOCK),
)


def sort_blocks(experts: int) -> int:
    return ceil_div(experts, _SORTED_EXPERTS_PER_BLOCK)


# --- Preparing a GEMM's activations

GATHER = Kernel(
    name="gather_columns",
    header="kernels/gather_columns.cuh",
    body="GatherColumns",
    threads=256,
    params=layout_of(params.GatherParams),
)

QUANT_SEGMENT = 32  # the columns that a thread quantizes at a time
_MAX_SHORT_SEGMENTS = 32  # with per-token scales, one warp takes a row of so many segments or fewer


@functools.cache
def quant(form: Format, spec: GemmSpec) -> Kernel:
    """What quantizes 16-bit activations for this GEMM. With block scales, it also sorts the experts' slots."""
    dtype, order = CPP_TYPES[form.dtype], activation_order(form, spec)
    target = "Fp8" if spec.activations.is_fp8 else "Int8"
    types = f"{dtype}_to_{target}_for_{form.weight_type.value}".lower()
    if not spec.activations.has_block_scales:
        return Kernel(
            name=f"quant_per_token_{types}",
            header="kernels/quant_per_token.cuh",
            body=f"QuantPerToken<{dtype}, To{target}, {order}>",
            threads=128,
            params=layout_of(params.QuantParams),
            shared_bytes=16,
        )
    assert spec.is_indexed, f"{spec.name} has no slots to sort"
    return Kernel(
        name=f"sort_and_quant_{types}",
        header="kernels/sort_and_quant.cuh",
        body=f"SortAndQuant<{dtype}, {order}>",
        threads=SORT.threads,
        params=layout_of(params.SortAndQuantParams),
        shared_bytes=SORT.shared_bytes,
    )


def quant_blocks(kernel: Kernel, spec: GemmSpec, rows: int, padded_k: int) -> int:
    """The blocks of `kernel` that quantize: a warp or a block for each token's scale, or a thread for each segment."""
    if not spec.activations.has_block_scales:
        return ceil_div(rows, kernel.threads // 32) if padded_k <= _MAX_SHORT_SEGMENTS * QUANT_SEGMENT else rows
    return ceil_div(rows * round_up(padded_k, FP8_BLOCK), QUANT_SEGMENT * kernel.threads)


# --- Adding up partials

REDUCE_VECTOR = 4  # the columns that a thread adds up; a row of partials is padded to a multiple of this


@functools.cache
def reduce(form: Format, spec: GemmSpec) -> Kernel:
    """What adds up the partials of a GEMM that has the combine epilogue."""
    assert spec.partials_dtype, f"{spec.name} writes no partials"
    out, partial = CPP_TYPES[form.dtype], CPP_TYPES[spec.partials_dtype]
    return Kernel(
        name=f"reduce_partials_{partial}_to_{out}".lower(),
        header="kernels/reduce_partials.cuh",
        body=f"ReducePartials<{out}, {partial}>",
        threads=128,
        params=layout_of(params.ReduceParams),
        shared_bytes=MAX_TOP_K,
    )


# --- Packing weights

REPACK = {
    (bits, order): Kernel(
        name=f"repack_{bits}bit_{order}",
        header="kernels/repack.cuh",
        body=f"Repack<{bits}, CodeOrder::{order}>",
        threads=32 * bits,
        params=layout_of(params.RepackParams),
    )
    for bits, order in ((4, "marlin"), (4, "spread"), (4, "signs"), (8, "marlin"), (8, "direct"))
}


def repack(form: Format) -> Kernel:
    return REPACK[form.weight_type.bits, form.order]
