"""Which rows and columns of the stored tensors belong to this rank."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from moe_quant_plugin.formats.columns import ALIGNMENT
from moe_quant_plugin.formats.layout import ceil_div
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.loading.scheme import Scheme

_GPT_OSS_UNIT = 32  # its loader splits the experts' width into whole MXFP4 blocks
_BLOCK_UNIT = 16  # so many gate rows, and up rows, share a block scale in the packed layout


class Span(NamedTuple):
    """`length` of a stored tensor's `total` rows or columns."""

    start: int
    length: int
    total: int

    @property
    def indices(self) -> slice:
        return slice(self.start, self.start + self.length)


def split_evenly(total: int, rank: int, ranks: int, unit: int) -> Span:
    """Equal shares of whole units. The last ranks get what is left, which may be nothing."""
    share = ceil_div(total, ranks * unit) * unit
    start = min(rank * share, total)
    return Span(start, min(share, total - start), total)


def expert_share(first: Scheme, total: int, rank: int, ranks: int, *, gpt_oss: bool) -> tuple[Span, Span]:
    """A rank's share of the experts' width, and what it stages: the same, or one unit of zeros if it has none."""
    # Shares of whole units stay on the fast path even where an even split would not.
    unit = _GPT_OSS_UNIT if gpt_oss else _BLOCK_UNIT if (first.block_rows or 1) > 1 else ALIGNMENT
    share = split_evenly(total, rank, ranks, unit)
    return share, share if share.length else Span(0, unit, unit)


def cuts_a_group(
    scheme: Scheme, parts: Sequence[int], columns: int, *, splits_rows: bool, splits_columns: bool
) -> bool:
    """Whether the edge of a part, or of a rank's slice, lies inside a group, a block or a packed word.

    vLLM's loaders slice each tensor in proportion, so they refuse such a layer, or give it other scales.
    `parts` has the rows of each of a rank's parts, and `columns` is their width.
    """
    bits = scheme.weight_type.bits
    row_unit = math.lcm(scheme.block_rows or 1, 32 // bits if scheme.zeros else 1)
    column_unit = math.lcm(scheme.group_size or 1, (32 if scheme.weight_type.is_integer else 8) // bits)
    followed = parts if splits_rows else parts[:-1]
    return any(rows % row_unit for rows in followed) or (splits_columns and columns % column_unit > 0)


def is_refined_exactly(scheme: Scheme, hidden: int, width: int) -> bool:
    """Whether vLLM serves FP8 experts whose blocks a rank's `width` cuts. It repeats scales down to blocks of 32."""
    is_in_blocks = scheme.weight_type is WeightType.FP8 and scheme.group_size is not None
    return is_in_blocks and math.gcd(scheme.block_rows or 1, scheme.group_size or 1, hidden, width) >= 32
