"""The kernels for a linear layer that is not quantized: their tiles, and the calls in which they beat cuBLAS.

cuBLAS takes about 5 us on an H200 however small a call is, and more where it splits K. These take about 2.
"""

import functools
import math
from dataclasses import dataclass

import torch

from moe_quant_plugin.formats.layout import ceil_div
from moe_quant_plugin.kernels import params
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.specs import CPP_TYPES
from moe_quant_plugin.kernels.structs import layout_of

VECTOR_BYTES = 16  # a thread's load; rows must be aligned to it

_MAX_CUDA_CORE_BYTES = 64 << 10  # for the busiest SM, which reads them from L2 in under a microsecond
_MAX_FP32_BYTES = 256 << 10  # the same where cuBLAS has no tensor cores either, and takes 8 us or more
_MAX_TOKENS, _MAX_WEIGHT_BYTES = 256, 128 << 20  # beyond these, cuBLAS's start no longer counts
_SPARE_BYTES = 20 << 20  # what L2 delivers in the time that cuBLAS takes longer to start
_MIN_K = 1024  # with less, a block's warps have too little to share
_SMS_THAT_FILL_L2 = 50


@dataclass(frozen=True, kw_only=True)
class PlainTile:
    """With `stages` it runs on mma.sync, and without on the CUDA cores. Either way its warps share K."""

    block_m: int
    block_n: int
    warps: int = 8
    stages: int = 0

    def grid(self, m: int, n: int) -> tuple[int, int, int]:
        return ceil_div(n, self.block_n), ceil_div(m, self.block_m), 1

    def blocks(self, m: int, n: int) -> int:
        return math.prod(self.grid(m, n))

    def rows_per_sm(self, m: int, n: int, card: Card) -> int:
        """The rows of weights and of tokens that the busiest SM loads."""
        return ceil_div(self.blocks(m, n), card.sms) * (min(m, self.block_m) + min(n, self.block_n))


CUDA_CORE_TILES = (PlainTile(block_m=2, block_n=1), PlainTile(block_m=4, block_n=2), PlainTile(block_m=8, block_n=4))
# A block that has an SM to itself needs deep pipelines. The last tile is for several blocks on an SM.
MMA_TILES = (
    PlainTile(block_m=8, block_n=16, warps=8, stages=3),
    PlainTile(block_m=16, block_n=16, warps=8, stages=3),
    PlainTile(block_m=32, block_n=32, warps=4, stages=3),
    PlainTile(block_m=8, block_n=16, warps=4, stages=2),
)


@functools.cache
def kernel(tile: PlainTile, dtype: torch.dtype) -> Kernel:
    shape, dtype_name = f"m{tile.block_m}n{tile.block_n}", str(dtype).removeprefix("torch.")
    arguments = f"{CPP_TYPES[dtype]}, {tile.block_m}, {tile.block_n}"
    make = functools.partial(Kernel, threads=32 * tile.warps, params=layout_of(params.PlainGemmParams))
    if tile.stages:
        return make(
            name=f"plain_mma_{shape}_w{tile.warps}_s{tile.stages}_{dtype_name}",
            header="kernels/plain_mma_gemm.cuh",
            body=f"PlainMmaGemm<{arguments}, {tile.warps}, {tile.stages}>",
            shared_bytes=tile.warps * tile.stages * (tile.block_m + tile.block_n) * 256,
        )
    return make(
        name=f"plain_cuda_cores_{shape}_{dtype_name}",
        header="kernels/plain_cuda_core_gemm.cuh",
        body=f"PlainCudaCoreGemm<{arguments}>",
        shared_bytes=tile.warps * tile.block_m * tile.block_n * torch.float32.itemsize,
        min_blocks=2,  # leaves registers for the blocks that PDL starts beside it
    )


def has_mma_tiles(dtype: torch.dtype, card: Card) -> bool:
    """Only Hopper does, since they have been timed against no other card's cuBLAS."""
    return card.architecture.has_wgmma and dtype in card.architecture.dtypes


def kernels(card: Card, *dtypes: torch.dtype) -> list[Kernel]:
    return [
        kernel(tile, dtype) for dtype in dtypes for tile in CUDA_CORE_TILES + MMA_TILES * has_mma_tiles(dtype, card)
    ]


@functools.lru_cache(maxsize=4096)
def tile_for(m: int, n: int, k: int, dtype: torch.dtype, card: Card) -> PlainTile | None:
    """The tile for `m` tokens, or None if the call is cuBLAS's."""
    row_bytes = k * dtype.itemsize
    if not (m and n and k):
        return None
    tile = min(CUDA_CORE_TILES, key=lambda tile: tile.rows_per_sm(m, n, card))
    has_mma = has_mma_tiles(dtype, card)
    limit = _MAX_FP32_BYTES if dtype is torch.float32 else _MAX_CUDA_CORE_BYTES
    is_small = tile.rows_per_sm(m, n, card) * row_bytes <= limit
    if is_small and tile.blocks(m, n) <= card.sms * (1 if has_mma else 2):
        return tile
    if not has_mma or m > _MAX_TOKENS or n * row_bytes > _MAX_WEIGHT_BYTES:
        return None
    *alone, shared = MMA_TILES
    if m <= shared.block_m and shared.blocks(m, n) > card.sms:
        return shared

    # Small tiles load each operand several times. That must cost less than cuBLAS's slower start.
    for tile in alone if k >= _MIN_K else ():
        if (blocks := tile.blocks(m, n)) <= card.sms:
            loaded = max(blocks, _SMS_THAT_FILL_L2) * tile.rows_per_sm(m, n, card) * row_bytes
            return tile if loaded <= 1.25 * n * row_bytes + _SPARE_BYTES else None
    return None
