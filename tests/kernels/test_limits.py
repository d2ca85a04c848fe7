"""What the ops refuse, and the largest calls that they take: their grids, their offsets and their work memory."""

import math
from dataclasses import replace

import pytest
import torch

import grouped_runs
from host import H100, HostDevice
from kernel_runs import GROUPED_TILES, SMALL, WGMMA, Layer, assert_within, multiply, plan_gemm, randn, route
from matrices import BF16, FP16, Scheme, fp8_rows, random_fp4
from moe_quant_plugin import ops
from moe_quant_plugin.formats import limits
from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.layout import Format, ScaleType, ceil_div
from moe_quant_plugin.formats.options import KernelPolicy
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.kernels import cards, plans, specs
from moe_quant_plugin.kernels.activation import SWIGLU
from moe_quant_plugin.ops import launches
from moe_quant_plugin.ops.inputs import rows_per_slot
from moe_quant_plugin.ops.operands import Experts, Routing, check_linear, check_moe

GPTQ = Scheme("int4", FP16, 128)
INT4 = Format(ops.WeightType.INT4, FP16, ScaleType.HALF, 128, False)
MXFP4 = Format(ops.WeightType.MXFP4, FP16, ScaleType.EXPONENT, 32, False)


class Tally:
    """A device with no memory, which runs nothing and adds up what it is asked for."""

    def __init__(self, card):
        self.card, self.bytes, self.grids = card, 0, []

    def empty(self, shape, dtype):
        self.bytes += math.prod(shape) * dtype.itemsize
        return meta(*shape, dtype=dtype)

    def tensor_map(self, *matrix):
        return b""

    def launch(self, kernel, grid, params):
        self.grids.append(grid)


def meta(*shape, dtype=FP16):
    return torch.empty(shape, dtype=dtype, device="meta")


def hollow(experts, rows, columns, *, gated=False, activations="16bit", gathered=False):
    """Packed weights of any size, as meta tensors."""
    form, chunks = MXFP4 if activations == "fp8" else INT4, ceil_div(columns, 64)
    policy = KernelPolicy(activations=ActivationFormat(activations))
    layout = MatrixSpec(form, rows, columns, gated, chunks, records=chunks, lead=0, gathered=gathered, policy=policy)
    codes, scales = (meta(experts, size, dtype=torch.uint8) for size in (layout.code_bytes, layout.scale_bytes))
    order = meta(experts, layout.padded_k, dtype=torch.int32) if gathered else None
    return ops.PackedMatrix(layout, codes, scales, meta(experts, rows, dtype=torch.float32), order)


def tally_linear(card, tokens, rows, columns, **options):
    device, x, packed = Tally(card), meta(tokens, columns), hollow(1, rows, columns, **options)
    check_linear(x, packed, None)
    launches.linear(device, x, packed, None)
    return device


def tally_moe(card, tokens, hidden, width, experts, top_k, **options):
    w13, w2 = hollow(experts, 2 * width, hidden, gated=True, **options), hollow(experts, hidden, width, **options)
    routing = Routing(meta(tokens, top_k, dtype=torch.float32), meta(tokens, top_k, dtype=torch.int32), None, False)
    device, operands = Tally(card), (meta(tokens, hidden), Experts(w13, w2, None, None, SWIGLU), routing)
    check_moe(*operands)
    launches.moe(device, *operands)
    return device


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        (75, {}),
        (80, {"gathered": True, "activations": "int8"}),
        (90, {}),
        (90, {"activations": "fp8"}),
        (90, {"activations": "int8"}),
    ],
    ids=str,
)
def test_work_memory_and_blocks_grow_linearly_from_8192_to_81920_tokens(arch, options):
    """With DeepSeek-V3's sizes."""
    card, counts, (hidden, width, top_k) = cards.ARCHITECTURES[arch].card, (8192, 20000, 81920), (7168, 2048, 8)
    routed = [tally_moe(card, tokens, hidden, width, 256, top_k, **options) for tokens in counts]
    dense = [tally_linear(card, tokens, width, hidden, **options) for tokens in counts]
    for first, *larger in (routed, dense):
        for tokens, call in zip(counts[1:], larger, strict=True):
            assert call.bytes / tokens == pytest.approx(first.bytes / counts[0], rel=0.001)
            assert len(call.grids) == len(first.grids)
            assert sum(map(math.prod, call.grids)) / tokens <= 1.01 * sum(map(math.prod, first.grids)) / counts[0]
    if not options:  # as docs/ops.md gives it, with the result
        assert routed[-1].bytes / counts[-1] == pytest.approx(top_k * (4 * hidden + 2 * width) + 2 * hidden, rel=0.001)
        assert dense[-1].bytes / counts[-1] == 2 * width


@pytest.mark.parametrize("card", [cards.ARCHITECTURES[75].card, H100], ids=["turing", "hopper"])
@pytest.mark.parametrize("slots", [64, limits.MAX_RESULTS // limits.MAX_ROWS, limits.MAX_SLOTS])
def test_calls_at_the_limits_fit_their_grids_and_parameters(card, slots):
    rows, top_k = min(limits.MAX_ROWS, limits.MAX_RESULTS // slots), limits.MAX_TOP_K
    hidden, width = min(rows, limits.MAX_COLUMNS), min(rows // 2, limits.MAX_COLUMNS)
    grids = tally_linear(card, slots, rows, limits.MAX_COLUMNS, gathered=True).grids
    grids += tally_moe(card, slots // top_k, hidden, width, limits.MAX_EXPERTS, top_k, gathered=True).grids
    assert all(x < 2**31 - 1 and y < 2**16 and z == 1 for x, y, z in grids)  # 2^31 - 1 would be a grid cut short


def test_a_slot_finds_its_token_by_multiplying_up_to_the_limits():
    for top_k in range(1, limits.MAX_TOP_K + 1):
        fraction = rows_per_slot(top_k)
        for slot in range(limits.MAX_SLOTS - top_k, limits.MAX_SLOTS):  # the error grows with the slot
            assert slot * fraction >> 31 == slot // top_k


def repeated(*shape, dtype=torch.uint8):
    """A tensor of any size in no memory. Reading it all would take minutes."""
    return torch.zeros((), dtype=dtype).expand(shape)


def describe(experts, rows, columns):
    codes = repeated(experts, rows, columns)
    return ops.QuantizedMatrix(weight_type=ops.WeightType.INT8, columns=columns, codes=codes)


PAST_THE_LIMITS = {
    "rows": lambda: describe(2**10, limits.MAX_ROWS + 1, 2**10),
    "columns": lambda: describe(2**10, 2**10, limits.MAX_COLUMNS + 1),
    "matrices": lambda: describe(limits.MAX_MATRICES + 1, 2**12, 2**12),
    "matrices to read": lambda: ops.pack_experts(pytest.fail, limits.MAX_MATRICES + 1, FP16),
    "columns to size": lambda: ops.code_bytes(ops.WeightType.INT4, 8, 2**40),
    "fp4 columns": lambda: ops.pack_fp8_fp4(repeated(1, 2**20, 2**20), repeated(1, 2**20, 2**16)),
    "tokens": lambda: ops.linear(repeated(2**40, 8, dtype=FP16), ops.pack(describe(1, 8, 8), FP16)),
    "results": lambda: tally_linear(H100, limits.MAX_RESULTS // 2**13 + 1, 2**13, 64),
    "slots": lambda: tally_moe(H100, limits.MAX_SLOTS // 8 + 1, 64, 64, 8, 8),
    "results of experts": lambda: tally_moe(H100, 2**20, 64, 2**13, 8, 8),
    "experts": lambda: tally_moe(H100, 1, 64, 64, limits.MAX_EXPERTS + 1, 8),
    "top-k": lambda: tally_moe(H100, 1, 64, 64, 128, limits.MAX_TOP_K + 1),
    "no choice": lambda: tally_moe(H100, 1, 64, 64, 128, 0),
}


@pytest.mark.parametrize("size", PAST_THE_LIMITS)
def test_a_size_past_its_limit_is_refused(size):
    with pytest.raises(ValueError, match=r"the limits are|at most"):
        PAST_THE_LIMITS[size]()


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def spread(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


SPOILERS = {
    "dtype": lambda tensor: tensor.to(torch.float64),
    "device": lambda tensor: tensor.to("meta"),
    "size": lambda tensor: tensor.new_zeros(*tensor.shape[:-1], 0),
    "axes": lambda tensor: tensor.flatten()[0],
    "stride": spread,
    "alignment": misaligned,
}


def operands_of(op):
    """Good operands, and the tensors among them that may have any strides."""
    if op is ops.linear:
        weights = ops.pack(Scheme("mxfp4", FP16, 32, offset=3).random(1, 8, 64)[0], FP16)
        return {"x": randn(3, 64, dtype=FP16), "weights": weights, "bias": randn(8, dtype=FP16)}, {"x"}
    if op is ops.moe:
        layer = Layer.random(Scheme("mxfp4", FP16, 32, offset=3), 2, 64, 64, has_bias=True)
        good = dict(zip(("w13", "w2", "topk_weights", "topk_ids"), (*layer.pack(), *route(3, 2, 2)), strict=True))
        good |= {"x": randn(3, 64, dtype=FP16), "w13_bias": layer.w13_bias, "w2_bias": layer.w2_bias}
        return good | {"expert_map": torch.tensor([1, 0], dtype=torch.int32)}, {"x", "topk_weights", "topk_ids"}
    a, a_scales, _ = (tensor.unflatten(0, (2, 2)) for tensor in fp8_rows(4, 256))
    good = {"a": a, "a_scales": a_scales, "out": torch.zeros(2, 2, 8, dtype=BF16)}
    if op is ops.grouped_gemm_masked:
        good |= {"counts": torch.tensor([2, 1], dtype=torch.int32), "expected_rows": 2}
    else:
        good = {name: tensor.flatten(0, 1) for name, tensor in good.items()} | {"group_ids": route(4, 2, 1)[1][:, 0]}
    return good | {"weights": ops.pack_fp8_fp4(*random_fp4(2, 8, 256, "fp32")[:2])}, {"a_scales"}


@pytest.mark.parametrize("fault", SPOILERS)
@pytest.mark.parametrize("op", [ops.linear, ops.moe, ops.grouped_gemm_contiguous, ops.grouped_gemm_masked])
def test_each_tensor_of_each_op_is_checked(op, fault):
    """A spoiled tensor is refused, unless the kernels can take it, and then the result stays."""
    (good, any_strides), spoil, calls = operands_of(op), SPOILERS[fault], []
    for name, value in good.items():
        if isinstance(value, torch.Tensor):
            calls.append((name, {name: spoil(value)}))
        elif isinstance(value, ops.PackedMatrix):
            assert len(value.tensors()) == 4
            calls += [(part, {name: replace(value, **{part: spoil(t)})}) for part, t in value.tensors().items()]
    expected = op(**good).clone()
    for name, change in calls:
        is_read_in_pieces = name in ("codes", "scales", "a", "out")
        if (fault == "stride" and name in any_strides) or (fault == "alignment" and not is_read_in_pieces):
            assert torch.equal(op(**good | change), expected), name
        else:
            with pytest.raises(ValueError, match="one device" if fault == "device" else f"{name}|top-k 0"):
                op(**good | change)


@pytest.mark.parametrize("part", ["scales", "row_scales", "columns"])
def test_packed_weights_that_lost_a_tensor(part):
    good, _ = operands_of(ops.linear)
    with pytest.raises(ValueError, match=f"weights.{part} is missing"):
        ops.linear(good["x"], replace(good["weights"], **{part: None}))


def test_results_may_lie_beside_the_activations_and_not_in_them():
    good, _ = operands_of(ops.grouped_gemm_contiguous)
    memory = torch.zeros(64 + 1024 + 64, dtype=torch.uint8)
    good["a"] = memory[64:-64].view(torch.float8_e4m3fn).view(4, 256).copy_(good["a"])

    def into(first):
        return ops.grouped_gemm_contiguous(**good | {"out": memory[first : first + 64].view(BF16).view(4, 8)})

    assert torch.equal(into(0), into(1088))
    for first in (16, 1072):
        with pytest.raises(ValueError, match="out overlaps a"):
            into(first)


def test_operands_of_another_class():
    matrix, (good, _) = GPTQ.random(1, 8, 64)[0], operands_of(ops.moe)
    with pytest.raises(TypeError, match=r"weights must be a PackedMatrix from ops\.pack; got QuantizedMatrix"):
        ops.linear(good["x"], matrix)
    with pytest.raises(TypeError, match=r"activation must be .*Activation; got str"):
        ops.moe(**good, activation="gelu")
    with pytest.raises(TypeError, match="weight_type must be a WeightType"):
        replace(matrix, weight_type="int4")


@pytest.mark.parametrize("group", [-1, 2])
def test_a_group_without_a_scale_is_not_dequantized(group):
    matrix, _ = Scheme("int4", FP16, 64, shuffled=True).random(1, 8, 64)
    matrix.group_index[0, 5] = group
    with pytest.raises(ValueError, match="group_index names a group that has no scale"):
        matrix.dequantize()


def last_of_many(packed):
    """The one matrix as the last of very many, in memory that is reserved and nearly all left untouched."""
    tensors = {
        name: tensor.new_empty(limits.MAX_MATRICES, tensor.shape[1]) for name, tensor in packed.tensors().items()
    }
    for name, tensor in packed.tensors().items():
        tensors[name][-1] = tensor[0]
    assert tensors["codes"][-1].storage_offset() > 2**32
    return replace(packed, **tensors)


def far_apart(x):
    rows = torch.empty_strided(x.shape, (2**30 + 8, 1), dtype=x.dtype).copy_(x)
    assert 2 * rows[-1].storage_offset() > 2**32
    return rows


def test_experts_and_tokens_over_4_gib_apart_on_the_marlin_loop():
    device, layer, (weights, ids) = HostDevice(), Layer.random(GPTQ, 1, 576, 256), route(3, 1, 1)
    (w13, w2), x = map(last_of_many, layer.pack()), far_apart(randn(3, 576, dtype=FP16))
    pair = specs.moe_specs("silu", True)
    gemm_plans = [plan_gemm(device, w.layout, SMALL, spec) for w, spec in zip((w13, w2), pair, strict=True)]
    device.load([plan.kernel for plan in gemm_plans])
    routing = Routing(weights, ids + len(w13.codes) - 1, None, False)  # only the sort needs fewer experts
    out = launches.moe(device, x, Experts(w13, w2, None, None, SWIGLU), routing, plans.MoePlan(*gemm_plans, False))
    layer.assert_right(out, x, weights, ids)


def test_groups_and_tokens_over_4_gib_apart_on_the_wgmma_loop():
    device, (matrix, weights), x = HostDevice(), GPTQ.random(1, 8, 128), far_apart(randn(3, 128, dtype=FP16))
    packed = ops.pack(matrix, FP16)
    plan = plan_gemm(device, packed.layout, WGMMA, specs.LINEAR)
    device.load([plan.kernel])
    assert_within(launches.linear(device, x, packed, None, plan), *multiply(x, weights[0], 1, FP16))

    (codes, scales, weights), (a, a_scales, x) = random_fp4(1, 264, 512, "e8m0"), fp8_rows(3, 512)
    packed, out = last_of_many(ops.pack_fp8_fp4(codes, scales)._packed), device.empty((3, 264), BF16)
    plan = plan_gemm(device, packed.layout, GROUPED_TILES[0], specs.CONTIGUOUS)
    device.load([plan.kernel])
    ids = torch.zeros(3, dtype=torch.int32)
    launches.grouped(device, a, a_scales, packed, ids + len(packed.codes) - 1, out, plan)
    grouped_runs.check(out, x, weights, ids)
