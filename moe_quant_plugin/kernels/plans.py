"""From a choice of tile to a launch plan: the kernels of one GEMM, and the sizes that its launch needs."""

from dataclasses import replace
from typing import NamedTuple

import torch

from moe_quant_plugin.formats.layout import TILE_ROWS, Layout, ceil_div, round_up
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.kernels import auxiliary
from moe_quant_plugin.kernels.cards import RESERVED_SHARED_BYTES, Card
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.mainloops.tile import Tile
from moe_quant_plugin.kernels.specs import MAX_UNSORTED_BLOCK_M, MAX_UNSORTED_SLOTS, Epilogue, GemmSpec, Scheduler

_MAX_GRID_X = _ALL_M_BLOCKS = 2**31 - 1
_MAX_PREFETCHED_ROW_CHUNKS = 1024  # rows times chunks; a block that prefetches more delays its own first loads


class GemmPlan(NamedTuple):
    """One GEMM launch, with all that can be worked out before its tensors are known."""

    kernel: Kernel
    spec: GemmSpec
    tile: Tile
    n_blocks: int
    max_grid: int  # what the SMs hold at once, if the kernel is persistent
    prefetch_chunks: int  # of weights, which each block asks L2 for before its PDL wait
    tma_box_m: int  # 0 unless the activations come by TMA
    part_chunks: int  # of each part of K with split-K, and else 0
    partials_dtype: torch.dtype | None  # the spec's
    quant_kernel: Kernel | None  # which comes first, if the op must quantize the activations
    reduce_kernel: Kernel | None  # which comes after, if the GEMM leaves partials
    kernels: tuple[Kernel, ...]  # all that must be loaded


class MoePlan(NamedTuple):
    """The GEMMs by w13 and by w2. With `sorts`, a sort comes before them and a reduction after."""

    first: GemmPlan
    second: GemmPlan
    sorts: bool
    late_m_blocks: int = _ALL_M_BLOCKS  # the last ones, which the second GEMM begins only once the first has ended


def plan_gemm(layout: Layout, tile: Tile, spec: GemmSpec, card: Card, part_chunks: int = 0) -> GemmPlan:
    kernel = tile.kernel(layout.format, spec, card)
    # The grouped GEMMs' activations arrive in FP8.
    quantizes = spec.activations.is_quantized and (spec.scheduler is Scheduler.DENSE or spec.is_indexed)
    quant = auxiliary.quant(layout.format, spec) if quantizes else None
    reduce = auxiliary.reduce(layout.format, spec) if spec.partials_dtype else None
    gather = auxiliary.GATHER if layout.gathered else None
    return GemmPlan(
        kernel=kernel,
        spec=spec,
        tile=tile,
        n_blocks=ceil_div(round_up(layout.rows, 2 * TILE_ROWS), tile.block_n),  # rows interleave over pairs of tiles
        max_grid=card.sms * tile.resident_blocks(layout.format, spec, card) if tile.is_persistent else _MAX_GRID_X,
        prefetch_chunks=_prefetch_chunks(layout, tile, spec) if card.architecture.has_pdl else 0,
        tma_box_m=tile.tma_box_m(spec),
        part_chunks=part_chunks,
        partials_dtype=spec.partials_dtype,
        quant_kernel=quant,
        reduce_kernel=reduce,
        kernels=tuple(filter(None, (gather, quant, kernel, reduce))),
    )


def _prefetch_chunks(layout: Layout, tile: Tile, spec: GemmSpec) -> int:
    of_linear = {Scheduler.DENSE: 8 if tile.is_persistent else 16, Scheduler.SPLIT_K: 8}
    wanted = 4 if spec.is_indexed else of_linear.get(spec.scheduler, 0)
    return min(layout.chunks, wanted, _MAX_PREFETCHED_ROW_CHUNKS // tile.block_n)


def moe_specs_for_tile(up: GemmSpec, down: GemmSpec, tile: Tile, w2: MatrixSpec) -> tuple[GemmSpec, GemmSpec]:
    """The two GEMMs of routed experts, in the fastest form that a tile of this kind allows."""
    if tile.is_skinny:  # which serves only the second
        down = down._replace(name=f"{down.name}_by_token", scheduler=Scheduler.BY_TOKEN, epilogue=Epilogue.TOP_K_SUM)
        return up, down
    # A LoRA adapter and the gather of w2's columns both look up the hidden activations by slot.
    if tile.sorts_hidden and up.epilogue is not Epilogue.ADD_ACTIVATE and not w2.gathered:
        up = up._replace(name=f"{up.name}_to_sorted", scheduler=Scheduler.TO_SORTED)
        down = down._replace(name=f"{down.name}_from_sorted", scheduler=Scheduler.FROM_SORTED)
    # BF16 partials halve the traffic of the top-k sum. They are allowed beside BF16 and FP8 activations, which are no
    # more precise, and which Turing lacks too. They need the reduce kernel, which a small tile's call may not have.
    is_coarse = down.activations.is_fp8 or w2.dtype is torch.bfloat16
    if is_coarse and tile.block_m > MAX_UNSORTED_BLOCK_M and not w2.policy.fp32_accumulation:
        down = down._replace(name=f"{down.name}_bf16_partials", has_bf16_partials=True)
    return up, down


def must_sort(slots: int, block_m: int) -> bool:
    """Whether an MoE call is too large for each block to find its own slots, as csrc/scheduler/indexed.cuh can."""
    return slots > MAX_UNSORTED_SLOTS or block_m > MAX_UNSORTED_BLOCK_M


def spread_over_sms(kernel: Kernel, blocks: int, card: Card) -> Kernel:
    """The kernel with so much spare shared memory that no SM holds more than its share of the blocks.

    With PDL, blocks start as the previous kernel's end. They would crowd on the SMs that are free first.
    """
    too_many = ceil_div(blocks, card.sms) + 1
    allocation_unit = 128
    spare = card.shared_per_sm // too_many - RESERVED_SHARED_BYTES + allocation_unit - kernel.shared_bytes
    return replace(kernel, spare_bytes=spare) if card.architecture.has_pdl and spare > 0 else kernel
