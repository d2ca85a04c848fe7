"""Quantize a linear layer and a layer of experts to 4 bits, and run both through the ops. vLLM is not imported.

A GPU runs the CUDA kernels, and a CPU the plain-torch reference.
"""

import torch
from torch import Tensor
from torch.nn.functional import silu

from moe_quant_plugin import ops

TOKENS, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, GROUP = 5, 512, 256, 8, 2, 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.float16


def quantize(weights: Tensor) -> ops.QuantizedMatrix:
    """Quantize [experts, N, K] to symmetric INT4, with a scale for each group along K."""
    groups = weights.unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / 7).to(DTYPE)
    codes = ((groups / scales[..., None]).round() + 8).to(torch.uint8).flatten(-2)
    return ops.QuantizedMatrix(
        weight_type=ops.WeightType.INT4,
        columns=weights.shape[-1],
        codes=codes[..., 0::2] | codes[..., 1::2] << 4,
        scales=scales,
        group_size=GROUP,
    )


def random_weights(experts: int, n: int, k: int) -> ops.QuantizedMatrix:
    return quantize(torch.randn(experts, n, k, device=DEVICE) / k**0.5)


def report(name: str, result: Tensor, exact: Tensor) -> None:
    print(
        f"{name} on {DEVICE}: shape {list(result.shape)}, relative error {(result - exact).norm() / exact.norm():.1e}"
    )


def run_linear(x: Tensor) -> None:
    matrix = random_weights(1, INTERMEDIATE, HIDDEN)
    packed = ops.pack(matrix, DTYPE)
    ops.prepare_linear(packed)
    report("linear", ops.linear(x, packed), x.float() @ matrix.dequantize()[0].T)


def run_experts(x: Tensor) -> None:
    gate_up, down = random_weights(EXPERTS, 2 * INTERMEDIATE, HIDDEN), random_weights(EXPERTS, HIDDEN, INTERMEDIATE)
    w13, w2 = ops.pack(gate_up, DTYPE, gated=True), ops.pack(down, DTYPE)
    ops.prepare_moe(w13, w2)
    weights, ids = torch.randn(TOKENS, EXPERTS, device=DEVICE).softmax(-1).topk(TOP_K)

    gate, up = torch.einsum("th,tknh->tkn", x.float(), gate_up.dequantize()[ids]).chunk(2, -1)
    exact = torch.einsum("tk,tkn,tkhn->th", weights, silu(gate) * up, down.dequantize()[ids])
    report("moe", ops.moe(x, w13, w2, weights, ids), exact)


if __name__ == "__main__":
    torch.manual_seed(0)
    tokens = torch.randn(TOKENS, HIDDEN, dtype=DTYPE, device=DEVICE)
    run_linear(tokens)
    run_experts(tokens)
