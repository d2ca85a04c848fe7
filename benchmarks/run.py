"""Time the plugin, its peers in vLLM and the card's floor in one run.

    python -m benchmarks.run
    python -m benchmarks.run comparison --speed-only --report
    python -m benchmarks.run qwen3-next:gptq 5120x2048:awq --tokens 1 16 --backends plugin marlin

A row is SHAPE:FORMAT. SHAPE is a model, for its whole expert layer, or NxK for a linear layer.
With +fp8 or +int8 after it, activations are rounded. With @skewed, a few experts take half of the tokens.
With @small, an FP8 linear layer is timed on 1 to 4 tokens, beside each of our kernels and torch's.
contiguous:GxNxK and masked:GxNxK are grouped GEMMs, and engine is a whole engine.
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

from benchmarks import report
from benchmarks.catalog import COLD_START, FLOOR, FORMATS, MODELS, PLUGIN, SETS, parse_row
from benchmarks.plan import plan
from benchmarks.schedule import Limits, Results, log_file, run_waves

REST = 0.3  # seconds before each job, since a card that has hit its power limit keeps a low clock for a moment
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
    add("--speed-only", action="store_true", help="do not measure host time, repacking or the cold start")
    add("--report", action="store_true", help="then redraw the tables and the chart in docs/")
    add("--processes", type=int, default=20, help="processes on the GPU at once (default: 20)")
    add("--isolate", action="store_true", help="give every job a process of its own, which takes longer")
    add("--memory", type=float, help="GB of the GPU to plan for; lower it if memory runs out (default: the card's)")
    add("--build-limit", type=float, default=300, help="seconds for a wave of jobs to build (default: 300)")
    add("--time-limit", type=float, default=1200, help="seconds for the whole run (default: 1200)")
    options = parser.parse_args(argv)
    names = [name for given in options.rows for name in SETS.get(given, [given])]
    try:
        options.rows = [parse_row(name) for name in dict.fromkeys(names)]
    except ValueError as error:
        parser.error(str(error))
    memory = [] if options.memory is None else [options.memory]
    if min(*(options.tokens or [1]), *memory, options.processes, options.build_limit, options.time_limit) <= 0:
        parser.error("--tokens, --processes, --memory and the limits must be positive")
    known = {backend for row in options.rows for backend in row.backends}
    if unknown := set(options.backends or ()) - known:
        parser.error(
            f"these rows have no back end {', '.join(sorted(unknown))}; choose from {', '.join(sorted(known))}"
        )
    return options


def query_gpu(field: str) -> str:
    """What nvidia-smi says of the first GPU."""
    if not shutil.which("nvidia-smi"):
        sys.exit("The benchmark needs an NVIDIA GPU, and nvidia-smi is not on the PATH. Install the driver.")
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    if answer.returncode:
        sys.exit(f"The benchmark needs an NVIDIA GPU, and nvidia-smi says: {(answer.stdout + answer.stderr).strip()}")
    return answer.stdout.split()[0]


def card_bytes() -> int:
    if not (mebibytes := query_gpu("memory.total")).isdigit():
        sys.exit(f"nvidia-smi gives this GPU's memory as {mebibytes}. Pass its size in GB with --memory.")
    return int(mebibytes) << 20


def describe_software() -> dict[str, str]:
    """The versions of the driver and of whichever packages are installed."""
    versions = {"driver": query_gpu("driver_version"), "python": platform.python_version()}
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
    output = output or report.RESULTS / f"{now:%Y-%m-%d-%H%M%S}.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    return run, output


def main(argv: Sequence[str] | None = None) -> int:
    options, began = parse(argv), time.monotonic()
    waves = plan(options, options.memory * 1e9 if options.memory else card_bytes())
    run, output = new_run(options.output)
    run["jobs"] = {job.name: {} for wave in waves for job in wave}
    save(run, output)
    print(f"{len(run['jobs'])} jobs in {len(waves)} waves; results in {output}", flush=True)

    def record(name: str, results: Results) -> None:
        news = "finished" if "finished" in results else None if run["jobs"][name] else "built"
        run["card"] = results.pop("card", run["card"])
        run["jobs"][name].update(results)
        if "cells" not in results:  # A job's next result follows within a second or two, and saving takes time.
            save(run, output)
        if "error" in results:
            news = f"FAILED: {results['error']}"
            with output.with_suffix(".log").open("a") as failures:
                failures.write(f"==== {name} {news}\n{log_file(Path(logs), name).read_text(errors='replace')}\n")
        if news:
            print(f"{time.monotonic() - began:4.0f} s  {name} {news}", flush=True)

    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as logs:
        run_waves(waves, record, Path(logs), Limits(options.time_limit, options.build_limit, rest=REST))
    run["seconds"] = round(time.monotonic() - began)
    save(run, output)
    print(report.render([run]))
    if options.report:
        files = dict.fromkeys([*sorted(report.RESULTS.glob("*.json")), output.resolve()])
        report.publish([report.load(file) for file in files], report.DOCUMENT)
    ours = [job for name, job in run["jobs"].items() if name.rpartition(":")[2].startswith((PLUGIN, FLOOR, COLD_START))]
    return int(any("error" in job for job in ours))


if __name__ == "__main__":
    sys.exit(main())
