"""How a matrix is to be used: the options that `ops.pack` takes, and the kernel policy that packing grants."""

from dataclasses import dataclass

import torch

from moe_quant_plugin.formats.activation_format import ActivationFormat

CUDA_CORE_CHOICES = ("auto", "on", "off")


@dataclass(frozen=True)
class Options:
    """What the caller asks for. `ops.pack` documents each option."""

    activations: str = ActivationFormat.A16
    accumulation: str = "auto"
    cuda_core_gemm: str = "auto"
    batch_invariant: bool = False
    input_scale: float | None = None

    def __post_init__(self) -> None:
        activations = ActivationFormat.parse(self.activations)
        if self.accumulation not in ("auto", "fp32"):
            raise ValueError(f'accumulation must be "auto" or "fp32"; got {self.accumulation!r}')
        if self.cuda_core_gemm not in CUDA_CORE_CHOICES:
            raise ValueError(f'cuda_core_gemm must be "auto", "on" or "off"; got {self.cuda_core_gemm!r}')
        if self.batch_invariant and self.cuda_core_gemm == "on":
            raise ValueError('cuda_core_gemm="on" gives small batches other bits; leave it out for batch invariance')
        if self.input_scale is None:
            return
        if activations is not ActivationFormat.FP8:
            raise ValueError('input_scale is the scale of FP8 activations; pass activations="fp8", or leave it out')
        if not 0 <= self.input_scale <= torch.finfo(torch.float32).max:
            raise ValueError(
                f"input_scale is {self.input_scale}, which is negative or not finite; keep 16-bit activations"
            )

    def policy(self, activations: ActivationFormat) -> "KernelPolicy":
        """The policy of a matrix that has been granted this format of activations."""
        return KernelPolicy(
            activations=activations,
            fp32_accumulation=self.accumulation == "fp32" or self.batch_invariant,
            cuda_core_gemm=self.cuda_core_gemm,
            batch_invariant=self.batch_invariant,
        )


@dataclass(frozen=True, kw_only=True)
class KernelPolicy:
    """Which kernels may multiply a packed matrix. It changes none of the matrix's bytes.

    Attributes:
        activations: What a call may quantize its activations to, if the card can and the cost model expects a gain.
        fp32_accumulation: Rules out Turing's FP16 accumulators, and BF16 partials of experts.
        cuda_core_gemm: Whether the CUDA cores serve FP8 linear calls of a few tokens: one of CUDA_CORE_CHOICES.
        batch_invariant: Allows only tiles that accumulate in the same order, so a token's bits ignore its batch.
    """

    activations: ActivationFormat = ActivationFormat.A16
    fp32_accumulation: bool = False
    cuda_core_gemm: str = "auto"
    batch_invariant: bool = False
