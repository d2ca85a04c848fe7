"""Which struct of csrc/dequant/ turns a weight format into MMA operands, and what that costs."""

from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import Format, ScaleType
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels.cost_constants import CostConstants
from moe_quant_plugin.kernels.specs import CPP_TYPES, GemmSpec, cpp_bool

# Structs of csrc/dequant/integers.cuh and floats.cuh. An order other than Marlin's is a prefix, as in SpreadE2m1.
_CODES = {
    WeightType.INT4: "Int4",
    WeightType.INT8: "Int8",
    WeightType.FP8: "E4m3",
    WeightType.NVFP4: "E2m1",
    WeightType.MXFP4: "E2m1",
    WeightType.MXFP8: "E4m3",
}


def activation_order(form: Format, spec: GemmSpec) -> str:
    """The struct of csrc/dequant/orders.cuh that says how these weights need the columns of 8-bit activations."""
    if form.weight_type.bits == 8:
        return "ByteOrder"
    return "LookupOrder" if spec.activations.is_fp8 else "MaskOrder"


def scales_accumulators(form: Format, activations: ActivationFormat) -> bool:
    """Format::kScalesAccum. A scaled weight is never rounded to 8 bits, and only MXFP4's fit them exactly."""
    if activations.is_quantized and form.weight_type is not WeightType.MXFP4:
        return form.scale_type is not ScaleType.NONE
    return form.has_fp32_scales


def format_type(form: Format, spec: GemmSpec, has_spare_registers: bool = True) -> str:
    """The C++ type that is a kernel's Format. Int4ByFma saves instructions, but needs spare registers."""
    dtype, scales, zeros = CPP_TYPES[form.dtype], f"{form.scale_type.value}, {form.group}", cpp_bool(form.has_zeros)
    codes = form.order.title().removeprefix("Marlin") + _CODES[form.weight_type]
    per_block = cpp_bool(spec.activations.has_block_scales)
    if spec.activations.is_fp8 and form.weight_type.is_e4m3:
        return f"Fp8AsFp8<{dtype}, {codes}, {scales}, {per_block}>"
    if spec.activations.is_fp8 and form.weight_type is WeightType.INT4:
        return f"Int4AsFp8<{dtype}, {scales}, {zeros}>"
    if spec.activations.is_fp8:
        # formats/fp8_fp4.py always packs the grouped GEMMs' weights in the signs order, though `order` does not say so.
        signs_placed = cpp_bool(form.order == "signs" or not spec.is_indexed)
        return f"Fp4AsFp8<{dtype}, {scales}, {signs_placed}, {per_block}>"
    if spec.activations is ActivationFormat.INT8:
        return f"{codes}AsInt8<{dtype}, {scales}, {zeros}>"
    if form.scale_type is ScaleType.BOUNDED and has_spare_registers:
        return f"Int4ByFma<{form.group}, {zeros}>"
    return f"Format<{dtype}, {codes}, {scales}, {zeros}>"


def relative_cost(form: Format, spec: GemmSpec, constants: CostConstants) -> float:
    """The time of dequantization, as a multiple of that of INT4 to a 16-bit float."""
    if spec.activations.is_fp8 and form.weight_type.is_e4m3:
        return constants.dequant_fp8_as_fp8
    if spec.activations.is_fp8 and form.weight_type is WeightType.INT4:
        return constants.dequant_int4_as_fp8 * (1 + form.has_zeros)
    if spec.activations.is_fp8:
        return constants.dequant_fp4_as_fp8
    if spec.activations is ActivationFormat.INT8:
        return constants.dequant_int4_as_int8 * (1 + form.has_zeros)
    if form.scale_type is ScaleType.BOUNDED and not form.has_zeros:
        codes = constants.dequant_by_fma
    elif form.weight_type.bits == 8:
        codes = constants.dequant_8_bits
    else:
        codes = {"spread": constants.dequant_spread, "signs": constants.dequant_signs}.get(form.order, 1.0)
    return codes + constants.dequant_group * (form.groups_per_record - 1)
