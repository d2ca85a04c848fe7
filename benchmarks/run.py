"""Time the plugin, its peers in vLLM and the card's floor in one run, and check their outputs.

    python -m benchmarks.run comparison
    python -m benchmarks.run qwen3-next:gptq 5120x2048:awq --tokens 1 16 --backends plugin marlin

A row is SHAPE:FORMAT. SHAPE is a model, for its whole expert layer, or NxK for a linear layer.
With +fp8 or +int8 after it, activations are quantized. With @skewed, a few experts take half of the tokens.
With @small, an FP8 linear layer is timed on 1 to 4 tokens, beside each of our kernels and torch's.
With @prefill, a linear layer is timed on 40 to 5,000 tokens. contiguous:GxNxK and masked:GxNxK are grouped GEMMs.
engine is a whole engine in GPTQ, and engine:fp8-block one in block FP8.

Results are saved as each job ends, and `python -m benchmarks.report` puts them into the docs. A job that fails
leaves its output in a .log file beside them. The exit status is 1 if that job is not a peer's.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks import records
from benchmarks.catalog import COLD_START, FLOOR, FORMATS, MODELS, PLUGIN, SETS, parse_row, with_softmax_router
from benchmarks.plan import plan
from benchmarks.report.page import render
from moe_quant_plugin.cli.compare.workers import run_wave

TIMING_LIMIT = 60.0  # seconds for one job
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
    add("--speed-only", action="store_true", help="do not measure host time, repacking or the cold start")
    add("--softmax-router", action="store_true", help="give every model a softmax top-k router in place of its own")
    add("--processes", type=int, default=20, help="processes on the GPU at once (default: 20)")
    add("--memory", type=float, help="GB of the GPU to plan for; lower it if memory runs out (default: the card's)")
    add("--build-limit", type=float, default=300, help="seconds for a wave of jobs to build (default: 300)")
    options = parser.parse_args(argv)
    names = dict.fromkeys(name for given in options.rows for name in SETS.get(given, [given]))
    try:
        rows = [parse_row(name) for name in names]
    except ValueError as error:
        parser.error(str(error))
    options.rows = [with_softmax_router(row) for row in rows] if options.softmax_router else rows
    numbers = (*(options.tokens or ()), options.memory, options.processes, options.build_limit)
    if any(number is not None and number <= 0 for number in numbers):
        parser.error("--tokens, --processes, --memory and --build-limit must be positive")
    known = {backend for row in rows for backend in row.backends}
    if unknown := ", ".join(sorted(set(options.backends or ()) - known)):
        parser.error(f"these rows have no back end {unknown}; choose from {', '.join(sorted(known))}")
    return options


def card_bytes() -> int:
    if not (mebibytes := records.query_gpu("memory.total")).isdigit():
        sys.exit(f"nvidia-smi gives this GPU's memory as {mebibytes}. Pass its size in GB with --memory.")
    return int(mebibytes) << 20


def main(argv: Sequence[str] | None = None) -> int:
    options, began = parse(argv), time.monotonic()
    waves = plan(options, options.memory * 1e9 if options.memory else card_bytes())
    run, output = records.new_run(options.output)
    run |= {"own_routers": not options.softmax_router, "jobs": {job.name: {} for wave in waves for job in wave}}
    print(f"{len(run['jobs'])} jobs in {len(waves)} waves; results in {output}", flush=True)
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder:
        for wave in waves:
            for job, results in run_wave(
                wave, Path(folder), build_limit=options.build_limit, timing_limit=TIMING_LIMIT
            ):
                run |= {"card": results.pop("card", run["card"]), "seconds": round(time.monotonic() - began)}
                run["jobs"][job.name] = results
                records.save(run, output)
                errors = [cell["relative_error"] for cell in results.get("cells", [])]
                news = f"finished, within {max(errors):.4f} of the reference" if errors else "finished"
                if "error" in results:
                    news, log = f"FAILED: {results['error']}", job.log(Path(folder))
                    with output.with_suffix(".log").open("ab") as failures:
                        failures.write(f"==== {job.name} {news}\n".encode())
                        failures.write(log.read_bytes() if log.exists() else b"")
                print(f"{run['seconds']:4} s  {job.name} {news}", flush=True)
    print(render([run]))
    ours = [job for name, job in run["jobs"].items() if name.rpartition(":")[2].startswith((PLUGIN, FLOOR, COLD_START))]
    return int(any("error" in job for job in ours))


if __name__ == "__main__":
    sys.exit(main())
