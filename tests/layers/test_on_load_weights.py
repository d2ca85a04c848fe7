"""Plain layers under `--quantization-config` get the weights that each form defines."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from vllm import _custom_ops
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.layers.quantization.online import base
from vllm.model_executor.layers.quantization.online.int8 import Int8OnlineMoEMethod
from vllm.model_executor.layers.quantization.utils import mxfp4_utils
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from moe_quant_plugin.layers.online import forms, quantize
from moe_quant_plugin.testing.cpu import quantizers as stand_ins
from on_load import (
    BLOCKS,
    EXPERT_FORMS,
    LINEAR_FORMS,
    QKV,
    SIZES,
    as_experts,
    assert_rounded,
    engine,
    in_order,
    load,
    load_ranks,
    only_experts,
    only_linear,
    plain,
    plain_experts,
    qkv,
    served,
    tensors_of_qkv,
)
from vllm_layers import (
    DEVICE,
    EXPERTS,
    LINEAR,
    ON_THIS_DEVICE,
    assert_close,
    expected_experts,
    random_biases,
    random_routing,
    run_experts,
)

pytestmark = ON_THIS_DEVICE


def test_every_form_of_vllm_is_served_but_the_lookup_table():
    theirs = base._ONLINE_LINEAR_METHODS.keys() | base._ONLINE_MOE_METHODS.keys()
    assert theirs - forms.FORMS.keys() == {base.kLutBStatic}


@pytest.mark.parametrize("form", LINEAR_FORMS)
def test_each_rank_of_linear_layers(folder, form, monkeypatch):
    """Blocks run across q, k and v. A rank's 80 columns of o_proj end inside a group."""
    monkeypatch.setattr(quantize, "_CHUNK_WEIGHTS", 1)
    tensors = tensors_of_qkv() | {f"{LINEAR}.weight": plain(136, 160)}
    *parts, o_proj = tensors.values()
    models = load_ranks(
        folder, lambda config: qkv(config) | only_linear(config, 136, 160), tensors, lambda: engine({"linear": form}), 2
    )
    for rank, model in enumerate(models):
        for name, weights, context in (
            (QKV, torch.cat([part.chunk(2)[rank] for part in parts]), {"whole": torch.cat(parts)}),
            (LINEAR, o_proj.chunk(2, 1)[rank], {"whole": o_proj, "whole_rows": o_proj}),
        ):
            layer, x = model.get_submodule(name), torch.randn(5, weights.shape[1]).bfloat16()
            (got,) = served(layer.quant_method.weights)
            assert_rounded(got, form, weights, **context)
            assert_close(layer(x.to(DEVICE)), x.double() @ got.T)


@pytest.mark.parametrize("form", EXPERT_FORMS)
@pytest.mark.parametrize(("dtype", "expert_parallel"), [(torch.bfloat16, False), (torch.float16, True)])
def test_each_rank_of_experts(folder, form, dtype, expert_parallel):
    """A rank's width of 144 is no whole number of blocks, or of groups of 32."""
    sizes = 4, 128, 288
    (tensors, weights), (bias_tensors, biases) = plain_experts(*sizes, dtype), random_biases(*sizes)
    tensors = dict(sorted((tensors | bias_tensors).items()))  # the other rank's experts follow the first's
    layers, config = partial(only_experts, sizes=sizes, has_bias=True), partial(engine, {"moe": form}, dtype)
    models = load_ranks(folder, layers, tensors, config, 2, expert_parallel=expert_parallel)
    shares = [as_experts(model.get_submodule(EXPERTS).quant_method) for model in models]
    for rank, experts in enumerate(shares):
        for local, got in enumerate(experts):
            gate, down, up = weights[local + 2 * rank * expert_parallel]
            mine = slice(None) if expert_parallel else slice(144 * rank, 144 * (rank + 1))
            assert_rounded(got[0], form, gate[mine], whole=torch.cat([gate, up]))
            assert_rounded(got[1], form, up[mine], whole=torch.cat([gate, up]))
            assert_rounded(got[2], form, down[:, mine], whole=down, whole_rows=down)
    joined = [
        [torch.cat(pair, at // 2) for at, pair in enumerate(zip(*two, strict=True))]
        for two in zip(*shares, strict=True)
    ]
    whole = in_order(shares[0] + shares[1] if expert_parallel else joined)
    x, routing = torch.randn(6, 128).to(dtype), random_routing(6, 4)
    total = sum(run_experts(model.get_submodule(EXPERTS), x, routing) for model in models)
    assert_close(total, expected_experts(x, routing, whole, biases=biases), dtype)


def test_experts_without_a_gate(folder):
    tensors, weights = plain_experts(*SIZES)
    tensors = {name: tensor for name, tensor in tensors.items() if "gate" not in name}
    options = {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}
    layer = load(folder, partial(only_experts, **options), tensors, engine(BLOCKS)).get_submodule(EXPERTS)
    ups, downs = served(layer.quant_method.w13), served(layer.quant_method.w2)
    for (_, down, up), got_up, got_down in zip(weights, ups, downs, strict=True):
        assert_rounded(got_up, "fp8_per_block", up)
        assert_rounded(got_down, "fp8_per_block", down)
    x, routing = torch.randn(6, 256).bfloat16(), random_routing(6, 2)
    wanted = expected_experts(x, routing, list(zip(ups, downs, ups, strict=True)), lambda _, up: up.relu().square())
    assert_close(run_experts(layer, x, routing), wanted)


@pytest.mark.parametrize("form", ["fp8_per_channel", "int4_per_group_32_asym"])
def test_the_last_rank_of_a_padded_head(folder, form):
    weights = plain(200, 128)
    option = {"targets": {"lm_head": form if form == "fp8_per_channel" else {"weight": form}}}

    def head(config):
        return {"lm_head": ParallelLMHead(200, 128, quant_config=config, prefix="lm_head")}

    layer = load(folder, head, {"lm_head.weight": weights}, engine(option), rank=1, ranks=2).lm_head
    (got,), x = served(layer.quant_method.weights), torch.randn(3, 128).bfloat16()
    assert_rounded(got[:72], form, weights[128:])
    assert got.shape == (128, 128) and not got[72:].any()
    assert_close(layer.quant_method.apply(layer, x.to(DEVICE)), x.double() @ got.T)


@pytest.mark.parametrize("form", EXPERT_FORMS)
def test_an_expert_of_zeros_and_rows_that_are_far_smaller_than_the_rest(folder, form):
    tensors, weights = plain_experts(*SIZES)
    weights[0][0][:8] *= 2.0**-20
    weights[0][1][:8] = 0
    for matrix in weights[1]:
        matrix.zero_()
    first, second = as_experts(
        load(folder, only_experts, tensors, engine({"moe": form})).get_submodule(EXPERTS).quant_method
    )
    assert first[0][:8].abs().max() < 2.0**-17
    assert not first[2][:8].any() and not any(matrix.any() for matrix in second)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_int8_codes_are_those_of_vllms_method(folder, dtype):
    """It is the one quantizer that vLLM does not offer as a function."""
    tensors, weights = plain_experts(*SIZES, dtype)
    config = engine({"moe": "int8_per_channel_weight_only"}, dtype)
    method = load(folder, only_experts, tensors, config).get_submodule(EXPERTS).quant_method
    theirs = torch.nn.Module()
    theirs.num_experts = theirs.local_num_experts = len(weights)
    w13, w2 = torch.stack([torch.cat([gate, up]) for gate, _, up in weights]), torch.stack([one[1] for one in weights])
    Int8OnlineMoEMethod._quantize_weights(
        SimpleNamespace(moe=SimpleNamespace(tp_size=1)), theirs, w13.to(DEVICE), w2.to(DEVICE)
    )
    assert torch.equal(served(method.w13), (theirs.w13_weight.double() * theirs.w13_scale[..., None]).cpu())
    assert torch.equal(served(method.w2), (theirs.w2_weight.double() * theirs.w2_scale[..., None]).cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_torch_gives_the_bits_of_vllms_gpu_kernels(dtype):
    """The CPU engine's stand-ins, and the torch form that we use where vLLM's experts use a kernel."""
    weights = plain(300, 512, dtype)
    weights[7] = 0
    on_gpu, scale = weights.to(DEVICE), weights.abs().max().float().reshape(1) / 448
    per_channel = forms.FORMS[base.kFp8StaticChannelSym].quantize
    for theirs, ours in (
        (mxfp4_utils.mxfp4_quantize(on_gpu), stand_ins.mxfp4_quantize(weights)),
        (_custom_ops.scaled_fp8_quant(on_gpu, scale.to(DEVICE)), stand_ins.scaled_fp8_quant(weights, scale)),
        (
            _custom_ops.scaled_fp8_quant(on_gpu, use_per_token_if_dynamic=True),
            per_channel(on_gpu, on_gpu.abs().amax(1, keepdim=True).float()),
        ),
    ):
        for got, wanted in zip(ours, theirs, strict=True):
            assert torch.equal(got.cpu().view(torch.uint8), wanted.cpu().view(torch.uint8))


def test_a_merged_layer_with_rows_of_padding(folder):
    name, parts = "model.layers.0.mlp.gate_up_proj", [plain(40, 128), plain(72, 128)]

    def layers(config):
        return {
            name: MergedColumnParallelLinear(128, [40, 72], False, quant_config=config, prefix=name, padding_size=16)
        }

    tensors = {f"{name}.weight:{shard}": part for shard, part in enumerate(parts)}
    (got,) = served(load(folder, layers, tensors, engine(BLOCKS)).get_submodule(name).quant_method.weights)
    assert_rounded(got, "fp8_per_block", torch.cat([*parts, torch.zeros(16, 128).bfloat16()]))
