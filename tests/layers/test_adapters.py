"""LoRA through vLLM's own wrappers, against float64 with the adapters merged into the weights."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config.lora import LoRAConfig
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA, LoRAMapping, RowParallelLinearWithLoRA
from vllm.lora.utils import from_layer_logits_processor
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from loading.stored_forms import FORMS, named, write_folder
from moe_quant_plugin.ops.adapted import adapted_moe
from moe_quant_plugin.ops.operands import Routing
from moe_quant_plugin.runtime import gpu
from vllm_layers import (
    DEVICE,
    LINEAR,
    ON_THIS_DEVICE,
    as_rank,
    assert_close,
    build_linear,
    build_runner,
    engine_config,
    expected_experts,
    load_experts,
    load_linear,
    quant_config,
    random_biases,
    random_experts,
    random_routing,
    run_experts,
    swiglu,
    whole_experts,
)

pytestmark = [*ON_THIS_DEVICE, pytest.mark.usefixtures("workspace")]

RANK, ADAPTERS = 16, 2


def with_lora():
    config = engine_config()
    config.parallel_config.all2all_backend = "allgather_reducescatter"
    config.lora_config = LoRAConfig(max_lora_rank=RANK, max_loras=ADAPTERS, lora_dtype=torch.bfloat16)
    return config


def punica(config):
    if DEVICE.type == "cuda":
        from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU as Punica
    else:
        from moe_quant_plugin.testing.cpu.adapters import TorchPunica as Punica
    return Punica(512, 512, DEVICE, lora_config=config.lora_config)


def wrap(kind, layer, config):
    with as_rank(config=config):
        wrapped = kind(layer)
    wrapped.create_lora_weights(ADAPTERS, config.lora_config, SimpleNamespace(architectures=["Qwen3VLMoe"]))
    wrapped.set_mapping(punica(config))
    return wrapped


def choose(wrapped, adapters):
    """Each token's adapter, counting from 1, or 0 for none."""
    mapping = LoRAMapping(adapters.tolist(), adapters.tolist(), is_prefill=True)
    wrapped.punica_wrapper.update_metadata(mapping, [1, 2], ADAPTERS, 256)


def random_adapter(*shape):
    """A and B for matrices of this shape. Their product is half as large as the weights."""
    *experts, rows, columns = shape
    a, b = torch.randn(*experts, RANK, columns) / columns**0.5, torch.randn(*experts, rows, RANK) / RANK**0.5 / 2
    return a.bfloat16(), b.bfloat16()


def merged(weights, adapter):
    products = [b.double() @ a.double() for a, b in adapter]
    return [[w + product[e] for w, product in zip(row, products, strict=True)] for e, row in enumerate(weights)]


def interleaved(gate, up):
    """gpt-oss's function."""
    gate, up = gate.clamp(max=7), up.clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


def store_interleaved(weights):
    """What the activation swigluoai makes of gate and up tensors: it reads their rows as alternating."""
    return [[torch.cat([gate, up])[0::2], down, torch.cat([gate, up])[1::2]] for gate, down, up in weights]


@pytest.mark.parametrize(
    ("form", "width", "ranks", "tokens", "variant"),
    [
        ("gptq", 128, 1, 200, "biases"),
        ("gptq-desc-act", 256, 1, 6, "plain"),
        ("modelopt-nvfp4", 128, 2, 6, "expert parallel"),
        ("mxfp4", 128, 1, 6, "interleaved"),
        pytest.param("fp8-block", 208, 2, 6, "plain", id="uneven shares"),
        pytest.param("fp8-block", 208, 2, 6, "stacked", id="uneven shares of a stacked adapter"),
    ],
)
def test_experts_with_two_adapters_and_none_in_one_batch(tmp_path, monkeypatch, form, width, ranks, tokens, variant):
    sizes = experts, hidden, _ = 4, 256, width
    tensors, weights = random_experts(FORMS[form], *sizes)
    write_folder(tmp_path, FORMS[form].config, tensors)
    bias_tensors, biases = random_biases(*sizes) if variant == "biases" else ({}, None)
    shapes = (experts, width, hidden), (experts, hidden, width), (experts, width, hidden)
    adapters = [[random_adapter(*shape) for shape in shapes] for _ in range(ADAPTERS)]
    if variant == "stacked":  # gate and up share their A
        adapters = [[gate, down, (gate[0], up[1])] for gate, down, up in adapters]
    options = dict(has_bias=bool(biases), activation="swigluoai" if variant == "interleaved" else "silu")

    layers = []
    for rank in range(ranks):
        with as_rank(rank, ranks, expert_parallel=variant == "expert parallel", config=with_lora()) as config:
            runner = build_runner(quant_config(tmp_path), *sizes, **options)
        load_experts(runner.routed_experts, tensors | bias_tensors)
        layers.append(wrap(FusedMoE3DWithLoRA if variant == "stacked" else FusedMoEWithLoRA, runner, config))
        local = slice(2 * rank, 2 * rank + 2) if variant == "expert parallel" else slice(None)
        for index, adapter in enumerate(adapters):
            a, b = ([pair[which][local].to(DEVICE) for pair in adapter] for which in (0, 1))
            if variant == "stacked":
                a, b = a[:2], [torch.cat([b[0], b[2]], 1), b[1]]
            layers[-1].set_lora(index, a, b)
    monkeypatch.setattr(gpu, "compile_all", lambda *_: pytest.fail("a kernel was compiled while serving"))

    weights, activate = (store_interleaved(weights), interleaved) if variant == "interleaved" else (weights, swiglu)
    x, routing = torch.randn(tokens, hidden).bfloat16(), random_routing(tokens, experts)
    versions = [weights, *(merged(weights, adapter) for adapter in adapters)]
    wanted = torch.stack([expected_experts(x, routing, version, activate, biases) for version in versions])
    for chosen in (torch.arange(tokens) % 3, torch.zeros(tokens, dtype=torch.int64)):
        total = 0
        for layer in layers:
            choose(layer, chosen)
            total += run_experts(layer.base_layer.routed_experts, x, routing)
        assert_close(total, wanted[chosen, torch.arange(tokens)])


@pytest.mark.parametrize("form", ["awq", "fp8-block"])
def test_a_linear_layer(tmp_path, form):
    (tensors, weights), (a, b) = FORMS[form].random(128, 256), random_adapter(128, 256)
    write_folder(tmp_path, FORMS[form].config, named(LINEAR, tensors))
    with as_rank(config=with_lora()) as config:
        layer = build_linear(quant_config(tmp_path), 128, 256)
    wrapped = wrap(RowParallelLinearWithLoRA, load_linear(layer, {None: tensors}), config)
    wrapped.set_lora(1, a.to(DEVICE), b.to(DEVICE))
    x, chosen = torch.randn(6, 256).bfloat16(), torch.tensor([2, 2, 0, 0, 2, 0])
    choose(wrapped, chosen)
    wanted = x.double() @ weights.T + (chosen == 2)[:, None] * (x.double() @ a.double().T @ b.double().T)
    assert_close(wrapped(x.to(DEVICE)), wanted)


def test_a_quantized_head(tmp_path):
    (tensors, weights), (a, b) = FORMS["awq"].random(128, 256), random_adapter(128, 256)
    write_folder(tmp_path, FORMS["awq"].config, named("lm_head", tensors))
    with as_rank(config=with_lora()) as config:
        head = ParallelLMHead(128, 256, quant_config=quant_config(tmp_path), prefix="lm_head")
        processor = LogitsProcessor(128)
    load_linear(head, {None: tensors})
    with as_rank(config=config):
        wrapped = from_layer_logits_processor(processor, head, ADAPTERS, config.lora_config)
    wrapped.set_mapping(punica(config))
    wrapped.set_lora(1, a.to(DEVICE), b.to(DEVICE))
    x, chosen = torch.randn(4, 256).bfloat16(), torch.tensor([2, 0, 2, 0])
    choose(wrapped, chosen)
    wanted = x.double() @ weights.T + (chosen == 2)[:, None] * (x.double() @ a.double().T @ b.double().T)
    processor._gather_logits = lambda logits: logits  # there is no other rank
    assert_close(wrapped(head, x.to(DEVICE)), wanted)


def test_the_adapted_op_refuses_an_addend_of_another_shape(tmp_path):
    form, sizes = FORMS["gptq"], (2, 128, 128)
    layer = whole_experts(tmp_path, form, random_experts(form, *sizes)[0], sizes)
    x = torch.zeros(3, 128, dtype=torch.bfloat16, device=DEVICE)
    routing = Routing(*(tensor.to(DEVICE) for tensor in random_routing(3, 2)), None, False)
    with pytest.raises(ValueError, match=r"addend must be contiguous torch.bfloat16 \[6, 256\]"):
        adapted_moe(x, layer.quant_method._operands(layer), routing, x)
