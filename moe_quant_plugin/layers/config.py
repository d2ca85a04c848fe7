"""The quantization config of `--quantization moe_quant`: vLLM's own config for the checkpoint, with our methods.

Models test the config's class and read its fields, so they must see vLLM's own. Every vLLM process imports this
module, so it imports the rest of the plugin only once the flag is used.
"""

import copy
import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from moe_quant_plugin.settings import NAME

if TYPE_CHECKING:
    from moe_quant_plugin.layers.chooser import Chooser


class MoeQuantConfig(QuantizationConfig):
    """The class that the flag's name stands for. It also stands in where vLLM can make no config of its own."""

    @classmethod
    def get_name(cls) -> Any:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 75

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None) -> Any:
        return NAME if user_quant == NAME else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MoeQuantConfig":
        raise ValueError(f"{NAME} needs the whole model's config; get its own by VllmConfig.get_quantization_config")

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return None

    @staticmethod
    def get_cache_scale_mapper() -> Any:
        from vllm.model_executor.layers.quantization.fp8 import Fp8Config

        return Fp8Config.get_cache_scale_mapper()  # knows every dialect's names for KV-cache scales


class WithOurMethods(QuantizationConfig):
    """Goes before the class of vLLM's config, in a subclass that `with_our_methods` makes."""

    chooser: "Chooser"
    # Fields that the model must not see as they are, with the values that vLLM's own methods need.
    hidden_fields: dict[str, Any]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Workers get the config by pickle, which cannot find a class that is made at run time."""
        return _blank_config, (type(self).__bases__[1],), vars(self)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return self.chooser.choose(self, layer, prefix)

    def vllm_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        """The method that vLLM would give the layer without the flag."""
        config = copy.copy(self) if self.hidden_fields else self
        vars(config).update(self.hidden_fields)
        return super(WithOurMethods, config).get_quant_method(layer, prefix)  # type: ignore[safe-super]

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        self.chooser.lookup.rename(hf_to_vllm_mapper.map_name)

    def get_cache_scale_mapper(self) -> Any:  # type: ignore[override]
        return MoeQuantConfig.get_cache_scale_mapper() | super().get_cache_scale_mapper()

    def get_checkpoint_weight_mapper(self) -> Any:  # type: ignore[override]
        """vLLM's drops every `g_idx`. Our layers read or check it, but vLLM's have no parameter for it."""
        mapper = super().get_checkpoint_weight_mapper()
        if self.chooser.has_left_layers:
            return mapper
        kept = {old: new for old, new in mapper.orig_to_new_suffix.items() if old != ".g_idx"}
        return replace(mapper, orig_to_new_suffix=kept)


@functools.cache
def _subclass(native: type) -> type:
    return type(native.__name__, (WithOurMethods, native), {"__module__": __name__})


def _blank_config(native: type) -> WithOurMethods:
    from moe_quant_plugin.layers import compat, context

    compat.hook_model_creation(context.create_model)  # this may be a worker's first sight of the flag
    return object.__new__(_subclass(native))


def with_our_methods(native: QuantizationConfig, chooser: "Chooser") -> WithOurMethods:
    config = _blank_config(type(native))
    vars(config).update(vars(native), chooser=chooser, hidden_fields={})
    return config
