"""The public ops, called as a user would: on CPU tensors, where they run in plain torch, and on a GPU."""

import subprocess
import sys

import pytest
import torch

from kernel_runs import FP8_SUM_ERROR, SUM_ERROR, Layer, assert_within, multiply, randn, route, sum_error
from matrices import BF16, FP16, Scheme, fp8_rows, random_fp4
from moe_quant_plugin import ops
from moe_quant_plugin.runtime.gpu import gpu

GPTQ = Scheme("int4", FP16, 128)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


@pytest.fixture
def where_grouped(where):
    if where == "cuda" and gpu(0).card.arch != 90:
        pytest.skip("the grouped GEMMs need sm90")
    return where


def ready_linear(where, rows, columns, seed=0):
    matrix, weights = GPTQ.random(1, rows, columns, seed)
    packed = ops.pack(matrix, FP16).to(where)
    ops.prepare_linear(packed)
    return packed, weights[0]


def ready_moe(where, layer):
    w13, w2 = (packed.to(where) for packed in layer.pack())
    ops.prepare_moe(w13, w2)
    return w13, w2


def captured(call):
    """A CUDA graph of the call, and its result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call()


def test_ops_need_no_vllm():
    code = "import sys, moe_quant_plugin.ops; sys.exit('vllm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_linear_and_moe_with_any_number_of_tokens(where, compiled):
    (packed, weights), layer = ready_linear(where, 72, 256), Layer.random(GPTQ, 4, 256, 128)
    w13, w2 = ready_moe(where, layer)

    def both(x, *routing):
        return ops.linear(x, packed), ops.moe(x, w13, w2, *routing)

    call = torch.compile(both, backend="aot_eager", fullgraph=True, dynamic=True) if compiled else both
    error = sum_error(gpu(0).card) if where == "cuda" else SUM_ERROR
    for tokens in (5, 300, 0):
        x, (factors, ids) = randn(tokens, 256, dtype=FP16), route(tokens, 4, 2)
        dense, routed = call(x.to(where), factors.to(where), ids.long().to(where))
        assert_within(dense, *multiply(x, weights, 1, FP16, error))
        assert_within(routed, *layer.expect(x, factors, ids, error))


@pytest.mark.parametrize("scale", ["fp32", "e8m0"])
def test_grouped_gemms(where_grouped, scale):
    codes, scales, weights = random_fp4(2, 72, 256, scale)
    packed = ops.pack_fp8_fp4(codes.to(where_grouped), scales.to(where_grouped))
    a, a_scales, x = fp8_rows(256, 256)
    a, a_scales, x = a.to(where_grouped), a_scales.to(where_grouped), x.view(2, 128, 256)
    expected, bound = x @ weights.mT, FP8_SUM_ERROR * x.abs() @ weights.abs().mT
    ids = torch.arange(256, dtype=torch.int32, device=where_grouped) // 128
    assert_within(ops.grouped_gemm_contiguous(a, a_scales, packed, ids).view(2, 128, 72), expected, bound)

    counts = torch.tensor([3, 40], dtype=torch.int32, device=where_grouped)
    out = torch.full((2, 128, 72), 7, dtype=BF16, device=where_grouped)
    assert ops.grouped_gemm_masked(a.view(2, 128, 256), a_scales.view(2, 128, 2), packed, counts, 8, out) is out
    used = (torch.arange(128) < counts.cpu()[:, None])[..., None]
    assert_within(out, torch.where(used, expected, 7), bound * used)


def test_a_span_that_fp8_cannot_hold_is_reported():
    codes, scales, _ = random_fp4(1, 8, 128, "e8m0", exponents=torch.tensor([127, 127, 87, 127]).expand(1, 8, 4))
    with pytest.warns(UserWarning, match="slower, exact path"):
        assert "span" in ops.pack_fp8_fp4(codes, scales).notes[0]
    matrix = ops.QuantizedMatrix(
        weight_type=ops.WeightType.MXFP4, columns=128, codes=codes, scales=scales, group_size=32
    )
    layout = ops.pack(matrix, BF16, activations="fp8").layout
    assert not layout.policy.activations.is_fp8
    assert "span" in layout.notes[0]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", lambda x: x.to(BF16), "x is torch.bfloat16 but the weights were packed for torch.float16"),
        ("x", lambda x: x[:, :64], "x must end in the weights' 256 columns"),
        ("x", lambda x: x[None], "one row a token"),
        ("topk_ids", lambda ids: ids[1:], r"topk_ids must be contiguous torch.int32 \[3, 2\]"),
        ("topk_ids", lambda ids: ids.float(), "topk_ids must be contiguous torch.int32"),
        ("topk_weights", lambda weights: weights.double(), "topk_weights must be contiguous torch.float32"),
        ("w2", lambda w2: w2.select(slice(0, 2)), "w2.codes must be"),
        ("w13", lambda w13: ops.PackedMatrix(w13.layout, w13.codes), "w13.scales is missing"),
        ("w13_bias", lambda bias: bias[:, :128], r"w13_bias must be contiguous torch.float16 \[4, 256\]"),
        ("expert_map", lambda names: names.long(), "expert_map must be contiguous torch.int32"),
    ],
)
def test_moe_refuses_a_wrong_operand_by_name(where, name, spoil, message):
    layer, (weights, ids) = Layer.random(GPTQ, 4, 256, 128, has_bias=True), route(3, 4, 2)
    good = dict(zip(("w13", "w2"), layer.pack(), strict=True), x=randn(3, 256, dtype=FP16), w13_bias=layer.w13_bias)
    good |= {"topk_weights": weights, "topk_ids": ids, "expert_map": torch.arange(4, dtype=torch.int32)}
    operands = {key: value.to(where) for key, value in good.items()}
    with pytest.raises(ValueError, match=message):
        ops.moe(**operands | {name: spoil(operands[name])})


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("a", lambda a: a.to(BF16), "a must be contiguous torch.float8_e4m3fn"),
        ("a", lambda a: a[None], r"a must be \[rows, K\]"),
        ("a_scales", lambda scales: scales[:, :1], r"a_scales must be torch.float32 \[4, 2\]"),
        ("group_ids", lambda ids: ids.long(), "group_ids must be contiguous torch.int32"),
        ("out", lambda out: out.float(), "out must be contiguous torch.bfloat16"),
    ],
)
def test_a_grouped_gemm_refuses_a_wrong_operand_by_name(name, spoil, message):
    a, a_scales, _ = fp8_rows(4, 256)
    operands = {"a": a, "a_scales": a_scales, "weights": ops.pack_fp8_fp4(*random_fp4(2, 8, 256, "fp32")[:2])}
    operands |= {"group_ids": torch.zeros(4, dtype=torch.int32), "out": torch.zeros(4, 8, dtype=BF16)}
    with pytest.raises(ValueError, match=message):
        ops.grouped_gemm_contiguous(**operands | {name: spoil(operands[name])})


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 4097])
def test_repeats_give_the_same_bits(tokens):
    w13, w2 = ready_moe("cuda", Layer.random(GPTQ, 128, 256, 128))
    operands = randn(tokens, 256, dtype=FP16).cuda(), w13, w2, *(t.cuda() for t in route(tokens, 128, 16))
    first = ops.moe(*operands)
    assert first.isfinite().all()
    assert all(torch.equal(ops.moe(*operands), first) for _ in range(100))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 48, 700])
def test_kernels_that_overlap_in_a_graph_equal_those_run_one_by_one(tokens):
    """Each kernel may start before the last has ended, and reuses its scratch memory."""
    packed, (w13, w2) = ready_linear("cuda", 1024, 1024)[0], ready_moe("cuda", Layer.random(GPTQ, 16, 1024, 256))
    x = torch.empty(tokens, 1024, dtype=FP16, device="cuda")

    def chain(pause):
        y = x
        for _ in range(4):
            pause(y := ops.linear(y, packed))
            weights, ids = y[:, :16].float().softmax(-1).topk(4)
            pause(y := ops.moe(y, w13, w2, weights, ids))
            pause(y := ops.linear(y, packed).tanh() + x)
        return y

    graph, out = captured(lambda: chain(lambda _: None))
    for seed in range(10):
        x.copy_(randn(tokens, 1024, dtype=FP16, seed=seed))
        graph.replay()
        assert torch.equal(out, chain(lambda _: torch.cuda.synchronize()))


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["cuda"])
def test_a_graph_follows_the_masked_counts(where_grouped):
    codes, scales, weights = random_fp4(3, 72, 256, "e8m0")
    packed = ops.pack_fp8_fp4(codes.cuda(), scales.cuda())
    a, a_scales, x = (t.unflatten(0, (3, 80)) for t in fp8_rows(240, 256))
    a, a_scales, counts = a.cuda(), a_scales.cuda(), torch.zeros(3, dtype=torch.int32, device="cuda")
    graph, out = captured(lambda: ops.grouped_gemm_masked(a, a_scales, packed, counts, 4))
    for rows in ([1, 0, 5], [80, 33, 0]):
        counts.copy_(torch.tensor(rows))
        out.zero_()
        graph.replay()
        used = x * (torch.arange(80) < torch.tensor(rows)[:, None])[..., None]
        assert_within(out, used @ weights.mT, FP8_SUM_ERROR * used.abs() @ weights.abs().mT)
