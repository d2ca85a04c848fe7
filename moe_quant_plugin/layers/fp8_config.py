"""The config of FP8 checkpoints, which some models recognize by its class and read block sizes from."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.fp8 import Fp8Config

from moe_quant_plugin.layers.config import MoeQuantConfig
from moe_quant_plugin.loading.dialects import mimo, options


class MoeQuantFp8Config(MoeQuantConfig, Fp8Config):  # type: ignore[misc]
    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        super().maybe_update_config(model_name, hf_config, revision)
        config, model = self._config, self.chooser.lookup.checkpoint.model
        self.activation_scheme = config.get("activation_scheme", "dynamic")
        self.ignored_layers = options.names(config, "ignored_layers") or options.names(config, "modules_to_not_convert")
        self.store_dtype = config.get("store_dtype")
        # Given a block size, MiMo pads its attention rows to suit vLLM's kernels.
        self.weight_block_size = None if mimo.is_mimo(model) else config.get("weight_block_size")
        if model.get("model_type") == "deepseek_v4":
            self.is_scale_e8m0 = model.get("expert_dtype", "fp4") == "fp4"

    def native_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return Fp8Config.get_quant_method(self, layer, prefix)
