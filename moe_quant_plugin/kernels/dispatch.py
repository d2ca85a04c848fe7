"""Which kernels serve a call: of the tiles that the card and the format allow, the one that costs.py ranks first."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from moe_quant_plugin.formats.layout import FP8_BLOCK, TILE_ROWS, Layout, ceil_div, round_up
from moe_quant_plugin.formats.limits import MAX_ROWS
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels import costs, specs
from moe_quant_plugin.kernels.cards import multiplies_fp8
from moe_quant_plugin.kernels.specs import Role
from moe_quant_plugin.kernels.tile_lists import tiles_for
from moe_quant_plugin.kernels.tiles import (
    MAX_CUDA_CORE_TOKENS,
    MAX_UNSORTED_SLOTS,
    RESERVED_SHARED_BYTES,
    CudaCoreTile,
    TensorCoreTile,
    Tile,
    WgmmaTile,
)
from moe_quant_plugin.runtime.kernel import Card, Kernel

_PREFETCHED_ROWS = 1024  # of chunks; a block that asks for more before it starts delays its own first loads
_MAX_PARTS = 8  # as many terms as csrc/epilogue/terms.cuh reads at once


class Gemm(NamedTuple):
    """One GEMM launch."""

    kernel: Kernel
    role: Role
    tokens: int  # a tile
    row_blocks: int
    most_blocks: int  # of the grid
    prefetch_chunks: int
    is_persistent: bool
    rounding: Kernel | None  # of its 16-bit activations
    kernels: tuple[Kernel, ...]  # all that it and its activations need
    part_chunks: int = 0  # if it cuts the columns into parts


class MoePlan(NamedTuple):
    first: Gemm
    second: Gemm
    sorts: bool


def plan_gemm(layout: Layout, tile: Tile, role: Role, card: Card, part_chunks: int = 0) -> Gemm:
    kernel, is_persistent = specs.gemm(layout.format, tile, role, card), isinstance(tile, WgmmaTile)
    ahead = {"Dense": 8 if is_persistent else 16, "Split": 8, "Indexed": 4}.get(role.schedule, 0)
    rows = round_up(layout.rows, 2 * TILE_ROWS)  # the layout deals them to two tiles at a time
    sizes = ceil_div(rows, tile.rows), card.sms if is_persistent else 2**31 - 1
    prefetch_chunks = min(layout.chunks, ahead, _PREFETCHED_ROWS // tile.rows) if card.arch >= 90 else 0
    rounds = role.activations != "16bit" and role.schedule in ("Dense", "Indexed")
    rounding = [specs.rounding(layout.format, role)] if rounds else []
    summing = [specs.summing(layout.format, role)] if role.term_bytes else []
    needed = [specs.GATHER] * layout.gathered + rounding + [kernel] + summing
    rounder = next(iter(rounding), None)
    return Gemm(kernel, role, tile.tokens, *sizes, prefetch_chunks, is_persistent, rounder, tuple(needed), part_chunks)


def _spread(kernel: Kernel, blocks: int, card: Card) -> Kernel:
    """Blocks that start early crowd on the SMs that are free first. Asking for spare shared memory limits that."""
    spare = card.shared_per_sm // (ceil_div(blocks, card.sms) + 1) - RESERVED_SHARED_BYTES + 128 - kernel.shared_bytes
    return replace(kernel, spare_bytes=spare) if card.arch >= 90 and spare > 0 else kernel


def rounding_blocks(gemm: Gemm, rows: int, depth: int) -> int:
    """See csrc/kernels/round_blocks.cuh and round_rows.cuh."""
    assert gemm.rounding
    by_blocks = gemm.role.activations == "fp8"
    return ceil_div(rows * round_up(depth, FP8_BLOCK), 32 * gemm.rounding.threads) if by_blocks else rows


def _tiles(layout: Layout, role: Role, card: Card) -> tuple[TensorCoreTile, ...]:
    return tiles_for(layout.format, role, card, layout.fp32_sums, layout.batch_invariant)


def _rank(layout: Layout, role: Role, card: Card, load: costs.Load) -> dict[TensorCoreTile, float]:
    return {tile: costs.cycles(layout, tile, role, card, load) for tile in _tiles(layout, role, card)}


def _coarse(tokens: int) -> int:
    """Rounds up to five significant bits, so that there are few plans to work out and keep."""
    return round_up(tokens, 1 << max(0, tokens.bit_length() - 5))


def best_gemm(layout: Layout, role: Role, card: Card, rows: int, groups: int = 1) -> Gemm:
    """For `groups` matrices with `rows` rows of activations each."""
    cycles = _rank(layout, role, card, costs.dense(rows, groups))
    return plan_gemm(layout, min(cycles, key=cycles.__getitem__), role, card)


def linear_plan(key: str, card: Card, rows: int) -> Gemm:
    return _linear_plan(key, card, _coarse(rows))


@functools.cache
def _linear_plan(key: str, card: Card, rows: int) -> Gemm:
    layout = Layout.from_key(key)
    if small := _cuda_core_tile(layout, card, rows):
        return plan_gemm(layout, small, specs.LINEAR, card)
    options: list[tuple[float, TensorCoreTile, Role, int]] = []
    for role in _linear_roles(layout, card):
        for tile in _tiles(layout, role, card):
            if not role.splits:
                options.append((costs.cycles(layout, tile, role, card, costs.dense(rows)), tile, role, 0))
            elif (chunks := _part_chunks(layout, tile, card, rows)) < layout.chunks:
                options.append((costs.split_cycles(layout, tile, role, card, rows, chunks), tile, role, chunks))
    _, tile, role, chunks = min(options, key=lambda option: option[0])
    gemm = plan_gemm(layout, tile, role, card, chunks)
    if gemm.rounding is None:
        return gemm
    blocks = rounding_blocks(gemm, rows, layout.depth) + card.sms  # one an SM to spare, so that some start early
    return gemm._replace(rounding=_spread(gemm.rounding, blocks, card))


def _part_chunks(layout: Layout, tile: Tile, card: Card, rows: int) -> int:
    """For as many parts of the columns as the SMs can take at once."""
    parts = card.sms // (ceil_div(layout.rows, tile.rows) * ceil_div(rows, tile.tokens))
    return round_up(ceil_div(layout.chunks, max(1, min(parts, _MAX_PARTS))), 2)


def _cuda_core_tile(layout: Layout, card: Card, rows: int) -> CudaCoreTile | None:
    """If the CUDA cores are to serve a linear call of so many rows."""
    if layout.format.weight_type is not WeightType.FP8 or rows > MAX_CUDA_CORE_TOKENS or layout.batch_invariant:
        return None
    by_rule = layout.cuda_core_gemm == "auto" and costs.cuda_cores_win(layout, card, rows)
    return CudaCoreTile.for_rows(layout.rows, rows, card) if by_rule or layout.cuda_core_gemm == "on" else None


def grouped_plan(key: str, role: Role, card: Card, groups: int, rows: int) -> Gemm:
    """`rows` is what a group is expected to have."""
    return _grouped_plan(key, role, card, groups, _coarse(max(1, rows)))


@functools.cache
def _grouped_plan(key: str, role: Role, card: Card, groups: int, rows: int) -> Gemm:
    return best_gemm(Layout.from_key(key), role, card, rows, groups)


def must_sort(slots: int, tile_tokens: int) -> bool:
    """See csrc/schedule/indexed.cuh."""
    return slots > MAX_UNSORTED_SLOTS or tile_tokens > 16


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
    return _moe_plan(w13_key, w2_key, function, card, _coarse(tokens), top_k, experts, all_experts, adapted)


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
    w13, w2 = Layout.from_key(w13_key), Layout.from_key(w2_key)
    roles = [specs.adapted_roles(function, w13.gated)] if adapted else _moe_roles(w13, w2, function, card)
    load, best = costs.routed(tokens, top_k, experts, all_experts), None
    for up, down in roles:
        seconds = _rank(w2, down, card, load)
        for first, first_cycles in _rank(w13, up, card, load).items():
            for second, second_cycles in seconds.items():
                sorts = must_sort(tokens * top_k, max(first.tokens, second.tokens))
                total = first_cycles + second_cycles + sorts * costs.SORT_CYCLES + up.fp8 * costs.SORT_AND_ROUND_CYCLES
                # The sorted lists are cut into runs of one length.
                if (not sorts or first.tokens == second.tokens) and (best is None or total < best[0]):
                    best = total, MoePlan(plan_gemm(w13, first, up, card), plan_gemm(w2, second, down, card), sorts)
    assert best is not None
    plan = best[1]
    kernel = _spread(plan.second.kernel, plan.second.row_blocks * min(experts, tokens * top_k), card)
    return plan._replace(second=plan.second._replace(kernel=kernel))


def _takes_fp8(layout: Layout, card: Card) -> bool:
    return layout.rounds_to_fp8 and multiplies_fp8(card.arch, layout.format.weight_type)


def _linear_roles(layout: Layout, card: Card) -> list[Role]:
    fp8 = _takes_fp8(layout, card) and layout.format.weight_type is WeightType.FP8
    rounded = [specs.LINEAR_INT8] * layout.rounds_to_int8 + [specs.linear_fp8(layout.format)] * fp8
    return [specs.LINEAR, *rounded, *[specs.SPLIT] * (not layout.batch_invariant)]


def _moe_roles(w13: Layout, w2: Layout, function: str, card: Card) -> list[tuple[Role, Role]]:
    # The first GEMM writes its results in the order that its own type of weights wants.
    fp8 = _takes_fp8(w13, card) and _takes_fp8(w2, card) and w13.format.weight_type is w2.format.weight_type
    kinds = ["16bit"] + ["fp8"] * fp8 + ["int8"] * (w13.rounds_to_int8 and w2.rounds_to_int8)
    return [specs.moe_roles(function, w13.gated, activations) for activations in kinds]


def _kernels(layout: Layout, role: Role, card: Card, tiles: Iterable[Tile] | None = None) -> list[Kernel]:
    gemms = [plan_gemm(layout, tile, role, card) for tile in (_tiles(layout, role, card) if tiles is None else tiles)]
    return list(dict.fromkeys(kernel for gemm in gemms for kernel in gemm.kernels))


def linear_kernels(layout: Layout, card: Card) -> list[Kernel]:
    found = [kernel for role in _linear_roles(layout, card) for kernel in _kernels(layout, role, card)]
    counts = range(1, MAX_CUDA_CORE_TOKENS + 1)  # and whatever the size, since a bundle knows none
    tiles = [_cuda_core_tile(replace(layout, rows=rows), card, n) for rows in (1, MAX_ROWS) for n in counts]
    found += _kernels(layout, specs.LINEAR, card, filter(None, tiles))
    return found


def grouped_kernels(layout: Layout, card: Card) -> list[Kernel]:
    return _kernels(layout, specs.CONTIGUOUS, card) + _kernels(layout, specs.MASKED, card)


def _routed_kernels(w13: Layout, w2: Layout, roles: list[tuple[Role, Role]], card: Card) -> list[Kernel]:
    gemms = [kernel for up, down in roles for kernel in _kernels(w13, up, card) + _kernels(w2, down, card)]
    return [specs.SORT, *gemms]


def moe_kernels(w13: Layout, w2: Layout, function: str, card: Card) -> list[Kernel]:
    return _routed_kernels(w13, w2, _moe_roles(w13, w2, function, card), card)


def adapted_kernels(w13: Layout, w2: Layout, function: str, card: Card) -> list[Kernel]:
    return _routed_kernels(w13, w2, [specs.adapted_roles(function, w13.gated)], card)


def batched_kernels(w13: Layout, w2: Layout, function: str, card: Card) -> list[Kernel]:
    up, down = specs.batched_roles(function, w13.gated)
    return _kernels(w13, up, card) + _kernels(w2, down, card)
