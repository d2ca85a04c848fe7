"""Jobs that need neither torch nor a GPU, for the workers that the scheduler starts."""

import os
import threading
import time

MICROSECONDS = {"plugin": {1: 10.0, 16: 20.0, 64: 50.0}, "marlin": {1: 40.0, 16: 20.0, 64: 40.0}}


def keep_diary(diary, name):
    """Does not finish building until two jobs have begun to."""

    def note(event):
        with diary.open("a") as file:
            file.write(f"{event} {name}\n")

    note("building")
    while diary.read_text().count("building") < 2:
        time.sleep(0.01)
    note("built")
    yield {"pid": os.getpid()}
    note("timing")
    time.sleep(0.05)  # time for another to cut in, if the scheduler allowed it
    note("timed")
    yield {}


def go_wrong(how):
    yield {}
    if how == "die":
        os._exit(3)
    if how == "hang":
        threading.Event().wait()
    raise ValueError("no such kernel")


def measure_layer(row, backend, tokens, has_extras):
    print(f"{backend} is compiling")
    times = MICROSECONDS[backend]
    yield {"card": "Test card"}
    yield {
        "cells": [{"tokens": m, "us": times[m], "bytes": 6e6, "flops": m * 2e8, "relative_error": 0} for m in tokens]
    }


def measure_floor():
    yield {"card": "Test card"}
    yield {"launch_us": 1, "read_tb_per_s": 3, "bf16_tflops": 800, "fp8_tflops": 1600}
