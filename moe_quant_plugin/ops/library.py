"""The torch.library ops and the functions that call them."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from moe_quant_plugin.formats.packed import MatrixSpec, PackedMatrix
from moe_quant_plugin.kernels.activation import SWIGLU, Activation
from moe_quant_plugin.ops import launches, reference
from moe_quant_plugin.ops.operands import Experts, Routing, check_devices, check_linear, check_moe, refuse_classes
from moe_quant_plugin.runtime.gpu import gpu

_activation = functools.cache(Activation)  # so that its checks run once, and not in every call

# Defined by schema, since torch.library.custom_op costs several times as much host time a call.
_library = torch.library.Library("moe_quant", "DEF")
_library.define(
    "linear(Tensor x, str layout, Tensor codes, Tensor? scales, Tensor? row_scales, Tensor? columns, Tensor? bias,"
    " Tensor? input_scale=None) -> Tensor"
)
_library.define(
    "moe(Tensor x, Tensor topk_weights, Tensor topk_ids, Tensor? expert_map, bool weight_on_input,"
    " str w13_layout, Tensor w13_codes, Tensor? w13_scales, Tensor? w13_row_scales, Tensor? w13_columns,"
    " str w2_layout, Tensor w2_codes, Tensor? w2_scales, Tensor? w2_row_scales, Tensor? w2_columns,"
    " Tensor? w13_bias, Tensor? w2_bias, str function, float limit, float alpha, float beta,"
    " Tensor? w13_input_scale=None, Tensor? w2_input_scale=None) -> Tensor"
)


def _flatten(packed: PackedMatrix) -> tuple:
    """A matrix as consecutive arguments of an op. Its input scale is not among them, but at the schema's end."""
    return packed.layout.key, packed.codes, packed.scales, packed.row_scales, packed.columns


def _run_linear(x: Tensor, packed: PackedMatrix, bias: Tensor | None) -> Tensor:
    check_linear(x, packed, bias)
    return launches.linear(gpu(x.get_device()), x, packed, bias) if x.is_cuda else reference.linear(x, packed, bias)


def _run_moe(x: Tensor, experts: Experts, routing: Routing) -> Tensor:
    check_moe(x, experts, routing)
    return launches.moe(gpu(x.get_device()), x, experts, routing) if x.is_cuda else reference.moe(x, experts, routing)


def _linear(
    x: Tensor,
    layout: str,
    codes: Tensor,
    scales: Tensor | None,
    row_scales: Tensor | None,
    columns: Tensor | None,
    bias: Tensor | None,
    input_scale: Tensor | None = None,
) -> Tensor:
    return _run_linear(
        x, PackedMatrix(MatrixSpec.from_key(layout), codes, scales, row_scales, columns, input_scale), bias
    )


def _moe(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    weight_on_input: bool,
    w13_layout: str,
    w13_codes: Tensor,
    w13_scales: Tensor | None,
    w13_row_scales: Tensor | None,
    w13_columns: Tensor | None,
    w2_layout: str,
    w2_codes: Tensor,
    w2_scales: Tensor | None,
    w2_row_scales: Tensor | None,
    w2_columns: Tensor | None,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    function: str,
    limit: float,
    alpha: float,
    beta: float,
    w13_input_scale: Tensor | None = None,
    w2_input_scale: Tensor | None = None,
) -> Tensor:
    w13_spec, w2_spec = MatrixSpec.from_key(w13_layout), MatrixSpec.from_key(w2_layout)
    w13 = PackedMatrix(w13_spec, w13_codes, w13_scales, w13_row_scales, w13_columns, w13_input_scale)
    w2 = PackedMatrix(w2_spec, w2_codes, w2_scales, w2_row_scales, w2_columns, w2_input_scale)
    experts = Experts(w13, w2, w13_bias, w2_bias, _activation(function, limit, alpha, beta))
    return _run_moe(x, experts, Routing(topk_weights, topk_ids, expert_map, weight_on_input))


for _backend in ("CPU", "CUDA"):
    _library.impl("linear", _linear, _backend)
    _library.impl("moe", _moe, _backend)


@torch.library.register_fake("moe_quant::linear", lib=_library)
def _linear_fake(x: Tensor, layout: str, *arguments: Any) -> Tensor:
    check_devices(x, arguments)
    return x.new_empty(*x.shape[:-1], MatrixSpec.from_key(layout).rows)


@torch.library.register_fake("moe_quant::moe", lib=_library)
def _moe_fake(x: Tensor, *arguments: Any) -> Tensor:
    check_devices(x, arguments)
    _, w2_layout, _function = (argument for argument in arguments if isinstance(argument, str))
    return x.new_empty(x.shape[0], MatrixSpec.from_key(w2_layout).rows)


_linear_op = torch.ops.moe_quant.linear.default
_moe_op = torch.ops.moe_quant.moe.default


def is_plain_call(x: Tensor) -> bool:
    """Whether nothing traces this call. It may then skip torch's dispatcher, which is a third of its host time."""
    if torch.compiler.is_compiling():
        return False
    return type(x) is Tensor and x.is_cuda and not (x.requires_grad or is_in_torch_dispatch_mode())


def linear(x: Tensor, weights: PackedMatrix, bias: Tensor | None = None) -> Tensor:
    """`x @ W.T + bias`, for x of shape [..., K]. On a GPU, call `prepare_linear` once first."""
    if not isinstance(weights, PackedMatrix):
        refuse_classes(weights=(weights, PackedMatrix))
    if is_plain_call(x):
        return _run_linear(x, weights, bias)
    return _linear_op(x, *_flatten(weights), bias, weights.input_scale)


def moe(
    x: Tensor,
    w13: PackedMatrix,
    w2: PackedMatrix,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: Activation = SWIGLU,
    expert_map: Tensor | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    weight_on_input: bool = False,
) -> Tensor:
    """Each token's weighted sum of `activation(x @ w13[e].T + w13_bias[e]) @ w2[e].T + w2_bias[e]`.

    An id that names no expert here, such as -1 or one that `expert_map` sends to -1, adds nothing. With
    `weight_on_input`, the routing weight multiplies x instead of the result. On a GPU, call `prepare_moe` once first.
    """
    if not (isinstance(w13, PackedMatrix) and isinstance(w2, PackedMatrix) and isinstance(activation, Activation)):
        refuse_classes(w13=(w13, PackedMatrix), w2=(w2, PackedMatrix), activation=(activation, Activation))
    if topk_ids.dtype is torch.int64:
        topk_ids = topk_ids.clamp(-1, 2**31 - 1).int()
    if topk_weights.dtype in (torch.float16, torch.bfloat16):
        topk_weights = topk_weights.float()
    routing = topk_weights.contiguous(), topk_ids.contiguous(), expert_map, weight_on_input
    if is_plain_call(x):
        return _run_moe(x, Experts(w13, w2, w13_bias, w2_bias, activation), Routing(*routing))
    function = activation.function, activation.limit, activation.alpha, activation.beta
    matrices = *_flatten(w13), *_flatten(w2), w13_bias, w2_bias
    return _moe_op(x, *routing, *matrices, *function, w13.input_scale, w2.input_scale)
