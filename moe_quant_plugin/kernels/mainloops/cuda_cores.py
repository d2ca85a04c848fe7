"""The CUDA-core main loop (csrc/mainloop/cuda_cores.cuh), for FP8 weights and up to four tokens.

It has no cost in cycles. A rule says when it beats the tensor cores.
"""

import functools
from dataclasses import dataclass, field

import torch

from moe_quant_plugin.formats.layout import CHUNK_COLUMNS, TILE_ROWS, Format, Layout, ceil_div
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels import dequant
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.mainloops.tile import Tile
from moe_quant_plugin.kernels.params import PlainFp8Params
from moe_quant_plugin.kernels.specs import CPP_TYPES, GemmSpec
from moe_quant_plugin.kernels.structs import StructLayout, layout_of

MAX_TOKENS = 4


@dataclass(frozen=True, kw_only=True)
class CudaCoreTile(Tile):
    """A call has exactly `block_m` tokens. The block's `warps` share K."""

    warps: int
    block_n: int = field(default=TILE_ROWS, init=False)

    def __str__(self) -> str:
        return f"cuda_cores_m{self.block_m}n{self.block_n}_w{self.warps}"

    def kernel(self, form: Format, spec: GemmSpec, card: Card) -> Kernel:
        source = f"PackedSource<{dequant.format_type(form, spec)}, {self.block_m}>"
        return _kernel(self, self.kernel_name(form, spec), source, spec.params())


TILES = {(m, warps): CudaCoreTile(block_m=m, warps=warps) for m in range(1, MAX_TOKENS + 1) for warps in (8, 16)}


def _kernel(tile: CudaCoreTile, name: str, source: str, params: StructLayout) -> Kernel:
    return Kernel(
        name=name,
        header="kernels/cuda_core_gemm.cuh",
        body=f"CudaCoreGemm<{source}, {tile.block_m}, {tile.warps}>",
        threads=32 * tile.warps,
        params=params,
        shared_bytes=4 * tile.warps * tile.block_m * (CHUNK_COLUMNS + tile.block_n),  # CudaCoreMainloop::Smem
    )


@functools.cache
def plain_kernel(tile: CudaCoreTile, dtype: torch.dtype) -> Kernel:
    """The kernel of `ops.fp8_gemm`, whose operands are not packed. `dtype` is that of the result."""
    out = CPP_TYPES[dtype]
    return _kernel(
        tile, f"{tile}_plain_{out.lower()}", f"PlainSource<{out}, {tile.block_m}>", layout_of(PlainFp8Params)
    )


def _has_an_sm_per_block(n: int, card: Card) -> bool:
    return ceil_div(n, TILE_ROWS) <= card.sms


def tile_for(m: int, n: int, card: Card) -> CudaCoreTile:
    """A block that has an SM to itself needs more warps to keep enough loads in flight."""
    return TILES[m, 16 if _has_an_sm_per_block(n, card) else 8]


def _beats_tensor_cores(layout: Layout, card: Card, m: int) -> bool:
    """This loop starts sooner, but issues several times the instructions.

    So it wins while no SM has two blocks and a weight needs only one FMA, if one instruction converts FP8.
    """
    fmas = m + layout.format.has_fp32_scales
    return card.architecture.has_fp8 and _has_an_sm_per_block(layout.rows, card) and fmas == 1


def chosen_tile(matrix: MatrixSpec, card: Card, m: int) -> CudaCoreTile | None:
    """The tile for a linear call of `m` tokens, or None if the tensor cores are to serve it."""
    policy = matrix.policy
    if matrix.format.weight_type is not WeightType.FP8 or m > MAX_TOKENS or policy.batch_invariant:
        return None
    by_rule = policy.cuda_core_gemm == "auto" and _beats_tensor_cores(matrix, card, m)
    return tile_for(m, matrix.rows, card) if by_rule or policy.cuda_core_gemm == "on" else None
