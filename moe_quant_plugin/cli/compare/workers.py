"""Runs jobs in worker processes, and ends each worker with all that it started.

A job is a generator function. Each step runs it to its next `yield`, which gives a dictionary of results. An
exception, a crash or a missed deadline gives one with an "error" instead, and is the job's last.
"""

import contextlib
import gc
import multiprocessing
import os
import pkgutil
import signal
import threading
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

Results = dict[str, Any]

CONTEXT = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
REST = 0.3  # seconds before a job is timed, since a card that has hit its power limit keeps a low clock for a moment
_POLL = 0.5  # seconds between looks at whether a worker lives
_MAX_ERROR = 1000  # characters


@dataclass(frozen=True)
class Job:
    name: str
    function: str  # "module:name", imported only by the worker
    arguments: tuple[Any, ...]
    process: str = ""  # In a wave, jobs with the same value share a worker, and build one after another.
    steps: int = 2

    def log(self, folder: Path) -> Path:
        return folder / f"{self.name.replace(':', '_').replace('/', '_')}.log"


def run_alone(job: Job, logs: Path, step_limits: Sequence[float]) -> Generator[Results, None, None]:
    """The results of each step, up to the first error. Each step has its own limit, in seconds."""
    worker = _Worker(logs)
    try:
        for limit in step_limits:
            worker.advance(job)
            yield (results := worker.receive(job, time.monotonic() + limit))
            if "error" in results:
                return
    finally:
        worker.kill()
        worker.process.join()


def run_wave(
    jobs: Sequence[Job],
    logs: Path,
    *,
    build_limit: float,
    timing_limit: float,
    awaiting: Callable[[Job], None] = lambda job: None,
) -> Generator[tuple[Job, Results], None, None]:
    """Jobs of two steps: they build side by side, and are then timed one at a time.

    Yields each job once, with its results and whether it "finished". `awaiting` is told of each wait for a build.
    """
    workers: dict[str, _Worker] = {}
    try:
        for job in jobs:
            if job.process not in workers:
                workers[job.process] = _Worker(logs)
            workers[job.process].advance(job)
        deadline, built = time.monotonic() + build_limit, []
        for job in jobs:
            awaiting(job)
            built.append(workers[job.process].receive(job, deadline))
        for job, results in zip(jobs, built, strict=True):
            if "error" not in results:
                time.sleep(REST)
                workers[job.process].advance(job)
                results |= workers[job.process].receive(job, time.monotonic() + timing_limit)
            yield job, results | {"finished": "error" not in results}
    finally:
        for worker in workers.values():  # Leaving the GPU is slow, so all are killed before any is waited for.
            worker.kill()
        for worker in workers.values():
            worker.process.join()


class _Worker:
    """A process that answers requests in the order that they were sent."""

    def __init__(self, logs: Path) -> None:
        self._pipe, theirs = CONTEXT.Pipe()
        self._cause_of_death: str | None = None
        self.process = CONTEXT.Process(target=_serve, args=(theirs, logs))
        self.process.start()
        theirs.close()

    def advance(self, job: Job) -> None:
        """Asks for the job's next step, without waiting for it."""
        with contextlib.suppress(ConnectionError):  # `receive` reports a dead worker
            self._pipe.send(job)

    def receive(self, job: Job, deadline: float) -> Results:
        if self._cause_of_death:
            return {"error": f"it shared a process with {self._cause_of_death}"}
        try:
            # The pipe stays open while anything that the worker forked lives, so its end cannot be waited for.
            while not self._pipe.poll(_POLL) and self.process.is_alive() and time.monotonic() < deadline:
                pass
            if self._pipe.poll():
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
        status = self.process.exitcode
        error = "it was still running at the time limit" if status is None else _describe_exit(status)
        self.kill()
        self.process.join()
        self._cause_of_death = f"{job.name}: {error}"
        return {"error": error}

    def kill(self) -> None:
        """Ends the process, with the ranks and compilers that it started."""
        if self.process.pid and not self._cause_of_death:
            _kill_tree(self.process.pid)


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "its process was killed, as the system does when it runs out of memory"
    return f"its process ended with {f'status {status}' if status >= 0 else signal.Signals(-status).name}"


def _kill_tree(leader: int) -> None:
    """The process group holds orphans too, and the descendants include those with a group of their own."""
    descendants = []
    with contextlib.suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(leader).children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for kill in (os.killpg, os.kill):  # A worker that is still starting has no group yet.
        with contextlib.suppress(ProcessLookupError):
            kill(leader, signal.SIGKILL)


def _end_with_parent() -> None:
    """A parent that is killed outright cannot clean up, and its workers would keep the GPU."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    _kill_tree(os.getpid())


def _serve(pipe: Connection, logs: Path) -> None:
    started: dict[str, Generator[Results, None, None]] = {}
    steps: dict[str, int] = {}
    try:
        os.setpgid(0, 0)  # Ctrl-C then reaches only the parent, which ends the whole group.
        threading.Thread(target=_end_with_parent, daemon=True).start()
        while job := pipe.recv():
            with job.log(logs).open("a") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            try:
                if job.name not in started:
                    started[job.name], steps[job.name] = pkgutil.resolve_name(job.function)(*job.arguments), 0
                gc.freeze()  # or every collection would walk all of vLLM's modules
                results = next(started[job.name])
                steps[job.name] += 1
                if steps[job.name] == job.steps:
                    started.pop(job.name).close()  # frees its layers and temporary folders
                pipe.send(results)
            except Exception as error:
                traceback.print_exc()
                pipe.send({"error": f"{type(error).__name__}: {error}"[:_MAX_ERROR]})
    except (EOFError, ConnectionError):  # the parent is gone
        _kill_tree(os.getpid())
    finally:
        os._exit(1)  # A torch.distributed group that is still up can hang the interpreter's exit.
