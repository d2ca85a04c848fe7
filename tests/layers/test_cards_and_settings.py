"""What the card, `activations: int8` and `accumulation` change in a load."""

import copy
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.linear import ReplicatedLinear

from loading.stored_forms import (
    FORMS,
    FP8_BLOCKS,
    PER_TOKEN,
    Form,
    compressed_integers,
    gptq_form,
    mxfp4,
    named,
    write_folder,
)
from moe_quant_plugin import __version__, ops
from moe_quant_plugin.layers.config import MoeQuantConfig
from moe_quant_plugin.layers.summary import abridge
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
    engine_config,
    expected_experts,
    load_linear,
    quant_config,
    random_experts,
    random_routing,
    run_experts,
    whole_experts,
    whole_linear,
)

pytestmark = ON_THIS_DEVICE

SIZES, SHAPE, HALF = (2, 256, 128), (64, 256), torch.float16
PER_CHANNEL = gptq_form(group=None)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The layouts of a linear layer and of an MoE layer, which are packed and get no kernels."""
    monkeypatch.setattr(ops, "prepare_linear", lambda *_: None)
    monkeypatch.setattr(ops, "prepare_moe", lambda *_: None)

    def layouts(form, **settings):
        linear = whole_linear(tmp_path, form, form.random(*SHAPE)[0], SHAPE, HALF, **settings).quant_method
        config = engine_config(HALF, **settings)
        experts = whole_experts(tmp_path, form, random_experts(form, *SIZES)[0], SIZES, config).quant_method
        return [matrix.layout for matrix in (linear.weights, experts.w13, experts.w2)]

    return layouts


def relative_error(got, wanted):
    return float(((got.double().cpu() - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())


def test_vllm_admits_turing():
    assert MoeQuantConfig.get_min_capability() == 75


@pytest.mark.parametrize(
    ("arch", "form", "dtype", "message"),
    [
        (70, "gptq", HALF, "needs a GPU of sm75 .* this one is sm70"),
        (75, "gptq", torch.bfloat16, "bfloat16 activations do not run on sm75.*--dtype float16"),
        (75, "ct-mxfp4", HALF, r"layers\.0\..*: MXFP4 weights do not run on sm75.*Use a GPTQ"),
    ],
)
def test_what_a_card_cannot_run_is_refused_as_the_layers_are_built(tmp_path, card, arch, form, dtype, message):
    card(arch)
    write_folder(tmp_path, FORMS[form].config)  # there are no weights to read
    for build, sizes in ((build_linear, SHAPE), (build_experts, SIZES)):
        with as_rank(config=engine_config(dtype)), pytest.raises(ValueError, match=message):
            build(quant_config(tmp_path), *sizes)


@pytest.mark.parametrize("form", ["gptq", "gptq-desc-act", "awq", "ct-int4"])
@pytest.mark.parametrize("setting", ["auto", "16bit", "int8"])
def test_int4_weights_may_round_to_int8_only_if_asked(load, card, log, form, setting):
    card(75)
    assert [layout.policy.activations == "int8" for layout in load(FORMS[form], activations=setting)] == [
        setting == "int8"
    ] * 3
    assert ("with INT8 activations" in log.text) == (setting == "int8")
    assert "keeps 16-bit" not in log.text


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (FORMS["gptq-v2-int8"], "its INT8 codes less their zero points"),
        (FORMS["modelopt-nvfp4"], "only INT4 and INT8 weights"),
        (gptq_form(group=16), "its groups"),
    ],
)
def test_the_log_names_the_layers_that_cannot_have_int8(load, card, log, form, reason):
    card(89)
    assert not any(layout.policy.activations == "int8" for layout in load(form, activations="int8"))
    assert "with INT8 activations" not in log.text
    for layer in (LINEAR, EXPERTS):
        assert f"{layer}: it keeps 16-bit activations, since {reason}" in log.text


INT8_PER_TOKEN = PER_TOKEN | {"type": "int"}
GROUPS_OF_128 = compressed_integers(group=128)


def declaring(form, activations):
    (group,) = form.config["config_groups"].values()
    return Form(form.config | {"config_groups": {"all": group | {"input_activations": activations}}}, form.make)


@pytest.mark.parametrize(
    ("arch", "form", "setting", "wanted"),
    [
        (75, FORMS["ct-w8a8"], "auto", "int8"),
        (75, FORMS["ct-w8a8"], "16bit", "16bit"),
        (80, FORMS["ct-w4a8-asym"], "auto", "int8"),
        (80, declaring(FORMS["ct-int4"], INT8_PER_TOKEN), "auto", "int8"),
        (80, declaring(FORMS["ct-int4"], INT8_PER_TOKEN | {"strategy": "group", "group_size": 32}), "auto", "16bit"),
        (80, Form(FORMS["auto-round"].config | {"act_bits": 8}, FORMS["auto-round"].make), "auto", "int8"),
        (80, FORMS["gptq-channel"], "int8", "int8"),
        (90, declaring(GROUPS_OF_128, PER_TOKEN), "auto", "fp8"),
        (89, declaring(GROUPS_OF_128, PER_TOKEN), "auto", "16bit"),
        (90, declaring(FORMS["ct-int4"], PER_TOKEN), "auto", "16bit"),
        (90, GROUPS_OF_128, "auto", "16bit"),
        (90, FORMS["awq"], "fp8", "fp8"),
        (90, FORMS["ct-mxfp8"], "auto", "fp8"),
        (90, FORMS["modelopt-mxfp8"], "auto", "fp8"),
        (80, FORMS["mxfp8"], "auto", "16bit"),
    ],
)
def test_activations_are_as_declared_or_asked_if_the_card_has_them(load, card, log, arch, form, setting, wanted):
    card(arch)
    assert [layout.policy.activations for layout in load(form, activations=setting)] == [wanted] * 3
    assert (f"with {wanted.upper()} activations" in log.text) == (wanted != "16bit")


def test_w8a8_with_static_scales_and_saved_zeros_loads(tmp_path):
    """Early releases of llm-compressor saved the zero points of symmetric weights."""
    form = declaring(FORMS["ct-w8a8"], dict(num_bits=8, type="int", strategy="tensor", symmetric=False))
    tensors, weights = form.random(*SHAPE)
    tensors |= {"input_scale": torch.ones(1), "input_zero_point": torch.ones(1, dtype=torch.int8)}
    x = torch.randn(3, 256).bfloat16()
    for zeros in ({}, {"weight_zero_point": torch.zeros(64, 1, dtype=torch.int8)}):
        layer = whole_linear(tmp_path, form, tensors | zeros, SHAPE, activations="auto")
        assert_close(layer(x.to(DEVICE)), x.double() @ weights.T)
    with pytest.raises(ValueError, match="weight_zero_point is not symmetric"):
        whole_linear(tmp_path, form, tensors | {"weight_zero_point": torch.ones(64, 1, dtype=torch.int8)}, SHAPE)


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("storage", ["int-quantized", "float-quantized"])
def test_w8a8_with_one_scale_and_one_saved_zero_loads(tmp_path, storage, shape):
    config = copy.deepcopy(FORMS["ct-w8a8"].config) | {"format": storage}
    for group in config["config_groups"].values():
        group["weights"]["strategy"] = "tensor"
    codes, x = torch.randint(-128, 128, SHAPE, dtype=torch.int8), torch.randn(3, 256).bfloat16()
    tensors = {"weight": codes, "weight_scale": torch.full(shape, 0.01), "weight_zero_point": codes.new_zeros(shape)}
    layer = whole_linear(tmp_path, SimpleNamespace(config=config), tensors, SHAPE)
    assert_close(layer(x.to(DEVICE)), x.double() @ codes.double().T / 100)


@pytest.mark.parametrize("code", [8, -9])
def test_an_unpacked_int4_code_of_more_bits_is_refused(tmp_path, code):
    tensors, _ = FORMS["ct-w4a8-asym"].random(*SHAPE)
    tensors["weight"][5, 7] = code
    with pytest.raises(ValueError, match=f"{LINEAR}.*weight holds a number of more than the config's 4 bits"):
        whole_linear(tmp_path, FORMS["ct-w4a8-asym"], tensors, SHAPE)


def test_experts_round_only_if_both_matrices_can(tmp_path, load, card, log):
    card(80)
    tensors, _ = random_experts(FORMS["gptq"], *SIZES)
    for expert in range(SIZES[0]):
        tensors |= named(f"{EXPERTS}.{expert}.down_proj", gptq_form(group=16).random(256, 128)[0])
    whole_experts(tmp_path, FORMS["gptq"], tensors, SIZES, engine_config(activations="int8"))
    assert "1 MoE layer: INT4 in groups of 128, then INT4 in groups of 16" in log.text
    assert "with INT8 activations" not in log.text
    assert f"{EXPERTS}: it keeps 16-bit activations" in log.text


@pytest.mark.parametrize(("arch", "accumulation"), [(75, "auto"), (75, "fp32"), (90, "auto"), (120, "auto")])
def test_the_summary_gives_the_kernel_and_the_reason_for_a_fallback(load, card, log, arch, accumulation):
    card(arch)
    layouts = load(FORMS["gptq"], accumulation=accumulation)
    assert [layout.policy.fp32_accumulation for layout in layouts] == [accumulation == "fp32"] * 3
    assert f"GPTQ checkpoint on sm{arch} (" in log.text
    assert f"Version {__version__}, with activations=16bit, accumulation={accumulation}, cuda_core" in log.text
    assert "1 MoE layer: INT4 in groups of 128, on moe_quant's kernels\n" in log.text
    assert "Marlin" not in log.text
    assert ("since only sm90 has wgmma" in log.text) == (arch != 90)
    assert ("runs of products in FP16" in log.text) == ((arch, accumulation) == (75, "auto"))


def test_declared_fp8_activations_that_a_card_lacks_are_reported(tmp_path, load, card, log):
    card(89)
    form = Form(FP8_BLOCKS | {"store_dtype": "mxfp4"}, mxfp4)
    layer = whole_experts(tmp_path, form, random_experts(form, *SIZES)[0], SIZES, engine_config(activations="auto"))
    assert not layer.quant_method.w13.layout.policy.activations.is_fp8
    assert f"{EXPERTS}: it keeps 16-bit activations, since FP8 ones need" in log.text


def test_a_note_names_every_layer_in_few_words():
    names = [f"model.layers.{n}.o_proj" for n in (0, 1, 2, 5, 10, 11)] + ["lm_head", "model.layers.3.experts"]
    assert abridge(names) == "model.layers.{0-2,5,10-11}.o_proj, lm_head, model.layers.3.experts"


def test_each_setting_gets_another_compile_cache(tmp_path, load):
    tensors, keys = FORMS["gptq"].random(*SHAPE)[0], []
    write_folder(tmp_path, FORMS["gptq"].config, named(LINEAR, tensors))
    for settings in ({}, {}, {"activations": "int8"}, {"accumulation": "fp32"}):
        config = engine_config(HALF, **settings)
        config.compilation_config.cache_dir = str(tmp_path)
        with as_rank(config=config):
            layer = build_linear(quant_config(tmp_path), *SHAPE)
        load_linear(layer, {None: tensors})
        keys.append((repr(config.compilation_config.compile_factors()), config.compilation_config.cache_dir))
    assert keys[0] == keys[1]
    assert [len(set(column)) for column in zip(*keys, strict=True)] == [3, 3]


@pytest.mark.parametrize("tiny", [False, True])
def test_bf16_scales_and_biases_in_an_fp16_model(tmp_path, tiny):
    """FP16 cannot hold the tiny scales, so they are kept as FP32."""
    tensors, weights = FORMS["ct-int4"].random(*SHAPE)
    factor = 2.0**-14 if tiny else 1.0
    tensors |= {"weight_scale": tensors["weight_scale"] * factor, "bias": torch.randn(64).bfloat16() / 16}
    write_folder(tmp_path, FORMS["ct-int4"].config, named(LINEAR, tensors))
    with as_rank(config=engine_config(HALF)):
        layer = ReplicatedLinear(256, 64, quant_config=quant_config(tmp_path), prefix=LINEAR, return_bias=False)
    packed = load_linear(layer, {None: tensors}).quant_method.weights
    assert torch.equal(ops.unpack(packed.to("cpu")).dequantize(torch.float64)[0], weights * factor)
    assert any("do not fit float16" in note for note in packed.layout.notes) == tiny
    x = (torch.randn(5, 256) * (2**10 if tiny else 1)).half()
    assert_close(layer(x.to(DEVICE)), x.double() @ weights.T * factor + tensors["bias"], HALF)


@pytest.mark.parametrize("name", ["model.norm.weight", f"{LINEAR}.bias", f"{EXPERTS}.down_proj_bias"])
def test_a_bf16_number_that_fp16_cannot_hold_is_refused(tmp_path, name):
    def stream(dtype, tensors):
        with as_rank(config=engine_config(dtype)):
            write_folder(tmp_path, FORMS["ct-int4"].config)
            model = build_model(tmp_path, lambda config: {LINEAR: build_linear(config, *SHAPE)})
        return model.load_weights(tensors.items())

    large = torch.tensor([1.0, -70000.0]).bfloat16()
    assert list(stream(torch.bfloat16, {name: large})) == [name]
    assert len(stream(HALF, {name: large / 2, f"{LINEAR}.weight_scale": large})) == 2
    with pytest.raises(ValueError, match=f"{name} holds a value .* float16 cannot; serve .* --dtype bfloat16"):
        stream(HALF, {name: large})


@pytest.mark.parametrize("accumulation", ["auto", "fp32"])
def test_sums_that_overflow_fp16_on_the_way_come_out_right(tmp_path, accumulation):
    """Every weight is 1, and any 64 products of the first half add up to more than FP16 holds."""
    tensors, _ = PER_CHANNEL.random(64, 4096)
    tensors |= {"qweight": torch.full((512, 64), 0x99999999 - 2**32).int(), "scales": torch.ones(1, 64).half()}
    layer = whole_linear(tmp_path, PER_CHANNEL, tensors, (64, 4096), HALF, accumulation=accumulation)
    x = torch.tensor([2048.0, -2048.0]).repeat_interleave(2048).repeat(300, 1).half()
    x[:, 0] = 0
    assert (layer(x.to(DEVICE)) == -2048).all()


@pytest.mark.gpu
def test_a_linear_layer_rounds_large_calls_to_int8_and_not_small_ones(tmp_path):
    """FP16 arithmetic is off by about 0.0003 of a row, and INT8 activations by about 0.008."""
    tensors, weights = PER_CHANNEL.random(4096, 4096)
    layer = whole_linear(tmp_path, PER_CHANNEL, tensors, (4096, 4096), HALF, activations="int8")
    x = torch.randn(4096, 4096).half()
    wanted = x[:64].double() @ weights.T
    assert relative_error(layer(x[:1].to(DEVICE)), wanted[:1]) < 0.002
    assert 0.004 < relative_error(layer(x.to(DEVICE))[:64], wanted) < 0.02
    # MLA recovers its weights by multiplying an identity matrix, which INT8 holds exactly.
    assert_close(layer(torch.eye(4096, dtype=HALF, device=DEVICE)), weights.T, HALF)


@pytest.mark.gpu
def test_experts_round_large_calls_to_int8_and_not_small_ones(tmp_path):
    sizes = 4, 2048, 2048
    tensors, weights = random_experts(PER_CHANNEL, *sizes)
    layer = whole_experts(tmp_path, PER_CHANNEL, tensors, sizes, engine_config(HALF, activations="int8"))
    x, routing = torch.randn(8192, 2048).half(), random_routing(8192, 4)
    few, some = ([tensor[:count] for tensor in routing] for count in (2, 64))
    wanted = expected_experts(x[:64], some, weights)
    assert relative_error(run_experts(layer, x[:2], few), wanted[:2]) < 0.003
    assert 0.005 < relative_error(run_experts(layer, x, routing)[:64], wanted) < 0.08
