"""Activations as a GEMM reads them, and the launches that gather or round them first."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import FP8_BLOCK, Layout, PackedMatrix, ceil_div
from moe_quant_plugin.kernels import specs
from moe_quant_plugin.kernels.dispatch import Gemm, rounding_blocks
from moe_quant_plugin.runtime.kernel import Device

Fields = tuple[float, ...]  # the members of a parameter struct

_NO_SCALES = (0, 1, 0, 0, 0)


class Input(NamedTuple):
    """Two 8-bit values count as one column."""

    values: Tensor
    rows: int
    columns: int
    row_bytes: int
    lead: int
    slots_per_row: int
    scales: Tensor | None = None  # [rows, blocks] or [groups, rows, blocks]

    @property
    def fields(self) -> Fields:
        """Those of Input in csrc/mainloop/operands.cuh."""
        values, _, columns, row_bytes, lead, slots_per_row, scales = self
        # The kernel divides by multiplying, which is exact while slots times the divisor stays below 2^31.
        first = values.data_ptr(), row_bytes, columns, lead, ceil_div(2**31, slots_per_row)
        if scales is None:
            return first + _NO_SCALES
        return *first, scales.data_ptr(), values.shape[-2], *(0, *scales.stride())[-3:]


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def readable(device: Device, x: Tensor, layout: Layout) -> Tensor:
    """x as rows that a kernel can read, copied only if it must be."""
    if x.dim() != 2:
        x = x.reshape(-1, layout.columns)
    row_stride, column_stride = x.stride()
    is_aligned = layout.gathered or not (row_stride % 8 or x.data_ptr() % 16)
    if column_stride == 1 and layout.columns <= row_stride < 2**31 and is_aligned:
        return x
    return device.empty(x.shape, x.dtype).copy_(x)


def sorting_blocks(packed: PackedMatrix) -> int:
    return ceil_div(packed.codes.shape[0], specs.SORTED_EXPERTS)


def consecutive(slots: int) -> Fields:
    """A Routing without ids, in which each expert has so many slots in a row."""
    return 0, 0, slots, 0, 0, 0


def prepare_input(
    device: Device, x: Tensor, slots_per_row: int, packed: PackedMatrix, routing: Fields, gemm: Gemm, sort: Fields = ()
) -> Input:
    """Gathers and rounds 16-bit activations, if the GEMM needs that.

    With the parameters of a `sort`, the launch that rounds does that too.
    """
    layout = packed.layout
    if layout.gathered:
        gathered = device.empty((x.shape[0] * slots_per_row, layout.depth), x.dtype)
        addresses = x.data_ptr(), address(packed.columns), gathered.data_ptr()
        params = specs.GATHER_PARAMS.pack(*routing, *addresses, x.stride(0), layout.depth, slots_per_row)
        device.launch(specs.GATHER, (len(gathered), 1, 1), params)
        x, slots_per_row = gathered, 1
    rows, columns = x.shape
    wide = Input(x, rows, columns, 2 * x.stride(0), layout.lead, slots_per_row)
    if gemm.rounding is None:
        return wide
    if gemm.role.activations == "fp8":
        rounded, scales = empty_fp8(device, rows, layout.depth)
    else:
        rounded = device.empty((rows, layout.depth), torch.uint8 if gemm.role.fp8 else torch.int8)
        scales = device.empty((rows, 1), torch.float32)
    rest = rounded.data_ptr(), scales.data_ptr(), address(packed.input_scale), rows, rounded.shape[1] // 32
    params = (specs.SORT_AND_ROUND_PARAMS if sort else specs.ROUNDING_PARAMS).pack(*sort, *wide.fields, *rest)
    blocks = rounding_blocks(gemm, rows, layout.depth) + (sorting_blocks(packed) if sort else 0)
    device.launch(gemm.rounding, (blocks, 1, 1), params)
    return byte_input(rounded, scales, slots_per_row)


def byte_input(x: Tensor, scales: Tensor, slots_per_row: int = 1) -> Input:
    """Contiguous 8-bit rows."""
    width = x.shape[-1]
    return Input(x, x.numel() // width, width // 2, width, 0, slots_per_row, scales)


def empty_fp8(device: Device, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    blocks = ceil_div(columns, FP8_BLOCK)
    return device.empty((rows, blocks * FP8_BLOCK), torch.uint8), device.empty((rows, blocks), torch.float32)
