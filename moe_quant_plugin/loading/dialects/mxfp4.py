"""`quant_method: "mxfp4"`: MXFP4 experts beside plain linear layers, as in gpt-oss."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moe_quant_plugin.loading.dialects import options
from moe_quant_plugin.loading.dialects.dialect import Dialect
from moe_quant_plugin.loading.dialects.patterns import NameList
from moe_quant_plugin.loading.scheme import MXFP4, Scheme


class Mxfp4(Dialect):
    name = "MXFP4"
    methods = ("mxfp4", "gpt_oss_mxfp4")

    def __init__(self, config: Mapping[str, Any], model: Mapping[str, Any]) -> None:
        self.skipped = NameList(options.names(config, "modules_to_not_convert"))

    def scheme(self, module: str, expert: bool) -> Scheme | None:
        return MXFP4 if expert else None

    def candidates(self, module: str, expert: bool) -> list[Scheme]:
        return [MXFP4, replace(MXFP4, codes="weight_packed")]  # vLLM relabels Kimi-K3's compressed-tensors
