"""The layout and size that a matrix gets, found by staging and packing a few rows of typical numbers."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from moe_quant_plugin.formats.layout import PANEL_ROWS
from moe_quant_plugin.formats.limits import check_matrix
from moe_quant_plugin.formats.options import Options
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.loading.scheme import Scheme, TensorKind
from moe_quant_plugin.loading.slices import Span
from moe_quant_plugin.loading.staging import Staging

_MAX_WEIGHTS = 2**26  # three times what the few rows of the widest models come to


class Slice(NamedTuple):
    """One rank's slice of a matrix, in the terms of `Staging`."""

    scheme: Scheme
    parts: tuple[int, ...]
    columns: Span
    first_row: int = 0
    gated: bool = False


def dry_pack(piece: Slice, dtype: torch.dtype, activations: str) -> tuple[MatrixSpec, int]:
    """The layout, and the bytes of one packed matrix."""
    check_matrix(1, sum(piece.parts), piece.columns.total)
    # Dropping whole periods of rows keeps the way in which the parts meet blocks of scales.
    period = math.lcm(PANEL_ROWS, piece.scheme.block_rows or 1)
    parts = [(rows - 1) % period + 1 + period * (rows > period) for rows in piece.parts]
    if sum(parts) * piece.columns.length > _MAX_WEIGHTS:
        raise ValueError(f"{piece.scheme} of this size is too large to try out; learn how it runs by loading it")
    staging = Staging(piece.scheme, 1, parts, piece.columns, dtype, first_row=piece.first_row, gated=piece.gated)
    _fill(staging)
    packed = staging.pack(Options(activations))
    layout = replace(packed.layout, rows=sum(piece.parts))
    row_scales = 0 if packed.row_scales is None else layout.rows * packed.row_scales.element_size()
    columns = 0 if packed.columns is None else packed.columns.nbytes
    return layout, layout.code_bytes + layout.scale_bytes + row_scales + columns


def _fill(staging: Staging) -> None:
    """Scales that differ, as real ones do, and are as precise as their dtype; and any activation order at random."""
    scheme, generator = staging.scheme, torch.Generator().manual_seed(0)
    scales = staging.tensors[TensorKind.SCALES]
    if not scheme.weight_type.has_e8m0_scales:
        scales.copy_((1 + torch.rand(scales.shape, generator=generator)) / 32)
    if scheme.reordered and scheme.group_size:
        order = torch.randperm(staging.columns.total, generator=generator)
        staging.tensors[TensorKind.GROUP_INDEX][:] = order[staging.columns.indices] // scheme.group_size
