"""Every use that `compare` makes of vLLM's internals, as they are in vLLM 0.35. None of it runs while serving."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.nn import Module
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group

from moe_quant_plugin.settings import NAME

# vLLM's workers and layers are imported on use. They import each other in circles, and an engine's order must hold.


def start_lone_worker(config: VllmConfig, folder: Path, device: torch.device, backend: str) -> None:
    """What a worker sets up before it builds layers: process groups and workspaces. Later calls share the first's."""
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
    from vllm.v1.worker.workspace import init_workspace_manager, is_workspace_manager_initialized

    if not is_workspace_manager_initialized():
        with set_current_vllm_config(config):
            init_worker_distributed_environment(config, 0, f"file://{folder}/rendezvous", 0, backend)
            init_workspace_manager(device)


@contextlib.contextmanager
def loading(config: VllmConfig) -> Iterator[None]:
    """The state that a worker is in while it loads a model.

    It is global, so a job must leave it before a `yield`, when another job of its process may run.
    """
    with set_current_vllm_config(config), torch.no_grad():
        config.kernel_config.ir_op_priority.set_default()
        yield


def as_first_of(ranks: int) -> contextlib.AbstractContextManager[Any]:
    """Layers that are built inside take the first rank's slice. Outside, their all-reduce has no peer and is free."""
    return mock.patch.object(get_tp_group(), "world_size", ranks)


def declare_fused(config: VllmConfig, parts: Mapping[str, list[str]]) -> None:
    """A model tells its quantization config which modules it fuses, so that the config's lists of names match."""
    assert config.quant_config is not None
    config.quant_config.packed_modules_mapping = dict(parts)


def _with_wrapped(method: Any) -> Iterator[Any]:
    """LoRA and some models wrap a layer's method in one that keeps it as an attribute."""
    yield method
    for value in vars(method).values():
        if hasattr(value, "create_weights"):
            yield from _with_wrapped(value)


def find_kernels(model: Module) -> dict[str, str]:
    """Who computes each quantized layer: NAME if it holds weights that we packed, or else vLLM's kernel by name."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
    from vllm.model_inspection import collect_layer_backends

    from moe_quant_plugin.formats.packed import PackedMatrix
    from moe_quant_plugin.layers.compat import is_unquantized

    kernels = {}
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase | RoutedExperts | VocabParallelEmbedding):
            methods = list(_with_wrapped(layer.quant_method))
            if any(isinstance(value, PackedMatrix) for method in methods for value in vars(method).values()):
                kernels[name] = NAME
            elif not any(map(is_unquantized, methods)):
                kernels[name] = collect_layer_backends(layer)[0].backend
    return kernels


def describe_rank(worker: Any) -> dict[str, Any]:
    """For `LLM.collective_rpc`. On a CPU there is no memory to report."""
    facts: dict[str, Any] = {"kernels": find_kernels(worker.get_model())}
    if worker.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(worker.device)
        facts |= {"weight_bytes": int(worker.model_runner.model_memory_usage), "used_bytes": total - free}
    return facts


def kv_cache_tokens(engine: Any) -> int | None:
    """None for a model without a KV cache."""
    return engine.llm_engine.vllm_config.cache_config.kv_cache_size_tokens


def seconds_per_token(answer: Any) -> float:
    """Between the first and the last token of a request, by the engine's own clock."""
    return (answer.metrics.last_token_ts - answer.metrics.first_token_ts) / (len(answer.outputs[0].token_ids) - 1)
