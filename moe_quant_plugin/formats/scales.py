"""How group scales are stored: in the compact form that is exact for them, else as FP32."""

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import Format, ScaleType
from moe_quant_plugin.formats.quantized import QuantizedMatrix, WeightType, scale_values, split_codes

# E8M0 scales are stored as exponent fields of the activations' type. A row's largest gets the highest finite one.
_TOP_EXPONENT = {torch.float16: 30, torch.bfloat16: 254}
# How far below that a scale may lie before a scaled code underflows.
EXPONENT_SPAN = {
    (WeightType.MXFP4, torch.float16): 24,
    (WeightType.MXFP4, torch.bfloat16): 126,
    (WeightType.MXFP8, torch.float16): 22,
    (WeightType.MXFP8, torch.bfloat16): 124,
}
FP8_SPAN = 26  # the same for MXFP4 in E5M2; see csrc/dequant/fp4_as_fp8.cuh
_E8M0_ONE = 127

# The smallest and fastest form of each weight type's scales.
COMPACT = {
    WeightType.INT4: ScaleType.HALF,
    WeightType.INT8: ScaleType.HALF,
    WeightType.FP8: ScaleType.FLOAT_BLOCK,
    WeightType.NVFP4: ScaleType.E4M3,
    WeightType.MXFP4: ScaleType.EXPONENT,
    WeightType.MXFP8: ScaleType.EXPONENT,
}
_WHY_NOT_COMPACT = {
    ScaleType.HALF: "its scales or scaled weights do not fit {dtype}",
    ScaleType.FLOAT_BLOCK: "its scales differ from row to row",
    ScaleType.E4M3: "some of its block scales are negative",
    ScaleType.EXPONENT: "the exponents in a row span more than {dtype} holds",
}


def why_not_compact(form: Format) -> str:
    reason = _WHY_NOT_COMPACT[COMPACT[form.weight_type]].format(dtype=form.dtype_name)
    return f"{reason}, so it keeps an FP32 scale for each row and group"


def need_fp32(matrix: QuantizedMatrix, dtype: torch.dtype, rows: Tensor) -> Tensor:
    """Whether any scale is inexact in the compact form, judged without the codes. `rows` is the packed row order."""
    scales = matrix.scales
    assert scales is not None
    compact = COMPACT[matrix.weight_type]
    if compact is ScaleType.E4M3:
        return scales.view(torch.uint8).amax() > 0x80  # 0x80 is -0
    if compact is ScaleType.EXPONENT:
        return exponent_span(scales) > EXPONENT_SPAN[matrix.weight_type, dtype]
    if compact is ScaleType.FLOAT_BLOCK:
        eights = scales[:, rows].unflatten(1, (-1, 8))
        return (eights != eights[:, :, :1]).any()
    overflows = scales.abs().amax().float() * 2**matrix.weight_type.bits > torch.finfo(dtype).max
    # Weights are rounded to the activation type once scaled, so an FP16 scale may be rounded to BF16 too.
    return (
        overflows | (scales.to(dtype).to(scales.dtype) != scales).any() if _must_be_exact(scales, dtype) else overflows
    )


def exceed_fma_bounds(scales: Tensor) -> Tensor:
    """Whether any scale is outside the range of ScaleType.BOUNDED, which csrc/dequant/int4_by_fma.cuh explains."""
    sizes = scales.float().abs()
    return ((sizes > 2.0**7) | (sizes < 2.0**-100) & (sizes > 0)).any()


def vary_in_a_panel(scales: Tensor, rows: Tensor) -> Tensor:
    """Whether any panel has more than the two scales a group that the SS main loop reads.

    Those are for the rows with r = 0 and r = 1 in marlin.py's terms. `rows` is the packed row order.
    """
    panels = scales[:, rows].unflatten(1, (-1, 4, 2, 8))
    return (panels != panels[:, :, :1, :, :1]).any()


def _must_be_exact(scales: Tensor, dtype: torch.dtype) -> bool:
    return scales.dtype not in (dtype, torch.float16)


def exponent_span(scales: Tensor) -> Tensor:
    """The largest difference between two E8M0 scales of one row."""
    return (scales.amax(-1) - scales.amin(-1)).amax()


def spans_at_most(matrix: QuantizedMatrix, span: int) -> bool:
    """Whether every E8M0 scale is within `span` of its row's largest.

    Blocks of zeros do not count, since quantizers often give them the smallest exponent.
    """
    assert matrix.scales is not None
    bits = matrix.weight_type.bits
    for expert, scales in enumerate(matrix.scales):
        too_small = scales.amax(-1, keepdim=True) - scales > span
        if too_small.any():
            one = matrix.select(slice(expert, expert + 1))
            magnitudes = split_codes(one.codes[0], bits)[:, : matrix.columns] & (1 << bits - 1) - 1
            if (magnitudes * too_small[:, one.column_groups()[0]]).any():
                return False
    return True


def encode_scales(scales: Tensor, form: Format) -> tuple[Tensor, Tensor | None]:
    """Scales [E, N, G] as they are stored. For E8M0, also each row's largest, which moves into its row scale."""
    if form.scale_type in (ScaleType.HALF, ScaleType.BOUNDED):
        return scales.to(form.dtype), None
    if form.scale_type is ScaleType.E4M3:
        return scales.view(torch.uint8) & 0x7F, None
    if form.scale_type is ScaleType.EXPONENT:
        largest, span = scales.amax(-1, keepdim=True), EXPONENT_SPAN[form.weight_type, form.dtype]
        below = (largest - scales).clamp_(max=span)  # only blocks of zeros lie further
        return _TOP_EXPONENT[form.dtype] - below, scale_values(largest[..., 0])
    return scale_values(scales), None


def stored_dtype(form: Format) -> torch.dtype:
    return {1: torch.uint8, 2: form.dtype, 4: torch.float32}[form.scale_type.itemsize]


def decode_scales(stored: Tensor, form: Format) -> Tensor:
    """Stored scales in the dtype that a QuantizedMatrix takes."""
    if form.scale_type is ScaleType.EXPONENT:
        return _E8M0_ONE - (_TOP_EXPONENT[form.dtype] - stored)
    if form.scale_type is ScaleType.E4M3:
        return stored.view(torch.float8_e4m3fn)
    if form.weight_type.has_e8m0_scales:
        return (stored.view(torch.int32) >> 23).to(torch.uint8)
    return stored.to(torch.float8_e4m3fn) if form.weight_type is WeightType.NVFP4 else stored
