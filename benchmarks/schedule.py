"""Runs jobs in other processes: they build side by side, and then have the machine to themselves in turn.

A job is a generator function. Up to its first `yield` it may overlap with others. Whatever it yields, a dictionary,
is added to its results. Jobs run in waves, so that the GPU's memory holds them, and a wave imports its modules while
the one before it finishes building. The jobs that share a process build one after another.
"""

import contextlib
import gc
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

Results = dict[str, Any]
Recorder = Callable[[str, Results], None]


@dataclass(frozen=True)
class Job:
    name: str
    function: str  # "module:name", imported only by the job's process
    arguments: tuple[Any, ...] = ()
    process: str | None = None  # shared with the wave's other jobs that name it; by default, one of its own
    niceness: int = 0


@dataclass(frozen=True)
class Limits:
    """In seconds."""

    total: float
    build: float  # for a wave
    turn: float = 30
    rest: float = 0  # before each turn
    usual_turn: float = 0.6
    usual_build: float = 15


def run_waves(waves: Sequence[Sequence[Job]], record: Recorder, logs: Path, limits: Limits) -> None:
    """Passes results to `record` as they come. A job's last result is "finished", or "error" if it fails or is late."""
    end = time.monotonic() + limits.total

    def deadline(seconds: float) -> float:
        return min(time.monotonic() + seconds, end)

    with contextlib.ExitStack() as cleanup:

        def start(jobs: Sequence[Job]) -> list[_Worker]:
            shares: dict[str, list[Job]] = {}
            for job in jobs:
                shares.setdefault(job.process or job.name, []).append(job)
            return [
                cleanup.enter_context(contextlib.closing(_Worker(share, record, logs))) for share in shares.values()
            ]

        workers = start(waves[0])
        _await(workers, deadline(limits.build), "importing")
        for jobs, following_jobs in zip(waves, (*waves[1:], []), strict=True):
            # A slow build must not cost the others their turns.
            built_by = min(deadline(limits.build), end - (limits.rest + limits.usual_turn) * len(jobs))
            for worker in workers:
                worker.build(last_start=built_by - limits.usual_build)
            _await(workers, built_by, "building", leave=len(workers) // 2)
            following = start(following_jobs)
            _await(workers, built_by, "building")
            _await(following, deadline(limits.build), "importing")
            for job in jobs:
                for worker in workers:
                    if job.name in worker.pending:
                        time.sleep(limits.rest)
                        worker.ask(job.name)
                        _await([worker], deadline(limits.turn), "waiting or measuring")
            for worker in workers:  # Leaving the GPU is slow, so they do it together, and while nothing is timed.
                worker.kill()
            for worker in workers:
                worker.close()
            workers = following


def log_file(logs: Path, name: str) -> Path:
    return logs / f"{name.replace(':', '_')}.log"


class _Worker:
    """The scheduler's end of a process."""

    def __init__(self, jobs: Sequence[Job], record: Recorder, logs: Path) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.is_busy = True
        self.pending = [job.name for job in jobs]  # neither finished nor failed
        self._current, self._record = jobs[0].name, record
        self._unbuilt: list[str] = []
        self._last_start = 0.0
        for job in jobs:
            log_file(logs, job.name).touch()
        self._process = spawn.Process(target=_work, args=(jobs, theirs, logs))
        self._process.start()
        theirs.close()

    def build(self, last_start: float) -> None:
        """Builds each job. After `last_start` the rest are given up, since a late one takes the process with it."""
        if self.pending:
            first, *self._unbuilt = self.pending
            self._last_start = last_start
            self.ask(first)

    def ask(self, name: str) -> None:
        """Has the job build or, if it is built, take its turn."""
        self._current, self.is_busy = name, True
        with contextlib.suppress(ConnectionError):  # `receive` reports the death
            self.pipe.send(name)

    def receive(self) -> None:
        try:
            results = self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            return self.fail(f"its process ended with status {self._process.exitcode}")
        if results is not None:
            return self._report(self._current, results)
        self.is_busy = False
        while self._unbuilt and time.monotonic() > self._last_start:
            self._report(self._unbuilt.pop(0), {"error": "its build could not start within the time limit"})
        if self._unbuilt:
            self.ask(self._unbuilt.pop(0))

    def _report(self, name: str, results: Results) -> None:
        if "error" in results or "finished" in results:
            self.pending.remove(name)
        self._record(name, results)

    def fail(self, error: str) -> None:
        self.close()
        for name in list(self.pending):
            cause = error if name == self._current else f"it shared a process with {self._current}: {error}"
            self._report(name, {"error": cause})

    def kill(self) -> None:
        """Ends the process and any compilers that it started."""
        if not self.pipe.closed:
            assert self._process.pid
            self._process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        """Returns once the process has left the GPU."""
        self.kill()
        self._process.join()
        self.pipe.close()
        self.is_busy = False


def _await(workers: Sequence[_Worker], deadline: float, step: str, leave: int = 0) -> None:
    """Returns when at most `leave` workers are busy."""
    while len(busy := [worker for worker in workers if worker.is_busy]) > leave:
        ready = wait([worker.pipe for worker in busy], max(0, deadline - time.monotonic()))
        for worker in busy:
            if worker.pipe in ready:
                worker.receive()
            elif not ready:
                worker.fail(f"it was still {step} at the time limit")


def _work(jobs: Sequence[Job], pipe: Connection, logs: Path) -> None:
    """Steps whichever job the scheduler names, and sends None whenever it is idle."""
    by_name = {job.name: job for job in jobs}
    built: dict[str, Iterator[Results]] = {}
    try:
        os.setpgid(0, 0)
        _log_into(log_file(logs, jobs[0].name))
        for job in jobs:
            with contextlib.suppress(Exception):  # it fails again, and is reported, when the job builds
                pkgutil.resolve_name(job.function)
        gc.freeze()  # or every collection would go through all of vLLM's modules
        os.nice(min(job.niceness for job in jobs))
        while True:
            pipe.send(None)
            job = by_name[pipe.recv()]
            _log_into(log_file(logs, job.name))
            try:
                if job.name in built:
                    for results in built.pop(job.name):
                        pipe.send(results)
                    pipe.send({"finished": True})
                else:
                    built[job.name] = pkgutil.resolve_name(job.function)(*job.arguments)
                    pipe.send(next(built[job.name]))
                    gc.freeze()  # and through the modules and layers that the build added
            except Exception as error:
                traceback.print_exc()
                pipe.send({"error": f"{type(error).__name__}: {error}"[:500]})
    finally:
        os._exit(1)  # a process group that is not shut down can hang the interpreter's exit


def _log_into(log: Path) -> None:
    sys.stdout.flush()
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
