"""The job that measures a whole vLLM engine, with or without the plugin, on dummy weights."""

import functools
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from benchmarks.catalog import FORMATS, PLUGIN, Engine
from benchmarks.jobs import vllm_layers
from benchmarks.meter import Meter
from benchmarks.records import Results


class Load(NamedTuple):
    """Requests that arrive together. The rate counts their prompts' tokens or their new ones, whichever are more."""

    name: str
    batch: int
    prompt_tokens: int
    new_tokens: int


LOADS = (
    *(Load(f"decode, batch {batch}", batch, 8, 128) for batch in (1, 8, 32)),
    Load("prefill, 32 x 512 tokens", 32, 512, 1),
)
REPEATS = 3


class RandomCodesLoader(DummyModelLoader):
    """vLLM's dummy loader, with random codes in the int32 tensors that it leaves unset.

    With unset codes, the tokens grow alike from layer to layer and reach only a third as many experts.
    """

    def load_weights(self, model: Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        for name, parameter in model.named_parameters():
            if name.endswith("qweight"):
                parameter.data.view(torch.uint8).random_(0, 256)


def _describe(row: Engine, dtype: torch.dtype) -> dict[str, Any]:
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
        "quantization_config": FORMATS[row.format].config
        | {"modules_in_block_to_quantize": ["self_attn", "mlp.experts"]},
    }


def _start(folder: Path, row: Engine, backend: str, meter: Meter) -> LLM:
    """An engine that compiles its model and captures CUDA graphs, as `vllm serve` does."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    register_model_loader("dummy")(RandomCodesLoader)
    (folder / "config.json").write_text(json.dumps(_describe(row, meter.dtype())))
    return LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=1024,
        max_num_seqs=32,
        max_num_batched_tokens=8192,
        kv_cache_memory_bytes=row.cache_bytes,
        gpu_memory_utilization=0.03,  # with a cache of given size, only the share that must be free at the start
        enable_prefix_caching=False,
        kernel_config={"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
        **meter.engine_options(),
        **(vllm_layers.choose_plugin() if backend == PLUGIN else {}),
    )


def _count_plugin_layers(model: Module) -> int:
    methods = [type(getattr(module, "quant_method", None)) for module in model.modules()]
    return sum(method.__module__.startswith("moe_quant_plugin") for method in methods)


def _serve(engine: LLM, load: Load, prompts: Sequence[Any]) -> None:
    # Sampled, so that the sequences differ and reach different experts.
    sampling = SamplingParams(temperature=1, max_tokens=load.new_tokens, ignore_eos=True, detokenize=False)
    made = sum(len(answer.outputs[0].token_ids) for answer in engine.generate(prompts, sampling, use_tqdm=False))
    if made != load.batch * load.new_tokens:
        raise RuntimeError(f"{load.name} made {made} tokens, not {load.batch * load.new_tokens}")


def measure_engine(
    row: Engine, backend: str, loads: Sequence[Load] = LOADS, meter: Meter | None = None
) -> Iterator[Results]:
    """Tokens a second under each load, at the best of a few repeats. It needs a process to itself."""
    meter = meter or Meter()
    with tempfile.TemporaryDirectory() as folder:
        engine = _start(Path(folder), row, backend, meter)
        (served,) = engine.apply_model(_count_plugin_layers)
        if bool(served) != (backend == PLUGIN):
            raise RuntimeError(f"{backend} was asked for, but the plugin serves {served} layers")
        generator, prompts = torch.Generator().manual_seed(0), {}
        for load in loads:
            tokens = torch.randint(row.vocabulary, (load.batch, load.prompt_tokens), generator=generator)
            prompts[load] = [{"prompt_token_ids": ids} for ids in tokens.tolist()]
            _serve(engine, load._replace(new_tokens=min(load.new_tokens, 8)), prompts[load])  # compiles what is left
        meter.synchronize()
        yield {"card": meter.card(), "plugin_layers": served}

        rates = {}
        for load in loads:
            seconds = min(meter.seconds(functools.partial(_serve, engine, load, prompts[load])) for _ in range(REPEATS))
            rates[load.name] = round(load.batch * max(load.prompt_tokens, load.new_tokens) / seconds, 1)
        yield {"tokens_per_s": rates}
