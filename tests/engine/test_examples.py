"""The examples, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import loopback_hub
from engine_checks import command_line, engine_options
from engine_server import HANG_SECONDS, engine_environment
from moe_quant_plugin.testing import write_checkpoint

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def run_python(device, scratch, *arguments, **variables):
    environment = engine_environment(device, scratch) | variables
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=HANG_SECONDS
    )


def test_the_ops_example_needs_no_vllm(device, tmp_path):
    without_vllm = "import runpy, sys; sys.modules['vllm'] = None; runpy.run_path(sys.argv.pop(), run_name='__main__')"
    done = run_python(device, tmp_path, "-c", without_vllm, EXAMPLES / "ops_without_vllm.py")
    assert done.returncode == 0, done.stderr
    errors = dict(re.findall(rf"(\w+) on {device}: .* relative error (\S+)", done.stdout))
    assert list(errors) == ["linear", "moe"]
    assert all(0 < float(error) < 2e-3 for error in errors.values()), errors


def test_the_demo_makes_a_model_and_says_what_ran(device, tmp_path):
    options = command_line(engine_options(device, compiled=True)) if device == "cuda" else []
    done = run_python(device, tmp_path, EXAMPLES / "generate.py", *options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-8000:]
    assert re.search(r"^Output: .{24,}$", done.stdout, re.MULTILINE)
    where = "the CUDA kernels" if device == "cuda" else "the CPU reference"
    assert f"Generated 24 tokens; 6 quantized layers ran {where}" in done.stdout


@pytest.mark.cpu_engine
def test_the_demo_downloads_a_model_by_name_and_takes_a_prompt(device, tmp_path):
    model = write_checkpoint(tmp_path / "model", "glm4_moe", "awq-int4", shards=2)
    with loopback_hub.publishing(model) as variables:
        arguments = loopback_hub.NAME, "--prompt", "Hi", "--max-tokens", "3"
        done = run_python(device, tmp_path, EXAMPLES / "generate.py", *arguments, **variables)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-8000:]
    assert f"Model: {loopback_hub.NAME}\n" in done.stdout
    assert "Prompt: Hi\n" in done.stdout
    assert "Generated 3 tokens; 9 quantized layers" in done.stdout
