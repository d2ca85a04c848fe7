"""The method of each kind of layer that asks our config for one."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from moe_quant_plugin.layers import compat
from moe_quant_plugin.layers.choice import ExpertsChoice, LayerChoice, LinearChoice
from moe_quant_plugin.layers.context import Choice, LoadContext, building
from moe_quant_plugin.layers.online.choice import OnLoadExpertsChoice, OnLoadLinearChoice
from moe_quant_plugin.layers.online.order import Order
from moe_quant_plugin.layers.online.request import Request
from moe_quant_plugin.layers.source import Source
from moe_quant_plugin.loading.checkpoint import Checkpoint
from moe_quant_plugin.loading.lookup import Lookup


class Chooser:
    """One for each checkpoint, shared by every copy of its config."""

    def __init__(self, checkpoint: Checkpoint, source: Source, vllm_refusal: str | None) -> None:
        """`vllm_refusal` says why vLLM's kernels refuse the whole config."""
        self.lookup = Lookup(checkpoint)
        self.checkpoint, self.vllm_refusal = checkpoint, vllm_refusal
        self._source, self._has_kv_scales = source, checkpoint.has_kv_scales
        self._loose_contexts: dict[Source, LoadContext] = {}

    def __deepcopy__(self, memo: Any) -> "Chooser":
        return self  # vLLM's GPTQ config copies itself for every layer

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loose_contexts": {}}

    def _context(self) -> LoadContext:
        """That of the model being built. Layers that no model loader builds share one."""
        contexts, engine = building.get(), get_current_vllm_config()
        contexts = self._loose_contexts if contexts is None else contexts
        if self._source not in contexts:
            contexts[self._source] = LoadContext(engine, self.lookup, self._source)
        return contexts[self._source]

    def choose(self, config: Any, layer: Any, name: str) -> Any:
        """None leaves the layer to vLLM, unquantized."""
        context = self._context()
        context.fused = config.packed_modules_mapping
        if isinstance(config, OnlineQuantizationConfig):
            return self._on_load(context, config, layer, name)
        if isinstance(layer, RoutedExperts):
            return self._method(ExpertsChoice, config, layer, name)
        if isinstance(layer, LinearBase):
            return self._method(LinearChoice, config, layer, name) or UnquantizedLinearMethod()
        if isinstance(layer, ParallelLMHead):
            is_tied = self.checkpoint.model.get("tie_word_embeddings")
            return None if is_tied else self._method(LinearChoice, config, layer, name)
        if isinstance(layer, VocabParallelEmbedding):
            return self._embedding(context, config, layer, name)
        if isinstance(layer, Attention | MLAAttention):
            return self._kv_cache(context, config, layer, name)
        return config.vllm_method(layer, name)

    def _method(self, kind: type[LayerChoice], config: Any, layer: Any, name: str) -> Any:
        context, order = self._context(), Order()
        if request := Request.within(config):
            head = "tied head" if self.checkpoint.model.get("tie_word_embeddings") else "head"
            order = request.order(head if isinstance(layer, ParallelLMHead) else kind.kind, name)
            context.expects_selection = request.names_weights
            context.has_selection |= order.quantizes
        return kind(self.lookup, context, config, layer, name, self.vllm_refusal, order).method()

    def _on_load(self, context: LoadContext, config: Any, layer: Any, name: str) -> Any:
        """For a plain checkpoint this is the model's config.

        Otherwise vLLM asks it only about the layers that it selects, after it has asked the checkpoint's config.
        """
        if context.has_left_codes_to_vllm(layer):  # vLLM quantizes those again
            return config.vllm_method(layer, name)
        if isinstance(layer, RoutedExperts):
            return self._method(OnLoadExpertsChoice, config, layer, name)
        if isinstance(layer, LinearBase):
            return self._method(OnLoadLinearChoice, config, layer, name) or UnquantizedLinearMethod()
        if isinstance(layer, ParallelLMHead):
            return self._method(OnLoadLinearChoice, config, layer, name)
        return config.vllm_method(layer, name)

    def _embedding(self, context: LoadContext, config: Any, layer: Any, name: str) -> Any:
        """We have no such kernel. Where vLLM's does not serve, a quantized embedding is dequantized as it loads."""
        modules = self.lookup.modules(name, {})
        is_plain = modules and not set(modules) & set(self.lookup.quantized_dense())
        can_keep = context.policy.arch and context.policy.settings.fallback == "auto" and not self.vllm_refusal
        if is_plain or (modules and (self.checkpoint.model.get("tie_word_embeddings") or not can_keep)):
            return None
        method = config.vllm_method(layer, name)
        if compat.is_unquantized(method):
            return None
        context.chose(layer, Choice(name, "embedding", modules, reason="moe_quant has no embedding kernel"))
        return method

    def _kv_cache(self, context: LoadContext, config: Any, layer: Any, name: str) -> Any:
        method = config.vllm_method(layer, name)
        if self._has_kv_scales or getattr(config, "kv_cache_scheme", None):
            return method or BaseKVCacheMethod(config)
        # With a method, vLLM would refuse an E5M2 cache, and would keep dummy scales through a reload.
        if context.is_dummy or layer.kv_cache_dtype == "fp8_e5m2":
            return None
        return method or (None if self.checkpoint.modules else BaseKVCacheMethod(config))
