"""The FP8xFP4 grouped GEMMs: their torch.library ops, their checks, and the functions that call them."""

import warnings
from typing import Any

import torch
from torch import Tensor

from moe_quant_plugin.formats.fp8_fp4 import Fp8Fp4Weights, pack_groups
from moe_quant_plugin.formats.layout import FP8_BLOCK
from moe_quant_plugin.formats.limits import check_call
from moe_quant_plugin.formats.packed import MatrixSpec, PackedMatrix
from moe_quant_plugin.kernels import cards, dispatch, specs
from moe_quant_plugin.kernels.specs import GemmSpec
from moe_quant_plugin.ops import launches, reference
from moe_quant_plugin.ops.loading import pack_codes
from moe_quant_plugin.ops.operands import check_devices, check_packed, expect
from moe_quant_plugin.runtime.gpu import gpu

_ALIGNMENT = 128  # on which the contiguous form's groups are expected to start, and so the M that it plans for

_library = torch.library.Library("moe_quant", "FRAGMENT")
_library.define(
    "grouped_gemm(Tensor(a!) out, Tensor a, Tensor a_scales, Tensor index, bool masked, SymInt expected_rows,"
    " str layout, Tensor codes, Tensor scales, Tensor row_scales) -> ()"
)


def check_grouped(
    out: Tensor, a: Tensor, a_scales: Tensor, index: Tensor, spec: GemmSpec, packed: PackedMatrix
) -> None:
    layout, groups, device = packed.layout, packed.codes.shape[0], a.device
    masked = spec is specs.MASKED
    if a.dim() != 2 + masked:
        raise ValueError(f"a must be {'[groups, rows, K]' if masked else '[rows, K]'}; got {list(a.shape)}")
    rows = (groups, a.shape[1]) if masked else (a.shape[0],)
    check_packed("weights", packed, groups, device)
    expect("a", a, torch.float8_e4m3fn, (*rows, layout.columns), device)
    expect("out", out, torch.bfloat16, (*rows, layout.rows), device)
    expect("counts" if masked else "group_ids", index, torch.int32, rows[:1], device)
    shape = (*rows, layout.columns // FP8_BLOCK)
    if a_scales.dtype is not torch.float32 or a_scales.shape != shape or a_scales.device != device:
        raise ValueError(
            f"a_scales must be torch.float32 {list(shape)} on {device}; "
            f"got {a_scales.dtype} {list(a_scales.shape)} on {a_scales.device}"
        )
    first_read, first_written, size = a.data_ptr(), out.data_ptr(), a.numel()
    if (first_read | first_written) % 16:
        raise ValueError("a and out must start on a 16-byte boundary; clone them")
    if -out.nbytes < first_written - first_read < size:
        raise ValueError("out overlaps a, which is still being read as results are written; give it memory of its own")
    if max(a_scales.stride()) >= 2**32:
        raise ValueError(f"a_scales must have strides below 2^32; got {list(a_scales.stride())}. Clone it")
    check_call(size // layout.columns, layout.rows)


def _grouped_gemm(
    out: Tensor,
    a: Tensor,
    a_scales: Tensor,
    index: Tensor,
    masked: bool,
    expected_rows: int,
    key: str,
    *tensors: Tensor,
) -> None:
    packed, spec = PackedMatrix(MatrixSpec.from_key(key), *tensors), specs.MASKED if masked else specs.CONTIGUOUS
    check_grouped(out, a, a_scales, index, spec, packed)
    if not a.is_cuda:
        return reference.grouped(a, a_scales, packed, index, out)
    device = gpu(a.get_device())
    plan = dispatch.grouped_plan(key, spec, device.card, packed.codes.shape[0], expected_rows)
    return launches.grouped(device, a, a_scales, packed, index, out, plan)


for _backend in ("CPU", "CUDA"):
    _library.impl("grouped_gemm", _grouped_gemm, _backend)


@torch.library.register_fake("moe_quant::grouped_gemm", lib=_library)
def _grouped_gemm_fake(out: Tensor, *arguments: Any) -> None:
    check_devices(out, arguments)


def _call(
    a: Tensor, a_scales: Tensor, weights: Fp8Fp4Weights, index: Tensor, masked: bool, rows: int, out: Tensor | None
) -> Tensor:
    if not isinstance(weights, Fp8Fp4Weights):
        raise TypeError(f"weights must come from ops.pack_fp8_fp4; got {type(weights).__name__}")
    packed = weights._packed
    if out is None:
        out = a.new_empty((*a.shape[:-1], packed.layout.rows), dtype=torch.bfloat16)
    tensors = packed.codes, packed.scales, packed.row_scales
    torch.ops.moe_quant.grouped_gemm.default(out, a, a_scales, index, masked, rows, packed.layout.key, *tensors)
    return out


@torch.no_grad()
def pack_fp8_fp4(codes: Tensor, scales: Tensor) -> Fp8Fp4Weights:
    """Pack E2M1 weights for the grouped GEMMs, on their device, and load the kernels.

    `codes` is uint8 [groups, N, K / 2], with the even column in the low nibble. `scales` is float32
    [groups, N, K / 128], or E8M0 bytes [groups, N, K / 32]. It warns if the weights need a slower path to stay exact.
    """
    if codes.is_cuda:
        cards.require_hopper(gpu(codes.get_device()).card)
    weights = pack_groups(codes, scales, pack_codes)
    for note in weights.notes:
        warnings.warn(f"These weights take a slower, exact path: {note}.", stacklevel=3)
    if codes.is_cuda:
        device = gpu(codes.get_device())
        device.load(dispatch.grouped_kernels(weights._packed.layout, device.card))
    return weights


def grouped_gemm_contiguous(
    a: Tensor, a_scales: Tensor, weights: Fp8Fp4Weights, group_ids: Tensor, out: Tensor | None = None
) -> Tensor:
    """`out[m] = a[m] @ W[group_ids[m]].T` in BF16, for E4M3 `a` [M, K] with `a_scales` [M, K / 128].

    Rows whose id names no group, such as -1, are not written. Any order of rows gives the right result; the fast
    one is by group, with each group starting on a multiple of 128.
    """
    return _call(a, a_scales, weights, group_ids, False, _ALIGNMENT, out)


def grouped_gemm_masked(
    a: Tensor, a_scales: Tensor, weights: Fp8Fp4Weights, counts: Tensor, expected_rows: int, out: Tensor | None = None
) -> Tensor:
    """`out[g, :counts[g]] = a[g, :counts[g]] @ W[g].T` in BF16, for E4M3 `a` [groups, M, K] with `a_scales`
    [groups, M, K / 128].

    The other rows are not written. `counts` is read on the device, so a CUDA graph may change it; `expected_rows`, a
    typical count, only chooses the tile.
    """
    return _call(a, a_scales, weights, counts, True, expected_rows, out)
