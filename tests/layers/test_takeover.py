"""vLLM's own methods load our layers, in each of the private ways that its models have."""

import pytest
import torch
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear
from vllm.model_executor.layers.quantization.dequant_linear import DequantLinearMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.weight_utils import composed_weight_loader, default_weight_loader
from vllm.models.deepseek_v41.quant_config import DeepseekV4FP8Config

from loading.stored_forms import E8M0, FORMS, FP8_BLOCKS, Form, fp8, gptq, named, write_folder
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
    feed_experts,
    feed_linear,
    finish,
    finish_model,
    load_experts,
    load_linear,
    quant_config,
    random_experts,
    random_routing,
    run_experts,
    whole_linear,
)

pytestmark = ON_THIS_DEVICE

SIZES = 2, 256, 256
X = torch.randn(5, 256, generator=torch.Generator().manual_seed(1)).bfloat16()


def assert_multiplies_by(layer, weights):
    assert_close(layer.quant_method.apply(layer, X.to(DEVICE)), X.double() @ weights.T)


def has_vllms_parameters(layer):
    """Ours are plain ones."""
    return any(type(parameter).__module__.startswith("vllm.") for parameter in layer.parameters())


@pytest.mark.parametrize(
    ("form", "ranks", "is_vllms"),
    [
        ("fp8-block", 2, True),
        ("fp8-block", 4, False),  # a slice of 64 columns cuts a block
        ("modelopt-nvfp4", 4, True),
        ("ct-nvfp4", 1, True),
        ("ct-fp8-channel", 4, True),
        ("ct-w8a8", 2, True),
        ("ct-w4a8-asym", 1, False),  # vLLM would hold a byte for each code
        ("ct-mxfp8", 2, True),
        ("modelopt-mxfp8", 1, True),
        ("gptq-desc-act", 1, False),
    ],
)
def test_our_loader_serves_only_what_vllms_would_refuse_or_alter(tmp_path, form, ranks, is_vllms):
    write_folder(tmp_path, FORMS[form].config, named(LINEAR, FORMS[form].random(128, 256)[0]))
    with as_rank(0, ranks):
        layer = build_linear(quant_config(tmp_path), 128, 256)
    assert has_vllms_parameters(layer) == is_vllms
    assert type(layer.quant_method).__name__ == "MoeQuantLinearMethod"


@pytest.mark.parametrize(("form", "ranks"), [("fp8-block", 1), ("fp8-block", 4), ("ct-mxfp4", 1), ("gptq", 1)])
def test_there_is_no_parameter_that_the_checkpoint_leaves_unloaded(tmp_path, form, ranks):
    """Some models refuse to start if there is."""
    experts, linear = random_experts(FORMS[form], *SIZES)[0], FORMS[form].random(128, 256)[0]
    write_folder(tmp_path, FORMS[form].config, experts | named(LINEAR, linear))
    with as_rank(0, ranks):
        config = quant_config(tmp_path)
        layers = build_linear(config, 128, 256), build_experts(config, *SIZES)
    suffixes = {name.removeprefix("w13_").removeprefix("w2_") for one in layers for name, _ in one.named_parameters()}
    assert suffixes == linear.keys()


def test_models_see_the_class_and_fields_of_vllms_config(tmp_path):
    with as_rank():
        config = quant_config(write_folder(tmp_path, FP8_BLOCKS))
    assert isinstance(config, Fp8Config)
    assert (config.get_name(), config.weight_block_size) == ("fp8", [128, 128])


def test_a_model_that_dequantizes_a_layer_itself(tmp_path, log):
    tensors, weights = fp8(128, 256, None)
    write_folder(tmp_path, FP8_BLOCKS, named("wk", tensors))

    def layers(config):
        layer = ReplicatedLinear(256, 128, False, quant_config=config, prefix="wk")
        assert DequantLinearMethod.wrap(layer)
        return {"wk": layer}

    with as_rank():
        model = build_model(tmp_path, layers)
    feed_linear(model.wk, {None: tensors})
    model.wk.quant_method.bf16_method.process_weights_after_loading = lambda _: None  # it needs vLLM's CPU kernels
    assert torch.equal(finish_model(model).wk.weight.cpu(), weights.float().bfloat16())
    assert "on vLLM's kernels, since the model dequantizes it (wk)" in log.text


def test_a_model_that_takes_a_layer_past_our_method_is_stopped(tmp_path):
    write_folder(tmp_path, FP8_BLOCKS)
    with as_rank():
        model = build_model(tmp_path, lambda config: {LINEAR: build_linear(config, 128, 256)})
    method, model.get_submodule(LINEAR).quant_method = model.get_submodule(LINEAR).quant_method, None
    with pytest.raises(ValueError, match=f"{LINEAR} was never packed"):
        finish_model(model)
    del method


def test_a_layer_that_the_model_builds_and_drops_is_not_waited_for(tmp_path, log):
    tensors, weights = fp8(128, 256, None)
    write_folder(tmp_path, FP8_BLOCKS, named(LINEAR, tensors))
    dropped = []

    def layers(config):
        dropped.append(build_linear(config, 128, 256, "spare"))
        return {LINEAR: build_linear(config, 128, 256)}

    with as_rank():
        model = build_model(tmp_path, layers)
    feed_linear(model.get_submodule(LINEAR), {None: tensors})
    assert_multiplies_by(finish_model(model).get_submodule(LINEAR), weights)
    assert "1 linear layer: FP8" in log.text
    assert hasattr(finish(dropped[0]), "weight_scale_inv")  # vLLM may still ask for it to be processed


@pytest.mark.parametrize("rows", [256, 200])
def test_a_loader_of_the_models_own_must_fill_every_row(tmp_path, rows):
    tensors, weights = FORMS["ct-fp8-channel"].random(256, 256)
    write_folder(tmp_path, FORMS["ct-fp8-channel"].config, named("in_proj", tensors))
    with as_rank():
        layer = MergedColumnParallelLinear(
            256, [128, 128], False, quant_config=quant_config(tmp_path), prefix="in_proj"
        )
    layer.weight.weight_loader = lambda parameter, tensor: parameter.data[:rows].copy_(tensor[:rows])
    layer.weight_scale.weight_loader = default_weight_loader
    if rows == 256:
        return assert_multiplies_by(load_linear(layer, {None: tensors}), weights)
    with pytest.raises(ValueError, match="in_proj: weight of part 1 is missing"):
        load_linear(layer, {None: tensors})


@pytest.mark.parametrize("ranks", [1, 4], ids=["vllms-loader", "our-loader"])
def test_a_model_that_changes_a_parameter_after_each_load(tmp_path, ranks):
    tensors, weights = fp8(128, 256, None)
    write_folder(tmp_path, FP8_BLOCKS, named(LINEAR, tensors))
    with as_rank(0, ranks):
        layer = build_linear(quant_config(tmp_path), 128, 256)
    scales = layer.weight_scale_inv
    scales.weight_loader = composed_weight_loader(scales.weight_loader, lambda loaded: 2 * loaded)
    if ranks == 1:
        return assert_multiplies_by(load_linear(layer, {None: tensors}), 2 * weights)
    with pytest.raises(ValueError, match="the model loads weight_scale_inv by a loader of its own"):
        load_linear(layer, {None: tensors})


def test_scales_that_are_too_large_are_not_cut_to_size(tmp_path):
    with as_rank():
        layer = build_linear(quant_config(write_folder(tmp_path, FP8_BLOCKS)), 128, 256)
    with pytest.raises(ValueError, match=r"weight_scale_inv is float32 \[1, 4\], but FP8 in blocks of 128x128"):
        load_linear(layer, {None: fp8(128, 256, None, block=(128, 64))[0]})


def test_a_drafts_head_that_is_not_on_disk_is_plain_and_gets_the_main_heads_weights(tmp_path):
    tensors, weights = gptq(64, 256, None)
    write_folder(tmp_path, FORMS["gptq"].config | {"lm_head": True}, named("lm_head", tensors))
    with as_rank():
        model = build_model(
            tmp_path, lambda config: {"head": ParallelLMHead(64, 256, quant_config=config, prefix="head")}
        )
    assert model.head.weight.dtype == torch.bfloat16
    assert torch.equal(
        model.load_weights(named("lm_head", tensors).items())["lm_head.weight"], weights.float().bfloat16()
    )


def test_a_layer_that_the_model_renames_in_code_is_plain_if_its_namesake_is(tmp_path):
    plain = {"model.layers.0.mamba.in_proj.weight": torch.zeros(128, 256)}
    write_folder(tmp_path, FP8_BLOCKS, plain | named("model.layers.0.mamba.out_proj", fp8(128, 256, None)[0]))
    with as_rank():
        config = quant_config(tmp_path)
        built = [build_linear(config, 128, 256, f"model.layers.0.mixer.{name}_proj") for name in ("in", "out")]
    assert [layer.weight.dtype for layer in built] == [torch.bfloat16, torch.float8_e4m3fn]


@pytest.mark.parametrize("is_pointer", [False, True])
def test_dummy_weights_need_no_sound_or_quantized_files(tmp_path, is_pointer):
    write_folder(tmp_path, FP8_BLOCKS, {f"{LINEAR}.weight": torch.zeros(128, 256)})
    if is_pointer:
        (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with as_rank(config=engine_config(load_format="dummy")):
        assert build_linear(quant_config(tmp_path), 128, 256).weight.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("arrives_as", ["weight_scale_inv", "weight_scale"])
def test_a_scale_under_another_tools_name_whether_or_not_the_model_renames_it(tmp_path, arrives_as):
    tensors, weights = fp8(128, 256, None, block=(None, None))
    write_folder(tmp_path, FORMS["fp8-tensor"].config, named(LINEAR, tensors))
    with as_rank():
        layer = build_linear(quant_config(tmp_path), 128, 256)
    assert has_vllms_parameters(layer)
    load_linear(layer, {None: {"weight": tensors["weight"], arrives_as: tensors["weight_scale_inv"].reshape(())}})
    assert_multiplies_by(layer, weights)


def test_deepseek_v41s_blocks_of_32(tmp_path, monkeypatch):
    # vLLM has this config only on GPUs.
    monkeypatch.setattr("vllm.models.deepseek_v4.DeepseekV4FP8Config", DeepseekV4FP8Config)
    tensors, weights = fp8(128, 256, None, block=(32, 32), name="scale", dtype=E8M0)
    config = FP8_BLOCKS | {"weight_block_size": [32, 32]}
    write_folder(tmp_path, config, named(LINEAR, tensors), model_type="deepseek_v41")
    with as_rank():
        layer = build_linear(quant_config(tmp_path), 128, 256)
    assert has_vllms_parameters(layer)
    load_linear(layer, {None: {"weight": tensors["weight"], "weight_scale": tensors["scale"]}})
    assert_multiplies_by(layer, weights)


@pytest.mark.parametrize("dtypes", [(torch.float16,) * 2, (torch.bfloat16, torch.float32)])
def test_scales_are_not_rounded_to_the_models_dtype(tmp_path, dtypes):
    parts = [gptq(64, 256, None)[0] for _ in dtypes]
    for tensors, dtype in zip(parts, dtypes, strict=True):
        tensors["scales"] = (torch.rand(2, 64) + 1).to(dtype)
    write_folder(tmp_path, FORMS["gptq"].config)
    with as_rank():
        layer = MergedColumnParallelLinear(256, [64, 64], False, quant_config=quant_config(tmp_path), prefix="proj")
    feed_linear(layer, dict(enumerate(parts)))
    assert sorted(layer.scales.flatten().tolist()) == sorted(x for t in parts for x in t["scales"].flatten().tolist())


@pytest.mark.parametrize("form", ["gptq", "gptq-desc-act"], ids=["vllms-loader", "our-loader"])
def test_placeholder_zero_points_are_read_as_symmetric_with_a_note(tmp_path, log, form):
    tensors, weights = gptq(64, 256, None)
    form = Form(FORMS[form].config | {"sym": True}, gptq)
    layer = whole_linear(tmp_path, form, tensors | {"qzeros": torch.full_like(tensors["qzeros"], -1)}, (64, 256))
    assert_multiplies_by(layer, weights)
    assert f"{LINEAR}: its qzeros are placeholders" in log.text


def test_an_activation_order_that_the_config_denies_is_read_ahead(tmp_path):
    form, x, routing, total = FORMS["gptq-desc-act"], X, random_routing(5, 2), 0
    tensors, weights = random_experts(form, *SIZES)
    write_folder(tmp_path, form.config | {"desc_act": False}, tensors)
    for rank in range(2):
        with as_rank(rank, 2):
            layer = build_experts(quant_config(tmp_path), *SIZES)
        total += run_experts(load_experts(layer, tensors), x, routing)
    assert_close(total, expected_experts(x, routing, weights))


def test_experts_that_the_model_pads_and_zeroes(tmp_path):
    tensors, weights = random_experts(FORMS["mxfp4"], 2, 256, 128)
    write_folder(tmp_path, FORMS["mxfp4"].config, tensors)

    def layers(config):
        layer = build_experts(config, 2, 256, 256, intermediate_size_unpadded=128)
        for parameter in layer.parameters():
            parameter.data.zero_()
        return {EXPERTS: layer}

    def rank(number):
        with as_rank(number, 2):
            return build_model(tmp_path, layers).get_submodule(EXPERTS)

    routing = random_routing(5, 2)
    total = sum(run_experts(load_experts(rank(number), tensors), X, routing) for number in range(2))
    assert_close(total, expected_experts(X, routing, weights))
    del tensors[f"{EXPERTS}.1.up_proj.weight"]
    with pytest.raises(ValueError, match=r"1\.up_proj\.weight is missing"):
        load_experts(rank(1), tensors)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_llama_4s_joint_stack_of_scales_and_scalars_written_directly(tmp_path, expert_parallel):
    """vLLM's own loader would give the first of two ranks all of gate's scales, and the second all of up's."""
    form, routing, total = FORMS["modelopt-nvfp4"], random_routing(5, 2), 0
    tensors, weights = random_experts(form, *SIZES)
    write_folder(tmp_path, form.config, tensors)

    def stack(projection, suffix):
        return torch.stack([tensors[f"{EXPERTS}.{expert}.{projection}_proj.{suffix}"] for expert in range(2)])

    for rank in range(2):
        with as_rank(rank, 2, expert_parallel=expert_parallel):
            layer = build_experts(quant_config(tmp_path), *SIZES)
        feed_experts(layer, {name: tensor for name, tensor in tensors.items() if name.endswith(".weight")})
        joint = torch.cat([stack("gate", "weight_scale"), stack("up", "weight_scale")], 1)
        for name, shard, scales in (("w13", "w1", joint), ("w2", "w2", stack("down", "weight_scale"))):
            parameter = getattr(layer, f"{name}_weight_scale")
            parameter.weight_loader(parameter, scales, f"{name}_weight_scale", shard_id=shard, expert_id=0)
        local = slice(rank, rank + 1) if expert_parallel else slice(None)
        scalars = {name: stack(name, "weight_scale_2").flatten()[local] for name in ("gate", "up", "down")}
        layer.w13_weight_scale_2.data.copy_(torch.stack([scalars["gate"], scalars["up"]], 1))
        layer.w2_weight_scale_2.data.copy_(scalars["down"])
        total += run_experts(finish(layer), X, routing)
    assert_close(total, expected_experts(X, routing, weights))
