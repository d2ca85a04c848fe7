"""The part of `layers/compat.py` that is about online quantization. All of it is as in vLLM 0.35."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.config.quantization import _ONLINE_SHORTHANDS
from vllm.model_executor.layers.quantization.online import fp8, nvfp4
from vllm.model_executor.model_loader.reload import layerwise

# The config


class Target(NamedTuple):
    """vLLM's reading of `--quantization-config` for one layer.

    Attributes:
        spec: The QuantSpec that the user wrote for the layer, if any. It may name only activations.
        log_entry: What vLLM's log says of a layer whose weights are to be quantized; None for any other.
    """

    spec: Any
    log_entry: tuple[str, str, str | None] | None


def target_of(config: Any, layer_class: type, kind: str, name: str) -> Target:
    """`config` is an OnlineQuantizationConfig, and `kind` is "linear" or "moe". Raises what vLLM would."""
    resolved, spec = config.resolve_quant_method_cls(layer_class, name), getattr(config.args, kind)
    if config.args.targets is not None:
        match = config._resolve_targets_quant_method_metadata(name, layer_class)
        spec = match and match[3]
    return Target(spec, resolved and (resolved[0].value, resolved[1], resolved[2]))


def written_specs(arguments: Any) -> list[Any]:
    """Every QuantSpec in a QuantizationConfigArgs, with shorthands spelt out."""
    specs = [arguments.linear, arguments.moe]
    for target in (arguments.targets or {}).values():
        shorthand = _ONLINE_SHORTHANDS[target] if isinstance(target, str) else None
        specs += [shorthand.linear, shorthand.moe] if shorthand else [target]
    return [spec for spec in specs if spec is not None]


# Quantizers


def fp8_tensor_scale(amax: Tensor) -> Tensor:
    return fp8._fp8_scale(amax)


def quantize_fp8_rows(weight: Tensor, amax: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 codes [N, K] and float32 scales [N, 1]."""
    scales = fp8._fp8_channel_scale(amax)
    return fp8._fp8_quant_per_channel(weight, scales), scales


def quantize_nvfp4(weight: Tensor, amax: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes [N, K / 2], E4M3 scales [N, K / 16] that are not swizzled, and the factor of all weights."""
    return nvfp4._quantize_nvfp4(weight, amax)


# Layers


def load_layerwise(layer: nn.Module, device: torch.device, *, at_the_end: bool) -> None:
    """Have vLLM collect the tensors of a layer whose parameters are on the meta device.

    Once its loaders have copied as many elements as the parameters have, or else when the whole load ends, vLLM gives
    the parameters memory, runs the loaders again and has the layer processed. With `at_the_end` it always waits.
    """
    with device:
        layerwise.record_metadata_for_reloading(layer)  # the loaders may have changed since vLLM noted them
    layerwise.initialize_online_processing(layer)
    layerwise.get_layerwise_info(layer).defer_processing = at_the_end


@contextlib.contextmanager
def timed(layer: Any) -> Iterator[None]:
    """Count towards the time that vLLM logs for online quantization. It adds up only that of its own methods."""
    config, start = layer.quant_config.online_quantization_config or layer.quant_config, time.perf_counter()
    yield
    config.online_quantization_time += time.perf_counter() - start


def forget_plain_weight(layer: nn.Module) -> None:
    """On Hopper, DeepSeek's fused A projection sees a BF16 weight as it is built, and would multiply by it itself."""
    if getattr(layer, "_use_min_latency_gemm", False):
        vars(layer)["_use_min_latency_gemm"] = False
