"""The two commands from end to end, with scripted jobs in place of measurements."""

import copy
import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from benchmarks import plan, report, run
from benchmarks.catalog import Row
from benchmarks.schedule import Job, Results

PAGE = f"before\n{report.BEGIN}\nold tables\n{report.END}\nafter\n"


def scripted(name: str, function: str, arguments: tuple = ()) -> Job:
    return Job(name, "scripted_jobs:" + function.partition(":measure_")[2], arguments)


@pytest.fixture(scope="module")
def output(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Humming fails, since the script has no times for it."""
    path = tmp_path_factory.mktemp("results") / "run.json"
    with (
        mock.patch.multiple(run, query_gpu={"driver_version": "580.1", "memory.total": "81559"}.get),
        mock.patch.object(plan, "Job", scripted),
        mock.patch.dict(os.environ),
    ):
        assert run.main(["qwen3-30b:gptq", "--tokens", "1", "16", "64", "--output", str(path)]) == 0
    return path


@pytest.fixture
def results(output: Path) -> Results:
    return json.loads(output.read_text())


def test_a_run_leaves_its_results_and_the_failed_jobs_output(output: Path) -> None:
    assert sorted(os.listdir(output.parent)) == ["run.json", "run.log"]
    log = output.with_suffix(".log").read_text()
    assert "humming is compiling" in log
    assert "marlin" not in log


def test_the_report_replaces_only_the_tables(output: Path, tmp_path: Path) -> None:
    page = tmp_path / "page.md"
    page.write_text(PAGE)
    for _ in range(2):
        report.main([str(output), "--document", str(page)])
    text = page.read_text()
    assert text.startswith(f"before\n{report.BEGIN}\n\n![Speed-up")
    assert f"({report.CHART})\n\n### Test card" in text
    assert "qwen3-30b:gptq" in (tmp_path / report.CHART).read_text()
    assert text.endswith(f"{report.END}\nafter\n")
    assert "old tables" not in text
    for line in (
        "| qwen3-30b:gptq | 2.00x | 0.80x | 2.00x | 0.80x |",
        "|  | floor | 3.0 | 4.0 | 16.0 |",
        "**Cells where a peer is faster**: 1 of 3.",
        "| qwen3-30b:gptq | 64 (0.800x, marlin) |",
        "| qwen3-30b:gptq | 311.4 | 102.0% | 102.0% | 12.5 | 12.5 |",
        "| qwen3-30b:gptq | 250 | 250 | 5.0% | 5.0% |",
        "ready in 4.5 s",
        "| qwen3-30b:gptq:humming | KeyError: 'humming' |",
    ):
        assert text.count(line) == 1, line


def test_each_cell_is_held_against_its_own_fastest_peer(results: Results) -> None:
    cells = [{"tokens": tokens, "us": us, "bytes": 0, "flops": 0} for tokens, us in ((1, 5), (16, 99))]
    results["jobs"]["qwen3-30b:gptq:humming"] = {"cells": cells}
    text = report.render([results])
    assert "| 1 (0.500x, humming), 64 (0.800x, marlin) |" in text
    assert "| qwen3-30b:gptq:humming | the run was stopped |" in text


def test_int8_rows_meet_humming_and_a_floor_of_twice_the_rate(results: Results) -> None:
    assert Row.parse("qwen3-30b:gptq+int8").backends == ("plugin", "humming")
    results["jobs"] = {name.replace("gptq", "gptq+int8"): job for name, job in results["jobs"].items()}
    assert "|  | floor | 3.0 | 3.0 | 8.0 |" in report.render([results])


@pytest.mark.parametrize("path", sorted(report.RESULTS.glob("*.json")), ids=lambda path: path.name)
def test_recorded_results_still_make_tables(path: Path) -> None:
    assert "| --- |" in report.render([report.load(path)])


def test_grouped_gemms_have_tables_of_their_own(results: Results) -> None:
    def job(*times: float) -> Results:
        facts = {"bytes": 1e8, "flops": 4e9, "relative_error": 0.0017}
        return {"cells": [{"tokens": 4**index, "us": us, **facts} for index, us in enumerate(times)]}

    backends = {"plugin-fp32": job(40, 100), "plugin-e8m0": job(50), "deep_gemm": job(80, 80)}
    results["jobs"] = {f"masked:8x128x256:{name}": job for name, job in backends.items()}
    text = report.render([results])
    assert "With FP32 scales, 1.26x in geometric mean and 0.80x at worst. With E8M0 scales, 1.60x" in text
    assert "| 8x128x256 | 4 | 80.0 | 100.0 | 0.80x | 1000 | 40 | 1.7e-03 | - | - | - | - | - |" in text
    assert "contiguous" not in text


def test_one_command_measures_and_redraws_and_needs_no_matplotlib(
    results: Results, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    """The earlier run has the extras and three cells, and this one has no extras and one cell."""
    page = tmp_path / "page.md"
    page.write_text(PAGE)
    (tmp_path / "earlier.json").write_text(json.dumps(results | {"started": "1999"}))
    monkeypatch.setattr(plan, "Job", scripted)
    monkeypatch.setattr(run, "describe_software", dict)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with mock.patch.multiple(report, RESULTS=tmp_path, DOCUMENT=page), mock.patch.dict(os.environ):
        assert run.main(["qwen3-30b:gptq", "--tokens", "1", "--memory", "80", "--speed-only", "--report"]) == 0
    printed = capsys.readouterr().out
    assert "| qwen3-30b:gptq | 311.4 | 102.0% | 102.0% | - | - |" in printed
    assert "Repacking" not in printed and "cold-start" not in printed
    assert "pip install matplotlib" in printed and not (tmp_path / report.CHART).exists()
    assert "| qwen3-30b:gptq | 4.00x | - | 4.00x | - |" in page.read_text()
    assert "| qwen3-30b:gptq | 311.4 | 102.0% | 102.0% | 12.5 | 12.5 |" in page.read_text()


def test_a_ratio_never_spans_two_runs(results: Results) -> None:
    later = copy.deepcopy(results) | {"started": "2999"}
    later["jobs"]["qwen3-30b:gptq:marlin"] = {"error": "out of memory"}
    assert "| qwen3-30b:gptq | - | - | - | - |" in report.render([later, results])
    later["jobs"]["qwen3-30b:gptq:plugin"] = {}
    assert "| qwen3-30b:gptq | 2.00x |" in report.render([later, results])


@pytest.mark.parametrize(
    ("content", "message"), [(None, "Add the lines"), ("{", "is not JSON"), ("[]", "holds no benchmark results")]
)
def test_the_report_refuses_bad_files(
    output: Path, tmp_path: Path, capsys: pytest.CaptureFixture[str], content: str | None, message: str
) -> None:
    given, page = tmp_path / "given.json", tmp_path / "page.md"
    given.write_text(content or output.read_text())
    page.write_text("no markers")
    with pytest.raises(SystemExit):
        report.main([str(given), "--document", str(page)])
    assert message in capsys.readouterr().err
    assert page.read_text() == "no markers"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("llama:gptq", "SHAPE is NxK or one of qwen3-30b"),
        ("64x64:int3", "FORMAT is one of gptq"),
        ("64x64:mxfp4", "only for experts"),
        ("64x64:gptq+fp8", "only for experts"),
        ("mixtral:nvfp4+int8", "need INT4 weights"),
        ("masked:8x100x128", "multiples of 128"),
        ("mixtral:awq --backends machete", "choose from humming, marlin, plugin"),
        ("--tokens 0", "must be positive"),
        ("--memory 0", "must be positive"),
        ("64x64:gptq@small", "only for NxK:fp8-channel"),
        ("mixtral:fp8-channel@small", "only for NxK:fp8-channel"),
        ("64x64:gptq@skewed", "no routing to skew"),
        ("mixtral:awq@tilted", "is not a row"),
    ],
)
def test_the_run_refuses_bad_arguments(capsys: pytest.CaptureFixture[str], arguments: str, message: str) -> None:
    with pytest.raises(SystemExit):
        run.parse(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("256x128:gptq", 256 * 64 + 256 * 2),
        ("256x128:awq", 256 * 64 + 256 * 2 + 128),
        ("256x128:nvfp4", 256 * 64 + 256 * 8),
        ("256x128:fp8-block", 256 * 128 + 2 * 4),
        ("256x128:fp8-channel", 256 * 128 + 256 * 4),
        ("gpt-oss-120b:mxfp4", 128 * 3 * 2880 * (1440 + 90 + 2)),
    ],
)
def test_checkpoint_sizes(name: str, size: int) -> None:
    assert Row.parse(name).checkpoint_bytes == size
