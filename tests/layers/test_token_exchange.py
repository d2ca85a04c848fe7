"""Our experts between vLLM's steps that send tokens and fetch results, in the standard and the batched format."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.prepare_finalize import BatchedPrepareAndFinalize

import fake_deep_ep
from loading.stored_forms import FORMS, write_folder
from moe_quant_plugin.ops.batched import batched_moe
from moe_quant_plugin.runtime import gpu
from vllm_layers import (
    DEVICE,
    ON_THIS_DEVICE,
    as_rank,
    assert_close,
    build_experts,
    engine_config,
    expected_experts,
    load_experts,
    quant_config,
    random_biases,
    random_experts,
    random_routing,
    run_experts,
    whole_experts,
)

pytestmark = [*ON_THIS_DEVICE, pytest.mark.usefixtures("workspace")]

THROUGHPUT, LATENCY = "deepep_high_throughput", "deepep_low_latency"


@pytest.fixture
def exchanging(monkeypatch):
    """Makes one of two data-parallel ranks, which share out the experts and use this all-to-all back end."""
    monkeypatch.setitem(sys.modules, "deep_ep", fake_deep_ep)
    for module, name in (("deepep_ht", "DeepEPHTPrepareAndFinalize"), ("deepep_ll", "DeepEPLLPrepareAndFinalize")):
        module = importlib.import_module(f"vllm.model_executor.layers.fused_moe.prepare_finalize.{module}")
        monkeypatch.setattr(all2all_utils, name, getattr(module, name), raising=False)
    monkeypatch.setattr(all2all_utils, "DEEPEP_QUANT_BLOCK_SHAPE", module.DEEPEP_QUANT_BLOCK_SHAPE, raising=False)

    def make(folder, rank, backend, sizes, tensors, most_tokens=8, **options):
        buffer = fake_deep_ep.Buffer(rank, 2, sizes[0])
        manager = SimpleNamespace(rank=rank, world_size=2, dp_world_size=2, get_handle=lambda _: buffer)
        monkeypatch.setattr(all2all_utils, "get_ep_all2all_manager", lambda *_: manager)
        config = engine_config()
        config.parallel_config.all2all_backend, config.scheduler_config.max_num_batched_tokens = backend, most_tokens
        with as_rank(rank, 2, expert_parallel=True, data_parallel=True, config=config):
            layer = build_experts(quant_config(folder), *sizes, **options)
        return load_experts(layer, tensors)

    return make


def run_padded(layer, x, routing):
    """As vLLM's runner calls the layer."""
    padded = torch.nn.functional.pad(x, (0, layer.moe_config.hidden_dim - x.shape[1]))
    out = run_experts(layer, padded, (routing[0], routing[1].to(layer.quant_method.topk_indices_dtype)))
    assert not out[:, x.shape[1] :].any()
    return out[:, : x.shape[1]]


@pytest.mark.parametrize("backend", [THROUGHPUT, LATENCY])
@pytest.mark.parametrize(
    ("form", "hidden", "tokens"), [("ct-int4", 2048, 150), ("fp8-block", 2048, 5), ("mxfp4", 320, 5)]
)
def test_deep_ep_drives_the_experts_and_may_pad_the_hidden_size(
    tmp_path, exchanging, monkeypatch, backend, form, hidden, tokens
):
    sizes = 4, hidden, 128
    (tensors, weights), (bias_tensors, biases) = random_experts(FORMS[form], *sizes), random_biases(*sizes)
    write_folder(tmp_path, FORMS[form].config, tensors)
    ranks = [exchanging(tmp_path, rank, backend, sizes, tensors | bias_tensors, 160, has_bias=True) for rank in (0, 1)]
    assert (ranks[0].moe_config.hidden_dim > hidden) == (hidden == 320)
    monkeypatch.setattr(gpu, "compile_all", lambda *_: pytest.fail("a kernel was compiled while serving"))
    x, routing = torch.randn(tokens, hidden).bfloat16(), random_routing(tokens, 4)
    total = sum(run_padded(layer, x, routing) for layer in ranks)
    assert_close(total, expected_experts(x, routing, weights, biases=biases))


@pytest.mark.parametrize("backend", [THROUGHPUT, LATENCY])
def test_a_router_weight_on_the_input_counts_once_and_a_rank_may_get_no_token(tmp_path, exchanging, backend):
    form, sizes = FORMS["gptq"], (4, 2048, 128)
    tensors, weights = random_experts(form, *sizes)
    write_folder(tmp_path, form.config, tensors)
    options = dict(top_k=1, apply_router_weight_on_input=True)
    x = torch.randn(4, 2048).bfloat16()
    routing = torch.tensor([[0.25], [0.5], [2], [0.5]]), torch.tensor([[0], [1], [1], [0]])
    busy, idle = (run_padded(exchanging(tmp_path, r, backend, sizes, tensors, **options), x, routing) for r in (0, 1))
    assert_close(busy, expected_experts(x, routing, weights, on_input=True))
    assert not idle.any()


@pytest.mark.parametrize("form", ["awq", "gptq-desc-act", "modelopt-nvfp4"])
def test_vllms_own_batching_of_tokens(tmp_path, exchanging, monkeypatch, form):
    """Its list of counts is as long as all ranks' experts, and its buffers only as long as the batch."""
    sizes, total = (4, 256, 256), 0
    tensors, weights = random_experts(FORMS[form], *sizes)
    write_folder(tmp_path, FORMS[form].config, tensors)
    x, routing = torch.randn(7, 256).bfloat16(), random_routing(7, 4)
    for rank in (0, 1):
        batching = BatchedPrepareAndFinalize(8, 2, 1, rank)
        monkeypatch.setattr(all2all_utils, "maybe_make_prepare_finalize", lambda *_, made=batching, **__: made)
        total += run_padded(exchanging(tmp_path, rank, "alltoall_batched", sizes, tensors), x, routing)
    assert_close(total, expected_experts(x, routing, weights))


def test_a_layer_with_no_tokens_to_exchange_calls_the_op_itself(tmp_path):
    form, sizes = FORMS["gptq"], (2, 128, 128)
    assert whole_experts(tmp_path, form, random_experts(form, *sizes)[0], sizes).quant_method.moe_kernel is None


def test_the_batched_op_refuses_wrong_operands(tmp_path):
    form, sizes = FORMS["gptq"], (2, 128, 128)
    layer = whole_experts(tmp_path, form, random_experts(form, *sizes)[0], sizes)
    experts = layer.quant_method._operands(layer)
    x, counts = torch.zeros(2, 4, 128, device=DEVICE).bfloat16(), torch.ones(2, dtype=torch.int32, device=DEVICE)
    for changes, message in (
        (dict(x=x[0]), r"x must be \[experts, rows, K\]"),
        (dict(x=x[:, ::2]), "x must be contiguous"),
        (dict(x=x.half()), "x must be contiguous torch.bfloat16"),
        (dict(counts=counts.long()), "counts must be contiguous torch.int32"),
        (dict(counts=counts[:1]), r"counts must be contiguous torch.int32 \[2\]"),
        (dict(out=x[:1].clone()), r"out must be contiguous torch.bfloat16 \[2, 4, 128\]"),
    ):
        with pytest.raises(ValueError, match=message):
            batched_moe(**dict(x=x, experts=experts, counts=counts, expected_rows=1, out=x.clone()) | changes)
