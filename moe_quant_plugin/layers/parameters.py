"""A layer's parameters: first those that vLLM's loaders fill, then the packed ones that replace them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_quant_plugin.dialects.headers import Module
from moe_quant_plugin.dialects.scheme import Role
from moe_quant_plugin.layers.staging import Staging
from moe_quant_plugin.layouts.options import Options
from moe_quant_plugin.ops import PackedMatrix
from moe_quant_plugin.plain_text import plain_error

# MLA looks for the codes by name, and would cast activations to the dtype of one called `weight`.
_PACKED_NAMES = {
    "codes": "qweight",
    "scales": "packed_scales",
    "row_scales": "row_scales",
    "columns": "column_order",
    "input_scale": "input_scale",
}


@contextlib.contextmanager
def naming(layer: str) -> Iterator[None]:
    """Say which layer a refusal is about."""
    try:
        yield
    except ValueError as error:
        raise plain_error(f"{layer}: {error}") from None


def add_parameter(layer: nn.Module, name: str, data: Tensor, **attributes: Any) -> nn.Parameter:
    parameter = nn.Parameter(data, requires_grad=False)
    vars(parameter).update(attributes)
    layer.register_parameter(name, parameter)
    return parameter


def remove_parameter(layer: nn.Module, name: str) -> None:
    parameter = getattr(layer, name)
    delattr(layer, name)
    parameter.data = parameter.data.new_empty(0)  # frees the memory even if a loader still holds the parameter


class Matrix:
    """A staged matrix as parameters of a layer, named `prefix` and the checkpoint's suffixes."""

    def __init__(self, staging: Staging, prefix: str = "") -> None:
        self.staging, self._prefix = staging, prefix
        self._names: list[str] = []

    def register(self, layer: nn.Module, loader: Callable[[Role | None], Callable], stored: Module) -> None:
        """A tensor that is only checked, or that has no role, gets an empty parameter, for loaders to find.

        So does one whose dtype in `stored` is not the staged one, since vLLM would warn of that.
        """
        scheme = self.staging.scheme
        roles: dict[str, Role | None] = dict.fromkeys(scheme.optional)
        roles |= {suffix: role for role, suffix in scheme.suffixes.items()}
        if scheme.input_scale:
            roles[scheme.input_scale] = Role.INPUT_SCALE
        for suffix, role in roles.items():
            data = self.staging.tensors.get(role) if role else None
            if data is None:
                data = torch.empty(0, dtype=torch.float32 if role in (None, Role.INPUT_SCALE) else torch.int32)
            if suffix in stored and isinstance(dtype := stored[suffix].dtype, torch.dtype) and dtype != data.dtype:
                data = torch.empty(0, dtype=dtype)
            attributes: dict[str, Any] = {"weight_loader": loader(role)}
            if role is Role.SCALES and data.dtype == torch.float8_e4m3fn:
                attributes["dummy_weight_value"] = 1.0  # random ones may be negative, and take a slower layout
            if role is Role.SCALES and scheme.group_size:
                attributes["quant_method"] = "block"  # vLLM then transposes stacked scales along with their codes
            self._names.append(self._prefix + suffix)
            add_parameter(layer, self._names[-1], data if self._prefix or not data.numel() else data[0], **attributes)

    def check_open(self) -> None:
        if not self.staging.tensors:
            raise ValueError("moe_quant does not support reloading weights; restart the engine to load others")

    def pack(self, layer: nn.Module, options: Options, *, static: bool = True) -> PackedMatrix:
        self.check_open()
        packed = self.staging.pack(options, static=static)
        for name in self._names:
            remove_parameter(layer, name)
        tensors = packed.tensors().items()
        return PackedMatrix(
            packed.layout, **{key: add_parameter(layer, self._prefix + _PACKED_NAMES[key], t) for key, t in tensors}
        )
