"""A model's distinct quantized layers at one tensor-parallel size, from its config and any safetensors headers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from moe_quant_plugin.cli.compare.shapes import Experts, Linear, Router
from moe_quant_plugin.cli.inspect import bare_config
from moe_quant_plugin.cli.inspect.experts import matrix_size, read_experts
from moe_quant_plugin.cli.inspect.forecast import Forecast
from moe_quant_plugin.cli.inspect.model import Model, Split, leaf, split_of
from moe_quant_plugin.cli.inspect.source import open_checkpoint
from moe_quant_plugin.layers.policy import Policy
from moe_quant_plugin.layers.summary import VLLM, abridge
from moe_quant_plugin.loading.files import weight_files
from moe_quant_plugin.loading.lookup import USUAL_PARTS, Lookup

FUSED = USUAL_PARTS | {"w13": ["w1", "w3"]}

_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_top_k")
_SCORING_KEYS = ("scoring_func", "score_function")
_SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
_SIGMOID_MODELS = ("deepseek_v3", "glm4_moe", "glm4_moe_lite", "kimi_k2", "nemotron_h")  # their configs need not say so
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class ModelLayer:
    """`count` layers that have one shape and one format. `name` is the first one's, as in the checkpoint."""

    name: str
    shape: Experts | Linear
    weights: str
    count: int = 1


class ModelLayers(NamedTuple):
    """`left_to_vllm` describes the quantized layers that the plugin would not serve, which are not timed."""

    layers: list[ModelLayer]
    left_to_vllm: list[str]
    notes: list[str]


def find_layers(name: str, revision: str | None, policy: Policy, *, ranks: int, expert_parallel: bool) -> ModelLayers:
    """Raises what `moe-quant inspect` would."""
    checkpoint, found = open_checkpoint(name, revision, needs_headers=False), ModelLayers([], [], [])
    if is_bare := not checkpoint.modules:
        checkpoint = bare_config.with_declared_headers(checkpoint, policy.dtype)
    forecast = Forecast(checkpoint, policy, ranks, weight_files(Path(name)).paths, expert_parallel=expert_parallel)
    model, lookup = forecast.model, Lookup(checkpoint)
    found.notes.extend([bare_config.caveat(model)] * is_bare + forecast.caveats)

    distinct: dict[tuple[str, Experts | Linear, str], ModelLayer] = {}
    for group, layers in forecast.summary.groups.items():
        if group.reason:
            found.left_to_vllm.append(f"{abridge(layers)}, since {group.reason}")
        for layer in layers if group.kernel != VLLM else ():
            if leaf(layer) == "lm_head":
                found.notes.append(f"The {layer} is quantized too, and is not timed")
                continue
            is_moe = group.kind == "MoE"
            shape = _experts(model, lookup, layer, found.notes) if is_moe else _linear(model, lookup, layer)
            key = leaf(layer), shape, group.weights
            known = distinct.get(key, ModelLayer(layer, shape, group.weights, count=0))
            distinct[key] = replace(known, count=known.count + 1)
    found.layers.extend(sorted(distinct.values(), key=lambda layer: isinstance(layer.shape, Linear)))
    return found._replace(notes=list(dict.fromkeys(found.notes)))


def _linear(model: Model, lookup: Lookup, layer: str) -> Linear:
    modules, scheme = lookup.modules(layer, FUSED), lookup.linear(layer, FUSED)
    sizes = {module: size for module in modules if (size := matrix_size(model.checkpoint.modules[module], scheme))}
    rows, columns = zip(*(model.share(module, *size) for module, size in sizes.items()), strict=True)
    split = split_of(modules[0])
    if split is Split.COLUMNS:
        return Linear(sum(rows), columns[0], ranks=model.ranks)
    return Linear(sum(rows), columns[0], parts=rows, ranks=model.ranks if split in (Split.ROWS, Split.KV_HEADS) else 1)


def _experts(model: Model, lookup: Lookup, layer: str, notes: list[str]) -> Experts:
    stored = read_experts(model, lookup, layer)
    if (top_k := model.number(*_TOP_K_KEYS)) is None:
        raise ValueError(f"config.json has no {_TOP_K_KEYS[0]!r}, so the experts cannot be timed alone; add it")
    is_numbered = "w2" in model.checkpoint.experts[layer]
    gate, down, up = ("w1", "w2", "w3") if is_numbered else ("gate_proj", "down_proj", "up_proj")
    activation = str(model.config.get("hidden_act") or model.config.get("hidden_activation") or "silu")
    if stored.gated and activation not in _ACTIVATIONS:
        notes.append(f"The experts are timed with SwiGLU in place of {activation}")
    return Experts(
        hidden=stored.hidden,
        intermediate=stored.width,
        experts=stored.number,
        top_k=top_k,
        router=_router(model, notes),
        is_gpt_oss=model.type == "gpt_oss",
        activation=_ACTIVATIONS.get(activation, "silu") if stored.gated else "relu2_no_mul",
        projections=(gate, down, up) if stored.gated else (up, down, None),
        ranks=model.ranks,
    )


def _router(model: Model, notes: list[str]) -> Router:
    usual = "sigmoid" if model.type in _SIGMOID_MODELS else "softmax"
    scoring = next((str(model.config[key]) for key in _SCORING_KEYS if model.config.get(key)), usual)
    if scoring not in _SCORINGS:
        notes.append(f"The experts are timed with a softmax router in place of {scoring}")
        return Router()
    if scoring == "sqrtsoftplus":
        return Router(scoring, has_fp32_logits=True)
    groups, top_groups = (model.number(key) or 1 for key in ("n_group", "topk_group"))
    return Router(scoring, groups, top_groups, has_fp32_logits=model.type.startswith("glm"))
