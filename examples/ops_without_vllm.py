"""Read a linear layer and a layer of experts from a checkpoint, and run both through the ops. vLLM is not imported.

Without a folder, a small GPTQ checkpoint is written first. A GPU runs the CUDA kernels, and a CPU the plain-torch
reference.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import silu

from moe_quant_plugin import ops
from moe_quant_plugin.loading import read_layer
from moe_quant_plugin.testing.formats import FORMATS

LINEAR, EXPERTS = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.experts"
TOKENS, TOP_K = 5, 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write_sample(folder: Path, hidden: int = 512, width: int = 256, experts: int = 8) -> Path:
    gptq, shapes = FORMATS["gptq-int4"], {LINEAR: (hidden, hidden)}
    tensors: dict[str, Tensor] = {}
    for expert in (f"{EXPERTS}.{number}" for number in range(experts)):
        shapes[f"{expert}.gate_proj"] = shapes[f"{expert}.up_proj"] = (width, hidden)
        shapes[f"{expert}.down_proj"] = (hidden, width)
    for module, (n, k) in shapes.items():
        stored, _ = gptq.quantize(torch.randn(n, k) / k**0.5, module)
        tensors |= {f"{module}.{suffix}": tensor.contiguous() for suffix, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": gptq.config}))
    return folder


def random_tokens(matrix: ops.QuantizedMatrix) -> Tensor:
    """MXFP4's scales need the range of BF16."""
    dtype = torch.bfloat16 if matrix.weight_type is ops.WeightType.MXFP4 else torch.float16
    return torch.randn(TOKENS, matrix.columns, dtype=dtype, device=DEVICE)


def report(name: str, result: Tensor, exact: Tensor) -> None:
    print(
        f"{name} on {DEVICE}: shape {list(result.shape)}, relative error {(result - exact).norm() / exact.norm():.1e}"
    )


def run_linear(folder: Path, name: str) -> None:
    matrix = read_layer(folder, name).to(DEVICE)
    x = random_tokens(matrix)
    packed = ops.pack(matrix, x.dtype)
    ops.prepare_linear(packed)
    report("linear", ops.linear(x, packed), x.float() @ matrix.dequantize()[0].T)


def run_experts(folder: Path, name: str) -> None:
    gate_up, down = (read_layer(folder, f"{name}.{matrix}").to(DEVICE) for matrix in ("gate_up_proj", "down_proj"))
    x = random_tokens(gate_up)
    w13, w2 = ops.pack(gate_up, x.dtype, gated=True), ops.pack(down, x.dtype)
    ops.prepare_moe(w13, w2)
    weights, ids = torch.randn(TOKENS, down.experts, device=DEVICE).softmax(-1).topk(TOP_K)

    exact = torch.zeros(TOKENS, down.rows, device=DEVICE)
    for token, chosen in enumerate(ids.tolist()):
        for weight, expert in zip(weights[token], chosen, strict=True):
            first, second = (matrix.select(slice(expert, expert + 1)).dequantize()[0] for matrix in (gate_up, down))
            gate, up = (first @ x[token].float()).chunk(2)
            exact[token] += weight * (second @ (silu(gate) * up))
    report("moe", ops.moe(x, w13, w2, weights, ids), exact)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="a quantized checkpoint")
    parser.add_argument("--linear", default=LINEAR, help="default: %(default)s; '' if only the experts are quantized")
    parser.add_argument("--experts", default=EXPERTS, help="default: %(default)s")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        source = arguments.folder or write_sample(Path(scratch))
        try:
            if arguments.linear:
                run_linear(source, arguments.linear)
            run_experts(source, arguments.experts)
        except ValueError as error:
            sys.exit(str(error))
