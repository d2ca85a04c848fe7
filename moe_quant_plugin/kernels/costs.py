"""The cost model: an estimate of how many cycles a call takes with given tiles. It only has to rank them.

Each main loop estimates how long the busiest SM issues instructions and loads operands. Those overlap with the time in
which the whole card reads the weights. This module gives the loops their work, and adds the launches around a GEMM.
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

    def overlaps(self, w2: Layout, card: Card) -> bool:
        """Whether the second GEMM may begin while the first still runs. No launch may come between them."""
        is_next = not (self.second.spec.activations.is_quantized or w2.gathered)
        return self.sorts and is_next and card.architecture.has_pdl


class MoeCall(NamedTuple):
    """The sizes of an MoE call, on a rank that holds `experts` of `all_experts`."""

    tokens: int
    top_k: int
    experts: int
    all_experts: int

    @property
    def slots(self) -> int:
        return self.tokens * self.top_k


def dense(m: int, matrices: int = 1) -> Load:
    return ((matrices, m),)


def routed(call: MoeCall) -> Load:
    """The load of a call, if each expert is chosen with the same probability.

    The real counts are on the GPU, and reading them would make the host wait.
    """
    tokens, top_k, experts, all_experts = call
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
    w13: Layout, w2: Layout, card: Card, call: MoeCall, constants: CostConstants = FITTED
) -> Callable[[MoeChoice], float]:
    """A function that gives the cycles of a whole MoE call. It caches each GEMM's, which is part of many choices."""
    load = routed(call)
    experts = sum(matrices for matrices, _ in load)
    gemm = functools.partial(_cycles, card=card, load=load, constants=constants, call=call)
    first = functools.cache(lambda choice, overlaps: gemm(w13, choice, is_overlapped=overlaps))
    second = functools.cache(lambda choice: gemm(w2, choice))
    has_early_m_blocks = functools.cache(lambda choice: experts > last_wave(w13, choice, card))

    def cycles(choice: MoeChoice) -> float:
        spec = choice.first.spec
        overlaps = choice.overlaps(w2, card) and has_early_m_blocks(choice.first)
        total = first(choice.first, overlaps) + second(choice.second) - overlaps * constants.overlapped_launch
        if choice.sorts:
            return total + constants.sort_launches + spec.activations.has_block_scales * constants.sort_and_quant
        return total + constants.marlin_combine * (not choice.second.tile.is_skinny)

    return cycles


def last_wave(layout: Layout, choice: GemmChoice, card: Card) -> int:
    """The M blocks that the card works on at once, and so those that are unfinished when its first SM falls idle."""
    blocks = card.sms * choice.tile.resident_blocks(layout.format, choice.spec, card)
    return max(1, round(blocks / ceil_div(layout.rows, choice.tile.block_n)))


def _cycles(
    layout: Layout,
    choice: GemmChoice,
    card: Card,
    load: Load,
    constants: CostConstants,
    call: MoeCall | None = None,
    is_overlapped: bool = False,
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
        reading=sum(matrices for matrices, _ in load) * layout.rows * row_bytes / (card.sms * constants.card_bandwidth),
        is_overlapped=is_overlapped,
        tokens=call.tokens if call else 0,
        top_k=call.top_k if call else 1,
    )
    partial_bytes = spec.partials_dtype.itemsize if spec.partials_dtype else 0
    partials = constants.partial_byte * partial_bytes * m_blocks * block_tokens * layout.rows / card.sms
    return tile.cycles(work, constants) + partials + _quant_cycles(work, constants)


def _quant_cycles(work: Work, constants: CostConstants) -> float:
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
    slots_per_row = work.top_k if work.spec.function else 1
    tokens = work.slots / slots_per_row
    return constants.quant_launch + constants.quant_value * tokens * work.layout.padded_k / work.card.sms
