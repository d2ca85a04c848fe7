"""The two weight quantizers that vLLM has only as GPU kernels, in plain torch and with the same bits."""

import torch
from torch import Tensor

_E4M3_MAX = 448.0
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_MX_BLOCK = 32


def scaled_fp8_quant(weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """With one given scale. The kernel multiplies by its reciprocal, and its clamp turns 0 * inf into a number."""
    values = (weight.float() * scale.reciprocal()).nan_to_num(_E4M3_MAX).clamp(-_E4M3_MAX, _E4M3_MAX)
    return values.to(torch.float8_e4m3fn), scale


def mxfp4_quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [N, K / 2] and E8M0 scales [N, K / 32]. A block's largest magnitude is scaled to between 3.5 and 7."""
    blocks = weight.float().unflatten(-1, (-1, _MX_BLOCK))
    fraction, exponent = blocks.abs().amax(-1, keepdim=True).frexp()  # the fraction is from 1/2 to 1, or 0
    scales = torch.where(fraction > 0, exponent - 3 + (fraction >= 7 / 8) + 127, 0).clamp(min=0)
    sizes = torch.ldexp(blocks.abs().double(), 127 - scales)
    # A tie goes to the even code.
    passed = (sizes >= point if code % 2 else sizes > point for code, point in enumerate(_E2M1_MIDPOINTS))
    codes = (8 * blocks.signbit() + sum(passed)).to(torch.uint8).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales[..., 0].to(torch.uint8)


STAND_INS = {
    "vllm._custom_ops.scaled_fp8_quant": scaled_fp8_quant,
    "vllm.model_executor.layers.quantization.utils.mxfp4_utils.mxfp4_quantize": mxfp4_quantize,
}
