"""An estimate of how long a GEMM takes with a given tile. It only has to rank tiles.

It counts the cycles of the busiest SM, which has to issue its instructions and to get its operands, and those that the
whole card needs to read the weights. These overlap, though not fully. The constants are fitted to timings on an H200.
"""

import math
from dataclasses import replace

from moe_quant_plugin.formats.layout import PANEL_ROWS, TILE_ROWS, Format, Layout, ScaleType, ceil_div, round_up
from moe_quant_plugin.kernels.specs import Role
from moe_quant_plugin.kernels.tiles import DirectTile, MarlinTile, TensorCoreTile, WgmmaTile
from moe_quant_plugin.runtime.kernel import Card

Load = tuple[tuple[float, int], ...]  # how many matrices are expected to get how many tokens

# Cycles of one of an SM's four schedulers.
_DECODE = 35.9  # 16 rows by 64 columns of 4-bit integers
_MMA = 18.5  # those by 8 tokens
_PROMOTION = 0.5  # adding a run's sums to the totals, relative to that
_MARLIN_STAGE = 71.6  # a warp's copies and barrier
_MARLIN_BLOCK = 132.0  # a warp's start and finish
_MARLIN_LATENCY = 3640.0  # of a block's first loads and last stores
_MARLIN_STALLS = 1.48  # what a lone warp waits for each cycle that it works
_CROWDING = 0.557  # blocks
_EXPERT_REGISTERS = 5 / 6  # the share of their allowance that the experts' kernels really take
_TAIL = 5.89  # see _idle_tail
_WGMMA_DECODE = 77.5
_WGMMA_TOKEN = 3.13  # 64 rows by 128 columns by one token
_WGMMA_STALLS = 0.409
_WGMMA_OUTPUT = 11.3  # 64 rows of one token
_WGMMA_JOB = 2950.0
_WGMMA_START = 3730.0
_FILL = 136.0  # a team of producers starting a stage
_FILL_TOKEN = 1.04  # if its row comes in pieces
_PIECES = 1.06  # what those do to the products' time
_ROUND_START = 2090.0  # of a launch that rounds activations
_ROUND = 0.253  # a value
_SUM_START = 2280.0  # of a launch that adds the terms of a split
SORT_CYCLES = 4160.0  # of the two more launches that a sorted call takes
SORT_AND_ROUND_CYCLES = 17700.0  # what rounding the activations to FP8 adds to those

# Decoding, relative to that of 4-bit integers as 16-bit floats.
_DECODE_BY_FMA = 0.818
_DECODE_SPREAD = 0.814
_DECODE_8_BITS = 1.72
_DECODE_GROUP = 0.0537  # each further group of a chunk
_DECODE_FP4_AS_FP8 = 0.5
_DECODE_FP8_AS_FP8 = 0.089

# wgmma's products with their promotion, relative to 16-bit ones that need none.
_PROMOTED_16_BITS = 1.3
_PROMOTED_INTEGERS = 0.45  # for each run of 128 columns, beside 0.5 for the products
_PROMOTED_FP8 = 0.634
_TOKEN_SCALES = 0.193  # what those add to it
_DIRECT = 0.486

# Memory.
_CARD_BYTES = 24.4  # a cycle, for each SM, when all read
_SM_BYTES = 72.5  # a cycle, for one SM
_MEMORY_LATENCY = 1180.0
_TERM = 0.12  # a byte of the top-k sum's terms, written and read again
_OVERLAP = 2.9  # the limits combine as a norm of this order

# Deviations from the mean, and their shares. The last few matter, since they may overflow a tile.
_NORMAL = {-1.3: 0.2, -0.5: 0.2, 0.0: 0.2, 0.5: 0.2, 1.1: 0.15, 2.0: 0.05}

# By NVIDIA's rates, not by measurement: MMAs with FP32 sums take this many times as long as on Hopper.
_SLOWER_MMA = {75: 4.0, 80: 1.3, 86: 4.0, 87: 1.3, 88: 4.0, 89: 4.0, 120: 4.0, 121: 4.0}


def dense(tokens: int, groups: int = 1) -> Load:
    return ((groups, tokens),)


def routed(tokens: int, top_k: int, experts: int, all_experts: int) -> Load:
    """With even odds for all experts, of which `experts` are here. Six counts stand for their distribution."""
    share = min(1.0, top_k / all_experts)
    used = 1 - (1 - share) ** tokens
    mean = tokens * share / used
    spread = math.sqrt(max(0.0, mean - 1) * (1 - share))
    return tuple((experts * used * part, max(1, round(mean + spread * z))) for z, part in _NORMAL.items())


def cycles(layout: Layout, tile: TensorCoreTile, role: Role, card: Card, load: Load) -> float:
    items = sum(matrices * ceil_div(tokens, tile.tokens) for matrices, tokens in load)
    share = items * ceil_div(layout.rows, tile.rows) / card.sms
    blocks: float = math.ceil(share - 1e-6)
    tokens = sum(matrices * tokens for matrices, tokens in load) / items
    weight_bytes = (layout.code_bytes + layout.scale_bytes) / (layout.panels * PANEL_ROWS)  # of a row
    block_bytes = tile.rows * weight_bytes + tokens * layout.depth * (2 if role.activations == "16bit" else 1)
    if isinstance(tile, MarlinTile):
        if role.indexed:  # The routing changes the count from call to call, and blocks do not spread evenly.
            blocks = max(1, share + _CROWDING * math.sqrt(min(share, 4)))
        thrift = _EXPERT_REGISTERS if role.indexed else 1
        resident = tile.resident_blocks(layout.format, role.indexed, role.activations, card, thrift)
        warp = _marlin_warp_cycles(layout, tile, role, card)
        rounds = max(1, blocks / resident) if role.indexed else math.ceil(blocks / resident)
        fixed = _MARLIN_LATENCY + role.indexed * _idle_tail(share / resident) * warp
        issuing = (rounds - 1) * _MARLIN_LATENCY + (blocks * tile.threads / 128 + rounds * _MARLIN_STALLS) * warp
        stage_bytes = block_bytes * min(1, tile.stage_chunks / layout.chunks)
        rate = min(_SM_BYTES, min(blocks, resident) * max(1, tile.stages - 1) * stage_bytes / _MEMORY_LATENCY)
    else:
        fixed, issuing, rate = _WGMMA_START, blocks * _wgmma_cycles(layout, tile, role, load) / items, _SM_BYTES
    reading = sum(matrices for matrices, _ in load) * layout.rows * weight_bytes / (card.sms * _CARD_BYTES)
    overlapped = sum(limit**_OVERLAP for limit in (issuing, blocks * block_bytes / rate, reading)) ** (1 / _OVERLAP)
    terms = _TERM * role.term_bytes * items * tokens * layout.rows / card.sms
    return float(fixed + overlapped + terms + _rounding_cycles(layout, role, card, load))


def split_cycles(layout: Layout, tile: TensorCoreTile, role: Role, card: Card, tokens: int, part_chunks: int) -> float:
    """Each part of the columns counts as a matrix of its own."""
    parts = ceil_div(layout.chunks, part_chunks)
    part = replace(layout, chunks=part_chunks, records=ceil_div(layout.records, parts))
    return _SUM_START + cycles(part, tile, role, card, dense(tokens, parts))


def converts_fp8(arch: int) -> bool:
    return arch >= 89


def cuda_cores_win(layout: Layout, card: Card, tokens: int) -> bool:
    """They start sooner than the tensor cores, but issue several times the instructions. So they win while no SM has
    more than one tile, with two FMAs a weight at most, on cards that convert FP8 in one instruction."""
    fits = ceil_div(layout.rows, TILE_ROWS) <= card.sms
    return converts_fp8(card.arch) and fits and tokens + layout.format.scales_sums <= 2


def _rounding_cycles(layout: Layout, role: Role, card: Card, load: Load) -> float:
    if role.activations == "16bit" or (role.fp8 and role.schedule != "Dense"):
        return 0.0
    # With so few tokens, reading the weights is the limit. Only FP8 weights then gain, by needing no decoding.
    if max(tokens for _, tokens in load) <= (8 if role.fp8 else 16):
        return math.inf
    return _ROUND_START + _ROUND * sum(matrices * tokens for matrices, tokens in load) * layout.depth / card.sms


def _decoding(form: Format, role: Role) -> float:
    if role.fp8:
        return _DECODE_FP4_AS_FP8 if form.weight_type.bits == 4 else _DECODE_FP8_AS_FP8
    if role.activations == "int8":
        return 0.3 + 0.3 * form.has_zeros
    codes = _DECODE_8_BITS if form.weight_type.bits == 8 else _DECODE_SPREAD if form.order == "spread" else 1.0
    by_fma = form.scale_type is ScaleType.MODEST and not form.has_zeros
    return (_DECODE_BY_FMA if by_fma else codes) + _DECODE_GROUP * (form.groups_per_record - 1)


def _multiplying(form: Format, tile: MarlinTile, role: Role, card: Card) -> float:
    slower = _SLOWER_MMA.get(card.arch, 1.0)
    if role.fp8:
        return _MMA * (slower / 2 + _PROMOTION * form.groups_per_record * (1 + form.scales_sums))
    if role.activations == "int8":  # twice the rate of FP16 sums, which only slower cards have above that of FP32 ones
        return _MMA * (max(1, slower / 2) / 2 + _PROMOTION * form.groups_per_record * (form.record_bytes > 0))
    return _MMA * (slower / 2 + _PROMOTION if tile.short_sums else slower)


def _marlin_warp_cycles(layout: Layout, tile: MarlinTile, role: Role, card: Card) -> float:
    multiplying = _multiplying(layout.format, tile, role, card)
    chunk = tile.warp_row_tiles * (_DECODE * _decoding(layout.format, role) + multiplying * tile.warp_token_tiles)
    return _MARLIN_BLOCK + ceil_div(layout.chunks, tile.stage_chunks) * (_MARLIN_STAGE + tile.warp_chunks * chunk)


def _idle_tail(rounds: float) -> float:
    """What a last round of few blocks wastes, in a warp's cycles. After many rounds, blocks no longer end together."""
    return _TAIL * (math.ceil(rounds) - rounds) / (2 + rounds) if rounds > 1 else 0.0


def _wgmma_work(form: Format, role: Role) -> float:
    if role.activations == "int8":
        return 0.5 + _PROMOTED_INTEGERS * (128 / form.group if form.record_bytes else 0)
    if role.fp8:
        return _PROMOTED_FP8 + _TOKEN_SCALES * (role.activations == "fp8") * (1 + form.scales_sums)
    return _PROMOTED_16_BITS if form.scales_sums else 1.0


def _wgmma_cycles(layout: Layout, tile: WgmmaTile, role: Role, load: Load) -> float:
    """For one block of rows of every matrix."""
    form, panels = layout.format, tile.rows // PANEL_ROWS
    stalls = 1 + _WGMMA_STALLS / (tile.warpgroups * tile.warp_row_tiles)
    decoding, work, step = (
        2 * _WGMMA_DECODE * _decoding(form, role) * stalls,
        _wgmma_work(form, role),
        tile.tokens // tile.widths,
    )
    if isinstance(tile, DirectTile):
        decoding, work, step = 0, _DIRECT, tile.tokens // tile.warp_row_tiles
    producing = _FILL / tile.teams
    if role.indexed:
        producing, work = producing + _FILL_TOKEN * tile.tokens, work * _PIECES

    def job(tokens: int) -> float:
        width = round_up(tokens, step)
        stage = max(panels * (decoding + _WGMMA_TOKEN * width * work), producing)
        return _WGMMA_JOB + ceil_div(layout.chunks, 2) * stage + _WGMMA_OUTPUT * panels * width

    runs = ((matrices, *divmod(tokens, tile.tokens)) for matrices, tokens in load)
    return sum(matrices * (full * job(tile.tokens) + (rest > 0) * job(rest)) for matrices, full, rest in runs)
