"""Which layers `--quantization-config` selects, and whose kernels serve them."""

from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from loading.stored_forms import FORMS, named, write_folder
from moe_quant_plugin.layers import compat
from on_load import (
    BLOCKS,
    QKV,
    SIZES,
    assert_rounded,
    both,
    engine,
    load,
    only_experts,
    only_linear,
    plain,
    qkv,
    served,
    tensors_of_both,
    tensors_of_qkv,
)
from vllm_layers import (
    EXPERTS,
    LINEAR,
    ON_THIS_DEVICE,
    as_rank,
    assert_close,
    build_linear,
    build_model,
    expected_experts,
    random_experts,
    random_routing,
    run_experts,
)

pytestmark = ON_THIS_DEVICE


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
