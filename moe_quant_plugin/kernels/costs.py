"""The cost model: an estimate of how many cycles a call takes with given tiles. It only has to rank them.

Each main loop estimates how long the busiest SM issues instructions and loads operands. This module adds the time that
the whole card needs to read the weights, lets the three overlap, and adds the launches around the GEMM.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from moe_quant_plugin.formats.layout import PANEL_ROWS, Layout, ceil_div
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.cost_constants import FITTED, CostConstants
from moe_quant_plugin.kernels.mainloops.tile import Load, TensorCoreTile, Work
from moe_quant_plugin.kernels.specs import GemmSpec, Scheduler

# A normal distribution as six points: standard deviations from the mean, and their probabilities. The upper tail has
# the finer steps, since an expert there may need another block.
_NORMAL = {-1.3: 0.2, -0.5: 0.2, 0.0: 0.2, 0.5: 0.2, 1.1: 0.15, 2.0: 0.05}


class GemmChoice(NamedTuple):
    """One way to run a GEMM."""

    spec: GemmSpec
    tile: TensorCoreTile
    part_chunks: int = 0  # of each part of K with split-K


class MoeChoice(NamedTuple):
    """One way to run an MoE call."""

    first: GemmChoice
    second: GemmChoice
    sorts: bool


def dense(m: int, matrices: int = 1) -> Load:
    return ((matrices, m),)


def routed(tokens: int, top_k: int, experts: int, all_experts: int) -> Load:
    """The load of a rank that holds `experts` of `all_experts`, if each is chosen with the same probability.

    The real counts are on the GPU, and reading them would make the host wait.
    """
    chance = min(1.0, top_k / all_experts)
    used = 1 - (1 - chance) ** tokens  # the share of experts that get any token
    mean = tokens * chance / used
    deviation = math.sqrt(max(0.0, mean - 1) * (1 - chance))
    return tuple((experts * used * part, max(1, round(mean + deviation * z))) for z, part in _NORMAL.items())


def gemm_cycles(layout: Layout, choice: GemmChoice, card: Card, load: Load, constants: CostConstants = FITTED) -> float:
    """For one GEMM, with the launches that only it needs. Infinite if the choice is ruled out."""
    if not choice.part_chunks:
        return _cycles(layout, choice, card, load, constants)
    # With split-K, each part counts as a matrix of its own.
    parts = ceil_div(layout.chunks, choice.part_chunks)
    part = Layout(
        format=layout.format,
        rows=layout.rows,
        columns=layout.columns,
        gated=layout.gated,
        chunks=choice.part_chunks,
        records=ceil_div(layout.records, parts),
        lead=layout.lead,
        gathered=layout.gathered,
    )
    part_load = tuple((matrices * parts, m) for matrices, m in load)
    return constants.reduce_launch + _cycles(part, choice, card, part_load, constants)


def moe_cost(
    w13: Layout, w2: Layout, card: Card, load: Load, top_k: int, constants: CostConstants = FITTED
) -> Callable[[MoeChoice], float]:
    """A function that gives the cycles of a whole MoE call. It caches each GEMM's, which is part of many choices."""
    first = functools.cache(lambda choice: _cycles(w13, choice, card, load, constants, slots_per_row=top_k))
    second = functools.cache(lambda choice: _cycles(w2, choice, card, load, constants))

    def cycles(choice: MoeChoice) -> float:
        launches = choice.sorts * constants.sort_launches
        launches += choice.first.spec.activations.has_block_scales * constants.sort_and_quant
        return first(choice.first) + second(choice.second) + launches

    return cycles


def _cycles(
    layout: Layout, choice: GemmChoice, card: Card, load: Load, constants: CostConstants, slots_per_row: int = 1
) -> float:
    spec, tile = choice.spec, choice.tile
    m_blocks = sum(matrices * ceil_div(m, tile.block_m) for matrices, m in load)
    block_tokens = sum(matrices * m for matrices, m in load) / m_blocks
    row_bytes = (layout.code_bytes + layout.scale_bytes) / (layout.panels * PANEL_ROWS)
    work = Work(
        layout=layout,
        spec=spec,
        card=card,
        load=load,
        m_blocks=m_blocks,
        blocks_per_sm=m_blocks * ceil_div(layout.rows, tile.block_n) / card.sms,
        block_bytes=tile.block_n * row_bytes + block_tokens * layout.padded_k * spec.activations.itemsize,
    )
    fixed, issuing, loading = tile.cycles(work, constants)
    reading = sum(matrices for matrices, _ in load) * layout.rows * row_bytes / (card.sms * constants.card_bandwidth)
    overlapped = sum(limit**constants.overlap for limit in (issuing, loading, reading)) ** (1 / constants.overlap)
    partial_bytes = spec.partials_dtype.itemsize if spec.partials_dtype else 0
    partials = constants.partial_byte * partial_bytes * m_blocks * block_tokens * layout.rows / card.sms
    return float(fixed + overlapped + partials + _quant_cycles(work, slots_per_row, constants))


def _quant_cycles(work: Work, slots_per_row: int, constants: CostConstants) -> float:
    """For the launch that quantizes the activations. With block scales, they have none of their own."""
    activations, weights = work.spec.activations, work.layout.format.weight_type
    if not activations.is_quantized:
        return 0.0
    is_linear = work.spec.scheduler is Scheduler.DENSE
    # With so few tokens, reading the weights is the limit, so 8-bit MMAs would lose precision for nothing. FP8 and
    # MXFP4 weights gain sooner, since they then need little or no dequantization.
    few = (8 if is_linear else 0) if weights in (WeightType.FP8, WeightType.MXFP4) else 16
    if max(m for _, m in work.load) <= few:
        return math.inf
    if activations.has_block_scales:
        return 0.0
    tokens = sum(matrices * m for matrices, m in work.load) / slots_per_row
    return constants.quant_launch + constants.quant_value * tokens * work.layout.padded_k / work.card.sms
