"""Plain layers under `--quantization-config`: their weights, their memory, and what is refused or left to vLLM."""

import gc
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm import _custom_ops
from vllm.config import LoadConfig
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, ReplicatedLinear
from vllm.model_executor.layers.quantization.online import base
from vllm.model_executor.layers.quantization.online.int8 import Int8OnlineMoEMethod
from vllm.model_executor.layers.quantization.utils import mxfp4_utils, mxfp8_utils
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload import finalize_layerwise_processing, initialize_layerwise_reload

from loading.stored_forms import FORMS, named, write_folder
from moe_quant_plugin.layers import compat
from moe_quant_plugin.layers.online import forms, quantize
from moe_quant_plugin.testing.cpu import quantizers as stand_ins
from on_load import (
    EXPERT_FORMS,
    LINEAR_FORMS,
    assert_rounded,
    engine,
    feed,
    load,
    load_ranks,
    plain,
    plain_experts,
    quantizers,
    served,
)
from vllm_layers import (
    DEVICE,
    EXPERTS,
    LINEAR,
    ON_THIS_DEVICE,
    as_rank,
    assert_close,
    build_experts,
    build_linear,
    build_model,
    expected_experts,
    finish_model,
    quant_config,
    random_biases,
    random_experts,
    random_routing,
    run_experts,
)

pytestmark = ON_THIS_DEVICE

QKV = "model.layers.0.self_attn.qkv_proj"
SIZES = 2, 256, 128
BLOCKS = {"linear": "fp8_per_block", "moe": "fp8_per_block"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


def only_linear(config, rows=128, columns=256):
    return {LINEAR: build_linear(config, rows, columns)}


def only_experts(config, sizes=SIZES, **options):
    return {EXPERTS: build_experts(config, *sizes, **options)}


def both(config):
    return only_linear(config) | only_experts(config)


def tensors_of_both():
    return plain_experts(*SIZES)[0] | {f"{LINEAR}.weight": plain(128, 256)}


def qkv(config, bias=False):
    config.packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
    return {QKV: QKVParallelLinear(256, 48, 4, 2, bias, quant_config=config, prefix=QKV, return_bias=False)}


def tensors_of_qkv():
    return {f"{QKV}.weight:{part}": plain(rows, 256) for part, rows in zip("qkv", (192, 96, 96), strict=True)}


def as_experts(method):
    """Each expert's gate, down and up weights as they are served."""
    return [[*w13.chunk(2), w2] for w13, w2 in zip(served(method.w13), served(method.w2), strict=True)]


def in_order(experts):
    return [[gate, down, up] for gate, up, down in experts]


def test_every_form_of_vllm_is_served_but_the_lookup_table():
    theirs = base._ONLINE_LINEAR_METHODS.keys() | base._ONLINE_MOE_METHODS.keys()
    assert theirs - forms.FORMS.keys() == {base.kLutBStatic}


# The weights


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


# Memory


class LivePlainBytes(TorchDispatchMode):
    """The peak of the 16-bit storage that torch's operators have made, other than on the meta device."""

    def __init__(self, loaded):
        super().__init__()
        self.peak, self._live = 0, {}
        self._known = {tensor.untyped_storage().data_ptr() for tensor in loaded}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.bfloat16 and not result.is_meta:
            storage = result.untyped_storage()
            if storage.data_ptr() not in self._known:
                self._live[storage.data_ptr()] = weakref.ref(storage)
            self._live = {address: held for address, held in self._live.items() if held() is not None}
            self.peak = max(self.peak, sum(held().nbytes() for held in self._live.values()))
        return result


@pytest.mark.parametrize("order", ["by layer", "by projection", "dummy"])
def test_only_one_layer_at_a_time_has_16_bit_memory(folder, order):
    """Also when every layer's last tensor comes at the end, as it may in a checkpoint of several files."""
    names, sizes = [f"model.layers.{block}.mlp.experts" for block in range(4)], (4, 128, 128)
    tensors = {key: tensor for name in names for key, tensor in plain_experts(*sizes, prefix=name)[0].items()}
    one_layer = sum(tensor.nbytes for tensor in tensors.values()) // len(names)
    if order == "by projection":
        tensors = dict(sorted(tensors.items(), key=lambda item: item[0].split(".")[-2]))
    config = engine({"moe": "fp8_per_block"}, load_format="dummy" if order == "dummy" else "auto")
    with as_rank(config=config), quantizers(), LivePlainBytes(tensors.values()) as live:
        model = build_model(folder, lambda config: {name: build_experts(config, *sizes, prefix=name) for name in names})
        assert live.peak == 0
        if order == "dummy":
            DummyModelLoader(LoadConfig()).load_weights(model, None)
        else:
            feed(model, tensors)
    assert one_layer <= live.peak < 1.25 * one_layer
    assert all(parameter.dtype != torch.bfloat16 and not parameter.is_meta for parameter in model.parameters())


def test_what_vllm_notes_for_reloads_keeps_no_weights_alive(folder):
    model = load(folder, both, tensors_of_both(), engine(BLOCKS))
    codes = [weakref.ref(parameter) for parameter in model.parameters()]
    del model
    with as_rank():  # vLLM remembers the last config, and that its layers
        gc.collect()
    assert codes and not any(held() is not None for held in codes)


# Reloads


@pytest.mark.parametrize("start", ["auto", "dummy"])
@pytest.mark.parametrize("form", ["fp8_per_block", "mxfp4"])
def test_a_reload_quantizes_new_weights_into_the_same_storage(folder, form, start):
    def layers(config):
        return qkv(config, bias=True) | only_experts(config, has_bias=True)

    def new_tensors():
        (tensors, weights), (bias_tensors, biases) = plain_experts(*SIZES), random_biases(*SIZES)
        own = tensors_of_qkv()
        own = {name.replace("weight", "bias"): torch.randn(len(part)).bfloat16() for name, part in own.items()} | own
        return own | bias_tensors | tensors, weights, biases

    config = engine({"linear": form, "moe": form}, load_format=start)
    with as_rank(0, 2, expert_parallel=True, config=config), quantizers():
        model = build_model(folder, layers)
        if start == "dummy":
            DummyModelLoader(LoadConfig()).load_weights(model, None)
        else:
            feed(model, new_tensors()[0])
        finish_model(model)
        before = {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
        for _ in range(2):
            tensors, weights, biases = new_tensors()
            initialize_layerwise_reload(model)
            feed(model, tensors)
            assert {name: parameter.data_ptr() for name, parameter in model.named_parameters()} == before
            finalize_layerwise_processing(model, None)
    linear, experts = model.get_submodule(QKV), model.get_submodule(EXPERTS)
    mine = {
        kind: torch.cat([tensors[f"{QKV}.{kind}:{part}"].chunk(2)[0] for part in "qkv"]) for kind in ("weight", "bias")
    }
    (got,), x, routing = served(linear.quant_method.weights), torch.randn(6, 256).bfloat16(), random_routing(6, 2)
    assert_rounded(got, form, mine["weight"])
    assert_close(linear(x.to(DEVICE)), x.double() @ got.T + mine["bias"])
    local = in_order(as_experts(experts.quant_method))
    for one, source in zip(local[0], weights[0], strict=True):
        assert_rounded(one, form, source)
    assert_close(run_experts(experts, x, routing), expected_experts(x, routing, local, biases=biases))


# The proof that every weight arrived


@pytest.mark.parametrize(
    ("left_out", "message"),
    [
        (f"{EXPERTS}.1.up_proj.weight", f"{EXPERTS}.1.up_proj.weight is missing"),
        (f"{EXPERTS}.0.down_proj.bias", f"{EXPERTS}.0.down_proj.bias is missing"),
        (EXPERTS, f"{EXPERTS}.0.gate_proj.weight is missing"),
        (f"{QKV}.weight:k", f"{QKV}: weight of part k is missing"),
    ],
)
def test_a_missing_tensor_is_named(folder, left_out, message):
    tensors = tensors_of_qkv() | plain_experts(*SIZES)[0] | random_biases(*SIZES)[0]
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(left_out)}
    with pytest.raises(ValueError, match=f"{message}; the checkpoint lacks it"):
        load(folder, lambda config: qkv(config) | only_experts(config, has_bias=True), kept, engine(BLOCKS))


def test_a_tensor_that_comes_twice_does_not_stand_in_for_another(folder):
    """vLLM only counts elements."""
    q, k, _ = tensors_of_qkv().items()
    with pytest.raises(ValueError, match="weight of part v is missing"):
        load(folder, qkv, [q, k, k], engine(BLOCKS))


def test_an_expert_that_comes_after_its_layer_is_packed_is_refused(folder):
    tensors = list(plain_experts(*SIZES)[0].items())
    with pytest.raises(ValueError, match=f"{EXPERTS}: the weights are already packed"):
        load(folder, only_experts, [*tensors, tensors[0]], engine(BLOCKS))


def test_a_write_past_the_loader_is_noticed(folder):
    """The meta device swallows it, and vLLM's own online methods would serve zeros."""
    with as_rank(config=engine(BLOCKS)):
        model = build_model(folder, only_linear)
        model.get_submodule(LINEAR).weight.data.copy_(plain(128, 256))
        with pytest.raises(ValueError, match=rf"{LINEAR}: weight is missing.*add the layer to the ignore list"):
            finalize_layerwise_processing(model, None)


def test_a_loader_that_the_model_has_put_in_is_used(folder):
    def layers(config):
        layer = build_linear(config, 128, 256)
        layer.weight.weight_loader = lambda param, loaded_weight: param.data.copy_(loaded_weight.T)
        layer._use_min_latency_gemm = True  # as DeepSeek's sets on Hopper, to multiply by `weight` itself
        return {LINEAR: layer}

    weights = plain(128, 256)
    layer = load(folder, layers, {f"{LINEAR}.weight": weights.T}, engine(BLOCKS)).get_submodule(LINEAR)
    assert_rounded(served(layer.quant_method.weights)[0], "fp8_per_block", weights)
    assert not layer._use_min_latency_gemm


def test_a_layer_that_no_model_loader_builds(folder):
    weights = plain(128, 256)
    with as_rank(config=engine(BLOCKS)), quantizers():
        layer = build_linear(quant_config(folder), 128, 256)
        layer.weight.weight_loader(layer.weight, weights)
    assert_rounded(served(layer.quant_method.weights)[0], "fp8_per_block", weights)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        (f"{LINEAR}.weight", lambda t: torch.cat([t, t], 1), r"weight is \[128, 512\], not \[128, 256\]"),
        (f"{LINEAR}.weight", lambda t: t.to(torch.float8_e4m3fn), "only plain weights are quantized on load"),
        (f"{LINEAR}.weight", lambda t: t.index_fill(0, torch.tensor(99), torch.inf), f"{LINEAR}: .* not finite"),
        (
            f"{EXPERTS}.1.up_proj.weight",
            lambda t: t.index_fill(1, torch.tensor(3), torch.nan),
            "up_proj: .* not finite",
        ),
        (f"{EXPERTS}.1.up_proj.weight", lambda t: t[:, :-8], "1.up_proj.weight is missing"),
        (f"{EXPERTS}.1.down_proj.weight", lambda t: torch.cat([t, t]), "w2_weight is .* does not fit this layer"),
    ],
)
def test_a_bad_tensor_is_refused(folder, name, spoil, message):
    tensors = tensors_of_both()
    with pytest.raises(ValueError, match=message):
        load(folder, both, tensors | {name: spoil(tensors[name])}, engine(BLOCKS))


@pytest.mark.parametrize(
    ("shape", "message"), [((128, 8), "moved a weight by .* more than rounding can"), ((-1,), "a layout that")]
)
def test_a_quantizer_that_swizzles_its_scales_stops_the_load(folder, monkeypatch, shape, message):
    def swizzling(weight, **_):
        codes, scales = mxfp8_utils._mxfp8_e4m3_quantize_torch(weight, is_sf_swizzled_layout=True)
        return codes, scales.view(shape)

    monkeypatch.setattr(mxfp8_utils, "mxfp8_e4m3_quantize", swizzling)
    with pytest.raises(ValueError, match=f"{LINEAR}: vLLM's quantizer .*{message}.*without --quantization moe_quant"):
        load(folder, only_linear, {f"{LINEAR}.weight": plain(128, 256)}, engine({"linear": "mxfp8"}))


# Which layers, and whose kernels


def test_the_summary_tells_which_layers_were_quantized(folder, log, card):
    card(90)
    other, option = "model.layers.1.self_attn.o_proj", BLOCKS | {"ignore": ["*.1.self_attn.*"]}
    tensors = tensors_of_both() | {f"{other}.weight": plain(128, 256)}
    with mock.patch("vllm.model_executor.layers.linear.UnquantizedLinearMethod.process_weights_after_loading"):
        layers = lambda config: both(config) | {other: build_linear(config, 128, 256, other)}  # noqa: E731
        load(folder, layers, tensors, engine(option, activations="auto"))
    ours = "FP8 in blocks of 128x128, quantized on load, on moe_quant's kernels, with FP8 activations"
    assert f"1 linear layer: {ours}" in log.text
    assert f"1 MoE layer: {ours}" in log.text
    assert f"1 linear layer: not quantized, on vLLM's kernels ({other})" in log.text
    assert "selects none" not in log.text


def test_a_pattern_that_selects_nothing_is_reported(folder, log):
    with mock.patch("vllm.model_executor.layers.linear.UnquantizedLinearMethod.process_weights_after_loading"):
        load(folder, only_linear, {}, engine({"targets": {"*o_prj": "mxfp8"}}))
    assert "--quantization-config selects none of these layers" in log.text


@pytest.mark.parametrize("activations", ["auto", "fp8"])
def test_targets_give_each_layer_its_form_and_null_keeps_16_bit_activations(folder, card, activations):
    card(90)
    weight_only = {"weight": "fp8_per_channel_static", "activation": None}
    option = {"targets": {"re:.*[qkv]_proj": weight_only, LINEAR: "fp8_per_block", "*.experts": "mxfp4"}}
    tensors = tensors_of_both() | tensors_of_qkv()
    model = load(folder, lambda config: qkv(config) | both(config), tensors, engine(option, activations=activations))
    packed = [model.get_submodule(name).quant_method.weights for name in (QKV, LINEAR)]
    packed.append(model.get_submodule(EXPERTS).quant_method.w2)
    assert [one.layout.format.weight_type.name for one in packed] == ["FP8", "FP8", "MXFP4"]
    assert [one.layout.policy.activations.is_fp8 for one in packed] == [False, True, activations == "fp8"]


def test_the_plain_layers_of_a_quantized_checkpoint(tmp_path, log):
    """Its experts are in activation order, so they need every `g_idx`."""
    form = FORMS["gptq-desc-act"]
    (tensors, weights), source = random_experts(form, *SIZES), plain(128, 256)
    tensors[f"{LINEAR}.weight"] = source
    model = load(write_folder(tmp_path, form.config, tensors), both, tensors, engine({"linear": "mxfp8"}))
    assert_rounded(served(model.get_submodule(LINEAR).quant_method.weights)[0], "mxfp8", source)
    x, routing = torch.randn(6, 256).bfloat16(), random_routing(6, 2)
    assert_close(run_experts(model.get_submodule(EXPERTS), x, routing), expected_experts(x, routing, weights))
    assert "1 linear layer: MXFP8 in groups of 32, quantized on load, on moe_quant's" in log.text


def test_null_keeps_16_bit_activations_in_a_checkpoint_that_declares_fp8(tmp_path, card):
    card(90)
    form = FORMS["fp8-block"]
    tensors = random_experts(form, *SIZES)[0] | named(LINEAR, form.random(128, 256)[0])
    config = engine({"moe": {"activation": None}}, activations="auto")
    model = load(write_folder(tmp_path, form.config, tensors), both, tensors, config)
    assert model.get_submodule(LINEAR).quant_method.weights.layout.policy.activations.is_fp8
    assert not model.get_submodule(EXPERTS).quant_method.w13.layout.policy.activations.is_fp8


@pytest.fixture
def vllm_has_kernels(monkeypatch):
    """vLLM's online methods build their layers here whatever the machine, and choose no kernel."""
    online = "vllm.model_executor.layers.quantization.online"
    for path in ("fp8.init_fp8_linear_kernel", "mxfp4.init_mxfp4_linear_kernel", "mxfp8.init_mxfp8_linear_kernel"):
        monkeypatch.setattr(f"{online}.{path}", mock.Mock())
    for path in ("fp8.select_fp8_moe_backend", "lm_head.choose_mp_linear_kernel"):
        monkeypatch.setattr(f"{online}.{path}", mock.Mock(return_value=(None, None)))
    with compat.skipping_kernel_selection():
        yield


def tied_head(config):
    return {"lm_head": ParallelLMHead(256, 128, quant_config=config, prefix="lm_head")}


def fp32_router(config):
    return {"gate": ReplicatedLinear(256, 8, False, params_dtype=torch.float32, quant_config=config, prefix="gate")}


def offloading(config):
    config.offload_config.uva.cpu_offload_gb = 1


def named_back_end(config):
    config.kernel_config.moe_backend = "triton"


PER_TOKEN = {"weight": "fp8_per_channel_static", "activation": "fp8_per_token"}
INT4_HEAD = {"targets": {"lm_head": {"weight": "int4_per_group_32_asym"}}}


@pytest.mark.parametrize(
    ("option", "layers", "change", "method", "cause"),
    [
        ({"linear": "mxfp4_hadamard32"}, only_linear, None, "InputHadamardLinearMethod", "a Hadamard rotation"),
        ({"linear": PER_TOKEN}, only_linear, None, "Fp8PtpcOnlineLinearMethod", "activations (fp8_per_token in"),
        (INT4_HEAD, tied_head, None, "Int4PerGroup32AsymLMHeadMethod", "a head that is tied to the embedding"),
        (BLOCKS, fp32_router, None, "Fp8PerBlockOnlineLinearMethod", "a layer that computes in float32"),
        (BLOCKS, only_linear, offloading, "Fp8PerBlockOnlineLinearMethod", "on load with --cpu-offload-gb"),
        (BLOCKS, only_experts, named_back_end, "Fp8PerBlockOnlineMoEMethod", "--moe-backend triton"),
    ],
)
def test_what_our_kernels_lack_is_left_to_vllm_or_refused(
    folder, log, vllm_has_kernels, option, layers, change, method, cause
):
    (folder / "config.json").write_text('{"tie_word_embeddings": true}')

    def build(fallback):
        with as_rank(config=engine(option, fallback=fallback)) as config:
            (change or id)(config)
            return build_model(folder, layers)

    model = build("auto")
    assert [type(one.quant_method).__name__ for one in model.modules() if hasattr(one, "quant_method")] == [method]
    model.process_weights_after_loading()
    (line,) = {line for line in log.text.splitlines() if "quantized on load, on vLLM's kernels, since" in line}
    assert cause in line
    with pytest.raises(ValueError, match='"fallback": "auto"') as refusal:
        build("never")
    assert cause in str(refusal.value)


def test_a_quantized_layer_that_is_selected_is_left_for_vllm_to_quantize_again(tmp_path, log, vllm_has_kernels):
    form = FORMS["fp8-block"]
    folder = write_folder(tmp_path, form.config, named(LINEAR, form.random(128, 256)[0]))
    with as_rank(config=engine({"linear": "mxfp8"}, fallback="auto")):
        model = build_model(folder, only_linear)
    method = model.get_submodule(LINEAR).quant_method
    assert [type(one).__name__ for one in (method, method.requantization_source)] == [
        "Mxfp8OnlineLinearMethod",
        "Fp8LinearMethod",
    ]
    model.process_weights_after_loading()
    assert "on vLLM's kernels, since moe_quant does not support quantizing a quantized layer again" in log.text
    with as_rank(config=engine({"linear": "mxfp8"})), pytest.raises(ValueError, match="its ignore list can spare it"):
        build_model(folder, only_linear)


@pytest.mark.parametrize(
    ("arch", "form", "fallback", "is_ours"),
    [
        (100, "fp8_per_block", "auto", False),
        (100, "fp8_per_block", "never", True),
        (120, "fp8_per_block", "auto", True),
        (75, "fp8_per_block", "auto", True),
        (75, "mxfp8", "auto", False),
    ],
)
def test_the_card_decides_as_it_does_for_checkpoints(folder, card, vllm_has_kernels, arch, form, fallback, is_ours):
    card(arch)
    with as_rank(config=engine({"linear": form}, torch.float16, activations="auto", fallback=fallback)):
        method = build_model(folder, only_linear).get_submodule(LINEAR).quant_method
    assert type(method).__module__.startswith("moe_quant_plugin") == is_ours
    assert method.uses_meta_device


@pytest.mark.parametrize(
    ("option", "arch", "message"),
    [
        ({"linear": "mxfp4"}, 75, "MXFP4"),
        ({"moe": "lut_b_moe"}, 90, r"does not support lut_b weights \(--quantization-config\)"),
        ({"ignore": ["lm_head"]}, 90, "--quantization-config: .*at least one of"),
        ({"linear": {"activation": None}}, 90, "an entry with no weight format"),
        ({"linear": "int4_per_group_32"}, 90, f"{LINEAR}: vLLM refuses --quantization-config here.*not supported"),
        ({"linear": {"weight": "mxfp8", "activation": None}}, 90, "activation override is not supported"),
        ({"targets": {"*o_proj": "mxfp8"}, "ignore": [LINEAR]}, 90, "matches both"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(folder, card, option, arch, message):
    card(arch)
    with as_rank(config=engine(option, torch.float16)), pytest.raises(ValueError, match=message):
        build_model(folder, both)


def test_a_merged_layer_with_rows_of_padding(folder):
    name, parts = "model.layers.0.mlp.gate_up_proj", [plain(40, 128), plain(72, 128)]

    def layers(config):
        return {
            name: MergedColumnParallelLinear(128, [40, 72], False, quant_config=config, prefix=name, padding_size=16)
        }

    tensors = {f"{name}.weight:{shard}": part for shard, part in enumerate(parts)}
    (got,) = served(load(folder, layers, tensors, engine(BLOCKS)).get_submodule(name).quant_method.weights)
    assert_rounded(got, "fp8_per_block", torch.cat([*parts, torch.zeros(16, 128).bfloat16()]))
