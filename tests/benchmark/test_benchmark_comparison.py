"""The headline figures, the small-batch and engine tables and the chart, from scripted times."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import chart, report
from benchmarks.catalog import SETS, Row
from benchmarks.lines import collect, sort_layers
from benchmarks.schedule import Results

SMALL_ROW = "4096x4096:fp8-channel@small"


def timed(times: dict[int, float]) -> Results:
    """Its floor is 3 us."""
    return {"cells": [{"tokens": n, "us": us, "bytes": 6e6, "flops": 0} for n, us in times.items()], "finished": True}


@pytest.fixture
def results() -> Results:
    """The plugin takes 10 us and every peer 20, except in the held-out rows (30) and the skewed ones (15)."""
    peers_us = dict.fromkeys(SETS["held-out"], 30) | dict.fromkeys(SETS["skewed"], 15)
    jobs = {"floor": {"launch_us": 1, "read_tb_per_s": 3, "bf16_tflops": 800, "finished": True}}
    for row in (Row.parse(name) for name in SETS["comparison"] if name != "engine"):
        for backend in row.backends:
            us = 10 if backend == "plugin" else peers_us.get(row.name, 20)
            jobs[f"{row.name}:{backend}"] = timed(dict.fromkeys(row.default_tokens, us))
    return {"started": "1", "card": "Test card", "cores": 1, "versions": {}, "jobs": jobs}


def test_each_set_has_its_own_mean_and_worst_cell(results: Results) -> None:
    results["jobs"]["8192x8192:fp8-channel:cutlass"]["cells"][0]["us"] = 5
    results["jobs"]["v4-flash:fp8-block:triton"]["cells"][2]["us"] = 9
    results["jobs"]["glm-air:awq:marlin"] = {"error": "no such kernel"}
    results["jobs"]["qwen3-30b:gptq@skewed:plugin"] = {"error": "no such kernel"}
    text = report.render([results])
    for line in (
        "| Expert layers | 1.97x | 0.900x (v4-flash:fp8-block at 16, triton) | 56 of 56 | 0 |",
        "| Linear layers | 1.94x | 0.500x (8192x8192:fp8-channel at 1, cutlass) | 48 of 48 | 0 |",
        "from 16 tokens | 1.95x | 0.900x (v4-flash:fp8-block at 16, triton) | 30 of 30 | 0 |",
        f"| Small batches | 2.00x | 2.000x ({SMALL_ROW} at 1, humming) | 36 of 36 | 0 |",
        "| Held-out models | 3.00x | 3.000x (qwen3-235b-tp8:nvfp4 at 1, marlin) | 28 of 28 | 7 |",
        "| Skewed routing | 1.50x | 1.500x (qwen3-30b:fp8-block@skewed at 1, marlin) | 14 of 21 | 0 |",
        "| **all** | 1.91x | 2.00x | 2.00x | 2.00x |",
    ):
        assert text.count(line) == 1, line


def test_what_is_shown_beside_a_small_batch_is_never_its_peer(results: Results) -> None:
    asides = {"plugin-cuda-core": 4, "plugin-tensor-core": 8, "plugin-fp8_gemm": 2.5, "scaled_mm": 5}
    results["jobs"] = {name: job for name, job in results["jobs"].items() if name.startswith(("floor", SMALL_ROW))}
    results["jobs"] |= {f"{SMALL_ROW}:{backend}": timed({1: us}) for backend, us in asides.items()}
    text = report.render([results])
    beside = "4.0 (50%) | 8.0 (25%) | 2.5 (80%) | 5.0 (40%)"
    assert f"| 4096x4096 | 1 | 2.00x | 10.0 (20%) | 20.0 (10%) | 20.0 (10%) | {beside} |" in text
    assert "ours is 2.00x as fast" in text
    results["jobs"]["floor"] = {}
    assert "|  | 2 | 2.00x | 10.0 | 20.0 | 20.0 | - | - | - | - |" in report.render([results])


def test_both_engines_come_from_one_run(results: Results) -> None:
    def engines(started: str, stock: Results, ours: Results) -> Results:
        jobs = {"engine:stock": {"tokens_per_s": stock}, "engine:plugin": {"tokens_per_s": ours}}
        return results | {"started": started, "jobs": jobs}

    first = engines("1", {"decode": 200, "prefill": 50000}, {"decode": 300})
    text = report.render([first, engines("2", {"decode": 100}, {})])
    assert "| decode | 200 | 300 | 1.50x |\n| prefill | 50,000 | - | - |" in text
    assert "| decode | - | 400 | - |" in report.render([first, engines("2", {}, {"decode": 400})])


def test_a_panel_marks_the_peer_the_floor_and_the_plugin(results: Results) -> None:
    figure = chart.make_figure("Test card", sort_layers(collect([results])))
    assert len(figure.axes) == len(SETS["comparison"]) - 1
    peer, floor, ours = figure.axes[0].lines
    assert figure.axes[0].get_title() == "qwen3-30b:gptq"
    assert list(ours.get_xdata()) == [1, 4, 16, 64, 256, 1024, 8192]
    assert [set(line.get_ydata()) for line in (peer, floor, ours)] == [{1}, {20 / 3}, {2}]


def test_the_chart_is_small_and_the_same_every_time(results: Results, tmp_path: Path) -> None:
    paths = [tmp_path / name for name in ("first.svg", "second.svg")]
    for path in paths:
        chart.draw("Test card", sort_layers(collect([results])), path)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert paths[0].stat().st_size < 150_000
    assert "Skewed routing" in ElementTree.parse(paths[0]).getroot().itertext()
