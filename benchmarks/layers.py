"""Builds single vLLM layers with random weights, as an engine would for a checkpoint."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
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
        torch.manual_seed(0)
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
    """The engine arguments that turn the plugin on."""
    from moe_quant_plugin.plugin import register  # here, so that a broken plugin leaves the peers running

    register()  # for a checkout that is not installed
    return {"quantization": "moe_quant", "additional_config": {"moe_quant": settings}}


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


def create(shape: Experts | Linear, index: int, config: VllmConfig, row: Row, device: torch.device) -> Module:
    """A layer as it is before repacking. Each one in a process needs its own `index`."""
    prefix, quantization = f"model.layers.{index}.mlp", config.quant_config
    layer: Module
    with device:
        if isinstance(shape, Linear):
            layer = RowParallelLinear(
                shape.columns,
                shape.rows,
                bias=False,
                return_bias=False,
                quant_config=quantization,
                prefix=f"{prefix}.down_proj",
            )
        else:
            gpt_oss: dict[str, Any] = {"has_bias": True, "activation": "swigluoai"} if shape.is_gpt_oss else {}
            layer = FusedMoEFactory(
                num_experts=shape.experts,
                top_k=shape.top_k,
                hidden_size=shape.hidden,
                intermediate_size=shape.intermediate,
                quant_config=quantization,
                prefix=f"{prefix}.experts",
                **gpt_oss,
            )
    for name, parameter in layer.named_parameters():
        _randomize(name, parameter.data, row.format.config)
    return layer


def _randomize(name: str, tensor: torch.Tensor, config: dict[str, Any]) -> None:
    """Codes take every value, and scales are such that outputs stay far from overflow and from zero."""
    is_fp8 = tensor.dtype == torch.float8_e4m3fn
    if "g_idx" in name:
        tensor.copy_(torch.arange(tensor.shape[-1]) // config["group_size"])
    elif "qzeros" in name and config.get("sym"):
        tensor.fill_(0x77777777)  # GPTQ stores a zero point of 8 as 7
    elif "scale" not in name:
        if is_fp8:
            tensor.view(torch.uint8).random_(0, 256).bitwise_and_(0xDF)  # without this exponent bit, none is NaN
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.02)
        else:
            tensor.view(torch.uint8).random_(0, 256)
    elif tensor.dtype == torch.uint8:
        tensor.random_(118, 122)
    elif is_fp8:
        tensor.view(torch.uint8).random_(96, 120)
    elif "scale_2" in name:
        tensor.fill_(1e-4)
    elif "input_scale" in name:
        tensor.fill_(1e-2)
    else:
        tensor.uniform_(1e-3, 2e-3)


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
