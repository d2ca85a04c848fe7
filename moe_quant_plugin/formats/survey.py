"""A first pass over a matrix: refuse what cannot be computed, and choose the layout."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from moe_quant_plugin.formats import scales
from moe_quant_plugin.formats.columns import Placement, place_columns
from moe_quant_plugin.formats.layout import ACTIVATION_DTYPES, CHUNK_COLUMNS, Format, Layout, ScaleType
from moe_quant_plugin.formats.marlin import source_rows
from moe_quant_plugin.formats.options import Options
from moe_quant_plugin.formats.quantized import QuantizedMatrix, WeightType

Reader = Callable[[slice], QuantizedMatrix]

_MAX_INT8_DEPTH = 2**17  # products are below 2^14
_REMEDY = "the checkpoint is damaged, so download or quantize it again"
_FAULTS = {
    "scales": "a group scale is not finite",
    "row_scales": "a channel, tensor or global scale is not finite",
    "codes": "an FP8 weight is NaN",
    "zeros": "a zero point is above 16, which 4-bit weights cannot have",
    "group_index": "the group index (g_idx) names a group that has no scale",
}


def _is_not_finite(values: Tensor) -> Tensor:
    if values.dtype == torch.uint8:
        return values.amax() == 0xFF
    if values.dtype == torch.float8_e4m3fn:
        return _has_e4m3_nan(values.view(torch.uint8))
    return ~values.abs().amax().isfinite()


def _has_e4m3_nan(codes: Tensor) -> Tensor:
    return (codes.amax() == 0xFF) | (codes.view(torch.int8).amax() == 0x7F)


def _findings(matrix: QuantizedMatrix, dtype: torch.dtype, rows: Tensor, wants_fp8: bool) -> dict[str, Tensor]:
    """Yes-or-no facts, left on the device so that the pass waits for it only once."""
    found = {}
    if matrix.scales is not None:
        found["scales"] = _is_not_finite(matrix.scales)
        found["misfit"] = scales.misfits_compact(matrix, dtype, rows)
        if matrix.weight_type is WeightType.INT4 and dtype is torch.bfloat16:
            found["immodest"] = scales.are_immodest(matrix.scales)
        if wants_fp8 and matrix.weight_type is WeightType.FP8:
            found["misfit_direct"] = scales.vary_in_a_panel(matrix.scales, rows)
        if wants_fp8 and matrix.weight_type is WeightType.MXFP4:
            found["misfit_fp8"] = scales.exponent_span(matrix.scales) > scales.FP8_SPAN
    if matrix.row_scales is not None:
        found["row_scales"] = _is_not_finite(matrix.row_scales)
    if matrix.weight_type is WeightType.FP8:
        found["codes"] = _has_e4m3_nan(matrix.codes)
    if matrix.zeros is not None:
        found["asymmetric"] = (matrix.zeros != 2 ** (matrix.weight_type.bits - 1)).any()
        if matrix.weight_type is WeightType.INT4:
            found["zeros"] = matrix.zeros.amax() > 16
    if matrix.group_index is not None:
        found["group_index"] = ((matrix.group_index < 0) | (matrix.group_index >= matrix.groups)).any()
    return found


def _signature(matrix: QuantizedMatrix) -> tuple:
    optional = (matrix.scales, matrix.zeros, matrix.row_scales, matrix.group_index)
    sizes = (matrix.weight_type, matrix.rows, matrix.columns, matrix.group_size, matrix.group_offset)
    return *sizes, *(None if tensor is None else (tensor.dtype, tensor.shape[1:]) for tensor in optional)


def survey(
    read: Reader, batches: list[slice], dtype: torch.dtype, gated: bool, options: Options
) -> tuple[Layout, Placement]:
    activations = options.activations
    if dtype not in ACTIVATION_DTYPES.values():
        raise ValueError(f"activations of {dtype} are not supported; use float16 or bfloat16")
    signatures, findings, column_groups = set(), [], []
    rows = None
    for batch in batches:
        matrix = read(batch)
        if gated and matrix.rows % 2:
            raise ValueError(f"a gated matrix holds gate rows, then as many up rows; {matrix.rows} is odd")
        signatures.add(_signature(matrix))
        if len(signatures) > 1 or matrix.experts != batch.stop - batch.start:
            raise ValueError(f"read({batch}) must return those experts, in the same format and shape as all others")
        rows = source_rows(matrix.rows, gated, matrix.codes.device) if rows is None else rows
        findings.append(_findings(matrix, dtype, rows, activations == "fp8"))
        if matrix.group_index is not None:
            column_groups.append(matrix.column_groups())
    found = {name for name in findings[0] if torch.stack([one[name] for one in findings]).any()}
    for name, fault in _FAULTS.items():
        if name in found:
            raise ValueError(f"{fault}; {_REMEDY}")

    kind = matrix.weight_type
    placement = place_columns(kind, torch.cat(column_groups or [matrix.column_groups()[:1]]))
    if kind is WeightType.MXFP4:
        for name, span in (("misfit", scales.EXPONENT_SPAN[dtype]), ("misfit_fp8", scales.FP8_SPAN)):
            if name in found and all(scales.spans_at_most(read(batch), span) for batch in batches):
                found.remove(name)
    has_zeros = "asymmetric" in found
    if matrix.scales is None and kind in (WeightType.NVFP4, WeightType.MXFP4):
        raise ValueError(f"{kind.value} weights need their block scales")
    if matrix.scales is None or scales_rows(matrix, placement):
        scale_type = ScaleType.HALF if has_zeros else ScaleType.NONE
    else:
        scale_type = ScaleType.FLOAT if "misfit" in found else scales.COMPACT[kind]
        if scale_type is ScaleType.HALF and "immodest" in findings[0] and "immodest" not in found:
            scale_type = ScaleType.MODEST
    form = Format(kind, dtype, scale_type, placement.group, has_zeros)

    notes = [scales.why_not_compact(form)] if scale_type is ScaleType.FLOAT else []
    if placement.sources is not None:
        notes.append("its columns are in activation order or unaligned, so each call gathers the activations first")
    refusal = _why_not_fp8(form, placement, found) if activations == "fp8" else None
    refusal = why_not_int8(form, placement.depth) if activations == "int8" else refusal
    if options.batch_invariant and activations != "16bit":
        refusal = "rounding only large calls would make results depend on the batch"
    if refusal:
        notes.append(f"it keeps 16-bit activations, since {refusal}")
    rounded = None if refusal else activations
    form = replace(form, order=choose_order(form, rounded == "fp8", "misfit_direct" not in found))
    records = 0 if scale_type is ScaleType.NONE else placement.groups.shape[1] // form.groups_per_record
    chunks, gathered = placement.depth // CHUNK_COLUMNS, placement.sources is not None
    sizes = matrix.rows, matrix.columns, gated, chunks, records, placement.lead, gathered
    fp32_sums = options.accumulation == "fp32" or options.batch_invariant
    choices = rounded == "int8", fp32_sums, options.cuda_core_gemm, options.batch_invariant
    return Layout(form, *sizes, rounded == "fp8", tuple(notes), *choices), placement


def choose_order(form: Format, rounds_to_fp8: bool, panels_share_scales: bool) -> str:
    """The order of the codes that is quickest to multiply."""
    if form.weight_type is WeightType.FP8 and rounds_to_fp8:
        in_blocks = form.scale_type is ScaleType.FLOAT_BLOCK and form.group >= CHUNK_COLUMNS and panels_share_scales
        return "direct" if in_blocks or form.scale_type is ScaleType.NONE else "marlin"
    if form.weight_type not in (WeightType.NVFP4, WeightType.MXFP4):
        return "marlin"
    return "signs" if rounds_to_fp8 else "spread" if form.dtype is torch.bfloat16 else "marlin"


def _why_not_fp8(form: Format, placement: Placement, found: set[str]) -> str | None:
    if form.weight_type is WeightType.FP8:
        if form.group < 32 or placement.lead or placement.sources is not None:
            return "its groups, or what its slice leaves of them, are not whole runs of the 32 columns of an FP8 MMA"
        return None
    if form.weight_type is not WeightType.MXFP4:
        return "only FP8 and MXFP4 weights take FP8 ones"
    if found & {"misfit", "misfit_fp8"}:
        return "the exponents in a row span more than the conversion to FP8 holds exactly"
    if form.group != 32 or placement.lead or placement.sources is not None:
        return "its slice cuts a group of 32 columns"
    return None


def why_not_int8(form: Format, depth: int) -> str | None:
    if form.weight_type is not WeightType.INT4:
        return "only INT4 weights take INT8 ones"
    if form.group < 32:
        return "its groups, or what its slice leaves of them, are under the 32 columns of an integer MMA"
    if depth > _MAX_INT8_DEPTH:
        return f"more than {_MAX_INT8_DEPTH} columns could overflow the integer sums"
    return None


def scales_rows(matrix: QuantizedMatrix, placement: Placement) -> bool:
    """Whether the group scales can serve as row scales, which are applied to the FP32 sums."""
    return placement.per_row and matrix.row_scales is None
