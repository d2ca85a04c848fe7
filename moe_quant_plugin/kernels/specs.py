"""The kernels in csrc/kernels/, as the host sees them: names, block sizes, shared memory and parameters."""

import functools
import struct
from dataclasses import astuple, replace
from typing import NamedTuple

import torch

from moe_quant_plugin.formats.layout import Format, ScaleType, ceil_div, round_up
from moe_quant_plugin.formats.limits import MAX_EXPERTS
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels.tiles import CudaCoreTile, DirectTile, MarlinTile, Tile, WgmmaTile
from moe_quant_plugin.runtime.driver import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES
from moe_quant_plugin.runtime.kernel import Card, Kernel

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
_GROUPED = "PIi"
_ROUNDING = _INPUT + "PPPII"
_ACTIVATE = "PPfffPPII"
SORT_PARAMS = _params(_INDEXED, "Ii")
SORT_AND_ROUND_PARAMS = _params(_INDEXED, "Ii", _ROUNDING)
SUM_PARAMS = _params(_ROUTING, _TERMS, "i")
GATHER_PARAMS = _params(_ROUTING, "PPPqiI")
ROUNDING_PARAMS = _params(_ROUNDING)
PLAIN_FP8_PARAMS = _params("PPPPPPqqiiiiii")
ROUTE_PARAMS = _params("PPPPiIIII")
REPACK_PARAMS = _params("PPiIi")


class Role(NamedTuple):
    """What a GEMM is for."""

    name: str
    schedule: str
    epilogue: str
    params: struct.Struct
    activations: str = "16bit"  # or "fp8", with a scale for each 128 values, or "fp8_rows" or "int8", with one a row

    @property
    def fp8(self) -> bool:
        return self.activations in ("fp8", "fp8_rows")

    @property
    def splits(self) -> bool:
        return self.schedule == "Split"

    @property
    def term_bytes(self) -> int:
        """Of each result that csrc/epilogue/combine.cuh passes through memory, if the GEMM ends there."""
        return 0 if self.epilogue != "Combine" else 2 if self.fp8 else 4

    @property
    def indexed(self) -> bool:
        return self.schedule == "Indexed"


LINEAR = Role("linear", "Dense", "Store", _params(_GEMM, "i", "P"))
LINEAR_INT8 = LINEAR._replace(activations="int8")
SPLIT = Role("split", "Split", "Combine", _params(_GEMM, "iIi", _TERMS, "PP"))  # a linear layer, in parts of K
CONTIGUOUS = Role("contiguous", "Contiguous", "Store", _params(_GEMM, _GROUPED, "P"), "fp8")
MASKED = Role("masked", "Masked", "Store", CONTIGUOUS.params, "fp8")
_DOWN = Role("down", "Indexed", "Combine", _params(_GEMM, _INDEXED, _TERMS, "PP"))


def linear_fp8(form: Format) -> Role:
    """Activations have their scales as the weights have theirs: in blocks, or one a row."""
    return LINEAR._replace(activations="fp8" if form.scales_sums else "fp8_rows")


def _activating(epilogue: str, function: str, gated: bool) -> tuple[str, str]:
    """A name and an epilogue."""
    return "gated_" * gated + function, f"{epilogue}<Function::{function}, {str(gated).lower()}>"


def moe_roles(function: str, gated: bool, activations: str = "16bit") -> tuple[Role, Role]:
    """The roles of an expert's two GEMMs."""
    fp8 = activations == "fp8"
    name, epilogue = _activating("ActivateToFp8" if fp8 else "Activate", function, gated)
    first = Role(name, "Indexed", epilogue, _params(_GEMM, _INDEXED, _ACTIVATE, "PP" * fp8), activations)
    return first, _DOWN._replace(activations=activations)


def adapted_roles(function: str, gated: bool) -> tuple[Role, Role]:
    """The same where an adapter adds to the first GEMM's products."""
    name, epilogue = _activating("AddAndActivate", function, gated)
    return Role(f"adapted_{name}", "Indexed", epilogue, _params(_GEMM, _INDEXED, _ACTIVATE, "P")), _DOWN


def batched_roles(function: str, gated: bool) -> tuple[Role, Role]:
    """The same where each expert has rows of its own."""
    name, epilogue = _activating("Activate", function, gated)
    first = Role(f"masked_{name}", "Masked", epilogue, _params(_GEMM, _GROUPED, _ACTIVATE))
    return first, MASKED._replace(activations="16bit")


def _decoder(form: Format, tile: Tile, role: Role) -> str:
    """The struct in csrc/decode/."""
    dtype, scales = _TYPES[form.dtype], f"{form.scale_type.value}, {form.group}"
    codes = form.order.title().removeprefix("Marlin") + _CODES[form.weight_type]
    if role.fp8 and form.weight_type is WeightType.FP8:
        return f"Fp8AsFp8<{dtype}, {codes}, {scales}, {str(role.activations == 'fp8').lower()}>"
    if role.fp8:  # The grouped GEMMs' signs are always placed, though their key does not say so.
        return f"Fp4AsFp8<{dtype}, {scales}, {str(form.order == 'signs' or not role.indexed).lower()}>"
    if role.activations == "int8":
        return f"Int4AsInt8<{dtype}, {scales}, {str(form.has_zeros).lower()}>"
    # It takes more registers, which the largest mma.sync tile lacks.
    is_tight = isinstance(tile, MarlinTile) and tile.warp_row_tiles * tile.warp_token_tiles > 16
    if form.scale_type is ScaleType.MODEST and not is_tight:
        return f"Int4ByFma<{form.group}, {str(form.has_zeros).lower()}>"
    return f"Format<{dtype}, {codes}, {scales}, {str(form.has_zeros).lower()}>"


def _on_cuda_cores(name: str, source: str, tile: CudaCoreTile, params: struct.Struct) -> Kernel:
    body = f"CudaCoreGemm<{source}, {tile.tokens}, {tile.warps}>"
    return Kernel(name, "kernels/cuda_core_gemm.cuh", body, tile.threads, params.size, tile.shared_bytes)


@functools.cache
def gemm(form: Format, tile: Tile, role: Role, card: Card) -> Kernel:
    name = "_".join([str(tile), role.name, *form.words, *[role.activations] * (role.activations != "16bit")])
    decode, params_bytes = _decoder(form, tile, role), role.params.size
    match tile:
        case CudaCoreTile():
            return _on_cuda_cores(name, f"PackedSource<{decode}, {tile.tokens}>", tile, role.params)
        case MarlinTile():
            family, loop = "Marlin", ""
            shape = f"MarlinTile<{', '.join(str(int(size)) for size in astuple(tile))}>"
            use = form, role.indexed, role.activations
            shared_bytes, blocks = tile.shared_bytes(*use), tile.resident_blocks(*use, card)
        case WgmmaTile():
            family, stages = "Wgmma", tile.stages(form, role.activations, card)
            kind, sizes = ("Direct", (tile.rows,)) if isinstance(tile, DirectTile) else ("Wgmma", astuple(tile))
            loop, shape = f"{kind}Loop, ", f"{kind}Tile<{', '.join(map(str, sizes))}, {stages}>"
            shared_bytes, blocks = tile.shared_bytes(form, role.activations, stages), 1
            if not role.indexed:  # WithRowMap in csrc/kernels/wgmma_gemm.cuh
                params_bytes = round_up(params_bytes + 4, TENSOR_MAP_ALIGNMENT) + TENSOR_MAP_BYTES
    body = f"{family}Gemm<{loop}{decode}, {shape}, {role.schedule}, {role.epilogue}>"
    return Kernel(name, f"kernels/{family.lower()}_gemm.cuh", body, tile.threads, params_bytes, shared_bytes, blocks)


@functools.cache
def plain_fp8(tile: CudaCoreTile, dtype: torch.dtype) -> Kernel:
    output, tokens = _TYPES[dtype], tile.tokens
    return _on_cuda_cores(f"{tile}_plain_{output.lower()}", f"PlainSource<{output}, {tokens}>", tile, PLAIN_FP8_PARAMS)


@functools.cache
def rounding(form: Format, role: Role) -> Kernel:
    """What rounds 16-bit activations for a GEMM that takes 8-bit ones. For experts and FP8, it also sorts the slots."""
    dtype = _TYPES[form.dtype]
    order = {WeightType.INT4: "Int4Order", WeightType.FP8: "Fp8Order", WeightType.MXFP4: "Fp4Order"}[form.weight_type]
    ending = f"{dtype}_{form.weight_type.value}".lower()
    if role.activations != "fp8":
        body = f"RoundRows<{dtype}, {'Fp8' if role.fp8 else 'Int8'}Bytes, {order}>"
        return Kernel(f"round_rows_{ending}", "kernels/round_rows.cuh", body, 128, ROUNDING_PARAMS.size, 16)
    header = "kernels/round_blocks.cuh"
    if role.indexed:
        sizes = SORT.threads, SORT_AND_ROUND_PARAMS.size, SORT.shared_bytes
        return Kernel(f"sort_and_round_{ending}", header, f"SortAndRound<{dtype}, {order}>", *sizes)
    return Kernel(f"round_blocks_{ending}", header, f"RoundBlocks<{dtype}, {order}>", 128, ROUNDING_PARAMS.size)


LOGIT_TYPES = (torch.float32, torch.float16, torch.bfloat16)  # as csrc/kernels/route.cuh numbers them
MAX_ROUTED_EXPERTS, MAX_ROUTED_CHOICES = 1024, 32
ROUTE = [Kernel(f"route_{2**n}", "kernels/route.cuh", f"Route<{2**n}>", 128, ROUTE_PARAMS.size) for n in range(6)]


def route(experts: int) -> Kernel:
    return ROUTE[(ceil_div(experts, 32) - 1).bit_length()]


SORTED_EXPERTS = 8  # by a block
SORT = Kernel("sort_slots", "kernels/sort.cuh", "SortSlots", 1024, SORT_PARAMS.size, 4 * (MAX_EXPERTS + SORTED_EXPERTS))
GATHER = Kernel("gather_columns", "kernels/gather.cuh", "GatherColumns", 256, GATHER_PARAMS.size)
SUM = {
    dtype: Kernel(f"sum_terms_{name.lower()}", "kernels/sum.cuh", f"SumTerms<{name}>", 128, SUM_PARAMS.size, 64)
    for dtype, name in _TYPES.items()
}
_NARROW_SUM = {
    dtype: replace(SUM[dtype], name=f"{SUM[dtype].name}_narrow", body=f"SumTerms<{name}, true>")
    for dtype, name in _TYPES.items()
}
REPACK = {
    (bits, order): Kernel(
        f"repack_{bits}bit_{order}",
        "kernels/repack.cuh",
        f"Repack<{bits}, Order::{order}>",
        32 * bits,
        REPACK_PARAMS.size,
    )
    for bits, order in ((4, "marlin"), (4, "spread"), (4, "signs"), (8, "marlin"), (8, "direct"))
}


def summing(form: Format, role: Role) -> Kernel:
    """What adds up the terms of a GEMM that ends in Combine."""
    return (_NARROW_SUM if role.fp8 else SUM)[form.dtype]


def repack(form: Format) -> Kernel:
    return REPACK[form.weight_type.bits, form.order]
