"""Runs jobs in processes of their own: they build side by side, and then have the machine to themselves in turn.

A job is a generator function. Up to its first `yield` it may overlap with others. Whatever it yields, a dictionary,
is added to its results. Jobs run in waves, so that the GPU's memory holds them, and a wave imports its modules while
the one before it finishes building.
"""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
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


def make_waves(groups: Sequence[Sequence[Job]], width: int) -> list[list[Job]]:
    """Waves of at most `width` jobs, in order. A group stays together, even if it is wider."""
    waves: list[list[Job]] = []
    for group in filter(None, groups):
        if not waves or len(waves[-1]) + len(group) > width:
            waves.append([])
        waves[-1] += group
    return waves


def run_waves(
    waves: Sequence[Sequence[Job]], record: Recorder, logs: Path, build_limit: float, turn_limit: float
) -> None:
    """Passes results to `record` as they come. A job that fails, dies or overruns a limit gets an "error" result."""
    with contextlib.ExitStack() as cleanup:

        def start(jobs: Sequence[Job]) -> list[_Worker]:
            return [cleanup.enter_context(contextlib.closing(_Worker(job, record, logs))) for job in jobs]

        wave = start(waves[0]) if waves else []
        for index in range(len(waves)):
            deadline = time.monotonic() + build_limit
            _await(wave, deadline, "importing")
            for worker in wave:
                worker.proceed()
            _await(wave, deadline, "building", leave=len(wave) // 2)
            following = start(waves[index + 1]) if index + 1 < len(waves) else []
            _await(wave, deadline, "building")
            _await(following, time.monotonic() + build_limit, "importing")
            for worker in wave:
                worker.proceed()
                _await([worker], time.monotonic() + turn_limit, "measuring")
                worker.close()
            wave = following


def log_file(logs: Path, name: str) -> Path:
    return logs / f"{name.replace(':', '_').replace('+', '_')}.log"


class _Worker:
    """The scheduler's end of a job's process."""

    def __init__(self, job: Job, record: Recorder, logs: Path) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.is_busy = True
        self._name, self._record = job.name, record
        self._process = spawn.Process(target=_work, args=(job, theirs, log_file(logs, job.name)))
        self._process.start()
        theirs.close()

    def proceed(self) -> None:
        if not self.pipe.closed:
            self.is_busy = True
            with contextlib.suppress(ConnectionError):  # `receive` reports the death
                self.pipe.send(None)

    def receive(self) -> None:
        try:
            results = self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            return self.fail(f"its process ended with status {self._process.exitcode}")
        if results is None:
            self.is_busy = False
        elif "error" in results:
            self.fail(results["error"])
        else:
            self._record(self._name, results)

    def fail(self, error: str) -> None:
        self.close()
        self._record(self._name, {"error": error})

    def close(self) -> None:
        """Ends the process and any compilers it started, and waits until it has left the GPU."""
        if not self.pipe.closed:
            assert self._process.pid
            self.is_busy = False
            self._process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.join()
            self.pipe.close()


def _await(workers: Sequence[_Worker], deadline: float, step: str, leave: int = 0) -> None:
    """Returns when at most `leave` workers are busy."""
    while len(busy := [worker for worker in workers if worker.is_busy]) > leave:
        ready = wait([worker.pipe for worker in busy], max(0, deadline - time.monotonic()))
        for worker in busy:
            if worker.pipe in ready:
                worker.receive()
            elif not ready:
                worker.fail(f"it was still {step} at the time limit")


def _work(job: Job, pipe: Connection, log: Path) -> None:
    def pause() -> None:
        pipe.send(None)
        pipe.recv()

    os.setpgid(0, 0)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        function = pkgutil.resolve_name(job.function)
        pause()
        steps = function(*job.arguments)
        pipe.send(next(steps))
        pause()
        for results in steps:
            pipe.send(results)
        sys.stdout.flush()
        pipe.send(None)
    except Exception as error:
        sys.stdout.flush()
        traceback.print_exc()
        pipe.send({"error": f"{type(error).__name__}: {error}"[:500]})
    finally:
        os._exit(0)  # a process group that is not shut down can hang the interpreter's exit
