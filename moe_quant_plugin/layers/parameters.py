"""One matrix of a layer as parameters: first those that loaders fill, then the packed ones that replace them."""

import abc
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.options import Options
from moe_quant_plugin.layers.context import LoadContext
from moe_quant_plugin.layers.features.conform import fit_in_place
from moe_quant_plugin.loading.errors import NOT_LOADED
from moe_quant_plugin.loading.scheme import Scheme, TensorKind
from moe_quant_plugin.ops import PackedMatrix

# MLA looks for the codes by name, and would cast activations to the dtype of one called `weight`.
_PACKED_NAMES = {
    "codes": "qweight",
    "scales": "packed_scales",
    "row_scales": "row_scales",
    "columns": "column_order",
    "input_scale": "input_scale",
}
ALREADY_PACKED = "the weights are already packed; load others with reload_weights or a weight transfer"


def add_parameter(layer: nn.Module, name: str, data: Tensor, **attributes: Any) -> nn.Parameter:
    parameter = nn.Parameter(data, requires_grad=False)
    vars(parameter).update(attributes)
    vars(layer).pop(name, None)  # vLLM's methods set the scales that they lack to None
    layer.register_parameter(name, parameter)
    return parameter


def remove_parameter(layer: nn.Module, name: str) -> None:
    parameter = getattr(layer, name)
    delattr(layer, name)
    parameter.data = parameter.data.new_empty(0)  # frees the memory even if a loader still holds the parameter


class Matrix(abc.ABC):
    """The parameters are named `prefix` and a suffix. Subclasses say how loaders fill them.

    vLLM's offloaders move a parameter's data as soon as the layer is built, and find the parameter again by name once
    it is packed. LoRA looks for the experts by name too. For those, `keep_names` gives the packed codes and scales the
    names of the loaded ones.

    Attributes:
        kinds: What each parameter that loaders fill holds, by name. None for one that we do not use.
        packed: The parameters that serve. A reload fills these same ones.
        notes: What the summary should say of the stored tensors.
    """

    why_missing = NOT_LOADED  # for the error about a tensor that has not arrived

    def __init__(
        self, scheme: Scheme, context: LoadContext, prefix: str, suffixes: set[str] | None, *, offloaded: bool
    ) -> None:
        """`suffixes` are those that the tensors will arrive with, if known.

        Some models check that every parameter was loaded, so only those that are needed may be made.
        """
        self.suffixes = suffixes
        self.scheme, self.prefix, self.is_offloaded, self._context = scheme, prefix, offloaded, context
        self.kinds: dict[str, TensorKind | None] = {}
        self.packed: PackedMatrix | None = None
        self.notes: set[str] = set()
        self._device = torch.get_default_device()
        self._packed_names = {key: prefix + name for key, name in _PACKED_NAMES.items()}
        self._input_scales: list[Tensor] = []
        self._is_loading = True

    @abc.abstractmethod
    def _begin_reload(self, layer: nn.Module) -> None:
        """vLLM has put the loaders' parameters back, filled with zeros."""

    @abc.abstractmethod
    def missing(self, layer: nn.Module) -> list[tuple[str, int, int]]:
        """The suffix, local expert and part of each tensor that has not arrived."""

    @abc.abstractmethod
    def _pack(self, layer: nn.Module, options: Options) -> PackedMatrix:
        """Pack what has arrived, in place where it can."""

    @property
    def is_dummy(self) -> bool:
        """Whether this is a first load of dummy weights, in which nothing arrives."""
        return self._context.is_dummy and self.packed is None

    def keep_names(self, codes: str, scales: str) -> None:
        self._packed_names |= {"codes": self.prefix + codes, "scales": self.prefix + scales}

    def placeholder(self, dtype: torch.dtype) -> Tensor:
        """The data of a parameter that only has to be found. There is no pinning an empty tensor."""
        return torch.zeros(int(self.is_offloaded), dtype=dtype)

    def is_expected(self, name: str) -> bool:
        """Whether a parameter's tensors will come, as far as the checkpoint's headers tell."""
        is_optional = self.kinds[name] in (None, TensorKind.INPUT_SCALE, TensorKind.GROUP_INDEX)
        return not is_optional or self._context.is_on_disk(name.removeprefix(self.prefix))

    def is_serving(self, layer: nn.Module) -> bool:
        """False before the first load has ended, and during a reload."""
        return self.packed is not None and getattr(layer, self._packed_names["codes"], None) is self.packed.codes

    def open(self, layer: nn.Module) -> None:
        """Get ready for tensors. That is needed only when a reload has begun."""
        if self._is_loading:
            return
        if self.is_serving(layer):
            raise ValueError(ALREADY_PACKED)
        self._is_loading = True
        with self._device:
            self._begin_reload(layer)

    def load_input_scale(self, tensor: Tensor) -> None:
        """Tokens are quantized once for all parts and experts, with the largest of their static scales."""
        if tensor.numel():
            self._input_scales.append(tensor.float().amax().cpu())

    def _input_scale(self, layer: nn.Module) -> float | None:
        if self.is_dummy:
            return 1.0  # so that it gets the layout of a real load
        return float(torch.stack(self._input_scales).amax()) if self._input_scales else None

    def pack(self, layer: nn.Module, options: Options, *, static: bool = True) -> PackedMatrix:
        """Pack, and remove the loaders' parameters. Without `static`, FP8 activations get dynamic scales."""
        static = static and self.scheme.input_scale is not None
        if static and options.activations == ActivationFormat.FP8:
            options = replace(options, input_scale=self._input_scale(layer))
        packed = self._pack(layer, options)
        if static and packed.layout.policy.activations.is_fp8 and packed.input_scale is None:
            note = "it has no input_scale, so its FP8 activations get dynamic scales"
            packed = replace(packed, layout=replace(packed.layout, notes=(*packed.layout.notes, note)))
        for name in self.kinds:
            remove_parameter(layer, name)
        self._input_scales, self._is_loading = [], False
        return packed if self.packed is None else fit_in_place(packed, self.packed)

    def install(self, layer: nn.Module, packed: PackedMatrix) -> PackedMatrix:
        """The matrix to serve with. In a reload that is the old one, into which vLLM will copy these parameters."""
        parameters = {key: add_parameter(layer, self._packed_names[key], t) for key, t in packed.tensors().items()}
        self.packed = self.packed or PackedMatrix(packed.layout, **parameters)
        return self.packed

    def current(self, layer: nn.Module) -> PackedMatrix:
        """Where the GPU cannot read host memory, vLLM puts copies in the parameters' places for each call."""
        assert self.packed is not None
        tensors = {key: getattr(layer, self._packed_names[key]) for key in self.packed.tensors()}
        return PackedMatrix(self.packed.layout, **tensors)
