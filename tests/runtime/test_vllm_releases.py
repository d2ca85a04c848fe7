"""What the entry point registers on releases of vLLM that are tested, untested or unrecognizable."""

import logging
import sys
import tomllib
from pathlib import Path

import pytest
import vllm
from packaging.requirements import Requirement
from vllm.model_executor.layers import quantization

from moe_quant_plugin import plugin
from moe_quant_plugin.layers.config import MoeQuantConfig

GPTQ = {"quant_method": "gptq"}
CONFIG_MODULE = MoeQuantConfig.__module__


@pytest.fixture
def register(monkeypatch):
    """Calls the entry point as that release would, and gives the class that it registered, if any."""
    registered = {}
    monkeypatch.setattr(quantization, "_CUSTOMIZED_METHOD_TO_QUANT_CONFIG", registered)
    monkeypatch.setattr(quantization, "QUANTIZATION_METHODS", ["moe_quant"])
    monkeypatch.delenv(plugin.OVERRIDE, raising=False)

    def run(version):
        monkeypatch.setattr(vllm, "__version__", version)
        plugin.register()
        return registered.get("moe_quant")

    return run


def assert_refuses_only_the_flag(config, message):
    assert config.override_quantization_method(GPTQ, None, hf_config=object()) is None
    assert config.override_quantization_method(GPTQ, "gptq", object(), a_new_argument=1) is None
    for use in (
        lambda: config.override_quantization_method(GPTQ, "moe_quant"),
        lambda: config.override_quantization_method(hf_quant_cfg=GPTQ, user_quant="moe_quant"),
        lambda: config.from_config(GPTQ),
        config.get_config_filenames,  # these two are for a checkpoint that has no quantization_config
        config,
    ):
        with pytest.raises(ValueError, match=message):
            use()


@pytest.mark.parametrize("version", ["0.35.0", "0.35.2+cu130"])
def test_a_tested_release_gets_the_plugin(register, version):
    assert register(version) is MoeQuantConfig


@pytest.mark.parametrize("version", ["0.26.0", "0.34.0", "0.36.0rc1", "0.350.0", "1.35.0", "dev"])
def test_an_untested_release_imports_no_layer_and_refuses_only_the_flag(register, monkeypatch, version):
    monkeypatch.delitem(sys.modules, CONFIG_MODULE)
    config = register(version)
    assert CONFIG_MODULE not in sys.modules
    assert_refuses_only_the_flag(config, f"this is vLLM {version}. Run pip install .*{plugin.OVERRIDE}=1")


def test_the_override_tries_the_release_and_still_survives_it(register, monkeypatch):
    monkeypatch.setenv(plugin.OVERRIDE, "1")
    assert register("0.99.0") is MoeQuantConfig
    monkeypatch.setitem(sys.modules, CONFIG_MODULE, None)
    assert_refuses_only_the_flag(register("0.99.0"), "does not work with vLLM 0.99.0 .ModuleNotFoundError")


@pytest.mark.parametrize("flag", [[], ["--quantization", "moe_quant"], ["--quantization=moe_quant"]])
def test_a_release_with_no_registry_hears_from_us_only_with_the_flag(register, monkeypatch, flag):
    levels = []
    monkeypatch.delattr(quantization, "register_quantization_config")
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "model", *flag])
    monkeypatch.setattr(plugin._logger, "log", lambda level, *_: levels.append(level))
    assert register("2.0.0") is None
    assert levels == [logging.ERROR if flag else logging.DEBUG]


def test_pip_allows_exactly_the_tested_releases():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (allowed,) = [found.specifier for found in map(Requirement, project["dependencies"]) if found.name == "vllm"]
    for version in (f"0.{minor}.1" for minor in range(99)):
        assert (version in allowed) == (plugin.why_untested(version) is None)
