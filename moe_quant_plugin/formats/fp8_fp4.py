"""The FP8xFP4 layout: the Marlin layout, with the columns of every 32 in the order that an 8-bit MMA reads them.

    Marlin column     16 s + 8 h + 2 t + e
    holds column      16 e + 4 t + 2 s + h

A word's low four codes are then columns 4 t to 4 t + 3 of a row, and its high four the same from column 16 on.
Its bits are always in the signs order of marlin.py.

The grouped GEMMs need this because their activations arrive in FP8 and in plain order. An MoE layer quantizes its own
activations and permutes them on the way, so its weights keep the Marlin layout.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_quant_plugin.formats import marlin
from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import CHUNK_COLUMNS, FP8_BLOCK, Format, ScaleType
from moe_quant_plugin.formats.limits import check_matrix
from moe_quant_plugin.formats.options import KernelPolicy
from moe_quant_plugin.formats.packed import MatrixSpec, PackedMatrix
from moe_quant_plugin.formats.packing import CodePacker
from moe_quant_plugin.formats.quantized import (
    E2M1_VALUES,
    QuantizedMatrix,
    WeightType,
    join_codes,
    scale_values,
    split_codes,
)
from moe_quant_plugin.formats.scales import FP8_SPAN, decode_scales, encode_scales, spans_at_most, stored_dtype

_MX_GROUP = 32


@dataclass(frozen=True)
class Fp8Fp4Weights:
    """FP4 weights for the grouped GEMMs. Get them from `pack_fp8_fp4`."""

    _packed: PackedMatrix

    @property
    def notes(self) -> tuple[str, ...]:
        """Why these weights take a slower path, if they do."""
        return self._packed.layout.notes


def _select_layout(codes: Tensor, scales: Tensor) -> MatrixSpec:
    if codes.dtype is not torch.uint8 or codes.dim() != 3 or 0 in codes.shape or codes.shape[2] % (FP8_BLOCK // 2):
        raise ValueError(
            f"codes must be uint8 [groups, N, K / 2] with K a multiple of {FP8_BLOCK}, so pad K with zeros if need be; "
            f"got {codes.dtype} {list(codes.shape)}"
        )
    groups, rows, columns = codes.shape[0], codes.shape[1], 2 * codes.shape[2]
    check_matrix(groups, rows, columns)
    group = {torch.float32: FP8_BLOCK, torch.uint8: _MX_GROUP}.get(scales.dtype)
    if group is None or scales.shape != (groups, rows, columns // group) or scales.device != codes.device:
        raise ValueError(
            f"scales must be float32 {[groups, rows, columns // FP8_BLOCK]} or E8M0 bytes "
            f"{[groups, rows, columns // _MX_GROUP]} on {codes.device}; "
            f"got {scales.dtype} {list(scales.shape)} on {scales.device}"
        )
    if not all(scale_values(one).isfinite().all() for one in scales):
        raise ValueError("scales holds a value that is not finite; quantize the weights again")
    scale_type, notes = ScaleType.FLOAT, []
    if group == _MX_GROUP:
        matrix = QuantizedMatrix(
            weight_type=WeightType.MXFP4, columns=columns, codes=codes, scales=scales, group_size=group
        )
        if spans_at_most(matrix, FP8_SPAN):
            scale_type = ScaleType.EXPONENT
        else:
            notes = [f"the exponents in a row span more than the {FP8_SPAN} that FP8 holds, so they scale FP32 sums"]
    form = Format(WeightType.MXFP4, torch.bfloat16, scale_type, group, has_zeros=False)
    return MatrixSpec(
        format=form,
        rows=rows,
        columns=columns,
        gated=False,
        chunks=columns // CHUNK_COLUMNS,
        records=columns // max(group, CHUNK_COLUMNS),
        lead=0,
        gathered=False,
        policy=KernelPolicy(activations=ActivationFormat.FP8),
        notes=tuple(notes),
    )


def pack_groups(codes: Tensor, scales: Tensor, pack_codes: CodePacker) -> Fp8Fp4Weights:
    """`ops.pack_fp8_fp4`, without loading the kernels."""
    if scales.dtype is torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    layout = _select_layout(codes, scales)
    groups, rows = len(codes), marlin.source_rows(layout.rows, False, codes.device)
    packed_codes, records = codes.new_empty(groups, layout.code_bytes), codes.new_empty(groups, layout.scale_bytes)
    row_scales = torch.ones(groups, layout.rows, dtype=torch.float32, device=codes.device)
    for group in range(groups):
        ordered = split_codes(codes[group], 4).reshape(layout.rows, -1, 2, 4, 4).transpose(2, 4)
        words = pack_codes(join_codes(ordered.reshape(1, layout.rows, -1), 4), layout)
        packed_codes[group] = marlin.change_order(words, "signs")[0]
        stored, powers = encode_scales(scales[group, None], layout.format)
        records[group] = marlin.pack_records(stored[:, rows], None, layout)[0]
        if powers is not None:
            row_scales[group] = powers[0]
    return Fp8Fp4Weights(PackedMatrix(layout, packed_codes, records, row_scales))


def dequantize_group(packed: PackedMatrix, group: int) -> Tensor:
    """One group's weights as float32 [N, K]."""
    one, layout, form = packed.select(slice(group, group + 1)), packed.layout, packed.layout.format
    assert one.scales is not None and one.row_scales is not None
    codes = marlin.unpack_codes(marlin.change_order(one.codes, "signs", back=True), layout)
    codes = codes.reshape(layout.rows, -1, 4, 4, 2).transpose(2, 4)
    values = torch.tensor(E2M1_VALUES, dtype=torch.float32, device=codes.device)[codes.int()]
    scales, _ = marlin.unpack_records(one.scales, layout, stored_dtype(form))
    if form.scale_type is ScaleType.EXPONENT:
        scales = scale_values(decode_scales(scales, form))
    return (values.reshape(layout.rows, -1, form.group) * scales[0, ..., None]).flatten(1) * one.row_scales[0, :, None]
