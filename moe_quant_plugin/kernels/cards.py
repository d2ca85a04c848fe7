"""What each card can do. Host code asks an Architecture for a feature, and never compares compute capabilities."""

import functools
from dataclasses import dataclass, replace

import torch

from moe_quant_plugin.formats.quantized import WeightType

REGISTERS_PER_SM = 65536
RESERVED_SHARED_BYTES = 1024  # what the driver adds to each block's shared memory


@dataclass(frozen=True)
class Card:
    """One GPU, as its driver describes it."""

    arch: int  # 90 for compute capability 9.0
    sms: int
    shared_per_block: int  # bytes, with the opt-in
    shared_per_sm: int

    @property
    def architecture(self) -> "Architecture":
        return architecture(self.arch)

    def occupancy(self, *, threads: int, registers: int, shared_bytes: int) -> int:
        """How many such blocks share an SM, and at least one. `registers` are those of a thread."""
        by_memory = self.shared_per_sm // (shared_bytes + RESERVED_SHARED_BYTES)
        by_registers = REGISTERS_PER_SM // (threads * registers)
        return max(1, min(by_memory, by_registers, self.architecture.max_threads_per_sm // threads))


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What all cards of one compute capability can do.

    Attributes:
        card: A typical one, for when none is at hand. Its shared memory is that of all the others.
        mma_slowdown: How many times as long as on Hopper an mma.sync with FP32 accumulators takes an SM. These come
            from NVIDIA's published rates, and are not measured.
        max_threads_per_sm: The most that a tile may count on.
        has_bf16: MXFP4 and MXFP8 need it too, for the range of their scales.
        has_cp_async: Without it, a stage on its way to shared memory is held in registers.
        has_fast_fp16_accum: An MMA with FP16 accumulators is enough faster that large tiles use it.
        has_fp8: One instruction converts FP8, and mma.sync accepts it.
        has_pdl: Programmatic dependent launch, and the bulk prefetch to L2 that kernels issue before its wait.
        has_wgmma: Hopper's warpgroup MMA, with TMA.
        has_tcgen05: Blackwell's datacenter MMA. vLLM's FP8 and FP4 kernels use it, and ours do not. FP8 mma.sync is
            emulated on such a card, so our kernels keep 16-bit activations there.
    """

    name: str
    card: Card
    mma_slowdown: float = 1.0
    max_threads_per_sm: int = 1536
    has_bf16: bool = True
    has_cp_async: bool = True
    has_fast_fp16_accum: bool = False
    has_fp8: bool = False
    has_pdl: bool = False
    has_wgmma: bool = False
    has_tcgen05: bool = False

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        """The types of 16-bit activations, with the usual one last."""
        return (torch.float16, torch.bfloat16) if self.has_bf16 else (torch.float16,)

    @property
    def weights(self) -> tuple[WeightType, ...]:
        return tuple(kind for kind in WeightType if self.has_bf16 or not kind.has_e8m0_scales)


ARCHITECTURES = {
    75: Architecture(
        name="Turing",
        card=Card(arch=75, sms=40, shared_per_block=65536, shared_per_sm=65536),
        mma_slowdown=4.0,
        max_threads_per_sm=1024,
        has_bf16=False,
        has_cp_async=False,
        has_fast_fp16_accum=True,
    ),
    80: Architecture(
        name="Ampere",
        card=Card(arch=80, sms=108, shared_per_block=166912, shared_per_sm=167936),
        mma_slowdown=1.3,
    ),
    86: Architecture(
        name="Ampere",
        card=Card(arch=86, sms=84, shared_per_block=101376, shared_per_sm=102400),
        mma_slowdown=4.0,
    ),
    89: Architecture(
        name="Ada",
        card=Card(arch=89, sms=128, shared_per_block=101376, shared_per_sm=102400),
        mma_slowdown=4.0,
        has_fp8=True,
    ),
    90: Architecture(
        name="Hopper",
        card=Card(arch=90, sms=132, shared_per_block=232448, shared_per_sm=233472),
        has_fp8=True,
        has_pdl=True,
        has_wgmma=True,
    ),
    100: Architecture(
        name="Blackwell",
        card=Card(arch=100, sms=148, shared_per_block=232448, shared_per_sm=233472),
        has_fp8=True,
        has_pdl=True,
        has_tcgen05=True,
    ),
    120: Architecture(
        name="Blackwell",
        card=Card(arch=120, sms=170, shared_per_block=101376, shared_per_sm=102400),
        mma_slowdown=4.0,
        has_fp8=True,
        has_pdl=True,
    ),
}

# Capabilities with the features, rates and shared memory of a row above. The toolkit's cuda_occupancy.h has the sizes.
SAME_AS = {87: 80, 88: 86, 103: 100, 110: 100, 121: 120}


@functools.cache
def architecture(arch: int) -> Architecture:
    """The record of a compute capability. One that neither table knows is taken for the row before it."""
    if arch < min(ARCHITECTURES):
        raise ValueError(
            f"moe_quant needs a GPU of sm75 (Turing) or later, since older ones lack its tensor-core instructions, "
            f"and this one is sm{arch}. Serve the model without --quantization moe_quant, or on a newer card."
        )
    row = ARCHITECTURES[SAME_AS.get(arch) or max(known for known in ARCHITECTURES if known <= arch)]
    return replace(row, card=replace(row.card, arch=arch))


def has_pdl(arch: int) -> bool:
    """Also answers for a card that `architecture` refuses, which the runtime must still be able to open."""
    return arch >= min(ARCHITECTURES) and architecture(arch).has_pdl


def multiplies_fp8(arch: int, weight_type: WeightType) -> bool:
    """Whether the card has kernels for these weights with FP8 activations."""
    row = architecture(arch)
    if weight_type is WeightType.FP8:
        return row.has_fp8 and not row.has_tcgen05
    return weight_type in (WeightType.MXFP8, WeightType.MXFP4, WeightType.INT4) and row.has_wgmma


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
    if not card.architecture.has_wgmma:
        raise RuntimeError(
            f"The FP8xFP4 grouped GEMM needs a Hopper GPU (sm90), and this one is sm{card.arch}. "
            "Use ops.moe or ops.linear, which run MXFP4 weights with 16-bit activations."
        )
