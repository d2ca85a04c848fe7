"""Which kernels serve a call."""

import functools
from typing import NamedTuple

from moe_quant_plugin import kernels
from moe_quant_plugin.kernels import Role
from moe_quant_plugin.layouts.layout import Layout, ceil_div
from moe_quant_plugin.runtime.kernel import Card, Kernel
from moe_quant_plugin.tiles import MAX_UNSORTED_SLOTS, MarlinTile, Tile, WgmmaTile

MARLIN_TILES = (
    MarlinTile(1, 1, 8, 2, 1, 1, 4),
    MarlinTile(2, 1, 4, 2, 2, 1, 4),
    MarlinTile(4, 1, 2, 2, 4, 1, 4),
    MarlinTile(2, 2, 2, 4, 4, 1, 3),
    MarlinTile(4, 2, 1, 4, 8, 1, 4),
)
WGMMA_TILES = (
    WgmmaTile(4, 1, 1, 32, 2),
    WgmmaTile(1, 4, 1, 32, 1),
    WgmmaTile(2, 2, 1, 64, 1),
    WgmmaTile(2, 1, 2, 128, 4),
)
FP8_TILES = (WgmmaTile(4, 1, 1, 32, 2), WgmmaTile(2, 1, 2, 128, 4))


class Gemm(NamedTuple):
    """One GEMM launch."""

    kernel: Kernel
    role: Role
    tokens: int  # a tile
    row_blocks: int
    most_blocks: int  # of the grid
    prefetch_chunks: int


class MoePlan(NamedTuple):
    first: Gemm
    second: Gemm
    sorts: bool


def plan_gemm(layout: Layout, tile: Tile, role: Role, card: Card) -> Gemm:
    kernel = kernels.gemm(layout.format, tile, role, card)
    most_blocks = card.sms if isinstance(tile, WgmmaTile) else 2**31 - 1
    return Gemm(kernel, role, tile.tokens, ceil_div(layout.rows, tile.rows), most_blocks, min(layout.chunks, 16))


def _tiles(card: Card, fp8: bool = False) -> tuple[Tile, ...]:
    return FP8_TILES if fp8 else MARLIN_TILES[:2] + WGMMA_TILES if card.arch == 90 else MARLIN_TILES


def _pick(tiles: tuple[Tile, ...], rows: float) -> Tile:
    return next((tile for tile in tiles if tile.tokens >= rows), tiles[-1])


@functools.lru_cache(4096)
def linear_plan(key: str, card: Card, rows: int) -> Gemm:
    return plan_gemm(Layout.from_key(key), _pick(_tiles(card), rows), kernels.LINEAR, card)


@functools.lru_cache(4096)
def grouped_plan(key: str, role: Role, card: Card, groups: int, rows: int) -> Gemm:
    """`rows` is what a group is expected to have."""
    return plan_gemm(Layout.from_key(key), _pick(FP8_TILES, rows), role, card)


def _rounds(w13: Layout, w2: Layout, card: Card) -> bool:
    return card.arch == 90 and w13.rounds_to_fp8 and w2.rounds_to_fp8


@functools.lru_cache(4096)
def moe_plan(
    w13_key: str, w2_key: str, function: str, card: Card, tokens: int, top_k: int, experts: int, all_experts: int
) -> MoePlan:
    w13, w2 = Layout.from_key(w13_key), Layout.from_key(w2_key)
    rows = tokens * top_k / all_experts
    fp8 = _rounds(w13, w2, card) and rows > 16
    tile = _pick(_tiles(card, fp8), rows)
    first, second = kernels.moe_roles(function, w13.gated, fp8)
    sorts = tokens * top_k > MAX_UNSORTED_SLOTS or isinstance(tile, WgmmaTile)
    return MoePlan(plan_gemm(w13, tile, first, card), plan_gemm(w2, tile, second, card), sorts)


def linear_kernels(layout: Layout, card: Card) -> list[Kernel]:
    gemms = [kernels.gemm(layout.format, tile, kernels.LINEAR, card) for tile in _tiles(card)]
    return gemms + [kernels.GATHER] * layout.gathered


def grouped_kernels(layout: Layout, card: Card) -> list[Kernel]:
    return [
        kernels.gemm(layout.format, t, role, card) for role in (kernels.CONTIGUOUS, kernels.MASKED) for t in FP8_TILES
    ]


def moe_kernels(w13: Layout, w2: Layout, function: str, card: Card) -> list[Kernel]:
    found = [kernels.SORT, kernels.SUM[w2.dtype]] + [kernels.GATHER] * (w13.gathered or w2.gathered)
    for fp8 in {False, _rounds(w13, w2, card)}:
        found += [kernels.SORT_AND_ROUND[w2.dtype]] * fp8
        for layout, role in zip((w13, w2), kernels.moe_roles(function, w13.gated, fp8), strict=True):
            found += [kernels.gemm(layout.format, tile, role, card) for tile in _tiles(card, fp8)]
    return found


def require_hopper(card: Card) -> None:
    if card.arch != 90:
        raise RuntimeError(
            f"The FP8xFP4 grouped GEMM needs a Hopper GPU (sm90), and this one is sm{card.arch}. "
            "Use ops.moe or ops.linear, which run MXFP4 weights with 16-bit activations."
        )
