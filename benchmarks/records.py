"""Result files: one JSON object a run, with its card, its software and each job's figures."""

import datetime
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from moe_quant_plugin.cli.compare import machine
from moe_quant_plugin.cli.compare.workers import Results

FOLDER = Path(__file__).resolve().parent / "results"


def query_gpu(field: str) -> str:
    """What nvidia-smi says of the first GPU. Asking torch would put a CUDA context on it."""
    if not shutil.which("nvidia-smi"):
        sys.exit("The benchmark needs an NVIDIA GPU, and nvidia-smi is not on the PATH. Install the driver.")
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    if answer.returncode:
        sys.exit(f"The benchmark needs an NVIDIA GPU, and nvidia-smi says: {(answer.stdout + answer.stderr).strip()}")
    return answer.stdout.split()[0]


def new_run(output: Path | None) -> tuple[Results, Path]:
    """A run with nothing measured yet, and the file for it."""
    now = datetime.datetime.now(datetime.UTC)
    versions = {"driver": query_gpu("driver_version"), **machine.versions()}
    output = output or FOLDER / f"{now:%Y-%m-%d-%H%M%S}.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    started, cores = f"{now:%Y-%m-%dT%H:%M:%SZ}", len(os.sched_getaffinity(0))
    return {"started": started, "card": None, "cores": cores, "versions": versions, "jobs": {}}, output


def save(run: Results, path: Path) -> None:
    """Writes a line for each job. The file is replaced in one step, so an interrupted run leaves a readable one."""

    def spread(value: Any) -> str:
        if isinstance(value, list):
            return "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in value) + "\n ]"
        if isinstance(value, dict) and value:
            return "{\n" + ",\n".join(f'  "{key}": {json.dumps(item)}' for key, item in value.items()) + "\n }"
        return json.dumps(value)

    draft = path.with_name(f".{path.name}.new")
    draft.write_text("{\n" + ",\n".join(f' "{key}": {spread(value)}' for key, value in run.items()) + "\n}\n")
    draft.replace(path)


def load(path: Path) -> Results:
    try:
        run = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}). Pass a file that benchmarks.run wrote.") from None
    if not isinstance(run, dict) or not {"started", "card", "cores", "versions", "jobs"} <= set(run):
        raise ValueError(f"{path} holds no benchmark results. Pass a file that benchmarks.run wrote.")
    return run
