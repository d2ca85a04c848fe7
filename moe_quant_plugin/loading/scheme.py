"""How one matrix is stored: its tensors, their shapes, and the way from each to the canonical form."""

import enum
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import ceil_div
from moe_quant_plugin.formats.quantized import WeightType, join_codes, scale_values, split_codes
from moe_quant_plugin.loading.headers import Header, Module

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_SCALE_DTYPES = {
    WeightType.FP8: (*_FLOATS, *_E8M0),
    WeightType.NVFP4: (torch.float8_e4m3fn,),
    WeightType.MXFP4: _E8M0,
    WeightType.MXFP8: _E8M0,
}

# Tensors beside a matrix that have no part in its product with 16-bit activations.
INPUT_SCALES = ("input_scale", "activation_scale")
UNUSED = (*INPUT_SCALES, "input_global_scale", "input_zero_point", "weight_shape")
KV_SCALES = ("k_scale", "v_scale", "q_scale", "kv_scale", "output_scale")


class TensorKind(enum.Enum):
    """What a tensor holds. Each value names the field of Scheme that gives its suffix."""

    CODES = "codes"
    SCALES = "scales"
    ZEROS = "zeros"
    GLOBAL_SCALE = "global_scale"
    GROUP_INDEX = "group_index"
    INPUT_SCALE = "input_scale"


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """A matrix of N rows and K columns, stored as codes [N, K] with scales [row blocks, groups].

    Dialects that transpose or pack differently override `shape`, `size` and the `read_` methods.

    Attributes:
        group_size: Columns a scale; None for all of them.
        block_rows: Rows a scale; None for all of them.
        symmetric: Every zero point is 2 ** (bits - 1), whether or not a tensor says so.
        reordered: The group index may put any column in any group.
        activations: What the config says that this matrix is meant to be used with.
        input_scale: The suffix of FP8 activations' static scale. Loading does not require that tensor.
        scale_dtype: None for the model's dtype.
    """

    weight_type: WeightType
    codes: str = "weight"
    scales: str = "weight_scale"
    zeros: str | None = None
    global_scale: str | None = None
    group_index: str | None = None
    group_size: int | None = None
    block_rows: int | None = 1
    symmetric: bool = True
    reordered: bool = False
    activations: ActivationFormat = field(default=ActivationFormat.A16, compare=False)
    input_scale: str | None = field(default=None, compare=False)
    scale_dtype: torch.dtype | None = field(default=None, compare=False)

    optional: ClassVar[tuple[str, ...]] = UNUSED  # suffixes that may come with no part in the matrix
    is_transposed: ClassVar[bool] = False  # every tensor has N last
    has_a_byte_per_code: ClassVar[bool] = False  # even if that is twice the code's bits

    def __str__(self) -> str:
        if self.block_rows is None:
            grain = "per tensor"
        elif self.block_rows > 1:
            grain = f"in blocks of {self.block_rows}x{self.group_size}"
        else:
            grain = f"in groups of {self.group_size}" if self.group_size else "per channel"
        extras = [" with zero points"] * (not self.symmetric) + [" in activation order"] * self.reordered
        return f"{self.weight_type.name} {grain}{''.join(extras)}"

    @property
    def suffixes(self) -> dict[TensorKind, str]:
        """Of the tensors that make up the matrix."""
        return {
            kind: name
            for kind in TensorKind
            if kind is not TensorKind.INPUT_SCALE and (name := getattr(self, kind.value))
        }

    @property
    def kinds(self) -> dict[str, TensorKind | None]:
        """Every suffix that may come, with what its tensor holds, or None if nothing that we use."""
        static = dict.fromkeys(INPUT_SCALES if self.input_scale else (), TensorKind.INPUT_SCALE)
        return dict.fromkeys(self.optional) | static | {suffix: kind for kind, suffix in self.suffixes.items()}

    @property
    def has_scalar_scale(self) -> bool:
        """Whether one number scales the whole matrix, so that each part of a fused layer has its own."""
        return self.block_rows is None or self.global_scale is not None

    def with_fp8_activations(self, *, declared: bool = True, static: bool = False) -> "Scheme":
        is_static = declared and static and self.weight_type is WeightType.FP8
        activations = ActivationFormat.FP8 if declared else ActivationFormat.A16
        return replace(self, activations=activations, input_scale="input_scale" if is_static else None)

    def with_int8_activations(self) -> "Scheme":
        """They get a dynamic scale for each token, whatever static one the checkpoint has."""
        return replace(self, activations=ActivationFormat.INT8)

    def as_loaded(self) -> "Scheme":
        """The scheme of the tensors that reach a layer, which vLLM may have rewritten on their way."""
        return self

    def groups(self, columns: int) -> int:
        return ceil_div(columns, self.group_size) if self.group_size else 1

    def dtypes(self, kind: TensorKind) -> tuple[torch.dtype, ...]:
        if kind is TensorKind.SCALES:
            return _SCALE_DTYPES.get(self.weight_type, _FLOATS)
        if kind is TensorKind.GLOBAL_SCALE:
            return _FLOATS
        if kind is TensorKind.GROUP_INDEX:
            return (torch.int32, torch.int64)
        if self.weight_type.is_integer:
            return (torch.int32,)
        return (torch.float8_e4m3fn,) if self.weight_type.is_e4m3 else (torch.uint8, torch.int8)

    def shape(self, kind: TensorKind, rows: int, columns: int) -> tuple[int, ...]:
        bits = self.weight_type.bits
        return {
            TensorKind.CODES: (rows, ceil_div(columns * bits, self._word_bits)),
            TensorKind.SCALES: (ceil_div(rows, self.block_rows) if self.block_rows else 1, self.groups(columns)),
            TensorKind.ZEROS: (ceil_div(rows * bits, 32), self.groups(columns)),
            TensorKind.GLOBAL_SCALE: (),
            TensorKind.GROUP_INDEX: (columns,),
        }[kind]

    def size(self, first: int, second: int) -> tuple[int, int]:
        """Rows and columns, from the shape of the codes."""
        return first, second * self._word_bits // self.weight_type.bits

    @property
    def _word_bits(self) -> int:
        return 32 if self.weight_type.is_integer else 8

    def misfit(self, kind: TensorKind, header: Header, rows: int, columns: int) -> str | None:
        """Why this is not that tensor of such a matrix. Tools differ in the axes of length 1 that scales have."""
        shape, dtypes = self.shape(kind, rows, columns), self.dtypes(kind)
        same = header.shape == shape if kind is TensorKind.CODES else _squeeze(header.shape) == _squeeze(shape)
        if same and header.dtype in dtypes:
            return None
        expected = Header(" or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes), shape)
        return f"{self.suffixes[kind]} is {header}, but {self} of {rows} rows and {columns} columns needs {expected}"

    def missing(self, module: Module) -> list[str]:
        return [suffix for suffix in self.suffixes.values() if suffix not in module]

    def unknown(self, module: Module) -> list[str]:
        known = {*self.kinds, *KV_SCALES, "bias"}
        return [suffix for suffix in module if suffix not in known]

    def misfits(self, module: Module) -> list[str]:
        """Why a module's tensors are not of this scheme. Each reason starts with a suffix."""
        suffixes = self.suffixes
        faults = [f"{suffix} is missing" for suffix in self.missing(module)]
        faults += [f"{suffix} has no meaning in {self}" for suffix in self.unknown(module)]
        if self.codes not in module:
            return faults
        if len(module[self.codes].shape) != 2 or 0 in module[self.codes].shape:
            return [f"{self.codes} is {module[self.codes]}, which is not a matrix", *faults]
        size = self.size(*module[self.codes].shape)
        found = (self.misfit(kind, module[suffix], *size) for kind, suffix in suffixes.items() if suffix in module)
        return faults + [fault for fault in found if fault]

    def read_codes(self, tensor: Tensor, rows: slice, columns: slice, device: torch.device) -> Tensor:
        """Some rows and columns as canonical bytes. Those that need rearranging go to `device` for it."""
        return self._cut(as_bytes(tensor[rows]), columns)

    def _cut(self, codes: Tensor, columns: slice, first: int = 0) -> Tensor:
        """Some columns of canonical bytes that begin at column `first`."""
        bits, start, stop = self.weight_type.bits, columns.start - first, columns.stop - first
        codes = codes[:, start * bits // 8 : ceil_div(stop * bits, 8)]
        return join_codes(split_codes(codes, bits)[:, 1 : 1 + stop - start], bits) if start * bits % 8 else codes

    def read_scales(self, tensor: Tensor) -> Tensor:
        """Scales [row blocks, groups], in one of the weight type's scale dtypes."""
        if tensor.dtype not in _E8M0:
            return tensor
        exponents = tensor.view(torch.uint8)
        return exponents if self.weight_type.has_e8m0_scales else scale_values(exponents)

    def read_zeros(self, tensor: Tensor) -> Tensor:
        """Zero points as uint8 [N or a few more, groups]."""
        return split_codes(as_bytes(tensor.T), self.weight_type.bits).T

    def read_global_scale(self, tensor: Tensor) -> Tensor:
        """The float32 factor of every weight."""
        return tensor.float()

    def check_symmetry(self, zeros: Tensor, rows: int) -> str | None:
        """Refuse stored zero points that contradict a symmetric scheme. Returns a note for the summary, if any."""
        if not bool((self.read_zeros(zeros)[:rows] == 2 ** (self.weight_type.bits - 1)).all()):
            raise ValueError(f"{self.zeros} is not symmetric, though the config says so; correct the config")
        return None


def as_bytes(words: Tensor) -> Tensor:
    """A matrix's bytes, row by row. They are little-endian, so fields packed low first keep their order."""
    if words.element_size() == 1:
        return words.view(torch.uint8)
    flat = words.contiguous().as_strided((words.numel(),), (1,))  # a lone word is contiguous at any stride
    return flat.view(torch.uint8).view(len(words), -1)


def _squeeze(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


MXFP4 = Scheme(weight_type=WeightType.MXFP4, group_size=32)
MXFP8 = Scheme(weight_type=WeightType.MXFP8, group_size=32)
NVFP4 = Scheme(weight_type=WeightType.NVFP4, group_size=16, global_scale="weight_scale_2")
FP8_PER_TENSOR = Scheme(weight_type=WeightType.FP8, block_rows=None)
FP8_PER_CHANNEL = Scheme(weight_type=WeightType.FP8)


def fp8_blocks(rows: int, columns: int, scales: str = "weight_scale") -> Scheme:
    return Scheme(weight_type=WeightType.FP8, scales=scales, block_rows=rows, group_size=columns)


# Tensors whose names, dtypes and shapes leave no doubt, whichever tool's config stands beside them.
SELF_EVIDENT = (
    *(
        replace(scheme, scales=scales)
        for scheme in (FP8_PER_TENSOR, FP8_PER_CHANNEL, fp8_blocks(128, 128), MXFP8)
        for scales in ("weight_scale", "weight_scale_inv")
    ),
    *(replace(scheme, codes=codes) for scheme in (NVFP4, MXFP4) for codes in ("weight", "weight_packed")),
    replace(MXFP4, scales="weight_scale_inv"),
)
