"""The operands of the ops, and the checks that keep a wrong one from reaching a kernel."""

from collections.abc import Iterable
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import ScaleType
from moe_quant_plugin.formats.limits import MAX_SLOTS, check_call, check_routing
from moe_quant_plugin.formats.packed import PackedMatrix
from moe_quant_plugin.kernels.activation import Activation

_EXPONENT = ScaleType.EXPONENT  # looked up once, since every call checks for it


class Experts(NamedTuple):
    """The weights of an MoE layer on this device."""

    w13: PackedMatrix
    w2: PackedMatrix
    w13_bias: Tensor | None
    w2_bias: Tensor | None
    activation: Activation


class Routing(NamedTuple):
    """The router's choices for one call. `ops.moe` documents the fields."""

    weights: Tensor
    ids: Tensor
    expert_map: Tensor | None
    weight_on_input: bool


def refuse_classes(**operands: tuple[object, type]) -> NoReturn:
    """Raises for the first operand, given as (value, class), that is not of its class."""
    name, (value, kind) = next(item for item in operands.items() if not isinstance(*item[1]))
    origin = " from ops.pack" if kind is PackedMatrix else ""
    raise TypeError(f"{name} must be a {kind.__name__}{origin}; got {type(value).__name__}")


def check_devices(first: Tensor, others: Iterable[object]) -> None:
    """For the ops' fake kernels, which torch also picks for a real call if any one of its tensors is a meta tensor.

    Without this check, such a call would return uninitialized memory.
    """
    for other in others:
        if isinstance(other, Tensor) and other.device != first.device:
            raise ValueError(f"the operands are on both {first.device} and {other.device}; move them to one device")


def expect(name: str, tensor: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> None:
    if tensor is None:
        raise ValueError(f"{name} is missing; pass every tensor that ops.pack returned")
    if tensor.dtype is not dtype or tensor.shape != shape or tensor.device != device or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous {dtype} {list(shape)} on {device}; "
            f"got {tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}"
        )


def check_packed(name: str, packed: PackedMatrix, experts: int, device: torch.device) -> None:
    layout = packed.layout
    expect(f"{name}.codes", packed.codes, torch.uint8, (experts, layout.code_bytes), device)
    address = packed.codes.data_ptr()
    if layout.records or packed.scales is not None:
        expect(f"{name}.scales", packed.scales, torch.uint8, (experts, layout.scale_bytes), device)
        address |= 0 if packed.scales is None else packed.scales.data_ptr()
    if packed.row_scales is not None or layout.format.scale_type is _EXPONENT:  # E8M0 scales need their row's
        expect(f"{name}.row_scales", packed.row_scales, torch.float32, (experts, layout.rows), device)
    if layout.gathered or packed.columns is not None:
        expect(f"{name}.columns", packed.columns, torch.int32, (experts, layout.padded_k), device)
    if packed.input_scale is not None:
        expect(f"{name}.input_scale", packed.input_scale, torch.float32, (1,), device)
    if address % 16:
        raise ValueError(f"{name}.codes and {name}.scales must start on a 16-byte boundary; clone them")


def _check_input(x: Tensor, packed: PackedMatrix) -> None:
    layout = packed.layout
    if x.dtype is not layout.format.dtype:
        raise ValueError(f"x is {x.dtype} but the weights were packed for {layout.dtype}; convert x or pack again")
    if not (shape := x.shape) or shape[-1] != layout.columns:
        raise ValueError(f"x must end in the weights' {layout.columns} columns; got {list(x.shape)}")


def check_linear(x: Tensor, packed: PackedMatrix, bias: Tensor | None) -> None:
    device = x.device
    _check_input(x, packed)
    check_packed("weights", packed, 1, device)
    if packed.layout.gated:
        raise ValueError("these weights were packed with gated=True, which only the first matrix of ops.moe may be")
    if bias is not None:
        expect("bias", bias, x.dtype, (packed.layout.rows,), device)
    check_call(x.numel() // packed.layout.columns, packed.layout.rows)


def check_moe(x: Tensor, experts: Experts, routing: Routing) -> None:
    # Each read of a tensor's attribute is a call into torch, so each is read once.
    w13, w2, ids, device = experts.w13, experts.w2, routing.ids, x.device
    x_shape, ids_shape, codes_shape = x.shape, ids.shape, w13.codes.shape
    count = codes_shape[0] if codes_shape else 1
    _check_input(x, w13)
    check_packed("w13", w13, count, device)
    check_packed("w2", w2, count, device)
    if w2.layout.gated or w2.layout.columns != w13.layout.outputs or w2.layout.format.dtype is not x.dtype:
        raise ValueError(
            f"w2 must be packed for {x.dtype} without gated=True, with w13's {w13.layout.outputs} outputs as its "
            f"columns; got {w2.layout.dtype}, gated={w2.layout.gated} and {w2.layout.columns} columns"
        )
    if experts.activation.beta and not w13.layout.gated:
        raise ValueError("the activation's beta is added to the up rows; pack w13 with gated=True or leave beta at 0")
    if experts.w13_bias is not None:
        expect("w13_bias", experts.w13_bias, x.dtype, (count, w13.layout.rows), device)
    if experts.w2_bias is not None:
        expect("w2_bias", experts.w2_bias, x.dtype, (count, w2.layout.rows), device)
    if len(x_shape) != 2 or len(ids_shape) != 2:
        raise ValueError(f"x and topk_ids must have one row a token; got {list(x_shape)} and {list(ids_shape)}")
    shape = (x_shape[0], ids_shape[1])
    check_routing(count, shape[1])
    expect("topk_ids", ids, torch.int32, shape, device)
    expect("topk_weights", routing.weights, torch.float32, shape, device)
    if routing.expert_map is not None:
        known = routing.expert_map.numel()
        if not 1 <= known <= MAX_SLOTS:
            raise ValueError(f"expert_map must have 1 to {MAX_SLOTS:,} entries, one for each global id; got {known:,}")
        expect("expert_map", routing.expert_map, torch.int32, (known,), device)
    check_call(shape[0] * shape[1], max(w13.layout.rows, w2.layout.rows))
