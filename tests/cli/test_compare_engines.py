"""`moe-quant compare` from end to end, on real vLLM engines and layers on the CPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from moe_quant_plugin.cli.compare.agreement import measure_agreement
from moe_quant_plugin.testing import write_checkpoint

pytestmark = [pytest.mark.cpu_engine, pytest.mark.xdist_group("compare")]

TEXT = "The ferry leaves twice a day in summer and once a day in winter, and not at all when the wind is from the west."
BAD_OPTIONS = {
    "--port 8000": "unrecognized arguments: --port",
    "--hf-token secret": "set HF_TOKEN instead",
    '--additional-config {"moe_quant":{"activations":"int3"}}': "is not a known value",
    "--max-num-seqs 2 --batch-sizes 4": "4 is over --max-num-seqs",
    "--layers --max-model-len 64": "leave out --max-model-len",
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    plain, gptq = (write_checkpoint(folder / str(name), "qwen3_moe", name) for name in (None, "gptq-int4"))
    bare = folder / "bare"
    bare.mkdir()
    shutil.copy(write_checkpoint(folder / "glm", "glm4_moe", "fp8-block") / "config.json", bare)
    (folder / "text").write_text(TEXT)
    small = f"--text {folder}/text --batch-sizes 2 --output-len 3 --max-model-len 40 --kv-cache-memory-bytes 16777216"
    commands = {
        "plain": f"{plain} {small} --enable-prefix-caching",
        "gptq": f"{gptq} {small} --markdown {folder}/gptq.md",
        "layers": f"{bare} --layers --tp 2 --tokens 3 80",
        "no model": f"{folder}",
        **{options: f"{gptq} {options}" for options in BAD_OPTIONS},
    }
    files = {name: folder / f"{number}.json" for number, name in enumerate(commands)}
    request = {
        "architectures": ["Qwen3MoeForCausalLM", "Glm4MoeForCausalLM"],
        "runs": {name: [*words.split(), "--json", str(files[name])] for name, words in commands.items()},
    }
    environment = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TMPDIR": folder, "VLLM_CACHE_ROOT": folder / "vllm"}
    subprocess.run(
        [sys.executable, Path(__file__).with_name("compare_runs.py"), folder / "runs.json"],
        input=json.dumps(request).encode(),
        env=os.environ | environment,
        check=True,
    )
    found = json.loads((folder / "runs.json").read_text())
    for name, file in files.items():
        found[name]["json"] = json.loads(file.read_text()) if file.exists() else None
    found["gptq"]["markdown"] = (folder / "gptq.md").read_text()
    return found


def test_where_the_plugin_steps_aside_the_answers_are_equal_and_no_speed_up_is_claimed(runs):
    run, results = runs["plain"], runs["plain"]["json"]
    assert run["status"] == 0, run
    assert results["speedups"] == {} and "The plugin served no layer" in run["out"]
    assert "every layer runs on vLLM's own kernels, since" in run["out"]
    assert "These timings say nothing of either's kernels" in run["out"]
    agreement = results["agreement"]
    assert (agreement["tokens"], agreement["max_difference"], agreement["same_top"]) == (2 * 38, 0, 1)
    assert agreement["same_greedy_tokens"] == agreement["greedy_tokens"] == 2 * 19
    assert "The logs are kept" not in run["err"] and not Path(run["err"].split("logs are in ")[1].split()[0]).exists()


def test_every_load_is_timed_within_the_models_length_and_without_the_prefix_cache(runs):
    """A prompt that came from the cache would have failed its load."""
    results = runs["plain"]["json"]
    assert any("despite --enable-prefix-caching" in note for note in results["notes"])
    for engine in results["engines"].values():
        assert list(engine["loads"]) == ["decode, batch 2", "prefill, 1 x 39 tokens"]
        assert {len(samples) for load in engine["loads"].values() for samples in load.values()} == {3}
        decode, prefill = engine["loads"].values()
        for rate, latency in zip(*prefill.values(), strict=True):
            assert rate * latency / 1e3 == pytest.approx(39, rel=0.02)
        for rate, latency in zip(*decode.values(), strict=True):  # Two of a request's three steps lie within the whole.
            assert 0 < 2 * latency / 1e3 < 2 * 3 / rate


def test_a_failure_of_stock_is_a_result_beside_the_plugins_figures(runs):
    run, engines = runs["gptq"], runs["gptq"]["json"]["engines"]
    assert run["status"] == 3, run
    assert engines["plugin"]["kernels"] == {"moe_quant": 6} and "error" not in engines["plugin"]
    assert engines["stock"]["failed_at"] == "start-up"
    assert f"Stock vLLM failed at start-up: {engines['stock']['error'].split()[0]}" in run["out"]
    assert "decode, batch 2: tokens/s" in run["out"] and "perplexity" in run["out"]
    assert "The end of the log of stock" in run["markdown"] and engines["stock"]["error"][:40] in run["markdown"]
    assert (Path(run["err"].split("logs are kept in ")[1].strip()) / "stock.log").exists()


def test_the_answers_are_the_models_own(runs):
    ours, plain = (runs[name]["json"]["engines"]["plugin"]["answers"] for name in ("gptq", "plain"))
    for answer in ours:  # The first greedy token follows the passage's first 19.
        assert answer["greedy_tokens"][0] == answer["top_tokens"][18]
        assert answer["greedy_logprobs"][0] >= answer["logprobs"][18]
    assert measure_agreement(ours, plain).mean_difference > 0.01


def test_layers_are_built_and_called_as_the_first_of_two_ranks_from_a_config_alone(runs):
    run = runs["layers"]
    assert run["status"] == 3, run
    layers = {layer["name"].removeprefix("model.layers."): layer for layer in run["json"]["layers"]}
    assert {layer["plugin"].get("kernel") for layer in layers.values()} == {"moe_quant"}, run
    samples = {name: [cell["us"] for cell in layer["plugin"]["cells"]] for name, layer in layers.items()}
    assert samples == {
        "1.mlp.experts": [[16, 3, 256], [2, 80, 256]],
        "0.mlp.gate_up_proj": [[4, 3, 384], [4, 80, 384]],
        **{
            f"0.{name}": [[4, 3, 256], [4, 80, 256]]
            for name in ("mlp.down_proj", "self_attn.o_proj", "self_attn.qkv_proj")
        },
    }
    assert "Stock vLLM failed on mlp.experts" in run["out"] and run["json"]["speedups"] == {}


@pytest.mark.parametrize("options", BAD_OPTIONS)
def test_a_bad_option_is_refused_before_any_engine_starts(runs, options):
    run = runs[options]
    assert (run["status"], run["out"], run["json"]) == (2, "", None)
    assert BAD_OPTIONS[options] in run["err"] and "start-up" not in run["err"]


def test_a_folder_that_both_sides_refuse_is_an_error(runs):
    run = runs["no model"]
    assert (run["status"], run["out"]) == (1, "") and "config.json" in run["err"] and "start-up" not in run["err"]
