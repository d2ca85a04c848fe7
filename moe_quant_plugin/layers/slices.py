"""Which rows and columns of the stored tensors belong to this rank."""

from typing import Any

import torch
from torch import nn

from moe_quant_plugin.formats.columns import ALIGNMENT
from moe_quant_plugin.formats.layout import ceil_div
from moe_quant_plugin.loading.scheme import Scheme
from moe_quant_plugin.loading.staging import Span

_GPT_OSS_UNIT = 32  # its loader splits the experts' width into whole MXFP4 blocks
_BLOCK_UNIT = 16  # so many gate rows, and up rows, share a block scale in the packed layout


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


def _rows_taken(layer: Any, shard: Any, first: int, length: int) -> Span:
    """Let the layer load a bias that counts the rows, and see which ones it takes."""
    rows = sum(layer.output_partition_sizes)
    probe = nn.Parameter(torch.full((rows,), -1, dtype=torch.int64, device="cpu"), requires_grad=False)
    vars(probe)["output_dim"] = 0
    counting = torch.arange(length * layer.tp_size, device="cpu")
    layer.weight_loader(probe, counting, *([] if shard is None else [shard]))
    taken = probe.data[first : first + length]
    start = int(taken[0])
    if not torch.equal(taken, counting[start : start + length]):
        raise ValueError(f"moe_quant cannot split a {type(layer).__name__}; serve this model without it")
    return Span(start, length, start + length)


def column_parallel_rows(layer: Any) -> dict[Any, Span]:
    """The rows of each of a column-parallel layer's shards.

    Subclasses replicate some shards, such as KV heads, by rules of their own, so the layer's loader is asked.
    """
    spans, first, rank = {}, 0, layer.tp_rank
    for shard, length in zip(getattr(layer, "shard_ids", [None]), layer.output_partition_sizes, strict=False):
        if not length:
            spans[shard] = Span(0, 0, 0)
            continue
        try:
            layer.tp_rank = layer.tp_size - 1
            total = _rows_taken(layer, shard, first, length).total
        finally:
            layer.tp_rank = rank
        spans[shard] = _rows_taken(layer, shard, first, length)._replace(total=total)
        first += length
    return spans
