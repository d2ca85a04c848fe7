"""Compare a loaded model with its twin, from the outside: by calling its layers, and never by reading the plugin."""

from dataclasses import dataclass, field

import torch
from torch.nn import functional
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from zoo.checkpoints import was_quantized

# A weight is rounded to BF16 once on each side, and vLLM may round its scale too: at most 2^-8 each.
WEIGHT_TOLERANCE = 3 * 2**-8
# An expert's output, as a share of its token's root mean square. Those roundings add up to about 0.02 at worst.
EXPERT_TOLERANCE = 0.04


@dataclass
class Comparison:
    """The names of the layers that run on the plugin, and a line for everything that is wrong."""

    linear_layers: list[str] = field(default_factory=list)
    expert_layers: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def compare(model, twin):
    result = Comparison()
    for name, plain in twin.named_modules():
        if "quant_method" in name:  # vLLM's method for plain experts is itself a module.
            continue
        module = model.get_submodule(name)
        if isinstance(plain, RoutedExperts):
            weights, served, check = [plain.w13_weight, plain.w2_weight], result.expert_layers, _check_experts
        elif isinstance(plain, LinearBase) and plain.weight.dim() == 2:  # Mamba keeps a convolution in one.
            weights, served, check = [plain.weight], result.linear_layers, _check_linear
        else:
            result.faults += [f"{name}.{fault}" for fault in _check_tensors(module, plain)]
            continue
        if not all(weight.isfinite().all() and weight.any() for weight in weights):
            result.faults.append(f"{name}: vLLM did not load the twin's weights, so the zoo's checkpoint is wrong")
            continue
        if _runs_on_plugin(module.quant_method):
            served.append(name)
        elif module.quant_config is not None and all(map(was_quantized, weights)):
            result.faults.append(f"{name}: quantized, but runs on {type(module.quant_method).__name__}")
        result.faults += [f"{name}: {fault}" for fault in check(module, plain)]
    return result


def _runs_on_plugin(method):
    """Some models wrap a layer's method in one of their own, which keeps it as an attribute."""
    wrapped = [value for value in vars(method).values() if hasattr(value, "create_weights")]
    return type(method).__module__.startswith("moe_quant_plugin") or any(map(_runs_on_plugin, wrapped))


def _differences(got, wanted, allowed):
    if got.shape != wanted.shape:
        yield f"has the shape {tuple(got.shape)}, and the twin {tuple(wanted.shape)}"
    elif (wrong := ~((got.float() - wanted).abs() <= allowed)).any():  # NaN is wrong too.
        first = tuple(wrong.nonzero()[0].tolist())
        yield f"{wrong.sum()} of {wrong.numel()} values differ; at {first}, {got[first]:.4g} for {wanted[first]:.4g}"


def _check_linear(layer, twin):
    """The product with an identity matrix is the weight itself."""
    weight = twin.weight.float()
    got = layer.quant_method.apply(layer, torch.eye(weight.shape[1], dtype=twin.weight.dtype))
    yield from _differences(got.T, weight, allowed=WEIGHT_TOLERANCE * weight.abs())
    if twin.bias is not None:
        yield from (f"its bias {fault}" for fault in _differences(layer.bias, twin.bias.float(), allowed=0))


def _check_experts(layer, twin):
    """Each token reads one column of an expert's gate and up matrices, or two, so that a single weight shows.

    With one column alone, a gate weight would hide behind an up weight near zero.
    """
    count, _, hidden = twin.w13_weight.shape
    one_hot = round(hidden**0.5) * torch.eye(hidden)  # Gives sums of about 1, where activations are not linear.
    tokens = torch.cat([one_hot, one_hot + one_hot.roll(1, dims=1)])
    ids = torch.arange(count, dtype=torch.int32).repeat_interleave(len(tokens))[:, None]
    got = layer.quant_method.apply(layer, tokens.repeat(count, 1).bfloat16(), torch.ones(ids.shape), ids, None, None)

    def bias(name):
        return 0 if getattr(twin, name, None) is None else getattr(twin, name).float()[:, None]

    sums = tokens @ twin.w13_weight.float().mT + bias("w13_bias")
    wanted = _activate(sums, twin.moe_config) @ twin.w2_weight.float().mT + bias("w2_bias")
    size = wanted.square().mean(-1, keepdim=True).sqrt()
    yield from _differences(got.unflatten(0, (count, -1)), wanted, allowed=EXPERT_TOLERANCE * size)


def _activate(sums, moe):
    """vLLM's MoE activations, which it has only as CUDA kernels."""
    name, limit = moe.activation.value, moe.swiglu_limit
    if name == "relu2_no_mul":
        return sums.relu().square()
    gate, up = (sums[..., 0::2], sums[..., 1::2]) if name == "swigluoai" else sums.chunk(2, -1)
    match name:
        case "gelu" | "gelu_tanh":
            return functional.gelu(gate, approximate="tanh" if name == "gelu_tanh" else "none") * up
        case "swiglustep":
            return functional.silu(gate).clamp(max=limit or 7) * up.clamp(-(limit or 7), limit or 7)
        case "situ":
            beta, linear_beta = moe.activation_situ_beta, moe.activation_situ_linear_beta
            up = linear_beta * (up / linear_beta).tanh() if linear_beta else up
            return beta * (gate / beta).tanh() * gate.sigmoid() * up
        case "swigluoai":
            limit, alpha, beta = 7, 1.702, 1
        case "silu" | "swigluoai_uninterleave":
            limit, alpha, beta = limit or torch.inf, moe.swiglu_alpha or 1, moe.swiglu_beta or 0
        case _:
            raise NotImplementedError(f"the zoo has no reference for the activation {name}")
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta)


def _check_tensors(module, twin):
    """Any other module's parameters, and what MLA has derived from `kv_b_proj`."""
    derived = {name: value for name in ("W_UK_T", "W_UV") if (value := getattr(twin, name, None)) is not None}
    for name, tensor in (dict(twin.named_parameters(recurse=False)) | derived).items():
        if not tensor.is_meta and tensor.isfinite().all():  # A checkpoint need not fill every parameter.
            wanted = tensor.float()
            faults = _differences(getattr(module, name), wanted, allowed=WEIGHT_TOLERANCE * wanted.abs())
            yield from (f"{name}: {fault}" for fault in faults)
