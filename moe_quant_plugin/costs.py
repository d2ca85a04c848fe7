"""An estimate of how long a GEMM takes with a given tile. It only has to rank tiles.

It counts the cycles of the busiest SM. Reading the weights is left out: every tile reads them once, and where that is
the limit, the tile with the least other work is still the best. The constants come from timings on an H200.
"""

import math

from moe_quant_plugin.kernels import Role
from moe_quant_plugin.layouts.layout import PANEL_ROWS, Format, Layout, ceil_div, round_up
from moe_quant_plugin.runtime.kernel import Card
from moe_quant_plugin.tiles import MarlinTile, TensorCoreTile, WgmmaTile

Load = tuple[tuple[float, int], ...]  # how many matrices are expected to get how many tokens

# Cycles of one of an SM's four schedulers.
_DECODE = 47.0  # 16 rows by 64 columns of 4-bit integers
_MMA = 23.0  # those by 8 tokens
_PROMOTION = 0.5  # adding a run's sums to the totals, relative to that
_MARLIN_STAGE = 44.0  # a warp's copies and barrier
_MARLIN_BLOCK = 490.0  # a warp's start and finish
_MARLIN_LATENCY = 2100.0  # of a block's first loads and last stores
_MARLIN_STALLS = 1.2  # what a lone warp waits for each cycle that it works
_CROWDING = 0.5  # blocks
_WGMMA_DECODE = 74.0
_WGMMA_TOKEN = 3.1  # 64 rows by 128 columns by one token
_WGMMA_PROMOTION = 0.45  # integer sums, relative to that
_WGMMA_STALLS = 2.0
_WGMMA_OUTPUT = 2.2  # 64 rows of one token
_WGMMA_JOB = 2400.0
_WGMMA_START = 2800.0
_FILL = 400.0  # a team of producers starting a stage
_FILL_TOKEN = 3.0
_ROUND_START = 2000.0  # of the launch that rounds activations
_ROUND = 0.15  # a value

# By NVIDIA's rates, not by measurement: MMAs with FP32 sums take this many times as long as on Hopper.
_SLOWER_MMA = {75: 4.0, 80: 1.3, 86: 4.0, 89: 4.0, 120: 4.0}


def dense(tokens: int, groups: int = 1) -> Load:
    return ((groups, tokens),)


def routed(tokens: int, top_k: int, experts: int, all_experts: int) -> Load:
    """With even odds for all experts, of which `experts` are here. Five counts stand for their distribution."""
    share = min(1.0, top_k / all_experts)
    used = 1 - (1 - share) ** tokens
    mean = tokens * share / used
    spread = math.sqrt(max(0.0, mean - 1) * (1 - share))
    return tuple((experts * used / 5, max(1, round(mean + spread * z))) for z in (-1.3, -0.5, 0, 0.5, 1.3))


def cycles(layout: Layout, tile: TensorCoreTile, role: Role, card: Card, load: Load) -> float:
    items = sum(matrices * ceil_div(tokens, tile.tokens) for matrices, tokens in load)
    share = items * ceil_div(layout.rows, tile.rows) / card.sms
    blocks = math.ceil(share - 1e-6)
    if isinstance(tile, MarlinTile):
        # The routing changes the count from call to call, and blocks that start early crowd on the first free SMs.
        busiest = max(1, share + _CROWDING * math.sqrt(min(share, 4))) if role.indexed else blocks
        return _marlin_cycles(layout, tile, role, card, busiest) + _rounding_cycles(layout, role, card, load)
    total = 0.0
    for matrices, tokens in load:
        full, rest = divmod(tokens, tile.tokens)
        total += matrices * full * _wgmma_job_cycles(layout, tile, role, tile.tokens)
        total += matrices * (rest > 0) * _wgmma_job_cycles(layout, tile, role, rest)
    return _WGMMA_START + blocks * total / items + _rounding_cycles(layout, role, card, load)


def cuda_cores_win(layout: Layout, card: Card, tokens: int) -> bool:
    return tokens == 1


def _rounding_cycles(layout: Layout, role: Role, card: Card, load: Load) -> float:
    if role.activations == "16bit" or (role.fp8 and role.schedule != "Dense"):
        return 0.0
    if max(tokens for _, tokens in load) <= 16:  # reading the weights is the limit, and rounding can only add to it
        return math.inf
    return _ROUND_START + _ROUND * sum(matrices * tokens for matrices, tokens in load) * layout.depth / card.sms


def _decoding(form: Format, role: Role) -> float:
    """Instructions, relative to those for 4-bit integers as 16-bit floats."""
    if role.activations != "16bit":
        return (0.95 if form.weight_type.bits == 4 else 0.15) if role.fp8 else 0.3 + 0.3 * form.has_zeros
    return 1.0 + 0.15 * (form.weight_type.bits == 8) + 0.1 * (form.groups_per_record - 1)


def _multiplying(form: Format, tile: MarlinTile, role: Role, card: Card) -> float:
    slower = _SLOWER_MMA.get(card.arch, 1.0)
    if role.fp8:
        return _MMA * (slower / 2 + _PROMOTION * form.groups_per_record * (1 + form.scales_sums))
    if role.activations == "int8":  # twice the rate of FP16 sums, which only slower cards have above that of FP32 ones
        return _MMA * (max(1, slower / 2) / 2 + _PROMOTION * form.groups_per_record * (form.record_bytes > 0))
    return _MMA * (slower / 2 + _PROMOTION if tile.short_sums else slower)


def _marlin_cycles(layout: Layout, tile: MarlinTile, role: Role, card: Card, blocks: float) -> float:
    form = layout.format
    multiplying = _multiplying(form, tile, role, card)
    chunk = tile.warp_row_tiles * (_DECODE * _decoding(form, role) + multiplying * tile.warp_token_tiles)
    stages = ceil_div(layout.chunks, tile.stage_chunks)
    warp = _MARLIN_BLOCK + stages * (_MARLIN_STAGE + tile.warp_chunks * chunk)
    rounds = blocks / tile.resident_blocks(form, role.indexed, role.activations, card)
    rounds = max(1, rounds) if role.indexed else math.ceil(rounds)
    return blocks * tile.threads / 128 * warp + rounds * (_MARLIN_LATENCY + _MARLIN_STALLS * warp)


def _wgmma_work(form: Format, role: Role) -> float:
    """Multiplying and promoting, relative to 16-bit products that need no promotion."""
    if role.activations == "int8":
        return 0.5 + _WGMMA_PROMOTION * (128 / form.group if form.record_bytes else 0)
    if role.activations == "fp8_rows":
        return 0.6
    return 0.8 if role.fp8 else 1.3 if form.scales_sums else 1.0


def _wgmma_job_cycles(layout: Layout, tile: WgmmaTile, role: Role, tokens: int) -> float:
    width, panels = round_up(tokens, tile.tokens // tile.widths), tile.rows // PANEL_ROWS
    decoding = 2 * _WGMMA_DECODE * _decoding(layout.format, role)
    multiplying = _WGMMA_TOKEN * width * _wgmma_work(layout.format, role)
    consuming = panels * (decoding * (1 + _WGMMA_STALLS / (tile.warpgroups * tile.warp_row_tiles)) + multiplying)
    producing = _FILL / tile.teams + _FILL_TOKEN * tile.tokens
    return _WGMMA_JOB + ceil_div(layout.chunks, 2) * max(consuming, producing) + _WGMMA_OUTPUT * panels * width
