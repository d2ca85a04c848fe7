"""Weights, sizes and routings that other implementations get wrong, from the stored tensors to the result."""

import pytest
import torch
from vllm.model_executor.layers.linear import QKVParallelLinear

from loading.stored_forms import E4M3, FORMS, named, write_folder
from matrices import minifloat
from vllm_layers import (
    DEVICE,
    EXPERTS,
    ON_THIS_DEVICE,
    PROJECTIONS,
    as_rank,
    assert_close,
    build_experts,
    engine_config,
    expected_experts,
    load_experts,
    load_linear,
    over_ranks,
    quant_config,
    random_experts,
    random_routing,
    run_experts,
    whole_experts,
    whole_linear,
)

pytestmark = ON_THIS_DEVICE

NVFP4 = FORMS["modelopt-nvfp4"]
DECODE_AND_PREFILL = pytest.mark.parametrize("tokens", [4, 300])


def pairs(codes):
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()


def nvfp4(codes, scales, factor):
    tensors = {"weight": pairs(codes), "weight_scale": scales.to(E4M3), "weight_scale_2": torch.tensor(factor)}
    return tensors, minifloat(codes, 2, 1) * scales.repeat_interleave(16, 1) * factor


def with_factor(form, rows, columns, factor):
    """A random matrix whose one scale for the whole tensor is `factor`."""
    tensors, weights = form.random(rows, columns)
    name = "weight_scale_2" if form is NVFP4 else "weight_scale"
    return tensors | {name: torch.tensor(factor)}, weights * factor / tensors[name]


def weights_of(layer, columns, tokens):
    """What the layer computes with, found `tokens` columns at a time."""
    identity = torch.eye(columns, dtype=torch.bfloat16, device=DEVICE)
    return torch.cat([layer(rows) for rows in identity.split(tokens)]).T.double().cpu()


def constant_expert(folder, gate, down, up, **options):
    """One FP16 expert of 128 by 128, each of whose matrices multiplies a constant row by the given number."""
    tensors = {}
    for name, gain in zip(PROJECTIONS, (gate, down, up), strict=True):
        matrix = {"weight": torch.ones(128, 128).to(E4M3), "weight_scale": torch.tensor(gain / 128)}
        tensors |= named(f"{EXPERTS}.0.{name}", matrix)
    return whole_experts(folder, FORMS["fp8-tensor"], tensors, (1, 128, 128), engine_config(torch.float16), **options)


def run_ones(layer, tokens, weight):
    routing = torch.full((tokens, 1), weight), torch.zeros(tokens, 1, dtype=torch.int32)
    return run_experts(layer, torch.ones(tokens, 128, dtype=torch.float16), routing)


@pytest.mark.parametrize(
    ("form", "shape"), [("fp8-block", (5472, 256)), ("fp8-block", (576, 256)), ("gptq", (72, 192))]
)
def test_sizes_that_fit_no_tile_and_a_short_last_group(tmp_path, form, shape):
    tensors, weights = FORMS[form].random(*shape)
    layer = whole_linear(tmp_path, FORMS[form], tensors, shape)
    for tokens in (1, 17, 300):
        x = torch.randn(tokens, shape[1]).bfloat16()
        assert_close(layer(x.to(DEVICE)), x.double() @ weights.T)
    assert layer.quant_method.weights.layout.notes == ()


@pytest.mark.gpu
@DECODE_AND_PREFILL
def test_32_mxfp4_experts_of_2880_by_2880(tmp_path, tokens):
    few, weights = random_experts(FORMS["mxfp4"], 2, 2880, 2880)
    tensors = {
        name.replace(f"experts.{expert % 2}.", f"experts.{expert}."): tensor
        for expert in range(32)
        for name, tensor in few.items()
        if f"experts.{expert % 2}." in name
    }
    write_folder(tmp_path, FORMS["mxfp4"].config)
    with as_rank():
        layer = build_experts(quant_config(tmp_path), 32, 2880, 2880)
    x, shares = torch.randn(tokens, 2880).bfloat16(), torch.rand(tokens, 4)
    ids = torch.rand(tokens, 32).topk(4).indices.int()
    got = run_experts(load_experts(layer, tensors), x, (shares, ids))
    assert_close(got, expected_experts(x, (shares, ids % 2), weights))


@pytest.mark.parametrize("form", ["modelopt-nvfp4", "fp8-tensor"])
def test_gate_and_up_keep_scales_that_differ_tenfold(tmp_path, form):
    made = [with_factor(FORMS[form], 128, 128, factor) for factor in (1e-4, 3e-4, 1e-3)]
    tensors = {}
    for name, (stored, _) in zip(PROJECTIONS, made, strict=True):
        tensors |= named(f"{EXPERTS}.0.{name}", stored)
    x, routing = torch.randn(4, 128).bfloat16(), random_routing(4, 1)
    got = run_experts(whole_experts(tmp_path, FORMS[form], tensors, (1, 128, 128)), x, routing)
    assert_close(got, expected_experts(x, routing, [[weights for _, weights in made]]))


@pytest.mark.parametrize("form", ["modelopt-nvfp4", "fp8-tensor"])
def test_q_k_and_v_keep_scales_that_differ_tenfold(tmp_path, form):
    factors = {"q": 1e-4, "k": 1e-3, "v": 1e-2}
    made = {part: with_factor(FORMS[form], 40, 128, factor) for part, factor in factors.items()}
    write_folder(tmp_path, FORMS[form].config)
    with as_rank():
        layer = QKVParallelLinear(128, 40, 1, 1, False, quant_config=quant_config(tmp_path), prefix="attn.qkv_proj")
    x = torch.randn(4, 128).bfloat16()
    out, _ = load_linear(layer, {part: tensors for part, (tensors, _) in made.items()})(x.to(DEVICE))
    for got, (_, weights) in zip(out.chunk(3, 1), made.values(), strict=True):
        assert_close(got, x.double() @ weights.T)


@DECODE_AND_PREFILL
def test_nvfp4_block_scales_at_both_ends_of_their_range(tmp_path, tokens):
    tensors, weights = nvfp4(torch.randint(16, (64, 128)), torch.tensor([448, 2**-7]).repeat(64, 4), 2**-3)
    assert torch.equal(weights_of(whole_linear(tmp_path, NVFP4, tensors, (64, 128)), 128, tokens), weights)


@DECODE_AND_PREFILL
@pytest.mark.parametrize("low", [111, 87])
def test_mxfp4_exponents_far_apart_in_one_row(tmp_path, low, tokens):
    codes, exponents = torch.randint(16, (64, 128)), torch.tensor([127, low]).repeat(64, 2)
    tensors = {"weight_packed": pairs(codes), "weight_scale": exponents.byte()}
    weights = minifloat(codes, 2, 1) * 2.0 ** (exponents.double() - 127).repeat_interleave(32, 1)
    assert torch.equal(weights_of(whole_linear(tmp_path, FORMS["ct-mxfp4"], tensors, (64, 128)), 128, tokens), weights)


@DECODE_AND_PREFILL
def test_tiny_block_scales(tmp_path, tokens):
    tensors, weights = FORMS["fp8-block"].random(128, 256)
    tensors["weight_scale_inv"] *= 2.0**-65  # to about 1e-23
    x = torch.randn(tokens, 256).bfloat16()
    got = whole_linear(tmp_path, FORMS["fp8-block"], tensors, (128, 256))(x.to(DEVICE))
    assert_close(got, x.double() @ weights.T * 2.0**-65)


@DECODE_AND_PREFILL
@pytest.mark.parametrize(("form", "activations"), [("gptq", "16bit"), ("gptq", "int8"), ("fp8-block", "fp8")])
def test_rows_of_zeros_or_of_tiny_values(tmp_path, form, activations, tokens):
    """Results below BF16's normal numbers may be flushed. The limit for the others allows for 8-bit activations."""
    tensors, weights = FORMS[form].random(128, 256)
    x = torch.randn(tokens, 256)
    x[0], x[1], x[2] = 0, x[1] / x[1].abs().max() * 1e-38, x[2] * 1e-25
    layer = whole_linear(tmp_path, FORMS[form], tensors, (128, 256), activations=activations)
    got, wanted = layer(x.bfloat16().to(DEVICE)).double().cpu(), x.bfloat16().double() @ weights.T
    assert got.isfinite().all()
    assert not got[0].any()
    assert (got[1] - wanted[1]).abs().max() <= 2 * torch.finfo(torch.bfloat16).tiny
    assert ((got - wanted)[2:].norm(dim=1) / wanted[2:].norm(dim=1)).max() < 0.05


@DECODE_AND_PREFILL
def test_no_overflow_before_the_last_scale(tmp_path, tokens):
    tensors, _ = nvfp4(torch.full((64, 128), 7), torch.full((64, 8), 448.0), 2**-12)
    layer = whole_linear(tmp_path, NVFP4, tensors, (64, 128), torch.float16)
    assert layer(torch.ones(tokens, 128, dtype=torch.float16, device=DEVICE)).unique().tolist() == [84]


@DECODE_AND_PREFILL
def test_no_overflow_before_the_routing_weight(tmp_path, tokens):
    got = run_ones(constant_expert(tmp_path, 32, 1e5 / 32, 1), tokens, 0.25)
    assert (got - 25000).abs().max() <= 8  # FP16 has steps of 16 here


@DECODE_AND_PREFILL
def test_the_swiglu_limit_reaches_the_kernel(tmp_path, tokens):
    got = run_ones(constant_expert(tmp_path, 20, 1, -20, swiglu_limit=10.0), tokens, 1.0)
    assert (got + 100).abs().max() < 0.1


@DECODE_AND_PREFILL
def test_padding_rows_touch_no_other(tmp_path, tokens):
    tensors, weights = random_experts(FORMS["gptq"], 8, 128, 128)
    layer = whole_experts(tmp_path, FORMS["gptq"], tensors, (8, 128, 128))
    x, shares = torch.randn(tokens, 128).bfloat16(), torch.rand(tokens, 8)
    ids = torch.rand(tokens, 8).argsort().int()
    x[0], ids[0] = torch.nan, 0
    x[1], shares[1], ids[1] = torch.nan, torch.nan, -1
    shares[2, ::2], ids[2, ::2] = torch.nan, -1
    got = run_experts(layer, x, (shares, ids))
    assert not got[1].any()
    assert_close(got[1:], expected_experts(x, (shares, ids), weights)[1:])
    assert run_experts(layer, x[:0], (shares[:0], ids[:0])).shape == (0, 128)


@DECODE_AND_PREFILL
@pytest.mark.parametrize("ranks", [1, 2])
def test_every_token_on_one_expert_and_a_rank_with_none(tmp_path, ranks, tokens):
    tensors, weights = random_experts(FORMS["gptq"], 16, 128, 128)
    write_folder(tmp_path, FORMS["gptq"].config, tensors)
    x, routing = torch.randn(tokens, 128).bfloat16(), (torch.rand(tokens, 1), torch.full((tokens, 1), 13).int())
    total, _ = over_ranks(tmp_path, ranks, (16, 128, 128), tensors, x, routing, expert_parallel=ranks > 1)
    assert_close(total, expected_experts(x, routing, weights))


@DECODE_AND_PREFILL
@pytest.mark.parametrize("ranks", [1, 2])
def test_each_expert_has_its_own_activation_order(tmp_path, ranks, tokens):
    tensors, weights = random_experts(FORMS["gptq-desc-act"], 3, 256, 256)
    write_folder(tmp_path, FORMS["gptq-desc-act"].config, tensors)
    x, routing = torch.randn(tokens, 256).bfloat16(), random_routing(tokens, 3)
    total, _ = over_ranks(tmp_path, ranks, (3, 256, 256), tensors, x, routing)
    assert_close(total, expected_experts(x, routing, weights))


@pytest.mark.gpu
def test_offsets_beyond_32_bits(tmp_path):
    """Only the first and the last expert are loaded. The others stay zero."""
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    few, weights = random_experts(FORMS["fp8-block"], 2, 7168, 1024)
    write_folder(tmp_path, FORMS["fp8-block"].config)
    with as_rank(config=engine_config(load_format="dummy")):
        layer = build_experts(quant_config(tmp_path), 320, 7168, 1024)
    load_experts(layer, {name.replace("experts.1.", "experts.319."): tensor for name, tensor in few.items()})
    assert layer.quant_method.w13.codes.nbytes > 2**32
    for tokens in (4, 40_000):
        x, shares = torch.randn(tokens, 7168, dtype=torch.bfloat16, device=DEVICE), torch.rand(tokens, 8) + 0.25
        ids = torch.randint(1, 319, (tokens, 8), dtype=torch.int32)
        ids[:, 0], ids[:, 7], rows = 0, 319, [0, tokens // 2, -2, -1]
        got = layer.forward_modular(x, shares.to(DEVICE), ids.to(DEVICE))[rows]
        assert_close(got, expected_experts(x[rows].cpu(), (shares[rows][:, ::7], ids[rows][:, ::7] // 319), weights))
    del layer, x
    torch.cuda.empty_cache()


@pytest.mark.gpu
@DECODE_AND_PREFILL
def test_a_shared_expert_runs_beside_the_routed_ones_in_one_graph(tmp_path, tokens):
    form, shape = FORMS["gptq"], (512, 512)
    routed = whole_experts(tmp_path / "routed", form, random_experts(form, 4, *shape)[0], (4, *shape))
    shared = whole_linear(tmp_path / "shared", form, form.random(*shape)[0], shape)
    x = torch.zeros(tokens, 512, dtype=torch.bfloat16, device=DEVICE)
    routing = [tensor.to(DEVICE) for tensor in random_routing(tokens, 4)]
    graph, second = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        second.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(second):
            beside = [shared(x) for _ in range(4)]
        results = [routed.forward_modular(x, *routing) for _ in range(2)]
        torch.cuda.current_stream().wait_stream(second)
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert all(torch.equal(result, shared(x)) for result in beside)
        assert all(torch.equal(result, routed.forward_modular(x, *routing)) for result in results)
