"""Checkpoints that real quantization tools wrote: the subfolders of the folder MOE_QUANT_TEST_CHECKPOINTS names."""

import pytest
import torch

from engine_checks import LIMIT, Run, engine_options
from supplied import supplied_checkpoints


@pytest.mark.parametrize("folder", supplied_checkpoints())
def test_supplied_checkpoint(engines, folder):
    settings = {"additional_config": {"moe_quant": {"activations": "16bit"}}}
    run = Run(engines, folder, engine_options(engines.device, compiled=False) | settings)
    # These routers may have near-ties, where rounding moves one token a long way. So requests of like size,
    # which run the same kernels, are judged together.
    for lengths in (range(6), range(6, 18), range(18, 33)):
        errors = torch.cat([errors for errors in run.errors if len(errors) in lengths])
        assert errors.square().mean().sqrt() < LIMIT, lengths
    assert "routed_experts" in run.plugin_layers()
    run.assert_mode(compiled=False)
    run.assert_inspect_agrees()
