"""Turns the chosen rows into waves of jobs that fit the GPU's memory, and gives each job a worker process.

Importing vLLM takes longer than most jobs, so those of one back end share workers. Back ends never mix in one.
"""

import argparse
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks.catalog import ASIDES, BARE_GEMMS, COLD_START, DEEP_GEMM, FLOOR, PLUGIN, Engine, Grouped, Model, Row
from moe_quant_plugin.cli.compare.workers import Job

WEIGHTS_SHARE = 0.53  # of the GPU's memory. The rest is for CUDA contexts, workspaces and the peers' repacking.
# Estimates of how long an expert layer takes to build, relative to a back end that compiles nothing.
BUILD_COSTS = {DEEP_GEMM: 16, "triton": 8, "humming": 6, PLUGIN: 3}


class Task(NamedTuple):
    """A job that has no worker yet."""

    name: str
    function: str  # in benchmarks.jobs
    arguments: tuple[Any, ...]
    family: str  # Only tasks of one family may share a worker.
    cost: float = 1
    bytes: int = 0


def plan(options: argparse.Namespace, card_bytes: float) -> list[list[Job]]:
    """The waves. A row's back ends follow each other in one wave, so they are timed within seconds of each other."""
    groups = [[Task(FLOOR, "floor:measure_floor", (), FLOOR)]]
    layers = [row for row in options.rows if isinstance(row, Row)]
    models = [row for row in layers if isinstance(row.shape, Model) and row.shape.attention]
    if models and not options.speed_only and PLUGIN in (options.backends or [PLUGIN]):
        groups.append([Task(COLD_START, "layer:measure_cold_start", (models[0],), COLD_START)])
    for row in options.rows:
        groups.append([_make_task(row, name, options) for name in row.backends if name in (options.backends or [name])])

    def fit(tasks: Sequence[Task]) -> bool:
        families, size = {task.family for task in tasks}, sum(task.bytes for task in tasks)
        return len(families) <= options.processes and size <= WEIGHTS_SHARE * card_bytes

    waves: list[list[Task]] = []
    for group in filter(None, groups):
        if wave := next((wave for wave in waves if fit([*wave, *group])), None):
            wave += group
        else:
            waves.append(group)
    return [_assign_workers(wave, options.processes) for wave in waves]


def _make_task(row: Row | Grouped | Engine, backend: str, options: argparse.Namespace) -> Task:
    name = f"{row.name}:{backend}"
    if isinstance(row, Engine):
        return Task(name, "engine:measure_engine", (row, backend), name, bytes=row.job_bytes)
    arguments = (row, backend, options.tokens or row.default_tokens)
    cost: float = BUILD_COSTS.get(backend, 1)
    if isinstance(row, Grouped):
        return Task(name, "grouped:measure_grouped", arguments, f"grouped {backend}", cost, row.job_bytes)

    family = backend
    if backend in ASIDES:  # apart from the plugin, so that a forced kernel's crash loses no speed-up
        family = "asides"
    elif row.activations and backend != PLUGIN:  # Humming reads its activation type from the environment.
        family += f"+{row.activations}"
    cost /= 1 if isinstance(row.shape, Model) else 3
    if backend in BARE_GEMMS:
        return Task(name, "bare_gemm:measure_bare_gemm", arguments, family, cost, row.job_bytes)
    return Task(name, "layer:measure_layer", (*arguments, not options.speed_only), family, cost, row.job_bytes)


def _assign_workers(tasks: Sequence[Task], processes: int) -> list[Job]:
    """Each family gets one worker, and the busiest families get the spare ones."""
    families: dict[str, list[Task]] = {}
    for task in sorted(tasks, key=lambda task: -task.cost):
        families.setdefault(task.family, []).append(task)
    counts = dict.fromkeys(families, 1)
    for _ in range(processes - len(families)):
        if crowded := [name for name in families if counts[name] < len(families[name])]:
            counts[max(crowded, key=lambda name: sum(task.cost for task in families[name]) / counts[name])] += 1
    workers = {task.name: f"{name} {i % counts[name]}" for name in families for i, task in enumerate(families[name])}
    return [Job(task.name, f"benchmarks.jobs.{task.function}", task.arguments, workers[task.name]) for task in tasks]
