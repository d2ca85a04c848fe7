"""A layer of routed experts as its headers describe it."""

import math
from typing import NamedTuple

from moe_quant_plugin.cli.inspect.model import TESTED, Model
from moe_quant_plugin.loading.errors import DAMAGED, NOT_UNDERSTOOD
from moe_quant_plugin.loading.headers import Header
from moe_quant_plugin.loading.lookup import STACKED_GATE_UP, Lookup
from moe_quant_plugin.loading.scheme import Scheme, TensorKind
from moe_quant_plugin.plain_text import plain_error


class Experts(NamedTuple):
    schemes: tuple[Scheme, Scheme] | None
    number: int
    hidden: int
    width: int
    gated: bool
    first_projections: list[list[str]]


def matrix_size(tensors: dict[str, Header], scheme: Scheme | None) -> tuple[int, int] | None:
    """Rows and columns; None for a module that is no matrix."""
    if scheme:
        return scheme.size(*tensors[scheme.codes].shape)
    shape = tensors["weight"].shape if "weight" in tensors else ()
    return (shape[0], shape[1]) if len(shape) == 2 else None


def read_experts(model: Model, lookup: Lookup, layer: str) -> Experts:
    stored = model.checkpoint.experts[layer]
    gate, up, down = ("w1", "w3", "w2") if stored.keys() & {"w1", "w2", "w3"} else ("gate_proj", "up_proj", "down_proj")
    fused = [name for name in STACKED_GATE_UP if name in stored]
    is_gated = bool(fused) or gate in stored or "relu2" not in str(model.config.get("mlp_hidden_act"))
    first = fused or ([gate, up] if is_gated else [up])
    for name in (*first, down):
        if name not in stored:
            raise plain_error(f"{layer} has no tensors for {name}; {NOT_UNDERSTOOD}")
    schemes = lookup.experts(layer, first, down)
    first_projections = lookup.first_projections(layer, first, down)
    if stored[down] == [f"{layer}.{down}"]:
        sizes_of_stacks = _stacked(model, [f"{layer}.{name}" for name in (first[0], down)], schemes)
        return Experts(schemes, *sizes_of_stacks, True, first_projections)

    count, modules = model.experts or len(stored[down]), model.checkpoint.modules
    sizes: dict[str, tuple[int, int]] = {}
    for name in (down, *first):
        scheme = schemes[name == down] if schemes else None
        for module in (f"{layer}.{expert}.{name}" for expert in range(count)):
            if module not in modules or (size := matrix_size(modules[module], scheme)) is None:
                raise plain_error(f"{module} is missing; {DAMAGED}")
            if not sizes:
                model.check_size(module, *size)
                hidden, width = size
                sizes = dict.fromkeys(first, (width * (1 + len(fused)), hidden)) | {down: size}
            if size != sizes[name]:
                raise plain_error(
                    f"{module} is {size[0]}x{size[1]}, which does not fit {layer}.0.{down}; {NOT_UNDERSTOOD}"
                )
    return Experts(schemes, count, hidden, width, is_gated, first_projections)


def _stacked(model: Model, modules: list[str], schemes: tuple[Scheme, Scheme] | None) -> tuple[int, int, int]:
    """The number, hidden size and width of experts in one tensor for each matrix. Some models transpose it."""
    count, hidden = model.experts, model.hidden
    width = model.number("moe_intermediate_size", "intermediate_size")
    if not (count and hidden and width):
        raise plain_error(f"config.json does not give the number and size of the experts in {modules[1]}; correct it")
    for module, scheme, size in zip(modules, schemes or (), ((2 * width, hidden), (hidden, width)), strict=False):
        tensors = model.checkpoint.modules.get(module, {})
        for kind, suffix in scheme.suffixes.items():
            if model.type == "gpt_oss":
                suffix = {TensorKind.CODES: "blocks", TensorKind.SCALES: "scales"}.get(kind, suffix)
            if suffix not in tensors and suffix.removeprefix("weight_") in tensors:  # Gemma 4's `gate_up_proj_scale`
                suffix = suffix.removeprefix("weight_")
            if suffix not in tensors:
                raise plain_error(
                    f"{module}.{suffix} is missing; {DAMAGED if model.type in TESTED else NOT_UNDERSTOOD}"
                )
            found, shape = tensors[suffix], (count, *scheme.shape(kind, *size))
            is_per_tensor = kind is TensorKind.GLOBAL_SCALE or (kind is TensorKind.SCALES and not scheme.block_rows)
            is_whole = is_per_tensor or math.prod(found.shape) == math.prod(shape)
            if not is_whole or found.dtype not in scheme.dtypes(kind):
                raise plain_error(
                    f"{module}.{suffix} is {found}, but {scheme} needs {list(shape)} here; {NOT_UNDERSTOOD}"
                )
        if model.type == "gpt_oss" and "bias" not in tensors:
            raise plain_error(f"{module}.bias is missing; {DAMAGED}")
    return count, hidden, width
