"""What each of `moe-quant compare`'s engines gets of vLLM's options."""

import pytest
from vllm import ModelRegistry
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.platforms import current_platform

from moe_quant_plugin.cli.compare.engine_args import VllmOptions
from moe_quant_plugin.cli.compare.sides import PLUGIN, STOCK
from moe_quant_plugin.testing import write_checkpoint

ON_LOAD = ["--quantization-config", '{"linear": "fp8_per_block"}']


@pytest.mark.parametrize(
    ("stored", "words", "stocks"),
    [
        (None, ON_LOAD, "online"),
        (None, [*ON_LOAD, "--quantization", "moe_quant"], "online"),
        (None, [], None),
        ("mxfp4", ON_LOAD, None),  # vLLM then takes the checkpoint's method, and adds the option to that
    ],
)
def test_stock_quantizes_on_load_whenever_the_plugin_does(tmp_path, monkeypatch, stored, words, stocks):
    monkeypatch.setattr(current_platform, "device_type", current_platform.device_type or "cpu")  # for vLLM's parser
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)  # or a process would inspect the class
    options = VllmOptions(str(write_checkpoint(tmp_path, "qwen3_moe", stored)), words)
    assert [options.for_engine(side).quantization for side in (PLUGIN, STOCK)] == ["moe_quant", stocks]
