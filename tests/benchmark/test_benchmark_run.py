"""benchmarks.run: its plan, its scheduler, and the command from end to end with scripted jobs."""

import itertools
import os
from unittest import mock

import pytest

from benchmarks import plan, records, run
from benchmarks.catalog import ASIDES, SETS, parse_row
from moe_quant_plugin.cli.compare.shapes import Router
from moe_quant_plugin.cli.compare.workers import Job, run_wave


def run_scripted(logs, *jobs, timing_limit=600):
    """Each job is a name, a function in scripted_jobs, its arguments and its worker."""
    wave = [Job(name, f"scripted_jobs:{function}", *rest) for name, function, *rest in jobs]
    return {job.name: results for job, results in run_wave(wave, logs, build_limit=600, timing_limit=timing_limit)}


def test_jobs_build_together_and_are_timed_alone(tmp_path):
    diary = tmp_path / "diary"
    results = run_scripted(tmp_path, *((name, "keep_diary", (diary, name), on) for name, on in ("ax", "by", "cx")))
    assert diary.read_text().splitlines()[6:] == [f"{event} {name}" for name in "abc" for event in ("timing", "timed")]
    assert results["a"]["pid"] == results["c"]["pid"] != results["b"]["pid"]
    with pytest.raises(ProcessLookupError):
        os.kill(results["a"]["pid"], 0)


def test_an_exception_costs_one_job_and_a_crash_only_its_worker(tmp_path):
    results = run_scripted(
        tmp_path,
        ("raises", "go_wrong", ("raise",), "x"),
        ("spared", "measure_floor", (), "x"),
        ("crash", "go_wrong", ("die",), "x"),
        ("victim", "measure_floor", (), "x"),
        ("elsewhere", "measure_floor", (), "y"),
    )
    assert {name: job["error"] for name, job in results.items() if not job["finished"]} == {
        "raises": "ValueError: no such kernel",
        "crash": "its process ended with status 3",
        "victim": "it shared a process with crash: its process ended with status 3",
    }


def test_a_job_that_hangs_is_ended(tmp_path):
    results = run_scripted(tmp_path, ("stuck", "go_wrong", ("hang",), "x"), timing_limit=0.1)
    assert "time limit" in results["stuck"]["error"]


def test_a_wave_holds_whole_rows_fits_the_card_and_keeps_back_ends_apart():
    waves = plan.plan(run.parse(["comparison", "grouped", "--processes", "12"]), 80e9)
    for wave in waves:
        layers = [job for job in wave if ":" in job.name]
        rows = [job.arguments[0] for job in layers]
        assert [job.name for job in layers] == [
            f"{row.name}:{backend}" for row, _ in itertools.groupby(rows) for backend in row.backends
        ]
        assert sum(row.job_bytes for row in rows) <= plan.WEIGHTS_SHARE * 80e9 or len(set(rows)) == 1
        assert len({job.process for job in wave}) <= 12
        for first, second in itertools.combinations(wave, 2):
            if first.process == second.process:
                backends = {job.name.rpartition(":")[2] for job in (first, second)}
                assert len(backends) == 1 or backends <= set(ASIDES)
                assert not first.name.startswith("engine")
                assert backends != {"humming"} or first.arguments[0].activations == second.arguments[0].activations
    assert sum(map(len, waves)) == 2 + sum(len(parse_row(row).backends) for row in SETS["comparison"] + SETS["grouped"])


def test_a_models_router_can_be_replaced():
    own, plain = (run.parse(["v3-tp8:fp8-block", *flag]).rows[0].shape.router for flag in ([], ["--softmax-router"]))
    assert (own, plain) == (Router("sigmoid", groups=8, top_groups=4), Router())


@pytest.mark.parametrize(("failing", "status"), [("humming", 0), ("plugin", 1)])
def test_a_run_saves_its_results_and_the_output_of_what_failed(tmp_path, monkeypatch, capsys, failing, status):
    def scripted(name, function, arguments, process):
        if name.endswith(failing):  # The script has no times for this back end.
            arguments = (arguments[0], "broken", *arguments[2:])
        return Job(name, f"scripted_jobs:{function.partition(':')[2]}", arguments, process)

    monkeypatch.setattr(plan, "Job", scripted)
    monkeypatch.setattr(records, "query_gpu", {"driver_version": "580.1", "memory.total": "81559"}.get)
    output = tmp_path / "run.json"
    with mock.patch.dict(os.environ):
        assert run.main(f"qwen3-30b:gptq --tokens 1 16 64 --speed-only --output {output}".split()) == status
    assert records.load(output)["jobs"]["qwen3-30b:gptq:marlin"]["finished"]
    assert "broken is compiling" in (log := output.with_suffix(".log").read_text()) and "marlin" not in log
    printed = capsys.readouterr().out
    assert f"| qwen3-30b:gptq:{failing} | KeyError: 'broken' |" in printed
    assert "|  | floor | 3.0 | 4.0 | 16.0 |" in printed and "Each model had its own router." in printed
    assert ("| qwen3-30b:gptq | 2.00x | 0.80x | 2.00x | 0.80x |" in printed) == (failing != "plugin")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("llama:gptq", "SHAPE is NxK or one of qwen3-30b"),
        ("64x64:mxfp4", "only for experts"),
        ("gpt-oss-120b:gptq", "only in mxfp4"),
        ("mixtral:nvfp4+int8", "need INT4 weights"),
        ("masked:8x100x128", "multiples of 128"),
        ("mixtral:awq --backends machete", "choose from humming, marlin, plugin"),
        ("--memory 0", "must be positive"),
        ("64x64:gptq@small", "only for NxK:fp8-channel"),
        ("mixtral:awq@prefill", "only for a linear layer"),
        ("engine:awq", "engine or engine:fp8-block"),
        ("64x64:gptq@skewed", "no routing to skew"),
    ],
)
def test_bad_arguments_are_refused(capsys, arguments, message):
    with pytest.raises(SystemExit):
        run.parse(arguments.split())
    assert message in capsys.readouterr().err
