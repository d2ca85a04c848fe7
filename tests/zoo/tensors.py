"""The names, shapes and types of an architecture's tensors on disk, with each expert's matrices apart."""

import re

import torch
from transformers.core_model_loading import revert_weight_conversion
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import StackedColumnParallelLinear

from zoo import configs, loading

TOWERS = r"vis(ual|ion)|vit\b|audio|perception|projector|aligner|resampler|merger|^(model\.)?linear_proj|mlp1"
_FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}


def list_tensors(architecture, folder):
    """Tensors on the meta device, by name. `folder` already holds the config."""
    found = _from_vllm(architecture, folder) if architecture.model_type else _from_transformers(architecture)
    renamed = {}
    for name, tensor in found.items():
        for pattern, replacement in architecture.renames.items():
            if replacement is None and re.search(pattern, name):
                break
            name = re.sub(pattern, replacement or "", name)
        else:
            renamed |= _unstacked(name, tensor)
    return renamed | {name: _meta(*shape) for name, shape in architecture.extra_tensors.items()}


def _meta(*shape):
    return torch.empty(shape, device="meta")


def _from_transformers(architecture):
    """What `save_pretrained` would write."""
    with torch.device("meta"):
        model = configs.transformers_class(architecture)(configs.transformers_config(architecture))
    return revert_weight_conversion(model, model.state_dict())


def _unstacked(name, tensor):
    """Quantization tools split a stack of experts. A scheme whose checkpoints keep it puts it together again."""
    stack = re.fullmatch(r"(.*\.experts)\.((?:gate_up|gate|up|down)_proj)(\.weight)?", name)
    if not stack:
        return {name: tensor}
    tensors = {}
    for part in _FUSED.get(stack[2], [stack[2]]):
        tensors |= _experts(stack[1], part, count=len(tensor), is_down=part == "down_proj")
    return tensors


def _experts(prefix, part, *, count, is_down, hidden=configs.HIDDEN, width=configs.EXPERT_WIDTH):
    shape = (hidden, width) if is_down else (width, hidden)
    return {f"{prefix}.{expert}.{part}.weight": _meta(*shape) for expert in range(count)}


def _from_vllm(architecture, folder):
    """The parameters of vLLM's own model, with fused layers split into their parts."""
    model = loading.build_empty(architecture, folder)
    fused = dict(_FUSED)
    for module in model.modules():
        fused |= getattr(module, "packed_modules_mapping", None) or {}
    fused |= architecture.fused

    tensors = {}
    for name, parameter in model.named_parameters():
        path, _, suffix = name.rpartition(".")
        parent, _, leaf = path.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(module, RoutedExperts) and suffix in ("w13_weight", "w2_weight"):
            count, hidden, width = module.w2_weight.shape
            is_down = suffix == "w2_weight"
            parts = [module.ckpt_down_proj_name] if is_down else [module.ckpt_gate_proj_name, module.ckpt_up_proj_name]
            for part in filter(None, parts):
                tensors |= _experts(parent, part, count=count, is_down=is_down, hidden=hidden, width=width)
        elif not re.search(TOWERS, name) and (parts := _parts(module, fused.get(leaf))):
            for part, rows in parts.items():
                tensors[f"{parent}.{part}.{suffix}"] = _meta(rows, *parameter.shape[1:])
        else:
            tensors[name] = parameter.data.to("meta")
    return tensors


def _parts(module, names):
    """The number of rows of each part of a fused layer."""
    if isinstance(names, dict):
        return names
    if names and len(names) > 1 and isinstance(module, StackedColumnParallelLinear):
        return dict(zip(names, module.output_sizes, strict=False))  # Some layers have only the first parts.
    return None
