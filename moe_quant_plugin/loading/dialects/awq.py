"""AWQ in its `gemm` version, as AutoAWQ writes it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import ceil_div
from moe_quant_plugin.formats.quantized import WeightType, join_codes, split_codes
from moe_quant_plugin.loading.dialects import options
from moe_quant_plugin.loading.dialects.dialect import Dialect
from moe_quant_plugin.loading.dialects.gptq import GptqScheme, variants
from moe_quant_plugin.loading.dialects.options import option
from moe_quant_plugin.loading.dialects.patterns import NameList
from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.loading.scheme import Scheme, TensorKind, as_bytes


def _unpack(words: Tensor) -> Tensor:
    """Words [R, N / 8] to fields [N, R]. From its low nibble up, a word holds rows 0, 2, 4, 6, 1, 3, 5, 7."""
    fields = split_codes(as_bytes(words), 4).view(len(words), -1, 2, 4)
    return fields.permute(1, 3, 2, 0).reshape(-1, len(words))


@dataclass(frozen=True, kw_only=True)
class AwqScheme(GptqScheme):
    """GPTQ's tensors, but codes too are packed along N, and in another order."""

    weight_type: WeightType = WeightType.INT4
    symmetric: bool = False

    def shape(self, kind: TensorKind, rows: int, columns: int) -> tuple[int, ...]:
        return (columns, ceil_div(rows, 8)) if kind is TensorKind.CODES else super().shape(kind, rows, columns)

    def size(self, first: int, second: int) -> tuple[int, int]:
        return second * 8, first

    def read_codes(self, tensor: Tensor, rows: slice, columns: slice, device: torch.device) -> Tensor:
        first = rows.start // 8
        fields = _unpack(tensor[columns, first : ceil_div(rows.stop, 8)].to(device))
        return join_codes(fields[rows.start - 8 * first : rows.stop - 8 * first], 4)

    def read_zeros(self, tensor: Tensor) -> Tensor:
        return _unpack(tensor)


def awq_scheme(bits: int, group_size: int | None) -> AwqScheme:
    if bits != 4:
        raise Unsupported(f"{bits}-bit AWQ weights")
    return AwqScheme(group_size=group_size, scale_dtype=torch.float16)


class Awq(Dialect):
    name = "AWQ"
    methods = ("awq", "awq_marlin", "auto_awq")
    side_file = "quant_config.json"

    def __init__(self, config: Mapping[str, Any], model: Mapping[str, Any]) -> None:
        version = option(config, "version", str, None) or option(config, "format", str, "gemm")
        if version != "gemm":
            options.refuse(f"AWQ version {version!r}")
        if option(config, "backend", str, "") == "llm-awq":
            options.refuse("the AWQ backend 'llm-awq'")
        bits = option(config, "w_bit" if "w_bit" in config else "bits", int)
        group_size = options.group_size(config, "q_group_size" if "q_group_size" in config else "group_size")
        self._scheme = awq_scheme(bits, group_size)
        self._head = option(config, "lm_head", bool, False)
        self.skipped = NameList(options.names(config, "modules_to_not_convert"))

    def scheme(self, module: str, expert: bool) -> Scheme:
        return self._scheme

    def candidates(self, module: str, expert: bool) -> Iterator[Scheme]:
        return variants(self._scheme, ())

    def quantizes_head(self, module: str) -> bool:
        return self._head
