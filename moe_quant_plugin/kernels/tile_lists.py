"""The tiles that a format and a role may have on a card."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from moe_quant_plugin.formats.layout import Format
from moe_quant_plugin.kernels import specs
from moe_quant_plugin.kernels.cards import architecture, require_support
from moe_quant_plugin.kernels.specs import Role
from moe_quant_plugin.kernels.tiles import DirectTile, MarlinTile, TensorCoreTile, WgmmaTile
from moe_quant_plugin.runtime.kernel import Card

# Each list runs from few tokens to many, and within those from narrow blocks, which fill the SMs, to wide ones.
_LINEAR_TILES = (
    MarlinTile(1, 1, 8, 1, 1, 2, 3),
    MarlinTile(1, 1, 8, 1, 1, 2, 2),
    MarlinTile(1, 1, 8, 2, 1, 2, 3),
    MarlinTile(1, 1, 8, 2, 1, 2, 2),
    MarlinTile(1, 1, 4, 2, 1, 2, 3),
    MarlinTile(2, 1, 4, 2, 1, 2, 3),
    MarlinTile(1, 1, 8, 1, 2, 2, 3),
    MarlinTile(1, 1, 8, 2, 2, 1, 4),
    MarlinTile(1, 1, 8, 4, 2, 1, 3),
    MarlinTile(1, 1, 8, 2, 4, 1, 3),
)
_MOE_TILES = (
    MarlinTile(1, 1, 8, 2, 1, 2, 3),
    MarlinTile(1, 1, 4, 2, 1, 1, 4),
    MarlinTile(1, 1, 4, 2, 1, 2, 3),
    MarlinTile(2, 1, 2, 2, 1, 2, 3),
    MarlinTile(4, 1, 1, 2, 1, 2, 3),
    MarlinTile(4, 1, 1, 2, 2, 2, 3),
)
_TILES_WITHOUT_WGMMA = (
    MarlinTile(1, 1, 8, 2, 1, 1, 4),  # these three need less shared memory or fewer registers than the above
    MarlinTile(1, 1, 16, 2, 1, 1, 2),
    MarlinTile(2, 1, 8, 2, 2, 1, 2),
    MarlinTile(4, 1, 2, 2, 4, 1, 4),
    MarlinTile(2, 1, 2, 2, 8, 1, 3),
    MarlinTile(4, 2, 1, 2, 4, 1, 4),  # for few registers
    MarlinTile(4, 1, 1, 2, 8, 1, 4),
    MarlinTile(4, 2, 1, 2, 8, 1, 4),
    MarlinTile(4, 2, 1, 4, 8, 1, 4),
)
_INT8_TILES = (
    MarlinTile(4, 1, 1, 2, 4, 2, 3),
    MarlinTile(2, 1, 2, 2, 8, 2, 3),
    MarlinTile(4, 1, 1, 2, 8, 2, 3),
    MarlinTile(4, 2, 1, 2, 8, 2, 3),
    MarlinTile(2, 2, 1, 4, 8, 2, 3),
    MarlinTile(4, 2, 1, 4, 8, 2, 3),
)
_FP8_TILES = (MarlinTile(2, 1, 2, 2, 4, 2, 3), MarlinTile(4, 2, 1, 2, 4, 2, 3), MarlinTile(4, 2, 1, 4, 4, 2, 3))
_FP8_MOE_TILES = (MarlinTile(8, 1, 1, 2, 4, 2, 3), MarlinTile(4, 2, 1, 4, 4, 2, 3))  # 256 rows, to round 128 results
_WGMMA_LINEAR_TILES = (
    WgmmaTile(1, 4, 1, 32, 2),
    WgmmaTile(2, 2, 1, 32, 2),
    WgmmaTile(1, 2, 1, 64, 1),
    WgmmaTile(2, 2, 1, 64, 1),
    WgmmaTile(2, 1, 1, 128, 1),
    WgmmaTile(2, 1, 2, 96, 1),
    WgmmaTile(2, 1, 2, 128, 1),
)
_SPLIT_TILES = (WgmmaTile(1, 4, 1, 32, 2), WgmmaTile(2, 2, 1, 64, 1), WgmmaTile(2, 1, 1, 128, 1))
_WGMMA_MOE_TILES = (
    WgmmaTile(4, 1, 1, 32, 2),
    WgmmaTile(4, 1, 1, 64, 4),
    WgmmaTile(2, 1, 2, 96, 3),
    WgmmaTile(2, 1, 2, 128, 4),
)
_WGMMA_BYTE_TILES = (
    WgmmaTile(1, 4, 1, 32, 2),
    WgmmaTile(2, 2, 1, 32, 2),
    WgmmaTile(1, 2, 1, 64, 1),
    WgmmaTile(2, 2, 1, 64, 1),
    WgmmaTile(2, 1, 1, 128, 1),
    WgmmaTile(2, 1, 2, 128, 1),
    DirectTile(2, 1, 1, 128, 2),
    DirectTile(2, 1, 2, 128, 2),
)
_BYTE_MOE_TILES = (
    WgmmaTile(2, 1, 2, 32, 2),
    WgmmaTile(2, 1, 2, 64, 4),
    *_WGMMA_MOE_TILES[2:],
    DirectTile(2, 1, 2, 128, 2),
)
_INVARIANT_TILES = (MarlinTile(4, 1, 1, 2, 2, 2, 3), MarlinTile(4, 1, 1, 2, 8, 1, 4), MarlinTile(4, 2, 1, 2, 8, 1, 4))
_WGMMA_INVARIANT_TILES = (WgmmaTile(2, 1, 1, 32, 2), WgmmaTile(2, 1, 1, 128, 1), WgmmaTile(2, 1, 2, 96, 3))
_GROUPED_TILES = (WgmmaTile(2, 2, 2, 32, 2), WgmmaTile(2, 1, 2, 64, 2), WgmmaTile(2, 1, 2, 128, 1))


def _candidates(role: Role, has_wgmma: bool, invariant: bool) -> tuple[TensorCoreTile, ...]:
    if invariant:  # one main loop, and no split of K, so that all tiles add in the same order
        return _WGMMA_INVARIANT_TILES if has_wgmma else _INVARIANT_TILES
    if role.splits:
        return _SPLIT_TILES if has_wgmma else ()
    if role.activations == "16bit":
        if role.schedule == "Dense":
            return _LINEAR_TILES + (_WGMMA_LINEAR_TILES if has_wgmma else _TILES_WITHOUT_WGMMA)
        return _MOE_TILES + (_WGMMA_MOE_TILES if has_wgmma else _TILES_WITHOUT_WGMMA)
    if has_wgmma:
        return {"Dense": _WGMMA_BYTE_TILES, "Indexed": _BYTE_MOE_TILES}.get(role.schedule, _GROUPED_TILES)
    if role.fp8:
        return _FP8_MOE_TILES if role.indexed else _FP8_TILES
    return _INT8_TILES


@functools.cache
def tiles_for(
    form: Format, role: Role, card: Card, fp32_sums: bool = False, invariant: bool = False
) -> tuple[TensorCoreTile, ...]:
    require_support(card.arch, form.weight_type, form.dtype)
    candidates = _candidates(role, architecture(card.arch).has_wgmma, invariant)
    fitted = (fit_tile(tile, form, role, card, fp32_sums) for tile in candidates)
    return tuple(tile for tile in fitted if tile)


def _suits(tile: WgmmaTile, form: Format, role: Role) -> bool:
    is_direct = form.order == "direct" and role.fp8
    if isinstance(tile, DirectTile) or (is_direct and tile.tokens > 64):  # from there on, the direct loop is faster
        return is_direct and isinstance(tile, DirectTile)
    # Promotion leaves the largest tile no registers for 16-bit operands, nor for scales of weights in several widths.
    if role.activations == "16bit":
        is_tight = form.scales_sums
    else:
        is_tight = tile.widths > 1 and (form.scales_sums if role.fp8 else form.record_bytes > 0)
    return not is_tight or tile.has_registers_to_promote


def fit_tile(tile: TensorCoreTile, form: Format, role: Role, card: Card, fp32_sums: bool) -> TensorCoreTile | None:
    """The tile as this card runs it, with as many of its stages as fit. None if the card lacks what it takes."""
    row = architecture(card.arch)
    if isinstance(tile, WgmmaTile):
        fits = row.has_wgmma and _suits(tile, form, role)
        choices: Sequence[TensorCoreTile] = [tile] * fits
    else:
        # Up to 16 tokens, reading the weights takes longer than FP32 sums do.
        short_sums = row.has_short_sums and role.activations == "16bit" and tile.tokens > 16 and not fp32_sums
        tile = replace(tile, short_sums=short_sums)
        fits = tile.has_registers(form, role.activations, card)
        if role.fp8 and 100 <= card.arch < 120:  # FP8 MMAs take more registers there
            fits = fits and tile.warp_row_tiles <= 2
        choices = [replace(tile, stages=n) for n in ((2, 1) if card.arch < 80 else range(tile.stages, 1, -1))] * fits
    return next((t for t in choices if specs.gemm(form, t, role, card).shared_bytes <= card.shared_per_block), None)
