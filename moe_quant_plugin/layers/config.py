"""The quantization config that vLLM builds for `--quantization moe_quant`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from moe_quant_plugin.settings import NAME

if TYPE_CHECKING:
    from moe_quant_plugin.layers.chooser import Chooser


class MoeQuantConfig(QuantizationConfig):
    """Every vLLM process imports this class, so it imports the rest of the plugin only once it is used."""

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        super().__init__()
        self._config = dict(config or {})
        self._chooser: Chooser | None = None
        # vLLM's attention layers read these from a compressed-tensors config.
        self.kv_cache_scheme = self._config.get("kv_cache_scheme") if "total_num_heads" in self._config else None
        self.total_num_heads = self._config.get("total_num_heads")
        self.total_num_kv_heads = self._config.get("total_num_kv_heads")

    @classmethod
    def get_name(cls) -> Any:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        from moe_quant_plugin.kernels.cards import ARCHITECTURES

        return min(ARCHITECTURES)

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # side files are read in maybe_update_config

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None) -> Any:
        return NAME if user_quant == NAME else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MoeQuantConfig":
        from moe_quant_plugin.layers.fp8_config import MoeQuantFp8Config
        from moe_quant_plugin.loading.dialects.fp8 import Fp8

        return (MoeQuantFp8Config if config.get("quant_method") in Fp8.methods else MoeQuantConfig)(config)

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        """vLLM calls this right after `from_config`, and only now says which model it is."""
        from vllm.transformers_utils.config import get_safetensors_params_metadata
        from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

        from moe_quant_plugin.layers.chooser import Chooser
        from moe_quant_plugin.loading.checkpoint import Checkpoint
        from moe_quant_plugin.loading.headers import parse_headers, read_headers, read_json

        folder = Path(model_name)
        model = {**(hf_config.to_dict() if hf_config else {}), "quantization_config": self._config}
        if folder.is_dir():
            checkpoint = Checkpoint(model, lambda name: read_json(folder / name), read_headers(folder))
        else:
            headers = parse_headers(get_safetensors_params_metadata(model_name, revision=revision))
            checkpoint = Checkpoint(model, lambda name: get_hf_file_to_dict(name, model_name, revision), headers)
        self._chooser = Chooser(checkpoint)

    @property
    def chooser(self) -> "Chooser":
        if self._chooser is None:
            raise ValueError(f"{NAME} has not seen the checkpoint; call maybe_update_config(model) on its config")
        return self._chooser

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        self.chooser.lookup.rename(hf_to_vllm_mapper.map_name)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return self.chooser.choose(self, layer, prefix)

    @staticmethod
    def get_cache_scale_mapper() -> Any:
        from vllm.model_executor.layers.quantization.fp8 import Fp8Config

        return Fp8Config.get_cache_scale_mapper()  # knows every dialect's names for KV-cache scales

    def get_checkpoint_weight_mapper(self) -> Any:  # type: ignore[override]
        """Unlike vLLM's own, this keeps `g_idx`."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper(weights_transforms=[self.chooser.rewrite])
