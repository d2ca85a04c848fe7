"""The kernels in csrc/kernels/, as the host sees them: names, block sizes, shared memory and parameters."""

import enum
import functools
import struct
from dataclasses import astuple, dataclass

import torch

from moe_quant_plugin.layouts.layout import CHUNK_COLUMNS, TILE_ROWS, Format, round_up
from moe_quant_plugin.quantized import WeightType
from moe_quant_plugin.runtime.kernel import Card, Kernel

MAX_UNSORTED_SLOTS = 512  # as in csrc/schedule/indexed.cuh
RESERVED_SHARED_BYTES = 1024  # what the driver adds to each block
_REGISTERS_PER_SM = 65536
_MAX_THREADS_PER_SM = 1536  # the least of any supported card

_TYPES = {torch.float16: "F16", torch.bfloat16: "BF16"}
_CODES = {
    WeightType.INT4: "Int4",
    WeightType.INT8: "Int8",
    WeightType.FP8: "E4m3",
    WeightType.NVFP4: "E2m1",
    WeightType.MXFP4: "E2m1",
}


def _params(*members: str) -> struct.Struct:
    """A C struct that holds a pointer, from the format of each member. "0P" aligns as a nested struct does."""
    return struct.Struct("".join(members) + "0P")


_GEMM = "PPPPiiii" + "PqiiI0P" + "Ii"  # Weights, Input, row_blocks, prefetch_chunks
_ROUTING = "PPiIII"
_TERMS = "PPiI"
_INDEXED = _ROUTING + "PP"
LINEAR_PARAMS = _params(_GEMM, "i", "P")
FIRST_PARAMS = _params(_GEMM, _INDEXED, "PPifffPPII")
SECOND_PARAMS = _params(_GEMM, _INDEXED, _TERMS, "PP")
SORT_PARAMS = _params(_ROUTING, "PPI")
SUM_PARAMS = _params(_ROUTING, _TERMS, "i")
GATHER_PARAMS = _params(_ROUTING, "PPPqiI")
REPACK_PARAMS = _params("PPiIi")


class Role(enum.Enum):
    """What a GEMM is for: its schedule, its epilogue and its parameters."""

    LINEAR = ("Dense", "Store", LINEAR_PARAMS)
    GATED = ("Indexed", "Activate<true>", FIRST_PARAMS)
    UNGATED = ("Indexed", "Activate<false>", FIRST_PARAMS)
    DOWN = ("Indexed", "Combine", SECOND_PARAMS)


@dataclass(frozen=True)
class Tile:
    """A block's share of a GEMM; see MarlinTile in csrc/mainloop/marlin.cuh."""

    row_warps: int
    token_warps: int
    depth_warps: int
    warp_row_tiles: int
    warp_token_tiles: int
    warp_chunks: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.tokens}_" + "_".join(map(str, astuple(self)))

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.token_warps * self.depth_warps

    @property
    def rows(self) -> int:
        return TILE_ROWS * self.row_warps * self.warp_row_tiles

    @property
    def tokens(self) -> int:
        return 8 * self.token_warps * self.warp_token_tiles

    @property
    def stage_chunks(self) -> int:
        return self.depth_warps * self.warp_chunks

    def registers(self, form: Format) -> int:
        """How many registers a thread is allowed: its sums, its decoded weights, and addresses."""
        fragment = 8 + form.weight_type.bits + 2 * form.groups_per_record
        return round_up(56 + self.warp_row_tiles * (5 * self.warp_token_tiles + fragment), 8)

    def shared_bytes(self, form: Format, role: Role) -> int:
        chunk = 2 * CHUNK_COLUMNS * self.tokens + self.rows // TILE_ROWS * (form.tile_bytes + form.record_bytes)
        ring = self.stages * round_up(self.stage_chunks * chunk, 128)
        sums = 4 * self.depth_warps * self.tokens * (self.rows + 4)
        schedule = 0 if role is Role.LINEAR else 4 * MAX_UNSORTED_SLOTS + MAX_UNSORTED_SLOTS // 4
        return max(ring, sums) + 8 * (self.rows + self.tokens) + schedule


@functools.cache
def marlin_gemm(form: Format, tile: Tile, role: Role, card: Card) -> Kernel:
    schedule, epilogue, params = role.value
    codes, zeros = _CODES[form.weight_type], str(form.has_zeros).lower()
    decode = f"Format<{_TYPES[form.dtype]}, {codes}, {form.scale_type.value}, {form.group}, {zeros}>"
    shared_bytes = tile.shared_bytes(form, role)
    resident = min(
        card.shared_per_sm // (shared_bytes + RESERVED_SHARED_BYTES),
        _REGISTERS_PER_SM // (tile.threads * tile.registers(form)),
        _MAX_THREADS_PER_SM // tile.threads,
    )
    return Kernel(
        name="_".join(["marlin", role.name.lower(), *form.words, str(tile)]),
        header="kernels/marlin_gemm.cuh",
        body=f"MarlinGemm<{decode}, MarlinTile<{', '.join(map(str, astuple(tile)))}>, {schedule}, {epilogue}>",
        threads=tile.threads,
        params_bytes=params.size,
        shared_bytes=shared_bytes,
        min_blocks=max(1, resident),
    )


SORT = Kernel("sort_slots", "kernels/sort.cuh", "SortSlots", 1024, SORT_PARAMS.size, shared_bytes=8)
GATHER = Kernel("gather_columns", "kernels/gather.cuh", "GatherColumns", 256, GATHER_PARAMS.size)
SUM = {
    dtype: Kernel(f"sum_terms_{name.lower()}", "kernels/sum.cuh", f"SumTerms<{name}>", 128, SUM_PARAMS.size, 64)
    for dtype, name in _TYPES.items()
}
REPACK = {
    bits: Kernel(f"repack_{bits}bit", "kernels/repack.cuh", f"Repack<{bits}>", 32 * bits, REPACK_PARAMS.size)
    for bits in (4, 8)
}
