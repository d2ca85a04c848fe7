"""New weights through vLLM's layerwise reload: the same storage, so that captured CUDA graphs stay valid."""

import gc
import weakref

import pytest
import torch
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_processing,
    initialize_layerwise_reload,
    record_metadata_for_reloading,
)
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight

from loading.stored_forms import FORMS, named, write_folder
from vllm_layers import (
    DEVICE,
    EXPERTS,
    LINEAR,
    ON_THIS_DEVICE,
    as_rank,
    assert_close,
    build_experts,
    build_linear,
    engine_config,
    expected_experts,
    feed_experts,
    feed_linear,
    finish,
    load_experts,
    load_linear,
    quant_config,
    random_biases,
    random_experts,
    random_routing,
    run_experts,
)

pytestmark = ON_THIS_DEVICE

SIZES = 4, 256, 256
SOME_FORMS = ["gptq", "gptq-desc-act", "awq", "ct-int4", "fp8-block", "fp8-tensor", "modelopt-nvfp4", "mxfp4"]


def built(folder, build=lambda config: build_experts(config, *SIZES), **rank):
    """As vLLM builds a model, noting what a reload has to put back."""
    with as_rank(**rank):
        layer = build(quant_config(folder))
        record_metadata_for_reloading(layer)
    return layer


def addresses(layer):
    return {name: parameter.data_ptr() for name, parameter in layer.named_parameters()}


def reload(layer, feed, tensors):
    """The last tensor must complete the layer, or vLLM would hold every layer's tensors until the end."""
    before = addresses(layer)
    initialize_layerwise_reload(layer)
    feed(layer, tensors)
    assert addresses(layer) == before
    finalize_layerwise_processing(layer, None)
    assert addresses(layer) == before


def replayable(call):
    """On a GPU, the call is captured now, and freed memory is poisoned before each replay."""
    if DEVICE.type == "cpu":
        return call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()

    def replay():
        gc.collect()
        sizes = [2**power for power in range(9, 22) for _ in range(16)]
        poison = [torch.full((size,), 0xFF, dtype=torch.uint8, device=DEVICE) for size in sizes]
        graph.replay()
        del poison
        return out

    return replay


@pytest.mark.parametrize("form", SOME_FORMS)
def test_experts_compute_with_each_new_set_of_weights(tmp_path, form):
    sets = [(random_experts(FORMS[form], *SIZES), random_biases(*SIZES)) for _ in range(3)]
    write_folder(tmp_path, FORMS[form].config, sets[0][0][0])
    layer = built(tmp_path, lambda config: build_experts(config, *SIZES, has_bias=True))
    load_experts(layer, sets[0][0][0] | sets[0][1][0])
    x, routing = torch.randn(6, 256).bfloat16(), random_routing(6, 4)
    operands = [tensor.to(DEVICE) for tensor in (x, *routing)]
    call = replayable(lambda: layer.forward_modular(*operands))
    for (tensors, weights), (bias_tensors, biases) in sets[1:]:
        reload(layer, feed_experts, bias_tensors | tensors)
        assert_close(call(), expected_experts(x, routing, weights, biases=biases))


@pytest.mark.parametrize("form", SOME_FORMS)
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_rank_of_q_k_and_v_even_after_dummy_weights(tmp_path, form, load_format):
    order, prefix = torch.randperm(256), "model.layers.0.self_attn"
    old, new = ({part: FORMS[form].random(128, 256, order) for part in "qkv"} for _ in range(2))
    stored = {k: t for part, (tensors, _) in old.items() for k, t in named(f"{prefix}.{part}_proj", tensors).items()}
    write_folder(tmp_path, FORMS[form].config, stored)
    options = dict(bias=False, return_bias=False, prefix=f"{prefix}.qkv_proj")
    rank = dict(rank=1, ranks=2, config=engine_config(load_format=load_format))
    layer = built(tmp_path, lambda config: QKVParallelLinear(256, 64, 2, quant_config=config, **options), **rank)
    if load_format == "dummy":
        for name, parameter in layer.named_parameters():
            initialize_single_dummy_weight(parameter, name=name)
        finish(layer)
    else:
        load_linear(layer, {part: tensors for part, (tensors, _) in old.items()})
    x = torch.randn(5, 256).bfloat16().to(DEVICE)
    call = replayable(lambda: layer(x))
    reload(layer, feed_linear, {part: tensors for part, (tensors, _) in new.items()})
    assert_close(call(), x.double().cpu() @ torch.cat([weights[64:] for _, weights in new.values()]).T)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_ranks_of_experts_add_up_after_a_reload(tmp_path, expert_parallel):
    form = FORMS["modelopt-nvfp4"]
    (old, _), (new, weights) = random_experts(form, *SIZES), random_experts(form, *SIZES)
    write_folder(tmp_path, form.config, old)
    x, routing, total = torch.randn(6, 256).bfloat16(), random_routing(6, 4), 0
    for rank in (0, 1):
        layer = load_experts(built(tmp_path, rank=rank, ranks=2, expert_parallel=expert_parallel), old)
        reload(layer, feed_experts, new)
        total += run_experts(layer, x, routing)
    assert_close(total, expected_experts(x, routing, weights))


def test_numbers_that_need_another_layout_are_refused_and_the_old_weights_stay(tmp_path):
    form = FORMS["ct-int4"]
    (old, weights), (new, _) = random_experts(form, *SIZES), random_experts(form, *SIZES)
    new[f"{EXPERTS}.2.down_proj.weight_scale"][0, 0] = 2.0**-30
    write_folder(tmp_path, form.config, old)
    layer = load_experts(built(tmp_path, config=engine_config(torch.float16)), old)
    with pytest.raises(ValueError, match=rf"{EXPERTS}.*down_proj.*another packed layout.*FP32 scale.*restart"):
        reload(layer, feed_experts, new)
    x, routing = torch.randn(6, 256).half(), random_routing(6, 4)
    assert_close(run_experts(layer, x, routing), expected_experts(x, routing, weights), torch.float16)


def test_numbers_that_could_take_a_faster_layout_keep_the_old_one(tmp_path, card):
    card(90)
    form = FORMS["mxfp4"]
    (old, _), (new, weights) = random_experts(form, *SIZES), random_experts(form, *SIZES)
    old[f"{EXPERTS}.3.down_proj.weight_scale"][0, 0] -= 40  # too far below the others for FP8
    write_folder(tmp_path, form.config, old)
    layer = load_experts(built(tmp_path, config=engine_config(activations="fp8")), old)
    reload(layer, feed_experts, new)
    assert not layer.quant_method.w2.layout.policy.activations.is_fp8
    x, routing = torch.randn(6, 256).bfloat16(), random_routing(6, 4)
    assert_close(run_experts(layer, x, routing), expected_experts(x, routing, weights))


def test_a_reload_that_lacks_a_tensor_names_it(tmp_path):
    form = FORMS["gptq"]
    tensors, _ = random_experts(form, *SIZES)
    write_folder(tmp_path, form.config, tensors)
    layer = load_experts(built(tmp_path), tensors)
    del tensors[f"{EXPERTS}.2.up_proj.scales"]
    initialize_layerwise_reload(layer)
    feed_experts(layer, tensors)
    with pytest.raises(ValueError, match=rf"{EXPERTS}.2.up_proj.scales is missing"):
        finalize_layerwise_processing(layer, None)


def test_a_loader_that_is_called_outside_a_reload_says_so(tmp_path):
    tensors, _ = FORMS["gptq"].random(64, 256)
    write_folder(tmp_path, FORMS["gptq"].config, named(LINEAR, tensors))
    layer = built(tmp_path, lambda config: build_linear(config, 64, 256))
    scales = layer.scales
    load_linear(layer, {None: tensors})
    with pytest.raises(ValueError, match=f"{LINEAR}: the weights are already packed; .*reload_weights"):
        scales.weight_loader(scales, tensors["scales"])


def test_what_vllm_notes_for_reloads_keeps_no_weights_alive(tmp_path):
    form = FORMS["gptq"]
    tensors, _ = random_experts(form, *SIZES)
    write_folder(tmp_path, form.config, tensors)
    codes = weakref.ref(load_experts(built(tmp_path), tensors).quant_method.w13.codes)
    with as_rank():  # vLLM remembers the last config, and that its layers
        gc.collect()
    assert codes() is None
