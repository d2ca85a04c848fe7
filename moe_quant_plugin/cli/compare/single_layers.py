"""Builds single vLLM layers with no model around them, and the calls of a CUDA graph that times one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from moe_quant_plugin.cli.compare import compat
from moe_quant_plugin.cli.compare.shapes import Experts, Linear


class Calls(NamedTuple):
    """They differ in their copy of the weights or in their routing, so that none finds its weights in L2."""

    calls: list[Callable[[], Tensor]]
    x: Tensor
    routings: list[Tensor]  # each call's router logits, for experts


def create(shape: Experts | Linear, name: str, quant_config: Any, device: torch.device) -> Module:
    """A layer whose parameters are not filled yet. Call it inside `compat.loading`. No two experts share a name."""
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

    with device, compat.as_first_of(shape.ranks):
        if isinstance(shape, Experts):
            return FusedMoEFactory(prefix=name, quant_config=quant_config, **expert_arguments(shape))
        common: dict[str, Any] = {"bias": False, "return_bias": False, "prefix": name, "quant_config": quant_config}
        if shape.parts:
            return MergedColumnParallelLinear(shape.k, [rows * shape.ranks for rows in shape.parts], **common)
        return RowParallelLinear(shape.k * shape.ranks, shape.n, **common)


def expert_arguments(shape: Experts) -> dict[str, Any]:
    """What vLLM's own model passes for this layer's sizes, router and activation."""
    router = shape.router
    arguments: dict[str, Any] = {
        "num_experts": shape.experts,
        "top_k": shape.top_k,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "scoring_func": router.scoring,
        "router_logits_dtype": torch.float32 if router.has_fp32_logits else None,
        "activation": "swigluoai" if shape.is_gpt_oss else shape.activation,
        "has_bias": shape.is_gpt_oss,
        "ckpt_names": shape.projections,
    }
    if router.scoring != "softmax":
        arguments["e_score_correction_bias"] = torch.zeros(shape.experts, dtype=torch.float32)
    if router.scoring == "sigmoid" or router.groups > 1:
        arguments |= {"use_grouped_topk": True, "num_expert_group": router.groups, "topk_group": router.top_groups}
    return arguments


def repack(layer: Module, device: torch.device) -> None:
    methods = [(module, method) for module in layer.modules() if (method := getattr(module, "quant_method", None))]
    with device:
        for module, method in methods:
            method.process_weights_after_loading(module)


def normal_logits(shape: Experts, tokens: int, device: torch.device) -> Tensor:
    dtype = torch.float32 if shape.router.has_fp32_logits else None
    return torch.randn(tokens, shape.experts, dtype=dtype, device=device)


def make_calls(
    layers: Sequence[Module],
    shape: Experts | Linear,
    tokens: int,
    device: torch.device,
    draw_logits: Callable[[Experts, int, torch.device], Tensor] = normal_logits,
) -> Calls:
    """`layers` are the copies of a linear layer, or one layer of experts."""
    torch.manual_seed(tokens)  # Every back end gets the same inputs.
    if isinstance(shape, Linear):
        x = torch.randn(tokens, shape.k, device=device)
        return Calls([functools.partial(layer, x) for layer in layers], x, [])
    x = torch.randn(tokens, shape.hidden, device=device)
    routings = [draw_logits(shape, tokens, device) for _ in range(16 if tokens <= 64 else 2)]
    return Calls([functools.partial(layers[0], hidden_states=x, router_logits=one) for one in routings], x, routings)
