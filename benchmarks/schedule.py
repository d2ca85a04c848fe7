"""Runs jobs in worker processes: they build side by side, and are then timed one at a time.

A job is a generator function that yields two dictionaries of results: one when it is built, and one when it is timed.
"""

import contextlib
import gc
import multiprocessing
import os
import pkgutil
import signal
import time
import traceback
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.records import Results

TIMING_LIMIT = 60.0  # seconds for one job
REST = 0.3  # seconds before a job is timed, since a card that has hit its power limit keeps a low clock for a moment


@dataclass(frozen=True)
class Job:
    name: str
    function: str  # "module:name", imported only by the worker
    arguments: tuple[Any, ...]
    process: str  # Jobs with the same value share a worker, and build one after another.

    def log(self, folder: Path) -> Path:
        return folder / f"{self.name.replace(':', '_')}.log"


def run_wave(jobs: Sequence[Job], logs: Path, build_limit: float) -> Iterator[tuple[Job, Results]]:
    """Yields each job once: with its results and "finished", or with an "error"."""
    workers = {process: _Worker(logs) for process in {job.process for job in jobs}}
    try:
        for job in jobs:
            workers[job.process].advance(job)
        deadline = time.monotonic() + build_limit
        built = [workers[job.process].receive(job, deadline) for job in jobs]
        for job, results in zip(jobs, built, strict=True):
            if "error" not in results:
                time.sleep(REST)
                workers[job.process].advance(job)
                results |= workers[job.process].receive(job, time.monotonic() + TIMING_LIMIT)
            yield job, results | {"finished": "error" not in results}
    finally:
        for worker in workers.values():  # Leaving the GPU is slow, so all are killed before any is waited for.
            worker.kill()
        for worker in workers.values():
            worker.process.join()


class _Worker:
    """A process that answers requests in the order that they were sent."""

    def __init__(self, logs: Path) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._cause_of_death: str | None = None
        self.process = spawn.Process(target=_serve, args=(theirs, logs))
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
            if self._pipe.poll(max(0, deadline - time.monotonic())):
                return self._pipe.recv()
            error = "it was still running at the time limit"
        except (EOFError, ConnectionError):
            self.process.join(5)
            error = f"its process ended with status {self.process.exitcode}"
        self.kill()
        self.process.join()
        self._cause_of_death = f"{job.name}: {error}"
        return {"error": error}

    def kill(self) -> None:
        """Ends the process and any compilers that it started."""
        if self.process.pid and not self._cause_of_death:
            self.process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)


def _serve(pipe: Connection, logs: Path) -> None:
    started: dict[str, Generator[Results, None, None]] = {}
    try:
        os.setpgid(0, 0)
        while job := pipe.recv():
            with job.log(logs).open("a") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            try:
                if not (is_built := job.name in started):
                    started[job.name] = pkgutil.resolve_name(job.function)(*job.arguments)
                gc.freeze()  # or every collection would walk all of vLLM's modules
                results = next(started[job.name])
                if is_built:
                    started.pop(job.name).close()  # frees its layers and temporary folders
                pipe.send(results)
            except Exception as error:
                traceback.print_exc()
                pipe.send({"error": f"{type(error).__name__}: {error}"[:500]})
    finally:
        os._exit(1)  # A torch.distributed group that is still up can hang the interpreter's exit.
