"""Which kernels serve a call: of the choices that the card and the matrix allow, the one with the lowest cost.

For each op, `*_plan` answers for one call, and `*_kernels` lists all that any call can need, so that loading a layer
can compile them. Plans are cached by the matrix's key, since a string hashes faster than a MatrixSpec.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import Layout, ceil_div, round_up
from moe_quant_plugin.formats.limits import MAX_ROWS
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels import auxiliary, costs, specs
from moe_quant_plugin.kernels.cards import Card, multiplies_fp8
from moe_quant_plugin.kernels.costs import GemmChoice, MoeCall, MoeChoice
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.mainloops import cuda_cores, tiles_for, wgmma
from moe_quant_plugin.kernels.mainloops.skinny import SkinnyTile
from moe_quant_plugin.kernels.mainloops.tile import Tile
from moe_quant_plugin.kernels.plans import GemmPlan, MoePlan, moe_specs_for_tile, must_sort, plan_gemm, spread_over_sms
from moe_quant_plugin.kernels.specs import GemmSpec

_MAX_K_PARTS = 8  # as many partials as csrc/epilogue/partials.cuh loads at once
_MIN_SORTED_TOKENS = 4  # with fewer, the overlap that a sort allows has never repaid its launches


def _bucket(m: int) -> int:
    """Rounds up to five significant bits, so that there are few plans to work out and keep."""
    return m if m <= 32 else round_up(m, 1 << m.bit_length() - 5)


def _choices(matrix: MatrixSpec, spec: GemmSpec, card: Card) -> list[GemmChoice]:
    return [GemmChoice(spec, tile) for tile in tiles_for(matrix.format, spec, card, matrix.policy)]


def _kernels(matrix: MatrixSpec, spec: GemmSpec, card: Card, tiles: Iterable[Tile] | None = None) -> list[Kernel]:
    tiles = tiles_for(matrix.format, spec, card, matrix.policy) if tiles is None else tiles
    return list(dict.fromkeys(kernel for tile in tiles for kernel in plan_gemm(matrix, tile, spec, card).kernels))


def _takes_fp8(matrix: MatrixSpec, card: Card) -> bool:
    return matrix.policy.activations.is_fp8 and multiplies_fp8(card.arch, matrix.format.weight_type)


def _takes_int8(matrix: MatrixSpec) -> bool:
    return matrix.policy.activations is ActivationFormat.INT8


# --- Linear layers


def linear_plan(key: str, card: Card, m: int) -> GemmPlan:
    return _linear_plan(key, card, _bucket(m))


@functools.cache
def _linear_plan(key: str, card: Card, m: int) -> GemmPlan:
    matrix, load = MatrixSpec.from_key(key), costs.dense(m)
    if tile := cuda_cores.chosen_tile(matrix, card, m):
        return plan_gemm(matrix, tile, specs.LINEAR, card)
    best = min(linear_choices(matrix, card, m), key=lambda choice: costs.gemm_cycles(matrix, choice, card, load))
    return plan_linear(matrix, best, card, m)


def _linear_specs(matrix: MatrixSpec, card: Card) -> list[GemmSpec]:
    found = [specs.LINEAR]
    if _takes_int8(matrix):
        found.append(specs.LINEAR_INT8)
    if _takes_fp8(matrix, card) and matrix.format.weight_type is not WeightType.MXFP4:
        found.append(specs.LINEAR_FP8)
    if not matrix.policy.batch_invariant:
        found.append(specs.SPLIT_K)
    return found


def linear_choices(matrix: MatrixSpec, card: Card, m: int) -> Iterator[GemmChoice]:
    """Every way in which the tensor cores may serve a linear call of `m` tokens."""
    for spec in _linear_specs(matrix, card):
        for choice in _choices(matrix, spec, card):
            if isinstance(choice.tile, SkinnyTile) and m > choice.tile.max_linear_tokens:
                continue
            if not spec.splits_k:
                yield choice
            elif (chunks := _part_chunks(matrix, choice.tile, card, m)) < matrix.chunks:
                yield choice._replace(part_chunks=chunks)


def _part_chunks(layout: Layout, tile: Tile, card: Card, m: int) -> int:
    """For split-K into as many parts as the SMs can take at once. A part has whole stages."""
    parts = card.sms // (ceil_div(layout.rows, tile.block_n) * ceil_div(m, tile.block_m))
    return round_up(ceil_div(layout.chunks, max(1, min(parts, _MAX_K_PARTS))), wgmma.STAGE_CHUNKS)


def plan_linear(layout: Layout, choice: GemmChoice, card: Card, m: int) -> GemmPlan:
    plan = plan_gemm(layout, choice.tile, choice.spec, card, choice.part_chunks)
    if plan.quant_kernel is None:
        return plan
    # Room for one more block on each SM lets some of them start before the previous kernel ends.
    blocks = auxiliary.quant_blocks(plan.quant_kernel, plan.spec, m, layout.padded_k) + card.sms
    return plan._replace(quant_kernel=spread_over_sms(plan.quant_kernel, blocks, card))


def linear_kernels(matrix: MatrixSpec, card: Card) -> list[Kernel]:
    found = [kernel for spec in _linear_specs(matrix, card) for kernel in _kernels(matrix, spec, card)]
    # The CUDA-core tile depends on N, but this list must not: a wheel's bundle is made without knowing any size.
    extremes = [replace(matrix, rows=n) for n in (1, MAX_ROWS)]
    tiles = [cuda_cores.chosen_tile(one, card, m) for one in extremes for m in range(1, cuda_cores.MAX_TOKENS + 1)]
    return found + _kernels(matrix, specs.LINEAR, card, filter(None, tiles))


# --- Grouped GEMMs, and batched experts


def best_gemm(matrix: MatrixSpec, spec: GemmSpec, card: Card, m: int, groups: int = 1) -> GemmPlan:
    """The cheapest tile of one spec, for `groups` matrices with `m` tokens each."""
    load = costs.dense(m, groups)
    best = min(_choices(matrix, spec, card), key=lambda choice: costs.gemm_cycles(matrix, choice, card, load))
    return plan_gemm(matrix, best.tile, spec, card)


def grouped_plan(key: str, spec: GemmSpec, card: Card, groups: int, expected_m: int) -> GemmPlan:
    return _grouped_plan(key, spec, card, groups, _bucket(max(1, expected_m)))


@functools.cache
def _grouped_plan(key: str, spec: GemmSpec, card: Card, groups: int, m: int) -> GemmPlan:
    return best_gemm(MatrixSpec.from_key(key), spec, card, m, groups)


def grouped_kernels(matrix: MatrixSpec, card: Card) -> list[Kernel]:
    return _kernels(matrix, specs.CONTIGUOUS, card) + _kernels(matrix, specs.MASKED, card)


def batched_kernels(w13: MatrixSpec, w2: MatrixSpec, function: str, card: Card) -> list[Kernel]:
    up, down = specs.batched_specs(function, w13.gated)
    return _kernels(w13, up, card) + _kernels(w2, down, card)


# --- Routed experts


def moe_plan(
    w13_key: str,
    w2_key: str,
    function: str,
    card: Card,
    tokens: int,
    top_k: int,
    experts: int,
    all_experts: int,
    adapted: bool = False,
) -> MoePlan:
    """For a rank that holds `experts` of `all_experts`. `adapted` is for a call with a LoRA adapter."""
    return _moe_plan(w13_key, w2_key, function, card, _bucket(tokens), top_k, experts, all_experts, adapted)


@functools.cache
def _moe_plan(
    w13_key: str,
    w2_key: str,
    function: str,
    card: Card,
    tokens: int,
    top_k: int,
    experts: int,
    all_experts: int,
    adapted: bool,
) -> MoePlan:
    w13, w2 = MatrixSpec.from_key(w13_key), MatrixSpec.from_key(w2_key)
    call = MoeCall(tokens=tokens, top_k=top_k, experts=experts, all_experts=all_experts)
    best = min(moe_choices(w13, w2, function, card, call, adapted), key=costs.moe_cost(w13, w2, card, call))
    return plan_moe(w13, w2, best, card, call)


def _moe_specs(w13: MatrixSpec, w2: MatrixSpec, function: str, card: Card) -> list[tuple[GemmSpec, GemmSpec]]:
    formats = [ActivationFormat.A16]
    # The first GEMM may quantize its results in the column order of its own weight type, so the second must share that.
    if _takes_fp8(w13, card) and _takes_fp8(w2, card) and w13.format.weight_type is w2.format.weight_type:
        formats.append(specs.experts_fp8(w13.format))
    if _takes_int8(w13) and _takes_int8(w2):
        formats.append(ActivationFormat.INT8)
    return [specs.moe_specs(function, w13.gated, activations) for activations in formats]


def _moe_gemms(
    w13: MatrixSpec, w2: MatrixSpec, up: GemmSpec, down: GemmSpec, card: Card
) -> tuple[list[GemmChoice], list[GemmChoice]]:
    """The choices for the first GEMM, and those for the second."""
    first_tiles, second_tiles = tiles_for(w13.format, up, card, w13.policy), tiles_for(w2.format, down, card, w2.policy)
    firsts = [GemmChoice(moe_specs_for_tile(up, down, tile, w2)[0], tile) for tile in first_tiles]
    seconds = [GemmChoice(moe_specs_for_tile(up, down, tile, w2)[1], tile) for tile in second_tiles]
    return firsts, seconds


def moe_choices(
    w13: MatrixSpec, w2: MatrixSpec, function: str, card: Card, call: MoeCall, adapted: bool = False
) -> Iterator[MoeChoice]:
    """Every way to serve an MoE call."""
    for up, down in [specs.adapted_specs(function, w13.gated)] if adapted else _moe_specs(w13, w2, function, card):
        for first, second in itertools.product(*_moe_gemms(w13, w2, up, down, card)):
            if is_optional := _may_go_unsorted(first.tile, second.tile, call):
                yield MoeChoice(first, second, sorts=False)
            if _may_share_a_sort(first.tile, second.tile) and not (is_optional and call.tokens < _MIN_SORTED_TOKENS):
                yield MoeChoice(first, second, sorts=True)


def _may_go_unsorted(first: Tile, second: Tile, call: MoeCall) -> bool:
    if isinstance(second, SkinnyTile) and call.top_k > second.warps:
        return False
    return not must_sort(call.slots, max(first.block_m, second.block_m))


def _may_share_a_sort(first: Tile, second: Tile) -> bool:
    """Both GEMMs read the sort's M blocks, and must agree on the order of those and of the hidden activations."""
    is_alike = (first.is_persistent, first.sorts_hidden) == (second.is_persistent, second.sorts_hidden)
    return is_alike and first.block_m == second.block_m and not second.is_skinny


def plan_moe(w13: Layout, w2: Layout, choice: MoeChoice, card: Card, call: MoeCall) -> MoePlan:
    first = plan_gemm(w13, choice.first.tile, choice.first.spec, card)
    second = plan_gemm(w2, choice.second.tile, choice.second.spec, card)
    if not (second.tile.is_skinny or second.tile.is_persistent):
        blocks = second.n_blocks * min(call.experts, call.slots)
        second = second._replace(kernel=spread_over_sms(second.kernel, blocks, card))
    if not choice.overlaps(w2, card):
        return MoePlan(first, second, choice.sorts)
    return MoePlan(first, second, choice.sorts, late_m_blocks=costs.last_wave(w13, choice.first, card))


def _routed_kernels(
    w13: MatrixSpec, w2: MatrixSpec, pairs: list[tuple[GemmSpec, GemmSpec]], card: Card
) -> list[Kernel]:
    found = [auxiliary.SORT]
    for up, down in pairs:
        for matrix, choices in zip((w13, w2), _moe_gemms(w13, w2, up, down, card), strict=True):
            for choice in choices:
                found += plan_gemm(matrix, choice.tile, choice.spec, card).kernels
    return list(dict.fromkeys(found))


def moe_kernels(w13: MatrixSpec, w2: MatrixSpec, function: str, card: Card) -> list[Kernel]:
    return _routed_kernels(w13, w2, _moe_specs(w13, w2, function, card), card)


def adapted_kernels(w13: MatrixSpec, w2: MatrixSpec, function: str, card: Card) -> list[Kernel]:
    return _routed_kernels(w13, w2, [specs.adapted_specs(function, w13.gated)], card)
