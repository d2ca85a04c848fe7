"""The CUDA-core GEMM for a few rows of plain FP8 operands."""

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import ACTIVATION_DTYPES
from moe_quant_plugin.formats.limits import check_matrix
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels.cards import require_support
from moe_quant_plugin.kernels.mainloops import cuda_cores
from moe_quant_plugin.ops import launches, reference
from moe_quant_plugin.ops.operands import check_devices, expect
from moe_quant_plugin.runtime.gpu import gpu

_library = torch.library.Library("moe_quant", "FRAGMENT")
_library.define(
    "fp8_gemm(Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor? bias, ScalarType out_dtype) -> Tensor"
)


def check(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
    for name, matrix, scales in (("a", a, a_scales), ("b", b, b_scales)):
        is_row_major = matrix.dim() == 2 and (matrix.stride(1) == 1 or matrix.shape[1] == 1 or not len(matrix))
        if matrix.dtype is not torch.float8_e4m3fn or not is_row_major or matrix.device != a.device:
            raise ValueError(
                f"{name} must be a row-major float8_e4m3fn matrix on {a.device}; "
                f"got {matrix.dtype} {list(matrix.shape)} with strides {list(matrix.stride())} on {matrix.device}"
            )
        shape = tuple(scales.shape) if scales.numel() == 1 else (len(matrix), 1)[: max(1, scales.dim())]
        expect(f"{name}_scales, unless it is one number,", scales, torch.float32, shape, a.device)
    if a.shape[1] != b.shape[1] or 0 in b.shape:
        raise ValueError(
            f"a must be [M, K] and b [N, K], with N and K above 0; got {list(a.shape)} and {list(b.shape)}"
        )
    if len(a) > cuda_cores.MAX_TOKENS:
        raise ValueError(
            f"fp8_gemm takes at most {cuda_cores.MAX_TOKENS} rows, and a has {len(a)}; use ops.linear for more"
        )
    if dtype not in ACTIVATION_DTYPES.values():
        raise ValueError(f"out_dtype must be float16 or bfloat16; got {dtype}")
    if bias is not None:
        expect("bias", bias, dtype, (len(b),), a.device)
    check_matrix(1, *b.shape)


def _run(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    check(a, b, a_scales, b_scales, bias, dtype)
    if not a.is_cuda:
        return reference.fp8_gemm(a, b, a_scales, b_scales, bias, dtype)
    device = gpu(a.get_device())
    require_support(device.card.arch, WeightType.FP8, dtype)
    return launches.fp8_gemm(device, a, b, a_scales, b_scales, bias, dtype)


for _backend in ("CPU", "CUDA"):
    _library.impl("fp8_gemm", _run, _backend)


@torch.library.register_fake("moe_quant::fp8_gemm", lib=_library)
def _fake(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    check_devices(a, (b, a_scales, b_scales, bias))
    return a.new_empty(a.shape[0], b.shape[0], dtype=dtype)


def prepare_fp8_gemm(device: torch.device | str = "cuda") -> None:
    """Compile and load every kernel that `fp8_gemm` can need on this device."""
    place = torch.device(device)
    if place.type == "cuda":
        runtime = gpu(torch.cuda.current_device() if place.index is None else place.index)
        dtypes = runtime.card.architecture.dtypes
        runtime.load([cuda_cores.plain_kernel(tile, dtype) for tile in cuda_cores.TILES.values() for dtype in dtypes])


def fp8_gemm(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`(a * a_scales) @ (b * b_scales).T + bias`, for E4M3 a [M, K] and b [N, K] with M up to 4.

    Scales are float32: one number, or one for each row. On a GPU, call `prepare_fp8_gemm` once first.
    """
    result: Tensor = torch.ops.moe_quant.fp8_gemm.default(a, b, a_scales, b_scales, bias, out_dtype)
    return result
