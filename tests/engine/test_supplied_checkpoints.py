"""Checkpoints that real quantization tools wrote: the subfolders of the folder MOE_QUANT_TEST_CHECKPOINTS names."""

import os
from pathlib import Path

import pytest
import torch

from engine_checks import Run, engine_options


def supplied_checkpoints():
    name = os.environ.get("MOE_QUANT_TEST_CHECKPOINTS")
    if not name:
        return [pytest.param(None, marks=pytest.mark.skip(reason="MOE_QUANT_TEST_CHECKPOINTS is not set"))]
    folders = sorted(path.parent for path in Path(name).resolve().glob("*/expected.tensors"))
    if not folders:
        raise ValueError(f"MOE_QUANT_TEST_CHECKPOINTS={name} holds no folder with an expected.tensors")
    return [pytest.param(folder, id=folder.name) for folder in folders]


@pytest.mark.parametrize("folder", supplied_checkpoints())
def test_supplied_checkpoint(engines, folder):
    settings = {"additional_config": {"moe_quant": {"activations": "16bit"}}}
    run = Run(engines, folder, engine_options(engines.device, compiled=False) | settings)
    # These routers may have near-ties, where rounding moves one token a long way. So each request is judged whole.
    assert max(float(torch.sqrt(errors.square().mean())) for errors in run.errors) < 0.025
    assert "routed_experts" in run.plugin_layers()
    run.assert_mode(compiled=False)
