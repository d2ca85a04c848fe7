"""From a router's logits to each token's experts and their weights."""

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import ceil_div
from moe_quant_plugin.kernels.params import RouteParams, RouteScoresParams
from moe_quant_plugin.kernels.routers import LOGIT_TYPES, RoutingRule
from moe_quant_plugin.ops.inputs import address
from moe_quant_plugin.runtime.device import Device


def top_k(
    device: Device, logits: Tensor, rule: RoutingRule, *, bias: Tensor | None = None, is_padding: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A router's weights and ids, for contiguous logits of [tokens, experts] and a float32 bias."""
    tokens, kernel = len(logits), rule.kernel
    weights, ids = device.empty((tokens, rule.top_k), torch.float32), device.empty((tokens, rule.top_k), torch.int32)
    if not tokens:
        return weights, ids
    route = RouteParams(
        logits=logits.data_ptr(),
        is_padding=address(is_padding),
        weights=weights.data_ptr(),
        ids=ids.data_ptr(),
        logit_type=LOGIT_TYPES.index(logits.dtype),
        tokens=tokens,
        experts=rule.experts,
        top_k=rule.top_k,
        renormalizes=rule.renormalizes,
    )
    params: RouteParams | RouteScoresParams = route
    if not rule.is_plain_softmax:
        params = RouteScoresParams(
            route=route,
            bias=address(bias),
            scoring=rule.scoring,
            width=rule.width,
            kept_groups=rule.kept_groups if rule.is_grouped else 0,
            scaling_factor=rule.scaling_factor,
        )
    warps = kernel.threads // 32  # each takes a token
    device.launch(kernel, (ceil_div(tokens, warps), 1, 1), kernel.params.pack(params))
    return weights, ids
