"""vLLM's MoE activations in the terms of our ops."""

import math
from typing import Any

from moe_quant_plugin.kernels.activation import Activation

_DEFAULTS = {
    "silu": Activation("silu"),
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh"),
    "relu2": Activation("relu2"),
    "swigluoai": Activation("silu", limit=7.0, alpha=1.702, beta=1.0),
    "swigluoai_uninterleave": Activation("silu"),
    "swiglustep": Activation("silu_capped", limit=7.0),
}


def activation_of(moe: Any) -> Activation:
    """The activation of a FusedMoEConfig."""
    name = moe.activation.value
    if name == "situ":
        if moe.activation_situ_beta is None:
            raise ValueError("the activation situ needs activation_situ_beta; add it to the model's config")
        linear = moe.activation_situ_linear_beta or 0.0
        return Activation("situ", float(linear) if linear > 0 else math.inf, float(moe.activation_situ_beta))
    default = _DEFAULTS.get(name.removesuffix("_no_mul"))
    if default is None:
        raise ValueError(f"moe_quant does not support the activation {name}; serve this model without it")
    given = (moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta)
    usual = (default.limit, default.alpha, default.beta)
    return Activation(default.function, *(b if a is None else float(a) for a, b in zip(given, usual, strict=True)))
