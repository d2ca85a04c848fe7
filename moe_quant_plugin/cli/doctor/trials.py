"""One small call to each kind of kernel that a card has, compared with the plain-torch reference on the CPU."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moe_quant_plugin import ops
from moe_quant_plugin.formats import marlin
from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import FP8_BLOCK, Layout
from moe_quant_plugin.formats.packed import PackedMatrix
from moe_quant_plugin.formats.quantized import QuantizedMatrix, WeightType
from moe_quant_plugin.kernels import auxiliary, cards, plain_gemm, specs
from moe_quant_plugin.kernels.activation import SWIGLU
from moe_quant_plugin.kernels.cards import Card
from moe_quant_plugin.kernels.mainloops import tiles_for
from moe_quant_plugin.kernels.mainloops.cuda_cores import CudaCoreTile
from moe_quant_plugin.kernels.mainloops.marlin import MarlinTile
from moe_quant_plugin.kernels.mainloops.mma_sync import MmaSyncTile
from moe_quant_plugin.kernels.mainloops.tile import Tile
from moe_quant_plugin.kernels.plans import GemmPlan, MoePlan, moe_specs_for_tile, must_sort, plan_gemm
from moe_quant_plugin.kernels.routers import RoutingRule, Scoring
from moe_quant_plugin.kernels.specs import GemmSpec
from moe_quant_plugin.ops import launches, plain, reference
from moe_quant_plugin.ops.operands import Experts, Routing
from moe_quant_plugin.ops.routing import top_k
from moe_quant_plugin.runtime.device import Device

_ROWS, _COLUMNS, _EXPERTS, _TOP_K = 128, 256, 3, 2
_FEW, _MANY = 3, 37  # tokens
A16, INT8, FP8 = ActivationFormat.A16, ActivationFormat.INT8, ActivationFormat.FP8

# On a row's relative L2 error, by activation type: three or four times what rounding gives.
_LIMITS = {"float16": 0.004, "bfloat16": 0.02, INT8: 0.06, FP8: 0.2}


class Trial(NamedTuple):
    name: str
    run: Callable[[Device], float]  # gives the worst row's error
    limit: float


def trials(card: Card) -> Iterator[Trial]:
    """Few tokens take a card's smallest tile, and many its largest, which is a wgmma one on Hopper."""
    row = card.architecture
    usual = row.dtypes[-1]

    def gemm(
        name: str, run: Callable, kind: WeightType, dtype: torch.dtype, tokens: int, activations: ActivationFormat
    ) -> Trial:
        operand = activations if activations.is_quantized else str(dtype).removeprefix("torch.")
        words = f"{name}, {kind.name} x {operand}, {'few' if tokens == _FEW else 'many'} tokens"
        return Trial(words, partial(run, kind, dtype, tokens, activations), _LIMITS[operand])

    for bits, order in auxiliary.REPACK:
        yield Trial(f"repacking {bits}-bit codes into the {order} order", partial(_repack, bits, order), 0)
    limit = _LIMITS[str(usual).removeprefix("torch.")]
    yield Trial("a router's GEMM", partial(_plain_linear, usual, plain_gemm.CUDA_CORE_TILES[-1]), limit)
    if plain_gemm.has_mma_tiles(usual, card):
        yield Trial("linear, not quantized", partial(_plain_linear, usual, plain_gemm.MMA_TILES[-1]), limit)
    yield Trial("a router's softmax and top-k", partial(_route, Scoring.SOFTMAX), 1e-5)
    yield Trial("a router's sigmoid and top-k", partial(_route, Scoring.SIGMOID), 1e-5)
    for kind in row.weights:
        yield gemm("linear", _linear, kind, torch.float16 if kind.is_integer else usual, _FEW, A16)
    yield gemm("linear in activation order", partial(_linear, shuffled=True), WeightType.INT4, usual, _MANY, A16)
    for kind in (WeightType.INT4, WeightType.INT8):
        yield gemm("linear", _linear, kind, usual, _MANY, INT8)
    for tokens, activations in ((_FEW, A16), (_MANY, A16), (_MANY, INT8)):
        yield gemm("MoE", _moe, WeightType.INT4, usual, tokens, activations)
    yield gemm(
        "linear on CUDA cores",
        partial(_linear, tile=CudaCoreTile(block_m=_FEW, warps=8)),
        WeightType.FP8,
        usual,
        _FEW,
        A16,
    )
    if cards.multiplies_fp8(card.arch, WeightType.FP8):
        yield gemm("linear", _linear, WeightType.FP8, usual, _MANY, FP8)
        yield gemm("MoE", _moe, WeightType.FP8, usual, _MANY, FP8)
    if row.has_wgmma:
        on_marlin = partial(_linear, loop=MarlinTile)
        yield gemm("linear on the Marlin main loop", on_marlin, WeightType.INT4, usual, _MANY, A16)
        yield gemm("MoE on mma.sync", partial(_moe, loop=MmaSyncTile), WeightType.INT4, usual, _MANY, A16)
        yield gemm("linear in parts", partial(_linear, spec=specs.SPLIT_K), WeightType.INT4, usual, _MANY, A16)
        yield gemm("MoE", _moe, WeightType.MXFP4, usual, _MANY, FP8)
        for kind in (WeightType.INT4, WeightType.MXFP8):
            yield gemm("linear", _linear, kind, usual, _MANY, FP8)
        for spec in (specs.CONTIGUOUS, specs.MASKED):
            yield Trial(f"{spec.name} grouped GEMM, MXFP4 x fp8", partial(_grouped, spec), _LIMITS["bfloat16"])


def _uniform(*shape: int) -> Tensor:
    """From 0 to 1, and the same in every run."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _matrix(kind: WeightType, experts: int, rows: int, columns: int, dtype: torch.dtype) -> QuantizedMatrix:
    """Random weights of a size that keeps results near 1."""
    group = {WeightType.NVFP4: 16, WeightType.MXFP4: 32, WeightType.MXFP8: 32}.get(kind, 128)
    codes = (256 * _uniform(experts, rows, columns * kind.bits // 8)).to(torch.uint8)
    sizes = 1 + _uniform(experts, rows, columns // group)
    match kind:
        case WeightType.FP8:  # in blocks, and without the codes for NaN
            codes, scales = codes & 0xBF, sizes[:, :1].expand_as(sizes) / 16
        case WeightType.NVFP4:
            scales = (sizes / 32).to(torch.float8_e4m3fn)
        case WeightType.MXFP4:
            scales = (118 + 2 * sizes).to(torch.uint8)
        case WeightType.MXFP8:
            codes, scales = codes & 0xBF, (121 + 2 * sizes).to(torch.uint8)
        case _:
            scales = (sizes / 2 ** (kind.bits + 2)).to(dtype)
    return QuantizedMatrix(weight_type=kind, columns=columns, codes=codes, scales=scales, group_size=group)


def _tokens(count: int, dtype: torch.dtype) -> Tensor:
    return (4 * _uniform(count, _COLUMNS) - 2).to(dtype)


def _put(device: Device, tensor: Tensor) -> Tensor:
    return device.empty(tuple(tensor.shape), tensor.dtype).copy_(tensor)


def _put_packed(device: Device, packed: PackedMatrix) -> PackedMatrix:
    return PackedMatrix(packed.layout, **{name: _put(device, tensor) for name, tensor in packed.tensors().items()})


def _tile(device: Device, layout: Layout, spec: GemmSpec, tokens: int, loop: type[Tile] = Tile) -> Tile:
    tiles = [tile for tile in tiles_for(layout.format, spec, device.card) if isinstance(tile, loop)]
    return tiles[0 if tokens == _FEW else -1]


def _plan(device: Device, layout: Layout, spec: GemmSpec, tile: Tile) -> GemmPlan:
    plan = plan_gemm(layout, tile, spec, device.card, part_chunks=2 * spec.splits_k)
    device.load(plan.kernels)
    return plan


def _distance(actual: Tensor, expected: Tensor) -> float:
    """The worst row's relative L2 error, which is NaN if any element is."""
    return float(((actual.cpu().float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).max())


def _repack(bits: int, order: str, device: Device) -> float:
    matrix = _matrix(WeightType.INT4 if bits == 4 else WeightType.INT8, _EXPERTS, _ROWS, _COLUMNS, torch.float16)
    layout = ops.pack(matrix, torch.float16, gated=True).layout
    layout = replace(layout, format=replace(layout.format, order=order))
    actual = launches.repack(device, _put(device, matrix.codes), layout)
    return _distance(actual, marlin.pack_codes(matrix.codes, layout))


def _plain_linear(dtype: torch.dtype, tile: plain_gemm.PlainTile, device: Device) -> float:
    x, weight = _tokens(_FEW, dtype), _tokens(_ROWS, dtype) / 16
    device.load([plain_gemm.kernel(tile, dtype)])
    actual = plain.launch(device, _put(device, x), _put(device, weight), None, tile)
    return _distance(actual, x.float() @ weight.float().T)


def _route(scoring: Scoring, device: Device) -> float:
    logits = _uniform(_MANY, _ROWS).argsort() / 16 - 6  # no two are near enough for rounding to swap them
    expected, expected_ids = (logits.softmax(1) if scoring is Scoring.SOFTMAX else logits.sigmoid()).topk(_TOP_K)
    rule = RoutingRule(experts=_ROWS, top_k=_TOP_K, renormalizes=False, scoring=scoring)
    device.load([rule.kernel])
    weights, ids = top_k(device, _put(device, logits), rule)
    return _distance(weights.cpu() * (ids.cpu() == expected_ids), expected)


def _linear(
    kind: WeightType,
    dtype: torch.dtype,
    tokens: int,
    activations: ActivationFormat,
    device: Device,
    shuffled: bool = False,
    tile: Tile | None = None,
    spec: GemmSpec = specs.LINEAR,
    loop: type[Tile] = Tile,
) -> float:
    matrix, x = _matrix(kind, 1, _ROWS, _COLUMNS, dtype), _tokens(tokens, dtype)
    if shuffled:
        matrix = replace(matrix, group_index=(_uniform(1, _COLUMNS).argsort() // 128).int())
    packed = ops.pack(matrix, dtype, activations=activations)
    spec = specs.LINEAR_FP8 if activations.is_fp8 else spec.with_activations(activations)
    plan = _plan(device, packed.layout, spec, tile or _tile(device, packed.layout, spec, tokens, loop))
    actual = launches.linear(device, _put(device, x), _put_packed(device, packed), None, plan)
    return _distance(actual, reference.linear(x, packed, None))


def _moe(
    kind: WeightType,
    dtype: torch.dtype,
    tokens: int,
    activations: ActivationFormat,
    device: Device,
    loop: type[Tile] = Tile,
) -> float:
    w13 = ops.pack(_matrix(kind, _EXPERTS, 2 * _COLUMNS, _COLUMNS, dtype), dtype, gated=True, activations=activations)
    w2 = ops.pack(_matrix(kind, _EXPERTS, _COLUMNS, _COLUMNS, dtype), dtype, activations=activations)
    x, (weights, ids) = _tokens(tokens, dtype), _uniform(tokens, _EXPERTS).topk(_TOP_K)
    expected = reference.moe(x, Experts(w13, w2, None, None, SWIGLU), Routing(weights, ids, None, False))

    activations = specs.experts_fp8(w13.layout.format) if activations.is_fp8 else activations
    up, down = specs.moe_specs(SWIGLU.function, True, activations)
    up_tile, down_tile = _tile(device, w13.layout, up, tokens, loop), _tile(device, w2.layout, down, tokens, loop)
    first = _plan(device, w13.layout, moe_specs_for_tile(up, down, up_tile, w2.layout)[0], up_tile)
    second = _plan(device, w2.layout, moe_specs_for_tile(up, down, down_tile, w2.layout)[1], down_tile)
    device.load([auxiliary.SORT])
    plan = MoePlan(first, second, must_sort(ids.numel(), first.tile.block_m))
    experts = Experts(_put_packed(device, w13), _put_packed(device, w2), None, None, SWIGLU)
    routing = Routing(_put(device, weights), _put(device, ids.int()), None, False)
    return _distance(launches.moe(device, _put(device, x), experts, routing, plan), expected)


def _grouped(spec: GemmSpec, device: Device) -> float:
    matrix = _matrix(WeightType.MXFP4, _EXPERTS, _ROWS, _COLUMNS, torch.bfloat16)
    assert matrix.scales is not None
    packed, total = ops.pack_fp8_fp4(matrix.codes, matrix.scales)._packed, _EXPERTS * _MANY
    if spec is specs.MASKED:
        rows, index = [_EXPERTS, _MANY], torch.full((_EXPERTS,), _MANY, dtype=torch.int32)
    else:
        rows, index = [total], torch.arange(total, dtype=torch.int32) // _MANY
    a, scales = _tokens(total, torch.float8_e4m3fn).view(*rows, -1), 1 + _uniform(*rows, _COLUMNS // FP8_BLOCK)
    expected = torch.zeros(*rows, _ROWS, dtype=torch.bfloat16)
    actual = _put(device, expected)
    reference.grouped(a, scales, packed, index, expected)
    operands = _put(device, a), _put(device, scales), _put_packed(device, packed), _put(device, index)
    plan = _plan(device, packed.layout, spec, _tile(device, packed.layout, spec, _MANY))
    launches.grouped(device, *operands, actual, plan)
    return _distance(actual, expected)
