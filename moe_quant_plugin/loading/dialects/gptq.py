"""GPTQ, in its v1 and v2 formats, as GPTQModel, AutoGPTQ and Optimum write it."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import ceil_div
from moe_quant_plugin.formats.quantized import WeightType, split_codes
from moe_quant_plugin.loading.dialects import options
from moe_quant_plugin.loading.dialects.dialect import Dialect, supported
from moe_quant_plugin.loading.dialects.options import option
from moe_quant_plugin.loading.dialects.patterns import Expressions, NameList
from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.loading.headers import Module
from moe_quant_plugin.loading.scheme import Scheme, TensorKind, as_bytes

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
_COMMON_GROUPS = (16, 32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True, kw_only=True)
class GptqScheme(Scheme):
    """Every tensor has N last. Codes are packed along K, and zero points along N."""

    codes: str = "qweight"
    scales: str = "scales"
    zeros: str | None = "qzeros"
    zeros_less_one: bool = False  # v1
    inferred: bool = field(default=False, compare=False)  # the group size is not the config's

    optional: ClassVar[tuple[str, ...]] = ()
    is_transposed: ClassVar[bool] = True

    def shape(self, kind: TensorKind, rows: int, columns: int) -> tuple[int, ...]:
        return super().shape(kind, rows, columns)[::-1]

    def size(self, first: int, second: int) -> tuple[int, int]:
        return super().size(second, first)

    def misfits(self, module: Module) -> list[str]:
        faults = super().misfits(module)
        # With a short last group, the number of groups does not tell their size.
        if not faults and self.inferred and self.size(*module[self.codes].shape)[1] % (self.group_size or 1):
            return [f"{self.scales} has no whole number of groups of {self.group_size}"]
        return faults

    def read_codes(self, tensor: Tensor, rows: slice, columns: slice, device: torch.device) -> Tensor:
        fields = 32 // self.weight_type.bits
        first = columns.start // fields
        words = tensor[first : ceil_div(columns.stop, fields), rows].to(device)
        return self._cut(as_bytes(words.T), columns, first * fields)

    def read_scales(self, tensor: Tensor) -> Tensor:
        return tensor.T

    def read_zeros(self, tensor: Tensor) -> Tensor:
        # v1 subtracts from the whole word, so a zero point of 0 borrows from its neighbour. Adding repays that.
        words = tensor + _ONE_IN_EACH_FIELD[self.weight_type.bits] if self.zeros_less_one else tensor
        return super().read_zeros(words.T)

    def check_symmetry(self, zeros: Tensor, rows: int) -> str | None:
        bits = self.weight_type.bits
        fields = split_codes(as_bytes(zeros), bits)[:, :rows]
        lowest, highest = int(fields.min()), int(fields.max())
        # Either format's middle will do: symmetric files often carry the other format's label.
        if lowest == highest and 2 ** (bits - 1) - lowest in (0, 1):
            return None
        if int(zeros.min()) != int(zeros.max()):
            raise ValueError(f'{self.zeros} is not symmetric, though the config says so; set "sym" to false there')
        return f"its {self.zeros} are placeholders, all of one value, so it is read as symmetric, as the config says"


def variants(scheme: GptqScheme, weight_types: Iterable[WeightType]) -> Iterator[GptqScheme]:
    """The scheme, then others for a loose config. Scales and zero points must both agree with the one taken."""
    yield scheme
    for weight_type in (scheme.weight_type, *weight_types):
        for group_size in (scheme.group_size, None, *_COMMON_GROUPS):
            yield replace(scheme, weight_type=weight_type, group_size=group_size, inferred=True)


class Gptq(Dialect):
    name = "GPTQ"
    methods = ("gptq", "gptq_marlin", "auto_gptq")
    side_file = "quantize_config.json"

    def __init__(self, config: Mapping[str, Any], model: Mapping[str, Any]) -> None:
        stored = option(config, "checkpoint_format", str, None) or option(config, "format", str, "gptq")
        if stored not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
            options.refuse(f"the GPTQ checkpoint_format {'marlin' if config.get('is_marlin_format') else stored!r}")
        if option(config, "pack_dtype", str, "int32").removeprefix("torch.") != "int32":
            options.refuse(f"the GPTQ pack_dtype {config['pack_dtype']!r}")
        if config.get("rotation"):
            options.refuse("GPTQ with a rotation transform")
        self._is_v1 = stored == "gptq"
        self._default = self._parse(config)
        self._states_order = config.get("desc_act") is not None
        self._head = option(config, "lm_head", bool, False)
        self._only = NameList(options.names(config, "modules_in_block_to_quantize"))
        self._expressions = Expressions()
        self._overrides: list[tuple[str, GptqScheme | Unsupported | None]] = []
        dynamic, settings = option(config, "dynamic", dict, {}), dict(config)
        for key in dynamic:
            pattern = key[2:] if key.startswith(("+:", "-:")) else key
            self._expressions.add(pattern)
            if key.startswith("-:"):
                self._overrides.append((pattern, None))
                continue
            scheme = self._deferred(self._parse, ChainMap(option(dynamic, key, dict, {}), settings))
            self._overrides.append((pattern, scheme))

    def _parse(self, config: Mapping[str, Any]) -> GptqScheme:
        group_size = options.group_size(config)
        return GptqScheme(
            weight_type=options.integer_type(option(config, "bits", int)),
            group_size=group_size,
            group_index="g_idx",
            symmetric=option(config, "sym", bool, False),
            reordered=option(config, "desc_act", bool, True) and group_size is not None,
            zeros_less_one=self._is_v1,
            scale_dtype=torch.float16,
        )

    def _overridden(self, module: str) -> GptqScheme | None:
        matching = (scheme for pattern, scheme in self._overrides if self._expressions.matches(pattern, module))
        return supported(next(matching, self._default))

    def scheme(self, module: str, expert: bool) -> Scheme | None:
        listed = not self._only or module in self._only or module.endswith("lm_head")
        return self._overridden(module) if listed else None

    def candidates(self, module: str, expert: bool) -> Iterator[Scheme]:
        for scheme in variants(self._overridden(module) or self._default, (WeightType.INT4, WeightType.INT8)):
            yield scheme
            if not (scheme.reordered and self._states_order):
                yield replace(scheme, group_index=None, reordered=False)
            if scheme.symmetric and not scheme.inferred:  # some tools leave out zero points that say nothing
                yield replace(scheme, zeros=None)
                if not scheme.reordered:
                    yield replace(scheme, zeros=None, group_index=None)

    def quantizes_head(self, module: str) -> bool:
        return self._head
