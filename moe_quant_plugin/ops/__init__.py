"""Quantized linear and MoE ops for torch. These names are the public API, and they need no vLLM."""

from moe_quant_plugin.activation import Activation
from moe_quant_plugin.layouts.layout import PackedMatrix
from moe_quant_plugin.layouts.packing import code_bytes, unpack
from moe_quant_plugin.ops.library import linear, moe
from moe_quant_plugin.ops.loading import pack, pack_experts, prepare_linear, prepare_moe
from moe_quant_plugin.quantized import QuantizedMatrix, WeightType

__all__ = [
    "Activation",
    "PackedMatrix",
    "QuantizedMatrix",
    "WeightType",
    "code_bytes",
    "linear",
    "moe",
    "pack",
    "pack_experts",
    "prepare_linear",
    "prepare_moe",
    "unpack",
]
