"""Which method each of a model's layers gets."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from moe_quant_plugin.layers import features
from moe_quant_plugin.layers.ledger import Ledger
from moe_quant_plugin.layers.linear import MoeQuantLinearMethod
from moe_quant_plugin.layers.moe import MoeQuantMoEMethod
from moe_quant_plugin.layers.policy import EXPANDED, IN_ATTENTION, is_read_by_attention
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.dialects import mimo
from moe_quant_plugin.loading.lookup import Lookup
from moe_quant_plugin.loading.rewrite import Rewriter, Weights, within_range
from moe_quant_plugin.plain_text import plain_error


class Chooser:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.lookup = Lookup(checkpoint)
        self._checkpoint, self._rewriter = checkpoint, Rewriter(checkpoint)
        self._served: set[str] = set()
        self._has_kv_scales = checkpoint.has_kv_scales

    def __getstate__(self) -> dict[str, Any]:
        """vLLM copies its config, and sends it to workers. Each copy keeps a ledger of its own load."""
        return {key: value for key, value in vars(self).items() if key != "_ledger"}

    @cached_property
    def _ledger(self) -> Ledger:
        """Building the first layer is our first sight of the engine's settings and card, before any weight is read."""
        config = get_current_vllm_config()
        features.check_engine(config)
        return Ledger(config, self._checkpoint)

    def choose(self, config: Any, layer: Any, name: str) -> Any:
        """None leaves the layer to vLLM, unquantized."""
        ledger = self._ledger
        if isinstance(layer, LinearBase):
            return self._linear(config, layer, name) or UnquantizedLinearMethod()
        if isinstance(layer, ParallelLMHead):
            return None if self._checkpoint.model.get("tie_word_embeddings") else self._linear(config, layer, name)
        if isinstance(layer, RoutedExperts):
            return self._experts(layer, name)
        if isinstance(layer, Attention | MLAAttention) and (self._has_kv_scales or not ledger.is_dummy):
            return self._kv_cache(config)  # after dummy weights, a reload may bring the scales
        return None

    def _linear(self, config: Any, layer: Any, name: str) -> Any:
        scheme = self.lookup.linear(name, config.packed_modules_mapping, head=isinstance(layer, ParallelLMHead))
        if scheme is None:
            return None
        modules = self.lookup.modules(name, config.packed_modules_mapping)
        reads_weight = is_read_by_attention(name)
        if reads_weight and self._ledger.policy.settings.activations != "16bit" and hasattr(config, "native_method"):
            self._ledger.summary.note(name, IN_ATTENTION)
            return config.native_method(layer, name)
        dtype = getattr(layer, "params_dtype", self._ledger.policy.dtype)
        if reads_weight or dtype == torch.float32:
            if not modules and not self._ledger.is_dummy:
                raise plain_error(f"{name} must be dequantized, which needs safetensors; convert the checkpoint")
            for module in modules:
                self._rewriter.expand(module, dtype)
            self._ledger.summary.note(name, EXPANDED)
            return None
        self._served.update(modules)
        if modules and (slabs := mimo.count_slabs(self._checkpoint.model, modules[0], scheme)):
            widths = [layer.total_num_heads * layer.head_size]
            widths += [layer.total_num_kv_heads * size for size in (layer.head_size, layer.v_head_size)]
            self._rewriter.add(modules[0], partial(mimo.split_qkv, modules[0], scheme, slabs, widths))
            scheme = replace(scheme, block_rows=1)
        stored = self._checkpoint.modules[modules[0]] if modules and not self._ledger.is_dummy else {}
        return MoeQuantLinearMethod(name, scheme, self._ledger, stored)

    def _experts(self, layer: Any, name: str) -> MoeQuantMoEMethod | None:
        first = [part for part in (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name) if part]
        schemes = self.lookup.experts(name, first, layer.ckpt_down_proj_name)
        if schemes is None:
            return None
        features.check_experts(layer.moe_config)
        gpt_oss = self._checkpoint.model.get("model_type") == "gpt_oss"
        return MoeQuantMoEMethod(layer.moe_config, name, schemes, self._ledger, gpt_oss=gpt_oss)

    def _kv_cache(self, config: Any) -> BaseKVCacheMethod | None:
        if config.kv_cache_scheme is not None:
            from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

            return compressed_tensors.CompressedTensorsKVCacheMethod(config)
        return BaseKVCacheMethod(config) if self._has_kv_scales or not self._checkpoint.modules else None

    def rewrite(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """The checkpoint's tensors as the layers, all built by now, can take them."""
        for module in self._rewriter.expand_unserved(self._served, self._ledger.policy.dtype):
            self._ledger.summary.note(module, EXPANDED)
        return within_range(self._rewriter(weights), self._ledger.policy.dtype)
