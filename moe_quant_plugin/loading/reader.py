"""One layer of a checkpoint folder as a QuantizedMatrix, for programs that use the ops without vLLM."""

import difflib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from moe_quant_plugin.formats.quantized import QuantizedMatrix
from moe_quant_plugin.loading.checkpoint import Checkpoint, common_scheme, loaded_suffix
from moe_quant_plugin.loading.dialects import mimo
from moe_quant_plugin.loading.errors import DAMAGED, Unsupported
from moe_quant_plugin.loading.files import weight_files
from moe_quant_plugin.loading.headers import split_name
from moe_quant_plugin.loading.lookup import STACKED_GATE_UP, parts_of
from moe_quant_plugin.loading.scheme import MXFP4, Scheme
from moe_quant_plugin.loading.slices import Span
from moe_quant_plugin.loading.staging import Staging
from moe_quant_plugin.plain_text import naming, plain_error

Stored = dict[str, Tensor]  # one module's tensors, by suffix

_DOWN = ("down_proj", "w2")


def read_layer(folder: str | os.PathLike[str], name: str) -> QuantizedMatrix:
    """Read a quantized layer from a folder's safetensors files, onto the CPU and exactly as it is stored.

    Args:
        name: A linear module, such as `model.layers.0.self_attn.o_proj`; or one matrix of all a layer's experts,
            such as `model.layers.0.mlp.experts.gate_up_proj` or `.down_proj`. `gate_up_proj` has all gate rows and
            then all up rows, whatever the files call them. `qkv_proj` joins q, k and v likewise.

    Biases and activation scales are not part of the result. Raises a ValueError if there is no such layer, or if it
    is not quantized in a way that the ops take.
    """
    checkpoint = Checkpoint.from_folder(Path(folder))
    if not checkpoint.modules:
        raise plain_error(f"{folder} has no safetensors files; download them, or convert its weights")
    with naming(name), torch.device("cpu"):
        experts = _modules(checkpoint, name)
        modules = [module for parts in experts for module in parts]
        try:
            scheme = common_scheme("it", {module: checkpoint.stored(module) for module in modules})
        except Unsupported as refusal:
            raise ValueError(f"{refusal.reason}; use INT4, INT8, FP8, MXFP8, NVFP4 or MXFP4 weights") from None
        if scheme is None:
            raise ValueError("it is not quantized; read its weight with safetensors")
        tensors = _read_tensors(Path(folder), checkpoint, modules)
        layer, _, projection = name.rpartition(".")
        if layer in checkpoint.experts and modules[0].rpartition(".")[0] == layer:
            stack = [[expert] for expert in _unstack(tensors[modules[0]])]
            return _convert(MXFP4, stack, interleaved=projection not in _DOWN)
        if slabs := mimo.count_slabs(checkpoint.model, modules[0], scheme):
            return _convert(replace(scheme, block_rows=1), [[_with_row_scales(tensors[name], scheme, slabs)]])
        return _convert(scheme, [[tensors[module] for module in parts] for parts in experts])


def _modules(checkpoint: Checkpoint, name: str) -> list[list[str]]:
    """For each expert, or for the one matrix of a linear layer, the modules on disk whose rows make it up."""
    layer, _, projection = name.rpartition(".")
    if name in checkpoint.experts:
        raise ValueError(f"experts have two matrices; read {name}.gate_up_proj and {name}.down_proj")
    if layer in checkpoint.experts and projection in (*STACKED_GATE_UP, *_DOWN):
        found = _expert_modules(checkpoint, layer, is_down=projection in _DOWN)
    else:
        found = [[name] if name in checkpoint.modules else parts_of(name, {})]
        if checkpoint.modules.keys().isdisjoint(found[0]):
            stacks = [f"{layer}.{matrix}" for layer in checkpoint.experts for matrix in ("gate_up_proj", "down_proj")]
            dense = [module for module in checkpoint.modules if ".experts." not in module]
            nearest = difflib.get_close_matches(name, dense + stacks, n=1, cutoff=0)[0]
            raise ValueError(f"the checkpoint has no such layer; give its name in the files, such as {nearest}")
    for module in (module for parts in found for module in parts if module not in checkpoint.modules):
        raise ValueError(f"{module} is missing; {DAMAGED}")
    return found


def _expert_modules(checkpoint: Checkpoint, layer: str, *, is_down: bool) -> list[list[str]]:
    stored = checkpoint.experts[layer]
    gate, up, down = ("w1", "w3", "w2") if stored.keys() & {"w1", "w2", "w3"} else ("gate_proj", "up_proj", "down_proj")
    fused = [name for name in STACKED_GATE_UP if name in stored]
    names = [down] if is_down else fused[:1] or ([gate, up] if gate in stored else [up])
    if f"{layer}.{names[0]}" in checkpoint.modules:
        return [[f"{layer}.{names[0]}"]]
    count = max(map(len, stored.values()))
    return [[f"{layer}.{expert}.{name}" for name in names] for expert in range(count)]


def _read_tensors(folder: Path, checkpoint: Checkpoint, modules: Sequence[str]) -> dict[str, Stored]:
    found: dict[str, Stored] = {module: {} for module in modules}
    for path in weight_files(folder).paths:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                module, suffix = split_name(key)
                if module in found:
                    found[module][loaded_suffix(suffix, checkpoint.modules[module])] = file.get_tensor(key)
    return found


def _unstack(stack: Stored) -> Iterator[Stored]:
    """gpt-oss's experts: `blocks` [E, N, K / 32, 16] and `scales` [E, N, K / 32]."""
    blocks, scales = stack.get("blocks"), stack.get("scales")
    if blocks is None or scales is None or blocks.dim() != 4 or blocks.shape[:3] != scales.shape or not len(blocks):
        raise ValueError(
            "its experts are stacked otherwise than gpt-oss's, and only the model's code knows their layout; "
            "build a QuantizedMatrix from the tensors"
        )
    for codes, exponents in zip(blocks, scales, strict=True):
        yield {MXFP4.codes: codes.flatten(1), MXFP4.scales: exponents}


def _with_row_scales(stored: Stored, scheme: Scheme, slabs: int) -> Stored:
    """MiMo's slabs each start a grid of blocks. Taking all rows as the first part keeps their order."""
    parts = dict(mimo.split_qkv("qkv_proj", scheme, slabs, [len(stored[scheme.codes]), 0, 0], stored))
    return {suffix: parts[f"q_proj.{suffix}"] for suffix in (scheme.codes, scheme.scales)}


def _convert(scheme: Scheme, experts: Sequence[Sequence[Stored]], *, interleaved: bool = False) -> QuantizedMatrix:
    """`experts` has each expert's parts. Those of the first give the sizes, which staging checks for the rest."""
    for suffix in scheme.suffixes.values():
        if any(suffix not in part for parts in experts for part in parts):
            raise ValueError(f"it has no tensor called {suffix}, which {scheme} needs; only its model may rename one")
    sizes = [scheme.size(*part[scheme.codes].shape) for part in experts[0]]
    rows, columns = [rows for rows, _ in sizes], sizes[0][1]
    staging = Staging(scheme, len(experts), rows, Span(0, columns, columns), torch.float32, interleaved=interleaved)
    for expert, parts in enumerate(experts):
        for part, stored in enumerate(parts):
            for kind, suffix in scheme.suffixes.items():
                staging.load(kind, stored[suffix], expert, part, Span(0, rows[part], rows[part]))
    staging.settle_order()
    return staging.read(slice(None))
