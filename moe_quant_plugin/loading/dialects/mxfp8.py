"""`quant_method: "mxfp8"`: MXFP8 weights, in some releases with NVFP4 experts, as in MiniMax-M3."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moe_quant_plugin.loading.dialects import compressed_tensors, options
from moe_quant_plugin.loading.dialects.dialect import Dialect, supported
from moe_quant_plugin.loading.dialects.options import option
from moe_quant_plugin.loading.dialects.patterns import NameList
from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.loading.scheme import MXFP8, Scheme

_DENSE = MXFP8.with_fp8_activations()


def _expert_scheme(config: Mapping[str, Any]) -> Scheme:
    algorithm, stored = (option(config, key, str, "").lower() for key in ("moe_quant_algo", "moe_quant_format"))
    if not algorithm:
        return _DENSE
    if (algorithm, stored) != ("nvfp4", "nvfp4-pack-quantized"):
        raise Unsupported(f"experts of the moe_quant_algo {algorithm!r} in the moe_quant_format {stored!r}")
    return compressed_tensors.NVFP4


class Mxfp8(Dialect):
    name = "MXFP8"
    methods = ("mxfp8",)

    def __init__(self, config: Mapping[str, Any], model: Mapping[str, Any]) -> None:
        self.skipped = NameList(options.names(config, "ignored_layers", "modules_to_not_convert"))
        self._experts = self._deferred(_expert_scheme, config)

    def scheme(self, module: str, expert: bool) -> Scheme:
        return supported(self._experts) if expert else _DENSE

    def candidates(self, module: str, expert: bool) -> list[Scheme]:
        """MiniMax calls the scales `weight_scale_inv`, and its model renames them."""
        return [replace(_DENSE, scales="weight_scale_inv"), self.scheme(module, expert), _DENSE]
