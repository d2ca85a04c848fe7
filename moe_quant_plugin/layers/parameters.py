"""A layer's parameters: first those that vLLM's loaders fill, then the packed ones that replace them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_quant_plugin.formats.options import Options
from moe_quant_plugin.layers.conform import fit_in_place
from moe_quant_plugin.loading.headers import Module
from moe_quant_plugin.loading.scheme import Role
from moe_quant_plugin.loading.staging import Staging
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


def _bytes_as(data: Tensor, like: Tensor) -> Tensor:
    return data.flatten().view(torch.uint8)[: like.nbytes].view(like.dtype).view(like.shape)


class Matrix:
    """A staged matrix as parameters of a layer, named `prefix` and the checkpoint's suffixes.

    vLLM's offloaders move a parameter's data as soon as the layer is built, and find the parameter again by name once
    it is packed. So an `offloaded` matrix leaves its staged tensors to the parameters alone, and needs `keeps_names`,
    which gives the packed codes and scales the names of the staged ones.

    Attributes:
        roles: The role of each parameter that loaders fill, by name.
        packed: The parameters that serve. A reload fills these same ones.
    """

    def __init__(
        self, stage: Callable[[], Staging], prefix: str = "", *, offloaded: bool = False, keeps_names: bool = False
    ) -> None:
        self.staging, self._stage, self.prefix, self._offloaded = stage(), stage, prefix, offloaded
        self._device, scheme = self.staging.device, self.staging.scheme
        names = _PACKED_NAMES | ({"codes": scheme.codes, "scales": scheme.scales} if keeps_names else {})
        self._packed_names = {key: prefix + name for key, name in names.items()}
        self._lent: dict[Role, nn.Parameter] = {}
        self.roles: dict[str, Role | None] = {}
        self.packed: PackedMatrix | None = None

    def register(self, layer: nn.Module, loader: Callable[[str, Role | None], Callable], stored: Module) -> None:
        """A tensor that is only checked, or that has no role, gets an empty parameter, for loaders to find.

        So does one whose dtype in `stored` is not the staged one, since vLLM would warn of that.
        """
        scheme, empty = self.staging.scheme, int(self._offloaded)  # there is no pinning an empty tensor
        roles: dict[str, Role | None] = dict.fromkeys(scheme.optional)
        roles |= {suffix: role for role, suffix in scheme.suffixes.items()}
        if scheme.input_scale:
            roles[scheme.input_scale] = Role.INPUT_SCALE
        for suffix, role in roles.items():
            name, staged = self.prefix + suffix, self.staging.tensors.get(role) if role else None
            if staged is None:
                data = torch.zeros(empty, dtype=torch.float32 if role in (None, Role.INPUT_SCALE) else torch.int32)
            else:
                data = staged if self.prefix else staged[0]
            if suffix in stored and isinstance(dtype := stored[suffix].dtype, torch.dtype) and dtype != data.dtype:
                if self._offloaded and role is Role.CODES:
                    data = data.new_empty(0, dtype=dtype).set_(data.untyped_storage())
                else:
                    data, staged = torch.zeros(empty, dtype=dtype), None
            attributes: dict[str, Any] = {"weight_loader": loader(name, role)}
            if role is Role.SCALES and data.dtype == torch.float8_e4m3fn:
                attributes["dummy_weight_value"] = 1.0  # random ones may be negative, and take a slower layout
            if role is Role.SCALES and scheme.group_size:
                attributes["quant_method"] = "block"  # vLLM then transposes stacked scales along with their codes
            self.roles[name], parameter = role, add_parameter(layer, name, data, **attributes)
            if self._offloaded and role and staged is not None:
                self._lent[role], self.staging.tensors[role] = parameter, staged.to("meta")

    def is_serving(self, layer: nn.Module) -> bool:
        """False before the first load has ended, and during a reload."""
        return self.packed is not None and getattr(layer, self._packed_names["codes"], None) is self.packed.codes

    def reopen(self, layer: nn.Module) -> None:
        """Stage anew if a reload has begun."""
        if self.staging.tensors:
            return
        if self.is_serving(layer):
            raise ValueError("the weights are already packed; load others with reload_weights or a weight transfer")
        for name in self.roles:  # vLLM has allocated these, without the room to pack in place
            getattr(layer, name).data = getattr(layer, name).data.new_empty(0)
        with self._device:
            self.staging = self._stage()

    @contextlib.contextmanager
    def opened(self, layer: nn.Module) -> Iterator[Staging]:
        """The staging, with its tensors wherever an offloader has put them."""
        self.reopen(layer)
        staging = self.staging
        lent = {role: _bytes_as(parameter.data, staging.tensors[role]) for role, parameter in self._lent.items()}
        staging.tensors |= lent
        staging.device = staging.tensors[Role.CODES].device
        yield staging
        for role, tensor in lent.items():
            if staging.tensors.get(role) is tensor:
                staging.tensors[role] = tensor.to("meta")
            else:  # it was widened, or packed
                del self._lent[role]

    def pack(self, layer: nn.Module, options: Options, *, static: bool = True) -> PackedMatrix:
        with self.opened(layer) as staging:
            if self._lent:  # host memory may pose as the GPU's, so this copies whatever the device says
                staging.tensors = {role: t.to(self._device, copy=True) for role, t in staging.tensors.items()}
                staging.device = self._device
            packed = staging.pack(options, static=static)
        for name in self.roles:
            remove_parameter(layer, name)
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
