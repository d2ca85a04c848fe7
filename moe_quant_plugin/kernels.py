"""The kernels in csrc/kernels/, as the host sees them: names, block sizes, shared memory and parameters."""

import functools
import struct
from dataclasses import astuple
from typing import NamedTuple

import torch

from moe_quant_plugin.layouts.layout import Format
from moe_quant_plugin.limits import MAX_EXPERTS
from moe_quant_plugin.quantized import WeightType
from moe_quant_plugin.runtime.kernel import Card, Kernel
from moe_quant_plugin.tiles import MarlinTile, Tile, WgmmaTile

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


_INPUT = "PIiiI" + "PIIII"
_GEMM = "PPPPiiii" + _INPUT + "Ii"  # Weights, Input, row_blocks, prefetch_chunks
_ROUTING = "PPiIII"
_TERMS = "PPiI"
_INDEXED = _ROUTING + "PPP"
SORT_PARAMS = _params(_INDEXED, "Ii")
SORT_AND_ROUND_PARAMS = _params(_INDEXED, "Ii", _INPUT, "PPII")
SUM_PARAMS = _params(_ROUTING, _TERMS, "i")
GATHER_PARAMS = _params(_ROUTING, "PPPqiI")
ROUND_TO_INT8_PARAMS = _params(_INPUT, "PPI")
REPACK_PARAMS = _params("PPiIi")
_FIRST_PARAMS = _params(_GEMM, _INDEXED, "PPPfffPPII")


class Role(NamedTuple):
    """What a GEMM is for."""

    name: str
    schedule: str
    epilogue: str
    params: struct.Struct
    activations: str = "16bit"  # or "fp8" or "int8"

    @property
    def fp8(self) -> bool:
        return self.activations == "fp8"

    @property
    def indexed(self) -> bool:
        return self.schedule == "Indexed"


LINEAR = Role("linear", "Dense", "Store", _params(_GEMM, "i", "P"))
LINEAR_INT8 = LINEAR._replace(activations="int8")
CONTIGUOUS = Role("contiguous", "Contiguous", "Store", _params(_GEMM, "PIi", "P"), "fp8")
MASKED = Role("masked", "Masked", "Store", CONTIGUOUS.params, "fp8")
_DOWN = Role("down", "Indexed", "Combine", _params(_GEMM, _INDEXED, _TERMS, "PP"))


def moe_roles(function: str, gated: bool, activations: str = "16bit") -> tuple[Role, Role]:
    """The roles of an expert's two GEMMs."""
    epilogue = f"{'ActivateToFp8' if activations == 'fp8' else 'Activate'}<Function::{function}, {str(gated).lower()}>"
    first = Role("gated_" * gated + function, "Indexed", epilogue, _FIRST_PARAMS, activations)
    return first, _DOWN._replace(activations=activations)


@functools.cache
def gemm(form: Format, tile: Tile, role: Role, card: Card) -> Kernel:
    name = "_".join([str(tile), role.name, *form.words, *[role.activations] * (role.activations != "16bit")])
    dtype, scales = _TYPES[form.dtype], f"{form.scale_type.value}, {form.group}"
    if role.fp8:
        decode = f"Fp4AsFp8<{dtype}, {scales}, {str(not role.indexed).lower()}>"
    elif role.activations == "int8":
        decode = f"Int4AsInt8<{dtype}, {scales}, {str(form.has_zeros).lower()}>"
    else:
        decode = f"Format<{dtype}, {_CODES[form.weight_type]}, {scales}, {str(form.has_zeros).lower()}>"
    match tile:
        case MarlinTile():
            loop, sizes = "Marlin", tuple(map(int, astuple(tile)))
            use = form, role.indexed, role.activations == "int8"
            shared_bytes, blocks = tile.shared_bytes(*use), tile.resident_blocks(*use, card)
        case WgmmaTile():
            stages = tile.stages(form, role.activations, card)
            loop, sizes = "Wgmma", (*astuple(tile), stages)
            shared_bytes, blocks = tile.shared_bytes(form, role.activations, stages), 1
    body = f"{loop}Gemm<{decode}, {loop}Tile<{', '.join(map(str, sizes))}>, {role.schedule}, {role.epilogue}>"
    return Kernel(name, f"kernels/{loop.lower()}_gemm.cuh", body, tile.threads, role.params.size, shared_bytes, blocks)


SORT = Kernel("sort_slots", "kernels/sort.cuh", "SortSlots", 1024, SORT_PARAMS.size, 4 * MAX_EXPERTS + 12)
SORT_AND_ROUND = {
    dtype: Kernel(
        f"sort_and_round_{name.lower()}",
        "kernels/sort_and_round.cuh",
        f"SortAndRound<{name}>",
        SORT.threads,
        SORT_AND_ROUND_PARAMS.size,
        SORT.shared_bytes,
    )
    for dtype, name in _TYPES.items()
}
ROUND_TO_INT8 = {
    dtype: Kernel(
        f"round_to_int8_{name.lower()}",
        "kernels/round_to_int8.cuh",
        f"RoundToInt8<{name}>",
        128,
        ROUND_TO_INT8_PARAMS.size,
        16,
    )
    for dtype, name in _TYPES.items()
}
GATHER = Kernel("gather_columns", "kernels/gather.cuh", "GatherColumns", 256, GATHER_PARAMS.size)
SUM = {
    dtype: Kernel(f"sum_terms_{name.lower()}", "kernels/sum.cuh", f"SumTerms<{name}>", 128, SUM_PARAMS.size, 64)
    for dtype, name in _TYPES.items()
}
REPACK = {
    bits: Kernel(f"repack_{bits}bit", "kernels/repack.cuh", f"Repack<{bits}>", 32 * bits, REPACK_PARAMS.size)
    for bits in (4, 8)
}
