"""Activations as a GEMM reads them, and the launches that gather or quantize them first."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import FP8_BLOCK, Layout, ceil_div
from moe_quant_plugin.formats.packed import PackedMatrix
from moe_quant_plugin.kernels import auxiliary
from moe_quant_plugin.kernels.params import (
    GatherParams,
    InputParams,
    QuantParams,
    RoutingParams,
    SortAndQuantParams,
    SortParams,
)
from moe_quant_plugin.kernels.plans import GemmPlan
from moe_quant_plugin.runtime.device import Device


@dataclass(slots=True, kw_only=True)
class GemmInput(InputParams):
    """A GEMM's activations. It holds their tensors, or torch could reuse the memory before the GEMM is queued."""

    rows: int
    tensors: tuple[Tensor, ...]


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.cache
def rows_per_slot(slots_per_row: int) -> int:
    """1 / slots_per_row in units of 2^-31, so that a kernel finds a slot's row by a multiplication.

    That is exact while slots times `slots_per_row` stays below 2^31, which formats/limits.py ensures.
    """
    return ceil_div(2**31, slots_per_row)


def readable(device: Device, x: Tensor, layout: Layout) -> Tensor:
    """x as a matrix whose rows a kernel can read 16 bytes at a time. It is copied only if it must be."""
    if x.dim() != 2:
        x = x.reshape(-1, layout.columns)
    row_stride, column_stride = x.stride()
    is_aligned = layout.gathered or not (row_stride % 8 or x.data_ptr() % 16)  # the gather reads single values
    if column_stride == 1 and layout.columns <= row_stride < 2**31 and is_aligned:
        return x
    return device.empty(x.shape, x.dtype).copy_(x)


def prepare_input(
    device: Device,
    plan: GemmPlan,
    packed: PackedMatrix,
    x: Tensor,
    *,
    routing: RoutingParams | None = None,
    slots_per_row: int = 1,
    sort: SortParams | None = None,
    rows_in_use: int = 0,
) -> GemmInput:
    """Gathers and quantizes 16-bit activations, as far as this GEMM needs that.

    `routing` says which matrix each slot uses, if there are several. With `sort`, the quantizing launch also sorts.
    `rows_in_use` may be the address of a count on the device; later rows are then not quantized.
    """
    layout = packed.layout
    if layout.gathered:
        x = _gather(device, packed, x, routing or RoutingParams(slots=len(x)), slots_per_row)
        slots_per_row = 1
    rows, columns = x.shape
    wide = GemmInput(
        x=x.data_ptr(),
        row_bytes=2 * x.stride(0),
        columns=columns,
        lead=layout.lead,
        rows_per_slot=rows_per_slot(slots_per_row),
        rows=rows,
        tensors=(x,),
    )
    kernel = plan.quant_kernel
    if kernel is None:
        return wide

    activations, padded_k = plan.spec.activations, layout.padded_k
    if activations.has_block_scales:
        quantized, scales = empty_fp8(device, rows, padded_k)
    else:
        quantized = device.empty((rows, padded_k), torch.uint8 if activations.is_fp8 else torch.int8)
        scales = device.empty((rows, 1), torch.float32)
    quant = QuantParams(
        input=wide,
        quantized=quantized.data_ptr(),
        scales=scales.data_ptr(),
        static_scale=address(packed.input_scale),
        rows_in_use=rows_in_use,
        rows=rows,
        segments=quantized.shape[1] // auxiliary.QUANT_SEGMENT,
    )
    blocks = auxiliary.quant_blocks(kernel, plan.spec, rows, padded_k)
    if sort is None:
        device.launch(kernel, (blocks, 1, 1), kernel.params.pack(quant))
    else:
        blocks += auxiliary.sort_blocks(sort.routing.experts)
        device.launch(kernel, (blocks, 1, 1), kernel.params.pack(SortAndQuantParams(sort=sort, quant=quant)))
    return quantized_input(quantized, scales, slots_per_row)


def _gather(device: Device, packed: PackedMatrix, x: Tensor, routing: RoutingParams, slots_per_row: int) -> Tensor:
    """A row for each slot, with its columns in the order of that slot's matrix."""
    slots, padded_k = x.shape[0] * slots_per_row, packed.layout.padded_k
    gathered = device.empty((slots, padded_k), x.dtype)
    params = GatherParams(
        routing=routing,
        x=x.data_ptr(),
        columns=address(packed.columns),
        out=gathered.data_ptr(),
        x_stride=x.stride(0),
        padded_k=padded_k,
        slots_per_row=slots_per_row,
    )
    device.launch(auxiliary.GATHER, (slots, 1, 1), auxiliary.GATHER.params.pack(params))
    return gathered


def quantized_input(x: Tensor, scales: Tensor, slots_per_row: int = 1) -> GemmInput:
    """Contiguous 8-bit activations, with scales of [rows, blocks] or [groups, rows, blocks] and any strides."""
    *_, group_rows, width = x.shape
    group_stride, row_stride, block_stride = (0, *scales.stride())[-3:]
    return GemmInput(
        x=x.data_ptr(),
        row_bytes=width,
        columns=width // 2,  # the loaders move two 8-bit values as one 16-bit column
        lead=0,
        rows_per_slot=rows_per_slot(slots_per_row),
        scales=scales.data_ptr(),
        group_rows=group_rows,
        scale_group_stride=group_stride,
        scale_row_stride=row_stride,
        scale_block_stride=block_stride,
        rows=x.numel() // width,
        tensors=(x, scales),
    )


def empty_fp8(device: Device, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Memory for FP8 activations, padded to whole blocks, and for their block scales."""
    blocks = ceil_div(columns, FP8_BLOCK)
    return device.empty((rows, blocks * FP8_BLOCK), torch.uint8), device.empty((rows, blocks), torch.float32)
