"""The real jobs, on real vLLM layers of every format and router, with the CPU in place of the GPU."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from benchmarks import reference, run
from benchmarks.catalog import Row
from benchmarks.jobs import humming_ranges
from benchmarks.jobs.floor import READ
from benchmarks.report.page import render
from dry_run import ROWS
from moe_quant_plugin.runtime.compiler import compile_kernel

HERE = Path(__file__).resolve().parent


def dry_run(part, output):
    path = os.pathsep.join(filter(None, [str(HERE.parent), str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | run.ENVIRONMENT | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "-1"}
    subprocess.run([sys.executable, HERE / "dry_run.py", part, output], env=environment, check=True)
    return json.loads(output.read_text())


@pytest.mark.cpu_engine
def test_layers_match_the_reference_and_faulty_ones_do_not(tmp_path):
    results = dry_run("layers", tmp_path / "results.json")
    jobs = results["jobs"]
    for name, job in (jobs | results["turing"]).items():
        assert all(cell["relative_error"] > 0 for cell in job.get("cells", [])) and "error" not in job, name
    # Two have one expert's gate and up swapped, and three have another model's router.
    assert ["from the reference" in job.get("error", "") for job in results["faults"].values()] == 5 * [True]
    assert results["choice"]["additional_config"] == {"moe_quant": {"fallback": "never"}}

    # The invented times are 2 us for 16 KiB and 17 us for 256 KiB.
    assert (jobs["floor"]["launch_us"], jobs["floor"]["read_tb_per_s"]) == (1, 0.016)
    matrix_bytes = 128 * 256 * 33 // 64
    assert [(cell["bytes"], cell["flops"]) for cell in jobs["qwen3-30b:gptq:plugin"]["cells"]] == [
        (experts * 3 * matrix_bytes + m * 4 * 256, m * 6 * 6 * 256 * 128) for m, experts in ((1, 6), (80, 16))
    ]
    assert jobs["128x256:gptq:plugin"]["cells"][0]["bytes"] == matrix_bytes + 2 * (128 + 256)
    assert jobs["masked:3x128x256:plugin-e8m0"]["cells"][0]["bytes"] == 3 * 128 * (128 + 8) + 15 * (256 + 8 + 256)
    tables = render([{"started": "now", "card": "CPU", "cores": 1, "versions": {}, "jobs": jobs}])
    assert all(f"| {row} | plugin | " in tables for row in ROWS)
    assert "**Repacking**" in tables and "From an empty kernel cache" in tables


@pytest.mark.cpu_engine
def test_the_engine_counts_its_tokens(tmp_path):
    job = dry_run("engine", tmp_path / "job.json")
    assert job["plugin_layers"] == 3
    assert job["tokens_per_s"] == {"decode, batch 2": 2 * 4 / 0.5, "prefill, 2 x 16 tokens": 2 * 16 / 0.5}


@pytest.mark.parametrize("factor", [1.05, 0, torch.nan, torch.inf])
def test_one_wrong_token_among_thousands_is_caught(factor):
    expected, limit = torch.randn(8192, 64), reference.ERROR_LIMITS["16bit"]
    got = expected.bfloat16()
    assert 0 < reference.check(got, expected, limit, "it") < 2**-8
    got[5000] *= factor
    with pytest.raises(reference.WrongOutput):
        reference.check(got, expected, limit, "it")


@pytest.mark.parametrize("name", ["qwen3-30b:gptq", "v3-tp8:fp8-block", "v4-flash:mxfp4", "qwen3-30b:gptq@skewed"])
def test_routing_has_no_near_ties_and_the_skew_that_it_names(name):
    torch.manual_seed(0)
    row = Row.parse(name)
    logits = reference.random_logits(row, row.shape, 2000, torch.device("cpu"))
    noisy = logits + torch.empty_like(logits).uniform_(-0.03, 0.03)
    ids, again = (reference.route(row.shape, given)[1].sort().values for given in (logits, noisy))
    assert torch.equal(ids, again)
    assert (ids % 10 == 0).float().mean() == pytest.approx(0.5 if row.variant else 0.1, abs=0.05)


def test_the_engines_get_random_codes():
    from vllm.config import LoadConfig

    from moe_quant_plugin.cli.compare.engine_job import RandomCodesLoader

    model = torch.nn.Module()
    model.w13_qweight = torch.nn.Parameter(torch.zeros(64, 64, dtype=torch.int32), requires_grad=False)
    RandomCodesLoader(LoadConfig(load_format="dummy")).load_weights(model, None)
    assert len(model.w13_qweight.view(torch.uint8).unique()) == 256


@pytest.mark.parametrize("arch", [75, 90])
def test_the_floors_kernel_compiles_for_a_gpu(arch):
    assert compile_kernel(READ, arch).resources.spill_bytes == 0


def test_humming_compiles_only_the_ranges_that_a_job_times(monkeypatch):
    kernel = pytest.importorskip("humming.kernel.humming").HummingKernel
    ranges = [(low, high, {"number": n}) for n, (low, high) in enumerate(itertools.pairwise((0, 8, 16, 64, 2**30)))]
    monkeypatch.setattr(kernel, "_resolve_configs", lambda *arguments: ({}, {}, ranges))
    monkeypatch.setattr(kernel, "compile_many", lambda specs, _: [Mock(kernel_id=s["number"]) for _, s in specs])
    few, many = humming_ranges.only_for([16]), humming_ranges.only_for([17, 64, 65])
    for job, numbers in ((few, [0, 1]), (many, [0, 2, 3]), (few, [0, 1])):
        with job:
            assert kernel.prepare_kernels("{}", device=0)[2::4].tolist() == numbers
