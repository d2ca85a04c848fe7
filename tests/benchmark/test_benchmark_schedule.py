"""Jobs build together, are timed alone, and cannot take each other down."""

import os
from collections import defaultdict
from pathlib import Path

import pytest

from benchmarks.schedule import Job, Limits, Results, run_waves

PATIENT = Limits(total=600, build=300, turn=300)


def run(waves: list[list[Job]], logs: Path, limits: Limits = PATIENT) -> dict[str, Results]:
    results: dict[str, Results] = defaultdict(dict)
    run_waves(waves, lambda name, news: results[name].update(news), logs, limits)
    return results


def test_nothing_else_runs_during_a_turn(tmp_path: Path) -> None:
    diary = tmp_path / "diary"
    waves = [
        [Job(name, "scripted_jobs:keep_diary", (diary, name, gathering)) for name in names]
        for names, gathering in (("abc", 3), ("de", 5))
    ]
    results = run(waves, tmp_path)
    events = diary.read_text().splitlines()
    assert events[6:12] + events[16:] == [f"{event} {name}" for name in "abcde" for event in ("timing", "timed")]
    for job in results.values():
        assert job["finished"]
        with pytest.raises(ProcessLookupError):
            os.kill(job["pid"], 0)


def test_a_failure_keeps_its_results_and_spares_the_rest(tmp_path: Path) -> None:
    failing = [
        Job("import", "scripted_jobs:missing"),
        Job("build", "scripted_jobs:go_wrong", ("raise", 0)),
        Job("turn", "scripted_jobs:go_wrong", ("die", 2)),
    ]
    results = run([[*failing, Job("same wave", "scripted_jobs:floor")], [Job("next", "scripted_jobs:floor")]], tmp_path)
    assert "no attribute 'missing'" in results["import"]["error"]
    assert results["build"] == {"error": "ValueError: no such kernel"}
    assert "Traceback" in (tmp_path / "build.log").read_text()
    assert results["turn"] == {"step 0": True, "step 1": True, "error": "its process ended with status 3"}
    assert results["same wave"]["finished"] and results["next"]["finished"]


def test_a_turn_that_hangs_is_ended(tmp_path: Path) -> None:
    results = run([[Job("stuck", "scripted_jobs:go_wrong", ("hang", 1))]], tmp_path, Limits(600, 300, turn=0.1))
    assert results["stuck"] == {"step 0": True, "error": "it was still waiting or measuring at the time limit"}


def test_building_stops_in_time_for_the_turns(tmp_path: Path) -> None:
    limits = Limits(total=6000, build=6000, usual_turn=6000)
    results = run([[Job("stuck", "scripted_jobs:go_wrong", ("hang", 0))]], tmp_path, limits)
    assert results["stuck"] == {"error": "it was still building at the time limit"}


def test_every_job_is_accounted_for_when_time_runs_out(tmp_path: Path) -> None:
    results = run([[Job(name, "scripted_jobs:go_wrong", ("hang", 0))] for name in "ab"], tmp_path, Limits(0, 300))
    assert ["time limit" in results[name]["error"] for name in "ab"] == [True, True]


def test_jobs_that_share_a_process_all_build_first_and_keep_their_order(tmp_path: Path) -> None:
    diary = tmp_path / "diary"
    jobs = [Job(name, "scripted_jobs:keep_diary", (diary, name, 0), process) for name, process in ("ax", "by", "cx")]
    results = run([jobs], tmp_path)
    assert diary.read_text().splitlines()[6:] == [f"{event} {name}" for name in "abc" for event in ("timing", "timed")]
    assert results["a"]["pid"] == results["c"]["pid"] != results["b"]["pid"]


def test_an_exception_spares_the_rest_of_a_process_and_a_crash_names_its_cause(tmp_path: Path) -> None:
    jobs = [
        Job("import", "scripted_jobs:missing", (), "shared"),
        Job("build", "scripted_jobs:go_wrong", ("raise", 0), "shared"),
        Job("turn", "scripted_jobs:go_wrong", ("raise", 1), "shared"),
        Job("spared", "scripted_jobs:floor", (), "shared"),
        Job("crash", "scripted_jobs:go_wrong", ("die", 1), "shared"),
        Job("victim", "scripted_jobs:floor", (), "shared"),
    ]
    results = run([jobs], tmp_path)
    assert results["build"]["error"] == results["turn"]["error"] == "ValueError: no such kernel"
    assert [(tmp_path / f"{name}.log").read_text().count("no such kernel\n") for name in ("turn", "spared")] == [1, 0]
    assert results["spared"]["finished"] and "error" not in results["spared"]
    assert results["victim"]["error"] == "it shared a process with crash: its process ended with status 3"


def test_no_build_starts_so_late_that_it_would_cost_a_built_job_its_turn(tmp_path: Path) -> None:
    jobs = [Job("built", "scripted_jobs:floor", (), "x"), Job("late", "scripted_jobs:go_wrong", ("hang", 0), "x")]
    results = run([jobs], tmp_path, Limits(600, 300, usual_build=300))
    assert results["built"]["finished"]
    assert results["late"] == {"error": "its build could not start within the time limit"}


def test_a_process_gives_way_if_its_jobs_ask(tmp_path: Path) -> None:
    results = run([[Job("polite", "scripted_jobs:identify", niceness=2)]], tmp_path)
    assert results["polite"]["niceness"] == min(os.nice(0) + 2, 19)
