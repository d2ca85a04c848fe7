"""A matrix that arrives in 16 bits, and has GPU memory for those only while it is quantized."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moe_quant_plugin.formats.options import Options
from moe_quant_plugin.layers.context import LoadContext
from moe_quant_plugin.layers.online import compat
from moe_quant_plugin.layers.online.forms import Form
from moe_quant_plugin.layers.online.quantize import quantize
from moe_quant_plugin.layers.parameters import Matrix
from moe_quant_plugin.layers.takeover import hold_loader
from moe_quant_plugin.loading.errors import DAMAGED, NOT_LOADED, NOT_UNDERSTOOD
from moe_quant_plugin.loading.headers import PLAIN_DTYPES, Header
from moe_quant_plugin.loading.scheme import TensorKind
from moe_quant_plugin.ops import PackedMatrix
from moe_quant_plugin.plain_text import naming

# Stands where nothing has been loaded. It is a NaN in FP16 and in BF16, and not one that arithmetic makes.
_MARKER = 0x7FE1

Check = Callable[..., None]  # takes a loader's arguments but for the parameter, and raises a ValueError


def is_unloaded(values: Tensor) -> bool:
    return bool((values.view(torch.int16) == _MARKER).any())


@dataclass(frozen=True, kw_only=True)
class PlainShape:
    """How a rank's slice lies in its parameter: E matrices, each a stack of parts such as q, k and v.

    Attributes:
        parts: The rows of each part that hold weights. Any others are padding.
        columns: So many columns hold weights.
        gated: The parts are gate and up, or, if `interleaved`, the only part has their rows in turn.
        splits_rows: Other ranks have other rows of the same matrices.
        splits_columns: Likewise.
    """

    experts: int
    rows: int
    parts: Sequence[range]
    columns: int
    gated: bool = False
    interleaved: bool = False
    splits_rows: bool = False
    splits_columns: bool = False

    @staticmethod
    def stacked(sizes: Sequence[int], used: Sequence[int]) -> list[range]:
        """`parts`, from the rows that each has and the number of them that it uses."""
        starts = itertools.accumulate(sizes, initial=0)
        return [range(start, start + count) for start, count in zip(starts, used, strict=False)]

    @property
    def quantized_together(self) -> Sequence[range]:
        """As in vLLM, blocks of scales start anew at an expert's up rows, and run across a linear layer's parts."""
        return self.parts if self.gated else [range(self.parts[-1].stop)]


class PlainMatrix(Matrix):
    """The parameter is the one that the unquantized layer has, but on the meta device.

    vLLM holds the layer's tensors, as the loader gave them, until all have come. It then gives the parameter memory and
    runs the loaders. We mark that memory just before, so whatever they leave out shows.
    """

    why_missing = (
        f"{NOT_LOADED}. If the model fills this layer in a way of its own, add the layer to the ignore list of "
        "--quantization-config"
    )

    def __init__(
        self, form: Form, shape: PlainShape, context: LoadContext, prefix: str, largest: Callable[[Tensor], Tensor]
    ) -> None:
        """`largest` takes a tensor's maximum over the ranks that split the matrix."""
        super().__init__(form.scheme, context, prefix, None, offloaded=False)
        self._form, self._shape, self._largest = form, shape, largest
        self._name = f"{prefix}weight"
        self.kinds = {self._name: TensorKind.CODES}
        self._watched: list[str] = []
        self._is_loading = False  # a first load begins as a reload does, when the parameter gets memory

    def watch(self, layer: nn.Module, subject: str, check: Check | None = None, *, bias: bool = False) -> None:
        """Wrap the loader that the parameter has now, which may be the model's own. With `bias`, the bias's too."""
        self._watched = [self._name] + [f"{self.prefix}bias"] * bias
        for name in self._watched:
            parameter = getattr(layer, name)
            parameter.weight_loader = self._loader(layer, name, subject, check if name == self._name else None)

    def collect(self, layer: nn.Module, *, at_the_end: bool = False) -> None:
        """Call this once for the layer, when all its matrices are watched."""
        compat.load_layerwise(layer, self._device, at_the_end=at_the_end)

    def _loader(self, layer: nn.Module, name: str, subject: str, check: Check | None) -> Callable:
        # vLLM keeps loaders in a table for reloads, where they must not keep the layer alive.
        usual = getattr(layer, name).weight_loader
        matrix, owner, held = weakref.proxy(self), weakref.ref(layer), hold_loader(layer, usual)

        def load(param: Tensor, loaded_weight: Tensor, *arguments: Any, is_whole: bool = False, **named: Any) -> Any:
            """With `is_whole`, the tensor is this rank's whole parameter."""
            found = f"{name} is {Header(loaded_weight.dtype, tuple(loaded_weight.shape))}"
            with naming(subject):
                if loaded_weight.dtype not in PLAIN_DTYPES:
                    raise ValueError(f"{found}, and only plain weights are quantized on load; {NOT_UNDERSTOOD}")
                if check:
                    check(loaded_weight, *arguments, **named)
                if not param.is_meta:
                    matrix.open(owner())
                try:
                    if is_whole:
                        return param.data.copy_(loaded_weight)
                    return held()(param, loaded_weight, *arguments, **named)
                except torch.OutOfMemoryError:
                    raise
                except (AssertionError, IndexError, RuntimeError) as error:
                    raise ValueError(f"{found}, which does not fit this layer; {NOT_UNDERSTOOD}") from error

        vars(load)["supports_moe_loading"] = getattr(usual, "supports_moe_loading", False)
        return load

    def _begin_reload(self, layer: nn.Module) -> None:
        for name in self._watched:
            parameter = getattr(layer, name)
            if parameter.is_meta:  # nothing came, and the caller is not vLLM's loader
                setattr(layer, name, nn.Parameter(torch.zeros_like(parameter, device=self._device), False))
            if not self.is_dummy:
                getattr(layer, name).data.view(torch.int16).fill_(_MARKER)

    def _weights(self, layer: nn.Module) -> Tensor:
        """[E, N, K], without the columns that are padding."""
        shape = self._shape
        return getattr(layer, self._name).data.view(shape.experts, shape.rows, -1)[..., : shape.columns]

    def _row_amax(self, layer: nn.Module) -> Tensor:
        """float32 [E, N], which is 0 for padding. A NaN in a row gives NaN."""
        lowest, highest = self._weights(layer).aminmax(dim=2)
        amax = lowest.new_zeros(lowest.shape, dtype=torch.float32)
        for part in self._shape.parts:
            rows = slice(part.start, part.stop)
            amax[:, rows] = torch.maximum(-lowest[:, rows], highest[:, rows])
        return amax

    def missing(self, layer: nn.Module) -> list[tuple[str, int, int]]:
        weights, is_sound, missing = self._weights(layer), self._row_amax(layer).isfinite(), []
        for index, part in enumerate(self._shape.parts):
            rows = slice(part.start, part.stop)
            suspects = (~is_sound[:, rows].all(1)).nonzero().flatten().tolist()
            missing += [("weight", expert, index) for expert in suspects if is_unloaded(weights[expert, rows])]
        return missing

    def _shared_amax(self, amax: Tensor) -> Tensor:
        """Where one scale serves a row or a matrix, every rank must arrive at that of the whole."""
        scheme, shape = self.scheme, self._shape
        if scheme.has_scalar_scale:
            whole = amax.amax(1)
            is_split = shape.splits_rows or shape.splits_columns
            return (self._largest(whole) if is_split else whole)[:, None].expand_as(amax)
        return self._largest(amax) if shape.splits_columns and scheme.group_size is None else amax

    def _pack(self, layer: nn.Module, options: Options) -> PackedMatrix:
        shape, amax = self._shape, self._row_amax(layer)
        if not bool(amax.isfinite().all()):
            raise ValueError(f"a weight is not finite in {self._context.policy.dtype_name}; {DAMAGED}")
        order = {"gated": shape.gated, "interleaved": shape.interleaved}
        with self._device, compat.timed(layer):
            weights, amax = self._weights(layer), self._shared_amax(amax)
            staging = quantize(self._form, weights, amax, shape.quantized_together, shape.columns, **order)
        return staging.pack(options)
