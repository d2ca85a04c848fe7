"""Which kernels serve a call."""

import functools
from typing import NamedTuple

from moe_quant_plugin import kernels
from moe_quant_plugin.kernels import Role, Tile
from moe_quant_plugin.layouts.layout import Layout, ceil_div
from moe_quant_plugin.runtime.kernel import Card, Kernel

TILES = (
    Tile(1, 1, 8, 2, 1, 1, 4),
    Tile(2, 1, 4, 2, 2, 1, 4),
    Tile(4, 1, 2, 2, 4, 1, 4),
    Tile(2, 2, 2, 4, 4, 1, 3),
    Tile(4, 2, 1, 4, 8, 1, 4),
)


class Gemm(NamedTuple):
    """One GEMM launch."""

    kernel: Kernel
    tokens: int  # a tile
    row_blocks: int
    prefetch_chunks: int


class MoePlan(NamedTuple):
    first: Gemm
    second: Gemm
    sorts: bool


def plan_gemm(layout: Layout, tile: Tile, role: Role, card: Card) -> Gemm:
    kernel = kernels.marlin_gemm(layout.format, tile, role, card)
    packed_rows = 16 * ceil_div(layout.outputs, 8) if layout.gated else layout.rows
    return Gemm(kernel, tile.tokens, ceil_div(packed_rows, tile.rows), min(layout.chunks, 16))


def first_role(w13: Layout) -> Role:
    return Role.GATED if w13.gated else Role.UNGATED


def _pick(rows: float) -> Tile:
    return next((tile for tile in TILES if tile.tokens >= rows), TILES[-1])


@functools.lru_cache(4096)
def linear_plan(key: str, card: Card, rows: int) -> Gemm:
    return plan_gemm(Layout.from_key(key), _pick(rows), Role.LINEAR, card)


@functools.lru_cache(4096)
def moe_plan(w13_key: str, w2_key: str, card: Card, tokens: int, top_k: int, experts: int, all_experts: int) -> MoePlan:
    w13, w2 = Layout.from_key(w13_key), Layout.from_key(w2_key)
    tile = _pick(tokens * top_k / all_experts)
    sorts = tokens * top_k > kernels.MAX_UNSORTED_SLOTS
    return MoePlan(plan_gemm(w13, tile, first_role(w13), card), plan_gemm(w2, tile, Role.DOWN, card), sorts)


def linear_kernels(layout: Layout, card: Card) -> list[Kernel]:
    return [plan_gemm(layout, tile, Role.LINEAR, card).kernel for tile in TILES] + [kernels.GATHER] * layout.gathered


def moe_kernels(w13: Layout, w2: Layout, card: Card) -> list[Kernel]:
    gemms = [
        plan_gemm(w, tile, role, card).kernel for w, role in ((w13, first_role(w13)), (w2, Role.DOWN)) for tile in TILES
    ]
    return [*gemms, kernels.SORT, kernels.SUM[w2.dtype]] + [kernels.GATHER] * (w13.gathered or w2.gathered)
