"""Builds single vLLM layers with random weights, as an engine would for a checkpoint."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from vllm import ModelRegistry
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.workspace import init_workspace_manager, is_workspace_manager_initialized

# Layers and models come after the worker, as in an engine: vLLM's modules import each other in circles.
# isort: split
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

from benchmarks import reference
from benchmarks.catalog import FORCED_KERNELS, PLUGIN, Experts, Linear, Row
from benchmarks.meter import Meter

_HUMMING_TYPES = {"fp8": "float8e4m3", "int8": "int8"}


@contextlib.contextmanager
def configured(row: Row, backend: str, max_tokens: int, meter: Meter) -> Iterator[VllmConfig]:
    """The configuration of an engine for the row's format. It takes effect only inside `current`."""
    with tempfile.TemporaryDirectory() as folder:
        config = _configure(Path(folder), row, backend, max(max_tokens, 8192), meter.dtype())
        if not is_workspace_manager_initialized():  # the jobs of a process share these, as a model's layers do
            with set_current_vllm_config(config):
                rendezvous = f"file://{folder}/rendezvous"
                init_worker_distributed_environment(config, 0, rendezvous, 0, meter.distributed_backend)
                init_workspace_manager(meter.device)
        torch.set_default_dtype(meter.dtype())
        yield config


@contextlib.contextmanager
def current(config: VllmConfig) -> Iterator[None]:
    """The state that a vLLM worker is in while it loads a model.

    It is global, so a job must leave it before its first `yield`, when another job of its process may run.
    """
    with set_current_vllm_config(config), torch.no_grad():
        config.kernel_config.ir_op_priority.set_default()
        yield


def describe_model(is_gpt_oss: bool, dtype: torch.dtype) -> dict[str, Any]:
    """The part of a config.json that names the architecture."""
    model, model_type = (GptOssForCausalLM, "gpt_oss") if is_gpt_oss else (Qwen3MoeForCausalLM, "qwen3_moe")
    ModelRegistry.register_model(model.__name__, model)  # or vLLM would start a process to inspect the class
    return {"architectures": [model.__name__], "model_type": model_type, "dtype": str(dtype).removeprefix("torch.")}


def choose_plugin(**settings: str) -> dict[str, Any]:
    """The engine arguments that turn the plugin on. It may leave no layer to vLLM, whose time would pass for ours."""
    from moe_quant_plugin.plugin import register  # here, so that a broken plugin leaves the peers running

    register()  # for a checkout that is not installed
    return {"quantization": "moe_quant", "additional_config": {"moe_quant": {**settings, "fallback": "never"}}}


def _configure(folder: Path, row: Row, backend: str, max_tokens: int, dtype: torch.dtype) -> VllmConfig:
    description = describe_model(row.is_gpt_oss, dtype)
    (folder / "config.json").write_text(json.dumps({**description, "quantization_config": row.format.config}))

    choice: dict[str, Any] = {"linear_backend" if isinstance(row.shape, Linear) else "moe_backend": backend}
    if backend == PLUGIN:
        choice = choose_plugin(activations=row.activations or "auto")
    elif backend in FORCED_KERNELS:
        choice = choose_plugin(cuda_core_gemm=FORCED_KERNELS[backend])
    elif row.activations:
        os.environ["VLLM_HUMMING_INPUT_QUANT_CONFIG"] = json.dumps({"dtype": _HUMMING_TYPES[row.activations]})
    return EngineArgs(
        model=str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=8192,
        max_num_batched_tokens=max_tokens,
        **choice,
    ).create_engine_config()


def create(row: Row, shape: Experts | Linear, index: int, config: VllmConfig, device: torch.device) -> Module:
    """A layer that is loaded with the reference's weights, and not yet repacked. Each needs its own `index`.

    Tensors go through each parameter's `weight_loader`, as a checkpoint's do, so a back end may pad or transpose them.
    """
    prefix, quantization, dtype = f"model.layers.{index}.mlp", config.quant_config, torch.get_default_dtype()
    if isinstance(shape, Linear):
        with device:
            linear = RowParallelLinear(
                shape.k, shape.n, bias=False, return_bias=False, prefix=f"{prefix}.down_proj", quant_config=quantization
            )
        for name, tensor in reference.linear_matrix(row, shape, dtype, device).tensors.items():
            parameter = getattr(linear, name)
            parameter.weight_loader(parameter, tensor)
        return linear

    with device:
        experts = FusedMoEFactory(prefix=f"{prefix}.experts", quant_config=quantization, **_expert_arguments(shape))
    parameters: dict[str, Any] = {name.rpartition(".")[2]: value for name, value in experts.named_parameters()}
    for name, tensor, shard, expert in _expert_tensors(row, shape, dtype, device):
        parameters[name].weight_loader(parameters[name], tensor, weight_name=name, shard_id=shard, expert_id=expert)
    return experts


def _expert_arguments(shape: Experts) -> dict[str, Any]:
    """What vLLM's own model passes for this layer's sizes, router and activation."""
    router = shape.router
    arguments: dict[str, Any] = {
        "num_experts": shape.experts,
        "top_k": shape.top_k,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "scoring_func": router.scoring,
        "router_logits_dtype": torch.float32 if router.has_fp32_logits else None,
    }
    if router.scoring != "softmax":
        arguments["e_score_correction_bias"] = torch.zeros(shape.experts, dtype=torch.float32)
    if router.scoring == "sigmoid":
        arguments |= {"use_grouped_topk": True, "num_expert_group": router.groups, "topk_group": router.top_groups}
    if shape.is_gpt_oss:
        arguments |= {"has_bias": True, "activation": "swigluoai"}
    return arguments


def _expert_tensors(
    row: Row, shape: Experts, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Tensor, str | None, int | None]]:
    """Each stored tensor, with the name of its parameter and vLLM's `shard_id` and `expert_id` for it."""
    stacks: dict[str, Tensor] = {}
    for expert in range(shape.experts):
        gate, up, down = (matrix.tensors for matrix in reference.expert_matrices(row, shape, expert, dtype, device))
        for suffix in gate:
            w13, w2 = f"w13_{suffix}", f"w2_{suffix}"
            if not shape.is_gpt_oss:
                yield w13, gate[suffix], "w1", expert
                yield w13, up[suffix], "w3", expert
                yield w2, down[suffix], "w2", expert
                continue
            # gpt-oss stores all experts in one tensor, where gate's rows alternate with up's.
            for name, tensor in ((w13, torch.stack([gate[suffix], up[suffix]], 1).flatten(0, 1)), (w2, down[suffix])):
                if not expert:
                    stacks[name] = tensor.new_empty(shape.experts, *tensor.shape)
                stacks[name][expert] = tensor
    for name, stack in stacks.items():
        yield name, stack, None, None


def _methods(layer: Module) -> list[tuple[Module, Any]]:
    return [(module, method) for module in layer.modules() if (method := getattr(module, "quant_method", None))]


def repack(layer: Module, device: torch.device) -> None:
    with device:
        for module, method in _methods(layer):
            method.process_weights_after_loading(module)


def method_name(layer: Module, backend: str) -> str:
    """The class that serves the layer, which must be the plugin's if, and only if, that was asked for."""
    method = type(_methods(layer)[0][1])
    if method.__module__.startswith("moe_quant_plugin") != backend.startswith(PLUGIN):
        raise RuntimeError(f"{backend} was asked for, but {method.__module__}.{method.__name__} serves the layer")
    return method.__name__
