"""Experts whose tokens an all-to-all has already sorted into one buffer for each."""

import torch
from torch import Tensor

from moe_quant_plugin.formats.limits import check_call
from moe_quant_plugin.kernels import dispatch
from moe_quant_plugin.ops import launches, reference
from moe_quant_plugin.ops.operands import Experts, Routing, check_moe, expect
from moe_quant_plugin.runtime.gpu import gpu


def _all_to(expert: int, rows: int, device: torch.device) -> Routing:
    """The routing that sends every row to one expert, with a weight of 1."""
    ids = torch.full((rows, 1), expert, dtype=torch.int32, device=device)
    return Routing(torch.ones_like(ids, dtype=torch.float32), ids, None, False)


def check_batched(x: Tensor, experts: Experts, counts: Tensor, out: Tensor) -> None:
    w13, w2, device = experts.w13.layout, experts.w2.layout, x.device
    if x.dim() != 3:
        raise ValueError(f"x must be [experts, rows, K]; got {list(x.shape)}")
    buffers = experts.w13.codes.shape[0], x.shape[1]
    expect("x", x, w13.dtype, (*buffers, w13.columns), device)
    expect("out", out, w13.dtype, (*buffers, w2.rows), device)
    expect("counts", counts, torch.int32, buffers[:1], device)
    check_moe(x[0, :0], experts, _all_to(0, 0, device))
    if (x.data_ptr() | out.data_ptr()) % 16:
        raise ValueError("x and out must start on a 16-byte boundary; clone them")
    check_call(buffers[0] * buffers[1], max(w13.rows, w2.rows))


def batched_moe(x: Tensor, experts: Experts, counts: Tensor, expected_rows: int, out: Tensor) -> None:
    """`out[e, :counts[e]]` is expert e's result for `x[e, :counts[e]]`. Other rows are ignored, and are not written.

    `expected_rows`, a typical count, only chooses the tiles. On a GPU, call `prepare_batched` once first.
    """
    check_batched(x, experts, counts, out)
    if x.is_cuda:
        launches.batched_moe(gpu(x.get_device()), x, experts, counts, expected_rows, out)
        return
    for expert, rows in enumerate(counts.clamp(0, x.shape[1]).tolist()):
        out[expert, :rows] = reference.moe(x[expert, :rows], experts, _all_to(expert, rows, x.device))


def prepare_batched(experts: Experts) -> None:
    """Compile and load every kernel that `batched_moe` can need."""
    w13, w2 = experts.w13, experts.w2
    if w13.codes.is_cuda:
        device = gpu(w13.codes.get_device())
        device.load(dispatch.batched_kernels(w13.layout, w2.layout, experts.activation.function, device.card))
