"""Builds single vLLM layers with the reference's weights, as an engine would for a checkpoint."""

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
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker import gpu_worker  # noqa: F401

# Models come after the worker, as in an engine: vLLM's modules import each other in circles.
# isort: split
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

from benchmarks import reference
from benchmarks.catalog import FORCED_KERNELS, PLUGIN, Row
from benchmarks.meter import Meter
from moe_quant_plugin.cli.compare import compat, single_layers
from moe_quant_plugin.cli.compare.shapes import Experts, Linear
from moe_quant_plugin.plugin import register
from moe_quant_plugin.settings import NAME

_HUMMING_TYPES = {"fp8": "float8e4m3", "int8": "int8"}


@contextlib.contextmanager
def configured(row: Row, backend: str, max_tokens: int, meter: Meter) -> Iterator[VllmConfig]:
    """The configuration of an engine for the row's format. It takes effect only inside `compat.loading`."""
    with tempfile.TemporaryDirectory() as folder:
        config = _configure(Path(folder), row, backend, max(max_tokens, 8192), meter.dtype())
        compat.start_lone_worker(config, Path(folder), meter.device, meter.distributed_backend)
        torch.set_default_dtype(meter.dtype())
        yield config


def describe_model(is_gpt_oss: bool, dtype: torch.dtype) -> dict[str, Any]:
    """The part of a config.json that names the architecture."""
    model, model_type = (GptOssForCausalLM, "gpt_oss") if is_gpt_oss else (Qwen3MoeForCausalLM, "qwen3_moe")
    ModelRegistry.register_model(model.__name__, model)  # or vLLM would start a process to inspect the class
    return {"architectures": [model.__name__], "model_type": model_type, "dtype": str(dtype).removeprefix("torch.")}


def choose_plugin(**settings: str) -> dict[str, Any]:
    """The engine arguments that turn the plugin on. It may leave no layer to vLLM, whose time would pass for ours."""
    register()  # for a checkout that is not installed
    return {"quantization": NAME, "additional_config": {NAME: {**settings, "fallback": "never"}}}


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
    name = f"model.layers.{index}.mlp.{'down_proj' if isinstance(shape, Linear) else 'experts'}"
    layer, dtype = single_layers.create(shape, name, config.quant_config, device), torch.get_default_dtype()
    parameters: dict[str, Any] = {name.rpartition(".")[2]: value for name, value in layer.named_parameters()}
    if isinstance(shape, Linear):
        for name, tensor in reference.linear_matrix(row, shape, dtype, device).tensors.items():
            parameters[name].weight_loader(parameters[name], tensor)
        return layer
    for name, tensor, shard, expert in _expert_tensors(row, shape, dtype, device):
        parameters[name].weight_loader(parameters[name], tensor, weight_name=name, shard_id=shard, expert_id=expert)
    return layer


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


def kernel_name(layer: Module, backend: str) -> str:
    """What serves the layer, which must be the plugin if, and only if, that was asked for."""
    (kernel,) = compat.find_kernels(layer).values()
    if (kernel == NAME) != backend.startswith(PLUGIN):
        raise RuntimeError(f"{backend} was asked for, but {kernel} serves the layer")
    return kernel
