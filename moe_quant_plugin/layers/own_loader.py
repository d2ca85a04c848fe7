"""A matrix that our own loader fills, for the layers that vLLM's would refuse or alter.

Those are layers in activation order, and slices that cut a group, a block or a packed word.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_quant_plugin.formats.options import Options
from moe_quant_plugin.layers.context import LoadContext
from moe_quant_plugin.layers.parameters import Matrix, add_parameter
from moe_quant_plugin.loading.headers import Module
from moe_quant_plugin.loading.scheme import TensorKind
from moe_quant_plugin.loading.slices import Span
from moe_quant_plugin.loading.staging import Staging
from moe_quant_plugin.ops import PackedMatrix


def _bytes_as(data: Tensor, like: Tensor) -> Tensor:
    return data.flatten().view(torch.uint8)[: like.nbytes].view(like.dtype).view(like.shape)


class StagedMatrix(Matrix):
    """The parameters have the checkpoint's suffixes, and share their data with a Staging.

    An offloaded matrix leaves the staged tensors to the parameters alone, since an offloader will move those.

    Attributes:
        filled_parts: The parts for which tensors must arrive.
    """

    def __init__(
        self, stage: Callable[[], Staging], context: LoadContext, prefix: str = "", *, offloaded: bool
    ) -> None:
        self.staging, self._stage = stage(), stage
        super().__init__(self.staging.scheme, context, prefix, offloaded=offloaded)
        self.filled_parts: Sequence[int] = ()
        self._lent: dict[TensorKind, nn.Parameter] = {}

    @property
    def loaded_names(self) -> tuple[str, str]:
        return self.scheme.codes, self.scheme.scales

    def register(self, layer: nn.Module, loader: Callable[[str], Callable], stored: Module) -> None:
        """A tensor that is only checked, or that we do not use, gets an empty parameter, for loaders to find.

        So does one whose dtype in `stored` is not the staged one, since vLLM would warn of that.
        """
        for suffix, kind in self.scheme.kinds.items():
            name, staged = self.prefix + suffix, self.staging.tensors.get(kind) if kind else None
            if staged is None:
                data = self.placeholder(torch.float32 if kind in (None, TensorKind.INPUT_SCALE) else torch.int32)
            else:
                data = staged if self.prefix else staged[0]
            if suffix in stored and isinstance(dtype := stored[suffix].dtype, torch.dtype) and dtype != data.dtype:
                if self.is_offloaded and kind is TensorKind.CODES:
                    data = data.new_empty(0, dtype=dtype).set_(data.untyped_storage())
                else:
                    data, staged = self.placeholder(dtype), None
            attributes: dict[str, Any] = {"weight_loader": loader(name)}
            if kind is TensorKind.SCALES and data.dtype == torch.float8_e4m3fn:
                attributes["dummy_weight_value"] = 1.0  # random ones may be negative, and take a slower layout
            if kind is TensorKind.SCALES and self.scheme.group_size:
                attributes["quant_method"] = "block"  # vLLM then transposes stacked scales along with their codes
            self.kinds[name], parameter = kind, add_parameter(layer, name, data, **attributes)
            if self.is_offloaded and kind and staged is not None:
                self._lent[kind], self.staging.tensors[kind] = parameter, staged.to("meta")

    def _begin_reload(self, layer: nn.Module) -> None:
        for name in self.kinds:  # vLLM has allocated these, without the room to pack in place
            getattr(layer, name).data = getattr(layer, name).data.new_empty(0)
        self.staging = self._stage()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Staging]:
        """The staging, with its tensors wherever an offloader has put them."""
        staging = self.staging
        lent = {kind: _bytes_as(parameter.data, staging.tensors[kind]) for kind, parameter in self._lent.items()}
        staging.tensors |= lent
        staging.device = staging.tensors[TensorKind.CODES].device
        yield staging
        for kind, tensor in lent.items():
            if staging.tensors.get(kind) is tensor:
                staging.tensors[kind] = tensor.to("meta")
            else:  # it was widened, or packed
                del self._lent[kind]

    def load(self, name: str, tensor: Tensor, expert: int, part: int, rows: Span) -> None:
        """Take this rank's `rows` of a stored tensor as a part of a local expert."""
        if kind := self.kinds[name]:
            with self._opened() as staging:
                staging.load(kind, tensor, expert, part, rows)

    def missing(self, layer: nn.Module) -> list[tuple[str, int, int]]:
        return self.staging.missing(self.filled_parts)

    def _pack(self, layer: nn.Module, options: Options) -> PackedMatrix:
        with self._opened() as staging:
            if self._lent:  # host memory may pose as the GPU's, so this copies whatever the device says
                staging.tensors = {kind: t.to(self._device, copy=True) for kind, t in staging.tensors.items()}
                staging.device = self._device
            self.notes |= staging.notes
            return staging.pack(options)
