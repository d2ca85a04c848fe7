"""Each architecture in a real engine, against logits that transformers computed from the dequantized weights."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from engine_checks import LIMIT, Run, engine_options
from moe_quant_plugin.layers.policy import current_arch
from moe_quant_plugin.testing import write_checkpoint
from moe_quant_plugin.testing.formats import FORMATS

EXPERTS = {"routed_experts"}
ATTENTION = {"qkv_proj", "o_proj"}
MLA = {"fused_qkv_a_proj", "q_b_proj", "kv_b_proj", "o_proj"}
DENSE_MLP = {"gate_up_proj", "down_proj"}


def check(engines, folder, layers, *, compiled=True, mla=False, limit=LIMIT, model=None, **options):
    options = engine_options(engines.device, compiled=compiled, mla=mla) | options
    run = Run(engines, folder, options, model=model or folder)
    assert run.worst_error < limit
    assert run.plugin_layers() == layers
    run.assert_mode(compiled=compiled)
    run.assert_inspect_agrees()
    return run


def test_qwen3_moe_gptq_by_hub_name_in_shards_with_a_quantized_head(engines):
    repository, commit = engines.hub_cache / "models--moe-quant-tests--tiny-qwen3", "0123456789" * 4
    folder = write_checkpoint(repository / "snapshots" / commit, shards=3, quantize_lm_head=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    check(engines, folder, EXPERTS | ATTENTION | {"lm_head"}, model="moe-quant-tests/tiny-qwen3")


def test_mixtral_awq_saved_in_bfloat16_and_run_in_float16(engines, tmp_path):
    folder = write_checkpoint(tmp_path, "mixtral", "awq-int4")
    check(engines, folder, EXPERTS | ATTENTION, dtype="float16", limit=LIMIT / 4)


def test_gpt_oss_mxfp4(engines, tmp_path):
    run = check(engines, write_checkpoint(tmp_path, "gpt_oss", "mxfp4"), EXPERTS)
    assert run.ranks[0]["rounds_to_fp8"] == [False, False]


def test_the_int8_setting_reaches_every_matrix_of_an_engine(engines, tmp_path):
    """Whether calls this small do round is the cost model's choice, so the limit allows either."""
    settings = {"moe_quant": {"activations": "int8", "accumulation": "fp32"}}
    options = {"dtype": "float16", "additional_config": settings, "limit": 2 * LIMIT}
    run = check(engines, write_checkpoint(tmp_path), EXPERTS | ATTENTION, **options)
    assert run.ranks[0]["rounds_to_int8"] == [True] * 8


def test_the_fp8_setting_permits_rounding_in_mxfp4_experts_on_hopper_only(engines, tmp_path):
    """This shows the permission, and not the FP8 kernels: the cost model may keep 16 bits for so small a model."""
    hopper = current_arch(engines.device) == 90
    folder, settings = write_checkpoint(tmp_path, quantization="mxfp4"), {"moe_quant": {"activations": "fp8"}}
    run = check(engines, folder, EXPERTS, compiled=False, limit=0.1 if hopper else LIMIT, additional_config=settings)
    assert run.ranks[0]["rounds_to_fp8"] == [hopper, hopper]


def test_deepseek_v3_fp8_blocks_with_mla_and_shared_experts(engines, tmp_path):
    folder = write_checkpoint(tmp_path, "deepseek_v3", "fp8-block")
    settings = {"moe_quant": {"activations": "16bit"}}
    check(engines, folder, EXPERTS | MLA | DENSE_MLP, mla=True, additional_config=settings)


def test_glm4_moe_nvfp4_with_biases_and_shared_experts(engines, tmp_path):
    check(engines, write_checkpoint(tmp_path, "glm4_moe", "nvfp4"), EXPERTS | ATTENTION | DENSE_MLP)


def test_granite_moe_quantized_only_in_attention_with_its_experts_stacked_as_published(engines, tmp_path):
    """Tools that quantize each nn.Linear leave Granite so, and list its experts nowhere."""
    plain, folder = (write_checkpoint(tmp_path / str(kind), "granitemoe", kind) for kind in (None, "gptq-int4"))
    tensors = {name: t for name, t in load_file(folder / "model.safetensors").items() if ".experts." not in name}
    for name, stack in load_file(plain / "model.safetensors").items():
        if name.endswith("put_linear.weight"):  # The values that the expected logits come from.
            tensors[name] = (
                FORMATS["gptq-int4"].quantize(stack.flatten(0, 1).float(), name)[1].view_as(stack).bfloat16()
            )
    save_file(tensors, folder / "model.safetensors")
    run = Run(engines, folder, engine_options(engines.device, compiled=False))
    assert run.worst_error < LIMIT
    assert run.plugin_layers() == ATTENTION


def test_kv_cache_scales_reach_an_fp8_cache(engines, tmp_path):
    folder = write_checkpoint(tmp_path, quantization="fp8-tensor", kv_cache_scales=True)
    # Keys and values, and on a GPU queries too, keep only four significant bits.
    run = check(engines, folder, EXPERTS | ATTENTION, compiled=False, kv_cache_dtype="fp8", limit=0.1)
    tensors = load_file(folder / "model.safetensors")
    stored = [[tensors[f"model.layers.{n}.self_attn.{p}_proj.{p}_scale"].item() for p in "kv"] for n in range(2)]
    assert run.ranks[0]["kv_scales"] == stored


def test_dummy_weights_need_only_a_config(engines, tmp_path):
    folder, bare = write_checkpoint(tmp_path / "whole"), tmp_path / "bare"
    bare.mkdir()
    shutil.copy(folder / "config.json", bare)
    options = engine_options(engines.device, compiled=False) | {"load_format": "dummy"}
    run = Run(engines, folder, options, model=bare)
    assert LIMIT < run.worst_error < float("inf")  # Other weights, but finite logits.
    assert run.plugin_layers() == EXPERTS | ATTENTION
    run.assert_mode(compiled=False)


@pytest.mark.cpu_engine
def test_the_limit_notices_one_misplaced_scale(engines, tmp_path):
    folder = write_checkpoint(tmp_path)
    tensors = load_file(folder / "model.safetensors")
    name = "model.layers.1.mlp.experts.5.up_proj.scales"
    save_file(tensors | {name: tensors[name].roll(1, -1)}, folder / "model.safetensors")
    assert Run(engines, folder, engine_options("cpu", compiled=False)).worst_error > 2 * LIMIT
