"""Whole engines in which some or all layers run on vLLM's own kernels, or may not."""

import json
import subprocess

import pytest

from benchmarks.soak.server import vllm_serve
from engine_checks import LIMIT, Run, engine_options
from engine_server import HANG_SECONDS, engine_environment
from moe_quant_plugin.testing import write_checkpoint

NEVER = {"moe_quant": {"fallback": "never"}}
FP8_LIMIT = 0.15  # for one token, on kernels of vLLM's that always quantize activations


def servers(run):
    """Who runs the first block's o_proj, and its experts."""
    methods = run.ranks[0]["methods"]
    names = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.experts.routed_experts"
    return [methods[name].partition(".")[0] for name in names]


def test_an_unquantized_model_gives_the_same_bits_as_without_the_flag(engines, device, tmp_path):
    folder, options = write_checkpoint(tmp_path, quantization=None), engine_options(device, compiled=False)
    flagged, stock = Run(engines, folder, options), Run(engines, folder, options | {"quantization": None})
    assert flagged.worst_error < LIMIT
    assert flagged.logprobs == stock.logprobs


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("quantization", "option", "wanted"),
    [
        ("gptq-int4", {"moe_backend": "marlin"}, ["moe_quant_plugin", "vllm"]),
        ("awq-int4", {"linear_backend": "marlin"}, ["vllm", "moe_quant_plugin"]),
        ("gptq-int8", {"moe_backend": "marlin", "linear_backend": "marlin"}, ["vllm", "vllm"]),
    ],
)
def test_a_named_back_end_serves_its_layers(engines, tmp_path, quantization, option, wanted):
    folder = write_checkpoint(tmp_path, quantization=quantization)
    run = Run(engines, folder, engine_options("cuda", compiled=True) | option)
    assert servers(run) == wanted
    assert run.worst_error < LIMIT


@pytest.mark.gpu
def test_a_layer_that_is_left_to_vllm_is_still_quantized_on_load(engines, tmp_path):
    linear = {"weight": "fp8_per_channel_static", "activation": "fp8_per_token"}
    online = {"quantization_config": {"linear": linear, "moe": "fp8_per_tensor"}}
    run = Run(engines, write_checkpoint(tmp_path, quantization=None), engine_options("cuda", compiled=False) | online)
    assert "Online" in run.ranks[0]["methods"]["model.layers.0.self_attn.o_proj"]
    assert servers(run) == ["vllm", "moe_quant_plugin"]
    assert min(float(errors.median()) for errors in run.errors) < FP8_LIMIT


@pytest.mark.cpu_engine
def test_with_never_the_cause_is_the_last_line_that_vllm_serve_prints(tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    flags = ["--quantization", "moe_quant", "--moe-backend", "marlin", "--additional-config", json.dumps(NEVER)]
    command = [*vllm_serve(on_gpu=False), folder, "--host", "127.0.0.1", *flags]
    environment = engine_environment("cpu", tmp_path)
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert result.returncode == 1
    assert "moe_quant does not support a choice of vLLM's MoE kernels" in result.stderr.splitlines()[-1]
