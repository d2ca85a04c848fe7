"""Turns the chosen rows into waves of jobs, and shares a wave's jobs out among a few processes.

Importing vLLM takes longer than most jobs, so those of one back end share processes. Back ends never mix in one.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.catalog import (
    ASIDES,
    BARE_GEMMS,
    COLD_START,
    DEEP_GEMM,
    FLOOR,
    PLUGIN,
    Engine,
    Experts,
    Grouped,
    Row,
)
from benchmarks.schedule import Job

WEIGHTS_SHARE = 0.53  # of the GPU's memory. The rest is for contexts, work buffers and the peers' repacking.
# Guesses at how long an expert layer takes to build, against a back end that compiles nothing.
BUILD_COSTS = {DEEP_GEMM: 16, "triton": 8, "humming": 6, PLUGIN: 3}
# These compile on every core. They give way to the compilers that use one, which would otherwise finish last.
NICENESS = {"humming": 10, PLUGIN: 5}


class Task(NamedTuple):
    job: Job
    family: str  # only tasks of one family may share a process
    cost: float = 1
    bytes: int = 0


def plan(options: argparse.Namespace, card_bytes: float) -> list[list[Job]]:
    """The waves of jobs. A row's back ends follow each other in a wave, so they are timed within seconds."""
    groups = [[Task(Job(FLOOR, "benchmarks.floor:measure_floor"), FLOOR)]]
    layers = [row for row in options.rows if isinstance(row, Row)]
    models = [row for row in layers if isinstance(row.shape, Experts) and row.shape.attention]
    if models and not (options.no_cold_start or options.speed_only) and PLUGIN in (options.backends or [PLUGIN]):
        groups.append([Task(Job(COLD_START, "benchmarks.jobs:measure_cold_start", (models[0],)), COLD_START)])
    for row in options.rows:
        chosen = [name for name in row.backends if not options.backends or name in options.backends]
        groups.append([_make_task(row, name, options) for name in chosen])
    if options.isolate:
        groups = [[task._replace(family=task.job.name) for task in group] for group in groups]
    waves = make_waves(groups, options.processes, WEIGHTS_SHARE * card_bytes)
    return [share_out(wave, options.processes) for wave in waves]


def _make_task(row: Row | Grouped | Engine, backend: str, options: argparse.Namespace) -> Task:
    name = f"{row.name}:{backend}"
    if isinstance(row, Engine):
        return Task(Job(name, "benchmarks.engine:measure_engine", (row, backend)), name, bytes=row.job_bytes)
    arguments = (row, backend, options.tokens or row.default_tokens)
    cost: float = BUILD_COSTS.get(backend, 1)
    if isinstance(row, Grouped):
        job = Job(name, "benchmarks.grouped:measure_grouped", arguments)
        return Task(job, f"grouped {backend}", cost, row.job_bytes)

    if backend in BARE_GEMMS:
        job = Job(name, "benchmarks.bare_gemm:measure_bare_gemm", arguments)
    else:
        job = Job(name, "benchmarks.jobs:measure_layer", (*arguments, not options.speed_only))
    family = backend
    if backend in ASIDES:  # apart from the plugin, so that a forced kernel's crash costs no speed-up
        family = "asides"
    elif row.activations and backend != PLUGIN:  # Humming is told through the environment
        family += f"+{row.activations}"
    job = dataclasses.replace(job, niceness=NICENESS.get(backend, 0))
    return Task(job, family, cost if isinstance(row.shape, Experts) else cost / 3, row.job_bytes)


def make_waves(groups: Sequence[Sequence[Task]], processes: int, budget: float) -> list[list[Task]]:
    """Each group joins the first wave that has processes and bytes left for it, or else starts one."""

    def fit(tasks: Sequence[Task]) -> bool:
        return len({task.family for task in tasks}) <= processes and sum(task.bytes for task in tasks) <= budget

    waves: list[list[Task]] = []
    for group in filter(None, groups):
        if wave := next((wave for wave in waves if fit([*wave, *group])), None):
            wave += group
        else:
            waves.append(list(group))
    return waves


def share_out(tasks: Sequence[Task], processes: int) -> list[Job]:
    """The jobs, in order, with their processes named. Each family has one, and the busiest get the spare ones."""
    families: dict[str, list[Task]] = {}
    for task in sorted(tasks, key=lambda task: -task.cost):
        families.setdefault(task.family, []).append(task)
    counts = dict.fromkeys(families, 1)
    for _ in range(processes - len(families)):
        if crowded := [name for name in families if counts[name] < len(families[name])]:
            counts[max(crowded, key=lambda name: sum(task.cost for task in families[name]) / counts[name])] += 1
    places = {}
    for name, members in families.items():
        loads = counts[name] * [0.0]
        for task in members:
            index = loads.index(min(loads))
            loads[index] += task.cost
            places[task.job.name] = f"{name} {index}"
    return [dataclasses.replace(task.job, process=places[task.job.name]) for task in tasks]
