"""Quantizing on load proves that every weight arrived, and refuses bad ones."""

import pytest
import torch
from vllm.model_executor.layers.quantization.utils import mxfp8_utils
from vllm.model_executor.model_loader.reload import finalize_layerwise_processing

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
    plain_experts,
    qkv,
    quantizers,
    served,
    tensors_of_both,
    tensors_of_qkv,
)
from vllm_layers import (
    EXPERTS,
    LINEAR,
    ON_THIS_DEVICE,
    as_rank,
    build_linear,
    build_model,
    quant_config,
    random_biases,
)

pytestmark = ON_THIS_DEVICE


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
