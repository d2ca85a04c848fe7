"""Random quantized matrices, each with its weights in float64, computed here from the formats' definitions."""

from dataclasses import dataclass

import torch

from moe_quant_plugin.ops import QuantizedMatrix, WeightType

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def minifloat(codes, exponent_bits, mantissa_bits):
    codes = codes.long()
    mantissa = (codes % 2**mantissa_bits).double() / 2**mantissa_bits
    exponent = (codes >> mantissa_bits) % 2**exponent_bits
    sign = 1 - 2 * (codes >> (exponent_bits + mantissa_bits))
    return sign * (mantissa + (exponent > 0)) * 2.0 ** (exponent.clamp(min=1) - 2 ** (exponent_bits - 1) + 1).double()


def build(kind, codes, scales=None, *, zeros=None, row_scales=None, group=None, offset=0, index=None):
    """A QuantizedMatrix from one code an element, and its float64 weights. NVFP4 scales are given as bytes."""
    experts, _, columns = codes.shape
    codes = codes.to(torch.uint8)
    groups = ((torch.arange(columns) + offset) // (group or columns)).expand(experts, -1) if index is None else index
    groups = groups.long().to(codes.device)[:, None].expand(codes.shape)
    if kind in ("int4", "int8"):
        values = codes.double() - ({"int4": 8, "int8": 128}[kind] if zeros is None else zeros.gather(2, groups))
    else:
        values = minifloat(codes, 4, 3) if kind in ("fp8", "mxfp8") else minifloat(codes, 2, 1)
    if kind == "nvfp4":
        values *= minifloat(scales, 4, 3).gather(2, groups)
        scales = scales.view(torch.float8_e4m3fn)
    elif scales is not None:
        values *= (2.0 ** (scales.double() - 127) if kind[:2] == "mx" else scales.double()).gather(2, groups)
    if row_scales is not None:
        values *= row_scales.double()[..., None]
    if kind.endswith("4"):
        even = torch.nn.functional.pad(codes, (0, columns % 2))
        codes = even[..., 0::2] + 16 * even[..., 1::2]
    matrix = QuantizedMatrix(
        weight_type=WeightType(kind),
        columns=columns,
        codes=codes,
        scales=scales,
        zeros=zeros,
        row_scales=row_scales,
        group_size=group,
        group_offset=offset,
        group_index=None if index is None else index.int(),
    )
    return matrix, values


@dataclass(frozen=True)
class Scheme:
    """A way of quantizing, and the activation type it is used with."""

    kind: str
    dtype: torch.dtype
    group: int | None = None
    zeros: bool = False
    scale_dtype: torch.dtype | None = None  # the activation type if None
    block_rows: int = 1
    offset: int = 0
    shuffled: bool = False
    unruly: bool = False  # 8-bit scales that are negative, or far apart

    def __str__(self):
        words = [self.kind, str(self.dtype)[6:], f"g{self.group}" if self.group else "channel"]
        extras = {
            "zeros": self.zeros,
            f"{str(self.scale_dtype)[6:]}scales": self.scale_dtype,
            "block": self.block_rows > 1,
            f"offset{self.offset}": self.offset,
            "shuffled": self.shuffled,
            "unruly": self.unruly,
        }
        return "-".join(words + [word for word, present in extras.items() if present])

    @property
    def roundings(self):
        """How often a weight is rounded to the activation type on its way to the tensor cores."""
        if self.kind not in ("int4", "int8") or self.group is None or self.scale_dtype == FP32:
            return 0
        return 2 if (self.scale_dtype, self.dtype) == (FP16, BF16) else 1

    def random(self, experts, rows, columns, seed=0):
        """Weights of about columns ** -0.5, so that sums stay near 1."""
        generator = torch.Generator().manual_seed(seed)

        def integers(low, high, *shape):
            return torch.randint(low, high, shape, generator=generator).to(torch.uint8)

        def floats(size, *shape):
            signs = 2.0 * integers(0, 2, *shape) - 1
            return (0.5 + torch.rand(shape, generator=generator)) * signs * size / columns**0.5

        top = 256 if self.kind.endswith("8") else 16
        codes = integers(0, top, experts, rows, columns)
        if self.kind in ("fp8", "mxfp8"):
            codes[codes % 128 == 127] = 0  # NaN
        groups = -(-(columns + self.offset) // self.group) if self.group else 1
        shape = (experts, rows, groups)
        index = row_scales = None
        if self.shuffled:  # the columns that one of two ranks would get
            orders = [torch.randperm(2 * columns, generator=generator)[:columns] for _ in range(experts)]
            index = torch.stack(orders) // self.group
            shape = (experts, rows, -(-2 * columns // self.group))
        if self.kind == "nvfp4":
            scales, row_scales = integers(0, 127, *shape), floats(1 / 300, experts, rows)
            if self.unruly:
                scales += 128 * integers(0, 2, *shape)
        elif self.kind in ("mxfp4", "mxfp8"):
            scales = integers(0, 5, *shape) + ({"mxfp4": 122, "mxfp8": 117}[self.kind] - columns.bit_length() // 2)
            if self.unruly:
                scales -= 40 * integers(0, 2, *shape)
        else:
            size = {"int4": 0.2, "int8": 0.012, "fp8": 0.01}[self.kind]
            blocks = floats(size, experts, -(-rows // self.block_rows), shape[2])
            scales = blocks.repeat_interleave(self.block_rows, 1)[:, :rows].to(self.scale_dtype or self.dtype)
        zeros = integers(0, top, *shape) if self.zeros else None
        grouping = dict(group=self.group, offset=self.offset, index=index)
        return build(self.kind, codes, scales, zeros=zeros, row_scales=row_scales, **grouping)


def random_fp4(groups, rows, columns, scale, codes=None, exponents=None):
    """Codes and scales as the grouped GEMM takes them, and the weights in float64."""
    generator = torch.Generator().manual_seed(groups + rows + columns)
    codes = torch.randint(0, 16, (groups, rows, columns), generator=generator) if codes is None else codes
    if scale == "fp32":
        scales = torch.randn(groups, rows, columns // 128, generator=generator) / 100
        factors = scales.double().repeat_interleave(128, -1)
    else:
        if exponents is None:
            exponents = torch.randint(118, 123, (groups, rows, columns // 32), generator=generator)
        scales = exponents.to(torch.uint8)
        factors = (2.0 ** (exponents.double() - 127)).repeat_interleave(32, -1)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), scales, minifloat(codes, 2, 1) * factors


def fp8_rows(rows, columns):
    """Random E4M3 activations, their scales, and their values in float64."""
    generator = torch.Generator().manual_seed(rows + columns)
    a = (100 * torch.randn(rows, columns, generator=generator)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (0.5 + torch.rand(rows, columns // 128, generator=generator)) / 100
    return a, scales, minifloat(a.view(torch.uint8), 4, 3) * scales.double().repeat_interleave(128, -1)
