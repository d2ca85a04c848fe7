"""Two pipeline stages, and an FP8 KV cache."""

import pytest
from safetensors.torch import load_file

from engine_checks import LIMIT, Run, engine_options
from moe_quant_plugin.testing import write_checkpoint

pytestmark = pytest.mark.cpu_engine

OPTIONS = engine_options("cpu", compiled=False)
FP8_CACHE_LIMIT = 0.1  # Keys and values keep only four significant bits.


def plugin_layers_by_index(rank):
    ours = [name for name, method in rank["methods"].items() if method.startswith("moe_quant_plugin.")]
    return {int(name.split(".")[2]) for name in ours if name.startswith("model.layers.")}


@pytest.mark.parametrize(
    ("architecture", "quantization", "lm_head"),
    [
        pytest.param("qwen3_moe", "gptq-int4", True, id="a quantized head, which only the last stage has"),
        pytest.param("granitemoe", "fp8-block", False, id="a tied head, so both stages have the embedding"),
    ],
)
def test_each_pipeline_stage_loads_its_own_layers(engines, tmp_path, architecture, quantization, lm_head):
    folder = write_checkpoint(tmp_path, architecture, quantization, quantize_lm_head=lm_head, shards=2)
    run = Run(engines, folder, OPTIONS | {"pipeline_parallel_size": 2}, batches=[[31, 30, 29], [5, 9], [1]])
    assert run.worst_error < LIMIT
    assert [plugin_layers_by_index(rank) for rank in run.ranks] == [{0}, {1}]


@pytest.mark.parametrize(
    ("quantization", "has_scales"), [("fp8-block", True), ("nvfp4", True), ("fp8-block", False), ("awq-int4", False)]
)
def test_an_fp8_kv_cache_uses_the_checkpoints_scales_or_else_one(engines, tmp_path, quantization, has_scales):
    folder = write_checkpoint(tmp_path, quantization=quantization, kv_cache_scales=has_scales)
    run = Run(engines, folder, OPTIONS | {"kv_cache_dtype": "fp8"}, batches=[[31, 8]])
    assert LIMIT < run.worst_error < FP8_CACHE_LIMIT  # A 16-bit cache would stay below the first.
    assert "routed_experts" in run.plugin_layers()

    tensors = load_file(folder / "model.safetensors")
    names = [[f"model.layers.{layer}.self_attn.{part}_proj.{part}_scale" for part in "kv"] for layer in range(2)]
    assert run.ranks[0]["kv_scales"] == [[float(tensors[name]) if has_scales else 1 for name in pair] for pair in names]
