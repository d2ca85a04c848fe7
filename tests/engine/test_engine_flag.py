"""Without the flag vLLM is as it was; with it, bad input stops the start with its cause."""

import pytest
from safetensors.torch import load_file, save_file

from engine_checks import LIMIT, Run, engine_options
from engine_server import EngineError
from moe_quant_plugin.testing import write_checkpoint

pytestmark = pytest.mark.cpu_engine

ONLY_THE_CPU_PLATFORM = "moe_quant_cpu"
ENTRY_MODULE = "moe_quant_plugin.plugin"


def test_without_the_flag_an_engine_gives_the_same_bits_as_without_the_plugin(engines, tmp_path):
    folder = write_checkpoint(tmp_path, quantization=None)
    options = engine_options("cpu", compiled=False) | {"quantization": None}
    installed, absent = Run(engines, folder, options), Run(engines, folder, options, plugins=ONLY_THE_CPU_PLATFORM)
    assert ENTRY_MODULE in installed.imported
    assert ENTRY_MODULE not in absent.imported
    assert installed.worst_error < LIMIT
    assert installed.logprobs == absent.logprobs
    assert installed.plugin_layers() == set()
    assert "moe_quant_plugin.runtime" not in installed.imported


def test_without_the_flag_vllm_keeps_its_own_choice_of_method(engines, tmp_path):
    models = [write_checkpoint(tmp_path / name, quantization=name) for name in ("gptq-int4", "awq-int4", "fp8-block")]
    models += [write_checkpoint(tmp_path / "gpt_oss", "gpt_oss", "mxfp4")]
    installed = engines.run("choose_quantization", models=models)
    absent = engines.run("choose_quantization", models=models, plugins=ONLY_THE_CPU_PLATFORM)
    assert ENTRY_MODULE in set(installed["imported"]) - set(absent["imported"])
    assert installed["choices"] == absent["choices"]
    assert all(name and "'vllm." in config for name, config in installed["choices"])


def refusal(engines, folder, **options):
    """The message of the exception that stops the engine."""
    with pytest.raises(EngineError) as caught:
        Run(engines, folder, engine_options("cpu", compiled=False) | options)
    return caught.value.cause


def test_an_unknown_setting_is_refused(engines, tmp_path):
    message = refusal(engines, write_checkpoint(tmp_path), additional_config={"moe_quant": {"activation": "16bit"}})
    assert "'activation'" in message
    assert "activations" in message


def test_a_missing_tensor_is_named(engines, tmp_path):
    folder = write_checkpoint(tmp_path)
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.3.down_proj.scales"]
    save_file(tensors, folder / "model.safetensors")
    message = refusal(engines, folder)
    assert "model.layers.1.mlp.experts" in message
    assert "scales" in message
