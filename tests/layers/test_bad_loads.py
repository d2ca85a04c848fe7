"""Tensors, settings and vLLM features that stop a load, and what the user is told."""

import re
from functools import reduce
from types import SimpleNamespace

import pytest
import torch
from vllm import envs

from loading.stored_forms import E4M3, E8M0, FORMS, named, write_folder
from moe_quant_plugin.layers.features import conflicts
from moe_quant_plugin.settings import read_settings
from vllm_layers import (
    EXPERTS,
    LINEAR,
    ON_THIS_DEVICE,
    as_rank,
    build_experts,
    build_linear,
    engine_config,
    load_experts,
    load_linear,
    quant_config,
    random_experts,
    whole_experts,
    whole_linear,
)

pytestmark = ON_THIS_DEVICE

SIZES, AGAIN = (2, 256, 256), "download or quantize it again"
LACKS, LAYOUT = "the checkpoint lacks it", "moe_quant does not know their layout"


def refusal(*parts):
    return pytest.raises(ValueError, match=".*".join(map(re.escape, parts)))


def spoil(tensor, value):
    """A copy with one element changed. For 8-bit floats, `value` is the byte."""
    copy = tensor.clone(memory_format=torch.contiguous_format)
    (copy.view(torch.uint8) if copy.dtype in (E4M3, E8M0) else copy).view(-1)[-1] = value
    return copy


def unloaded_experts(folder, config, *rank, **options):
    """Built from the config alone, as for a checkpoint that has no safetensors headers."""
    with as_rank(*rank, **options):
        return build_experts(quant_config(write_folder(folder, config)), *SIZES)


@pytest.mark.parametrize(
    ("form", "suffix", "value", "cause"),
    [
        ("gptq", "scales", torch.nan, "scale is not finite"),
        ("awq", "scales", torch.inf, "scale is not finite"),
        ("fp8-block", "weight_scale_inv", -torch.inf, "scale is not finite"),
        ("fp8-block-e8m0", "weight_scale_inv", 255, "scale is not finite"),
        ("fp8-tensor", "weight_scale", torch.nan, "scale is not finite"),
        ("fp8-block", "weight", 0x7F, "an FP8 weight is NaN"),
        ("modelopt-nvfp4", "weight_scale", 0x7F, "scale is not finite"),
        ("modelopt-nvfp4", "weight_scale_2", torch.inf, "global scale is not finite"),
        ("ct-nvfp4", "weight_global_scale", 0, "global scale is not finite"),
        ("ct-nvfp4", "weight_global_scale", torch.inf, "global scale is not finite"),
        ("ct-mxfp4", "weight_scale", 255, "scale is not finite"),
        ("gptq-desc-act", "g_idx", 2, "g_idx names a group that has no scale"),
        ("gptq", "g_idx", -1, "g_idx names a group that has no scale"),
        ("ct-int4-actorder", "weight_g_idx", 8, "weight_g_idx names a group that has no scale"),
    ],
)
def test_a_damaged_number(tmp_path, form, suffix, value, cause):
    linear, experts = FORMS[form].random(64, 256)[0], random_experts(FORMS[form], *SIZES)[0]
    with refusal(LINEAR, cause, AGAIN):
        whole_linear(tmp_path, FORMS[form], linear | {suffix: spoil(linear[suffix], value)}, (64, 256))
    name = f"{EXPERTS}.1.down_proj.{suffix}"
    with refusal(EXPERTS, "down_proj", cause, AGAIN):
        whole_experts(tmp_path, FORMS[form], experts | {name: spoil(experts[name], value)}, SIZES)


@pytest.mark.parametrize("lost", ["1.up_proj.weight_scale_2", "1.gate_proj.weight"])
def test_an_experts_tensor_that_never_comes(tmp_path, lost):
    tensors, _ = random_experts(FORMS["modelopt-nvfp4"], *SIZES)
    del tensors[f"{EXPERTS}.{lost}"]
    layer = unloaded_experts(tmp_path, FORMS["modelopt-nvfp4"].config, 1, 2, expert_parallel=True)
    with refusal(f"{EXPERTS}.{lost} is missing", LACKS):
        load_experts(layer, tensors)


def test_a_whole_expert_that_is_missing(tmp_path):
    with refusal(f"{EXPERTS}.1.gate_proj.qweight is missing", LACKS):
        whole_experts(tmp_path, FORMS["awq"], random_experts(FORMS["awq"], 1, 256, 256)[0], SIZES)


def test_a_linear_layers_tensor_that_never_comes(tmp_path):
    with as_rank():
        layer = build_linear(quant_config(write_folder(tmp_path, FORMS["fp8-block"].config)), 64, 256)
    with refusal(f"{LINEAR}: weight_scale_inv is missing", LACKS):
        load_linear(layer, {None: {"weight": torch.zeros(64, 256).to(E4M3)}})


@pytest.mark.parametrize("form", ["gptq", "awq", "fp8-tensor", "ct-mxfp4"])
def test_tensors_of_another_size_than_the_model(tmp_path, form):
    with refusal(LINEAR, "of 64 rows and 256 columns needs", LAYOUT):
        whole_linear(tmp_path, FORMS[form], FORMS[form].random(64, 384)[0], (64, 256))
    with refusal(f"{EXPERTS}.0.gate_proj", "of 256 rows and 256 columns needs", LAYOUT):
        whole_experts(tmp_path, FORMS[form], random_experts(FORMS[form], 2, 256, 384)[0], SIZES)


def test_zero_points_that_the_config_denies(tmp_path):
    tensors, _ = FORMS["gptq-desc-act"].random(64, 256)
    with refusal(LINEAR, 'qzeros is not symmetric, though the config says so; set "sym" to false'):
        whole_linear(tmp_path, FORMS["gptq"], tensors, (64, 256))


def test_an_activation_order_that_the_config_denies(tmp_path):
    layer = unloaded_experts(tmp_path, FORMS["gptq-desc-act"].config | {"desc_act": False}, 0, 2)
    with refusal(EXPERTS, 'g_idx is in activation order, which the config denies; set "desc_act" to true'):
        load_experts(layer, random_experts(FORMS["gptq-desc-act"], *SIZES)[0])


def test_gate_and_up_in_different_activation_orders(tmp_path):
    form = FORMS["gptq-desc-act"]
    tensors = random_experts(form, *SIZES)[0] | named(f"{EXPERTS}.1.up_proj", form.random(256, 256)[0])
    with refusal(EXPERTS, "g_idx differs between parts that share an input; quantize them in one order"):
        whole_experts(tmp_path, form, tensors, SIZES)


def test_biases_that_do_not_match_the_architecture(tmp_path):
    form, name = FORMS["gptq"], f"{EXPERTS}.0.gate_proj.bias"
    tensors, _ = random_experts(form, *SIZES)
    assert not hasattr(whole_experts(tmp_path, form, tensors | {name: torch.zeros(256)}, SIZES), "w13_bias")
    with refusal(f"{EXPERTS}.0.gate_proj: the checkpoint has a bias, which this architecture lacks"):
        whole_experts(tmp_path, form, tensors | {name: torch.ones(256)}, SIZES)
    with refusal(f"{name} is missing"):
        whole_experts(tmp_path, form, tensors, SIZES, has_bias=True)


def test_layers_past_the_size_limits_are_refused_as_they_are_built(tmp_path):
    with as_rank():
        config = quant_config(write_folder(tmp_path, FORMS["gptq"].config))
        with refusal(f"{EXPERTS}: the limits are 1 to 4,096 experts", "got 4,097"):
            build_experts(config, 4097, 2**14, 2**14)
        with refusal(f"{LINEAR}: the limits are", "got 1 of 65,536 by 2,097,152"):
            build_linear(config, 2**16, 2**21)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"activation": "auto"}, "unknown moe_quant setting 'activation'; the settings are: activations, accumulation"),
        ({"activations": "fp4"}, "activations='fp4' is not a known value; use auto, 16bit, int8 or fp8"),
        ({"accumulation": "fp16"}, "accumulation='fp16' is not a known value; use auto or fp32"),
        ("fp8", "the moe_quant settings must be an object"),
    ],
)
def test_a_bad_setting(given, message):
    with refusal(message):
        read_settings({"moe_quant": given})


@pytest.mark.parametrize("key", ["moe-quant", "MOE_QUANT", "moequant", "moe_quant_plugin", "moe_qaunt"])
def test_a_misspelt_key_of_the_settings(key):
    with refusal(repr(key), 'spell it "moe_quant"'):
        read_settings({key: {"activations": "16bit"}})


def test_a_setting_outside_our_key_is_refused_and_other_plugins_keys_are_not():
    with refusal("'activations' at its top level", '{"moe_quant": {"activations": "16bit"}}'):
        read_settings({"activations": "16bit"})
    assert read_settings({"moe_config": {}, "fallback": 3, "moe_quant": {"fallback": "never"}}).fallback == "never"


@pytest.mark.parametrize(
    ("path", "value", "flag"),
    [
        ("parallel_config.enable_elastic_ep", True, "--enable-elastic-ep"),
        ("parallel_config.enable_dbo", True, "--enable-dbo"),
        ("weight_transfer_config", SimpleNamespace(backend="sparse_nccl"), "sparse_nccl back end"),
        ("kernel_config.monokernel", True, "--monokernel"),
        ("kernel_config.moe_backend", "marlin", "--moe-backend marlin"),
        ("kernel_config.linear_backend", "marlin", "--linear-backend marlin"),
        ("load_config.load_format", "sharded_state", "--load-format sharded_state"),
    ],
)
def test_a_feature_of_vllm_that_the_layers_cannot_serve(tmp_path, path, value, flag):
    with as_rank() as config:
        *parents, name = path.split(".")
        setattr(reduce(getattr, parents, config), name, value)
        with refusal("moe_quant does not support", flag, "turn that off"):
            build_linear(quant_config(write_folder(tmp_path, FORMS["gptq"].config)), 64, 256)


def test_direct_reload_is_refused_if_asked_for_and_avoided_if_left_to_vllm(tmp_path, monkeypatch, log):
    write_folder(tmp_path, FORMS["gptq"].config)
    with as_rank() as config:
        config.weight_transfer_config = SimpleNamespace(backend="nccl")
        monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
        with refusal("moe_quant does not support direct weight reload (VLLM_RELOAD_MODE=layerwise works)"):
            quant_config(tmp_path)
        monkeypatch.delenv("VLLM_RELOAD_MODE")
        build_linear(quant_config(tmp_path), 64, 256)
    assert envs.VLLM_RELOAD_MODE == "layerwise"
    assert "moe_quant sets VLLM_RELOAD_MODE=layerwise" in log.text


@pytest.mark.parametrize(
    ("exchange", "kernels", "flag"),
    [
        ("moonep", "auto", "--all2all-backend moonep"),
        ("passthrough", "auto", "--all2all-backend passthrough"),
        ("deepep_v2", "triton", "moe_backend triton for a quantized draft"),
    ],
)
def test_experts_that_would_need_a_kernel_of_vllm(exchange, kernels, flag):
    parallel = SimpleNamespace(use_all2all_kernels=True, all2all_backend=exchange)
    moe = SimpleNamespace(moe_parallel_config=parallel, moe_backend=kernels)
    assert f"does not support {flag}" in str(conflicts.of_experts(engine_config(), moe))
