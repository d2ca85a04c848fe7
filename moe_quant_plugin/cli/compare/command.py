"""`moe-quant compare` from its parsed options to its report. This process imports no vLLM and holds no GPU."""

import argparse
import contextlib
import datetime
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from moe_quant_plugin.cli.compare import engine_report, layer_report, machine, options
from moe_quant_plugin.cli.compare.report import Report
from moe_quant_plugin.cli.compare.runs import Run
from moe_quant_plugin.cli.compare.workers import Results
from moe_quant_plugin.testing.cpu import use_cpu_engine

INCOMPLETE = 3  # the exit status with a report in which a side failed or the answers differ
INTERRUPTED = 128 + signal.SIGINT
_LOG_LINES = 30  # of a failed job, in the Markdown


def has_gpu() -> bool:
    return torch.cuda.device_count() > 0  # This asks NVML, and makes no CUDA context.


def compare(arguments: argparse.Namespace, print_lines: Callable[[Sequence[str]], None]) -> int:
    """Returns the exit status. Raises BadOption, or a ValueError if there is nothing to compare."""
    options.check(arguments)
    text = "" if arguments.layers else options.read_text(arguments.text)
    if arguments.layers and not has_gpu():
        raise ValueError("--layers times kernels, and no GPU is visible; run moe-quant doctor")
    started, logs = datetime.datetime.now(datetime.UTC), Path(tempfile.mkdtemp(prefix="moe-quant-compare-"))
    run = Run(arguments, logs)
    try:
        with _interruptible():
            _prepare_environment(run)
            run.say(f"vLLM's logs are in {logs}")
            measured = run.layers() if arguments.layers else run.engines(text)
        results = {
            "command": arguments.command,
            "model": arguments.model,
            "started": f"{started:%Y-%m-%dT%H:%M:%SZ}",
            "versions": machine.versions(),
            **measured,
        }
        report = (layer_report if arguments.layers else engine_report).summarize(results)
        print_lines(report.as_lines())
        _write_files(arguments, run, results, report)
        return 0 if report.is_complete else INCOMPLETE
    except KeyboardInterrupt:
        print("\nInterrupted. Every process that compare started has been ended.", file=sys.stderr)
        return INTERRUPTED
    finally:
        if run.failed:
            print(f"The logs are kept in {logs}", file=sys.stderr)
        else:
            shutil.rmtree(logs)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """A closed terminal and `kill` clean up as Ctrl-C does. Under nohup, the first stays ignored."""
    endings = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in endings:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in endings:
            signal.signal(number, signal.SIG_DFL)


def _prepare_environment(run: Run) -> None:
    """The workers inherit it."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ["VLLM_LOGGING_LEVEL"] = "INFO"  # The plugin's summary is read from the log, and DEBUG would cost time.
    # Python removes the semaphores and shared memory of killed workers, and would call that a leak.
    filters = os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker"
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))
    if not has_gpu():
        run.say("no GPU is visible, so the engines run on the CPU, which is for tiny models")
        use_cpu_engine()


def _write_files(arguments: argparse.Namespace, run: Run, results: Results, report: Report) -> None:
    if arguments.json_file:
        whole = results | report.figures | {"notes": report.notes, "verdict": report.verdict}
        # A wrong engine may give NaN, which JSON lacks.
        finite = json.loads(json.dumps(whole), parse_constant=lambda name: None)
        arguments.json_file.write_text(json.dumps(finite, indent=1) + "\n")
    if arguments.markdown:
        log_ends = {job.name: run.read_log(job).splitlines()[-_LOG_LINES:] for job in run.failed}
        arguments.markdown.write_text(report.as_markdown(results, log_ends), encoding="utf-8")
    if arguments.chart and not (report.panels and results["card"]):
        print(
            f"{arguments.chart} is not drawn, since no speed-up of the plugin's kernels was measured.", file=sys.stderr
        )
    elif arguments.chart:
        from moe_quant_plugin.cli.compare.chart import draw  # here, since matplotlib is optional

        draw(f"Speed-up over stock vLLM: {results['card']}", report.panels, arguments.chart, baseline="stock vLLM")
