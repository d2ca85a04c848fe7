"""The first pass over a matrix that is to be packed: refuse damaged weights, and select the fastest exact layout."""

import enum
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from moe_quant_plugin.formats import scales
from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.columns import Placement, place_columns
from moe_quant_plugin.formats.layout import ACTIVATION_DTYPES, CHUNK_COLUMNS, FP8_BLOCK, Format, ScaleType
from moe_quant_plugin.formats.marlin import source_rows
from moe_quant_plugin.formats.options import Options
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.formats.quantized import QuantizedMatrix, WeightType

Reader = Callable[[slice], QuantizedMatrix]  # returns those experts of a matrix

_MAX_INT8_K = 2**17  # each product is below 2^14, so this many fit a 32-bit accumulator
_WIDE_EXPONENTS = "the exponents in a row span more than the conversion to FP8 holds exactly"


class _Fault(enum.Enum):
    """What makes weights unusable. The value is the error message."""

    SCALES = "a group scale is not finite"
    ROW_SCALES = "a channel, tensor or global scale is not finite"
    CODES = "an FP8 weight is NaN"
    ZEROS = "a zero point is above 16, which 4-bit weights cannot have"
    GROUP_INDEX = "the group index (g_idx) names a group that has no scale"


class _Trait(enum.Enum):
    """What rules out a faster layout."""

    NEEDS_FP32_SCALES = enum.auto()
    UNBOUNDED_SCALES = enum.auto()  # rules out ScaleType.BOUNDED
    SCALES_VARY_IN_A_PANEL = enum.auto()  # rules out the direct order
    EXPONENTS_EXCEED_FP8 = enum.auto()  # rules out FP8 activations for MXFP4
    ASYMMETRIC = enum.auto()


_Finding = _Fault | _Trait


def select_layout(
    read: Reader, batches: list[slice], dtype: torch.dtype, gated: bool, options: Options
) -> tuple[MatrixSpec, Placement]:
    """Reads every batch of experts once, and returns their common layout and where their columns go in it."""
    if dtype not in ACTIVATION_DTYPES.values():
        raise ValueError(f"activations of {dtype} are not supported; use float16 or bfloat16")
    wanted = ActivationFormat(options.activations)
    matrix, found, column_groups = _scan(read, batches, dtype, gated, wanted.is_fp8)
    placement = place_columns(matrix.weight_type, column_groups)
    scale_type = _choose_scale_type(matrix, placement, dtype, found)
    form = Format(matrix.weight_type, dtype, scale_type, placement.group, has_zeros=_Trait.ASYMMETRIC in found)

    notes = [scales.why_not_compact(form)] if scale_type is ScaleType.FLOAT else []
    if placement.sources is not None:
        notes.append("its columns are in activation order or unaligned, so each call gathers the activations first")
    if refusal := _why_not_quantized(wanted, form, placement, found, options):
        notes.append(f"it keeps 16-bit activations, since {refusal}")
    granted = ActivationFormat.A16 if refusal else wanted
    order = choose_order(form, granted.is_fp8, panels_share_scales=_Trait.SCALES_VARY_IN_A_PANEL not in found)
    spec = MatrixSpec(
        format=replace(form, order=order),
        rows=matrix.rows,
        columns=matrix.columns,
        gated=gated,
        chunks=placement.padded_k // CHUNK_COLUMNS,
        records=0 if scale_type is ScaleType.NONE else placement.groups.shape[1] // form.groups_per_record,
        lead=placement.lead,
        gathered=placement.sources is not None,
        policy=options.policy(granted),
        notes=tuple(notes),
    )
    return spec, placement


def _scan(
    read: Reader, batches: list[slice], dtype: torch.dtype, gated: bool, wants_fp8: bool
) -> tuple[QuantizedMatrix, set[_Finding], Tensor]:
    """The last batch, the traits that any batch has, and the group of each column. Raises on a fault."""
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
        findings.append(_examine(matrix, dtype, rows, wants_fp8))
        if matrix.group_index is not None:
            column_groups.append(matrix.column_groups())
    found = {finding for finding in findings[0] if torch.stack([one[finding] for one in findings]).any()}
    for fault in _Fault:
        if fault in found:
            raise ValueError(f"{fault.value}; the checkpoint is damaged, so download or quantize it again")
    if matrix.weight_type.has_e8m0_scales:
        # `_examine` sees only the scales. An exponent that is out of range is harmless if its block is all zeros.
        spans = {
            _Trait.NEEDS_FP32_SCALES: scales.EXPONENT_SPAN[matrix.weight_type, dtype],
            _Trait.EXPONENTS_EXCEED_FP8: scales.FP8_SPAN,
        }
        for trait, span in spans.items():
            if trait in found and all(scales.spans_at_most(read(batch), span) for batch in batches):
                found.remove(trait)
    return matrix, found, torch.cat(column_groups or [matrix.column_groups()[:1]])


def _examine(matrix: QuantizedMatrix, dtype: torch.dtype, rows: Tensor, wants_fp8: bool) -> dict[_Finding, Tensor]:
    """A boolean tensor for each finding that can apply. They stay on the device, so no batch waits for the GPU."""
    found: dict[_Finding, Tensor] = {}
    if matrix.scales is not None:
        found[_Fault.SCALES] = _is_not_finite(matrix.scales)
        found[_Trait.NEEDS_FP32_SCALES] = scales.need_fp32(matrix, dtype, rows)
        if _may_be_bounded(matrix, dtype):
            found[_Trait.UNBOUNDED_SCALES] = scales.exceed_fma_bounds(matrix.scales)
        if wants_fp8 and matrix.weight_type is WeightType.FP8:
            found[_Trait.SCALES_VARY_IN_A_PANEL] = scales.vary_in_a_panel(matrix.scales, rows)
        if wants_fp8 and matrix.weight_type is WeightType.MXFP4:
            found[_Trait.EXPONENTS_EXCEED_FP8] = scales.exponent_span(matrix.scales) > scales.FP8_SPAN
    if matrix.row_scales is not None:
        found[_Fault.ROW_SCALES] = _is_not_finite(matrix.row_scales)
    if matrix.weight_type.is_e4m3:
        found[_Fault.CODES] = _has_e4m3_nan(matrix.codes)
    if matrix.zeros is not None:
        found[_Trait.ASYMMETRIC] = (matrix.zeros != 2 ** (matrix.weight_type.bits - 1)).any()
        if matrix.weight_type is WeightType.INT4:
            found[_Fault.ZEROS] = matrix.zeros.amax() > 16
    if matrix.group_index is not None:
        found[_Fault.GROUP_INDEX] = ((matrix.group_index < 0) | (matrix.group_index >= matrix.groups)).any()
    return found


def _may_be_bounded(matrix: QuantizedMatrix, dtype: torch.dtype) -> bool:
    return matrix.weight_type is WeightType.INT4 and dtype is torch.bfloat16


def _is_not_finite(values: Tensor) -> Tensor:
    if values.dtype == torch.uint8:  # E8M0
        return values.amax() == 0xFF
    if values.dtype == torch.float8_e4m3fn:
        return _has_e4m3_nan(values.view(torch.uint8))
    return ~values.abs().amax().isfinite()


def _has_e4m3_nan(codes: Tensor) -> Tensor:
    return (codes.amax() == 0xFF) | (codes.view(torch.int8).amax() == 0x7F)


def _signature(matrix: QuantizedMatrix) -> tuple:
    """What all batches of one matrix must agree on."""
    optional = (matrix.scales, matrix.zeros, matrix.row_scales, matrix.group_index)
    sizes = (matrix.weight_type, matrix.rows, matrix.columns, matrix.group_size, matrix.group_offset)
    return *sizes, *(None if tensor is None else (tensor.dtype, tensor.shape[1:]) for tensor in optional)


def _choose_scale_type(
    matrix: QuantizedMatrix, placement: Placement, dtype: torch.dtype, found: set[_Finding]
) -> ScaleType:
    if matrix.scales is None and (matrix.weight_type is WeightType.NVFP4 or matrix.weight_type.has_e8m0_scales):
        raise ValueError(f"{matrix.weight_type.value} weights need their block scales")
    if matrix.scales is None or uses_row_scales(matrix, placement):
        return ScaleType.HALF if _Trait.ASYMMETRIC in found else ScaleType.NONE  # zero points need a record
    if _Trait.NEEDS_FP32_SCALES in found:
        return ScaleType.FLOAT
    if _may_be_bounded(matrix, dtype) and _Trait.UNBOUNDED_SCALES not in found:
        return ScaleType.BOUNDED
    return scales.COMPACT[matrix.weight_type]


def uses_row_scales(matrix: QuantizedMatrix, placement: Placement) -> bool:
    """Whether each row has one group scale, which can then be its row scale. The epilogue applies those, in FP32."""
    return placement.per_row and matrix.row_scales is None


def choose_order(form: Format, takes_fp8: bool, panels_share_scales: bool) -> str:
    """The order of the codes' bits that is quickest to multiply. `takes_fp8` is about the activations."""
    if form.weight_type is WeightType.FP8 and takes_fp8:
        in_blocks = form.scale_type is ScaleType.FLOAT_BLOCK and form.group >= CHUNK_COLUMNS and panels_share_scales
        return "direct" if in_blocks or form.scale_type is ScaleType.NONE else "marlin"
    if form.weight_type not in (WeightType.NVFP4, WeightType.MXFP4):
        return "marlin"
    return "signs" if takes_fp8 else "spread" if form.dtype is torch.bfloat16 else "marlin"


def _why_not_quantized(
    wanted: ActivationFormat, form: Format, placement: Placement, found: set[_Finding], options: Options
) -> str | None:
    """Why this matrix cannot have the 8-bit activations that were asked for, if it cannot."""
    if not wanted.is_quantized:
        return None
    if options.batch_invariant:
        return "rounding only large calls would make results depend on the batch"
    if not wanted.is_fp8:
        return why_not_int8(form, placement.padded_k)
    if form.weight_type is WeightType.MXFP4 and _Trait.EXPONENTS_EXCEED_FP8 in found:
        return _WIDE_EXPONENTS
    return why_not_fp8(form, is_in_order=not placement.lead and placement.sources is None)


def why_not_fp8(form: Format, *, is_in_order: bool) -> str | None:
    """`is_in_order` says that packed column k is column k. The first GEMM of experts quantizes its results so."""
    match form.weight_type:
        case WeightType.FP8 | WeightType.MXFP8:
            if form.group < 32 or not is_in_order:
                return (
                    "its groups, or what its slice leaves of them, are not whole runs of the 32 columns of an FP8 MMA"
                )
        case WeightType.MXFP4:
            if form.has_fp32_scales:
                return _WIDE_EXPONENTS
            if form.group != 32 or not is_in_order:
                return "its slice cuts a group of 32 columns"
        case WeightType.INT4:
            # Each group's accumulators are promoted. With smaller groups that takes longer than 16-bit MMAs would.
            if form.group != FP8_BLOCK or not is_in_order:
                return f"its groups, or what its slice leaves of them, are not whole runs of {FP8_BLOCK} columns"
        case _:
            return "only FP8, MXFP8, MXFP4 and INT4 weights take FP8 ones"
    return None


def why_not_int8(form: Format, padded_k: int) -> str | None:
    if not form.weight_type.is_integer:
        return "only INT4 and INT8 weights take INT8 ones"
    if form.weight_type is WeightType.INT8 and form.has_zeros:
        return "its INT8 codes less their zero points do not fit 8 bits"
    if form.group < 32:
        return "its groups, or what its slice leaves of them, are under the 32 columns of an integer MMA"
    if padded_k > _MAX_INT8_K:
        return f"more than {_MAX_INT8_K} columns could overflow the integer sums"
    return None
