"""Real vLLM layers as one rank of several would build them, on the GPU if there is one."""

import contextlib
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import PreTrainedConfig
from vllm.config import DeviceConfig, VllmConfig, get_current_vllm_config_or_none, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.model_loader.utils import process_weights_after_loading

from loading.stored_forms import named, write_folder
from moe_quant_plugin.layers.context import create_model
from moe_quant_plugin.layers.startup import build_config

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_THIS_DEVICE = [pytest.mark.gpu] if DEVICE.type == "cuda" else []
LINEAR = "model.layers.0.self_attn.o_proj"
EXPERTS = "model.layers.0.mlp.experts"
PROJECTIONS = ("gate_proj", "down_proj", "up_proj")


def quant_config(folder):
    """As vLLM builds it for the current engine. A real ModelConfig would need a real architecture."""
    model, engine = json.loads((folder / "config.json").read_text()), get_current_vllm_config_or_none()
    engine = engine or engine_config()
    sizes = dict(total_num_attention_heads=1, total_num_kv_heads=1)
    model_config = SimpleNamespace(
        model=str(folder),
        revision=None,
        dtype=engine.model_config.dtype,
        quantization="moe_quant",
        quantization_config=engine.model_config.quantization_config,
        hf_config=SimpleNamespace(**model, to_dict=lambda: model),
        hf_overrides={},
        model_arch_config=SimpleNamespace(quantization_config=model.get("quantization_config"), **sizes),
    )
    return build_config(model_config, engine.load_config, engine)


def engine_config(dtype=torch.bfloat16, load_format="auto", **settings):
    config = VllmConfig(device_config=DeviceConfig(DEVICE.type))
    config.load_config.load_format = load_format
    config.additional_config = {"moe_quant": {"activations": "16bit", "fallback": "never"} | settings}
    config.model_config = SimpleNamespace(
        dtype=dtype,
        head_dtype=dtype,
        quantization_config=None,
        hf_config=PreTrainedConfig(),
        hf_text_config=PreTrainedConfig(),
    )
    return config


@contextlib.contextmanager
def as_rank(rank=0, ranks=1, *, expert_parallel=False, data_parallel=False, config=None):
    """Layers built inside belong to this rank. They must not be asked to talk to the others."""
    config = config or engine_config()
    config.parallel_config.enable_expert_parallel = expert_parallel
    group, alone = SimpleNamespace(rank_in_group=rank, world_size=ranks), SimpleNamespace(rank_in_group=0, world_size=1)
    usual = torch.get_default_dtype()
    tensor, data = (alone, group) if data_parallel else (group, alone)
    groups = mock.patch.multiple(parallel_state, _TP=tensor, _EP=group, _DP=data, _PCP=alone)
    # vLLM allows experts without a gate only on GPUs.
    platform = mock.patch.object(moe_config, "current_platform", mock.Mock(wraps=moe_config.current_platform))
    with groups, platform as stand_in, set_current_vllm_config(config), DEVICE, torch.no_grad():
        stand_in.is_cuda_alike.return_value = True
        torch.set_default_dtype(config.model_config.dtype)
        try:
            yield config
        finally:
            torch.set_default_dtype(usual)


class Model(torch.nn.Module):
    """Layers under their full names. It loads by `load`, and otherwise only keeps the tensors that it is given."""

    def __init__(self, layers, load=None):
        super().__init__()
        self.load = load
        for name, layer in layers.items():
            *parents, leaf = name.split(".")
            holder = self
            for parent in parents:
                if not hasattr(holder, parent):
                    holder.add_module(parent, torch.nn.Module())
                holder = getattr(holder, parent)
            holder.add_module(leaf, layer)

    def load_weights(self, weights):
        return self.load(self, weights) if self.load else dict(weights)


def build_model(folder, layers, load=None):
    """A model as a loader builds it. `layers(config)` gives its layers by name."""
    config = quant_config(folder)
    return create_model(lambda: Model(layers(config), load))


def finish_model(model):
    process_weights_after_loading(model, SimpleNamespace(word_embeddings_untied_by_checkpoint=False), DEVICE)
    return model


def finish(layer):
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def load_linear(layer, shards):
    return finish(feed_linear(layer, shards))


def feed_linear(layer, shards):
    """Each shard's tensors by suffix; the shard None is the whole matrix."""
    for shard, tensors in shards.items():
        for suffix, tensor in tensors.items():
            parameter = getattr(layer, suffix)
            parameter.weight_loader(parameter, tensor, *([] if shard is None else [shard]))
    return layer


def build_linear(config, rows, columns, prefix=LINEAR):
    options = dict(bias=False, return_bias=False, reduce_results=False)
    return RowParallelLinear(columns, rows, quant_config=config, prefix=prefix, **options)


def whole_linear(folder, form, tensors, shape, dtype=torch.bfloat16, **settings):
    """A loaded layer on the only rank."""
    write_folder(folder, form.config, named(LINEAR, tensors))
    with as_rank(config=engine_config(dtype, **settings)):
        layer = build_linear(quant_config(folder), *shape)
    return load_linear(layer, {None: tensors})


def whole_experts(folder, form, tensors, sizes, config=None, **options):
    """A loaded layer on the only rank."""
    write_folder(folder, form.config, tensors)
    with as_rank(config=config):
        layer = build_experts(quant_config(folder), *sizes, **options)
    return load_experts(layer, tensors)


def build_runner(config, experts, hidden, width, prefix=EXPERTS, top_k=2, **options):
    return FusedMoEFactory(experts, top_k, hidden, width, quant_config=config, prefix=prefix, **options)


def build_experts(config, *sizes, **options):
    return build_runner(config, *sizes, **options).routed_experts


def load_experts(layer, tensors):
    return finish(feed_experts(layer, tensors))


def feed_experts(layer, tensors):
    list(layer.load_weights((name.removeprefix(f"{layer.layer_name}."), tensor) for name, tensor in tensors.items()))
    return layer


def random_experts(form, experts, hidden, width, names=PROJECTIONS, prefix=EXPERTS):
    """The tensors by name, and each expert's gate, down and up weights."""
    tensors, weights = {}, []
    for expert in range(experts):
        order = torch.randperm(hidden)
        made = [form.random(width, hidden, order), form.random(hidden, width), form.random(width, hidden, order)]
        for name, (stored, _) in zip(names, made, strict=True):
            tensors |= named(f"{prefix}.{expert}.{name}", stored) if name else {}
        weights.append([values for _, values in made])
    return tensors, weights


def random_biases(experts, hidden, width):
    """The tensors by name, and each expert's gate, down and up biases."""
    biases = [[torch.randn(rows).bfloat16() for rows in (width, hidden, width)] for _ in range(experts)]
    names = (f"{EXPERTS}.{expert}.{name}.bias" for expert in range(experts) for name in PROJECTIONS)
    return dict(zip(names, (bias for row in biases for bias in row), strict=True)), biases


def random_routing(tokens, experts):
    """Two experts a token. The second token has only one, as padding rows have none."""
    ids = torch.stack([(torch.arange(2) + token) % experts for token in range(tokens)]).int()
    ids[1, 0] = -1
    return torch.rand(tokens, 2) + 0.25, ids


def run_experts(layer, x, routing):
    return layer.forward_modular(x.to(DEVICE), *(tensor.to(DEVICE) for tensor in routing)).double().cpu()


def over_ranks(folder, ranks, sizes, tensors, x, routing, *, expert_parallel=False, **options):
    """The sum of the ranks' results, and every note on their layouts."""
    total, notes = 0, set()
    for rank in range(ranks):
        with as_rank(rank, ranks, expert_parallel=expert_parallel, config=engine_config(x.dtype)):
            layer = build_experts(quant_config(folder), *sizes, **options)
        total += run_experts(load_experts(layer, tensors), x, routing)
        notes |= {*layer.quant_method.w13.layout.notes, *layer.quant_method.w2.layout.notes}
    return total, notes


def swiglu(gate, up):
    return gate * gate.sigmoid() * up


def expected_experts(x, routing, weights, activate=swiglu, biases=None, on_input=False):
    out = torch.zeros(x.shape, dtype=torch.float64)
    for expert, (gate, down, up) in enumerate(weights):
        gate_bias, down_bias, up_bias = biases[expert] if biases else (0, 0, 0)
        tokens, ranks = (routing[1] == expert).nonzero(as_tuple=True)
        share = routing[0][tokens, ranks, None].double()
        rows = x[tokens].double() * (share if on_input else 1)
        terms = activate(rows @ gate.T + gate_bias, rows @ up.T + up_bias) @ down.T + down_bias
        out.index_add_(0, tokens, terms * (1 if on_input else share))
    return out


def assert_close(got, wanted, dtype=torch.bfloat16):
    """Every element within a few 16-bit roundings of its row's size. One wrong scale or code is far outside."""
    got = got.double().cpu()
    assert got.shape == wanted.shape
    size = wanted.abs() + wanted.square().mean(-1, keepdim=True).sqrt()
    errors = torch.where(got == wanted, 0, (got - wanted).abs() / size)
    worst, limit = float(errors.max()), 4 * torch.finfo(dtype).eps
    assert worst < limit, f"the worst element is off by {worst:.2g} of its row's size; the limit is {limit:.2g}"
