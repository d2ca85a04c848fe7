"""A plain router's GEMM as a torch op, so that a compiled graph can still choose its kernel by the number of tokens.

It is internal: only `layers/router_gemm.py` calls it.
"""

import torch
from torch import Tensor

from moe_quant_plugin.kernels import router_gemm
from moe_quant_plugin.ops import launches
from moe_quant_plugin.ops.library import is_plain_call
from moe_quant_plugin.runtime.gpu import gpu

_library = torch.library.Library("moe_quant", "FRAGMENT")
_library.define("router_logits(Tensor x, Tensor weight, Tensor? bias) -> Tensor")


def has_kernels_layout(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether these are sound operands of a linear layer, with rows that the kernel can load as vectors."""
    if x.dim() != 2 or weight.dim() != 2 or x.shape[1] != weight.shape[1]:
        return False
    if any(one is not None and (one.dtype, one.device) != (x.dtype, x.device) for one in (weight, bias)):
        return False
    if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_contiguous()):
        return False
    offsets = x.data_ptr(), weight.data_ptr(), x.stride(0) * x.itemsize, x.shape[1] * x.itemsize
    is_aligned = not any(offset % router_gemm.VECTOR_BYTES for offset in offsets)
    return is_aligned and x.stride(1) == 1 and weight.is_contiguous()


def _run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.is_cuda and has_kernels_layout(x, weight, bias):
        device = gpu(x.get_device())
        if tile := router_gemm.tile_for(len(x), len(weight), x.shape[1] * x.itemsize, device.card):
            return launches.router_logits(device, x, weight, bias, tile)
    return torch.nn.functional.linear(x, weight, bias)


for _backend in ("CPU", "CUDA"):
    _library.impl("router_logits", _run, _backend)


@torch.library.register_fake("moe_quant::router_logits", lib=_library)
def _fake(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


_op = torch.ops.moe_quant.router_logits.default


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch's `linear`, on our kernel for a few tokens. Load `router_gemm.kernels` for the dtype first."""
    return _run(x, weight, bias) if is_plain_call(x) else _op(x, weight, bias)
