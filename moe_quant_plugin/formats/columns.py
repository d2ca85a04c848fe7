"""Where a matrix's columns go, so that each run of 16, 32, 64 or 128 packed columns has one scale.

Most matrices keep their order. A slice that cuts a group gets smaller groups, which repeat a scale, or a few
columns of padding in front. What fits neither, such as activation order, is sorted by group, and the op then
gathers its activations into that order.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_quant_plugin.formats.layout import CHUNK_COLUMNS, round_up
from moe_quant_plugin.formats.quantized import WeightType, join_codes, split_codes

ALIGNMENT = 8  # activations are loaded 16 bytes at a time
_GROUP_SIZES = {WeightType.NVFP4: (16,), WeightType.MXFP4: (32, 16), WeightType.MXFP8: (32, 16)}


@dataclass(frozen=True)
class Placement:
    """Maps a matrix's columns and groups to packed ones. The tensors have a row for each expert, or one for all."""

    group: int  # packed columns that share a scale
    padded_k: int  # packed columns, padding included
    lead: int  # packed columns of padding before column 0
    per_row: bool  # a row has one scale, so one record serves all chunks
    groups: Tensor  # the checkpoint's group for each packed group
    sources: Tensor | None  # the checkpoint's column for each packed column, -1 for padding; None if in order

    def place_codes(self, codes: Tensor, bits: int, experts: slice) -> Tensor:
        """Bytes [E, N, columns * bits / 8] to [E, N, padded_k * bits / 8]. Padding is multiplied by zeros."""
        if self.sources is not None:
            sources = _rows_of(self.sources, experts).clamp(min=0)
            return join_codes(_take(split_codes(codes, bits), sources), bits)
        before = self.lead * bits // 8
        after = self.padded_k * bits // 8 - before - codes.shape[-1]
        return pad(codes, (before, after)) if before or after else codes

    def place_groups(self, values: Tensor, experts: slice) -> Tensor:
        """Scales or zero points [E, N, G] in packed order."""
        groups = _rows_of(self.groups, experts)
        if values.dtype.itemsize == 1:  # torch gathers no 8-bit floats
            return _take(values.view(torch.uint8), groups).view(values.dtype)
        return _take(values, groups)

    def packed_sources(self, experts: int) -> Tensor | None:
        return None if self.sources is None else self.sources.int().expand(experts, -1).contiguous()


def _rows_of(table: Tensor, experts: slice) -> Tensor:
    return table if len(table) == 1 else table[experts]


def _take(values: Tensor, index: Tensor) -> Tensor:
    return values.gather(-1, index[:, None].expand(*values.shape[:2], -1))


def place_columns(weight_type: WeightType, column_groups: Tensor) -> Placement:
    """The placement with the fewest bytes, given the group of each column as int64 [E or 1, K]."""
    columns = column_groups.shape[1]
    sizes = _GROUP_SIZES.get(weight_type, (128, 64, 32, 16))
    starts = ((column_groups[:, 1:] != column_groups[:, :-1]).any(0).nonzero().flatten() + 1).tolist()

    def cost(group: int, padded_k: int) -> float:
        """The bits of a row, with 16 for each scale."""
        return padded_k * (weight_type.bits + 16 / group)

    leads = {group: -starts[0] % group if starts else 0 for group in sizes}
    in_order = {
        group: round_up(lead + columns, CHUNK_COLUMNS)
        for group, lead in leads.items()
        if columns % ALIGNMENT == 0 and lead % ALIGNMENT == 0 and all((at + lead) % group == 0 for at in starts)
    }
    if in_order:
        group = min(in_order, key=lambda group: cost(group, in_order[group]))
        padded_k, lead, sources = in_order[group], leads[group], None
        first_columns = (torch.arange(0, padded_k, group, device=column_groups.device) - lead).clamp(0, columns - 1)
        groups = column_groups[:, first_columns]
    else:
        counts = column_groups.new_zeros(len(column_groups), int(column_groups.max()) + 1)
        counts.scatter_add_(1, column_groups, torch.ones_like(column_groups))
        padded_ks = {g: round_up(int(((counts + g - 1) // g).sum(1).max()) * g, CHUNK_COLUMNS) for g in sizes}
        group = min(sizes, key=lambda group: cost(group, padded_ks[group]))
        padded_k, lead = padded_ks[group], 0
        sources = _sort_by_group(column_groups, counts, group, padded_k)
        groups = column_groups.gather(1, sources[:, ::group].clamp(min=0))
    if not starts and weight_type not in _GROUP_SIZES:
        return Placement(max(sizes), padded_k, lead, True, groups[:, :1], sources)
    return Placement(group, padded_k, lead, False, groups, sources)


def _sort_by_group(column_groups: Tensor, counts: Tensor, group: int, padded_k: int) -> Tensor:
    """The source of each packed column, with the columns of each group together and padded to whole packed groups."""
    padding = -counts % group
    padding_before = padding.cumsum(1) - padding
    sorted_groups, order = column_groups.sort(dim=1, stable=True)
    positions = torch.arange(order.shape[1], device=order.device) + padding_before.gather(1, sorted_groups)
    return order.new_full((len(order), padded_k), -1).scatter_(1, positions, order)
