"""The GEMMs of plain routers on a kernel of ours, where vLLM would call cuBLAS for a few tokens."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import ReplicatedLinear

from moe_quant_plugin.kernels import router_gemm
from moe_quant_plugin.layers import compat
from moe_quant_plugin.ops.router import router_logits
from moe_quant_plugin.runtime.gpu import gpu
from moe_quant_plugin.settings import NAME

NOTE = f"in calls of a few tokens, this router's GEMM runs on {NAME}'s kernel"


def routers_beside(model: nn.Module, experts: Collection[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """The linear layers that make these experts' logits, by name. vLLM links the two only in some models.

    A layer that is mistaken for a router still gets its own result.
    """
    for block_name, block in model.named_modules():
        held = (getattr(child, "routed_experts", None) for child in block.children())
        counts = {one.moe_config.num_logical_experts for one in held if one is not None and one in experts}
        for name, layer in block.named_modules() if counts else ():
            is_named_so = "gate" in name or "router" in name
            if is_named_so and isinstance(layer, ReplicatedLinear) and layer.output_size in counts:
                yield f"{block_name}.{name}", layer


def _gemm(loaded: torch.dtype, layer: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A model may cast its router after we have loaded the kernels for one dtype."""
    return router_logits(x, weight, bias) if weight.dtype == loaded else nn.functional.linear(x, weight, bias)


def take_over(layer: Any) -> bool:
    """Returns False if vLLM has a kernel of its own for this router, or ours would serve no call."""
    if not compat.multiplies_by_cublas(layer):
        return False
    weight, device = layer.weight, gpu(torch.cuda.current_device())
    if weight.dtype not in (*device.card.architecture.dtypes, torch.float32):  # a router may have a dtype of its own
        return False
    row_bytes = layer.input_size * weight.itemsize
    if row_bytes % router_gemm.VECTOR_BYTES or not router_gemm.tile_for(1, len(weight), row_bytes, device.card):
        return False
    device.load(router_gemm.kernels(weight.dtype))
    compat.replace_plain_gemm(layer, partial(_gemm, weight.dtype))
    return True
