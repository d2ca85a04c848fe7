"""auto-round's own format: GPTQ or AWQ tensors, with overrides for single modules."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.loading.dialects import options
from moe_quant_plugin.loading.dialects.awq import AwqScheme, awq_scheme
from moe_quant_plugin.loading.dialects.dialect import Dialect
from moe_quant_plugin.loading.dialects.gptq import GptqScheme, variants
from moe_quant_plugin.loading.dialects.options import option
from moe_quant_plugin.loading.dialects.patterns import Expressions, NameList
from moe_quant_plugin.loading.scheme import Scheme

_V1, _AWQ = "auto_round:auto_gptq", "auto_round:auto_awq"
_PACKINGS = (_V1, _AWQ, "auto_round", "auto_round:gptqmodel")


class AutoRound(Dialect):
    name = "auto-round"
    methods = ("auto-round", "auto_round", "inc")
    side_file = "quantization_config.json"

    def __init__(self, config: Mapping[str, Any], model: Mapping[str, Any]) -> None:
        self._packing = option(config, "packing_format", str, _V1)
        if self._packing not in _PACKINGS:
            options.refuse(f"auto-round's packing_format {self._packing!r}")
        if config.get("rotation_config") or config.get("hadamard_config"):
            options.refuse("auto-round with a rotation transform")
        self._default = self._parse(config)
        blocks = options.names(config, "block_name_to_quantize", "to_quant_block_names")
        self._blocks = NameList(name.strip() for entry in blocks for name in entry.split(","))
        extra, settings = option(config, "extra_config", dict, {}), dict(config)
        self._overrides = {key: self._parse(ChainMap(option(extra, key, dict), settings)) for key in extra}
        self._patterns = [key for key in extra if any(mark in key for mark in "*+?^$([|\\")]
        self._expressions = Expressions()
        for pattern in self._patterns:
            self._expressions.add(f".*?(?:{pattern})")

    def _parse(self, config: Mapping[str, Any]) -> GptqScheme | None:
        bits = option(config, "bits", int)
        if bits >= 16:
            return None
        if not option(config, "data_type", str, "int").startswith("int"):
            options.refuse(f"auto-round's data_type {config['data_type']!r} in this packing_format")
        if option(config, "act_bits", int, 16) < 16 and "int" in option(config, "act_data_type", str, "int"):
            options.refuse("checkpoints that declare integer activations")
        if self._packing == _AWQ:
            return awq_scheme(bits, options.group_size(config))
        return GptqScheme(
            weight_type=options.integer_type(bits),
            group_size=options.group_size(config),
            symmetric=option(config, "sym", bool, False),
            zeros_less_one=self._packing == _V1,
            scale_dtype=torch.float16,
        )

    def _override_key(self, module: str) -> str | None:
        if module in self._overrides:
            return module
        return next((key for key in self._patterns if self._expressions.matches(f".*?(?:{key})", module)), None)

    def scheme(self, module: str, expert: bool) -> GptqScheme | None:
        if (key := self._override_key(module)) is not None:
            return self._overrides[key]
        return self._default if not self._blocks or module in self._blocks else None

    def candidates(self, module: str, expert: bool) -> Iterator[Scheme]:
        if declared := self.scheme(module, expert) or self._default:
            for scheme in variants(
                declared, [] if isinstance(declared, AwqScheme) else [WeightType.INT4, WeightType.INT8]
            ):
                yield scheme
                yield replace(scheme, group_index="g_idx")

    def quantizes_head(self, module: str) -> bool:
        return self._override_key(module) is not None
