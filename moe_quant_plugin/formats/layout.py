"""The description of a packed matrix, and the tensors that hold one."""

import enum
import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moe_quant_plugin.formats.quantized import WeightType

TILE_ROWS = 16
PANEL_ROWS = 64
CHUNK_COLUMNS = 64
FP8_BLOCK = 128  # activations that share a scale
CUDA_CORE_CHOICES = ("auto", "on", "off")
ACTIVATION_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


class ScaleType(enum.Enum):
    """How group scales are stored. Each value names a struct in csrc/decode/scales.cuh."""

    NONE = "NoScale"
    HALF = "HalfScale"  # in the activation type
    MODEST = "ModestScale"  # the same for INT4 and BF16, in the range that csrc/decode/int4_by_fma.cuh needs
    E4M3 = "E4m3Scale"
    EXPONENT = "ExponentScale"  # a power of two, relative to the row's largest
    FLOAT = "FloatScale"  # FP32, applied to the sums
    FLOAT_BLOCK = "FloatBlockScale"  # the same, shared by eight rows

    @property
    def itemsize(self) -> int:
        return {"NONE": 0, "E4M3": 1, "EXPONENT": 1, "HALF": 2, "MODEST": 2}.get(self.name, 4)


@dataclass(frozen=True)
class Format:
    """The part of a layout that kernels are compiled for."""

    weight_type: WeightType
    dtype: torch.dtype
    scale_type: ScaleType
    group: int  # columns a scale: 16, 32, 64 or 128
    has_zeros: bool
    order: str = "marlin"  # of the codes' bits, or "spread", "signs" or "direct"; see marlin.py

    @property
    def groups_per_record(self) -> int:
        return max(1, CHUNK_COLUMNS // self.group)

    @property
    def scales_sums(self) -> bool:
        return self.scale_type in (ScaleType.FLOAT, ScaleType.FLOAT_BLOCK)

    @property
    def scale_bytes(self) -> int:
        """The scales' part of a record."""
        rows = 2 if self.scale_type is ScaleType.FLOAT_BLOCK else TILE_ROWS
        return round_up(rows * self.groups_per_record * self.scale_type.itemsize, 16)

    @property
    def record_bytes(self) -> int:
        return self.scale_bytes + self.has_zeros * TILE_ROWS * self.groups_per_record

    @property
    def tile_bytes(self) -> int:
        return TILE_ROWS * CHUNK_COLUMNS * self.weight_type.bits // 8

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def words(self) -> tuple[str, ...]:
        zeros = "zeros" if self.has_zeros else "sym"
        weights = f"{self.weight_type.value}_{self.order}".removesuffix("_marlin")
        return weights, self.dtype_name, self.scale_type.name.lower(), f"g{self.group}", zeros


@dataclass(frozen=True)
class Layout:
    """Everything about a packed matrix but its numbers. Ops receive it as the string `key`."""

    format: Format
    rows: int
    columns: int
    gated: bool  # gate and up rows alternate
    chunks: int  # of 64 packed columns
    records: int  # along a row; the last one serves all later chunks
    lead: int  # packed columns before column 0
    gathered: bool  # packed columns are in the order of `PackedMatrix.columns`
    rounds_to_fp8: bool = False  # large calls round their activations, on cards that multiply FP8
    notes: tuple[str, ...] = field(default=(), compare=False)  # why it takes a slower path, if it does
    rounds_to_int8: bool = False  # large calls round their activations
    fp32_sums: bool = False  # even on Turing
    cuda_core_gemm: str = "auto"  # whether it serves FP8 linear calls of few rows
    batch_invariant: bool = False  # all calls add in one order
    key: str = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        sizes = self.rows, self.columns, self.gated, self.chunks, self.records, self.lead, self.gathered
        options = self.rounds_to_fp8, self.rounds_to_int8, self.fp32_sums
        numbers = *sizes, *options, CUDA_CORE_CHOICES.index(self.cuda_core_gemm), self.batch_invariant
        object.__setattr__(self, "key", ":".join([*self.format.words, *(str(int(n)) for n in numbers)]))

    @staticmethod
    @functools.cache
    def from_key(key: str) -> "Layout":
        try:
            weights, dtype, scales, group, zeros, *numbers = key.split(":")
            rows, columns, gated, chunks, records, lead, gathered, fp8, int8, fp32, *optional = map(int, numbers)
            cores, invariant = optional or (0, 0)
            choices = CUDA_CORE_CHOICES[cores], bool(invariant)
            scale_type = ScaleType[scales.upper()]
            weights, _, order = weights.partition("_")
            kinds = WeightType(weights), ACTIVATION_DTYPES[dtype], scale_type
            orders = {"": "marlin", "spread": order, "signs": order, "direct": order}
            form = Format(*kinds, int(group[1:]), zeros == "zeros", orders[order])
        except (LookupError, ValueError):
            raise ValueError(f"{key!r} is not a layout; pass the `layout.key` of what ops.pack returned") from None
        sizes = rows, columns, bool(gated), chunks, records, lead, bool(gathered)
        return Layout(form, *sizes, bool(fp8), (), bool(int8), bool(fp32), *choices)

    @property
    def dtype(self) -> torch.dtype:
        return self.format.dtype

    @property
    def outputs(self) -> int:
        """The width of a result: a gate row and an up row make one value."""
        return self.rows // 2 if self.gated else self.rows

    @property
    def panels(self) -> int:
        return ceil_div(self.rows, PANEL_ROWS)

    @property
    def depth(self) -> int:
        """Packed columns, padding included."""
        return self.chunks * CHUNK_COLUMNS

    @property
    def code_bytes(self) -> int:
        """Bytes of one expert's codes."""
        return self.panels * PANEL_ROWS * self.depth * self.format.weight_type.bits // 8

    @property
    def scale_bytes(self) -> int:
        """Bytes of one expert's scales and zero points."""
        return self.panels * self.records * PANEL_ROWS // TILE_ROWS * self.format.record_bytes

    @property
    def description(self) -> str:
        form = self.format
        per_row = form.scale_type is ScaleType.NONE or self.records * max(form.group, CHUNK_COLUMNS) < self.depth
        words = [form.weight_type.name, "per channel" if per_row else f"in groups of {form.group}"]
        return " ".join(words + ["with zero points"] * form.has_zeros)


@dataclass(frozen=True)
class PackedMatrix:
    """E matrices as the kernels read them. Every tensor is contiguous and, but for the last, has experts first."""

    layout: Layout
    codes: Tensor  # uint8 [E, layout.code_bytes]
    scales: Tensor | None = None  # uint8 [E, layout.scale_bytes]
    row_scales: Tensor | None = None  # float32 [E, rows], in the checkpoint's row order
    columns: Tensor | None = None  # int32 [E, layout.depth]: the source of each packed column, -1 for padding
    input_scale: Tensor | None = None  # float32 [1]: the static scale of FP8 activations

    def tensors(self) -> dict[str, Tensor]:
        named = {"codes": self.codes, "scales": self.scales, "row_scales": self.row_scales, "columns": self.columns}
        named["input_scale"] = self.input_scale
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    def select(self, experts: slice) -> "PackedMatrix":
        """Some of the experts, as views."""
        tensors = {name: t if name == "input_scale" else t[experts] for name, t in self.tensors().items()}
        return PackedMatrix(self.layout, **tensors)

    def to(self, device: torch.device | str) -> "PackedMatrix":
        return PackedMatrix(self.layout, **{name: tensor.to(device) for name, tensor in self.tensors().items()})
