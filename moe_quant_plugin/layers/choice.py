"""Who serves one linear or MoE layer: our kernels on vLLM's loader, our kernels on our own loader, or vLLM's."""

import abc
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from moe_quant_plugin.formats.limits import check_matrix, check_routing
from moe_quant_plugin.layers import compat
from moe_quant_plugin.layers.activations import activation_of
from moe_quant_plugin.layers.context import Choice, LoadContext
from moe_quant_plugin.layers.features import conflicts
from moe_quant_plugin.layers.linear import MoeQuantLinearMethod
from moe_quant_plugin.layers.moe import MoeQuantMoEMethod
from moe_quant_plugin.layers.online.order import Order
from moe_quant_plugin.layers.policy import EXPANDED, IN_ATTENTION, MERGED, OWN_METHOD, is_read_by_attention
from moe_quant_plugin.layers.probe import Probe, linear_sizes
from moe_quant_plugin.loading.dialects import mimo
from moe_quant_plugin.loading.errors import DAMAGED, Unsupported
from moe_quant_plugin.loading.lookup import Lookup, parts_of
from moe_quant_plugin.loading.rewrite import OFTEN_PLAIN_IN_VLLM
from moe_quant_plugin.loading.scheme import Scheme
from moe_quant_plugin.loading.slices import is_refined_exactly
from moe_quant_plugin.plain_text import naming, plain_error
from moe_quant_plugin.settings import NAME


class LayerChoice(abc.ABC):
    """The steps that linear layers and experts share.

    Attributes:
        modules: The layer's modules on disk, in groups that are computed as one matrix. Empty if they were not found.
        suffixes: Those that the layer's tensors will arrive with, if its modules were found.
    """

    kind: str
    modules: list[list[str]]
    suffixes: set[str] | None
    is_on_load = False

    def __init__(
        self,
        lookup: Lookup,
        context: LoadContext,
        config: Any,
        layer: Any,
        name: str,
        vllm_refusal: str | None,
        order: Order,
    ) -> None:
        """`vllm_refusal` says why vLLM's kernels refuse the whole config, if they do."""
        self.lookup, self.context, self.config, self.layer, self.name = lookup, context, config, layer, name
        self.checkpoint, self.vllm_refusal = lookup.checkpoint, vllm_refusal
        self.order, self.policy = order, order.applied_to(context.policy)
        self.is_gpt_oss = self.checkpoint.model.get("model_type") == "gpt_oss"
        self.probe = Probe(config.vllm_method, layer, name, gpt_oss=self.is_gpt_oss)

    @abc.abstractmethod
    def schemes(self) -> Sequence[Scheme] | None:
        """One for each of the layer's matrices, or None if it is not quantized. Raises Unsupported."""

    @abc.abstractmethod
    def conflict(self, engine: Any) -> Unsupported | None:
        """A feature that needs vLLM's kernel for this layer."""

    @abc.abstractmethod
    def check_limits(self) -> None:
        """Raise a ValueError if our kernels cannot take the layer's sizes or its activation function."""

    @abc.abstractmethod
    def is_whole_on_disk(self) -> bool:
        """False if the headers suggest that a part is absent. vLLM's methods would serve it uninitialised."""

    @abc.abstractmethod
    def ours(self, schemes: Sequence[Scheme]) -> Any:
        """The method of a layer that is not left to vLLM."""

    def method(self) -> Any:
        """None leaves the layer unquantized."""
        engine, schemes = get_current_vllm_config(), None
        try:
            schemes = self.schemes()
        except Unsupported as unsupported:
            refusal: ValueError | None = unsupported
        else:
            if schemes is None:
                return self._chose(None)
            schemes = [self._with_true_order(scheme) for scheme in schemes]
            refusal = conflicts.of_all_layers(engine, engine.model_config) or self.conflict(engine)
            refusal = refusal or self._refusal_by_order()
            try:
                self.check_limits()
            except ValueError as limit:
                refusal = refusal or limit
        schemes = schemes or ()
        with naming(self.name):
            reason = self.policy.why_vllm(schemes, refusal, partial(self._is_exact_in_vllm, schemes))
        is_free = self.policy.settings.fallback == "auto" and not self._why_not_vllm(schemes)
        if reason is None and is_free and self._has_own_method() and self.probe.has_kernel():
            reason = OWN_METHOD
        return self._leave_to_vllm(schemes, reason) if reason else self.ours(schemes)

    def _chose(self, method: Any, schemes: Sequence[Scheme] = (), reason: str | None = None) -> Any:
        modules = list(itertools.chain(*self.modules)) if method and self.kind == "linear" else []
        ours = None if reason else method
        choice = Choice(self.name, self.kind, modules, schemes, ours, reason, self.policy, self.is_on_load)
        self.context.chose(self.layer, choice)
        return method

    def _refusal_by_order(self) -> Unsupported | None:
        return self.order.refusal_of_codes

    def _has_own_method(self) -> bool:
        return self.probe.is_a_models_own

    def _with_true_order(self, scheme: Scheme) -> Scheme:
        """Some GPTQ configs deny an activation order that their tensors have."""
        if scheme.reordered or not self.modules or not self.context.read_ahead.is_reordered(self.modules[0][0], scheme):
            return scheme
        return replace(scheme, reordered=True)

    def _from_config(
        self, declared: Any, part: str, *, expert: bool, is_quantized: bool = False
    ) -> Sequence[Scheme] | None:
        """For a layer that is not found on disk and not in the skip list. `declared()` gives our reading of the config.

        vLLM reads the config with the model's renames applied, so where it has a say its parameters tell the scheme.
        `is_quantized` says that the headers show as much, though not how.
        """
        has_say = self.config.get_name() != NAME
        if has_say and not is_quantized and self.probe.is_plain:
            return None
        schemes = declared()
        if (schemes and self.probe.fits(schemes)) or not (is_quantized or self.lookup.has_renames):
            return schemes
        candidates = [[scheme] * (1 + expert) for scheme in self.checkpoint.dialect.candidates(part, expert)]
        first = next(iter(candidates), None) if has_say or is_quantized else None
        return next(filter(self.probe.fits, candidates), schemes or first)

    def _why_not_vllm(self, schemes: Sequence[Scheme]) -> str | None:
        """Why vLLM's kernels would refuse the layer, or compute with other weights than the stored ones."""
        if self.vllm_refusal:
            return self.vllm_refusal
        if any(scheme.reordered for scheme in schemes):
            return "they ignore its activation order"
        return "vLLM reads the config as leaving this layer unquantized" if self.probe.is_plain else None

    def _shares_scales(self, scheme: Scheme) -> bool:
        """Whether vLLM, which keeps one scalar scale for a fused matrix, loses nothing by that."""
        if not scheme.has_scalar_scale or self.context.is_dummy:
            return True
        return bool(self.modules) and self.context.read_ahead.share_scales(self.modules, scheme, self.checkpoint)

    def _is_exact_in_vllm(self, schemes: Sequence[Scheme]) -> bool:
        if self._why_not_vllm(schemes) or not self._shares_scales(schemes[0]) or not self.is_whole_on_disk():
            return False
        if self.suffixes and not self.suffixes.issuperset(self.probe.input_scales):
            return False
        fits = self.probe.fits(schemes)
        for fit, scheme in zip(fits or (), schemes, strict=False):
            for kind, suffix in fit.suffixes.items():
                if scheme.suffixes[kind] != suffix and self.suffixes and suffix not in self.suffixes:
                    return False
        return bool(fits or self._is_refined(schemes[0])) and self.probe.has_kernel()

    def _is_refined(self, scheme: Scheme) -> bool:
        """Whether vLLM keeps the layer exact though a slice cuts its blocks."""
        return False

    def _leave_to_vllm(self, schemes: Sequence[Scheme], reason: str) -> Any:
        try:
            if obstacle := self._why_not_vllm(schemes):
                raise ValueError(obstacle)
            method = self.config.vllm_method(self.layer, self.name)
        except Exception as error:
            raise plain_error(f"{self.name}: {reason}, and vLLM's own kernels cannot serve it: {error}") from error
        if schemes and self.modules and not self._shares_scales(schemes[0]):
            self.context.summary.note(self.name, MERGED)
        return self._chose(method, schemes, reason)


class LinearChoice(LayerChoice):
    kind = "linear"

    def schemes(self) -> Sequence[Scheme] | None:
        name, fused, is_head = self.name, self.context.fused, isinstance(self.layer, ParallelLMHead)
        found, parts = self.lookup.modules(name, fused), parts_of(name, fused)
        self.modules, self.suffixes = [found] if found else [], self.lookup.arriving_suffixes(found)

        def declared() -> list[Scheme] | None:
            return [scheme] if (scheme := self.lookup.linear(name, fused, head=is_head)) else None

        if found or self.lookup.is_skipped(name, parts, head=is_head):
            return declared()
        if self.checkpoint.modules and self._is_plain_though_not_found():
            return None
        return self._from_config(declared, parts[0], expert=False)

    def _is_plain_though_not_found(self) -> bool:
        if isinstance(self.layer, ParallelLMHead):  # a draft's, which takes the main model's `lm_head` or its weights
            outside_blocks = (name for name in self.lookup.quantized_dense() if not re.search(r"\.\d", name))
            return all(name.rpartition(".")[2] in OFTEN_PLAIN_IN_VLLM for name in outside_blocks)
        return self.layer.params_dtype == torch.float32 or self.lookup.is_plain_by_its_leaf(self.name)

    def is_whole_on_disk(self) -> bool:
        if not self.modules:
            return not self.lookup.is_in_another_block(
                self.name, lambda name: self.lookup.modules(name, self.context.fused)
            )
        leaf, found = self.name.rpartition(".")[2], self.modules[0]
        is_fused_on_disk = bool(self.lookup.modules(self.name, {leaf: [leaf]}))
        return is_fused_on_disk or len(found) == len(linear_sizes(self.layer)["output_partition_sizes"])

    def conflict(self, engine: Any) -> Unsupported | None:
        is_flint = self.checkpoint.model.get("model_type") == "flint" and self.config.get_name() == "modelopt_fp4"
        if is_flint and self.policy.has_tcgen05 and ".shared_expert." in self.name:
            return Unsupported("Flint's decode kernels, which read the shared expert's weights themselves")
        return conflicts.of_linear_layers(engine)

    def check_limits(self) -> None:
        sizes = linear_sizes(self.layer)
        check_matrix(1, sum(sizes["output_partition_sizes"]), sizes["input_size_per_partition"])

    def _shares_scales(self, scheme: Scheme) -> bool:
        return len(linear_sizes(self.layer)["output_partition_sizes"]) == 1 or super()._shares_scales(scheme)

    def _slabs(self, scheme: Scheme) -> int:
        return mimo.count_slabs(self.checkpoint.model, self.modules[0][0], scheme) if self.modules else 0

    def _is_exact_in_vllm(self, schemes: Sequence[Scheme]) -> bool:
        return not self._slabs(schemes[0]) and super()._is_exact_in_vllm(schemes)

    def ours(self, schemes: Sequence[Scheme]) -> Any:
        (scheme,), layer, name, context = schemes, self.layer, self.name, self.context
        modules, dtype = self.modules[0] if self.modules else [], getattr(layer, "params_dtype", self.policy.dtype)
        reads_weight = is_read_by_attention(name)
        is_fp8_config = isinstance(self.config, Fp8Config)
        needs_fp8 = self.policy.has_tcgen05 and scheme.group_size == 32  # DeepSeek-V4.1's attention there has no other
        if reads_weight and is_fp8_config and (self.policy.may_quantize_activations or needs_fp8):
            return self._chose(self.config.vllm_method(layer, name), schemes, IN_ATTENTION)
        if reads_weight or dtype == torch.float32:
            if not modules and not context.is_dummy:
                raise plain_error(f"{name} must be dequantized, which needs safetensors; convert the checkpoint")
            for module in modules:
                context.rewriter.expand(module, dtype)
            context.summary.note(name, EXPANDED)
            return None
        if slabs := self._slabs(scheme):
            widths = [layer.total_num_heads * layer.head_size]
            widths += [layer.total_num_kv_heads * size for size in (layer.head_size, layer.v_head_size)]
            context.rewriter.add(modules[0], partial(mimo.split_qkv, modules[0], scheme, slabs, widths))
            scheme = replace(scheme, block_rows=1)
        stored = self.checkpoint.modules[modules[0]] if modules and not context.is_dummy else {}
        method = MoeQuantLinearMethod(name, scheme, context, self.probe.take_over([scheme]), stored, self.suffixes)
        return self._chose(method, [scheme])


class ExpertsChoice(LayerChoice):
    kind = "MoE"

    def schemes(self) -> Sequence[Scheme] | None:
        layer, name, lookup = self.layer, self.name, self.lookup
        first = [part for part in (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name) if part]
        second = layer.ckpt_down_proj_name
        self.modules = lookup.first_projections(name, first, second)
        self.suffixes = lookup.arriving_suffixes(lookup.expert_modules(name) if self.modules else [])
        declared = partial(lookup.experts, name, first, second)
        is_plain = lookup.has_plain_experts(name)
        if self.modules or is_plain or lookup.is_skipped(name, [f"{name}.0.{part}" for part in (*first, second)]):
            return declared()
        return self._from_config(declared, f"{name}.0.{second}", expert=True, is_quantized=is_plain is False)

    def _absent_expert(self) -> str | None:
        """The first module that a layer stored expert by expert lacks."""
        on_disk, count = self.lookup.experts_on_disk(self.name), self.layer.moe_config.num_logical_experts
        for projection, names in self.checkpoint.experts.get(on_disk or "", {}).items():
            wanted = (f"{on_disk}.{expert}.{projection}" for expert in range(count))
            if names != [f"{on_disk}.{projection}"] and type(self.layer) is RoutedExperts:
                for name in wanted:
                    if name not in self.checkpoint.modules:
                        return name
        return None

    def is_whole_on_disk(self) -> bool:
        if self.lookup.experts_on_disk(self.name):
            return self._absent_expert() is None
        return not self.lookup.is_in_another_block(self.name, self.lookup.experts_on_disk)

    def _leave_to_vllm(self, schemes: Sequence[Scheme], reason: str) -> Any:
        if not self.context.is_dummy and (absent := self._absent_expert()):
            raise plain_error(f"{absent} is missing; {DAMAGED}")
        method = super()._leave_to_vllm(schemes, reason)
        if schemes and schemes[0].weight_type.is_integer and not self.is_on_load:
            compat.mend_marlin_scales(method)
        return method

    def conflict(self, engine: Any) -> Unsupported | None:
        return conflicts.of_experts(engine, self.layer.moe_config)

    def check_limits(self) -> None:
        moe = self.layer.moe_config
        check_routing(max(moe.num_local_experts, 1), moe.experts_per_token)
        activation_of(moe)

    def _shares_scales(self, scheme: Scheme) -> bool:
        return not self.layer.moe_config.is_act_and_mul or super()._shares_scales(scheme)

    def _is_refined(self, scheme: Scheme) -> bool:
        moe = self.layer.moe_config
        return is_refined_exactly(scheme, moe.hidden_dim, moe.intermediate_size_per_partition)

    def require_an_expert(self) -> None:
        if not self.layer.moe_config.num_local_experts:
            raise ValueError(f"{self.name}: this rank has no expert; use no more ranks than there are experts")

    def ours(self, schemes: Sequence[Scheme]) -> Any:
        self.require_an_expert()
        if (loaded := [scheme.as_loaded() for scheme in schemes]) != list(schemes):
            schemes, self.suffixes = loaded, {suffix for scheme in loaded for suffix in scheme.suffixes.values()}
        moe, takeover = self.layer.moe_config, self.probe.take_over(schemes)
        return self._chose(
            MoeQuantMoEMethod(moe, self.name, schemes, self.context, takeover, self.suffixes, gpt_oss=self.is_gpt_oss),
            schemes,
        )
