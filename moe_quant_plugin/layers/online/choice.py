"""Who serves a plain layer that `--quantization-config` selects: our kernels, or vLLM's own online method."""

import abc
from collections.abc import Sequence
from typing import Any

import torch
from vllm.config import get_current_vllm_config

from moe_quant_plugin.layers import compat
from moe_quant_plugin.layers.choice import ExpertsChoice, LayerChoice, LinearChoice
from moe_quant_plugin.layers.features import conflicts
from moe_quant_plugin.layers.features.conflicts import Conflict
from moe_quant_plugin.layers.online.forms import Form
from moe_quant_plugin.layers.online.linear import OnLoadLinearMethod
from moe_quant_plugin.layers.online.moe import OnLoadMoEMethod
from moe_quant_plugin.layers.online.request import OPTION
from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.loading.scheme import Scheme


class _OnLoad(LayerChoice):
    """`config` is vLLM's online config, so the probe and the fallback get vLLM's online method."""

    is_on_load = True

    @abc.abstractmethod
    def _method(self, form: Form) -> Any:
        pass

    def schemes(self) -> Sequence[Scheme] | None:
        self.modules, self.suffixes = [], None
        if not self.order.quantizes:
            return None
        if self.order.form is None:
            assert self.order.refusal is not None
            raise self.order.refusal
        return [self.order.form.scheme] * (2 if self.kind == "MoE" else 1)

    def _refusal_by_order(self) -> Unsupported | None:
        return self.order.refusal or conflicts.of_quantizing_on_load(get_current_vllm_config())

    def _why_not_vllm(self, schemes: Sequence[Scheme]) -> str | None:
        return None

    def _is_exact_in_vllm(self, schemes: Sequence[Scheme]) -> bool:
        return self.probe.has_kernel()  # it would make the same codes

    def _has_own_method(self) -> bool:
        return self.kind == "MoE" and compat.runs_experts_itself(self.layer)

    def ours(self, schemes: Sequence[Scheme]) -> Any:
        assert self.order.form is not None
        self.config.quantized_layers[self.name] = self.order.log_entry
        return self._chose(self._method(self.order.form), schemes)


class OnLoadLinearChoice(_OnLoad, LinearChoice):
    def conflict(self, engine: Any) -> Unsupported | None:
        if getattr(self.layer, "params_dtype", None) == torch.float32:
            return Conflict(f"quantizing a layer that computes in float32 ({OPTION} selects it)")
        return super().conflict(engine)

    def _method(self, form: Form) -> Any:
        return OnLoadLinearMethod(self.name, form, self.context)


class OnLoadExpertsChoice(_OnLoad, ExpertsChoice):
    def _method(self, form: Form) -> Any:
        self.require_an_expert()
        return OnLoadMoEMethod(self.layer.moe_config, self.name, form, self.context, gpt_oss=self.is_gpt_oss)
