"""`moe-quant compare` without vLLM: its options, its loads, the layers that it finds, and its verdicts."""

import json
import math

import pytest
import torch

from moe_quant_plugin.cli import main
from moe_quant_plugin.cli.compare import command, engine_report, layer_report, options, runs, workload
from moe_quant_plugin.cli.compare.agreement import measure_agreement, perplexity
from moe_quant_plugin.cli.compare.model_layers import find_layers
from moe_quant_plugin.cli.compare.shapes import Experts, Linear, Router
from moe_quant_plugin.cli.compare.sides import BadOption
from moe_quant_plugin.cli.compare.speedup import ratio_of
from moe_quant_plugin.cli.compare.workload import Load, Sizes
from moe_quant_plugin.layers.policy import Policy
from moe_quant_plugin.layers.summary import Summary
from moe_quant_plugin.settings import Settings

LOADS = [Load(1, 8, 16), Load(8, 8, 16), Load(2, 64, 1)]
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 5,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "scoring_func": "sigmoid",
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}


def answer(**changes):
    usual = {"logprobs": [-1.0, -3.0], "top_tokens": [7, 8], "greedy_tokens": [1, 2, 3], "greedy_logprobs": [-0.5] * 3}
    return usual | changes


def engine(rates, kernels, **changes):
    loads = {
        load.name: {"tokens_per_s": [0.999 * rate, rate, 1.001 * rate], "latency_ms": [5, 6, 70]}
        for load, rate in zip(LOADS, rates, strict=False)
    }
    facts = {"start_seconds": 30, "weight_bytes": 2**31, "used_bytes": 2**33, "kv_cache_tokens": 1000}
    return facts | {"loads": loads, "kernels": kernels, "answers": [answer()]} | changes


def engine_results(card="Test card", **ours):
    engines = {
        "plugin": engine(ours.pop("rates", [150, 101, 80]), ours.pop("kernels", {"moe_quant": 6}), **ours),
        "stock": engine([100, 100, 100], {"MarlinExperts": 6}),
    }
    return {"model": "m", "card": card, "notes": [], "loads": [load._asdict() for load in LOADS], "engines": engines}


def layer(name, count, ours, stock, kernel="moe_quant"):
    def side(kernel, times):
        cells = [{"tokens": m, "us": 3 * [us]} for m, us in zip((1, 64), times or (), strict=False)]
        return {"kernel": kernel, "cells": cells} if times else {"error": "ValueError: no such\nkernel"}

    facts = {"name": f"model.layers.0.mlp.{name}", "count": count, "shape": "64x64", "weights": "INT4"}
    return facts | {"plugin": side(kernel, ours), "stock": side("Marlin", stock)}


def layer_results(*layers, left_to_vllm=()):
    facts = {"model": "m", "card": "Test card", "ranks": 1, "notes": [], "tokens": [1, 64]}
    return facts | {"layers": list(layers), "left_to_vllm": left_to_vllm}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("./missing", "does not exist"),
        ("m --repeats 2", "from 3 to"),
        ("m --batch-sizes 1 x", "not a whole number"),
        ("m --output-len 1", "from 2 to"),
        ("m --tokens 4", "it needs --layers"),
        ("m --layers --repeats 3 --text t", "leave out --repeats, --text"),
        ("m --json missing/out.json", "cannot be written"),
        ("m --json a --markdown ./a", "must name different files"),
        ("m --chart out.pdf", "must end in .svg or .png"),
        ("m --text missing", "cannot be read"),
        ("m --text binary", "cannot be read as UTF-8"),
        ("m --text blank", "must have from 1 to"),
        ("m --tp 2 --tensor_parallel_size=4", "give only it or"),
        ("--dtype half m", "give the model before --dtype"),
    ],
)
def test_bad_options_start_no_process(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runs, "run_alone", lambda *_: pytest.fail("a worker was started"))
    (tmp_path / "binary").write_bytes(b"\xff\xfe")
    (tmp_path / "blank").write_text(" \n")
    with pytest.raises(SystemExit, match="2"):
        main(["compare", *words.split()])
    assert message in capsys.readouterr().err


def test_only_compare_takes_options_that_it_does_not_know(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", "m", "--max-model-len", "8"])
    assert "unrecognized arguments: --max-model-len" in capsys.readouterr().err


def test_layers_need_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(command, "has_gpu", lambda: False)
    assert main(["compare", "m", "--layers"]) == 1
    assert "no GPU is visible" in capsys.readouterr().err


def test_default_loads_give_way_to_the_engines_limits_and_given_ones_do_not():
    limits = {"max_model_len": 512, "max_num_seqs": 16}
    loads, notes = workload.fit_loads(Sizes(), set(), **limits)
    assert loads == [Load(1, 32, 128), Load(8, 32, 128), Load(16, 32, 128), Load(1, 511, 1), Load(16, 511, 1)]
    assert notes == ["Batches end at 16, which is --max-num-seqs"]
    for sizes, given in ((Sizes(), "batch_sizes"), (Sizes(), "prefill_len"), (Sizes(input_len=385), "input_len")):
        with pytest.raises(BadOption, match=given.replace("_", "-")):
            workload.fit_loads(sizes, {given}, **limits)


def test_prompts_differ_and_passages_cover_the_text_without_overlap():
    assert workload.text_prompts(Load(2, 4, 1), range(6)) == [[0, 1, 2, 3], [3, 4, 5, 0]]
    assert workload.cut_passages(range(10), [99], max_model_len=6) == [[99, 0, 1, 2, 3], [99, 5, 6, 7, 8]]
    passages = workload.cut_passages(range(16_000), [], max_model_len=4096)
    assert [(passage[0], len(passage)) for passage in passages] == [(start, 256) for start in range(0, 16_000, 1000)]
    assert len(options.read_text(None).split()) > 4 * workload.PASSAGE_TOKENS


def find(folder, config, arch=90, ranks=1):
    (folder / "config.json").write_text(json.dumps(config))
    return find_layers(str(folder), None, Policy(arch, torch.bfloat16, Settings()), ranks=ranks, expert_parallel=False)


def test_a_config_gives_each_distinct_layer_of_one_rank(tmp_path):
    found = find(tmp_path, DEEPSEEK_V3, ranks=8)
    assert {(layer.shape, layer.count) for layer in found.layers} == {
        (Experts(7168, 2048, 256, 8, Router("sigmoid", groups=8, top_groups=4), ranks=8), 2),
        (Linear(2112, 7168, parts=(1536, 576)), 5),
        (Linear(3072, 1536, parts=(3072,), ranks=8), 5),
        (Linear(4096, 512, parts=(4096,), ranks=8), 5),
        (Linear(7168, 2048, ranks=8), 5),
        (Linear(4608, 7168, parts=(2304, 2304), ranks=8), 3),
        (Linear(7168, 2304, ranks=8), 3),
        (Linear(512, 7168, parts=(256, 256), ranks=8), 2),
        (Linear(7168, 256, ranks=8), 2),
    }
    assert found.left_to_vllm == []
    with pytest.raises(ValueError, match="cannot split the attention heads"):
        find(tmp_path, DEEPSEEK_V3, ranks=3)


def test_layers_that_the_plugin_leaves_on_this_card_are_named_and_not_timed(tmp_path):
    found = find(tmp_path, DEEPSEEK_V3 | {"n_routed_experts": 16, "q_lora_rank": None}, arch=100)
    assert found.layers == [] and any(text.startswith("model.layers.{3-4}.mlp.experts,") for text in found.left_to_vllm)
    report = layer_report.summarize(layer_results(left_to_vllm=found.left_to_vllm))
    assert "tensor cores" in report.verdict[0] and "nothing of ours to time" in report.verdict[-1]


def test_a_router_or_an_activation_that_is_replaced_is_noted(tmp_path):
    found = find(tmp_path, DEEPSEEK_V3 | {"n_routed_experts": 16, "scoring_func": "tanh", "hidden_act": "situ"})
    assert found.layers[0].shape.router == Router()
    assert [note.rpartition(" in place of ")[2] for note in found.notes[1:]] == ["situ", "tanh"]


@pytest.mark.parametrize(
    ("samples", "shown"),
    [
        ([110, 110, 110, 110, 110], "1.10x"),
        ([110, 110, 110, 110, 20], "1.10x"),  # one stall
        ([90, 100, 110, 120, 130], "~1.10x"),
        ([101, 101, 101, 101, 101], "~1.01x"),
        ([90, 90, 90, 90, 90], "0.90x"),
    ],
)
def test_a_difference_counts_only_beyond_the_noise(samples, shown):
    assert str(ratio_of(samples, 5 * [100])) == shown


def test_agreement_ends_where_the_contexts_part():
    other = answer(logprobs=[-1.1, -3.3], greedy_tokens=[1, 9, 3], greedy_logprobs=[-0.7, -0.6, -50])
    agreement = measure_agreement([answer()], [other])
    assert agreement == pytest.approx((2, 0.2, 0.3, 1, 3, 1, 0.1)) and agreement.is_close
    assert perplexity([answer()]) == pytest.approx(math.exp(2))


@pytest.mark.parametrize(
    "fault",
    [
        {"logprobs": [-1, -4]},
        {"logprobs": [-1, math.nan]},
        {"logprobs": [-1, -math.inf]},
        {"top_tokens": [7, 9]},
        {"greedy_tokens": [1, 9, 9], "greedy_logprobs": [-0.5, -4, -4]},  # only decode is wrong
    ],
)
def test_wrong_answers_are_said_to_differ(fault):
    report = engine_report.summarize(engine_results(answers=[answer(**fault)]))
    assert report.verdict[-1].startswith("THE ANSWERS DIFFER") and not report.is_complete


def test_the_verdict_says_where_stock_is_better_and_where_nobody_is():
    report = engine_report.summarize(engine_results(kv_cache_tokens=800))
    assert report.verdict[:4] == [
        "Stock vLLM is faster at prefill, 2 x 64 tokens (1.25x).",
        "The plugin is faster at decode, batch 1 (1.50x).",
        "The difference is within the measured noise at decode, batch 8.",
        "Stock vLLM has room for 25% more tokens of KV cache.",
    ]
    assert report.verdict[4].startswith("The answers agree") and report.is_complete
    assert report.rows[0] == ["decode, batch 1: tokens/s", "100", "150", "1.50x", "2%"]
    assert ["decode, batch 8: ms a token", "6.00", "6.00", "", ""] in report.rows
    assert ["weights on a GPU, GiB", "2.00", "2.00", "", ""] in report.rows


def test_vllms_time_never_passes_for_the_plugins():
    summary = Summary(Policy(90, torch.bfloat16, Settings()))
    summary.add_vllm("layers.0.experts", "MoE", (), "a feature needs them")
    summary.add_vllm("lm_head", "linear", (), None)
    reasons = runs.LEFT_TO_VLLM.findall("\n".join(f"INFO [context.py:1]   {line}" for line in summary.lines()))
    some = engine_report.summarize(engine_results(kernels={"moe_quant": 4, "Marlin": 2}, left_to_vllm=reasons))
    assert "left 2 of 6 quantized layers to vLLM's kernels" in some.verdict[0]
    assert "2 of the plugin's layers left to vLLM's kernels" in next(iter(some.panels))
    assert some.verdict[1].endswith("since a feature needs them (layers.0.experts).") and len(reasons) == 1

    none = engine_report.summarize(engine_results(kernels={"Marlin": 6}))
    assert none.verdict[0].startswith("The plugin served no layer") and not none.panels
    assert "1.50x" not in "".join(none.as_lines()) and "faster" not in "".join(none.verdict)


def test_a_batch_that_the_kv_cache_cannot_hold_is_noted():
    notes = engine_report.summarize(engine_results(kv_cache_tokens=150)).notes
    assert [note for note in notes if "KV cache" in note] == [
        "The plugin has too small a KV cache for decode, batch 8, and served that load in parts."
    ]


def test_timings_on_a_cpu_get_no_verdict():
    verdict = " ".join(engine_report.summarize(engine_results(card=None)).verdict)
    assert "say nothing of either's kernels" in verdict and "faster" not in verdict


def test_what_an_engine_measured_before_it_failed_is_kept():
    failure = {"error": "RuntimeError: a rank failed", "first_error": "OutOfMemoryError: full", "failed_at": "prefill"}
    report = engine_report.summarize(engine_results(rates=[150], answers=None, **failure))
    assert report.verdict == [
        "The plugin failed at prefill: RuntimeError: a rank failed. A rank logged: OutOfMemoryError: full.",
        "The plugin is faster at decode, batch 1 (1.50x).",
    ]
    assert report.rows[1][1:3] == ["100", "-"] and not report.is_complete


def test_layers_add_up_as_often_as_the_model_has_them_and_only_with_two_real_times():
    report = layer_report.summarize(
        layer_results(
            layer("experts", 3, ours=[10, 100], stock=[20, 90]),
            layer("o_proj", 1, ours=[20, 10], stock=[10, 40]),
            layer("left", 9, ours=[1, 1], stock=[500, 500], kernel="Cutlass"),
            layer("failed", 9, ours=[1, 1], stock=None),
        )
    )
    assert [row[2:] for row in report.rows[-3:]] == [["70.0", "310.0"], ["50.0", "310.0"], ["1.40x", "~1.00x"]]
    assert [row[2:] for row in report.rows[7:9]] == [["-", "-"], ["-", "-"]]
    assert report.verdict == [
        "Stock vLLM failed on mlp.failed: ValueError: no such kernel.",
        "The plugin left mlp.left to vLLM's Cutlass, so it has no time of ours.",
        "Over 4 layers, the plugin is faster at 1 token (1.40x).",
        "Over 4 layers, the difference is within the measured noise at 64 tokens.",
        "On mlp.experts alone, stock vLLM is faster at 64 tokens (1.11x).",
        "On mlp.o_proj alone, stock vLLM is faster at 1 token (2.00x).",
    ]
    assert not report.is_complete


@pytest.mark.parametrize(("chart", "start"), [("out.svg", b"<?xml"), ("out.png", b"\x89PNG")])
def test_the_files_hold_the_report(tmp_path, monkeypatch, capsys, chart, start):
    results = engine_results(answers=[answer(logprobs=[-1, math.nan])]) | {"model": "a|b\x1b"}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "_prepare_environment", lambda run: None)
    monkeypatch.setattr(runs.Run, "engines", lambda run, text: results)
    words = f"compare m --json out.json --markdown out.md --chart {chart} -tp 2"
    assert main(words.split()) == command.INCOMPLETE
    assert capsys.readouterr().out.startswith("a|b\\x1b on Test card\n")
    saved = json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)
    assert saved["speedups"]["decode, batch 1"] == {"ratio": 1.5, "noise": 0.02} and "torch" in saved["versions"]
    assert saved["agreement"]["mean_difference"] is None and "DIFFER" in saved["verdict"][-1]
    markdown = (tmp_path / "out.md").read_text()
    assert markdown.startswith("### a\\|b") and f"\nmoe-quant {words}\n" in markdown
    assert "| decode, batch 8: tokens/s | 100 | 101 | \\~1.01x | 2% |" in markdown
    assert (tmp_path / chart).read_bytes().startswith(start)
