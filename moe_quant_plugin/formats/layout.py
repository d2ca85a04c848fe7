"""Where the bytes of a packed matrix lie. marlin.py draws them bit by bit."""

import enum
from dataclasses import dataclass
from functools import cached_property

import torch

from moe_quant_plugin.formats.quantized import WeightType

TILE_ROWS = 16  # of one MMA's weight operand
PANEL_ROWS = 64  # four tiles: the weight operand of one wgmma
CHUNK_COLUMNS = 64  # the unit in which main loops advance along K
FP8_BLOCK = 128  # FP8 activations that share a scale
ACTIVATION_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return -(-a // b) * b


class ScaleType(enum.Enum):
    """How group scales are stored. Each value names a struct in csrc/dequant/scales.cuh."""

    NONE = "NoScale"
    HALF = "HalfScale"  # in the activations' 16-bit type
    BOUNDED = "BoundedScale"  # BF16 scales of INT4 codes, all in the range that csrc/dequant/int4_by_fma.cuh needs
    E4M3 = "E4m3Scale"
    EXPONENT = "ExponentScale"  # a power of two, relative to the row's largest
    FLOAT = "FloatScale"  # FP32, which multiplies the accumulators and not the weights
    FLOAT_BLOCK = "FloatBlockScale"  # the same, shared by eight rows

    @property
    def itemsize(self) -> int:
        return {"NONE": 0, "E4M3": 1, "EXPONENT": 1, "HALF": 2, "BOUNDED": 2}.get(self.name, 4)


@dataclass(frozen=True)
class Format:
    """The part of a layout that kernels are compiled for. Sizes are launch parameters instead."""

    weight_type: WeightType
    dtype: torch.dtype  # of the activations, the bias and the result
    scale_type: ScaleType
    group: int  # columns that share a scale: 16, 32, 64 or 128
    has_zeros: bool
    order: str = "marlin"  # of the codes' bits: "marlin", "spread", "signs" or "direct", as marlin.py draws them

    @property
    def groups_per_record(self) -> int:
        return max(1, CHUNK_COLUMNS // self.group)

    @property
    def chunks_per_record(self) -> int:
        return max(1, self.group // CHUNK_COLUMNS)

    @property
    def has_fp32_scales(self) -> bool:
        """Such scales cannot multiply 16-bit weights exactly, so the main loop promotes each group's accumulators."""
        return self.scale_type in (ScaleType.FLOAT, ScaleType.FLOAT_BLOCK)

    @property
    def scale_bytes(self) -> int:
        """Of the scales in one record, padded for 16-byte copies."""
        rows = 2 if self.scale_type is ScaleType.FLOAT_BLOCK else TILE_ROWS
        return round_up(rows * self.groups_per_record * self.scale_type.itemsize, 16)

    @property
    def record_bytes(self) -> int:
        """Of one record: a tile's scales and zero points for one chunk, or for two if the group is 128."""
        return self.scale_bytes + self.has_zeros * TILE_ROWS * self.groups_per_record

    @property
    def tile_bytes(self) -> int:
        """Of the codes of one tile and one chunk."""
        return TILE_ROWS * CHUNK_COLUMNS * self.weight_type.bits // 8

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def words(self) -> tuple[str, ...]:
        """What names this format in a kernel's name."""
        zeros = "zeros" if self.has_zeros else "sym"
        weights = f"{self.weight_type.value}_{self.order}".removesuffix("_marlin")
        return weights, self.dtype_name, self.scale_type.name.lower(), f"g{self.group}", zeros


@dataclass(frozen=True)
class Layout:
    """The format and the sizes of a packed matrix, which fix the place of every byte.

    Every call checks its tensors against the derived sizes, so those are cached.
    """

    format: Format
    rows: int  # N
    columns: int  # K
    gated: bool  # gate and up rows alternate
    chunks: int  # of packed columns, padding included
    records: int  # along a row; the last one also serves all later chunks
    lead: int  # packed columns of padding before column 0
    gathered: bool  # the packed columns are permuted, as `PackedMatrix.columns` says

    @property
    def dtype(self) -> torch.dtype:
        return self.format.dtype

    @property
    def outputs(self) -> int:
        """The width of a result: a gate row and an up row make one value."""
        return self.rows // 2 if self.gated else self.rows

    @property
    def padded_k(self) -> int:
        """Packed columns, padding included."""
        return self.chunks * CHUNK_COLUMNS

    @cached_property
    def panels(self) -> int:
        return ceil_div(self.rows, PANEL_ROWS)

    @cached_property
    def code_bytes(self) -> int:
        """Bytes of one expert's codes."""
        return self.panels * PANEL_ROWS * self.padded_k * self.format.weight_type.bits // 8

    @cached_property
    def scale_bytes(self) -> int:
        """Bytes of one expert's scales and zero points."""
        return self.panels * self.records * PANEL_ROWS // TILE_ROWS * self.format.record_bytes

    @property
    def description(self) -> str:
        form = self.format
        per_row = form.scale_type is ScaleType.NONE or self.records * max(form.group, CHUNK_COLUMNS) < self.padded_k
        words = [form.weight_type.name, "per channel" if per_row else f"in groups of {form.group}"]
        return " ".join(words + ["with zero points"] * form.has_zeros)
