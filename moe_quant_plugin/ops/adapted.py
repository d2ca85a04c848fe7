"""Routed experts with a LoRA adapter, which adds to the first GEMM's result and reads the activation's output."""

from torch import Tensor

from moe_quant_plugin.kernels import dispatch
from moe_quant_plugin.ops import launches, reference
from moe_quant_plugin.ops.operands import Experts, Routing, check_moe, expect
from moe_quant_plugin.runtime.gpu import gpu


def adapted_moe(x: Tensor, experts: Experts, routing: Routing, addend: Tensor) -> tuple[Tensor, Tensor]:
    """`ops.moe` with `addend` added to the first GEMM's result. Also returns the activation function's output.

    Both have a row for each entry of `routing.ids`. `addend` has all gate columns before all up columns. The output
    is zero where the id names no expert here. On a GPU, call `prepare_adapted` once first.
    """
    check_moe(x, experts, routing)
    expect("addend", addend, x.dtype, (routing.ids.numel(), experts.w13.layout.rows), x.device)
    if x.is_cuda:
        return launches.adapted_moe(gpu(x.get_device()), x, experts, routing, addend)
    return reference.adapted_moe(x, experts, routing, addend)


def prepare_adapted(experts: Experts) -> None:
    """Compile and load every kernel that `adapted_moe` can need."""
    w13, w2 = experts.w13, experts.w2
    if w13.codes.is_cuda:
        device = gpu(w13.codes.get_device())
        device.load(dispatch.adapted_kernels(w13.layout, w2.layout, experts.activation.function, device.card))
