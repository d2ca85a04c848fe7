"""auto-round's own format: GPTQ, AWQ, MXFP4 or MXFP8 tensors, with overrides for single modules."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.loading.dialects import options
from moe_quant_plugin.loading.dialects.awq import AwqScheme, awq_scheme
from moe_quant_plugin.loading.dialects.dialect import Dialect, supported
from moe_quant_plugin.loading.dialects.gptq import GptqScheme, variants
from moe_quant_plugin.loading.dialects.options import option
from moe_quant_plugin.loading.dialects.patterns import Expressions, NameList
from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.loading.scheme import MXFP4, MXFP8, Scheme

_V1, _AWQ = "auto_round:auto_gptq", "auto_round:auto_awq"
_COMPRESSED_TENSORS = "auto_round:llm_compressor"
_PACKINGS = (_V1, _AWQ, _COMPRESSED_TENSORS, "auto_round", "auto_round:gptqmodel")
_MX_SCHEMES = {4: replace(MXFP4, codes="weight_packed"), 8: MXFP8}


class AutoRound(Dialect):
    name = "auto-round"
    methods = ("auto-round", "auto_round", "inc")
    side_file = "quantization_config.json"

    def __init__(self, config: Mapping[str, Any], model: Mapping[str, Any]) -> None:
        self._packing = option(config, "packing_format", str, _V1)
        if self._packing not in _PACKINGS:
            raise Unsupported(f"auto-round's packing_format {self._packing!r}")
        if config.get("rotation_config") or config.get("hadamard_config"):
            options.refuse("auto-round with a rotation transform")
        self._default = self._parse(config)
        blocks = options.names(config, "block_name_to_quantize", "to_quant_block_names")
        self._blocks = NameList(name.strip() for entry in blocks for name in entry.split(","))
        extra, settings = option(config, "extra_config", dict, {}), dict(config)
        self._overrides = {
            key: self._deferred(self._parse, ChainMap(option(extra, key, dict), settings)) for key in extra
        }
        self._patterns = [key for key in extra if any(mark in key for mark in "*+?^$([|\\")]
        self._expressions = Expressions()
        for pattern in self._patterns:
            self._expressions.add(f".*?(?:{pattern})")

    def _parse(self, config: Mapping[str, Any]) -> Scheme | None:
        bits = option(config, "bits", int)
        if bits >= 16:
            return None
        data_type = option(config, "data_type", str, "int")
        act_bits, act_type = option(config, "act_bits", int, 16), option(config, "act_data_type", str, "int")
        takes_fp8 = act_bits == 8 and "fp" in act_type
        if self._packing == _COMPRESSED_TENSORS and data_type.startswith("mx_fp") and bits in _MX_SCHEMES:
            if options.group_size(config) != _MX_SCHEMES[bits].group_size:
                raise Unsupported(f"MXFP{bits} with a group_size of {config['group_size']}")
            return _MX_SCHEMES[bits].with_fp8_activations(declared=takes_fp8)
        if self._packing == _COMPRESSED_TENSORS or not data_type.startswith("int"):
            raise Unsupported(
                f"auto-round's {bits}-bit data_type {data_type!r} in the packing_format {self._packing!r}"
            )
        scheme = self._integer_scheme(config, bits)
        if act_bits >= 16 or "int" not in act_type:
            return scheme.with_fp8_activations(declared=takes_fp8)
        if act_bits != 8:
            raise Unsupported(f"INT{act_bits} activations")
        # Our kernels have one INT8 scale for a token, which would be coarser than one for each of its groups.
        return scheme if option(config, "act_group_size", int, -1) > 0 else scheme.with_int8_activations()

    def _integer_scheme(self, config: Mapping[str, Any], bits: int) -> Scheme:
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

    def scheme(self, module: str, expert: bool) -> Scheme | None:
        if (key := self._override_key(module)) is not None:
            return supported(self._overrides[key])
        return self._default if not self._blocks or module in self._blocks else None

    def candidates(self, module: str, expert: bool) -> Iterator[Scheme]:
        declared = self.scheme(module, expert) or self._default
        if isinstance(declared, GptqScheme):
            others = [] if isinstance(declared, AwqScheme) else [WeightType.INT4, WeightType.INT8]
            for scheme in variants(declared, others):
                yield scheme
                yield replace(scheme, group_index="g_idx")
        elif declared:
            yield declared

    def quantizes_head(self, module: str) -> bool:
        return self._override_key(module) is not None
