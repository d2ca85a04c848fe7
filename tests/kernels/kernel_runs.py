"""Runs the kernels on guarded memory, and holds each element of their results to a float64 reference.

A bound is the worst case of the roundings that are allowed: of scaled weights, of the hidden activations and of the
result to the activation type, and of FP32 sums.
"""

import itertools
import math
from dataclasses import dataclass, field, replace

import pytest
import torch

from host import H100
from moe_quant_plugin import ops
from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import Format, ScaleType
from moe_quant_plugin.kernels import auxiliary, cards, costs, dispatch, plans, specs
from moe_quant_plugin.kernels.mainloops import marlin, tiles_for
from moe_quant_plugin.kernels.mainloops.marlin import MarlinTile
from moe_quant_plugin.kernels.mainloops.mma_sync import MmaSyncTile
from moe_quant_plugin.kernels.mainloops.skinny import SkinnyTile
from moe_quant_plugin.kernels.mainloops.wgmma import RsTile
from moe_quant_plugin.ops import launches
from moe_quant_plugin.ops.operands import Experts, Routing, check_linear, check_moe

T4, A100, RTX_4090 = (cards.ARCHITECTURES[arch].card for arch in (75, 80, 89))
_INT4 = Format(ops.WeightType.INT4, torch.bfloat16, ScaleType.HALF, 128, False)
_MXFP4 = Format(ops.WeightType.MXFP4, torch.bfloat16, ScaleType.EXPONENT, 32, False)


def _tiles(form, spec, *cards):
    return tuple(dict.fromkeys(tile for card in cards for tile in tiles_for(form, spec, card)))


TURING_LINEAR_TILES = marlin._TURING_LINEAR_TILES
LINEAR_TILES = _tiles(_INT4, specs.LINEAR, A100, H100) + TURING_LINEAR_TILES
SPLIT_TILES = _tiles(_INT4, specs.SPLIT_K, H100)
MOE_TILES, _SECONDS = (_tiles(_INT4, spec, A100, H100) for spec in specs.moe_specs("silu", True))
SKINNY_SECONDS = [tile for tile in _SECONDS if tile.is_skinny]
FP8_MOE_TILES = _tiles(_MXFP4, specs.moe_specs("silu", True, specs.experts_fp8(_MXFP4))[0], H100)
INT8_TILES = _tiles(replace(_INT4, scale_type=ScaleType.NONE), specs.LINEAR_INT8, A100, H100)
GROUPED_TILES = _tiles(_MXFP4, specs.MASKED, H100)
SMALL, WGMMA = (
    MarlinTile(block_m=8, block_n=32, block_k=256, warps_m=1, warps_n=1, warps_k=4, stages=4),
    RsTile(block_m=32, block_n=256, warpgroups_n=2, warpgroups_k=1, m_step=16),
)  # quick to build, and fit for any format
MMA_SYNC = MmaSyncTile(block_m=32, block_n=256)
SKINNY_LINEAR = SkinnyTile(block_m=2, block_n=32, warps=4, stages=2)
SKINNY = SMALL, SkinnyTile(block_m=1, block_n=32, warps=8, stages=2)  # for the two GEMMs of experts
SUM_ERROR = 2.0**-21  # relative to the sum of the products' sizes; tensor cores truncate
FP16_SUM_ERROR = 2.0**-10  # the same where Turing adds up to 64 products in FP16
FP8_SUM_ERROR = 2.0**-11  # the same for FP8 operands, whose products are cut to about 14 bits


class Recording:
    """A device that keeps what was allocated on it."""

    def __init__(self, device):
        self.card, self.load, self.launch, self.copy = device.card, device.load, device.launch, device.copy
        self.tensor_map, self._device, self.tensors = device.tensor_map, device, []

    def empty(self, shape, dtype):
        self.tensors.append(self._device.empty(shape, dtype))
        return self.tensors[-1]

    def with_next(self, dtype):
        """Each tensor of this type with the one allocated after it, on the CPU."""
        return [(a.cpu(), b.cpu()) for a, b in itertools.pairwise(self.tensors) if a.dtype is dtype]


def randn(*shape, dtype, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + 1000)).to(dtype)


def rounding(values, dtype):
    info = torch.finfo(dtype)
    return info.eps / 2 * values.abs().clamp(min=info.tiny)


def assert_within(actual, expected, bound):
    assert actual.shape == expected.shape
    bound = bound + rounding(expected.abs() + bound, actual.dtype)
    wrong = ~((actual.cpu().double() - expected).abs() <= bound)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; at {at}, {actual[at].item()} should be "
            f"within {bound[at].item()} of {expected[at].item()}"
        )


def require(device, layout):
    try:
        cards.require_support(device.card.arch, layout.format.weight_type, layout.dtype)
    except ValueError:
        pytest.skip(f"sm{device.card.arch} does not run this format")


def plan_gemm(device, layout, tile, spec, part_chunks=0):
    """Skips a test of a tile or a format that the card does not have."""
    require(device, layout)
    if spec.activations.is_fp8 and not cards.multiplies_fp8(device.card.arch, layout.format.weight_type):
        pytest.skip(f"sm{device.card.arch} does not multiply these weights in FP8")
    fitted = tile.fit(layout.format, spec, device.card, layout.policy)
    if not fitted:
        assert device.card.arch != 90, "Hopper runs every tile that the tests ask for"
        pytest.skip(f"this tile does not fit sm{device.card.arch}")
    return plans.plan_gemm(layout, fitted, specs.SPLIT_K if part_chunks else spec, device.card, part_chunks)


def sum_error(card, tile=None):
    may_be_large = tile is None or (type(tile) is not tuple and tile.block_m > 16)  # pairs are for small calls
    return FP16_SUM_ERROR if card.arch == 75 and may_be_large else SUM_ERROR


def put(device, value):
    if isinstance(value, ops.PackedMatrix):
        return replace(value, **{name: device.copy(tensor) for name, tensor in value.tensors().items()})
    if value is None or value.is_contiguous():
        return None if value is None else device.copy(value)
    memory = device.copy(value.new_empty(0).set_(value.untyped_storage()))  # so that a view keeps its strides
    return memory.as_strided(value.shape, value.stride(), memory.storage_offset() + value.storage_offset())


def multiply(x, weights, roundings, dtype, sum_error=SUM_ERROR, underflow=0.0):
    """x @ weights.T, and the bound of its error. `underflow` is relative to a token's largest sum of sizes."""
    x = x.double()
    bound = x.abs() @ (roundings * rounding(weights, dtype) + sum_error * weights.abs()).T
    if underflow:
        bound += underflow * (x.abs() @ weights.abs().T).amax(-1, keepdim=True)
    return x @ weights.T, bound


def multiply_fp8(x, weights, roundings=0, span=1):
    """The same on FP8 tensor cores. They cut products at 14 bits of the largest, so one that dominates costs more.

    The accumulator counts among those, and grows with the `span` of stages from one promotion to the next.
    """
    expected, bound = multiply(x, weights, roundings, torch.bfloat16, FP8_SUM_ERROR)
    return expected, span * (bound + 2.0**-9 * (x.double().square() @ weights.square().T).sqrt())


def run_linear(device, x, packed, bias=None, tile=None, part_chunks=0):
    """`x` is on the device already."""
    packed, bias, layout = put(device, packed), put(device, bias), packed.layout
    check_linear(x, packed, bias)
    require(device, layout)
    if tile:
        spec = specs.LINEAR_INT8 if layout.policy.activations is ActivationFormat.INT8 else specs.LINEAR
        spec = specs.LINEAR_FP8 if layout.policy.activations.is_fp8 else spec
        plan = plan_gemm(device, layout, tile, spec, part_chunks)
    else:
        plan = dispatch.linear_plan(layout.key, device.card, max(1, x.numel() // layout.columns))
        assert set(plan.kernels) <= set(dispatch.linear_kernels(layout, device.card))
    device.load(plan.kernels)
    return launches.linear(device, x, packed, bias, plan if tile else None)


def check_random_linear(device, scheme, tokens, rows, columns, *, tile=None, part_chunks=0, has_bias=False, seed=0):
    matrix, weights = scheme.random(1, rows, columns, seed)
    x = randn(tokens, columns, dtype=scheme.dtype, seed=seed)
    bias = randn(rows, dtype=scheme.dtype, seed=seed + 1) if has_bias else None
    expected, bound = multiply(x, weights[0], scheme.roundings, scheme.dtype, sum_error(device.card, tile))
    actual = run_linear(device, device.copy(x), ops.pack(matrix, scheme.dtype), bias, tile, part_chunks)
    assert_within(actual, expected + bias.double() if has_bias else expected, bound)


def activate(sums, activation, gated):
    gate, up = sums.chunk(2, -1) if gated else (sums, sums)
    limit, alpha = activation.limit, activation.alpha
    c = gate.clamp(max=limit)
    value = {
        "silu": lambda: c / (1 + torch.exp(-alpha * c)),
        "gelu": lambda: c * (1 + torch.erf(c / math.sqrt(2))) / 2,
        "gelu_tanh": lambda: c * (1 + torch.tanh(math.sqrt(2 / math.pi) * (c + 0.044715 * c**3))) / 2,
        "relu2": lambda: c.clamp(min=0) ** 2,
        "silu_capped": lambda: (gate / (1 + torch.exp(-alpha * gate))).clamp(max=limit),
        "situ": lambda: alpha * torch.tanh(gate / alpha) / (1 + torch.exp(-gate)),
    }[activation.function]()
    if not gated:
        return value
    is_soft = activation.function == "situ" and math.isfinite(limit)
    return value * ((limit * torch.tanh(up / limit) if is_soft else up.clamp(-limit, limit)) + activation.beta)


@dataclass
class Layer:
    """An MoE layer. `w13` and `w2` are each a QuantizedMatrix with its float64 weights."""

    w13: tuple
    w2: tuple
    dtype: torch.dtype
    roundings: int = 0
    gated: bool = True
    activation: ops.Activation = field(default_factory=ops.Activation)
    w13_bias: torch.Tensor | None = None
    w2_bias: torch.Tensor | None = None
    expert_map: torch.Tensor | None = None
    weight_on_input: bool = False
    activations: str = "16bit"
    input_scales: tuple = (None, None)
    batch_invariant: bool = False
    plan: plans.MoePlan | None = None  # of the latest run

    @staticmethod
    def random(scheme, experts, hidden, width, *, gated=True, has_bias=False, seed=0, **options):
        rows = width * (1 + gated)
        w13, w2 = scheme.random(experts, rows, hidden, seed), scheme.random(experts, hidden, width, seed + 1)
        if has_bias:
            options["w13_bias"] = randn(experts, rows, dtype=scheme.dtype, seed=seed + 2)
            options["w2_bias"] = randn(experts, hidden, dtype=scheme.dtype, seed=seed + 3)
        return Layer(w13, w2, scheme.dtype, scheme.roundings, gated, **options)

    def pack(self):
        options = {"activations": self.activations, "batch_invariant": self.batch_invariant}
        w13 = ops.pack(self.w13[0], self.dtype, gated=self.gated, input_scale=self.input_scales[0], **options)
        return w13, ops.pack(self.w2[0], self.dtype, input_scale=self.input_scales[1], **options)

    def on(self, device):
        w13, w2 = (put(device, packed) for packed in self.pack())
        return Experts(w13, w2, put(device, self.w13_bias), put(device, self.w2_bias), self.activation)

    def run(self, device, x, weights, ids, *, tile=None, sorts=False, addend=None):
        """`tile` may be a pair, one for each GEMM. A sorted call with it overlaps its GEMMs as far as it can."""
        experts, adapted = self.on(device), addend is not None
        w13, w2 = experts[:2]
        routing = Routing(device.copy(weights), device.copy(ids), put(device, self.expert_map), self.weight_on_input)
        x, card, count = put(device, x), device.card, len(w13.codes)
        check_moe(x, experts, routing)
        require(device, w13.layout)
        function = self.activation.function
        if tile:
            activations = ActivationFormat(self.activations)
            activations = specs.experts_fp8(w13.layout.format) if activations.is_fp8 else activations
            pair = specs.moe_specs(function, self.gated, activations)
            pair = specs.adapted_specs(function, self.gated) if adapted else pair
            tiles = tile if type(tile) is tuple else (tile, tile)
            first, second = (
                plan_gemm(device, w.layout, own, plans.moe_specs_for_tile(*pair, own, w2.layout)[i])
                for i, (w, own) in enumerate(zip((w13, w2), tiles, strict=True))
            )
            plan = plans.MoePlan(first, second, sorts or plans.must_sort(ids.numel(), first.tile.block_m))
            if costs.MoeChoice(first, second, plan.sorts).overlaps(w2.layout, card):
                plan = plan._replace(late_m_blocks=1)
        else:
            known = count if self.expert_map is None else len(self.expert_map)
            plan = dispatch.moe_plan(
                w13.layout.key, w2.layout.key, function, card, max(1, len(x)), ids.shape[1], count, known, adapted
            )
            ready = dispatch.adapted_kernels if adapted else dispatch.moe_kernels
            assert {*plan.first.kernels, *plan.second.kernels} <= set(ready(w13.layout, w2.layout, function, card))
        self.plan = plan
        device.load([*plan.first.kernels, *plan.second.kernels, auxiliary.SORT])
        if adapted:
            return launches.adapted_moe(device, x, experts, routing, device.copy(addend), plan if tile else None)
        return launches.moe(device, x, experts, routing, plan if tile else None)

    def activate(self, sums, slack):
        """The hidden activations, and how far they move if the sums move by `slack`."""
        hidden = activate(sums, self.activation, self.gated)
        signs = torch.ones(sums.shape[1])
        signs[sums.shape[1] // 2 :] = -1
        corners = [activate(sums + sign * slack, self.activation, self.gated) for sign in (1, -1, signs, -signs)]
        return hidden, (torch.stack(corners) - hidden).abs().amax(0) + 1e-6 * (1 + hidden.abs())

    def choices(self, ids):
        """Each expert here that is chosen, with the tokens that choose it and the ranks that they give it."""
        experts = range(len(self.w13[1]))
        for name, expert in enumerate(experts if self.expert_map is None else self.expert_map.tolist()):
            if expert in experts and (ids == name).any():
                yield expert, *(ids == name).nonzero(as_tuple=True)

    def expect(self, x, weights, ids, sum_error=SUM_ERROR, underflow=0.0, addend=None):
        """The result in float64, and the bound of its error."""
        w13, w2, errors = self.w13[1], self.w2[1], (self.roundings, self.dtype, sum_error, underflow)
        out = torch.zeros(len(x), w2.shape[1], dtype=torch.float64)
        bound = torch.zeros_like(out)
        for expert, tokens, ranks in self.choices(ids):
            weight = weights[tokens, ranks, None].double()
            before, after = (weight, torch.ones_like(weight)) if self.weight_on_input else (1, weight)
            sums, slack = multiply(x[tokens].double() * before, w13[expert], *errors)
            sums += 0 if self.w13_bias is None else self.w13_bias[expert].double()
            sums += 0 if addend is None else addend[tokens * ids.shape[1] + ranks].double() * before
            hidden, drift = self.activate(sums, slack)
            drift += rounding(hidden.abs() + drift, self.dtype)
            partials, slack = multiply(hidden, w2[expert], *errors)
            partials += 0 if self.w2_bias is None else self.w2_bias[expert].double()
            out.index_add_(0, tokens, partials * after)
            bound.index_add_(0, tokens, self.weighted_slack(partials, slack + drift @ w2[expert].abs().T, after))
        return out, bound

    def weighted_slack(self, partials, slack, weight):
        """The bound of an expert's weighted result, which the latest run may have rounded to BF16."""
        slack = (slack + SUM_ERROR * partials.abs()) * weight.abs()
        is_rounded = self.plan and self.plan.second.partials_dtype is torch.bfloat16
        return slack + rounding((partials * weight).abs() + slack, torch.bfloat16) if is_rounded else slack

    def check(self, device, weights, ids, *, x=None, **plan):
        x = randn(len(ids), self.w13[1].shape[2], dtype=self.dtype) if x is None else x
        actual = self.run(device, x, weights, ids, **plan)
        self.assert_right(actual, x, weights, ids, sum_error(device.card, plan.get("tile")))
        return actual

    def assert_right(self, actual, x, weights, ids, sum_error=SUM_ERROR, underflow=0.0):
        expected, bound = self.expect(x, weights, ids, sum_error, underflow)
        assert_within(actual, expected, bound)
        if actual.shape[1] >= 16:  # Roundings are independent, so a long row as a whole is far inside the worst case.
            error = (actual.cpu().double() - expected).norm(dim=1)
            assert (error <= 4 * torch.finfo(self.dtype).eps * expected.norm(dim=1) + bound.norm(dim=1) / 16).all()


def route(tokens, experts, top_k, seed=0):
    """Routing weights and ids, as a router gives them."""
    weights, ids = randn(tokens, experts, dtype=torch.float32, seed=seed + 7).softmax(-1).topk(top_k)
    return weights / weights.sum(-1, keepdim=True), ids.int()


def route_to_each_m_step(tile):
    """Top-1 routing that gives experts the fewest and the most tokens of each M that the tile is compiled for."""
    step = tile.m_step
    counts = torch.tensor([count for first in range(0, tile.block_m, step) for count in (first + 1, first + step)])
    ids = torch.arange(len(counts)).repeat_interleave(counts)
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
    return 0.5 + order[:, None] / len(ids), ids[order, None].int()
