"""When a layer runs as one of vLLM's modular kernels, and with which parts."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEKernel

from moe_quant_plugin.layers import compat
from moe_quant_plugin.layers.features.adapters import AdaptedExperts
from moe_quant_plugin.layers.features.modular import BatchedExperts, StandardExperts
from moe_quant_plugin.ops import prepare_moe
from moe_quant_plugin.ops.adapted import prepare_adapted
from moe_quant_plugin.ops.batched import prepare_batched
from moe_quant_plugin.ops.operands import Experts


def _token_exchange(layer: Any) -> Any:
    """vLLM's steps before and after the experts, for the chosen back end."""
    moe = layer.moe_config
    more = {"input_dtype": moe.in_dtype} if moe.use_fi_nvl_one_sided_kernels and moe.in_dtype == torch.float16 else {}
    return all2all_utils.maybe_make_prepare_finalize(
        moe, FUSED_MOE_UNQUANTIZED_CONFIG, compat.expert_routing_tables(layer), allow_new_interface=True, **more
    )


def modular_kernel(layer: Any, experts: Callable[[], Experts]) -> FusedMoEKernel:
    """Also readies the kernels that it will launch."""
    moe, exchange, loaded = layer.moe_config, _token_exchange(layer), experts()
    if exchange.activation_format is FusedMoEActivationFormat.BatchedExperts:
        prepare_batched(loaded)
        batching = {"max_num_tokens": exchange.max_num_tokens_per_rank(), "num_dispatchers": exchange.num_dispatchers()}
        return FusedMoEKernel(exchange, BatchedExperts(moe, experts, **batching))
    prepare_moe(loaded.w13, loaded.w2, loaded.activation)
    if moe.is_lora_enabled:
        prepare_adapted(loaded)
    return FusedMoEKernel(exchange, (AdaptedExperts if moe.is_lora_enabled else StandardExperts)(moe, experts))
