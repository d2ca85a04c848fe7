"""Two ranks, each a process of its own, joined by vLLM's collectives."""

import pytest

from engine_checks import LIMIT, Run, engine_options
from moe_quant_plugin.testing import write_checkpoint

pytestmark = pytest.mark.cpu_engine


def run_two_ranks(engines, folder, **options):
    run = Run(engines, folder, engine_options("cpu", compiled=False) | {"tensor_parallel_size": 2} | options)
    assert run.worst_error < LIMIT
    assert "routed_experts" in run.plugin_layers()
    if not options.get("enable_expert_parallel"):
        run.assert_inspect_agrees()
    return [(rank["experts"], rank["expert_width"]) for rank in run.ranks]


@pytest.mark.parametrize(
    ("architecture", "quantization", "lm_head", "width"),
    [
        pytest.param("qwen3_moe", "gptq-int4-act-order", True, 192, id="activation order and a quantized head"),
        pytest.param("mixtral", "awq-int4", False, 192, id="a cut group"),
        pytest.param("deepseek_v3", "fp8-block", False, 192, id="a cut block, MLA and shared experts"),
        pytest.param("gpt_oss", "mxfp4", False, 176, id="interleaved rows and a bias added once"),
    ],
)
def test_tensor_parallel(engines, tmp_path, architecture, quantization, lm_head, width):
    folder = write_checkpoint(tmp_path, architecture, quantization, quantize_lm_head=lm_head)
    assert run_two_ranks(engines, folder) == [(8, width)] * 2


@pytest.mark.parametrize(
    ("architecture", "quantization", "width"),
    [("qwen3_moe", "gptq-int8", 384), ("glm4_moe", "fp8-tensor", 384), ("gpt_oss", "mxfp4", 352)],
)
def test_expert_parallel(engines, tmp_path, architecture, quantization, width):
    folder = write_checkpoint(tmp_path, architecture, quantization, shards=2)
    assert run_two_ranks(engines, folder, enable_expert_parallel=True) == [(4, width)] * 2


def test_experts_that_the_load_balancer_has_moved_between_ranks(engines, tmp_path):
    options = engine_options("cpu", compiled=False) | {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    run = Run(engines, write_checkpoint(tmp_path, quantization="nvfp4"), options, move_experts=True, batches=[[31]])
    assert run.worst_error < LIMIT


@pytest.mark.parametrize(("expert_parallel", "share"), [(True, (4, 384)), (False, (8, 192))])
def test_data_parallel(engines, tmp_path, expert_parallel, share):
    options = engine_options("cpu", compiled=False) | {"enable_expert_parallel": expert_parallel}
    run = Run(engines, write_checkpoint(tmp_path, "glm4_moe", "fp8-block"), options, "generate_data_parallel")
    assert run.worst_error < LIMIT
    for rank in run.ranks:
        assert (rank["experts"], rank["expert_width"]) == share
        assert rank["modular"] == ["MoEPrepareAndFinalizeNaiveDPEPModular", "StandardExperts"]
