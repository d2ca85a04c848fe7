"""Whole engines that quantize a BF16 checkpoint as they load it.

Its weights lie on the form's grid, so that quantizing loses nothing and the usual limit on the logits holds.
"""

from unittest import mock

import pytest
import torch

from engine_checks import LIMIT, Run, engine_options
from moe_quant_plugin.testing import models, write_checkpoint

BATCHES = [[31, 16], [2]]
SIXTEEN_BITS = {"additional_config": {"moe_quant": {"activations": "16bit", "fallback": "never"}}}


def on_fp8_grid(matrix):
    """Clipped, so that every block and every slice has the largest code, and gets the same power of two."""
    scale = (2 * matrix.std() / 448).log2().round().exp2()
    return (matrix / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def on_fp4_grid(matrix):
    """Whole numbers up to 4, times a power of two for each row."""
    scales = (matrix.abs().amax(1, keepdim=True) / 4).log2().round().exp2()
    return (matrix / scales).round().clamp(-4, 4) * scales


def write(folder, architecture, grid, quantization=None, **options):
    build = models.build_model

    def build_on_grid(*arguments):
        model = build(*arguments)
        for _, matrix in models.matrices(model):
            matrix.copy_(grid(matrix))
        return model

    with mock.patch.object(models, "build_model", build_on_grid):
        return write_checkpoint(folder, architecture, quantization, **options)


def run(engines, folder, option, *, compiled=False, mla=False, job=None, **more):
    options = engine_options(engines.device, compiled=compiled, mla=mla) | SIXTEEN_BITS | more
    done = Run(engines, folder, options | {"quantization_config": option}, batches=BATCHES, **(job or {}))
    assert done.worst_error < LIMIT
    return done


@pytest.mark.cpu_engine
def test_two_ranks_agree_on_their_scales_and_inspect_foretells_their_memory(engines, tmp_path):
    """With MLA and shared experts, from two files that each hold half of every layer."""
    folder = write(tmp_path, "deepseek_v3", on_fp8_grid, shards=2)
    option = {"linear": "fp8_per_block", "moe": "fp8_per_tensor", "ignore": ["*.0.mlp.down_proj"]}
    done = run(engines, folder, option, mla=True, tensor_parallel_size=2)
    assert {"routed_experts", "fused_qkv_a_proj", "kv_b_proj", "o_proj", "down_proj"} <= done.plugin_layers()
    assert "Unquantized" in done.ranks[0]["methods"]["model.layers.0.mlp.down_proj"]
    done.assert_inspect_agrees(option)


def test_the_attention_of_gpt_oss_beside_its_stored_experts(engines, device, tmp_path):
    folder, option = write(tmp_path, "gpt_oss", on_fp4_grid, "mxfp4"), {"linear": "mxfp8"}
    done = run(engines, folder, option, compiled=device == "cuda")
    assert done.plugin_layers() == {"routed_experts", "qkv_proj", "o_proj"}
    done.assert_inspect_agrees(option)


def test_dummy_weights_and_then_a_reload(engines, tmp_path):
    folder, option = write(tmp_path, "granitemoe", on_fp4_grid), {"linear": "mxfp4", "moe": "mxfp4"}
    done = run(engines, folder, option, load_format="dummy", job={"reload": folder})
    assert done.plugin_layers() == {"routed_experts", "qkv_proj", "o_proj"}
    done.assert_inspect_agrees(option)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "grid"),
    [("fp8_per_tensor", on_fp8_grid), ("fp8_per_block", on_fp8_grid), ("mxfp8", on_fp4_grid), ("mxfp4", on_fp4_grid)],
)
def test_compiled_and_in_cuda_graphs(engines, tmp_path, form, grid):
    option = {"linear": form, "moe": form, "ignore": ["*.mlp.gate"]}
    done = run(engines, write(tmp_path, "qwen3_moe", grid), option, compiled=True)
    assert done.plugin_layers() == {"routed_experts", "qkv_proj", "o_proj"}
    done.assert_mode(compiled=True)
