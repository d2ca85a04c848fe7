"""Jobs that need neither torch nor a GPU, for the processes that the scheduler starts."""

import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.catalog import Row
from benchmarks.schedule import Results

MICROSECONDS = {"plugin": {1: 10.0, 16: 20.0, 64: 50.0}, "marlin": {1: 40.0, 16: 20.0, 64: 40.0}}


def keep_diary(diary: Path, name: str, gathering: int) -> Iterator[Results]:
    """Does not finish building until `gathering` jobs have begun to."""

    def note(event: str) -> None:
        with diary.open("a") as file:
            file.write(f"{event} {name}\n")

    note("building")
    while diary.read_text().count("building") < gathering:
        time.sleep(0.01)
    note("built")
    yield {}
    note("timing")
    yield {"pid": os.getpid()}
    time.sleep(0.05)  # time for another to cut in, if the scheduler allowed it
    note("timed")


def identify() -> Iterator[Results]:
    yield {"pid": os.getpid(), "niceness": os.nice(0)}


def go_wrong(how: str, after: int) -> Iterator[Results]:
    for step in range(after):
        yield {f"step {step}": True}
    if how == "die":
        os._exit(3)
    if how == "hang":
        threading.Event().wait()
    raise ValueError("no such kernel")


def layer(row: Row, backend: str, tokens: list[int], has_extras: bool) -> Iterator[Results]:
    print(f"{backend} is compiling")
    times = MICROSECONDS[backend]
    yield {"card": "Test card", "weight_bytes": row.checkpoint_bytes * 1.02}
    yield {"cells": [{"tokens": n, "us": times[n], "bytes": 6e6, "flops": n * 2e8} for n in tokens]}
    if has_extras:
        yield {"host_us": 12.5}
        yield {"repack_seconds": 0.25, "repack_extra_bytes": row.checkpoint_bytes / 20}


def floor() -> Iterator[Results]:
    yield {"card": "Test card"}
    yield {"launch_us": 1, "read_tb_per_s": 3, "bf16_tflops": 800, "fp8_tflops": 1600}


def cold_start(row: Row) -> Iterator[Results]:
    yield {"row": row.name}
    yield {"first_block_seconds": 4.5, "second_block_seconds": 0.25, "kernels": 17}
