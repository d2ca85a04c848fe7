"""One small call to each kind of kernel that a card has, compared with the plain-torch reference on the CPU."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moe_quant_plugin import ops
from moe_quant_plugin.formats import marlin
from moe_quant_plugin.formats.layout import FP8_BLOCK, Layout, PackedMatrix
from moe_quant_plugin.formats.quantized import QuantizedMatrix, WeightType
from moe_quant_plugin.kernels import cards, dispatch, specs, tile_lists
from moe_quant_plugin.kernels.activation import SWIGLU
from moe_quant_plugin.kernels.specs import Role
from moe_quant_plugin.kernels.tiles import CudaCoreTile, Tile
from moe_quant_plugin.ops import launches, reference
from moe_quant_plugin.ops.operands import Experts, Routing
from moe_quant_plugin.runtime.kernel import Card, Device

_ROWS, _COLUMNS, _EXPERTS, _TOP_K = 128, 256, 3, 2
_FEW, _MANY = 3, 37  # tokens

# On a row's relative L2 error, by activation type: three or four times what rounding gives.
_LIMITS = {"float16": 0.004, "bfloat16": 0.02, "int8": 0.06, "fp8": 0.2}


class Trial(NamedTuple):
    name: str
    run: Callable[[Device], float]  # gives the worst row's error
    limit: float


def trials(card: Card) -> Iterator[Trial]:
    """Few tokens take a card's smallest tile, and many its largest, which is a wgmma one on Hopper."""
    row = cards.architecture(card.arch)
    usual = row.dtypes[-1]

    def gemm(name: str, run: Callable, kind: WeightType, dtype: torch.dtype, tokens: int, rounding: str) -> Trial:
        activations = str(dtype).removeprefix("torch.") if rounding == "16bit" else rounding
        words = f"{name}, {kind.name} x {activations}, {'few' if tokens == _FEW else 'many'} tokens"
        return Trial(words, partial(run, kind, dtype, tokens, rounding), _LIMITS[activations])

    for bits, order in specs.REPACK:
        yield Trial(f"repacking {bits}-bit codes into the {order} order", partial(_repack, bits, order), 0)
    yield Trial("a router's softmax and top-k", _route, 1e-5)
    for kind in row.weights:
        yield gemm("linear", _linear, kind, torch.float16 if kind.is_integer else usual, _FEW, "16bit")
    yield gemm("linear in activation order", partial(_linear, shuffled=True), WeightType.INT4, usual, _MANY, "16bit")
    yield gemm("linear", _linear, WeightType.INT4, usual, _MANY, "int8")
    for tokens, rounding in ((_FEW, "16bit"), (_MANY, "16bit"), (_MANY, "int8")):
        yield gemm("MoE", _moe, WeightType.INT4, usual, tokens, rounding)
    yield gemm(
        "linear on CUDA cores", partial(_linear, tile=CudaCoreTile(_FEW, 8)), WeightType.FP8, usual, _FEW, "16bit"
    )
    if cards.multiplies_fp8(card.arch, WeightType.FP8):
        yield gemm("linear", _linear, WeightType.FP8, usual, _MANY, "fp8")
        yield gemm("MoE", _moe, WeightType.FP8, usual, _MANY, "fp8")
    if row.has_wgmma:
        yield gemm("linear in parts", partial(_linear, role=specs.SPLIT), WeightType.INT4, usual, _MANY, "16bit")
        yield gemm("MoE", _moe, WeightType.MXFP4, usual, _MANY, "fp8")
        for role in (specs.CONTIGUOUS, specs.MASKED):
            yield Trial(f"{role.name} grouped GEMM, MXFP4 x fp8", partial(_grouped, role), _LIMITS["bfloat16"])


def _uniform(*shape: int) -> Tensor:
    """From 0 to 1, and the same in every run."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _matrix(kind: WeightType, experts: int, rows: int, columns: int, dtype: torch.dtype) -> QuantizedMatrix:
    """Random weights of a size that keeps sums near 1."""
    group = {WeightType.NVFP4: 16, WeightType.MXFP4: 32}.get(kind, 128)
    codes = (256 * _uniform(experts, rows, columns * kind.bits // 8)).to(torch.uint8)
    sizes = 1 + _uniform(experts, rows, columns // group)
    match kind:
        case WeightType.FP8:  # in blocks, and without the codes for NaN
            codes, scales = codes & 0xBF, sizes[:, :1].expand_as(sizes) / 16
        case WeightType.NVFP4:
            scales = (sizes / 32).to(torch.float8_e4m3fn)
        case WeightType.MXFP4:
            scales = (118 + 2 * sizes).to(torch.uint8)
        case _:
            scales = (sizes / 2 ** (kind.bits + 2)).to(dtype)
    return QuantizedMatrix(weight_type=kind, columns=columns, codes=codes, scales=scales, group_size=group)


def _tokens(count: int, dtype: torch.dtype) -> Tensor:
    return (4 * _uniform(count, _COLUMNS) - 2).to(dtype)


def _put(device: Device, tensor: Tensor) -> Tensor:
    return device.empty(tuple(tensor.shape), tensor.dtype).copy_(tensor)


def _put_packed(device: Device, packed: PackedMatrix) -> PackedMatrix:
    return PackedMatrix(packed.layout, **{name: _put(device, tensor) for name, tensor in packed.tensors().items()})


def _plan(device: Device, layout: Layout, role: Role, tokens: int, tile: Tile | None = None) -> dispatch.Gemm:
    tile = tile or tile_lists.tiles_for(layout.format, role, device.card)[0 if tokens == _FEW else -1]
    gemm = dispatch.plan_gemm(layout, tile, role, device.card, part_chunks=2 * role.splits)
    device.load(gemm.kernels)
    return gemm


def _distance(actual: Tensor, expected: Tensor) -> float:
    """NaN if any element is."""
    return float(((actual.cpu().float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).max())


def _repack(bits: int, order: str, device: Device) -> float:
    matrix = _matrix(WeightType.INT4 if bits == 4 else WeightType.INT8, _EXPERTS, _ROWS, _COLUMNS, torch.float16)
    layout = ops.pack(matrix, torch.float16, gated=True).layout
    layout = replace(layout, format=replace(layout.format, order=order))
    actual = launches.repack(device, _put(device, matrix.codes), layout)
    return _distance(actual, marlin.pack_codes(matrix.codes, layout))


def _route(device: Device) -> float:
    logits = 8 * _uniform(_MANY, _ROWS)
    expected, expected_ids = logits.softmax(1).topk(_TOP_K)
    device.load([specs.route(_ROWS)])
    weights, ids = launches.top_k(device, _put(device, logits), _TOP_K, False, None)
    return _distance(weights.cpu() * (ids.cpu() == expected_ids), expected)


def _linear(
    kind: WeightType,
    dtype: torch.dtype,
    tokens: int,
    rounding: str,
    device: Device,
    shuffled: bool = False,
    tile: Tile | None = None,
    role: Role = specs.LINEAR,
) -> float:
    matrix, x = _matrix(kind, 1, _ROWS, _COLUMNS, dtype), _tokens(tokens, dtype)
    if shuffled:
        matrix = replace(matrix, group_index=(_uniform(1, _COLUMNS).argsort() // 128).int())
    packed = ops.pack(matrix, dtype, activations=rounding)
    gemm = _plan(device, packed.layout, role._replace(activations=rounding), tokens, tile)
    actual = launches.linear(device, _put(device, x), _put_packed(device, packed), None, gemm)
    return _distance(actual, reference.linear(x, packed, None))


def _moe(kind: WeightType, dtype: torch.dtype, tokens: int, rounding: str, device: Device) -> float:
    w13 = ops.pack(_matrix(kind, _EXPERTS, 2 * _COLUMNS, _COLUMNS, dtype), dtype, gated=True, activations=rounding)
    w2 = ops.pack(_matrix(kind, _EXPERTS, _COLUMNS, _COLUMNS, dtype), dtype, activations=rounding)
    x, (weights, ids) = _tokens(tokens, dtype), _uniform(tokens, _EXPERTS).topk(_TOP_K)
    expected = reference.moe(x, Experts(w13, w2, None, None, SWIGLU), Routing(weights, ids, None, False))

    up, down = specs.moe_roles(SWIGLU.function, True, rounding)
    first, second = _plan(device, w13.layout, up, tokens), _plan(device, w2.layout, down, tokens)
    device.load([specs.SORT])
    plan = dispatch.MoePlan(first, second, dispatch.must_sort(ids.numel(), first.tokens))
    experts = Experts(_put_packed(device, w13), _put_packed(device, w2), None, None, SWIGLU)
    routing = Routing(_put(device, weights), _put(device, ids.int()), None, False)
    return _distance(launches.moe(device, _put(device, x), experts, routing, plan), expected)


def _grouped(role: Role, device: Device) -> float:
    matrix = _matrix(WeightType.MXFP4, _EXPERTS, _ROWS, _COLUMNS, torch.bfloat16)
    assert matrix.scales is not None
    packed, total = ops.pack_fp8_fp4(matrix.codes, matrix.scales)._packed, _EXPERTS * _MANY
    if role is specs.MASKED:
        rows, index = [_EXPERTS, _MANY], torch.full((_EXPERTS,), _MANY, dtype=torch.int32)
    else:
        rows, index = [total], torch.arange(total, dtype=torch.int32) // _MANY
    a, scales = _tokens(total, torch.float8_e4m3fn).view(*rows, -1), 1 + _uniform(*rows, _COLUMNS // FP8_BLOCK)
    expected = torch.zeros(*rows, _ROWS, dtype=torch.bfloat16)
    actual = _put(device, expected)
    reference.grouped(a, scales, packed, index, expected)
    operands = _put(device, a), _put(device, scales), _put_packed(device, packed), _put(device, index)
    launches.grouped(device, *operands, actual, _plan(device, packed.layout, role, _MANY))
    return _distance(actual, expected)
