"""`quant_method: "w4afp8"`: INT4 experts beside block-FP8 linear layers, all for FP8 activations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import ceil_div
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.loading.dialects import options
from moe_quant_plugin.loading.dialects.fp8 import Fp8
from moe_quant_plugin.loading.scheme import Scheme, TensorKind


@dataclass(frozen=True, kw_only=True)
class _SignedNibbleScheme(Scheme):
    """Two INT4 codes in each byte, in two's complement."""

    def dtypes(self, kind: TensorKind) -> tuple[torch.dtype, ...]:
        return (torch.int8,) if kind is TensorKind.CODES else super().dtypes(kind)

    def shape(self, kind: TensorKind, rows: int, columns: int) -> tuple[int, ...]:
        return (rows, ceil_div(columns, 2)) if kind is TensorKind.CODES else super().shape(kind, rows, columns)

    def size(self, first: int, second: int) -> tuple[int, int]:
        return first, 2 * second

    def read_codes(self, tensor: Tensor, rows: slice, columns: slice, device: torch.device) -> Tensor:
        return super().read_codes(tensor, rows, columns, device) ^ 0x88  # adds 8 to both

    def as_loaded(self) -> Scheme:
        """vLLM's config for these checkpoints rewrites the tensors as those of compressed-tensors."""
        return Scheme(
            weight_type=self.weight_type,
            codes="weight_packed",
            group_size=self.group_size,
            activations=self.activations,
            scale_dtype=self.scale_dtype,
        )


class W4afp8(Fp8):
    name = "W4AFP8"
    methods = ("w4afp8",)

    def __init__(self, config: Mapping[str, Any], model: Mapping[str, Any]) -> None:
        defaults = {"group_size": 128, "weight_block_size": [128, 128]}
        super().__init__({**defaults, **config, "activation_scheme": "dynamic"}, model)

    def _expert_scheme(self, config: Mapping[str, Any], model: Mapping[str, Any]) -> Scheme:
        group_size = options.group_size(config)
        return _SignedNibbleScheme(weight_type=WeightType.INT4, scales="weight_scale_inv", group_size=group_size)
