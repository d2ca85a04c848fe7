"""Runs the real jobs on small layers and a small engine on the CPU, and writes their results to a JSON file."""

import dataclasses
import itertools
import json
import sys
from pathlib import Path
from unittest import mock

import torch

from benchmarks import catalog, reference
from benchmarks.catalog import BARE_GEMMS, FORCED_KERNELS, PLUGIN, SCALE_TYPES, SETS, Engine, Row
from benchmarks.jobs.bare_gemm import measure_bare_gemm
from benchmarks.jobs.floor import measure_floor
from benchmarks.jobs.grouped import measure_grouped
from cpu_meter import CpuMeter
from moe_quant_plugin.cli.compare import shapes
from moe_quant_plugin.cli.compare.shapes import Experts, Linear
from moe_quant_plugin.cli.compare.workload import Load
from moe_quant_plugin.kernels.cards import ARCHITECTURES
from moe_quant_plugin.testing.cpu import use_cpu_engine

EXPERT_ROWS = ("qwen3-30b:gptq", "qwen3-30b:nvfp4@skewed", "mixtral:w4afp8", "gpt-oss-120b:mxfp4")
OWN_ROUTER_ROWS = ("v3-tp8:fp8-block", "glm-air:awq", "v4-flash:mxfp4+fp8")
ROWS = (*EXPERT_ROWS, *OWN_ROUTER_ROWS, *(f"128x256:{name}" for name in catalog.FORMATS if name != "mxfp4"))


def shrink(name):
    """The row with its own format and router, on a small shape."""
    row = Row.parse(name)
    if isinstance(row.shape, Linear):
        return dataclasses.replace(row, shape=Linear(128, 256))
    sizes = {"hidden": 256, "intermediate": 128, "experts": 16, "top_k": 6, "attention": (Linear(128, 256),)}
    return dataclasses.replace(row, shape=dataclasses.replace(row.shape, **sizes))


def finish(steps):
    try:
        built, timed = steps
    except reference.WrongOutput as error:
        return {"error": str(error)}
    return built | timed | {"finished": True}


def sqrtsoftplus_topk(router_logits, top_k, **_):
    """vLLM's CPU router needs a compiled op for DeepSeek-V4's scoring, which the published wheel lacks."""
    weights, ids = torch.nn.functional.softplus(router_logits).sqrt().topk(top_k)
    return weights / weights.sum(1, keepdim=True), ids.int()


def run_engine():
    from benchmarks.jobs.engine import measure_engine

    sizes = {"blocks": 1, "heads": 2, "kv_heads": 2, "head_size": 64, "vocabulary": 64, "cache_bytes": 1 << 24}
    row = Engine(format="fp8-block", shape=Experts(128, 128, 4, 2), **sizes)
    with mock.patch("moe_quant_plugin.cli.compare.engine_job.time") as clock:
        clock.perf_counter = itertools.count(step=0.5).__next__
        return finish(measure_engine(row, PLUGIN, [Load(2, 3, 4), Load(2, 16, 1)], CpuMeter()))


def run_layers():
    from benchmarks.jobs import layer, vllm_layers
    from moe_quant_plugin.cli.compare import single_layers

    shapes.ROTATED_BYTES, meter, small = 0, CpuMeter(), SETS["small-batch"][0]
    mock.patch(
        "vllm.model_executor.layers.fused_moe.router.cpu_router._sqrtsoftplus_bias_topk", sqrtsoftplus_topk
    ).start()
    jobs = {
        f"{name}:{PLUGIN}": layer.measure_layer(shrink(name), PLUGIN, [1, 80], name == ROWS[0], meter) for name in ROWS
    }
    for backend in FORCED_KERNELS:
        jobs[f"{small}:{backend}"] = layer.measure_layer(shrink(small), backend, [3], False, meter)
    for backend in BARE_GEMMS:
        jobs[f"{small}:{backend}"] = measure_bare_gemm(shrink(small), backend, [3], meter)
    for name, m in (("contiguous:3x128x256", 256), ("masked:3x128x256", 5)):
        for backend in SCALE_TYPES:
            jobs[f"{name}:{backend}"] = measure_grouped(catalog.parse_row(name), backend, [m], meter)
    jobs["floor"] = measure_floor(meter, data_bytes=1 << 20, side=256)
    built = {name: next(steps) for name, steps in jobs.items()}  # All build before any is timed, as in a worker.
    results = {name: finish([built[name], *steps]) for name, steps in jobs.items()}
    results["cold-start"] = finish(layer.measure_cold_start(shrink(ROWS[0]), meter))

    def measure(name, meter=meter):
        return finish(layer.measure_layer(shrink(name), PLUGIN, [80], False, meter))

    faults, arguments, tensors = {}, single_layers.expert_arguments, vllm_layers._expert_tensors

    def swap_one_experts_halves(*given):
        for name, tensor, shard, expert in tensors(*given):
            yield name, tensor, {"w1": "w3", "w3": "w1"}.get(shard, shard) if expert == 7 else shard, expert

    with mock.patch.object(vllm_layers, "_expert_tensors", swap_one_experts_halves):
        faults |= {name: measure(name) for name in ("qwen3-30b:gptq", "qwen3-30b:fp8-block")}
    with mock.patch.object(single_layers, "expert_arguments", lambda shape: arguments(shrink(ROWS[0]).shape)):
        faults |= {name: measure(name) for name in OWN_ROUTER_ROWS}
    turing = {name: measure(name, CpuMeter(ARCHITECTURES[75].card)) for name in SETS["turing"]}
    return {"jobs": results, "faults": faults, "turing": turing, "choice": vllm_layers.choose_plugin()}


if __name__ == "__main__":
    use_cpu_engine()
    Path(sys.argv[2]).write_text(json.dumps({"engine": run_engine, "layers": run_layers}[sys.argv[1]]()))
