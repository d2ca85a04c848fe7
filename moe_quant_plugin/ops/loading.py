"""What happens once, while a model loads: packing weights, and compiling and loading kernels."""

import torch
from torch import Tensor

from moe_quant_plugin.formats import marlin
from moe_quant_plugin.formats.layout import Layout
from moe_quant_plugin.formats.options import Options
from moe_quant_plugin.formats.packed import PackedMatrix
from moe_quant_plugin.formats.packing import pack_batches
from moe_quant_plugin.formats.quantized import QuantizedMatrix
from moe_quant_plugin.formats.selection import Reader
from moe_quant_plugin.kernels import dispatch
from moe_quant_plugin.kernels.activation import SWIGLU, Activation
from moe_quant_plugin.ops import launches
from moe_quant_plugin.runtime.gpu import gpu


def pack_codes(codes: Tensor, layout: Layout) -> Tensor:
    """Puts codes into the packed order: by a kernel on a GPU, and in torch elsewhere."""
    return (
        launches.repack(gpu(codes.get_device()), codes, layout) if codes.is_cuda else marlin.pack_codes(codes, layout)
    )


def pack(
    matrix: QuantizedMatrix,
    dtype: torch.dtype,
    *,
    gated: bool = False,
    activations: str = "16bit",
    accumulation: str = "auto",
    cuda_core_gemm: str = "auto",
    batch_invariant: bool = False,
    input_scale: float | None = None,
) -> PackedMatrix:
    """Pack a matrix, on its device, for activations of `dtype`.

    `gated` says that its rows are all gate rows, then all up rows, for use as `w13` of `moe`.

    `activations` allows quantizing them where that is faster: "int8" for INT4 and INT8 weights, or "fp8" for FP8
    weights on sm89, sm90 and sm12x, and on Hopper also for MXFP8 and INT4 weights and MXFP4 experts. `moe` needs it on
    both matrices. If this one cannot have it, `layout.notes` says why. With `input_scale`, FP8 activations have that
    static scale, and not a dynamic one.

    `accumulation="fp32"` rules out Turing's FP16 accumulators and, for `w2` of `moe`, rounding each expert's result to
    BF16 before they are added. `cuda_core_gemm`, "on" or "off", forces the choice of kernel for FP8 linear calls of up
    to four rows. With `batch_invariant`, a token's result has the same bits in any batch.
    """
    options = Options(activations, accumulation, cuda_core_gemm, batch_invariant, input_scale)
    return pack_experts(matrix.select, matrix.experts, dtype, gated=gated, **vars(options))


@torch.no_grad()
def pack_experts(
    read: Reader,
    experts: int,
    dtype: torch.dtype,
    *,
    gated: bool = False,
    activations: str = "16bit",
    accumulation: str = "auto",
    cuda_core_gemm: str = "auto",
    batch_invariant: bool = False,
    input_scale: float | None = None,
    reuse_codes: Tensor | None = None,
    reuse_scales: Tensor | None = None,
) -> PackedMatrix:
    """`pack`, without ever holding the whole matrix twice.

    `read(slice)` returns those experts, and is called more than once for each. `reuse_codes` and `reuse_scales`
    are the tensors, experts first, that it reads codes and scales from. Their storage is overwritten with the
    result if it has the result's size; see `code_bytes`.
    """
    options = Options(activations, accumulation, cuda_core_gemm, batch_invariant, input_scale)
    return pack_batches(read, experts, dtype, gated, options, (reuse_codes, reuse_scales), pack_codes)


def prepare_linear(weights: PackedMatrix) -> None:
    """Compile and load every kernel that `linear` can need for these weights."""
    if weights.codes.is_cuda:
        device = gpu(weights.codes.get_device())
        device.load(dispatch.linear_kernels(weights.layout, device.card))


def prepare_moe(w13: PackedMatrix, w2: PackedMatrix, activation: Activation = SWIGLU) -> None:
    """Compile and load every kernel that `moe` can need for these experts and this activation function."""
    if w13.codes.is_cuda:
        device = gpu(w13.codes.get_device())
        device.load(dispatch.moe_kernels(w13.layout, w2.layout, activation.function, device.card))
