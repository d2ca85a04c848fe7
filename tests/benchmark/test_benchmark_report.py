"""benchmarks.report: the docs show what was recorded, and a ratio has both its sides in one run."""

import pytest

from benchmarks import records
from benchmarks.report.__main__ import main
from benchmarks.report.page import BEGIN, CHART, DOCUMENT, END, render
from benchmarks.report.ratios import collect

ROW = "4096x4096:fp8-channel@small"


def run_of(started, times):
    """A run of ROW at one token. A back end without a time has failed."""
    jobs = {
        f"{ROW}:{backend}": {"cells": [{"tokens": 1, "us": us, "bytes": 1, "flops": 1}]} if us else {"error": "wrong"}
        for backend, us in times.items()
    }
    return {"started": started, "card": "Test card", "cores": 1, "versions": {}, "jobs": jobs}


def test_the_docs_show_the_recorded_results(tmp_path):
    page, text = tmp_path / "page.md", DOCUMENT.read_text()
    page.write_text(f"{text.partition(BEGIN)[0]}{BEGIN}\nold tables\n{END}{text.partition(END)[2]}")
    main(["--document", str(page)])
    assert page.read_text() == text, "run python -m benchmarks.report"
    assert all(title in (tmp_path / CHART).read_text() for title in ("Skewed routing", "qwen3-30b:gptq"))


def test_every_result_file_gives_the_docs_a_figure():
    def figures(runs):
        return [line for line in render(runs).splitlines() if line and not line.startswith("Run of")]

    runs = {path.name: records.load(path) for path in records.FOLDER.glob("*.json")}
    for name in runs:
        assert figures(run for other, run in runs.items() if other != name) != figures(runs.values()), f"delete {name}"


def test_the_fastest_peer_is_never_an_aside_or_a_failed_job():
    times = {"plugin": 10, "cutlass": 20, "humming": None, "plugin-cuda-core": 4, "scaled_mm": 5}
    assert collect([run_of("1", times)])[0].speedups() == {1: 2}
    assert "(4096x4096:fp8-channel@small at 1, cutlass) | 1 of 36 | 1 |" in render([run_of("1", times)])


def test_a_ratio_never_spans_two_runs():
    first = run_of("1", {"plugin": 10, "cutlass": 20})
    assert collect([first, run_of("2", {"plugin": 5, "cutlass": None})])[0].speedups() == {}
    assert collect([first, run_of("2", {"plugin": None, "cutlass": 40})])[0].speedups() == {1: 2}


@pytest.mark.parametrize(
    ("content", "message"), [(None, "Add the lines"), ("{", "is not JSON"), ("[]", "holds no benchmark results")]
)
def test_bad_files_are_refused(tmp_path, capsys, content, message):
    given, page = tmp_path / "given.json", tmp_path / "page.md"
    given.write_text(content) if content else records.save(run_of("1", {"plugin": 10}), given)
    page.write_text("no markers")
    with pytest.raises(SystemExit):
        main([str(given), "--document", str(page)])
    assert message in capsys.readouterr().err
    assert page.read_text() == "no markers"
