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


@dataclass(frozen=True)
class Limits:
    """In seconds."""

    total: float
    build: float  # for a wave
    turn: float = 30
    usual_turn: float = 1.5


def make_waves(groups: Sequence[Sequence[Job]], width: int) -> list[list[Job]]:
    """Waves of at most `width` jobs, in order. A group stays together, even if it is wider."""
    waves: list[list[Job]] = []
    for group in filter(None, groups):
        if not waves or len(waves[-1]) + len(group) > width:
            waves.append([])
        waves[-1] += group
    return waves


def run_waves(waves: Sequence[Sequence[Job]], record: Recorder, logs: Path, limits: Limits) -> None:
    """Passes results to `record` as they come. A job's last result is "finished", or "error" if it fails or is late."""
    end = time.monotonic() + limits.total

    def deadline(seconds: float) -> float:
        return min(time.monotonic() + seconds, end)

    with contextlib.ExitStack() as cleanup:

        def start(jobs: Sequence[Job]) -> list[_Worker]:
            return [cleanup.enter_context(contextlib.closing(_Worker(job, record, logs))) for job in jobs]

        wave = start(waves[0])
        _await(wave, deadline(limits.build), "importing")
        for following_jobs in (*waves[1:], []):
            # A slow build must not cost the others their turns.
            built_by = min(deadline(limits.build), end - limits.usual_turn * len(wave))
            for worker in wave:
                worker.proceed()
            _await(wave, built_by, "building", leave=len(wave) // 2)
            following = start(following_jobs)
            _await(wave, built_by, "building")
            _await(following, deadline(limits.build), "importing")
            for worker in wave:
                worker.proceed()
                _await([worker], deadline(limits.turn), "waiting or measuring")
            for worker in wave:  # Leaving the GPU is slow, so they do it together, and while nothing is timed.
                worker.kill()
            for worker in wave:
                worker.close()
            wave = following


def log_file(logs: Path, name: str) -> Path:
    return logs / f"{name.replace(':', '_')}.log"


class _Worker:
    """The scheduler's end of a job's process."""

    def __init__(self, job: Job, record: Recorder, logs: Path) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.is_busy = True
        self._name, self._record = job.name, record
        log = log_file(logs, job.name)
        log.touch()
        self._process = spawn.Process(target=_work, args=(job, theirs, log))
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
        pipe.send({"finished": True})
        pause()
    except Exception as error:
        traceback.print_exc()
        pipe.send({"error": f"{type(error).__name__}: {error}"[:500]})
    finally:
        os._exit(0)  # a process group that is not shut down can hang the interpreter's exit
