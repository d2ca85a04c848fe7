"""The kernel for a plain router's logits: its tiles, and the calls for which it should beat cuBLAS."""

import functools
from dataclasses import dataclass

import torch

from moe_quant_plugin.formats.layout import ceil_div
from moe_quant_plugin.kernels import params
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.specs import CPP_TYPES
from moe_quant_plugin.kernels.structs import layout_of

VECTOR_BYTES = 16  # a thread's load; rows must be aligned to it
_WARPS = 8
# An SM reads L2 at about 64 bytes a cycle, so this is under a microsecond. cuBLAS takes 5 us on an H200 for one token
# and half a megabyte. The bound is an estimate, and has not been fitted.
_MAX_BYTES_PER_SM = 64 * 1024


@dataclass(frozen=True, kw_only=True)
class RouterTile:
    block_m: int
    block_n: int

    def grid(self, m: int, n: int) -> tuple[int, int, int]:
        return ceil_div(n, self.block_n), ceil_div(m, self.block_m), 1

    def rows_per_sm(self, m: int, n: int, card: Card) -> int:
        """The rows of weights and of tokens that the busiest SM loads."""
        n_blocks, m_blocks, _ = self.grid(m, n)
        return ceil_div(n_blocks * m_blocks, card.sms) * (min(m, self.block_m) + min(n, self.block_n))


TILES = (RouterTile(block_m=2, block_n=1), RouterTile(block_m=4, block_n=2), RouterTile(block_m=8, block_n=4))


@functools.cache
def kernel(tile: RouterTile, dtype: torch.dtype) -> Kernel:
    return Kernel(
        name=f"router_gemm_m{tile.block_m}n{tile.block_n}_{str(dtype).removeprefix('torch.')}",
        header="kernels/router_gemm.cuh",
        body=f"RouterGemm<{CPP_TYPES[dtype]}, {tile.block_m}, {tile.block_n}>",
        threads=32 * _WARPS,
        params=layout_of(params.RouterGemmParams),
        shared_bytes=_WARPS * tile.block_m * tile.block_n * torch.float32.itemsize,
        min_blocks=2,  # leaves registers for the blocks that PDL starts beside it
    )


def kernels(*dtypes: torch.dtype) -> list[Kernel]:
    return [kernel(tile, dtype) for dtype in dtypes for tile in TILES]


@functools.lru_cache(maxsize=1024)
def tile_for(m: int, n: int, row_bytes: int, card: Card) -> RouterTile | None:
    """The tile that loads the least on the busiest SM, or None if the call is cuBLAS's."""
    tile = min(TILES, key=lambda tile: tile.rows_per_sm(m, n, card))
    return tile if 0 < tile.rows_per_sm(m, n, card) * row_bytes <= _MAX_BYTES_PER_SM else None
