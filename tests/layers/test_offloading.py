"""Weights that vLLM keeps in host memory. Its offloaders need a GPU; without one, a stand-in moves the data."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call
from vllm.model_executor import offloader
from vllm.model_executor.model_loader.reload import initialize_layerwise_reload, record_metadata_for_reloading
from vllm.model_executor.model_loader.utils import device_loading_context

from loading.stored_forms import FORMS, named, write_folder
from vllm_layers import (
    DEVICE,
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
    quant_config,
    random_biases,
    random_experts,
    random_routing,
)

pytestmark = ON_THIS_DEVICE

SIZES = 4, 256, 256


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.linear, self.experts = build_linear(config, 256, 256), build_experts(config, *SIZES, has_bias=True)

    def forward(self, x, shares, ids):
        return self.linear(x), self.experts.forward_modular(x, shares, ids)


class Case:
    """A block that is built to be offloaded, with the tensors to load."""

    def __init__(self, folder, form, prefetch=False):
        self.linear, self.linear_weights = form.random(256, 256)
        (tensors, self.weights), (bias_tensors, self.biases) = random_experts(form, *SIZES), random_biases(*SIZES)
        self.experts = tensors | bias_tensors
        write_folder(folder, form.config, tensors | named(LINEAR, self.linear))
        config = engine_config()
        config.offload_config.uva.cpu_offload_gb = 0 if prefetch else 1
        config.offload_config.prefetch.offload_group_size = int(prefetch)
        with as_rank(config=config):
            self.block = Block(quant_config(folder))
            record_metadata_for_reloading(self.block)

    def load(self):
        for layer in (
            feed_linear(self.block.linear, {None: self.linear}),
            feed_experts(self.block.experts, self.experts),
        ):
            with device_loading_context(layer, DEVICE):
                finish(layer)

    def check(self, call):
        x, routing = torch.randn(6, 256).bfloat16(), random_routing(6, 4)
        linear, experts = call(*(tensor.to(DEVICE) for tensor in (x, *routing)))
        assert_close(linear, x.double() @ self.linear_weights.T)
        assert_close(experts, expected_experts(x, routing, self.weights, biases=self.biases))

    def bytes_where(self, holds=lambda name, parameter: True):
        return sum(p.nbytes for name, p in self.block.named_parameters() if holds(name, p))


@pytest.mark.parametrize("form", FORMS)
def test_the_layers_follow_parameters_that_move_and_keep_their_names(tmp_path, form):
    case = Case(tmp_path, FORMS[form])
    names = {name for name, _ in case.block.named_parameters()}
    old = [weakref.ref(parameter.untyped_storage()) for parameter in case.block.parameters()]
    staged = case.bytes_where()
    for parameter in case.block.parameters():
        parameter.data = parameter.data.clone()
    del parameter
    gc.collect()
    assert all(storage() is None for storage in old)
    case.load()
    assert staged > 0.9 * case.bytes_where()
    assert case.bytes_where(lambda name, _: name in names) > 0.9 * case.bytes_where()
    copies = {name: tensor.clone() for name, tensor in case.block.state_dict().items()}
    for parameter in case.block.parameters():
        parameter.data.zero_()
    case.check(lambda *operands: functional_call(case.block, copies, operands))


def test_a_reload_that_the_next_prefetch_would_undo_is_refused(tmp_path):
    case = Case(tmp_path, FORMS["fp8-block"], prefetch=True)
    case.load()
    initialize_layerwise_reload(case.block)
    with pytest.raises(ValueError, match="to reload, use --cpu-offload-gb"):
        feed_linear(case.block.linear, {None: case.linear})


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["gptq", "fp8-block"])
@pytest.mark.parametrize("mode", ["mapped", "copied", "prefetched"])
def test_vllms_offloaders_hold_the_packed_weights(tmp_path, monkeypatch, form, mode):
    case = Case(tmp_path, FORMS[form], prefetch=mode == "prefetched")
    mover = offloader.PrefetchOffloader(1, 1, 1) if mode == "prefetched" else offloader.UVAOffloader(2**30)
    mover.uva_offloading = mode == "mapped"
    monkeypatch.setattr(offloader.base, "_instance", mover)
    mover.wrap_modules(iter([case.block]))
    case.load()
    on_host = case.bytes_where(lambda _, p: p.is_cpu or getattr(p, "_vllm_is_uva_offloaded", False))
    assert on_host > 0.9 * case.bytes_where()
    mover.post_init()
    for _ in range(2):
        case.check(case.block)
    torch.cuda.synchronize()
