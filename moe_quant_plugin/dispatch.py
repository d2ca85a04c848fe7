"""Which kernels serve a call: of the tiles that the card and the format allow, the one that costs.py ranks first."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from moe_quant_plugin import costs, kernels
from moe_quant_plugin.kernels import Role
from moe_quant_plugin.layouts.layout import Format, Layout, ceil_div, round_up
from moe_quant_plugin.quantized import WeightType
from moe_quant_plugin.runtime.kernel import Card, Kernel
from moe_quant_plugin.tiles import MAX_UNSORTED_SLOTS, MarlinTile, Tile, WgmmaTile


class Architecture(NamedTuple):
    """What the cards of one compute capability run."""

    name: str
    card: Card  # a typical one, for when none is at hand
    weights: tuple[WeightType, ...]
    dtypes: tuple[torch.dtype, ...]
    has_wgmma: bool = False  # and so FP8 activations for MXFP4 experts; all have INT8 ones for INT4 weights
    has_short_sums: bool = False  # FP16 sums are faster than FP32 ones


_ALL = tuple(WeightType), (torch.float16, torch.bfloat16)
_TURING = tuple(kind for kind in WeightType if kind is not WeightType.MXFP4), (torch.float16,)
ARCHITECTURES = {
    75: Architecture("Turing", Card(75, 40, 65536, 65536), *_TURING, has_short_sums=True),
    80: Architecture("Ampere", Card(80, 108, 166912, 167936), *_ALL),
    86: Architecture("Ampere", Card(86, 84, 101376, 102400), *_ALL),
    89: Architecture("Ada", Card(89, 128, 101376, 102400), *_ALL),
    90: Architecture("Hopper", Card(90, 132, 232448, 233472), *_ALL, has_wgmma=True),
    100: Architecture("Blackwell", Card(100, 148, 232448, 233472), *_ALL),
    120: Architecture("Blackwell", Card(120, 170, 101376, 102400), *_ALL),
}

# Each list runs from few tokens to many, and within those from narrow blocks, which fill the SMs, to wide ones.
_LINEAR_TILES = (
    MarlinTile(1, 1, 8, 2, 1, 2, 3),
    MarlinTile(1, 1, 4, 2, 1, 2, 3),
    MarlinTile(2, 1, 4, 2, 1, 2, 3),
    MarlinTile(1, 1, 8, 2, 2, 1, 4),
    MarlinTile(1, 1, 8, 4, 2, 1, 3),
    MarlinTile(1, 1, 8, 2, 4, 1, 3),
)
_MOE_TILES = (
    MarlinTile(1, 1, 8, 2, 1, 2, 3),
    MarlinTile(1, 1, 4, 2, 1, 1, 4),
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
_WGMMA_LINEAR_TILES = (
    WgmmaTile(1, 4, 1, 32, 2),
    WgmmaTile(2, 2, 1, 32, 2),
    WgmmaTile(1, 2, 1, 64, 1),
    WgmmaTile(2, 2, 1, 64, 1),
    WgmmaTile(2, 1, 1, 128, 1),
    WgmmaTile(2, 1, 2, 96, 1),
    WgmmaTile(2, 1, 2, 128, 1),
)
_WGMMA_MOE_TILES = (WgmmaTile(4, 1, 1, 32, 2), WgmmaTile(2, 1, 2, 96, 3), WgmmaTile(2, 1, 2, 128, 4))
_WGMMA_INT8_TILES = (
    WgmmaTile(1, 4, 1, 32, 2),
    WgmmaTile(1, 2, 1, 64, 1),
    WgmmaTile(2, 2, 1, 64, 1),
    WgmmaTile(2, 1, 1, 128, 1),
    WgmmaTile(2, 1, 2, 128, 1),
)
_BYTE_MOE_TILES = (WgmmaTile(2, 1, 2, 32, 2), *_WGMMA_MOE_TILES[1:])
_GROUPED_TILES = (WgmmaTile(2, 2, 2, 32, 2), WgmmaTile(2, 1, 2, 64, 2), WgmmaTile(2, 1, 2, 128, 1))

_SORT_CYCLES = 7000  # of the two more launches that a sorted call takes
_ROUND_CYCLES = 2000  # what rounding the activations to FP8 adds to those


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


def architecture(arch: int) -> Architecture:
    """The table's row for a compute capability. One that it lacks, such as sm87 or sm103, takes the row before."""
    if arch < min(ARCHITECTURES):
        raise ValueError(
            f"moe_quant needs a GPU of sm75 (Turing) or later, since older ones lack its tensor-core instructions, "
            f"and this one is sm{arch}. Serve the model without --quantization moe_quant, or on a newer card."
        )
    return ARCHITECTURES[max(known for known in ARCHITECTURES if known <= arch)]


def multiplies_fp8(arch: int, weight_type: WeightType) -> bool:
    """Whether the card has kernels for these weights with FP8 activations."""
    row = architecture(arch)
    return row.has_wgmma and weight_type is WeightType.MXFP4


def require_support(arch: int, weight_type: WeightType, dtype: torch.dtype) -> None:
    row = architecture(arch)
    if weight_type not in row.weights:
        raise ValueError(
            f"{weight_type.name} weights do not run on sm{arch} ({row.name}): their E8M0 scales need the range of "
            "BF16, which it lacks. Use a GPTQ, AWQ, FP8 or NVFP4 checkpoint, or a card of sm80 or later."
        )
    if dtype not in row.dtypes:
        raise ValueError(
            f"{dtype} activations do not run on sm{arch} ({row.name}), which has no BF16 arithmetic. "
            "Use float16 (in vLLM, --dtype float16), or a card of sm80 or later."
        )


@functools.cache
def tiles_for(form: Format, role: Role, card: Card, fp32_sums: bool = False) -> tuple[Tile, ...]:
    require_support(card.arch, form.weight_type, form.dtype)
    row = architecture(card.arch)
    tiles: tuple[Tile, ...]
    if role.activations == "int8" and not row.has_wgmma:
        tiles = _INT8_TILES
    elif role.activations != "16bit":
        tiles = _BYTE_MOE_TILES if role.indexed else _GROUPED_TILES if role.fp8 else _WGMMA_INT8_TILES
    elif role.indexed:
        tiles = _MOE_TILES + (_WGMMA_MOE_TILES if row.has_wgmma else _TILES_WITHOUT_WGMMA)
    else:
        tiles = _LINEAR_TILES + (_WGMMA_LINEAR_TILES if row.has_wgmma else _TILES_WITHOUT_WGMMA)
    fitted = (fit_tile(tile, form, role, card, fp32_sums) for tile in tiles)
    return tuple(tile for tile in fitted if tile)


def fit_tile(tile: Tile, form: Format, role: Role, card: Card, fp32_sums: bool) -> Tile | None:
    """The tile as this card runs it, with as many of its stages as fit. None if the card lacks what it takes."""
    row = architecture(card.arch)
    if isinstance(tile, WgmmaTile):
        # Promotion leaves the largest tile no registers for 16-bit operands, nor for integers in several widths.
        is_tight = {"16bit": form.scales_sums, "int8": form.record_bytes > 0 and tile.widths > 1}.get(role.activations)
        fits = row.has_wgmma and (not is_tight or tile.has_registers_to_promote)
        choices: Sequence[Tile] = [tile] * fits
    else:
        # Up to 16 tokens, reading the weights takes longer than FP32 sums do.
        short_sums = row.has_short_sums and role.activations == "16bit" and tile.tokens > 16 and not fp32_sums
        tile = replace(tile, short_sums=short_sums)
        fits = tile.has_registers(form, role.activations == "int8", card)
        choices = [replace(tile, stages=n) for n in ((2, 1) if card.arch < 80 else range(tile.stages, 1, -1))] * fits
    return next((t for t in choices if kernels.gemm(form, t, role, card).shared_bytes <= card.shared_per_block), None)


def plan_gemm(layout: Layout, tile: Tile, role: Role, card: Card) -> Gemm:
    kernel = kernels.gemm(layout.format, tile, role, card)
    most_blocks = card.sms if isinstance(tile, WgmmaTile) else 2**31 - 1
    prefetch_chunks = min(layout.chunks, 4 if role.indexed else 16) if card.arch >= 90 else 0
    return Gemm(kernel, role, tile.tokens, ceil_div(layout.rows, tile.rows), most_blocks, prefetch_chunks)


def _rank(layout: Layout, role: Role, card: Card, load: costs.Load) -> dict[Tile, float]:
    tiles = tiles_for(layout.format, role, card, layout.fp32_sums)
    return {tile: costs.cycles(layout, tile, role, card, load) for tile in tiles}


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
    role = min(_linear_roles(layout), key=lambda role: min(_rank(layout, role, card, costs.dense(rows)).values()))
    return best_gemm(layout, role, card, rows)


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
    w13_key: str, w2_key: str, function: str, card: Card, tokens: int, top_k: int, experts: int, all_experts: int
) -> MoePlan:
    return _moe_plan(w13_key, w2_key, function, card, _coarse(tokens), top_k, experts, all_experts)


@functools.cache
def _moe_plan(
    w13_key: str, w2_key: str, function: str, card: Card, tokens: int, top_k: int, experts: int, all_experts: int
) -> MoePlan:
    w13, w2 = Layout.from_key(w13_key), Layout.from_key(w2_key)
    load, best = costs.routed(tokens, top_k, experts, all_experts), None
    for up, down in _moe_roles(w13, w2, function, card):
        seconds = _rank(w2, down, card, load)
        for first, first_cycles in _rank(w13, up, card, load).items():
            for second, second_cycles in seconds.items():
                sorts = must_sort(tokens * top_k, max(first.tokens, second.tokens))
                total = first_cycles + second_cycles + sorts * _SORT_CYCLES + up.fp8 * _ROUND_CYCLES
                # The sorted lists are cut into runs of one length.
                if (not sorts or first.tokens == second.tokens) and (best is None or total < best[0]):
                    best = total, MoePlan(plan_gemm(w13, first, up, card), plan_gemm(w2, second, down, card), sorts)
    assert best is not None
    return best[1]


def _linear_roles(layout: Layout) -> list[Role]:
    return [kernels.LINEAR] + [kernels.LINEAR_INT8] * layout.rounds_to_int8


def _moe_roles(w13: Layout, w2: Layout, function: str, card: Card) -> list[tuple[Role, Role]]:
    fp8 = w13.rounds_to_fp8 and w2.rounds_to_fp8 and architecture(card.arch).has_wgmma
    kinds = ["16bit"] + ["fp8"] * fp8 + ["int8"] * (w13.rounds_to_int8 and w2.rounds_to_int8)
    return [kernels.moe_roles(function, w13.gated, activations) for activations in kinds]


def _gemms(layout: Layout, role: Role, card: Card) -> list[Kernel]:
    tiles = tiles_for(layout.format, role, card, layout.fp32_sums)
    before = [kernels.GATHER] * layout.gathered + [kernels.ROUND_TO_INT8[layout.dtype]] * (role.activations == "int8")
    return before + [kernels.gemm(layout.format, tile, role, card) for tile in tiles]


def linear_kernels(layout: Layout, card: Card) -> list[Kernel]:
    return [kernel for role in _linear_roles(layout) for kernel in _gemms(layout, role, card)]


def grouped_kernels(layout: Layout, card: Card) -> list[Kernel]:
    return _gemms(layout, kernels.CONTIGUOUS, card) + _gemms(layout, kernels.MASKED, card)


def moe_kernels(w13: Layout, w2: Layout, function: str, card: Card) -> list[Kernel]:
    found = [kernels.SORT, kernels.SUM[w2.dtype]]
    for up, down in _moe_roles(w13, w2, function, card):
        found += _gemms(w13, up, card) + _gemms(w2, down, card) + [kernels.SORT_AND_ROUND[w2.dtype]] * up.fp8
    return found


def require_hopper(card: Card) -> None:
    if not architecture(card.arch).has_wgmma:
        raise RuntimeError(
            f"The FP8xFP4 grouped GEMM needs a Hopper GPU (sm90), and this one is sm{card.arch}. "
            "Use ops.moe or ops.linear, which run MXFP4 weights with 16-bit activations."
        )
