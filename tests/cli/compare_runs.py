"""Runs `moe-quant compare` several times on the CPU, and writes each run's exit status and output to a JSON file.

Importing vLLM takes far longer than a tiny engine. So this imports it once, and the command's workers are forked.
"""

import gc
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from moe_quant_plugin.cli import main
from moe_quant_plugin.cli.compare import command, meter, shapes, workers
from moe_quant_plugin.testing import use_cpu_engine

STDERR = os.dup(2)


class CpuMeter(meter.Meter):
    """Makes the calls. Its samples are their number, and the shape of their output."""

    device = torch.device("cpu")
    distributed_backend = "gloo"

    def release_memory(self):
        """Nothing is cached."""

    def graph_samples(self, calls, sweeps_l2=False):
        return [len(calls), *calls[0]().shape]


def import_vllm(architectures):
    use_cpu_engine()
    for module in ("preflight", "engine_job", "layer_job"):
        importlib.import_module(f"moe_quant_plugin.cli.compare.{module}")
    for module in ("moe_quant_plugin.testing.cpu.worker", "vllm.v1.worker.cpu.standalone_model_runner"):
        importlib.import_module(module)
    from vllm import ModelRegistry

    for name in architectures:  # or vLLM would start a process to inspect each class
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    importlib.import_module("moe_quant_plugin.cli.compare.engine_args").VllmOptions("", [])  # fills vLLM's caches
    gc.freeze()


def run(words):
    """Output is caught by descriptor, since that is how the workers send theirs to their logs."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        try:
            with mock.patch.object(command, "has_gpu", lambda: "--layers" in words):
                status = main(["compare", *words])
        except SystemExit as ending:
            status = ending.code
        finally:
            os.dup2(STDERR, 2)
        out.seek(0)
        err.seek(0)
        return {"status": status, "out": out.read(), "err": err.read()}


if __name__ == "__main__":
    request = json.load(sys.stdin)
    meter.Meter, shapes.ROTATED_BYTES = CpuMeter, 0
    workers.CONTEXT, workers.REST = multiprocessing.get_context("fork"), 0
    import_vllm(request["architectures"])
    Path(sys.argv[1]).write_text(json.dumps({name: run(words) for name, words in request["runs"].items()}))
