"""The real jobs, on real vLLM layers of every default row, with the CPU in place of the GPU."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import pytest
import torch

from benchmarks import humming_ranges, report, run
from benchmarks.catalog import BARE_GEMMS, DEFAULT_ROWS, FORCED_KERNELS, PLUGIN, SETS
from benchmarks.floor import READ
from moe_quant_plugin.runtime.compiler import compile_kernel

HERE = Path(__file__).resolve().parent


def dry_run(part: str, output: Path) -> Any:
    path = os.pathsep.join(filter(None, [str(HERE.parent), str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | run.ENVIRONMENT | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "-1"}
    subprocess.run([sys.executable, HERE / "dry_run.py", part, output], env=environment, check=True)
    return json.loads(output.read_text())


@pytest.mark.cpu_engine
def test_dry_run_of_the_engine(tmp_path: Path) -> None:
    job = dry_run("engine", tmp_path / "job.json")
    assert job["plugin_layers"] == 3
    assert job["tokens_per_s"] == {"decode": 2 * 4 / 0.5, "prefill": 2 * 16 / 0.5}


def test_the_stock_engine_gets_random_codes_too() -> None:
    from vllm.config import LoadConfig

    from benchmarks.engine import RandomCodesLoader

    model = torch.nn.Module()
    for name in ("w13_qweight", "w13_g_idx"):
        model.register_parameter(name, torch.nn.Parameter(torch.zeros(64, 64, dtype=torch.int32), False))
    RandomCodesLoader(LoadConfig(load_format="dummy")).load_weights(model, None)
    assert len(model.w13_qweight.view(torch.uint8).unique()) == 256
    assert not model.w13_g_idx.any()


@pytest.mark.cpu_engine
def test_dry_run(tmp_path: Path) -> None:
    jobs, on_turing = dry_run("layers", tmp_path / "jobs.json")

    # The invented times are 2 us for 16 KiB and 17 us for 256 KiB.
    assert (jobs["floor"]["launch_us"], jobs["floor"]["read_tb_per_s"]) == (1, 0.016)
    expert_bytes = 3 * 256 * 128 * 33 // 64
    assert [(cell["bytes"], cell["flops"]) for cell in jobs["qwen3-30b:gptq:plugin"]["cells"]] == [
        (2 * expert_bytes + 4 * 256, 2 * 6 * 256 * 128),
        (4 * expert_bytes + 80 * 4 * 256, 80 * 2 * 6 * 256 * 128),
    ]
    assert jobs["4096x4096:gptq:plugin"]["cells"][0]["bytes"] == 128 * 256 * 33 // 64 + 2 * (128 + 256)
    assert jobs["v4-flash:mxfp4:plugin"]["repack_seconds"] > 0
    small = {name.rpartition(":")[2]: job for name, job in jobs.items() if "@small" in name}
    assert {backend: job["cells"][1]["bytes"] - 128 * (256 + 4) for backend, job in small.items()} == {
        **dict.fromkeys((PLUGIN, *FORCED_KERNELS), 3 * 2 * (256 + 128)),
        **dict.fromkeys(BARE_GEMMS, 3 * (256 + 4 + 2 * 128)),
    }
    even, skewed = (jobs[f"qwen3-next:gptq{variant}:plugin"] for variant in ("", "@skewed"))
    assert skewed["cells"][0]["bytes"] < 0.9 * even["cells"][0]["bytes"]
    assert not {"host_us", "repack_seconds"} & set(even)
    grouped = [job["cells"][0] for name, job in jobs.items() if "3x128x256" in name]
    assert [1e-3 < cell["relative_error"] < 3e-3 for cell in grouped] == 4 * [True]
    assert grouped[-1]["bytes"] == 3 * 128 * (128 + 8) + 15 * (256 + 8 + 256)
    tables = report.render([{"started": "now", "card": "CPU", "cores": 1, "versions": {}, "jobs": jobs}])
    assert all(f"| {row} | plugin | " in tables for row in DEFAULT_ROWS)
    assert "From an empty kernel cache" in tables

    assert [name for name in on_turing["floor"] if name.endswith("tflops")] == ["fp16_tflops"]
    tables = report.render([{"started": "now", "card": "T4", "cores": 1, "versions": {}, "jobs": on_turing}])
    assert all(f"| {row} | plugin | " in tables for row in SETS["turing"])
    assert "TFLOPS in FP16" in tables and "| floor | - |" not in tables


@pytest.mark.parametrize("arch", [75, 90])
def test_the_floors_kernel_compiles_for_a_gpu(arch: int) -> None:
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
