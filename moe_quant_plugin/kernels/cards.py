"""What each generation of cards runs."""

from typing import NamedTuple

import torch

from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.runtime.kernel import Card


class Architecture(NamedTuple):
    """What the cards of one compute capability run."""

    name: str
    card: Card  # a typical one, for when none is at hand
    weights: tuple[WeightType, ...]
    dtypes: tuple[torch.dtype, ...]
    has_wgmma: bool = False
    has_short_sums: bool = False  # FP16 sums are faster than FP32 ones
    has_tcgen05: bool = False  # vLLM's FP8 and FP4 kernels use it. Ours do not, and FP8 mma.sync is emulated there.


_ALL = tuple(WeightType), (torch.float16, torch.bfloat16)
_TURING = tuple(kind for kind in WeightType if kind is not WeightType.MXFP4), (torch.float16,)
ARCHITECTURES = {
    75: Architecture("Turing", Card(75, 40, 65536, 65536), *_TURING, has_short_sums=True),
    80: Architecture("Ampere", Card(80, 108, 166912, 167936), *_ALL),
    86: Architecture("Ampere", Card(86, 84, 101376, 102400), *_ALL),
    89: Architecture("Ada", Card(89, 128, 101376, 102400), *_ALL),
    90: Architecture("Hopper", Card(90, 132, 232448, 233472), *_ALL, has_wgmma=True),
    100: Architecture("Blackwell", Card(100, 148, 232448, 233472), *_ALL, has_tcgen05=True),
    120: Architecture("Blackwell", Card(120, 170, 101376, 102400), *_ALL),
}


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
    return {WeightType.FP8: arch >= 89 and not row.has_tcgen05, WeightType.MXFP4: row.has_wgmma}.get(weight_type, False)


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


def require_hopper(card: Card) -> None:
    if not architecture(card.arch).has_wgmma:
        raise RuntimeError(
            f"The FP8xFP4 grouped GEMM needs a Hopper GPU (sm90), and this one is sm{card.arch}. "
            "Use ops.moe or ops.linear, which run MXFP4 weights with 16-bit activations."
        )
