"""vLLM's routed experts in every dialect and form, against float64."""

import math
from functools import partial

import pytest
import torch
from torch.nn.functional import gelu
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from loading.stored_forms import E8M0, FORMS, FP8_BLOCKS, Form, mxfp4, write_folder
from vllm_layers import (
    EXPERTS,
    ON_THIS_DEVICE,
    as_rank,
    assert_close,
    build_experts,
    expected_experts,
    finish,
    over_ranks,
    quant_config,
    random_experts,
    random_routing,
    run_experts,
    swiglu,
)

pytestmark = ON_THIS_DEVICE


@pytest.mark.parametrize("form", FORMS)
def test_every_form_whole_and_with_cut_groups(tmp_path, form):
    sizes = 3, 256, 320
    tensors, weights = random_experts(FORMS[form], *sizes)
    write_folder(tmp_path, FORMS[form].config, tensors)
    routing = random_routing(6, 3)
    for ranks, dtype in ((1, torch.float16), (4, torch.bfloat16)):
        x = torch.randn(6, 256).to(dtype)
        total, notes = over_ranks(tmp_path, ranks, sizes, tensors, x, routing)
        assert_close(total, expected_experts(x, routing, weights), dtype)
        assert bool(notes) == (form in ("gptq-desc-act", "ct-int4-actorder")) or dtype == torch.float16


def clamped(gate, up, limit, alpha=1.0, beta=0.0):
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta)


def interleaved(gate, up):
    rows = torch.cat([gate, up], 1)
    return clamped(rows[:, 0::2], rows[:, 1::2], 7, 1.702, 1)


def situ(gate, up, linear):
    return 2 * (gate / 2).tanh() * gate.sigmoid() * (linear * (up / linear).tanh() if linear else up)


ACTIVATIONS = [
    ("silu", {}, swiglu),
    ("silu", dict(swiglu_limit=10), partial(clamped, limit=10)),
    ("gelu", {}, lambda gate, up: gelu(gate) * up),
    ("gelu_tanh", {}, lambda gate, up: gelu(gate, approximate="tanh") * up),
    ("relu2", {}, lambda gate, up: gate.relu() ** 2 * up),
    ("swigluoai", {}, interleaved),
    (
        "swigluoai_uninterleave",
        dict(swiglu_limit=3, swiglu_alpha=0.5, swiglu_beta=2),
        partial(clamped, limit=3, alpha=0.5, beta=2),
    ),
    ("swiglustep", {}, lambda gate, up: swiglu(gate, 1).clamp(max=7) * up.clamp(-7, 7)),
    ("situ", dict(activation_situ_beta=2), partial(situ, linear=None)),
    ("situ", dict(activation_situ_beta=2, activation_situ_linear_beta=5), partial(situ, linear=5)),
    ("silu_no_mul", {}, lambda gate, _: swiglu(gate, 1)),
    ("gelu_no_mul", {}, lambda gate, _: gelu(gate)),
    ("gelu_tanh_no_mul", {}, lambda gate, _: gelu(gate, approximate="tanh")),
    ("relu2_no_mul", {}, lambda gate, _: gate.relu() ** 2),
]


def test_the_table_holds_every_activation_of_vllm():
    assert {name for name, _, _ in ACTIVATIONS} == {activation.value for activation in MoEActivation}


@pytest.mark.parametrize(("name", "options", "activate"), ACTIVATIONS, ids=[row[0] for row in ACTIVATIONS])
def test_activations(tmp_path, name, options, activate):
    names = ("up_proj", "down_proj", None) if name.endswith("no_mul") else ("gate_proj", "down_proj", "up_proj")
    tensors, weights = random_experts(FORMS["modelopt-nvfp4"], 2, 128, 96, names)
    write_folder(tmp_path, FORMS["modelopt-nvfp4"].config, tensors)
    size = 3 if name.startswith("relu2") else 12  # large enough to meet the limits, while squares must fit FP16
    x, routing = (size * torch.randn(6, 128)).half(), random_routing(6, 2)
    total, _ = over_ranks(tmp_path, 1, (2, 128, 96), tensors, x, routing, activation=name, ckpt_names=names, **options)
    assert_close(total, expected_experts(x, routing, weights, activate), torch.float16)


@pytest.mark.parametrize(("on_input", "expert_parallel"), [(False, False), (True, False), (False, True)])
def test_biases_and_the_router_weight(tmp_path, on_input, expert_parallel):
    tensors, weights = random_experts(FORMS["gptq"], 3, 128, 256)
    biases = [[torch.randn(rows).bfloat16() for rows in (256, 128, 256)] for _ in weights]
    for expert, row in enumerate(biases):
        tensors |= {
            f"{EXPERTS}.{expert}.{name}_proj.bias": b for name, b in zip(("gate", "down", "up"), row, strict=True)
        }
    write_folder(tmp_path, FORMS["gptq"].config, tensors)
    x, routing = torch.randn(6, 128).bfloat16(), random_routing(6, 3)
    options = dict(has_bias=True, apply_router_weight_on_input=on_input, expert_parallel=expert_parallel)
    total, _ = over_ranks(tmp_path, 2, (3, 128, 256), tensors, x, routing, **options)
    assert_close(total, expected_experts(x, routing, weights, biases=biases, on_input=on_input))


def test_the_two_matrices_may_differ_in_scheme(tmp_path):
    narrow, wide = random_experts(FORMS["gptq"], 2, 128, 128), random_experts(FORMS["gptq-channel"], 2, 128, 128)
    tensors = narrow[0] | {name: tensor for name, tensor in wide[0].items() if "down_proj" in name}
    weights = [[gate, other[1], up] for (gate, _, up), other in zip(narrow[1], wide[1], strict=True)]
    write_folder(tmp_path, FORMS["gptq"].config | {"dynamic": {".*down_proj": {"bits": 8, "group_size": -1}}}, tensors)
    x, routing = torch.randn(6, 128).bfloat16(), random_routing(6, 2)
    total, _ = over_ranks(tmp_path, 2, (2, 128, 128), tensors, x, routing)
    assert_close(total, expected_experts(x, routing, weights))


def test_experts_stacked_in_one_tensor(tmp_path):
    tensors, weights = random_experts(FORMS["fp8-block"], 2, 256, 128)

    def stack(suffix, *names):
        parts = [[tensors[f"{EXPERTS}.{e}.{name}_proj.{suffix}"] for name in names] for e in range(2)]
        return torch.stack([torch.cat(one) for one in parts]).transpose(1, 2)

    stacked = {}
    for module, names in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        stacked[f"{EXPERTS}.{module}"] = stack("weight", *names)
        stacked[f"{EXPERTS}.{module}_scale_inv"] = stack("weight_scale_inv", *names)
    write_folder(tmp_path, FP8_BLOCKS, stacked)
    x, routing = torch.randn(6, 256).bfloat16(), random_routing(6, 2)
    total, _ = over_ranks(tmp_path, 2, (2, 256, 128), stacked, x, routing, is_fused_checkpoint_transposed=True)
    assert_close(total, expected_experts(x, routing, weights))


# Hidden size, expert width and a published form. Models that share all three share a row.
MODELS = {
    "qwen3-30b": (2048, 768, "gptq"),
    "qwen3-235b": (4096, 1536, "fp8-block"),
    "qwen3-next-and-3.5-35b": (2048, 512, "awq"),
    "qwen3.5-397b": (4096, 1024, "auto-round"),
    "mixtral": (4096, 14336, "gptq"),
    "deepseek-v3": (7168, 2048, "fp8-block"),
    "mimo-v2-flash": (4096, 2048, "fp8-block-e8m0"),
    "kimi-k2": (7168, 2048, "ct-int4"),
    "glm-air": (4096, 1408, "ct-fp8-channel"),
    "minimax-m2": (3072, 1536, "modelopt-nvfp4"),
    "int4-1536": (4096, 1536, "gptq"),
    "int4-640": (2048, 640, "awq"),
    "nvfp4-1856": (2688, 1856, "ct-nvfp4"),
    "width-of-no-whole-eights": (256, 208, "fp8-block"),
}


def hidden_size(real):
    """No rank splits this axis, so on the CPU a few blocks with the same remainder do."""
    return real if torch.cuda.is_available() and real <= 3072 else 256 + real % 128


def splits():
    """Ranks, and whether they share out experts."""
    return [(1, False), (2, False), (4, False), (8, False), (2, True)]


@pytest.mark.parametrize("model", MODELS)
def test_the_ranks_of_real_models_add_up_on_the_fast_path(tmp_path, model):
    hidden, width, form = MODELS[model]
    sizes = 2, hidden_size(hidden), width
    tensors, weights = random_experts(FORMS[form], *sizes)
    write_folder(tmp_path, FORMS[form].config, tensors)
    x, routing = torch.randn(3, sizes[1]).bfloat16(), random_routing(3, 2)
    wanted = expected_experts(x, routing, weights)
    for ranks, expert_parallel in splits():
        total, notes = over_ranks(tmp_path, ranks, sizes, tensors, x, routing, expert_parallel=expert_parallel)
        assert_close(total, wanted)
        assert not notes


def test_deepseek_v4_experts(tmp_path):
    """Signed bytes with an E8M0 `scale` under a plain FP8 config, and a limit of 10."""
    form = Form(FP8_BLOCKS, partial(mxfp4, names=("weight", "scale"), dtypes=(torch.int8, E8M0)))
    sizes, names = (2, hidden_size(4096), 2048), ("w1", "w2", "w3")
    stored, weights = random_experts(form, *sizes, names, "layers.0.ffn.experts")
    write_folder(tmp_path, form.config, stored, model_type="deepseek_v4")
    tensors = {f"model.{name}".replace(".scale", ".weight_scale"): tensor for name, tensor in stored.items()}
    x, routing = (12 * torch.randn(3, sizes[1])).bfloat16(), random_routing(3, 2)
    wanted = expected_experts(x, routing, weights, partial(clamped, limit=10))
    options = dict(prefix="model.layers.0.ffn.experts", ckpt_names=names, swiglu_limit=10.0)
    for ranks, expert_parallel in splits():
        total, _ = over_ranks(tmp_path, ranks, sizes, tensors, x, routing, expert_parallel=expert_parallel, **options)
        assert_close(total, wanted)


@pytest.mark.parametrize(
    ("width", "ranks", "expert_parallel"), [*((2880, *split) for split in splits()), (96, 4, False)]
)
def test_gpt_oss_experts_as_its_loader_cuts_them(tmp_path, width, ranks, expert_parallel):
    hidden = hidden_size(2880)
    firsts, seconds = ([mxfp4(*shape, None) for _ in range(2)] for shape in ((2 * width, hidden), (hidden, width)))
    first_bias, second_bias = torch.randn(2, 2 * width).bfloat16(), torch.randn(2, hidden).bfloat16()
    write_folder(tmp_path, {"quant_method": "gpt_oss_mxfp4"}, model_type="gpt_oss")
    x, routing, total = (4 * torch.randn(3, hidden)).bfloat16(), random_routing(3, 2), 0
    for rank in range(ranks):
        with as_rank(rank, ranks, expert_parallel=expert_parallel):
            layer = build_experts(quant_config(tmp_path), 2, hidden, width, has_bias=True, activation="swigluoai")
        share = 32 * math.ceil(width / 32 / ranks)
        start, stop = (0, width) if expert_parallel else (rank * share, min(rank * share + share, width))
        tensors = {"w13_bias": first_bias[:, 2 * start : 2 * stop], "w2_bias": second_bias}
        for suffix, columns in (("weight", 2), ("weight_scale", 32)):
            first, second = (torch.stack([stored[suffix] for stored, _ in made]) for made in (firsts, seconds))
            tensors[f"w13_{suffix}"] = first[:, 2 * start : 2 * stop]
            tensors[f"w2_{suffix}"] = second[..., start // columns : stop // columns]
        for name, tensor in tensors.items():
            parameter, local = getattr(layer, name), tensor[rank : rank + 1] if expert_parallel else tensor
            parameter.weight_loader(parameter, local, weight_name=name, shard_id=None, expert_id=None)
        total += run_experts(finish(layer), x, routing)
    weights = [(first[0::2], second, first[1::2]) for (_, first), (_, second) in zip(firsts, seconds, strict=True)]
    biases = [(first[0::2], second, first[1::2]) for first, second in zip(first_bias, second_bias, strict=True)]
    activate = partial(clamped, limit=7, alpha=1.702, beta=1)
    assert_close(total, expected_experts(x, routing, weights, activate, biases))
