"""From the canonical form to the packed one, a few experts at a time, and back."""

from collections.abc import Callable

import torch
from torch import Tensor

from moe_quant_plugin.formats import marlin
from moe_quant_plugin.formats.columns import Placement, place_columns
from moe_quant_plugin.formats.layout import PANEL_ROWS, Layout, ScaleType, round_up
from moe_quant_plugin.formats.limits import MAX_MATRICES, check_matrix
from moe_quant_plugin.formats.options import Options
from moe_quant_plugin.formats.packed import PackedMatrix
from moe_quant_plugin.formats.quantized import QuantizedMatrix, WeightType, join_codes
from moe_quant_plugin.formats.scales import decode_scales, encode_scales, stored_dtype
from moe_quant_plugin.formats.selection import Reader, select_layout, uses_row_scales

CodePacker = Callable[[Tensor, Layout], Tensor]  # marlin.pack_codes, or the kernel that does the same

_BATCHES = 32  # of experts; the temporary copies of one batch then stay under a tenth of the layer


def code_bytes(
    weight_type: WeightType, rows: int, columns: int, *, group_size: int | None = None, group_offset: int = 0
) -> int:
    """The bytes of one expert's packed codes, unless activation order adds padding."""
    check_matrix(1, rows, columns)
    groups = (torch.arange(columns, device="cpu")[None] + group_offset) // (group_size or columns)
    return round_up(rows, PANEL_ROWS) * place_columns(weight_type, groups).padded_k * weight_type.bits // 8


def _reuse(old: Tensor | None, experts: int, size: int, device: torch.device) -> tuple[Tensor, int]:
    """A uint8 [experts, size] tensor, in `old`'s storage if that fits, and the bytes by which each expert grows."""
    if old is not None and (len(old) != experts or not old.is_contiguous() or old.device != device):
        raise ValueError(
            f"a tensor to reuse must be contiguous on {device} with {experts} experts first; "
            f"got {list(old.shape)} on {old.device}"
        )
    # A storage much larger than the result would stay allocated, unused.
    if old is None or old.storage_offset() or not 1 <= old.untyped_storage().nbytes() / (experts * size) <= 1.02:
        return torch.empty(experts, size, dtype=torch.uint8, device=device), 0
    new = torch.empty(0, dtype=torch.uint8, device=device).set_(old.untyped_storage(), 0, (experts, size), (size, 1))
    return new, size - old.nbytes // experts


def _pack_scales(
    matrix: QuantizedMatrix, layout: Layout, placement: Placement, batch: slice, rows: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """The records and the row scales of one batch."""
    if matrix.scales is None:
        return None, matrix.row_scales
    scales, row_scales = placement.place_groups(matrix.scales, batch), matrix.row_scales
    if uses_row_scales(matrix, placement):
        scales, row_scales = torch.ones_like(scales), scales[..., 0]
    if layout.format.scale_type is ScaleType.NONE:
        return None, row_scales
    stored, powers = encode_scales(scales, layout.format)
    if powers is not None:
        row_scales = powers if row_scales is None else powers * row_scales
    zeros = None
    if layout.format.has_zeros and matrix.zeros is not None:
        zeros = placement.place_groups(matrix.zeros, batch)[:, rows]
    return marlin.pack_records(stored[:, rows], zeros, layout), row_scales


def _batches(experts: int, count: int) -> list[slice]:
    step = max(1, experts // count)
    return [slice(first, min(first + step, experts)) for first in range(0, experts, step)]


def pack_batches(
    read: Reader,
    experts: int,
    dtype: torch.dtype,
    gated: bool,
    options: Options,
    reuse: tuple[Tensor | None, Tensor | None],
    pack_codes: CodePacker,
) -> PackedMatrix:
    """`ops.pack_experts`. `reuse` is the tensors whose storage may receive the codes and the scales."""
    if not 1 <= experts <= MAX_MATRICES:
        raise ValueError(f"there must be at least one expert to pack, and at most {MAX_MATRICES:,}; got {experts:,}")
    layout, placement = select_layout(read, _batches(experts, _BATCHES), dtype, gated, options)
    batches = _batches(experts, _BATCHES * (2 if layout.gathered else 1))  # reordering takes more copies
    device, bits = placement.groups.device, layout.format.weight_type.bits

    # Writing in place must not overtake reading: go backwards if experts grow, forwards if they shrink.
    codes, growth = _reuse(reuse[0], experts, layout.code_bytes, device)
    scales = row_scales = None
    if layout.scale_bytes:
        scales, scale_growth = _reuse(reuse[1], experts, layout.scale_bytes, device)
        if growth * scale_growth < 0:
            scales, scale_growth = torch.empty_like(scales), 0
        growth += scale_growth
    rows = marlin.source_rows(layout.rows, gated, device)
    for batch in reversed(batches) if growth > 0 else batches:
        matrix = read(batch)
        records, factors = _pack_scales(matrix, layout, placement, batch, rows)
        if factors is not None:
            if row_scales is None:
                row_scales = torch.empty(experts, layout.rows, dtype=torch.float32, device=device)
            row_scales[batch] = factors
        codes[batch] = pack_codes(placement.place_codes(matrix.codes, bits, batch), layout)
        if scales is not None and records is not None:
            scales[batch] = records
    input_scale = None
    if layout.policy.activations.is_fp8 and options.input_scale is not None:
        input_scale = torch.full((1,), options.input_scale, dtype=torch.float32, device=device)
    return PackedMatrix(layout, codes, scales, row_scales, placement.packed_sources(experts), input_scale)


def unpack(packed: PackedMatrix) -> QuantizedMatrix:
    """The matrix that the kernels compute with, in the checkpoint's row and column order."""
    layout, form = packed.layout, packed.layout.format
    experts, device = len(packed.codes), packed.codes.device
    codes = marlin.unpack_codes(packed.codes, layout)
    if packed.columns is None:
        positions = torch.arange(layout.lead, layout.lead + layout.columns, device=device).expand(experts, -1)
        codes = codes[..., layout.lead : layout.lead + layout.columns]
    else:
        positions = packed.columns.argsort(-1)[:, -layout.columns :]  # padding sorts first
        codes = codes.gather(-1, positions[:, None].expand(-1, layout.rows, -1))
    scales = zeros = group_index = None
    if packed.scales is not None:
        stored, zeros = marlin.unpack_records(packed.scales, layout, stored_dtype(form))
        scales = decode_scales(stored, form)
        group_index = (positions // form.group).clamp(max=stored.shape[-1] - 1).int()
    return QuantizedMatrix(
        weight_type=form.weight_type,
        columns=layout.columns,
        codes=join_codes(codes, form.weight_type.bits),
        scales=scales,
        zeros=zeros,
        group_index=group_index,
        row_scales=packed.row_scales,
    )
