"""Unquantized experts, under the names and signatures of vLLM's compiled CPU ops."""

import torch
from torch import Tensor
from torch.nn import functional

__all__ = ["cpu_fused_moe", "cpu_prepack_moe_weight"]


def cpu_prepack_moe_weight(weight: Tensor, isa: str) -> Tensor:
    return weight.data


def cpu_fused_moe(
    out: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    activation: str,
    isa: str,
    already_weighted: bool = False,
) -> None:
    """Every expert sees every token, so that no shape depends on the routing and Dynamo can trace this."""
    if activation != "silu" or w13_bias is not None or w2_bias is not None or already_weighted:
        raise NotImplementedError("on the CPU engine, unquantized experts must be plain SwiGLU; use a GPU")
    total = torch.zeros_like(out, dtype=torch.float32)
    for expert in range(len(w13)):
        gate, up = functional.linear(x, w13[expert]).chunk(2, -1)
        share = (weights * (ids == expert)).sum(-1, keepdim=True)
        total += share * functional.linear(functional.silu(gate) * up, w2[expert])
    out.copy_(total)
