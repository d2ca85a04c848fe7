"""A linear layer that is not quantized, as a torch op, so that a compiled graph can still choose by the tokens.

It is internal: only `layers/plain.py` calls it.
"""

import torch
from torch import Tensor

from moe_quant_plugin.kernels import plain_gemm
from moe_quant_plugin.kernels.params import PlainGemmParams
from moe_quant_plugin.ops.inputs import address
from moe_quant_plugin.ops.library import is_plain_call
from moe_quant_plugin.runtime.device import Device
from moe_quant_plugin.runtime.gpu import gpu

_library = torch.library.Library("moe_quant", "FRAGMENT")
_library.define("plain_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")


def launch(device: Device, x: Tensor, weight: Tensor, bias: Tensor | None, tile: plain_gemm.PlainTile) -> Tensor:
    (m, k), n, kernel = x.shape, len(weight), plain_gemm.kernel(tile, x.dtype)
    out = device.empty((m, n), x.dtype)
    params = PlainGemmParams(
        x=x.data_ptr(),
        weights=weight.data_ptr(),
        bias=address(bias),
        out=out.data_ptr(),
        x_row_bytes=x.stride(0) * x.itemsize,
        m=m,
        n=n,
        vectors=k * x.itemsize // plain_gemm.VECTOR_BYTES,
    )
    device.launch(kernel, tile.grid(m, n), kernel.params.pack(params))
    return out


def has_kernels_layout(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether these are sound operands of a linear layer, with rows that the kernel can load as vectors."""
    if x.dim() != 2 or weight.dim() != 2 or x.shape[1] != weight.shape[1]:
        return False
    if any(one is not None and (one.dtype, one.device) != (x.dtype, x.device) for one in (weight, bias)):
        return False
    if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_contiguous()):
        return False
    offsets = x.data_ptr(), weight.data_ptr(), x.stride(0) * x.itemsize, x.shape[1] * x.itemsize
    is_aligned = not any(offset % plain_gemm.VECTOR_BYTES for offset in offsets)
    return is_aligned and x.stride(1) == 1 and weight.is_contiguous()


def _run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.is_cuda and x.dim() == weight.dim() == 2:
        device = gpu(x.get_device())
        tile = plain_gemm.tile_for(len(x), *weight.shape, weight.dtype, device.card)
        if tile and has_kernels_layout(x, weight, bias):
            return launch(device, x, weight, bias, tile)
    return torch.nn.functional.linear(x, weight, bias)


for _backend in ("CPU", "CUDA"):
    _library.impl("plain_linear", _run, _backend)


@torch.library.register_fake("moe_quant::plain_linear", lib=_library)
def _fake(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


_op = torch.ops.moe_quant.plain_linear.default


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch's `linear`, on our kernel for a few tokens. Load `plain_gemm.kernels` for the dtype first."""
    return _run(x, weight, bias) if is_plain_call(x) else _op(x, weight, bias)
