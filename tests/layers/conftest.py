import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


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
    return lambda arch: monkeypatch.setattr("moe_quant_plugin.layers.ledger.current_arch", lambda device_type: arch)
