"""How some publishers stack or rename tensors. Each function serves a quantized checkpoint and its twin alike."""

import re
from collections import defaultdict

import torch


def _stack_experts(tensors):
    """The other tensors, and for each module of experts its stacks by (projection, suffix)."""
    rest, lists = {}, defaultdict(lambda: defaultdict(list))
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(.*\.experts)\.\d+\.(\w+)\.(\w+)", name):
            lists[found[1]][found[2], found[3]].append(tensor)
        else:
            rest[name] = tensor
    return rest, {module: {key: torch.stack(part) for key, part in parts.items()} for module, parts in lists.items()}


def _fuse_gate_up(tensors, fuse):
    """The other tensors, and a list of (fused projection's name, suffix, stack)."""
    rest, modules = _stack_experts(tensors)
    fused = []
    for module, stacks in modules.items():
        for (projection, suffix), stack in stacks.items():
            if projection == "gate_proj":
                is_scalar = stack.dim() == 1
                both = stack if is_scalar else fuse(stack, stacks["up_proj", suffix])
                fused.append((f"{module}.gate_up_proj", suffix, both))
            elif projection == "down_proj":
                fused.append((f"{module}.down_proj", suffix, stack))
    return rest, fused


def _concatenate(gate, up):
    return torch.cat([gate, up], dim=1)


def _interleave(gate, up):
    return torch.stack([gate, up], dim=2).flatten(1, 2)


def gpt_oss(tensors):
    """Gate and up rows alternate. MXFP4 codes come in blocks of 16 bytes, and BF16 weights transposed."""
    stored, fused = _fuse_gate_up(tensors, _interleave)
    for name, suffix, stack in fused:
        if suffix == "weight_scale":
            stored[f"{name}_scales"] = stack
        elif stack.dtype == torch.uint8:
            stored[f"{name}_blocks"] = stack.unflatten(-1, (-1, 16))
        else:
            stored[name] = stack.mT
    return stored


def llama4(tensors):
    """ModelOpt keeps stacks of [experts, inputs, outputs], with one global scale for the whole stack."""
    stored, fused = _fuse_gate_up(tensors, _concatenate)
    for name, suffix, stack in fused:
        stored[name if suffix == "weight" else f"{name}_{suffix}"] = stack.mT if stack.dim() > 1 else stack[0]
    return stored


def qwen3_vl(tensors):
    """Weights and block scales are stacks of [experts, inputs, outputs]."""
    stored, fused = _fuse_gate_up(tensors, _concatenate)
    return stored | {name + suffix.removeprefix("weight"): stack.mT for name, suffix, stack in fused}


def step(tensors):
    """Each projection is a stack of its own, directly under the MoE block."""
    stored, modules = _stack_experts(tensors)
    for module, stacks in modules.items():
        block = module.removesuffix(".experts")
        stored |= {f"{block}.{projection}.{suffix}": stack for (projection, suffix), stack in stacks.items()}
    return stored


def deepseek_v4(tensors):
    """Every scale is called `scale`."""
    return {re.sub(r"\.weight_scale(_inv)?$", ".scale", name): tensor for name, tensor in tensors.items()}


def zaya(tensors):
    """Stacks of [experts, outputs, inputs], with gate and up in one."""
    stored, fused = _fuse_gate_up(tensors, _concatenate)
    return stored | {f"{name}.{suffix}": stack for name, suffix, stack in fused}


def inkling(tensors):
    """Stacks of [experts, outputs, inputs], whose gate and up rows alternate. One global scale serves both."""
    stored, fused = _fuse_gate_up(without_shapes(tensors), _interleave)
    suffixes = {"weight": "", "weight_scale": ".scale", "weight_scale_2": ".scale2", "input_scale": ".input_amax"}
    for name, suffix, stack in fused:
        name = name.replace("gate_up_proj", "w13_weight").replace("down_proj", "w2_weight")
        stored[name + suffixes.get(suffix, f".{suffix}")] = stack
    return stored


def without_shapes(tensors):
    """For the models whose loader refuses compressed-tensors' `weight_shape`."""
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(".weight_shape")}
