"""`moe-quant compare` leaves no process behind, however it or a worker ends."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from moe_quant_plugin.cli.compare.workers import Job, run_alone

# A module for the workers. Its children stand for vLLM's ranks: one is forked, and one has a session of its own.
JOBS = """
import os, pathlib, signal, subprocess, time

def start_ranks(file, *_):
    if not (forked := os.fork()):
        time.sleep(600)
        os._exit(0)
    apart = [subprocess.Popen(["sleep", "600"], start_new_session=True).pid] if file.endswith("apart") else []
    pathlib.Path(file + ".new").write_text(" ".join(map(str, [os.getpid(), forked, *apart])))
    os.rename(file + ".new", file)

def crash(file):
    start_ranks(file)
    yield {"step": 1}
    os.kill(os.getpid(), signal.SIGSEGV)

def hang(file, *_):
    start_ranks(file)
    yield time.sleep(600)
"""
COMMAND = """
import signal, sys
from moe_quant_plugin.cli import main
from moe_quant_plugin.cli.compare import runs, workers

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it in its background jobs.
runs.Job = lambda name, function, arguments: workers.Job(name, "compare_jobs:hang", arguments)
sys.exit(main(["compare", sys.argv[1]]))
"""


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def have_ended(file):
    def lives(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(lives, file.read_text().split()))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "compare_jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_a_crash_is_seen_though_a_rank_keeps_the_pipe_open(folder):
    job = Job("crash", "compare_jobs:crash", (str(folder / "pids"),), steps=3)
    assert list(run_alone(job, folder, 3 * [500])) == [{"step": 1}, {"error": "its process ended with SIGSEGV"}]
    wait_until(lambda: have_ended(folder / "pids"))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_whole_tree_ends_with_the_command(folder, ending):
    pids = folder / "pids-apart"
    process = subprocess.Popen(
        [sys.executable, "-c", COMMAND, pids.name],
        cwd=folder,
        env=os.environ | {"TMPDIR": folder},
        stderr=subprocess.PIPE,
    )
    wait_until(lambda: pids.exists() or process.poll() is not None)
    assert pids.exists() and not have_ended(pids)
    process.send_signal(ending)
    wait_until(lambda: have_ended(pids))
    _, errors = process.communicate()
    if ending != signal.SIGKILL:
        assert process.returncode == 130 and b"Interrupted" in errors and b"Traceback" not in errors
        assert list(folder.glob("moe-quant-compare-*")) == []
