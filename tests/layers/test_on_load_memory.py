"""The memory of layers that are quantized on load, while they load and when they are reloaded."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import LoadConfig
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload import finalize_layerwise_processing, initialize_layerwise_reload

from on_load import (
    BLOCKS,
    QKV,
    SIZES,
    as_experts,
    assert_rounded,
    both,
    engine,
    feed,
    in_order,
    load,
    only_experts,
    plain_experts,
    qkv,
    quantizers,
    served,
    tensors_of_both,
    tensors_of_qkv,
)
from vllm_layers import (
    DEVICE,
    EXPERTS,
    ON_THIS_DEVICE,
    as_rank,
    assert_close,
    build_experts,
    build_model,
    expected_experts,
    finish_model,
    random_biases,
    random_routing,
    run_experts,
)

pytestmark = ON_THIS_DEVICE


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


@pytest.mark.parametrize("start", ["auto", "dummy"])
@pytest.mark.parametrize("form", ["fp8_per_block", "mxfp4"])
def test_a_reload_quantizes_new_weights_into_the_same_storage(folder, form, start):
    def layers(config):
        return qkv(config, bias=True) | only_experts(config, has_bias=True)

    def new_tensors():
        with torch.device("cpu"):  # as a checkpoint's are
            (tensors, weights), (bias_tensors, biases) = plain_experts(*SIZES), random_biases(*SIZES)
            own = tensors_of_qkv()
            own_biases = {name.replace("weight", "bias"): torch.randn(len(one)).bfloat16() for name, one in own.items()}
        return own_biases | own | bias_tensors | tensors, weights, biases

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
