"""MiMo-V2's fused FP8 `qkv_proj`: one [q, k, v] slab for each KV head of the full-attention layers."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import ceil_div
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.loading.dialects.options import option
from moe_quant_plugin.loading.errors import NOT_UNDERSTOOD
from moe_quant_plugin.loading.headers import Module
from moe_quant_plugin.loading.scheme import Scheme
from moe_quant_plugin.plain_text import plain_error


def is_mimo(model: Mapping[str, Any]) -> bool:
    return isinstance(kind := model.get("model_type"), str) and kind.startswith("mimo_v2")


def count_slabs(model: Mapping[str, Any], module: str, scheme: Scheme) -> int:
    """How many slabs a module is stored in; 0 if it is an ordinary matrix."""
    is_slabbed = is_mimo(model) and module.endswith(".qkv_proj") and scheme.weight_type is WeightType.FP8
    if not (is_slabbed and scheme.group_size):
        return 0
    slabs = option(model.get("text_config") or model, "num_key_value_heads", int)
    if slabs < 1:
        raise plain_error(f"'num_key_value_heads' in config.json must be positive; got {slabs}. Correct it")
    return slabs


def as_one_grid(model: Mapping[str, Any], name: str, scheme: Scheme, module: Module) -> Module:
    """The module's headers as they would be if its slabs did not each start a grid of blocks."""
    slabs, codes, scales = count_slabs(model, name, scheme), module.get(scheme.codes), module.get(scheme.scales)
    if not (slabs and codes and scales and scheme.block_rows and len(codes.shape) == len(scales.shape) == 2):
        return module
    if scales.shape[0] != slabs * ceil_div(codes.shape[0] // slabs, scheme.block_rows):
        return module
    return module | {
        scheme.scales: scales._replace(shape=(ceil_div(codes.shape[0], scheme.block_rows), scales.shape[1]))
    }


def split_qkv(
    module: str, scheme: Scheme, slabs: int, widths: list[int], tensors: dict[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """q_proj, k_proj and v_proj of these widths, each row with its own scales, so that any cut is exact."""
    codes, scales = tensors[scheme.codes], scheme.read_scales(tensors[scheme.scales])
    block, slab_rows = scheme.block_rows or 1, sum(widths) // slabs
    if len(codes) != sum(widths) or any(width % slabs for width in widths):
        raise plain_error(
            f"{module}.{scheme.codes} is not {slabs} slabs that add up to {widths} rows; {NOT_UNDERSTOOD}"
        )
    row = torch.arange(len(codes), device=codes.device).view(slabs, slab_rows)
    slab_blocks = ceil_div(slab_rows, block)
    has_own_grids = len(scales) == slabs * slab_blocks
    scale_row = row // slab_rows * slab_blocks + row % slab_rows // block if has_own_grids else row // block
    edges = itertools.accumulate((width // slabs for width in widths), initial=0)
    for part, (start, stop) in zip("qkv", itertools.pairwise(edges), strict=True):
        name = f"{module.removesuffix('qkv_proj')}{part}_proj"
        yield f"{name}.{scheme.codes}", codes.view(torch.uint8)[row[:, start:stop].flatten()].view(codes.dtype)
        yield f"{name}.{scheme.scales}", scales[scale_row[:, start:stop].flatten()]
