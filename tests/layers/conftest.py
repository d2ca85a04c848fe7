import logging

import pytest
import torch
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from vllm_layers import DEVICE


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def folder(tmp_path):
    """That of a checkpoint which is not quantized."""
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


@pytest.fixture
def log(caplog):
    """vLLM's loggers do not pass their records on to the root."""
    logger = logging.getLogger("vllm")
    logger.addHandler(caplog.handler)
    caplog.set_level(logging.INFO, "vllm")
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture
def card(monkeypatch):
    """`card(75)` makes the layers decide as on that card. Kernels, if any run, are still those of the real one."""
    return lambda arch: monkeypatch.setattr("moe_quant_plugin.layers.context.current_arch", lambda device_type: arch)


@pytest.fixture
def workspace(monkeypatch):
    """vLLM's modular kernels take their buffers from this, which a worker would have set up."""
    for module in ("vllm.utils.torch_utils", "vllm.model_executor.layers.fused_moe.modular_kernel"):
        monkeypatch.setattr(f"{module}.PIN_MEMORY", DEVICE.type == "cuda", raising=False)
    init_workspace_manager(DEVICE)
    yield
    reset_workspace_manager()
