"""The canonical form that every checkpoint dialect is read into and every layout is packed from."""

import enum
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moe_quant_plugin.formats.limits import check_matrix

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_FLOAT_SCALES = (torch.float16, torch.bfloat16, torch.float32)
_TENSORS = ("codes", "scales", "zeros", "row_scales", "group_index")


class WeightType(enum.Enum):
    """What one code means."""

    INT4 = "int4"  # unsigned, less a zero point
    INT8 = "int8"
    FP8 = "fp8"  # E4M3
    NVFP4 = "nvfp4"  # E2M1 with E4M3 scales
    MXFP4 = "mxfp4"  # E2M1 with E8M0 scales
    MXFP8 = "mxfp8"  # E4M3 with E8M0 scales

    @property
    def bits(self) -> int:
        return 8 if self is WeightType.INT8 or self.is_e4m3 else 4

    @property
    def is_integer(self) -> bool:
        return self in (WeightType.INT4, WeightType.INT8)

    @property
    def is_e4m3(self) -> bool:
        return self in (WeightType.FP8, WeightType.MXFP8)

    @property
    def has_e8m0_scales(self) -> bool:
        return self in (WeightType.MXFP4, WeightType.MXFP8)

    @property
    def scale_dtypes(self) -> tuple[torch.dtype, ...]:
        """The dtypes that group scales may have. E8M0 scales are given as their bytes."""
        if self.has_e8m0_scales:
            return (torch.uint8,)
        return (torch.float8_e4m3fn,) if self is WeightType.NVFP4 else _FLOAT_SCALES


@dataclass(frozen=True, kw_only=True)
class QuantizedMatrix:
    """E matrices of N rows and K columns, used as `x @ W[e].T`. A linear layer has E = 1.

        W[e, n, k] = (value(codes[e, n, k]) - zeros[e, n, g]) * scales[e, n, g] * row_scales[e, n]

    Column k is in group g = group_index[e, k] or, without that, g = (k + group_offset) // group_size.
    The tensors may be views with any strides, expanded ones included.

    Attributes:
        columns: K.
        codes: uint8 [E, N, ceil(K * bits / 8)]. Of two 4-bit codes, the even column's is the low nibble.
        scales: [E, N, G], in one of `weight_type.scale_dtypes`; None where rows have no groups.
        group_size: None for one group a row.
        group_offset: How many columns of the first group lie before column 0, in a slice that cuts it.
        group_index: int32 [E, K], for activation order.
        zeros: uint8 [E, N, G], integer types only. None means 2 ** (bits - 1).
        row_scales: float32 [E, N]: per-channel, per-tensor and global scales.
    """

    weight_type: WeightType
    columns: int
    codes: Tensor
    scales: Tensor | None = None
    group_size: int | None = None
    group_offset: int = 0
    group_index: Tensor | None = None
    zeros: Tensor | None = None
    row_scales: Tensor | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.weight_type, WeightType):
            raise TypeError(f"weight_type must be a WeightType, such as WeightType.INT4; got {self.weight_type!r}")
        if self.codes.dim() != 3 or 0 in self.codes.shape:
            raise ValueError(f"codes must be [experts, rows, bytes] and not empty; got {list(self.codes.shape)}")
        check_matrix(self.experts, self.rows, self.columns)
        if self.group_size is not None and self.group_size < 1:
            raise ValueError(f"group_size must be positive, or None for one group a row; got {self.group_size}")
        if not 0 <= self.group_offset < (self.group_size or 1):
            raise ValueError(f"group_offset {self.group_offset} must lie inside a group of {self.group_size}")
        if self.zeros is not None and not self.weight_type.is_integer:
            raise ValueError(f"{self.weight_type.value} weights have no zero points; leave zeros out")
        grouped = self.group_size is not None or self.group_index is not None
        if self.scales is None and (grouped or self.zeros is not None):
            raise ValueError("group_size, group_index and zeros describe groups, so they need scales")
        matrix = (self.experts, self.rows)
        self._expect("codes", (torch.uint8,), (*matrix, -(-self.columns * self.weight_type.bits // 8)))
        self._expect("scales", self.weight_type.scale_dtypes, (*matrix, self.groups))
        self._expect("zeros", (torch.uint8,), (*matrix, self.groups))
        self._expect("row_scales", (torch.float32,), matrix)
        self._expect("group_index", (torch.int32,), (self.experts, self.columns))

    def _expect(self, name: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]) -> None:
        tensor = getattr(self, name)
        if tensor is None or (tensor.dtype in dtypes and tensor.shape == shape and tensor.device == self.codes.device):
            return
        raise ValueError(
            f"{name} must be {' or '.join(map(str, dtypes))} {list(shape)} on {self.codes.device}; "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )

    @property
    def experts(self) -> int:
        return self.codes.shape[0]

    @property
    def rows(self) -> int:
        return self.codes.shape[1]

    @property
    def groups(self) -> int:
        if self.group_index is not None and self.scales is not None and self.scales.dim():
            return max(1, self.scales.shape[-1])
        return 1 if self.group_size is None else -(-(self.columns + self.group_offset) // self.group_size)

    def select(self, experts: slice) -> "QuantizedMatrix":
        """Some of the experts, as views."""
        return replace(self, **{name: t[experts] for name in _TENSORS if (t := getattr(self, name)) is not None})

    def to(self, device: torch.device | str) -> "QuantizedMatrix":
        return replace(self, **{name: t.to(device) for name in _TENSORS if (t := getattr(self, name)) is not None})

    def column_groups(self) -> Tensor:
        """The group of each column: int64 [E, K]."""
        if self.group_index is not None:
            return self.group_index.long()
        column = torch.arange(self.columns, device=self.codes.device).expand(self.experts, -1)
        return (column + self.group_offset) // (self.group_size or self.columns)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """W as [E, N, K], computed in `dtype`, which should be float32 or float64."""
        # On a GPU, gathering would end in a device fault.
        if self.group_index is not None and ((self.group_index < 0) | (self.group_index >= self.groups)).any():
            raise ValueError(f"group_index names a group that has no scale; keep it from 0 to {self.groups - 1}")
        codes = split_codes(self.codes, self.weight_type.bits)[..., : self.columns]
        group = self.column_groups()[:, None].expand(codes.shape)
        if self.weight_type.is_integer:
            zeros = 2 ** (self.weight_type.bits - 1) if self.zeros is None else self.zeros.gather(-1, group)
            weights = codes.to(dtype) - zeros
        elif self.weight_type.is_e4m3:
            weights = codes.view(torch.float8_e4m3fn).to(dtype)
        else:
            weights = torch.tensor(E2M1_VALUES, dtype=dtype, device=codes.device)[codes.int()]
        if self.scales is not None:
            weights *= scale_values(self.scales, dtype).gather(-1, group)
        return weights if self.row_scales is None else weights * self.row_scales[..., None]


def scale_values(scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Group scales as numbers. Bytes are E8M0."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float().to(dtype)


def split_codes(codes: Tensor, bits: int) -> Tensor:
    """Packed bytes to one code a byte."""
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def join_codes(codes: Tensor, bits: int) -> Tensor:
    """One code a byte to packed bytes. An odd last column gets a zero neighbour."""
    if bits == 8:
        return codes
    codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | (codes[..., 1::2] << 4)
