"""The forms that weights can be quantized to on load: each one's scheme, and vLLM's quantizer for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.quantization.online import int4
from vllm.model_executor.layers.quantization.utils import mxfp4_utils, mxfp8_utils, quant_utils
from vllm.utils import deep_gemm

from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.layers.online import compat
from moe_quant_plugin.loading import scheme as schemes
from moe_quant_plugin.loading.scheme import Scheme

_INT8_MAX = 127
_INT4_GROUP = 32


@dataclass(frozen=True, kw_only=True)
class OnLoad(Scheme):
    """A scheme that no file holds. It describes what a quantizer returns."""

    def __str__(self) -> str:
        return f"{super().__str__()}, quantized on load"


class Form(NamedTuple):
    """One value of `weight` in `--quantization-config`.

    Attributes:
        quantize: From 16-bit rows [N, K] to their tensors, in the order of `scheme.suffixes`. Its second argument is
            the largest magnitude over all ranks, in float32: of the whole matrix if the scheme has a scalar scale, and
            otherwise of each row, as [N, 1]. Schemes with only group scales do not read it.
        tolerance: A little more than the most that rounding moves a weight, as a share of the largest in its row.
    """

    scheme: OnLoad
    quantize: Callable[[Tensor, Tensor], tuple[Tensor, ...]]
    tolerance: float


def _fp8_per_tensor(weight: Tensor, amax: Tensor) -> tuple[Tensor, ...]:
    return _custom_ops.scaled_fp8_quant(weight, scale=compat.fp8_tensor_scale(amax).reshape(1))


def _fp8_per_block(weight: Tensor, amax: Tensor) -> tuple[Tensor, ...]:
    """vLLM compiles this with Inductor, whose Triton kernels have no E4M3 below sm89."""
    with torch.compiler.set_stance("force_eager"):
        return deep_gemm.per_block_cast_to_fp8(weight, block_size=[128, 128], use_ue8m0=False)


def _mxfp8(weight: Tensor, amax: Tensor) -> tuple[Tensor, ...]:
    return mxfp8_utils.mxfp8_e4m3_quantize(weight, is_sf_swizzled_layout=False)


def _mxfp4(weight: Tensor, amax: Tensor) -> tuple[Tensor, ...]:
    return mxfp4_utils.mxfp4_quantize(weight)


def _int8_per_channel(weight: Tensor, amax: Tensor) -> tuple[Tensor, ...]:
    """vLLM has this only as a step of a method that takes a whole layer. Like that, it divides in 16 bits."""
    scales = amax.to(weight.dtype) / _INT8_MAX
    values = (weight / scales).nan_to_num_(0.0).round_().clamp_(-_INT8_MAX, _INT8_MAX)  # a row of zeros gives 0 / 0
    codes = values.to(torch.int8).view(torch.uint8) ^ 0x80  # from two's complement to a zero point of 128
    return codes.view(torch.int32), scales.float()


def _int4(weight: Tensor, amax: Tensor) -> tuple[Tensor, ...]:
    return int4.quantize_int4_per_group_sym(weight, _INT4_GROUP)


def _int4_with_zeros(weight: Tensor, amax: Tensor) -> tuple[Tensor, ...]:
    return int4.quantize_int4_to_mp_layout(weight, _INT4_GROUP)


def _on_load(scheme: Scheme, *, fp8_activations: bool = False) -> OnLoad:
    """vLLM's FP8 forms imply dynamic FP8 activations, as a checkpoint would declare them."""
    return OnLoad(**vars(scheme.with_fp8_activations(declared=fp8_activations)))


_INT8 = Scheme(weight_type=WeightType.INT8, scale_dtype=torch.float32)
_INT4 = Scheme(weight_type=WeightType.INT4, group_size=_INT4_GROUP)
_INT4_WITH_ZEROS = Scheme(weight_type=WeightType.INT4, group_size=_INT4_GROUP, zeros="zero_point", symmetric=False)

# By vLLM's QuantKey. vLLM itself says which kinds of layers may have each.
FORMS: dict[Any, Form] = {
    quant_utils.kFp8StaticTensorSym: Form(
        _on_load(schemes.FP8_PER_TENSOR, fp8_activations=True), _fp8_per_tensor, tolerance=0.07
    ),
    quant_utils.kFp8StaticChannelSym: Form(
        _on_load(schemes.FP8_PER_CHANNEL, fp8_activations=True), compat.quantize_fp8_rows, tolerance=0.07
    ),
    quant_utils.kFp8Static128BlockSym: Form(
        _on_load(schemes.fp8_blocks(128, 128), fp8_activations=True), _fp8_per_block, tolerance=0.07
    ),
    quant_utils.kMxfp8Static: Form(_on_load(schemes.MXFP8, fp8_activations=True), _mxfp8, tolerance=0.07),
    quant_utils.kMxfp4Static: Form(_on_load(schemes.MXFP4), _mxfp4, tolerance=0.25),
    quant_utils.kNvfp4Static: Form(_on_load(schemes.NVFP4), compat.quantize_nvfp4, tolerance=0.25),
    quant_utils.kInt8StaticChannelSym: Form(_on_load(_INT8), _int8_per_channel, tolerance=0.02),
    quant_utils.kInt4Static32: Form(_on_load(_INT4), _int4, tolerance=0.1),
    quant_utils.kInt4Static32Asym: Form(_on_load(_INT4_WITH_ZEROS), _int4_with_zeros, tolerance=0.1),
}
