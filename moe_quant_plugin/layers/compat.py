"""Our uses of vLLM's internals: its private names, its habits, and the three calls that we wrap.

Only our subclasses of its router and modular experts have others.
All of it is as in vLLM 0.35. Every vLLM process imports this module, so vLLM's layers are imported only on use.
"""

import contextlib
import copy
import functools
import importlib
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig, get_current_vllm_config_or_none

from moe_quant_plugin.settings import NAME

# The config

# The VllmConfig whose __init__ is running, and its ModelConfig if we have taken the flag off that for the moment.
_under_construction: ContextVar[tuple[Any, Any]] = ContextVar("under construction", default=(None, None))


def _has_flag(model_config: Any) -> bool:
    return getattr(model_config, "quantization", None) == NAME


def hook_config(build: Callable[[Any, Any, Any], Any]) -> None:
    """With the flag, have `build(model_config, load_config, vllm_config)` make the quantization config.

    vLLM's own extension point, `from_config`, sees neither the model nor the engine's settings, and cannot say
    "not quantized". Without the flag both wrappers pass straight through.
    """
    if hasattr(VllmConfig._get_quantization_config, "__wrapped__"):
        return
    construct, get_config = VllmConfig.__init__, VllmConfig._get_quantization_config

    @functools.wraps(construct)
    def construct_in_view(self: Any, *arguments: Any, **named: Any) -> None:
        if not _has_flag(named.get("model_config")):
            return construct(self, *arguments, **named)
        # Before it asks for the config, vLLM lets each model check its settings, and some refuse any quantization.
        model_config = named["model_config"]
        is_hidden = named.get("quant_config") is None and model_config.model_arch_config.quantization_config is None
        if is_hidden:
            model_config.quantization = None
        token = _under_construction.set((self, model_config if is_hidden else None))
        try:
            construct(self, *arguments, **named)
        except ValidationError as error:  # pydantic would bury the cause under a dump of the config and a link
            raise error.errors()[0].get("ctx", {}).get("error", error) from None
        finally:
            _under_construction.reset(token)

    @functools.wraps(get_config)
    def get_our_config(model_config: Any, load_config: Any) -> Any:
        vllm_config, hidden = _under_construction.get()
        if model_config is hidden:
            model_config.quantization = NAME
        if not _has_flag(model_config):
            return get_config(model_config, load_config)
        return build(model_config, load_config, vllm_config or get_current_vllm_config_or_none())

    VllmConfig.__init__ = construct_in_view  # type: ignore[method-assign]
    VllmConfig._get_quantization_config = staticmethod(get_our_config)  # type: ignore[method-assign]


def without_flag(model_config: Any, quantization: dict[str, Any]) -> Any:
    """A copy of a ModelConfig as vLLM would have made it without the flag, from this quantization config."""
    stock = copy.copy(model_config)
    if quantization:
        stock.hf_config, stock.model_arch_config = copy.copy(stock.hf_config), copy.copy(stock.model_arch_config)
        stock.hf_config.quantization_config = copy.deepcopy(quantization)
        # vLLM has already found ModelOpt's method from its algorithm.
        method = (model_config.model_arch_config.quantization_config or quantization).get("quant_method")
        stock.model_arch_config.quantization_config = quantization | {"quant_method": method}
    stock.quantization = None
    ModelConfig._verify_quantization(stock)
    return stock


def checked_config(stock: Any, load_config: Any) -> Any:
    """vLLM's quantization config for a ModelConfig without the flag. It raises if vLLM's kernels cannot serve it."""
    return VllmConfig._get_quantization_config(stock, load_config)


def unchecked_config(stock: Any, load_config: Any) -> Any:
    """The same, whatever the card and the dtype: good for loading, but not for running."""
    from vllm.model_executor.model_loader.weight_utils import get_quant_config

    config = get_quant_config(stock, load_config)
    config.maybe_update_config(stock.model, hf_config=stock.hf_config, revision=stock.revision)
    return config


def download_weights(model: str, revision: str | None, load_config: Any) -> list[Path]:
    """The safetensors files of a hub model, fetched now rather than a moment later. Empty for other loaders."""
    from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader

    loader = get_model_loader(load_config)
    if type(loader) is not DefaultModelLoader:
        return []
    _, files, are_safetensors, _ = loader._prepare_weights(model, None, revision, True, None)
    return [Path(file) for file in files] if are_safetensors else []


# The model


def hook_model_creation(create: Callable[[Callable[[], nn.Module]], nn.Module]) -> None:
    """Have every model loader build its model by `create(build)`. vLLM has no hook for "all layers are built"."""
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    if hasattr(create_model := BaseModelLoader.create_model, "__wrapped__"):
        return

    @functools.wraps(create_model)
    def create_in_view(*arguments: Any, **named: Any) -> nn.Module:
        return create(functools.partial(create_model, *arguments, **named))

    BaseModelLoader.create_model = create_in_view  # type: ignore[method-assign]


def _method_of(model: Any, name: str) -> Callable[..., Any]:
    """A model's method, or a no-op if it has none, held so that storing it on the model makes no reference cycle."""
    if name in vars(model) or not hasattr(model, name):
        return vars(model).get(name, lambda: None)
    method = weakref.WeakMethod(getattr(model, name))
    return lambda *arguments, **named: method()(*arguments, **named)  # type: ignore[misc]


def filter_weights(model: nn.Module, rewrite: Callable[[Any], Any]) -> None:
    """Pass the tensors of every load and reload through `rewrite`, while they still have their names on disk."""
    load_weights = _method_of(model, "load_weights")
    vars(model)["load_weights"] = lambda weights, **named: load_weights(rewrite(weights), **named)


def after_loading(model: nn.Module, callback: Callable[[], None]) -> None:
    """vLLM ends a load or a reload by calling this hook of each module that has one, and the model's last."""
    own_hook = _method_of(model, "process_weights_after_loading")

    def hook() -> None:
        own_hook()
        callback()

    vars(model)["process_weights_after_loading"] = hook


def router_of(compilation_config: Any, layer: Any) -> Any:
    """vLLM keeps the router in the experts' runner, which it files under their name."""
    return getattr(compilation_config.static_forward_context.get(layer.layer_name), "router", None)


# A GateLinear with any of these calls a kernel for its dtypes, and never reaches its method with a few tokens.
_ROUTER_KERNELS = ("ll_bf16_gemm", "ll_fp32w_gemm", "fp32_router_gemm", "bf16x3_router_gemm", "cublas_router_gemm")


def multiplies_by_cublas(layer: Any) -> bool:
    """Whether a linear layer is plain, and its method gives every call to torch's `linear` on an NVIDIA GPU.

    Hybrid models hold convolutions in linear layers, and a placeholder for another pipeline stage has no method.
    """
    from vllm.model_executor.kernels.linear.cute_dsl.skinny_gemm_plans import get_skinny_gemm_plan
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.utils import cuda_unquantized_gemm

    method, weight = getattr(layer, "quant_method", None), getattr(layer, "weight", None)
    if getattr(type(method), "apply", None) is not UnquantizedLinearMethod.apply:  # a subclass may have a kernel
        return False
    if (
        vars(method).get("_gemm_impl") is not cuda_unquantized_gemm
        or not isinstance(weight, Tensor)
        or weight.dim() != 2
    ):
        return False
    has_own_kernel = any(getattr(layer, f"allow_{name}", False) for name in _ROUTER_KERNELS)
    return not has_own_kernel and get_skinny_gemm_plan(*weight.shape) is None


def replace_plain_gemm(layer: Any, gemm: Callable[..., Tensor]) -> None:
    """Have a plain linear layer call `gemm(layer, x, weight, bias)`. Its method may be other layers' too."""
    layer.quant_method = copy.copy(layer.quant_method)
    layer.quant_method._gemm_impl = gemm


# Quantization methods

# The methods whose loaders copy stored tensors unchanged, so that their parameters can be read as the checkpoint.
_FAITHFUL_METHODS = {
    *("Fp8LinearMethod", "Fp8MoEMethod", "Mxfp4MoEMethod", "GptOssMxfp4MoEMethod"),
    *("ModelOptLinearMethod", "ModelOptFp8MoEMethod", "ModelOptNvFp4FusedMoE"),
    *("AutoGPTQLinearMethod", "AutoGPTQMoEMethod", "INCLinearMethod", "INCMxfp4MoEMethod"),
    *("AutoAWQLinearMethod", "AutoAWQMarlinLinearMethod", "AutoAWQMoEMethod"),
    *("CompressedTensorsLinearMethod", "CompressedTensorsWNA16MoEMethod", "CompressedTensorsW8A8Fp8MoEMethod"),
    *("CompressedTensorsW4A4Nvfp4MoEMethod", "CompressedTensorsW4A4Mxfp4MoEMethod"),
    *("CompressedTensorsW4A8Mxfp4MoEMethod", "CompressedTensorsW8A8Int8MoEMethod"),
    *("CompressedTensorsW8A8Mxfp8MoEMethod", "ModelOptMxFp8FusedMoE"),
}
# What RoutedExperts.weight_loader and gpt-oss read from the layer's method, besides the name of its class.
_LOADER_ATTRIBUTES = ("uses_weight_scale_2_pattern", "weight_scale_refine", "weight_dtype")


class _NoKernel:
    def __init__(self, *_: Any, **__: Any) -> None:
        pass


# vLLM's switch does not reach its integer methods, which call these to choose a kernel or to ask what Marlin takes.
_INTEGER_MODULES = ("auto_gptq", "auto_awq", "compressed_tensors.schemes.compressed_tensors_wNa16")
_ANSWERS = {
    "choose_mp_linear_kernel": _NoKernel,
    "verify_marlin_supported": None,
    "check_moe_marlin_supports_layer": True,
}


@contextlib.contextmanager
def skipping_kernel_selection() -> Iterator[None]:
    """vLLM's methods then create their parameters on any card, and choose no kernel. 0.34 lacks the switch."""
    from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

    with skip_checkpoint_backend_selection(), contextlib.ExitStack() as patches:
        for path in _INTEGER_MODULES:
            module = importlib.import_module(f"vllm.model_executor.layers.quantization.{path}")
            for name in _ANSWERS.keys() & vars(module).keys():
                patches.enter_context(mock.patch.object(module, name, lambda *_, _name=name, **__: _ANSWERS[_name]))
        yield


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """vLLM's methods log the kernels that they would fall back to, which misleads when we only ask."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(level)


def is_unquantized(method: Any) -> bool:
    return method is None or type(method).__name__.startswith("Unquantized")


def is_faithful(method: Any) -> bool:
    return type(method).__name__ in _FAITHFUL_METHODS and not is_a_models_own(method)


def is_a_models_own(method: Any) -> bool:
    """A model that brings a method of its own also reaches into it while it runs."""
    return method is not None and not type(method).__module__.startswith("vllm.model_executor.layers.")


def is_dequantized_by_vllm(layer: nn.Module) -> bool:
    """Whether the model has wrapped the layer's method in one that turns the FP8 weight into 16 bits."""
    from vllm.model_executor.layers.quantization.dequant_linear import DequantLinearMethod

    return isinstance(getattr(layer, "quant_method", None), DequantLinearMethod)


def reads_input_scales(method: Any, parameters: Iterable[str]) -> list[str]:
    """The suffixes of the static activation scales that a method's kernel reads, whether or not they were loaded."""
    spec = getattr(method, "spec", None)
    is_weight_only = getattr(method, "use_a16", False) or (spec is not None and spec.activation is None)
    suffixes = {name.removeprefix("w13_").removeprefix("w2_") for name in parameters}
    return [] if is_weight_only else sorted(suffixes & {"input_scale", "input_global_scale"})


def transposes(method: Any, parameter: Tensor) -> bool:
    """Whether the experts' loader transposes the stored tensors of this parameter."""
    return type(method).__name__ == "CompressedTensorsWNA16MoEMethod" and getattr(parameter, "is_transposed", False)


def repeats_block_scales(method: Any, scales: Tensor) -> bool:
    """vLLM loads DeepSeek-V4.1's 32x32 blocks as MXFP8, by giving each row a copy of its block's scales."""
    return type(method).__name__ == "ModelOptLinearMethod" and scales.dtype == torch.uint8


@functools.cache
def _renamed(ours: type, name: str) -> type:
    return type(name, (ours,), {"__module__": ours.__module__, "unposed": ours})


def pose_as(method: Any, native: Any) -> None:
    """Make vLLM's loaders, which branch on the name of the method's class, treat our method as `native`."""
    ours: type = type(method)
    method.__class__ = _renamed(ours, type(native).__name__)
    vars(method).update({name: getattr(native, name) for name in _LOADER_ATTRIBUTES if hasattr(native, name)})


def stop_posing(method: Any) -> None:
    """vLLM's log of each layer's back end then names our method, not its own."""
    method.__class__ = getattr(method, "unposed", type(method))


@contextlib.contextmanager
def showing_method(layer: nn.Module, native: Any) -> Iterator[None]:
    """Let the layer's own loader see vLLM's method, also in a reload, when LoRA may have replaced ours."""
    attributes = vars(layer)
    previous = attributes.get("quant_method")
    attributes["quant_method"] = native
    try:
        yield
    finally:
        if previous is None:  # a method that is a module is kept among the layer's children
            del attributes["quant_method"]
        else:
            attributes["quant_method"] = previous


def mend_marlin_scales(method: Any) -> None:
    """Keep vLLM's Marlin experts from computing nonsense when a rank's width is no more than the group size.

    It orders the first matrix's scales by whether the *width* has several groups, where the hidden size counts.
    """
    from vllm.model_executor.layers.fused_moe.oracle import int_wna16

    permute, process = int_wna16.marlin_moe_permute_scales, _method_of(method, "process_weights_after_loading")

    def permute_by_groups(s: Tensor, size_k: int, size_n: int, group_size: int) -> Tensor:
        return permute(s, s.shape[1] * group_size if group_size > 0 else size_k, size_n, group_size)

    def process_mended(layer: nn.Module) -> None:
        with mock.patch.object(int_wna16, "marlin_moe_permute_scales", permute_by_groups):
            process(layer)

    method.process_weights_after_loading = process_mended


# Layers


def blank_copy(layer: Any) -> Any:
    """A layer that vLLM's methods may create parameters on, and change, without touching the real one."""
    blank = object.__new__(type(layer))
    vars(blank).update({key: copy.copy(value) if key[0] == "_" else value for key, value in vars(layer).items()})
    if hasattr(layer, "moe_config"):
        blank.moe_config = copy.copy(layer.moe_config)
    return blank


def forget_kernel(layer: nn.Module) -> None:
    """Remove what vLLM's method told the rest of vLLM about a kernel that will not run."""
    for name in ("scheme", "_input_quant_key"):
        vars(layer).pop(name, None)


def runs_experts_itself(layer: Any) -> bool:
    """Whether a model's own subclass of RoutedExperts replaces the method, or the call to it."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    names = ("_get_quant_method", "forward_modular")
    return any(getattr(type(layer), name) is not getattr(RoutedExperts, name) for name in names)


def local_expert(layer: Any, expert: int) -> int:
    """-1 for another rank's expert."""
    return layer._map_global_expert_id_to_local_expert_id(expert)


def expert_routing_tables(layer: Any) -> Any:
    return layer._expert_routing_tables()


def expect_in_reload(parameter: Tensor, count: int) -> None:
    """A layerwise reload processes a layer once its loaders have copied so many elements for each parameter."""
    vars(parameter)["weight_loader_numel"] = count


def _rows_taken(layer: Any, shard: Any, first: int, length: int) -> tuple[int, int]:
    """Let the layer load a bias that counts the rows. Returns the first and the end of those that it takes."""
    rows = sum(layer.output_partition_sizes)
    probe = nn.Parameter(torch.full((rows,), -1, dtype=torch.int64, device="cpu"), requires_grad=False)
    vars(probe)["output_dim"] = 0
    counting = torch.arange(length * layer.tp_size, device="cpu")
    layer.weight_loader(probe, counting, *([] if shard is None else [shard]))
    taken = probe.data[first : first + length]
    start = int(taken[0])
    if not torch.equal(taken, counting[start : start + length]):
        raise ValueError(f"moe_quant cannot split a {type(layer).__name__}; serve this model without it")
    return start, start + length


def column_parallel_rows(layer: Any) -> dict[Any, tuple[int, int, int]]:
    """For each shard of a column-parallel layer: this rank's first row, its rows, and the stored tensor's.

    Subclasses replicate some shards, such as KV heads, by rules of their own, so the layer's loader is asked.
    """
    spans, first, rank = {}, 0, layer.tp_rank
    for shard, length in zip(getattr(layer, "shard_ids", [None]), layer.output_partition_sizes, strict=False):
        if not length:
            spans[shard] = (0, 0, 0)
            continue
        try:
            layer.tp_rank = layer.tp_size - 1
            _, total = _rows_taken(layer, shard, first, length)
        finally:
            layer.tp_rank = rank
        spans[shard] = (_rows_taken(layer, shard, first, length)[0], length, total)
        first += length
    return spans
