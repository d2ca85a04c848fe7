"""Linear layers that are not quantized, on kernels of ours where vLLM would call cuBLAS for a few tokens."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear

from moe_quant_plugin.kernels import cards, plain_gemm
from moe_quant_plugin.layers import compat
from moe_quant_plugin.ops.plain import plain_linear
from moe_quant_plugin.runtime.gpu import gpu
from moe_quant_plugin.settings import NAME

NOTE = f"in calls of a few tokens, this layer's GEMM runs on {NAME}'s kernel"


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


def linear_layers(model: nn.Module, arch: int) -> Iterator[tuple[str, nn.Module]]:
    """All of them, by name, on a card where our kernels are known to beat cuBLAS with large matrices too."""
    if cards.architecture(arch).has_wgmma:
        yield from ((name, layer) for name, layer in model.named_modules() if isinstance(layer, LinearBase))


def _gemm(loaded: torch.dtype, layer: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A model may cast a layer after we have loaded the kernels for one dtype."""
    return plain_linear(x, weight, bias) if weight.dtype == loaded else nn.functional.linear(x, weight, bias)


def take_over(layer: Any) -> bool:
    """Returns False if vLLM would not give this layer to cuBLAS, or if our kernels would not serve even one token."""
    if not compat.multiplies_by_cublas(layer):
        return False
    dtype, (n, k), device = layer.weight.dtype, layer.weight.shape, gpu(torch.cuda.current_device())
    if dtype not in (*device.card.architecture.dtypes, torch.float32):  # a router may have a dtype of its own
        return False
    if k * dtype.itemsize % plain_gemm.VECTOR_BYTES or not plain_gemm.tile_for(1, n, k, dtype, device.card):
        return False
    device.load(plain_gemm.kernels(device.card, dtype))
    compat.replace_plain_gemm(layer, partial(_gemm, dtype))
    return True
