"""The job that measures a whole vLLM engine, with or without the plugin, on dummy weights."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from vllm.engine.arg_utils import EngineArgs

from benchmarks.catalog import FORMATS, PLUGIN, Engine
from benchmarks.jobs import vllm_layers
from benchmarks.meter import Meter
from moe_quant_plugin.cli.compare import engine_job
from moe_quant_plugin.cli.compare.workers import Results
from moe_quant_plugin.cli.compare.workload import Load, random_prompts
from moe_quant_plugin.settings import NAME

LOADS = (*(Load(batch, prompt_tokens=8, new_tokens=128) for batch in (1, 8, 32)), Load(32, 512, new_tokens=1))
REPEATS = 3


def _describe(row: Engine, dtype: torch.dtype) -> dict[str, Any]:
    routers = [f"model.layers.{block}.mlp.gate" for block in range(row.blocks)]
    which_layers = {
        "gptq": {"modules_in_block_to_quantize": ["self_attn", "mlp.experts"]},
        "fp8-block": {"modules_to_not_convert": ["lm_head", *routers]},
    }
    return vllm_layers.describe_model(False, dtype) | {
        "vocab_size": row.vocabulary,
        "hidden_size": row.shape.hidden,
        "num_hidden_layers": row.blocks,
        "num_attention_heads": row.heads,
        "num_key_value_heads": row.kv_heads,
        "head_dim": row.head_size,
        "num_experts": row.shape.experts,
        "num_experts_per_tok": row.shape.top_k,
        "moe_intermediate_size": row.shape.intermediate,
        "norm_topk_prob": True,
        "quantization_config": FORMATS[row.format].config | which_layers[row.format],
    }


def _arguments(folder: Path, row: Engine, backend: str, meter: Meter) -> EngineArgs:
    """Of an engine that compiles its model and captures CUDA graphs, as `vllm serve` does."""
    (folder / "config.json").write_text(json.dumps(_describe(row, meter.dtype())))
    arguments: dict[str, Any] = dict(
        model=str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=1024,
        max_num_seqs=32,
        max_num_batched_tokens=8192,
        kv_cache_memory_bytes=row.cache_bytes,
        gpu_memory_utilization=0.03,  # with a cache of given size, only the share that must be free at the start
        enable_prefix_caching=False,
        disable_log_stats=True,
        kernel_config={"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
    )
    choice = vllm_layers.choose_plugin() if backend == PLUGIN else {}
    return EngineArgs(**arguments, **meter.engine_options(), **choice)


def measure_engine(
    row: Engine, backend: str, loads: Sequence[Load] = LOADS, meter: Meter | None = None
) -> Iterator[Results]:
    """Tokens a second under each load, at the best of a few repeats. It needs a process to itself."""
    meter = meter or Meter()
    with tempfile.TemporaryDirectory() as folder:
        engine, facts = engine_job.start(_arguments(Path(folder), row, backend, meter))
        if bool(served := facts["kernels"].get(NAME, 0)) != (backend == PLUGIN):
            raise RuntimeError(f"{backend} was asked for, but the plugin serves {served} layers")
        prompts = {load: random_prompts(load, row.vocabulary) for load in loads}
        for load in loads:
            engine_job.warm_up(engine, load, prompts[load])
        yield {"card": meter.card(), "plugin_layers": served}

        best = {load: min(engine_job.serve(engine, load, prompts[load])[0] for _ in range(REPEATS)) for load in loads}
        yield {"tokens_per_s": {load.name: round(load.counted_tokens / best[load], 1) for load in loads}}
