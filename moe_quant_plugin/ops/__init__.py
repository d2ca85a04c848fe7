"""Quantized linear and MoE ops for torch. These names are the public API, and they need no vLLM."""

from moe_quant_plugin.formats.fp8_fp4 import Fp8Fp4Weights
from moe_quant_plugin.formats.packed import PackedMatrix
from moe_quant_plugin.formats.packing import code_bytes, unpack
from moe_quant_plugin.formats.quantized import QuantizedMatrix, WeightType
from moe_quant_plugin.kernels.activation import Activation
from moe_quant_plugin.ops.fp8 import fp8_gemm, prepare_fp8_gemm
from moe_quant_plugin.ops.grouped import grouped_gemm_contiguous, grouped_gemm_masked, pack_fp8_fp4
from moe_quant_plugin.ops.library import linear, moe
from moe_quant_plugin.ops.loading import pack, pack_experts, prepare_linear, prepare_moe

__all__ = [
    "Activation",
    "Fp8Fp4Weights",
    "PackedMatrix",
    "QuantizedMatrix",
    "WeightType",
    "code_bytes",
    "fp8_gemm",
    "grouped_gemm_contiguous",
    "grouped_gemm_masked",
    "linear",
    "moe",
    "pack",
    "pack_experts",
    "pack_fp8_fp4",
    "prepare_fp8_gemm",
    "prepare_linear",
    "prepare_moe",
    "unpack",
]
