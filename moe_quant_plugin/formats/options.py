"""How a matrix is to be used. ops.pack says what each option means."""

from dataclasses import dataclass

import torch

from moe_quant_plugin.formats.layout import CUDA_CORE_CHOICES


@dataclass(frozen=True)
class Options:
    activations: str = "16bit"
    accumulation: str = "auto"
    cuda_core_gemm: str = "auto"
    batch_invariant: bool = False
    input_scale: float | None = None

    def __post_init__(self) -> None:
        if self.activations not in ("16bit", "fp8", "int8"):
            raise ValueError(f'activations must be "16bit", "fp8" or "int8"; got {self.activations!r}')
        if self.accumulation not in ("auto", "fp32"):
            raise ValueError(f'accumulation must be "auto" or "fp32"; got {self.accumulation!r}')
        if self.cuda_core_gemm not in CUDA_CORE_CHOICES:
            raise ValueError(f'cuda_core_gemm must be "auto", "on" or "off"; got {self.cuda_core_gemm!r}')
        if self.batch_invariant and self.cuda_core_gemm == "on":
            raise ValueError('cuda_core_gemm="on" gives small batches other bits; leave it out for batch invariance')
        if self.input_scale is None:
            return
        if self.activations != "fp8":
            raise ValueError('input_scale is the scale of FP8 activations; pass activations="fp8", or leave it out')
        if not 0 <= self.input_scale <= torch.finfo(torch.float32).max:
            raise ValueError(
                f"input_scale is {self.input_scale}, which is negative or not finite; keep 16-bit activations"
            )
