"""Time the plugin, its peers in vLLM and the card's floor in one run.

    python -m benchmarks.run
    python -m benchmarks.run qwen3-next:gptq 5120x2048:awq --tokens 1 16 --backends plugin marlin

A row is SHAPE:FORMAT. SHAPE is a model, for its whole expert layer, or NxK for a linear layer.
With +fp8 or +int8 after it, activations are rounded. contiguous:GxNxK and masked:GxNxK are grouped GEMMs.
The results are saved as they come; `python -m benchmarks.report` makes tables of them.
The output of any job that fails goes into a .log file beside them.
"""

import argparse
import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.catalog import COLD_START, FLOOR, FORMATS, MODELS, PLUGIN, SETS, Experts, Row, parse_row
from benchmarks.report import RESULTS, render
from benchmarks.schedule import Job, Limits, Results, log_file, make_waves, run_waves

PACKAGES = ("moe-quant-plugin", "vllm", "humming-kernels", "torch", "triton", "nvidia-cuda-nvrtc")
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    lists: dict[str, Iterable[str]] = {"models": MODELS, "formats": FORMATS, **SETS}
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.run",
        description=__doc__,
        epilog="\n".join(f"{name}: {' '.join(items)}" for name, items in lists.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", default=["layers"], metavar="ROW", help=f"rows, or sets of them: {', '.join(SETS)}")
    add("--output", type=Path, help="the JSON file to write (default: a new one in benchmarks/results/)")
    add("--tokens", type=int, nargs="+", help="token counts (default: 1 to 8192 for experts, 1 to 4096 for linear)")
    add("--backends", nargs="+", help="time only these, such as: plugin marlin")
    add("--no-cold-start", action="store_true", help="do not time loading with an empty kernel cache")
    add("--processes", type=int, default=16, help="jobs on the GPU at once; lower it if memory runs out (default: 16)")
    add("--build-limit", type=float, default=120, help="seconds for a job to build (default: 120)")
    add("--time-limit", type=float, default=235, help="seconds for the whole run (default: 235)")
    options = parser.parse_args(argv)
    names = [name for given in options.rows for name in SETS.get(given, [given])]
    try:
        options.rows = [parse_row(name) for name in dict.fromkeys(names)]
    except ValueError as error:
        parser.error(str(error))
    if min(*(options.tokens or [1]), options.processes, options.build_limit, options.time_limit) <= 0:
        parser.error("--tokens, --processes and the limits must be positive")
    known = {backend for row in options.rows for backend in row.backends}
    if unknown := set(options.backends or ()) - known:
        parser.error(
            f"these rows have no back end {', '.join(sorted(unknown))}; choose from {', '.join(sorted(known))}"
        )
    return options


def plan(options: argparse.Namespace) -> list[list[Job]]:
    """The waves of jobs. A row's back ends share a wave, so they are timed within seconds of each other."""
    groups = [[Job(FLOOR, "benchmarks.floor:measure_floor")]]
    for row in options.rows:
        chosen = [name for name in row.backends if not options.backends or name in options.backends]
        tokens = options.tokens or row.default_tokens
        function = "benchmarks.jobs:measure_layer" if isinstance(row, Row) else "benchmarks.grouped:measure_grouped"
        groups.append([Job(f"{row.name}:{name}", function, (row, name, tokens)) for name in chosen])
    layers = [row for row in options.rows if isinstance(row, Row)]
    models = [row for row in layers if isinstance(row.shape, Experts) and row.shape.attention]
    if models and not options.no_cold_start and PLUGIN in (options.backends or [PLUGIN]):
        groups.insert(1, [Job(COLD_START, "benchmarks.jobs:measure_cold_start", (models[0],))])
    return make_waves(groups, options.processes)


def describe_software() -> dict[str, str]:
    """The versions of the driver and of whichever packages are installed."""
    if not shutil.which("nvidia-smi"):
        sys.exit("The benchmark needs an NVIDIA GPU, and nvidia-smi is not on the PATH. Install the driver.")
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    if answer.returncode:
        sys.exit(f"The benchmark needs an NVIDIA GPU, and nvidia-smi says: {(answer.stdout + answer.stderr).strip()}")
    versions = {"driver": answer.stdout.split()[0], "python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def save(run: Results, path: Path) -> None:
    """Replaces the file in one step, so that a run that is cut short leaves a readable one."""
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(json.dumps(run, indent=1) + "\n")
    draft.replace(path)


def new_run(output: Path | None) -> tuple[Results, Path]:
    """Results with nothing measured yet, and the file for them."""
    now = datetime.datetime.now(datetime.UTC)
    run: Results = {
        "started": f"{now:%Y-%m-%dT%H:%M:%SZ}",
        "card": None,
        "cores": len(os.sched_getaffinity(0)),
        "versions": describe_software(),
        "jobs": {},
    }
    output = output or RESULTS / f"{now:%Y-%m-%d-%H%M%S}.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    return run, output


def main(argv: Sequence[str] | None = None) -> int:
    options, began = parse(argv), time.monotonic()
    waves = plan(options)
    run, output = new_run(options.output)
    run["jobs"] = {job.name: {} for wave in waves for job in wave}
    save(run, output)
    print(f"{len(run['jobs'])} jobs; results in {output}", flush=True)

    def record(name: str, results: Results) -> None:
        news = "finished" if "finished" in results else None if run["jobs"][name] else "built"
        run["card"] = results.pop("card", run["card"])
        run["jobs"][name].update(results)
        save(run, output)
        if "error" in results:
            news = f"FAILED: {results['error']}"
            with output.with_suffix(".log").open("a") as failures:
                failures.write(f"==== {name} {news}\n{log_file(Path(logs), name).read_text(errors='replace')}\n")
        if news:
            print(f"{time.monotonic() - began:4.0f} s  {name} {news}", flush=True)

    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as logs:
        run_waves(waves, record, Path(logs), Limits(options.time_limit, options.build_limit))
    run["seconds"] = round(time.monotonic() - began)
    save(run, output)
    print(render([run]))
    ours = [job for name, job in run["jobs"].items() if name.rpartition(":")[2].startswith((PLUGIN, FLOOR, COLD_START))]
    return int(any("error" in job for job in ours))


if __name__ == "__main__":
    sys.exit(main())
