"""A matrix that vLLM's own method creates and loads, and that we convert afterwards. This is the usual case."""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_quant_plugin import ops
from moe_quant_plugin.formats.options import Options
from moe_quant_plugin.formats.quantized import scale_values
from moe_quant_plugin.layers import compat
from moe_quant_plugin.layers.context import LoadContext
from moe_quant_plugin.layers.features.reloading import has_our_loader
from moe_quant_plugin.layers.parameters import Matrix, add_parameter
from moe_quant_plugin.layers.probe import Fit
from moe_quant_plugin.loading.errors import DAMAGED, NOT_UNDERSTOOD
from moe_quant_plugin.loading.headers import PLAIN_DTYPES, Header
from moe_quant_plugin.loading.loaded import clear, is_marked, mark
from moe_quant_plugin.loading.read_ahead import is_in_order
from moe_quant_plugin.loading.scheme import Scheme, TensorKind
from moe_quant_plugin.loading.staging import denied_order


def hold_loader(layer: nn.Module, loader: Callable) -> Callable[[], Any]:
    """vLLM keeps our loaders in a table for reloads, where those that they wrap must not keep the layer alive."""
    return weakref.WeakMethod(loader) if inspect.ismethod(loader) and loader.__self__ is layer else lambda: loader


def _retype(parameter: Tensor, dtype: torch.dtype) -> None:
    """Give scales another dtype. Those that have not arrived stay marked."""
    unloaded = is_marked(parameter.data)
    parameter.data = parameter.data.to(dtype)
    mark(parameter.data, unloaded)


class TakenMatrix(Matrix):
    """vLLM's parameters keep their names, shapes and attributes, so each model loads them as it always does.

    We wrap their loaders only to check what arrives, and to keep scales in a dtype that holds them exactly.

    Attributes:
        is_idle: This rank has no share of the matrix, and computes zeros.
    """

    def __init__(
        self,
        scheme: Scheme,
        fit: Fit,
        native: Any,
        context: LoadContext,
        prefix: str,
        suffixes: set[str] | None,
        *,
        offloaded: bool,
    ) -> None:
        super().__init__(scheme, context, prefix, suffixes, offloaded=offloaded)
        self.shape, self.is_idle, self.is_gated = fit.shape, False, False
        self._names = {kind: prefix + suffix for kind, suffix in fit.suffixes.items()}
        self._native = native
        self._vllm_loaders: dict[str, Callable[[], Any]] = {}
        self._aliases: dict[str, str] = {}
        self._has_scales = False

    @property
    def loaded_names(self) -> tuple[str, str]:
        codes, scales = (self._names[kind].removeprefix(self.prefix) for kind in (TensorKind.CODES, TensorKind.SCALES))
        return codes, scales

    def adopt(self, layer: nn.Module, loader: Callable[[str], Callable]) -> None:
        """Take charge of the parameters that vLLM's method has just created."""
        scheme, prefix = self.scheme, self.prefix
        for name, parameter in layer.named_parameters(recurse=False):
            suffix = name.removeprefix(prefix)
            if name.startswith(prefix) and suffix != "bias":
                self.kinds[name] = scheme.kinds.get(suffix)
                self._vllm_loaders[name] = hold_loader(layer, parameter.weight_loader)  # type: ignore[attr-defined]
                parameter.weight_loader = loader(name)  # type: ignore[attr-defined]
        self.kinds |= {name: kind for kind, name in self._names.items()}
        scales = getattr(layer, self._names[TensorKind.SCALES])
        if scales.dtype in PLAIN_DTYPES:  # vLLM would round them to the model's dtype
            keeps_dtype = scheme.weight_type.is_integer or scheme.scale_dtype == torch.float8_e8m0fnu
            stored = scheme.scale_dtype if keeps_dtype else torch.float32
            scales.data = torch.empty_like(scales.data, dtype=stored)
        elif scales.dtype == torch.float8_e4m3fn:
            scales.dummy_weight_value = 1.0  # random ones may be negative, and take a slower layout
        self._make_room_to_pack(layer)
        self.mark_unloaded(layer)
        self._add_other_suffixes(layer, loader)

    def _add_other_suffixes(self, layer: nn.Module, loader: Callable[[str], Callable]) -> None:
        """Give each further tensor a parameter: one that passes it on to vLLM's of another name, or drops it."""
        for suffix, kind in self.scheme.kinds.items():
            name = self.prefix + suffix
            is_index = kind is TensorKind.GROUP_INDEX and self._context.is_on_disk(suffix)
            if name in self.kinds or not (is_index or suffix in (self.suffixes or ())):
                continue
            data = self.placeholder(torch.int32 if is_index else torch.float32)
            attributes = {}
            if kind in self._names:
                self._aliases[name], target = self._names[kind], getattr(layer, self._names[kind])
                data = self.placeholder(target.dtype)
                attributes = {"quant_method": getattr(target, "quant_method", None)}
            self.kinds[name] = kind
            add_parameter(layer, name, data, weight_loader=loader(name), **attributes)

    def is_expected(self, name: str) -> bool:
        return name not in self._aliases.values() and super().is_expected(name)

    def _make_room_to_pack(self, layer: nn.Module) -> None:
        """Put the codes, which hold nothing yet, in a storage of the packed size."""
        shape, codes = self.shape, getattr(layer, self._names[TensorKind.CODES])
        rows, group_size = sum(shape.used_parts), self.scheme.group_size
        size = shape.experts * ops.code_bytes(self.scheme.weight_type, rows, shape.used_columns, group_size=group_size)
        if size > codes.nbytes:
            like, device = codes.data.to("meta"), codes.device
            codes.data = codes.data.new_empty(0)
            storage = torch.empty(size, dtype=torch.uint8, device=device)
            codes.data = storage[: like.nbytes].view(like.dtype).view(like.shape)

    def mark_unloaded(self, layer: nn.Module, *, only_with_our_loader: bool = False) -> None:
        for name, kind in self.kinds.items():
            parameter = getattr(layer, name)
            if name in self._aliases or (only_with_our_loader and not has_our_loader(parameter)):
                continue
            if kind in self._names:
                clear(parameter.data)
                for piece in () if self.is_dummy or self.is_idle else self.shape.pieces(kind, parameter.data):
                    mark(piece)
            elif kind is TensorKind.INPUT_SCALE:
                mark(parameter.data)

    def _begin_reload(self, layer: nn.Module) -> None:
        # A parameter with a loader of the model's may have been filled already.
        if has_our_loader(getattr(layer, self._names[TensorKind.CODES])):
            self._make_room_to_pack(layer)
        self.mark_unloaded(layer, only_with_our_loader=True)
        self._has_scales = False

    def vllm_name(self, name: str) -> str:
        """The parameter of vLLM's that tensors for this one go to."""
        return self._aliases.get(name, name)

    def load_unchecked(self, layer: nn.Module, name: str, parameter: Tensor, tensor: Tensor, *arguments: Any) -> None:
        """Only pass a tensor on, since vLLM will read the parameters itself."""
        if name in self._vllm_loaders:
            self._vllm_loaders[name]()(parameter, tensor, *arguments)
        elif name in self._aliases:
            target = getattr(layer, self._aliases[name])
            target.weight_loader(target, tensor, *arguments)
            if self.kinds[name] is TensorKind.SCALES:  # vLLM looks for them under either name
                parameter.data = target.data

    def load(self, layer: nn.Module, name: str, tensor: Tensor, *arguments: Any, **named: Any) -> None:
        """Have vLLM's loader store a tensor. The further arguments are that loader's."""
        kind, scheme = self.kinds[name], self.scheme
        if kind is TensorKind.GROUP_INDEX:
            self._check_order(tensor)
        if kind is None or kind not in self._names:
            return
        parameter, loader = getattr(layer, self._names[kind]), self._vllm_loaders[self._names[kind]]()
        if name in self._aliases and not has_our_loader(parameter):  # the model has a loader of its own
            loader = parameter.weight_loader
        found = f"{name.removeprefix(self.prefix)} is {Header(tensor.dtype, tuple(tensor.shape))}"
        if tensor.dtype not in scheme.dtypes(kind):
            raise ValueError(f"{found}, which {scheme} cannot be; {NOT_UNDERSTOOD}")
        if kind is TensorKind.SCALES:
            tensor = self._keep_exact(parameter, tensor)
        try:
            with compat.showing_method(layer, self._native):
                loader(parameter, tensor, *arguments, **named)
        except torch.OutOfMemoryError:
            raise
        except (AssertionError, IndexError, RuntimeError) as error:
            raise ValueError(f"{found}, which does not fit this layer's {scheme}; {NOT_UNDERSTOOD}") from error

    def _check_order(self, index: Tensor) -> None:
        if not is_in_order(index, self.scheme):
            if int(index.min()) < 0 or int(index.max()) >= self.scheme.groups(index.shape[-1]):
                raise ValueError(f"{self.scheme.group_index} names a group that has no scale; {DAMAGED}")
            raise denied_order(self.scheme)

    def _keep_exact(self, parameter: Tensor, scales: Tensor) -> Tensor:
        """The scales as the loader should get them. It copies by value, so the parameter may need another dtype."""
        is_first, self._has_scales = not self._has_scales, True
        if parameter.element_size() == scales.element_size() == 1:
            return scales
        if scales.element_size() == 1:
            return scale_values(scales.view(torch.uint8))
        if parameter.dtype not in (scales.dtype, torch.float32):
            # Parts may differ in dtype, and float32 holds any mixture.
            _retype(parameter, scales.dtype if is_first and self.scheme.weight_type.is_integer else torch.float32)
        return scales

    def missing(self, layer: nn.Module) -> list[tuple[str, int, int]]:
        missing = []
        for kind, name in () if self.is_idle else self._names.items():
            parameter = getattr(layer, name)
            if kind is TensorKind.ZEROS and self.scheme.symmetric:
                continue
            if self.packed and not has_our_loader(parameter) and not parameter.data.view(torch.uint8).any():
                mark(parameter.data)  # it still has the zeros that the reload began with
            missing += [(self.scheme.suffixes[kind], *place) for place in self.shape.unloaded(kind, parameter.data)]
        return missing

    def _input_scale(self, layer: nn.Module) -> float | None:
        for name, kind in self.kinds.items():
            if kind is TensorKind.INPUT_SCALE and name in self._vllm_loaders:  # Llama 4 writes these directly
                written = getattr(layer, name).data
                self.load_input_scale(written[~is_marked(written)])
        return super()._input_scale(layer)

    def _check_symmetry(self, zeros: Tensor) -> None:
        for piece, rows in zip(self.shape.pieces(TensorKind.ZEROS, zeros), self.shape.used_parts, strict=True):
            are_alike = bool((piece == piece[:1]).all())
            for one in piece[:1] if are_alike else piece:
                if not is_marked(one).all():
                    self.notes.update(filter(None, [self.scheme.check_symmetry(self.shape.as_stored(one), rows)]))

    def _pack(self, layer: nn.Module, options: Options) -> ops.PackedMatrix:
        # Host memory may pose as the GPU's, so an offloaded matrix is copied whatever its device says.
        tensors = {
            kind: getattr(layer, name).data.to(self._device, copy=self.is_offloaded)
            for kind, name in self._names.items()
        }
        if self.scheme.symmetric and TensorKind.ZEROS in tensors and not self.is_dummy:
            self._check_symmetry(tensors[TensorKind.ZEROS])
        codes, scales = (tensors[kind].view(self.shape.experts, -1) for kind in (TensorKind.CODES, TensorKind.SCALES))
        return ops.pack_experts(
            partial(self.shape.read, tensors),
            self.shape.experts,
            layer.params_dtype,  # type: ignore[arg-type]
            gated=self.is_gated,
            reuse_codes=codes,
            reuse_scales=scales,
            **vars(options),
        )
